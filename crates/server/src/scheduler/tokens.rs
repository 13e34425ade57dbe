//! Making and revoking tokens.

use std::collections::BTreeSet;

use apportion_api::Failure;
use apportion_api::access::{NewToken, TokenRow};
use apportion_notation::name;
use apportion_store::records::{Token, Trust};
use itertools::Itertools;

use super::validation::first_of;
use super::{Fault, Scheduler};
use crate::caller::Caller;
use crate::convert::LONGEST_MS;
use crate::keyring::{self, DIGEST_BYTES, Keyring, Kind};

/// Of each kind.
const MOST_PER_USER: usize = 100;

impl Scheduler {
    pub(crate) fn keyring(&self) -> apportion_store::Result<Keyring> {
        let keyring = Keyring::default();
        self.store.tokens()?.into_iter().for_each(|token| keyring.add(token, Kind::Stored));
        Ok(keyring)
    }

    /// A token can do no more than its maker, and lasts no longer than what vouched for them.
    pub(crate) fn make_token(
        &mut self,
        keyring: &Keyring,
        caller: &Caller,
        new: NewToken,
        kind: Kind,
    ) -> Result<TokenRow, Fault> {
        let NewToken { digest, name, lifetime_ms, read_only } = new;
        name::check("token's name", &name.replace('/', "-")).map_err(Failure::Invalid)?;
        first_of([
            (digest.len() != DIGEST_BYTES, "that is not a SHA-256"),
            (
                lifetime_ms.is_some_and(|it| it == 0 || it > LONGEST_MS),
                "a token may last from 1ms to 100 years",
            ),
        ])
        .map_err(Failure::Invalid)?;
        let parent = caller.token.as_deref();
        if parent.is_some_and(|it| keyring.find(&it.digest).is_ok_and(|it| it.kind != Kind::Stored))
        {
            return Err(Failure::Forbidden(
                "a browser may not make tokens; use `apportion token create`".to_owned(),
            )
            .into());
        }
        let made = self.clock.time_of_day_ms();
        let token = Token {
            id: keyring::id_of(&digest),
            digest,
            name,
            account: Some(caller.identity.user.clone())
                .filter(|it| *it != caller.credentials.uid.to_string()),
            uid: caller.credentials.uid,
            gid: caller.credentials.gid,
            groups: caller.credentials.groups.clone(),
            has_powers: caller.has_powers && !read_only,
            origin: self.origin_of(caller)?,
            parent: parent.map(|it| it.id.clone()),
            read_only,
            made,
            expires: lifetime_ms
                .map(|it| made + it)
                .into_iter()
                .chain(parent.and_then(|it| it.expires))
                .min(),
        };
        self.add_token(keyring, token, kind)
    }

    fn origin_of(&self, caller: &Caller) -> Result<Option<(String, [u8; 16])>, Failure> {
        let Some((name, _)) = &caller.voucher else {
            return Ok(caller.token.as_ref().and_then(|it| it.origin.clone()));
        };
        let enrolment =
            self.nodes.find(name).and_then(|key| self.nodes[key].record.enrolment.as_ref());
        let enrolment = enrolment.filter(|it| it.trust != Trust::Jobs).ok_or_else(|| {
            Failure::Forbidden(format!(
                "{name} vouches for you only while your job runs there, so make tokens on a login machine"
            ))
        })?;
        Ok(Some((name.clone(), enrolment.id)))
    }

    pub(crate) fn add_token(
        &mut self,
        keyring: &Keyring,
        token: Token,
        kind: Kind,
    ) -> Result<TokenRow, Fault> {
        let same = keyring
            .lock()
            .get(&token.id)
            .map(|it| it.token.digest == token.digest && it.token.uid == token.uid);
        if same == Some(false) {
            return Err(Failure::Conflict("another token has that id; try again".to_owned()).into());
        }
        let theirs = keyring
            .lock()
            .values()
            .filter(|it| it.token.uid == token.uid && it.kind == kind)
            .map(|it| it.token.clone())
            .collect_vec();
        let (current, expired): (Vec<_>, Vec<_>) =
            theirs.into_iter().partition(|it| keyring::is_current(it));
        let surplus =
            current.iter().min_by_key(|it| it.made).filter(|_| current.len() >= MOST_PER_USER);
        if kind == Kind::Stored {
            self.check_writable()?;
            if surplus.is_some() {
                return Err(Failure::Invalid(format!(
                    "you already have {MOST_PER_USER} tokens; revoke one first"
                ))
                .into());
            }
            expired.iter().try_for_each(|it| self.store.remove_token(&it.id))?;
            self.store.add_token(&token)?;
        }
        expired.iter().chain(surplus).for_each(|it| drop(keyring.lock().remove(&it.id)));
        let row = keyring::row(&token);
        keyring.add(token, kind);
        Ok(row)
    }

    /// Those that were made with it go too.
    pub(crate) fn revoke_token(
        &mut self,
        keyring: &Keyring,
        caller: &Caller,
        id: &str,
    ) -> Result<String, Fault> {
        // The store has any whose revocation failed to commit.
        let stored = self.store.tokens()?;
        let held = keyring.lock().get(id).map(|it| Token::clone(&it.token));
        let may_revoke =
            |it: &Token| it.uid == caller.credentials.uid || caller.is_admin(self.engine.policy());
        let token =
            held.or_else(|| stored.iter().find(|it| it.id == id).cloned()).filter(may_revoke);
        let token = token.ok_or_else(|| Failure::Missing(format!("you have no token {id:?}")))?;
        let mut doomed = BTreeSet::from([id]);
        let is_child = |it: &Token, doomed: &BTreeSet<&str>| {
            !doomed.contains(&*it.id) && it.parent.as_deref().is_some_and(|it| doomed.contains(it))
        };
        while let Some(child) = stored.iter().find(|it| is_child(it, &doomed)) {
            doomed.insert(&child.id);
        }
        keyring.lock().retain(|id, _| !doomed.contains(&**id));
        for token in stored.iter().filter(|it| doomed.contains(&*it.id)) {
            self.check_writable()?;
            self.store.remove_token(&token.id)?;
        }
        let done = match doomed.len() - 1 {
            0 => format!("revoked token {id}"),
            more => format!("revoked token {id}, and {more} made with it"),
        };
        if token.uid != caller.credentials.uid {
            self.log(caller, None, format!("{done}, of {}", keyring::row(&token).user))?;
        }
        Ok(done)
    }
}
