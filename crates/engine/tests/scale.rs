//! Promises that fail only where many thousands of jobs run.

#[path = "../benches/site/mod.rs"]
mod site;

use crate::site::{MIXED, Site, Size};

#[test]
fn one_cycle_takes_back_half_of_a_large_fragmented_cluster() {
    let mut site = Site::busy(MIXED, Size { nodes: 1500, users: 300, waiting: 60_000 });
    site.add_newcomer();
    site.cycle();
    site.finish_evicted();
    let shares = site.engine.shares(site.now);
    let newcomer = shares.iter().find(|it| it.path == "new").unwrap();
    assert!(newcomer.due_share > 0.45, "{newcomer:?}");
    assert!(newcomer.held_share > newcomer.due_share * 0.95, "{newcomer:?}");
}
