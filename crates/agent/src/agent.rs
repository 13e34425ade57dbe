//! Carries messages between the server and the keeper, and finds each again when it is lost.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail};
use apportion_api::frame::Link;
use apportion_api::node::{Exit, FromAgent, NodeInfo, Notice, Order, Status, ToAgent};
use apportion_api::{Hello, Role, VERSION, folder};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use crate::cgroup::Hierarchy;
use crate::logs;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// How an agent is set up.
#[derive(Clone, Debug)]
pub struct Options {
    /// The server's state folder.
    pub server: PathBuf,
    /// The folder that the agent shares with its keeper.
    pub folder: PathBuf,
    /// The node.
    pub node: NodeInfo,
    /// The arguments with which this binary calls [`crate::keeper::run`] on a folder that follows.
    pub keeper_arguments: Vec<String>,
}

/// An agent that has its folder to itself.
#[derive(Debug)]
pub struct Agent {
    options: Options,
    keeper: Option<tokio::process::Child>,
    _lock: File,
}

impl Agent {
    /// Takes the folder, and finds out how jobs can be confined.
    pub fn new(options: Options) -> anyhow::Result<Self> {
        let shown = options.folder.display();
        folder::prepare(&options.folder, 0o700).with_context(|| format!("cannot use {shown}"))?;
        let lock = folder::lock(&options.folder.join("agent.lock"))?;
        let lock = lock.with_context(|| format!("another agent is already running in {shown}"))?;
        match Hierarchy::find() {
            Some(hierarchy) if hierarchy.limits_memory() => {}
            Some(_) => tracing::warn!(
                "the memory cgroup is not delegated here, so memory limits are enforced by polling"
            ),
            None => tracing::warn!(
                "no cgroup is delegated here, so jobs are confined by process tree, \
                 and memory limits are enforced by polling"
            ),
        }
        Ok(Self { options, keeper: None, _lock: lock })
    }

    /// Returns only if the server refuses the node, or no keeper can be started.
    pub async fn run(mut self) -> anyhow::Result<()> {
        let mut pause = FIRST_PAUSE;
        let mut said_waiting = false;
        loop {
            match link(&self.options.server) {
                Ok(server) => {
                    let keeper = self.find_keeper().await?;
                    match self.relay(server, keeper).await {
                        // The server may not yet have noticed that our predecessor is gone.
                        Ok(_) if pause < LONGEST_PAUSE => {}
                        Ok(reason) => bail!("the server refused this node: {reason}"),
                        Err(_) => (pause, said_waiting) = (FIRST_PAUSE * 10, false),
                    }
                }
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    bail!("cannot use the server in {}: {error}", self.options.server.display());
                }
                Err(_) if said_waiting => {}
                Err(_) => {
                    tracing::info!("waiting for a server in {}", self.options.server.display());
                    said_waiting = true;
                }
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    async fn find_keeper(&mut self) -> anyhow::Result<Link> {
        let mut pause = FIRST_PAUSE;
        loop {
            if let Ok(keeper) = link(&self.options.folder) {
                return Ok(keeper);
            }
            let log = self.options.folder.join("keeper.log");
            match self.keeper.as_mut().map(tokio::process::Child::try_wait).transpose()? {
                Some(None) => {}
                Some(Some(status)) if status.code().is_some_and(|code| code != 0) => {
                    bail!("the keeper has failed; {} says why", log.display());
                }
                _ => {
                    self.keeper = Some(self.spawn_keeper(&log).context("cannot start the keeper")?)
                }
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    fn spawn_keeper(&self, log: &Path) -> io::Result<tokio::process::Child> {
        // By this name, the binary is there even if an upgrade has replaced its file.
        let mut command = std::process::Command::new("/proc/self/exe");
        command.arg0("apportion").args(&self.options.keeper_arguments);
        command.arg(std::path::absolute(&self.options.folder)?).env_clear().current_dir("/");
        let log = File::options().create(true).append(true).open(log)?;
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        tokio::process::Command::from(command).spawn()
    }

    /// Ends with an error when either side is lost, or with the reason for a refusal. Both sides
    /// are then dropped, so that the next connection starts with a fresh inventory.
    async fn relay(&self, mut server: Link, mut keeper: Link) -> io::Result<String> {
        server.queue(&Hello { version: VERSION, role: Role::Agent(self.options.node.clone()) })?;
        let (answers, mut answered) = mpsc::unbounded_channel();
        loop {
            tokio::select! {
                notice = keeper.receive() => server.queue(&FromAgent::Notice(notice?))?,
                Some(answer) = answered.recv() => server.queue(&answer)?,
                message = server.receive() => match message? {
                    ToAgent::Order(order) => match self.refusal(&order) {
                        Some(notice) => server.queue(&FromAgent::Notice(notice))?,
                        None => keeper.queue(&order)?,
                    },
                    ToAgent::ReadLog { ticket, credentials, path, offset } => {
                        let answers = answers.clone();
                        std::thread::Builder::new().spawn(move || {
                            let result = logs::read(&credentials, &path, offset);
                            let _ = answers.send(FromAgent::Log { ticket, result });
                        })?;
                    }
                    ToAgent::Refused(reason) => return Ok(reason),
                },
            }
        }
    }

    fn refusal(&self, order: &Order) -> Option<Notice> {
        let Order::Launch(launch) = order else { return None };
        let (node, uid) = (&self.options.node, launch.credentials.uid);
        (!node.accepts.includes(uid)).then(|| {
            let status =
                Status::NotLaunched(format!("{} does not run jobs of uid {uid}", node.name));
            Notice::Ended(launch.attempt, Exit::without_running(status))
        })
    }
}

fn link(folder: &Path) -> io::Result<Link> {
    let stream = folder::connect(folder)?;
    stream.set_nonblocking(true)?;
    Ok(Link::new(UnixStream::from_std(stream)?))
}
