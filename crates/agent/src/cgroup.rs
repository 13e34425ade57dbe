//! Control groups, v1 and v2, always beneath the one that we were started in.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use apportion_api::keeper::Launch;
use procfs::process::Process;
use rustix::fs::Access;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use crate::devices::{self, Device};

/// Under v2 a cgroup with limited children may hold no process, so ours move into this child.
const DAEMONS: &str = "apportion-daemons";

/// One cgroup, which under v1 is a folder for each controller.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Hierarchy {
    V1 { memory: PathBuf, cpu: Option<PathBuf>, freezer: Option<PathBuf>, devices: Option<PathBuf> },
    V2 { folder: PathBuf, memory: bool, cpu: bool },
}

/// What a job's cgroup enforces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Limits {
    pub(crate) millicpus: u64,
    pub(crate) memory: u64,
    pub(crate) memory_is_limit: bool,
}

impl Limits {
    pub(crate) fn of(&Launch { millicpus, memory, memory_is_limit, .. }: &Launch) -> Self {
        Self { millicpus, memory, memory_is_limit }
    }
}

/// Our own cgroup's folder for a v1 controller, or with none in the v2 hierarchy.
fn own_folder(controller: Option<&str>) -> Option<PathBuf> {
    let process = Process::myself().ok()?;
    let own = process.cgroups().ok()?.into_iter().find(|group| match controller {
        Some(name) => group.controllers.iter().any(|it| it == name),
        None => group.hierarchy == 0,
    })?;
    process.mountinfo().ok()?.into_iter().find_map(|mount| {
        let matches = match controller {
            Some(name) => mount.fs_type == "cgroup" && mount.super_options.contains_key(name),
            None => mount.fs_type == "cgroup2",
        };
        let folder =
            mount.mount_point.join(Path::new(&own.pathname).strip_prefix(&mount.root).ok()?);
        (matches && folder.join("cgroup.procs").exists()).then_some(folder)
    })
}

fn is_writable(folder: &Path) -> bool {
    let may_write = |path: &Path| rustix::fs::access(path, Access::WRITE_OK).is_ok();
    may_write(folder) && may_write(&folder.join("cgroup.procs"))
}

/// The tightest memory limit on our cgroup or any above it.
pub(crate) fn own_memory_limit() -> Option<u64> {
    let v1 = own_folder(Some("memory")).map(|folder| (folder, "memory.limit_in_bytes"));
    let (folder, file) = v1.or_else(|| Some((own_folder(None)?, "memory.max")))?;
    folder.ancestors().filter_map(|folder| read_number(folder, file)).min()
}

fn write(folder: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    File::options().write(true).open(folder.join(file))?.write_all(value.to_string().as_bytes())
}

/// Moves the calling process, which must have one thread, into a cgroup.
pub(crate) fn enter(entrance: &Path) -> io::Result<()> {
    File::options().write(true).open(entrance)?.write_all(b"0")
}

fn read(folder: &Path, file: &str) -> String {
    fs::read_to_string(folder.join(file)).unwrap_or_default()
}

fn read_number(folder: &Path, file: &str) -> Option<u64> {
    read(folder, file).trim().parse().ok()
}

fn make(folder: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).create(folder)
}

impl Hierarchy {
    /// Our own cgroup, if we may make children in it.
    pub(crate) fn find() -> Option<Self> {
        let writable = |controller| own_folder(controller).filter(|folder| is_writable(folder));
        match writable(Some("memory")) {
            Some(memory) => Some(Self::V1 {
                memory,
                cpu: writable(Some("cpu")),
                freezer: writable(Some("freezer")),
                devices: writable(Some("devices")),
            }),
            None => writable(None).map(Self::prepare_v2),
        }
    }

    fn prepare_v2(mut folder: PathBuf) -> Self {
        if folder.ends_with(DAEMONS) {
            folder.pop();
        }
        // `up --detach` is still waiting for us.
        let program = |pid: &str| fs::read_link(format!("/proc/{pid}/exe")).ok();
        let [own, parent] =
            [std::process::id(), std::os::unix::process::parent_id()].map(|it| it.to_string());
        let is_ours = |pid: &str| pid == own || (pid == parent && program(pid) == program(&own));
        let members = read(&folder, "cgroup.procs");
        let is_alone = !members.is_empty() && members.lines().all(is_ours);
        if is_alone && read(&folder, "cgroup.controllers").contains("memory") {
            let daemons = folder.join(DAEMONS);
            let _ = make(&daemons).and_then(|()| {
                members.lines().try_for_each(|pid| write(&daemons, "cgroup.procs", pid))
            });
        }
        // This is refused while others' processes share our cgroup, as a login shell's does. The
        // CPU controller alone would be let in, but would bar processes from the children.
        let memory = write(&folder, "cgroup.subtree_control", "+memory").is_ok();
        let cpu = memory && write(&folder, "cgroup.subtree_control", "+cpu").is_ok();
        Self::V2 { folder, memory, cpu }
    }

    pub(crate) fn limits_memory(&self) -> bool {
        !matches!(self, Self::V2 { memory: false, .. })
    }

    /// The first is the one that is asked who its members are.
    fn folders(&self) -> impl Iterator<Item = &PathBuf> {
        let folders = match self {
            Self::V1 { memory, cpu, freezer, devices } => {
                [Some(memory), cpu.as_ref(), freezer.as_ref(), devices.as_ref()]
            }
            Self::V2 { folder, .. } => [Some(folder), None, None, None],
        };
        folders.into_iter().flatten()
    }

    /// Names a child, without making it.
    pub(crate) fn child(&self, name: &str) -> Self {
        let below = |folder: &Option<PathBuf>| folder.as_ref().map(|folder| folder.join(name));
        match self {
            Self::V1 { memory, cpu, freezer, devices } => Self::V1 {
                memory: memory.join(name),
                cpu: below(cpu),
                freezer: below(freezer),
                devices: below(devices),
            },
            &Self::V2 { ref folder, memory, cpu } => {
                Self::V2 { folder: folder.join(name), memory, cpu }
            }
        }
    }

    /// Makes this cgroup as the parent of jobs'.
    pub(crate) fn make_parent(&self) -> io::Result<()> {
        self.folders().try_for_each(|folder| make(folder))?;
        if let Self::V2 { folder, memory, cpu } = self {
            for (controller, _) in [("+memory", memory), ("+cpu", cpu)].iter().filter(|it| *it.1) {
                write(folder, "cgroup.subtree_control", controller)?;
            }
            // A job's booking is protected only as far as its parent's is.
            if *memory {
                write(folder, "memory.low", "max")?;
            }
        }
        Ok(())
    }

    /// Makes this cgroup for a job. CPUs are a weight and not a cap, so idle time is not wasted.
    pub(crate) fn make_for(&mut self, limits: Limits, closed: &[Device]) -> io::Result<()> {
        if let (Self::V1 { devices, .. }, []) = (&mut *self, closed) {
            // Each controller adds to the cost of a start.
            *devices = None;
        }
        self.folders().try_for_each(|folder| make(folder))?;
        self.close(closed)?;
        let Limits { millicpus, memory: bytes, memory_is_limit } = limits;
        // A kernel without swap accounting or group scheduling lacks the files for them.
        let optional = |written: io::Result<()>| match written {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        };
        match self {
            Self::V1 { memory, cpu, .. } => {
                if memory_is_limit {
                    write(memory, "memory.limit_in_bytes", bytes)?;
                    optional(write(memory, "memory.memsw.limit_in_bytes", bytes))?;
                } else {
                    optional(write(memory, "memory.soft_limit_in_bytes", bytes))?;
                }
                let shares = (millicpus * 1024 / 1000).clamp(2, 262_144);
                cpu.iter().try_for_each(|cpu| optional(write(cpu, "cpu.shares", shares)))
            }
            Self::V2 { folder, memory, cpu } => {
                if *memory && memory_is_limit {
                    write(folder, "memory.max", bytes)?;
                    optional(write(folder, "memory.swap.max", 0))?;
                }
                if *memory {
                    write(folder, "memory.low", bytes)?;
                }
                let weight = (millicpus / 100).clamp(1, 10_000);
                if *cpu { optional(write(folder, "cpu.weight", weight)) } else { Ok(()) }
            }
        }
    }

    fn close(&self, closed: &[Device]) -> io::Result<()> {
        match self {
            _ if closed.is_empty() => Ok(()),
            Self::V1 { devices: Some(folder), .. } => {
                closed.iter().try_for_each(|(major, minor)| {
                    write(folder, "devices.deny", format!("c {major}:{minor} rwm"))
                })
            }
            Self::V1 { .. } => Err(io::Error::other("the devices cgroup is not delegated")),
            Self::V2 { folder, .. } => devices::close(folder, closed),
        }
    }

    /// Finds out by trying whether these devices can be closed to its children.
    pub(crate) fn try_closing(&self, closed: &[Device]) -> io::Result<()> {
        let trial = self.child(&format!("apportion-trial-{}", std::process::id()));
        let result = trial.folders().try_for_each(|it| make(it)).and_then(|()| trial.close(closed));
        trial.remove();
        result
    }

    /// The files by which a process can [`enter`] it.
    pub(crate) fn entrances(&self) -> Vec<PathBuf> {
        // Moving just the calling thread spares v1 a lock over every process on the machine.
        let file = if matches!(self, Self::V1 { .. }) { "tasks" } else { "cgroup.procs" };
        self.folders().map(|folder| folder.join(file)).collect()
    }

    /// The processes in it, and in any cgroup that the job has made beneath it.
    pub(crate) fn members(&self) -> Vec<Pid> {
        let folders =
            self.folders().next().map(|folder| with_descendants(folder)).unwrap_or_default();
        let lists: Vec<String> =
            folders.iter().map(|folder| read(folder, "cgroup.procs")).collect();
        lists
            .iter()
            .flat_map(|list| list.lines())
            .filter_map(|pid| Pid::from_raw(pid.parse().ok()?))
            .collect()
    }

    /// Kills every member, in a way that a fork cannot outrun where the kernel has one.
    pub(crate) fn kill(&self) {
        let freezer = match self {
            Self::V2 { folder, .. } if write(folder, "cgroup.kill", 1).is_ok() => return,
            Self::V2 { .. } => None,
            Self::V1 { freezer, .. } => freezer.as_ref(),
        };
        let set = |state: &str| freezer.map(|folder| write(folder, "freezer.state", state));
        set("FROZEN");
        for pid in self.members() {
            let _ = kill_process(pid, Signal::KILL);
        }
        set("THAWED");
    }

    pub(crate) fn peak_memory(&self) -> Option<u64> {
        match self {
            Self::V1 { memory, .. } => read_number(memory, "memory.max_usage_in_bytes"),
            Self::V2 { folder, .. } => read_number(folder, "memory.peak"),
        }
    }

    /// Returns whether the next reading of the peak will be only of what follows.
    pub(crate) fn reset_peak(&self) -> bool {
        match self {
            Self::V1 { memory, .. } => write(memory, "memory.max_usage_in_bytes", 0).is_ok(),
            Self::V2 { memory, .. } => !memory,
        }
    }

    /// Whether the kernel has killed a member for want of memory.
    pub(crate) fn ran_out_of_memory(&self) -> bool {
        let events = match self {
            Self::V1 { memory, .. } => read(memory, "memory.oom_control"),
            Self::V2 { folder, .. } => read(folder, "memory.events"),
        };
        events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }

    /// Removes the cgroup. The kernel refuses while it has members.
    pub(crate) fn remove(&self) {
        for folder in self.folders().filter(|folder| fs::remove_dir(folder).is_err()) {
            with_descendants(folder).iter().rev().for_each(|folder| drop(fs::remove_dir(folder)));
        }
    }
}

/// Parents before their children.
fn with_descendants(folder: &Path) -> Vec<PathBuf> {
    let mut folders = vec![folder.to_owned()];
    let mut next = 0;
    while let Some(folder) = folders.get(next) {
        // A folder has two links and one for each child, which saves listing forty files.
        if fs::metadata(folder).is_ok_and(|metadata| metadata.nlink() > 2) {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            let children = entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir()));
            folders.extend(children.map(|entry| entry.path()));
        }
        next += 1;
    }
    folders
}
