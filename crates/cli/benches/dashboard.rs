//! Pages, listings and reports with a year's million jobs on record and 100,000 waiting, and what
//! open dashboards cost. Run it with `cargo bench --bench dashboard`; `TMPDIR` chooses the disk.

#[path = "../tests/site/mod.rs"]
mod site;
mod stand_ins;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use apportion_store::records::{Attempt, Command, End, Ending, Job, Sample, Secrets};
use apportion_store::{Account, Location, Store};
use itertools::Itertools;
use jiff::{Timestamp, ToSpan};
use serde_json::json;

use crate::site::Site;
use crate::site::http::Api;

const ENDED: u64 = 1_000_000;
const WAITING: u64 = 100_000;
const USERS: u64 = 70;
const NODES: u64 = 100;
const CLIENTS: u64 = 16;
const TASKS: u64 = 200_000;
const ROUNDS: usize = 5;
const DAY_MS: u64 = 86_400_000;

fn account(number: u64) -> Account {
    let user = number % USERS;
    Account {
        queue: format!("lab{}", (user + number / USERS % 3) % 7),
        user: format!("user{user}"),
    }
}

/// Each user works in three queues on every day.
fn record_a_year(store: &mut Store) -> apportion_store::Result<()> {
    let now = Timestamp::now().as_millisecond() as u64;
    for number in 0..ENDED {
        let (Account { queue, user }, at) =
            (account(number), now - (ENDED - number) * 365 * DAY_MS / ENDED);
        let name = Some(format!("sweep-{number}"));
        let job = Job {
            submitted: at,
            name,
            user,
            queue,
            app: "default".to_owned(),
            millicpus: 1000,
            nodes: 1,
            ..Job::default()
        };
        let id =
            store.add(0, &number.to_be_bytes(), job, &Command::default(), &Secrets::default())?.id;
        let ending = Ending::Exited(i32::from(number % 50_000 == 0));
        let end =
            End { at, ending, exit_code: None, peak_memory: None, cpu_ms: None, opened_log: false };
        let attempt = Attempt {
            started: at,
            nodes: vec![("node0".to_owned(), Vec::new())],
            ..Attempt::default()
        };
        store.start_attempt(id, id, &attempt)?;
        store.update_attempt(id, id, 1, &Attempt { end: Some(end), ..attempt })?;
        if number % 10_000 == 0 {
            store.commit()?;
        }
    }
    for (day, number) in (0..365).cartesian_product(0..3 * USERS) {
        let day = (Timestamp::now() - (24 * day).hours())
            .strftime("%Y%m%d")
            .to_string()
            .parse()
            .expect("it is digits");
        store.add_to_totals(day, &account(number), |it| {
            (it.held, it.started) =
                (["cpu", "gpu", "memory"].map(|it| (it.to_owned(), 1e7)).into(), 13);
        })?;
    }
    let members =
        (0..3 * USERS).map(account).map(|it| (format!("{}/{}", it.queue, it.user), [0.004; 4]));
    let sample = Sample { members: members.collect(), ..Sample::default() };
    for (length, period) in
        [30_000, 600_000, 3_600_000, 21_600_000].into_iter().cartesian_product(0..168)
    {
        store.put_sample(length, (now / length - period) * length, &sample, 168)?;
    }
    store.commit().map(drop)
}

/// They wait for a licence, so that other work can still run.
fn submit_waiting(api: &Api) {
    let submit = |client: u64| {
        for number in (client..WAITING).step_by(CLIENTS as usize) {
            let Account { queue, user } = account(number);
            let job = json!({"command": ["sleep"], "directory": "/", "as": user, "queue": queue, "resources": {"licence": 1}});
            api.ok("POST /v1/jobs", &job);
        }
    };
    let start = Instant::now();
    std::thread::scope(|scope| {
        (0..CLIENTS).for_each(|client| drop(scope.spawn(move || submit(client))))
    });
    println!(
        "{WAITING} submissions by HTTP from {CLIENTS} clients: {:.0}/s",
        WAITING as f64 / start.elapsed().as_secs_f64()
    );
}

/// The pauses let every cache expire.
fn time_paths(api: &Api) {
    let waiting = ENDED + WAITING;
    let paths = format!(
        "/ /shares /shares?span=week /shares?span=month&member=lab3/ /jobs /jobs?from=500000 /jobs?state=pending
         /jobs?state=running /jobs?state=failed /jobs?user=user7&state=succeeded /jobs?search=sweep-123456 /jobs/5
         /jobs/{waiting} /jobs/{waiting}/why /nodes /nodes/node7 /policy /metrics /v1/jobs /v1/jobs?limit=2000
         /v1/jobs?state=all&limit=2000 /v1/shares /v1/nodes /report /v1/report /v1/report?format=csv"
    );
    for path in paths.split_whitespace() {
        let sample = |_| {
            std::thread::sleep(Duration::from_millis(1100));
            let start = Instant::now();
            api.text(path);
            start.elapsed()
        };
        let times = (0..3).map(sample).sorted().collect_vec();
        println!("{path:40} median {:.1?}, longest {:.1?}", times[1], times[2]);
    }
    let start = Instant::now();
    assert_eq!(api.all("/v1/jobs?state=all&search=sweep-123456").len(), 1);
    println!("a search through every job: {:.1?}", start.elapsed());
}

/// As a browser does: the page every two seconds, and a waiting job's `why` every thirty.
fn watch(api: &Api, number: u64, is_open: &AtomicBool) {
    let job = format!("/jobs/{}", ENDED + WAITING - number);
    let pages = ["/", "/", "/shares", "/nodes", "/jobs", &format!("/jobs?user=user{number}"), &job];
    let page = pages[number as usize % pages.len()];
    std::thread::sleep(Duration::from_millis(2000 * number / USERS));
    for round in (number..).take_while(|_| is_open.load(Ordering::Relaxed)) {
        api.text(page);
        if page == job && round % 15 == 0 {
            api.text(&format!("{job}/why"));
        }
        std::thread::sleep(Duration::from_secs(2));
    }
}

fn dispatch_rate(site: &Site, api: &Api, dashboards: u64) -> f64 {
    let is_open = &AtomicBool::new(true);
    std::thread::scope(|scope| {
        (0..dashboards).for_each(|number| drop(scope.spawn(move || watch(api, number, is_open))));
        std::thread::sleep(Duration::from_secs(2));
        let start = Instant::now();
        site.run(&format!("wait {}", site.run(&format!("submit --array 1-{TASKS} -- true")).id()))
            .ok();
        is_open.store(false, Ordering::Relaxed);
        TASKS as f64 / start.elapsed().as_secs_f64()
    })
}

fn main() {
    let mut site = Site::new();
    std::fs::create_dir(&site.state).expect("the folder is ours");
    record_a_year(
        &mut Store::open(&Location::file(site.state.join("state.db"))).expect("it is new"),
    )
    .expect("there is room");
    site.start("server --keep-jobs 100000000");
    site.await_server();
    site.apply(&format!(
        "resources.licence = 1000\n{}",
        (0..7).map(|it| format!("[queue.lab{it}]\n")).join("")
    ));
    stand_ins::start_fleet(&site, NODES, &Arc::new(AtomicU64::new(0)));
    let api = site.api("");
    submit_waiting(&api);
    time_paths(&api);
    let round = |_| [0, USERS].map(|dashboards| dispatch_rate(&site, &api, dashboards));
    let rounds = (0..ROUNDS).map(round).sorted_by(|a, b| (a[1] / a[0]).total_cmp(&(b[1] / b[0])));
    for [alone, watched] in rounds {
        println!(
            "dispatch: {alone:.0} jobs/s, and {watched:.0} with {USERS} dashboards: {:+.1}%",
            (watched / alone - 1.0) * 100.0
        );
    }
    site.abandon();
}
