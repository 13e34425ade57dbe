//! A site's sharing policy.

mod formula;
mod limits;
mod queue;
mod routing;
mod terms;

use std::collections::BTreeMap;
use std::time::Duration;

pub use self::formula::{Component, Factor, Formula, Term};
pub use self::limits::{Base, Bound, Limit, Limits, Oversubscription, Percentage, QueueLimits};
pub use self::queue::{EachUser, Queue, QueueReclaim, Selector, SetAside, Weight};
pub use self::routing::{Access, Identity, Principal, RouteError, Rule};
pub use self::terms::{Credential, Quota, Tag, Target, TargetKind, Terms, User};
use crate::history::Fading;
use crate::order::{Basis, OrderBy};
use crate::resources::Amounts;

const DAY: Duration = Duration::from_hours(24);

/// The name whose settings hold for every user or tag that has none of its own, and that stands
/// for any one step in a template's path.
pub const ANY: &str = "*";

/// Everything that a policy file states.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// What a share is a share of.
    pub measure: Measure,
    /// Resources that the dominant measure leaves out.
    pub unmeasured: Vec<String>,
    /// Who may act on others' jobs and on the policy.
    pub admins: Vec<Principal>,
    /// How siblings are ordered, where no queue says otherwise.
    pub order: OrderBy,
    /// How past usage fades.
    pub fading: Fading,
    /// What usage is a fraction of.
    pub usage_base: UsageBase,
    /// How borrowed share comes back.
    pub reclaim: Reclaim,
    /// The most that protected jobs may hold together.
    pub max_protected: Limit,
    /// The part of the cluster's time that costly evictions may throw away.
    pub max_lost_work: Option<f64>,
    /// How large jobs get room.
    pub backfill: Backfill,
    /// When decisions are made.
    pub cycle: CycleMode,
    /// What `order = "priority"` adds up.
    pub priority: Formula,
    /// Resources that belong to no node, such as licences.
    pub counted: Amounts,
    /// In the order written. A parent that is not listed has the defaults.
    pub queues: Vec<Queue>,
    /// The settings of queues that are made on demand. Their paths have [`ANY`] as a step.
    pub templates: Vec<Queue>,
    /// Which queue a job goes to, tried in order.
    pub placement: Vec<Rule>,
    /// By name, or [`ANY`].
    pub users: BTreeMap<String, User>,
    /// Groups, classes and qualities of service, by name or [`ANY`].
    pub tags: BTreeMap<(Credential, String), Tag>,
}

impl Default for Policy {
    fn default() -> Self {
        let half = Percentage { percent: 50.0, of: Base::Cluster };
        Self {
            measure: Measure::Dominant,
            unmeasured: Vec::new(),
            admins: Vec::new(),
            order: OrderBy::FAIR,
            fading: Fading::HalfLife(DAY),
            usage_base: UsageBase::Capacity,
            reclaim: Reclaim::default(),
            max_protected: Limit::Every(Bound::Percentage(half)),
            max_lost_work: Some(0.002),
            backfill: Backfill { reservations: 1, age: Some(2 * DAY) },
            cycle: CycleMode::Auto,
            priority: Formula::default(),
            counted: Amounts::new(),
            queues: Vec::new(),
            templates: Vec::new(),
            placement: Vec::new(),
            users: BTreeMap::new(),
            tags: BTreeMap::new(),
        }
    }
}

/// What a share is a share of.
#[derive(Clone, Debug, PartialEq)]
pub enum Measure {
    /// The resource of which a member holds the largest fraction.
    Dominant,
    /// One resource alone.
    Resource(String),
    /// A price for each resource.
    Billing(Billing),
}

/// What resources cost. A share is a bill over the bill for the whole cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Billing {
    /// The price of a thousandth of a CPU, a byte, or one of anything else.
    pub rates: BTreeMap<String, f64>,
    /// Of these only the dearest is charged. The rest are added to it.
    pub largest_of: Vec<String>,
}

/// What usage is a fraction of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UsageBase {
    /// What the cluster could have delivered, so that using an idle cluster costs little.
    Capacity,
    /// What it did deliver, so that a lone user always reads 100%.
    Delivered,
}

/// How borrowed share comes back, for the jobs of one queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reclaim {
    /// How long a job waits before others are evicted for it. With none, they never are.
    pub after: Option<Duration>,
    /// The time between a victim's warning and its end.
    pub grace: Duration,
    /// How long a job runs, its grace included, before an eviction may end it.
    pub min_runtime: Duration,
    /// Whether its jobs may be evicted at all.
    pub evictable: bool,
    /// Whether its children reclaim from each other. With none, unless their order compares jobs.
    pub between_children: Option<bool>,
}

impl Default for Reclaim {
    fn default() -> Self {
        Self {
            after: Some(Duration::from_secs(120)),
            grace: Duration::from_secs(30),
            min_runtime: Duration::ZERO,
            evictable: true,
            between_children: None,
        }
    }
}

impl Reclaim {
    /// Whether siblings in this order reclaim from each other.
    pub fn acts_under(&self, order: OrderBy) -> bool {
        self.between_children.unwrap_or(order.basis() == Basis::Siblings)
    }

    /// The age from which a job may be warned, if ever.
    pub(crate) fn ripe_at(&self) -> Option<Duration> {
        self.evictable.then(|| self.min_runtime.saturating_sub(self.grace))
    }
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

impl Policy {
    /// The settings of the queue at `path`: its own, or else its template's.
    pub fn queue(&self, path: &str) -> Option<&Queue> {
        self.queues.iter().find(|queue| queue.path == path).or_else(|| self.template_for(path))
    }

    /// The settings of a queue and of each above it that has any, the nearest first.
    pub fn queues_over<'a>(&'a self, path: &'a str) -> impl Iterator<Item = &'a Queue> {
        Queue::lineage(path).filter_map(self.queue_among_those_over(path))
    }

    /// [`Self::queue`] for a queue and those above it, which goes through a long list only once.
    pub(crate) fn queue_among_those_over<'a>(
        &'a self,
        path: &str,
    ) -> impl Fn(&str) -> Option<&'a Queue> + use<'a> {
        let over: Vec<_> =
            self.queues.iter().filter(|it| Queue::is_within(path, &it.path)).collect();
        move |path| {
            over.iter().copied().find(|it| it.path == path).or_else(|| self.template_for(path))
        }
    }

    /// The queues that are listed, then the templates.
    pub fn queues_and_templates(&self) -> impl Iterator<Item = &Queue> {
        self.queues.iter().chain(&self.templates)
    }

    /// The template that a queue would be made from.
    pub fn template_for(&self, path: &str) -> Option<&Queue> {
        let fits = |template: &&Queue| {
            let (wanted, steps) = (template.path.split('/'), path.split('/'));
            wanted.clone().count() == steps.clone().count()
                && wanted.zip(steps).all(|(wanted, step)| wanted == ANY || wanted == step)
        };
        self.templates.iter().find(fits).filter(|_| !path.is_empty() && !self.has_queue(path))
    }

    /// Whether the queue is listed, or is above one that is or above a template.
    pub fn has_queue(&self, path: &str) -> bool {
        self.queues_and_templates().any(|queue| Queue::is_within(&queue.path, path))
            && !Queue::is_template(path)
    }

    /// How the children of a queue are ordered.
    pub fn order_in(&self, path: &str) -> OrderBy {
        self.queues_over(path).find_map(|queue| queue.order).unwrap_or(self.order)
    }

    /// How reclaim treats the jobs and the children of a queue.
    pub fn reclaim_in(&self, path: &str) -> Reclaim {
        let queues: Vec<_> = self.queues_over(path).collect();
        queues.iter().rfold(self.reclaim, |inherited, queue| queue.reclaim.over(inherited))
    }

    /// The settings of a user.
    pub fn user(&self, name: &str) -> Option<&User> {
        self.users.get(name).or_else(|| self.users.get(ANY))
    }

    /// The settings of a group, a class or a quality of service.
    pub fn tag(&self, credential: Credential, name: &str) -> Option<&Tag> {
        [name, ANY].into_iter().find_map(|name| self.tags.get(&(credential, name.to_owned())))
    }

    /// The terms of one credential.
    pub fn terms(&self, credential: Credential, name: &str) -> Option<&Terms> {
        match credential {
            Credential::User => self.user(name).map(|user| &user.terms),
            Credential::Queue => self.queue(name).map(|queue| &queue.terms),
            _ => self.tag(credential, name).map(|tag| &tag.terms),
        }
    }
}
