//! Invitations, certificates, and for whom a node may vouch.

use std::time::Duration;

use apportion_api::node::{Application, Certificate, Refusal, ToAgent};
use apportion_api::roster::Invitation;
use apportion_api::{Failure, Response};
use apportion_notation::explain::counted;
use apportion_notation::name;
use apportion_notation::quantity::show_duration;
use apportion_store::records::{self, Enrolment, Trust};
use apportion_trust::{Presented, digest, peer};

use super::nodes::{Node, NodeKey};
use super::{Fault, Scheduler};
use crate::caller::Caller;
use crate::convert;

const LONGEST_INVITATION: Duration = Duration::from_secs(7 * 24 * 60 * 60);
const MOST_INVITATIONS: usize = 10_000;
/// A certificate is renewed when this part of its life has passed, so a node may be off for the rest.
const RENEWED_AFTER: f64 = 0.1;

/// A node's name stands in lists that commas separate, and in commands.
pub fn check_name(node: &str) -> Result<(), String> {
    name::check("node name", node)?;
    match node.chars().find(|&it| !it.is_alphanumeric() && !"-_.".contains(it)) {
        Some(bad) => Err(format!("the node name {node:?} may not contain {bad:?}")),
        None => Ok(()),
    }
}

impl Scheduler {
    pub(crate) fn invite(
        &mut self,
        caller: &Caller,
        invitation: Invitation,
    ) -> Result<Response, Fault> {
        let Invitation { digest, lifetime_ms, uses, trust } = invitation;
        caller.check_admin(self.engine.policy(), "invite a machine")?;
        self.check_writable()?;
        let (now, lifetime) = (self.clock.now().millis(), Duration::from_millis(lifetime_ms));
        let mut invitations = self.store.invitations()?;
        invitations.retain(|it| {
            it.uses_left > 0 && it.expires + LONGEST_INVITATION.as_millis() as u64 > now
        });
        super::validation::first_of([
            (self.servers.is_empty(), "this server takes no other machines; start it with --listen, such as --listen 0.0.0.0"),
            (lifetime.is_zero() || lifetime > LONGEST_INVITATION, "an invitation lasts more than 0, and at most 7 days"),
            (uses == 0, "an invitation is for at least 1 machine"),
            (digest.len() != 32, "the digest of an invitation is a SHA-256"),
            (invitations.len() >= MOST_INVITATIONS, "there may be at most 10000 invitations in a week that are not used up"),
        ])
        .map_err(Failure::Invalid)?;
        if invitations.iter().all(|it| it.digest != digest) {
            let (by, expires) = (caller.identity.user.clone(), now + lifetime_ms);
            invitations.push(records::Invitation {
                digest,
                by,
                expires,
                uses_left: uses,
                trust: convert::trust_record(trust),
            });
            self.store.set_invitations(&invitations)?;
            let (machines, lifetime) =
                (counted(u64::from(uses), "machine"), show_duration(lifetime));
            self.log(
                caller,
                None,
                format!("invited {machines} for {lifetime}, trusted for {trust}"),
            )?;
        }
        Ok(Response::Invited {
            authority: self.authority.0.public().to_vec().into(),
            servers: self.servers.clone(),
        })
    }

    pub(crate) fn enrol(
        &mut self,
        Application { secret, name, public_key }: &Application,
    ) -> Result<Certificate, Fault> {
        let refuse = |message: &str| Err(Failure::Forbidden(message.to_owned()).into());
        self.check_writable()?;
        let (now, application) = (self.clock.now(), digest(&[&secret[..], public_key].concat()));
        let former =
            self.nodes.find(name).map(|key| &self.nodes[key].record).filter(|it| !it.removed);
        let standing = former.filter(|it| it.revocation.is_none());
        if let Some(enrolment) = standing
            .and_then(|it| it.enrolment.as_ref())
            .filter(|it| *it.application == application)
        {
            return Ok(self.certify(public_key, enrolment)?);
        }
        let mut invitations = self.store.invitations()?;
        let invitation = match invitations.iter_mut().find(|it| *it.digest == digest(secret)) {
            Some(it) if it.expires <= now.millis() => {
                return refuse("its invitation has expired; `apportion node invite` makes another");
            }
            Some(it) if it.uses_left > 0 => it,
            _ => {
                return refuse(
                    "its invitation is used up or unknown; `apportion node invite` makes another",
                );
            }
        };
        check_name(name).map_err(Failure::Invalid)?;
        if standing.is_some() {
            return refuse(&format!(
                "there already is a node named {name}; choose another --name, or if this is that machine, \
                 first run `apportion node revoke {name}`, or if it has been wiped `node remove`"
            ));
        }
        let enrolment = Enrolment {
            id: apportion_trust::random(),
            application: application.into(),
            trust: invitation.trust,
        };
        let certificate = self.certify(public_key, &enrolment)?;
        invitation.uses_left -= 1;
        let act = records::Act {
            at: now.millis(),
            user: invitation.by.clone(),
            text: format!("had {name} join, by invitation"),
        };
        let record = records::Node {
            name: name.clone(),
            enrolment: Some(enrolment),
            revocation: None,
            ..former.cloned().unwrap_or_default()
        };
        let key = self.nodes.put(record, now);
        self.save_node(key)?;
        self.store.set_invitations(&invitations)?;
        self.record_act(None, &act)?;
        Ok(certificate)
    }

    fn certify(&self, public_key: &[u8], enrolment: &Enrolment) -> Result<Certificate, Failure> {
        let (now_ms, life) = (self.clock.time_of_day_ms(), self.settings.certificate_life);
        let expires_ms = now_ms + life.as_millis() as u64;
        let bytes = self.authority.certify(public_key, &enrolment.id, expires_ms);
        let bytes = bytes.map_err(|error| Failure::Invalid(error.to_string()))?.into();
        Ok(Certificate {
            bytes,
            renew_ms: now_ms + life.mul_f64(RENEWED_AFTER).as_millis() as u64,
            expires_ms,
        })
    }

    pub(super) fn renew_certificate(&mut self, key: NodeKey, public_key: &[u8]) {
        let Some(enrolment) = &self.nodes[key].record.enrolment else { return };
        let Ok(certificate) = self.certify(public_key, enrolment) else { return };
        if let Some(it) = &mut self.nodes[key].agent {
            it.info.certificate_expires_ms = Some(certificate.expires_ms);
        }
        self.tell(key, ToAgent::Certificate(certificate));
    }

    /// The node that a certificate is good for, if that has this name.
    pub(super) fn check_member(
        &self,
        name: &str,
        presented: &Presented,
    ) -> Result<(&Node, Trust), Refusal> {
        let node = self.nodes.find(name).map(|key| &self.nodes[key]);
        let enrolled = node.and_then(|node| Some((node, node.record.enrolment.as_ref()?)));
        let again = "`apportion node invite` lets it join again";
        match enrolled.filter(|(_, enrolment)| presented.is_node(&enrolment.id)) {
            None => Err(Refusal::ForGood(format!(
                "it has no certificate that is good for the name {name}; {again}"
            ))),
            Some((node, _)) if node.record.removed => Err(Refusal::Removed),
            Some((node, _)) if node.record.revocation.is_some() => {
                Err(Refusal::ForGood(format!("the certificate of {name} was revoked; {again}")))
            }
            Some((node, enrolment)) => Ok((node, enrolment.trust)),
        }
    }

    pub(crate) fn check_still_vouched(&self, caller: &Caller) -> Result<(), Failure> {
        if let Some((name, id)) = caller.token.as_ref().and_then(|it| it.origin.as_ref()) {
            let node = self.nodes.find(name).map(|key| &self.nodes[key].record);
            let node = node.filter(|it| !it.removed && it.revocation.is_none());
            let enrolment = node.and_then(|it| it.enrolment.as_ref()).filter(|it| it.id == *id);
            let needs_more = caller.has_powers || peer::is_privileged(caller.credentials.uid);
            return match enrolment.map(|it| it.trust) {
                Some(Trust::Admins) => Ok(()),
                Some(Trust::Users) if !needs_more => Ok(()),
                _ => Err(Failure::Unauthenticated(format!(
                    "that token was made on {name}, which is no longer trusted so far"
                ))),
            };
        }
        let Some((node, presented)) = &caller.voucher else { return Ok(()) };
        match self.check_voucher(node, presented, caller.credentials.uid)? == caller.has_powers {
            true => Ok(()),
            false => Err(Failure::Unreachable(format!("the trust in {node} has changed"))),
        }
    }

    /// Whether a node may vouch for this user now, and if so whether with any powers that they have.
    pub(crate) fn check_voucher(
        &self,
        name: &str,
        presented: &Presented,
        uid: u32,
    ) -> Result<bool, Failure> {
        let (node, trust) =
            self.check_member(name, presented).map_err(|it| Failure::Forbidden(it.to_string()))?;
        let has_job = || node.jobs.iter().any(|job| self.running[job].uid == uid);
        let (whom, needed) = match trust {
            Trust::Admins => return Ok(true),
            _ if has_job() => return Ok(false),
            // A job of theirs could take over the server.
            _ if peer::is_privileged(uid) => ("root or the server's own user", "admins"),
            Trust::Users => return Ok(false),
            Trust::Jobs => ("users who have no job running on it", "users"),
        };
        Err(Failure::Forbidden(format!(
            "{name} may not vouch for {whom}; use another machine, or have an administrator run \
             `apportion node trust {needed} {name}`"
        )))
    }
}
