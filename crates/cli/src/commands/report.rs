//! `report`.

use std::io::Write;

use anyhow::{Result, anyhow};
use apportion_api::report::ReportQuery;
use apportion_front::report;
use clap::Args;

use crate::connection::Connection;
use crate::table::{Table, print_json, say};

#[derive(Debug, Args)]
pub(crate) struct Report {
    /// A row for each of these: any of month, day, queue and user
    #[arg(long, value_name = "WHAT,...", default_value = report::USUAL_GROUPING)]
    by: String,
    /// From the start of this year, month or day, such as 2030-03
    #[arg(long, value_name = "DATE", value_parser = report::first_day)]
    from: Option<u32>,
    /// To the end of this one
    #[arg(long, value_name = "DATE", value_parser = report::last_day)]
    to: Option<u32>,
    /// Only this user's work
    #[arg(short, long)]
    user: Option<String>,
    /// Only that in this queue, or beneath it
    #[arg(short, long)]
    queue: Option<String>,
    /// Print JSON
    #[arg(long, group = "format")]
    json: bool,
    /// Print CSV
    #[arg(long, group = "format")]
    csv: bool,
    /// Print a page with plots, which needs nothing else
    #[arg(long, group = "format")]
    html: bool,
}

pub(crate) fn report(mut connection: Connection, arguments: Report) -> Result<()> {
    let Report { by, from, to, user, queue, json, csv, html } = arguments;
    let query =
        ReportQuery { by: report::grouping(&by).map_err(|it| anyhow!(it))?, from, to, user, queue };
    report::check(&query).map_err(|it| anyhow!(it))?;
    let (rows, total) = connection.report(query.clone())?;
    if json {
        return Ok(print_json(&rows)?);
    }
    let report = report::Report::new(&query, rows, total);
    if csv || html {
        let bytes = if csv { report.csv() } else { report.page().into_bytes() };
        return Ok(std::io::stdout().write_all(&bytes)?);
    }
    if report.is_empty() {
        say("nothing ran in that time");
    }
    let mut table = Table::new(report.headings().iter().map(|it| it.to_uppercase()));
    report.cells(usize::MAX).for_each(|cells| table.push(cells));
    Ok(table.print()?)
}
