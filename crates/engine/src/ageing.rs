//! How long each user's oldest waiting job has gone unserved.
//!
//! A job's age counts from when it became its user's oldest. A long backlog that keeps moving
//! therefore never ages; if it did, it would hold every reservation and undo fair order.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::job::JobId;
use crate::time::Time;
use crate::tree::MemberId;

#[derive(Clone, Debug, Default)]
struct Line {
    /// Submissions with jobs to offer, by when they became ready and their first id.
    submissions: BTreeSet<(Time, JobId)>,
    last_moved: Time,
}

impl Line {
    fn oldest(&self) -> Option<(Time, JobId)> {
        self.submissions.first().map(|&(ready, first)| (ready.max(self.last_moved), first))
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Ageing {
    lines: FxHashMap<MemberId, Line>,
    oldest: BTreeSet<(Time, JobId)>,
}

impl Ageing {
    pub(crate) fn join(&mut self, user: MemberId, submission: (Time, JobId)) {
        self.update(user, |line| {
            line.submissions.insert(submission);
        });
    }

    pub(crate) fn leave(&mut self, user: MemberId, submission: (Time, JobId)) {
        self.update(user, |line| {
            line.submissions.remove(&submission);
        });
    }

    /// One of this submission's jobs has been given room.
    pub(crate) fn serve(&mut self, user: MemberId, submission: (Time, JobId), now: Time) {
        self.update(user, |line| {
            if line.submissions.first() == Some(&submission) {
                line.last_moved = now;
            }
        });
    }

    /// Each user's oldest submission and since when, oldest first, from just after `passed`.
    pub(crate) fn next_after(&self, passed: Option<(Time, JobId)>) -> Option<(Time, JobId)> {
        let from = passed.map_or((Time::ZERO, JobId(0)), |(since, job)| (since, JobId(job.0 + 1)));
        self.oldest.range(from..).next().copied()
    }

    fn update(&mut self, user: MemberId, change: impl FnOnce(&mut Line)) {
        let line = self.lines.entry(user).or_default();
        let before = line.oldest();
        change(line);
        let after = line.oldest();
        if before != after {
            if let Some(before) = before {
                self.oldest.remove(&before);
            }
            self.oldest.extend(after);
        }
        if after.is_none() {
            self.lines.remove(&user);
        }
    }
}
