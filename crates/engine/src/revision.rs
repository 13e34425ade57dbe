//! Changes to a submission that keep its ids and its place in line.

use crate::backlog::{Batch, BatchId};
use crate::engine::Engine;
use crate::job::Submission;
use crate::resources::TooManyResources;
use crate::time::Time;

impl Engine {
    /// Gives a submission that has not ended the owner, request, priority, throttle and
    /// dependencies of `revised`. Jobs that are running stay as they are, and keep their owner's
    /// account open, so the owner must not change while there are any.
    pub fn revise(&mut self, now: Time, revised: &Submission) -> Result<(), TooManyResources> {
        self.advance(now);
        let Some(id) = self.backlog.batch_of(revised.jobs.first) else { return Ok(()) };
        let key = self.admit(revised)?;
        self.abandon_claims_among(id, revised.jobs);
        self.forgive_loans(revised.jobs);
        let former = self.backlog[id].group();
        assert!(
            self.backlog[id].allocated.is_empty()
                || (former.app, former.badge) == (key.app, key.badge),
            "job {} would change its owner while it runs",
            revised.jobs.first
        );
        self.dependencies.forget(revised.jobs.first);
        revised.after.iter().for_each(|&jobs| self.dependencies.add(revised.jobs.first, jobs));
        self.regroup(id, |batch| {
            (batch.app, batch.shape, batch.badge) = (key.app, key.shape, key.badge);
            (batch.priority, batch.throttle) = (revised.priority, revised.throttle);
            batch.unmet_dependencies = revised.after.len() as u32;
        });
        self.dismiss(former);
        Ok(())
    }

    /// What room is set aside for whom is part of a shape, so the shapes follow the policy.
    pub(crate) fn follow_access(&mut self) {
        for id in self.backlog.batches.ids() {
            let Batch { app, shape: former, jobs, .. } = self.backlog[id];
            let access = &self.tree[app].access;
            if *access != self.shapes[former].ask.access {
                let request = self.shapes[former].request.clone();
                let shape = self.shapes.acquire(&request, access, &mut self.cluster);
                let shape = shape.expect("the request's resources are known");
                self.abandon_claims_among(id, jobs);
                self.regroup(id, |batch| batch.shape = shape);
                self.shapes.release(former, &self.cluster.catalog);
            }
        }
    }

    /// Changes what decides a batch's group or rank, with the batch off offer meanwhile.
    fn regroup(&mut self, id: BatchId, change: impl FnOnce(&mut Batch)) {
        let Batch { ready, offered, .. } = self.backlog[id];
        let mut pending = Default::default();
        self.update_batch(id, |batch| {
            pending = (std::mem::take(&mut batch.waiting), std::mem::take(&mut batch.held));
        });
        change(&mut self.backlog.batches[id]);
        self.update_batch(id, |batch| {
            (batch.waiting, batch.held) = pending;
            batch.ready = if offered > 0 { ready } else { batch.ready };
        });
    }
}
