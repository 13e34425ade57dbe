//! What stands between a job and its start, as typed values that a front end can put into words.

use std::time::Duration;

use crate::cluster::{Class, Horizon};
use crate::engine::Engine;
use crate::job::{JobId, Request};
use crate::policy::Queue;
use crate::resources::{Amounts, Ceiling, ResourceId, Resources};
use crate::shapes::Shape;
use crate::tree::{Member, MemberId, ROOT};

/// Why a job could never run, even on an idle cluster with every node up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It asks for no resource at all.
    Empty,
    /// No node has this resource, or this model of GPU.
    UnknownResource(String),
    /// There is no node of this name.
    UnknownNode(String),
    /// No node has all that it asks for.
    TooLarge {
        /// What it asks of each node.
        asked: Amounts,
        /// The node that comes nearest.
        node: String,
        /// What that node has.
        largest: Amounts,
    },
    /// Too few nodes are large enough.
    TooFewNodes {
        /// How many it asks for.
        asked: u32,
        /// How many could hold their part.
        available: u64,
    },
    /// It is by itself larger than a maximum.
    OverMax {
        /// The queue with the maximum.
        queue: String,
        /// The resource.
        resource: String,
        /// What the job needs over all its nodes.
        asked: u64,
        /// The maximum.
        max: u64,
    },
    /// It is larger than what other queues' unlent guarantees leave.
    Unlent {
        /// The resource.
        resource: String,
        /// What the job needs over all its nodes.
        asked: u64,
        /// What they leave.
        left: u64,
    },
    /// It is protected, needs several nodes, and is larger than protected work may be.
    OverMaxProtected,
}

/// The first thing that keeps a waiting job from starting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Someone has held it.
    Held,
    /// This many of the jobs that it follows have yet to succeed.
    Dependencies(u32),
    /// Its array may run only this many at once.
    Throttle(u32),
    /// It has its room, and starts when the jobs there have gone.
    Claim,
    /// No node that has what it needs on each is up, or too few.
    NodesDown(Amounts),
    /// It would take a queue past its maximum.
    Max {
        /// The queue.
        queue: String,
        /// The resource.
        resource: String,
        /// What the queue holds.
        held: u64,
        /// The maximum.
        max: u64,
    },
    /// It would take part of a guarantee that another queue does not lend.
    Unlent {
        /// The resource.
        resource: String,
        /// How much of it other queues keep idle.
        amount: u64,
    },
    /// It would take protected work past its cap.
    MaxProtected,
    /// It fits, but would delay this job, which has a reservation.
    ReservedFor(JobId),
    /// It fits, but would take the last CPU or memory that an idle GPU needs.
    KeptForGpus,
    /// No node has room for it.
    Room {
        /// What it needs on each node, at the least.
        needed: Amounts,
        /// If it has a reservation, how long that is expected to take at most.
        reserved_in: Option<Duration>,
    },
    /// Cycles are paused.
    Paused,
    /// It fits, but cycles run only by hand or on a period.
    NextCycle,
    /// Nothing: the next cycle starts it, or a job ahead of it.
    Turn,
}

impl Engine {
    /// Checks that a job in this queue could ever run. With no nodes yet, there is no telling.
    pub fn check(&mut self, queue: &str, request: &Request) -> Result<(), Refusal> {
        self.settle();
        let catalog = &self.cluster.catalog;
        let find = |name: &str| catalog.find(name).ok_or_else(|| name.to_owned());
        let shape = match Shape::new(request, find) {
            Ok(shape) if shape.kind.is_empty() => return Err(Refusal::Empty),
            Ok(_) if self.cluster.nodes.len() == 0 => return Ok(()),
            Ok(shape) => shape,
            Err(name) => return Err(Refusal::UnknownResource(name)),
        };
        let hosts = shape.hosts(&self.cluster, |class| class.nodes);
        let needs = hosts.iter().map(|(class, _)| class.need(&shape.ask));
        let Some(least) = needs.reduce(|a, b| a.zip(&b, u64::min)) else {
            return Err(self.too_large(&shape));
        };
        let available = hosts.iter().map(|host| host.1).sum();
        if available < u64::from(request.nodes) {
            return Err(Refusal::TooFewNodes { asked: request.nodes, available });
        }

        let total = least.times(request.nodes.into());
        let limits = &self.upkeep.limits_with_every_node;
        let queues = || Queue::lineage(queue).filter_map(|path| limits.queues.get_key_value(path));
        for (path, limits) in queues() {
            if let Some((resource, max)) =
                catalog.dense::<_, Ceiling>(&limits.max).broken_by(&total)
            {
                let (queue, asked) = (path.clone(), total.get(resource));
                let resource = catalog.name(resource).to_owned();
                return Err(Refusal::OverMax { queue, resource, asked, max });
            }
        }
        // With nodes down, the tree has the limits of a smaller cluster.
        let place = self
            .tree
            .find_queue(queue)
            .filter(|_| self.cluster.classes.iter().all(|(_, it)| it.nodes_up == it.nodes));
        let mut caps = place.into_iter().flat_map(|queue| self.caps(queue, &|_, _| 0));
        if let Some(cap) = caps.find(|cap| cap.unlent > 0 && total.get(cap.resource) > cap.most()) {
            let (resource, asked) =
                (catalog.name(cap.resource).to_owned(), total.get(cap.resource));
            return Err(Refusal::Unlent { resource, asked, left: cap.most() });
        }
        let guaranteed = |(path, _): (&String, _)| {
            self.tree
                .find_queue(path)
                .is_some_and(|it| self.tree[it].guarantees(shape.kind, &total))
        };
        let capped = !catalog.dense::<_, Ceiling>(&limits.max_protected).admits(&total);
        if request.protected && request.nodes > 1 && capped && !queues().any(guaranteed) {
            return Err(Refusal::OverMaxProtected);
        }
        Ok(())
    }

    fn too_large(&self, shape: &Shape) -> Refusal {
        let asked = &shape.ask.amounts;
        let coverage = |class: &Class| {
            let parts =
                asked.iter().map(|(it, amount)| class.capacity.get(it) as f64 / amount as f64);
            parts.fold(f64::MAX, f64::min)
        };
        let named = |name: &String| shape.request.node.as_ref().is_none_or(|only| only == name);
        let nodes = self.cluster.nodes.iter().filter(|(_, node)| named(&node.name));
        let nodes = nodes.map(|(id, node)| (node, self.cluster.class_of(id)));
        match nodes.min_by(|a, b| coverage(b.1).total_cmp(&coverage(a.1))) {
            Some((node, class)) => Refusal::TooLarge {
                asked: self.cluster.catalog.named(asked),
                node: node.name.clone(),
                largest: self.cluster.catalog.named(&class.capacity),
            },
            None => Refusal::UnknownNode(shape.request.node.clone().unwrap_or_default()),
        }
    }

    /// Why a job was left waiting by the last cycle. `None` if it is running or has ended.
    pub fn wait(&self, job: JobId) -> Option<Wait> {
        if let Some(allocation) = self.allocations.by_job.get(&job) {
            return (allocation.phase == crate::allocation::Phase::Claimed).then_some(Wait::Claim);
        }
        let batch = &self.backlog[self.backlog.batch_of(job)?];
        let offset = batch.offsets(job.into()).start;
        if batch.held.position(offset).is_some() {
            return Some(Wait::Held);
        }
        batch.waiting.position(offset).map(|ahead| match batch.throttle {
            _ if batch.unmet_dependencies > 0 => Wait::Dependencies(batch.unmet_dependencies),
            Some(most) if ahead >= batch.offered => Wait::Throttle(most),
            _ if self.is_paused() => Wait::Paused,
            _ => match self.wait_for_room(job, batch.app, &self.shapes[batch.shape]) {
                Wait::Turn if !self.runs_on_every_change() => Wait::NextCycle,
                wait => wait,
            },
        })
    }

    fn wait_for_room(&self, job: JobId, app: MemberId, shape: &Shape) -> Wait {
        if shape.most == 0 {
            return Wait::NodesDown(self.cluster.catalog.named(&shape.ask.amounts));
        }
        if let Some(wait) = self.max_in_the_way(app, &shape.least) {
            return wait;
        }
        if !self.admits_protected(app, shape) {
            return Wait::MaxProtected;
        }
        let find = |shape: &Shape| {
            let found = self.cluster.search(shape, Horizon::Now, &Ceiling::default(), |_, _| true);
            Some(found.parts).filter(|parts| parts.len() == shape.request.nodes as usize)
        };
        if let Some(parts) = find(shape) {
            let end = self.planned_end(shape);
            let mut holders =
                parts.iter().flat_map(|it| self.reservations.delayed(it.node, &it.amounts, end));
            let reserved = holders.next().map(|booking| Wait::ReservedFor(booking.holder));
            let total = crate::allocation::total_of(&parts);
            return self.max_in_the_way(app, &total).or(reserved).unwrap_or(Wait::Turn);
        }
        let mut careless = shape.clone();
        careless.ask.may_strand_gpus = true;
        if self.cluster.capacity.get(ResourceId::GPU) > 0 && find(&careless).is_some() {
            return Wait::KeptForGpus;
        }
        let needed = self.cluster.catalog.named(&shape.ask.amounts);
        Wait::Room { needed, reserved_in: self.reservations.start_of(job).map(|it| it - self.now) }
    }

    fn max_in_the_way(&self, app: MemberId, total: &Resources) -> Option<Wait> {
        let now = self.caps(app, &|id, it| self.tree[id].held.get(it)).into_iter();
        let soon = self.caps(app, &|id, it| self.tree[id].standing.get(it)).into_iter();
        let now = now.map(|cap| (cap, &self.tree[cap.owner].held));
        now.chain(soon.map(|cap| (cap, &self.tree[cap.owner].standing))).find_map(|(cap, held)| {
            let held = held.get(cap.resource);
            let passes = |bound: u64| total.get(cap.resource) > bound.saturating_sub(held);
            let resource = self.cluster.catalog.name(cap.resource);
            if cap.owner != ROOT && passes(cap.max) {
                let (queue, resource) = (self.tree.path(cap.owner), resource.to_owned());
                return Some(Wait::Max { queue, resource, held, max: cap.max });
            }
            passes(cap.most())
                .then(|| Wait::Unlent { resource: resource.to_owned(), amount: cap.unlent })
        })
    }

    pub(crate) fn admits_protected(&self, app: MemberId, shape: &Shape) -> bool {
        !shape.request.protected || self.protected_places(app, shape) > 0
    }

    /// How many more protected jobs of this shape an app may start: by the cap on all protected
    /// work, by a guarantee over it, or as its user's only one.
    pub(crate) fn protected_places(&self, app: MemberId, shape: &Shape) -> u64 {
        let places = |member: &Member, resource: ResourceId, bound: u64| {
            let left = bound.saturating_sub(member.protected.get(resource));
            left.checked_div(shape.least.get(resource)).unwrap_or(u64::MAX)
        };
        let cap = self.upkeep.max_protected.iter();
        let by_cap = cap.map(|(it, bound)| places(&self.tree[ROOT], it, bound)).min();
        let by_guarantee = self.tree.ancestors(app).filter_map(|id| {
            let member = &self.tree[id];
            let guaranteed = member.guaranteed_for(shape.kind).iter();
            guaranteed.map(|it| places(member, it, member.guarantee.get(it))).min()
        });
        let user = &self.tree[self.tree.user_of(app)].name;
        let only_one =
            shape.request.nodes == 1 && !self.allocations.protected_jobs.contains_key(user);
        by_guarantee.fold(by_cap.unwrap_or(u64::MAX), u64::max).max(only_one.into())
    }
}
