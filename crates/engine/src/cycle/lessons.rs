//! What the drafts of one pass of reclaim have found not to work.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::search::Trail;
use crate::accounts::BadgeId;
use crate::backlog::GroupKey;
use crate::cluster::NodeId;
use crate::job::Request;
use crate::shapes::{ShapeId, Shapes};
use crate::tree::MemberId;

/// How many of an app's failures are remembered.
const FAILURES: usize = 32;
/// Each claim leaves in doubt some of what was learned before it. So all is learned afresh, until
/// there have been so many like claims that this would be slow.
const FRESH_CLAIMS: usize = 32;

/// What holds for all of one app's claims of one shape.
#[derive(Default)]
pub(super) struct Lesson {
    /// Nodes that could not be cleared.
    pub(super) hopeless: FxHashSet<NodeId>,
    pub(super) trail: Trail,
    /// How many have been made.
    pub(super) claims: usize,
}

impl Lesson {
    pub(super) fn forget_if_cheap(&mut self) {
        if self.claims < FRESH_CLAIMS {
            self.hopeless.clear();
            self.trail.start_over();
        }
    }
}

#[derive(Default)]
pub(super) struct Lessons {
    /// Shapes, borrowing or not, for which no node has room without an eviction.
    pub(super) need_victims: FxHashSet<(ShapeId, bool)>,
    /// For claims that borrow, and for those that do not.
    pub(super) by_claimant: FxHashMap<(MemberId, ShapeId, bool), Lesson>,
    failures: FxHashMap<(MemberId, BadgeId), SmallVec<ShapeId, 4>>,
}

impl Lessons {
    /// Drops what was learned for a claim that has failed. Returns whether some of that was in
    /// doubt, so that it deserves another try.
    pub(super) fn forget(&mut self, GroupKey { app, shape, badge }: GroupKey) -> bool {
        let mut claims = |it| self.by_claimant.remove(&(app, shape, it)).map_or(0, |it| it.claims);
        let was_in_doubt = claims(false).max(claims(true)) >= FRESH_CLAIMS;
        if !was_in_doubt {
            let failures = self.failures.entry((app, badge)).or_default();
            failures.insert(0, shape);
            failures.truncate(FAILURES);
        }
        was_in_doubt
    }

    /// Whether a claim of the same owner has failed that differed only in asking for less, or for less time.
    pub(super) fn has_failed_with_less(&self, group: GroupKey, shapes: &Shapes) -> bool {
        let (shape, failures) =
            (&shapes[group.shape], self.failures.get(&(group.app, group.badge)));
        failures.into_iter().flatten().map(|&it| &shapes[it]).any(|failed| {
            let (small, large) = (&failed.request, &shape.request);
            let but_for_size = || Request {
                millicpus: large.millicpus,
                memory: large.memory,
                gpus: large.gpus,
                time_limit: large.time_limit,
                ..small.clone()
            };
            shape.ask.amounts.covers(&failed.ask.amounts)
                && (failed.kind, failed.ask.may_strand_gpus)
                    == (shape.kind, shape.ask.may_strand_gpus)
                && small.memory.is_some() == large.memory.is_some()
                && small.time_limit.is_some() == large.time_limit.is_some()
                && small.time_limit <= large.time_limit
                && but_for_size() == *large
        })
    }
}
