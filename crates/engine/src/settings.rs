//! Gives the tree, the accounts and the nodes the settings that the policy states for them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::engine::Engine;
use crate::job::Owner;
use crate::order::{Basis, OrderBy};
use crate::policy::{Limit, Limits, Queue, User, Weight};
use crate::resources::{Amounts, Ceiling, Resources};
use crate::scale::Scale;
use crate::tree::{LEAST_WEIGHT, MemberId, NICE, ROOT, Role, Step, queue_steps};

/// The policy as it bears on the cluster that there is.
#[derive(Clone, Debug, Default)]
pub(crate) struct Resolved {
    /// The nodes or the policy have changed since.
    stale: bool,
    /// The queues that have been made from templates.
    pub(crate) made: BTreeSet<String>,
    /// For each user who has a guarantee, their members that have jobs. These split it equally.
    floors: BTreeMap<String, BTreeSet<MemberId>>,
    pub(crate) capacity: Amounts,
    pub(crate) limits: Limits,
    pub(crate) capacity_with_every_node: Amounts,
    pub(crate) limits_with_every_node: Limits,
    pub(crate) max_protected: Ceiling,
    /// Every order compares jobs and none reclaims, so nothing ages or is lent, and dues are not needed.
    pub(crate) plain: bool,
    /// Some order has keys that change with time.
    pub(crate) rekeys: bool,
    /// Some job may cause an eviction.
    pub(crate) evicts: bool,
    pub(crate) has_min_runtime: bool,
}

impl Engine {
    pub(crate) fn unsettle(&mut self) {
        (self.resolved.stale, self.upkeep.changed) = (true, true);
        self.upkeep.reclaimed.clear();
    }

    /// Brings the measure, the settings and the shapes into line with the nodes and the policy.
    pub(crate) fn settle(&mut self) {
        let capacity = self.cluster.capacity.fluid();
        let stale =
            std::mem::take(&mut self.resolved.stale) || capacity != self.tree.scale.capacity;
        let catalog = &self.cluster.catalog;
        let measurable = capacity.kind() - (catalog.facets - self.shapes.insisted_facets());
        if stale || measurable - self.cluster.pools.kind() != self.tree.scale.measurable {
            self.tree.scale = Scale::new(&self.policy, catalog, capacity, measurable);
            (self.upkeep.ranks_are_void, self.upkeep.keys_are_void) = (true, true);
        }
        if stale {
            self.resolve_limits();
            self.configure_tree();
            self.configure_accounts();
            self.shapes.refit(&self.cluster);
            self.abandon_claims_past_limits();
            self.gates.open_all();
        }
    }

    fn resolve_limits(&mut self) {
        let Self { cluster, policy, resolved, .. } = self;
        let resolve = |up_only: bool| {
            let (total, set_aside) = cluster.totals(up_only);
            let made = resolved.made.iter().map(|path| (path.clone(), Amounts::new()));
            let set_aside =
                set_aside.iter().map(|(path, it)| (path.to_string(), cluster.catalog.named(it)));
            let capacity = cluster.catalog.named(if up_only { &cluster.capacity } else { &total });
            (policy.limits_with(&capacity, &made.chain(set_aside).collect()), capacity)
        };
        let (present, whole) = (resolve(true), resolve(false));
        (resolved.limits, resolved.capacity) = present;
        (resolved.limits_with_every_node, resolved.capacity_with_every_node) = whole;
        resolved.max_protected = cluster.catalog.dense(&resolved.limits.max_protected);
    }

    fn configure_tree(&mut self) {
        let seating = |engine: &Self| -> BTreeMap<_, _> {
            let members = engine.tree.members.iter().filter(|(_, it)| it.submissions > 0);
            members.map(|(id, it)| (id, (it.order.name(), it.access.clone()))).collect()
        };
        let before = seating(self);
        for member in self.tree.members.values_mut() {
            (member.listed, member.settings, member.keepers) = Default::default();
        }
        let positions: BTreeMap<String, usize> =
            self.policy.queues_and_templates().map(|queue| queue.path.clone()).zip(0..).collect();
        for path in self.resolved.limits.queues.keys().cloned().collect::<Vec<_>>() {
            let queue = self.enter(queue_steps(&path));
            let template = || positions.get(&self.policy.template_for(&path)?.path);
            self.tree[queue].settings = positions.get(&path).or_else(template).copied();
            self.tree[queue].listed = true;
            // Like Slurm's idle associations, they count in Fair Tree's ranks.
            let users = self.settings_of(queue).into_iter().flat_map(|it| it.user_weights.keys());
            for user in users.map(|name| (Role::User, name.clone())).collect::<Vec<_>>() {
                let user = self.enter(queue_steps(&path).chain([user]));
                self.tree[user].listed = true;
            }
        }
        (self.resolved.plain, self.resolved.rekeys, self.resolved.evicts) = (true, false, false);
        self.resolved.has_min_runtime = false;
        self.resolved.floors.clear();
        for (id, user) in self.tree.members.iter().filter(|(_, it)| it.submissions > 0) {
            if self.has_floor(id) {
                self.resolved.floors.entry(user.name.clone()).or_default().insert(id);
            }
        }
        self.configure_subtree(ROOT);

        let after = seating(self);
        let differ = || before.values().zip(after.values());
        if differ().any(|(before, after)| before.0 != after.0) {
            self.reseat_all(true);
        }
        if differ().any(|(before, after)| before.1 != after.1) {
            self.follow_access();
        }
    }

    fn configure_subtree(&mut self, id: MemberId) {
        self.configure_member(id);
        let member = &self.tree[id];
        let reclaims = member.reclaim.acts_under(member.order);
        self.resolved.plain &= !reclaims && member.order.basis() == Basis::Jobs;
        self.resolved.rekeys |=
            member.order.basis() == Basis::Jobs && member.order != OrderBy::FIFO;
        self.resolved.evicts |= member.reclaim.after.is_some();
        self.resolved.has_min_runtime |= !member.reclaim.min_runtime.is_zero();
        for child in member.children.values().copied().collect::<Vec<_>>() {
            self.configure_subtree(child);
            if !(self.tree[child].kept.is_zero() && self.tree[child].keepers.is_empty()) {
                self.tree[id].keepers.insert(child);
            }
        }
    }

    pub(crate) fn settings_of(&self, queue: MemberId) -> Option<&Queue> {
        let (position, policy) = (self.tree[queue].settings?, &self.policy);
        policy.queues.get(position).or_else(|| policy.templates.get(position - policy.queues.len()))
    }

    /// A user's weight in a queue.
    pub(crate) fn weight_in(&self, queue: MemberId, user: &str) -> f64 {
        let in_queue = self.settings_of(queue).and_then(|it| it.user_weights.get(user)).copied();
        in_queue.or(self.policy.user(user).map(|it| it.weight)).unwrap_or(1.0)
    }

    /// Its parent must have been configured.
    fn configure_member(&mut self, id: MemberId) {
        let Self { tree, policy, resolved, cluster, .. } = &*self;
        let (member, catalog) = (&tree[id], &cluster.catalog);
        let parent = member.parent.map(|parent| &tree[parent]);
        let queue = self.settings_of(id);
        let inherited = parent.map_or((policy.order, policy.reclaim), |it| (it.order, it.reclaim));
        let order = queue.and_then(|it| it.order).unwrap_or(inherited.0);
        let reclaim = queue.map_or(inherited.1, |it| it.reclaim.over(inherited.1));
        let line = parent.filter(|it| it.order == order).and_then(|it| it.line).unwrap_or(id);
        let mut access = parent.and_then(|it| it.access.clone());
        let (mut weight, mut factor) = (1.0, User::FACTOR);
        let (mut guarantee, mut kept, mut max) = <(Resources, Resources, Ceiling)>::default();
        match (member.role, member.parent) {
            (_, None) => max = catalog.dense(&policy.counted),
            (Role::Queue, _) => {
                if let Some(limits) = resolved.limits.queues.get(&*member.queue) {
                    (guarantee, max) =
                        (catalog.dense(&limits.guarantee), catalog.dense(&limits.max));
                    let within =
                        |own: u64, aside: u64| if own == 0 { aside } else { aside.min(own) };
                    kept = guarantee.zip(&catalog.dense(&limits.set_aside), within);
                }
                if let Some(queue) = queue {
                    kept = if queue.lend { kept } else { guarantee.zip(&kept, u64::max) };
                    weight = match queue.weight {
                        Weight::Fixed(weight) => weight,
                        Weight::Guarantee => tree.scale.share_of(&guarantee) * tree.scale.units,
                    };
                    access =
                        (!queue.set_aside.is_empty()).then(|| Arc::clone(&member.queue)).or(access);
                }
            }
            (Role::User, _) if member.nice => weight = 0.0,
            (Role::User, Some(parent)) => {
                weight = self.weight_in(parent, &member.name);
                if let Some(user) = policy.user(&member.name) {
                    factor = user.factor;
                    let whole: Resources =
                        catalog.dense(&policy.amounts(&user.guarantee, &resolved.capacity));
                    let places =
                        resolved.floors.get(&member.name).map_or(1, |it| it.len().max(1)) as u64;
                    guarantee = whole
                        .iter()
                        .map(|(resource, amount)| (resource, amount / places))
                        .collect();
                }
            }
            (Role::App, _) => {}
        }
        let member = &mut self.tree[id];
        (member.order, member.reclaim, member.access) = (order, reclaim, access);
        member.line = (order.basis() == Basis::Jobs).then_some(line);
        (member.weight, member.factor) = (weight.max(LEAST_WEIGHT), factor);
        (member.guarantee, member.kept, member.max) = (guarantee, kept, max);
    }

    fn has_floor(&self, id: MemberId) -> bool {
        let member = &self.tree[id];
        let settings =
            || self.policy.user(&member.name).filter(|_| member.role == Role::User && !member.nice);
        settings().is_some_and(|user| user.guarantee != Limit::default())
    }

    /// Follows a user who has come to have jobs in a queue, or ceased to. Were their guarantee whole
    /// in each, more queues would buy more.
    pub(crate) fn split_floor(&mut self, user: MemberId) {
        if !self.has_floor(user) {
            return;
        }
        let places = self.resolved.floors.entry(self.tree[user].name.clone()).or_default();
        let has_changed = if self.tree[user].submissions > 0 {
            places.insert(user)
        } else {
            places.remove(&user)
        };
        for id in places.clone().into_iter().filter(|_| has_changed) {
            self.configure_member(id);
            self.sequence.rerank(&self.tree, id);
        }
    }

    /// The member at the end of `steps`, made on first use.
    pub(crate) fn enter(&mut self, steps: impl Iterator<Item = Step>) -> MemberId {
        steps.fold(ROOT, |parent, step| {
            self.tree[parent].children.get(&step).copied().unwrap_or_else(|| {
                let child = self.tree.add(parent, step);
                self.configure_member(child);
                child
            })
        })
    }

    /// Makes the queue from its template, if it has one and has yet to be made.
    pub(crate) fn prepare_queue(&mut self, path: &str) {
        if !self.policy.templates.is_empty()
            && !self.resolved.limits.queues.contains_key(path)
            && self.policy.template_for(path).is_some()
        {
            self.resolved.made.insert(path.to_owned());
            self.unsettle();
        }
        if self.resolved.stale {
            self.settle();
        }
    }

    pub(crate) fn enter_app(&mut self, owner: &Owner) -> MemberId {
        self.prepare_queue(&owner.queue);
        if let Some(app) = self.tree.find_app(owner) {
            return app;
        }
        let user = if owner.nice { format!("{}{NICE}", owner.user) } else { owner.user.clone() };
        self.enter(
            queue_steps(&owner.queue).chain([(Role::User, user), (Role::App, owner.app.clone())]),
        )
    }

    /// A made queue lasts while it has jobs. Its history stays in the tree.
    pub(crate) fn review_made_queues(&mut self) {
        if self.policy.templates.is_empty() && self.resolved.made.is_empty() {
            return;
        }
        let queues = self.tree.members.iter().map(|(_, member)| member);
        let busy = queues.filter(|it| it.role == Role::Queue && it.submissions > 0);
        let made = busy.filter(|it| self.policy.template_for(&it.queue).is_some());
        let made = made.map(|it| it.queue.to_string()).collect();
        if self.resolved.made != made {
            self.resolved.made = made;
            self.unsettle();
        }
    }
}
