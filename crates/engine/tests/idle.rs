//! Jobs that hold GPUs and do not use them are their owner's first victims.

use std::time::Duration;

use apportion_engine::{
    Effect, Engine, JobId, NodeSpec, Outcome, Owner, Policy, Request, Submission, Time,
};

fn minute(count: u64) -> Time {
    Time::ZERO + Duration::from_secs(count * 60)
}

/// Job `n` is submitted at minute `n`.
fn submit(engine: &mut Engine, id: u64, user: &str, gpus: u64) {
    let owner = Owner { user: user.to_owned(), app: "default".to_owned(), ..Owner::default() };
    let request = Request { gpus, millicpus: 0, memory: Some(0), ..Request::default() };
    let submission = Submission::new(JobId(id).into(), owner, request, minute(id));
    engine.submit(minute(id), &submission).unwrap();
    engine.cycle(minute(id));
    engine.take_effects();
}

/// A full cluster, in which each letter is a job of one GPU and names its user.
fn full(nodes: usize, users: &str) -> Engine {
    let mut engine = Engine::new(Time::ZERO, Policy::default());
    for number in 0..nodes {
        let capacity = [("gpu".to_owned(), (users.len() / nodes) as u64)].into();
        let node = NodeSpec { name: format!("n{number}"), capacity, ..NodeSpec::default() };
        engine.set_node(Time::ZERO, &node).unwrap();
    }
    users.chars().zip(1..).for_each(|(user, id)| submit(&mut engine, id, &user.to_string(), 1));
    engine
}

fn victims(mut engine: Engine, idle: &[u64], gpus: u64) -> Vec<u64> {
    idle.iter().for_each(|&job| engine.set_idle(minute(20), JobId(job), true));
    submit(&mut engine, 30, "jane", gpus);
    engine.cycle(minute(32));
    engine.audit();
    let victim = |effect| match effect {
        Effect::Evict(eviction) => Some(eviction.job.0),
        _ => None,
    };
    engine.take_effects().into_iter().filter_map(victim).collect()
}

#[test]
fn an_idle_job_goes_before_younger_ones() {
    for nodes in [1, 3] {
        assert_eq!(victims(full(nodes, "bbbbbb"), &[], 1), [6]);
        assert_eq!(victims(full(nodes, "bbbbbb"), &[1], 1), [1]);
    }
    assert_eq!(victims(full(1, "bbbbbb"), &[1, 2], 3), [2, 1, 6]);
    assert_eq!(victims(full(3, "bbbbbb"), &[], 2), [6, 5]);
    assert_eq!(victims(full(3, "bbbbbb"), &[1], 2), [1, 2]);
}

#[test]
fn the_mark_does_not_choose_the_owner() {
    assert_eq!(victims(full(1, "aabbbb"), &[1, 2], 1), [6]);
    // Two owners are equally far above their dues.
    assert_eq!(victims(full(1, "aaabbb"), &[], 2), [3, 6]);
    assert_eq!(victims(full(1, "aaabbb"), &[4], 2), [3, 4]);
}

#[test]
fn the_mark_can_be_taken_off_and_goes_with_the_attempt() {
    let mut engine = full(1, "bbbb");
    [1, 2, 99].into_iter().for_each(|job| engine.set_idle(minute(5), JobId(job), true));
    engine.set_idle(minute(6), JobId(1), false);
    engine.finish(minute(7), JobId(2), Outcome::Requeued);
    engine.cycle(minute(7));
    engine.finish(minute(8), JobId(3), Outcome::Requeued);
    engine.cycle(minute(8));
    engine.take_effects();
    assert_eq!(victims(engine, &[], 1), [3]);
}

#[test]
fn an_eviction_that_is_refused_goes_to_another_job_until_the_shield_is_off() {
    let mut engine = full(1, "bb");
    submit(&mut engine, 30, "jane", 1);
    let next_victim = |engine: &mut Engine, at| {
        engine.run_cycle(minute(at));
        engine.audit();
        engine.take_effects().into_iter().find_map(|effect| match effect {
            Effect::Evict(eviction) => Some(eviction.job.0),
            _ => None,
        })
    };
    for (at, expected) in [(32, 2), (33, 1)] {
        assert_eq!(next_victim(&mut engine, at), Some(expected));
        engine.set_shielded(minute(at), JobId(expected), true);
    }
    assert_eq!(next_victim(&mut engine, 34), None);
    engine.set_shielded(minute(35), JobId(1), false);
    assert_eq!(next_victim(&mut engine, 35), Some(1));
}
