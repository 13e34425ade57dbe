//! The commands that read a file and need no server.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::site::Site;
use crate::{Times, time};

/// A log of so many jobs, and configurations of a tenth as many users or a hundredth as many queues.
pub(crate) fn measure(size: u64) -> Times {
    let (site, mut random) = (Site::new(), fastrand::Rng::with_seed(1));
    let mut job = |number: u64| {
        let (user, cpus, seconds) = (random.u8(..70), 1 << random.u8(..6), random.u32(1..3600));
        format!("user{user},{}s,{seconds},{cpus},{}GiB\n", number * 25, cpus * random.u32(1..8))
    };
    site.write(
        "log.csv",
        format!("user,submit,runtime,cpus,memory\n{}", (0..size).map(&mut job).join("")),
    );
    let account = |lab: u64| {
        let users = (0..10).map(|it| format!("User - 'user{lab}x{it}':Fairshare={}\n", it + 1));
        format!(
            "Parent - 'root'\nAccount - 'lab{lab}':Fairshare=5\nParent - 'lab{lab}'\n{}",
            users.format("")
        )
    };
    site.write("slurm.cfg", format!("Cluster - 'wide'\n{}", (0..size / 100).map(account).join("")));
    let queue = |it| {
        format!(
            "<queue name='lab{it}'><weight>2</weight><maxRunningApps>9</maxRunningApps></queue>"
        )
    };
    site.write(
        "fair.xml",
        format!("<allocations>{}</allocations>", (0..size / 100).map(queue).join("\n")),
    );
    let labs = || (0..size / 100).map(|it| format!("lab{it}"));
    let role = |lab| json!({"role": lab, "weight": 2.5});
    site.write("weights.json", Value::from_iter(labs().map(role)).to_string());
    let quotas = labs().map(|it| format!("GROUP_QUOTA_{it} = 10\n")).join("");
    site.write("condor_config", format!("GROUP_NAMES = {}\n{quotas}", labs().join(", ")));
    let user = |it| format!("USERCFG[user{it}] FSTARGET=5 MAXJOB={}\n", 1 + it % 9);
    site.write("maui.cfg", format!("FSPOLICY DEDICATEDPS\n{}", (0..size / 10).map(user).join("")));
    site.write("policy.toml", site.run("import slurm.cfg").ok());
    [
        ("import of Slurm's users", "import slurm.cfg"),
        ("import of YARN's queues", "import fair.xml"),
        ("import of Mesos's roles", "import weights.json"),
        ("import of HTCondor's groups", "import condor_config"),
        ("import of Maui's users", "import maui.cfg"),
        ("policy check", "policy check policy.toml"),
        ("simulate on a pool", "simulate log.csv --cpus 1024"),
        (
            "simulate on nodes",
            "simulate log.csv --nodes 16 --cpus 64 --memory 256GiB --html report.html",
        ),
    ]
    .map(|(what, line)| (what, time(&site, line)))
    .into()
}
