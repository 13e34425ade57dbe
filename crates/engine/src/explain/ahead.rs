//! The work that stands before a job, found by walking the sequence as a cycle does.

use std::cmp::Reverse;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::backlog::{Batch, GroupKey};
use crate::engine::Engine;
use crate::job::JobId;
use crate::order::{Rank, Sieve, Tier};
use crate::resources::ResourceSet;
use crate::shapes::ShapeId;
use crate::tree::MemberId;

/// The waiting jobs that are served before one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ahead {
    /// How many.
    pub jobs: u64,
    /// By the path of their user, the most first.
    pub by_user: Vec<(String, u64)>,
}

struct Nothing;

impl Sieve for Nothing {
    fn skips_member(&self, _: Rank, _: ResourceSet) -> bool {
        false
    }

    fn skips_shape(&self, _: ShapeId) -> bool {
        false
    }
}

impl Engine {
    pub(super) fn ahead_of(&mut self, job: JobId) -> Ahead {
        let Some(id) = self.backlog.batch_of(job) else { return Ahead::default() };
        self.sequence.begin_walk();
        let own = &self.backlog[id];
        let lane_of = |app: MemberId| self.tree[app].line.unwrap_or(app);
        let own_tier = self.backlog.groups.get(&own.group()).and_then(|group| group.tier);
        let own_tier = own_tier.filter(|_| Tier::is_served(own_tier));
        let mut counts = FxHashMap::<MemberId, u64>::default();
        let mut count = |app, jobs| *counts.entry(self.tree.user_of(app)).or_default() += jobs;

        count(own.app, (own.places_before(job) - own.allocated.len()).into());
        let place = self.place_of(own);
        for (&key, group) in &self.backlog.groups {
            // Behind a limit, only its own group is sure to be before it.
            let competes = key == own.group() || (own_tier.is_some() && group.tier == own_tier);
            if competes && lane_of(key.app) == lane_of(own.app) {
                let batches = group.batches.values().map(|&id| &self.backlog[id]);
                let is_before = |it: &&Batch| {
                    if key == own.group() {
                        it.rank() < own.rank()
                    } else {
                        self.place_of(it) < place
                    }
                };
                count(key.app, batches.filter(is_before).map(|it| u64::from(it.offered)).sum());
            }
        }
        let tiers = [Tier::Regular, Tier::BeyondSoftLimit, Tier::Nice];
        for tier in tiers.into_iter().filter(|&tier| Some(tier) <= own_tier) {
            let is_own_tier = Some(tier) == own_tier;
            while let Some(stop) =
                self.sequence.next(self, tier, &Nothing).filter(|it| it.group != own.group())
            {
                if !is_own_tier {
                    count(stop.group.app, self.backlog.groups[&stop.group].offered);
                } else if lane_of(stop.group.app) != lane_of(own.app) {
                    count(stop.group.app, self.served_before_others(stop.group));
                }
                self.sequence.pass(stop);
            }
        }
        let by_user = counts
            .into_iter()
            .filter(|it| it.1 > 0)
            .map(|(user, jobs)| (self.tree.path(user), jobs));
        let by_user = by_user
            .sorted_by_cached_key(|(path, jobs)| (Reverse(*jobs), path.clone()))
            .collect_vec();
        Ahead { jobs: by_user.iter().map(|it| it.1).sum(), by_user }
    }

    /// A member that goes first loses its lead as it is served, so only the jobs that bring it to
    /// its due count, and at least one.
    fn served_before_others(&self, key: GroupKey) -> u64 {
        let (app, scale, offered) =
            (&self.tree[key.app], &self.tree.scale, self.backlog.groups[&key].offered);
        let unmet = scale.share(|it| app.due.amounts.get(it) - app.standing.get(it) as f64);
        let jobs = (unmet / scale.share_of(&self.shapes[key.shape].least)).round() as u64;
        if app.line.is_some() { offered } else { jobs.clamp(1, offered) }
    }
}
