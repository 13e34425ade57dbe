//! `server`, and `up`, which is a server with an agent.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use apportion_agent::{Identity, Upstream, machine};
use apportion_api::folder;
use apportion_engine::Amounts;
use apportion_notation::document::Document;
use apportion_notation::policy::{self, Orders};
use apportion_notation::quantity;
use apportion_server::{Retention, Server, Settings};
use apportion_store::Location;
use clap::Args;
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use super::addresses::{addresses_of, lasting_addresses, resolve, with_lasting_port};
use super::agent::{lasting_name, new_agent, own_folder, own_path};
use super::kept::{Memory, keep};
use super::notices::post_with;
use super::offer::{NodeOptions, Survey};
use super::web::Web;
use super::{
    address, background, folder_mode, host_name, interruption, program, runtime, start_log,
    state_folder,
};
use crate::commands::state::{StoreChoice, has_own_state};
use crate::table::{say, warn};
use crate::{files, kubernetes, values};

/// In the folder of a server whose state is in PostgreSQL.
const SHARED_MARK: &str = "store";

#[derive(Debug, Default, Args)]
pub(crate) struct ServerAlone {
    /// A policy file to apply [default: the one last applied]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Let other machines join, at HOST[:PORT]; 0.0.0.0 is every address of this one. It is remembered
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    listen: Option<String>,
    /// How other machines reach that; may be repeated [default: this one's name and addresses]
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', value_parser = address, requires = "listen")]
    advertise: Vec<String>,
    #[command(flatten)]
    store: StoreChoice,
    /// Also schedule the pods that ask for it, in the cluster of $KUBECONFIG or the one that this runs in
    #[arg(long)]
    kubernetes: bool,
    #[command(flatten)]
    memory: Memory,
    #[command(flatten)]
    upkeep: Upkeep,
}

// The options of a server that are kept.
#[derive(Debug, Default, Args, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Upkeep {
    /// Have a node stop its jobs when it is out of contact for this long, and run them elsewhere
    #[arg(long, value_name = "DURATION", value_parser = values::at_least::<5000>)]
    node_lease: Option<Duration>,
    /// How long a node's certificate lasts; it renews itself long before [default: 365d]
    #[arg(long, value_name = "DURATION", value_parser = values::at_least::<5000>)]
    certificate_life: Option<Duration>,
    /// A program that passes on news: of a job with --notify, an unused GPU, or an ailing node
    #[arg(long, value_name = "PROGRAM", value_parser = program)]
    notice_hook: Option<PathBuf>,
    /// How long a job that has ended stays on record; reports keep its totals for good [default: 400d]
    #[arg(long, value_name = "DURATION", value_parser = values::at_least::<1000>)]
    keep_for: Option<Duration>,
    /// How many such jobs stay at most [default: 1000000]
    #[arg(long, value_name = "N")]
    keep_jobs: Option<u64>,
    #[command(flatten)]
    #[serde(flatten)]
    web: Web,
}

#[derive(Debug, Default, Args)]
pub(crate) struct Up {
    /// Go on in the background, also after you log out
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    server: ServerAlone,
    #[command(flatten)]
    node: NodeOptions,
}

/// Where a server listens.
struct Listening {
    /// For other machines, and whether it was told to.
    network: Option<(SocketAddr, bool)>,
    web: Option<String>,
}

impl ServerAlone {
    /// Refuses to start an empty cluster where its administrator surely means an existing one.
    fn check_folder(&self, folder: &Path, is_up: bool, store: &Location) -> Result<()> {
        let (shown, has_state) = (folder.display(), store.is_shared() || has_own_state(folder));
        if let Some(shared) =
            fs::read_to_string(folder.join(SHARED_MARK)).ok().filter(|_| !has_state)
        {
            bail!("the server of {shown} keeps its state in {shared}; give that with --store");
        }
        let is_own_agent_remote = Identity::load(&folder.join("agent"))?.is_some();
        ensure!(
            !(is_up && is_own_agent_remote) && (has_state || !folder::is_a_nodes(folder)),
            "{shown} belongs to a node of a cluster; start it with `apportion agent`, or name another folder with --dir"
        );
        Ok(())
    }

    /// A bad policy is refused before anything is made.
    fn read_policy(&self, capacity: &Amounts, orders: Orders) -> Result<Option<Document>> {
        let document = self.policy.as_deref().map(files::document).transpose()?;
        document
            .iter()
            .try_for_each(|document| policy::read(document, capacity, orders).map(drop))?;
        Ok(document)
    }

    fn open(&self, folder: &Path, is_up: bool, orders: Orders) -> Result<(Server, Listening)> {
        machine::allow_many_files();
        let personal = is_up && !geteuid().is_root();
        let store = self.store.locate(folder)?;
        self.check_folder(folder, is_up, &store)?;
        let asked = self.listen.as_deref().map(resolve).transpose()?;
        let lock = folder::take(folder, folder_mode(is_up))?;
        let upkeep = self.memory.recall(&self.upkeep, folder)?;
        if store.is_shared() {
            fs::write(folder.join(SHARED_MARK), store.to_string())?;
        }
        let (asked, advertise) = lasting_addresses(asked, &self.advertise, folder)?;
        // A standby needs an address at which to find its leader, even on one machine.
        let loopback = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let listen = asked.or((!is_up || store.is_shared()).then_some(loopback));
        let listen = listen.map(|address| with_lasting_port(address, folder)).transpose()?;
        let advertised = |address| {
            anyhow::Ok(if advertise.is_empty() { addresses_of(address)? } else { advertise })
        };
        let network =
            listen.map(|address| anyhow::Ok((address, advertised(address)?))).transpose()?;
        let usual = Settings::default();
        let settings = Settings {
            personal,
            kubernetes: self.kubernetes,
            orders,
            node_lease: upkeep.node_lease,
            certificate_life: upkeep.certificate_life.unwrap_or(usual.certificate_life),
            retention: Retention {
                age: upkeep.keep_for.unwrap_or(usual.retention.age),
                jobs: upkeep.keep_jobs.unwrap_or(usual.retention.jobs),
            },
            bulletins: upkeep.notice_hook.clone().map(post_with),
        };
        let site = upkeep.web.open(folder, orders)?;
        let options = apportion_server::Options {
            folder: folder.to_owned(),
            store,
            network,
            web: site.as_ref().map(|it| it.url().to_owned()),
            expects_agent: is_up,
            settings,
        };
        let listening = Listening {
            network: listen.map(|address| (address, asked.is_some())),
            web: options.web.clone(),
        };
        let server = Server::open(options, lock)?;
        keep(&upkeep, folder)?;
        if self.kubernetes {
            // The folder's lock lets only one process have this name.
            kubernetes::serve(server.entrance(), format!("{}:{}", host_name()?, folder.display()))?;
        }
        site.into_iter().try_for_each(|site| site.serve(server.entrance()))?;
        Ok((server, listening))
    }
}

fn say_stopped(running: Option<usize>) {
    say(&match running {
        None => "stopped standing by".to_owned(),
        Some(0) => "stopped, with no job running; any that wait are kept".to_owned(),
        Some(1) => {
            "stopped; 1 job is still running, and is taken up again at the next start; `apportion down` stops it".to_owned()
        }
        Some(running) => format!(
            "stopped; {running} jobs are still running, and are taken up again at the next start; `apportion down` stops them"
        ),
    });
}

fn say_listening(listening: Listening) {
    if let Some(url) = &listening.web {
        say(&format!("the dashboard is at {url}; `apportion web` prints a link that signs you in"))
    }
    match listening.network {
        Some((address, false)) => {
            say(&format!("listening on {address}; --listen lets other machines join"))
        }
        Some((address, true)) => {
            say(&format!("listening on {address}; `apportion node invite` adds a machine"))
        }
        None => {}
    }
}

/// Runs a server and its own agent until `stop`. Returns how many jobs were left running.
pub(crate) async fn serve_machine(
    folder: &Path,
    (arguments, mut survey): (&Up, Survey),
    policy: Option<&Document>,
    orders: Orders,
    listening: impl FnOnce(),
    stop: impl Future<Output = Result<()>>,
) -> Result<Option<usize>> {
    let (mut server, address) = arguments.server.open(folder, true, orders)?;
    let own = own_folder(folder, None)?;
    survey.node.name = lasting_name(&own)?;
    let node = survey.node.clone();
    let agent = new_agent(own, survey, true, &arguments.node)?;
    if let Some(policy) = policy {
        warn(&server.apply_policy(policy, Some(node))?);
    }
    let listener = server.listen()?;
    listening();
    say_listening(address);
    let stop = async {
        tokio::select! {
            result = agent.run(Upstream::Local(folder.to_owned())) => result,
            result = stop => result,
        }
    };
    server.run(listener, stop).await
}

pub(crate) fn up(dir: Option<PathBuf>, mut arguments: Up, orders: Orders) -> Result<()> {
    let (named, folder) = (dir.is_some(), state_folder(dir)?);
    if arguments.detach {
        let reads_input = arguments.server.policy.as_ref().is_some_and(|it| it == "-");
        ensure!(!reads_input, "in the background there is no standard input; give --policy a file");
        return background::detach(&folder);
    }
    start_log();
    arguments.node = arguments.server.memory.recall(&arguments.node, &own_path(&folder, None))?;
    arguments.node.surroundings.check()?;
    let (arguments, survey) = (&arguments, arguments.node.offer.survey()?);
    let capacity = survey.node.capacity.clone();
    let policy = arguments.server.read_policy(&capacity, orders)?;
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
        serve_machine(
            &folder,
            (arguments, survey),
            policy.as_ref(),
            orders,
            listening,
            interruption()?,
        )
        .await
    };
    run_to_end(serve)
}

pub(crate) fn server(dir: Option<PathBuf>, arguments: &ServerAlone, orders: Orders) -> Result<()> {
    start_log();
    let (folder, policy) = (state_folder(dir)?, arguments.read_policy(&Amounts::new(), orders)?);
    let (mut server, address) = arguments.open(&folder, false, orders)?;
    if let Some(policy) = &policy {
        warn(&server.apply_policy(policy, None)?);
    }
    run_to_end(async {
        let (stop, listener) = (interruption()?, server.listen()?);
        if !server.is_standby() {
            say(&format!("serving, with state in {}", arguments.store.locate(&folder)?));
            say_listening(address);
        }
        server.run(listener, stop).await
    })
}

/// Does not wait for other threads, one of which may be waiting for a database that is down.
fn run_to_end(serve: impl Future<Output = Result<Option<usize>>>) -> Result<()> {
    let runtime = runtime()?;
    let result = runtime.block_on(serve);
    runtime.shutdown_background();
    result.map(say_stopped)
}
