//! A client's requests, each passed to the scheduler or answered from the store.

mod access;
mod backup;
mod doctor;
mod figures;
mod frameworks;
mod steps;
mod views;
mod vigil;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use apportion_api::administration::Administration;
use apportion_api::frame::Link;
use apportion_api::{Action, Failure, NewJob, Request, Response};
use apportion_engine::{Identity, Subject};
use apportion_notation::document::Document;
use apportion_notation::usage;
use tokio::sync::{Mutex, OwnedMutexGuard, watch};

use self::vigil::Vigil;
use crate::caller::{self, Caller};
use crate::convert;
use crate::keyring::Kind;
use crate::ration::Ration;
use crate::scheduler::{Fault, Scheduler};
use crate::search;
use crate::shared::Shared;
use apportion_front::rows::share_row;

const MOST_IDS: usize = 1_000_000;

/// How long a costly look may wait for its turn.
const LONGEST_QUEUE: Duration = Duration::from_secs(5);

/// One caller's requests.
#[derive(Clone, Debug)]
pub struct Session {
    shared: Arc<Shared>,
    caller: Arc<Caller>,
    changes: watch::Receiver<()>,
    opened: Instant,
    is_onlooker: bool,
    vigil: Vigil,
}

impl Session {
    pub(crate) fn new(shared: Arc<Shared>, caller: Arc<Caller>) -> Self {
        let changes = shared.scheduler.changes.clone();
        let is_onlooker = caller.token.as_ref().is_some_and(|it| it.read_only);
        Self {
            shared,
            caller,
            changes,
            opened: Instant::now(),
            is_onlooker,
            vigil: Vigil::default(),
        }
    }

    pub(crate) async fn serve(mut self, mut link: Link) -> io::Result<()> {
        loop {
            let request = match link.receive().await {
                // Were it only hung up on, a client would ask again and again.
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    let cause =
                        format!("{error}; is the client of another release than the server?");
                    return link.send_last(&Err::<Response, _>(Failure::Invalid(cause))).await;
                }
                request => request?,
            };
            let answer = tokio::select! {
                biased;
                answer = self.answer(request) => answer,
                // A client says nothing while it waits, so this is its hanging up.
                _ = link.receive::<()>() => return Ok(()),
            };
            link.send(&answer).await?;
        }
    }

    /// Carries a request out, if the caller may make it.
    pub async fn answer(&mut self, request: Request) -> Result<Response, Failure> {
        self.check_standing().await?;
        let revokes_itself =
            matches!(&request, Request::RevokeToken(id) if Some(&**id) == self.token());
        if !request.only_looks() && !revokes_itself {
            self.check_not_read_only()?;
        }
        let may_wait = matches!(request, Request::Events(_) | Request::Log { .. });
        let answer = self.dispatch(request).await?;
        if may_wait {
            self.check_standing().await?;
        }
        Ok(answer)
    }

    async fn dispatch(&mut self, request: Request) -> Result<Response, Failure> {
        let (scheduler, caller) = (self.shared.scheduler.clone(), Arc::clone(&self.caller));
        match request {
            Request::StartStep(address, step) => self.start_step(address, *step).await,
            Request::Step(address, call) => self.call_step(address, call).await,
            Request::Invite(invitation) => {
                scheduler.write(move |it| it.invite(&caller, invitation)).await
            }
            Request::Diagnose => self.diagnose().await.map(Response::Diagnoses),
            Request::Control(_, ids) | Request::Progress { ids, .. } if ids.len() > MOST_IDS => {
                Err(Failure::Invalid(format!("a request may name at most {MOST_IDS} jobs")))
            }
            Request::Submit(mut job) => {
                let charged = self.charged(&mut job).await?;
                scheduler.write(move |it| it.submit(&caller, charged, *job)).await
            }
            Request::DryRun(mut job) => {
                let charged = self.charged(&mut job).await?;
                let why = self.rehearse(move |it| it.dry_run(&caller, charged, *job)).await??;
                Ok(Response::Why(Box::new(why)))
            }
            Request::Why(id) => self.why(id).await,
            Request::Update(id, revision) => scheduler
                .write(move |it| it.update(&caller, id, &revision))
                .await
                .map(Response::Done),
            Request::Administer { key, act } => {
                let subject = subject_of(&act).await?;
                scheduler
                    .write(move |it| it.administer(&caller, &key, act, subject))
                    .await
                    .map(Response::Done)
            }
            Request::List(listing) => self.list(listing).await,
            Request::Control(action, ids) => {
                self.control(action, ids.into()).await.map(Response::Changed)
            }
            Request::Signal(id, signal, audience) => {
                let count =
                    scheduler.write(move |it| it.signal(&caller, id, signal, audience)).await?;
                Ok(Response::Changed(vec![count]))
            }
            Request::Jobs { filter, from, most } => {
                let viewer = self.viewer().await?;
                let (rows, next) = self
                    .query(move |store| search::page(store, &filter, (from, most), viewer))
                    .await?;
                Ok(Response::Jobs { rows: self.explain_waits(rows).await?, next })
            }
            Request::Rows(ids) => {
                let viewer = self.viewer().await?;
                let rows = self.query(move |store| search::rows(store, &ids, viewer)).await?;
                Ok(Response::Jobs { rows: self.explain_waits(rows).await?, next: None })
            }
            Request::Show(id) => Ok(Response::Job(Box::new(self.show(id).await?))),
            Request::Consumption(id) => self.consumption(id).await.map(Response::Consumption),
            Request::Overview => Ok(Response::Overview(Box::new(self.overview().await?))),
            Request::ShareHistory(span) => {
                self.share_history(span).await.map(Response::ShareHistory)
            }
            Request::Report(query) => self.report(query).await,
            Request::Events(after) => self.events(after).await,
            Request::CreateToken(new) => {
                self.make_token(new, Kind::Stored).await.map(Response::Token)
            }
            Request::RevokeToken(id) => self.revoke_token(id).await.map(Response::Done),
            Request::SignIn { digest, for_wall } => {
                self.sign_in(digest, for_wall).await.map(Response::SignIn)
            }
            Request::Progress { ids, seen } => {
                self.progress(ids, seen).await.map(Response::Progress)
            }
            Request::Log { id, offset, follow } => self.log(id, offset, follow).await,
            Request::Shares => {
                let shares = self.survey(|it| it.engine.shares(it.clock.now())).await?;
                Ok(Response::Shares(shares.into_iter().map(share_row).collect()))
            }
            Request::Cycle(action) => {
                scheduler.write(move |it| it.steer(&caller, action)).await.map(Response::Plan)
            }
            Request::Policy => {
                let nodes = self
                    .survey(|it| {
                        it.engine.nodes().cloned().map(apportion_front::rows::node_row).collect()
                    })
                    .await?;
                let text = self.query(|store| Ok(store.policy()?)).await?;
                Ok(Response::Policy { revision: convert::revision_of(&text), text, nodes })
            }
            Request::ApplyPolicy { name, text, replaces, dry_run: false } => {
                let apply = move |it: &mut Scheduler| {
                    replaces
                        .iter()
                        .try_for_each(|revision| it.check_revision(&caller, revision))?;
                    it.apply_policy(&caller, &Document { name, text }, None)
                };
                scheduler.write(apply).await.map(Response::Applied)
            }
            Request::ApplyPolicy { name, text, dry_run: true, .. } => {
                let preview = self.rehearse(move |it| {
                    let (policy, warnings) =
                        it.review_policy(&caller, &Document { name, text }, None)?;
                    let (policy, rehearsal) = (it.amended(&policy), it.rehearsal());
                    Ok(move || rehearsal.preview(policy, warnings))
                });
                preview.await.map(Response::Preview)
            }
        }
    }

    async fn charged(&self, job: &mut NewJob) -> Result<Identity, Failure> {
        match job.charge_to.take().filter(|user| *user != self.caller.identity.user) {
            Some(user) => blocking(|| caller::identity_of(user)).await,
            None => Ok(self.caller.identity.clone()),
        }
    }

    /// `copy` runs in the scheduler's turn, and what it returns on another thread. One runs at a
    /// time, so that however many ask, the scheduler spends only part of its time on copies.
    async fn rehearse<T: Send + 'static, Work: FnOnce() -> T + Send + 'static>(
        &self,
        copy: impl FnOnce(&mut Scheduler) -> Result<Work, Fault> + Send + 'static,
    ) -> Result<T, Failure> {
        let ration = self.await_ration(&self.shared.copies).await?;
        let turn = Arc::clone(&self.shared.stage).lock_owned().await;
        let work = self.shared.scheduler.read(|it| spending(ration, || it.attempt(copy))).await??;
        blocking(move || {
            let _turn = turn;
            work()
        })
        .await
    }

    /// For a look whose cost grows with the cluster.
    async fn survey<T: Send + 'static>(
        &self,
        look: impl FnOnce(&mut Scheduler) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let ration = self.await_ration(&self.shared.listings).await?;
        self.shared.scheduler.read(|it| spending(ration, || look(it))).await
    }

    /// Only callers with tokens are rationed, since pages and scripts ask without end.
    async fn await_ration(
        &self,
        ration: &Arc<Mutex<Ration>>,
    ) -> Result<Option<OwnedMutexGuard<Ration>>, Failure> {
        if self.caller.token.is_none() {
            return Ok(None);
        }
        let ration = tokio::time::timeout(LONGEST_QUEUE, Arc::clone(ration).lock_owned()).await;
        let ration = ration.map_err(|_| {
            Failure::Busy("too many are asking for this; try again shortly".to_owned())
        })?;
        if !ration.delay().is_zero() {
            tokio::time::sleep(ration.delay()).await;
        }
        Ok(Some(ration))
    }

    async fn control(&self, action: Action, ids: Arc<[u64]>) -> Result<Vec<u64>, Failure> {
        let attempt = || {
            let (caller, ids) = (Arc::clone(&self.caller), Arc::clone(&ids));
            self.shared.scheduler.write(move |it| it.control(&caller, action, &ids))
        };
        match attempt().await {
            // If this was the write that found the disk full, running jobs can still be stopped.
            Err(Failure::Unavailable(_)) if action == Action::Cancel => attempt().await,
            result => result,
        }
    }
}

fn spending<T>(ration: Option<OwnedMutexGuard<Ration>>, work: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let result = work();
    if let Some(mut it) = ration {
        it.spend(began.elapsed());
    }
    result
}

/// Whom a change of usage is about. A user's groups say where their jobs go.
async fn subject_of(act: &Administration) -> Result<Option<Subject>, Failure> {
    let Administration::Usage(order) = act else { return Ok(None) };
    Ok(Some(match usage::subject(&order.who).map_err(Failure::Invalid)? {
        Subject::User(Identity { user, .. }, queue) => {
            Subject::User(blocking(|| caller::identity_of(user)).await?, queue)
        }
        other => other,
    }))
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Failure::Unavailable(error.to_string()))
}
