//! How far waiting users have been short of their dues, and whose old jobs go first for that.
//!
//! Fair order looks at one moment, in which a large job never has room and its owner is never first
//! for long. Ageing serves one such job in each `backfill.age`, so a backlog of them would take weeks.

use std::time::Duration;

use itertools::Itertools;

use crate::backlog::BatchId;
use crate::engine::Engine;
use crate::history::Fading;
use crate::order::OrderBy;
use crate::time::Time;
use crate::tree::{Member, MemberId, Step};
use crate::usage::UsageSnapshot;

/// Holdings within this part of a due count as the due. The rest is the rounding of whole jobs.
const ROUNDING: f64 = 0.25;
/// A job is large for its user from this part of their due.
const LARGE: f64 = 1.0 / 8.0;
/// With large jobs a user may run ahead by their due for so many `backfill.age`s, once in a backlog.
const ADVANCE: f64 = 16.0;
/// Any other job goes first only for a user who is behind by this part of one.
const LEAST_ARREARS: f64 = 1.0 / 24.0;
/// A job counts as older by this part of the time that its user is behind, or younger if ahead.
const SENIORITY: f64 = 0.25;
/// Whoever has lately used this much of the cluster is not being starved.
const AMPLE_USAGE: f64 = 0.4;

/// A user's account, for as long as they have jobs waiting.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Arrears {
    /// In seconds of the whole cluster. Below zero they have had more than their due.
    owed: f64,
    /// Their due, as a share.
    due: f64,
    /// By how much of the cluster they have been short of it since `at`.
    shortfall: f64,
    at: Time,
}

impl Arrears {
    fn owed_at(&self, now: Time) -> f64 {
        self.owed + self.shortfall * (now - self.at).as_secs_f64()
    }

    /// For how long they would have to hold their due again to have had it all along.
    fn seconds_behind(&self) -> f64 {
        if self.due > 0.0 { self.owed / self.due } else { 0.0 }
    }
}

/// How a user who has jobs waiting has fared, as it is kept over a restart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lag {
    /// In seconds of the whole cluster. Below zero they have had more than their due.
    pub owed: f64,
    /// When a job like their oldest last started or ended.
    pub last_moved: Time,
}

/// The oldest submission of a user who has waited `backfill.age`, and may go ahead of the order.
#[derive(Clone, Copy)]
pub(crate) struct Overdue {
    pub(crate) batch: BatchId,
    /// Its next job is large, and its user is well under their due.
    pub(crate) is_large: bool,
}

impl Engine {
    /// In order of path.
    pub(crate) fn lags(&self) -> Vec<(Vec<Step>, Lag)> {
        let lags = self.ageing.lines().map(|(user, arrears, last_moved)| {
            (self.path_of(user), Lag { owed: arrears.owed_at(self.now), last_moved })
        });
        lags.sorted_by(|a, b| a.0.cmp(&b.0)).collect()
    }

    /// Follows [`Self::restore_usage`], once the jobs that wait have been submitted again.
    pub fn restore_lags(&mut self, snapshot: &UsageSnapshot) {
        self.settle();
        for (path, lag) in &snapshot.lags {
            if let Some(user) = self.tree.find(path) {
                let arrears = Arrears { owed: lag.owed, at: self.now, ..Arrears::default() };
                self.ageing.restore(user, arrears, lag.last_moved);
            }
        }
    }

    /// Brings the accounts up to date with new dues, and lines up the overdue.
    pub(crate) fn reckon_arrears(&mut self) {
        let Some(age) = self.age_of_arrears() else { return self.ageing.overdue.clear() };
        let (now, tree, mut overdue) = (self.now, &self.tree, Vec::new());
        let mut any_fresh = false;
        for (user, (ready, first), arrears) in self.ageing.accounts() {
            arrears.owed = arrears.owed_at(now);
            (arrears.at, arrears.due) =
                (now, tree.scale.share(|it| tree[user].due.amounts.get(it)));
            if ready + age <= now {
                let seniority = (now - ready).as_secs_f64() + SENIORITY * arrears.seconds_behind();
                let is_owed = arrears.seconds_behind() > LEAST_ARREARS * age.as_secs_f64();
                overdue.push((seniority, first, user, is_owed));
            } else {
                // Until then they have had no favours, so what they borrowed is no debt.
                arrears.owed = arrears.owed.max(0.0);
                any_fresh = true;
            }
        }
        // Among backlogs that are all old, age says nothing that the order does not.
        if !any_fresh {
            overdue.clear();
        }
        overdue.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        // Nobody passes a senior user who is owed, and has only the order to rely on.
        let line =
            overdue.into_iter().map(|(.., user, is_owed)| (user, is_owed, self.overdue(user)));
        let line = line.take_while(|(_, is_owed, overdue)| overdue.is_some() || !is_owed);
        self.ageing.overdue = line.filter_map(|(user, _, overdue)| overdue.map(|_| user)).collect();
        self.ageing.shortfalls_are_stale = true;
    }

    /// Notes how far short a cycle has left each user, as often as the dues are worked out.
    pub(crate) fn note_shortfalls(&mut self) {
        if std::mem::take(&mut self.ageing.shortfalls_are_stale) {
            for (user, _, arrears) in self.ageing.accounts() {
                let gap = arrears.due - self.tree.scale.share_of(&self.tree[user].standing);
                arrears.shortfall = if gap.abs() > arrears.due * ROUNDING { gap } else { 0.0 };
            }
        }
    }

    /// Arrears are a kind of history, and are off with it.
    fn age_of_arrears(&self) -> Option<Duration> {
        self.policy.backfill.age.filter(|_| self.policy.fading != Fading::Off)
    }

    pub(crate) fn overdue(&self, user: MemberId) -> Option<Overdue> {
        let age = self.age_of_arrears()?;
        let ((ready, first), arrears) = self.ageing.account_of(user)?;
        let (Member { usage, standing, .. }, scale) = (&self.tree[user], &self.tree.scale);
        // The other orders have their own ideas of what is fair over time.
        let is_fair = |owner| self.tree[owner].order == OrderBy::FAIR;
        if ready + age > self.now
            || *usage >= AMPLE_USAGE
            || !self.tree.ancestors(user).all(is_fair)
        {
            return None;
        }
        let batch = self.backlog.batch_of(first).expect("only batches on offer are in line");
        let shape = &self.shapes[self.backlog[batch].shape];
        let is_large = scale.share_of(&shape.least) >= LARGE * arrears.due
            && scale.share_of(standing) < arrears.due * (1.0 - ROUNDING);
        let least = if is_large { -ADVANCE } else { LEAST_ARREARS };
        (arrears.seconds_behind() > least * age.as_secs_f64())
            .then_some(Overdue { batch, is_large })
    }
}
