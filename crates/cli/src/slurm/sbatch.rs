//! `sbatch`, and the `#SBATCH` lines that `apportion submit` reads too.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use apportion_api::{JobFilter, NewJob};
use apportion_notation::policy::Orders;

use super::environment::Environment;
use super::options::Options;
use super::plan::{self, Plan};
use super::rejection::{rejection, reword};
use super::{Command, Misuse, connect, values};
use crate::commands::submit::command_from_here;
use crate::connection::Connection;
use crate::table::say;
use crate::values::own_name;
use crate::{files, script};

const FAILED: &str = "Batch job submission failed";
pub(super) const COMMAND: Command = Command {
    name: "sbatch",
    example: "--cpus-per-task 4 --time 2:00:00 train.sh",
    options: &[
        plan::OPTIONS,
        "array,a= error,e= get-user-env? input,i= kill-on-invalid-dep= no-requeue open-mode= output,o= parsable requeue
         test-only wait,W wait-all-nodes= wrap= batch= export-file= ignore-pbs propagate?",
    ],
    runs_program: true,
    usage_status: 255,
    outage: ("sbatch: error: Batch job submission failed: ", 1),
    run: |options, orders| {
        let mut options = options.clone();
        sbatch(&mut options, orders).map_err(|it| reword(it, FAILED, &options))
    },
};
const VARIABLES: &str =
    "ARRAY_INX=array ERROR=error EXPORT=export IGNORE_PBS=ignore-pbs? INPUT=input JOB_NAME=job-name
    NO_REQUEUE=no-requeue? OPEN_MODE=open-mode OUTPUT=output REQUEUE=requeue? WAIT=wait?";

/// The lines of a script that may be directives, and their numbers. They end at the first that is
/// neither blank nor a comment.
fn head_of(script: &[u8]) -> impl Iterator<Item = (&[u8], u32)> {
    let lines = script.split(|&it| it == b'\n').map(<[u8]>::trim_ascii_end).zip(1..);
    lines.take_while(|(line, _)| line.is_empty() || line.trim_ascii_start().starts_with(b"#"))
}

/// What a script's `#SBATCH` lines say.
pub(crate) struct Directives(Options);

impl Directives {
    /// `None` if it has none.
    pub(crate) fn read(name: &str, script: &[u8]) -> Result<Option<Self>> {
        let mut all = None::<Options>;
        for (line, number) in head_of(script) {
            let place = format!("{name}, line {number}");
            let Some(text) = line.strip_prefix(b"#SBATCH") else {
                if line.trim_ascii_start().starts_with(b"#SBATCH") {
                    say(&format!("warning: {place}: as in Slurm, an indented #SBATCH is ignored"));
                }
                continue;
            };
            let words = shlex::bytes::split(text)
                .ok_or_else(|| Misuse(format!("{place}: a quote is not closed")))?;
            let mut options = Options::parse(
                &COMMAND,
                words.into_iter().map(OsString::from_vec).collect(),
                Some(place.clone()),
            )?;
            if let Some(stray) = options.operands.first() {
                return Err(Misuse(format!(
                    "{place}: Invalid directive found in batch script: {}",
                    stray.display()
                ))
                .into());
            }
            options.put_beneath(all.unwrap_or_default());
            all = Some(options);
        }
        Ok(all.map(Self))
    }

    /// Lays a job as they describe it beneath what `apportion submit` was told itself.
    pub(crate) fn into_job(
        self,
        connection: &mut Connection,
        orders: Orders,
        (command, nodes, queue): (apportion_api::Command, Option<u32>, Option<String>),
        overrule: impl FnOnce(&mut NewJob),
    ) -> Result<NewJob> {
        let mut options = self.0;
        options.command = "apportion";
        for (name, value) in [("nodes", nodes.map(|it| it.to_string())), ("account", queue)] {
            value.into_iter().for_each(|it| options.add(name, it, None));
        }
        let job = build(&options, connection, orders, command, overrule)?;
        options.finish(plan::ESSENTIAL).map(|()| job)
    }
}

fn build(
    options: &Options,
    connection: &mut Connection,
    orders: Orders,
    mut command: apportion_api::Command,
    overrule: impl FnOnce(&mut NewJob),
) -> Result<NewJob> {
    let mut plan = Plan::new(options, connection, orders)?;
    let (job, here) = (&mut plan.job, std::env::current_dir()?);
    let bad_array = || {
        rejection(
            "Invalid job array specification",
            Some(options.place_of("array"))
                .filter(|it| !it.is_empty())
                .map(|it| it + "Invalid --array specification"),
        )
    };
    job.array =
        options.get("array").map(|it| values::array(it).ok_or_else(bad_array)).transpose()?;
    job.once = options.latest(&["requeue", "no-requeue"]).0 == Some("no-requeue");
    job.protect = job.once;
    job.append = options.read("open-mode", is_append)?.unwrap_or(false);
    let name = job.name.clone().unwrap_or_default();
    let file = |option| {
        let field = |letter| match letter {
            'x' => Some(name.clone()),
            'u' => Some(own_name()),
            't' | 'n' => Some("0".to_owned()),
            's' => Some("batch".to_owned()),
            _ => None,
        };
        options
            .get(option)
            .map(|it| if it.eq_ignore_ascii_case("none") { "/dev/null" } else { it })
            .map(|it| values::fill(it, false, field).replace("%J", "%j").into_bytes().into())
    };
    (job.output, job.errors, job.input) = (file("output"), file("error"), file("input"));
    overrule(job);
    options.take_for_granted("kill-on-invalid-dep", &["yes"]);
    options.accept(&["wait-all-nodes", "ignore-pbs", "parsable", "quiet"]);
    if let Some(it) = options.get("chdir") {
        command.directory = here.join(it).into_os_string().into_vec().into();
    }
    let mut environment = Environment::exported(options)?;
    environment.describe(&plan, options)?;
    environment.set("SLURM_PROCID SLURM_LOCALID SLURM_NODEID", 0);
    Ok(NewJob {
        command: apportion_api::Command { environment: environment.bytes().into(), ..command },
        ..plan.job
    })
}

pub(super) fn is_append(mode: &str) -> Option<bool> {
    [("append", true), ("truncate", false)]
        .iter()
        .find(|it| !mode.is_empty() && it.0.starts_with(&mode.to_lowercase()))
        .map(|it| it.1)
}

/// Its usual name for a job, and its text.
fn script(options: &Options) -> Result<(String, Vec<u8>)> {
    let (name, bytes) = match (options.get("wrap"), options.operands.first().map(Path::new)) {
        (Some(_), Some(_)) => {
            return Err(anyhow!("Script arguments not permitted with --wrap option"));
        }
        (Some(line), None) => {
            return Ok(("wrap".to_owned(), format!("#!/bin/sh\n{line}\n").into_bytes()));
        }
        (None, None) => ("sbatch".into(), files::read("-".as_ref())?),
        (None, Some(path)) => {
            let bytes = files::read(path).map_err(|error| match path.exists() {
                true => error,
                false => anyhow!("Unable to open file {}", path.display()),
            });
            (path.file_name().unwrap_or_default().to_string_lossy(), bytes?)
        }
    };
    let bytes = script::with_unix_line_ends(&bytes);
    ensure!(!bytes.trim_ascii().is_empty(), "Batch script is empty!");
    ensure!(
        bytes.starts_with(b"#!"),
        "This does not look like a batch script.  The first\nline must start with #! followed by the path to an interpreter.\nFor instance: #!/bin/sh"
    );
    Ok((name.into_owned(), bytes))
}

fn sbatch(options: &mut Options, orders: Orders) -> Result<u8> {
    let (name, script) = script(options)?;
    options.put_variables_beneath("SBATCH_", VARIABLES);
    options.put_variables_beneath("SBATCH_", plan::VARIABLES);
    let mut weakest = Directives::read(&name, &script)?
        .filter(|_| !options.has("wrap"))
        .map(|it| it.0)
        .unwrap_or_default();
    let mut usual = Options::default();
    usual.add("job-name", name.clone(), None);
    weakest.put_beneath(usual);
    options.put_beneath(weakest);
    let is_foreign = |line: &[u8]| line.starts_with(b"#PBS") || line.starts_with(b"#BSUB");
    if !options.has("ignore-pbs") && head_of(&script).any(|it| is_foreign(it.0)) {
        say(
            "sbatch: warning: #PBS and #BSUB lines are not supported by Apportion, and are ignored",
        );
    }

    let arguments =
        if options.operands.is_empty() { vec![name.into()] } else { options.operands.clone() };
    let command =
        apportion_api::Command { script: Some(script.into()), ..command_from_here(arguments)? };
    let mut connection = connect()?;
    let job = build(options, &mut connection, orders, command, |job| {
        let usual = if job.array.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
        job.output.get_or_insert_with(|| usual.as_bytes().to_vec().into());
    })?;
    let (waits, is_test) = (options.has("wait"), options.has("test-only"));
    options.finish(plan::ESSENTIAL)?;
    if is_test {
        let why = connection.dry_run(job)?;
        let start = why
            .forecast
            .map(|it| it.start)
            .or(why.blockers.is_empty().then(apportion_front::time::now));
        say(&format!(
            "sbatch: Job {} to start at {}",
            why.job,
            start.map_or("Unknown".to_owned(), values::show_time)
        ));
        return Ok(0);
    }
    let id = plan::submit(&mut connection, job, COMMAND.name)?;
    if options.read("time", values::time_limit)? == Some(0)
        && connection.job(id)?.row.time_limit_s.is_some()
    {
        say(
            "sbatch: warning: this site gives every job a time limit; ask for the time that it needs",
        );
    }
    let words = if options.has("parsable") { "" } else { "Submitted batch job " };
    if !options.has("quiet") {
        writeln!(io::stdout(), "{words}{id}").with_context(|| format!("job {id} was submitted"))?;
    }
    if waits { highest_exit_code(connection, id) } else { Ok(0) }
}

fn highest_exit_code(mut connection: Connection, id: u64) -> Result<u8> {
    connection.outlast_restarts();
    let progress = connection.await_end(&[id])?;
    let mut code = u8::from(progress.succeeded < progress.total());
    connection.jobs(&JobFilter::of(id), |_, rows| {
        code = rows
            .iter()
            .filter(|it| it.ending.is_none())
            .filter_map(|it| it.exit_code)
            .map(|it| it as u8)
            .fold(code, u8::max);
        Ok(true)
    })?;
    Ok(code)
}
