//! `apportion up` with its defaults, beside Slurm, HyperQueue, HTCondor and `xargs`, each with 64
//! slots on this machine. `bench/run peers` installs them and runs this, as root. `PEERS` names the
//! folder that it installs in, and a peer that is missing is skipped.

#[path = "../../tests/site/mod.rs"]
mod site;
mod slurm;
#[path = "../timing/mod.rs"]
mod timing;

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use apportion_api::{Client, NewJob};
use itertools::Itertools;

use crate::site::{Site, run};
use crate::slurm::Slurm;
use crate::timing::{is_wanted, job, median, our_slurm, submit, timed};

const SLOTS: u32 = 64;
const ROUNDS: usize = 5;
const TASKS: u32 = 5000;
/// The slower peers would take minutes over more.
const FEW_TASKS: u32 = 320;
const STARTS: usize = 20;
const SUBMISSIONS: u32 = 200;
const WAITING: u32 = 20_000;
const PAUSE: Duration = Duration::from_millis(50);
const CLOCK: [&str; 2] = ["date", "+%s%N"];

/// Those that the peers' scripts print too are named as they are there.
const WORK: [(&str, &str); 6] = [
    ("array", "Jobs of /bin/true a second, over 5,000, or 320 for Slurm and HTCondor"),
    ("command", "Submit to process start by a command, in ms"),
    ("api", "The same by the API"),
    ("submissions", "Submissions a second by a command"),
    ("listing", "Listing 20,000 waiting jobs, in ms"),
    ("one", "Listing one of them, in ms"),
];

/// A sample for each round, by the work and who did it.
#[derive(Default)]
struct Figures(BTreeMap<(&'static str, &'static str), Vec<f64>>);

impl Figures {
    fn add(&mut self, work: &'static str, side: &'static str, figure: f64) {
        self.0.entry((work, side)).or_default().push(figure);
    }

    fn add_rate<T>(
        &mut self,
        work: &'static str,
        side: &'static str,
        count: u32,
        all: impl FnOnce() -> T,
    ) {
        self.add(work, side, f64::from(count) / timed(all).as_secs_f64());
    }

    /// `start` returns what [`CLOCK`] printed in a job.
    fn add_delay(
        &mut self,
        work: &'static str,
        side: &'static str,
        mut start: impl FnMut() -> String,
    ) {
        let sample = |_| {
            std::thread::sleep(PAUSE);
            let before = SystemTime::UNIX_EPOCH.elapsed().expect("it is after 1970");
            Duration::from_nanos(start().trim().parse().expect("date prints a number")) - before
        };
        self.add(work, side, median((0..STARTS).map(sample)).as_secs_f64() * 1e3);
    }

    /// From a peer's script, which prints a line such as `array 700` for each.
    fn add_printed(&mut self, side: &'static str, command: &mut Command) {
        for (work, figure) in run(command).ok().lines().filter_map(|it| it.split_once(' ')) {
            let work = WORK.iter().find(|it| it.0 == work).expect("the work is known").0;
            self.add(work, side, figure.parse().expect("it is a number"));
        }
    }

    fn print(&self) {
        for (work, heading) in WORK {
            println!("{heading}");
            for ((_, side), all) in self.0.iter().filter(|((of, _), _)| *of == work) {
                let (least, most) = all.iter().minmax().into_option().expect("there is a sample");
                println!("  {side:<22}{:>9.1}  ({least:.1} to {most:.1})", median(all));
            }
        }
    }
}

/// Runs a peer's script where it can reach nothing else, and leaves no process behind.
fn isolated(program: &Path, script: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--net", "--pid", "--kill-child", "--mount-proc", "sh", "-c"]);
    command.args([r#"ip link set lo up && exec "$@""#, "sh"]).arg(program);
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/peers").join(script));
    command.arg(SLOTS.to_string());
    command
}

fn installed(name: &str, path: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PEERS").map(|it| Path::new(&it).join(path));
    let found = path.filter(|it| it.exists());
    if found.is_none() {
        println!("skipping {name}: it is not installed");
    }
    found
}

/// Each gives a command of Slurm's by its name.
type Commands<'a> = Vec<(&'static str, Box<dyn Fn(&str) -> Command + Sync + 'a>)>;

fn hold(command: &dyn Fn(&str) -> Command, count: u32) {
    (0..count).for_each(|_| drop(run(command("sbatch").args(["--hold", "--wrap", "true"])).ok()));
}

fn our_jobs(site: &Site, figures: &mut Figures) {
    let bare = format!("seq {TASKS} | xargs -P{SLOTS} -n1 /bin/true");
    figures.add_rate("array", "xargs", TASKS, || run(Command::new("sh").args(["-c", &bare])).ok());
    figures.add_rate("array", "Apportion", TASKS, || {
        let id =
            site.run(&format!("submit --array 1-{TASKS} --output /dev/null -- /bin/true")).id();
        site.run(&format!("wait {id}")).ok()
    });
    figures.add_rate("array", "Apportion, with logs", TASKS, || {
        let id = site.run(&format!("submit --array 1-{TASKS} -- /bin/true")).id();
        site.run(&format!("wait {id}")).ok()
    });
    figures.add_delay("command", "no scheduler", || run(Command::new(CLOCK[0]).arg(CLOCK[1])).ok());
    figures.add_delay("command", "Apportion", || {
        site.run(&format!("run -- {}", CLOCK.join(" "))).ok()
    });
    figures
        .add_delay("command", "Apportion's srun", || run(our_slurm(site, "srun").args(CLOCK)).ok());
    let mut client = Client::connect(&site.state).expect("the server is up");
    let output = site.work.join("started");
    let path = Some(output.as_os_str().as_encoded_bytes().to_vec().into());
    let clock = NewJob { output: path, ..job(&["/bin/date", CLOCK[1]], 2048) };
    figures.add_delay("api", "Apportion", || {
        submit(&mut client, clock.clone());
        std::thread::sleep(PAUSE);
        let started = site.await_line("started");
        std::fs::remove_file(&output).map(|()| started).expect("it is ours")
    });
}

fn jobs(site: &Site, slurm: Option<&Slurm>, figures: &mut Figures) {
    let hyperqueue = installed("HyperQueue", "hyperqueue/bin/python");
    for _ in 0..ROUNDS {
        our_jobs(site, figures);
        if let Some(python) = &hyperqueue {
            let mut script = isolated(python, "run_hyperqueue.py");
            figures
                .add_printed("HyperQueue", script.arg(TASKS.to_string()).current_dir(&site.work));
        }
        if let Some(slurm) = slurm {
            figures.add_rate("array", "Slurm", FEW_TASKS, || slurm.run_array(FEW_TASKS));
            figures.add_delay("command", "Slurm", || run(slurm.command("srun").args(CLOCK)).ok());
        }
    }
    if let Some(root) =
        installed("HTCondor", "htcondor/installed").as_deref().and_then(Path::parent)
    {
        let mut script = isolated(Path::new("bash"), "run_htcondor.sh");
        figures.add_printed("HTCondor", script.arg(FEW_TASKS.to_string()).arg(root));
    }
}

fn backlog(site: &Site, sides: &Commands, figures: &mut Figures) {
    for _ in 0..ROUNDS {
        for (side, command) in sides {
            figures.add_rate("submissions", side, SUBMISSIONS, || hold(command, SUBMISSIONS));
        }
        let each = |line| (0..SUBMISSIONS).for_each(|_| drop(site.run(line).ok()));
        figures.add_rate("submissions", "apportion submit", SUBMISSIONS, || each("submit -- true"));
        let bare = || (0..SUBMISSIONS).for_each(|_| drop(run(&mut Command::new("/bin/true")).ok()));
        figures.add_rate("submissions", "/bin/true", SUBMISSIONS, bare);
    }
    let all = site.jobs("");
    let unheld = all.iter().filter(|it| it["state"] == "pending" && it["wait"] != "held");
    let unheld = unheld.map(|it| it["id"].to_string());
    run(site.command("cancel").args(unheld)).ok();
    let listing = |command: &dyn Fn(&str) -> Command, options: &[&str]| {
        run(command("squeue").arg("--noheader").args(options)).ok()
    };
    for (_, command) in sides {
        let half = (WAITING - ROUNDS as u32 * SUBMISSIONS) / 2;
        std::thread::scope(|scope| (0..2).for_each(|_| drop(scope.spawn(|| hold(command, half)))));
    }
    // A job that waits for room takes us longer to list than one that is held.
    let held = listing(&sides[0].1, &["--states", "PD", "--format", "%i"]);
    run(site.command("release").args(held.lines())).ok();
    // Slurm is still writing its state.
    std::thread::sleep(Duration::from_secs(10));
    for (_, (side, command)) in (0..3 * ROUNDS).cartesian_product(sides) {
        let mut all = String::new();
        figures.add("listing", side, timed(|| all = listing(command, &[])).as_secs_f64() * 1e3);
        assert_eq!(all.matches(" PD ").count(), WAITING as usize);
        let id = all.split_whitespace().next().expect("a line starts with its id");
        figures.add("one", side, timed(|| listing(command, &["-j", id])).as_secs_f64() * 1e3);
    }
}

fn main() {
    // Cargo sets it, and every command of every side would look there for its libraries.
    if std::env::var_os("LD_LIBRARY_PATH").is_some() {
        let mut again = Command::new(std::env::current_exe().expect("this program has a path"));
        panic!("{}", again.args(std::env::args_os().skip(1)).env_remove("LD_LIBRARY_PATH").exec());
    }
    let (site, slurm) = (Site::up(&format!("--cpus {SLOTS}"), ""), Slurm::start(SLOTS));
    site.run("slurm install bin").ok();
    let mut figures = Figures::default();
    if is_wanted("jobs") {
        jobs(&site, slurm.as_ref(), &mut figures);
    }
    if is_wanted("backlog") {
        // As on a busy site, what is submitted waits.
        let blocker = site.submit(&format!("--cpus {SLOTS} --protect"), site::UNTIL_GO);
        site.await_state(blocker, "running");
        let mut sides: Commands = vec![("Apportion", Box::new(|name| our_slurm(&site, name)))];
        if let Some(slurm) = &slurm {
            sides.push(("Slurm", Box::new(|name| slurm.command(name))));
        }
        backlog(&site, &sides, &mut figures);
    }
    figures.print();
}
