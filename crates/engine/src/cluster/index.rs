//! Nodes ordered by free room, so that the tightest fit is found without a scan.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use crate::cluster::NodeId;
use crate::resources::{ResourceId, Resources};
use crate::table::Id;

/// The built-in resources of a vector, in the order of how much it matters to pack them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Size {
    pub(crate) gpus: u64,
    pub(crate) millicpus: u64,
    pub(crate) memory: u64,
}

impl From<&Resources> for Size {
    fn from(amounts: &Resources) -> Self {
        Self {
            gpus: amounts.get(ResourceId::GPU),
            millicpus: amounts.get(ResourceId::CPU),
            memory: amounts.get(ResourceId::MEMORY),
        }
    }
}

/// By idle GPUs and free CPUs, of which there are few distinct values, and then by free memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RoomIndex(BTreeMap<(u64, u64), BTreeSet<(u64, NodeId)>>);

impl RoomIndex {
    /// Moves a node from one place in the index to another. `None` is outside it.
    pub(crate) fn shift(&mut self, node: NodeId, from: Option<Size>, to: Option<Size>) {
        if from == to {
            return;
        }
        if let Some(from) = from
            && let Entry::Occupied(mut bucket) = self.0.entry((from.gpus, from.millicpus))
        {
            bucket.get_mut().remove(&(from.memory, node));
            if bucket.get().is_empty() {
                bucket.remove();
            }
        }
        if let Some(to) = to {
            self.0.entry((to.gpus, to.millicpus)).or_default().insert((to.memory, node));
        }
    }

    /// The nodes with at least `gpus` idle and the room that `least` gives for that many idle,
    /// fullest first.
    pub(crate) fn tightest(
        &self,
        gpus: u64,
        least: impl Fn(u64) -> Size,
    ) -> impl Iterator<Item = NodeId> {
        let mut floor = Size { gpus, ..least(gpus) };
        let buckets = self.0.range((gpus, floor.millicpus)..).filter_map(
            move |(&(gpus, millicpus), nodes)| {
                if gpus != floor.gpus {
                    floor = Size { gpus, ..least(gpus) };
                }
                let has_room = millicpus >= floor.millicpus && nodes.last()?.0 >= floor.memory;
                has_room.then(|| nodes.range((floor.memory, NodeId::from_index(0))..))
            },
        );
        buckets.flatten().map(|&(_, node)| node)
    }

    pub(crate) fn emptiest(&self) -> impl Iterator<Item = NodeId> {
        self.0.values().flatten().rev().map(|&(_, node)| node)
    }
}
