//! A job can open only its own GPUs. The stand-ins are devices that no driver answers for.

use std::process::Command;

use nix::mount::{MsFlags, mount};

use crate::site::{Site, UNTIL_GO, run};
use crate::users::run_as;
use crate::{NONE, mount_empty, site_with_accounts};

/// The kernel refuses a closed one before it finds that there is no driver.
const LOOK: &str = r#"sh -c 'for gpu in 0 1 2; do LC_ALL=C cat dev/gpu$gpu 2>&1 | grep -q "not permitted" || echo $gpu; done'"#;

fn check_only_its_own(mut site: Site) {
    std::fs::create_dir(site.work.join("dev")).unwrap();
    mount_empty(site.work.join("dev"), "mode=755");
    for minor in ["0", "1", "2"] {
        let file = site.work.join(format!("dev/gpu{minor}"));
        run(Command::new("mknod").args(["-m", "666"]).arg(file).args(["c", "4000", minor])).ok();
    }
    site.start_up("--cpus 4 --gpu-device dev/gpu0,dev/gpu1,dev/gpu2", "");
    let first = run_as(&site, "jane", &format!("submit --gpus 1 -- sh -c '{UNTIL_GO}'")).id();
    site.await_state(first, "running");
    // In turn, so that each may be handed the cgroup of the one before.
    for (gpus, open) in [(2, "1\n2\n"), (0, ""), (1, "1\n"), (0, "")] {
        assert_eq!(run_as(&site, "bob", &format!("run --gpus {gpus} -- {LOOK}")).ok(), open);
    }
    assert_eq!(run_as(&site, "jane", &format!("exec {first} -- {LOOK}")).ok(), "0\n");
    // CUDA counts only those that it can open.
    assert_eq!(run_as(&site, "bob", "run --gpus 2 -- printenv CUDA_VISIBLE_DEVICES").ok(), "0,1\n");
    assert!(!site.log().contains("CUDA_VISIBLE_DEVICES"), "{}", site.log());
    nix::mount::umount(&site.work.join("dev")).unwrap();
}

#[test]
fn by_this_machines_own_cgroups() {
    check_only_its_own(site_with_accounts());
}

#[test]
fn by_cgroup_v2_alone() {
    let site = site_with_accounts();
    mount_empty("/sys/fs/cgroup", "mode=755");
    mount(Some("cgroup2"), "/sys/fs/cgroup", Some("cgroup2"), MsFlags::empty(), NONE).unwrap();
    check_only_its_own(site);
}

#[test]
fn an_agent_that_cannot_close_them_says_so() {
    let site = Site::up("--gpus 2", "");
    site.await_log("only by CUDA_VISIBLE_DEVICES");
    assert!(site.run("doctor").stdout.contains("only by CUDA_VISIBLE_DEVICES"));
}
