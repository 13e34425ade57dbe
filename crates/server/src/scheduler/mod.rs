//! The engine and the store, kept in step.
//!
//! A batch changes both, and nothing that it decides is let out before its commit. If the commit
//! fails, the engine is built again from the store, exactly as after a crash, and the server
//! refuses changes until the store can be written again.

mod administration;
mod agents;
mod amendments;
mod attempts;
mod control;
mod cycles;
mod launch;
mod policy;
mod restore;
mod rosters;
mod submit;
mod update;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use apportion_api::Failure;
use apportion_api::node::ToAgent;
use apportion_engine::{Engine, JobId, NodeId, Policy, Time};
use apportion_notation::policy::Orders;
use apportion_store::Store;
use apportion_store::records::Amendments;

pub(crate) use self::agents::AgentLink;
use self::agents::Agents;
use self::attempts::Running;
use self::launch::Loaded;
use crate::clock::Clock;
use crate::convert;
use crate::rehearsal::Rehearsal;

/// A crash forgets at most this much of who used what.
const USAGE_SAVE_PERIOD: Duration = Duration::from_secs(10);
const SCRUB_DELAY: Duration = Duration::from_secs(1);
const PROBE_PERIOD: Duration = Duration::from_millis(500);

/// Why a change was not made.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    /// Nothing was changed.
    #[error(transparent)]
    Refused(#[from] Failure),
    /// The change may be half made, so the whole batch is void.
    #[error(transparent)]
    Store(#[from] apportion_store::Error),
}

pub(crate) struct BatchResult {
    pub(crate) changed: bool,
    pub(crate) failure: Option<Failure>,
}

pub(crate) struct Scheduler {
    pub(crate) engine: Engine,
    store: Store,
    pub(crate) clock: Clock,
    /// One user's own server, on which protected work has no cap.
    personal: bool,
    orders: Orders,
    /// As the file has it. The engine has it with the amendments.
    stated: Policy,
    amendments: Amendments,
    running: BTreeMap<JobId, Running>,
    agents: Agents,
    /// Sent once the batch is on disk.
    outbox: Vec<(NodeId, ToAgent)>,
    /// The submission last launched from, since an array's tasks come one after another.
    loaded: Option<Loaded>,
    /// A job's log has become readable, which is a change though nothing was written.
    log_opened: bool,
    /// What went wrong in this batch.
    fault: Option<apportion_store::Error>,
    /// While the store cannot be written: what to tell callers, and when to try it again.
    outage: Option<(Failure, Time)>,
    usage_saved: Time,
    usage_is_stale: bool,
    scrub_at: Option<Time>,
}

impl Scheduler {
    pub(crate) fn open(store: Store, personal: bool, orders: Orders) -> anyhow::Result<Self> {
        let usage = store.usage()?.map(convert::usage_snapshot);
        let clock = Clock::new().not_before(usage.as_ref().map_or(Time::ZERO, |usage| usage.at));
        let mut scheduler = Self {
            engine: Engine::default(),
            store,
            clock,
            personal,
            orders,
            stated: Policy::default(),
            amendments: Amendments::default(),
            running: BTreeMap::new(),
            agents: Agents::default(),
            outbox: Vec::new(),
            loaded: None,
            log_opened: false,
            fault: None,
            outage: None,
            usage_saved: Time::ZERO,
            usage_is_stale: false,
            scrub_at: None,
        };
        scheduler.restore(usage)?;
        Ok(scheduler)
    }

    pub(crate) fn running_jobs(&self) -> usize {
        self.running.len()
    }

    /// Makes one change of a batch.
    pub(crate) fn attempt<T>(
        &mut self,
        change: impl FnOnce(&mut Self) -> Result<T, Fault>,
    ) -> Result<T, Failure> {
        if let Some(error) = &self.fault {
            return Err(cannot_write(error));
        }
        change(self).map_err(|fault| match fault {
            Fault::Refused(failure) => failure,
            Fault::Store(error) => cannot_write(self.fault.insert(error)),
        })
    }

    pub(crate) fn check_writable(&self) -> Result<(), Failure> {
        self.outage.as_ref().map_or(Ok(()), |(failure, _)| Err(failure.clone()))
    }

    /// What keeps every job waiting, if anything does.
    pub(crate) fn outage(&self) -> Option<&'static str> {
        self.outage
            .as_ref()
            .map(|_| "nothing starts until the server can write its state; is its disk full?")
    }

    pub(crate) fn rehearsal(&self) -> Rehearsal {
        Rehearsal { engine: self.engine.clone(), now: self.clock.now(), outage: self.outage() }
    }

    pub(crate) fn time_to_next_duty(&self) -> Option<Duration> {
        let next = match &self.outage {
            Some((_, probe_at)) => Some(*probe_at),
            None => {
                let save_at = self.usage_is_stale.then(|| self.usage_saved + USAGE_SAVE_PERIOD);
                [self.engine.next_wakeup(), save_at, self.scrub_at, self.next_lease_end()]
                    .into_iter()
                    .flatten()
                    .min()
            }
        };
        next.map(|time| time - self.clock.now())
    }

    /// Runs a cycle, commits, and sends what was decided. An error means the store is unreadable.
    pub(crate) fn finish_batch(&mut self) -> anyhow::Result<BatchResult> {
        let now = self.clock.now();
        let committed = match self.fault.take() {
            Some(error) => Err(error),
            None if self.outage.is_some() => Ok(false),
            None => self.schedule_and_commit(now),
        };
        let failure = committed.as_ref().err().map(cannot_write);
        if let Some(failure) = &failure {
            tracing::error!("{failure}");
            self.store.rollback();
            self.outbox.clear();
            let usage = self.engine.usage_snapshot(now);
            self.restore(Some(usage)).context("cannot read the store")?;
            self.outage = Some((failure.clone(), now));
        }
        for (node, message) in self.outbox.drain(..) {
            self.agents.send(node, message);
        }
        self.probe_if_due(now);
        let changed = committed.unwrap_or(true) | std::mem::take(&mut self.log_opened);
        Ok(BatchResult { changed, failure })
    }

    fn schedule_and_commit(&mut self, now: Time) -> apportion_store::Result<bool> {
        self.end_leases(now)?;
        self.engine.cycle(now);
        self.carry_out_effects(None)?;
        // A restore charges running jobs from the last save, so no start may be long after one.
        if self.usage_is_stale && now >= self.usage_saved + USAGE_SAVE_PERIOD {
            self.save_usage(now)?;
        }
        let changed = self.store.commit()?;
        if self.scrub_at.take_if(|at| *at <= now).is_some() {
            self.store.scrub();
            self.loaded = None;
        }
        if self.store.needs_scrub() {
            self.scrub_at.get_or_insert(now + SCRUB_DELAY);
        }
        Ok(changed)
    }

    fn save_usage(&mut self, now: Time) -> apportion_store::Result<()> {
        (self.usage_saved, self.usage_is_stale) = (now, false);
        self.store.set_usage(&convert::usage_record(self.engine.usage_snapshot(now)))
    }

    fn probe_if_due(&mut self, now: Time) {
        let Some((_, probe_at)) = self.outage.as_mut().filter(|(_, at)| *at <= now) else { return };
        *probe_at = now + PROBE_PERIOD;
        if self.store.probe().is_ok() {
            tracing::info!("the store can be written again");
            (self.outage, self.usage_is_stale) = (None, true);
            // Their keepers still have every exit that was not recorded, and say so on return.
            for node in self.agents.disconnect_all() {
                self.engine.take_node_down(now, node);
            }
        }
    }

    /// Saves what would otherwise be saved in a moment.
    pub(crate) fn close(&mut self) {
        self.clock.tick();
        if self.save_usage(self.clock.now()).and_then(|()| self.store.commit()).is_ok() {
            self.store.scrub();
        }
    }
}

fn cannot_write(error: &apportion_store::Error) -> Failure {
    Failure::Unavailable(format!(
        "the server cannot write its state ({error}), so it takes no changes until it can; \
         running jobs go on, and nothing is lost"
    ))
}
