//! No input may panic a reader or end a server. Overflow is checked in this build.

mod frames;
mod mutation;
#[path = "../site/mod.rs"]
mod site;

use std::io::Cursor;
use std::path::Path;

use apportion_engine::{Amounts, NodeSpec, Policy};
use apportion_front::{time, values};
use apportion_notation::document::Document;
use apportion_notation::policy::{self, Review};
use apportion_notation::{label, quantity, slurm, usage};
use apportion_sim::{Log, Scenario, Source};

use self::mutation::{for_each_case, mutate};

fn read(path: &str) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

/// Checks that some damaged inputs are still accepted, so that more than the first error is tested.
fn fuzz(samples: &[impl AsRef<[u8]>], cases: u64, is_accepted: impl Fn(&[u8]) -> bool) {
    assert!(samples.iter().all(|it| is_accepted(it.as_ref())), "a sample is refused");
    let mut accepted = 0;
    for_each_case(cases, |random| {
        let input = mutate(samples, random);
        let _shown = ShownOnPanic(&input);
        accepted += u32::from(is_accepted(&input));
    });
    assert!(accepted > 0);
}

struct ShownOnPanic<'a>(&'a [u8]);

impl Drop for ShownOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the input was {:?}", String::from_utf8_lossy(self.0));
        }
    }
}

fn nodes() -> Vec<NodeSpec> {
    let capacity =
        [("cpu", 64_000), ("memory", 1 << 38), ("gpu", 8)].map(|it| (it.0.to_owned(), it.1));
    vec![NodeSpec { name: "node7".to_owned(), capacity: capacity.into(), ..NodeSpec::default() }]
}

#[test]
fn values() {
    let samples = [
        "1h30m",
        "4.5GiB",
        "0.25",
        "1-100:2,200%10",
        "USR1@90",
        "a|b,!rack=3",
        "2030-03-01 08:00",
        "10%",
        "2-03:04:05",
    ];
    fuzz(&samples, 20_000, |bytes| {
        let text = &*String::from_utf8_lossy(bytes);
        let _ = (usage::subject(text), slurm::gpus(text), text.parse::<apportion_trust::Token>());
        let read = [
            quantity::duration(text).map(quantity::show_duration).is_ok(),
            quantity::bytes(text).is_ok(),
            quantity::millicpus(text).is_ok(),
            values::array(text).is_ok(),
            values::warning(text).is_ok(),
            label::constraint(text).is_ok(),
            time::read(text).is_ok(),
            usage::level(text, false).is_ok(),
            slurm::seconds(text).is_some(),
        ];
        read.contains(&true)
    });
}

#[test]
fn policies() {
    let pages = ["policy", "limits", "orders"].map(|it| read(&format!("../../docs/{it}.md")));
    let blocks = pages.iter().flat_map(|it| it.split("```toml\n").skip(1));
    fuzz(&Vec::from_iter(blocks.filter_map(|it| it.split("```").next())), 2000, |bytes| {
        let read = policy::read(&Document::new("input", bytes), &Amounts::new(), &[]);
        read.map_err(|it| it.to_string()).is_ok_and(|it| Review::in_full(&it, &nodes()).is_ok())
    });
}

#[test]
fn scenarios() {
    let names = ["bob-and-jane", "every-kind-of-maximum", "priorities-and-soft-quotas"];
    fuzz(&names.map(|it| read(&format!("../../examples/{it}.toml"))), 1000, |bytes| {
        Scenario::read(&Document::new("input", bytes), &[]).map_err(|it| it.to_string()).is_ok()
    });
}

#[test]
fn logs_and_lists_of_nodes() {
    let samples = ["jobs.txt", "jobs.csv", "jobs.swf", "nodes.txt"]
        .map(|it| read(&format!("tests/samples/{it}")));
    fuzz(&samples, 2000, |bytes| {
        let source = || Source::open("input", Cursor::new(bytes));
        let scenario = source().and_then(|it| Log::read(it, &[])?.into_scenario(Some(nodes())));
        let is_replayed =
            scenario.is_ok_and(|it| apportion_sim::run(&it, &Policy::default(), |_| {}).is_ok());
        is_replayed | source().and_then(apportion_sim::read_nodes).is_ok()
    });
}

#[test]
fn other_schedulers_files() {
    let names = "capacity-scheduler.xml fair-scheduler.xml slurm.conf accounts.cfg shares.txt maui.cfg condor_config quota.json";
    fuzz(
        &Vec::from_iter(names.split(' ').map(|it| read(&format!("tests/samples/{it}")))),
        3000,
        |bytes| {
            apportion_import::import(&[Document::new("input", bytes)])
                .map_err(|it| it.to_string())
                .is_ok()
        },
    );
}
