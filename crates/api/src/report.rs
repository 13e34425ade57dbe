//! Who used what, and how well.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What a report's rows are told apart by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "each is the field of its name in `ReportRow`")]
pub enum Grouping {
    Month,
    Day,
    Queue,
    User,
}

impl Grouping {
    /// In the order of a report's columns.
    pub const ALL: [Self; 4] = [Self::Month, Self::Day, Self::Queue, Self::User];
}

impl fmt::Display for Grouping {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Which report. Days are the server's, and are written as 20300301.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReportQuery {
    /// With none, there is one row.
    pub by: Vec<Grouping>,
    /// The first day.
    pub from: Option<u32>,
    /// The last.
    pub to: Option<u32>,
    /// Only this user's work.
    pub user: Option<String>,
    /// Only that in this queue, or beneath it.
    pub queue: Option<String>,
}

/// Some group's work. Of the first four fields, only those that it is grouped by are set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ReportRow {
    /// Such as `2030-03`.
    pub month: Option<String>,
    /// Such as `2030-03-01`.
    pub day: Option<String>,
    /// A path, or empty under the root.
    pub queue: Option<String>,
    /// Who was charged.
    pub user: Option<String>,
    /// What was held, by resource: CPU hours, GiB hours of memory, and hours of anything else.
    pub hours: BTreeMap<String, f64>,
    /// Jobs that started for the first time.
    pub started: u64,
    /// Their mean wait, from submission.
    pub mean_wait_s: Option<f64>,
    /// The longest.
    pub max_wait_s: Option<f64>,
    /// Jobs that succeeded.
    pub succeeded: u64,
    /// Jobs that failed.
    pub failed: u64,
    /// Jobs that were cancelled.
    pub cancelled: u64,
    /// Attempts that were evicted.
    pub evictions: u64,
    /// The CPU hours of attempts that had to run again.
    pub lost_cpu_hours: f64,
    /// CPU time used over that held, of attempts that have ended. It passes 1 where jobs used idle CPUs.
    pub cpu_efficiency: Option<f64>,
    /// Peak memory over that booked, weighted by time.
    pub memory_efficiency: Option<f64>,
}
