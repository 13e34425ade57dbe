//! `report`, and retention.

use serde_json::{Value, json};

use crate::site::terminal::Terminal;
use crate::site::{Site, UNTIL_GO, eventually};

fn report(site: &Site, options: &str) -> Value {
    site.run(&format!("report --json {options}")).json()
}

/// Over its attempts, all of which have ended.
fn hours(job: &Value) -> f64 {
    let length = |it: &Value| it["ended"].as_f64().unwrap() - it["started"].as_f64().unwrap();
    job["history"].as_array().unwrap().iter().map(length).sum::<f64>() / 3600.0
}

#[track_caller]
fn assert_close(figure: &Value, expected: f64) {
    assert!((figure.as_f64().unwrap() - expected).abs() < 1e-8, "{figure} is not {expected}");
}

#[test]
fn hours_are_counted_once_though_reports_and_crashes_come_while_a_job_runs() {
    let mut site = Site::up("--cpus 4 --resource fpga=4", "[queue.lab]\n[queue.'lab/wet']");
    let long = site
        .submit("--as bob --queue lab/wet --cpus 2 --memory 512MiB --resource fpga=3", UNTIL_GO);
    let cpu_hours = |site: &Site| report(site, "--by ''")[0]["hours"]["cpu"].as_f64().unwrap();
    eventually("the running job was in the report", || cpu_hours(&site) > 0.0);
    let before = cpu_hours(&site);
    site.crash_and_restart("up");
    site.await_server();
    eventually("it was charged again", || cpu_hours(&site) > before);
    site.write("go", "");
    let (long, failed) =
        (site.ended(long), site.ended(site.submit("--as jane", "sleep 0.1; false")));
    site.run(&format!("cancel {}", site.submit("--as jane --hold --array 1-5", "true"))).ok();

    let rows = report(&site, "--by user,queue");
    let (jane, bob) = (&rows[0], &rows[1]);
    assert_eq!(
        json!([
            jane["user"],
            jane["started"],
            jane["failed"],
            jane["cancelled"],
            bob["queue"],
            bob["succeeded"]
        ]),
        json!(["jane", 1, 1, 5, "lab/wet", 1])
    );
    assert_close(&jane["hours"]["cpu"], hours(&failed));
    for (resource, amount) in [("cpu", 2.0), ("memory", 0.5), ("fpga", 3.0), ("gpu", 0.0)] {
        assert_close(&bob["hours"][resource], amount * hours(&long));
    }
    let used = long["history"][0]["cpu_s"].as_f64().unwrap() / (2.0 * 3600.0 * hours(&long));
    assert!((bob["cpu_efficiency"].as_f64().unwrap() - used).abs() < 1e-5);
    assert_eq!(report(&site, "--by user,queue --queue lab/"), json!([bob]));
    assert_eq!(report(&site, "--to 2020"), json!([]));
    site.run("report --from 2031 --to 2030").refused("ends before");
    site.run("report --by group").refused("month, day, queue and user");
}

#[test]
fn the_cpu_time_of_a_job_that_is_killed_includes_its_childrens() {
    let site = Site::up("--cpus 1", "");
    let id = site.submit("", "sh -c 'while [ -e ../work ]; do :; done'; true");
    let api = site.api("");
    eventually("it had used half a second", || {
        api.get(&format!("/v1/jobs/{id}/consumption"))["cpu_s"].as_f64() > Some(0.5)
    });
    assert!(site.run(&format!("show {id}")).ok().contains("memory now"));
    site.run(&format!("cancel {id}")).ok();
    let job = site.ended(id);
    let used = job["history"][0]["cpu_s"].as_f64().unwrap();
    assert!(used > 0.5 && used < hours(&job) * 3600.0 + 0.1, "{job}");
}

#[test]
fn names_stay_text_in_every_format() {
    let site = Site::up("--cpus 1", "");
    site.ended(site.submit(r#"--as '=1+1,"<b>"'"#, "true"));
    assert!(
        site.run("report --by user --csv")
            .ok()
            .lines()
            .nth(1)
            .unwrap()
            .starts_with(r#""'=1+1,""<b>""","#)
    );
    let page = site.run("report --html").ok();
    assert!(page.contains("&lt;b&gt;") && !page.contains("<b>"));
    assert!(site.run("report").ok().contains(r#"=1+1,"<b>""#));
}

#[test]
fn forgetting_jobs_changes_no_total_and_strands_no_job() {
    let mut site = Site::up("--cpus 2 --keep-for 1s", "");
    let first = site.submit("", UNTIL_GO);
    let heir = site.submit(&format!("--hold --after {first}"), "true");
    let array = site.submit("--hold --array 1-9000", "true");
    site.run(&format!("release {}", array + 5000)).ok();
    site.ended(array + 5000);
    site.write("go", "");
    eventually("both had succeeded", || report(&site, "--by ''")[0]["succeeded"] == 2);
    site.run(&format!("cancel {array}")).ok();
    let before = report(&site, "--by day,user");
    eventually("only the waiting job was left", || {
        site.run("jobs --all").stdout.lines().count() == 2
    });
    assert_eq!(report(&site, "--by day,user"), before);
    site.crash_and_restart("up");
    site.await_server();
    site.run(&format!("submit --after {first} -- true")).refused("no such job");
    assert_eq!(site.submit("--hold", "true"), array + 9001);
    site.run(&format!("release {heir}")).ok();
    eventually("it ran", || report(&site, "--by ''")[0]["succeeded"] == 3);
}

#[test]
fn a_wait_goes_on_counting_a_job_that_is_forgotten_meanwhile() {
    let site = Site::up("--cpus 2 --keep-for 1s", "");
    let (array, slow) =
        (site.submit("--hold --array 1-2", "false"), site.submit("--hold", "exit 3"));
    site.run(&format!("release {}", array + 1)).ok();
    site.ended(array + 1);
    let mut waiter = Terminal::open(&site, &format!("wait {} {slow}", array + 1));
    waiter.expect("", "1/2");
    site.run(&format!("cancel {array}")).ok();
    eventually("the array was forgotten", || site.jobs("--all").len() == 1);
    site.run(&format!("release {slow}")).ok();
    waiter.expect("", "no longer on record: ");
    assert_eq!(waiter.leave(""), Some(1));
}
