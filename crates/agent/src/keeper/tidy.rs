//! What follows an attempt: the site's hook, and the removal of its scratch folder.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::Command;

use apportion_api::keeper::{Exit, Status, StopCause};
use procfs::process::{MountInfo, Process};
use rustix::process::{Pid, geteuid};

use super::spawn::{self, Site};
use crate::hook;

/// Returns the child that is doing it, unless it is done.
pub(super) fn begin(site: Site) -> Option<Pid> {
    let (scratch, exit) = (&site.record.quarters.scratch, site.record.exit.as_ref());
    // The folder is made just before the first hook, which may have done what the second undoes.
    let was_prepared = || exit.is_some_and(|exit| exit.opened_log) || scratch.exists();
    let hook = site.setup.after_job.as_deref().filter(|_| was_prepared());
    let is_gone =
        || fs::remove_dir(scratch).err().is_none_or(|it| it.kind() == ErrorKind::NotFound);
    if hook.is_none() && is_gone() {
        return None;
    }
    let work = || {
        if let Some(program) = hook {
            let code = exit
                .and_then(|exit| exit.status.code())
                .map(|code| code.to_string())
                .unwrap_or_default();
            let mut variables = site.hook_variables();
            variables.extend([
                ("APPORTION_RESULT", result(exit).into()),
                ("APPORTION_EXIT_CODE", code.into()),
            ]);
            if let Err(failure) = hook::run(program, &variables, hook::LONGEST_RUN) {
                tracing::error!("after job {}, {failure}", site.record.attempt.job);
            }
        }
        if let Some(error) = remove(scratch).err().filter(|it| it.kind() != ErrorKind::NotFound) {
            tracing::error!("cannot remove {}: {error}", scratch.display());
        }
    };
    // With no process to spare, it is better late than left.
    spawn::in_child(None, work).inspect_err(|_| work()).ok()
}

fn result(exit: Option<&Exit>) -> &'static str {
    let Some(exit) = exit.filter(|exit| exit.opened_log) else { return "not-launched" };
    match (exit.stopped, &exit.status) {
        (Some(StopCause::Cancelled), _) => "cancelled",
        (Some(StopCause::PeerEnded), _) => "stopped",
        (Some(StopCause::Evicted | StopCause::LeaseEnded), _) | (None, Status::Rebooted) => {
            "requeued"
        }
        (None, Status::Exited(0)) => "succeeded",
        _ => "failed",
    }
}

fn remove(scratch: &Path) -> io::Result<()> {
    let mounts = Process::myself().and_then(|it| it.mountinfo());
    // The table writes a space in a path as an escape, so only the folder's own name is looked for.
    let is_within =
        |mount: &MountInfo| mount.mount_point.iter().any(|it| Some(it) == scratch.file_name());
    if let Some(mount) = mounts.map_err(io::Error::other)?.into_iter().find(is_within) {
        return Err(io::Error::other(format!("{} is still mounted", mount.mount_point.display())));
    }
    match fs::remove_dir_all(scratch) {
        // Some tools leave folders that even their owner may not write to.
        Err(error) if error.kind() == ErrorKind::PermissionDenied && !geteuid().is_root() => {
            Command::new("/bin/chmod").args(["-R", "u+rwX"]).arg(scratch).status()?;
            fs::remove_dir_all(scratch)
        }
        result => result,
    }
}
