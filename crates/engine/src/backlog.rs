//! Submissions that have not ended, and which of their jobs are on offer to the cycle.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::{Index, Range};
use std::time::Duration;

use crate::engine::Engine;
use crate::job::{JobId, JobRange};
use crate::order::JobRank;
use crate::shapes::ShapeId;
use crate::table::{Id, Table, define_id};
use crate::tasks::Tasks;
use crate::time::Time;
use crate::tree::MemberId;

define_id!(pub(crate) BatchId);

/// One submission. Its jobs are named by their offsets from the first id.
#[derive(Clone, Debug)]
pub(crate) struct Batch {
    pub(crate) jobs: JobRange,
    pub(crate) app: MemberId,
    pub(crate) shape: ShapeId,
    pub(crate) priority: i32,
    pub(crate) throttle: Option<u32>,
    pub(crate) notice: Duration,
    /// When it last came on offer, so that time held, throttled or dependent is not time waited.
    pub(crate) ready: Time,
    pub(crate) unmet_dependencies: u32,
    pub(crate) waiting: Tasks,
    pub(crate) held: Tasks,
    /// Running, or with room pledged.
    pub(crate) allocated: Tasks,
    /// How many of its jobs its group counts.
    pub(crate) offered: u32,
}

impl Batch {
    pub(crate) fn rank(&self) -> JobRank {
        (Reverse(self.priority), self.jobs.first)
    }

    pub(crate) fn job(&self, offset: u32) -> JobId {
        JobId(self.jobs.first.0 + u64::from(offset))
    }

    pub(crate) fn offsets(&self, jobs: JobRange) -> Range<u32> {
        let start = (jobs.first.0 - self.jobs.first.0) as u32;
        start..start.saturating_add(jobs.count).min(self.jobs.count)
    }

    /// Those of `jobs` that are among `tasks`.
    pub(crate) fn among(&self, tasks: &Tasks, jobs: JobRange) -> Vec<JobRange> {
        let range =
            |run: Range<u32>| JobRange { first: self.job(run.start), count: run.len() as u32 };
        tasks.runs(self.offsets(jobs)).map(range).collect()
    }

    pub(crate) fn allocated_among(&self, jobs: JobRange) -> Vec<JobId> {
        self.allocated.runs(self.offsets(jobs)).flatten().map(|offset| self.job(offset)).collect()
    }

    pub(crate) fn next_job(&self) -> JobId {
        self.job(self.waiting.first().expect("a batch on offer has a waiting job"))
    }

    /// How many of its jobs could start if there were room.
    pub(crate) fn startable(&self) -> u32 {
        let places =
            self.throttle.map_or(u32::MAX, |most| most.saturating_sub(self.allocated.len()));
        if self.unmet_dependencies > 0 { 0 } else { places.min(self.waiting.len()) }
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.allocated.is_empty() && self.waiting.is_empty() && self.held.is_empty()
    }
}

/// The jobs on offer of one app and one shape. Where the first cannot start, none can.
#[derive(Clone, Debug)]
pub(crate) struct Group {
    pub(crate) shape: ShapeId,
    pub(crate) batches: BTreeMap<JobRank, BatchId>,
    pub(crate) offered: u64,
}

impl Group {
    /// Where it stands: by its first job, or, in line with other users' work, by its oldest, so
    /// that a user's priorities move their jobs only among themselves.
    pub(crate) fn place(&self, by_age: bool) -> Option<JobRank> {
        let first = self.batches.keys().next().copied();
        if !by_age {
            return first;
        }
        let next_priority = |&(priority, _): &JobRank| {
            self.batches.range((priority, JobId(u64::MAX))..).next().map(|(&rank, _)| rank)
        };
        std::iter::successors(first, next_priority).map(|(_, job)| (Reverse(0), job)).min()
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Backlog {
    pub(crate) batches: Table<BatchId, Batch>,
    by_first_job: BTreeMap<JobId, BatchId>,
    pub(crate) groups: BTreeMap<(MemberId, ShapeId), Group>,
}

impl Index<BatchId> for Backlog {
    type Output = Batch;

    fn index(&self, batch: BatchId) -> &Batch {
        &self.batches[batch]
    }
}

impl Backlog {
    pub(crate) fn insert(&mut self, batch: Batch) -> BatchId {
        let first = batch.jobs.first;
        let id = self.batches.insert(batch);
        assert!(self.by_first_job.insert(first, id).is_none(), "job {first} was submitted twice");
        id
    }

    pub(crate) fn remove(&mut self, id: BatchId) -> Batch {
        let batch = self.batches.remove(id);
        self.by_first_job.remove(&batch.jobs.first);
        batch
    }

    pub(crate) fn batch_of(&self, job: JobId) -> Option<BatchId> {
        let (_, &batch) = self.by_first_job.range(..=job).next_back()?;
        self[batch].jobs.contains(job).then_some(batch)
    }

    pub(crate) fn first_of(&self, app: MemberId, shape: ShapeId) -> BatchId {
        *self.groups[&(app, shape)].batches.values().next().expect("no group is empty")
    }

    pub(crate) fn groups_of(&self, app: MemberId) -> impl Iterator<Item = &Group> {
        let from_app = self.groups.range((app, ShapeId::from_index(0))..);
        from_app.take_while(move |(key, _)| key.0 == app).map(|(_, group)| group)
    }
}

impl Engine {
    /// The one way to change a batch, so that its group, the order and the ages follow.
    pub(crate) fn update_batch(&mut self, id: BatchId, change: impl FnOnce(&mut Batch)) {
        self.note_change();
        let batch = &mut self.backlog.batches[id];
        if batch.offered == 0 {
            batch.ready = self.now;
        }
        change(batch);
        let (before, after) = (batch.offered, batch.startable());
        if before == after {
            return;
        }
        batch.offered = after;
        let (app, shape, rank) = (batch.app, batch.shape, batch.rank());
        let in_line = (batch.ready, batch.jobs.first, shape);

        let new_group = || Group { shape, batches: BTreeMap::new(), offered: 0 };
        let group = self.backlog.groups.entry((app, shape)).or_insert_with(new_group);
        group.offered = group.offered + u64::from(after) - u64::from(before);
        let by_age = self.tree.line_of(app).is_some();
        let first_before = group.place(by_age);
        if before == 0 {
            group.batches.insert(rank, id);
            self.ageing.join(self.tree.user_of(app), in_line);
        } else if after == 0 {
            group.batches.remove(&rank);
            self.ageing.leave(self.tree.user_of(app), in_line);
        }
        let first_after = group.place(by_age);

        if first_before.is_none() {
            self.shapes.begin_waiting(shape);
            self.update_activity(app);
        } else if first_after.is_none() {
            self.backlog.groups.remove(&(app, shape));
            self.shapes.end_waiting(shape);
            self.update_activity(app);
        }
        let key = (app, shape, self.shapes[shape].kind);
        self.order.shift(&self.tree, key, first_before, first_after);
    }
}
