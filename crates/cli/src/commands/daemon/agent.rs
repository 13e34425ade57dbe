//! `agent`: for a server on this machine, or for one across the network.

use std::ffi::OsString;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use apportion_agent::{Agent, Checks, Identity, Upstream, machine};
use apportion_api::keeper::Setup;
use apportion_api::node::{Accepts, NodeInfo};
use apportion_api::{RELEASE, folder};
use apportion_engine::NodeSpec;
use apportion_trust::Token;
use clap::Args;
use itertools::Itertools;
use rustix::process::geteuid;

use super::kept::{Memory, keep};
use super::offer::{NodeOptions, Survey};
use super::{address, folder_mode, host_name, interruption, runtime, start_log, state_folder};
use crate::table::say;

const CHECK_PERIOD: Duration = Duration::from_secs(60);
const GPU_IDLE_AFTER: Duration = Duration::from_mins(30);

#[derive(Debug, Args)]
pub(crate) struct AgentAlone {
    /// The server across the network, as HOST[:PORT]; may be repeated. Later starts remember it
    #[arg(long = "server", value_name = "ADDRESS", value_delimiter = ',', value_parser = address)]
    servers: Vec<String>,
    /// From `apportion node invite`, for the first start only
    #[arg(long, requires = "servers")]
    token: Option<Token>,
    /// The node's name [default: the host's]
    #[arg(long, value_parser = node_name)]
    name: Option<String>,
    /// Run root's jobs too
    #[arg(long)]
    allow_root: bool,
    /// Run no jobs, and only let the people on this machine use the cluster. It is remembered
    #[arg(long, conflicts_with = "allow_root")]
    no_jobs: bool,
    #[command(flatten)]
    memory: Memory,
    #[command(flatten)]
    node: NodeOptions,
}

fn node_name(text: &str) -> Result<String, String> {
    apportion_server::check_node_name(text).map(|()| text.to_owned())
}

/// The folder that an agent shares with its keeper.
pub(super) fn own_path(state: &Path, name: Option<&str>) -> PathBuf {
    state.join(name.map_or("agent".to_owned(), |name| format!("agent-{name}")))
}

/// The same, made if need be.
pub(super) fn own_folder(state: &Path, name: Option<&str>) -> Result<PathBuf> {
    let own = own_path(state, name);
    folder::prepare(&own, 0o700).with_context(|| format!("cannot use {}", own.display()))?;
    Ok(own)
}

/// A node keeps its first name, so that its jobs are found if the host's changes.
pub(super) fn lasting_name(own: &Path) -> Result<String> {
    let file = own.join("name");
    if let Some(kept) = fs::read_to_string(&file).ok().filter(|kept| !kept.is_empty()) {
        return Ok(kept);
    }
    let host =
        node_name(&host_name()?).map_err(|message| anyhow!("{message}; give one with --name"))?;
    fs::write(file, &host).with_context(|| format!("cannot write in {}", own.display()))?;
    Ok(host)
}

pub(super) fn new_agent(
    own: PathBuf,
    survey: Survey,
    allow_root: bool,
    options: &NodeOptions,
) -> Result<Agent> {
    let around = &options.surroundings;
    let Survey { node: NodeSpec { name, capacity, gpu_model, labels }, mut library, gpus } = survey;
    let accepts = match geteuid() {
        uid if !uid.is_root() => Accepts::Only(uid.as_raw()),
        _ if allow_root => Accepts::Everyone,
        _ => Accepts::AllButRoot,
    };
    let scratch = around.scratch()?;
    let state = own.parent().expect("it is within one").to_owned();
    let spare = state.join("work");
    folder::prepare(&spare, 0o711).with_context(|| format!("cannot use {}", spare.display()))?;
    let (before_job, after_job) = (around.before_job.clone(), around.after_job.clone());
    let setup = Setup {
        node: name.clone(),
        before_job,
        after_job,
        scratch,
        state,
        spare,
        ..Setup::default()
    };
    let node = NodeInfo {
        name,
        capacity,
        gpu_model,
        labels,
        accepts,
        release: RELEASE.to_owned(),
        weaknesses: std::mem::take(&mut library.faults),
        gpu_idle_after_ms: around.gpu_idle_after.unwrap_or(GPU_IDLE_AFTER).as_millis() as u64,
        certificate_expires_ms: None,
    };
    let checks = Checks {
        health: around.health_check.clone(),
        period: around.check_every.unwrap_or(CHECK_PERIOD),
        library,
        gpus,
    };
    let agent = Agent::new(apportion_agent::Options {
        folder: own.clone(),
        node,
        setup,
        checks,
        keeper_arguments: vec!["keeper".to_owned()],
    })?;
    keep(options, &own).map(|()| agent)
}

/// The name with which the only agent of a folder joined, if that was not the host's.
fn only_name(state: &Path) -> Option<String> {
    let names = fs::read_dir(state)
        .ok()?
        .flatten()
        .filter(|it| matches!(Identity::load(&it.path()), Ok(Some(_))));
    let only = names.exactly_one().ok().filter(|_| !folder::is_a_servers(state))?;
    Some(only.file_name().to_str()?.strip_prefix("agent-")?.to_owned())
}

/// Joins, unless this token has already been used for that.
async fn enrol(own: &Path, name: String, servers: &[String], token: &Token) -> Result<()> {
    match Identity::load(own)? {
        Some(former) if former.came_of(token) => return Ok(()),
        Some(former) if !former.shares_cluster_with(token) => bail!(
            "{} belongs to a node of another cluster; name another folder with --dir, or once its jobs have ended remove it",
            own.display()
        ),
        _ => {}
    }
    let identity = Identity::enrol(name, servers.to_vec(), token).await?;
    identity.save(own).with_context(|| format!("cannot write in {}", own.display()))?;
    say(&format!(
        "joined as {}; from now on, `apportion agent` starts it with these options, but for any --allow-root",
        identity.name
    ));
    Ok(())
}

/// Anyone can read a process's arguments, and the token may be good for other machines too.
fn restart_without_token() -> anyhow::Error {
    let mut arguments = std::env::args_os().collect_vec();
    let is_token =
        |it: &OsString| it == "--token" || it.as_encoded_bytes().starts_with(b"--token=");
    if let Some(position) = arguments.iter().position(is_token) {
        arguments.drain(position..=position + usize::from(arguments[position] == "--token"));
    }
    let program = std::env::current_exe().unwrap_or_else(|_| "/proc/self/exe".into());
    std::process::Command::new(program).arg0(&arguments[0]).args(&arguments[1..]).exec().into()
}

pub(crate) fn agent(dir: Option<PathBuf>, arguments: &AgentAlone) -> Result<()> {
    start_log();
    let (state, AgentAlone { servers, token, .. }) = (state_folder(dir)?, arguments);
    let unjoined = || {
        format!(
            "this machine has joined no cluster, and no server has ever run in {}; \
         `apportion node invite` prints the command that joins one",
            state.display()
        )
    };
    ensure!(token.is_some() || state.is_dir(), unjoined());
    let name = arguments.name.clone().or_else(|| only_name(&state));
    let options = arguments.memory.recall(&arguments.node, &own_path(&state, name.as_deref()))?;
    let mut survey = options.offer.survey()?;
    options.surroundings.check()?;
    if token.is_some() && !state.exists() {
        folder::prepare(&state, folder_mode(true))
            .with_context(|| format!("cannot keep state in {}", state.display()))?;
    }
    let own = own_folder(&state, name.as_deref())?;
    // A login machine must not become a compute node because an option was forgotten.
    let mark = own.join("no-jobs");
    if arguments.no_jobs {
        fs::write(&mark, "").with_context(|| format!("cannot write in {}", own.display()))?;
    } else if mark.exists() {
        say(&format!(
            "this machine runs no jobs, as before; to change that, remove {}",
            mark.display()
        ));
    }
    if mark.exists() {
        survey = Survey::default();
    }
    survey.node.name = name.map_or_else(|| lasting_name(&own), Ok)?;
    let (name, runtime) = (survey.node.name.clone(), runtime()?);
    if let Some(token) = token {
        // So that an agent which could not start does not spend the token.
        let _lock = folder::lock(&own.join(folder::AGENT_LOCK))?
            .with_context(|| format!("another agent is already running in {}", own.display()))?;
        runtime.block_on(enrol(&own, name, servers, token))?;
        return Err(restart_without_token());
    }
    let identity = Identity::load(&own)?;
    ensure!(identity.is_some() || (servers.is_empty() && folder::is_a_servers(&state)), unjoined());
    let agent = new_agent(own, survey, arguments.allow_root, &options)?;
    machine::allow_many_files();
    runtime.block_on(async {
        let mut _gateway_lock = None;
        let upstream = match identity {
            None => Upstream::Local(state),
            Some(mut identity) => {
                identity.servers =
                    servers.iter().chain(&identity.servers).unique().cloned().collect();
                let gateway = folder::take_for_gateway(&state)
                    .with_context(|| format!("cannot listen in {}", state.display()))?;
                let listener;
                (_gateway_lock, listener) = gateway.unzip();
                Upstream::Remote(identity, listener)
            }
        };
        tokio::select! {
            result = agent.run(upstream) => result,
            result = interruption()? => result.inspect(|()| say("stopped; any running jobs go on")),
        }
    })
}
