//! Sets an agent up: its folder, and what it can enforce.

use std::fs::File;
use std::path::PathBuf;

use anyhow::Context;
use apportion_api::folder;
use apportion_api::keeper::{self, Setup};
use apportion_api::node::NodeInfo;
use apportion_trust::gateway;
use tokio::net::UnixListener;
use tokio::sync::watch;

use crate::cgroup::Hierarchy;
use crate::checks::Checks;
use crate::contact::{Contact, Membership, Server};
use crate::devices::Device;
use crate::gpus::{self, Gpu};
use crate::identity::Identity;
use crate::keeper_link::KeeperLink;

/// A set of closed GPUs is kept as the bits of one word.
const MOST_CLOSABLE_GPUS: usize = 64;

/// Where an agent's server is.
#[derive(Debug)]
pub enum Upstream {
    /// On this machine, with this state folder.
    Local(PathBuf),
    /// Across the network. People on this machine reach it through the listener.
    Remote(Identity, Option<UnixListener>),
}

/// How an agent is set up.
#[derive(Debug)]
pub struct Options {
    /// The folder that the agent shares with its keeper.
    pub folder: PathBuf,
    /// The node. The agent adds what it finds that it cannot enforce.
    pub node: NodeInfo,
    /// For its keeper. The agent adds the GPUs.
    pub setup: Setup,
    /// What it watches.
    pub checks: Checks,
    /// The arguments with which this binary calls [`crate::keeper::run`] on a folder that follows.
    pub keeper_arguments: Vec<String>,
}

/// An agent that has its folder to itself.
#[derive(Debug)]
pub struct Agent {
    node: NodeInfo,
    keeper: KeeperLink,
    checks: Checks,
    _lock: File,
}

impl Agent {
    /// Takes the folder, and finds out how jobs can be confined.
    pub fn new(options: Options) -> anyhow::Result<Self> {
        let Options { folder, mut node, mut setup, checks, keeper_arguments } = options;
        let shown = folder.display();
        folder::prepare(&folder, 0o700).with_context(|| format!("cannot use {shown}"))?;
        let lock = folder::lock(&folder.join(folder::AGENT_LOCK))?;
        let lock = lock.with_context(|| format!("another agent is already running in {shown}"))?;
        if !node.capacity.is_empty() {
            let cgroup = Hierarchy::find();
            node.weaknesses.extend(weakness_of(cgroup.as_ref()));
            let (gpus, detected) = (&checks.gpus, &checks.library.gpus);
            let unoffered = detected.iter().filter(|it| gpus.iter().all(|gpu| gpu.file != it.file));
            let unoffered = unoffered.filter_map(|it| gpus::device_of(it.file.as_ref()?).ok());
            let unoffered = Vec::from_iter(unoffered);
            let devices = match closable_devices(cgroup.as_ref(), gpus, &unoffered) {
                Ok(devices) => {
                    setup.unoffered = unoffered;
                    devices
                }
                Err(error) => {
                    node.weaknesses.extend((!gpus.is_empty()).then(|| {
                        format!(
                            "jobs are kept to their own GPUs only by CUDA_VISIBLE_DEVICES: {error}"
                        )
                    }));
                    vec![None; gpus.len()]
                }
            };
            let gpu = |(gpu, device): (&Gpu, _)| keeper::Gpu { uuid: gpu.uuid.clone(), device };
            setup.gpus = gpus.iter().zip(devices).map(gpu).collect();
        }
        node.weaknesses.iter().for_each(|weakness| tracing::warn!("{weakness}"));
        let keeper = KeeperLink { folder, arguments: keeper_arguments, setup, child: None };
        Ok(Self { node, keeper, checks, _lock: lock })
    }

    /// Returns once its keeper has evacuated. Fails if the server refuses the node for good, or no keeper can be started.
    pub async fn run(self, upstream: Upstream) -> anyhow::Result<()> {
        let Self { node, keeper, checks, _lock } = self;
        let watch = checks.start(node.name.clone()).await;
        let server = match upstream {
            Upstream::Local(folder) => Server::Local(folder),
            Upstream::Remote(identity, listener) => {
                let (route, routes) = watch::channel(identity.route()?);
                let _detached = listener
                    .map(|it| tokio::spawn(async move { gateway::serve(&it, routes).await }));
                Server::Remote(Box::new(Membership::new(identity, route)))
            }
        };
        Contact::new(node, keeper, watch, server).stay_connected().await
    }
}

fn weakness_of(cgroup: Option<&Hierarchy>) -> Option<String> {
    let weakness = match cgroup {
        Some(hierarchy) if hierarchy.limits_memory() => return None,
        Some(_) => "the memory cgroup is not delegated here, so",
        None => "no cgroup is delegated here, so jobs are confined by process tree, and",
    };
    let whose = if rustix::process::geteuid().is_root() { "" } else { " --user" };
    Some(format!(
        "{weakness} memory limits are enforced by polling; \
         start it under `systemd-run{whose} --scope -p Delegate=yes`"
    ))
}

/// Those of the GPUs that are offered, of which a broken one may have none.
fn closable_devices(
    cgroup: Option<&Hierarchy>,
    gpus: &[Gpu],
    unoffered: &[Device],
) -> anyhow::Result<Vec<Option<Device>>> {
    anyhow::ensure!(gpus.len() <= MOST_CLOSABLE_GPUS, "there are more than {MOST_CLOSABLE_GPUS}");
    let device = |gpu: &Gpu| match &gpu.file {
        Some(file) => Ok(Some(gpus::device_of(file)?)),
        None if gpu.fault.is_some() => Ok(None),
        None => anyhow::bail!("--gpu-device does not name their devices"),
    };
    let devices = gpus.iter().map(device).collect::<anyhow::Result<Vec<_>>>()?;
    let all = Vec::from_iter(devices.iter().flatten().chain(unoffered).copied());
    if !all.is_empty() {
        let cgroup = cgroup.context("no cgroup is delegated")?;
        cgroup
            .try_closing(&all)
            .map_err(|it| anyhow::anyhow!("cannot close devices to a cgroup: {it}"))?;
    }
    Ok(devices)
}
