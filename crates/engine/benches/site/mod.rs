//! A made-up site that keeps the engine busy, for benchmarks.

#![allow(dead_code, reason = "each benchmark uses its own part of this")]

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use apportion_engine::{
    ANY, Base, Bound, Component, Credential, Effect, Engine, Factor, JobId, JobRange, Limit,
    NodeSpec, OrderBy, Outcome, Owner, Percentage, Policy, Queue, Request, Submission, Target,
    TargetKind, Term, Time, User as UserSettings, Weight,
};
use fastrand::Rng;

/// As the program has it.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const GIB: u64 = 1 << 30;

#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub(crate) nodes: usize,
    pub(crate) users: usize,
    pub(crate) waiting: usize,
}

pub(crate) const FULL: Size = Size { nodes: 10_000, users: 1000, waiting: 1_000_000 };

#[derive(Clone, Copy)]
pub(crate) struct Workload {
    pub(crate) name: &'static str,
    pub(crate) description: &'static str,
    /// CPUs and GPUs; each CPU comes with 4 GiB.
    pub(crate) nodes: &'static [(u64, u64)],
    /// Each has a guarantee and a maximum.
    pub(crate) queues: usize,
    /// How many more queues each of them is beneath.
    pub(crate) depth: usize,
    pub(crate) request: fn(&mut Rng) -> Request,
    pub(crate) requests_per_user: usize,
    pub(crate) array_size: usize,
}

pub(crate) const PLAIN: Workload = Workload {
    name: "plain",
    description: "like nodes, users under the root, arrays of 1, 2 or 4 CPUs",
    nodes: &[(16, 0)],
    queues: 0,
    depth: 0,
    request: |random| Request { millicpus: 1000 << random.u8(..3), ..Request::default() },
    requests_per_user: 1,
    array_size: 250,
};

pub(crate) const MIXED: Workload = Workload {
    name: "mixed",
    description: "four kinds of node, 110 queues with guarantees and maximums, separate jobs of some 1,000 shapes, a tenth with GPUs",
    nodes: &[(64, 0), (64, 0), (128, 0), (32, 0), (64, 8)],
    queues: 100,
    depth: 0,
    request: |random| {
        let cpus = [1, 1, 2, 4, 4, 8, 16][random.usize(..7)];
        Request {
            millicpus: cpus * 1000,
            memory: Some(cpus * GIB * random.u64(1..=6)),
            gpus: if random.u8(..10) == 0 { random.u64(1..=2) } else { 0 },
            time_limit: random.bool().then(|| Duration::from_secs(3600 * random.u64(1..=24))),
            ..Request::default()
        }
    },
    requests_per_user: 3,
    array_size: 1,
};

pub(crate) const SHAPES: Workload = Workload {
    name: "shapes",
    description: "nearly every job a different shape",
    request: |random| Request { memory: Some(random.u64(GIB..8 * GIB)), ..(MIXED.request)(random) },
    requests_per_user: 1000,
    ..MIXED
};

fn part(percent: f64) -> Limit {
    Limit::Every(Bound::Percentage(Percentage { percent, of: Base::Cluster }))
}

/// Limits that bind. An equal part is 0.1% of the cluster for a user, and 1% for a lab.
fn add_limits(policy: &mut Policy, order: OrderBy) {
    let cpus = |percent| {
        Limit::Each(
            [("cpu".to_owned(), Bound::Percentage(Percentage { percent, of: Base::Cluster }))]
                .into(),
        )
    };
    let mut user = UserSettings::default();
    (user.terms.hard.running, user.terms.hard.max, user.terms.soft.max) =
        (Some(250), cpus(0.2), cpus(0.11));
    user.terms.target = Some(Target { percent: 0.1, kind: TargetKind::Exactly });
    policy.users.insert(ANY.to_owned(), user);
    for queue in &mut policy.queues {
        (queue.max, queue.terms.hard.running, queue.each_user.minimum_part) =
            (part(1.4), Some(2000), Some(0.25));
    }
    let factors = [
        (Factor::Shortfall(Credential::User), 100.0),
        (Factor::Expansion, 10.0),
        (Factor::Cpus, 1.0),
    ];
    let terms = factors.map(|(factor, weight)| Term { factor, weight, per: 1.0, cap: None }).into();
    policy.priority.components.push(Component { name: "others", weight: 1.0, cap: None, terms });
    policy.order = order;
}

struct User {
    owner: Owner,
    requests: Vec<Request>,
    /// Jobs that have ended and have yet to be replaced.
    owed: usize,
}

#[derive(Clone, Copy)]
struct Job {
    user: u32,
    evicted: bool,
    ends: Time,
}

pub(crate) struct Site {
    workload: Workload,
    size: Size,
    pub(crate) engine: Engine,
    random: Rng,
    pub(crate) now: Time,
    users: Vec<User>,
    jobs: Vec<Job>,
    /// By the second, each sorted with the soonest last once its second has come.
    ends: BTreeMap<u64, Vec<(Time, JobId)>>,
    pub(crate) placements: u64,
    pub(crate) evictions: u64,
}

impl Site {
    /// With an order, limits are on too.
    pub(crate) fn new(workload: Workload, size: Size, order: Option<OrderBy>) -> Self {
        let mut random = Rng::with_seed(1);
        let path = |number: usize| {
            format!("division{}/{}lab{}", number % 10, "part/".repeat(workload.depth), number / 10)
        };
        let queue = |number| Queue {
            weight: Weight::Fixed(1.0 + (number % 3) as f64),
            guarantee: part(40.0 / workload.queues as f64),
            max: part(300.0 / workload.queues as f64),
            ..Queue::new(path(number))
        };
        let mut policy =
            Policy { queues: (0..workload.queues).map(queue).collect(), ..Policy::default() };
        order.into_iter().for_each(|order| add_limits(&mut policy, order));
        let mut engine = Engine::new(Time::ZERO, policy);
        for (number, &(cpus, gpus)) in workload.nodes.iter().cycle().take(size.nodes).enumerate() {
            let capacity = [("cpu", cpus * 1000), ("memory", cpus * 4 * GIB), ("gpu", gpus)];
            let capacity = capacity.map(|(name, amount)| (name.to_owned(), amount)).into();
            let node = NodeSpec { name: format!("node{number}"), capacity, ..NodeSpec::default() };
            engine.set_node(Time::ZERO, &node).expect("there are three resources");
        }
        let user = |number: usize| {
            let queue = number.checked_rem(workload.queues).map(path).unwrap_or_default();
            let owner = Owner {
                queue,
                user: format!("user{number}"),
                app: "default".to_owned(),
                ..Owner::default()
            };
            let requests = (0..workload.requests_per_user).map(|_| (workload.request)(&mut random));
            User { owner, requests: requests.collect(), owed: 0 }
        };
        let users = (0..size.users).map(user).collect();
        let (now, jobs, ends) = (Time::ZERO, Vec::with_capacity(4 * size.waiting), BTreeMap::new());
        Self { workload, size, engine, random, now, users, jobs, ends, placements: 0, evictions: 0 }
    }

    /// Adds a job to a user's backlog, in time, as part of an array.
    fn add_job(&mut self, number: usize) {
        let (user, size) = (&mut self.users[number], self.workload.array_size);
        user.owed = (user.owed + 1) % size;
        if user.owed == 1 % size {
            let request = user.requests[self.random.usize(..user.requests.len())].clone();
            let jobs = JobRange { first: JobId(self.jobs.len() as u64), count: size as u32 };
            let job = Job { user: number as u32, evicted: false, ends: Time::NEVER };
            self.jobs.extend(std::iter::repeat_n(job, size));
            let submission = Submission::new(jobs, user.owner.clone(), request, self.now);
            self.engine.submit(self.now, &submission).expect("there are three resources");
        }
    }

    /// Spreads so many more jobs over the users.
    pub(crate) fn add_jobs(&mut self, count: usize) {
        (0..count).for_each(|number| self.add_job(number % self.size.users));
    }

    /// With its backlog, a full cluster, and jobs that have run for some time.
    pub(crate) fn busy(workload: Workload, size: Size) -> Self {
        let mut site = Self::new(workload, size, None);
        site.add_jobs(size.waiting);
        site.cycle();
        site.add_jobs(site.placements as usize);
        site.play(site.placements / 2, Duration::from_secs(1));
        site
    }

    /// Has a user who has had nothing ask for the whole cluster, with the weight of all the others,
    /// and wait until the next cycle may reclaim.
    pub(crate) fn add_newcomer(&mut self) {
        let mut policy = self.engine.policy().clone();
        let others = if self.workload.queues > 0 { 10 } else { self.size.users };
        policy
            .queues
            .push(Queue { weight: Weight::Fixed(others as f64), ..Queue::new("new".to_owned()) });
        self.engine.set_policy(self.now, policy);
        let owner = Owner {
            queue: "new".to_owned(),
            user: "jane".to_owned(),
            ..self.users[0].owner.clone()
        };
        let request = Request { millicpus: 4000, ..Request::default() };
        let jobs =
            JobRange { first: JobId(self.jobs.len() as u64), count: 32 * self.size.nodes as u32 };
        let job = Job { user: 0, evicted: false, ends: Time::NEVER };
        self.jobs.extend(std::iter::repeat_n(job, jobs.count as usize));
        self.engine
            .submit(self.now, &Submission::new(jobs, owner, request, self.now))
            .expect("it names no resource");
        self.cycle();
        self.now = self.now + self.engine.policy().reclaim.after.expect("reclaim is on");
    }

    /// Ends every job that has been evicted, and no other, so that the claimants start.
    pub(crate) fn finish_evicted(&mut self) {
        for (job, id) in self.jobs.iter_mut().zip(0..) {
            if job.evicted && std::mem::replace(&mut job.ends, Time::NEVER) != Time::NEVER {
                self.engine.finish(self.now, JobId(id), Outcome::Requeued);
            }
        }
        self.cycle();
    }

    /// Each follows a submission to the full cluster.
    pub(crate) fn cycle_in_vain(&mut self, count: u32) {
        for _ in 0..count {
            self.add_jobs(1);
            self.engine.run_cycle(self.now);
        }
    }

    /// Until so many more jobs have been placed.
    pub(crate) fn play(&mut self, placements: u64, period: Duration) {
        let goal = self.placements + placements;
        while self.placements < goal {
            self.play_second(period);
        }
    }

    pub(crate) fn cycle(&mut self) {
        self.engine.cycle(self.now);
        for effect in self.engine.take_effects() {
            let (id, span, evicted) = match effect {
                Effect::Start { job, .. } => {
                    (job, Duration::from_millis(self.random.u64(60_000..1_200_000)), false)
                }
                Effect::Evict(eviction) => (eviction.job, eviction.grace, true),
                _ => unreachable!("nothing is cancelled"),
            };
            *(if evicted { &mut self.evictions } else { &mut self.placements }) += 1;
            let job = &mut self.jobs[id.0 as usize];
            (job.ends, job.evicted) = ((self.now + span).min(job.ends), evicted);
            if job.ends == self.now + span {
                self.ends.entry(job.ends.millis() / 1000).or_default().push((job.ends, id));
            }
        }
    }

    /// Plays one virtual second, with a cycle every `period`. Each job that ends is replaced.
    fn play_second(&mut self, period: Duration) {
        let (_, mut ends) = self.ends.pop_first().expect("jobs are running");
        ends.sort_unstable_by_key(|&end| Reverse(end));
        while let Some(&(first, _)) = ends.last() {
            self.now = first + period;
            while let Some((time, id)) = ends.pop_if(|end| end.0 <= self.now) {
                let job = self.jobs[id.0 as usize];
                if job.ends == time {
                    self.jobs[id.0 as usize].ends = Time::NEVER;
                    let outcome = if job.evicted { Outcome::Requeued } else { Outcome::Succeeded };
                    self.engine.finish(self.now, id, outcome);
                    if !job.evicted {
                        self.add_job(job.user as usize);
                    }
                }
            }
            self.cycle();
        }
    }
}
