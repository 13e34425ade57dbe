//! The tuned engine against the slow reference, which takes no shortcut.

use std::cell::Cell;

use apportion_engine::{Effect, Policy, Stage};
use fastrand::Rng;

use crate::world::{World, mixed_nodes, random_policy, vary_orders, vary_settings};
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

fn any_policy(random: &mut Rng) -> Policy {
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

/// With no reservations, of which the reference plans more and so remembers other nodes.
#[test]
fn placement_starts_the_jobs_that_an_exhaustive_walk_does() {
    let world = |random: &mut Rng| {
        let mut policy = any_policy(random);
        policy.backfill.reservations = 0;
        World::new(policy, mixed_nodes(random))
    };
    compare(Stage::Placement, world, |it| matches!(it, Effect::Start { .. }));
}

#[test]
fn each_cycle_places_as_an_exhaustive_walk_would_from_the_same_state() {
    for_each_case(|random| {
        let mut world = World::new(any_policy(random), mixed_nodes(random));
        (world.audits, world.checked_stage) = (false, Some(Stage::Placement));
        churn(&mut world, random, |_| {});
    });
}
