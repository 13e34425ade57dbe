//! `sbatch` and `squeue`, beside Slurm's. Run it with `cargo bench --bench slurm`. For Slurm's
//! figures, set `SLURM_CONF` to an idle cluster that you can throw away, with its commands on the PATH.

#[path = "../tests/site/mod.rs"]
mod site;

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use itertools::Itertools;

use crate::site::{Site, run};

const WAITING: usize = 20_000;
const IN_A_ROUND: usize = 200;
const ROUNDS: usize = 7;
const FILLERS: usize = 4;

fn median(samples: impl Iterator<Item = Duration>) -> Duration {
    samples.sorted().nth(ROUNDS / 2).expect("there is a sample for each round")
}

/// The rounds alternate between the sides, so that both meet the same noise.
fn compare(what: &str, sides: &[(&str, PathBuf)], work: impl Fn(&PathBuf)) {
    let timed = |(_, folder): &(_, PathBuf)| {
        let start = Instant::now();
        work(folder);
        start.elapsed()
    };
    let rounds = (0..ROUNDS).map(|_| sides.iter().map(timed).collect_vec()).collect_vec();
    for (side, (name, _)) in sides.iter().enumerate() {
        println!("{what}, {name}: {:.1?}", median(rounds.iter().map(|it| it[side])));
    }
}

fn main() {
    let site = Site::up("--cpus 4", "");
    site.run("slurm install bin").ok();
    let mut sides = vec![("Apportion", site.work.join("bin"))];
    match std::env::var_os("SLURM_CONF") {
        Some(_) => sides.push(("Slurm", PathBuf::new())),
        None => println!("skipping Slurm: SLURM_CONF is not set"),
    }
    let call = |folder: &PathBuf, name: &str, arguments: &[&str]| {
        let mut command = Command::new(folder.join(name));
        run(command.args(arguments).current_dir(&site.work).env("APPORTION_DIR", &site.state)).ok()
    };
    let submit = |folder: &PathBuf, count: usize| {
        (0..count).for_each(|_| drop(call(folder, "sbatch", &["--hold", "--wrap", "true"])));
    };
    compare(&format!("{IN_A_ROUND} of sbatch in a loop"), &sides, |it| submit(it, IN_A_ROUND));
    for (_, folder) in &sides {
        let each = (WAITING - ROUNDS * IN_A_ROUND) / FILLERS;
        std::thread::scope(|scope| {
            (0..FILLERS).for_each(|_| drop(scope.spawn(|| submit(folder, each))));
        });
    }
    compare(&format!("squeue on {WAITING} waiting jobs"), &sides, |folder| {
        assert_eq!(call(folder, "squeue", &[]).lines().count(), WAITING + 1);
    });
    compare("squeue on one of them", &sides, |folder| {
        assert_eq!(call(folder, "squeue", &["-j", "100"]).lines().count(), 2);
    });
}
