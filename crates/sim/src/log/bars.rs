//! `sacct` separates fields with bars, and leaves those within a field as they are.

use csv::StringRecord;
use itertools::Itertools;

use super::sheet::Names;

pub(super) const FREE_TEXT: Names = &["submitline", "jobname", "constraints", "comment"];

/// How far right each column's field is, or none where that cannot be told.
///
/// Columns before the first free text are counted from the left, and those after the last from the
/// right. A run of them in between is where its times and counts look like times and counts.
pub(super) fn shifts(names: &[String], record: &StringRecord) -> Vec<Option<usize>> {
    let extra = record.len().saturating_sub(names.len());
    if extra == 0 {
        return Vec::new();
    }
    let mut shifts = Vec::new();
    for run in names.split(|name| FREE_TEXT.contains(&name.as_str())) {
        let (start, end) = (shifts.len(), shifts.len() + run.len());
        let fits =
            |shift: &usize| (start..end).all(|it| looks_right(&names[it], &record[it + shift]));
        let shift = match () {
            () if start == 0 => Some(0),
            () if end == names.len() => Some(extra),
            () => (0..=extra).filter(fits).exactly_one().ok(),
        };
        shifts.resize(end, shift);
        shifts.push(None);
    }
    shifts
}

fn looks_right(name: &str, text: &str) -> bool {
    let is_figure = text.starts_with(char::is_numeric);
    match name {
        "submit" | "eligible" | "start" | "end" => {
            (is_figure && text.len() >= 10) || text == "Unknown" || text == "None"
        }
        "elapsed" => is_figure && text.contains(':'),
        "jobid" | "jobidraw" | "elapsedraw" | "reqcpus" | "alloccpus" | "ncpus" | "nnodes" => {
            is_figure
        }
        _ => true,
    }
}
