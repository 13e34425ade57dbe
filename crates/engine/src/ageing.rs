//! How long each user's oldest waiting job has gone unserved.
//!
//! A job's age counts from when it became its user's oldest, or one like it last ended. A long
//! backlog that keeps moving therefore never ages; if it did, it would hold every reservation and
//! undo fair order.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::arrears::Arrears;
use crate::job::JobId;
use crate::shapes::ShapeId;
use crate::time::Time;
use crate::tree::MemberId;

/// A submission with jobs on offer: since when, its first id, and its shape.
type InLine = (Time, JobId, ShapeId);

#[derive(Clone, Debug, Default)]
struct Line {
    submissions: BTreeSet<InLine>,
    /// The least of those.
    first: Option<InLine>,
    last_moved: Time,
    arrears: Arrears,
}

impl Line {
    /// When the oldest submission came on offer, and its first id.
    fn front(&self) -> Option<(Time, JobId)> {
        self.first.map(|(ready, first, _)| (ready, first))
    }

    fn oldest(&self) -> Option<(Time, JobId)> {
        self.front().map(|(ready, first)| (ready.max(self.last_moved), first))
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Ageing {
    lines: FxHashMap<MemberId, Line>,
    oldest: BTreeSet<(Time, JobId)>,
    /// The users whose arrears put them first, as of the last dues.
    pub(crate) overdue: Vec<MemberId>,
    pub(crate) shortfalls_are_stale: bool,
}

impl Ageing {
    pub(crate) fn join(&mut self, user: MemberId, submission: InLine) {
        self.update(user, |line| {
            line.submissions.insert(submission);
            line.first = Some(line.first.map_or(submission, |first| first.min(submission)));
        });
    }

    pub(crate) fn leave(&mut self, user: MemberId, submission: InLine) {
        self.update(user, |line| {
            line.submissions.remove(&submission);
            if line.first == Some(submission) {
                line.first = line.submissions.first().copied();
            }
        });
    }

    /// One of a user's jobs has been given room, or has ended. If the oldest is like it, that one
    /// is not being passed over for its size.
    pub(crate) fn note_progress(&mut self, user: MemberId, shape: ShapeId, now: Time) {
        let first = self.lines.get(&user).and_then(|line| line.first);
        if first.is_some_and(|first| first.2 == shape) {
            self.update(user, |line| line.last_moved = now);
        }
    }

    /// Each user's oldest submission and since when, oldest first, from just after `passed`.
    pub(crate) fn next_after(&self, passed: Option<(Time, JobId)>) -> Option<(Time, JobId)> {
        let from = passed.map_or((Time::ZERO, JobId(0)), |(since, job)| (since, JobId(job.0 + 1)));
        self.oldest.range(from..).next().copied()
    }

    /// The front of a user's line, and their arrears.
    pub(crate) fn account_of(&self, user: MemberId) -> Option<((Time, JobId), Arrears)> {
        let line = self.lines.get(&user)?;
        Some((line.front()?, line.arrears))
    }

    /// The same for every user, in no order.
    pub(crate) fn accounts(
        &mut self,
    ) -> impl Iterator<Item = (MemberId, (Time, JobId), &mut Arrears)> {
        let lines = self.lines.iter_mut();
        lines.filter_map(|(&user, line)| Some((user, line.front()?, &mut line.arrears)))
    }

    /// Each user's arrears, and when their line last moved, in no order.
    pub(crate) fn lines(&self) -> impl Iterator<Item = (MemberId, Arrears, Time)> {
        self.lines.iter().map(|(&user, line)| (user, line.arrears, line.last_moved))
    }

    /// Does nothing for a user who has no jobs on offer.
    pub(crate) fn restore(&mut self, user: MemberId, arrears: Arrears, last_moved: Time) {
        self.update(user, |line| (line.arrears, line.last_moved) = (arrears, last_moved));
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
