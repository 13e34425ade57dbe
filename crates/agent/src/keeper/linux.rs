//! The real machine, as a keeper uses it.

use std::ffi::OsString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use apportion_api::keeper::{Launch, Setup, Status};
use rustix::process::{Pid, Signal, getpid, kill_process};

use super::journal::Record;
use super::kernel::{Failure, Kernel, Quarters, Reaped};
use super::pool::Pool;
use super::spawn::{self, Report, Site};
use super::steps::Steps;
use super::{processes, reap, tidy};
use crate::cgroup::{Hierarchy, Limits};

#[derive(Debug)]
pub(super) struct Linux {
    folder: OsString,
    boot: String,
    pub(super) setup: Setup,
    pub(super) cgroups: Option<Pool>,
    pub(super) steps: Steps,
    reports: Vec<(Pid, Report)>,
}

impl Linux {
    pub(super) fn new(folder: &Path) -> io::Result<Self> {
        let identity = std::fs::metadata(folder)?;
        let name = format!("apportion-{}-{}", identity.dev(), identity.ino());
        Ok(Self {
            folder: folder.into(),
            boot: procfs::sys::kernel::random::boot_id().map_err(io::Error::other)?,
            setup: Setup::default(),
            cgroups: Hierarchy::find().map(|own| Pool::new(own.child(&name))).transpose()?,
            steps: Steps::default(),
            reports: Vec::new(),
        })
    }
}

impl Kernel for Linux {
    fn boot(&self) -> &str {
        &self.boot
    }

    fn house(&mut self, launch: &Launch) -> io::Result<Quarters> {
        let others = (0..).zip(&self.setup.gpus).filter(|(it, _)| !launch.place.gpus.contains(it));
        let (numbers, mut devices): (Vec<u32>, Vec<_>) =
            others.filter_map(|(number, gpu)| Some((number, gpu.device?))).unzip();
        devices.extend(&self.setup.unoffered);
        let hidden_gpus = numbers.iter().map(|number| 1 << number).sum();
        let take = |pool: &mut Pool| pool.take(Limits::of(launch), hidden_gpus, &devices);
        // The folder may be one that anyone can write to, so nobody must be able to guess the name.
        let name = format!(
            "job-{}-{:08x}",
            launch.attempt.job,
            u32::from_ne_bytes(apportion_trust::random())
        );
        Ok(Quarters {
            cgroup: self.cgroups.as_mut().map(take).transpose()?,
            hidden_gpus,
            scratch: self.setup.scratch.join(name),
        })
    }

    fn spawn(&mut self, launch: &Launch, record: &Record) -> io::Result<Pid> {
        let ends = launch.attachment.map(|it| Steps::open(it.terminal)).transpose()?;
        let site = Site { setup: &self.setup, keeper: &self.folder, record };
        let (pid, report) = spawn::spawn(launch, site, ends.as_ref().map(|it| &it.1))?;
        if let Some((attachment, (ours, _))) = launch.attachment.zip(ends) {
            self.steps.add(attachment.id, pid, ours);
        }
        self.reports.extend(record.pid.is_none().then_some((pid, report)));
        Ok(pid)
    }

    fn outcome_of_spawn(&mut self, pid: Pid) -> Option<Result<(), Failure>> {
        let position = self.reports.iter().position(|it| it.0 == pid)?;
        self.reports[position].1.poll().inspect(|_| drop(self.reports.swap_remove(position)))
    }

    fn reap(&mut self) -> Option<Reaped> {
        reap::next().inspect(|it| self.steps.note_exit(it.pid, &it.status))
    }

    fn loose_children(&self) -> Vec<(Pid, Option<Pid>)> {
        let children = self.cgroups.is_none().then(|| processes::children(getpid()));
        children.into_iter().flatten().map(|pid| (pid, processes::session(pid))).collect()
    }

    fn with_descendants(&self, roots: Vec<Pid>) -> Vec<Pid> {
        processes::with_descendants(roots)
    }

    fn orphans(&self, record: &Record) -> Vec<Pid> {
        processes::of_orphaned(record.attempt, record.uid, record.first_process(), &self.folder)
    }

    fn signal(&mut self, pid: Pid, signal: Signal) {
        let _ = kill_process(pid, signal);
    }

    fn memory(&self, pids: &[Pid], limit: Option<u64>) -> u64 {
        processes::memory(pids, limit)
    }

    fn cpu_ms(&self, pids: &[Pid]) -> u64 {
        processes::cpu_ms(pids)
    }

    fn vacate(&mut self, record: &Record, now_ms: u64) -> Option<Pid> {
        let untouched = record.exit.as_ref().filter(|exit| {
            exit.status == Status::Exited(0)
                && exit.stopped.is_none()
                && record.kill_at_ms.is_none()
        });
        match (record.quarters.cgroup.clone(), &mut self.cgroups, untouched) {
            (Some(cgroup), Some(pool), Some(exit)) => {
                let kind = (record.limits, record.quarters.hidden_gpus);
                pool.give_back(cgroup, kind, exit.peak_memory.unwrap_or(0), now_ms);
            }
            (cgroup, ..) => cgroup.iter().for_each(Hierarchy::remove),
        }
        tidy::begin(Site { setup: &self.setup, keeper: &self.folder, record })
    }
}
