//! The promises of docs/sharing.md, on random trees, nodes and jobs.
//!
//! Each property runs a fixed list of cases, so a failure names its case and comes back every
//! time. `PROMISE_CASES=100000` runs more, and `PROMISE_CASE=7` one. After every cycle the engine
//! also audits its indexes.

mod limits;
mod oracle;
mod reference;
mod why;
mod world;

use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use apportion_engine::{
    Engine, Fading, JobId, JobRange, NodeSpec, Owner, Policy, Queue, Request, Role, Share, Time,
    Wait, Weight,
};
use fastrand::Rng;

use crate::world::{
    GIB, Job, Step, World, cpus, minutes, mixed_nodes, mixed_request, node, path_of, random_owner,
    random_policy, vary_orders, vary_settings,
};

const ONCE_FAILED: [u64; 16] =
    [104, 106, 112, 118, 148, 431, 455, 711, 782, 787, 1065, 1125, 1595, 2599, 2696, 5595];

fn for_each_case(property: impl Fn(&mut Rng)) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let cases = (0..number("PROMISE_CASES").unwrap_or(100)).chain(ONCE_FAILED);
    for case in number("PROMISE_CASE").map_or_else(|| cases.collect(), |only| vec![only]) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| property(&mut Rng::with_seed(case)))) {
            eprintln!("the property failed in case {case}");
            resume_unwind(panic);
        }
    }
}

fn ids(jobs: JobRange) -> RangeInclusive<JobId> {
    jobs.first..=jobs.last()
}

fn mixed_world(random: &mut Rng) -> World {
    let mut policy = random_policy(random, true);
    vary_settings(&mut policy, random);
    World::new(policy, mixed_nodes(random))
}

/// Submits mixed work over some hours, with `check` after every cycle.
fn churn(world: &mut World, random: &mut Rng, mut check: impl FnMut(Step)) {
    for _ in 0..15 {
        let (owner, request) = (random_owner(random, world.engine.policy()), mixed_request(random));
        world.submit(&owner, &request, random.u32(1..12), Some(minutes(random.u64(1..90))));
        world.run_checking(Duration::from_secs(random.u64(..900)), &mut check);
    }
}

/// A cluster of whole CPUs and a tree of owners who each want more one-CPU jobs than it has.
fn crowded_world(random: &mut Rng) -> (World, Vec<Owner>) {
    let policy = Policy { fading: Fading::Off, ..random_policy(random, false) };
    let nodes = (0..random.usize(1..6)).map(|name| node(name, random.u64(4..24), 1, 0)).collect();
    let mut owners: Vec<_> =
        (0..random.usize(2..7)).map(|_| random_owner(random, &policy)).collect();
    owners.sort_by_key(path_of);
    owners.dedup();
    (World::new(policy, nodes), owners)
}

fn held_and_due_cpus(share: &Share) -> (f64, f64) {
    (share.held["cpu"] as f64 / 1000.0, share.due["cpu"] / 1000.0)
}

#[test]
fn dues_agree_with_a_slow_progressive_fill() {
    for_each_case(|random| {
        let mut policy = random_policy(random, true);
        policy.queues.iter_mut().for_each(|queue| queue.guarantee = Default::default());
        let mut node = node(0, 1000, 1000, 0);
        node.capacity.insert("fpga".to_owned(), 1000);
        let mut world = World::new(policy.clone(), vec![node]);
        let capacity = world.engine.capacity();
        let limits = policy.limits(&capacity);
        let resources = ["cpu", "memory", "fpga"];
        let mut root = oracle::Member { max: [Some(1.0); 3], ..Default::default() };
        for number in 0..random.usize(1..9) {
            let owner = Owner { app: format!("a{number}"), ..random_owner(random, &policy) };
            let size = [random.u64(..4), random.u64(..4), random.u64(..3)];
            let custom = [("fpga".to_owned(), size[2])].into();
            let request = Request { memory: Some(size[1] * GIB), custom, ..cpus(size[0]) };
            let count = random.u32(1..300);
            if world.submit(&owner, &request, count, None).is_none() {
                continue;
            }
            let (path, mut member) = (path_of(&owner), &mut root);
            for prefix in Queue::lineage(&path).collect::<Vec<_>>().into_iter().rev() {
                member = member.children.entry(prefix.to_owned()).or_default();
                let user = policy.user(prefix.rsplit('/').next().unwrap());
                member.weight = match policy.queue(prefix).map(|it| it.weight) {
                    Some(Weight::Fixed(weight)) => weight,
                    _ => user.map_or(1.0, |user| user.weight),
                };
                let max = |it: &str| {
                    Some(*limits.queues.get(prefix)?.max.get(it)? as f64 / capacity[it] as f64)
                };
                member.max = resources.map(max);
            }
            member.demand = Some(size.map(|amount| amount as f64 * f64::from(count) / 1000.0));
        }
        root.fill();

        let mut unvisited = vec![&root];
        while let Some(member) = unvisited.pop() {
            for (path, child) in &member.children {
                let due = world.share(path).unwrap().due;
                let actual = resources.map(|it| due.get(it).unwrap_or(&0.0) / capacity[it] as f64);
                let close = (0..3).all(|it| (actual[it] - child.due[it]).abs() < 0.005);
                assert!(close, "{path} is due {actual:?}, but should be due {:?}", child.due);
                unvisited.push(child);
            }
        }
    });
}

#[test]
fn dues_respect_guarantees_maximums_and_the_cluster() {
    for_each_case(|random| {
        let policy = random_policy(random, true);
        let mut world = World::new(policy.clone(), vec![node(0, 100, 100, 0)]);
        let limits = world.engine.limits().clone();
        let request = Request { memory: Some(GIB), ..cpus(1) };
        for queue in &policy.queues {
            let owner = Owner { queue: queue.path.clone(), ..random_owner(random, &policy) };
            world.submit(&owner, &request, 100, None);
        }
        let shares = world.engine.shares(world.now);
        let top = shares.iter().filter(|share| !share.path.contains('/'));
        assert!(top.map(|share| share.due["cpu"]).sum::<f64>() < 100_000.1);
        for share in shares.iter().filter(|share| share.role == Role::Queue) {
            let limits = &limits.queues[&share.path];
            let guarantee = limits.guarantee.get("cpu").map_or(0.0, |it| *it as f64);
            let max = limits.max.get("cpu").map_or(f64::MAX, |it| *it as f64);
            // A guarantee of CPUs can be cut short by that of the memory which the jobs also need.
            let by_memory =
                limits.guarantee.get("memory").map_or(f64::MAX, |it| (*it / (GIB / 1000)) as f64);
            let by_maximums = Queue::lineage(&share.path)
                .any(|it| !policy.limits(&world.engine.capacity()).queues[it].max.is_empty());
            assert!(share.due["cpu"] < max + 0.1, "{share:?}");
            assert!(
                by_maximums || share.due["cpu"] > guarantee.min(by_memory) - 1.0,
                "{share:?}\n{limits:?}"
            );
        }
    });
}

#[test]
fn everyone_holds_their_due_under_turnover() {
    for_each_case(|random| {
        let (mut world, owners) = crowded_world(random);
        for owner in &owners {
            world.submit(owner, &cpus(1), 700, Some(minutes(random.u64(15..40))));
        }
        for _ in 0..4 {
            world.run_for(minutes(17));
            for share in world.engine.shares(world.now) {
                let (held, due) = held_and_due_cpus(&share);
                let depth = share.path.split('/').count() as f64;
                assert!((held - due).abs() <= depth + 1.0, "{share:?}");
            }
        }
    });
}

#[test]
fn more_jobs_and_more_apps_buy_nothing() {
    for_each_case(|random| {
        let (mut world, owners) = crowded_world(random);
        for owner in &owners {
            world.submit(owner, &cpus(1), 200, None);
        }
        let user = path_of(&owners[0]).rsplit_once('/').unwrap().0.to_owned();
        let before = world.share(&user).unwrap().due["cpu"];
        for number in 0..random.u8(1..9) {
            let greedy = Owner { app: format!("more{number}"), ..owners[0].clone() };
            world.submit_with(&greedy, &cpus(1), 500, None, |it| it.priority = 1000);
        }
        world.run_for(minutes(10));
        let (held, due) = held_and_due_cpus(&world.share(&user).unwrap());
        assert!((due * 1000.0 - before).abs() < 0.1 && held < due + 2.0, "{held}, {due}, {before}");
    });
}

#[test]
fn a_job_that_fits_is_never_left_waiting() {
    for_each_case(|random| {
        let mut policy = random_policy(random, false);
        vary_orders(&mut policy, random);
        (policy.backfill.reservations, policy.reclaim.after) = (0, None);
        let nodes = (0..random.usize(1..30)).map(|name| node(name, 8 << random.u8(..2), 32, 0));
        let mut world = World::new(policy, nodes.collect());
        for _ in 0..20 {
            let owner = random_owner(random, world.engine.policy());
            let memory = Some(GIB * random.u64(1..20));
            let request = Request { memory, nodes: random.u32(1..4), ..cpus(random.u64(1..9)) };
            world.submit(&owner, &request, random.u32(1..9), Some(minutes(random.u64(1..60))));
            world.run_checking(minutes(random.u64(..5)), |Step { world, .. }| {
                let free: Vec<_> = world
                    .nodes
                    .iter()
                    .map(|it| (world.free(it, "cpu"), world.free(it, "memory")))
                    .collect();
                for (id, job) in
                    world.jobs.iter().filter(|(_, job)| job.attempt.is_none() && !job.ended)
                {
                    let Request { millicpus, memory, nodes, .. } = job.request;
                    let fits =
                        free.iter().filter(|free| free.0 >= millicpus && Some(free.1) >= memory);
                    assert!(fits.count() < nodes as usize, "job {id} fits, and waits");
                }
            });
        }
    });
}

#[test]
fn a_newcomer_has_its_share_within_the_wait_and_the_grace() {
    for_each_case(|random| {
        let (mut world, mut owners) = crowded_world(random);
        let newcomer = Owner { user: "newcomer".to_owned(), ..owners.remove(0) };
        for owner in &owners {
            world.submit(owner, &cpus(1), 200, None);
        }
        world.run_for(minutes(random.u64(3..600)));
        let evictions = world.evictions;
        world.submit(&newcomer, &cpus(1), random.u32(1..100), None);
        world.run_for(Duration::from_secs(119));
        assert_eq!(world.evictions, evictions, "nothing is evicted before `reclaim.after`");
        world.run_for(Duration::from_secs(31));
        let share = world.share(&path_of(&newcomer)).unwrap();
        let (held, due) = held_and_due_cpus(&share);
        // At each level above it, the last whole CPU may rightly stay with a sibling.
        let levels = share.path.split('/').count() as f64 - 1.0;
        assert!(held + levels >= due.floor() && held <= due.ceil(), "{share:?}");
    });
}

#[test]
fn nobody_at_or_under_their_due_is_evicted() {
    for_each_case(|random| {
        churn(
            &mut mixed_world(random),
            random,
            |Step { world, shares_before, started, evictions }| {
                for eviction in evictions {
                    let (victim, claimant) =
                        (&world.jobs[&eviction.job], &world.jobs[&eviction.claimant]);
                    assert!(!victim.request.protected);
                    if eviction.loan {
                        assert!(victim.request.time_limit.is_none());
                        continue;
                    }
                    assert_ne!(victim.owner, claimant.owner, "reclaim never acts within an app");
                    let (path, rival) = (path_of(&victim.owner), path_of(&claimant.owner));
                    for owner in Queue::lineage(&path)
                        .filter(|&it| !Queue::lineage(&rival).any(|own| own == it))
                    {
                        let share = shares_before.iter().find(|share| share.path == owner).unwrap();
                        let mut held = share.held.clone();
                        let own =
                            |job: &&Job| Queue::lineage(&path_of(&job.owner)).any(|it| it == owner);
                        let just_started = started.iter().map(|id| &world.jobs[id]).filter(own);
                        for (_, amounts) in
                            just_started.flat_map(|job| &job.attempt).flat_map(|it| &it.parts)
                        {
                            amounts.iter().for_each(|(it, amount)| {
                                *held.entry(it.clone()).or_default() += amount
                            });
                        }
                        let above = held.iter().any(|(it, &held)| {
                            held as f64 > share.due.get(it).map_or(0.0, |due| *due)
                        });
                        assert!(above, "job {} was evicted from {share:?}", eviction.job);
                    }
                }
            },
        );
    });
}

#[test]
fn with_no_arrivals_and_no_exits_evictions_stop() {
    for_each_case(|random| {
        let mut world = mixed_world(random);
        let policy = Policy { fading: Fading::Off, ..world.engine.policy().clone() };
        world.engine.set_policy(world.now, policy);
        for _ in 0..8 {
            let request = Request { time_limit: None, ..mixed_request(random) };
            world.submit(
                &random_owner(random, world.engine.policy()),
                &request,
                random.u32(1..30),
                None,
            );
            world.run_for(minutes(random.u64(..4)));
        }
        world.run_for(minutes(24 * 60));
        let settled = world.evictions;
        world.run_for(minutes(5 * 24 * 60));
        assert_eq!(world.evictions, settled);
        let mut victims: Vec<_> = world
            .trace
            .iter()
            .filter_map(|(_, effect)| match effect {
                apportion_engine::Effect::Evict(eviction) => Some(eviction.job),
                _ => None,
            })
            .collect();
        victims.sort_unstable();
        let most = victims.chunk_by(|a, b| a == b).map(<[_]>::len).max();
        assert!(most < Some(8), "they stopped only because a job reached the most evictions");
    });
}

#[test]
fn a_large_job_starts_despite_endless_small_ones() {
    for_each_case(|random| {
        let mut policy = random_policy(random, false);
        let age = minutes(random.u64(30..120));
        policy.backfill.age = Some(age);
        let count = random.usize(1..5);
        let mut world = World::new(policy, (0..count).map(|name| node(name, 8, 8, 0)).collect());
        let longest = minutes(40);
        for _ in 0..3 {
            let runtime = minutes(random.u64(10..=40));
            let request =
                Request { time_limit: random.bool().then_some(longest), ..cpus(random.u64(1..3)) };
            world.submit(
                &random_owner(random, world.engine.policy()),
                &request,
                900,
                Some(runtime),
            );
            world.run_for(minutes(random.u64(..20)));
        }
        let owner =
            Owner { user: "large".to_owned(), ..random_owner(random, world.engine.policy()) };
        let request = Request { nodes: random.u32(1..=count as u32), ..cpus(8) };
        let large = world.submit(&owner, &request, 1, Some(longest)).unwrap().first;
        // The age; a turn for each user who was starved before it; and the work in its way, twice,
        // since limited jobs may backfill until the unlimited ones have ended.
        world.run_for(age + longest * 5 + minutes(1));
        assert!(world.jobs[&large].first_start.is_some(), "{:?}", world.engine.wait(large));
    });
}

/// Everything that can happen, in any order. The driver checks that no job starts twice or in part.
fn storm(random: &mut Rng) -> World {
    let mut world = mixed_world(random);
    let mut submitted: Vec<JobRange> = Vec::new();
    for _ in 0..60 {
        let mut some = random.choice(&submitted).copied();
        if let Some(jobs) = some.as_mut().filter(|_| random.bool()) {
            *jobs = JobId(random.u64(jobs.first.0..=jobs.last().0)).into();
        }
        let node = random.choice(&world.nodes).unwrap().clone();
        match (random.u8(..12), some) {
            (0, Some(jobs)) => drop(world.engine.cancel(world.now, jobs)),
            (1, Some(jobs)) => drop(world.engine.hold(world.now, jobs)),
            (2, Some(jobs)) => drop(world.engine.release(world.now, jobs)),
            (3, _) => world.lose_node(&node.name),
            (4 | 5, _) => drop(world.engine.set_node(world.now, &node)),
            (6, _) => {
                let mut policy = random_policy(random, true);
                vary_orders(&mut policy, random);
                world.engine.set_policy(world.now, policy);
            }
            _ => {
                let (owner, request) =
                    (random_owner(random, world.engine.policy()), mixed_request(random));
                let unended =
                    |it: &JobRange| world.jobs.range(it.first..=it.last()).all(|job| !job.1.ended);
                let after = Vec::from_iter(some.filter(|it| unended(it) && random.u8(..3) == 0));
                let (count, runtime) = (random.u32(1..10), Some(minutes(random.u64(1..60))));
                submitted.extend(world.submit_with(&owner, &request, count, runtime, |it| {
                    (it.after, it.priority) = (after, random.i32(-1..2));
                    it.throttle = random.bool().then(|| random.u32(1..4));
                }));
            }
        }
        world.run_checking(Duration::from_secs(random.u64(..200)), |Step { world, .. }| {
            for node in &world.nodes {
                for resource in ["cpu", "memory", "gpu"] {
                    world.free(node, resource);
                }
            }
        });
    }
    for node in world.nodes.clone() {
        world.engine.set_node(world.now, &node).unwrap();
    }
    submitted.iter().for_each(|&jobs| drop(world.engine.release(world.now, jobs)));
    world.engine.set_policy(world.now, Policy::default());
    world.run_for(minutes(30 * 24 * 60));
    world
}

#[test]
fn whatever_happens_every_job_ends_and_the_books_close() {
    for_each_case(|random| {
        let mut world = storm(random);
        let left: Vec<_> =
            world.jobs.iter().filter(|(_, job)| !job.ended).map(|(&id, _)| id).collect();
        for &id in &left {
            // The last policy may have less room for protected work than the one that admitted it.
            let wait = world.engine.wait(id);
            assert!(
                matches!(
                    wait,
                    Some(Wait::MaxProtected(_) | Wait::Dependencies(_) | Wait::Throttle(_))
                ),
                "{wait:?}"
            );
        }
        for id in left {
            world.engine.cancel(world.now, id.into());
        }
        world.run_for(minutes(1));
        assert!(world.engine.shares(world.now).iter().all(|it| it.running == 0 && it.waiting == 0));
    });
}

#[test]
fn nodes_may_shrink_under_their_jobs_with_no_wait_and_no_grace() {
    for_each_case(|random| {
        let mut policy = random_policy(random, true);
        vary_settings(&mut policy, random);
        policy.reclaim.after = Some(Duration::from_secs(random.u64(..2)));
        policy.reclaim.grace = Duration::from_secs(random.u64(..2) * 60);
        let mut world = World::new(policy, mixed_nodes(random));
        for _ in 0..25 {
            let name = random.choice(&world.nodes).unwrap().name.clone();
            let pinned = (random.u8(..8) == 0).then(|| name.clone());
            let request =
                Request { only_nodes: pinned.into_iter().collect(), ..mixed_request(random) };
            let owner = random_owner(random, world.engine.policy());
            world.submit(&owner, &request, random.u32(1..9), Some(minutes(random.u64(1..60))));
            if random.u8(..3) == 0 {
                let changed = NodeSpec { name, ..node(0, random.u64(1..17), 32, random.u64(..3)) };
                world.engine.set_node(world.now, &changed).unwrap();
            }
            world.run_for(Duration::from_secs(random.u64(..300)));
        }
        let ids: Vec<_> = world.jobs.keys().copied().collect();
        let cancelled: u64 =
            ids.into_iter().map(|id| world.engine.cancel(world.now, id.into())).sum();
        assert_eq!(cancelled as usize, world.jobs.values().filter(|job| !job.ended).count());
        world.run_for(minutes(2));
        assert!(world.jobs.values().all(|job| job.ended));
    });
}

#[test]
fn a_queue_never_passes_its_maximum() {
    for_each_case(|random| {
        let mut world = mixed_world(random);
        let limits = world.engine.limits().clone();
        churn(&mut world, random, |Step { world, .. }| {
            for (path, limits) in &limits.queues {
                let inside = world
                    .jobs
                    .values()
                    .filter(|job| Queue::lineage(&job.owner.queue).any(|it| it == path));
                let parts: Vec<_> =
                    inside.flat_map(|job| &job.attempt).flat_map(|it| &it.parts).collect();
                for (resource, &max) in &limits.max {
                    assert!(
                        parts.iter().map(|part| part.1[resource]).sum::<u64>() <= max,
                        "{path}"
                    );
                }
            }
        });
    });
}

#[test]
fn a_guarantee_that_is_not_lent_is_always_there() {
    for_each_case(|random| {
        let mut world = mixed_world(random);
        let (limits, capacity) = (world.engine.limits().clone(), world.engine.capacity());
        churn(&mut world, random, |Step { world, .. }| {
            for queue in world.engine.policy().queues.iter().filter(|queue| !queue.lend) {
                let outside = world
                    .jobs
                    .values()
                    .filter(|job| !Queue::lineage(&job.owner.queue).any(|it| it == queue.path));
                let parts: Vec<_> =
                    outside.flat_map(|job| &job.attempt).flat_map(|it| &it.parts).collect();
                for (resource, guarantee) in &limits.queues[&queue.path].guarantee {
                    let taken: u64 = parts.iter().map(|part| part.1[resource]).sum();
                    assert!(taken + guarantee <= capacity[resource], "{}: {resource}", queue.path);
                }
            }
        });
    });
}

#[test]
fn the_same_events_give_the_same_schedule() {
    let trace = |case| storm(&mut Rng::with_seed(case)).trace.clone();
    for case in 0..5 {
        let first = trace(case);
        assert!(first.iter().any(|(time, _)| *time > Time::ZERO) && first == trace(case));
    }
}

#[test]
fn a_restart_does_not_fill_the_budget() {
    let [bob, jane] = ["bob", "jane"].map(|it| Owner {
        user: it.to_owned(),
        app: "default".to_owned(),
        ..Owner::default()
    });
    let site = || {
        World::new(Policy { fading: Fading::Off, ..Policy::default() }, vec![node(0, 100, 1, 0)])
    };
    let evictions_in = |world: &mut World| {
        world.submit(&bob, &cpus(25), 4, None);
        world.run_for(minutes(3 * 24 * 60));
        world.submit(&jane, &cpus(25), 1, None);
        world.run_for(minutes(5));
        world.evictions
    };
    let (mut first, mut second) = (site(), site());
    assert_eq!(evictions_in(&mut first), 1);
    second.engine.restore_usage(&first.engine.usage_snapshot(first.now));
    assert_eq!(evictions_in(&mut second), 0);
}

#[test]
fn a_restart_forgets_no_arrears() {
    let owner = |user: &str| Owner { user: user.into(), app: "default".into(), ..Owner::default() };
    let mut policy = Policy::default();
    policy.reclaim.after = None;
    let mut first = World::new(policy.clone(), vec![node(0, 4, 1, 0)]);
    first.submit(&owner("bob"), &cpus(4), 1, None);
    first.run_for(minutes(1));
    first.submit(&owner("jane"), &cpus(2), 1, None);
    first.run_for(minutes(100));
    let snapshot = first.engine.usage_snapshot(first.now);
    // She has been short of half the cluster.
    assert!(matches!(&snapshot.lags[..], [(_, lag)] if (lag.owed - 3000.0).abs() < 1.0));

    let mut second = Engine::new(first.now, policy);
    second.set_node(first.now, &first.nodes[0]).unwrap();
    second.restore_usage(&snapshot);
    second.submit(first.now, &first.submissions[1]).unwrap();
    second.restore_lags(&snapshot);
    assert_eq!(second.usage_snapshot(first.now).lags, snapshot.lags);
}
