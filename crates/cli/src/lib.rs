//! The `apportion` command, as a library for programs that add orders of their own.

mod allocator;
mod attach;
mod commands;
mod connection;
mod files;
mod kubernetes;
mod script;
mod slurm;
mod table;
mod values;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::ExitCode;

use apportion_api::Action;
pub use apportion_engine::{Applicant, Basis, Order, OrderBy, Sibling};
use apportion_notation::policy::Orders;
use clap::{Args, Parser, Subcommand};

pub use crate::allocator::Allocator;
use crate::commands::{
    audit, control, cycle, daemon, demo, doctor, errand, exec, import, jobs, logs, maintenance,
    manual, nodes, policy, report, set_aside, shares, show, simulate, state, submit, token, top,
    update, usage, wait, why,
};
use crate::connection::Connection;

/// Runs people's jobs on shared machines: lends what is idle, and takes it back in minutes.
#[derive(Debug, Parser)]
#[command(name = "apportion", version, max_term_width = 100)]
#[command(after_help = "To see it work, run `apportion demo`. To use it, run `apportion up`, \
                        and then `apportion run -- echo hello`.")]
struct Cli {
    /// The server's state folder [default: your own server's, else the machine's]
    #[arg(long, global = true, env = "APPORTION_DIR", value_name = "FOLDER", display_order = 900)]
    dir: Option<OsString>,
    #[command(subcommand)]
    command: Command,
}

// Only the one that is called is built. A doc comment on its `Args` would then replace its summary.
#[derive(Debug, Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a server, and an agent for this machine
    #[command(
        after_help = "Examples:\n  apportion up --detach\n  apportion up --cpus 16 --policy lab.toml"
    )]
    Up(daemon::server::Up),
    /// Stop this machine's server and agent, and its running jobs, which then wait again
    #[command(after_help = "Example: apportion cancel --all && apportion down")]
    Down,
    /// Queue a job, and print its id
    #[command(after_help = "Examples:\n  apportion submit --cpus 4 --time 2h -- make -j4\n  \
                            apportion submit --array 1-100%10 sweep.sh")]
    Submit(submit::Submit),
    /// Run a job, show its output, and exit with its code
    #[command(after_help = "Example: apportion run --memory 8GiB -- python3 train.py")]
    Run(submit::Job),
    /// Run a command, or a shell, inside a running job
    #[command(
        after_help = "Examples:\n  apportion exec 42\n  apportion exec 42 --all --label -- nvidia-smi"
    )]
    Exec(exec::Exec),
    /// List the jobs that are waiting or running
    #[command(
        alias = "status",
        after_help = "Examples:\n  apportion jobs --all --user jane\n  apportion jobs 42 --state failed --indexes"
    )]
    Jobs(jobs::Jobs),
    /// Show all about one job, and why it waits or how it ended
    #[command(after_help = "Example: apportion show 42")]
    Show(show::Show),
    /// Say all that keeps a job waiting, when it may start, and what would start it now
    #[command(after_help = "Example: apportion why 42")]
    Why(show::Show),
    /// Change a job that waits, keeping its id and its place
    #[command(after_help = "Example: apportion update 42 --time 3d --cpus 4")]
    Update(update::Update),
    /// Print a job's output
    #[command(after_help = "Example: apportion logs -f 42")]
    Logs(logs::Logs),
    /// Wait for jobs to end, and exit with 0 only if all succeeded
    #[command(after_help = "Example: apportion wait $(apportion submit --array 1-10 sweep.sh)")]
    Wait(Ids),
    /// End jobs, and those that depend on them
    #[command(after_help = "Example: apportion cancel 42 43")]
    Cancel(control::Cancel),
    /// Keep waiting jobs from starting
    #[command(after_help = "Example: apportion hold 42")]
    Hold(Ids),
    /// Let held jobs start
    #[command(after_help = "Example: apportion release 42")]
    Release(Ids),
    /// Stop running jobs, and have them run again under the same ids
    #[command(after_help = "Example: apportion requeue 42")]
    Requeue(Ids),
    /// Show who holds what, against what they are due
    #[command(after_help = "Example: apportion shares --json")]
    Shares(Format),
    /// Watch shares, jobs and nodes in the terminal
    #[command(after_help = "Example: apportion top --every 5s")]
    Top(top::Top),
    /// Print a link that signs a browser in to the dashboard as you
    #[command(
        after_help = "Examples:\n  apportion web\n  apportion web --wall\n  apportion web --socket"
    )]
    Web(token::Web),
    /// Report resource-hours, waits and efficiency
    #[command(
        after_help = "Examples:\n  apportion report --by user --from 2030-01\n  apportion report --csv > usage.csv"
    )]
    Report(report::Report),
    /// Make, list or revoke tokens for the HTTP API
    #[command(subcommand, after_help = "Example: apportion token create --name notebook --for 90d")]
    Token(token::Token),
    /// List the nodes, and why any takes no jobs
    #[command(after_help = "Example: apportion nodes --json")]
    Nodes(Format),
    /// Add, drain, resume or remove nodes. For administrators
    #[command(
        subcommand,
        after_help = "Examples:\n  apportion node invite\n  apportion node drain node7 --reason 'new disk'"
    )]
    Node(nodes::Node),
    /// Show everyone's past usage and priorities, or change them
    #[command(
        after_help = "Examples:\n  apportion usage\n  apportion usage set bob --factor 2000 --for 7d\n  \
                            apportion usage reset --all"
    )]
    Usage(usage::Usage),
    /// Check, apply or show the sharing policy
    #[command(subcommand, after_help = "Example: apportion policy apply lab.toml")]
    Policy(policy::Policy),
    /// Turn another scheduler's configuration into a policy, and say what does not carry over
    #[command(after_help = "Example: apportion import slurm.conf accounts.cfg > policy.toml")]
    Import(import::Import),
    /// Stand in for Slurm's commands
    #[command(subcommand, after_help = "Example: apportion slurm install ~/.local/slurm")]
    Slurm(slurm::Slurm),
    /// Pause scheduling, resume it, or run one cycle by hand. For administrators
    #[command(subcommand, after_help = "Example: apportion cycle run --dry-run")]
    Cycle(cycle::Cycle),
    /// Keep a node, or part of one, for a queue
    #[command(subcommand, after_help = "Example: apportion set-aside add physics node7 --cpus 8")]
    SetAside(set_aside::SetAside),
    /// Plan times at which nothing should be running
    #[command(subcommand, after_help = "Example: apportion maintenance add --in 4d --for 6h")]
    Maintenance(maintenance::Maintenance),
    /// List what administrators have done
    #[command(after_help = "Example: apportion audit --last 20")]
    Audit(audit::Audit),
    /// Check the cluster's clocks, cgroups, uids, certificates and store
    #[command(after_help = "Example: apportion doctor")]
    Doctor(Format),
    /// Copy the server's state to a file, while it runs
    #[command(after_help = "Example: apportion backup /backup/apportion-$(date +%F).db")]
    Backup(state::Copy),
    /// Make a backup the state of a new server
    #[command(after_help = "Example: apportion restore /backup/apportion-2030-03-01.db")]
    Restore(state::Copy),
    /// Move a stopped server's state to PostgreSQL
    #[command(after_help = "Example: apportion migrate postgres://apportion@db/apportion")]
    Migrate(state::Migrate),
    /// Replay a log, or run a scenario, in virtual time
    #[command(
        after_help = "Example: apportion simulate jobs.swf --policy today.toml --compare new.toml"
    )]
    Simulate(simulate::Simulate),
    /// Watch borrowed share come back, with real processes on a throwaway server
    #[command(after_help = "Example: apportion demo")]
    Demo,
    /// Print what a shell needs to complete these commands
    #[command(after_help = "Example: source <(apportion completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Run a server alone
    #[command(after_help = "Example: apportion server --listen 0.0.0.0")]
    Server(daemon::server::ServerAlone),
    /// Make this machine a node. `apportion node invite` prints the whole command
    #[command(after_help = "Example: apportion agent --label ssd --scratch /local")]
    Agent(daemon::agent::AgentAlone),
    /// Be the parent of an agent's jobs. The agent starts this.
    #[command(hide = true)]
    Keeper { folder: PathBuf },
    /// Write the manual pages, for a package.
    #[command(hide = true)]
    Manual { folder: PathBuf },
    /// Replay or import for the HTTP API. The server starts this.
    #[command(hide = true)]
    Errand,
}

#[derive(Debug, Args)]
struct Ids {
    /// Jobs, tasks, or whole arrays
    #[arg(required = true, value_name = "ID")]
    ids: Vec<u64>,
}

#[derive(Clone, Copy, Debug, Args)]
struct Format {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn dispatch(Cli { dir, command }: Cli, orders: Orders) -> anyhow::Result<ExitCode> {
    let dir = dir.filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let connect = || Connection::open(dir.as_deref());
    if let Command::Up(_) | Command::Server(_) | Command::Simulate(_) | Command::Errand = command {
        allocator::expect_much();
    }
    match command {
        Command::Run(job) => return submit::run(connect()?, job, orders),
        Command::Exec(arguments) => return exec::exec(connect()?, arguments),
        Command::Doctor(format) => return doctor::doctor(dir.as_deref(), format),
        Command::Wait(Ids { ids }) => return wait::wait(connect()?, ids),
        Command::Simulate(arguments) => return simulate::simulate(connect, &arguments, orders),
        Command::Up(arguments) => daemon::server::up(dir, arguments, orders),
        Command::Down => daemon::background::down(dir),
        Command::Completions { shell } => manual::completions(shell),
        Command::Manual { folder } => manual::write_pages(&folder),
        Command::Server(arguments) => daemon::server::server(dir, &arguments, orders),
        Command::Agent(arguments) => daemon::agent::agent(dir, &arguments),
        Command::Backup(arguments) => state::backup(dir, &arguments),
        Command::Restore(arguments) => state::restore(dir, &arguments),
        Command::Migrate(arguments) => state::migrate(dir, &arguments),
        Command::Nodes(format) => nodes::nodes(connect()?, format),
        Command::Node(command) => nodes::node(connect()?, command),
        Command::Keeper { folder } => daemon::keeper(&folder),
        Command::Submit(arguments) => submit::submit(connect, arguments, orders),
        Command::Jobs(arguments) => jobs::jobs(connect()?, arguments),
        Command::Show(arguments) => show::show(connect()?, &arguments),
        Command::Logs(arguments) => logs::logs(connect()?, &arguments),
        Command::Cancel(arguments) => control::cancel(connect()?, arguments),
        Command::Hold(Ids { ids }) => control::control(connect()?, Action::Hold, &ids),
        Command::Release(Ids { ids }) => control::control(connect()?, Action::Release, &ids),
        Command::Shares(format) => shares::shares(connect()?, format),
        Command::Policy(arguments) => policy::policy(connect, arguments, orders),
        Command::Import(arguments) => import::import(&arguments),
        Command::Why(arguments) => why::why(connect()?, &arguments),
        Command::Update(arguments) => update::update(connect()?, arguments),
        Command::Usage(arguments) => usage::usage(connect()?, arguments),
        Command::SetAside(command) => set_aside::set_aside(connect()?, command),
        Command::Maintenance(command) => maintenance::maintenance(connect()?, command),
        Command::Audit(arguments) => audit::audit(connect()?, &arguments),
        Command::Cycle(command) => cycle::cycle(connect()?, &command),
        Command::Top(arguments) => top::top(connect()?, &arguments),
        Command::Web(arguments) => token::web(connect()?, &arguments),
        Command::Token(command) => token::token(connect()?, command),
        Command::Report(arguments) => report::report(connect()?, arguments),
        Command::Errand => errand::errand(connect, orders),
        Command::Requeue(Ids { ids }) => control::control(connect()?, Action::Requeue, &ids),
        Command::Slurm(command) => slurm::install(command),
        Command::Demo => demo::demo(),
    }
    .map(|()| ExitCode::SUCCESS)
}

/// Runs the command line. A policy may name these orders, beside the built-in ones.
pub fn main(orders: &'static [OrderBy]) -> ExitCode {
    let mut arguments = std::env::args_os();
    if let Some(status) = slurm::main(&arguments.next().unwrap_or_default(), arguments, orders) {
        return status;
    }
    dispatch(Cli::parse(), orders).unwrap_or_else(|error| {
        // Whoever read our output has seen enough, as `head` does.
        if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == ErrorKind::BrokenPipe) {
            return ExitCode::from(128 + 13);
        }
        table::say(&format!("error: {error:#}"));
        ExitCode::FAILURE
    })
}
