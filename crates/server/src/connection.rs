//! One connection: whether it is a client's or an agent's, and the agent's side of it.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use apportion_api::frame::Link;
use apportion_api::node::{FromAgent, NodeInfo, Notice, ToAgent};
use apportion_api::{Credentials, Failure, Hello, Response, Role, VERSION};
use apportion_store::Reader;
use tokio::sync::{mpsc, watch};

use crate::caller::{self, Caller};
use crate::handle::Handle;
use crate::scheduler::AgentLink;
use crate::session::Session;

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
            Session::new(shared, caller).serve(link).await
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
