//! Agents that join and speak over TLS as real ones do, but run nothing.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use apportion_agent::Identity;
use apportion_api::keeper::{Exit, Notice, Order, Status};
use apportion_api::node::{Arrival, BEAT_PERIOD, Beat, FromAgent, NodeInfo, ToAgent};
use apportion_api::{Hello, Role};
use apportion_trust::Token;

use crate::site::Site;

pub(crate) const CPUS: u64 = 50;

/// A job named `true` ends at once, and any other when it is stopped.
async fn stand_in(identity: &Identity, launches: &AtomicU64) -> std::io::Result<()> {
    let (mut link, _) = identity.route()?.dialler.dial(&identity.servers).await?;
    let capacity = [("cpu".to_owned(), CPUS * 1000), ("memory".to_owned(), 256 << 30)].into();
    let info = NodeInfo {
        name: identity.name.clone(),
        capacity,
        release: "0".to_owned(),
        ..NodeInfo::default()
    };
    let arrival = Arrival { info, ..Arrival::default() };
    link.queue(&Hello::from(Role::Agent(Box::new(arrival))))?;
    link.queue(&FromAgent::Inventory(Vec::new()))?;
    let mut beats = tokio::time::interval(BEAT_PERIOD);
    loop {
        let order = tokio::select! {
            _ = beats.tick() => {
                link.queue(&FromAgent::Beat(Beat::default()))?;
                continue;
            }
            message = link.receive() => match message? {
                ToAgent::Order { order, .. } => order,
                _ => continue,
            },
        };
        let exit = Exit::without_running(Status::Exited(0));
        let notice = match order {
            Order::Launch(launch) => {
                launches.fetch_add(1, Ordering::Relaxed);
                match &launch.command.arguments[0][..] {
                    b"true" => Notice::Ended(launch.attempt, exit),
                    _ => Notice::Started(launch.attempt),
                }
            }
            Order::Stop { attempt, cause, .. } => {
                Notice::Ended(attempt, Exit { stopped: Some(cause), ..exit })
            }
            Order::Forget(_) | Order::Signal(..) => continue,
        };
        link.queue(&FromAgent::Notice(notice))?;
    }
}

/// It comes back after a restart of its server, with nothing running.
async fn keep_standing_in(identity: Identity, launches: Arc<AtomicU64>, state: PathBuf) {
    while state.exists() {
        let _ = stand_in(&identity, &launches).await;
        tokio::time::sleep(BEAT_PERIOD / 4).await;
    }
}

/// Returns once all have joined.
pub(crate) fn start_fleet(site: &Site, count: u64, launches: &Arc<AtomicU64>) {
    let (invitation, launches) = (site.invite(&format!("--count {count}")), Arc::clone(launches));
    let state = site.state.clone();
    std::thread::spawn(move || {
        let words: Vec<_> = invitation.split(' ').collect();
        let token: Token = words[3].parse().expect("it is a token");
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.expect("there is a runtime").block_on(async {
            let mut agents = tokio::task::JoinSet::new();
            for number in 0..count {
                let identity =
                    Identity::enrol(format!("node{number}"), vec![words[1].to_owned()], &token)
                        .await;
                let identity = identity.expect("it may join");
                agents.spawn(keep_standing_in(identity, Arc::clone(&launches), state.clone()));
            }
            agents.join_all().await;
        });
    });
    site.await_node(&format!("node{}", count - 1), "up");
}
