//! The engine on one core: 10,000 nodes, 1,000 users and a million waiting jobs, with history and
//! reclaim on. Run it with `cargo bench --bench cluster`, and `-- plain` or `-- mixed` for one site.
//! With `-- orders` it compares each built-in order, with limits on, with the default policy.
//!
//! Each rate is of the whole loop: exits, new submissions and cycles, and this driver too.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use apportion_engine::{
    ANY, Base, Bound, Component, Credential, Effect, Engine, Factor, JobId, JobRange, Limit,
    NodeSpec, OrderBy, Outcome, Owner, Percentage, Policy, Queue, Request, Submission, Target,
    TargetKind, Term, Time, User as UserSettings, Weight,
};
use fastrand::Rng;

const NODES: usize = 10_000;
const USERS: usize = 1_000;
const WAITING: usize = 1_000_000;
const PLACEMENTS: u64 = 300_000;
const GIB: u64 = 1 << 30;

#[derive(Clone, Copy)]
struct Workload {
    name: &'static str,
    description: &'static str,
    /// CPUs and GPUs; each CPU comes with 4 GiB.
    nodes: &'static [(u64, u64)],
    queues: usize,
    request: fn(&mut Rng) -> Request,
    requests_per_user: usize,
    array_size: usize,
}

const PLAIN: Workload = Workload {
    name: "plain",
    description: "like nodes, users under the root, arrays of 1, 2 or 4 CPUs",
    nodes: &[(16, 0)],
    queues: 0,
    request: |random| Request { millicpus: 1000 << random.u8(..3), ..Request::default() },
    requests_per_user: 1,
    array_size: 250,
};

const MIXED: Workload = Workload {
    name: "mixed",
    description: "four kinds of node, 110 queues, separate jobs of some 700 shapes, a tenth with GPUs",
    nodes: &[(64, 0), (64, 0), (128, 0), (32, 0), (64, 8)],
    queues: 100,
    request: |random| {
        let cpus = [1, 1, 2, 4, 4, 8, 16][random.usize(..7)];
        Request {
            millicpus: cpus * 1000,
            memory: Some(cpus * GIB * random.u64(1..=6)),
            gpus: if random.u8(..10) == 0 { random.u64(1..=2) } else { 0 },
            time_limit: random.bool().then(|| Duration::from_secs(3600 * random.u64(1..=16))),
            ..Request::default()
        }
    },
    requests_per_user: 3,
    array_size: 1,
};

/// Limits that bind. An equal part is 0.1% of the cluster for a user, and 1% for a lab.
fn add_limits(policy: &mut Policy, order: OrderBy) {
    let part = |percent| Limit::Every(Bound::Percentage(Percentage { percent, of: Base::Cluster }));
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

struct Site {
    workload: Workload,
    engine: Engine,
    random: Rng,
    now: Time,
    users: Vec<User>,
    jobs: Vec<Job>,
    /// By the second, each sorted with the soonest last once its second has come.
    ends: BTreeMap<u64, Vec<(Time, JobId)>>,
    placements: u64,
    evictions: u64,
}

impl Site {
    /// With an order, limits are on too.
    fn new(workload: Workload, order: Option<OrderBy>) -> Self {
        let mut random = Rng::with_seed(1);
        let path = |number: usize| format!("division{}/lab{}", number % 10, number / 10);
        let queue = |number| Queue {
            weight: Weight::Fixed(1.0 + (number % 3) as f64),
            ..Queue::new(path(number))
        };
        let mut policy =
            Policy { queues: (0..workload.queues).map(queue).collect(), ..Policy::default() };
        order.into_iter().for_each(|order| add_limits(&mut policy, order));
        let mut engine = Engine::new(Time::ZERO, policy);
        for (number, &(cpus, gpus)) in workload.nodes.iter().cycle().take(NODES).enumerate() {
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
        let users = (0..USERS).map(user).collect();
        let (now, jobs, ends) = (Time::ZERO, Vec::with_capacity(4 * WAITING), BTreeMap::new());
        Self { workload, engine, random, now, users, jobs, ends, placements: 0, evictions: 0 }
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

    fn cycle(&mut self) {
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

    fn measure(&mut self, label: &str, placements: u64, mut work: impl FnMut(&mut Self)) -> f64 {
        let (start, before) = (Instant::now(), (self.placements, self.evictions));
        while self.placements - before.0 < placements {
            work(self);
        }
        let (placed, evicted) = (self.placements - before.0, self.evictions - before.1);
        let rate = placed as f64 / start.elapsed().as_secs_f64();
        println!("  {label:<36}{rate:>8.0} placements/s  ({placed} placed, {evicted} evicted)");
        rate
    }
}

/// The two rates of turnover.
fn run(workload: Workload, order: Option<OrderBy>) -> [f64; 2] {
    let policy = order.map_or("the default policy".to_owned(), |it| format!("{it:?} with limits"));
    println!("{}, under {policy}: {}", workload.name, workload.description);
    let mut site = Site::new(workload, order);
    (0..WAITING).for_each(|number| site.add_job(number % USERS));
    site.measure("filling the empty cluster", 1, Site::cycle);
    (0..site.placements as usize).for_each(|number| site.add_job(number % USERS));
    let each = |period| move |site: &mut Site| site.play_second(period);
    site.measure("turnover, while it settles", PLACEMENTS, each(Duration::from_secs(1)));
    [
        site.measure("turnover, a cycle each second", PLACEMENTS, each(Duration::from_secs(1))),
        site.measure("turnover, a cycle for each exit", PLACEMENTS / 3, each(Duration::ZERO)),
    ]
}

fn main() {
    let is_named = |name: &str| std::env::args().any(|argument| argument == name);
    let any_site = !is_named(PLAIN.name) && !is_named(MIXED.name);
    for workload in [PLAIN, MIXED].into_iter().filter(|it| any_site || is_named(it.name)) {
        let default = run(workload, None);
        for order in
            OrderBy::BUILT_IN.into_iter().filter(|it| is_named("orders") || is_named(it.name()))
        {
            let rates = run(workload, Some(order));
            println!(
                "  time against the default: {:.2} and {:.2}",
                default[0] / rates[0],
                default[1] / rates[1]
            );
        }
    }
}
