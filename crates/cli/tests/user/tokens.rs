//! Tokens, sign-in links, and where the API may be served.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::site::{Site, eventually};

#[test]
fn a_token_is_stored_hashed_outlasts_a_crash_and_takes_its_offspring_with_it() {
    let mut site = Site::up("--cpus 1", "");
    let parent = site.api("--name laptop --for 1d");
    let made = parent.ok("POST /v1/tokens", &json!({"name": "child", "lifetime": "9d"}));
    let brief = site.api("--for 1s");
    site.crash_and_restart("up");
    site.await_server();
    let [parent, child, brief] =
        [&parent.token, made["token"].as_str().unwrap(), &brief.token].map(|it| site.api_with(it));
    eventually("the brief one expired", || brief.status("/v1/me") == 401);
    let listed = site.run("token list --json").json();
    assert_eq!(
        [&listed[0]["name"], &listed[1]["name"], &listed[2]],
        [&json!("laptop"), &json!("child"), &Value::Null]
    );
    assert_eq!(listed[0]["expires"], listed[1]["expires"]);
    for file in ["state.db", "state.db-wal"] {
        let stored = std::fs::read(site.state.join(file)).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&stored).contains(&parent.token[10..]));
    }
    assert_eq!(child.status("/v1/me"), 200);
    site.run(&format!("token revoke {}", listed[0]["id"])).ok();
    assert_eq!([parent.status("/v1/me"), child.status("/v1/me")], [401; 2]);
    site.crash_and_restart("up");
    site.await_server();
    assert_eq!(site.api_with(&child.token).status("/v1/me"), 401);
    site.run("token revoke nonesuch").refused("no token");
}

#[test]
fn a_link_works_once_and_only_a_walls_token_outlasts_the_server() {
    let mut site = Site::up("--cpus 1", "");
    let [browser, wall] = ["web", "web --wall"].map(|command| {
        let code = site.api_with(site.run(command).ok().trim().split_once('#').unwrap().1);
        assert_eq!(code.status("/v1/me"), 401);
        let token = code.ok("POST /sign-in", &Value::Null)["token"].as_str().unwrap().to_owned();
        code.refused("POST /sign-in", &Value::Null, 401, "has been used");
        site.api_with(&token)
    });
    browser.refused("POST /v1/tokens", &json!({"name": "more"}), 403, "a browser may not");
    let id = site.submit("--hold", "secret");
    assert_eq!(
        [&browser, &wall].map(|it| it.get(&format!("/v1/jobs/{id}"))["private"].is_object()),
        [true, false]
    );
    wall.refused(&format!("POST /v1/jobs/{id}/cancel"), &Value::Null, 403, "read-only");
    site.crash_and_restart("up");
    site.await_server();
    assert_eq!([&browser, &wall].map(|it| site.api_with(&it.token).status("/")), [401, 200]);
    let wall = site.api_with(&wall.token);
    wall.ok(
        &format!("DELETE /v1/tokens/{}", wall.get("/v1/me")["token"].as_str().unwrap()),
        &Value::Null,
    );
    assert_eq!(wall.status("/"), 401);
}

#[test]
fn a_restore_brings_no_token_back() {
    let mut site = Site::server("");
    let token = site.api("").token;
    site.run("backup copy.db").ok();
    site.stop("server", Signal::SIGTERM);
    site.state = site.root.path().join("restored");
    site.run("restore copy.db").ok();
    site.start("server");
    site.await_server();
    assert_eq!(site.api_with(&token).status("/v1/me"), 401);
    assert_eq!(site.api("").get("/v1/events?after=0")["events"][0]["kind"], "gap");
}

#[test]
fn a_token_lasts_no_longer_than_the_trust_in_the_machine_that_it_was_made_on() {
    let mut site = Site::server("");
    site.start(&site.agent_line("login", &site.invite("--login --trust admins")));
    site.await_node("login", "login");
    let api = site.api_with(site.run_on("login", "token create").ok().trim());
    assert_eq!(api.get("/v1/me")["admin"], true);
    site.run("node trust users login").ok();
    api.refused("GET /v1/me", &Value::Null, 401, "no longer trusted");
}

#[test]
fn beyond_loopback_needs_a_certificate_and_the_dashboard_can_be_off() {
    let site = Site::new();
    site.run("server --web 0.0.0.0").refused("--web-certificate");
    site.write("empty.pem", "");
    site.run("server --web-certificate empty.pem --web-key empty.pem")
        .refused(&format!("certificate in PEM from {}/empty.pem", site.work.display()));
    site.run("server --web-url head/dashboard").refused("https://");
    Site::server("--web off").run("web").refused("--web off");
}
