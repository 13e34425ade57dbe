//! What the drafts of one pass of reclaim have found not to work.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::search::Trail;
use crate::cluster::NodeId;
use crate::job::Request;
use crate::shapes::{ShapeId, Shapes};
use crate::tree::MemberId;

/// How many of an app's failures are remembered.
const FAILURES: usize = 32;

/// What holds for all of one app's claims of one shape.
#[derive(Default)]
pub(super) struct Lesson {
    /// Nodes that could not be cleared.
    pub(super) hopeless: FxHashSet<NodeId>,
    pub(super) trail: Trail,
    /// How many have been made. Each leaves some of the rest in doubt.
    pub(super) claims: usize,
}

#[derive(Default)]
pub(super) struct Lessons {
    /// Shapes, borrowing or not, for which no node has room without an eviction.
    pub(super) need_victims: FxHashSet<(ShapeId, bool)>,
    /// For claims that borrow, and for those that do not.
    pub(super) by_claimant: FxHashMap<(MemberId, ShapeId, bool), Lesson>,
    failures: FxHashMap<MemberId, SmallVec<ShapeId, 4>>,
}

impl Lessons {
    /// Drops what was learned for a claim that has failed. Returns whether it deserves another try.
    pub(super) fn forget(&mut self, app: MemberId, shape: ShapeId) -> bool {
        let mut claims = |it| self.by_claimant.remove(&(app, shape, it)).map_or(0, |it| it.claims);
        let is_dated = claims(false) + claims(true) > 0;
        if !is_dated {
            let failures = self.failures.entry(app).or_default();
            failures.insert(0, shape);
            failures.truncate(FAILURES);
        }
        is_dated
    }

    /// Whether a claim of this app has failed that asked for the same nodes, and no more of them.
    pub(super) fn has_failed_with_less(&self, app: MemberId, shape: ShapeId, all: &Shapes) -> bool {
        let nodes =
            |it: &'_ Request| (it.nodes, it.only_nodes.is_empty(), it.except_nodes.is_empty());
        let shape = &all[shape];
        self.failures.get(&app).into_iter().flatten().map(|&it| &all[it]).any(|failed| {
            failed.kind == shape.kind
                && shape.least.covers(&failed.least)
                && nodes(&failed.request) == (shape.request.nodes, true, true)
                && failed.request.constraint == shape.request.constraint
        })
    }
}
