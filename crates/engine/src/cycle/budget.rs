//! Bounds the work that costly evictions throw away.
//!
//! Cheap evictions are outside the budget, since they are most of what makes share come back.

use std::time::Duration;

use crate::allocation::Allocation;
use crate::engine::Engine;
use crate::job::JobId;
use crate::resources::{ResourceId, Resources};
use crate::time::Time;
use crate::tree::MemberId;

const DAY: f64 = 86_400.0;
/// An eviction is cheap if it loses no more than this many seconds of the whole cluster, or than a
/// day of one CPU or GPU. Without the second, on one machine none would be.
const CHEAP: f64 = 30.0;
/// A moderate one loses up to this many times as much.
const MODERATE: f64 = 2.0;
/// A light claim is for at most this much of the cluster.
const LIGHT: f64 = 1.0 / 16.0;
/// A wide job also loses the room that stood idle while it was gathered: about this many seconds
/// of the cluster, times the square of its share.
const GATHERING: f64 = 20_000.0;
/// The budget saves up for this long.
const SAVINGS: f64 = 7.0 * DAY;
/// A debt is forgiven beyond what this long repays, or one newcomer could use up a year's.
const LONGEST_DEBT: f64 = 28.0 * DAY;
/// Whoever overdraws may go on claiming for this long, and so gets all their due and not one job.
const OVERDRAFT: Duration = Duration::from_mins(10);

#[derive(Clone, Debug, Default)]
pub(crate) struct Budget {
    /// When all that has been spent will have been earned back.
    pub(crate) repaid: Time,
    /// The last user who found the budget in credit, and until when they may overdraw it.
    overdraft: Option<(MemberId, Time)>,
}

/// How much an eviction throws away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cost {
    Cheap,
    /// A light claim may have it on credit. A user has one such at a time, so they add up to little.
    Moderate,
    High,
}

impl Engine {
    pub(super) fn cost(&self, victim: &Allocation) -> Cost {
        // It would lose the days that it waited, too.
        if victim.aged {
            return Cost::High;
        }
        self.cost_of(victim.app, &victim.total, victim.started)
    }

    /// By the work alone, so it never falls for a larger job or an earlier start.
    pub(super) fn cost_of(&self, app: MemberId, total: &Resources, started: Time) -> Cost {
        let scale = &self.tree.scale;
        let one_gpu = scale.fraction(ResourceId::GPU, total.get(ResourceId::GPU).min(1) as f64);
        let cheap = CHEAP.max(DAY * one_gpu.max(1.0 / scale.units));
        let loss = self.work_since(started, total) + GATHERING * scale.share_of(total).powi(2);
        match loss {
            _ if loss <= cheap || self.tree[app].nice => Cost::Cheap,
            _ if loss <= cheap * MODERATE => Cost::Moderate,
            _ => Cost::High,
        }
    }

    /// Whether a claim for `total` is small, and its user holds nothing.
    pub(super) fn is_light(&self, user: MemberId, total: &Resources) -> bool {
        self.tree[user].standing.is_zero() && self.tree.scale.share_of(total) <= LIGHT
    }

    /// The dearest eviction that the budget allows for a user's claim.
    pub(super) fn affordable(&self, user: MemberId, total: &Resources) -> Cost {
        match self.budget_bars_until(user) {
            None => Cost::High,
            Some(Time::NEVER) => Cost::Cheap,
            Some(_) if self.is_light(user, total) => Cost::Moderate,
            Some(_) => Cost::Cheap,
        }
    }

    /// When a user can next have costly evictions, if that is not now.
    pub(super) fn budget_bars_until(&self, user: MemberId) -> Option<Time> {
        let may_overdraw = |(holder, until): (MemberId, Time)| holder == user && self.now <= until;
        self.in_debt_until().filter(|_| !self.upkeep.budget.overdraft.is_some_and(may_overdraw))
    }

    pub(super) fn in_debt_until(&self) -> Option<Time> {
        if self.policy.max_lost_work? == 0.0 {
            return Some(Time::NEVER);
        }
        let until = self.upkeep.budget.repaid.millis().saturating_sub(SAVINGS as u64 * 1000);
        Some(Time::from_millis(until)).filter(|&until| until > self.now)
    }

    pub(super) fn charge_budget(&mut self, user: MemberId, victim: JobId) {
        let is_charged =
            |&rate: &f64| rate > 0.0 && self.cost(&self.allocations.by_job[&victim]) > Cost::Cheap;
        let Some(rate) = self.policy.max_lost_work.filter(is_charged) else {
            return;
        };
        if self.in_debt_until().is_none() {
            self.upkeep.budget.overdraft = Some((user, self.now + OVERDRAFT));
        }
        let owed = (self.upkeep.budget.repaid.max(self.now) - self.now).as_secs_f64();
        let owed = (owed + self.work_done(victim) / rate).min(SAVINGS + LONGEST_DEBT);
        self.upkeep.budget.repaid = self.now + Duration::from_secs_f64(owed);
    }
}
