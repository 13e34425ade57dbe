//! `squeue`.

use std::cmp::Reverse;
use std::io::Write;
use std::ops::Range;

use anyhow::{Result, anyhow, ensure};
use apportion_api::{Arrays, JobRow, State};
use apportion_front::time;
use apportion_notation::policy::Orders;
use itertools::Itertools;

use super::cluster::{Partitions, account_of};
use super::columns::{Columns, Field, field};
use super::fields::{self, Entry, NULL, time_or};
use super::options::Options;
use super::selection::{JobName, Selection};
use super::values::{show_length, show_now, show_time};
use super::{CLUSTER, Command, Verbatim, connect};
use crate::connection::Connection;
use crate::table::stdout;

pub(super) const COMMAND: Command = Command {
    name: "squeue",
    example: "--me --states PENDING",
    options: &["account,A= all,a array,r clusters,M= Format,O= format,o= jobs,j= long,l me name,n= nodelist,w= noheader,h
                only-job-state partition,p= qos,q= sort,S= start states,t= user,u= users= hide iterate,i= json licenses,L=
                local noconvert priority,P reservation,R= steps,s? yaml"],
    runs_program: false,
    usage_status: 1,
    outage: ("slurm_load_jobs error: ", 1),
    run: squeue,
};
/// For how long after its end a job is listed among all.
pub(super) const MIN_JOB_AGE_S: u64 = 300;
const USUAL: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const START: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %R";
const USUAL_ORDER: &str = "P,t";
/// Each takes a request for each job, so it is only for the first so many.
const MOST_FORECASTS: usize = 100;

type Value = fn(&Entry) -> String;

const FIELDS: &[Field<Value>] = &[
    field('i', "jobarrayid", "JOBID", |it| it.id()),
    field('A', "jobid", "JOBID", |it| it.row.id.to_string()),
    field('F', "arrayjobid", "ARRAY_JOB_ID", |it| it.row.array.unwrap_or(it.row.id).to_string()),
    field('K', "arraytaskid", "ARRAY_TASK_ID", |it| it.indexes().unwrap_or("N/A".to_owned())),
    field('j', "name", "NAME", |it| {
        Some(&*it.row.name).filter(|it| !it.is_empty()).unwrap_or(NULL).to_owned()
    }),
    field('u', "username", "USER", |it| it.row.user.clone()),
    field('U', "userid", "UID", |it| {
        apportion_trust::peer::uid_of(&it.row.user).map_or(NULL.to_owned(), |it| it.to_string())
    }),
    field('g', "groupname", "GROUP", |it| it.row.group.clone().unwrap_or(NULL.to_owned())),
    field('a', "account", "ACCOUNT", |it| account_of(&it.row.queue).to_owned()),
    field('P', "partition", "PARTITION", |it| it.partition()),
    field('q', "qos", "QOS", |it| fields::quality(it.row).to_owned()),
    field('t', "statecompact", "ST", |it| fields::state(it.row).1.to_owned()),
    field('T', "state", "STATE", |it| fields::state(it.row).0.to_owned()),
    field('r', "reason", "REASON", |it| it.reason().to_owned()),
    field('R', "reasonlist", "NODELIST(REASON)", |it| match it.row.state {
        State::Pending | State::Failed => format!("({})", it.reason()),
        _ => it.nodes(),
    }),
    field('N', "nodelist", "NODELIST", |it| it.nodes()),
    field('B', "batchhost", "EXEC_HOST", |it| {
        it.row.nodes.first().map_or("n/a", |it| it).to_owned()
    }),
    field('D', "numnodes", "NODES", |it| it.row.node_count.to_string()),
    field('C', "numcpus", "CPUS", |it| it.cpus().to_string()),
    field('c', "mincpus", "MIN_CPUS", |it| it.row.cpus.0.ceil().to_string()),
    field('m', "minmemory", "MIN_MEMORY", |it| it.memory()),
    field('b', "tres-per-node gres", "TRES_PER_NODE", |it| {
        if it.row.gpus > 0 { format!("gres:gpu:{}", it.row.gpus) } else { "N/A".to_owned() }
    }),
    field('M', "timeused", "TIME", |it| show_length(it.elapsed(), false)),
    field('l', "timelimit", "TIME_LIMIT", |it| it.limit(false)),
    field('L', "timeleft", "TIME_LEFT", |it| {
        it.row
            .time_limit_s
            .map_or(it.limit(false), |limit| show_length(limit.0 - it.elapsed(), false))
    }),
    field('V', "submittime", "SUBMIT_TIME", |it| show_time(it.row.submitted)),
    field('S', "starttime", "START_TIME", |it| time_or(it.row.started, "N/A")),
    field('e', "endtime", "END_TIME", |it| time_or(it.end(), "N/A")),
    field('E', "dependency", "DEPENDENCY", |it| it.dependency()),
    field('k', "comment", "COMMENT", |it| it.note("comment", NULL)),
    field('f', "feature", "FEATURES", |it| it.note("constraint", NULL)),
    field('w', "wckey", "WCKEY", |it| it.note("wckey", NULL)),
    field('Q', "prioritylong", "PRIORITY", |it| it.row.priority.to_string()),
    field('p', "priority", "PRIORITY", |it| it.row.priority.to_string()),
    field('y', "nice", "NICE", |it| it.row.priority.saturating_neg().to_string()),
    field('v', "reservation", "RESERVATION", |_| NULL.to_owned()),
    field('Z', "workdir", "WORK_DIR", |it| it.private(|it| it.directory.clone())),
    field('o', "command", "COMMAND", |it| it.private(|it| it.command.join(" "))),
    field(' ', "stdout", "STDOUT", |it| it.private(|it| it.output.clone())),
    field(' ', "numtasks", "TASKS", |it| it.note("ntasks", &it.row.node_count.to_string())),
    field(' ', "cpus-per-task", "CPUS_PER_TASK", |it| it.note("cpus-per-task", "1")),
    field(' ', "tres-alloc tres", "TRES_ALLOC", |it| it.resources()),
    field(' ', "restartcnt", "RESTART_COUNT", |it| {
        it.row.attempts.saturating_sub(u32::from(it.row.state != State::Pending)).to_string()
    }),
    field(' ', "exit_code", "EXIT_CODE", |it| it.exit_code()),
    field(' ', "cluster", "CLUSTER", |_| CLUSTER.to_owned()),
];

pub(super) fn unknown_job() -> Verbatim {
    Verbatim(1, "slurm_load_jobs error: Invalid job id specified".to_owned())
}

pub(super) fn lately() -> u64 {
    (time::now() as u64 - MIN_JOB_AGE_S) * 1000
}

fn squeue(options: &Options, _: Orders) -> Result<u8> {
    let mut options = options.clone();
    options.put_variables_beneath("SQUEUE_", "FORMAT=format FORMAT2=Format SORT=sort");
    let (is_long, forecasts) = (options.has("long"), options.has("start"));
    let columns = Columns::of_listing(
        &options,
        if forecasts {
            START
        } else if is_long {
            LONG
        } else {
            USUAL
        },
        FIELDS,
    )?;
    let mut selection = Selection::read(&options)?;
    for operand in options.operands.iter().map(|it| it.to_string_lossy()) {
        selection.jobs.push(
            JobName::read(&operand).ok_or_else(|| anyhow!("Unrecognized option: {operand}"))?,
        );
    }
    if selection.states.is_empty() {
        selection.states = if forecasts { vec!["PENDING"] } else { vec!["PENDING", "RUNNING"] };
    }
    selection.alive_since = selection.jobs.is_empty().then(lately);
    let folds = !options.has("array") && !selection.names_tasks();
    selection.arrays = if folds { Arrays::Folded } else { Arrays::Tasks };
    let order = options.get("sort").unwrap_or(USUAL_ORDER).split(',');
    let order: Vec<_> = order.map(Criterion::read).try_collect()?;
    options.accept(&["all", "local", "hide", "only-job-state"]);
    options.finish("iterate json licenses reservation steps yaml")?;

    let mut connection = connect()?;
    let partition = Partitions::read(&mut connection)?.default;
    let is_private =
        columns.all.iter().any(|it| ["workdir", "command", "stdout"].contains(&it.field.names));
    let style = Style { columns: &columns, order: &order };
    // Most rows become text as they come, so that a long listing needs little memory. The rest need
    // further requests, or the tasks that follow them.
    let pages = selection.pages(&mut connection, &partition, |mut rows| {
        let is_late = |it: &mut JobRow| forecasts || is_private || (folds && it.index.is_some());
        let (late, mut passages) = (rows.extract_if(.., is_late).collect_vec(), Vec::new());
        fields::entries(&rows, &partition, folds).for_each(|it| style.add(&it, &mut passages));
        (passages, late)
    })?;
    let (passages, rows): (Vec<_>, Vec<_>) = pages.into_iter().unzip();
    let mut passages = passages.into_iter().flatten().collect_vec();
    let mut rows = rows.into_iter().flatten().collect_vec();
    if let ([job], [], []) = (&selection.jobs[..], &passages[..], &rows[..]) {
        ensure!(!job.resolve(&mut connection)?.is_empty(), unknown_job());
    }
    if forecasts {
        add_forecasts(&mut rows, &mut connection)?;
    }
    for entry in fields::entries(&rows, &partition, folds) {
        let private =
            is_private.then(|| connection.job(entry.row.id)).transpose()?.and_then(|it| it.private);
        style.add(&Entry { private: private.as_ref(), ..entry }, &mut passages);
    }
    passages.sort_by(|a, b| (&a.rank, a.ids.start).cmp(&(&b.rank, b.ids.start)));

    let mut out = stdout();
    if is_long && !options.has("noheader") {
        writeln!(out, "{}", show_now())?;
    }
    columns.write_headings(&mut out)?;
    passages.iter().try_for_each(|it| out.write_all(it.text.as_bytes()))?;
    Ok(out.flush().map(|()| 0)?)
}

fn add_forecasts(rows: &mut [JobRow], connection: &mut Connection) -> Result<()> {
    let waiting = rows.iter_mut().filter(|it| it.state == State::Pending);
    for row in waiting.unique_by(|it| it.array.unwrap_or(it.id)).take(MOST_FORECASTS) {
        row.started = connection.why(row.id)?.forecast.map(|it| it.start);
    }
    Ok(())
}

/// A field to sort by.
struct Criterion {
    field: &'static Field<Value>,
    is_backwards: bool,
}

/// Where an entry comes by one criterion.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Forwards((i64, String)),
    Backwards(Reverse<(i64, String)>),
}

impl Criterion {
    /// From a letter such as `P` or `-M`.
    fn read(text: &str) -> Result<Self> {
        let letter = text.trim_start_matches(['-', '+']);
        let field = FIELDS.iter().find(|it| letter.starts_with(it.letter));
        let field = field.ok_or_else(|| anyhow!("Invalid sort specification: {text}"))?;
        Ok(Self { field, is_backwards: text.starts_with('-') })
    }

    fn key(&self, entry: &Entry) -> Key {
        let text = (self.field.value)(entry);
        let key = match self.field.letter {
            'i' => (entry.row.id as i64, String::new()),
            'M' | 'l' | 'L' => (text.len() as i64, text),
            'm' => (entry.row.memory.unwrap_or(0) as i64, text),
            _ => (text.parse().unwrap_or(0), text),
        };
        if self.is_backwards { Key::Backwards(Reverse(key)) } else { Key::Forwards(key) }
    }
}

/// The lines of jobs that follow one another in any order that has their rank.
struct Passage {
    rank: Vec<Key>,
    ids: Range<u64>,
    text: String,
}

struct Style<'a> {
    columns: &'a Columns<Value>,
    order: &'a [Criterion],
}

impl Style<'_> {
    fn add(&self, entry: &Entry, passages: &mut Vec<Passage>) {
        let (id, rank) = (entry.row.id, self.order.iter().map(|it| it.key(entry)).collect());
        let passage = match passages.last_mut() {
            Some(last) if last.ids.end == id && last.rank == rank => last,
            _ => passages.push_mut(Passage { rank, ids: id..id, text: String::new() }),
        };
        passage.ids.end += 1;
        let cells = self.columns.all.iter().map(|it| (it.field.value)(entry));
        self.columns.add_line(&mut passage.text, cells, false);
    }
}
