//! Another scheduler's files become a policy and past usage on a running server.

use std::process::Command;

use crate::site::{Site, run};

/// With a half-life of an hour, one CPU that is always held comes to 5194 seconds.
const SHARES: &str = "Account|User|RawShares|RawUsage\nroot|||41550\n lab||3|41550\n  \
                      lab|bob|1|31162\n  lab|-j'; touch $(echo oops) #|1|10388\n";

#[test]
fn a_site_moves_over_with_its_past_usage() {
    let site = Site::up("--cpus 16 --memory 8GiB", "");
    site.write(
        "slurm.conf",
        "PriorityWeightFairshare=100\nPriorityDecayHalfLife=60\nMaxJobCount=9\n",
    );
    site.write("shares", SHARES);
    assert!(site.run("import slurm.conf shares").stderr.contains("add --usage"));

    let ran = site.run("import slurm.conf shares --usage usage.sh");
    assert!(ran.stderr.contains("0 approximated, 1 dropped"), "{ran:?}");
    site.write("imported.toml", ran.ok());
    site.run("policy check imported.toml").ok();
    site.run("policy apply imported.toml").ok();
    let path = format!("{}:/usr/bin:/bin", site.binary.parent().unwrap().display());
    let mut shell = Command::new("/bin/sh");
    shell.arg("usage.sh").current_dir(&site.work);
    run(shell.env("PATH", path).env("APPORTION_DIR", &site.state)).ok();

    let rows = site.run("usage --json").json();
    let percent = |who: &str| {
        let row = rows.as_array().unwrap().iter().find(|row| row["who"] == who);
        (row.unwrap_or_else(|| panic!("{rows}"))["usage"].as_f64().unwrap() * 100.0).round()
    };
    assert_eq!([percent("lab/bob"), percent("lab/-j'; touch $(echo oops) #")], [75.0, 25.0]);
    assert!(!site.work.join("oops").exists());
}

#[test]
fn a_refusal_prints_no_policy_and_overwrites_nothing() {
    let site = Site::new();
    site.write("maui.cfg", "FSDEPTH 7\nFSDECAY most\n");
    site.write("shares", SHARES);
    site.run("import maui.cfg").refused("maui.cfg:2: FSDECAY: \"most\" is not a number");
    site.run("import missing").refused("cannot read missing");
    site.run("import --usage maui.cfg shares").refused("cannot create maui.cfg");
    assert!(site.read("maui.cfg").starts_with("FSDEPTH"));
}
