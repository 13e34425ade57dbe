//! One person on one workstation: starting, stopping, and making mistakes.

use nix::sys::signal::Signal;

use crate::site::terminal::Terminal;
use crate::site::{Site, UNTIL_GO, eventually, is_alive};

#[test]
fn down_stops_the_server_and_its_jobs_which_run_again_at_the_next_start() {
    let site = Site::new();
    site.run("up --detach --cpus 0").refused("needs some CPUs");
    site.run("up --detach --cpus 2").ok();
    let within = site.run(&format!("run -- {} down", site.binary.display()));
    assert!(within.code == 1 && within.stdout.contains("would be run again"), "{within:?}");
    site.run("up --detach --policy -").refused("no standard input");
    site.run("up --detach").refused("a server is already running");
    // Its exit code must not pass for success.
    let job = site.submit("", &format!("trap 'exit 0' TERM; echo $$ > pid; {UNTIL_GO}"));
    let pid = site.await_line("pid").parse().unwrap();
    site.run("down").ok();
    assert!(!is_alive(pid));
    site.run("jobs").refused("no server is running");
    assert!(site.run("down").stderr.contains("nothing of yours was running"));

    assert!(site.run("up -d").stderr.contains("as before: --cpus"));
    eventually("it started again", || site.job(job)["attempts"] == 2);
    let (others, held) =
        (site.submit("--as jane --hold", "true"), site.submit("--hold --array 1-3", "true"));
    site.run("cancel --all").ok();
    assert!(site.ended(job)["state"] == "cancelled" && site.job(held)["state"] == "cancelled");
    assert_eq!(site.job(others)["state"], "pending");
    site.run("down").ok();
}

#[test]
fn a_node_that_is_taken_down_hands_its_jobs_to_the_others() {
    let mut site = Site::server("");
    site.join("one", "--cpus 2");
    let alone = site.submit("", UNTIL_GO);
    site.await_state(alone, "running");
    site.join("two", "--cpus 2");
    let wide = site.submit("--nodes 2", UNTIL_GO);
    site.await_state(wide, "running");
    site.run_on("one", "down").ok();
    eventually("one job moved", || site.job(alone)["nodes"][0] == "two");
    site.await_state(wide, "pending");
    assert!(site.job(alone)["attempts"] == 2 && site.job(wide)["attempts"] == 1);
}

#[test]
fn a_daemon_keeps_its_options_until_it_is_told_to_forget() {
    let mut site = Site::up("--cpus 3 --gpus 2 --label ssd --web off", "");
    for (options, cpus, gpus) in [
        ("", 3, 2),
        ("--cpus 5", 5, 2),
        ("--forget label,cpus --cpus 6", 6, 2),
        ("--forget --cpus 4", 4, 0),
        ("", 4, 0),
    ] {
        site.stop("up", Signal::SIGTERM);
        site.start(&format!("up {options}"));
        site.await_server();
        site.run("run -- true").ok();
        let node = &site.run("nodes --json").json()[0];
        assert!(
            node["capacity"]["cpu"] == cpus
                && node["capacity"]["gpu"].as_u64().unwrap_or(0) == gpus,
            "{options}: {node}"
        );
        assert_eq!(site.run("web").code == 0, gpus == 0, "{options}");
    }
    assert!(site.log().contains("as before: --web; --forget drops them"));
}

#[test]
fn a_beginners_mistakes_get_advice() {
    let site = Site::up("--cpus 2", "");
    site.write("sweep.sh", "echo hello");
    for (line, advice) in [
        ("run -- sweep.sh", "leave `--` out"),
        ("run -- ./sweep.sh", "leave `--` out"),
        ("run -- 'echo a; echo b'", "sh -c"),
        ("submit sweep.sh --array 1-5", "put it first"),
        ("submit --output logs/%j.out sweep.sh", "there is no folder logs"),
        ("run -- sh -c 'echo a >/dev/stderr'", "write `>&2`"),
        ("logs 1", "job 1 has no output; it is failed: cannot run sweep.sh"),
        ("jobs 1", "job 1 has ended: failed"),
    ] {
        let said = site.run(line).stderr;
        assert!(said.contains(advice), "{line}: {said}");
    }
    assert_eq!(site.run("run --output ./out sweep.sh").stderr, "");
}

#[test]
fn tables_fit_a_narrow_terminal_and_lose_nothing() {
    let site = Site::up("--cpus 1", "");
    site.await_state(site.submit("--name first", UNTIL_GO), "running");
    site.submit("--name second", "true");
    for line in ["jobs", "nodes", "usage", "why 2", "show 2", "doctor"] {
        let whole = site.run(line).stdout;
        let last = whole.split_whitespace().last().unwrap();
        let mut terminal = Terminal::of_width(&site, line, 40);
        terminal.child.wait().unwrap();
        let count = whole.split_whitespace().count();
        eventually(&format!("`{line}` was shown"), || {
            terminal.screen.lock().unwrap().split_whitespace().count() >= count
        });
        let screen = terminal.screen.lock().unwrap();
        let is_one_word = |row: &str| !row.trim().contains(' ');
        assert!(
            screen.contains(last)
                && screen.lines().all(|it| it.chars().count() <= 40 || is_one_word(it)),
            "{screen}"
        );
    }
}

#[test]
fn shares_keep_to_a_line_each_on_an_ordinary_terminal() {
    let site = Site::up("--cpus 4", "[queue.physics]\nmax = '50% of cluster'");
    site.await_state(site.submit("--as bob --queue physics", UNTIL_GO), "running");
    let mut terminal = Terminal::of_width(&site, "shares", 80);
    terminal.expect("", "due, but not held");
    let screen = terminal.screen.lock().unwrap().clone();
    let rows: Vec<_> = screen.lines().take_while(|it| !it.trim().is_empty()).collect();
    assert!(rows.len() == 3 && rows[1].trim_end().ends_with("50%"), "{screen}");
    assert!(screen.lines().all(|it| it.chars().count() <= 80), "{screen}");
    terminal.child.wait().unwrap();
}
