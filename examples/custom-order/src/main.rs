//! All of Apportion, with one more order. A policy chooses it with `order = "shortest-first"`.

use std::process::ExitCode;

use apportion::{Applicant, Basis, Order, OrderBy};

const DAY_SECONDS: f64 = 24.0 * 60.0 * 60.0;

/// The shortest time limit goes first. Waiting counts against it, so that long jobs do not starve.
struct ShortestFirst;

impl Order for ShortestFirst {
    fn name(&self) -> &'static str {
        "shortest-first"
    }

    fn basis(&self) -> Basis {
        Basis::Jobs
    }

    fn job_key(&self, job: &Applicant) -> f64 {
        let limit = job.request().time_limit.map_or(DAY_SECONDS, |limit| limit.as_secs_f64());
        limit - job.waited_seconds()
    }
}

fn main() -> ExitCode {
    apportion::main(&[OrderBy(&ShortestFirst)])
}
