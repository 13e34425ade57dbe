//! A full disk refuses new work cleanly, and loses nothing.

use std::fs::{self, File};
use std::io::Write;

use nix::mount::{MntFlags, umount2};

use crate::site::{UNTIL_GO, eventually, is_alive, run};
use crate::{mount_empty, site_with_accounts};

#[test]
fn a_full_disk_refuses_new_work_and_loses_nothing() {
    let mut site = site_with_accounts();
    fs::create_dir(&site.state).unwrap();
    mount_empty(&site.state, "size=8m,mode=755");
    site.start_up("--cpus 2", "");
    let ends = site.submit("", &format!("{UNTIL_GO}; echo > finished; exit 5"));
    let hog = site.submit("", "echo $$ > hog; sleep 300");
    let hogs_pid = site.await_line("hog").parse().unwrap();
    let note = "echo $APPORTION_JOB_ID >> runs";
    let mut acknowledged = vec![site.submit("", note)];

    let mut filler = File::create(site.state.join("filler")).unwrap();
    let mut fill = || while filler.write_all(&[0; 4096]).is_ok() {};
    // The store has some room of its own, and what it takes in until that is gone must be kept.
    let refusals = (0..2000).filter_map(|number| {
        fill();
        let ran = run(site.shell("submit", "", note).env("BULK", format!("{number:0>50000}")));
        acknowledged.extend(ran.stdout.trim().parse::<u64>());
        (ran.code != 0).then(|| ran.refused("disk is full"))
    });
    assert_eq!(refusals.take(5).count(), 5);

    assert_eq!(site.jobs("").len(), 2 + acknowledged.len());
    site.run("shares").ok();
    site.run(&format!("cancel {hog}")).ok();
    eventually("the cancelled job died", || !is_alive(hogs_pid));
    site.write("go", "");
    site.await_line("finished");

    drop(filler);
    fs::remove_file(site.state.join("filler")).unwrap();
    eventually("every job ended", || site.jobs("").is_empty());
    assert_eq!(
        (&site.job(ends)["exit_code"], &site.job(hog)["state"]),
        (&5.into(), &"cancelled".into())
    );
    site.crash_and_restart("up");
    site.await_server();
    let mut runs: Vec<u64> = site.read("runs").lines().map(|id| id.parse().unwrap()).collect();
    runs.sort_unstable();
    assert_eq!((runs, site.jobs("--all").len()), (acknowledged.clone(), 2 + acknowledged.len()));
    site.run("run -- true").ok();
    umount2(&site.state, MntFlags::MNT_DETACH).unwrap();
}
