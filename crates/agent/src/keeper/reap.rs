//! Collects a child that has ended, with what it used.

#![allow(unsafe_code, reason = "no safe wrapper of `wait4` returns the resource usage")]

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use apportion_api::keeper::Status;
use rustix::process::Pid;

use super::kernel::Reaped;

pub(super) fn next() -> Option<Reaped> {
    let mut raw = 0;
    // SAFETY: all zeros is a valid `rusage`, and both pointers outlive the call.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::wait4(-1, &mut raw, libc::WNOHANG, &mut usage), usage)
    };
    let status = ExitStatus::from_raw(raw);
    let status =
        status.signal().map_or(Status::Exited(status.code().unwrap_or(0)), Status::Signalled);
    let micros =
        [usage.ru_utime, usage.ru_stime].map(|it| it.tv_sec as u64 * 1_000_000 + it.tv_usec as u64);
    let (peak_memory, cpu_ms) =
        (usage.ru_maxrss as u64 * 1024, (micros[0] + micros[1] + 500) / 1000);
    Some(Reaped { pid: Pid::from_raw(pid.max(0))?, status, peak_memory, cpu_ms })
}
