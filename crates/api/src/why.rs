//! The answer to why a job waits. This is also the object that `--json` prints.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::view::{Number, State};

/// All that can be said of a job's wait. Of one that does not wait, only the first four fields are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Why {
    /// The job, or the task of an array that is next to start. In a dry run, the id that it would get.
    pub job: u64,
    /// Where it is in its life.
    pub state: State,
    /// Its queue, or empty under the root.
    pub queue: String,
    /// Its time limit, which the policy may have given it.
    pub time_limit_s: Option<Number>,
    /// All that keeps it waiting. A pending job with none starts at once.
    pub blockers: Vec<Blocker>,
    /// What decides its place in the order.
    pub standing: Vec<String>,
    /// How many waiting jobs are served before it.
    pub jobs_ahead: u64,
    /// Whose they are.
    pub ahead: String,
    /// When it may start, if that can be said.
    pub forecast: Option<Forecast>,
    /// The smallest changes that would together start it now.
    pub changes: Vec<String>,
    /// The options of `submit` or `update` that make those that are to the job itself.
    pub options: Vec<String>,
    /// The id to give `update`: its own, or its array's.
    pub submission: u64,
}

/// One thing that keeps a job waiting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Blocker {
    /// A word for programs.
    pub kind: String,
    /// A sentence, with the numbers.
    pub text: String,
}

/// When a job starts if nothing more is submitted, and every job runs to its time limit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Forecast {
    /// In seconds since 1970.
    pub start: f64,
    /// How far off that is.
    pub in_s: f64,
    /// How it was found.
    pub basis: Basis,
}

/// How a forecast was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    /// The scheduler was run ahead until the job started.
    Simulated,
    /// It was run part of the way, and the pace of the work ahead carried on.
    Extrapolated,
    /// It was run this far, and the job had yet to start.
    NotBefore,
}
