//! A random site, and a driver that keeps its own books of what the engine tells it to do.

use std::collections::BTreeMap;
use std::time::Duration;

use apportion_engine::{
    Amounts, Base, Bound, Effect, Engine, Eviction, Fading, JobId, JobRange, Limit, Measure,
    NodeSpec, OrderBy, Outcome, Owner, Percentage, Policy, Queue, Request, Share, Stage,
    Submission, Time, User, Weight,
};
use fastrand::Rng;

pub(crate) const GIB: u64 = 1 << 30;

pub(crate) fn minutes(count: u64) -> Duration {
    Duration::from_secs(count * 60)
}

pub(crate) fn node(name: usize, cpus: u64, memory_gib: u64, gpus: u64) -> NodeSpec {
    let capacity = [("cpu", cpus * 1000), ("memory", memory_gib * GIB), ("gpu", gpus)];
    let capacity = capacity.map(|(resource, amount)| (resource.to_owned(), amount)).into();
    NodeSpec { name: format!("n{name}"), capacity, ..NodeSpec::default() }
}

pub(crate) fn cpus(count: u64) -> Request {
    Request { millicpus: count * 1000, memory: Some(0), ..Request::default() }
}

pub(crate) fn mixed_nodes(random: &mut Rng) -> Vec<NodeSpec> {
    let count = random.usize(2..8);
    let node = |name| match random.u8(..4) {
        0 => node(name, 8, 32, 0),
        1 => node(name, 16, 32, 0),
        2 => NodeSpec { gpu_model: Some("a".to_owned()), ..node(name, 16, 64, 4) },
        _ => NodeSpec { gpu_model: Some("b".to_owned()), ..node(name, 8, 64, 2) },
    };
    (0..count).map(node).collect()
}

pub(crate) fn mixed_request(random: &mut Rng) -> Request {
    let gpus = [0, 0, 0, 1, 1, 2][random.usize(..6)];
    Request {
        millicpus: [500, 1000, 1000, 2000, 4000, 8000][random.usize(..6)],
        memory: random.bool().then(|| GIB << random.u8(..5)),
        gpus,
        gpu_model: (gpus > 0 && random.u8(..3) == 0).then(|| "a".to_owned()),
        nodes: [1, 1, 1, 1, 2, 3][random.usize(..6)],
        time_limit: random.bool().then(|| minutes(random.u64(1..120))),
        protected: random.u8(..8) == 0,
        ..Request::default()
    }
}

/// Queues up to three deep, with random weights, and if `limits` with guarantees and maximums.
pub(crate) fn random_policy(random: &mut Rng, limits: bool) -> Policy {
    let mut policy = Policy::default();
    for number in 0..random.usize(..6) {
        let parents = policy.queues.iter().filter(|it| it.path.matches('/').count() < 2);
        let parent = random.choice(parents.collect::<Vec<_>>()).filter(|_| random.bool());
        let path =
            parent.map_or(format!("q{number}"), |parent| format!("{}/q{number}", parent.path));
        let mut queue = Queue { weight: Weight::Fixed(random.u8(1..5).into()), ..Queue::new(path) };
        let mut limit = |percent: std::ops::Range<u8>| {
            let part = Percentage { percent: random.u8(percent).into(), of: Base::Cluster };
            match random.u8(..6) {
                0 if limits => Limit::Every(Bound::Percentage(part)),
                1 if limits => Limit::Each([("cpu".to_owned(), Bound::Percentage(part))].into()),
                2 if limits => Limit::Each([("gpu".to_owned(), Bound::Percentage(part))].into()),
                _ => Limit::default(),
            }
        };
        (queue.guarantee, queue.max) = (limit(5..50), limit(30..90));
        policy.queues.push(queue);
    }
    policy
        .users
        .insert("u0".to_owned(), User { weight: random.u8(1..4).into(), ..User::default() });
    policy
}

pub(crate) fn vary_settings(policy: &mut Policy, random: &mut Rng) {
    policy.fading = [Fading::Off, Fading::HalfLife(minutes(30)), policy.fading][random.usize(..3)];
    policy.backfill.reservations = random.usize(..4);
    policy.backfill.age = Some(minutes(random.u64(10..300)));
    if random.u8(..5) == 0 {
        policy.measure = Measure::Resource("memory".to_owned());
    }
    // Drawn apart, so that the cases which once failed stay as they were.
    let mut lending = random.clone();
    policy.queues.iter_mut().for_each(|queue| queue.lend = lending.u8(..4) > 0);
}

pub(crate) fn vary_orders(policy: &mut Policy, random: &mut Rng) {
    let mut order = || OrderBy::BUILT_IN.get(random.usize(..7)).copied();
    policy.order = order().unwrap_or(OrderBy::FAIR);
    policy.queues.iter_mut().for_each(|queue| queue.order = order());
}

pub(crate) fn random_owner(random: &mut Rng, policy: &Policy) -> Owner {
    let queue = policy.queues.get(random.usize(..=policy.queues.len()));
    Owner {
        queue: queue.map(|it| it.path.clone()).unwrap_or_default(),
        user: format!("u{}", random.u8(..3)),
        app: format!("a{}", random.u8(..2)),
        ..Owner::default()
    }
}

pub(crate) fn path_of(Owner { queue, user, app, .. }: &Owner) -> String {
    format!("{queue}/{user}/{app}").trim_start_matches('/').to_owned()
}

#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) owner: Owner,
    pub(crate) request: Request,
    runtime: Option<Duration>,
    pub(crate) attempt: Option<Attempt>,
    pub(crate) first_start: Option<Time>,
    pub(crate) ended: bool,
}

#[derive(Debug)]
pub(crate) struct Attempt {
    pub(crate) parts: Vec<(String, Amounts)>,
    ends: Time,
    outcome: Outcome,
}

/// One cycle, as a check sees it.
pub(crate) struct Step<'a> {
    pub(crate) world: &'a World,
    pub(crate) shares_before: &'a [Share],
    pub(crate) started: &'a [JobId],
    pub(crate) evictions: &'a [Eviction],
}

pub(crate) struct World {
    pub(crate) engine: Engine,
    pub(crate) nodes: Vec<NodeSpec>,
    pub(crate) now: Time,
    pub(crate) jobs: BTreeMap<JobId, Job>,
    pub(crate) submissions: Vec<Submission>,
    pub(crate) evictions: usize,
    pub(crate) audits: bool,
    /// Each cycle must do what it would with none of this stage's shortcuts.
    pub(crate) checked_stage: Option<Stage>,
    /// Every effect so far.
    pub(crate) trace: Vec<(Time, Effect)>,
}

impl World {
    pub(crate) fn new(policy: Policy, nodes: Vec<NodeSpec>) -> Self {
        let mut engine = Engine::new(Time::ZERO, policy);
        for node in &nodes {
            engine.set_node(Time::ZERO, node).unwrap();
        }
        Self {
            engine,
            nodes,
            now: Time::ZERO,
            jobs: BTreeMap::new(),
            submissions: Vec::new(),
            evictions: 0,
            audits: true,
            checked_stage: None,
            trace: Vec::new(),
        }
    }

    pub(crate) fn submit(
        &mut self,
        owner: &Owner,
        request: &Request,
        count: u32,
        runtime: Option<Duration>,
    ) -> Option<JobRange> {
        self.submit_with(owner, request, count, runtime, |_| {})
    }

    /// `None` if the engine says that the jobs could never run.
    pub(crate) fn submit_with(
        &mut self,
        owner: &Owner,
        request: &Request,
        count: u32,
        runtime: Option<Duration>,
        adjust: impl FnOnce(&mut Submission),
    ) -> Option<JobRange> {
        self.engine.check(owner, request, count.into()).ok()?;
        let jobs = JobRange { first: JobId(self.jobs.len() as u64 + 1), count };
        let mut submission = Submission::new(jobs, owner.clone(), request.clone(), self.now);
        adjust(&mut submission);
        self.engine.submit(self.now, &submission).unwrap();
        for id in jobs.first.0..=jobs.last().0 {
            let (owner, request) = (owner.clone(), request.clone());
            let job =
                Job { owner, request, runtime, attempt: None, first_start: None, ended: false };
            self.jobs.insert(JobId(id), job);
        }
        self.submissions.push(submission);
        Some(jobs)
    }

    pub(crate) fn share(&mut self, path: &str) -> Option<Share> {
        self.engine.shares(self.now).into_iter().find(|share| share.path == path)
    }

    /// What is free on a node, by this driver's books. Panics if it is over-committed.
    pub(crate) fn free(&self, node: &NodeSpec, resource: &str) -> u64 {
        let parts = self.jobs.values().flat_map(|job| &job.attempt).flat_map(|it| &it.parts);
        let used: u64 = parts.filter(|part| part.0 == node.name).map(|part| part.1[resource]).sum();
        node.capacity[resource].checked_sub(used).expect("a node is over-committed")
    }

    pub(crate) fn run_for(&mut self, span: Duration) {
        self.run_checking(span, |_| {});
    }

    /// Runs a cycle now and at each later event, auditing the engine after every one.
    pub(crate) fn run_checking(&mut self, span: Duration, mut check: impl FnMut(Step)) {
        let until = self.now + span;
        for _ in 0..100_000 {
            self.carry_out();
            for (&id, job) in &mut self.jobs {
                if let Some(attempt) = job.attempt.take_if(|attempt| attempt.ends <= self.now) {
                    job.ended = attempt.outcome != Outcome::Requeued;
                    self.engine.finish(self.now, id, attempt.outcome);
                }
            }
            let shares_before = self.engine.shares(self.now);
            let reference = self.checked_stage.map(|stage| (self.engine.clone(), stage));
            self.engine.cycle(self.now);
            if let Some((mut reference, stage)) = reference {
                reference.forgo_shortcuts(stage);
                reference.cycle(self.now);
                assert_eq!(
                    reference.effects(),
                    self.engine.effects(),
                    "the reference is on the left"
                );
            }
            let (started, evictions) = self.carry_out();
            if self.audits {
                self.engine.audit();
            }
            check(Step {
                world: self,
                shares_before: &shares_before,
                started: &started,
                evictions: &evictions,
            });

            let ends = self.jobs.values().flat_map(|job| &job.attempt).map(|attempt| attempt.ends);
            let next = ends.chain(self.engine.next_wakeup()).min().unwrap_or(Time::NEVER);
            self.now = next.min(until);
            if next > until {
                return;
            }
        }
        panic!("the engine keeps asking to be woken");
    }

    /// Ends every attempt on a node, as its loss would.
    pub(crate) fn lose_node(&mut self, name: &str) {
        self.carry_out();
        self.engine.take_node_down(self.now, self.engine.find_node(name).unwrap());
        for attempt in self.jobs.values_mut().flat_map(|job| &mut job.attempt) {
            if attempt.parts.iter().any(|part| part.0 == name) && attempt.outcome != Outcome::Failed
            {
                (attempt.ends, attempt.outcome) = (self.now, Outcome::Requeued);
            }
        }
    }

    pub(crate) fn carry_out(&mut self) -> (Vec<JobId>, Vec<Eviction>) {
        let (mut started, mut evictions) = (Vec::new(), Vec::new());
        for effect in self.engine.take_effects() {
            self.trace.push((self.now, effect.clone()));
            match effect {
                Effect::Start { job: id, parts } => {
                    let named = |part: &apportion_engine::Part| {
                        (
                            self.engine.node_name(part.node).to_owned(),
                            self.engine.named(&part.amounts),
                        )
                    };
                    let parts: Vec<_> = parts.iter().map(named).collect();
                    let job = self.jobs.get_mut(&id).unwrap();
                    assert!(job.attempt.is_none() && !job.ended, "job {id} was started twice");
                    let nodes: std::collections::BTreeSet<_> =
                        parts.iter().map(|it| &it.0).collect();
                    assert_eq!(nodes.len(), job.request.nodes as usize, "job {id} started in part");
                    let runtime = job.runtime.into_iter().chain(job.request.time_limit).min();
                    let ends = runtime.map_or(Time::NEVER, |runtime| self.now + runtime);
                    job.attempt = Some(Attempt { parts, ends, outcome: Outcome::Succeeded });
                    job.first_start.get_or_insert(self.now);
                    started.push(id);
                }
                Effect::Evict(eviction) => {
                    self.stop(eviction.job, eviction.grace, Outcome::Requeued);
                    evictions.push(eviction);
                }
                Effect::Stop(job) => self.stop(job, Duration::from_secs(5), Outcome::Failed),
                Effect::Cancelled { jobs, .. } => {
                    for (id, job) in self.jobs.range_mut(jobs.first..=jobs.last()) {
                        assert!(job.attempt.is_none() && !job.ended, "job {id} was not waiting");
                        job.ended = true;
                    }
                }
            }
        }
        self.evictions += evictions.len();
        (started, evictions)
    }

    fn stop(&mut self, job: JobId, grace: Duration, outcome: Outcome) {
        let attempt = self.jobs.get_mut(&job).unwrap().attempt.as_mut().expect("it is running");
        (attempt.ends, attempt.outcome) = (attempt.ends.min(self.now + grace), outcome);
    }
}

impl Drop for World {
    /// Tells the story of a case that failed.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        eprintln!("{:?}\n{:?}", self.engine.policy(), self.nodes);
        for (time, effect) in &self.trace[self.trace.len().saturating_sub(100)..] {
            let (Effect::Start { job, .. } | Effect::Evict(Eviction { job, .. })) = effect else {
                continue;
            };
            let Job { owner, request, .. } = &self.jobs[job];
            eprintln!("{time:?} {effect:?} of {} {request:?}", path_of(owner));
        }
    }
}
