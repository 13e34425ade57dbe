//! `--schedule`: a row for each job.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use anyhow::Result;
use apportion_engine::Time;
use apportion_front::report::inert;
use apportion_sim::{Job, Report};

pub(super) fn write(report: &Report, path: &Path) -> Result<()> {
    let mut out = csv::Writer::from_writer(BufWriter::new(File::create(path)?));
    out.write_record(["id", "user", "submit", "first_start", "start", "end", "cpus", "evictions"])?;
    let seconds = |time: Option<Time>| {
        time.map(|it| (it.millis() as f64 / 1000.0).to_string()).unwrap_or_default()
    };
    for Job { id, user, cpus, record } in report.jobs() {
        out.write_record([
            id.to_string(),
            inert(user).into_owned(),
            seconds(record.submit),
            seconds(record.first_start),
            seconds(record.start),
            seconds(record.end),
            cpus.to_string(),
            record.evictions.to_string(),
        ])?;
    }
    Ok(out.flush()?)
}
