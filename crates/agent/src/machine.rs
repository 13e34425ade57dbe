//! What this machine has.

use std::io;

use procfs::{Current, Meminfo};

/// The CPUs that this process may use.
pub fn cpus() -> io::Result<u64> {
    Ok(std::thread::available_parallelism()?.get() as u64)
}

/// The memory that this process and its descendants may use, in bytes.
pub fn memory() -> io::Result<u64> {
    let installed = Meminfo::current().map_err(io::Error::other)?.mem_total;
    Ok(crate::cgroup::own_memory_limit().map_or(installed, |limit| limit.min(installed)))
}
