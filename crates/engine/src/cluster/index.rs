//! Nodes ordered by free room, so that the tightest fit is found without a scan.

use std::collections::BTreeSet;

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

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RoomIndex(BTreeSet<(Size, NodeId)>);

impl RoomIndex {
    /// Moves a node from one place in the index to another. `None` is outside it.
    pub(crate) fn shift(&mut self, node: NodeId, from: Option<Size>, to: Option<Size>) {
        if from != to {
            if let Some(from) = from {
                self.0.remove(&(from, node));
            }
            self.0.extend(to.map(|to| (to, node)));
        }
    }

    /// The nodes with at least `gpus` idle and the room that `least` gives for that many idle,
    /// fullest first. A run of nodes that are short of CPU or memory is passed in one seek.
    pub(crate) fn tightest(
        &self,
        gpus: u64,
        least: impl Fn(u64) -> Size,
    ) -> impl Iterator<Item = NodeId> {
        let seek = |size: Size| self.0.range((size, NodeId::from_index(0))..);
        let mut floor = Size { gpus, ..least(gpus) };
        let mut entries = seek(floor);
        std::iter::from_fn(move || {
            loop {
                let &(room, node) = entries.next()?;
                if room.gpus != floor.gpus {
                    floor = Size { gpus: room.gpus, ..least(room.gpus) };
                }
                if room.millicpus < floor.millicpus {
                    entries = seek(floor);
                } else if room.memory < floor.memory {
                    entries = seek(Size { memory: floor.memory, ..room });
                } else {
                    return Some(node);
                }
            }
        })
    }

    pub(crate) fn emptiest(&self) -> impl Iterator<Item = NodeId> {
        self.0.iter().rev().map(|&(_, node)| node)
    }
}
