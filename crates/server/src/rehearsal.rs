//! Questions that are put to a copy of the engine, on a thread of their own.

use std::collections::{BTreeMap, BTreeSet};

use apportion_api::administration::{ComingEviction, DueChange, Preview};
use apportion_api::why::{Basis, Blocker, Forecast, Why};
use apportion_api::{FIRST_UNIT, Number, State};
use apportion_engine::{self as engine, Engine, JobRange, Policy, Role, Time};
use apportion_notation::explain;
use apportion_store::records::Submission;

use crate::convert::seconds;
use apportion_front::rows::share_row;

/// The engine as it stood at one moment.
pub(crate) struct Rehearsal {
    pub(crate) engine: Engine,
    pub(crate) now: Time,
    /// What keeps every job waiting, whatever the engine says.
    pub(crate) outage: Option<String>,
    pub(crate) closed_nodes: explain::NodeStates,
}

impl Rehearsal {
    /// `state` is what the store says of `id`, and is the answer if none of `jobs` waits.
    pub(crate) fn why(
        self,
        submission: &Submission,
        jobs: JobRange,
        (id, state): (u64, State),
    ) -> Why {
        let plain = Why {
            job: id,
            state,
            queue: submission.job.queue.clone(),
            time_limit_s: submission.job.time_limit_ms.map(|limit| Number(seconds(limit))),
            submission: submission.id,
            ..Why::default()
        };
        let Some(explanation) = self.engine.explain(self.now, jobs) else { return plain };
        let explain::Why { blockers, standing, ahead, changes, options } =
            explain::why(&explanation, &self.closed_nodes);
        let outage = self.outage.map(|text| ("store", text.to_owned()));
        let blockers = outage
            .into_iter()
            .chain(blockers)
            .map(|(kind, text)| Blocker { kind: kind.to_owned(), text });
        let forecast = match explanation.forecast {
            engine::Forecast::At(time) => Some((time, Basis::Simulated)),
            engine::Forecast::Roughly(time) => Some((time, Basis::Extrapolated)),
            engine::Forecast::After(time) => Some((time, Basis::NotBefore)),
            engine::Forecast::Never => None,
        };
        Why {
            job: explanation.job.0,
            state: State::Pending,
            blockers: blockers.collect(),
            jobs_ahead: explanation.ahead.jobs,
            forecast: forecast.map(|(time, basis)| Forecast {
                start: seconds(time.millis()),
                in_s: (time - self.now).as_secs_f64(),
                basis,
            }),
            standing,
            ahead,
            changes,
            options,
            ..plain
        }
    }

    pub(crate) fn preview(self, policy: Policy, mut warnings: Vec<String>) -> Preview {
        let Self { engine: mut before, now, .. } = self;
        let mut after = before.clone();
        after.set_policy(now, policy);
        warnings.extend(after.stranded().map(explain::stranded));
        // A user's only app would repeat the user's row.
        let dues = |engine: &mut Engine| -> BTreeMap<_, _> {
            let shares = engine
                .shares(now)
                .into_iter()
                .filter(|it| it.role != Role::App || !it.path.ends_with("/default"));
            shares.map(share_row).map(|row| ((row.path, row.kind), row.due)).collect()
        };
        let mut former = dues(&mut before);
        let dues = dues(&mut after).into_iter().filter_map(|(key, after)| {
            let before = former.remove(&key).filter(|before| *before != after)?;
            Some(DueChange { path: key.0, before, after })
        });
        let dues = dues.collect();
        let anyway: BTreeSet<_> =
            before.coming_evictions(now).into_iter().map(|(it, _)| it.job).collect();
        let evictions = after.coming_evictions(now).into_iter();
        let evictions =
            evictions.filter(|it| it.0.job.0 < FIRST_UNIT).map(|(it, [user, claimant_user])| {
                ComingEviction {
                    job: it.job.0,
                    user,
                    claimant: it.claimant.0,
                    claimant_user,
                    anyway: anyway.contains(&it.job),
                }
            });
        Preview { warnings, dues, evictions: evictions.collect() }
    }
}
