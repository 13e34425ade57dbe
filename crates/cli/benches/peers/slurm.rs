//! A throwaway Slurm cluster of one node, set for speed: no accounting, cgroups or logging.

use std::net::TcpListener;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::site::{Site, eventually, run};

pub(crate) struct Slurm(Site);

impl Slurm {
    /// `None` if it is not installed.
    pub(crate) fn start(cpus: u32) -> Option<Self> {
        let Ok(version) = Command::new("slurmctld").arg("-V").output() else {
            println!("skipping Slurm: it is not installed");
            return None;
        };
        print!("{}", String::from_utf8_lossy(&version.stdout));
        let mut slurm = Self(Site::new());
        let host = nix::unistd::gethostname().expect("it has one").display().to_string();
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").expect("a port is free"));
        let [controller, worker] = listeners.map(|it| it.local_addr().expect("it is bound").port());
        let folder = slurm.0.root.path().display().to_string();
        let settings = format!(
            "ClusterName=bench\nSlurmUser=root\nSlurmctldHost={host}
             CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
             SlurmctldPort={controller}\nSlurmdPort={worker}\nAuthInfo=socket={folder}/munge
             StateSaveLocation={folder}/saved\nSlurmdSpoolDir={folder}/spool
             SlurmctldPidFile={folder}/controller.pid\nSlurmdPidFile={folder}/worker.pid
             SlurmctldDebug=error\nSlurmdDebug=error\nMailProg=/bin/true
             ProctrackType=proctrack/pgid\nTaskPlugin=task/none\nSelectType=select/cons_tres
             SelectTypeParameters=CR_CPU\nPriorityType=priority/multifactor\nMaxJobCount=100000
             SchedulerParameters=sched_min_interval=0,batch_sched_delay=0,default_queue_depth=1000
             MinJobAge=10\nReturnToService=2\nSlurmdParameters=config_overrides
             NodeName={host} CPUs={cpus}\nPartitionName=all Nodes=ALL Default=YES\n"
        );
        slurm.0.write("slurm.conf", settings.replace("\n             ", "\n"));
        slurm.0.write("cgroup.conf", "CgroupPlugin=cgroup/v1\n");
        run(Command::new("mungekey").args(["--create", "--keyfile", &format!("{folder}/key")]))
            .ok();
        slurm.start_daemon(&format!(
            "munged --foreground --force --num-threads 10 --socket {folder}/munge \
             --key-file {folder}/key --pid-file {folder}/munge.pid --seed-file {folder}/random"
        ));
        eventually("munged listened", || slurm.0.root.path().join("munge").exists());
        slurm.start_daemon("slurmctld -D");
        slurm.start_daemon("slurmd -D");
        eventually("Slurm's node was idle", || {
            run(&mut slurm.command("sinfo")).stdout.contains("idle")
        });
        Some(slurm)
    }

    fn start_daemon(&mut self, line: &str) {
        let words: Vec<_> = line.split_whitespace().collect();
        let mut command = self.command(words[0]);
        command.args(&words[1..]);
        self.0.start_as(line, command);
    }

    pub(crate) fn command(&self, name: &str) -> Command {
        let mut command = Command::new(name);
        command.current_dir(&self.0.work).env("SLURM_CONF", self.0.work.join("slurm.conf"));
        command
    }

    /// `sbatch --wait` looks too seldom to time this by.
    pub(crate) fn run_array(&self, tasks: u32) {
        let array = format!("--array=1-{tasks}");
        run(self.command("sbatch").args([&array, "--output=/dev/null", "--wrap=/bin/true"])).ok();
        while !run(self.command("squeue").arg("--noheader")).ok().is_empty() {
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
    }
}

impl Drop for Slurm {
    /// Its controller has a child, which outlives one that is killed outright.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0.stop("slurmctld", Signal::SIGTERM);
        }
    }
}
