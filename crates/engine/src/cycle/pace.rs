//! When a cycle runs: on every change, on a period, or only when asked.

use crate::engine::Engine;
use crate::policy::CycleMode;
use crate::time::Time;

impl Engine {
    /// Runs a cycle if one is due. Costs next to nothing if none is.
    pub fn cycle(&mut self, now: Time) {
        self.advance(now);
        if self.next_wakeup().is_some_and(|wakeup| wakeup <= self.now) {
            self.run_cycle(now);
        } else if !self.runs_on_every_change() {
            // These were decided by an earlier cycle, and their victims have already been lost.
            self.settle();
            self.start_ready_claimants();
        }
    }

    /// When to call [`Self::cycle`] even if no event comes first.
    pub fn next_wakeup(&self) -> Option<Time> {
        let wanted = if self.upkeep.changed { self.now } else { self.upkeep.wakeup };
        match self.policy.cycle {
            _ if self.upkeep.paused || wanted == Time::NEVER => None,
            CycleMode::Auto => Some(wanted),
            CycleMode::Manual => None,
            CycleMode::Every(period) => {
                Some(self.upkeep.last_cycle.map_or(wanted, |last| wanted.max(last + period)))
            }
        }
    }

    /// While paused, a cycle runs only by [`Self::run_cycle`].
    pub fn set_paused(&mut self, paused: bool) {
        self.upkeep.paused = paused;
    }

    pub(crate) fn runs_on_every_change(&self) -> bool {
        self.policy.cycle == CycleMode::Auto && !self.upkeep.paused
    }

    /// Whether cycles are paused.
    pub fn is_paused(&self) -> bool {
        self.upkeep.paused
    }
}
