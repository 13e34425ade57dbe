//! How full the nodes are that a job could use.

use itertools::Itertools;

use crate::engine::Engine;
use crate::resources::{Amounts, Resources};
use crate::shapes::Shape;

/// The nodes on which a job could run if they were empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Room {
    /// How many it needs.
    pub wanted: u32,
    /// How many are up.
    pub up: u64,
    /// Those that are not, or have maintenance in its way.
    pub down: Vec<String>,
    /// How many have room for it now.
    pub fitting: u64,
    /// What those that are up have, of the resources that it asks for.
    pub capacity: Amounts,
    /// What is free of that.
    pub free: Amounts,
    /// As many more as it needs, each with what it lacks there, the nearest to fitting first.
    pub nearest: Vec<(String, Amounts)>,
}

impl Engine {
    pub(super) fn room_for(&self, shape: &Shape) -> Room {
        let (cluster, scale) = (&self.cluster, &self.tree.scale);
        let mut room = Room { wanted: shape.request.nodes, ..Room::default() };
        let (mut capacity, mut free, mut lacks) =
            (Resources::default(), Resources::default(), Vec::new());
        for (id, node) in cluster.nodes.iter() {
            let class = cluster.class_of(id);
            if !class.could_hold(&shape.ask) || !shape.request.accepts(node.name()) {
                continue;
            }
            if !node.up || !cluster.closures.admit(id, &shape.request) {
                room.down.push(node.name().to_owned());
                continue;
            }
            room.up += 1;
            let open = node.room_now.minus(&cluster.withheld(id, &shape.ask, |_, _| true));
            let lack = class.need(&shape.ask).minus(&open);
            capacity += &class.capacity_for(&shape.ask);
            free += &open;
            if lack.is_zero() {
                room.fitting += 1;
            } else {
                lacks.push((scale.size(Default::default(), |it| lack.get(it) as f64), id, lack));
            }
        }
        let asked = shape.kind - cluster.pools.kind();
        let name = |it| cluster.catalog.name(it).to_owned();
        let named =
            |amounts: &Resources| asked.iter().map(|it| (name(it), amounts.get(it))).collect();
        let missing = u64::from(room.wanted).saturating_sub(room.fitting) as usize;
        let nearest = lacks
            .into_iter()
            .k_smallest_by(missing, |a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        room.nearest =
            nearest.map(|(_, id, lack)| (cluster[id].name().to_owned(), named(&lack))).collect();
        Room { capacity: named(&capacity), free: named(&free), ..room }
    }
}
