//! One connection: whose it is, what it is for, and the agent's side of it.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use apportion_api::frame::Link;
use apportion_api::node::{Arrival, BEAT_PERIOD, FromAgent, LONGEST_SILENCE, Refusal, ToAgent};
use apportion_api::{Credentials, Failure, Hello, Role, VERSION, Voucher};
use apportion_trust::{Presented, peer};
use rustix::process::geteuid;
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;

use crate::caller::Caller;
use crate::scheduler::ConnectionId;
use crate::session::Session;
use crate::shared::Shared;

/// How long a peer across the network has to say what it wants.
pub(crate) const LONGEST_GREETING: Duration = Duration::from_secs(10);

/// An error of this kind is logged. Any other is nearly always that the peer has gone.
fn refused(cause: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause.to_string())
}

/// Tells the peer, in the form that its role expects.
async fn refuse(link: Link, role: &Role, failure: Failure) -> io::Result<()> {
    let _ = match (role, &failure) {
        (Role::Agent(_), Failure::Forbidden(cause)) => {
            link.send_last(&ToAgent::Refused(Refusal::ForGood(cause.clone()))).await
        }
        (Role::Agent(_), _) => {
            link.send_last(&ToAgent::Refused(Refusal::ForNow(failure.to_string()))).await
        }
        _ => peer::turn_away(link, failure.clone()).await,
    };
    Err(refused(failure))
}

fn check_version(version: u32) -> Result<(), Failure> {
    let mismatch =
        || Failure::Invalid(format!("the server speaks protocol {VERSION}, not {version}"));
    (version == VERSION).ok_or_else(mismatch)
}

/// A connection to the socket in the state folder.
pub(crate) async fn serve_local(
    shared: Arc<Shared>,
    link: Link,
    credentials: Credentials,
) -> io::Result<()> {
    let may_add_node = peer::is_privileged(credentials.uid);
    let caller = tokio::task::spawn_blocking(|| Caller::new(credentials)).await?;
    serve_person(shared, link, Ok(caller), may_add_node).await
}

/// A connection over TLS.
pub(crate) async fn serve_remote(
    shared: Arc<Shared>,
    mut link: Link,
    presented: Presented,
) -> io::Result<()> {
    let Hello { version, role } = tokio::time::timeout(LONGEST_GREETING, link.receive()).await??;
    match (check_version(version), role) {
        (Err(failure), role) => refuse(link, &role, failure).await,
        (_, Role::Agent(arrival)) => serve_agent(&shared, link, Some(presented), *arrival).await,
        (_, Role::Enrol(application)) => {
            let name = application.name.clone();
            let answer = shared.scheduler.write(move |it| it.enrol(&application)).await;
            let _ = link.send_last(&answer).await;
            answer.map(drop).map_err(|failure| refused(format!("{name} may not join: {failure}")))
        }
        (_, Role::Vouch(voucher)) => {
            let may_add_node =
                voucher.node.is_none() && (voucher.is_own || voucher.credentials.uid == 0);
            let caller = vouched(&shared, voucher, presented).await;
            serve_person(shared, link, caller, may_add_node).await
        }
        (_, role @ Role::Client) => {
            refuse(
                link,
                &role,
                Failure::Forbidden("a client needs a node to vouch for it".to_owned()),
            )
            .await
        }
    }
}

async fn vouched(
    shared: &Shared,
    voucher: Voucher,
    presented: Presented,
) -> Result<Caller, Failure> {
    let (node, uid) = (voucher.node.clone(), voucher.credentials.uid);
    let has_powers = match node.clone().zip(Some(presented.clone())) {
        Some((node, presented)) => {
            shared.scheduler.read(move |it| it.check_voucher(&node, &presented, uid)).await??
        }
        None if presented.is_standby() => true,
        None => {
            return Err(Failure::Forbidden(
                "only a standby server may vouch without a name".to_owned(),
            ));
        }
    };
    let caller = crate::session::blocking(move || Caller::vouched_for(&voucher)).await??;
    Ok(Caller { voucher: node.zip(Some(presented)), has_powers, ..caller })
}

/// A connection that someone made to a socket, on this machine or another.
async fn serve_person(
    shared: Arc<Shared>,
    mut link: Link,
    caller: Result<Caller, Failure>,
    may_add_node: bool,
) -> io::Result<()> {
    let Hello { version, role } = match &caller {
        Ok(_) => link.receive().await?,
        // Whatever they are, they hear why. Nothing more is taken from one that is not believed.
        Err(failure) => return refuse(link, &Role::Client, failure.clone()).await,
    };
    let checked = caller.and_then(|caller| {
        match shared.personal && !peer::is_privileged(caller.credentials.uid) {
            true => {
                Err(Failure::Forbidden(format!("this is the personal server of uid {}", geteuid())))
            }
            false => check_version(version).map(|()| caller),
        }
    });
    match (checked, role) {
        (Err(failure), role) => refuse(link, &role, failure).await,
        (Ok(caller), Role::Client) => {
            let _ = shared.ready.subscribe().wait_for(|&ready| ready).await;
            Session::new(shared, Arc::new(caller)).serve(link).await
        }
        (Ok(_), Role::Agent(arrival)) if may_add_node => {
            serve_agent(&shared, link, None, *arrival).await
        }
        (Ok(_), role) => {
            let cause = "only root and the server's own user may add a node, and only on the server's machine";
            refuse(link, &role, Failure::Forbidden(cause.to_owned())).await
        }
    }
}

async fn serve_agent(
    shared: &Shared,
    link: Link,
    presented: Option<Presented>,
    arrival: Arrival,
) -> io::Result<()> {
    let (name, is_local) = (arrival.info.name.clone(), presented.is_none());
    let (sender, orders) = mpsc::unbounded_channel();
    let (tell_id, id) = tokio::sync::oneshot::channel();
    let arrive = shared.scheduler.write(move |it| {
        let arrived = it.arrive(presented.as_ref(), arrival, sender)?;
        // Even if the commit fails, the scheduler has it until it is told that it has left.
        Ok(arrived.map(|connection| tell_id.send(connection)))
    });
    let refusal =
        arrive.await.unwrap_or_else(|failure| Err(Refusal::ForNow(failure.to_string()))).err();
    let connection = id.await.ok();
    let result = match (refusal, connection) {
        (None, Some(connection)) => relay(shared, link, connection, orders, is_local).await,
        (refusal, _) => {
            let refusal = refusal.expect("it was either let in or refused");
            shared.ready.send_if_modified(|ready| is_local && !std::mem::replace(ready, true));
            let _ = link.send_last(&ToAgent::Refused(refusal.clone())).await;
            Err(refused(format!("{name} may not join: {refusal}")))
        }
    };
    if let Some(connection) = connection {
        let _ = shared.scheduler.read(move |it| it.leave(connection)).await;
    }
    result
}

async fn relay(
    shared: &Shared,
    mut link: Link,
    connection: ConnectionId,
    mut orders: mpsc::UnboundedReceiver<ToAgent>,
    is_local: bool,
) -> io::Result<()> {
    let mut beats =
        tokio::time::interval_at(tokio::time::Instant::now() + BEAT_PERIOD, BEAT_PERIOD);
    beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // Counted in beats, so that a pause of the server's own is not taken for the agent's.
    let mut silence = Duration::ZERO;
    loop {
        tokio::select! {
            // All that is ready is queued before anything is written, so that it goes as one.
            biased;
            order = orders.recv() => match order {
                Some(order @ ToAgent::Refused(_)) => return link.send_last(&order).await,
                Some(order) => link.queue(&order)?,
                None => return Ok(()),
            },
            message = link.receive() => {
                let message = message?;
                let completes_cluster = is_local && matches!(message, FromAgent::Inventory(_));
                silence = Duration::ZERO;
                shared.scheduler.tell(move |scheduler| scheduler.hear(connection, message)).await;
                if completes_cluster {
                    let _ = shared.scheduler.write(|_| Ok(())).await;
                    shared.ready.send_replace(true);
                }
            }
            _ = beats.tick() => {
                silence += BEAT_PERIOD;
                if silence > LONGEST_SILENCE {
                    return Err(ErrorKind::TimedOut.into());
                }
            }
        }
    }
}
