//! `up`, `server`, `agent` and the keeper.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use apportion_agent::{Agent, machine};
use apportion_api::folder;
use apportion_api::node::{Accepts, NodeInfo};
use apportion_engine::{Amounts, MILLICPUS_PER_CPU, NodeSpec, names};
use apportion_notation::document::Document;
use apportion_notation::policy::{self, Orders};
use apportion_notation::{label, name, quantity};
use apportion_server::Server;
use clap::Args;
use rustix::process::geteuid;
use tokio::signal::unix::{SignalKind, signal};

use crate::files;
use crate::table::{say, warn};
use crate::values::Sizes;

/// What a node offers, where that is not what is detected.
#[derive(Clone, Debug, Default, Args)]
#[command(
    next_help_heading = "What to offer, instead of all the CPUs and memory that are detected"
)]
pub(crate) struct Offer {
    #[command(flatten)]
    pub(crate) sizes: Sizes,
    /// The model of the GPUs, for jobs that insist on one
    #[arg(long, value_name = "MODEL", requires = "gpus")]
    gpu_model: Option<String>,
    /// A label for constraints, such as ssd or rack=3; may be repeated
    #[arg(long = "label", value_name = "LABEL", value_delimiter = ',', value_parser = label::label)]
    labels: Vec<String>,
}

impl Offer {
    pub(crate) fn of_cpus(millicpus: u64) -> Self {
        let mut offer = Self::default();
        offer.sizes.cpus = Some(millicpus);
        offer
    }

    /// This machine, under `name`.
    pub(crate) fn node(&self, name: String) -> Result<NodeSpec> {
        let mut capacity = self.sizes.amounts();
        let cpus = capacity
            .get(names::CPU)
            .map_or_else(|| Ok(machine::cpus()? * MILLICPUS_PER_CPU), |&it| anyhow::Ok(it))?;
        let memory = capacity.get(names::MEMORY).map_or_else(machine::memory, |&it| Ok(it))?;
        anyhow::ensure!(cpus > 0 && memory > 0, "a node needs some CPUs and some memory");
        capacity.extend([(names::CPU.to_owned(), cpus), (names::MEMORY.to_owned(), memory)]);
        capacity.entry(names::GPU.to_owned()).or_default();
        quantity::check_node(&capacity).map_err(|message| anyhow!(message))?;
        Ok(NodeSpec {
            name,
            capacity,
            gpu_model: self.gpu_model.clone(),
            labels: self.labels.iter().cloned().collect(),
        })
    }
}

#[derive(Debug, Args)]
pub(crate) struct ServerAlone {
    /// A policy file to apply [default: the one last applied]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub(crate) struct Up {
    #[command(flatten)]
    server: ServerAlone,
    #[command(flatten)]
    offer: Offer,
}

#[derive(Debug, Args)]
pub(crate) struct AgentAlone {
    /// The node's name, for a second agent of the same server [default: the host's name]
    #[arg(long)]
    name: Option<String>,
    /// Run root's jobs too
    #[arg(long)]
    allow_root: bool,
    #[command(flatten)]
    offer: Offer,
}

fn start_log() {
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr);
    log.with_target(false).log_internal_errors(false).init();
}

fn state_folder(dir: Option<PathBuf>) -> Result<PathBuf> {
    Ok(std::path::absolute(dir.map_or_else(folder::own, Ok)?)?)
}

pub(crate) fn runtime() -> Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(8)
        .build()?)
}

/// Listens from when it is called, and not only from when it is awaited.
fn interruption() -> Result<impl Future<Output = Result<()>>> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
        }
    })
}

/// A bad policy is refused before anything is made.
fn read_policy(
    arguments: &ServerAlone,
    capacity: &Amounts,
    orders: Orders,
) -> Result<Option<Document>> {
    let document = arguments.policy.as_deref().map(files::document).transpose()?;
    document.iter().try_for_each(|document| policy::read(document, capacity, orders).map(drop))?;
    Ok(document)
}

fn say_stopped(running: usize) {
    say(&match running {
        0 => "stopped, with no job running; any that wait are kept".to_owned(),
        1 => "stopped; 1 job is still running, and is taken up again at the next start".to_owned(),
        _ => format!(
            "stopped; {running} jobs are still running, and are taken up again at the next start"
        ),
    });
}

/// The default agent's node keeps its first name, so that its jobs are found if the host's changes.
fn new_agent(
    server: &Path,
    name: Option<&str>,
    allow_root: bool,
    offer: &Offer,
) -> Result<(Agent, NodeSpec)> {
    name.iter()
        .try_for_each(|it| name::check("node name", it))
        .map_err(|message| anyhow!(message))?;
    let own = server.join(name.map_or("agent".to_owned(), |name| format!("agent-{name}")));
    folder::prepare(&own, 0o700).with_context(|| format!("cannot use {}", own.display()))?;
    let name = match (name, fs::read_to_string(own.join("name"))) {
        (Some(name), _) => name.to_owned(),
        (None, Ok(kept)) if !kept.is_empty() => kept,
        (None, _) => {
            let host = nix::unistd::gethostname()?.to_string_lossy().into_owned();
            fs::write(own.join("name"), &host)
                .with_context(|| format!("cannot write in {}", own.display()))?;
            host
        }
    };
    let accepts = match geteuid() {
        uid if !uid.is_root() => Accepts::Only(uid.as_raw()),
        _ if allow_root => Accepts::Everyone,
        _ => Accepts::AllButRoot,
    };
    let spec = offer.node(name)?;
    let NodeSpec { name, capacity, gpu_model, labels } = spec.clone();
    let node = NodeInfo { name, capacity, gpu_model, labels, accepts };
    let keeper_arguments = vec!["keeper".to_owned()];
    let options =
        apportion_agent::Options { server: server.to_owned(), folder: own, node, keeper_arguments };
    Ok((Agent::new(options)?, spec))
}

/// Runs a server and its own agent until `stop`. Returns how many jobs were left running.
pub(crate) async fn serve_machine(
    folder: &Path,
    offer: &Offer,
    policy: Option<&Document>,
    orders: Orders,
    listening: impl FnOnce(),
    stop: impl Future<Output = Result<()>>,
) -> Result<usize> {
    let personal = !geteuid().is_root();
    let mut server = Server::open(apportion_server::Options {
        folder: folder.to_owned(),
        personal,
        expects_agent: true,
        orders,
    })?;
    let (agent, node) = new_agent(folder, None, true, offer)?;
    if let Some(policy) = policy {
        warn(&server.apply_policy(policy, Some(node))?);
    }
    let listener = server.listen()?;
    listening();
    let stop = async {
        tokio::select! {
            result = agent.run() => result,
            result = stop => result,
        }
    };
    server.run(listener, stop).await
}

pub(crate) fn up(dir: Option<PathBuf>, Up { server, offer }: &Up, orders: Orders) -> Result<()> {
    start_log();
    let (named, folder, capacity) =
        (dir.is_some(), state_folder(dir)?, offer.node(String::new())?.capacity);
    let policy = read_policy(server, &capacity, orders)?;
    let listening = || {
        let shown = folder.to_string_lossy();
        let whom = if geteuid().is_root() { "everyone on this machine" } else { "you alone" };
        say(&format!(
            "serving {} to {whom}, with state in {shown}",
            quantity::show_amounts(&capacity)
        ));
        let dir = shlex::try_quote(&shown).ok().filter(|_| named).map(|it| format!(" --dir {it}"));
        say(&format!(
            "in another terminal, try: apportion run{} -- echo hello",
            dir.unwrap_or_default()
        ));
    };
    let serve = async {
        serve_machine(&folder, offer, policy.as_ref(), orders, listening, interruption()?).await
    };
    runtime()?.block_on(serve).map(say_stopped)
}

pub(crate) fn server(dir: Option<PathBuf>, arguments: &ServerAlone, orders: Orders) -> Result<()> {
    start_log();
    let (folder, policy) = (state_folder(dir)?, read_policy(arguments, &Amounts::new(), orders)?);
    let options = apportion_server::Options {
        folder: folder.clone(),
        personal: false,
        expects_agent: false,
        orders,
    };
    let mut server = Server::open(options)?;
    if let Some(policy) = &policy {
        warn(&server.apply_policy(policy, None)?);
    }
    runtime()?.block_on(async {
        let (stop, listener) = (interruption()?, server.listen()?);
        say(&format!("serving, with state in {}", folder.display()));
        server.run(listener, stop).await.map(say_stopped)
    })
}

pub(crate) fn agent(dir: Option<PathBuf>, arguments: &AgentAlone) -> Result<()> {
    start_log();
    let folder = state_folder(dir)?;
    anyhow::ensure!(folder.is_dir(), "no server has ever run in {}", folder.display());
    let (agent, _) =
        new_agent(&folder, arguments.name.as_deref(), arguments.allow_root, &arguments.offer)?;
    runtime()?.block_on(async {
        tokio::select! {
            result = agent.run() => result,
            result = interruption()? => result.inspect(|()| say("stopped; any running jobs go on")),
        }
    })
}

pub(crate) fn keeper(folder: &Path) -> Result<()> {
    start_log();
    apportion_agent::keeper::run(folder)
}
