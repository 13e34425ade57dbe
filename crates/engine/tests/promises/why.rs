//! What is said of a waiting job is all that blocks it, and what is suggested works.

use std::cell::RefCell;
use std::collections::HashSet;
use std::mem::discriminant;
use std::time::Duration;

use apportion_engine::{
    AccountName, Change, Credential, Effect, Engine, Exceeded, Explanation, Forecast, JobId, Limit,
    NodeSpec, Policy, Queue, Submission, Terms, Wait,
};
use fastrand::Rng;

use crate::limits::{limited_world, submit_some};
use crate::world::{World, minutes, mixed_request, random_owner};
use crate::{for_each_case, ids};

/// Shows `check` the next job of each submission that waits, at several moments of a random run.
fn for_each_waiting_job(random: &mut Rng, check: impl Fn(&World, &Submission, Explanation)) {
    let mut world = limited_world(random);
    // A multiple of a guarantee that was scaled down would move with the nodes that are added.
    let mut policy = world.engine.policy().clone();
    policy.queues.iter_mut().for_each(|queue| queue.each_user.factor = None);
    world.engine.set_policy(world.now, policy);
    for round in 1..=15 {
        submit_some(&mut world, random);
        world.run_for(Duration::from_secs(random.u64(..400)));
        for submission in world.submissions.iter().filter(|_| round % 5 == 0 && random.u8(..3) == 0)
        {
            let explanation = world.engine.clone().explain(world.now, submission.jobs);
            let waits = submission.jobs.first.0..=submission.jobs.last().0;
            assert_eq!(
                explanation.is_some(),
                waits.into_iter().any(|it| world.engine.wait(JobId(it)).is_some())
            );
            if let Some(explanation) = explanation.filter(|it| it.waits != [Wait::Claim]) {
                check(&world, submission, explanation);
            }
        }
    }
}

fn has_room(mut engine: Engine, world: &World, job: JobId) -> bool {
    engine.run_cycle(world.now);
    let started =
        engine.effects().iter().any(|it| matches!(it, Effect::Start { job: it, .. } if *it == job));
    started || engine.wait(job) == Some(Wait::Claim)
}

fn terms_of<'a>(policy: &'a mut Policy, name: &AccountName) -> &'a mut Terms {
    let path = name.within.as_ref().unwrap_or(&name.name);
    match (name.credential, policy.queues.iter().position(|queue| queue.path == *path)) {
        (Credential::Queue, Some(queue)) => &mut policy.queues[queue].terms,
        (Credential::User, Some(queue)) => &mut policy.queues[queue].each_user.terms,
        (Credential::User, None) => {
            let user = policy.user(&name.name).unwrap().clone();
            &mut policy.users.entry(name.name.clone()).or_insert(user).terms
        }
        (credential, _) => {
            &mut policy.tags.get_mut(&(credential, name.name.clone())).unwrap().terms
        }
    }
}

/// Does away with one blocker, and with as little else as may be.
fn remove(
    wait: &Wait,
    job: JobId,
    world: &World,
    engine: &mut Engine,
    submission: &mut Submission,
) {
    let (now, mut policy) = (world.now, engine.policy().clone());
    let queue =
        |policy: &Policy, path: &str| policy.queues.iter().position(|it| it.path == path).unwrap();
    match wait {
        Wait::Held => drop(engine.release(now, job.into())),
        Wait::Dependencies(_) => submission.after.clear(),
        Wait::Throttle(_) => submission.throttle = None,
        Wait::Maintenance { .. } | Wait::NodeMaintenance { .. } => {
            engine.set_maintenance(now, Vec::new())
        }
        Wait::Max { queue: path, .. } => {
            let queue = queue(&policy, path);
            policy.queues[queue].max = Limit::default();
        }
        Wait::Counted(it) => drop(policy.counted.insert(it.resource.clone(), it.held + it.asked)),
        Wait::Unlent { .. } => {
            // What is kept for its own queue is not in its way, and may be what lets it be protected.
            let is_another = |it: &&mut Queue| !Queue::is_within(&submission.owner.queue, &it.path);
            let others = policy.queues.iter_mut().filter(is_another);
            others.for_each(|it| (it.lend, it.set_aside) = (true, Vec::new()))
        }
        Wait::MaxProtected(_) => policy.max_protected = Limit::default(),
        Wait::Limit(name, Exceeded::Running { .. }) => {
            terms_of(&mut policy, name).hard.running = None
        }
        Wait::Limit(name, Exceeded::Resource(_)) => {
            terms_of(&mut policy, name).hard.max = Limit::default()
        }
        Wait::Limit(name, Exceeded::EvenPart { .. }) => {
            let queue = queue(&policy, name.within.as_ref().unwrap());
            policy.queues[queue].each_user.minimum_part = None;
        }
        Wait::ReservedFor(holder) => drop(engine.hold(now, (*holder).into())),
        Wait::Room { .. } | Wait::NodesDown(_) | Wait::KeptForGpus | Wait::SetAside(_) => {
            for (node, copy) in world
                .nodes
                .iter()
                .flat_map(|node| (0..submission.request.nodes).map(move |it| (node, it)))
            {
                engine
                    .set_node(
                        now,
                        &NodeSpec { name: format!("{}-{copy}", node.name), ..node.clone() },
                    )
                    .unwrap();
            }
        }
        Wait::Paused | Wait::NextCycle | Wait::Claim | Wait::Turn => {
            panic!("{wait:?} cannot be, here")
        }
    }
    engine.set_policy(now, policy);
}

/// Its dependencies that have been met are no longer part of it.
fn as_it_stands(world: &World, submission: &Submission) -> Submission {
    let mut submission = submission.clone();
    submission.after.retain(|&jobs| world.jobs.range(ids(jobs)).any(|job| !job.1.ended));
    submission
}

#[test]
fn removing_the_blockers_that_are_named_starts_the_job() {
    let kinds = RefCell::new(HashSet::new());
    for_each_case(|random| {
        for_each_waiting_job(random, |world, submission, Explanation { job, waits, .. }| {
            assert!(!waits.is_empty(), "job {job} waits for no reason");
            let (mut engine, mut submission) =
                (world.engine.clone(), as_it_stands(world, submission));
            waits.iter().for_each(|wait| remove(wait, job, world, &mut engine, &mut submission));
            engine.revise(world.now, &submission).unwrap();
            // The work ahead of it is named too, and would take whatever room there now is.
            for &other in world.jobs.keys().filter(|&&other| other != job) {
                engine.hold(world.now, other.into());
            }
            let left = engine.waits(job);
            assert!(
                has_room(engine, world, job),
                "job {job} had {waits:?}, and still has {left:?}"
            );
            kinds.borrow_mut().extend(waits.iter().map(discriminant));
        });
    });
    assert!(kinds.borrow().len() >= 13, "only {} kinds of wait came up", kinds.borrow().len());
}

#[test]
fn the_change_that_is_suggested_starts_the_job_with_all_else_as_it_is() {
    let tried = RefCell::new(0);
    for_each_case(|random| {
        for_each_waiting_job(
            random,
            |world, submission, Explanation { job, remedy, waits, .. }| {
                assert!(!remedy.is_empty(), "there is no remedy for {waits:?}");
                if remedy.iter().any(|change| matches!(change, Change::Lift(_) | Change::Free(..)))
                {
                    return;
                }
                let (mut engine, mut submission) =
                    (world.engine.clone(), as_it_stands(world, submission));
                for change in &remedy {
                    match change {
                        Change::Release => drop(engine.release(world.now, job.into())),
                        Change::DropDependencies => submission.after.clear(),
                        Change::Throttle(most) => submission.throttle = Some(*most),
                        change => change.apply_to(&mut submission.request),
                    }
                }
                engine.revise(world.now, &submission).unwrap();
                assert!(
                    has_room(engine, world, job),
                    "job {job} had {waits:?}, and {remedy:?} did not start it"
                );
                *tried.borrow_mut() += 1;
            },
        );
    });
    assert!(*tried.borrow() > 100);
}

#[test]
fn a_forecast_comes_true_if_jobs_run_to_their_limits_and_nothing_arrives() {
    for_each_case(|random| {
        let mut world = limited_world(random);
        for _ in 0..6 {
            let owner = random_owner(random, world.engine.policy());
            let mut request = mixed_request(random);
            request.time_limit = Some(minutes(random.u64(1..5) * 10));
            world.submit(&owner, &request, random.u32(1..5), None);
        }
        world.run_for(Duration::ZERO);
        let explain = |it: &Submission| world.engine.clone().explain(world.now, it.jobs);
        let explanations: Vec<_> = world.submissions.iter().filter_map(explain).collect();
        world.run_for(minutes(48 * 60));
        for Explanation { job, forecast, .. } in explanations {
            match (forecast, world.jobs[&job].first_start) {
                (Forecast::At(time), Some(start)) => {
                    let error = time.millis().abs_diff(start.millis());
                    assert!(error <= start.millis() / 20, "job {job}: {time:?}, but {start:?}");
                }
                (Forecast::Never, None) => {}
                other => panic!("job {job}: {other:?}"),
            }
        }
    });
}

#[test]
fn jobs_in_one_plight_wait_for_the_same_reasons() {
    let alike = std::cell::Cell::new(0);
    for_each_case(|random| {
        let mut world = limited_world(random);
        for _ in 0..10 {
            submit_some(&mut world, random);
            world.run_for(Duration::from_secs(random.u64(..400)));
            let (engine, mut known) = (&world.engine, std::collections::BTreeMap::new());
            let all = world.submissions.iter().flat_map(|it| it.jobs.first.0..=it.jobs.last().0);
            for (job, plight) in all.map(JobId).filter_map(|it| Some((it, engine.plight(it)?))) {
                if let Some(other) = known.insert(plight, job) {
                    assert_eq!(engine.waits(job), engine.waits(other), "{job} and {other}");
                    alike.update(|it| it + 1);
                }
            }
        }
    });
    assert!(alike.get() > 0);
}
