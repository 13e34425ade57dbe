//! The commands that read a file and need no server.

use itertools::Itertools;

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
    site.write("policy.toml", site.run("import slurm.cfg").ok());
    [
        ("import of Slurm's users", "import slurm.cfg"),
        ("import of YARN's queues", "import fair.xml"),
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
