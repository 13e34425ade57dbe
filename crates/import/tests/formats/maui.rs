//! Maui's configuration and windows.

use crate::{assert_listed, assert_policy, assert_usage, attempt, imported, refused};

pub(crate) const SITE: &str = "SERVERHOST head
FSPOLICY DEDICATEDPES% # by equivalents
FSINTERVAL 1:00:00
FSDEPTH 2
FSDECAY 0.5
FSWEIGHT 100
FSCAP 500
FSUSERWEIGHT 10
XFACTORWEIGHT 3
XFACTORCAP 20
RESERVATIONDEPTH 4
USERCFG[bob] FSTARGET=25+ MAXJOB=1
USERCFG[bob] MAXMEM=2048 QLIST=fast ADEF=lab
USERCFG[DEFAULT] FSTARGET=10 MAXJOB=2,8 MAXPROC=64
ACCOUNTCFG[DEFAULT] PRIORITY=5
ACCOUNTCFG[lab] FSTARGET=40- MAXJOB[USER]=3 \\
    MAXNODE=4
";

#[test]
fn the_formula_targets_and_limits_are_carried() {
    let imported = imported(SITE);
    assert_policy(
        &imported,
        r#"
        order = "priority"
        measure = "dominant"
        history = { base = "delivered", windows = { length = "1h", count = 2, decay = 0.5 } }
        backfill.reservations = 4
        priority.relative_targets = true
        priority.fair_share = { weight = 100, cap = 500, user = 10 }
        priority.service = { queue_time = 1, expansion = { weight = 3, cap = 20 } }
        user."*" = { target = "10%", soft_max_running = 2, max_running = 8, max.cpu = 64 }
        user.bob = { target = "at least 25%", soft_max_running = 1, max_running = 1, max = { cpu = 64, memory = "2GiB" } }
        queue."*".priority = 5
        queue.lab = { priority = 5, target = "at most 40%", each_user.max_running = 3 }
        qos.fast.members = ["bob"]
        placement = [{ who = ["bob"], queue = "lab" }]"#,
    );
    assert_listed(&imported, "Dropped", "line 16: ACCOUNTCFG[lab] MAXNODE = 4", "not nodes");
    assert_eq!(imported.usage_script, None);
}

#[test]
fn fair_share_is_off_without_a_policy() {
    let imported = imported("FSUSERWEIGHT 10");
    assert!(!imported.policy.contains("fair_share"));
    assert_listed(&imported, "Dropped", "FSUSERWEIGHT", "without FSPOLICY");
}

#[test]
fn windows_fade_by_age_and_keep_the_sums_of_users_and_accounts() {
    // Two windows with a decay of a half weigh 5400 seconds.
    let latest = "# FS Data File (Duration: 3600 seconds)\nuser bob 54000.000\nacct lab 54000\nsched total 54000";
    let earlier = "User bob 21600\nUser jane 43200\nAccount lab 43200\nQOS fast 10800\nTOTAL 64800";
    let files =
        [("FS.3600", earlier), ("FS.0", earlier), ("maui.cfg", SITE), ("stats/FS.7200", latest)];
    let imported = attempt(&files).unwrap();
    let expected =
        [("user:jane", 2.0), ("qos:fast", 1.0), ("user:lab/bob", 12.0), ("user:lab/jane", 2.0)];
    assert_usage(&imported, &expected);
    assert_listed(&imported, "Dropped", "FS.0:1", "older than FSDEPTH");
    let error = attempt(&[("FS.0", earlier), ("copy", latest)]).unwrap_err();
    assert!(error.to_string().starts_with("copy:1: only its name"), "{error}");
}

#[test]
fn faults_are_named() {
    refused("FSDEPTH 7\nFSINTERVAL 1d", "site:2:", "not a duration");
    refused("FSDEPTH 7\nFSDECAY 0,8", "site:2:", "ambiguous");
    refused("FSDEPTH 7\nFSDECAY 8", "site:2: FSDECAY", "must be from");
    refused("FSDEPTH 7\nUSERCFG[bob FSTARGET=1", "site:2:", "lacks its ]");
    refused("user bob 1\nuser jane", "site:2:", "KIND NAME USAGE");
}
