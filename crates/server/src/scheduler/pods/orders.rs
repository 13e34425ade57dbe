//! The orders to start and to stop a unit, and what comes of a refusal.

use std::sync::Arc;
use std::time::Duration;

use apportion_api::keeper::Status;
use apportion_engine::{JobId, LONGEST_NOTICE, Time};
use apportion_store::Result;
use apportion_store::records::{self, StopCause};

use crate::pods::{Booking, Order, Stop};
use crate::scheduler::parts::Stage;
use crate::scheduler::{Scheduler, Timer};
use crate::wording;

/// For how long reclaim leaves alone a unit whose eviction was refused.
const SHIELD: Duration = Duration::from_secs(60);

pub(super) fn final_stop(cause: String) -> Stop {
    Stop { cause, within: LONGEST_NOTICE, is_reclaim: false, is_final: true }
}

impl Scheduler {
    pub(super) fn booking(&self, job: JobId) -> Booking {
        let running = &self.running[&job];
        Booking {
            nodes: running.record.nodes.iter().map(|it| it.0.clone()).collect(),
            part: running.booked(0),
        }
    }

    /// As [`Self::advance`], for a unit's job.
    pub(in crate::scheduler) fn advance_pods(&mut self, job: JobId) -> Result<()> {
        let (key, running) = (Arc::clone(&self.pods.keys[&job]), &self.running[&job]);
        let fate = running.parts.iter().find_map(|part| match &part.stage {
            Stage::Ended(end) => end.1.clone(),
            _ => None,
        });
        if let Some(fate) = fate {
            return self.finish_unit(&key, Status::Unknown, fate);
        }
        if matches!(running.parts[0].stage, Stage::Absent) {
            self.pods.unit(&key).work = None;
            self.pods.order(&key, Order::Start(self.booking(job)));
            let parts = &mut self.running.get_mut(&job).expect("it runs").parts;
            parts.iter_mut().for_each(|it| it.stage = Stage::Started);
            let stored = self.load(job)?.submission.job.clone();
            self.watch_time_limit(job, self.clock.now(), &stored);
        }
        self.order_stop_of_pods(job);
        Ok(())
    }

    /// A kubelet keeps a pod to its own limit, but knows nothing of the policy's.
    pub(in crate::scheduler) fn watch_time_limit(
        &mut self,
        job: JobId,
        started: Time,
        record: &records::Job,
    ) {
        let limit_ms =
            record.time_limit_ms.filter(|_| record.own_time_limit_ms != record.time_limit_ms);
        let end = limit_ms.map(|it| started + Duration::from_millis(it));
        self.timers.extend(end.map(|at| (at, Timer::TimeLimitOfPods(job))));
    }

    pub(in crate::scheduler) fn reach_time_limit(&mut self, job: JobId) {
        let Some(key) = self.pods.keys.get(&job).cloned() else { return };
        self.pods.unit(&key).is_overdue = true;
        self.order_stop_of_pods(job);
    }

    pub(super) fn order_stop_of_pods(&mut self, job: JobId) {
        let key = Arc::clone(&self.pods.keys[&job]);
        let stop = match self.running.get(&job).and_then(|it| it.record.stop.as_ref()) {
            _ if self.pods.units[&key].is_overdue => {
                final_stop("reached its time limit".to_owned())
            }
            Some(records::Stop { cause: cause @ StopCause::Cancelled { .. }, .. }) => {
                final_stop(wording::stop(cause))
            }
            Some(records::Stop { cause, grace_ms }) => Stop {
                cause: wording::stop(cause),
                within: Duration::from_millis(*grace_ms),
                is_reclaim: matches!(cause, StopCause::Evicted { .. }),
                is_final: false,
            },
            None => return,
        };
        self.pods.order(&key, Order::Stop(stop));
    }

    pub(super) fn reprieve(&mut self, job: JobId) -> Result<()> {
        let (now, running) = (self.clock.now(), self.running.get_mut(&job).expect("it runs"));
        if running.record.stop.take_if(|it| matches!(it.cause, StopCause::Evicted { .. })).is_none()
        {
            return Ok(());
        }
        self.store.update_attempt(running.submission, job.0, running.number, &running.record)?;
        self.forget_eviction(job);
        self.engine.set_shielded(now, job, true);
        self.timers.insert((now + SHIELD, Timer::Shield(job)));
        Ok(())
    }
}
