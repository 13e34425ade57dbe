//! Ranks every user by Slurm's Fair Tree: all of a less used queue before any of a more used one.

use itertools::Itertools;

use super::sortable;
use crate::tree::{LEAST_WEIGHT, MemberId, ROOT, Role, Tree};

/// The inverse of Slurm's "level fair share". Whoever has no weight comes last, even if idle.
pub(super) fn overuse(usage: f64, weight: f64) -> f64 {
    if weight > LEAST_WEIGHT { usage / weight } else { f64::INFINITY }
}

type Usage<'a> = &'a dyn Fn(MemberId) -> f64;

impl Tree {
    /// Each user's place: 1 for the first, down to one over their number for the last.
    pub(crate) fn fair_tree_ranks(&self, usage: Usage) -> Vec<(MemberId, f64)> {
        let mut places = Vec::new();
        self.rank_children(&[ROOT], usage, &mut None, &mut places);
        let count = places.len() as f64;
        places.into_iter().map(|(user, place)| (user, 1.0 - place as f64 / count)).collect()
    }

    /// The children of queues that tie are ranked together. `tied` is the place of users who tie
    /// with those queues, which the best below then shares.
    fn rank_children(
        &self,
        queues: &[MemberId],
        usage: Usage,
        tied: &mut Option<usize>,
        places: &mut Vec<(MemberId, usize)>,
    ) {
        let levels = queues.iter().flat_map(|&queue| {
            let children = self[queue].children.values().filter(|&&child| !self[child].nice);
            let weights: f64 = children.clone().map(|&child| self[child].weight).sum();
            let whole = usage(queue).max(1e-300) / weights;
            children.map(move |&id| (sortable(overuse(usage(id) / whole, self[id].weight)), id))
        });
        for (_, equals) in &levels.sorted().chunk_by(|&(level, _)| level) {
            let (users, queues): (Vec<_>, Vec<_>) =
                equals.map(|(_, id)| id).partition(|&id| self[id].role == Role::User);
            let before = places.len();
            if !users.is_empty() {
                let place = *tied.get_or_insert(places.len());
                places.extend(users.into_iter().map(|user| (user, place)));
            }
            self.rank_children(&queues, usage, tied, places);
            tied.take_if(|_| places.len() > before);
        }
    }
}
