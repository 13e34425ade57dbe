//! Replays each log that is named, under EASY and under the default policy, and compares them.
//!
//! `cargo bench --bench replay -- LOG...`

use std::fs::File;
use std::time::Instant;

use apportion_engine::{OrderBy, Policy};
use apportion_sim::{Log, Scenario, Source};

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

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for path in std::env::args().skip(1).filter(|argument| !argument.starts_with("--")) {
        let start = Instant::now();
        let log = Log::read(Source::open(&path, File::open(&path)?)?, &[])?;
        let scenario = log.into_scenario(None)?;
        println!("{path}: read in {:.2?}", start.elapsed());
        let easy = replay("fifo", &scenario, &Policy { order: OrderBy::FIFO, ..Policy::default() });
        let ours = replay("default", &scenario, &Policy::default());
        let [median, light, mean, longest] = std::array::from_fn(|it| ours[it] / easy[it]);
        println!(
            "  over EASY's: median user {median:.2}, light users {light:.3}, mean {mean:.2}, longest {longest:.1}"
        );
    }
    Ok(())
}
