//! Who is asking, and what they may do. Nothing that a client says enters into it.

use std::ffi::CString;
use std::sync::Arc;

use apportion_api::{Credentials, Failure, Voucher};
use apportion_engine::{Identity, Policy};
use apportion_store::records::{Submission, Token};
use apportion_trust::{Presented, peer};
use itertools::Itertools;
use nix::unistd::{Group, User, getegid, geteuid, getgrouplist};

#[derive(Clone, Debug)]
pub(crate) struct Caller {
    pub(crate) credentials: Credentials,
    pub(crate) identity: Identity,
    /// The node that vouches for them, and its certificate.
    pub(crate) voucher: Option<(String, Presented)>,
    /// False if that node is not trusted with whatever powers they have.
    pub(crate) has_powers: bool,
    /// What they showed, if no kernel vouches for them.
    pub(crate) token: Option<Arc<Token>>,
    /// The account of a token's maker, who has no process to take a directory and variables from.
    pub(crate) account: Option<User>,
}

impl Caller {
    /// Looks up names, which may mean waiting for a directory service. An account that has no
    /// name goes by its number.
    pub(crate) fn new(credentials: Credentials) -> Self {
        let user = peer::name_of(credentials.uid).unwrap_or_else(|| credentials.uid.to_string());
        let groups =
            group_names([credentials.gid].into_iter().chain(credentials.groups.iter().copied()));
        Self {
            credentials,
            identity: Identity { user, groups },
            voucher: None,
            has_powers: true,
            token: None,
            account: None,
        }
    }

    /// The same, for someone on another machine. They have only those of their groups there that
    /// this machine knows them to be in, so that no node can make anyone a member.
    pub(crate) fn vouched_for(
        Voucher { node, credentials, user, .. }: &Voucher,
    ) -> Result<Self, Failure> {
        let (uid, own) = (credentials.uid, peer::name_of(credentials.uid));
        if *user != own {
            let there = user
                .as_ref()
                .map_or(format!("uid {uid} has no name"), |it| format!("{it} has uid {uid}"));
            let here = user
                .as_ref()
                .map_or(own.map(|it| format!("it is {it}")), |it| peer::contradiction(it, uid));
            return Err(Failure::Forbidden(format!(
                "on {}, {there}, but on the server's machine {}; accounts must agree on all machines",
                node.as_deref().unwrap_or("this machine"),
                here.as_deref().unwrap_or("there is no such account"),
            )));
        }
        let known = own.as_deref().and_then(groups_of).unwrap_or(vec![uid]);
        let gid = if known.contains(&credentials.gid) { credentials.gid } else { known[0] };
        let groups = credentials.groups.iter().copied().filter(|it| known.contains(it)).collect();
        Ok(Self::new(Credentials { uid, gid, groups }))
    }

    /// The same, for a token's maker. They have only those of their groups then that they still have.
    pub(crate) fn bearing(token: Arc<Token>) -> Result<Self, Failure> {
        let credentials =
            Credentials { uid: token.uid, gid: token.gid, groups: token.groups.clone() };
        let voucher =
            Voucher { node: None, credentials, user: token.account.clone(), is_own: false };
        let caller = Self::vouched_for(&voucher).map_err(|_| {
            Failure::Unauthenticated(
                "the account that made that token is gone, or has changed".to_owned(),
            )
        })?;
        let account = User::from_uid(token.uid.into()).ok().flatten();
        Ok(Self { has_powers: token.has_powers, token: Some(token), account, ..caller })
    }

    /// The node that vouches for them, or did when they made their token.
    pub(crate) fn node(&self) -> Option<&String> {
        let of_token = || Some(&self.token.as_ref()?.origin.as_ref()?.0);
        self.voucher.as_ref().map(|it| &it.0).or_else(of_token)
    }

    fn would_be_admin(&self, policy: &Policy) -> bool {
        peer::is_privileged(self.credentials.uid) || self.identity.is_among(&policy.admins)
    }

    pub(crate) fn is_admin(&self, policy: &Policy) -> bool {
        self.has_powers && self.would_be_admin(policy)
    }

    /// `act` completes "only an administrator may".
    pub(crate) fn check_admin(&self, policy: &Policy, act: &str) -> Result<(), Failure> {
        let refusal = || {
            let node = self.node().filter(|_| self.would_be_admin(policy));
            let hint = node
                .map(|node| format!(", and {node} is not trusted with an administrator's powers"));
            Failure::Forbidden(format!(
                "only an administrator may {act}{}",
                hint.unwrap_or_default()
            ))
        };
        self.is_admin(policy).ok_or_else(refusal)
    }

    /// Its submitter may control a job, and so may the administrators of the site or of its queue.
    pub(crate) fn check_control(
        &self,
        policy: &Policy,
        submission: &Submission,
        id: u64,
    ) -> Result<(), Failure> {
        let is_allowed = submission.uid == self.credentials.uid
            || self.is_admin(policy)
            || (self.has_powers && policy.access(&submission.job.queue).is_admin(&self.identity));
        let submitter = &submission.job.submitter;
        is_allowed.ok_or_else(|| {
            Failure::Forbidden(format!(
                "only {submitter}, who submitted job {id}, or an administrator may do that"
            ))
        })
    }

    /// The user that the server runs as.
    pub(crate) fn of_server() -> Self {
        Self::new(Credentials {
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
            groups: Vec::new(),
        })
    }
}

/// The primary one first.
fn groups_of(user: &str) -> Option<Vec<u32>> {
    let account = User::from_name(user).ok()??;
    let all = getgrouplist(&CString::new(user).ok()?, account.gid).ok()?;
    Some([account.gid].into_iter().chain(all).map(|gid| gid.as_raw()).collect())
}

/// The groups of someone who is charged for a job, and who need not have an account.
pub fn identity_of(user: String) -> Identity {
    let groups = group_names(groups_of(&user).into_iter().flatten());
    Identity { user, groups }
}

fn group_names(gids: impl Iterator<Item = u32>) -> Vec<String> {
    let name = |gid: u32| {
        Group::from_gid(gid.into()).ok().flatten().map_or_else(|| gid.to_string(), |it| it.name)
    };
    gids.unique().map(name).collect()
}
