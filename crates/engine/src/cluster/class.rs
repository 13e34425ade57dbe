//! Nodes that are alike, and what a job needs on one of them.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::cluster::index::{RoomIndex, Size};
use crate::constraint::Constraint;
use crate::policy::Queue;
use crate::resources::{MILLICPUS_PER_CPU, ResourceId, ResourceSet, Resources};
use crate::table::define_id;

define_id!(pub(crate) ClassId);

/// What a job asks of one node, before it is known which.
#[derive(Clone, Debug)]
pub(crate) struct Ask {
    pub(crate) amounts: Resources,
    /// Memory follows from the CPUs and the node.
    pub(crate) proportional_memory: bool,
    /// No node could run the job and still keep its idle GPUs usable, so it need not.
    pub(crate) may_strand_gpus: bool,
    /// Only to find out whether that is what a job waits for.
    pub(crate) ignores_maintenance: bool,
    pub(crate) constraint: Constraint,
    /// It may use what is set aside for this queue, and for those above it.
    pub(crate) access: Option<Arc<str>>,
}

impl Ask {
    pub(crate) fn has_access_to(&self, queue: &str) -> bool {
        self.access.as_ref().is_some_and(|own| Queue::is_within(own, queue))
    }
}

/// All that the nodes of a class have in common.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Build {
    /// What one adds to the cluster.
    pub(crate) own: Resources,
    pub(crate) gpu_model: Option<ResourceId>,
    pub(crate) partitions: ResourceSet,
    pub(crate) labels: BTreeSet<String>,
    /// For which queues, the deepest first.
    pub(crate) set_aside: Vec<(Arc<str>, Resources)>,
}

impl Build {
    pub(super) fn capacity(&self, pools: &Resources) -> Resources {
        self.own.plus(&pools.iter().map(|(resource, _)| (resource, 1 << 40)).collect())
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Class {
    pub(crate) build: Build,
    /// Its own, and no end of what the cluster counts: the root's maximum is what bounds that.
    pub(crate) capacity: Resources,
    /// The CPU and memory kept for each idle GPU: one CPU, and that CPU's part of the memory.
    kept_per_gpu: [(ResourceId, u64); 2],
    pub(crate) nodes: u64,
    pub(crate) nodes_up: u64,
    /// The nodes that are up, by the room they have now.
    pub(crate) now: RoomIndex,
    /// The nodes on which more room is being freed, by the room they will have.
    pub(crate) soon: RoomIndex,
}

impl Class {
    pub(crate) fn new(build: Build, pools: &Resources) -> Self {
        let capacity = build.capacity(pools);
        let per_gpu = capacity.get(ResourceId::CPU).checked_div(capacity.get(ResourceId::GPU));
        let millicpus = per_gpu.unwrap_or(0).min(MILLICPUS_PER_CPU);
        let memory = memory_for(&capacity, millicpus);
        Self {
            build,
            capacity,
            kept_per_gpu: [(ResourceId::CPU, millicpus), (ResourceId::MEMORY, memory)],
            nodes: 0,
            nodes_up: 0,
            now: RoomIndex::default(),
            soon: RoomIndex::default(),
        }
    }

    /// What the job would be booked on a node of this class.
    pub(crate) fn need(&self, ask: &Ask) -> Resources {
        let mut need = ask.amounts.clone();
        if ask.proportional_memory {
            need.set(ResourceId::MEMORY, memory_for(&self.capacity, need.get(ResourceId::CPU)));
        }
        if let Some(model) = self.build.gpu_model {
            need.set(model, need.get(ResourceId::GPU));
        }
        self.build.partitions.iter().for_each(|it| need.set(it, need.get(ResourceId::CPU)));
        need
    }

    /// Its capacity, less what is set aside for others.
    pub(crate) fn capacity_for(&self, ask: &Ask) -> Resources {
        let foreign = self.build.set_aside.iter().filter(|(queue, _)| !ask.has_access_to(queue));
        foreign.fold(self.capacity.clone(), |left, (_, amounts)| left.minus(amounts))
    }

    /// Whether an empty node of this class would do.
    pub(crate) fn could_hold(&self, ask: &Ask) -> bool {
        self.capacity.covers(&ask.amounts)
            && ask.constraint.is_met_by(&self.build.labels)
            && (self.build.set_aside.is_empty() || self.capacity_for(ask).covers(&self.need(ask)))
    }

    /// The room that `need` takes on a node with `idle_gpus`. A job that asks for more CPU or
    /// memory than its own GPUs were kept must leave what is kept for the others.
    pub(crate) fn room_required(&self, ask: &Ask, need: &Resources, idle_gpus: u64) -> Resources {
        let mut required = need.clone();
        let gpus = need.get(ResourceId::GPU);
        if idle_gpus > gpus && !ask.may_strand_gpus {
            for (resource, kept) in self.kept_per_gpu {
                if need.get(resource) > gpus * kept {
                    required.set(resource, need.get(resource) + (idle_gpus - gpus) * kept);
                }
            }
        }
        required
    }

    pub(crate) fn fits(&self, ask: &Ask, need: &Resources, room: &Resources) -> bool {
        let idle_gpus = room.get(ResourceId::GPU);
        room.covers(need)
            && (idle_gpus == 0 || room.covers(&self.room_required(ask, need, idle_gpus)))
    }

    /// The idle GPUs in `room`, and the part of it that is kept for them.
    pub(crate) fn kept_in(&self, room: &Resources) -> Size {
        let gpus = room.get(ResourceId::GPU);
        let [millicpus, memory] = self.kept_per_gpu.map(|(it, kept)| room.get(it).min(gpus * kept));
        Size { gpus, millicpus, memory }
    }

    /// The most of `room` that a job with so many GPUs may take. The reverse of [`Self::room_required`].
    pub(crate) fn open_in(&self, room: &Resources, gpus: u64) -> Size {
        let idle = room.get(ResourceId::GPU);
        let [millicpus, memory] = self.kept_per_gpu.map(|(it, kept)| {
            let beyond_others = room.get(it).saturating_sub(idle.saturating_sub(gpus) * kept);
            beyond_others.max(gpus.saturating_mul(kept)).min(room.get(it))
        });
        Size { gpus: idle, millicpus, memory }
    }

    /// Whether booking `need` releases CPU or memory that was kept for its GPUs.
    pub(crate) fn releases_kept_room(&self, need: &Resources) -> bool {
        let gpus = need.get(ResourceId::GPU);
        // What it takes of room that is set aside was never anyone else's to lose.
        (gpus > 0 && !self.build.set_aside.is_empty())
            || self.kept_per_gpu.iter().any(|&(resource, kept)| need.get(resource) < gpus * kept)
    }
}

/// Rounded down, so that jobs that fill a node's CPUs always fit its memory.
pub(super) fn memory_for(capacity: &Resources, millicpus: u64) -> u64 {
    let product = u128::from(capacity.get(ResourceId::MEMORY)) * u128::from(millicpus);
    let part = product.checked_div(capacity.get(ResourceId::CPU).into()).unwrap_or(0);
    u64::try_from(part).unwrap_or(u64::MAX)
}
