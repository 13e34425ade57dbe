//! How much more an app may take: under each maximum over it, and leaving other queues the
//! guarantees that they do not lend.

use smallvec::SmallVec;

use crate::accounts::BadgeId;
use crate::engine::Engine;
use crate::job::JobId;
use crate::resources::{Ceiling, ResourceId, Resources};
use crate::tree::{Member, MemberId, ROOT};

/// Room beside a running job.
#[derive(Clone, Copy, Debug)]
pub struct Spare {
    /// Free on its node.
    pub millicpus_on_node: u64,
    /// The same, in bytes.
    pub memory_on_node: u64,
    /// What its owner's limits leave, on any node.
    pub memory_under_limits: u64,
}

/// The most of one resource that one of an app's owners may hold, for that app to take more.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cap {
    pub(crate) owner: MemberId,
    pub(crate) resource: ResourceId,
    /// Its maximum, or at the root the cluster.
    pub(crate) max: u64,
    /// The part of that which other queues keep idle.
    pub(crate) unlent: u64,
}

impl Cap {
    pub(crate) fn most(self) -> u64 {
        self.max.saturating_sub(self.unlent)
    }
}

impl Engine {
    /// The caps over an app, the lowest owner first, when `counted` says what each member has.
    pub(crate) fn caps(
        &self,
        app: MemberId,
        counted: &impl Fn(MemberId, ResourceId) -> u64,
    ) -> SmallVec<Cap, 4> {
        let mut caps = SmallVec::new();
        let (mut unlent, mut below) = (Resources::default(), app);
        for owner in self.tree.ancestors(app) {
            let member = &self.tree[owner];
            for &other in member.keepers.iter().filter(|&&child| child != below) {
                unlent += &self.unlent(other, counted);
            }
            let cap = |(resource, max)| Cap { owner, resource, max, unlent: unlent.get(resource) };
            caps.extend(member.max.iter().map(cap));
            if owner == ROOT {
                caps.extend(
                    unlent.kind().iter().map(|it| cap((it, self.cluster.capacity.get(it)))),
                );
            }
            below = owner;
        }
        caps
    }

    /// What a subtree keeps idle.
    pub(crate) fn unlent(
        &self,
        id: MemberId,
        counted: &impl Fn(MemberId, ResourceId) -> u64,
    ) -> Resources {
        let member = &self.tree[id];
        let within = self.unlent_below(id, counted);
        let own = member.kept.iter();
        within.zip(
            &own.map(|(it, amount)| (it, amount.saturating_sub(counted(id, it)))).collect(),
            u64::max,
        )
    }

    pub(crate) fn unlent_below(
        &self,
        id: MemberId,
        counted: &impl Fn(MemberId, ResourceId) -> u64,
    ) -> Resources {
        let mut total = Resources::default();
        self.tree[id].keepers.iter().for_each(|&child| total += &self.unlent(child, counted));
        total
    }

    /// How much more an app may take before one of its caps is reached.
    pub(crate) fn headroom(
        &self,
        app: MemberId,
        counted: impl Fn(&Member, ResourceId) -> u64,
    ) -> Ceiling {
        let counted = |id: MemberId, resource| counted(&self.tree[id], resource);
        let mut headroom = Ceiling::default();
        let is_open = |id| self.tree[id].max.is_open() && self.tree[id].keepers.is_empty();
        if self.tree.ancestors(app).all(is_open) {
            return headroom;
        }
        for cap in self.caps(app, &counted) {
            headroom
                .lower(cap.resource, cap.most().saturating_sub(counted(cap.owner, cap.resource)));
        }
        headroom
    }

    /// The same for a start, which must stay within the caps both now, with the leavers still here,
    /// and soon, with the claimants. `own_claim` is any that the start replaces.
    pub(crate) fn headroom_to_start(
        &self,
        app: MemberId,
        badge: BadgeId,
        own_claim: &Resources,
    ) -> Ceiling {
        let mut headroom = self.headroom(app, |member, it| member.held.get(it));
        for (it, left) in self.headroom(app, |member, it| member.standing.get(it)).iter() {
            headroom.lower(it, left + own_claim.get(it));
        }
        self.lower_to_accounts(&mut headroom, badge, own_claim);
        headroom
    }

    /// What more the owner of a running job could have beside it.
    pub fn spare(&self, job: JobId) -> Spare {
        let allocation = &self.allocations.by_job[&job];
        let (node, ask) = (allocation.parts[0].node, &self.shapes[allocation.shape].ask);
        let room =
            self.cluster[node].room_now.minus(&self.cluster.withheld(node, ask, |_, _| true));
        let kept = self.cluster.class_of(node).kept_in(&room).memory;
        let limits =
            self.headroom_to_start(allocation.app, allocation.badge, &Resources::default());
        let limit = limits.iter().find(|it| it.0 == ResourceId::MEMORY);
        Spare {
            millicpus_on_node: room.get(ResourceId::CPU),
            memory_on_node: room.get(ResourceId::MEMORY) - kept,
            memory_under_limits: limit.map_or(u64::MAX, |it| it.1),
        }
    }

    /// Whether some owner already stands past a cap, as it can when the policy or the cluster has
    /// changed. That evicts nothing.
    pub(crate) fn is_past_a_cap(&self, app: MemberId) -> bool {
        let standing = |id: MemberId, resource| self.tree[id].standing.get(resource);
        self.caps(app, &standing).iter().any(|cap| standing(cap.owner, cap.resource) > cap.most())
    }
}
