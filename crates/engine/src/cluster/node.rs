//! One node's books.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use roaring::RoaringBitmap;

use crate::cluster::NodeSpec;
use crate::cluster::class::ClassId;
use crate::cluster::index::Size;
use crate::job::JobId;
use crate::resources::Resources;
use crate::time::Time;
use crate::tree::MemberId;

/// A job with no time limit is planned to run this long, and as long again each time it does.
pub(crate) const RENEWAL: Duration = Duration::from_hours(24);
const RENEWAL_MILLIS: u64 = RENEWAL.as_millis() as u64;

/// When a running job is planned to end, in a form that renewal does not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Term {
    Until(Time),
    /// Whenever the time is next this far into a renewal period.
    Renewed {
        phase_millis: u64,
    },
}

impl Term {
    pub(crate) fn new(started: Time, limit: Option<Duration>) -> Self {
        match limit {
            Some(limit) => Self::Until(started + limit),
            None => Self::Renewed { phase_millis: started.millis() % RENEWAL_MILLIS },
        }
    }

    pub(crate) fn end(self, now: Time) -> Time {
        match self {
            Self::Until(end) => end.max(now),
            Self::Renewed { phase_millis } => {
                let elapsed = (now.millis() + RENEWAL_MILLIS - phase_millis) % RENEWAL_MILLIS;
                now + (RENEWAL - Duration::from_millis(elapsed))
            }
        }
    }
}

/// A running job's part on one node.
#[derive(Clone, Debug)]
pub(crate) struct Occupant {
    pub(crate) app: MemberId,
    pub(crate) queue: Arc<str>,
    pub(crate) amounts: Resources,
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub(crate) spec: Arc<NodeSpec>,
    pub(crate) class: ClassId,
    pub(crate) up: bool,
    /// Whether its capacity is part of the cluster's: while it is up, or jobs are charged on it.
    pub(crate) counted: bool,
    pub(crate) used: Resources,
    /// The part of `used` that is no job's, and the GPUs that make it up.
    pub(crate) withheld: (Resources, RoaringBitmap),
    /// The part of `used` that is about to be freed.
    pub(crate) leaving: Resources,
    /// What claimants will take once the leavers have gone.
    pub(crate) pledged: Resources,
    /// What a job may take now: neither used nor pledged.
    pub(crate) room_now: Resources,
    /// What will be left when the leavers have gone and the claimants have come.
    pub(crate) room_soon: Resources,
    /// Its places in its class's two indexes.
    pub(crate) indexed: [Option<Size>; 2],
    /// Its part of the cluster's kept room.
    pub(crate) kept: Size,
    pub(crate) occupants: BTreeMap<(Term, JobId), Occupant>,
    /// Oldest claim first.
    pub(crate) claimants: Vec<(JobId, Resources)>,
    pub(crate) gpus_in_use: RoaringBitmap,
    /// Whether it is among the cluster's promising nodes.
    pub(crate) promising: bool,
}

impl Node {
    pub(crate) fn new(spec: Arc<NodeSpec>, class: ClassId) -> Self {
        Self {
            spec,
            class,
            up: false,
            counted: false,
            used: Resources::default(),
            withheld: Default::default(),
            leaving: Resources::default(),
            pledged: Resources::default(),
            room_now: Resources::default(),
            room_soon: Resources::default(),
            indexed: [None; 2],
            kept: Size::default(),
            occupants: BTreeMap::new(),
            claimants: Vec::new(),
            gpus_in_use: RoaringBitmap::new(),
            promising: false,
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.spec.name
    }

    /// What will be in use when the leavers have gone and the claimants have come.
    pub(crate) fn used_soon(&self) -> Resources {
        self.used.plus(&self.pledged).minus(&self.leaving)
    }

    /// The running jobs in the order of their planned ends.
    pub(crate) fn departures(&self, now: Time) -> impl Iterator<Item = (Time, JobId, &Resources)> {
        let first_renewed = (Term::Renewed { phase_millis: 0 }, JobId(0));
        let present = (Term::new(now, None), JobId(u64::MAX));
        let limited = self.occupants.range(..first_renewed);
        let renewed = self.occupants.range(present..);
        let wrapped = self.occupants.range(first_renewed..present);
        limited
            .merge_by(renewed.chain(wrapped), move |a, b| a.0.0.end(now) <= b.0.0.end(now))
            .map(move |(&(term, job), occupant)| (term.end(now), job, &occupant.amounts))
    }

    /// The lowest device numbers that no job has, and that are not withheld.
    pub(crate) fn idle_gpus(&self, count: u64) -> Vec<u32> {
        (0..)
            .filter(|&gpu| !self.gpus_in_use.contains(gpu) && !self.withheld.1.contains(gpu))
            .take(count as usize)
            .collect()
    }
}
