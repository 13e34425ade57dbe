//! Finds a job's processes in `/proc`, where there is no cgroup to list them.

use std::ffi::OsStr;

use apportion_api::keeper::AttemptId;
use procfs::WithCurrentSystemInfo;
use procfs::process::Process;
use rustix::process::Pid;

fn open(pid: Pid) -> Option<Process> {
    Process::new(pid.as_raw_pid()).ok()
}

pub(super) fn children(parent: Pid) -> Vec<Pid> {
    let tasks =
        open(parent).and_then(|process| process.tasks().ok()).into_iter().flatten().flatten();
    let children = tasks.flat_map(|task| task.children().unwrap_or_default());
    children.filter_map(|pid| Pid::from_raw(pid as i32)).collect()
}

/// `roots` and all their descendants.
pub(super) fn with_descendants(mut roots: Vec<Pid>) -> Vec<Pid> {
    let mut next = 0;
    while let Some(&pid) = roots.get(next) {
        roots.extend(children(pid));
        next += 1;
    }
    roots.sort_unstable_by_key(|pid| pid.as_raw_pid());
    roots.dedup();
    roots
}

pub(super) fn session(pid: Pid) -> Option<Pid> {
    rustix::process::getsid(Some(pid)).ok()
}

/// The processes of an attempt whose keeper has died: its user's, in its session or with its
/// variables. `folder` tells it from the same attempt of another server's job.
pub(super) fn of_orphaned(
    attempt: AttemptId,
    uid: u32,
    first: Option<Pid>,
    folder: &OsStr,
) -> Vec<Pid> {
    let (job, number) = (attempt.job.to_string(), attempt.number.to_string());
    let marks = [
        ("APPORTION_JOB_ID", job.as_ref()),
        ("APPORTION_ATTEMPT", number.as_ref()),
        (super::KEEPER_VARIABLE, folder),
    ];
    let belongs = |process: &Process| {
        let stat = process.stat().ok().filter(|stat| stat.state != 'Z')?;
        process.uid().ok().filter(|&owner| owner == uid)?;
        let marked = || {
            let environment = process.environ().unwrap_or_default();
            marks.iter().all(|(name, value)| {
                environment.get(OsStr::new(name)).is_some_and(|it| it == value)
            })
        };
        (first.is_some_and(|first| first.as_raw_pid() == stat.session) || marked())
            .then_some(stat.pid)
    };
    let all = procfs::process::all_processes().into_iter().flatten().flatten();
    with_descendants(all.filter_map(|process| Pid::from_raw(belongs(&process)?)).collect())
}

/// The memory that these processes use. A page that several share counts once, if that could
/// decide whether they are over `limit`; finding it out is slow.
pub(super) fn memory(pids: &[Pid], limit: Option<u64>) -> u64 {
    let processes = || pids.iter().filter_map(|&pid| open(pid));
    let resident = |process: &Process| process.stat().map_or(0, |stat| stat.rss_bytes().get());
    let proportional = |process: &Process| {
        let rollup = process.smaps_rollup().ok()?.memory_map_rollup;
        rollup.iter().next()?.extension.map.get("Pss").copied()
    };
    match processes().map(|process| resident(&process)).sum() {
        total if limit.is_none_or(|limit| total <= limit) => total,
        _ => processes().map(|it| proportional(&it).unwrap_or_else(|| resident(&it))).sum(),
    }
}

pub(super) fn cpu_ms(pids: &[Pid]) -> u64 {
    let stats = pids.iter().filter_map(|&pid| open(pid)?.stat().ok());
    let ticks: u64 =
        stats.map(|it| it.utime + it.stime + (it.cutime + it.cstime).max(0) as u64).sum();
    ticks * 1000 / procfs::ticks_per_second()
}
