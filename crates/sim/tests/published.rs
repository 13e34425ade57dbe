//! What other schedulers publish, where a scenario file cannot show it: the order of service,
//! refusals, and tables of figures.

use apportion_engine::{
    Effect, Engine, JobId, MILLICPUS_PER_CPU, NodeSpec, Owner, Request, Share, Submission, Time,
    names,
};
use apportion_notation::document::Document;
use apportion_sim::{Report, Scenario};
use itertools::Itertools;

fn run(scenario: &Scenario) -> Report<'_> {
    apportion_sim::run(scenario, &scenario.policy, |_| {}).unwrap()
}

fn read(text: &str) -> Result<Scenario, String> {
    Scenario::read(&Document::new("test.toml", text.as_bytes()), &[]).map_err(|it| it.to_string())
}

/// Runs a scenario that must meet its own expectations, for its last shares and its warnings.
#[track_caller]
fn simulate(text: &str) -> (Vec<Share>, Vec<String>) {
    let scenario = read(text).unwrap_or_else(|it| panic!("{it}"));
    let report = run(&scenario);
    assert!(report.unmet.is_empty(), "{:#?}\n{text}", report.unmet);
    (report.shares, report.warnings)
}

#[track_caller]
fn assert_met(text: &str) {
    assert_eq!(simulate(text).1, [""; 0]);
}

/// The only warning is that some jobs were skipped, for this cause.
#[track_caller]
fn assert_refused(text: &str, cause: &str) {
    let (_, warnings) = simulate(text);
    assert!(
        matches!(&warnings[..], [it] if it.starts_with("skipped") && it.contains(cause)),
        "{warnings:?}"
    );
}

fn share<'a>(shares: &'a [Share], path: &str) -> &'a Share {
    shares.iter().find(|share| share.path == path).unwrap()
}

/// An engine that, like Mesos, keeps no history. A client is a user, written `queue/user`.
struct Master {
    engine: Engine,
    /// Whose each job is, from the first on.
    clients: Vec<&'static str>,
}

/// CPUs and MiB.
type Size = (f64, f64);

impl Master {
    fn new(policy: &str) -> Self {
        let text =
            format!("nodes = [{{ cpu = 1 }}]\n[policy]\nhistory.half_life = 'off'\n{policy}");
        Self { engine: Engine::new(Time::ZERO, read(&text).unwrap().policy), clients: Vec::new() }
    }

    fn request((cpus, mebibytes): Size, gpus: u64) -> Request {
        let millicpus = (cpus * MILLICPUS_PER_CPU as f64) as u64;
        Request {
            millicpus,
            memory: Some((mebibytes * 1024.0 * 1024.0) as u64),
            gpus,
            ..Request::default()
        }
    }

    fn add_agent(&mut self, all: &Request) {
        let capacity = [
            (names::CPU, all.millicpus),
            (names::MEMORY, all.memory.unwrap()),
            (names::GPU, all.gpus),
        ];
        let node = NodeSpec {
            name: format!("agent{}", self.engine.nodes().count()),
            capacity: capacity
                .into_iter()
                .map(|(name, amount)| (name.to_owned(), amount))
                .collect(),
            gpu_model: None,
            labels: Default::default(),
        };
        self.engine.set_node(Time::ZERO, &node).unwrap();
    }

    /// Each client submits the request. Returns those whose jobs start, in order, and cancels the rest.
    fn serve(&mut self, clients: &[&'static str], request: &Request) -> Vec<&'static str> {
        let mut waiting = Vec::new();
        for &client in clients {
            self.clients.push(client);
            let job = JobId(self.clients.len() as u64);
            let (queue, user) = client.rsplit_once('/').unwrap_or(("", client));
            let owner = Owner {
                queue: queue.into(),
                user: user.into(),
                app: "default".into(),
                ..Owner::default()
            };
            self.engine
                .submit(
                    Time::ZERO,
                    &Submission::new(job.into(), owner, request.clone(), Time::ZERO),
                )
                .unwrap();
            waiting.push(job);
        }
        self.engine.cycle(Time::ZERO);
        let mut served = Vec::new();
        for effect in self.engine.take_effects() {
            if let Effect::Start { job, .. } = effect {
                waiting.retain(|&it| it != job);
                served.push(self.clients[job.0 as usize - 1]);
            }
        }
        for job in waiting {
            self.engine.cancel(Time::ZERO, job.into());
        }
        served
    }

    /// A new agent, all of which every client wants.
    fn offer(&mut self, agent: Size, gpus: u64, clients: &[&'static str]) -> String {
        let all = Self::request(agent, gpus);
        self.add_agent(&all);
        self.serve(clients, &all).join(" ")
    }
}

/// The order in which clients with these holdings are served, once each asks for a little more.
fn order_on(cluster: Size, policy: &str, holdings: &[(&'static str, Size)]) -> String {
    let mut master = Master::new(policy);
    master.add_agent(&Master::request(cluster, 0));
    for &(client, held) in holdings {
        assert_eq!(master.serve(&[client], &Master::request(held, 0)), [client]);
    }
    let clients = holdings.iter().map(|it| it.0).unique().collect_vec();
    master.serve(&clients, &Master::request((0.001, 0.001), 0)).join(" ")
}

/// The same, where each holds as many hundredths of both resources.
fn order(policy: &str, holdings: &[(&'static str, f64)]) -> String {
    let holdings = holdings.iter().map(|&(client, held)| (client, (held, held))).collect_vec();
    order_on((100.0, 100.0), policy, &holdings)
}

#[test]
fn mesos_order_follows_the_cluster_totals() {
    let (b, d, e) = (("b", (2.0, 2.0)), ("d", (3.0, 1.0)), ("e", (1.0, 5.0)));
    let c = ("c", (1.0, 1.0));
    assert_eq!(
        order_on((100.0, 100.0), "", &[("a", (5.0, 5.0)), ("b", (6.0, 6.0)), c, d]),
        "c d a b"
    );
    assert_eq!(order_on((50.0, 100.0), "", &[b, c, d, e]), "c b e d");
    assert_eq!(
        order_on((50.0, 200.0), "", &[b, ("c", (1.0, 16.0)), d, e, ("f", (5.0, 1.0))]),
        "e b d c f"
    );
}

#[test]
fn mesos_order_divides_by_weight() {
    let policy = "user = { b.weight = 2, d.weight = 10, e.weight = 0.1 }";
    let (cluster, a, c) = ((100.0, 100.0), ("a", (5.0, 5.0)), ("c", (4.0, 4.0)));
    assert_eq!(
        order_on(cluster, policy, &[a, ("b", (6.0, 6.0)), c, ("d", (10.0, 20.0))]),
        "d b c a"
    );
    assert_eq!(
        order_on(cluster, policy, &[a, c, ("d", (20.0, 45.0)), ("e", (1.0, 1.0))]),
        "c d a e"
    );
}

/// Mesos counts grants, and so serves these as a b e d c.
#[test]
fn a_tie_goes_to_the_longest_wait_and_not_the_fewest_grants() {
    let (c, d) = (("c", 1.0), ("d", 1.5));
    assert_eq!(order("", &[d, d, ("e", 3.0), c, c, c, ("b", 3.0), ("a", 3.0)]), "d e c b a");
}

#[test]
fn mesos_subtrees_compete_as_a_whole() {
    let (c, d) = (("b/c", 4.0), ("b/d", 3.0));
    assert_eq!(order("", &[("a", 6.0), c, d]), "a b/d b/c");
    assert_eq!(order("", &[("a", 8.0), c, d]), "b/d b/c a");
    assert_eq!(order("", &[("a", 8.0), c, d, ("b/e/f", 3.5)]), "a b/d b/e/f b/c");
}

#[test]
fn mesos_clients_of_a_role_compete_with_its_children() {
    let holdings = [("a/b/u", 6.0), ("c/u", 8.0), ("d/u", 3.0), ("d/e/u", 2.0)];
    assert_eq!(order("", &holdings), "d/e/u d/u a/b/u c/u");
}

#[test]
fn mesos_weights_apply_to_subtrees() {
    let all = [("a/x", 10.0), ("b/y", 10.0), ("b/z", 5.0), ("b/own", 4.0), ("a/zz", 2.0)];
    let of_first = |count| order("queue = { a.weight = 2, b.weight = 3 }", &all[..count]);
    assert_eq!(of_first(2), "b/y a/x");
    // An exact tie, which Mesos gives to b because 0.15 / 3 is a little under 0.05.
    assert_eq!(of_first(3), "a/x b/z b/y");
    assert_eq!(of_first(4), "a/x b/own b/z b/y");
    assert_eq!(of_first(5), "a/zz a/x b/own b/z b/y");
}

/// In Mesos, 10 of the CPUs are revocable, and b holds 9 of those.
#[test]
fn mesos_revocable_cpus_count_as_any_others() {
    assert_eq!(order_on((20.0, 100.0), "", &[("b", (10.0, 1.0)), ("a", (2.0, 1.0))]), "a b");
}

/// Who gets each of five agents, as frameworks join two roles.
fn five_offers(policy: &str, gpus_of_first: u64) -> [String; 5] {
    let frameworks = ["role1/f1", "role2/f2", "role1/f3", "role1/f4"];
    let mut master = Master::new(policy);
    [
        master.offer((2.0, 1024.0), gpus_of_first, &frameworks[..1]),
        master.offer((1.0, 512.0), 0, &frameworks[..2]),
        master.offer((3.0, 2048.0), 0, &frameworks[..2]),
        master.offer((4.0, 4096.0), 0, &frameworks[..3]),
        master.offer((1.0, 512.0), 0, &frameworks),
    ]
}

#[test]
fn mesos_offers_go_by_role_and_then_by_framework() {
    assert_eq!(five_offers("", 0), ["role1/f1", "role2/f2", "role2/f2", "role1/f3", "role2/f2"]);
}

#[test]
fn mesos_offers_ignore_an_excluded_resource() {
    assert_eq!(five_offers("unmeasured = ['gpu']", 1), five_offers("", 0));
    assert_eq!(five_offers("", 1)[3], "role2/f2");
}

#[test]
fn mesos_offers_go_down_nested_roles() {
    let mut master = Master::new("");
    assert_eq!(master.offer((2.0, 1024.0), 0, &["a/b"]), "a/b");
    assert_eq!(master.offer((1.0, 512.0), 0, &["a/b", "a/c", "d/e"]), "d/e");
    assert_eq!(master.offer((2.0, 1024.0), 0, &["a/b", "a/c", "d/e", "d/f"]), "d/f");
}

#[test]
fn mesos_offers_nothing_of_the_only_agent_if_it_is_guaranteed() {
    assert_refused(
        "nodes = [{ cpu = 2, memory = '1GiB' }]
        policy.queue.q = { guarantee = { cpu = 2, memory = '1GiB' }, lend = false }
        jobs = [{ user = 'bob', cpu = 1, runtime = '1m' }]",
        "guarantees that other queues do not lend leave 0 CPUs",
    );
}

/// YARN takes 24, 24 and 2, from the newest application on.
#[test]
fn victims_come_evenly_from_the_apps() {
    let apps = (1..=4)
        .map(|it| format!("{{ user = 'bob', queue = 'a', app = 'app{it}', count = 30, cpu = 1 }},"))
        .join("");
    let (shares, _) = simulate(&format!(
        "until = '1h'
        nodes = [{{ cpu = 100 }}]
        policy.queue = {{ a.guarantee = '50%', b.guarantee = '50%' }}
        jobs = [{apps} {{ user = 'jane', queue = 'b', at = '1m', count = 50, cpu = 1 }}]
        expect = [{{ path = 'b', running = 50, evictions = 50 }}]"
    ));
    let left = (1..=4).map(|it| share(&shares, &format!("a/bob/app{it}")).running);
    assert_eq!(left.sorted().collect_vec(), [12, 12, 13, 13]);
}

/// YARN goes by the priority of a container first.
#[test]
fn within_an_app_the_youngest_job_is_the_victim() {
    assert_met(
        "until = '1h'
        nodes = [{ cpu = 2 }]
        jobs = [
            { user = 'bob', name = 'old', priority = -1, cpu = 1 },
            { user = 'bob', name = 'young', priority = 1, at = '10m', cpu = 1 },
            { user = 'jane', at = '20m', cpu = 1 },
        ]
        expect = [{ job = 'old', evictions = 0 }, { job = 'young', evictions = 1 }]",
    );
}

/// YARN checks the limit before each grant, and ends at 6 GB and 1 GB.
#[test]
fn a_job_above_the_user_limit_is_refused() {
    assert_refused(
        "until = '1h'
        nodes = [{ count = 2, memory = '8GiB' }]
        policy.measure = 'memory'
        policy.queue.a = { guarantee = '8.5%', order = 'fifo', each_user = { min_percent = 50, factor = 2 } }
        jobs = [
            { user = 'u0', queue = 'a', count = 2, memory = '3GiB' },
            { user = 'u1', queue = 'a', count = 2, memory = '1GiB' },
        ]
        expect = [{ path = 'a/u1', held = { memory = '2GiB' } }]",
        "user u0 in queue a may hold at most 2.7",
    );
}

#[test]
fn yarn_refuses_a_weight_as_a_maximum() {
    let error = read("nodes = [{ cpu = 16 }]\npolicy.queue.a.max = { cpu = '2w' }").unwrap_err();
    assert!(error.contains("only a queue's guarantee can be a weight"), "{error}");
}

#[test]
fn what_a_policy_forbids_is_refused_with_the_cause() {
    let (a, ab) = ("queue = 'a', cpu = 1", "queue = 'a/b', cpu = 1");
    for (policy, allowed, refused, cause) in [
        ("queue = { a.stopped = true, 'a/b' = {} }", "cpu = 1", ab, "queue a is stopped"),
        ("placement = [{ reject = true }]\nqueue.a = {}", a, "cpu = 1", "placement rule 1"),
        ("queue.a.max_waiting = 1", a, a, "queue a may have at most 1 job waiting"),
        (
            "queue = { a.each_user.max_waiting = 1, 'a/b' = {} }",
            a,
            ab,
            "user bob in queue a may have at most 1 job",
        ),
        ("user.bob.max_waiting = 50", "count = 50, cpu = 1", "cpu = 1", "at most 50 jobs waiting"),
        (
            "queue.a.max_job = { cpu = 3 }",
            "queue = 'a', cpu = 3",
            "queue = 'a', nodes = 2, cpu = 2",
            "one job of queue a may have at most 3 CPUs",
        ),
        (
            "class.short.max_time = '1h'",
            "class = 'short', cpu = 1, time = '1h'",
            "class = 'short', cpu = 1, time = '61m'",
            "time limit of at most 1h",
        ),
        (
            "",
            "cpu = 1, constraint = 'ssd'",
            "cpu = 1, constraint = '!ssd'",
            "no node's labels meet",
        ),
        ("queue.a.set_aside = ['node1', 'node2']", a, "cpu = 1", "set aside for other queues"),
        (
            "resources.xsw = 1",
            "cpu = 1, resources = { xsw = 1 }",
            "cpu = 1, resources = { other = 1 }",
            "nor does the policy count it",
        ),
    ] {
        let text = format!(
            "until = '1s'
            nodes = [{{ count = 2, cpu = 32, labels = ['ssd'] }}]
            jobs = [{{ user = 'bob', name = 'allowed', {allowed} }}, {{ user = 'bob', {refused} }}]
            expect = [{{ job = 'allowed', started = '0s' }}]
            [policy]
            {policy}"
        );
        assert_refused(&text, cause);
    }
}

#[test]
fn htcondor_shares_settle_at_the_square_root_of_the_factors() {
    let (shares, _) = simulate(
        "until = '10d'
        nodes = [{ cpu = 90 }]
        policy = { order = 'inverse-usage', reclaim.after = 'never', user.jane.factor = 2000 }
        jobs = [
            { user = 'bob', count = 30000, cpu = 1, runtime = '30m' },
            { user = 'jane', count = 30000, cpu = 1, runtime = '30m' },
        ]",
    );
    for (user, cpus) in [("bob", 52.720779), ("jane", 37.279221)] {
        let real = share(&shares, user).priorities.unwrap().real;
        assert!((real - cpus).abs() < 0.25, "{user}: {real}");
    }
}

#[test]
fn htcondor_soft_quotas_share_what_is_left() {
    for (surplus, demands, expected) in [
        (true, [500, 500, 500, 500], [50, 50, 50, 50]),
        (true, [500, 0, 0, 0], [200, 0, 0, 0]),
        (true, [500, 500, 20, 0], [90, 90, 20, 0]),
        (true, [500, 60, 20, 0], [120, 60, 20, 0]),
        (false, [500, 60, 20, 0], [50, 50, 20, 0]),
    ] {
        let mut text = "until = '1h'\nnodes = [{ count = 200, cpu = 1 }]\n".to_owned();
        for (group, (demand, running)) in demands.into_iter().zip(expected).enumerate() {
            text += &format!("[policy.queue.g{group}]\nguarantee.cpu = 50\nsurplus = {surplus}\n");
            if demand > 0 {
                text += &format!(
                    "[[jobs]]\nuser = 'u'\nqueue = 'g{group}'\ncpu = 1\ncount = {demand}\n"
                );
                text += &format!("[[expect]]\npath = 'g{group}'\nrunning = {running}\n");
            }
        }
        assert_met(&text);
    }
}

#[test]
fn htcondor_retirement_counts_from_the_start_and_includes_the_vacate_time() {
    for (retirement, asked, warned, killed) in
        [(3600, 1000, 3000, 3600), (3600, 5000, 5000, 5600), (0, 1000, 1000, 1600)]
    {
        assert_met(&format!(
            "until = '2h'
            nodes = [{{ cpu = 2 }}]
            policy.reclaim = {{ after = '0s', grace = '600s', min_runtime = '{retirement}s' }}
            jobs = [{{ user = 'bob', count = 2, cpu = 1 }}, {{ user = 'jane', name = 'jane', at = '{asked}s', cpu = 1 }}]
            expect = [
                {{ at = '{}s', evictions = 0 }},
                {{ at = '{warned}s', evictions = 1 }},
                {{ job = 'jane', started = '{killed}s' }},
            ]",
            warned - 1
        ));
    }
}

#[test]
fn a_tenth_reads_a_tenth_at_every_moment() {
    let windows = |decay| format!("windows = {{ length = '12h', count = 4, decay = {decay} }}");
    for fading in
        ["half_life = '24h'".to_owned(), "half_life = '1s'".to_owned(), windows(0.5), windows(1.0)]
    {
        for (base, usage) in [("capacity", "10.000000%"), ("delivered", "100.000000%")] {
            let edges = (1..=10).flat_map(|window| [-1, 0, 1].map(|it| window * 12 * 3600 + it));
            let moments = (1..5 * 24 * 3600).step_by(433).chain(edges);
            let samples = moments
                .map(|at| format!("{{ at = '{at}s', path = 'bob', usage = '{usage}' }},"))
                .join("\n");
            assert_met(&format!(
                "until = '6d'
                policy.history = {{ {fading}, base = '{base}' }}
                nodes = [{{ cpu = 100 }}]
                jobs = [{{ user = 'bob', cpu = 10 }}, {{ user = 'bob', at = '31h', cpu = 30, runtime = '40h' }}]
                events = [{{ at = '31h', nodes = [{{ name = 'lent', cpu = 300 }}] }}, {{ at = '71h', down = 'lent' }}]
                expect = [{samples}]"
            ));
        }
    }
}

#[test]
fn slurm_bills() {
    let sum = "cpu = 1, memory = 0.25, gpu = 2, lic = 1.5";
    let max_tres = format!("{sum}, largest_of = ['cpu', 'memory', 'gpu']");
    let max_tres_gres = format!("{sum}, largest_of = ['cpu', 'memory']");
    for (prices, job, bill) in [
        (sum, "cpu = 1, memory = '60GiB'", 16.0),
        (sum, "cpu = 16, memory = '1GiB'", 16.25),
        (sum, "cpu = 16, memory = '60GiB'", 31.0),
        (&max_tres, "cpu = 1, memory = '60GiB'", 15.0),
        (&max_tres, "cpu = 16, memory = '1GiB'", 16.0),
        (&max_tres, "cpu = 16, memory = '60GiB'", 16.0),
        (sum, "cpu = 1, memory = '8GiB'", 3.0),
        (sum, "cpu = 1, memory = '8GiB', resources = { lic = 1 }", 4.5),
        (&max_tres_gres, "cpu = 1, gpu = 1", 3.0),
        (&max_tres_gres, "cpu = 1, memory = '8GiB', gpu = 1", 4.0),
        // Slurm's "Mem=0.25" is for each MiB.
        ("memory = 256", "cpu = 1, memory = '8GiB'", 2048.0),
    ] {
        assert_met(&format!(
            "until = '1s'
            nodes = [{{ cpu = 64, memory = '256GiB', gpu = 4 }}]
            jobs = [{{ user = 'bob', name = 'job', {job} }}]
            expect = [{{ job = 'job', priority = {bill} }}]
            [policy]
            measure = {{ {prices} }}
            resources.lic = 10
            order = 'priority'
            priority.size.equivalents = 1
            cycle.mode = 'manual'"
        ));
    }
}

/// The figures are those of a fluid model, which jobs of half a percent can only come near.
#[test]
fn history_scales_a_weight_down_by_at_most_four() {
    for (weights, past, until, percent) in [
        ((1, 1), 10, "0s", 50.0),
        ((1, 1), 100, "0s", 33.333333),
        ((1, 1), 100, "1d", 41.94),
        ((1, 1), 100, "7d", 49.98),
        ((2, 1), 0, "7d", 66.67),
        ((1, 9), 100, "0s", 2.702703),
    ] {
        let (shares, _) = simulate(&format!(
            "until = '{until}'
            nodes = [{{ cpu = 200 }}]
            policy.user = {{ bob.weight = {}, jane.weight = {} }}
            events = [{{ at = '0s', usage = {{ who = 'bob', set = '{past}%' }} }}]
            jobs = [
                {{ user = 'bob', count = 50000, cpu = 1, runtime = '30m' }},
                {{ user = 'jane', count = 50000, cpu = 1, runtime = '30m' }},
            ]",
            weights.0, weights.1
        ));
        let held = share(&shares, "bob").held_share * 100.0;
        assert!((held - percent).abs() <= 0.5, "{weights:?} after {until}: {held}");
    }
}
