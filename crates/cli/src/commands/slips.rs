//! Likely mistakes in a submission. Each is only a warning, since a node may have other files.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use apportion_api::{Command, NewJob};
use rustix::fs::{Access, access};

use crate::script::is_on_path;

/// Of a command after `--`.
pub(super) fn of_program(program: &OsStr) -> Option<String> {
    let (path, bytes) = (Path::new(program), program.as_bytes());
    let is_looked_up = !bytes.contains(&b'/');
    let cannot_run =
        || if is_looked_up { !is_on_path(path) } else { access(path, Access::EXEC_OK).is_err() };
    if path.is_file() && cannot_run() {
        Some(format!(
            "after `--`, {} must be a program; to run it as a script, leave `--` out",
            path.display()
        ))
    } else {
        (bytes.contains(&b' ') && !path.exists() && cannot_run()).then(|| {
            "a command is not read by a shell; for that, write `-- sh -c '...'`".to_owned()
        })
    }
}

pub(super) fn of_script(arguments: &[OsString]) -> Option<String> {
    let is_ours = |it: &OsString| it == "--array" || it.as_bytes().starts_with(b"--array=");
    arguments.iter().any(is_ours).then(|| {
        "--array follows the script, and so is the script's own; for an array, put it first"
            .to_owned()
    })
}

pub(super) fn of_output(job: &NewJob) -> Option<String> {
    let folder = Path::new(OsStr::from_bytes(job.output.as_ref()?)).parent()?;
    let is_pattern = folder.as_os_str().as_bytes().contains(&b'%');
    let is_missing =
        !is_pattern && !Path::new(OsStr::from_bytes(&job.command.directory)).join(folder).is_dir();
    is_missing.then(|| {
        format!(
            "there is no folder {} for the output; make it, or the job will fail",
            folder.display()
        )
    })
}

/// Opening the log anew empties it, as it does any file that a shell's output goes to.
pub(super) fn of_redirection(command: &Command) -> Option<String> {
    let empties_log = |text: &[u8]| {
        let text = String::from_utf8_lossy(text);
        text.match_indices("/dev/std").any(|(start, _)| {
            let before = text[..start].trim_end();
            before.ends_with("tee") || (before.ends_with('>') && !before.ends_with(">>"))
        })
    };
    let mut texts = command.script.iter().chain(&command.arguments);
    texts.any(|it| empties_log(it)).then(|| {
        "`> /dev/stderr` and the like empty the job's log; write `>&2`, `>>` or `tee -a`".to_owned()
    })
}
