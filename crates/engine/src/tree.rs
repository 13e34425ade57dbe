//! The share tree: queues, users and apps, and what each holds.

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::accounts::BadgeId;
use crate::dues::Due;
use crate::history::{Fading, Meter};
use crate::job::Owner;
use crate::order::OrderBy;
use crate::policy::{Reclaim, User};
use crate::resources::{Ceiling, ResourceId, ResourceSet, Resources};
use crate::scale::Scale;
use crate::table::{Table, define_id};
use crate::time::Time;

define_id!(pub(crate) MemberId);

pub(crate) const ROOT: MemberId = MemberId(0);

/// Stands in for a weight of zero, which is served only when nobody else wants the room.
pub(crate) const LEAST_WEIGHT: f64 = 1e-15;

/// Nobody's real priority is lower, so that a newcomer's lead is not infinite.
pub(crate) const LEAST_REAL_PRIORITY: f64 = 0.5;

/// Ends the name of the member that has a user's nice jobs.
pub(crate) const NICE: &str = " (nice)";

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
    /// Submissions below it that have not ended. They keep it in the tree.
    pub(crate) submissions: u32,
    /// In a user: each set of tags that their jobs have.
    pub(crate) badges: SmallVec<BadgeId, 1>,
    /// The path of the queue that it is, or is in.
    pub(crate) queue: Arc<str>,
    /// Whether it has a user's nice jobs.
    pub(crate) nice: bool,

    /// Whether the policy has it. A queue that it dropped stays until its jobs have ended.
    pub(crate) listed: bool,
    /// In a queue: where its settings are among the policy's queues and templates.
    pub(crate) settings: Option<usize>,
    /// How its children are ordered.
    pub(crate) order: OrderBy,
    /// The highest member in which its jobs stand in one line with all others, if they do.
    pub(crate) line: Option<MemberId>,
    pub(crate) reclaim: Reclaim,
    /// The nearest queue over it for which any room is set aside.
    pub(crate) access: Option<Arc<str>>,
    pub(crate) weight: f64,
    pub(crate) factor: f64,
    pub(crate) guarantee: Resources,
    /// The part of the guarantee that is not lent.
    pub(crate) kept: Resources,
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
    pub(crate) holdings: SmallVec<(ResourceSet, Resources), 1>,

    pub(crate) meter: Meter,
    /// Its usage at the last refresh, as a share of a full history of capacity.
    pub(crate) usage: f64,
    /// In a user, the same in CPUs or units of billing.
    pub(crate) real_priority: f64,
    /// In a user, their rank by Fair Tree at the last refresh, if the policy's formula wants it.
    pub(crate) tree_rank: f64,
    /// The share that each of its children may use for free, for each unit of weight.
    pub(crate) entitlement_per_weight: f64,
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
    fn new((role, name): Step, parent: Option<MemberId>, queue: Arc<str>, nice: bool) -> Self {
        Self {
            role,
            name,
            parent,
            children: BTreeMap::new(),
            active: BTreeSet::new(),
            submissions: 0,
            badges: SmallVec::new(),
            queue,
            nice,
            listed: false,
            settings: None,
            order: OrderBy::FAIR,
            line: None,
            reclaim: Reclaim::default(),
            access: None,
            weight: 1.0,
            factor: User::FACTOR,
            guarantee: Resources::default(),
            kept: Resources::default(),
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
            real_priority: LEAST_REAL_PRIORITY,
            tree_rank: 1.0,
            entitlement_per_weight: 1.0,
            weight_with_history: 1.0,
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
    pub(crate) fn has_work_under_due(
        &self,
        kind: ResourceSet,
        held: &Resources,
        scale: &Scale,
    ) -> bool {
        let due = &self.due_with_history;
        let next = self.next_jobs.iter().find(|next| next.0 == kind).map(|next| held.plus(&next.1));
        let exceeds = |after: Resources| {
            (kind & due.contended)
                .iter()
                .any(|it| after.get(it) as f64 > due.amounts.get(it) * WELL_PAST)
        };
        due.has_room(held, kind, scale) && !(due.rationed && next.is_some_and(exceeds))
    }

    /// What counts against its maximum: leavers until they have gone, claimants already.
    pub(crate) fn committed(&self, resource: ResourceId) -> u64 {
        self.held.get(resource).max(self.standing.get(resource))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Tree {
    pub(crate) members: Table<MemberId, Member>,
    /// So that a submission finds its app without a walk from the root.
    apps: HashTable<MemberId>,
    pub(crate) scale: Scale,
    /// How many members hold or want something.
    pub(crate) active_members: usize,
    turns: u64,
}

impl Default for Tree {
    fn default() -> Self {
        let mut members = Table::default();
        members.insert(Member::new((Role::Queue, String::new()), None, "".into(), false));
        Self {
            members,
            apps: HashTable::new(),
            scale: Scale::default(),
            active_members: 0,
            turns: 0,
        }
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

pub(crate) type Lineage = SmallVec<MemberId, 8>;

impl Tree {
    /// `member` and all above it, up to and including the root.
    pub(crate) fn ancestors(&self, member: MemberId) -> impl Iterator<Item = MemberId> {
        std::iter::successors(Some(member), |&member| self[member].parent)
    }

    /// From the top down to `member`, the root left out.
    pub(crate) fn lineage(&self, member: MemberId) -> Lineage {
        let mut lineage = Lineage::new();
        self.ancestors(member).take_while(|&it| it != ROOT).for_each(|it| lineage.push(it));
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

    /// Adds a member, which has yet to be given its settings.
    pub(crate) fn add(&mut self, parent: MemberId, step: Step) -> MemberId {
        let above = &self[parent];
        let queue = match &step {
            (Role::Queue, name) if parent == ROOT => name.as_str().into(),
            (Role::Queue, name) => format!("{}/{name}", above.queue).into(),
            _ => Arc::clone(&above.queue),
        };
        let nice = above.nice || (step.0 == Role::User && step.1.ends_with(NICE));
        let child = self.members.insert(Member::new(step.clone(), Some(parent), queue, nice));
        if step.0 == Role::App {
            let hash = |&app: &MemberId| FxBuildHasher.hash_one(name_of_app(&self.members, app));
            self.apps.insert_unique(hash(&child), child, hash);
        }
        self[parent].children.insert(step, child);
        child
    }

    pub(crate) fn find_app(&self, owner: &Owner) -> Option<MemberId> {
        let name: AppName = (&owner.queue, &owner.user, owner.nice, &owner.app);
        let is_named = |&app: &MemberId| name_of_app(&self.members, app) == name;
        self.apps.find(FxBuildHasher.hash_one(name), is_named).copied()
    }

    pub(crate) fn find(&self, path: impl IntoIterator<Item: Borrow<Step>>) -> Option<MemberId> {
        path.into_iter()
            .try_fold(ROOT, |parent, it| self[parent].children.get(it.borrow()).copied())
    }

    pub(crate) fn find_queue(&self, path: &str) -> Option<MemberId> {
        self.find(queue_steps(path))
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
        fading: Fading,
        mut change: impl FnMut(&mut Member),
    ) {
        let turn = self.next_turn(now);
        self.update(app, |member| {
            member.meter.advance(now, &member.held, fading);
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
    pub(crate) fn prune(&mut self, member: MemberId, negligible: f64) {
        let children: Vec<_> = self[member].children.values().copied().collect();
        for id in children {
            self.prune(id, negligible);
            let child = &self[id];
            if child.children.is_empty()
                && child.submissions == 0
                && !child.listed
                && child.usage < negligible
            {
                if child.role == Role::App {
                    let hash = FxBuildHasher.hash_one(name_of_app(&self.members, id));
                    self.apps.find_entry(hash, |&app| app == id).expect("it was added").remove();
                }
                let child = self.members.remove(id);
                self[member].children.remove(&(child.role, child.name));
            }
        }
    }
}

/// Its queue, its user, whether it has their nice jobs, and its own name.
type AppName<'a> = (&'a str, &'a str, bool, &'a str);

fn name_of_app(members: &Table<MemberId, Member>, app: MemberId) -> AppName<'_> {
    let app = &members[app];
    let user = &members[app.parent.expect("an app has a user")].name;
    (&app.queue, user.strip_suffix(NICE).unwrap_or(user), app.nice, &app.name)
}

pub(crate) fn queue_steps(path: &str) -> impl Iterator<Item = Step> {
    path.split('/').filter(|name| !name.is_empty()).map(|name| (Role::Queue, name.to_owned()))
}
