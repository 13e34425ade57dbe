//! `cycle pause`, `resume` and `run`.

use std::io::Write;

use anyhow::Result;
use apportion_api::{CycleAction, PlanStep};
use clap::Subcommand;

use crate::Format;
use crate::connection::Connection;
use crate::table::{self, print_json, say};

#[derive(Debug, Subcommand)]
pub(crate) enum Cycle {
    /// Start and evict nothing more, until resumed or run by hand
    #[command(after_help = "Example: apportion cycle pause")]
    Pause,
    /// Go back to the policy's `cycle.mode`
    #[command(after_help = "Example: apportion cycle resume")]
    Resume,
    /// Run one cycle now, and print what it did
    #[command(after_help = "Example: apportion cycle run --dry-run")]
    Run {
        /// Only print what it would do
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        format: Format,
    },
}

pub(crate) fn cycle(mut connection: Connection, command: &Cycle) -> Result<()> {
    let (action, format) = match *command {
        Cycle::Pause => {
            return connection.cycle(CycleAction::Pause).map(|_| say("cycles are paused"));
        }
        Cycle::Resume => {
            return connection
                .cycle(CycleAction::Resume)
                .map(|_| say("cycles follow the policy's cycle.mode again"));
        }
        Cycle::Run { dry_run: true, format } => (CycleAction::DryRun, format),
        Cycle::Run { dry_run: false, format } => (CycleAction::Run, format),
    };
    let plan = connection.cycle(action)?;
    if format.json {
        return Ok(print_json(&plan)?);
    }
    let mut out = table::stdout();
    for step in &plan {
        match step {
            PlanStep::Start { job, nodes } => {
                writeln!(out, "start job {job} on {}", nodes.join(", "))?
            }
            PlanStep::Evict { job, claimant } => {
                writeln!(out, "evict job {job} for {}", apportion_api::claimant_name(*claimant))?
            }
        }
    }
    if plan.is_empty() {
        say("there is nothing to start or evict");
    }
    Ok(out.flush()?)
}
