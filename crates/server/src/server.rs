//! Takes a state folder, and then leads the cluster or stands by to.

use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use apportion_api::folder;
use apportion_api::frame::Link;
use apportion_engine::NodeSpec;
use apportion_notation::document::Document;
use apportion_store::{self as store, Location, Reader, Store};
use apportion_trust::gateway::{self, Route};
use apportion_trust::{Authority, Key, peer};
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use crate::caller::Caller;
use crate::clock::{Clock, Reading};
use crate::connection;
use crate::entrance::Entrance;
use crate::handle::{self, Handle};
use crate::scheduler::{Scheduler, Settings};
use crate::shared::Shared;
use crate::{network, retention};

/// How often a standby tries for the store.
const STANDBY_PERIOD: Duration = Duration::from_millis(500);
/// How often servers that share a store look for each other in it.
const SURVEY_PERIOD: Duration = Duration::from_secs(1);
const ANNOUNCE_PERIOD: Duration = Duration::from_hours(24);

/// How a server is set up.
#[derive(Clone, Debug)]
pub struct Options {
    /// Its state folder.
    pub folder: PathBuf,
    /// Where its state is.
    pub store: Location,
    /// Where it listens for other machines, and the addresses by which they can reach that.
    pub network: Option<(SocketAddr, Vec<String>)>,
    /// The address of the dashboard that is served beside it.
    pub web: Option<String>,
    /// An agent is about to join, so clients wait for that and see the cluster whole.
    pub expects_agent: bool,
    /// The rest.
    pub settings: Settings,
}

impl Options {
    fn addresses(&self) -> &[String] {
        self.network.as_ref().map_or(&[], |(_, addresses)| addresses)
    }
}

/// A server that has its folder to itself.
pub struct Server {
    options: Options,
    /// With none, another server leads.
    scheduler: Option<Scheduler>,
    /// What the [`Entrance`] leads to.
    leader: watch::Sender<Option<Arc<Shared>>>,
    _lock: File,
}

fn is_deposed(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(store::Error::Deposed))
}

/// The inner error is one that may pass.
fn take_store(options: &Options) -> anyhow::Result<Result<Scheduler, anyhow::Error>> {
    let open = || {
        Scheduler::open(
            Store::open(&options.store)?,
            options.settings.clone(),
            Clock::new(Reading::now()),
        )
    };
    match open() {
        Err(error) if error.downcast_ref().is_some_and(store::Error::is_passing) => Ok(Err(error)),
        result => result.map(Ok).with_context(|| format!("cannot open {}", options.store)),
    }
}

impl Server {
    /// `lock` is from [`folder::take`].
    pub fn open(options: Options, lock: File) -> anyhow::Result<Self> {
        let scheduler = take_store(&options)?
            .inspect_err(|cause| tracing::info!("standing by: {cause:#}"))
            .ok();
        Ok(Self { options, scheduler, leader: watch::Sender::new(None), _lock: lock })
    }

    /// For a front end in this process.
    pub fn entrance(&self) -> Entrance {
        Entrance(self.leader.subscribe())
    }

    /// Whether another server leads.
    pub fn is_standby(&self) -> bool {
        self.scheduler.is_none()
    }

    /// Puts a policy in force before any job is scheduled. `joining` is any node that is about
    /// to, against which its warnings are worked out.
    pub fn apply_policy(
        &mut self,
        document: &Document,
        joining: Option<NodeSpec>,
    ) -> anyhow::Result<Vec<String>> {
        let Some(scheduler) = &mut self.scheduler else {
            return Ok(vec![
                "a standby applies no policy; use `apportion policy apply`".to_owned(),
            ]);
        };
        let warnings = scheduler.apply_policy(&Caller::of_server(), document, joining)?;
        scheduler.finish_batch()?.failure.map_or(Ok(warnings), |failure| Err(failure.into()))
    }

    /// Listens on the folder's socket, having found that the network's address is free.
    pub fn listen(&self) -> anyhow::Result<UnixListener> {
        self.options
            .network
            .iter()
            .try_for_each(|(address, _)| network::bind(*address).map(drop))?;
        folder::listen(&self.options.folder)
            .with_context(|| format!("cannot listen in {}", self.options.folder.display()))
    }

    /// Serves until `stop`, and returns how many jobs it leaves running, if it was leading.
    pub async fn run(
        mut self,
        listener: UnixListener,
        stop: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<Option<usize>> {
        tokio::select! {
            failed = self.serve(&listener) => match failed? {},
            stopped = stop => stopped?,
        }
        Ok(self.scheduler.map(|mut scheduler| {
            scheduler.close();
            scheduler.running_jobs()
        }))
    }

    async fn serve(&mut self, listener: &UnixListener) -> anyhow::Result<!> {
        let (options, servers) = (&self.options, watch::Sender::new(None));
        let turns = async {
            loop {
                if self.scheduler.is_none() {
                    self.scheduler = Some(stand_by(options, listener, servers.subscribe()).await?);
                    tracing::info!("this server now leads");
                }
                let scheduler = self.scheduler.as_mut().expect("it has just been made");
                let ended =
                    lead(options, scheduler, listener, servers.subscribe(), &self.leader).await;
                self.leader.send_replace(None);
                match ended {
                    Err(error) if options.store.is_shared() && is_deposed(&error) => {
                        tracing::warn!("standing by: {error:#}");
                        self.scheduler = None;
                    }
                    Err(error) => return Err(error),
                }
            }
        };
        tokio::select! {
            failed = turns => failed,
            never = survey(options, &servers) => match never {},
        }
    }
}

/// What the servers of one store know of each other.
#[derive(Clone, PartialEq)]
struct Survey {
    servers: Vec<String>,
    authority: Vec<u8>,
}

/// Says where this server is, and keeps finding out where the others are.
async fn survey(options: &Options, found: &watch::Sender<Option<Survey>>) -> ! {
    let own = options.addresses();
    if !options.store.is_shared() {
        std::future::pending::<!>().await;
    }
    let (mut reader, mut announced) = (None, None::<std::time::Instant>);
    loop {
        let is_due = announced.is_none_or(|at| at.elapsed() > ANNOUNCE_PERIOD);
        let (location, own, former) = (options.store.clone(), own.to_vec(), reader.take());
        let look = move || {
            if is_due {
                store::announce(&location, &own)?;
            }
            let reader = former.map_or_else(|| Reader::open(&location), Ok)?;
            let authority = reader.authority()?.unwrap_or_default().into_vec();
            store::Result::Ok((Survey { servers: reader.servers()?, authority }, reader))
        };
        if let Ok(Ok((survey, used))) = spawn_blocking(look).await {
            (reader, announced) =
                (Some(used), announced.filter(|_| !is_due).or(Some(std::time::Instant::now())));
            found.send_if_modified(|known| known.replace(survey.clone()) != Some(survey));
        }
        tokio::time::sleep(SURVEY_PERIOD).await;
    }
}

/// Passes this machine's clients on to the leader, until the store is free.
async fn stand_by(
    options: &Options,
    listener: &UnixListener,
    mut surveys: watch::Receiver<Option<Survey>>,
) -> anyhow::Result<Scheduler> {
    let take_over = async {
        loop {
            tokio::time::sleep(STANDBY_PERIOD).await;
            let options = options.clone();
            if let Ok(scheduler) = spawn_blocking(move || take_store(&options)).await?? {
                return Ok(scheduler);
            }
        }
    };
    let pass_on = async {
        loop {
            let survey = surveys.borrow_and_update().clone();
            let route = survey.and_then(|Survey { servers, authority }| {
                let dialler = Authority(Key::read(&authority).ok()?).standby_dialler().ok()?;
                Some(Route { node: None, dialler, servers })
            });
            let serve = async {
                match route {
                    Some(route) => {
                        let (_unchanging, route) = watch::channel(route);
                        gateway::serve(listener, route).await
                    }
                    None => {
                        peer::serve(listener, |stream, _| {
                            peer::turn_away(Link::new(stream), no_leader())
                        })
                        .await
                    }
                }
            };
            tokio::select! {
                never = serve => match never {},
                _ = surveys.changed() => {}
            }
        }
    };
    tokio::select! {
        scheduler = take_over => scheduler,
        never = pass_on => never,
    }
}

fn no_leader() -> apportion_api::Failure {
    apportion_api::Failure::Unreachable(
        "this server is standing by, and cannot reach its database".to_owned(),
    )
}

async fn lead(
    options: &Options,
    scheduler: &mut Scheduler,
    listener: &UnixListener,
    surveys: watch::Receiver<Option<Survey>>,
    leader: &watch::Sender<Option<Arc<Shared>>>,
) -> anyhow::Result<!> {
    let (handle, inbox) = handle::channel();
    let shared = Arc::new(Shared::new(handle.clone(), scheduler.keyring()?, options));
    leader.send_replace(Some(Arc::clone(&shared)));
    let retention = retention::keep_to(options.settings.retention, Arc::clone(&shared));
    let own = options.addresses();
    scheduler.set_servers(merge(own, surveys.borrow().as_ref()));
    let bind = |(address, _): &(SocketAddr, _)| {
        anyhow::Ok((network::bind(*address)?, scheduler.authority.acceptor()?))
    };
    let bound = options.network.as_ref().map(bind).transpose()?;
    let remote = async {
        match bound {
            Some((listener, acceptor)) => {
                network::serve(listener, acceptor, Arc::clone(&shared)).await
            }
            None => std::future::pending().await,
        }
    };
    let local = peer::serve(listener, |stream, it| {
        connection::serve_local(Arc::clone(&shared), Link::new(stream), it)
    });
    tokio::select! {
        error = inbox.serve(scheduler) => Err(error),
        never = local => match never {},
        never = retention => match never {},
        never = remote => match never {},
        never = pass_on_surveys(own, surveys, handle) => match never {},
    }
}

/// This server's addresses first.
fn merge(own: &[String], survey: Option<&Survey>) -> Vec<String> {
    let others = survey.iter().flat_map(|survey| &survey.servers).filter(|it| !own.contains(it));
    own.iter().chain(others).cloned().collect()
}

async fn pass_on_surveys(
    own: &[String],
    mut surveys: watch::Receiver<Option<Survey>>,
    scheduler: Handle,
) -> ! {
    while surveys.changed().await.is_ok() {
        let servers = merge(own, surveys.borrow_and_update().as_ref());
        let _ = scheduler.read(|it| it.set_servers(servers)).await;
    }
    std::future::pending().await
}
