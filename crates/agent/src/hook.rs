//! Runs a site's own program, for a bounded time.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::MemfdFlags;
use rustix::process::{Pid, Signal, kill_process_group};

/// How long a hook may run.
pub const LONGEST_RUN: Duration = Duration::from_mins(5);
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// How much of the end of its output is looked at.
const TAIL_BYTES: u64 = 300;

/// Runs `program` with no variables but these and a plain `PATH`, so that nothing of a job's
/// reaches it. An error says how it failed, with its last line of output.
pub fn run<Value: AsRef<OsStr>>(
    program: &Path,
    variables: &[(&str, Value)],
    longest: Duration,
) -> Result<(), String> {
    let (status, said) = supervise(program, variables, longest)
        .map_err(|error| format!("cannot run {}: {error}", program.display()))?;
    let how = match status {
        Some(status) if status.success() => return Ok(()),
        Some(status) => format!("failed ({status})"),
        None => format!("did not end within {}s", longest.as_secs()),
    };
    let last = said.lines().rfind(|line| !line.trim().is_empty()).map(|line| format!(": {line}"));
    Err(format!("{} {how}{}", program.display(), last.unwrap_or_default()))
}

fn supervise<Value: AsRef<OsStr>>(
    program: &Path,
    variables: &[(&str, Value)],
    longest: Duration,
) -> io::Result<(Option<ExitStatus>, String)> {
    // Unlike a pipe, this cannot fill up, and a daemon that the hook leaves cannot hold it open.
    let output = File::from(rustix::fs::memfd_create("hook", MemfdFlags::CLOEXEC)?);
    let mut command = Command::new(program);
    command.env_clear().env("PATH", PATH).envs(variables.iter().map(|(name, value)| (name, value)));
    command.current_dir("/").process_group(0).stdin(Stdio::null());
    let mut child = command.stdout(output.try_clone()?).stderr(output.try_clone()?).spawn()?;
    let start = Instant::now();
    let mut status = None;
    while status.is_none() && start.elapsed() < longest {
        std::thread::sleep(
            (start.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(200)),
        );
        status = child.try_wait()?;
    }
    if status.is_none() {
        let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
        // One that hangs on a dead mount may never die, and must not be waited for here.
        let _ = std::thread::Builder::new().spawn(move || child.wait());
    }
    let length = output.metadata()?.len();
    let mut tail = vec![0; length.min(TAIL_BYTES) as usize];
    output.read_exact_at(&mut tail, length.saturating_sub(TAIL_BYTES))?;
    Ok((status, String::from_utf8_lossy(&tail).into_owned()))
}
