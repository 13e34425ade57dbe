//! The tokens in force, in memory, so that a stranger's request costs the scheduler nothing.
//!
//! A browser's token is kept nowhere else. While the server is down anyone on its machine can take
//! its port, and so read what browsers hold for that address; that must be of no use afterwards.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use apportion_api::Failure;
use apportion_api::access::TokenRow;
use apportion_store::records::Token;

use crate::caller::Caller;
use crate::clock::Reading;
use crate::convert::seconds;

pub(crate) const DIGEST_BYTES: usize = 32;
const ID_BYTES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Stored,
    Browser,
    /// A code that is good only to be exchanged, once, for a token of one of the other kinds.
    Code {
        for_wall: bool,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct Pass {
    pub(crate) token: Arc<Token>,
    pub(crate) kind: Kind,
    /// Who that was, when it was last looked up.
    pub(crate) caller: Option<(Arc<Caller>, Instant)>,
}

/// By id.
#[derive(Clone, Debug, Default)]
pub(crate) struct Keyring(Arc<Mutex<BTreeMap<String, Pass>>>);

pub(crate) fn id_of(digest: &[u8]) -> String {
    hex::encode(&digest[..ID_BYTES])
}

pub(crate) fn time_of_day_ms() -> u64 {
    Reading::now().time_of_day.as_millis() as u64
}

pub(crate) fn is_current(token: &Token) -> bool {
    token.expires.is_none_or(|end| end > time_of_day_ms())
}

pub(crate) fn row(token: &Token) -> TokenRow {
    TokenRow {
        id: token.id.clone(),
        user: token.account.clone().unwrap_or_else(|| token.uid.to_string()),
        name: token.name.clone(),
        read_only: token.read_only,
        created: seconds(token.made),
        expires: token.expires.map(seconds),
    }
}

impl Keyring {
    pub(crate) fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Pass>> {
        self.0.lock().expect("a panic ends the process")
    }

    pub(crate) fn add(&self, token: Token, kind: Kind) {
        self.lock().insert(token.id.clone(), Pass { token: Arc::new(token), kind, caller: None });
    }

    /// The token with this digest, if it is in force.
    pub(crate) fn find(&self, digest: &[u8]) -> Result<Pass, Failure> {
        let pass = self.lock().get(&id_of(digest)).cloned();
        let pass = pass.filter(|it| it.token.digest == digest && is_current(&it.token));
        pass.filter(|it| !matches!(it.kind, Kind::Code { .. })).ok_or_else(|| {
            Failure::Unauthenticated(
                "that token is unknown, has expired, or was revoked".to_owned(),
            )
        })
    }

    /// Uses a code up. Also says whether it is for a wall.
    pub(crate) fn take_code(&self, digest: &[u8]) -> Option<(Arc<Token>, bool)> {
        let (mut passes, id) = (self.lock(), id_of(digest));
        let Kind::Code { for_wall } = passes.get(&id).filter(|it| it.token.digest == digest)?.kind
        else {
            return None;
        };
        Some((passes.remove(&id)?.token, for_wall)).filter(|it| is_current(&it.0))
    }

    /// Those of one user, or everyone's, oldest first.
    pub(crate) fn rows(&self, uid: Option<u32>) -> Vec<TokenRow> {
        let passes = self.lock();
        let tokens =
            passes.values().filter(|it| !matches!(it.kind, Kind::Code { .. })).map(|it| &*it.token);
        let tokens = tokens.filter(|it| is_current(it) && uid.is_none_or(|uid| uid == it.uid));
        let mut rows: Vec<_> = tokens.map(row).collect();
        rows.sort_by(|a, b| a.created.total_cmp(&b.created));
        rows
    }
}
