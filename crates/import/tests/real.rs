//! Real sites' files, from the folder that `APPORTION_DATA` names. Run with `-- --ignored`.

mod support;

use std::fs;
use std::path::{Path, PathBuf};

use apportion_import::{Error, Imported, import};
use apportion_notation::document::Document;
use serde_json::Value;

use self::support::{limits, read, sizes};

fn configs() -> PathBuf {
    PathBuf::from(std::env::var_os("APPORTION_DATA").expect("APPORTION_DATA is set"))
        .join("configs")
}

fn imported(paths: &[&str]) -> Result<Imported, Error> {
    let document = |path: &&str| Document::new(*path, &fs::read(configs().join(path)).unwrap());
    import(&paths.iter().map(document).collect::<Vec<_>>())
}

fn files(folder: &str) -> Vec<String> {
    let paths = fs::read_dir(configs().join(folder)).unwrap().map(|it| it.unwrap().path());
    let name =
        |path: PathBuf| Path::new(folder).join(path.file_name().unwrap()).display().to_string();
    let names: Vec<_> = paths.filter(|it| it.is_file()).map(name).collect();
    assert!(!names.is_empty(), "{folder} is empty");
    names
}

#[test]
#[ignore = "needs APPORTION_DATA"]
fn every_well_formed_file_imports_and_checks() {
    let folders = [
        "htcondor",
        "maui",
        "mesos",
        "slurm",
        "yarn-capacity",
        "yarn-capacity/rewrapped",
        "yarn-fair",
    ];
    for path in folders.into_iter().flat_map(files) {
        if !path.ends_with(".expected.json") && !path.contains("invalid") {
            let imported = imported(&[&path]).unwrap_or_else(|error| panic!("{error}"));
            assert_ne!(read(&imported.policy), Default::default(), "{path}");
            assert!(imported.tally.carried > 0, "{path}");
        }
    }
}

#[test]
#[ignore = "needs APPORTION_DATA"]
fn a_malformed_file_and_those_of_another_scheduler_are_refused() {
    let error = imported(&["yarn-fair/hadoop-fs2cs-invalid.xml"]).unwrap_err().to_string();
    assert!(error.contains("invalid.xml:20: this is not well-formed XML: </queue>"), "{error}");
    for path in files("yunikorn") {
        assert!(imported(&[&path]).unwrap_err().to_string().contains("is not a file of"), "{path}");
    }
}

#[test]
#[ignore = "needs APPORTION_DATA"]
fn guarantees_are_those_that_yarn_reports() {
    for mode in ["absolute", "weight"] {
        let stem = format!("yarn-capacity/rewrapped/hadoop-{mode}-mode");
        let answer = fs::read(configs().join(format!("{stem}.expected.json"))).unwrap();
        let answer: Value = serde_json::from_slice(&answer).unwrap();
        let least = |queue: &Value| {
            let least =
                &queue["capacities"]["queueCapacitiesByPartition"][0]["effectiveMinResource"];
            (least["vCores"].as_u64().unwrap(), least["memory"].as_u64().unwrap())
        };
        let root = &answer["scheduler"]["schedulerInfo"];
        let policy = read(&imported(&[&format!("{stem}.xml")]).unwrap().policy);
        let mut ours = limits(&policy, least(root).0, least(root).1 >> 10).queues;
        let mut parents = vec![root];
        while let Some(parent) = parents.pop() {
            for queue in parent["queues"]["queue"].as_array().into_iter().flatten() {
                let path = queue["queuePath"].as_str().unwrap()["root.".len()..].replace('.', "/");
                assert_eq!(
                    sizes(&ours.remove(&path).unwrap().guarantee),
                    least(queue),
                    "{mode} {path}"
                );
                parents.push(queue);
            }
        }
        assert!(ours.is_empty(), "{ours:?}");
    }
}

#[test]
#[ignore = "needs APPORTION_DATA"]
fn a_capacity_vector_comes_to_the_figures_in_the_manual() {
    let policy =
        read(&imported(&["yarn-capacity/rewrapped/docs-capacity-vector.xml"]).unwrap().policy);
    let cpus: Vec<_> =
        limits(&policy, 32, 32).queues.values().map(|it| sizes(&it.guarantee).0).collect();
    assert_eq!(cpus, [4, 16, 2, 2, 12, 12]);
}

#[test]
#[ignore = "needs APPORTION_DATA"]
fn the_minimums_and_maximums_that_the_converter_drops_are_kept() {
    let policy = read(&imported(&["yarn-fair/fs2cs-input-users2.xml"]).unwrap().policy);
    let queues = limits(&policy, 100, 1000).queues;
    assert_eq!(sizes(&queues["root"].max), (75, 750 << 10));
    assert_eq!(sizes(&queues["root/users2/eric"].max), (30, 550 << 10));
    assert_eq!(sizes(&queues["root/users2/dave"].max), (8, 20480));
    assert_eq!(sizes(&queues["root/users2/dave"].guarantee), (2, 8192));
}
