//! The nodes: what they have, what is booked on them, and where a job fits best.

mod arrangement;
mod class;
mod index;
mod node;

use std::collections::BTreeSet;
use std::ops::Index;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::arrangement::Allotments;
use self::class::ClassId;
pub(crate) use self::class::{Ask, Class};
pub(crate) use self::index::Size;
pub(crate) use self::node::{Node, Occupant, RENEWAL, Term};
use crate::allocation::{Part, Parts};
use crate::job::JobId;
use crate::maintenance::Closures;
use crate::resources::{Amounts, Catalog, Ceiling, ResourceId, Resources, TooManyResources};
use crate::shapes::Shape;
use crate::table::{Table, define_id};

define_id!(
    /// A node. It keeps its id for the life of the engine.
    pub NodeId
);

/// What a node offers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeSpec {
    /// Unique in the cluster.
    pub name: String,
    /// Its resources.
    pub capacity: Amounts,
    /// The model of its GPUs.
    pub gpu_model: Option<String>,
    /// What constraints can ask for. One with no `=` is also a partition.
    pub labels: BTreeSet<String>,
}

/// Which room a search looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Horizon {
    Now,
    /// Room that is being freed counts too.
    Soon,
}

/// The nodes that a search found.
#[derive(Debug, Default)]
pub(crate) struct Found {
    /// As many as the job needs, or as many as there are.
    pub(crate) parts: Parts,
    /// A node with room was passed over because of the ceiling.
    pub(crate) capped: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Cluster {
    pub(crate) catalog: Catalog,
    pub(crate) capacity: Resources,
    /// The part of that which belongs to no node.
    pub(crate) pools: Resources,
    allotments: Allotments,
    /// The idle GPUs of the nodes that are up, and the free room that is kept for them.
    pub(crate) kept: Size,
    pub(crate) classes: Table<ClassId, Class>,
    pub(crate) nodes: Table<NodeId, Node>,
    by_name: Arc<FxHashMap<String, NodeId>>,
    /// Nodes that have gained room and may have enough for a waiting job. A shape that has once
    /// found no room can fit again only on one of these.
    pub(crate) promising: Vec<NodeId>,
    pub(crate) closures: Closures,
}

impl Index<NodeId> for Cluster {
    type Output = Node;

    fn index(&self, node: NodeId) -> &Node {
        &self.nodes[node]
    }
}

impl Cluster {
    pub(crate) fn find(&self, name: &str) -> Option<NodeId> {
        self.by_name.get(name).copied()
    }

    pub(crate) fn class_of(&self, node: NodeId) -> &Class {
        &self.classes[self.nodes[node].class]
    }

    /// Adds a node, or changes the one of that name. Either way it is then up.
    pub(crate) fn set(&mut self, spec: &NodeSpec) -> Result<NodeId, TooManyResources> {
        let class = self.class_for(spec)?;
        self.classes[class].nodes += 1;
        let node = match self.find(&spec.name) {
            Some(node) => {
                self.set_up(node, false);
                self.set_counted(node, false);
                self.nodes[node].spec = Arc::new(spec.clone());
                let former = std::mem::replace(&mut self.nodes[node].class, class);
                self.classes[former].nodes -= 1;
                if self.classes[former].nodes == 0 {
                    self.classes.remove(former);
                }
                node
            }
            None => {
                let node = self.nodes.insert(Node::new(Arc::new(spec.clone()), class));
                Arc::make_mut(&mut self.by_name).insert(spec.name.clone(), node);
                node
            }
        };
        self.set_up(node, true);
        Ok(node)
    }

    fn class_for(&mut self, spec: &NodeSpec) -> Result<ClassId, TooManyResources> {
        // A node that is refused must not use up the kinds of resource.
        let catalog = self.catalog.clone();
        let build = self.build_of(spec).inspect_err(|_| self.catalog = catalog)?;
        let capacity = build.capacity(&self.pools);
        let known =
            self.classes.iter().find(|(_, it)| it.capacity == capacity && it.build == build);
        let known = known.map(|(class, _)| class);
        Ok(known.unwrap_or_else(|| self.classes.insert(Class::new(build, &self.pools))))
    }

    pub(crate) fn set_up(&mut self, node: NodeId, up: bool) {
        if self.nodes[node].up != up {
            let nodes_up = &mut self.classes[self.nodes[node].class].nodes_up;
            *nodes_up = if up { *nodes_up + 1 } else { *nodes_up - 1 };
            self.update(node, |node| node.up = up);
            self.mark_promising(node);
        }
    }

    fn set_counted(&mut self, node: NodeId, counted: bool) {
        if std::mem::replace(&mut self.nodes[node].counted, counted) != counted {
            let capacity = &self.classes[self.nodes[node].class].build.own;
            if counted {
                self.capacity += capacity;
            } else {
                self.capacity -= capacity;
            }
        }
    }

    /// The one way to change a node's books, so that all that is derived from them follows.
    pub(crate) fn update(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        let node = &mut self.nodes[id];
        change(node);
        let class = &mut self.classes[node.class];
        node.room_now = class.capacity.minus(&node.used).minus(&node.pledged);
        let draining = node.up && !node.leaving.is_zero();
        node.room_soon =
            if draining { class.capacity.minus(&node.used_soon()) } else { node.room_now.clone() };
        let indexed = [
            node.up.then(|| Size::from(&node.room_now)),
            draining.then(|| Size::from(&node.room_soon)),
        ];
        class.now.shift(id, node.indexed[0], indexed[0]);
        class.soon.shift(id, node.indexed[1], indexed[1]);
        node.indexed = indexed;
        let kept = if node.up { class.kept_in(&node.room_now) } else { Size::default() };
        let former = std::mem::replace(&mut node.kept, kept);
        self.kept = Size {
            gpus: self.kept.gpus + kept.gpus - former.gpus,
            millicpus: self.kept.millicpus + kept.millicpus - former.millicpus,
            memory: self.kept.memory + kept.memory - former.memory,
        };
        let counted = node.up || !node.occupants.is_empty();
        self.set_counted(id, counted);
    }

    pub(crate) fn mark_promising(&mut self, node: NodeId) {
        if !std::mem::replace(&mut self.nodes[node].promising, true) {
            self.promising.push(node);
        }
    }

    pub(crate) fn drop_last_promising(&mut self) {
        if let Some(node) = self.promising.pop() {
            self.nodes[node].promising = false;
        }
    }

    /// What `shape` would be booked on `node`, if it may start there now and fits in `room`.
    pub(crate) fn fit(&self, shape: &Shape, node: NodeId, room: &Resources) -> Option<Resources> {
        self.fit_beside(shape, node, room, |_, _| true)
            .filter(|_| shape.ask.ignores_maintenance || self.closures.admit(node, &shape.request))
    }

    /// The same at any time, where `room` is what there is beside only the jobs that `stay`.
    pub(crate) fn fit_beside(
        &self,
        shape: &Shape,
        node: NodeId,
        room: &Resources,
        stays: impl Fn(Term, JobId) -> bool,
    ) -> Option<Resources> {
        if !room.covers(&shape.ask.amounts) || !self.may_use(shape, node) {
            return None;
        }
        let class = self.class_of(node);
        let need = class.need(&shape.ask);
        let fits = match class.build.set_aside.is_empty() {
            true => class.fits(&shape.ask, &need, room),
            false => {
                class.fits(&shape.ask, &need, &room.minus(&self.withheld(node, &shape.ask, stays)))
            }
        };
        fits.then_some(need)
    }

    /// Whether `shape` could run on `node` if that were empty.
    pub(crate) fn could_host(&self, shape: &Shape, node: NodeId) -> bool {
        self.fit_beside(shape, node, &self.class_of(node).capacity, |_, _| false).is_some()
    }

    fn may_use(&self, shape: &Shape, node: NodeId) -> bool {
        let node = &self.nodes[node];
        node.up
            && shape.request.accepts(node.name())
            && shape.ask.constraint.is_met_by(&self.classes[node.class].build.labels)
    }

    /// The nodes that `shape` packs most tightly, among those that `accept` and together stay
    /// under `ceiling`. Room that is set aside for it comes first, and then the fewest idle GPUs,
    /// which keeps other work off the GPU nodes.
    pub(crate) fn search(
        &self,
        shape: &Shape,
        horizon: Horizon,
        ceiling: &Ceiling,
        accept: impl Fn(NodeId, &Resources) -> bool,
    ) -> Found {
        let wanted = shape.request.nodes as usize;
        let room = |node: NodeId| match horizon {
            Horizon::Now => &self.nodes[node].room_now,
            Horizon::Soon => &self.nodes[node].room_soon,
        };
        let admit = |node: NodeId| {
            let need = self.fit(shape, node, room(node)).filter(|need| accept(node, need))?;
            let mut set_aside = self.class_of(node).build.set_aside.iter();
            let is_shared = !set_aside.any(|(queue, _)| shape.ask.has_access_to(queue));
            Some(((is_shared, Size::from(room(node))), node, need))
        };
        let mut candidates = SmallVec::<((bool, Size), NodeId, Resources), 4>::new();
        if !shape.request.only_nodes.is_empty() {
            candidates.extend(
                shape.request.only_nodes.iter().filter_map(|it| self.find(it).and_then(admit)),
            );
        } else {
            for class in self.classes_for(&shape.ask) {
                let need = class.need(&shape.ask);
                let gpus = need.get(ResourceId::GPU);
                let least = |idle| Size::from(&class.room_required(&shape.ask, &need, idle));
                candidates.extend(class.now.tightest(gpus, least).filter_map(admit).take(wanted));
                if horizon == Horizon::Soon {
                    let draining = class.soon.tightest(gpus, least);
                    candidates.extend(draining.filter_map(admit).take(wanted));
                }
            }
        }
        candidates.sort_unstable_by_key(|&(size, node, _)| (size, node));
        candidates.dedup_by_key(|&mut (_, node, _)| node);

        let mut found = Found::default();
        let mut total = Resources::default();
        for (_, node, need) in candidates {
            let with_it = total.plus(&need);
            if !ceiling.admits(&with_it) {
                found.capped = true;
                continue;
            }
            total = with_it;
            found.parts.push(Part::new(node, need));
            if found.parts.len() == wanted {
                break;
            }
        }
        found
    }

    /// The classes whose nodes could hold `ask` if they were empty.
    pub(crate) fn classes_for<'a>(&'a self, ask: &'a Ask) -> impl Iterator<Item = &'a Class> {
        let classes = self.classes.iter().map(|(_, class)| class);
        classes.filter(|class| class.could_hold(ask))
    }
}
