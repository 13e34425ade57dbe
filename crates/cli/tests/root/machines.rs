//! People on other machines, whose accounts and files need not be the server's.

use std::process::Command;

use crate::site::{Site, UNTIL_GO, run};
use crate::users::run_as;
use crate::{BOB, JANE, mount_empty, site_with_accounts};

fn cluster(policy: &str) -> Site {
    let mut site = site_with_accounts();
    site.write("policy.toml", policy);
    site.start("server --policy policy.toml");
    site.await_server();
    site
}

/// `difference` is a shell command that changes its mounts.
fn join(site: &mut Site, node: &str, invitation: &str, options: &str, difference: &str) {
    let line = site.agent_line(node, &format!("{} {options}", site.invite(invitation)));
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", &format!("{difference}; exec \"$@\""), "sh"]);
    command.arg(&site.binary).args(shlex::split(&line).unwrap());
    site.start_as(&line, command);
    site.await_node(node, if invitation.contains("--login") { "login" } else { "up" });
}

fn on(site: &Site, node: &str, line: &str) -> String {
    format!("--dir {} {line}", site.folder_of(node).display())
}

#[test]
fn a_login_machine_vouches_for_users_and_a_node_only_for_those_with_jobs_on_it() {
    let mut site = cluster("admins = ['jane']");
    join(&mut site, "login", "--login", "", "true");
    join(&mut site, "one", "", "--cpus 2", "true");
    assert_eq!(run_as(&site, "jane", &on(&site, "login", "run -- id -Gn")).ok(), "jane physics\n");
    site.run_on("login", "jobs").refused("login may not vouch for root");
    let job =
        run_as(&site, "bob", &on(&site, "login", &format!("submit -- sh -c '{UNTIL_GO}'"))).id();
    site.await_state(job, "running");

    run_as(&site, "jane", &on(&site, "one", "jobs")).refused("users who have no job running on it");
    assert_eq!(
        run_as(&site, "bob", &on(&site, "one", &format!("exec {job} -- id -un"))).ok(),
        "bob\n"
    );
    for line in [format!("cancel {job}"), format!("logs {job}")] {
        run_as(&site, "jane", &on(&site, "login", &line)).refused("only bob");
    }
    run_as(&site, "jane", &on(&site, "login", "node invite"))
        .refused("not trusted with an administrator's powers");
    run_as(&site, "jane", "node trust admins login").ok();
    run_as(&site, "jane", &on(&site, "login", &format!("exec {job} -- id")))
        .refused("only the submitter");
    run_as(&site, "jane", &on(&site, "login", &format!("cancel {job}"))).ok();

    let mut claims_group = Command::new("setpriv");
    claims_group
        .args(["--reuid=bob", "--regid=0", "--groups=0,physics"])
        .arg(&site.binary)
        .current_dir(&site.work);
    assert_eq!(
        run(claims_group.args(on(&site, "login", "run -- id -Gn").split(' '))).ok(),
        "bob\n"
    );
}

#[test]
fn roots_jobs_go_only_to_nodes_that_allow_them() {
    let mut site = cluster("");
    join(&mut site, "strict", "", "--cpus 1", "true");
    site.run("submit -- true").refused("--allow-root");
    join(&mut site, "lax", "", "--cpus 2 --allow-root", "true");
    assert_eq!(site.run("run --array 1-6 -- sh -c 'echo $APPORTION_NODE'").ok(), "lax\n".repeat(6));
}

#[test]
fn a_user_whose_name_and_uid_disagree_between_machines_is_refused_clearly() {
    let mut site = cluster("");
    site.write(
        "swapped",
        format!(
            "root:x:0:0::/:/bin/sh\nbob:x:{JANE}:{JANE}::/:/bin/sh\njane:x:{BOB}:{BOB}::/:/bin/sh\n"
        ),
    );
    let swap = format!("mount --bind {}/swapped /etc/passwd", site.work.display());
    join(&mut site, "login", "--login", "", &swap);
    join(&mut site, "one", "", "--cpus 1", &swap);
    run_as(&site, "bob", &on(&site, "login", "jobs")).refused(&format!(
        "on login, jane has uid {BOB}, but on the server's machine jane has uid {JANE}"
    ));
    run_as(&site, "bob", "run -- true").refused(&format!("on one, bob has uid {JANE}"));
    assert!(
        site.run("doctor")
            .stdout
            .contains(&format!("bob has uid {JANE} on one and {BOB} on the server's"))
    );
}

/// The module stands where SSSD's or LDAP's would: behind the C library, and not in `/etc/passwd`.
#[test]
fn accounts_from_a_directory_service_work() {
    let mut site = site_with_accounts();
    mount_empty("/var/lib/extrausers", "mode=755");
    std::fs::write("/var/lib/extrausers/passwd", "student:x:61003:61003::/:/bin/sh\n").unwrap();
    std::fs::write("/var/lib/extrausers/group", "student:x:61003:\nvision:x:61101:student\n")
        .unwrap();
    site.write("nsswitch.conf", "passwd: files extrausers\ngroup: files extrausers\n");
    run(Command::new("mount")
        .args(["--bind", "nsswitch.conf", "/etc/nsswitch.conf"])
        .current_dir(&site.work))
    .ok();
    site.write("policy.toml", "[queue.vision]\nmembers = ['@vision']\n");
    site.start("server --policy policy.toml");
    site.await_server();
    join(&mut site, "login", "--login", "", "true");
    join(&mut site, "one", "", "--cpus 1", "true");
    assert_eq!(
        run_as(&site, "student", &on(&site, "login", "run -- id -Gn")).ok(),
        "student vision\n"
    );
    assert!(site.job(1)["user"] == "student" && site.job(1)["queue"] == "vision");
}

#[test]
fn run_and_logs_need_no_shared_file_system_and_a_lost_mount_fails_no_job() {
    let mut site = cluster("");
    let home = site.work.join("home");
    run(Command::new("install").args(["-d", "-o", "bob"]).arg(&home)).ok();
    let unmount = format!("mount -t tmpfs none {}", site.work.display());
    let from_home = |site: &Site, line: &str| {
        run(crate::users::command_as(site, "bob", line).current_dir(&home))
    };
    join(&mut site, "one", "", "--cpus 1", &unmount);
    let output = from_home(&site, "run -- sh -c 'echo kept > result; pwd'").ok();
    let spare = site.folder_of("one").join(format!("work/{BOB}"));
    assert!(
        output.contains("one has no") && output.ends_with(&format!("{}\n", spare.display())),
        "{output}"
    );
    assert!(from_home(&site, "logs -f 1").ok() == output && spare.join("result").exists());

    join(&mut site, "two", "", "--cpus 2", "true");
    assert_eq!(from_home(&site, "run -- pwd").ok(), format!("{}\n", home.display()));
    assert!(site.outcomes(2)[0].starts_with("one could not launch it"));
    site.await_log("is a mount missing?");
}

#[test]
fn a_job_whose_shared_directory_is_gone_runs_nowhere_else() {
    let mut site = cluster("");
    let project = site.work.join("project");
    run(Command::new("install").args(["-d", "-o", "bob"]).arg(&project)).ok();
    // Like a network file system, this is not among those that are known to be local.
    let mount = format!("mount -t ramfs none {}", site.work.display());
    join(&mut site, "one", "", "--cpus 1", &mount);
    let id =
        run(crate::users::command_as(&site, "bob", "submit -- true").current_dir(project)).id();
    assert_eq!(site.ended(id)["state"], "failed");
    assert!(site.reason(id).contains("cannot enter"), "{}", site.reason(id));
}

#[test]
fn what_a_hook_mounts_in_a_scratch_folder_is_never_removed_with_it() {
    let mut site = site_with_accounts();
    let mount =
        "mkdir \"$APPORTION_SCRATCH/data\" && mount --bind dataset \"$APPORTION_SCRATCH/data\"";
    let before = site.write_program("before", mount);
    let after = site.write_program(
        "after",
        "echo $APPORTION_RESULT >> after.log; [ -e forget ] || umount \"$APPORTION_SCRATCH/data\"",
    );
    ["dataset", "my scratch"]
        .into_iter()
        .for_each(|it| std::fs::create_dir(site.work.join(it)).unwrap());
    site.write("dataset/precious", "kept");
    site.start_up(
        &format!("--cpus 1 --scratch 'my scratch' --before-job {before} --after-job {after}"),
        "",
    );
    assert_eq!(site.run("run --output missing/log -- true").code, 127);
    site.write("forget", "");
    let scratch = site.run("run -- sh -c 'echo $APPORTION_SCRATCH'").ok();
    assert_eq!(
        (site.read("after.log"), site.read("dataset/precious")),
        ("not-launched\nsucceeded\n".into(), "kept".into())
    );
    nix::mount::umount(format!("{}/data", scratch.trim()).as_str()).unwrap();
}

#[test]
fn root_enters_a_job_without_showing_its_user_roots_environment() {
    let mut site = cluster("");
    join(&mut site, "one", "", "--cpus 1", "true");
    let mut submit =
        crate::users::command_as(&site, "bob", &format!("submit -- sh -c '{UNTIL_GO}'"));
    let job = run(submit.env("WHOSE", "bob's")).id();
    site.await_state(job, "running");
    let seen =
        run(site.command(&format!("exec {job} -- printenv WHOSE")).env("WHOSE", "root's")).ok();
    assert_eq!(seen, "bob's\n");
}
