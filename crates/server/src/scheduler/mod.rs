//! The engine and the store, kept in step.
//!
//! A batch changes both, and nothing that it decides is let out before its commit. If the commit
//! fails, the engine is built again from the store, exactly as after a crash, and the server
//! refuses changes until the store can be written again.

mod accounts;
mod administration;
mod agents;
mod amendments;
mod attempts;
mod bulletins;
mod chronicle;
mod conditions;
mod control;
mod cycles;
mod enrolment;
mod failures;
mod fleet;
mod frameworks;
mod gpus;
mod launch;
mod nodes;
mod parts;
mod pods;
mod policy;
mod questions;
mod restoration;
mod restore;
mod rosters;
mod submit;
mod tokens;
mod update;
mod validation;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use anyhow::Context;
use apportion_api::Failure;
use apportion_api::node::ToAgent;
use apportion_engine::{Engine, JobId, Policy, Time};
use apportion_notation::policy::Orders;
use apportion_store::records::{Amendments, Restoration};
use apportion_store::{Error as StoreError, Store};
use apportion_trust::{Authority, Key};
use tokio::sync::mpsc;

use self::accounts::Accounts;
use self::attempts::Running;
pub use self::bulletins::{Bulletin, Event};
use self::chronicle::Chronicle;
use self::conditions::Conditions;
pub use self::enrolment::check_name as check_node_name;
use self::frameworks::Frameworks;
use self::launch::Loaded;
pub(crate) use self::nodes::ConnectionId;
use self::nodes::{NodeKey, Nodes};
use self::pods::Pods;
pub(crate) use self::pods::not_for_pods;
use crate::clock::{Clock, Reading};
use crate::convert;
use crate::rehearsal::Rehearsal;
use crate::retention::Retention;

/// A crash forgets at most this much of who used what.
const USAGE_SAVE_PERIOD: Duration = Duration::from_secs(10);
const SCRUB_DELAY: Duration = Duration::from_secs(1);
const MOST_NAMED: usize = 10;
const PROBE_PERIOD: Duration = Duration::from_millis(500);

/// Why a change was not made.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    /// Nothing was changed.
    #[error(transparent)]
    Refused(#[from] Failure),
    /// The change may be half made, so the whole batch is void.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The same, because the engine could not be built again.
    #[error("{0:#}")]
    Broken(anyhow::Error),
}

/// What a site chooses for its server, beside the policy.
#[derive(Clone, Debug)]
pub struct Settings {
    /// It is one user's own, so others are shut out and protected work has no cap.
    pub personal: bool,
    /// It is the scheduler of a Kubernetes cluster too.
    pub kubernetes: bool,
    /// The orders that a policy may name, beside the built-in ones.
    pub orders: Orders,
    /// A node that is out of contact for this long stops its jobs, and they run elsewhere.
    pub node_lease: Option<Duration>,
    /// How long a node's certificate lasts.
    pub certificate_life: Duration,
    /// Which ended jobs stay on record.
    pub retention: Retention,
    /// Where news goes, if anywhere.
    pub bulletins: Option<mpsc::Sender<Bulletin>>,
}

impl Default for Settings {
    fn default() -> Self {
        let certificate_life = Duration::from_secs(365 * 24 * 60 * 60);
        Self {
            personal: false,
            kubernetes: false,
            orders: &[],
            node_lease: None,
            certificate_life,
            retention: Retention::default(),
            bulletins: None,
        }
    }
}

/// Something to look at later. It may be moot by then.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Lease(NodeKey),
    Probation(NodeKey),
    Inquest(JobId),
    Sample,
    Conditions(u64),
    TimeLimitOfPods(JobId),
    Shield(JobId),
}

pub(crate) struct BatchResult {
    pub(crate) changed: bool,
    pub(crate) failure: Option<Failure>,
}

pub(crate) struct Scheduler {
    pub(crate) engine: Engine,
    store: Store,
    pub(crate) clock: Clock,
    pub(crate) settings: Settings,
    pub(crate) authority: Authority,
    /// Where agents can reach this server and its standbys.
    servers: Vec<String>,
    /// As the file has it. The engine has it with the amendments.
    stated: Policy,
    amendments: Amendments,
    running: BTreeMap<JobId, Running>,
    /// Those whose stop is on record, and has yet to be ordered.
    stopped: Vec<JobId>,
    /// Those whose launch is on record, and had no room in its batch.
    unlaunched: VecDeque<JobId>,
    nodes: Nodes,
    timers: BTreeSet<(Time, Timer)>,
    tickets: u64,
    restoration: Option<Restoration>,
    /// Sent once the batch is on disk.
    outbox: Vec<(ConnectionId, ToAgent)>,
    bulletins: Vec<Bulletin>,
    chronicle: Chronicle,
    accounts: Accounts,
    conditions: Conditions,
    frameworks: Frameworks,
    pods: Pods,
    /// The outbox renews a lease, which only a server that is still in charge may do.
    has_promised: bool,
    /// The submission last launched from, since an array's tasks come one after another.
    loaded: Option<Loaded>,
    /// Some waiting request should look again, though nothing was written.
    is_changed: bool,
    /// What went wrong in this batch.
    fault: Option<Fault>,
    /// While the store cannot be written: what to tell callers, and when to try it again.
    outage: Option<(Failure, Time)>,
    usage_saved: Time,
    usage_is_stale: bool,
    scrub_at: Option<Time>,
}

impl Scheduler {
    pub(crate) fn open(mut store: Store, settings: Settings, clock: Clock) -> anyhow::Result<Self> {
        let authority = store.authority()?.map(|key| Key::read(&key)).transpose()?;
        let authority = authority.map(Ok).unwrap_or_else(|| {
            let key = Key::generate();
            store.set_authority(key.private()).and_then(|()| store.commit()).map(|_| key)
        })?;
        let usage = store.usage()?.map(convert::usage_snapshot);
        let clock = clock.not_before(usage.as_ref().map_or(Time::ZERO, |usage| usage.at));
        let mut scheduler = Self {
            engine: Engine::default(),
            store,
            clock,
            settings,
            authority: Authority(authority),
            servers: Vec::new(),
            stated: Policy::default(),
            amendments: Amendments::default(),
            running: BTreeMap::new(),
            stopped: Vec::new(),
            unlaunched: VecDeque::new(),
            nodes: Nodes::default(),
            timers: BTreeSet::new(),
            tickets: 0,
            restoration: None,
            outbox: Vec::new(),
            bulletins: Vec::new(),
            chronicle: Chronicle::new(),
            accounts: Accounts::new(),
            conditions: Conditions::default(),
            frameworks: Frameworks::default(),
            pods: Pods::default(),
            has_promised: false,
            loaded: None,
            is_changed: false,
            fault: None,
            outage: None,
            usage_saved: Time::ZERO,
            usage_is_stale: false,
            scrub_at: None,
        };
        scheduler.restore(usage)?;
        if scheduler.restoration.is_some() {
            scheduler.withdraw_powers()?;
        }
        scheduler.hang_up_on_all();
        Ok(scheduler)
    }

    /// Each comes back with its inventory.
    fn hang_up_on_all(&mut self) {
        self.nodes.keys().into_iter().for_each(|key| self.hang_up(key));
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
            fault => cannot_write(self.fault.insert(fault)),
        })
    }

    pub(crate) fn check_writable(&self) -> Result<(), Failure> {
        self.outage.as_ref().map_or(Ok(()), |(failure, _)| Err(failure.clone()))
    }

    /// What keeps every job waiting, if anything does.
    pub(crate) fn outage(&self) -> Option<String> {
        let unwritable =
            || "nothing starts until the server can write its state; is its disk full?".to_owned();
        self.outage.as_ref().map(|_| unwritable()).or_else(|| self.unsettled())
    }

    pub(crate) fn rehearsal(&self) -> Rehearsal {
        Rehearsal {
            engine: self.engine.clone(),
            now: self.clock.now(),
            outage: self.outage(),
            closed_nodes: self.closed_nodes(),
        }
    }

    pub(crate) fn time_to_next_duty(&self) -> Option<Duration> {
        let next = match &self.outage {
            Some((_, probe_at)) => Some(*probe_at),
            None if !self.unlaunched.is_empty() || self.conditions.is_stirred() => {
                Some(self.clock.now())
            }
            None => {
                let save_at = self.usage_is_stale.then(|| self.usage_saved + USAGE_SAVE_PERIOD);
                let wakeup = self.engine.next_wakeup().filter(|_| self.restoration.is_none());
                [
                    wakeup,
                    save_at,
                    self.scrub_at,
                    self.frameworks.next_duty(),
                    self.pods.next_duty(),
                    self.next_override_end(),
                    self.timers.first().map(|it| it.0),
                ]
                .into_iter()
                .flatten()
                .min()
            }
        };
        next.map(|time| time - self.clock.now())
    }

    /// Runs a cycle, commits, and sends what was decided. An error means that the store is
    /// unreadable, or is now another server's.
    pub(crate) fn finish_batch(&mut self) -> anyhow::Result<BatchResult> {
        let now = self.clock.now();
        let committed = match self.fault.take() {
            Some(fault) => Err(fault),
            None if self.outage.is_some() => Ok(false),
            None => self.schedule_and_commit(now),
        };
        let committed = committed.and_then(|is_written| {
            // A commit is proof enough.
            let is_unproved = std::mem::take(&mut self.has_promised) && !is_written;
            if is_unproved {
                self.store.confirm()?
            }
            Ok(is_written)
        });
        if let Err(Fault::Store(StoreError::Deposed)) = committed {
            return Err(StoreError::Deposed.into());
        }
        let failure = committed.as_ref().err().map(cannot_write);
        if let Some(failure) = &failure {
            tracing::error!("{failure}");
            self.store.rollback();
            self.chronicle.unwritten.clear();
            self.frameworks.outbox.clear();
            (self.outbox, self.bulletins, self.outage) =
                (Vec::new(), Vec::new(), Some((failure.clone(), now)));
            let usage = self.engine.usage_snapshot(now);
            self.restore(Some(usage)).context("cannot read the store")?;
            for key in self.nodes.keys() {
                if !self.is_recorded_well_enough(key) {
                    self.hang_up(key);
                }
            }
        }
        for (connection, message) in self.outbox.drain(..) {
            self.nodes.send(connection, message);
        }
        for (stream, notice) in self.frameworks.outbox.drain(..) {
            let _ = stream.try_send(notice);
        }
        self.pods.send_orders();
        for bulletin in self.bulletins.drain(..) {
            let _ = self.settings.bulletins.as_ref().map(|sender| sender.try_send(bulletin));
        }
        self.probe_if_due(now);
        let changed = committed.unwrap_or(true) | std::mem::take(&mut self.is_changed);
        Ok(BatchResult { changed, failure })
    }

    fn schedule_and_commit(&mut self, now: Time) -> Result<bool, Fault> {
        while let Some(&(at, timer)) = self.timers.first().filter(|it| it.0 <= now) {
            self.timers.remove(&(at, timer));
            match timer {
                Timer::Lease(node) => self.check_lease(node)?,
                Timer::Probation(node) => self.begin_probation(node),
                Timer::Inquest(job) => self.close_inquest(job)?,
                Timer::Sample => self.take_sample(at)?,
                Timer::Conditions(submission) => self.conditions.look_again(submission),
                Timer::TimeLimitOfPods(job) => self.reach_time_limit(job),
                Timer::Shield(job) => self.engine.set_shielded(now, job, false),
            }
        }
        self.continue_launches()?;
        self.end_overrides(now)?;
        self.settle_restoration()?;
        self.review_conditions()?;
        self.tend_frameworks()?;
        self.tend_pods()?;
        if self.restoration.is_none() {
            let began = self.engine.next_wakeup().filter(|&it| it <= now).map(|_| Instant::now());
            self.engine.cycle(now);
            began
                .into_iter()
                .for_each(|it| self.chronicle.counters.cycles.add(it.elapsed().as_secs_f64()));
        }
        self.carry_out_effects(None)?;
        // A restore charges running jobs from the last save, so no start may be long after one.
        if self.usage_is_stale && now >= self.usage_saved + USAGE_SAVE_PERIOD {
            self.save_usage(now)?;
        }
        self.write_chronicle()?;
        let began = Instant::now();
        let changed = self.store.commit()?;
        if changed {
            self.chronicle.counters.commits.add(began.elapsed().as_secs_f64());
        }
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
            self.hang_up_on_all();
        }
    }

    pub(crate) fn forget(
        &mut self,
        ended: &[RangeInclusive<u64>],
        kept_events: u64,
        kept_acts: u64,
    ) -> Result<(), Fault> {
        self.check_writable()?;
        self.store.forget(ended)?;
        Ok(self.store.clear_away(kept_events, kept_acts)?)
    }

    /// Saves what would otherwise be saved in a moment.
    pub(crate) fn close(&mut self) {
        self.clock.tick(Reading::now());
        if self.save_usage(self.clock.now()).and_then(|()| self.store.commit()).is_ok() {
            self.store.scrub();
        }
    }
}

fn cannot_write(error: &Fault) -> Failure {
    Failure::Unavailable(format!(
        "the server cannot write its state ({error}), so it takes no changes until it can; \
         running jobs go on, and nothing is lost"
    ))
}
