//! The added order, in the simulator and in a server.

#[path = "../../../crates/cli/tests/site/mod.rs"]
mod site;

use site::{Site, UNTIL_GO};

#[test]
fn the_simulator_serves_the_shortest_first() {
    let site = Site::new();
    let scenario = "policy.order = 'shortest-first'
        nodes = [{ cpu = 1 }]
        jobs = [
            { user = 'bob', name = 'long', cpu = 1, time = '3h' },
            { user = 'jane', name = 'short', cpu = 1, time = '1h' },
        ]
        expect = [{ job = 'short', started = '0s' }, { job = 'long', started = '1h' }]";
    site.write("scenario.toml", scenario);
    site.run("simulate scenario.toml").ok();
    site.write("fifo.toml", "order = 'fifo'");
    assert_eq!(site.run("simulate scenario.toml --policy fifo.toml").code, 1);
}

#[test]
fn the_server_does_too_and_after_a_restart() {
    let mut site = Site::up("--cpus 1", "order = 'shortest-first'");
    site.submit("", UNTIL_GO);
    let ids = ["3h", "1h", "2h"]
        .map(|time| site.submit(&format!("--time {time}"), &format!("echo {time} >> served")));
    site.crash_and_restart("up");
    site.await_server();
    site.write("go", "");
    site.run(&format!("wait {} {} {}", ids[0], ids[1], ids[2])).ok();
    assert_eq!(site.read("served"), "1h\n2h\n3h\n");
}
