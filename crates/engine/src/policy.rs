//! A site's sharing policy, and which queue it gives a job.

use std::collections::BTreeMap;
use std::time::Duration;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// Everything that a policy file states.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// What a share is a share of.
    pub measure: Measure,
    /// Who may act on others' jobs and on the policy.
    pub admins: Vec<Principal>,
    /// How siblings are ordered, where no queue says otherwise.
    pub order: OrderBy,
    /// How fast past usage fades. With none, no history is kept.
    pub half_life: Option<Duration>,
    /// What usage is a fraction of.
    pub usage_base: UsageBase,
    /// How borrowed share comes back.
    pub reclaim: Reclaim,
    /// How large jobs get room.
    pub backfill: Backfill,
    /// When decisions are made.
    pub cycle: CycleMode,
    /// In the order written. A parent that is not listed has the defaults.
    pub queues: Vec<Queue>,
    /// The weights of users who do not have 1.
    pub user_weights: BTreeMap<String, f64>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            measure: Measure::Dominant,
            admins: Vec::new(),
            order: OrderBy::Fair,
            half_life: Some(DAY),
            usage_base: UsageBase::Capacity,
            reclaim: Reclaim {
                after: Some(Duration::from_secs(120)),
                grace: Duration::from_secs(30),
                max_protected: Limit::Every(Percentage { percent: 50.0, of: Base::Cluster }),
            },
            backfill: Backfill { reservations: 1, age: Some(DAY) },
            cycle: CycleMode::Auto,
            queues: Vec::new(),
            user_weights: BTreeMap::new(),
        }
    }
}

/// What a share is a share of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Measure {
    /// The resource of which a member holds the largest fraction.
    Dominant,
    /// One resource alone.
    Resource(String),
}

/// How siblings are ordered. It changes the sequence, and not the dues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OrderBy {
    /// The least served first.
    #[default]
    Fair,
    /// Whoever has the oldest waiting job first. Nothing is reclaimed between them.
    Fifo,
}

/// What usage is a fraction of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UsageBase {
    /// What the cluster could have delivered, so that using an idle cluster costs little.
    Capacity,
    /// What it did deliver, so that a lone user always reads 100%.
    Delivered,
}

/// How borrowed share comes back.
#[derive(Clone, Debug, PartialEq)]
pub struct Reclaim {
    /// How long a job waits before others are evicted for it. With none, nothing is ever evicted.
    pub after: Option<Duration>,
    /// The time between a victim's warning and its end.
    pub grace: Duration,
    /// The most that protected jobs may hold together.
    pub max_protected: Limit,
}

/// How large jobs get room.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backfill {
    /// How many blocked jobs have room gathered for them at once.
    pub reservations: usize,
    /// After this long as its user's oldest, a job competes for a reservation by age alone.
    pub age: Option<Duration>,
}

/// When decisions are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CycleMode {
    /// On every change.
    Auto,
    /// Only when asked.
    Manual,
    /// No more often than this.
    Every(Duration),
}

/// A branch of the share tree.
#[derive(Clone, Debug, PartialEq)]
pub struct Queue {
    /// Names from the root down, joined by `/`.
    pub path: String,
    /// Its weight among its siblings.
    pub weight: f64,
    /// What it is due before weights count.
    pub guarantee: Limit,
    /// Whether others may use the guarantee while it is idle.
    pub lend: bool,
    /// The most it may hold.
    pub max: Limit,
    /// How its children are ordered. With none, as its parent's are.
    pub order: Option<OrderBy>,
    /// Who may use it. With none, whoever may use its parent.
    pub members: Option<Vec<Principal>>,
}

impl Queue {
    /// A queue with the defaults.
    pub fn new(path: impl Into<String>) -> Self {
        let (guarantee, max) = Default::default();
        Self {
            path: path.into(),
            weight: 1.0,
            guarantee,
            lend: true,
            max,
            order: None,
            members: None,
        }
    }

    /// The paths from this one up to the top, the root left out.
    pub fn lineage(path: &str) -> impl Iterator<Item = &str> {
        std::iter::successors(Some(path), |path| Some(path.rsplit_once('/')?.0))
            .filter(|path| !path.is_empty())
    }
}

/// A guarantee or a maximum, as written.
#[derive(Clone, Debug, PartialEq)]
pub enum Limit {
    /// One percentage of every resource, or of the measured one if the policy names one.
    Every(Percentage),
    /// A bound on each named resource, and none on the rest.
    Each(BTreeMap<String, Bound>),
}

impl Default for Limit {
    fn default() -> Self {
        Self::Each(BTreeMap::new())
    }
}

/// A guarantee or a maximum on one resource.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bound {
    /// So much, in the resource's unit.
    Amount(u64),
    /// A part of something else.
    Percentage(Percentage),
}

/// A percentage, and what it is a percentage of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Percentage {
    /// From 0 to 100.
    pub percent: f64,
    /// Of what.
    pub of: Base,
}

/// What a percentage is a percentage of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    /// The parent's guarantee in a guarantee, and its maximum in a maximum.
    Parent,
    /// The nodes that are up.
    Cluster,
}

/// Someone that a policy can name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Principal {
    /// One user.
    User(String),
    /// The members of a Unix group.
    Group(String),
    /// Anyone.
    Everyone,
}

/// A user, as the driver has established them.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    /// The user's name.
    pub user: String,
    /// The names of the user's Unix groups.
    pub groups: Vec<String>,
}

impl Principal {
    /// Whether this takes in `identity`.
    pub fn includes(&self, identity: &Identity) -> bool {
        match self {
            Self::User(user) => *user == identity.user,
            Self::Group(group) => identity.groups.contains(group),
            Self::Everyone => true,
        }
    }
}

/// Why a job cannot go to the queue that it names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RouteError {
    /// The policy has no such queue.
    Unknown,
    /// The user is not among the queue's members.
    NotMember,
}

impl Policy {
    /// The listed queue at `path`.
    pub fn queue(&self, path: &str) -> Option<&Queue> {
        self.queues.iter().find(|queue| queue.path == path)
    }

    /// Whether the queue is listed, or is above one that is.
    pub fn has_queue(&self, path: &str) -> bool {
        self.queues.iter().any(|queue| Queue::lineage(&queue.path).any(|known| known == path))
    }

    /// The members of a queue: its own, or else those of the nearest parent that has any.
    pub fn members(&self, path: &str) -> Option<&[Principal]> {
        Queue::lineage(path).find_map(|path| self.queue(path)?.members.as_deref())
    }

    /// How the children of a queue are ordered.
    pub fn order_in(&self, path: &str) -> OrderBy {
        Queue::lineage(path).find_map(|path| self.queue(path)?.order).unwrap_or(self.order)
    }

    /// Whether every job simply waits its turn, so that nothing depends on dues.
    pub(crate) fn is_plain_fifo(&self) -> bool {
        self.order == OrderBy::Fifo && self.queues.iter().all(|it| it.order != Some(OrderBy::Fair))
    }

    /// The queue for a job that names none: the first that names its user or one of their groups,
    /// else the root. Opening a queue to everyone does not send everyone there.
    pub fn default_queue(&self, identity: &Identity) -> &str {
        let names =
            |member: &Principal| *member != Principal::Everyone && member.includes(identity);
        let first = self.queues.iter().find(|queue| queue.members.iter().flatten().any(names));
        first.map_or("", |queue| &queue.path)
    }

    /// Checks that a user may submit to the queue at `path`.
    pub fn admit(&self, path: &str, identity: &Identity) -> Result<(), RouteError> {
        if !self.has_queue(path) {
            return Err(RouteError::Unknown);
        }
        match self.members(path) {
            Some(members) if !members.iter().any(|member| member.includes(identity)) => {
                Err(RouteError::NotMember)
            }
            _ => Ok(()),
        }
    }
}
