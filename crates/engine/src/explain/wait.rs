//! All that keeps a waiting job from starting, by the same tests that a cycle applies.

use std::time::Duration;

use crate::accounts::{AccountName, BadgeId};
use crate::allocation::{Part, Phase, total_of};
use crate::backlog::{Batch, GroupKey};
use crate::cluster::Horizon;
use crate::engine::Engine;
use crate::gates::Excess;
use crate::job::{JobId, Request};
use crate::policy::{Base, Bound, Percentage, Queue};
use crate::resources::{Amounts, Ceiling, ResourceId, Resources};
use crate::shapes::Shape;
use crate::tree::{MemberId, ROOT};

/// One thing that keeps a waiting job from starting.
#[derive(Clone, Debug, PartialEq)]
pub enum Wait {
    /// Someone has held it.
    Held,
    /// This many of the jobs that it follows have yet to succeed.
    Dependencies(u32),
    /// Its array may run only this many at once.
    Throttle(u32),
    /// Cycles are paused.
    Paused,
    /// It has its room, and starts when the jobs there have gone.
    Claim,
    /// It would still be running when maintenance begins.
    Maintenance {
        /// Zero if it has begun.
        begins_in: Duration,
        /// When the job could start.
        ends_in: Duration,
    },
    /// It would still be running when maintenance begins on a node that it needs.
    NodeMaintenance {
        /// Of such nodes, the one whose maintenance ends first.
        node: String,
        /// Zero if it has begun.
        begins_in: Duration,
        /// When the job could start there.
        ends_in: Duration,
    },
    /// No node that has what it needs on each is up, or too few.
    NodesDown(Amounts),
    /// It would take a queue past its maximum.
    Max {
        /// The queue.
        queue: String,
        /// By how much.
        shortage: Shortage,
        /// Where the maximum comes from.
        origin: Origin,
    },
    /// Too few are free of a resource that the cluster counts.
    Counted(Shortage),
    /// It would take part of a guarantee that another queue does not lend.
    Unlent {
        /// The resource.
        resource: String,
        /// How much of it other queues keep idle.
        amount: u64,
    },
    /// It would take one of its credentials past a limit.
    Limit(AccountName, Exceeded),
    /// It would take protected work past its cap.
    MaxProtected(Shortage),
    /// It fits, but would delay this job, which has a reservation.
    ReservedFor(JobId),
    /// It fits, but would take the last CPU or memory that an idle GPU needs.
    KeptForGpus,
    /// It fits only in room that is set aside for this queue.
    SetAside(String),
    /// No node has room for it.
    Room {
        /// What it needs on each node, at the least.
        needed: Amounts,
        /// If it has a reservation, how long that is expected to take at most.
        reserved_in: Option<Duration>,
    },
    /// Cycles run only by hand or on a period.
    NextCycle,
    /// Nothing: the next cycle starts it, or a job ahead of it.
    Turn,
}

/// A bound on one resource that a job would pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shortage {
    /// The resource.
    pub resource: String,
    /// What already counts against the bound.
    pub held: u64,
    /// What the job needs over all its nodes.
    pub asked: u64,
    /// The bound.
    pub max: u64,
}

/// Where a queue's maximum comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    /// It is stated as an amount.
    Amount,
    /// It is this percentage of so much.
    Percentage(Percentage, u64),
    /// It is the guarantee, since the queue takes no surplus.
    Guarantee,
}

/// Which of a credential's limits a job would pass.
#[derive(Clone, Debug, PartialEq)]
pub enum Exceeded {
    /// That on the number of running jobs.
    Running {
        /// How many there are.
        running: u32,
        /// How many there may be.
        max: u32,
    },
    /// That on a resource.
    Resource(Shortage),
    /// A user's even part of a queue. Both are shares of the cluster.
    EvenPart {
        /// What the user holds.
        share: f64,
        /// Where they stop.
        limit: f64,
    },
}

/// A job as the tests see it. It need not be one that exists.
#[derive(Clone, Copy)]
pub(super) struct Trial<'a> {
    pub(super) job: JobId,
    pub(super) app: MemberId,
    pub(super) badge: BadgeId,
    pub(super) shape: &'a Shape,
}

/// Jobs that have the same one wait for the same reasons, until the engine is next changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Plight(GroupKey);

impl Engine {
    /// `None` if a job does not wait, or if something may hold for it alone.
    pub fn plight(&self, job: JobId) -> Option<Plight> {
        let batch = &self.backlog[self.backlog.batch_of(job)?];
        let is_apart = !self.own_waits(batch, job)?.is_empty()
            || self.reservations.holders().any(|it| it == job)
            || self.allocations.is_spared(job);
        (!is_apart).then(|| Plight(batch.group()))
    }

    /// The first thing that keeps a job waiting after the last cycle. `None` if it does not wait.
    pub fn wait(&self, job: JobId) -> Option<Wait> {
        Some(self.waits_lazily(job)?.next().unwrap_or(Wait::Turn))
    }

    /// All that does.
    pub fn waits(&self, job: JobId) -> Option<Vec<Wait>> {
        Some(self.waits_lazily(job)?.collect())
    }

    fn waits_lazily(&self, job: JobId) -> Option<impl Iterator<Item = Wait>> {
        let batch = &self.backlog[self.backlog.batch_of(job)?];
        let is_claim =
            self.allocations.by_job.get(&job).is_some_and(|it| it.phase == Phase::Claimed);
        let own = if is_claim { vec![Wait::Claim] } else { self.own_waits(batch, job)? };
        let trial =
            Trial { job, app: batch.app, badge: batch.badge, shape: &self.shapes[batch.shape] };
        let rest = (!is_claim).then_some(trial).into_iter().flat_map(|trial| {
            let by_hand = !self.runs_on_every_change() && !self.is_paused();
            self.obstacles(trial).into_iter().chain(by_hand.then_some(Wait::NextCycle))
        });
        Some(own.into_iter().chain(rest))
    }

    /// What would keep the job waiting on an empty cluster with no limits.
    fn own_waits(&self, batch: &Batch, job: JobId) -> Option<Vec<Wait>> {
        let offset = batch.offsets(job.into()).start;
        let is_held = batch.held.position(offset).is_some();
        (is_held || batch.waiting.position(offset).is_some()).then_some(())?;
        let waits = [
            is_held.then_some(Wait::Held),
            Some(batch.unmet_dependencies).filter(|&it| it > 0).map(Wait::Dependencies),
            batch.throttle.filter(|&most| batch.places_before(job) >= most).map(Wait::Throttle),
            self.is_paused().then_some(Wait::Paused),
        ];
        Some(waits.into_iter().flatten().collect())
    }

    /// The maintenance of the whole cluster that a job would run into if it started now.
    pub fn wait_for_maintenance(&self, request: &Request) -> Option<Wait> {
        let window = self.maintenance_in_the_way(request)?;
        Some(Wait::Maintenance {
            begins_in: window.start - self.now,
            ends_in: window.end - self.now,
        })
    }

    /// The limits in its way, and then what is wrong with the room.
    pub(super) fn obstacles(&self, trial: Trial) -> Vec<Wait> {
        let Trial { job, app, badge, shape } = trial;
        let mut waits = Vec::from_iter(self.wait_for_maintenance(&shape.request));
        // Its memory can depend on the node, and so can whether it passes a limit.
        let headroom = self.headroom_to_start(app, badge, &Resources::default());
        let find = |shape: &Shape| {
            let find = |headroom: &Ceiling| self.find_parts(job, app, shape, headroom).ok();
            find(&headroom).or_else(|| (!headroom.is_open()).then(|| find(&Ceiling::default()))?)
        };
        let (mut found, mut heedless) = (find(shape), None);
        if found.is_none() && !self.cluster.closures.is_empty() {
            let heedless = heedless.insert(shape.clone());
            heedless.ask.ignores_maintenance = true;
            found = find(heedless);
            waits.extend(self.closed_room(shape, found.as_ref().map_or(&[], |(parts, _)| parts)));
        }
        let total = found.as_ref().map_or(shape.least.clone(), |(parts, _)| total_of(parts));
        self.maximums_in_the_way(app, &total, &mut waits);
        self.limits_in_the_way(trial, &total, &mut waits);
        if !self.admits_protected(app, shape) {
            let held = &self.tree[ROOT].protected;
            let broken = self.resolved.max_protected.broken_by(&held.plus(&shape.least));
            waits.extend(broken.map(|(it, max)| {
                Wait::MaxProtected(self.shortage(it, held.get(it), &shape.least, max))
            }));
        }
        let shape = heedless.as_ref().unwrap_or(shape);
        waits.extend(found.is_none().then(|| self.lack_of_room(Trial { shape, ..trial })));
        waits
    }

    fn shortage(&self, resource: ResourceId, held: u64, total: &Resources, max: u64) -> Shortage {
        let name = self.cluster.catalog.name(resource).to_owned();
        Shortage { resource: name, held, asked: total.get(resource), max }
    }

    fn maximums_in_the_way(&self, app: MemberId, total: &Resources, waits: &mut Vec<Wait>) {
        let now = self.caps(app, &|id, it| self.tree[id].held.get(it)).into_iter();
        let soon = self.caps(app, &|id, it| self.tree[id].standing.get(it)).into_iter();
        let now = now.map(|cap| (cap, self.tree[cap.owner].held.get(cap.resource)));
        let soon = soon.map(|cap| (cap, self.tree[cap.owner].standing.get(cap.resource)));
        let mut named = Vec::new();
        for (cap, held) in now.chain(soon) {
            let passes = |bound: u64| total.get(cap.resource) > bound.saturating_sub(held);
            let is_stated = self.tree[cap.owner].max.iter().any(|(it, _)| it == cap.resource);
            let shortage = || self.shortage(cap.resource, held, total, cap.max);
            let by_max = is_stated && passes(cap.max);
            if by_max && !named.contains(&(Some(cap.owner), cap.resource)) {
                named.push((Some(cap.owner), cap.resource));
                let (queue, shortage) = (self.tree[cap.owner].queue.to_string(), shortage());
                waits.push(match cap.owner {
                    ROOT => Wait::Counted(shortage),
                    _ => Wait::Max { origin: self.origin(cap.owner, &shortage), queue, shortage },
                });
            }
            if cap.unlent > 0 && passes(cap.most()) && !named.contains(&(None, cap.resource)) {
                named.push((None, cap.resource));
                waits.push(Wait::Unlent { resource: shortage().resource, amount: cap.unlent });
            }
        }
    }

    fn origin(&self, queue: MemberId, Shortage { resource, max, .. }: &Shortage) -> Origin {
        let Some(settings) = self.settings_of(queue) else { return Origin::Amount };
        let cluster = self.resolved.capacity.get(resource).copied().unwrap_or(0);
        let mut above = Queue::lineage(&self.tree[queue].queue).skip(1);
        let parent =
            above.find_map(|path| self.resolved.limits.queues.get(path)?.max.get(resource));
        match self.policy.bound(&settings.max, resource) {
            _ if !settings.surplus
                && self.policy.bound(&settings.guarantee, resource).is_some() =>
            {
                Origin::Guarantee
            }
            Some(Bound::Percentage(it)) if it.of == Base::Parent => {
                Origin::Percentage(it, parent.copied().unwrap_or(cluster))
            }
            // It may have been lowered to its parent's.
            Some(Bound::Percentage(it)) if parent != Some(max) => Origin::Percentage(it, cluster),
            _ => Origin::Amount,
        }
    }

    pub(super) fn exceeded(&self, excess: Excess, total: &Resources) -> Exceeded {
        match excess {
            Excess::Running { running, max } => Exceeded::Running { running, max },
            Excess::Resource { resource, held, max } => {
                Exceeded::Resource(self.shortage(resource, held, total, max))
            }
        }
    }

    fn limits_in_the_way(
        &self,
        Trial { badge, shape, .. }: Trial,
        total: &Resources,
        waits: &mut Vec<Wait>,
    ) {
        for account in self.accounts[badge].limited.iter().map(|&id| &self.accounts[id]) {
            let fixed = account.excesses(&account.hard, total).map(|it| self.exceeded(it, total));
            let even = self
                .past_even_part(account, &shape.least)
                .map(|(share, limit)| Exceeded::EvenPart { share, limit });
            waits.extend(fixed.chain(even).map(|it| Wait::Limit(account.name.clone(), it)));
        }
    }

    /// The maintenance of nodes on which a job would otherwise have `parts`, or that it cannot do without.
    fn closed_room(&self, shape: &Shape, parts: &[Part]) -> Option<Wait> {
        let is_shut_out = parts.is_empty() && self.cluster.is_closed_to(shape);
        let matters = |node| is_shut_out || parts.iter().any(|part| part.node == node);
        let closed = self.cluster.closed_hosts(shape).filter(|&(node, _)| matters(node));
        let (node, window) = closed.min_by_key(|(_, window)| window.end)?;
        Some(Wait::NodeMaintenance {
            node: self.cluster[node].name().to_owned(),
            begins_in: window.start - self.now,
            ends_in: window.end - self.now,
        })
    }

    /// Tries again without each thing that withholds free room, to see which it is.
    fn lack_of_room(&self, Trial { job, shape, .. }: Trial) -> Wait {
        let needed = || self.cluster.catalog.named(&shape.ask.amounts);
        if shape.most == 0 {
            return Wait::NodesDown(needed());
        }
        let find = |shape: &Shape| {
            let found = self.cluster.search(shape, Horizon::Now, &Ceiling::default(), |_, _| true);
            Some(found.parts).filter(|parts| parts.len() == shape.request.nodes as usize)
        };
        let (end, parts) = (self.planned_end(shape), find(shape).unwrap_or_default());
        let delayed =
            parts.iter().flat_map(|it| self.reservations.delayed(it.node, &it.amounts, end));
        if let Some(holder) = delayed.map(|booking| booking.holder).find(|&holder| holder != job) {
            return Wait::ReservedFor(holder);
        }
        let mut other = shape.clone();
        other.ask.may_strand_gpus = true;
        if self.cluster.kept.gpus > 0 && find(&other).is_some() {
            return Wait::KeptForGpus;
        }
        for queue in self.cluster.classes.iter().flat_map(|(_, class)| &class.build.set_aside) {
            other.ask.access = Some(queue.0.clone());
            if !shape.ask.has_access_to(&queue.0) && find(&other).is_some() {
                return Wait::SetAside(queue.0.to_string());
            }
        }
        Wait::Room {
            needed: needed(),
            reserved_in: self.reservations.start_of(job).map(|it| it - self.now),
        }
    }
}
