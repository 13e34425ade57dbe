//! `simulate`.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use apportion_api::{Number, ShareRow};
use apportion_engine::{MILLICPUS_PER_CPU, Time};
use apportion_notation::policy::{self, Orders};
use apportion_notation::quantity::{show_duration, show_number};
use apportion_server::share_row;
use apportion_sim::{Report, Scenario, Summary};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::shares;
use crate::table::{Table, print_json, say, warn};
use crate::{Format, files};

#[derive(Debug, Args)]
pub(crate) struct Simulate {
    /// A scenario file, or - for standard input
    file: PathBuf,
    /// Start with this policy instead of the scenario's
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Write a row for each job to this CSV file
    #[arg(long, value_name = "FILE")]
    schedule: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

pub(crate) fn simulate(arguments: &Simulate, orders: Orders) -> Result<ExitCode> {
    let policy = arguments.policy.as_deref().map(files::document).transpose()?;
    let mut scenario = Scenario::read(&files::document(&arguments.file)?, orders)?;
    if let Some(document) = policy {
        scenario.policy = policy::read(&document, &scenario.capacity(), orders)?;
    }
    let bar =
        ProgressBar::new(1000).with_style(ProgressStyle::with_template("{wide_bar} {percent}%")?);
    let report = apportion_sim::run(&scenario, |done| bar.set_position((done * 1000.0) as u64))?;
    bar.finish_and_clear();

    warn(&report.warnings);
    if let Some(path) = &arguments.schedule {
        write_schedule(&report, path)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let shares: Vec<ShareRow> = report.shares.iter().cloned().map(share_row).collect();
    if arguments.format.json {
        print_json(&json!({ "shares": shares, "summary": summary_json(&report.summary) }))?;
    } else {
        let end = show_duration(report.end - Time::ZERO);
        writeln!(io::stdout(), "After {end}:\n\n{}", shares::draw(&shares))?;
        print_summary(&report.summary)?;
    }
    report.unmet.iter().for_each(|unmet| say(&format!("error: {unmet}")));
    Ok(if report.unmet.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn summary_json(summary: &Summary) -> serde_json::Value {
    json!({
        "jobs": summary.jobs,
        "skipped": summary.skipped,
        "waiting": summary.waiting,
        "mean_wait_s": Number(summary.mean_wait.as_secs_f64()),
        "max_wait_s": Number(summary.max_wait.as_secs_f64()),
        "mean_bounded_slowdown": summary.mean_bounded_slowdown,
        "utilization": summary.utilization,
        "evictions": summary.evictions,
        "lost_work": summary.lost_work,
    })
}

fn print_summary(summary: &Summary) -> io::Result<()> {
    let Summary { jobs, skipped, waiting, .. } = summary;
    let percent = |fraction: f64| format!("{}%", show_number(fraction * 100.0, 2));
    let mut table = Table::new(["", ""]);
    for (label, value) in [
        ("jobs", format!("{jobs} ({waiting} still waiting), and {skipped} skipped")),
        ("mean wait", show_duration(summary.mean_wait)),
        ("longest wait", show_duration(summary.max_wait)),
        ("mean bounded slowdown", show_number(summary.mean_bounded_slowdown, 2)),
        ("utilization", percent(summary.utilization)),
        ("evictions", summary.evictions.to_string()),
        ("lost work", percent(summary.lost_work)),
    ] {
        table.push([label.to_owned(), value]);
    }
    table.print()
}

fn write_schedule(report: &Report, path: &Path) -> Result<()> {
    let mut out = csv::Writer::from_writer(BufWriter::new(File::create(path)?));
    out.write_record(["id", "user", "submit", "first_start", "start", "end", "cpus", "evictions"])?;
    let seconds = |time: Option<Time>| {
        time.map(|it| (it.millis() as f64 / 1000.0).to_string()).unwrap_or_default()
    };
    for (id, user, millicpus, record) in report.jobs() {
        // A spreadsheet would take such a name for a formula.
        let guard = if user.starts_with(['=', '+', '-', '@']) { "'" } else { "" };
        out.write_record([
            id.to_string(),
            format!("{guard}{user}"),
            seconds(record.submit),
            seconds(record.first_start),
            seconds(record.start),
            seconds(record.end),
            (millicpus as f64 / MILLICPUS_PER_CPU as f64).to_string(),
            record.evictions.to_string(),
        ])?;
    }
    Ok(out.flush()?)
}
