//! Runs every scenario file. Each states its own expectations.

use std::fs;
use std::path::{Path, PathBuf};

use apportion_notation::document::Document;
use apportion_sim::{Job, Report, Scenario};

fn run(scenario: &Scenario) -> Report<'_> {
    apportion_sim::run(scenario, &scenario.policy, |_| {}).unwrap()
}

fn scenario(text: &str) -> Result<Scenario, String> {
    Scenario::read(&Document::new("test.toml", text.as_bytes()), &[]).map_err(|it| it.to_string())
}

fn check_folder(folder: &str) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    let entries = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<PathBuf> = entries.filter(|path| path.is_file()).collect();
    assert!(!files.is_empty());
    let mut failures = Vec::new();
    for file in files {
        let text = fs::read_to_string(&file).unwrap();
        assert!(text.contains("expect"), "{} expects nothing", file.display());
        let scenario = scenario(&text).unwrap_or_else(|it| panic!("{}: {it}", file.display()));
        let report = run(&scenario);
        assert_eq!(report.summary.skipped, 0, "{}: {:?}", file.display(), report.warnings);
        failures.extend(report.unmet.iter().map(|it| format!("{}: {it}", file.display())));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn examples() {
    check_folder("../../examples");
}

#[test]
fn the_documented_example() {
    let text = include_str!("../../../docs/scenarios.md").split("```").nth(1).unwrap();
    let scenario = scenario(text.strip_prefix("toml").unwrap()).unwrap();
    let report = run(&scenario);
    assert!(report.unmet.is_empty() && report.summary.evictions == 50, "{:?}", report.unmet);
}

#[test]
fn sharing() {
    check_folder("tests/scenarios/sharing");
}

#[test]
fn reclaim() {
    check_folder("tests/scenarios/reclaim");
}

#[test]
fn placement() {
    check_folder("tests/scenarios/placement");
}

#[test]
fn history() {
    check_folder("tests/scenarios/history");
}

#[test]
fn mesos() {
    check_folder("tests/scenarios/mesos");
}

#[test]
fn yarn() {
    check_folder("tests/scenarios/yarn");
}

#[test]
fn htcondor() {
    check_folder("tests/scenarios/htcondor");
}

#[test]
fn maui() {
    check_folder("tests/scenarios/maui");
}

#[test]
fn slurm() {
    check_folder("tests/scenarios/slurm");
}

#[test]
fn every_kind_of_expectation_can_fail() {
    let text = r#"
        nodes = [{ cpu = 4 }]
        jobs = [{ user = "bob", name = "job", cpu = 1, runtime = "1h" }]
        expect = [
            { at = "1m", path = "bob", running = 2, held = { cpu = 2 }, due = { cpu = 2 }, usage = "1%" },
            { at = "1m", path = "bbo", running = 0 },
            { job = "job", started = "1s", ended = 0, evictions = 1 },
            { running = 1, evictions = 1 },
        ]"#;
    let unmet = run(&scenario(text).unwrap()).unmet;
    assert_eq!(unmet.len(), 10, "{unmet:#?}");
    assert_eq!(unmet[0], "at 1m, for bob: held should be 2 CPUs, but is 1 CPU");
}

#[test]
fn the_summary_counts_waits_and_lost_work() {
    let text = r#"
        nodes = [{ cpu = 2 }]
        jobs = [
            { user = "bob", count = 2, cpu = 1, runtime = "1000s" },
            { user = "jane", at = "50s", cpu = 1, runtime = "300s" },
            { user = "jane", cpu = 3, runtime = "1s" },
        ]"#;
    let scenario = scenario(text).unwrap();
    let report = run(&scenario);
    // Jane starts at 200 s. Her victim loses those 200 s, and runs from 500 s to 1500 s.
    let summary = &report.summary;
    assert_eq!((summary.jobs, summary.skipped, summary.evictions), (3, 1, 1));
    assert_eq!(summary.max_wait.as_secs(), 500);
    assert_eq!(summary.mean_wait.as_millis(), (500_000 + 150_000) / 3);
    assert_eq!(summary.mean_bounded_slowdown, (1.0 + 1.5 + 1.5) / 3.0);
    assert_eq!(summary.lost_work, 200.0 / 2300.0);
    assert_eq!(summary.utilization, 2500.0 / 3000.0);
    assert!(report.warnings[0].contains("the largest, node1, has 2 CPUs"), "{:?}", report.warnings);
}

#[test]
fn scaling_guarantees_down_is_said() {
    let scenario = scenario(include_str!("scenarios/sharing/guarantees-are-scaled-down.toml"));
    let warnings = run(&scenario.unwrap()).warnings;
    let expected = "guarantees add up to 60 CPUs, but the cluster has 40 CPUs, \
                    so they are scaled down in proportion";
    assert_eq!(warnings, [expected]);
}

#[test]
fn a_queue_that_the_policy_lacks_has_the_defaults_and_is_warned_of() {
    let text = "nodes = [{ cpu = 4 }]
        policy.queue.lab.guarantee = { cpu = 3 }
        jobs = [{ user = 'bob', queue = 'lba', cpu = 1, runtime = '1s' }]";
    let scenario = scenario(text).unwrap();
    let report = run(&scenario);
    assert!(report.summary.jobs == 1 && report.warnings[0].contains("did you mean `lab`?"));
}

#[test]
fn guarantees_that_bar_a_job_or_cannot_hold_are_warned_of() {
    let text = "nodes = [{ cpu = 4 }]
        policy.order = 'fifo'
        policy.queue = { kept = { guarantee = { cpu = 2 }, lend = false }, lent.guarantee = { cpu = 1 } }
        jobs = [{ user = 'bob', cpu = 3, runtime = '1s' }, { user = 'bob', queue = 'kept', cpu = 4, runtime = '1s' }]";
    let scenario = scenario(text).unwrap();
    let report = run(&scenario);
    assert_eq!((report.summary.jobs, report.summary.skipped, report.warnings.len()), (1, 1, 2));
    assert!(report.warnings[0].contains("guarantee of lent holds only"), "{:?}", report.warnings);
    assert!(report.warnings[1].ends_with("do not lend leave 2 CPUs"), "{:?}", report.warnings);
}

#[test]
fn a_small_use_is_recorded_however_often_the_books_are_updated() {
    let usage = |tick: &str| {
        let text = format!(
            r#"until = "1h"
            policy.history.half_life = "7d"
            nodes = [{{ gpu = 1000, cpu = 1000 }}]
            jobs = [
                {{ user = "bob", gpu = 1 }},
                {{ user = "bob", cpu = 0.001, count = 99999, throttle = 1, runtime = "{tick}" }},
            ]"#
        );
        run(&scenario(&text).unwrap()).shares[0].usage
    };
    for tick in ["500ms", "1m", "2h"] {
        assert!((usage(tick) / 0.001 - 1.0).abs() < 1e-6, "{tick}: {}", usage(tick));
    }
}

/// How many one-GPU jobs each user has started in two days, and the utilization.
fn turns(gpus: u32, users: u32, policy: &str) -> (Vec<usize>, f64) {
    let jobs = (0..users)
        .map(|it| format!("{{ user = 'u{it}', count = 9999, gpu = 1, runtime = '1h' }},"));
    let jobs: String = jobs.collect();
    let text =
        format!("until = '2d'\nnodes = [{{ gpu = {gpus} }}]\njobs = [{jobs}]\n[policy]\n{policy}");
    let scenario = scenario(&text).unwrap();
    let report = run(&scenario);
    assert_eq!(report.summary.evictions, 0);
    let mut started = vec![0; users as usize];
    for Job { user, .. } in report.jobs().filter(|job| job.record.start.is_some()) {
        started[user[1..].parse::<usize>().unwrap()] += 1;
    }
    (started, report.summary.utilization)
}

#[test]
fn what_cannot_be_split_is_taken_in_turns() {
    for policy in ["", "history.half_life = 'off'"] {
        for (gpus, users) in [(10, 3), (8, 70)] {
            let (started, utilization) = turns(gpus, users, policy);
            let spread = started.iter().max().unwrap() - started.iter().min().unwrap();
            assert!(spread <= 1 && utilization == 1.0, "{policy}: {started:?}, {utilization}");
        }
    }
}

fn usages(text: &str) -> Vec<f64> {
    let scenario = scenario(text).unwrap();
    let shares = run(&scenario).shares;
    shares.iter().filter(|share| !share.path.contains('/')).map(|share| share.usage).collect()
}

#[test]
fn one_large_job_at_a_time_gets_no_more_than_its_share() {
    let usages = usages(
        "until = '300h'
        nodes = [{ cpu = 64 }]
        jobs = [
            { user = 'bob', count = 900, cpu = 60, runtime = '2h', at = '10m' },
            { user = 'jane', count = 40000, cpu = 1, runtime = '50m' },
        ]",
    );
    assert!(usages.iter().all(|usage| (0.42..0.58).contains(usage)), "{usages:?}");
}

#[test]
fn weights_count_even_with_as_many_users_as_gpus() {
    let others = ["b", "c", "d"]
        .map(|it| format!("{{ user = '{it}', count = 999, gpu = 1, runtime = '67m' }},"));
    let usages = usages(&format!(
        "until = '300h'
        policy.user.a.weight = 9
        nodes = [{{ gpu = 4 }}]
        jobs = [{} {{ user = 'a', count = 9999, gpu = 1, runtime = '1h' }}]",
        others.concat()
    ));
    let expected = [0.75, 1.0 / 12.0, 1.0 / 12.0, 1.0 / 12.0];
    assert!(usages.iter().zip(expected).all(|(usage, it)| (usage - it).abs() < 0.02), "{usages:?}");
}

#[test]
fn a_bad_scenario_is_refused_at_its_place() {
    let nodes = "nodes = [{ cpu = 4 }]\n";
    for (text, cause) in [
        ("jobs = [{ user = 'bob', cpus = 1 }]", "did you mean `cpu`?"),
        ("jobs = [{ user = 'bob', cpu = 1 }]", "`runtime` is missing"),
        ("jobs = [{ cpu = 1, runtime = '1s' }]", "`user` is missing"),
        ("jobs = [{ user = 'bob', cpu = -1, runtime = '1s' }]", "negative"),
        ("jobs = [{ user = 'bob', cpu = 1, runtime = 60 }]", "needs a unit"),
        ("jobs = [{ user = 'bob', cpu = 1, runtime = '1s', count = 9999999999999 }]", "a billion"),
        ("jobs = [{ user = 'a/b', cpu = 1, runtime = '1s' }]", "may not contain '/'"),
        ("[jobs]\nuser = 'bob'", "write [[jobs]]"),
        ("events = [{ at = '1s', cancel = 'job' }]", "no earlier [[jobs]]"),
        ("events = [{ at = '1s' }]", "an event has one of"),
        ("until = '1m'\nexpect = [{ at = '2m', running = 1 }]", "never checked"),
        ("expect = [{ path = 'bob' }]", "expects nothing"),
        ("policy.reclaim.afer = '1m'", "did you mean `after`?"),
    ] {
        let error = scenario(&format!("{nodes}{text}")).unwrap_err();
        assert!(error.contains(cause) && error.contains('^'), "{text}\n{error}");
    }
    assert!(scenario("nodes = [{ count = 100001, cpu = 1 }]").unwrap_err().contains("100000"));
    assert!(scenario("nodes = [{ memory = '1PiB' }]").unwrap_err().contains("at most 64TiB"));
}
