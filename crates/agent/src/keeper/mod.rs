//! The keeper: every job's parent, and the one who writes down how it ended.
//!
//! It has one thread, which is what lets it fork. It exits when it has neither jobs nor an agent.

mod attempt;
#[cfg(feature = "imitation")]
pub mod imitation;
mod journal;
mod kernel;
mod linux;
mod pool;
mod processes;
mod reap;
mod spawn;
mod state;
mod steps;
mod tidy;

use std::future::poll_fn;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use apportion_api::folder;
use apportion_api::frame::Link;
use apportion_api::keeper::{FromKeeper, ToKeeper};
use apportion_api::step::{StepAnswer, StepRequest};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

use self::journal::Journal;
use self::linux::Linux;
pub use self::spawn::bequeath_no_descriptors;
use self::state::Keeper;
use self::steps::MOST_STEPS_PER_USER;
use crate::machine::{self, uptime_ms};

/// Whoever stops the agent with one of these, by name or by unit, does not mean to lose exits.
const IGNORED_SIGNALS: [i32; 3] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP];
/// Has a keeper stop its jobs, to wait again, as before its machine is turned off.
pub const EVACUATE: Signal = Signal::POWER;
/// How long they then have.
pub const EVACUATION_GRACE_MS: u64 = 30_000;
/// Marks a job's processes with their keeper's folder.
pub const KEEPER_VARIABLE: &str = "APPORTION_KEEPER";
/// How long a new keeper waits for the agent that started it, and one that has evacuated for the server.
const PATIENCE_MS: u64 = 5000;
/// How long one that has only some last output to hand over waits for the next.
const STEP_PATIENCE_MS: u64 = 60_000;

/// Runs the keeper of a folder. Returns at once if there already is one.
pub fn run(folder: &Path) -> anyhow::Result<()> {
    spawn::close_descriptors(None);
    spawn::restore_signals((1..32).filter(|&signal| signal != libc::SIGPIPE));
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(c"apportion-keep");
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let Some(_lock) = folder::lock(&folder.join(folder::KEEPER_LOCK))? else { return Ok(()) };

    machine::allow_many_files();
    let kernel = Linux::new(folder).context("cannot make a cgroup for jobs")?;
    let journal = Journal::open(&folder.join("journal")).context("cannot read the journal")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(serve(folder, Keeper::recover(kernel, journal)))
}

async fn serve(folder: &Path, mut keeper: Keeper<Linux>) -> anyhow::Result<()> {
    let _ignored = IGNORED_SIGNALS.map(|number| signal(SignalKind::from_raw(number)));
    let mut children = signal(SignalKind::child())?;
    let mut evacuations = signal(SignalKind::from_raw(EVACUATE.as_raw()))?;
    let listener = folder::listen(folder)?;
    // Each is told nothing until it has said how the node is set up, and has had its inventory.
    let (mut agent, mut is_greeted) = (None::<Link>, false);
    let mut stay_until_ms = uptime_ms() + PATIENCE_MS;
    let mut outbox = Vec::new();
    loop {
        let (now_ms, was_busy) = (uptime_ms(), !keeper.is_idle());
        let mut next_ms = keeper.tend(now_ms);
        let tidying = keeper.kernel.cgroups.as_mut().and_then(|pool| pool.tend(now_ms));
        next_ms = next_ms.min(tidying.unwrap_or(u64::MAX));
        outbox.extend(keeper.take_notices().into_iter().map(FromKeeper::Notice));
        for message in outbox.drain(..).filter(|_| is_greeted) {
            agent.take_if(|link| link.queue(&message).is_err());
        }
        if keeper.is_evacuating && was_busy {
            stay_until_ms = now_ms + PATIENCE_MS;
        }
        if (agent.is_none() || keeper.is_evacuating) && keeper.is_idle() {
            let is_done = keeper.is_evacuating && (agent.is_none() || !keeper.has_exits());
            if is_done || now_ms >= stay_until_ms {
                return Ok(keeper.sync()?);
            }
            next_ms = next_ms.min(stay_until_ms);
        }
        let message = async { Some(agent.as_mut()?.receive().await) };
        tokio::select! {
            Some(message) = message => match message {
                Ok(message) => {
                    is_greeted |= matches!(message, ToKeeper::Setup(_));
                    outbox.extend(hear(&mut keeper, message));
                }
                Err(_) => {
                    agent = None;
                    if !keeper.kernel.steps.is_empty() {
                        stay_until_ms = uptime_ms() + STEP_PATIENCE_MS;
                    }
                }
            },
            _ = children.recv() => keeper.reap(uptime_ms()),
            _ = evacuations.recv() => {
                // Before the exits, or the server would start those jobs here again.
                outbox.push(FromKeeper::Evacuating);
                keeper.evacuate(EVACUATION_GRACE_MS, uptime_ms());
            }
            replies = poll_fn(|context| keeper.kernel.steps.poll(context)) => {
                outbox.extend(replies.into_iter().map(|(ticket, it)| FromKeeper::Step(ticket, it)));
            }
            // Orders still unread on the old connection go with it, so the inventory is the truth.
            Ok((stream, _)) = listener.accept() => {
                (agent, is_greeted, stay_until_ms) = (Some(Link::new(stream)), false, 0);
            }
            () = tokio::time::sleep(Duration::from_millis(next_ms.saturating_sub(now_ms))) => {}
        }
    }
}

fn hear(keeper: &mut Keeper<Linux>, message: ToKeeper) -> Option<FromKeeper> {
    let steps = &mut keeper.kernel.steps;
    match message {
        ToKeeper::Setup(setup) => {
            steps.forget_tickets();
            keeper.kernel.setup = setup;
            return Some(FromKeeper::Inventory(keeper.greet()));
        }
        ToKeeper::Echo(epoch, echo) => {
            steps.beat();
            keeper.renew(epoch, echo);
        }
        ToKeeper::Order(order) => keeper.obey(order, uptime_ms()),
        ToKeeper::Measure(ticket, attempt) => {
            return Some(FromKeeper::Consumption(ticket, keeper.measure(attempt)));
        }
        ToKeeper::Step(ticket, StepRequest::Call(id, call)) => steps.call(ticket, id, call),
        ToKeeper::Step(ticket, StepRequest::Start(launch)) => {
            let started = match launch.attachment?.id {
                id if steps.contains(id) => Ok(()),
                id if steps.count_of(id.uid) >= MOST_STEPS_PER_USER => {
                    Err(format!("you already have {MOST_STEPS_PER_USER} steps there"))
                }
                _ => keeper.start_step(&launch),
            };
            return Some(FromKeeper::Step(ticket, started.map(|()| StepAnswer::default())));
        }
    }
    None
}
