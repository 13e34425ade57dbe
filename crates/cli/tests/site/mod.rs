//! A throwaway site: the real binary, a state folder, and a folder to work in.

#![allow(dead_code, reason = "each suite uses its own part of this")]

pub(crate) mod cluster;
pub(crate) mod http;
pub(crate) mod terminal;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

/// Nothing is timed: this only keeps a broken build from hanging the suite.
fn patience() -> Duration {
    Duration::from_secs(std::env::var("PATIENCE_S").map_or(120, |it| it.parse().unwrap()))
}

/// A shell loop that lasts until the test makes the file `go`, or its folder is gone.
pub(crate) const UNTIL_GO: &str = "while [ ! -e go ] && [ -e ../work ]; do sleep 0.1; done";

pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    loop {
        let asked = Instant::now();
        if holds() {
            return;
        }
        assert!(start.elapsed() < patience(), "it never happened that {what}");
        // A look that starts a process would otherwise take a core from what it waits for.
        std::thread::sleep(
            (asked.elapsed() * 4).clamp(Duration::from_millis(20), Duration::from_millis(250)),
        );
    }
}

/// False also for one that has died and waits to be reaped.
pub(crate) fn is_alive(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// In bytes, from the line of its status that starts so.
pub(crate) fn memory_of(pid: u32, line: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let figure = status.lines().find_map(|it| it.strip_prefix(line)).unwrap();
    figure.trim_end_matches("kB").trim().parse::<u64>().unwrap() * 1024
}

pub(crate) fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let code = output.status.code().expect("it was not killed");
        Self { code, stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

impl Ran {
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub(crate) fn id(self) -> u64 {
        self.ok().strip_suffix('\n').unwrap().parse().unwrap()
    }

    #[track_caller]
    pub(crate) fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    #[track_caller]
    pub(crate) fn refused(self, cause: &str) -> String {
        assert!(
            self.code != 0 && self.stdout.is_empty() && self.stderr.contains(cause),
            "{self:?}"
        );
        self.stderr
    }
}

pub(crate) fn run(command: &mut Command) -> Ran {
    command.output().unwrap().into()
}

pub(crate) struct Site {
    pub(crate) binary: PathBuf,
    pub(crate) state: PathBuf,
    pub(crate) work: PathBuf,
    /// Whom the daemons and the clients run as, if not the test's own user.
    pub(crate) user: Option<u32>,
    daemons: Vec<(String, Child)>,
    pub(crate) root: TempDir,
}

impl Site {
    /// With nothing running yet.
    pub(crate) fn new() -> Self {
        let root = tempfile::Builder::new().prefix("apportion-test-").tempdir().unwrap();
        let (state, work) = (root.path().join("state"), root.path().join("work"));
        fs::create_dir(&work).unwrap();
        fs::set_permissions(root.path(), fs::Permissions::from_mode(0o755)).unwrap();
        fs::set_permissions(&work, fs::Permissions::from_mode(0o1777)).unwrap();
        let binary = env!(concat!("CARGO_BIN_EXE_", env!("CARGO_PKG_NAME"))).into();
        Self { binary, state, work, user: None, daemons: Vec::new(), root }
    }

    pub(crate) fn up(options: &str, policy: &str) -> Self {
        let mut site = Self::new();
        site.start_up(options, policy);
        site
    }

    pub(crate) fn start_up(&mut self, options: &str, policy: &str) {
        self.write("policy.toml", policy);
        self.start(&format!("up --policy policy.toml {options}"));
        self.await_server();
    }

    /// `line` is split as a shell would split it.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(shlex::split(line).unwrap()).current_dir(&self.work).stdin(Stdio::null());
        command.env("APPORTION_DIR", &self.state);
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }

    pub(crate) fn run(&self, line: &str) -> Ran {
        run(&mut self.command(line))
    }

    pub(crate) fn spawn(&self, line: &str) -> Child {
        self.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Starts `up`, `server` or `agent`.
    pub(crate) fn start(&mut self, line: &str) {
        self.start_as(line, self.command(line));
    }

    /// The same, of a command that `line` only stands for.
    pub(crate) fn start_as(&mut self, line: &str, mut command: Command) {
        let log = fs::File::options().create(true).append(true).open(self.root.path().join("log"));
        let child = command.stdout(Stdio::null()).stderr(log.unwrap()).spawn().unwrap();
        self.daemons.push((line.to_owned(), child));
    }

    pub(crate) fn await_server(&self) {
        eventually("the server answered", || self.run("jobs").code == 0);
    }

    /// Waits for the daemon whose line starts with `name` to fail by itself.
    pub(crate) fn await_failure(&mut self, name: &str) {
        let position = self.daemons.iter().position(|(line, _)| line.starts_with(name)).unwrap();
        eventually(&format!("`{name}` gave up"), || {
            self.daemons[position].1.try_wait().unwrap().is_some()
        });
        assert_eq!(self.daemons.remove(position).1.wait().unwrap().code(), Some(1));
    }

    pub(crate) fn pid(&self, name: &str) -> u32 {
        self.daemons.iter().find(|(line, _)| line.starts_with(name)).unwrap().1.id()
    }

    /// Stops the daemon whose line starts with `name`, and returns that line.
    pub(crate) fn stop(&mut self, name: &str, with: Signal) -> String {
        let position = self.daemons.iter().position(|(line, _)| line.starts_with(name)).unwrap();
        let (line, mut child) = self.daemons.remove(position);
        assert!(child.try_wait().unwrap().is_none(), "`{line}` had died:\n{}", self.log());
        signal(child.id(), with);
        child.wait().unwrap();
        line
    }

    pub(crate) fn crash_and_restart(&mut self, name: &str) {
        let line = self.stop(name, Signal::SIGKILL);
        self.start(&line);
    }

    pub(crate) fn resident_bytes(&self, name: &str) -> u64 {
        memory_of(self.pid(name), "VmRSS:")
    }

    /// Ends the daemons without ending their jobs, for a site that has no real ones.
    pub(crate) fn abandon(mut self) {
        self.stop("server", Signal::SIGKILL);
    }

    /// All that the daemons have said.
    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.root.path().join("log")).unwrap_or_default()
    }

    pub(crate) fn shell(&self, verb: &str, options: &str, script: &str) -> Command {
        let mut command = self.command(&format!("{verb} {options} -- sh -c"));
        command.arg(script);
        command
    }

    #[track_caller]
    pub(crate) fn submit(&self, options: &str, script: &str) -> u64 {
        run(&mut self.shell("submit", options, script)).id()
    }

    pub(crate) fn jobs(&self, options: &str) -> Vec<Value> {
        serde_json::from_value(self.run(&format!("jobs --json {options}")).json()).unwrap()
    }

    pub(crate) fn job(&self, id: u64) -> Value {
        self.run(&format!("show --json {id}")).json()
    }

    pub(crate) fn reason(&self, id: u64) -> String {
        self.job(id)["reason"].as_str().unwrap_or_default().to_owned()
    }

    pub(crate) fn await_state(&self, id: u64, state: &str) {
        eventually(&format!("job {id} was {state}"), || self.job(id)["state"] == state);
    }

    /// Waits for a job to end, and returns all about it.
    pub(crate) fn ended(&self, id: u64) -> Value {
        eventually(&format!("job {id} ended"), || {
            !["pending", "running"].contains(&self.job(id)["state"].as_str().unwrap())
        });
        self.job(id)
    }

    /// Returns the warnings.
    #[track_caller]
    pub(crate) fn apply(&self, policy: &str) -> String {
        self.write("policy.toml", policy);
        let applied = self.run("policy apply policy.toml");
        assert_eq!(applied.code, 0, "{applied:?}");
        applied.stderr
    }

    pub(crate) fn why(&self, id: u64) -> Value {
        self.run(&format!("why --json {id}")).json()
    }

    pub(crate) fn share(&self, path: &str) -> Value {
        let shares = self.run("shares --json").json();
        shares
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["path"] == path)
            .cloned()
            .unwrap_or_default()
    }

    pub(crate) fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::write(self.work.join(name), text).unwrap();
    }

    /// Returns its path.
    pub(crate) fn write_program(&self, name: &str, script: &str) -> String {
        // By another process, since a file that any of our children has open for writing cannot be run.
        let (path, text) =
            (self.work.join(name), format!("#!/bin/sh\ncd {}\n{script}\n", self.work.display()));
        run(Command::new("sh")
            .args(["-c", r#"printf %s "$1" > "$0"; chmod 755 "$0""#])
            .arg(&path)
            .arg(text))
        .ok();
        path.display().to_string()
    }

    /// Builds a shared library in the folder to work in.
    pub(crate) fn compile(&self, library: &str, source: &str) {
        self.write("source.c", source);
        run(Command::new("cc")
            .args(["-shared", "-fPIC", "-o", library, "source.c"])
            .current_dir(&self.work))
        .ok();
    }

    pub(crate) fn await_log(&self, text: &str) {
        eventually(&format!("a daemon said `{text}`"), || self.log().contains(text));
    }

    pub(crate) fn read(&self, name: impl AsRef<Path>) -> String {
        fs::read_to_string(self.work.join(name)).unwrap_or_default()
    }

    /// Waits until a job has written a whole line to the file, and returns that.
    pub(crate) fn await_line(&self, name: &str) -> String {
        eventually(&format!("{name} was written"), || self.read(name).contains('\n'));
        self.read(name).lines().next().unwrap().to_owned()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the daemons said:\n{}", self.log());
        }
        // Jobs outlive their server, so they must be ended through it.
        for _ in 0..200 {
            let listing = serde_json::from_str::<Vec<Value>>(&self.run("jobs --json").stdout);
            let jobs = listing.unwrap_or_default();
            if jobs.is_empty() {
                break;
            }
            let mut ids: Vec<_> =
                jobs.iter().map(|job| job["array"].as_u64().or(job["id"].as_u64())).collect();
            ids.dedup();
            run(self.command("cancel").args(ids.iter().flatten().map(u64::to_string)));
            std::thread::sleep(Duration::from_millis(50));
        }
        for (_, child) in &mut self.daemons {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
