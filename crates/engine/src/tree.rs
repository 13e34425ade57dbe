//! The share tree: queues, users and apps, and what each holds.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};
use std::time::Duration;

use smallvec::SmallVec;

use crate::dues::Due;
use crate::history::Meter;
use crate::job::Owner;
use crate::limits::Limits;
use crate::policy::{OrderBy, Policy};
use crate::resources::{Catalog, Ceiling, Fluid, ResourceId, ResourceSet, Resources};
use crate::table::{Table, define_id};
use crate::time::Time;

define_id!(pub(crate) MemberId);

pub(crate) const ROOT: MemberId = MemberId(0);

/// Stands in for a weight of zero, which is served only when nobody else wants the room.
const LEAST_WEIGHT: f64 = 1e-15;

/// Short of this multiple of a due, an overshoot is only the rounding of whole jobs.
const WELL_PAST: f64 = 1.25;

/// What a member of the share tree is. A user and a queue of one name are different members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// The root, or a queue at any depth.
    Queue,
    /// A user, within one queue.
    User,
    /// A user's named stream of jobs.
    App,
}

/// One step of a path from the root.
pub type Step = (Role, String);

/// How long a member has waited since it was last served; the least has waited longest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn {
    /// When one of its jobs last started or ended, or it began to wait.
    since: Time,
    /// Orders the starts within an instant, so that equals take turns.
    sequence: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub(crate) role: Role,
    pub(crate) name: String,
    pub(crate) parent: Option<MemberId>,
    pub(crate) children: BTreeMap<Step, MemberId>,
    /// The children that hold or want something.
    pub(crate) active: BTreeSet<MemberId>,
    /// Submissions that have not ended, in an app. They keep it in the tree.
    pub(crate) submissions: u32,

    /// Whether the policy has this queue. One that it dropped stays until its jobs have ended.
    pub(crate) listed: bool,
    /// How its children are ordered.
    pub(crate) order: OrderBy,
    pub(crate) weight: f64,
    pub(crate) guarantee: Resources,
    pub(crate) lends: bool,
    /// The children in whose subtrees some guarantee is not lent.
    pub(crate) keepers: BTreeSet<MemberId>,
    /// What they keep idle, as of the last dues. It is part of this member's guarantee.
    pub(crate) kept_idle: Resources,
    pub(crate) max: Ceiling,

    pub(crate) running: u32,
    pub(crate) held: Resources,
    /// What it will hold when its leaving jobs have gone and its claimants have started. Order
    /// and reclaim go by this, so that no decision is made twice.
    pub(crate) standing: Resources,
    /// The part of `standing` that its claimants have yet to get.
    pub(crate) pledged: Resources,
    /// Held or pledged by protected jobs.
    pub(crate) protected: Resources,
    /// In an app, what is held or pledged, by kind of job.
    pub(crate) holdings: SmallVec<[(ResourceSet, Resources); 1]>,

    pub(crate) meter: Meter,
    /// Its usage at the last refresh, as a share of a full history of capacity.
    pub(crate) usage: f64,
    /// Its weight, scaled down for overuse.
    pub(crate) weight_with_history: f64,
    /// While it is repaying overuse: the size of its next job of each kind.
    pub(crate) next_jobs: Vec<(ResourceSet, Resources)>,
    pub(crate) due: Due,
    pub(crate) due_with_history: Due,
    pub(crate) turn: Turn,
    /// Since when it has held or wanted something without a break.
    pub(crate) active_since: Time,
}

impl Member {
    fn new((role, name): Step, parent: Option<MemberId>, weight: f64) -> Self {
        Self {
            role,
            name,
            parent,
            children: BTreeMap::new(),
            active: BTreeSet::new(),
            submissions: 0,
            listed: false,
            order: OrderBy::Fair,
            weight,
            guarantee: Resources::default(),
            lends: true,
            keepers: BTreeSet::new(),
            kept_idle: Resources::default(),
            max: Ceiling::default(),
            running: 0,
            held: Resources::default(),
            standing: Resources::default(),
            pledged: Resources::default(),
            protected: Resources::default(),
            holdings: SmallVec::new(),
            meter: Meter::default(),
            usage: 0.0,
            weight_with_history: weight,
            next_jobs: Vec::new(),
            due: Due::default(),
            due_with_history: Due::default(),
            turn: Turn::default(),
            active_since: Time::ZERO,
        }
    }

    /// The resources in which its guarantee speaks for a job of this kind. A guarantee of GPUs
    /// must bring the CPUs to use them, so a scarce resource overrides the common ones.
    pub(crate) fn guaranteed_for(&self, kind: ResourceSet) -> ResourceSet {
        let guaranteed = self.guarantee.kind() & kind;
        let scarce = guaranteed - ResourceSet::COMMON;
        if scarce.is_empty() { guaranteed } else { scarce }
    }

    /// Whether `amounts` stays within its guarantee, for a job of this kind.
    pub(crate) fn guarantees(&self, kind: ResourceSet, amounts: &Resources) -> bool {
        let resources = self.guaranteed_for(kind);
        let within = |resource| {
            amounts.get(resource) + self.kept_idle.get(resource) <= self.guarantee.get(resource)
        };
        !resources.is_empty() && resources.iter().all(within)
    }

    /// Whether `amounts` leaves some of its guarantee for a job of this kind.
    pub(crate) fn is_under_guarantee(&self, kind: ResourceSet, amounts: &Resources) -> bool {
        let resources = self.guaranteed_for(kind);
        let under = |resource| {
            amounts.get(resource) + self.kept_idle.get(resource) < self.guarantee.get(resource)
        };
        !resources.is_empty() && resources.iter().all(under)
    }

    /// A member with overuse to repay is not under its due if its next job would go well past it.
    /// Otherwise whoever runs one job at a time, however large, would hold nothing between two, and
    /// always go first.
    pub(crate) fn has_work_under_due(&self, kind: ResourceSet, scale: &Scale) -> bool {
        let due = &self.due_with_history;
        let next = self
            .next_jobs
            .iter()
            .find(|next| next.0 == kind)
            .map(|next| self.standing.plus(&next.1));
        let exceeds = |after: Resources| {
            (kind & due.contended)
                .iter()
                .any(|it| after.get(it) as f64 > due.amounts.get(it) * WELL_PAST)
        };
        due.has_room(&self.standing, kind, scale) && !(due.rationed && next.is_some_and(exceeds))
    }

    /// What counts against its maximum: leavers until they have gone, claimants already.
    pub(crate) fn committed(&self, resource: ResourceId) -> u64 {
        self.held.get(resource).max(self.standing.get(resource))
    }
}

/// Turns amounts into shares of the cluster.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scale {
    pub(crate) capacity: Fluid,
    pub(crate) measured: ResourceSet,
    /// What would be measured under the dominant measure.
    pub(crate) measurable: ResourceSet,
}

impl Scale {
    pub(crate) fn fraction(&self, resource: ResourceId, amount: f64) -> f64 {
        let capacity = self.capacity.get(resource);
        if capacity > 0.0 { amount / capacity } else { 0.0 }
    }

    /// The largest fraction of any measured resource.
    pub(crate) fn share(&self, amount: impl Fn(ResourceId) -> f64) -> f64 {
        self.size(self.measured, amount)
    }

    /// The share by which jobs of this kind are compared. To those that use none of the measured
    /// resource all shares would be alike, so for them it is the dominant one.
    pub(crate) fn size(&self, kind: ResourceSet, amount: impl Fn(ResourceId) -> f64) -> f64 {
        let resources =
            if (kind & self.measured).is_empty() { self.measurable } else { self.measured };
        resources.iter().map(|it| self.fraction(it, amount(it))).fold(0.0, f64::max)
    }

    pub(crate) fn share_of(&self, amounts: &Resources) -> f64 {
        self.share(|resource| amounts.get(resource) as f64)
    }

    /// Two amounts closer than this differ only by rounding in the dues.
    pub(crate) fn tolerance(&self, resource: ResourceId) -> f64 {
        self.capacity.get(resource) * 1e-8
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Tree {
    pub(crate) members: Table<MemberId, Member>,
    pub(crate) scale: Scale,
    /// How many members hold or want something.
    pub(crate) active_members: usize,
    turns: u64,
}

impl Default for Tree {
    fn default() -> Self {
        let mut members = Table::default();
        members.insert(Member::new((Role::Queue, String::new()), None, 1.0));
        Self { members, scale: Scale::default(), active_members: 0, turns: 0 }
    }
}

impl Index<MemberId> for Tree {
    type Output = Member;

    fn index(&self, member: MemberId) -> &Member {
        &self.members[member]
    }
}

impl IndexMut<MemberId> for Tree {
    fn index_mut(&mut self, member: MemberId) -> &mut Member {
        &mut self.members[member]
    }
}

pub(crate) type Lineage = SmallVec<[MemberId; 8]>;

impl Tree {
    /// `member` and all above it, up to and including the root.
    pub(crate) fn ancestors(&self, member: MemberId) -> impl Iterator<Item = MemberId> {
        std::iter::successors(Some(member), |&member| self[member].parent)
    }

    /// From the top down to `member`, the root left out.
    pub(crate) fn lineage(&self, member: MemberId) -> Lineage {
        let mut lineage: Lineage = self.ancestors(member).filter(|&it| it != ROOT).collect();
        lineage.reverse();
        lineage
    }

    pub(crate) fn user_of(&self, app: MemberId) -> MemberId {
        self[app].parent.expect("an app has a user")
    }

    pub(crate) fn path(&self, member: MemberId) -> String {
        let names: Vec<_> = self.lineage(member).iter().map(|&it| self[it].name.as_str()).collect();
        names.join("/")
    }

    /// The member at the end of `steps`, made on first use.
    pub(crate) fn enter(&mut self, steps: impl Iterator<Item = Step>, policy: &Policy) -> MemberId {
        steps.fold(ROOT, |parent, step| {
            if let Some(&child) = self[parent].children.get(&step) {
                return child;
            }
            let weight = weight_of_user_or_app(&step, policy);
            let child = self.members.insert(Member::new(step.clone(), Some(parent), weight));
            self[child].order = self[parent].order;
            self[parent].children.insert(step, child);
            child
        })
    }

    pub(crate) fn enter_app(&mut self, owner: &Owner, policy: &Policy) -> MemberId {
        let below = [(Role::User, owner.user.clone()), (Role::App, owner.app.clone())];
        self.enter(queue_steps(&owner.queue).chain(below), policy)
    }

    pub(crate) fn find_queue(&self, path: &str) -> Option<MemberId> {
        queue_steps(path).try_fold(ROOT, |parent, step| self[parent].children.get(&step).copied())
    }

    /// Gives every member the weight and limits that the policy states.
    pub(crate) fn configure(&mut self, policy: &Policy, limits: &Limits, catalog: &Catalog) {
        for member in self.members.values_mut() {
            member.weight = weight_of_user_or_app(&(member.role, member.name.clone()), policy);
            (member.listed, member.guarantee, member.keepers, member.max) = Default::default();
            member.lends = true;
        }
        for (path, limits) in &limits.queues {
            let queue = self.enter(queue_steps(path), policy);
            self[queue].listed = true;
            self[queue].guarantee = catalog.dense(&limits.guarantee);
            self[queue].max = catalog.dense(&limits.max);
        }
        for settings in &policy.queues {
            let queue = self.enter(queue_steps(&settings.path), policy);
            self[queue].weight = settings.weight.max(LEAST_WEIGHT);
            self[queue].lends = settings.lend;
            for keeper in self.lineage(queue).into_iter().filter(|_| !settings.lend) {
                let parent = self[keeper].parent.expect("a lineage leaves out the root");
                self[parent].keepers.insert(keeper);
            }
        }
    }

    /// Gives `member` and all below it the order that the policy states. Returns whether any changed.
    pub(crate) fn set_orders(&mut self, member: MemberId, policy: &Policy) -> bool {
        let order = match (self[member].role, self[member].parent) {
            (Role::User | Role::App, Some(parent)) => self[parent].order,
            _ => policy.order_in(&self.path(member)),
        };
        let children: Vec<_> = self[member].children.values().copied().collect();
        let changed = std::mem::replace(&mut self[member].order, order) != order;
        children
            .into_iter()
            .fold(changed, |changed, child| self.set_orders(child, policy) | changed)
    }

    /// The highest member in which an app's jobs stand in one line with all others, by age alone.
    pub(crate) fn line_of(&self, app: MemberId) -> Option<MemberId> {
        self.ancestors(app).take_while(|&member| self[member].order == OrderBy::Fifo).last()
    }

    /// Applies `change` to an app and everything above it.
    pub(crate) fn update(&mut self, app: MemberId, mut change: impl FnMut(&mut Member)) {
        let mut next = Some(app);
        while let Some(member) = next {
            change(&mut self[member]);
            next = self[member].parent;
        }
    }

    /// Changes what an app holds: charges its usage so far, and sends it to the back among equals.
    pub(crate) fn update_held(
        &mut self,
        app: MemberId,
        now: Time,
        half_life: Option<Duration>,
        mut change: impl FnMut(&mut Member),
    ) {
        let turn = self.next_turn(now);
        self.update(app, |member| {
            member.meter.advance(now, &member.held, half_life);
            let running = member.running;
            change(member);
            member.turn =
                if member.running > running { turn } else { Turn { since: now, ..member.turn } };
        });
    }

    pub(crate) fn next_turn(&mut self, now: Time) -> Turn {
        self.turns += 1;
        Turn { since: now, sequence: self.turns }
    }

    /// Records whether an app holds or wants anything. Returns the members that this woke.
    pub(crate) fn set_active(&mut self, app: MemberId, active: bool) -> Lineage {
        let mut woken = Lineage::new();
        let mut member = app;
        while let Some(parent) = self[member].parent {
            if active && self[parent].active.insert(member) {
                self.active_members += 1;
                woken.push(member);
            } else if !active
                && self[member].active.is_empty()
                && self[parent].active.remove(&member)
            {
                self.active_members -= 1;
            } else {
                break;
            }
            member = parent;
        }
        woken
    }

    /// Forgets the members below `member` that have no jobs, no settings and no usage to speak of.
    pub(crate) fn prune(&mut self, member: MemberId) {
        let children: Vec<_> = self[member].children.values().copied().collect();
        for id in children {
            self.prune(id);
            let child = &self[id];
            if child.children.is_empty()
                && child.submissions == 0
                && !child.listed
                && child.usage < 1e-9
            {
                let child = self.members.remove(id);
                self[member].children.remove(&(child.role, child.name));
            }
        }
    }
}

fn queue_steps(path: &str) -> impl Iterator<Item = Step> {
    path.split('/').filter(|name| !name.is_empty()).map(|name| (Role::Queue, name.to_owned()))
}

fn weight_of_user_or_app((role, name): &Step, policy: &Policy) -> f64 {
    let stated = policy.user_weights.get(name).filter(|_| *role == Role::User);
    stated.map_or(1.0, |weight| weight.max(LEAST_WEIGHT))
}
