//! The keeper: every job's parent, and the one who writes down how it ended.
//!
//! It has one thread, which is what lets it fork. It exits when it has neither jobs nor an agent.

mod attempt;
mod journal;
mod pool;
mod processes;
mod reap;
mod spawn;
mod state;

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use apportion_api::folder;
use apportion_api::frame::Link;
use apportion_api::node::Order;
use rustix::time::{ClockId, clock_gettime};
use tokio::signal::unix::{SignalKind, signal};

use self::pool::Pool;
use self::state::Keeper;
use crate::cgroup::Hierarchy;

/// Whoever stops the agent with one of these, by name or by unit, does not mean to lose exits.
const IGNORED_SIGNALS: [i32; 3] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP];
/// Marks a job's processes with their keeper's folder.
const KEEPER_VARIABLE: &str = "APPORTION_KEEPER";
/// How long a new keeper waits for the agent that started it.
const PATIENCE_MS: u64 = 5000;

/// Runs the keeper of a folder. Returns at once if there already is one.
pub fn run(folder: &Path) -> anyhow::Result<()> {
    spawn::close_descriptors(None);
    spawn::restore_signals((1..32).filter(|&signal| signal != libc::SIGPIPE));
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(c"apportion-keep");
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let Some(_lock) = folder::lock(&folder.join("keeper.lock"))? else { return Ok(()) };

    let identity = std::fs::metadata(folder)?;
    let name = format!("apportion-{}-{}", identity.dev(), identity.ino());
    let cgroups = Hierarchy::find().map(|own| Pool::new(own.child(&name))).transpose();
    let cgroups = cgroups.context("cannot make a cgroup for jobs")?;
    let keeper = Keeper::recover(folder, cgroups).context("cannot read the journal")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(serve(folder, keeper))
}

fn monotonic_ms() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

async fn serve(folder: &Path, mut keeper: Keeper) -> anyhow::Result<()> {
    let _ignored = IGNORED_SIGNALS.map(|number| signal(SignalKind::from_raw(number)));
    let mut children = signal(SignalKind::child())?;
    let listener = folder::listen(folder)?;
    let mut agent: Option<Link> = None;
    let mut stay_until_ms = monotonic_ms() + PATIENCE_MS;
    loop {
        let now_ms = monotonic_ms();
        let mut next_ms = keeper.tend(now_ms);
        for notice in keeper.take_notices() {
            // With no agent the notice is dropped; the next one gets an inventory.
            agent.take_if(|link| link.queue(&notice).is_err());
        }
        if agent.is_none() && keeper.is_idle() {
            if now_ms >= stay_until_ms {
                return Ok(keeper.sync()?);
            }
            next_ms = next_ms.min(stay_until_ms);
        }
        let order = async { Some(agent.as_mut()?.receive::<Order>().await) };
        tokio::select! {
            Some(order) = order => match order {
                Ok(order) => keeper.obey(order, monotonic_ms()),
                Err(_) => agent = None,
            },
            _ = children.recv() => keeper.reap(monotonic_ms()),
            // Orders still unread on the old connection go with it, so the inventory is the truth.
            Ok((stream, _)) = listener.accept() => {
                (agent, stay_until_ms) = (Some(Link::new(stream)), 0);
                keeper.greet();
            }
            () = tokio::time::sleep(Duration::from_millis(next_ms.saturating_sub(now_ms))) => {}
        }
    }
}
