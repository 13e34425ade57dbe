//! `sacct`.

use std::io::Write;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use apportion_api::{Arrays, JobRow, State};
use apportion_notation::policy::Orders;
use itertools::Itertools;

use super::cluster::{Partitions, account_of};
use super::columns::{Columns, Field, field};
use super::fields::{self, Entry, time_or};
use super::options::Options;
use super::selection::Selection;
use super::values::{self, show_length, show_size, show_time};
use super::{CLUSTER, Command, connect};
use crate::table::stdout;
use crate::values::own_name;

pub(super) const COMMAND: Command = Command {
    name: "sacct",
    example: "--jobs 42 --format JobID,State,Elapsed",
    options: &["accounts,A= allclusters,L allocations,X allusers,a brief,b clusters,M= delimiter= endtime,E= fields= format,o=
                helpformat,e jobs,j= long,l name= nodelist,N= noheader,n parsable,p parsable2,P partition,r= qos,q= starttime,S=
                state,s= uid= user,u= array duplicates,D group,g= json local noconvert truncate,T units= yaml"],
    runs_program: false,
    usage_status: 1,
    outage: ("sacct: error: Problem talking to the database: ", 1),
    run: sacct,
};
const USUAL: &str = "jobid,jobname,partition,account,alloccpus,state,exitcode";
const BRIEF: &str = "jobid,state,exitcode";
const LONG: &str = "jobid,jobidraw,jobname,partition,maxrss,ntasks,alloccpus,elapsed,state,exitcode,reqmem,alloctres";

/// The flag is for the line of the job's script, which stands for all its steps.
type Value = fn(&Entry, bool) -> String;

fn of_job(is_script: bool, text: impl ToString) -> String {
    if is_script { String::new() } else { text.to_string() }
}

fn step_id(id: impl ToString, is_script: bool) -> String {
    id.to_string() + if is_script { ".batch" } else { "" }
}

fn cpu_time(seconds: f64) -> String {
    match seconds < 3600.0 {
        true => format!("{:02}:{:06.3}", seconds as u64 / 60, seconds % 60.0),
        false => show_length(seconds, true),
    }
}

const FIELDS: &[Field<Value>] = &[
    field(' ', "jobid", "JobID%-12", |it, is_script| step_id(it.id(), is_script)),
    field(' ', "jobidraw", "JobIDRaw%-12", |it, is_script| step_id(it.row.id, is_script)),
    field(' ', "jobname", "JobName%10", |it, is_script| {
        if is_script { "batch" } else { &it.row.name }.to_owned()
    }),
    field(' ', "partition", "Partition%10", |it, is_script| of_job(is_script, it.partition())),
    field(' ', "account", "Account%10", |it, _| account_of(&it.row.queue).to_owned()),
    field(' ', "alloccpus", "AllocCPUS%10", |it, _| it.cpus().to_string()),
    field(' ', "ncpus", "NCPUS%10", |it, _| it.cpus().to_string()),
    field(' ', "reqcpus", "ReqCPUS%8", |it, _| it.cpus().to_string()),
    field(' ', "state", "State%10", |it, _| fields::state(it.row).0.to_owned()),
    field(' ', "exitcode", "ExitCode%8", |it, _| it.exit_code()),
    field(' ', "derivedexitcode", "DerivedExitCode%15", |it, is_script| {
        of_job(is_script, it.exit_code())
    }),
    field(' ', "user", "User%9", |it, is_script| of_job(is_script, &it.row.user)),
    field(' ', "group", "Group%9", |it, is_script| {
        of_job(is_script, it.row.group.as_deref().unwrap_or_default())
    }),
    field(' ', "cluster", "Cluster%10", |_, _| CLUSTER.to_owned()),
    field(' ', "qos", "QOS%10", |it, is_script| of_job(is_script, fields::quality(it.row))),
    field(' ', "comment", "Comment%14", |it, is_script| of_job(is_script, it.note("comment", ""))),
    field(' ', "wckey", "WCKey%10", |it, is_script| of_job(is_script, it.note("wckey", ""))),
    field(' ', "constraints", "Constraints%19", |it, is_script| {
        of_job(is_script, it.note("constraint", ""))
    }),
    field(' ', "reason", "Reason%22", |it, is_script| of_job(is_script, it.reason())),
    field(' ', "priority", "Priority%10", |it, is_script| of_job(is_script, it.row.priority)),
    field(' ', "nodelist", "NodeList%15", |it, _| {
        if it.row.nodes.is_empty() { "None assigned".to_owned() } else { it.nodes() }
    }),
    field(' ', "nnodes", "NNodes%8", |it, _| it.row.node_count.to_string()),
    field(' ', "reqnodes", "ReqNodes%8", |it, _| it.row.node_count.to_string()),
    field(' ', "allocnodes", "AllocNodes%10", |it, _| it.row.nodes.len().to_string()),
    field(' ', "ntasks", "NTasks%8", |_, is_script| of_job(!is_script, 1)),
    field(' ', "reqmem", "ReqMem%10", |it, is_script| {
        of_job(
            is_script,
            it.row.memory.map_or("0".to_owned(), |each| {
                show_size(each.saturating_mul(it.row.node_count.into()))
            }),
        )
    }),
    field(' ', "maxrss", "MaxRSS%10", |it, is_script| {
        of_job(
            !is_script,
            it.row.peak_memory.map(|it| format!("{}K", it >> 10)).unwrap_or_default(),
        )
    }),
    field(' ', "alloctres", "AllocTRES%10", |it, _| {
        of_job(it.row.started.is_none(), it.resources())
    }),
    field(' ', "reqtres", "ReqTRES%10", |it, is_script| of_job(is_script, it.resources())),
    field(' ', "submit", "Submit%19", |it, _| show_time(it.row.submitted)),
    field(' ', "start", "Start%19", |it, _| time_or(it.row.started, "Unknown")),
    field(' ', "end", "End%19", |it, _| time_or(it.row.ended, "Unknown")),
    field(' ', "elapsed", "Elapsed%10", |it, _| show_length(it.elapsed(), true)),
    field(' ', "elapsedraw", "ElapsedRaw%10", |it, _| (it.elapsed() as u64).to_string()),
    field(' ', "timelimit", "Timelimit%10", |it, is_script| of_job(is_script, it.limit(true))),
    field(' ', "cputime", "CPUTime%10", |it, _| {
        show_length(it.elapsed().floor() * it.cpus() as f64, true)
    }),
    field(' ', "cputimeraw", "CPUTimeRAW%10", |it, _| {
        (it.elapsed() as u64 * it.cpus()).to_string()
    }),
    field(' ', "totalcpu", "TotalCPU%10", |it, _| {
        it.row.cpu_s.map_or("00:00:00".to_owned(), cpu_time)
    }),
    field(' ', "workdir", "WorkDir%20", |it, is_script| {
        of_job(is_script, it.private(|it| it.directory.clone()))
    }),
];

/// Slurm's, which people name among others that matter to them more.
const UNRECORDED: [Field<Value>; 12] = {
    const fn blank(name: &'static str, heading: &'static str) -> Field<Value> {
        field(' ', name, heading, |_, _| String::new())
    }
    [
        blank("avecpu", "AveCPU%10"),
        blank("averss", "AveRSS%10"),
        blank("avevmsize", "AveVMSize%10"),
        blank("consumedenergy", "ConsumedEnergy%14"),
        blank("eligible", "Eligible%19"),
        blank("maxdiskread", "MaxDiskRead%12"),
        blank("maxdiskwrite", "MaxDiskWrite%14"),
        blank("maxvmsize", "MaxVMSize%10"),
        blank("submitline", "SubmitLine%20"),
        blank("systemcpu", "SystemCPU%10"),
        blank("uid", "UID%6"),
        blank("usercpu", "UserCPU%10"),
    ]
};

/// The period is in seconds since 1970.
fn had_state(row: &JobRow, state: &str, period: RangeInclusive<f64>) -> bool {
    let (from, until) = match state {
        "PENDING" => (Some(row.submitted), row.started.or(row.ended)),
        "RUNNING" => (row.started, row.ended),
        _ => (row.ended.filter(|_| fields::state(row).0 == state), row.ended),
    };
    from.is_some_and(|it| it <= *period.end()) && until.is_none_or(|it| it >= *period.start())
}

fn sacct(options: &Options, _: Orders) -> Result<u8> {
    let mut out = stdout();
    if options.has("helpformat") {
        writeln!(out, "{}", FIELDS.iter().filter_map(|it| it.heading.split('%').next()).join(" "))?;
        return Ok(out.flush().map(|()| 0)?);
    }
    ensure!(
        options.operands.is_empty(),
        "Unknown arguments: {}",
        options.operands.iter().map(|it| it.display()).join(" ")
    );
    let usual = std::env::var("SACCT_FORMAT").unwrap_or_else(|_| USUAL.to_owned());
    let usual = if options.has("long") {
        LONG
    } else if options.has("brief") {
        BRIEF
    } else {
        &usual
    };
    let format = [options.list("format"), options.list("fields")].concat();
    let columns = Columns::of_accounts(
        options,
        &if format.is_empty() { usual.split(',').collect() } else { format },
        &[FIELDS, &UNRECORDED].concat(),
    )?;
    for Field { names, heading, .. } in columns.all.iter().map(|it| it.field) {
        if UNRECORDED.iter().any(|it| it.names == names) {
            options.warn(&format!("{heading} is not supported by Apportion, and is left blank"));
        }
    }
    let mut selection = Selection::read(options)?;
    let is_everyones =
        options.has("allusers") || !selection.jobs.is_empty() || nix::unistd::geteuid().is_root();
    selection.users.extend((selection.users.is_empty() && !is_everyones).then(own_name));
    let [start, end] =
        ["starttime", "endtime"].map(|it| options.read(it, |it| values::moment(it, false)));
    let start = start?;
    // With a period, a state is one that the job had at some time in it.
    let states_then = start.map(|start| (start, std::mem::take(&mut selection.states)));
    selection.alive_since =
        start.or(values::moment("today", false).filter(|_| selection.jobs.is_empty()));
    let (end, has_steps, folds) = (end?, !options.has("allocations"), !options.has("array"));
    selection.arrays = if folds { Arrays::Folded } else { Arrays::Tasks };
    options.accept(&["allclusters", "local"]);
    options.finish("group json yaml")?;

    let mut connection = connect()?;
    let partition = Partitions::read(&mut connection)?.default;
    let mut rows = selection.rows(&mut connection, &partition)?;
    // A clock that is a little behind the server's must not hide what was just submitted.
    let end = end.filter(|_| options.get("endtime") != Some("now"));
    let end = end.map_or(f64::MAX, |it| it as f64 / 1000.0);
    rows.retain(|it| it.submitted <= end);
    if let Some((start, states)) = states_then.filter(|it| !it.1.is_empty()) {
        rows.retain(|row| states.iter().any(|it| had_state(row, it, start as f64 / 1000.0..=end)));
    }
    let shows = |name| columns.all.iter().any(|it| it.field.names == name);
    // Where tasks go by their own ids, an array has a row too. Snakemake waits for that one.
    let arrays = rows
        .iter()
        .filter_map(|it| it.array)
        .dedup()
        .filter(|_| shows("jobidraw") && !shows("jobid"))
        .collect_vec();
    for ids in arrays.chunks(1000) {
        rows.extend(
            connection.rows(ids.to_vec())?.into_iter().map(|it| JobRow { array: None, ..it }),
        );
    }
    rows.sort_by_key(|it| it.id);
    columns.write_headings(&mut out)?;
    for entry in fields::entries(&rows, &partition, folds) {
        let private = shows("workdir")
            .then(|| connection.job(entry.row.id))
            .transpose()?
            .and_then(|it| it.private);
        let entry = Entry { private: private.as_ref(), ..entry };
        let has_script =
            has_steps && entry.row.state != State::Pending && entry.row.started.is_some();
        for is_script in [false].into_iter().chain(has_script.then_some(true)) {
            columns.write(
                &mut out,
                columns.all.iter().map(|it| (it.field.value)(&entry, is_script)),
            )?;
        }
    }
    Ok(out.flush().map(|()| 0)?)
}
