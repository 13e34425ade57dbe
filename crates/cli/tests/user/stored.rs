//! What each release stored opens whole. `tests/stored/make` writes those folders.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::site::{Site, eventually, run};

/// A later version may add fields, and rows after the last.
fn assert_has(now: &Value, then: &Value, place: &str) {
    match then {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, it)| assert_has(&now[key], it, &format!("{place}.{key}")))
        }
        Value::Array(items) => items
            .iter()
            .enumerate()
            .for_each(|(index, it)| assert_has(&now[index], it, &format!("{place}[{index}]"))),
        // It fades, though slowly.
        _ if place.ends_with(".usage") => {
            assert!((now.as_f64().unwrap() - then.as_f64().unwrap()).abs() < 0.05, "{place}: {now}")
        }
        Value::Number(number) => assert_eq!(now.as_f64(), number.as_f64(), "{place}"),
        _ => assert_eq!(now, then, "{place}"),
    }
}

#[test]
fn the_state_of_each_release_opens_whole() {
    let stored =
        std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored")).unwrap();
    let releases = Vec::from_iter(stored.map(|it| it.unwrap().path()).filter(|it| it.is_dir()));
    assert!(!releases.is_empty());
    for release in releases {
        let mut site = Site::new();
        run(Command::new("cp").arg("-r").arg(release.join("state")).arg(&site.state)).ok();
        run(Command::new("chmod").args(["-R", "go-w"]).arg(&site.state)).ok();
        site.start("up");
        site.await_server();
        eventually("the keeper reported what it had", || site.jobs("--state running").is_empty());
        let printed: Value =
            serde_json::from_slice(&std::fs::read(release.join("printed.json")).unwrap()).unwrap();
        for (line, then) in printed.as_object().unwrap() {
            assert_has(&site.run(&format!("{line} --json")).json(), then, line);
        }
    }
}
