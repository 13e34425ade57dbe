//! Who a session's caller still is, and their tokens.

use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use apportion_api::access::{NewToken, TokenRow};
use apportion_api::{Credentials, Failure};
use serde_bytes::ByteBuf;

use super::Session;
use crate::keyring::Kind;
use crate::listing;

const CODE_LIFE_MS: u64 = 10 * 60 * 1000;

impl Session {
    /// The caller's name.
    pub fn user(&self) -> &str {
        &self.caller.identity.user
    }

    /// The caller's ids.
    pub fn credentials(&self) -> &Credentials {
        &self.caller.credentials
    }

    /// The home folder and the shell of a caller who showed a token, if they have an account.
    pub fn login(&self) -> Option<(&[u8], &[u8])> {
        let account = self.caller.account.as_ref()?;
        Some((account.dir.as_os_str().as_bytes(), account.shell.as_os_str().as_bytes()))
    }

    /// The id of the token that the caller showed.
    pub fn token(&self) -> Option<&str> {
        self.caller.token.as_ref().map(|it| it.id.as_str())
    }

    /// Whether that token gives more than others on this machine have, and will still be good after a restart.
    pub fn has_lasting_powers(&self) -> bool {
        let is_browsers =
            |id| self.shared.keyring.lock().get(id).is_some_and(|it| it.kind == Kind::Browser);
        (!self.is_onlooker || self.shared.personal)
            && self.token().is_some_and(|id| !is_browsers(id))
    }

    /// The same caller, seeing only what everyone does.
    pub fn as_onlooker(&self) -> Self {
        Self { is_onlooker: true, ..self.clone() }
    }

    /// Refuses a caller whose token is only for looking.
    pub fn check_not_read_only(&self) -> Result<(), Failure> {
        let refusal = || {
            Failure::Forbidden(
                "this token is read-only, and sees only what everyone does".to_owned(),
            )
        };
        (!self.is_onlooker).ok_or_else(refusal)
    }

    /// Whether the caller has an administrator's powers.
    pub async fn is_admin(&self) -> bool {
        self.viewer().await.is_ok_and(|it| it.admin)
    }

    /// Whether the caller may cancel, hold and release a job.
    pub async fn may_control(&self, id: u64) -> bool {
        let Ok(submission) = self.query(move |store| listing::find(store, id)).await else {
            return false;
        };
        let caller = Arc::clone(&self.caller);
        let check = self
            .shared
            .scheduler
            .read(move |it| caller.check_control(it.engine.policy(), &submission, id));
        !self.is_onlooker && check.await == Ok(Ok(()))
    }

    /// Fails if the token or the node has been revoked, or the user's job there has ended.
    pub async fn check_standing(&self) -> Result<(), Failure> {
        let caller = Arc::clone(&self.caller);
        caller.token.iter().try_for_each(|it| self.shared.keyring.find(&it.digest).map(drop))?;
        if caller.node().is_some() {
            self.shared.scheduler.read(move |it| it.check_still_vouched(&caller)).await??;
        }
        Ok(())
    }

    pub(super) async fn make_token(&self, new: NewToken, kind: Kind) -> Result<TokenRow, Failure> {
        let (keyring, caller) = (self.shared.keyring.clone(), Arc::clone(&self.caller));
        self.shared.scheduler.write(move |it| it.make_token(&keyring, &caller, new, kind)).await
    }

    pub(super) async fn revoke_token(&self, id: String) -> Result<String, Failure> {
        let (keyring, caller) = (self.shared.keyring.clone(), Arc::clone(&self.caller));
        self.shared.scheduler.write(move |it| it.revoke_token(&keyring, &caller, &id)).await
    }

    /// Returns the dashboard's address.
    pub(super) async fn sign_in(&self, digest: ByteBuf, for_wall: bool) -> Result<String, Failure> {
        let address = self.shared.web.clone().ok_or_else(|| {
            Failure::Invalid(
                "this server has no dashboard, since it was started with --web off".to_owned(),
            )
        })?;
        let name = if for_wall { "a wall display" } else { "a browser" }.to_owned();
        let code = NewToken { digest, name, lifetime_ms: Some(CODE_LIFE_MS), read_only: for_wall };
        self.make_token(code, Kind::Code { for_wall }).await.map(|_| address)
    }
}
