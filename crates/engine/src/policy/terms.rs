//! What a policy can say of any credential: a priority, a usage target, and limits.

use std::fmt;
use std::time::Duration;

use super::{Limit, Principal};

/// A way in which jobs are grouped for priorities, targets and limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Credential {
    /// The user, in all queues together.
    User,
    /// The user's primary Unix group.
    Group,
    /// The job's queue, and each above it.
    Queue,
    /// A kind of job, which it names.
    Class,
    /// A quality of service, which it names.
    Qos,
}

impl Credential {
    /// All of them.
    pub const ALL: [Self; 5] = [Self::User, Self::Group, Self::Queue, Self::Class, Self::Qos];
    /// Those that are not part of the share tree.
    pub const TAGS: [Self; 3] = [Self::Group, Self::Class, Self::Qos];

    /// Its word in the policy file.
    pub fn word(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Group => "group",
            Self::Queue => "queue",
            Self::Class => "class",
            Self::Qos => "qos",
        }
    }
}

impl fmt::Display for Credential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.word())
    }
}

/// The settings that every credential can have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Terms {
    /// Its part in its jobs' priority.
    pub priority: Option<f64>,
    /// The usage that its jobs' priority steers it to.
    pub target: Option<Target>,
    /// What it may never pass.
    pub hard: Quota,
    /// What it passes only with room that nobody within their soft limits can use.
    pub soft: Quota,
    /// The most jobs that it may have waiting or held. More are refused.
    pub max_waiting: Option<u64>,
    /// The most that one job may ask for, over all its nodes.
    pub max_job: Limit,
    /// The longest time limit that a job may have.
    pub max_time: Option<Duration>,
    /// The time limit of a job that names none. With none, `max_time`.
    pub default_time: Option<Duration>,
}

/// A bound on running jobs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quota {
    /// On what they hold.
    pub max: Limit,
    /// On their number.
    pub running: Option<u32>,
}

/// A usage to steer to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    /// From 0 to 100.
    pub percent: f64,
    /// From which sides.
    pub kind: TargetKind,
}

/// From which sides a target steers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetKind {
    /// From both.
    Exactly,
    /// It only ever raises a priority.
    Floor,
    /// It only ever lowers one.
    Ceiling,
}

impl Target {
    /// How far `usage`, from 0 to 1, is under the target: in points, or as a part of the target.
    pub fn shortfall(self, usage: f64, relative: bool) -> f64 {
        let points = self.percent - usage * 100.0;
        let shortfall = if relative { points / self.percent } else { points };
        match self.kind {
            TargetKind::Exactly => shortfall,
            TargetKind::Floor => shortfall.max(0.0),
            TargetKind::Ceiling => shortfall.min(0.0),
        }
    }
}

/// The settings of a user.
#[derive(Clone, Debug, PartialEq)]
pub struct User {
    /// Their weight among their siblings.
    pub weight: f64,
    /// Multiplies their real priority into the effective one. Lower is better.
    pub factor: f64,
    /// What they are due before weights count, split equally among the queues in which they have jobs.
    pub guarantee: Limit,
    /// The rest.
    pub terms: Terms,
}

impl User {
    /// The factor of a user who has none, which is HTCondor's.
    pub const FACTOR: f64 = 1000.0;
}

impl Default for User {
    fn default() -> Self {
        let (guarantee, terms) = Default::default();
        Self { weight: 1.0, factor: Self::FACTOR, guarantee, terms }
    }
}

/// The settings of a group, a class or a quality of service.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tag {
    /// Who may name it. With none, anyone.
    pub members: Option<Vec<Principal>>,
    /// A job that names none of its kind has this one.
    pub default: bool,
    /// The rest.
    pub terms: Terms,
}
