//! Takes a state folder, and accepts connections.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use apportion_api::frame::Link;
use apportion_api::{Failure, Response, folder};
use apportion_engine::NodeSpec;
use apportion_notation::document::Document;
use apportion_notation::policy::Orders;
use apportion_store::Store;
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use tokio::net::UnixListener;
use tokio::sync::{Semaphore, watch};

use crate::caller::Caller;
use crate::connection::{self, Shared};
use crate::scheduler::Scheduler;
use crate::{caller, handle};

/// So that no one user can take all of the server's descriptors.
const MOST_CONNECTIONS_PER_USER: usize = 1024;

/// How a server is set up.
#[derive(Clone, Debug)]
pub struct Options {
    /// Its state folder.
    pub folder: PathBuf,
    /// It is one user's own, so others are shut out and protected work has no cap.
    pub personal: bool,
    /// An agent is about to join, so clients wait for that and see the cluster whole.
    pub expects_agent: bool,
    /// The orders that a policy may name, beside the built-in ones.
    pub orders: Orders,
}

/// A server that has its folder to itself and has read its state.
pub struct Server {
    options: Options,
    scheduler: Scheduler,
    database: PathBuf,
    _lock: File,
}

impl Server {
    /// Fails, having changed nothing, if another server has the folder.
    pub fn open(options: Options) -> anyhow::Result<Self> {
        let shown = options.folder.display();
        folder::prepare(&options.folder, if options.personal { 0o700 } else { 0o755 })
            .with_context(|| format!("cannot keep state in {shown}"))?;
        let lock = folder::lock(&options.folder.join("server.lock"))?;
        let lock = lock.with_context(|| format!("a server is already running in {shown}"))?;
        let database = options.folder.join("state.db");
        let unreadable = || format!("cannot open {}", database.display());
        let store = Store::open(&database).with_context(unreadable)?;
        let scheduler =
            Scheduler::open(store, options.personal, options.orders).with_context(unreadable)?;
        Ok(Self { options, scheduler, database, _lock: lock })
    }

    /// Puts a policy in force before any job is scheduled. `joining` is any node that is about
    /// to, against which its warnings are worked out.
    pub fn apply_policy(
        &mut self,
        document: &Document,
        joining: Option<NodeSpec>,
    ) -> anyhow::Result<Vec<String>> {
        let warnings = self.scheduler.apply_policy(&Caller::of_server(), document, joining)?;
        self.scheduler.finish_batch()?.failure.map_or(Ok(warnings), |failure| Err(failure.into()))
    }

    /// Listens on the folder's socket.
    pub fn listen(&self) -> anyhow::Result<UnixListener> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        folder::listen(&self.options.folder)
            .with_context(|| format!("cannot listen in {}", self.options.folder.display()))
    }

    /// Serves until `stop`, and returns how many jobs are still running.
    pub async fn run(
        mut self,
        listener: UnixListener,
        stop: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<usize> {
        let (handle, inbox) = handle::channel();
        let shared = Arc::new(Shared {
            scheduler: handle,
            database: self.database,
            idle_readers: Default::default(),
            stage: Default::default(),
            ready: watch::Sender::new(!self.options.expects_agent),
        });
        tokio::select! {
            error = inbox.serve(&mut self.scheduler) => return Err(error),
            never = accept(listener, shared, self.options.personal) => match never {},
            stopped = stop => stopped?,
        }
        self.scheduler.close();
        Ok(self.scheduler.running_jobs())
    }
}

async fn accept(
    listener: UnixListener,
    shared: Arc<Shared>,
    personal: bool,
) -> std::convert::Infallible {
    let mut allowances = BTreeMap::<u32, Arc<Semaphore>>::new();
    let mut connections = 0;
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely; some connection will close.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(credentials) = caller::credentials(&stream) else { continue };
        let most = if caller::is_trusted(credentials.uid) {
            Semaphore::MAX_PERMITS
        } else {
            MOST_CONNECTIONS_PER_USER
        };
        let allowance =
            allowances.entry(credentials.uid).or_insert_with(|| Arc::new(Semaphore::new(most)));
        let admitted = match Arc::clone(allowance).try_acquire_owned() {
            _ if personal && !caller::is_trusted(credentials.uid) => {
                Err(Failure::Forbidden(format!("this is the personal server of uid {}", geteuid())))
            }
            Err(_) => Err(Failure::Unavailable(format!(
                "you already have {most} connections to the server"
            ))),
            Ok(permit) => Ok(permit),
        };
        connections += 1;
        let (shared, mut link, connection) = (Arc::clone(&shared), Link::new(stream), connections);
        // A connection's errors are its own: nearly always, that the peer has gone.
        tokio::spawn(async move {
            match admitted {
                Ok(_permit) => connection::serve(shared, link, credentials, connection).await,
                Err(failure) => link.send(&Err::<Response, _>(failure)).await,
            }
        });
    }
}
