//! Invitations, certificates, and what the server turns away.

use std::io::{Read, Write};
use std::net::TcpStream;

use apportion_agent::Identity;
use apportion_api::frame::Link;
use apportion_api::keeper::{AttemptId, Exit, Notice, Order, Status};
use apportion_api::node::{Arrival, FromAgent, NodeInfo, Refusal, ToAgent};
use apportion_api::{Failure, Hello, Response, Role, Voucher};
use apportion_trust::{Authority, Dialler, Key, Token};
use nix::sys::signal::Signal;
use tokio::io::AsyncWriteExt;

use crate::site::cluster::agent;
use crate::site::{Site, UNTIL_GO, eventually};

fn parts(invitation: &str) -> (Vec<String>, Token) {
    let words: Vec<_> = invitation.split(' ').collect();
    (vec![words[1].to_owned()], words[3].parse().unwrap())
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}

fn arrival(name: &str, version: u32) -> Hello {
    let info = NodeInfo { name: name.to_owned(), release: "0".to_owned(), ..NodeInfo::default() };
    let arrival = Arrival { info, ..Arrival::default() };
    Hello { version, role: Role::Agent(Box::new(arrival)) }
}

async fn dial(identity: &Identity) -> Link {
    identity.route().unwrap().dialler.dial(&identity.servers).await.unwrap().0
}

#[test]
fn a_machine_joins_with_one_command_and_comes_back_without_it() {
    let mut site = Site::server("");
    site.join("one", "--cpus 2 --label ssd");
    assert_eq!(site.run("run --constraint ssd -- sh -c 'echo $APPORTION_NODE'").ok(), "one\n");
    let arguments = std::fs::read(format!("/proc/{}/cmdline", site.pid(&agent("one")))).unwrap();
    assert!(!String::from_utf8_lossy(&arguments).contains("--token"));
    assert!(site.run("audit").ok().contains("had one join"));

    site.stop(&agent("one"), Signal::SIGTERM);
    site.crash_and_restart("server");
    site.await_node("one", "unreachable");
    site.start(&format!("agent --dir {} --allow-root", site.folder_of("one").display()));
    site.await_node("one", "up");
    // Whether jobs can have cgroups depends on who runs the tests.
    let doctor = site.run("doctor").stdout;
    let others: Vec<_> = doctor.lines().filter(|line| !line.starts_with("cgroups")).collect();
    assert!(others.len() == 8 && others.iter().all(|line| line.ends_with(" ok")), "{doctor}");
}

#[test]
fn only_a_server_that_is_asked_to_listens() {
    let site = Site::up("--cpus 1", "");
    site.run("node invite").refused("start it with --listen");
    let site = Site::server("");
    let invited = site.run("node invite");
    assert!(
        invited.stdout.contains("--server 127.0.0.1:")
            && invited.stderr.contains("only on loopback")
    );
}

#[test]
fn a_token_that_is_expired_spent_or_anothers_is_refused_and_logged() {
    let site = Site::server("");
    let apply = |node: &str, invitation: &str| site.run(&site.agent_line(node, invitation));
    apply("late", &site.invite("--for 1ms")).refused("its invitation has expired");
    site.await_log("late may not join: its invitation has expired");

    let invitation = site.invite("--count 2");
    let (servers, token) = parts(&invitation);
    let enrol = |name: &str| block_on(Identity::enrol(name.to_owned(), servers.clone(), &token));
    enrol("first").unwrap();
    apply("first", &invitation).refused("there already is a node named first");
    enrol("second").unwrap();
    apply("third", &invitation).refused("used up or unknown");
    apply("short", &invitation[..invitation.len() - 1]).refused("was all of it copied?");

    let (_, foreign) = parts(&Site::server("").invite(""));
    let error =
        block_on(Dialler::new(&foreign.authority, None).unwrap().dial(&servers)).unwrap_err();
    assert!(error.to_string().contains("it is not this cluster's server"), "{error}");
}

#[test]
fn a_certificate_renews_itself_until_it_is_revoked() {
    let mut site = Site::server("--certificate-life 30s");
    site.join("one", "--cpus 1");
    let job = site.submit("", UNTIL_GO);
    let expiry = |site: &Site| site.node("one")["agent"]["certificate_expires"].as_f64();
    let stored =
        |site: &Site| std::fs::read(site.folder_of("one").join("agent-one/identity")).unwrap();
    let (first, former) = (expiry(&site), stored(&site));
    eventually("it was renewed", || expiry(&site) > first && stored(&site) != former);
    site.crash_and_restart(&agent("one"));
    site.crash_and_restart("server");
    site.await_node("one", "up");

    site.run("node revoke one --reason stolen").ok();
    site.await_failure(&agent("one"));
    assert!(site.await_node("one", "revoked").contains("stolen"));
    site.await_log("one may not join: the certificate of one was revoked");
    assert_eq!(site.reason(job), "one is out of contact");

    site.join("one", "--cpus 1");
    site.write("go", "");
    assert_eq!(site.ended(job)["attempts"], 1);
}

#[test]
fn what_is_foreign_oversized_or_garbled_is_refused_and_the_server_carries_on() {
    let mut site = Site::server("");
    site.join("one", "--cpus 1");
    let (servers, token) = parts(&site.invite(""));
    let mut plain = TcpStream::connect(&servers[0]).unwrap();
    plain.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let _ = plain.read_to_end(&mut Vec::new());
    site.await_log("corrupt message");

    block_on(async {
        let (key, other) = (Key::generate(), Authority(Key::generate()));
        let forged = other.certify(key.public(), &[0; 16], 1 << 42).unwrap();
        let mut link = Dialler::new(&token.authority, Some((&forged, &key)))
            .unwrap()
            .dial(&servers)
            .await
            .unwrap()
            .0;
        assert!(link.receive::<ToAgent>().await.is_err());
        site.await_log("invalid peer certificate");

        let stranger = Dialler::new(&token.authority, None).unwrap();
        let mut link = stranger.dial(&servers).await.unwrap().0;
        link.send(&arrival("one", apportion_api::VERSION)).await.unwrap();
        assert!(matches!(link.receive().await, Ok(ToAgent::Refused(Refusal::ForGood(_)))));
        drop(link);
        site.await_log("no certificate that is good for the name one");

        let voucher = Voucher {
            node: None,
            credentials: Default::default(),
            user: Some("root".to_owned()),
            is_own: true,
        };
        for role in [Role::Client, Role::Vouch(voucher)] {
            let mut link = stranger.dial(&servers).await.unwrap().0;
            link.send(&Hello::from(role)).await.unwrap();
            assert!(matches!(
                link.receive::<Result<Response, _>>().await,
                Ok(Err(Failure::Forbidden(_)))
            ));
        }

        let two = Identity::enrol("two".to_owned(), servers.clone(), &token).await.unwrap();
        for (frame, said) in [
            (&b"\x7f\xff\xff\xff"[..], "frame size too big"),
            (b"\0\0\0\x02\xc1\xc1", "a message is garbled"),
        ] {
            let mut stream = dial(&two).await.into_stream();
            stream.write_all(frame).await.unwrap();
            stream.flush().await.unwrap();
            site.await_log(said);
        }
        let mut link = dial(&two).await;
        link.send(&arrival("two", 99)).await.unwrap();
        assert!(
            matches!(link.receive().await, Ok(ToAgent::Refused(Refusal::ForNow(it))) if it.contains("protocol"))
        );
    });
    assert_eq!(site.run("run -- echo fine").ok(), "fine\n");
}

#[test]
fn a_node_cannot_speak_for_another_or_for_its_jobs() {
    let mut site = Site::server("");
    site.join("one", "--cpus 1");
    let job = site.submit("", &format!("echo > started; {UNTIL_GO}; exit 3"));
    site.await_line("started");
    let (servers, token) = parts(&site.invite(""));
    block_on(async {
        let two = Identity::enrol("two".to_owned(), servers, &token).await.unwrap();
        let mut link = dial(&two).await;
        link.send(&arrival("one", apportion_api::VERSION)).await.unwrap();
        assert!(matches!(link.receive().await, Ok(ToAgent::Refused(Refusal::ForGood(_)))));

        let mut link = dial(&two).await;
        link.send(&arrival("two", apportion_api::VERSION)).await.unwrap();
        link.send(&FromAgent::Inventory(Vec::new())).await.unwrap();
        let ended =
            Notice::Ended(AttemptId { job, number: 1 }, Exit::without_running(Status::Exited(0)));
        link.send(&FromAgent::Notice(ended)).await.unwrap();
        while !matches!(
            link.receive().await.unwrap(),
            ToAgent::Order { order: Order::Forget(_), .. }
        ) {}
    });
    site.await_log(&format!("refused a report from two on job {job}, which runs on one"));
    assert_eq!(site.job(job)["state"], "running");
    site.write("go", "");
    assert_eq!(site.ended(job)["exit_code"], 3);
}

#[test]
fn a_node_vouches_only_as_far_as_it_is_trusted() {
    let mut site = Site::server("");
    site.join("one", "--cpus 1");
    site.run_on("one", "jobs").refused("one may not vouch for");
    let job = site.submit("", UNTIL_GO);
    site.await_state(job, "running");
    assert!(site.run_on("one", "jobs").ok().contains("running"));
    site.run_on("one", "node trust admins one")
        .refused("one is not trusted with an administrator's powers");
    site.run("node trust admins one").ok();
    site.run_on("one", "cycle pause").ok();
}

#[test]
fn a_node_whose_clock_is_13_hours_out_joins_and_keeps_time_limits() {
    let mut site = Site::server("");
    site.compile("clock.so", include_str!("clock.c"));
    for (node, offset) in [("fast", "46800"), ("slow", "-46800")] {
        let line =
            site.agent_line(node, &format!("{} --allow-root --label {node}", site.invite("")));
        let mut command = site.command(&line);
        command.env("LD_PRELOAD", site.work.join("clock.so")).env("CLOCK_OFFSET_S", offset);
        site.start_as(&line, command);
        site.await_node(node, "up");
        let job = site.ended(site.submit(&format!("--constraint {node} --time 1s"), "sleep 300"));
        let length = job["ended"].as_f64().unwrap() - job["started"].as_f64().unwrap();
        assert!(
            job["reason"] == "reached its time limit of 1s" && (0.9..300.0).contains(&length),
            "{job}"
        );
    }
    let doctor = site.run("doctor").stdout;
    assert!(
        doctor.contains("fast is 13h ahead of") && doctor.contains("slow is 13h behind"),
        "{doctor}"
    );
}

#[test]
fn the_server_and_each_agent_are_replaced_in_turn_under_a_running_job() {
    let mut site = Site::new();
    let (built, installed) = (site.binary.clone(), site.root.path().join("apportion"));
    let install =
        || crate::site::run(std::process::Command::new("install").args([&built, &installed])).ok();
    install();
    site.binary = installed.clone();
    site.start("server");
    site.await_server();
    ["one", "two"].into_iter().for_each(|node| site.join(node, "--cpus 2"));
    let job = site.submit("--nodes 2", &format!("echo > started; {UNTIL_GO}"));
    site.await_line("started");
    install();
    for daemon in ["server", &agent("one"), &agent("two")] {
        let line = site.stop(daemon, Signal::SIGTERM);
        site.start(&line);
        site.await_server();
        site.run("run --nodes 2 -- true").ok();
    }
    site.write("go", "");
    assert!(site.ended(job)["state"] == "succeeded" && site.job(job)["attempts"] == 1);
}

#[test]
fn a_node_that_comes_back_with_another_folder_does_not_run_its_jobs_again() {
    let mut site = Site::server("");
    site.join("one", "--cpus 1");
    site.submit("", &format!("echo $APPORTION_ATTEMPT >> runs; {UNTIL_GO}"));
    site.await_line("runs");
    site.run("node revoke one").ok();
    site.await_failure(&agent("one"));
    site.start(&format!("{} --dir wiped --allow-root {}", agent("one"), site.invite("")));
    site.await_log("one may still run jobs that its agent's folder knows nothing of");
    assert_eq!(site.read("runs"), "1\n");
    site.stop("server", Signal::SIGTERM);
    site.write("go", "");
}

#[test]
fn an_option_that_is_forgotten_at_a_restart_changes_nothing() {
    let mut site = Site::server("--listen 127.0.0.2:0");
    let folder = site.folder_of("login").display().to_string();
    site.start(&format!("agent --dir {folder} {}", site.invite("--login")));
    eventually("it joined", || site.run("nodes").stdout.contains("login"));
    ["agent", "server"].into_iter().for_each(|daemon| drop(site.stop(daemon, Signal::SIGTERM)));
    site.run_on("login", "jobs").refused("start it with `apportion agent`");
    ["up", "server"]
        .into_iter()
        .for_each(|line| drop(site.run_on("login", line).refused("belongs to a node")));

    site.start("server");
    site.start(&format!("agent --dir {folder}"));
    eventually("it came back", || site.run("nodes").stdout.contains("login"));
}
