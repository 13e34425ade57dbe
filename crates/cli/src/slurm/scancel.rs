//! `scancel`.

use anyhow::{Result, anyhow, ensure};
use apportion_api::{Action, Arrays, Audience};
use apportion_notation::policy::Orders;
use signal_hook::consts::SIGKILL;

use super::cluster::Partitions;
use super::options::Options;
use super::selection::{JobName, Selection};
use super::{Command, NO_CONTACT, Verbatim, connect, hosts, is_outage, values};
use crate::values::own_name;

pub(super) const COMMAND: Command = Command {
    name: "scancel",
    example: "42 43_7",
    options: &["account,A= batch,b clusters,M= full,f jobname= me name,n= nodelist,w= partition,p= qos,q= quiet,Q signal,s=
                state,t= user,u= ctld hurry,H interactive,i reservation,R= wckey="],
    runs_program: false,
    usage_status: 1,
    outage: ("slurm_load_jobs error: ", 1),
    run: scancel,
};
const OUTAGE_STATUS: u8 = 8;
const FILTERS: &str = "account jobname name nodelist partition qos state user";
const VARIABLES: &str = "ACCOUNT=account BATCH=batch? FULL=full? INTERACTIVE=interactive? NAME=name
    PARTITION=partition QOS=qos STATE=state USER=user WCKEY=wckey";

/// A job that has ended, or is unknown, is no error.
fn scancel(options: &Options, _: Orders) -> Result<u8> {
    let options = &mut options.clone();
    options.put_variables_beneath("SCANCEL_", VARIABLES);
    // An unset shell variable must not widen what is cancelled.
    for name in FILTERS.split(' ') {
        let is_empty = options.peek(name).is_some_and(|it| it.trim_matches([',', ' ']).is_empty());
        ensure!(!is_empty, "--{name} is empty, so nothing was cancelled");
    }
    let mut selection = Selection::read(options)?;
    for operand in options.operands.iter().map(|it| it.to_string_lossy()) {
        for text in hosts::items(&operand) {
            ensure!(
                !text.contains('.'),
                "Apportion cannot cancel one step, as in {text}; signal its srun instead"
            );
            selection
                .jobs
                .push(JobName::read(text).ok_or_else(|| anyhow!("Invalid job id {text}"))?);
        }
    }
    ensure!(!selection.jobs.is_empty() || !selection.is_plain(), "No job identification provided");
    let signal =
        options.read("signal", values::warning)?.map(|it| it.signal).filter(|&it| it != SIGKILL);
    let audience = match (options.has("full"), options.has("batch")) {
        (true, _) => Audience::All,
        (_, true) => Audience::Script,
        _ => Audience::Steps,
    };
    options.accept(&["quiet", "ctld", "hurry"]);
    options.finish("interactive reservation wckey")?;
    let first = selection.jobs.first().map(ToString::to_string);
    act(selection, signal.map(|it| (it, audience))).map(|()| 0).map_err(|error| match first {
        Some(job) if is_outage(&error) => Verbatim(
            OUTAGE_STATUS,
            format!("scancel: error: Kill job error on job id {job}: {NO_CONTACT}"),
        )
        .into(),
        _ => error,
    })
}

fn act(mut selection: Selection, signal: Option<(i32, Audience)>) -> Result<()> {
    let mut connection = connect()?;
    let mut ids: Vec<u64> = if selection.is_plain() {
        selection.resolve(&mut connection)?
    } else {
        // A filter alone means one's own jobs, unless one is root.
        let is_own = selection.users.is_empty()
            && selection.jobs.is_empty()
            && !nix::unistd::geteuid().is_root();
        selection.users.extend(is_own.then(own_name));
        if selection.takes_arrays_whole() {
            selection.arrays = Arrays::Whole;
        }
        selection.states.extend(if selection.states.is_empty() {
            &["PENDING", "RUNNING"][..]
        } else {
            &[]
        });
        let partition = Partitions::read(&mut connection)?.default;
        selection.rows(&mut connection, &partition)?.iter().map(|it| it.id).collect()
    };
    match signal {
        Some((signal, audience)) => {
            ids.iter().try_for_each(|&id| connection.signal(id, signal, audience).map(drop))
        }
        None => {
            // The latest first, or an earlier lot would cancel or release those that depend on it.
            ids.sort_unstable();
            ids.rchunks(10_000)
                .try_for_each(|ids| connection.control(Action::Cancel, ids).map(drop))
        }
    }
}
