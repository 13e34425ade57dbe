//! Requests, interned: what is learned about one job holds for all that ask the same.

use std::collections::BTreeSet;
use std::ops::Index;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::cluster::{Ask, Class, Cluster, NodeId, Size};
use crate::job::Request;
use crate::resources::{
    Catalog, Fluid, ResourceId, ResourceSet, Resources, TooManyResources, names,
};
use crate::table::{Id, Table, define_id};

define_id!(pub(crate) ShapeId);

/// Whether a shape may strand GPUs, and the least that it needs on one node.
type Bulk = (bool, Size);

#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub(crate) request: Request,
    pub(crate) ask: Ask,
    pub(crate) kind: ResourceSet,
    /// What one such job is booked over all its nodes, at the least.
    pub(crate) least: Resources,
    /// The same on average, which is what it counts for while it waits.
    pub(crate) typical: Fluid,
    /// How many could run at once if the nodes that are up were empty.
    pub(crate) most: u64,
    /// The last round of placement in which no node had room for it.
    pub(crate) failed_in_round: u64,
    /// No search has failed since it began to wait, so any node might have room.
    pub(crate) untried: bool,
    /// Submissions and allocations.
    users: u32,
    waiting_groups: u32,
}

impl Shape {
    /// Fails on the first resource that `find` does not know.
    pub(crate) fn new<E>(
        request: &Request,
        access: &Option<Arc<str>>,
        mut find: impl FnMut(&str) -> Result<ResourceId, E>,
    ) -> Result<Self, E> {
        let mut amounts = Resources::from_iter([
            (ResourceId::CPU, request.millicpus),
            (ResourceId::MEMORY, request.memory.unwrap_or(0)),
            (ResourceId::GPU, request.gpus),
        ]);
        if let Some(model) = &request.gpu_model {
            amounts.set(find(&names::of_gpu_model(model))?, request.gpus);
        }
        for partition in request.constraint.required().filter_map(names::of_partition) {
            amounts.set(find(&partition)?, request.millicpus);
        }
        for (name, &amount) in &request.custom {
            amounts.set(find(name)?, amount);
        }
        let mut kind = amounts.kind();
        let proportional_memory = request.memory.is_none() && request.millicpus > 0;
        if proportional_memory {
            kind.insert(ResourceId::MEMORY);
        }
        Ok(Self {
            request: request.clone(),
            ask: Ask {
                amounts,
                proportional_memory,
                may_strand_gpus: false,
                ignores_maintenance: false,
                constraint: request.constraint.clone(),
                access: access.clone(),
            },
            kind,
            least: Resources::default(),
            typical: Fluid::default(),
            most: 0,
            failed_in_round: 0,
            untried: false,
            users: 0,
            waiting_groups: 0,
        })
    }

    /// The classes that could hold it, each with its number of nodes by `count`.
    pub(crate) fn hosts<'a>(
        &self,
        cluster: &'a Cluster,
        count: impl Fn(&Class) -> u64,
    ) -> Vec<(&'a Class, u64)> {
        let Request { only_nodes, except_nodes, .. } = &self.request;
        let named = |names: &'_ BTreeSet<String>| {
            names.iter().filter_map(|it| cluster.find(it)).collect::<Vec<_>>()
        };
        let mut hosts: Vec<_> = match only_nodes.is_empty() {
            true => cluster.classes.iter().map(|(_, class)| (class, count(class))).collect(),
            false => named(&(only_nodes - except_nodes))
                .into_iter()
                .map(|it| (cluster.class_of(it), 1))
                .collect(),
        };
        for node in named(except_nodes).into_iter().filter(|_| only_nodes.is_empty()) {
            let class = cluster.class_of(node);
            let is_counted = cluster[node].up || count(class) == class.nodes;
            let host = hosts.iter_mut().find(|host| is_counted && std::ptr::eq(host.0, class));
            if let Some(host) = host {
                host.1 -= 1;
            }
        }
        hosts.retain(|(class, nodes)| *nodes > 0 && class.could_hold(&self.ask));
        hosts
    }

    fn bulk(&self) -> Bulk {
        let memory = self.least.get(ResourceId::MEMORY) / u64::from(self.request.nodes.max(1));
        (self.ask.may_strand_gpus, Size { memory, ..Size::from(&self.ask.amounts) })
    }

    /// Works out all that depends on which nodes are up.
    pub(crate) fn refit(&mut self, cluster: &Cluster) {
        let nodes = u64::from(self.request.nodes);
        let hosts = self.hosts(cluster, |class| class.nodes_up);
        self.ask.may_strand_gpus = false;
        let tidy = |(class, _): &&(&Class, u64)| {
            class.fits(&self.ask, &class.need(&self.ask), &class.capacity_for(&self.ask))
        };
        self.ask.may_strand_gpus =
            hosts.iter().filter(tidy).map(|host| host.1).sum::<u64>() < nodes;

        let (mut slots, mut memory_of_slots, mut least_memory) = (0_u64, 0.0, None);
        for &(class, count) in &hosts {
            let (need, capacity) = (class.need(&self.ask), class.capacity_for(&self.ask));
            let each = need.iter().map(|(resource, amount)| capacity.get(resource) / amount);
            let class_slots = each.min().unwrap_or(1).saturating_mul(count);
            let memory = need.get(ResourceId::MEMORY);
            slots = slots.saturating_add(class_slots);
            memory_of_slots += class_slots as f64 * memory as f64;
            least_memory = Some(memory.min(least_memory.unwrap_or(u64::MAX)));
        }
        let enough_hosts = hosts.iter().map(|host| host.1).sum::<u64>() >= nodes;
        self.most = if enough_hosts { slots / nodes } else { 0 };
        self.least = self.ask.amounts.times(nodes);
        self.typical = self.least.fluid();
        if let Some(memory) = least_memory {
            self.least.set(ResourceId::MEMORY, memory.saturating_mul(nodes));
            self.typical.set(ResourceId::MEMORY, memory_of_slots / slots as f64 * nodes as f64);
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Shapes {
    table: Table<ShapeId, Shape>,
    /// One for each access to room that is set aside.
    by_request: FxHashMap<Request, SmallVec<ShapeId, 2>>,
    waiting: BTreeSet<(Bulk, ShapeId)>,
    untried: BTreeSet<ShapeId>,
    /// An untried shape that some node had room for, and in which round.
    hopeful: Option<(ShapeId, u64)>,
    /// How many shapes insist on each facet.
    insisting: Resources,
}

impl Index<ShapeId> for Shapes {
    type Output = Shape;

    fn index(&self, shape: ShapeId) -> &Shape {
        &self.table[shape]
    }
}

impl Shapes {
    /// Counts one more submission of this shape.
    pub(crate) fn acquire(
        &mut self,
        request: &Request,
        access: &Option<Arc<str>>,
        cluster: &mut Cluster,
    ) -> Result<ShapeId, TooManyResources> {
        let mut known = self.by_request.get(request).into_iter().flatten();
        let id = match known.find(|&&id| self.table[id].ask.access == *access) {
            Some(&id) => id,
            None => {
                let mut shape = Shape::new(request, access, |name| cluster.catalog.intern(name))?;
                shape.refit(cluster);
                self.insisting += &facets_of(&shape, &cluster.catalog);
                let id = self.table.insert(shape);
                self.by_request.entry(request.clone()).or_default().push(id);
                id
            }
        };
        self.retain(id);
        Ok(id)
    }

    pub(crate) fn retain(&mut self, id: ShapeId) {
        self.table[id].users += 1;
    }

    pub(crate) fn release(&mut self, id: ShapeId, catalog: &Catalog) {
        self.table[id].users -= 1;
        if self.table[id].users == 0 {
            let shape = self.table.remove(id);
            let mut alike = self.by_request.remove(&shape.request).unwrap_or_default();
            alike.retain(|other| *other != id);
            if !alike.is_empty() {
                self.by_request.insert(shape.request.clone(), alike);
            }
            self.insisting -= &facets_of(&shape, catalog);
        }
    }

    /// The GPU models and partitions that some job insists on, and that so count as resources of their own.
    pub(crate) fn insisted_facets(&self) -> ResourceSet {
        self.insisting.kind()
    }

    pub(crate) fn begin_waiting(&mut self, id: ShapeId) {
        self.table[id].waiting_groups += 1;
        if self.table[id].waiting_groups == 1 {
            self.waiting.insert((self.table[id].bulk(), id));
            self.set_untried(id, true);
        }
    }

    pub(crate) fn end_waiting(&mut self, id: ShapeId) {
        self.table[id].waiting_groups -= 1;
        if self.table[id].waiting_groups == 0 {
            self.waiting.remove(&(self.table[id].bulk(), id));
            self.set_untried(id, false);
        }
    }

    /// No node has room for this shape, so only a promising one is worth another look.
    pub(crate) fn mark_failed(&mut self, id: ShapeId, round: u64) {
        self.table[id].failed_in_round = round;
        self.set_untried(id, false);
    }

    fn set_untried(&mut self, id: ShapeId, untried: bool) {
        if std::mem::replace(&mut self.table[id].untried, untried) != untried {
            if untried {
                self.untried.insert(id);
            } else {
                self.untried.remove(&id);
            }
        }
    }

    /// An untried shape, unless one is known to have had room in this round.
    pub(crate) fn untried_in_doubt(&self, round: u64) -> Option<ShapeId> {
        self.untried.first().copied().filter(|&id| self.hopeful != Some((id, round)))
    }

    /// Notes in which round some node had room for a shape, or that none has.
    pub(crate) fn note_trial(&mut self, id: ShapeId, round: Option<u64>) {
        self.hopeful = round.map(|round| (id, round));
        self.set_untried(id, round.is_some());
    }

    pub(crate) fn any_untried(&self) -> bool {
        !self.untried.is_empty()
    }

    /// Follows a change in the nodes, after which any shape may fit anywhere.
    pub(crate) fn refit(&mut self, cluster: &Cluster) {
        for id in self.table.ids() {
            self.table[id].refit(cluster);
            self.set_untried(id, self.table[id].waiting_groups > 0);
        }
        self.waiting = self.waiting.iter().map(|&(_, id)| (self.table[id].bulk(), id)).collect();
    }

    /// The waiting shapes that fit on `node` now, with what each would be booked there. Runs of
    /// shapes that ask for too much CPU or memory are passed in one seek.
    pub(crate) fn fitting<'a>(
        &'a self,
        cluster: &'a Cluster,
        node: NodeId,
    ) -> impl Iterator<Item = (&'a Shape, Resources)> {
        let room = &cluster[node].room_now;
        let seek = |bulk: Bulk| self.waiting.range((bulk, ShapeId::from_index(0))..);
        let (class, mut entries) = (cluster.class_of(node), seek(Bulk::default()));
        std::iter::from_fn(move || {
            loop {
                let &((strands, size), id) = entries.next()?;
                let limit = if strands { Size::from(room) } else { class.open_in(room, size.gpus) };
                if size.gpus > limit.gpus {
                    entries = (!strands).then(|| seek((true, Size::default())))?;
                } else if size.millicpus > limit.millicpus {
                    entries = seek((strands, Size { gpus: size.gpus + 1, ..Size::default() }));
                } else if size.memory > limit.memory {
                    let next = Size { millicpus: size.millicpus + 1, memory: 0, ..size };
                    entries = seek((strands, next));
                } else if let Some(need) = cluster.fit(&self.table[id], node, room) {
                    return Some((&self.table[id], need));
                }
            }
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.table.len()
    }
}

fn facets_of(shape: &Shape, catalog: &Catalog) -> Resources {
    (shape.kind & catalog.facets).iter().map(|facet| (facet, 1)).collect()
}
