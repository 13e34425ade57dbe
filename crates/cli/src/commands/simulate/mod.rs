//! `simulate`.

mod history;
mod html;
mod outcome;
mod schedule;

use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use apportion_engine::{NodeSpec, Policy};
use apportion_notation::document::Document;
use apportion_notation::policy::{self, Orders};
use apportion_notation::quantity;
use apportion_sim::{Log, Report, Scenario, Source};
use apportion_web::errand::Simulation;
use clap::Args;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use self::outcome::{Outcome, Run};
use super::cluster::Stated;
use crate::connection::Connection;
use crate::table::{print_json, say, warn};
use crate::{Format, files};

#[derive(Debug, Args)]
pub(crate) struct Simulate {
    /// A scenario, or a log (SWF, `sacct -P` or CSV, plain or gzip); - for standard input
    #[arg(required_unless_present = "history")]
    file: Option<PathBuf>,
    /// Replay the server's own jobs, by default on its nodes and under its policy
    #[arg(long, conflicts_with_all = ["file", "columns"])]
    history: bool,
    /// With --history, only jobs that were submitted within this long
    #[arg(long, value_name = "DURATION", requires = "history", value_parser = quantity::duration)]
    since: Option<Duration>,
    /// Start with this policy
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Also run under this policy, and show who would gain and lose by it; `default` is the default policy
    #[arg(long, value_name = "FILE")]
    compare: Option<PathBuf>,
    /// Write a report with plots to this file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write a row for each job to this CSV file
    #[arg(long, value_name = "FILE")]
    schedule: Option<PathBuf>,
    /// Name the columns of a log that has no header, or other names in it
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    columns: Vec<String>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    cluster: Stated,
}

impl Simulate {
    /// With what to call its own policy.
    fn scenario(
        &self,
        connect: impl Fn() -> Result<Connection>,
        orders: Orders,
    ) -> Result<(Scenario, &'static str)> {
        let nodes = self.cluster.nodes(orders)?;
        let Some(file) = &self.file else {
            return Ok((history::read(connect()?, self.since, nodes, orders)?, history::POLICY));
        };
        read_scenario(files::source(file)?, file, &self.columns, nodes, orders)
    }

    /// A slip of the hand must not cost anyone their log.
    fn check_outputs(&self) -> Result<()> {
        ensure!(
            self.html.is_none() || self.html != self.schedule,
            "--html and --schedule name the same file"
        );
        let inputs = [&self.file, &self.policy, &self.compare, &self.cluster.cluster];
        let inputs: Vec<_> =
            inputs.into_iter().flatten().flat_map(|it| it.canonicalize()).collect();
        for output in [&self.html, &self.schedule].into_iter().flatten() {
            let is_input = output.canonicalize().is_ok_and(|it| inputs.contains(&it));
            ensure!(!is_input, "{} is an input, and would be overwritten", output.display());
        }
        Ok(())
    }
}

pub(crate) fn simulate(
    connect: impl Fn() -> Result<Connection>,
    arguments: &Simulate,
    orders: Orders,
) -> Result<ExitCode> {
    arguments.check_outputs()?;
    let (scenario, own) = arguments.scenario(connect, orders)?;
    let [policy, compare] = [&arguments.policy, &arguments.compare]
        .map(|it| it.as_deref().map(policy_file).transpose());
    let runs = run(&scenario, own, [policy?, compare?], orders)?;
    let outcome = Outcome::new(&runs, scenario.is_log());
    warn(&outcome.warnings());
    check_some_ran(&scenario, &runs)?;
    let cannot_write = |path: &Path| format!("cannot write {}", path.display());
    if let Some(path) = &arguments.schedule {
        schedule::write(&runs[0].report, path).with_context(|| cannot_write(path))?;
    }
    if let Some(path) = &arguments.html {
        let name = arguments.file.as_deref().and_then(Path::file_name);
        let name = name.map_or("the server's history".into(), |it| it.to_string_lossy());
        std::fs::write(path, html::page(&name, &outcome).0).with_context(|| cannot_write(path))?;
    }
    if arguments.format.json {
        print_json(&outcome.json())?
    } else {
        outcome.print()?
    }
    let unmet = &runs[0].report.unmet;
    unmet.iter().for_each(|unmet| say(&format!("error: {unmet}")));
    Ok(if unmet.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn policy_file(path: &Path) -> Result<Document> {
    match path == "default" && !path.exists() {
        true => Ok(Document::new("the default policy", b"")),
        false => files::document(path),
    }
}

/// Returns JSON, or a part of a page.
pub(super) fn for_api(
    connect: impl Fn() -> Result<Connection>,
    simulation: Simulation,
    as_html: bool,
    orders: Orders,
) -> Result<String> {
    let Simulation { input, since, policy, compare } = simulation;
    let since =
        since.map(|it| quantity::duration(&it).map_err(|it| anyhow!("since: {it}"))).transpose()?;
    let (scenario, own) = match input {
        Some(text) => read_scenario(
            Source::open("the input", Cursor::new(text))?,
            "the input".as_ref(),
            &[],
            None,
            orders,
        )?,
        None => (history::read(connect()?, since, None, orders)?, history::POLICY),
    };
    let policies = [("the given policy", policy), ("the new policy", compare)];
    let policies = policies.map(|(name, text)| Some(Document::new(name, text?.as_bytes())));
    let runs = run(&scenario, own, policies, orders)?;
    check_some_ran(&scenario, &runs)?;
    let outcome = Outcome::new(&runs, scenario.is_log());
    Ok(if as_html { html::body(&outcome).0 } else { outcome.json().to_string() })
}

/// With what to call its own policy.
fn read_scenario(
    source: Source,
    file: &Path,
    columns: &[String],
    nodes: Option<Vec<NodeSpec>>,
    orders: Orders,
) -> Result<(Scenario, &'static str)> {
    if !source.is_toml() || !columns.is_empty() {
        return Ok((Log::read(source, columns)?.into_scenario(nodes)?, "the default policy"));
    }
    let scenario = Scenario::read(&files::document_of(file, source)?, orders)?;
    ensure!(nodes.is_none(), "a scenario has nodes of its own; a cluster is stated only for a log");
    Ok((scenario, "the scenario's policy"))
}

/// Under the first policy or else the scenario's `own`, and under any second.
fn run<'a>(
    scenario: &'a Scenario,
    own: &str,
    [policy, compare]: [Option<Document>; 2],
    orders: Orders,
) -> Result<Vec<Run<'a>>> {
    let read = |document: Document| -> Result<_> {
        let is_foreign =
            [".xml", ".cfg", ".conf", ".json"].iter().any(|it| document.name.ends_with(it));
        let policy = policy::read(&document, &scenario.capacity(), orders).map_err(|error| {
            match is_foreign {
                true => anyhow!(
                    "{} is not a policy; `apportion import` makes one of another scheduler's file",
                    document.name
                ),
                false => error.into(),
            }
        })?;
        Ok((document.name, policy))
    };
    let first = policy.map_or(Ok((own.to_owned(), scenario.policy.clone())), read);
    let (names, policies): (Vec<_>, Vec<_>) =
        [first].into_iter().chain(compare.map(read)).collect::<Result<_>>()?;
    let runs = names.into_iter().zip(run_each(scenario, &policies)?);
    Ok(runs.map(|(policy, report)| Run { policy, report }).collect())
}

fn check_some_ran(scenario: &Scenario, runs: &[Run]) -> Result<()> {
    for Run { policy, report } in runs.iter().filter(|_| scenario.is_log()) {
        ensure!(
            report.summary.jobs > 0,
            "no job of the log can run on this cluster under {policy}"
        );
    }
    Ok(())
}

/// Side by side, each with a bar.
fn run_each<'a>(scenario: &'a Scenario, policies: &[Policy]) -> Result<Vec<Report<'a>>> {
    let (bars, style) =
        (MultiProgress::new(), ProgressStyle::with_template("{wide_bar} {percent}%")?);
    std::thread::scope(|scope| {
        let start = |policy| {
            let bar = bars.add(ProgressBar::new(1000).with_style(style.clone()));
            scope.spawn(move || {
                let show = |done: f64| bar.set_position((done * 1000.0) as u64);
                let report = apportion_sim::run(scenario, policy, show);
                bar.finish_and_clear();
                report
            })
        };
        let threads: Vec<_> = policies.iter().map(start).collect();
        threads.into_iter().map(|it| Ok(it.join().expect("a panic ends the process")?)).collect()
    })
}
