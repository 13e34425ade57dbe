//! The engine on one core: 10,000 nodes, 1,000 users and a million waiting jobs, with history and
//! reclaim on. Run it with `cargo bench --bench cluster`, and `-- plain`, `-- mixed` or `-- awkward`
//! for one part. With `-- orders` it compares each built-in order, with limits on, with the default policy.
//!
//! Each rate is of the whole loop: exits, new submissions and cycles, and this driver too.

mod site;

use std::time::{Duration, Instant};

use apportion_engine::OrderBy;

use crate::site::{FULL, MIXED, PLAIN, SHAPES, Site, Size, Workload};

const PLACEMENTS: u64 = 300_000;
const SECOND: Duration = Duration::from_secs(1);
const SECONDS_OF_RECLAIM: u32 = 60;
const IDLE_CYCLES: u32 = 1000;

fn measure(site: &mut Site, label: &str, work: impl FnOnce(&mut Site)) -> f64 {
    let (start, before) = (Instant::now(), (site.placements, site.evictions));
    work(site);
    let (placed, evicted) = (site.placements - before.0, site.evictions - before.1);
    let rate = placed as f64 / start.elapsed().as_secs_f64();
    println!("  {label:<36}{rate:>8.0} placements/s  ({placed} placed, {evicted} evicted)");
    rate
}

/// The two rates of turnover.
fn run(workload: Workload, order: Option<OrderBy>) -> [f64; 2] {
    let policy = order.map_or("the default policy".to_owned(), |it| format!("{it:?} with limits"));
    println!("{}, under {policy}: {}", workload.name, workload.description);
    let site = &mut Site::new(workload, FULL, order);
    site.add_jobs(FULL.waiting);
    measure(site, "filling the empty cluster", Site::cycle);
    site.add_jobs(site.placements as usize);
    measure(site, "turnover, while it settles", |it| it.play(PLACEMENTS, SECOND));
    let rates = [
        measure(site, "turnover, a cycle each second", |it| it.play(PLACEMENTS, SECOND)),
        measure(site, "turnover, a cycle for each exit", |it| {
            it.play(PLACEMENTS / 3, Duration::ZERO)
        }),
    ];
    if order.is_none() {
        cycle_in_vain(site);
        reclaim_half(site);
    }
    rates
}

fn cycle_in_vain(site: &mut Site) {
    let start = Instant::now();
    site.cycle_in_vain(IDLE_CYCLES);
    println!("  a cycle in which nothing can start: {:.1?}", start.elapsed() / IDLE_CYCLES);
}

/// No job ends meanwhile.
fn reclaim_half(site: &mut Site) {
    site.add_newcomer();
    let (start, before, mut longest) = (Instant::now(), site.evictions, Duration::ZERO);
    for _ in 0..SECONDS_OF_RECLAIM {
        let cycle = Instant::now();
        site.cycle();
        (longest, site.now) = (longest.max(cycle.elapsed()), site.now + SECOND);
    }
    let (time, evicted) = (start.elapsed(), site.evictions - before);
    site.finish_evicted();
    let shares = site.engine.shares(site.now);
    let newcomer = shares.iter().find(|it| it.path == "new").expect("it has jobs");
    let [held, due] = [newcomer.held_share, newcomer.due_share].map(|it| it * 100.0);
    println!("  a newcomer who is due {due:.1}% gets {held:.1}%, by {evicted} evictions");
    println!("  that minute's cycles take {time:.2?}, and the longest {longest:.2?}");
}

/// Odd sites, each at a tenth of its size and at its size, where the rate should be much the same.
fn awkward() {
    for (label, workload, size) in [
        ("the mixed site", MIXED, FULL),
        ("10,000 users", MIXED, Size { users: 10_000, ..FULL }),
        ("a tree 20 deep", Workload { depth: 17, ..MIXED }, FULL),
        (SHAPES.description, SHAPES, Size { waiting: 100_000, ..FULL }),
    ] {
        println!("{label}");
        let tenth =
            Size { nodes: size.nodes / 10, users: size.users / 10, waiting: size.waiting / 10 };
        for size in [tenth, size] {
            let label = format!("{} nodes", size.nodes);
            measure(&mut Site::busy(workload, size), &label, |it| {
                it.play(2 * size.nodes as u64, SECOND)
            });
        }
    }
}

fn main() {
    let is_named = |name: &str| std::env::args().any(|argument| argument == name);
    let any_site = !is_named(PLAIN.name) && !is_named(MIXED.name) && !is_named("awkward");
    for workload in [PLAIN, MIXED].into_iter().filter(|it| any_site || is_named(it.name)) {
        let default = run(workload, None);
        for order in
            OrderBy::BUILT_IN.into_iter().filter(|it| is_named("orders") || is_named(it.name()))
        {
            let rates = run(workload, Some(order));
            println!(
                "  time against the default: {:.2} and {:.2}",
                default[0] / rates[0],
                default[1] / rates[1]
            );
        }
    }
    if is_named("awkward") || (any_site && !is_named("orders")) {
        awkward();
    }
}
