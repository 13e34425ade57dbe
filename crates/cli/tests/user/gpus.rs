//! GPUs that are detected, left unused, or used by something else, through a stand-in library.

use serde_json::json;

use crate::site::{Site, UNTIL_GO, eventually, run};

fn site_with_gpus(options: &str) -> Site {
    let mut site = Site::new();
    site.compile("libnvidia-ml.so.1", include_str!("nvml.c"));
    site.write("policy.toml", "reclaim = { after = '0s', grace = '1s' }");
    start(&mut site, &format!("up --policy policy.toml --cpus 12 {options}"));
    site
}

fn start(site: &mut Site, line: &str) {
    let mut command = site.command(line);
    command.env("LD_LIBRARY_PATH", &site.work).env("STAND_IN", &site.work);
    site.start_as(line, command);
    site.await_server();
}

fn only_node(site: &Site) -> serde_json::Value {
    site.run("nodes --json").json()[0].clone()
}

#[test]
fn gpus_are_detected_and_chosen_by_model() {
    let site = site_with_gpus("");
    assert!(only_node(&site)["capacity"]["gpu"] == 3 && only_node(&site)["gpu_model"] == "t4");
    let visible =
        |options| run(&mut site.shell("run", options, "echo \"[$CUDA_VISIBLE_DEVICES]\"")).ok();
    assert_eq!(visible("--gpus 2 --gpu-model t4"), "[GPU-a,GPU-b]\n");
    assert_eq!(visible(""), "[]\n");
    site.run("run --gpus 1 --gpu-model a100 -- true").refused("a100");
}

#[test]
fn a_job_that_leaves_its_gpu_unused_is_shown_warned_and_evicted_first() {
    let site = site_with_gpus("--check-every 100ms --gpu-idle-after 1s");
    ["busy-1", "busy-2"].into_iter().for_each(|name| site.write(name, ""));
    // It is the oldest, so it has the most to lose, and would otherwise go last.
    let jobs: Vec<_> = (0..3).map(|_| site.submit("--as bob --gpus 1", UNTIL_GO)).collect();
    eventually("it was shown", || site.reason(jobs[0]) == "leaves 1 GPU unused");
    assert_eq!(only_node(&site)["unused_gpus"], json!([0]));
    eventually("its owner was warned", || {
        site.read("apportion-1.out").contains("has left 1 GPU unused for 1s")
    });

    let claimant = site.submit("--as jane --gpus 1", UNTIL_GO);
    site.await_state(claimant, "running");
    let states: Vec<_> = jobs.iter().map(|&job| site.job(job)["state"].clone()).collect();
    assert_eq!(states, ["pending", "running", "running"]);
}

#[test]
fn a_gpu_that_is_lost_or_used_outside_any_job_is_withheld_until_it_is_well() {
    // So slowly that only the look which follows a job can find what it left behind in time.
    let site = site_with_gpus("");
    let left = format!("echo {} > process-$APPORTION_GPUS", std::process::id());
    run(&mut site.shell("run", "--gpus 1", &left)).ok();
    let node = only_node(&site);
    assert!(node["withheld_gpus"] == json!([0]) && node["state"] == "up", "{node}");
    assert!(
        node["reason"]
            .as_str()
            .unwrap()
            .contains(&format!("process {} (user-", std::process::id())),
        "{node}"
    );
    assert_eq!(
        run(&mut site.shell("run", "--gpus 2", "echo $APPORTION_GPUS; touch lost-2")).ok(),
        "1,2\n"
    );
    assert_eq!(only_node(&site)["withheld_gpus"], json!([0, 2]));

    let whole = site.submit("--gpus 3", "true");
    assert_eq!(site.job(whole)["state"], "pending");
    ["process-0", "lost-2"]
        .into_iter()
        .for_each(|name| std::fs::remove_file(site.work.join(name)).unwrap());
    site.await_state(whole, "succeeded");
}

#[test]
fn a_gpu_that_is_lost_at_the_start_keeps_its_number() {
    let mut site = site_with_gpus("");
    site.write("lost-0", "");
    let line = site.stop("up", nix::sys::signal::Signal::SIGTERM);
    start(&mut site, &line);
    let gpus =
        run(&mut site.shell("run", "--gpus 2", "echo $APPORTION_GPUS $CUDA_VISIBLE_DEVICES"));
    assert_eq!(gpus.ok(), "1,2 GPU-b,GPU-c\n");
    assert_eq!(only_node(&site)["withheld_gpus"], json!([0]));
}
