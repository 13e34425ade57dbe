//! What the policies make of real logs.

mod traces;

use apportion_engine::{OrderBy, Policy};
use apportion_sim::Summary;

use crate::traces::stage;

fn fifo() -> Policy {
    Policy { order: OrderBy::FIFO, ..Policy::default() }
}

fn easy(name: &str) -> Summary {
    apportion_sim::run(&stage(name), &fifo(), |_| {}).unwrap().summary
}

/// The figures are those of pyss, from Gaussier, Glesser, Reis and Trystram (SC'15).
#[test]
#[ignore = "needs real logs"]
fn first_come_first_served_gives_the_published_figures_of_easy() {
    for (name, jobs, wait, slowdown, tolerance) in [
        ("swf/KTH-SP2-1996.swf", 28_481, 6836.87, 92.5765, 0.01),
        ("easy-reference/CTC-SP2.easy.swf.gz", 77_199, 14_272.6, 49.5713, 0.04),
        ("easy-reference/SDSC-BLUE.easy.swf.gz", 232_542, 7690.84, 36.5234, 0.04),
    ] {
        let it = easy(name);
        let errors = [it.mean_wait.as_secs_f64() / wait, it.mean_bounded_slowdown / slowdown];
        assert!(it.jobs == jobs && errors.iter().all(|it| (it - 1.0).abs() < tolerance), "{it:?}");
    }
}

#[test]
#[ignore = "needs real logs"]
fn the_default_policy_serves_most_users_far_sooner_than_easy_and_at_a_bounded_cost() {
    for name in [
        "swf/KTH-SP2-1996.swf",
        "easy-reference/CTC-SP2.easy.swf.gz",
        "easy-reference/SDSC-BLUE.easy.swf.gz",
        "swf/RICC-2010-2.swf.gz",
    ] {
        let scenario = stage(name);
        let [easy, ours] = [fifo(), Policy::default()]
            .map(|it| apportion_sim::run(&scenario, &it, |_| {}).unwrap());
        assert!(ours.median_user_wait() * 3 <= easy.median_user_wait(), "{name}");
        assert!(ours.light_user_wait() * 10 <= easy.light_user_wait(), "{name}");
        let (easy, ours) = (easy.summary, ours.summary);
        assert!(ours.lost_work < 0.02, "{name}: {ours:?}");
        assert!(ours.mean_wait <= easy.mean_wait.mul_f64(1.25), "{name}: {ours:?}");
        assert!(ours.max_wait <= easy.max_wait * 3, "{name}: {ours:?}");
    }
}

#[test]
#[ignore = "needs real logs"]
fn every_job_of_every_log_is_replayed_or_counted() {
    for (name, jobs) in [
        ("swf/CEA-Curie-2011-sample.swf", 29_998),
        ("swf/HPC2N-2002-cut.swf", 3170),
        ("swf/NASA-iPSC-1993-3.1-cln.swf.gz", 18_239),
        ("swf-dialect/CERIT-wagap-2013.swf", 17_900),
        ("sacct/ubccr-all-columns-2110.log", 5),
        ("sacct/xdmod-phillips.log", 4285),
        ("gpu/openb_pod_list_default.csv", 8152),
    ] {
        let it = easy(name);
        assert_eq!((it.jobs + it.skipped, it.waiting), (jobs, 0), "{name}");
        assert!(it.skipped <= jobs / 8, "{name}: {it:?}");
    }
}
