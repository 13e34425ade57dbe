//! Small files of each format, and what they come to.

mod bad_input;
mod htcondor;
mod maui;
mod mesos;
mod slurm;
#[path = "../support/mod.rs"]
mod support;
mod yarn;

use apportion_engine::{Identity, Policy};
use apportion_import::{Error, Imported, import};
use apportion_notation::document::Document;

fn attempt(files: &[(&str, &str)]) -> Result<Imported, Error> {
    import(
        &files.iter().map(|(name, text)| Document::new(*name, text.as_bytes())).collect::<Vec<_>>(),
    )
}

#[track_caller]
fn imported(text: &str) -> Imported {
    attempt(&[("site", text)]).unwrap()
}

#[track_caller]
fn refused(text: &str, start: &str, cause: &str) {
    let error = attempt(&[("site", text)]).unwrap_err().to_string();
    assert!(error.starts_with(start) && error.contains(cause), "{error}");
}

/// Compares the whole policy with one that is written by hand.
#[track_caller]
fn assert_policy(imported: &Imported, expected: &str) {
    let parse = |text: &str| text.parse::<toml::Table>().unwrap();
    let sorted = |text| serde_json::to_value(parse(text)).unwrap();
    assert_eq!(sorted(&imported.policy), sorted(expected), "{}", imported.policy);
}

/// The setting stands under the heading, and the next reason has these words.
#[track_caller]
fn assert_listed(imported: &Imported, heading: &str, setting: &str, reason: &str) {
    let mut lists = imported.policy.split("\n\n");
    let list = lists.find(|it| it.starts_with(&format!("# {heading}\n"))).unwrap_or_default();
    let entry = list.split("\n#\n").find(|it| it.contains(setting)).unwrap_or_default();
    assert!(entry.replace("\n#    ", "").contains(reason), "{}", imported.policy);
}

/// Whose usage the script sets, and to what, in its order.
fn usage(imported: &Imported) -> Vec<(String, f64)> {
    let lines = imported.usage_script.as_ref().unwrap().lines();
    let commands = lines
        .filter(|it| it.starts_with("apportion usage set "))
        .map(|it| shlex::split(it).unwrap());
    commands
        .map(|words| (words[3].clone(), (words[5].parse::<f64>().unwrap() * 100.0).round() / 100.0))
        .collect()
}

#[track_caller]
fn assert_usage(imported: &Imported, expected: &[(&str, f64)]) {
    let expected: Vec<_> = expected.iter().map(|&(who, cpus)| (who.to_owned(), cpus)).collect();
    assert_eq!(usage(imported), expected);
}

/// The queue of a job, if it is not refused.
fn route(policy: &Policy, user: &str, group: &str, asked: Option<&str>) -> Option<String> {
    let identity = Identity { user: user.to_owned(), groups: vec![group.to_owned()] };
    policy.route(asked, "", &identity, false).ok()
}
