//! The tuned engine against the slow reference, which takes no shortcut.

use std::cell::Cell;

use apportion_engine::{Effect, Stage};
use fastrand::Rng;

use crate::world::{World, mixed_nodes, node, random_policy, vary_orders, vary_settings};
use crate::{churn, for_each_case};

/// Checks that the effects are the same, and that some were of the stage's own kind.
fn compare(stage: Stage, world: fn(&mut Rng) -> World, is_its_own: fn(&Effect) -> bool) {
    let own = Cell::new(0);
    for_each_case(|random| {
        let [reference, tuned] = [true, false].map(|is_reference| {
            let random = &mut random.clone();
            let mut world = world(random);
            world.audits = false;
            if is_reference {
                world.engine.forgo_shortcuts(stage);
            }
            (0..2).for_each(|_| churn(&mut world, random, |_| {}));
            world
        });
        for (slow, quick) in reference.trace.iter().zip(&tuned.trace) {
            assert_eq!(slow, quick, "the reference's effect is on the left");
        }
        assert_eq!(reference.trace.len(), tuned.trace.len());
        own.update(|count| count + tuned.trace.iter().filter(|it| is_its_own(&it.1)).count());
    });
    assert!(own.get() > 0, "no case reached {stage:?}");
}

fn any_policy(random: &mut Rng) -> apportion_engine::Policy {
    let mut policy = random_policy(random, true);
    vary_settings(&mut policy, random);
    if random.u8(..4) == 0 {
        vary_orders(&mut policy, random);
    }
    policy
}

#[test]
fn reclaim_finds_the_victims_that_an_exhaustive_search_does() {
    let world = |random: &mut Rng| World::new(any_policy(random), mixed_nodes(random));
    compare(Stage::Reclaim, world, |it| matches!(it, Effect::Evict(_)));
}

/// Three things are left out, in which the walks differ by design. Room that a reservation or an
/// idle GPU lets go of waits for the next walk. And where an order of jobs is above an order of
/// members, a member is compared by its first job that might fit, rather than by its first.
#[test]
fn placement_starts_the_jobs_that_an_exhaustive_walk_does() {
    let world = |random: &mut Rng| {
        let mut policy = any_policy(random);
        policy.backfill.reservations = 0;
        policy.queues.iter_mut().for_each(|queue| queue.order = None);
        let nodes = (0..random.usize(2..8)).map(|name| node(name, 8 << random.u8(..2), 32, 0));
        World::new(policy, nodes.collect())
    };
    compare(Stage::Placement, world, |it| matches!(it, Effect::Start { .. }));
}
