//! Replays real logs under EASY and under the default policy, and compares them.
//!
//! `APPORTION_DATA=FOLDER cargo bench --bench replay`, and `-- KTH` for only the logs with that name.

#[path = "../tests/traces/mod.rs"]
mod traces;

use std::time::Instant;

use apportion_engine::{OrderBy, Policy};
use apportion_sim::Scenario;

/// As the program has it.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The waits of the median user, of light users, of the mean job and of the longest, in seconds.
fn replay(name: &str, scenario: &Scenario, policy: &Policy) -> [f64; 4] {
    let start = Instant::now();
    let report = apportion_sim::run(scenario, policy, |_| {}).expect("a log has few resources");
    let summary = &report.summary;
    let rate = summary.jobs as f64 / start.elapsed().as_secs_f64();
    let waits =
        [report.median_user_wait(), report.light_user_wait(), summary.mean_wait, summary.max_wait];
    let waits = waits.map(|wait| wait.as_secs_f64());
    println!(
        "  {name}: {rate:.0} jobs/s, waits {waits:.0?}, slowdown {:.2}, {} evictions, {:.2}% lost",
        summary.mean_bounded_slowdown,
        summary.evictions,
        summary.lost_work * 100.0
    );
    waits
}

fn main() {
    if std::env::var_os("APPORTION_DATA").is_none() {
        return println!("skipping the real logs: APPORTION_DATA is not set");
    }
    let named: Vec<_> = std::env::args().skip(1).filter(|it| !it.starts_with("--")).collect();
    let is_wanted = |path: &&str| named.is_empty() || named.iter().any(|it| path.contains(it));
    for path in traces::ALL.iter().map(|log| log.0).filter(is_wanted) {
        let start = Instant::now();
        let scenario = traces::stage(path);
        println!("{path}: read in {:.2?}", start.elapsed());
        let easy = replay("fifo", &scenario, &Policy { order: OrderBy::FIFO, ..Policy::default() });
        let ours = replay("default", &scenario, &Policy::default());
        let [median, light, mean, longest] = std::array::from_fn(|it| ours[it] / easy[it]);
        println!(
            "  over EASY's: median user {median:.2}, light users {light:.3}, mean {mean:.2}, longest {longest:.1}"
        );
    }
}
