//! Bad input gets a clear error, and changes nothing.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;

use crate::site::{Site, UNTIL_GO};

#[test]
fn a_bad_policy_is_refused_at_its_place_and_the_old_one_stays() {
    let good = "[queue.lab]\nweight = 2\nmax = '50% of cluster'\n";
    let site = Site::up("--cpus 8 --memory 8GiB", good);
    let running = site.submit("--queue lab", UNTIL_GO);
    site.write("typo.toml", "[queue.lab]\n\nwieght = 3\n");
    site.write("half.toml", &good[..good.len() - 9]);
    site.write("bare.toml", format!("{good}[queue.'lab/sub']\nmax = {{ cpu = '50%' }}\n"));
    for verb in ["check", "apply"] {
        let error = site.run(&format!("policy {verb} typo.toml")).refused("did you mean `weight`?");
        assert!(
            error.contains("typo.toml:3:1") && error.contains("3 | wieght = 3\n  | ^^^^^^"),
            "{error}"
        );
        let error = site.run(&format!("policy {verb} half.toml")).refused("is it complete?");
        assert!(error.contains("half.toml:3:") && error.contains('^'), "{error}");
        let error =
            site.run(&format!("policy {verb} bare.toml")).refused(r#""50% of parent" is 2 CPUs"#);
        assert!(error.contains(r#""50% of cluster" is 4 CPUs"#), "{error}");
        site.run(&format!("policy {verb} /dev/zero")).refused("larger than 16MiB");
    }
    assert_eq!(site.run("policy show").ok(), good);
    assert_eq!(site.job(running)["state"], "running");
}

#[test]
fn a_job_that_could_never_run_is_refused() {
    let site = Site::up("--cpus 4 --memory 8GiB --gpus 8", "");
    for (options, cause) in [
        ("--cpus 5", "has 4 CPUs"),
        ("--gpus 9", "8 GPUs"),
        ("--memory 9GiB", "8GiB of memory"),
        ("--cpus 0", "more than 0"),
        ("--cpus -1", "negative"),
        ("--cpus NaN", "not a number"),
        ("--cpus 99999999999999999999999", "more than a billion"),
        ("--cpus 1000000000 --nodes 4294967295", "the largest"),
        ("--memory 18446744073709551616", "more than 1EiB"),
        ("--memory 4096", "needs a unit"),
        ("--memory 1B", "at least 1MiB"),
        ("--nodes 0", "at least 1 node"),
        ("--nodes 99999999999", "invalid value"),
        ("--time 0", "more than 0"),
        ("--time 90", "needs a unit"),
        ("--time 99999999999999999999d", "not a duration"),
        ("--priority 99999999999", "invalid value"),
        ("--array 0-4294967295", "at most 10000000 tasks"),
        ("--array 1-9%0", "at least 1"),
        ("--array 9-1", "must rise"),
        ("--after 12345", "cannot run after job 12345: there is no such job"),
        ("--after 18446744073709551615", "no such job"),
        ("--queue nowhere", "there is no queue `nowhere`"),
        ("--resource fpga=1", "no node has the resource `fpga`"),
        ("--signal NOPE", "there is no signal"),
        ("--app a/b", "may not contain '/'"),
        ("--as ''", "is empty"),
    ] {
        site.run(&format!("submit {options} -- true")).refused(cause);
    }
    assert!(site.jobs("--all").is_empty());
    assert_eq!(site.submit("--hold", "true"), 1);
    for verb in ["show", "logs", "wait", "cancel 1", "hold", "release 1", "jobs"] {
        site.run(&format!("{verb} 77")).refused("there is no job 77");
    }
    assert_eq!(site.reason(1), "held");
}

#[test]
fn a_second_up_leaves_the_first_alone() {
    let site = Site::up("--cpus 2", "");
    let running = site.submit("", UNTIL_GO);
    site.write("other.toml", "[queue.other]");
    site.run("up --cpus 9 --policy other.toml").refused("a server is already running in");
    site.run("agent").refused("another agent is already running in");
    assert_eq!(site.job(running)["state"], "running");
    let policy = site.run("policy show --json").json();
    assert!(policy["capacity"]["cpu"] == 2 && policy["queues"].as_array().unwrap().is_empty());
}

#[test]
fn up_refuses_bad_settings_before_it_makes_anything() {
    let site = Site::new();
    site.write("typo.toml", "mesure = 'memory'");
    site.run("up --policy typo.toml").refused("did you mean `measure`?");
    site.run("up --cpus 0").refused("needs some CPUs");
    site.run("up --memory 1PiB").refused("at most 64TiB");
    site.run("jobs").refused("start one with `apportion up`");
    assert!(!site.state.exists());

    fs::create_dir(&site.state).unwrap();
    fs::set_permissions(&site.state, fs::Permissions::from_mode(0o777)).unwrap();
    site.run("up").refused("other users can write to it");
}

#[test]
fn a_store_that_cannot_be_understood_is_left_as_it_is() {
    let mut site = Site::up("--cpus 1", "");
    site.stop("up", Signal::SIGTERM);
    let database = site.state.join("state.db");
    let mut newer = fs::read(&database).unwrap();
    // SQLite's header has the format's number here.
    newer[60..64].copy_from_slice(&99_u32.to_be_bytes());
    for (bytes, cause) in [(newer, "has format 99"), (vec![b'x'; 8192], "not a database")] {
        fs::write(&database, &bytes).unwrap();
        site.run("up").refused(cause);
        assert!(fs::read(&database).unwrap() == bytes);
    }
}

#[test]
fn a_garbled_or_oversized_message_ends_only_its_own_connection() {
    let site = Site::up("--cpus 1", "");
    for bytes in [&b"\xff\xff\xff\xff"[..], b"\0\0\0\x03abc", b"GET / HTTP/1.1\r\n\r\n"] {
        let mut stream = apportion_api::folder::connect(&site.state).unwrap();
        stream.write_all(bytes).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap_or(0), 0);
    }
    assert_eq!(site.run("run -- echo still here").ok(), "still here\n");
}

#[test]
fn each_commands_help_starts_as_it_is_listed() {
    let site = Site::new();
    let listing = site.run("--help").ok();
    let commands = listing.lines().skip_while(|it| *it != "Commands:").skip(1);
    let commands = commands.take_while(|it| !it.trim_start().starts_with("help "));
    let commands: Vec<_> =
        commands.filter_map(|it| it.strip_prefix("  ")?.split_once(' ')).collect();
    assert!(commands.len() > 30, "{listing}");
    for (name, headline) in commands.into_iter().filter(|it| !it.0.is_empty()) {
        assert!(site.run(&format!("{name} --help")).ok().starts_with(headline.trim()), "{name}");
    }
}

#[test]
fn a_request_that_the_server_does_not_know_is_refused_in_words() {
    use apportion_api::{Failure, Hello, Response, Role, folder, frame};

    let site = Site::up("", "");
    let mut stream = folder::connect(&site.state).unwrap();
    frame::write(&mut stream, &Hello::from(Role::Client)).unwrap();
    frame::write(&mut stream, &"Novel").unwrap();
    let refusal = frame::read::<Result<Response, Failure>>(&mut stream).unwrap().unwrap_err();
    assert!(refusal.to_string().contains("another release"), "{refusal}");
}
