//! The commands that stay with a job, on real agents.

use std::process::{Command, Stdio};

use apportion_api::NewJob;

use crate::site::{Site, run};
use crate::timing::{job, submit_all, timed};
use crate::{Times, steady, time};

/// With so many jobs waiting, so many kibibytes of output, and a thousandth as many tasks.
pub(crate) fn measure(size: u64) -> Times {
    let mut site = Site::up("--cpus 128 --listen 127.0.0.1:0", "reclaim.after = '1h'");
    site.run("slurm install bin").ok();
    site.join("second", "--cpus 128");
    let host = site.submit("", "sleep 600");
    site.await_state(host, "running");
    let backlog = NewJob { after: vec![host], ..job(&["true"], 2048) };
    submit_all(&site, size, 64, |_| backlog.clone());
    site.write(
        "text",
        "a line of a job's output, which has 64 bytes, as many would have\n"
            .repeat(size as usize * 16),
    );
    let logged = site.submit("", "cat text");
    site.await_state(logged, "succeeded");
    let tasks = size / 1000;
    let times = [
        ("run", "run -- true".to_owned()),
        ("run, with output", "run -- cat text".to_owned()),
        ("run, on two nodes", "run --nodes 2 -- true".to_owned()),
        ("logs", format!("logs {logged}")),
        ("exec", format!("exec {host} -- true")),
        ("exec, with output", format!("exec {host} -- cat text")),
        ("salloc", "salloc true".to_owned()),
        ("srun", "srun true".to_owned()),
        ("srun, with output", "srun cat text".to_owned()),
        ("srun, with tasks", format!("srun --ntasks {tasks} true")),
    ]
    .map(|(what, line)| (what, time(&site, &line)));
    let (token, socket) = (site.run("token create").ok(), site.run("web --socket").ok());
    let call = |path: String, options: &[&str]| {
        let mut curl = Command::new("curl");
        curl.args(["--fail", "--unix-socket", socket.trim(), "--oauth2-bearer", token.trim()]);
        curl.arg(format!("http://localhost/v1/jobs/{path}")).args(options).stdout(Stdio::null());
        steady(|| timed(|| run(&mut curl).ok()))
    };
    let others = [
        ("curl: wait", call(format!("{logged}/wait"), &[])),
        ("curl: log", call(format!("{logged}/log"), &[])),
        ("curl: exec", call(format!("{host}/exec"), &["--data", r#"{"command": ["true"]}"#])),
        // It fails where there are no cgroups, but has then done as much.
        ("doctor", steady(|| timed(|| assert!(site.run("doctor").stdout.contains("cgroups"))))),
        ("requeue", time(&site, &format!("requeue {host}"))),
    ];
    site.run("cancel --all").ok();
    times.into_iter().chain(others).collect()
}
