//! Bounds the work that costly evictions throw away.
//!
//! Cheap evictions are outside the budget. They are most of what makes share come back, so what they
//! lose is not bounded.

use std::time::Duration;

use crate::engine::Engine;
use crate::job::JobId;
use crate::resources::ResourceId;
use crate::time::Time;
use crate::tree::MemberId;

const DAY: f64 = 86_400.0;
/// An eviction is costly if it loses more than this many seconds of the whole cluster, and more
/// than a day of one CPU or GPU. Without the second, on one machine every eviction would be.
const COSTLY: f64 = 300.0;
/// A wide job also loses the room that stood idle while it was gathered: about this many seconds
/// of the cluster, times the square of its share.
const GATHERING: f64 = 20_000.0;
/// The budget saves up for this long.
const SAVINGS: f64 = 7.0 * DAY;
/// A debt is forgiven beyond what this long repays, or one newcomer could use up a year's.
const LONGEST_DEBT: f64 = 28.0 * DAY;
/// Whoever overdraws may go on claiming for this long, and so gets all their due and not one job.
const OVERDRAFT: Duration = Duration::from_secs(10 * 60);

#[derive(Clone, Debug, Default)]
pub(crate) struct Budget {
    /// When all that has been spent will have been earned back.
    repaid: Time,
    /// The last user who found the budget in credit, and until when they may overdraw it.
    overdraft: Option<(MemberId, Time)>,
}

impl Engine {
    pub(super) fn is_costly(&self, job: JobId) -> bool {
        let (victim, scale) = (&self.allocations.by_job[&job], &self.tree.scale);
        let one_gpu =
            scale.fraction(ResourceId::GPU, victim.total.get(ResourceId::GPU).min(1) as f64);
        let loss = self.work_done(job) + GATHERING * scale.share_of(&victim.total).powi(2);
        !self.tree[victim.app].nice && loss > COSTLY.max(DAY * one_gpu.max(1.0 / scale.units))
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
        let Some(rate) = self.policy.max_lost_work.filter(|&it| it > 0.0 && self.is_costly(victim))
        else {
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
