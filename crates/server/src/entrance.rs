//! The way in for a front end on another thread, whose callers show tokens.

use std::sync::Arc;
use std::time::{Duration, Instant};

use apportion_api::Failure;
use apportion_store::records::Token;
use apportion_trust::digest;
use tokio::sync::watch;

use crate::caller::Caller;
use crate::keyring::{self, Kind, Pass};
use crate::pods::{Books, Link, Orders};
use crate::scheduler::Scheduler;
use crate::session::{Session, blocking};
use crate::shared::Shared;

/// How long a change to an account or its groups may go unnoticed.
const ACCOUNT_LIFE: Duration = Duration::from_secs(60);
const BROWSER_LIFE_MS: u64 = 30 * 24 * 60 * 60 * 1000;

/// Leads to a server whenever that leads its cluster.
#[derive(Clone, Debug)]
pub struct Entrance(pub(crate) watch::Receiver<Option<Arc<Shared>>>);

impl Entrance {
    fn shared(&self) -> Result<Arc<Shared>, Failure> {
        let shared = self.0.borrow().clone().filter(|it| *it.ready.borrow());
        shared.ok_or_else(|| {
            Failure::Unreachable(
                "this server is starting, or is standing by for another".to_owned(),
            )
        })
    }

    /// Whether it leads and takes changes. That costs the scheduler nothing.
    pub fn readiness(&self) -> Result<(), Failure> {
        let is_writable = *self.shared()?.scheduler.is_writable.borrow();
        is_writable
            .ok_or_else(|| Failure::Unavailable("the server cannot write its state".to_owned()))
    }

    /// A session as the user whose token has this secret.
    pub async fn admit(&self, secret: &str) -> Result<Session, Failure> {
        let shared = self.shared()?;
        let Pass { token, caller, .. } = shared.keyring.find(&digest(secret.as_bytes()))?;
        let caller = match caller.filter(|(_, found)| found.elapsed() < ACCOUNT_LIFE) {
            Some((caller, _)) => caller,
            None => {
                let id = token.id.clone();
                let caller = Arc::new(blocking(|| Caller::bearing(token)).await??);
                let found = Some((Arc::clone(&caller), Instant::now()));
                shared.keyring.lock().entry(id).and_modify(|pass| pass.caller = found);
                caller
            }
        };
        let session = Session::new(shared, caller);
        session.check_standing().await.map(|()| session)
    }

    /// For the back end that speaks to Kubernetes, in place of any former link.
    pub async fn link_pods(&self) -> Result<(Link, Books, Orders), Failure> {
        let scheduler = self.shared()?.scheduler.clone();
        let (number, books, orders) = scheduler.write(Scheduler::link_pods).await?;
        Ok((Link { scheduler, number }, books, orders))
    }

    /// Exchanges the code of a sign-in link for the secret of a token.
    pub async fn redeem(&self, code: &str) -> Result<String, Failure> {
        let shared = self.shared()?;
        let (model, for_wall) =
            shared.keyring.take_code(&digest(code.as_bytes())).ok_or_else(|| {
                Failure::Unauthenticated(
                    "this link has been used, or is too old; `apportion web` prints another"
                        .to_owned(),
                )
            })?;
        let (secret, made) = (apportion_trust::secret(), keyring::time_of_day_ms());
        let digest = digest(secret.as_bytes());
        let token = Token {
            id: keyring::id_of(&digest),
            digest: digest.into(),
            made,
            expires: (!for_wall).then_some(made + BROWSER_LIFE_MS),
            ..Token::clone(&model)
        };
        let (keyring, kind) =
            (shared.keyring.clone(), if for_wall { Kind::Stored } else { Kind::Browser });
        shared.scheduler.write(move |it| it.add_token(&keyring, token, kind)).await.map(|_| secret)
    }
}
