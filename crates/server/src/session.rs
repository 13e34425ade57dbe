//! One connection, of a client or an agent.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use apportion_api::administration::{Administration, AuditRow};
use apportion_api::frame::Link;
use apportion_api::node::{FromAgent, LogChunk, NodeInfo, Notice, ToAgent};
use apportion_api::{
    Action, Credentials, Failure, Hello, JobDetail, JobRow, Listing, NewJob, Request, Response,
    Role, State, Tenure, VERSION,
};
use apportion_engine::{self as engine, Identity, JobId, Subject};
use apportion_notation::document::Document;
use apportion_notation::{explain, usage};
use apportion_store::Reader;
use tokio::sync::{mpsc, watch};

use crate::caller::{self, Caller};
use crate::convert::{self, seconds, share_row};
use crate::handle::Handle;
use crate::listing::{self, Viewer};
use crate::scheduler::{AgentLink, Fault, Scheduler};

/// A waiting request looks again no more often than a tenth of the time that its connection has
/// been open, up to this. So a short job is answered at once, and a long array is watched cheaply.
const SLOWEST_LOOK: Duration = Duration::from_millis(50);
/// The same, for how long a log may grow unnoticed.
const SLOWEST_LOG_LOOK: Duration = Duration::from_millis(200);
const MOST_IDS: usize = 1_000_000;
/// The most entries of the audit log that one answer has.
const MOST_ACTS: u32 = 50_000;

/// What all connections share.
#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) scheduler: Handle,
    pub(crate) database: PathBuf,
    pub(crate) idle_readers: Mutex<Vec<Reader>>,
    /// Held while a copy of the engine is in use.
    pub(crate) stage: Arc<tokio::sync::Mutex<()>>,
    /// Clients are answered once this is true.
    pub(crate) ready: watch::Sender<bool>,
}

pub(crate) async fn serve(
    shared: Arc<Shared>,
    mut link: Link,
    credentials: Credentials,
    connection: u64,
) -> io::Result<()> {
    let Hello { version, role } = link.receive().await?;
    let mismatch = (version != VERSION)
        .then(|| format!("the server speaks protocol {VERSION}, not {version}"));
    match (role, mismatch) {
        (Role::Client, Some(message)) => {
            link.send(&Err::<Response, _>(Failure::Invalid(message))).await
        }
        (Role::Agent(_), Some(message)) => link.send(&ToAgent::Refused(message)).await,
        (Role::Agent(_), None) if !caller::is_trusted(credentials.uid) => {
            link.send(&ToAgent::Refused(
                "only root and the server's own user may add a node".to_owned(),
            ))
            .await
        }
        (Role::Agent(info), None) => {
            let result = serve_agent(&shared, link, info, connection).await;
            let _ = shared.scheduler.read(move |scheduler| scheduler.leave(connection)).await;
            result
        }
        (Role::Client, None) => {
            let caller = Arc::new(tokio::task::spawn_blocking(|| Caller::new(credentials)).await?);
            let _ = shared.ready.subscribe().wait_for(|&ready| ready).await;
            let changes = shared.scheduler.changes.clone();
            Session { shared, caller, changes, opened: Instant::now() }.serve(link).await
        }
    }
}

async fn serve_agent(
    shared: &Shared,
    mut link: Link,
    info: NodeInfo,
    connection: u64,
) -> io::Result<()> {
    let FromAgent::Notice(Notice::Inventory(inventory)) = link.receive().await? else {
        return Err(io::Error::other("an agent did not start with its inventory"));
    };
    let (sender, mut orders) = mpsc::unbounded_channel();
    let agent = AgentLink { connection, info, sender };
    let joined = shared.scheduler.write(|scheduler| scheduler.join(agent, inventory)).await;
    shared.ready.send_replace(true);
    match joined {
        Err(Failure::Invalid(reason)) => return link.send(&ToAgent::Refused(reason)).await,
        Err(failure) => return Err(io::Error::other(failure)),
        Ok(()) => {}
    }
    loop {
        tokio::select! {
            // All that is ready is queued before anything is written, so that it goes as one.
            biased;
            order = orders.recv() => match order {
                Some(order) => link.queue(&order)?,
                None => return Ok(()),
            },
            message = link.receive() => {
                let message = message?;
                shared.scheduler.tell(move |scheduler| scheduler.hear(connection, message)).await;
            }
        }
    }
}

struct Session {
    shared: Arc<Shared>,
    caller: Arc<Caller>,
    changes: watch::Receiver<()>,
    opened: Instant,
}

impl Session {
    async fn serve(mut self, mut link: Link) -> io::Result<()> {
        loop {
            let request = link.receive().await?;
            let answer = tokio::select! {
                biased;
                answer = self.answer(request) => answer,
                // A client says nothing while it waits, so this is its hanging up.
                _ = link.receive::<()>() => return Ok(()),
            };
            link.send(&answer).await?;
        }
    }

    async fn answer(&mut self, request: Request) -> Result<Response, Failure> {
        let (scheduler, caller) = (self.shared.scheduler.clone(), Arc::clone(&self.caller));
        match request {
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
            Request::Jobs { filter, from } => {
                let viewer = self.viewer().await?;
                let (rows, next) =
                    self.query(move |store| listing::page(store, &filter, from, viewer)).await?;
                Ok(Response::Jobs { rows: self.explain_waits(rows).await?, next })
            }
            Request::Show(id) => Ok(Response::Job(Box::new(self.show(id).await?))),
            Request::Progress { ids, seen } => {
                let ids: Arc<[u64]> = ids.into();
                loop {
                    let ids = Arc::clone(&ids);
                    let progress = self.query(move |store| listing::progress(store, &ids)).await?;
                    if Some(progress) != seen {
                        return Ok(Response::Progress(progress));
                    }
                    self.pause(None).await;
                }
            }
            Request::Log { id, offset, follow } => self.log(id, offset, follow).await,
            Request::Shares => {
                let shares = scheduler.read(|it| it.engine.shares(it.clock.now())).await?;
                Ok(Response::Shares(shares.into_iter().map(share_row).collect()))
            }
            Request::Cycle(action) => {
                scheduler.write(move |it| it.steer(&caller, action)).await.map(Response::Plan)
            }
            Request::Policy => {
                let nodes = scheduler
                    .read(|it| it.engine.nodes().cloned().map(convert::node_row).collect())
                    .await?;
                Ok(Response::Policy { text: self.query(|store| Ok(store.policy()?)).await?, nodes })
            }
            Request::ApplyPolicy { name, text, dry_run: false } => {
                let apply = move |it: &mut Scheduler| {
                    it.apply_policy(&caller, &Document { name, text }, None)
                };
                scheduler.write(apply).await.map(Response::Applied)
            }
            Request::ApplyPolicy { name, text, dry_run: true } => {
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
        let turn = Arc::clone(&self.shared.stage).lock_owned().await;
        let work = self.shared.scheduler.read(|it| it.attempt(copy)).await??;
        blocking(move || (work(), turn).0).await
    }

    async fn why(&self, id: u64) -> Result<Response, Failure> {
        let viewer = self.viewer().await?;
        let read = move |store: &Reader| {
            Ok((listing::find(store, id)?, listing::detail(store, id, viewer)?.row.state))
        };
        let (submission, state) = self.query(read).await?;
        let why = self.rehearse(move |it| {
            let (rehearsal, jobs) = (it.rehearsal(), convert::job_range(submission.select(id)));
            // If the engine finds that it does not wait, it has started since the store was read.
            let state = if state == State::Pending { State::Running } else { state };
            Ok(move || rehearsal.why(&submission, jobs, (id, state)))
        });
        Ok(Response::Why(Box::new(why.await?)))
    }

    async fn show(&self, id: u64) -> Result<JobDetail, Failure> {
        let viewer = self.viewer().await?;
        let mut detail = self.query(move |store| listing::detail(store, id, viewer)).await?;
        if detail.tasks.is_none() {
            detail.row = self.explain_waits(vec![detail.row]).await?.remove(0);
            detail.tenure =
                self.shared.scheduler.read(move |it| it.engine.tenure(JobId(id))).await?.map(
                    |it| match it {
                        engine::Tenure::Own => Tenure::Own,
                        engine::Tenure::Borrowed => Tenure::Borrowed,
                        engine::Tenure::Loan => Tenure::Loan,
                        engine::Tenure::Nice => Tenure::Nice,
                    },
                );
        }
        Ok(detail)
    }

    async fn list(&self, listing: Listing) -> Result<Response, Failure> {
        let scheduler = &self.shared.scheduler;
        match listing {
            Listing::Usage => scheduler.read(|it| Response::Usage(it.usage_rows())).await,
            Listing::SetAside => scheduler.read(|it| Response::SetAside(it.set_aside_rows())).await,
            Listing::Maintenance => {
                scheduler.read(|it| Response::Maintenance(it.maintenance_rows())).await
            }
            Listing::Audit(most) => {
                let acts = self
                    .query(move |store| Ok(store.acts(most.min(MOST_ACTS))?))
                    .await?
                    .into_iter();
                let rows = acts.map(|(id, act)| AuditRow {
                    id,
                    at: seconds(act.at),
                    user: act.user,
                    action: act.text,
                });
                Ok(Response::Audit(rows.collect()))
            }
        }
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

    async fn log(&mut self, id: u64, offset: u64, follow: bool) -> Result<Response, Failure> {
        let viewer = self.viewer().await?;
        loop {
            // The state is read first, so that "ended" means that nothing was written afterwards.
            let (state, source) =
                self.query(move |store| listing::log_source(store, id, viewer)).await?;
            let ask = self.shared.scheduler.read(move |it| {
                let source = source.filter(|_| it.log_is_ready(JobId(id)))?;
                Some((
                    it.read_log(&source.node, source.credentials, source.path.into(), offset),
                    source.node,
                ))
            });
            let chunk = match ask.await? {
                None => Some(LogChunk { next: offset, ..LogChunk::default() }),
                Some((answer, node)) => match answer.await {
                    Ok(result) => Some(result.map_err(Failure::Invalid)?),
                    Err(_) if follow => None,
                    Err(_) => {
                        return Err(Failure::Unavailable(format!(
                            "the log is on {node}, which is out of contact"
                        )));
                    }
                },
            };
            let is_news = |chunk: &LogChunk| {
                state.has_ended() || chunk.next != offset || !chunk.bytes.is_empty()
            };
            if let Some(chunk) = chunk.filter(|chunk| !follow || is_news(chunk)) {
                return Ok(Response::Log { chunk, ended: state.has_ended() });
            }
            let growing = (state != State::Pending).then(|| {
                (self.opened.elapsed() / 10).clamp(Duration::from_millis(10), SLOWEST_LOG_LOOK)
            });
            self.pause(growing).await;
        }
    }

    /// Waits for a commit, or at most `longest`.
    async fn pause(&mut self, longest: Option<Duration>) {
        let least = (self.opened.elapsed() / 10).min(SLOWEST_LOOK);
        let start = tokio::time::Instant::now();
        let _ =
            tokio::time::timeout(longest.unwrap_or(Duration::MAX), self.changes.changed()).await;
        if least.as_millis() > 0 {
            tokio::time::sleep_until(start + least).await;
        }
        self.changes.mark_unchanged();
    }

    async fn viewer(&self) -> Result<Viewer, Failure> {
        let (caller, uid) = (Arc::clone(&self.caller), self.caller.credentials.uid);
        let admin =
            self.shared.scheduler.read(move |it| caller.is_admin(it.engine.policy())).await?;
        Ok(Viewer { uid, admin })
    }

    async fn explain_waits(&self, mut rows: Vec<JobRow>) -> Result<Vec<JobRow>, Failure> {
        let is_pending = |row: &JobRow| row.state == State::Pending;
        let ids: Vec<_> =
            rows.iter().filter(|row| is_pending(row)).map(|row| JobId(row.id)).collect();
        let ask = self.shared.scheduler.read(|it| {
            (it.outage(), ids.into_iter().map(|id| it.engine.wait(id)).collect::<Vec<_>>())
        });
        let (outage, waits) = ask.await?;
        for (row, wait) in rows.iter_mut().filter(|row| is_pending(row)).zip(waits) {
            // With no answer, it has moved on since the store was read.
            let reason = || explain::wait(&wait.unwrap_or(engine::Wait::Turn));
            row.reason = Some(outage.map_or_else(reason, str::to_owned));
        }
        Ok(rows)
    }

    /// Reads the store on another thread.
    async fn query<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Reader) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Failure> {
        let shared = Arc::clone(&self.shared);
        let result = blocking(move || {
            let readers = || shared.idle_readers.lock().expect("a panic ends the process");
            let idle = readers().pop();
            let reader = idle.map_or_else(|| Reader::open(&shared.database), Ok)?;
            let result = reader.snapshot(query)?;
            readers().push(reader);
            result
        });
        result.await?.map_err(|fault| match fault {
            Fault::Refused(failure) => failure,
            Fault::Store(error) => {
                Failure::Unavailable(format!("the server cannot read its state: {error}"))
            }
        })
    }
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

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Failure::Unavailable(error.to_string()))
}
