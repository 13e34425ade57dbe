//! `top`.

use crate::site::terminal::Terminal;
use crate::site::{Site, UNTIL_GO};

#[test]
fn top_follows_the_cluster_through_a_restart_and_gives_the_terminal_back() {
    let mut site = Site::up("--cpus 2", "");
    let mut top = Terminal::open(&site, "top --every 0.1s");
    top.expect("", "0 running, 0 waiting");
    site.submit("--as bob --name sweep --array 1-5", UNTIL_GO);
    for shown in ["2 running, 3 waiting", "2 of 2 CPUs", "bob     ████", "sweep", "2/2"] {
        top.expect("", shown);
    }
    let line = site.stop("up", nix::sys::signal::Signal::SIGKILL);
    top.expect("", "trying again");
    site.start(&line);
    site.await_server();
    site.write_program("a\x1b[31m", "true");
    site.run("submit --hold -- './a\x1b[31m'").ok();
    top.expect("j", r"a\u{1b}[31m");
    top.expect("q", "\x1b[?1049l");
    assert_eq!(top.leave(""), Some(0));
    let frame = site.run("top").ok();
    assert!(frame.contains("sweep") && !frame.contains('\x1b'), "{frame}");
}
