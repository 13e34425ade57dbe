//! The commands that stay with a job, on a real agent.

use apportion_api::NewJob;

use crate::site::Site;
use crate::timing::{job, submit_all};
use crate::{Times, time};

/// With so many jobs waiting, so many kibibytes of output, and a thousandth as many tasks.
pub(crate) fn measure(size: u64) -> Times {
    let site = Site::up("--cpus 128", "reclaim.after = '1h'");
    site.run("slurm install bin").ok();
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
        ("logs", format!("logs {logged}")),
        ("exec", format!("exec {host} -- true")),
        ("exec, with output", format!("exec {host} -- cat text")),
        ("salloc", "salloc true".to_owned()),
        ("srun", "srun true".to_owned()),
        ("srun, with output", "srun cat text".to_owned()),
        ("srun, with tasks", format!("srun --ntasks {tasks} true")),
    ]
    .map(|(what, line)| (what, time(&site, &line)));
    site.run("cancel --all").ok();
    times.into()
}
