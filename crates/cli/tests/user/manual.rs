//! Runs the commands that the manual shows in `sh` blocks. Those in `bash` blocks need root, other
//! machines or a terminal, and a test beside the command line only parses them.

use std::path::Path;
use std::process::Command;

use crate::site::{Site, run};

/// Each page has a server of its own, which starts with a policy and with job 1 held.
fn follow(page: &str) -> String {
    let (root, site) = (Path::new(env!("CARGO_MANIFEST_DIR")), Site::new());
    run(Command::new("cp").arg("-r").arg(root.join("tests/samples/.")).arg(&site.work)).ok();
    std::os::unix::fs::symlink(&site.binary, site.work.join("apportion")).unwrap();
    for program in ["make", "python3", "train.sh"] {
        site.write_program(program, "true");
    }
    site.write("lab.toml", "[queue.lab]\nweight = 2\n");
    let text = std::fs::read_to_string(root.join("../..").join(page)).unwrap();
    let blocks =
        Vec::from_iter(text.split("```sh\n").skip(1).filter_map(|it| it.split("```").next()));
    assert!(!blocks.is_empty(), "{page} shows no commands");
    let script = format!(
        "set -e; PATH=$PWD:$PATH; trap 'apportion down' EXIT\n{}\n{}",
        if text.contains("\napportion up --detach") {
            ""
        } else {
            "apportion up --detach --cpus 8 --memory 16GiB; apportion submit --hold -- true"
        },
        blocks.concat()
    );
    let mut shell = Command::new("sh");
    run(shell
        .args(["-c", &script])
        .current_dir(&site.work)
        .env("APPORTION_DIR", &site.state)
        .env("HOME", &site.work))
    .ok()
}

#[test]
fn the_readme() {
    assert!(follow("README.md").contains("hello\n"));
}

#[test]
fn a_sweep_from_start_to_stop() {
    assert!(follow("docs/start.md").contains("\n100,200,300,400,500\n"));
}

#[test]
fn every_other_page() {
    for page in ["jobs", "waiting", "slurm", "policy", "limits", "import", "replay", "failures"] {
        follow(&format!("docs/{page}.md"));
    }
}
