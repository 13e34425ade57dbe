//! The engine on one core: 10,000 nodes, 1,000 users and a million waiting jobs, with history and
//! reclaim on. Run it with `cargo bench -p apportion-engine`.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, Instant};

use apportion_engine::{
    Effect, Engine, JobId, NodeSpec, Outcome, Owner, Policy, Queue, Request, Submission, Time,
};
use fastrand::Rng;

const NODES: u64 = 10_000;
const USERS: u64 = 1_000;
const WAITING: u64 = 1_000_000;
const PLACEMENTS: u64 = 300_000;
const GIB: u64 = 1 << 30;

struct Site {
    engine: Engine,
    random: Rng,
    now: Time,
    /// Each user's usual requests.
    habits: Vec<Vec<Request>>,
    /// By job id: its user, and when its attempt ends and whether that requeues it.
    jobs: Vec<(u64, Time, bool)>,
    ends: BinaryHeap<Reverse<(Time, JobId)>>,
    placements: u64,
    evictions: u64,
}

fn request(random: &mut Rng, number: usize) -> Request {
    let cpus = [1, 1, 2, 4, 4, 8, 16][random.usize(..7)];
    Request {
        millicpus: cpus * 1000,
        memory: Some(cpus * GIB * random.u64(1..=6)),
        gpus: if number.is_multiple_of(10) { random.u64(1..=2) } else { 0 },
        time_limit: random.bool().then(|| Duration::from_secs(3600 * random.u64(1..=8))),
        ..Request::default()
    }
}

impl Site {
    fn new(shapes: usize) -> Self {
        let mut random = Rng::with_seed(1);
        let queue =
            |number| Queue { weight: 1.0 + (number % 3) as f64, ..Queue::new(queue_of(number)) };
        let policy = Policy { queues: (0..100).map(queue).collect(), ..Policy::default() };
        let mut engine = Engine::new(Time::ZERO, policy);
        for number in 0..NODES {
            let (cpus, gpus) = [(64, 0), (64, 0), (128, 0), (32, 0), (64, 8)][number as usize % 5];
            let capacity = [("cpu", cpus * 1000), ("memory", cpus * 4 * GIB), ("gpu", gpus)];
            let capacity = capacity.map(|(name, amount)| (name.to_owned(), amount)).into();
            let node = NodeSpec { name: format!("node{number}"), capacity, gpu_model: None };
            engine.set_node(Time::ZERO, &node).expect("there are three resources");
        }
        let requests: Vec<_> = (0..shapes).map(|number| request(&mut random, number)).collect();
        let habit = |_| (0..3).map(|_| requests[random.usize(..shapes)].clone()).collect();
        let habits = (0..=USERS).map(habit).collect();
        let (jobs, ends) = (Vec::with_capacity(4 * WAITING as usize), BinaryHeap::new());
        Self { engine, random, now: Time::ZERO, habits, jobs, ends, placements: 0, evictions: 0 }
    }

    fn submit(&mut self, user: u64) {
        let owner = Owner {
            queue: queue_of(user % 100),
            user: format!("user{user}"),
            app: "default".to_owned(),
        };
        let request = self.habits[user as usize][self.random.usize(..3)].clone();
        let job = JobId(self.jobs.len() as u64);
        self.jobs.push((user, Time::NEVER, false));
        let submission = Submission::new(job.into(), owner, request, self.now);
        self.engine.submit(self.now, &submission).expect("there are three resources");
    }

    fn cycle(&mut self) {
        self.engine.cycle(self.now);
        for effect in self.engine.take_effects() {
            let (job, span, requeue) = match effect {
                Effect::Start { job, .. } => {
                    (job, Duration::from_millis(self.random.u64(60_000..1_200_000)), false)
                }
                Effect::Evict(eviction) => (eviction.job, eviction.grace, true),
                _ => unreachable!("nothing is cancelled"),
            };
            *(if requeue { &mut self.evictions } else { &mut self.placements }) += 1;
            let (_, end, requeues) = &mut self.jobs[job.0 as usize];
            (*end, *requeues) = ((self.now + span).min(*end), requeue);
            self.ends.push(Reverse((*end, job)));
        }
    }

    /// Ends the jobs of the next `period`, each replaced by a new submission, and runs one cycle.
    fn step(&mut self, period: Duration) {
        self.now = (self.now + period).max(self.ends.peek().expect("jobs are running").0.0);
        while let Some(&Reverse((time, job))) = self.ends.peek().filter(|end| end.0.0 <= self.now) {
            self.ends.pop();
            let (user, end, requeue) = self.jobs[job.0 as usize];
            if end == time {
                self.jobs[job.0 as usize].1 = Time::NEVER;
                self.engine.finish(
                    self.now,
                    job,
                    if requeue { Outcome::Requeued } else { Outcome::Succeeded },
                );
                if !requeue {
                    self.submit(user);
                }
            }
        }
        self.cycle();
    }

    fn measure(&mut self, label: &str, placements: u64, mut work: impl FnMut(&mut Self)) {
        let (start, before) = (Instant::now(), (self.placements, self.evictions));
        while self.placements - before.0 < placements {
            work(self);
        }
        let (placed, evicted) = (self.placements - before.0, self.evictions - before.1);
        let rate = placed as f64 / start.elapsed().as_secs_f64();
        println!("  {label:<46}{rate:>9.0} placements/s  ({placed} placed, {evicted} evicted)");
    }
}

fn queue_of(number: u64) -> String {
    format!("division{}/lab{}", number % 10, number / 10)
}

fn resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("this is Linux");
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).expect("it is resident");
    line.trim_end_matches("kB").trim().parse::<u64>().expect("it is a number") * 1024
}

fn main() {
    for shapes in [10, 1000] {
        println!("{shapes} requests to choose from:");
        let mut site = Site::new(shapes);
        let before = resident_bytes();
        (0..WAITING).for_each(|number| site.submit(number % USERS));
        if shapes == 10 {
            println!(
                "  a separately submitted waiting job takes {} bytes",
                (resident_bytes() - before) / WAITING
            );
        }
        site.measure("filling the empty cluster", 1, Site::cycle);
        (0..site.placements).for_each(|number| site.submit(number % USERS));
        site.measure("warming up", PLACEMENTS, |site| site.step(Duration::from_secs(1)));
        site.measure("turnover, a cycle each virtual second", PLACEMENTS, |site| {
            site.step(Duration::from_secs(1))
        });
        site.measure("turnover, a cycle each virtual 100 ms", PLACEMENTS, |site| {
            site.step(Duration::from_millis(100))
        });
        site.measure("turnover, a cycle for every exit", PLACEMENTS / 5, |site| {
            site.step(Duration::ZERO)
        });
    }
}
