//! You are who the kernel says you are.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::process::Command;

use apportion_api::{Client, ClientError, Failure, Request};
use nix::sys::signal::Signal;

use crate::site::{Ran, Site, UNTIL_GO, eventually, run};
use crate::{BOB, JANE, PHYSICS, mount_empty, site_with_accounts};

/// Runs the binary as a user who has logged in, and so has their groups.
pub(crate) fn command_as(site: &Site, user: &str, line: &str) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--reuid", user, "--regid", user, "--init-groups"]).arg(&site.binary);
    command
        .args(shlex::split(line).unwrap())
        .current_dir(&site.work)
        .env("APPORTION_DIR", &site.state);
    command
}

pub(crate) fn run_as(site: &Site, user: &str, line: &str) -> Ran {
    run(&mut command_as(site, user, line))
}

fn shared_machine(policy: &str) -> Site {
    let mut site = site_with_accounts();
    site.start_up("--cpus 4", policy);
    site
}

#[test]
fn a_job_runs_as_its_submitter_whatever_the_client_says() {
    let site = shared_machine("");
    let mut command = command_as(
        &site,
        "jane",
        "run -- sh -c 'id -un; id -Gn; grep CapEff /proc/self/status; ls /proc/self/fd'",
    );
    let output = run(command.env("USER", "root").env("LOGNAME", "root")).ok();
    assert_eq!(output, "jane\njane physics\nCapEff:\t0000000000000000\n0\n1\n2\n3\n");
    assert_eq!(site.job(1)["user"], "jane");
    assert_eq!(fs::metadata(site.work.join("apportion-1.out")).unwrap().uid(), JANE);
}

#[test]
fn neither_user_can_control_or_see_inside_the_others_job() {
    let site = shared_machine("");
    for (owner, other) in [("bob", "jane"), ("jane", "bob")] {
        site.write("secret.sh", format!("#!/bin/sh\necho secret output; {UNTIL_GO}\n"));
        let submit = |line| run(command_as(&site, owner, line).env("TOKEN", "secret token")).id();
        let (running, failed) =
            (submit("submit secret.sh secret-argument"), submit("submit -- /secret/program"));
        let held = submit("submit --hold --array 1-2 -- secret-program");
        site.ended(failed);
        site.await_line(&format!("apportion-{running}.out"));
        let own = run_as(&site, other, "submit --hold -- true").id();

        for id in [running, held, held + 1] {
            for verb in ["cancel", "hold", "release", "logs", "logs -f", &format!("cancel {own}")] {
                run_as(&site, other, &format!("{verb} {id}")).refused(&format!("only {owner}"));
            }
        }
        assert_eq!(
            [running, held, own].map(|id| site.job(id)["state"].clone()),
            ["running", "pending", "pending"]
        );
        let direct = std::thread::scope(|scope| {
            let ask = || {
                // Only this thread becomes the other user, and it connects as them.
                let uid = rustix::process::Uid::from_raw(if other == "bob" { BOB } else { JANE });
                rustix::thread::set_thread_uid(uid).unwrap();
                Client::connect(&site.state).unwrap().call(&Request::Log {
                    id: running,
                    offset: 0,
                    follow: false,
                })
            };
            scope.spawn(ask).join().unwrap()
        });
        assert!(matches!(direct, Err(ClientError::Failure(Failure::Forbidden(_)))), "{direct:?}");
        let mut seen = run_as(&site, other, &format!("wait {failed}")).stderr;
        for id in [running, held, failed] {
            for line in [format!("show {id}"), format!("jobs --all {id}")] {
                seen += &(run_as(&site, other, &line).ok()
                    + &run_as(&site, other, &format!("{line} --json")).ok());
            }
        }
        assert!(seen.contains("could not be launched") && !seen.contains("secret"), "{seen}");
        assert!(run_as(&site, owner, &format!("show {running}")).ok().contains("secret-argument"));
        assert_eq!(run_as(&site, owner, &format!("logs {running}")).ok(), "secret output\n");

        let mut search = Command::new("grep");
        search
            .args(["-rls", "secret"])
            .arg(&site.state)
            .arg(site.work.join(format!("apportion-{running}.out")));
        assert_ne!(run(&mut search).stdout, "");
        assert_eq!(
            run(search.uid(if other == "bob" { BOB } else { JANE }).gid(PHYSICS)).stdout,
            ""
        );
    }
}

#[test]
fn a_log_is_written_and_read_with_its_users_rights() {
    let site = shared_machine("");
    let roots = site.root.path().join("roots-file");
    fs::write(&roots, "only for root").unwrap();
    fs::set_permissions(&roots, fs::Permissions::from_mode(0o600)).unwrap();
    run_as(&site, "bob", &format!("run --output {} -- echo overwritten", roots.display()))
        .refused("Permission denied");

    let id = run_as(&site, "bob", "submit -- true").id();
    site.ended(id);
    let log = site.work.join(format!("apportion-{id}.out"));
    for target in [roots.as_path(), "/proc/self/maps".as_ref(), "/proc/self/fd/2".as_ref()] {
        fs::remove_file(&log).unwrap();
        symlink(target, &log).unwrap();
        for reader in ["bob", "root"] {
            assert_eq!(run_as(&site, reader, &format!("logs {id}")).stdout, "", "{target:?}");
        }
    }
    assert_eq!(fs::read_to_string(&roots).unwrap(), "only for root");
}

#[test]
fn only_administrators_act_for_others() {
    let site = shared_machine("admins = ['@physics']");
    run_as(&site, "bob", "submit --as jane -- true").refused("only an administrator");
    run_as(&site, "bob", "policy apply policy.toml").refused("only an administrator");
    run_as(&site, "bob", "cycle pause").refused("only an administrator");
    run_as(&site, "jane", "policy apply policy.toml").ok();

    let bobs = run_as(&site, "bob", "submit -- sh -c 'id -un; sleep 300'").id();
    eventually("Jane read Bob's log", || {
        run_as(&site, "jane", &format!("logs {bobs}")).ok() == "bob\n"
    });
    run_as(&site, "jane", &format!("cancel {bobs}")).ok();
    assert_eq!(site.ended(bobs)["reason"], "cancelled by jane");

    assert_eq!(run_as(&site, "jane", "run --as bob -- id -un").ok(), "jane\n");
    let charged = run_as(&site, "jane", "submit --hold --as bob -- true").id();
    assert_eq!(site.job(charged)["user"], "bob");
    run_as(&site, "bob", &format!("cancel {charged}")).refused("only jane");
    run_as(&site, "bob", &format!("logs {charged}")).refused("only jane");
}

#[test]
fn unix_groups_choose_the_queue_and_guard_it() {
    let site = shared_machine(
        "[queue.physics]\nguarantee = { cpu = 2 }\nmembers = ['@physics']\n[queue.'physics/hep']",
    );
    let queue_of = |user, options| {
        site.job(run_as(&site, user, &format!("submit --hold {options} -- true")).id())["queue"]
            .clone()
    };
    assert_eq!(queue_of("jane", ""), "physics");
    assert_eq!(queue_of("jane", "--queue physics/hep"), "physics/hep");
    assert_eq!(queue_of("bob", ""), "");
    assert_eq!(queue_of("root", "--as jane"), "physics");
    assert_eq!(queue_of("root", "--as bob --queue physics"), "physics");
    run_as(&site, "bob", "submit --queue physics/hep -- true").refused("bob is not a member");
}

#[test]
fn a_personal_server_is_its_users_alone_and_others_do_not_trust_it() {
    let mut site = site_with_accounts();
    site.user = Some(BOB);
    site.state = site.work.join("state");
    site.start_up("--cpus 4", "");
    site.submit("--protect --array 1-4", UNTIL_GO);
    assert_eq!(site.share("bob")["running"], 4);
    run_as(&site, "jane", "jobs").refused("Permission denied");
    fs::set_permissions(&site.state, fs::Permissions::from_mode(0o755)).unwrap();
    for user in ["jane", "root"] {
        run_as(&site, user, "submit -- true").refused("belongs to another user");
    }
}

#[test]
fn a_server_needs_no_root_and_its_agent_refuses_roots_jobs() {
    let mut site = site_with_accounts();
    fs::create_dir(&site.state).unwrap();
    chown(&site.state, Some(BOB), Some(BOB)).unwrap();
    site.user = Some(BOB);
    site.start("server");
    site.await_server();
    site.user = None;
    site.start("agent --cpus 2");
    assert_eq!(run_as(&site, "jane", "run -- id -un").ok(), "jane\n");
    site.run("submit -- true").refused("--allow-root");
}

#[test]
fn a_newcomer_sets_nothing() {
    let mut site = site_with_accounts();
    mount_empty("/var/lib", "mode=755");
    site.state = "".into();
    site.start("up --cpus 3");
    site.await_server();
    let home = site.work.join("home");
    let as_bob = |line| {
        let mut command = command_as(&site, "bob", line);
        command.env_remove("APPORTION_DIR").env_remove("XDG_STATE_HOME").env("HOME", &home);
        command
    };
    let cpus = || run(&mut as_bob("policy show --json")).json()["capacity"]["cpu"].clone();
    assert!(cpus() == 3 && fs::exists("/var/lib/apportion/socket").unwrap());

    let mut own = as_bob("up --cpus 5").stderr(std::process::Stdio::null()).spawn().unwrap();
    eventually("Bob's own server took his requests", || cpus() == 5);
    crate::site::signal(own.id(), Signal::SIGTERM);
    own.wait().unwrap();
    assert!(cpus() == 3 && home.join(".local/state/apportion").is_dir());
}

#[test]
fn queues_are_made_by_unix_group_and_run_by_their_own_administrators() {
    let policy = "queue.'physics/*'.max_running = 1\nqueue.physics.admins = ['bob']\nqueue.shut.stopped = true\n\
                  qos.high.members = ['@physics']\n\
                  placement = [{ who = ['@physics'], queue = '%other_group/%user' }, { reject = true }]";
    let site = shared_machine(policy);
    let id = run_as(&site, "jane", "submit --hold --qos high -- true").id();
    assert_eq!(site.job(id)["queue"], "physics/jane");
    run_as(&site, "bob", "submit -- true").refused("placement rule 2");
    run_as(&site, "bob", "submit --queue physics --qos high -- true")
        .refused("not a member of qos high");
    run_as(&site, "jane", "submit --queue physics/another -- true").refused("not a member");
    run_as(&site, "jane", "submit --queue shut -- true").refused("is stopped");

    for line in [
        "usage reset bob",
        "set-aside remove physics",
        "maintenance add --in 1h --for 1h",
        "policy apply --dry-run policy.toml",
    ] {
        run_as(&site, "bob", line).refused("only an administrator");
    }
    let bobs = run_as(&site, "bob", "submit --hold --queue physics -- true").id();
    run_as(&site, "jane", &format!("update {bobs} --cpus 2")).refused("only bob");
    run_as(&site, "bob", &format!("update {id} --queue physics")).refused("only an administrator");
    run_as(&site, "bob", &format!("logs {id}")).refused("only jane");
    run_as(&site, "bob", &format!("update {id} --cpus 2")).ok();
    run_as(&site, "bob", &format!("cancel {id}")).ok();
    assert_eq!(site.job(id)["reason"], "cancelled by bob");
    assert!(site.run("audit").ok().contains(&format!("bob   updated job {id}")));
}

#[test]
fn each_job_has_a_keyring_of_its_own_and_one_with_no_limit_is_killed_first() {
    let mut site = crate::site_with_accounts();
    site.start_up("--cpus 2", "");
    let ask = format!("run -- perl -e 'print syscall({}, 0, -3, 0)'", nix::libc::SYS_keyctl);
    assert_ne!(run_as(&site, "bob", &ask).ok(), run_as(&site, "bob", &ask).ok());
    let score = |options| {
        run_as(&site, "bob", &format!("run {options} -- cat /proc/self/oom_score_adj")).ok()
    };
    assert_eq!(score(""), "500\n");
    assert_eq!(
        score("--memory 64MiB"),
        std::fs::read_to_string("/proc/self/oom_score_adj").unwrap()
    );
}

#[test]
fn a_token_that_was_sent_to_a_squatter_on_the_port_is_of_no_use_to_them() {
    let mut site = shared_machine("");
    let token = |site: &Site, options| run_as(site, "bob", &format!("token create {options}")).ok();
    let (full, read_only) = (token(&site, ""), token(&site, "--read-only"));
    let answer = |site: &Site, user: &str, token: &str| {
        let port = std::fs::read_to_string(site.state.join("web-port")).unwrap();
        let url = format!("http://127.0.0.1:{port}/v1/jobs");
        let mut curl = Command::new("setpriv");
        curl.args(["--reuid", user, "curl", "--silent", "--noproxy", "*", &url, "--header"]);
        run(curl.arg(format!("Authorization: Bearer {}", token.trim()))).ok()
    };
    assert!(answer(&site, "jane", &full).contains("only for processes of bob"));
    for (user, token) in [("bob", &full), ("root", &full), ("jane", &read_only)] {
        assert!(answer(&site, user, token).contains("items"), "{user}");
    }
    // A proxy bears everyone's.
    site.stop("up", Signal::SIGTERM);
    site.start_up("--web-url https://head.example.org", "");
    assert!(answer(&site, "jane", &full).contains("items"));
}
