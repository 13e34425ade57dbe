//! A group of pods as the engine takes a job: so many nodes, with the same on each.

use std::cmp::Reverse;

use apportion_engine::{Amounts, names};

use crate::requests::{self, amount};

/// Pods are dealt to a group's nodes in this order.
pub(crate) fn largest_first(needs: &Amounts) -> Reverse<[u64; 3]> {
    Reverse([names::GPU, names::CPU, names::MEMORY].map(|it| amount(needs, it)))
}

/// What the fullest of so many nodes has of each resource.
fn part(needs: &[&Amounts], nodes: usize) -> Amounts {
    let mut most = Amounts::new();
    for first in 0..nodes {
        requests::raise(&mut most, &requests::sum(needs[first..].iter().step_by(nodes).copied()));
    }
    most
}

/// How many nodes, and what each must have: of the ways that `rooms` allow, the one that books least
/// beyond what the pods need, and then the one with most nodes, since small parts fit soonest. If
/// they allow none, a node for each, which the scheduler refuses in its own words.
pub(crate) fn choose(needs: &[&Amounts], rooms: &[Amounts]) -> (usize, Amounts) {
    let total = requests::sum(needs.iter().copied());
    let mut best = None::<(f64, usize, Amounts)>;
    for nodes in (1..=needs.len().min(rooms.len())).rev() {
        let part = part(needs, nodes);
        let excess = |(name, &all): (&String, &u64)| {
            amount(&part, name).saturating_mul(nodes as u64).saturating_sub(all) as f64 / all as f64
        };
        let waste: f64 = total.iter().map(excess).sum();
        let is_possible = || rooms.iter().filter(|it| requests::covers(it, &part)).count() >= nodes;
        if best.as_ref().is_none_or(|it| waste < it.0) && is_possible() {
            if waste == 0.0 {
                return (nodes, part);
            }
            best = Some((waste, nodes, part));
        }
    }
    best.map_or_else(|| apart(needs), |(_, nodes, part)| (nodes, part))
}

/// A node for each.
pub(crate) fn apart(needs: &[&Amounts]) -> (usize, Amounts) {
    (needs.len(), part(needs, needs.len()))
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn of(cpus: u64, gpus: u64) -> Amounts {
        [("cpu".to_owned(), cpus), ("gpu".to_owned(), gpus)]
            .into_iter()
            .filter(|it| it.1 > 0)
            .collect()
    }

    #[test]
    fn a_group_is_spread_as_far_as_wastes_nothing() {
        let rooms = vec![of(16, 8); 5];
        let (worker, launcher) = (of(8, 8), of(1, 0));
        assert_eq!(choose(&[&of(2, 0); 4], &rooms), (4, of(2, 0)));
        assert_eq!(choose(&[&of(2, 0); 6], &rooms), (3, of(4, 0)));
        assert_eq!(choose(&[&worker, &worker, &launcher], &rooms), (2, of(9, 8)));
        assert_eq!(choose(&[&worker; 6], &rooms), (6, worker.clone()));
    }

    #[test]
    fn the_pods_of_any_group_fit_in_what_is_booked() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let pods = (0..random.usize(1..12)).map(|_| of(random.u64(1..6), random.u64(0..3)));
            let pods = pods.sorted_by_key(largest_first).collect_vec();
            let (nodes, part) =
                choose(&pods.iter().collect_vec(), &vec![of(16, 8); random.usize(1..6)]);
            let mut used = vec![Amounts::new(); nodes];
            pods.iter()
                .enumerate()
                .for_each(|(rank, it)| requests::add(&mut used[rank % nodes], it));
            assert!(
                used.iter().all(|it| !it.is_empty() && requests::covers(&part, it)),
                "{pods:?}"
            );
        }
    }
}
