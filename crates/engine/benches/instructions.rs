//! Counts the instructions of the engine's hot paths under Valgrind, and fails if one has grown.
//! Unlike a time, a count is the same on a busy machine. Run it with `cargo bench --bench instructions`.

mod site;

use std::process::{Command, ExitCode};
use std::time::Duration;

use crate::site::{MIXED, PLAIN, SHAPES, Site, Size, Workload};

const SIZE: Size = Size { nodes: 100, users: 20, waiting: 4000 };
/// For another compiler or C library. A count that falls by more should be lowered here.
const ALLOWANCE: f64 = 1.1;

struct Path {
    name: &'static str,
    workload: Workload,
    millions: f64,
    work: fn(&mut Site),
}

const fn path(name: &'static str, workload: Workload, millions: f64, work: fn(&mut Site)) -> Path {
    Path { name, workload, millions, work }
}

const PATHS: [Path; 6] = [
    path("submission", MIXED, 35.2, |site| site.add_jobs(10_000)),
    path("plain turnover", PLAIN, 64.8, |site| site.play(500, Duration::from_secs(1))),
    path("mixed turnover", MIXED, 320.2, |site| site.play(500, Duration::from_secs(1))),
    path("many shapes", SHAPES, 1597.2, |site| site.play(100, Duration::from_secs(1))),
    path("cycles in vain", MIXED, 25.1, |site| site.cycle_in_vain(20)),
    path("reclaim", MIXED, 45.7, |site| {
        site.add_newcomer();
        site.cycle();
    }),
];

/// Valgrind is told this name.
#[inline(never)]
fn counted(path: &Path, site: &mut Site) {
    (path.work)(std::hint::black_box(&mut *site));
    std::hint::black_box(site);
}

fn count(path: &Path) -> f64 {
    let output = Command::new("valgrind")
        .args([
            "--tool=callgrind",
            "--callgrind-out-file=/dev/null",
            "--toggle-collect=instructions::counted",
        ])
        .arg(std::env::current_exe().expect("this program has a path"))
        .arg(path.name)
        .output()
        .expect("this needs valgrind");
    let said = String::from_utf8_lossy(&output.stderr);
    let count = said.lines().find_map(|it| it.split_once("Collected : ")?.1.parse::<f64>().ok());
    count.filter(|&it| it > 0.0 && output.status.success()).unwrap_or_else(|| panic!("{said}"))
        / 1e6
}

fn main() -> ExitCode {
    let named = std::env::args().nth(1).and_then(|name| PATHS.iter().find(|it| it.name == name));
    if let Some(path) = named {
        counted(path, &mut Site::busy(path.workload, SIZE));
        return ExitCode::SUCCESS;
    }
    let has_grown = |path: &&Path| {
        let millions = count(path);
        println!("{}: {millions:.1} million instructions, against {:.1}", path.name, path.millions);
        millions > path.millions * ALLOWANCE
    };
    if PATHS.iter().filter(has_grown).count() > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
