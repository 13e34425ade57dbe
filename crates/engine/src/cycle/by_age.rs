//! Serves the jobs that have waited long, ahead of the order.

use std::time::Duration;

use super::place::Served;
use crate::arrears::Overdue;
use crate::backlog::BatchId;
use crate::engine::Engine;
use crate::order::Tier;

/// A job for more than this much of the cluster starts only once most other work has drained.
pub(super) const WIDE: f64 = 0.5;
/// Once a job has waited so many `backfill.age`s, nothing more is let in before it.
pub(super) const AGES_OF_PATIENCE: u32 = 3;

impl Engine {
    /// Stops at once, with true, if that may have made room for work that has been passed.
    pub(super) fn serve_by_age(&mut self) -> bool {
        let age = self.policy.backfill.age.filter(|_| !self.resolved.plain);
        age.is_some_and(|age| {
            self.use_drained_room(age) || self.serve_aged(age) || self.serve_overdue()
        })
    }

    /// Room for one wide job costs a drain, so the next should have it before small jobs fill it.
    /// Only a job that has long been aged is more pressing.
    fn use_drained_room(&mut self, age: Duration) -> bool {
        if self.ageing.overdue.is_empty()
            || self
                .ageing
                .next_after(None)
                .is_some_and(|(since, _)| since + age * AGES_OF_PATIENCE <= self.now)
        {
            return false;
        }
        for position in 0..self.ageing.overdue.len() {
            if let Some(Overdue { batch, is_large: true }) =
                self.overdue(self.ageing.overdue[position])
                && self.tree.scale.share_of(&self.shapes[self.backlog[batch].shape].least) > WIDE
                && self.find_room(batch).is_ok()
            {
                return self.serve_ahead(batch, true) == Served::AndFreedRoom;
            }
        }
        false
    }

    /// Jobs that have gone unserved for `age`, oldest first.
    fn serve_aged(&mut self, age: Duration) -> bool {
        let mut passed = None;
        while self.is_reserving()
            && let Some((since, first)) = self.ageing.next_after(passed)
        {
            if since + age > self.now {
                self.wake_at(since + age);
                break;
            }
            passed = Some((since, first));
            let batch = self.backlog.batch_of(first).expect("only batches on offer age");
            if self.serve_ahead(batch, true) == Served::AndFreedRoom {
                return true;
            }
        }
        false
    }

    /// Old backlogs that move too slowly. Only their large jobs are sheltered from reclaim, or a
    /// standing backlog would keep all that it got.
    fn serve_overdue(&mut self) -> bool {
        for position in 0..self.ageing.overdue.len() {
            while self.is_reserving()
                && let Some(Overdue { batch, is_large }) =
                    self.overdue(self.ageing.overdue[position])
            {
                match self.serve_ahead(batch, is_large) {
                    Served::No => break,
                    Served::Yes => {}
                    Served::AndFreedRoom => return true,
                }
            }
        }
        false
    }

    fn serve_ahead(&mut self, batch: BatchId, sheltered: bool) -> Served {
        if self.regate(self.backlog[batch].group()) != Some(Tier::Regular) {
            return Served::No;
        }
        let job = self.backlog[batch].next_job();
        let served = self.serve(batch);
        if served == Served::No {
            self.reservations.aged.push(job);
        } else {
            self.allocation_mut(job).aged = sheltered;
        }
        served
    }
}
