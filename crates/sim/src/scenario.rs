//! A cluster, a policy, and what happens to them.

use std::sync::Arc;
use std::time::Duration;

use apportion_engine::{
    JobRange, Maintenance, NodeSpec, Owner, Policy, Request, Subject, Time, UsageChange,
};

use crate::expectation::Expectation;

/// What a scenario file or a log describes.
#[derive(Debug)]
pub struct Scenario {
    pub(crate) origin: Origin,
    pub(crate) until: Option<Time>,
    /// The policy at the start.
    pub policy: Policy,
    /// The nodes at the start.
    pub nodes: Vec<NodeSpec>,
    pub(crate) maintenance: Vec<Maintenance>,
    /// In order of arrival, which is the order of their ids.
    pub(crate) arrivals: Vec<Arrival>,
    /// In order of time.
    pub(crate) events: Vec<(Time, Event)>,
    /// In order of time; those for the end come last.
    pub(crate) expectations: Vec<Expectation>,
}

#[derive(Debug)]
pub(crate) enum Origin {
    /// It was written for its policy, so a name that the policy lacks is a slip.
    File,
    /// Its queues, classes and QoS count only where the policy has them.
    Log { skipped: u64, notes: Vec<String> },
}

impl Scenario {
    /// Whether it was made from a log.
    pub fn is_log(&self) -> bool {
        matches!(self.origin, Origin::Log { .. })
    }
}

#[derive(Debug)]
pub(crate) struct Submitter {
    /// As the job states it. With no queue, the policy chooses one.
    pub(crate) owner: Owner,
    /// The user's Unix groups, the primary one first.
    pub(crate) groups: Vec<String>,
}

/// Like jobs that are submitted together. A log has millions, so they share what they can.
#[derive(Clone, Debug)]
pub(crate) struct Arrival {
    pub(crate) at: Time,
    pub(crate) jobs: JobRange,
    pub(crate) name: Option<String>,
    pub(crate) submitter: Arc<Submitter>,
    pub(crate) request: Arc<Request>,
    pub(crate) priority: i32,
    pub(crate) throttle: Option<u32>,
    pub(crate) notice: Duration,
    /// Positions of earlier arrivals that must succeed first.
    pub(crate) after: Vec<usize>,
    /// With none, it runs until something stops it.
    pub(crate) runtime: Option<Duration>,
}

impl Arrival {
    pub(crate) fn new(
        at: Time,
        jobs: JobRange,
        submitter: Arc<Submitter>,
        request: Arc<Request>,
    ) -> Self {
        Self {
            at,
            jobs,
            name: None,
            submitter,
            request,
            priority: 0,
            throttle: None,
            notice: Duration::ZERO,
            after: Vec::new(),
            runtime: None,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Event {
    /// Each names the position of an arrival.
    Cancel(usize),
    Hold(usize),
    Release(usize),
    Policy(Box<Policy>),
    Usage(Subject, UsageChange),
    RunCycle,
    Pause(bool),
    /// Adds these, or changes those of the same names.
    Nodes(Vec<NodeSpec>),
    /// The node is lost, and its jobs are requeued.
    Down(String),
}
