//! What this machine has.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use procfs::{Current, Meminfo};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

/// The CPUs that this process may use.
pub fn cpus() -> io::Result<u64> {
    Ok(std::thread::available_parallelism()?.get() as u64)
}

/// The memory that this process and its descendants may use, in bytes.
pub fn memory() -> io::Result<u64> {
    let installed = Meminfo::current().map_err(io::Error::other)?.mem_total;
    Ok(crate::cgroup::own_memory_limit().map_or(installed, |limit| limit.min(installed)))
}

/// How long it has been on, asleep or not.
pub(crate) fn uptime_ms() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

/// Raises this process's limit on descriptors as far as it may.
pub fn allow_many_files() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// The process that holds the lock on a file, if any does.
pub fn holder_of(lock: &Path) -> io::Result<Option<Pid>> {
    let identity = |path: &Path| path.metadata().map(|it| (it.dev(), it.ino()));
    let file = match identity(lock) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        found => found?,
    };
    // The kernel's list has another number for the device on some file systems.
    let has_it_open = |pid: &i32| {
        let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten();
        descriptors.flatten().any(|it| identity(&it.path()).is_ok_and(|it| it == file))
    };
    let locks = procfs::locks().map_err(io::Error::other)?.into_iter();
    let mut holders = locks.filter(|it| it.inode == file.1).filter_map(|it| it.pid);
    Ok(holders.find(has_it_open).and_then(Pid::from_raw))
}
