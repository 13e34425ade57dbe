//! Submissions that have not ended, and which of their jobs are on offer to the cycle.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::{Index, Range};
use std::time::Duration;

use crate::accounts::BadgeId;
use crate::engine::Engine;
use crate::gates::Gate;
use crate::job::{JobId, JobRange};
use crate::order::{Place, Sequence, Tier};
use crate::shapes::ShapeId;
use crate::table::{Id, Table, define_id};
use crate::tasks::Tasks;
use crate::time::Time;
use crate::tree::MemberId;

define_id!(pub(crate) BatchId);

/// A submission's place within its app; the least goes first.
pub(crate) type JobRank = (Reverse<i32>, JobId);

/// One submission. Its jobs are named by their offsets from the first id.
#[derive(Clone, Debug)]
pub(crate) struct Batch {
    pub(crate) jobs: JobRange,
    pub(crate) app: MemberId,
    pub(crate) shape: ShapeId,
    pub(crate) badge: BadgeId,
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

    pub(crate) fn group(&self) -> GroupKey {
        GroupKey { app: self.app, shape: self.shape, badge: self.badge }
    }

    /// How many of its jobs are waiting or held.
    pub(crate) fn pending(&self) -> u64 {
        u64::from(self.waiting.len() + self.held.len())
    }

    /// How many of its jobs have room, or would be given it before this one.
    pub(crate) fn places_before(&self, job: JobId) -> u32 {
        let offset = self.offsets(job.into()).start;
        let earlier = || self.waiting.runs(0..offset).map(|run| run.len() as u32).sum();
        self.allocated.len() + self.waiting.position(offset).unwrap_or_else(earlier)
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

/// What jobs must have in common for none to be able to start where the first cannot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GroupKey {
    pub(crate) app: MemberId,
    pub(crate) shape: ShapeId,
    pub(crate) badge: BadgeId,
}

impl GroupKey {
    pub(crate) fn least() -> Self {
        Self { app: Id::from_index(0), shape: Id::from_index(0), badge: Id::from_index(0) }
    }
}

/// The jobs on offer that have one key.
#[derive(Clone, Debug)]
pub(crate) struct Group {
    pub(crate) batches: BTreeMap<JobRank, BatchId>,
    /// The least of those, which would otherwise be looked up several times for each start.
    first: (JobRank, BatchId),
    pub(crate) offered: u64,
    /// With none, it is out of the sequence until its gate opens.
    pub(crate) tier: Option<Tier>,
    pub(crate) place: Place,
    pub(crate) gate: Option<Gate>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Backlog {
    pub(crate) batches: Table<BatchId, Batch>,
    by_first_job: BTreeMap<JobId, BatchId>,
    pub(crate) groups: BTreeMap<GroupKey, Group>,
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

    pub(crate) fn first_of(&self, group: GroupKey) -> BatchId {
        self.groups[&group].first.1
    }

    pub(crate) fn oldest_of(&self, group: GroupKey) -> BatchId {
        let batches = &self.groups[&group].batches;
        let next_priority = |&(&(priority, _), _): &(&JobRank, _)| {
            batches.range((priority, JobId(u64::MAX))..).next()
        };
        let firsts = std::iter::successors(batches.first_key_value(), next_priority);
        *firsts.min_by_key(|(rank, _)| rank.1).expect("no group is empty").1
    }

    pub(crate) fn groups_of(&self, app: MemberId) -> impl Iterator<Item = (GroupKey, &Group)> {
        let from_app = self.groups.range(GroupKey { app, ..GroupKey::least() }..);
        from_app.take_while(move |(key, _)| key.app == app).map(|(&key, group)| (key, group))
    }
}

impl Engine {
    /// The one way to change a batch, so that its group, the sequence and the ages follow.
    pub(crate) fn update_batch(&mut self, id: BatchId, change: impl FnOnce(&mut Batch)) {
        self.note_change();
        let batch = &mut self.backlog.batches[id];
        if batch.offered == 0 {
            batch.ready = self.now;
        }
        let (before, pending_before) = (batch.offered, batch.pending());
        change(batch);
        let (after, pending_after) = (batch.startable(), batch.pending());
        batch.offered = after;
        let (key, rank) = (batch.group(), batch.rank());
        let in_line = (batch.ready, batch.jobs.first, key.shape);
        if (before, pending_before) != (after, pending_after) {
            self.update_tally(key.badge, |tally| {
                tally.waiting = tally.waiting + pending_after - pending_before;
                tally.offered = tally.offered + u64::from(after) - u64::from(before);
            });
        }
        if before == after {
            return;
        }

        let new_group = || Group {
            batches: BTreeMap::new(),
            first: (rank, id),
            offered: 0,
            tier: None,
            place: (0, rank.1),
            gate: None,
        };
        let group = self.backlog.groups.entry(key).or_insert_with(new_group);
        group.offered = group.offered + u64::from(after) - u64::from(before);
        let (is_new, tier) = (group.batches.is_empty(), group.tier);
        if before == 0 {
            group.batches.insert(rank, id);
            self.ageing.join(self.tree.user_of(key.app), in_line);
        } else if after == 0 {
            group.batches.remove(&rank);
            self.ageing.leave(self.tree.user_of(key.app), in_line);
        } else {
            return;
        }
        let first = match before == 0 {
            true => Some(group.first.min((rank, id))),
            false if group.first.1 != id => Some(group.first),
            false => group.batches.first_key_value().map(|(&rank, &id)| (rank, id)),
        };
        let Some(first) = first else {
            let place = group.place;
            self.gates.shift(key, group.gate, None);
            self.seat(key, None, place);
            self.backlog.groups.remove(&key);
            return self.update_activity(key.app);
        };
        let has_moved = std::mem::replace(&mut group.first, first) != first;
        if is_new || has_moved || self.tree[key.app].line.is_some() {
            self.seat(key, tier, self.place_of_group(key));
        }
        if is_new {
            self.update_activity(key.app);
            self.regate(key);
        }
    }

    /// Where a batch stands in its lane.
    pub(crate) fn place_of(&self, batch: &Batch) -> Place {
        match self.tree[batch.app].line {
            Some(line) => self.place_by(self.tree[line].order, batch),
            None => (-i64::from(batch.priority), batch.jobs.first),
        }
    }

    /// A group stands by its first job, or, in line with other users' work, by its oldest, so that
    /// a user's priorities move their jobs only among themselves.
    pub(crate) fn place_of_group(&self, key: GroupKey) -> Place {
        let in_line = self.tree[key.app].line.is_some();
        let batch = if in_line { self.backlog.oldest_of(key) } else { self.backlog.first_of(key) };
        self.place_of(&self.backlog[batch])
    }

    /// Gives a group its place in a tier of the sequence, or outside it.
    pub(crate) fn seat(&mut self, key: GroupKey, tier: Option<Tier>, place: Place) {
        let group = self.backlog.groups.get_mut(&key).expect("the group is on offer");
        let (former_tier, former_place) =
            (std::mem::replace(&mut group.tier, tier), std::mem::replace(&mut group.place, place));
        let (owner, kind) =
            (self.tree[key.app].line.unwrap_or(key.app), self.shapes[key.shape].kind);
        let mut shift = |tier: Option<Tier>, from, to| {
            if let Some(tier) = tier {
                self.sequence.shift(&self.tree, (owner, (tier, kind), key), from, to)
            }
        };
        if former_tier == tier {
            return shift(tier, Some(former_place), Some(place));
        }
        shift(former_tier, Some(former_place), None);
        shift(tier, None, Some(place));
        match [former_tier, tier].map(Tier::is_served) {
            [false, true] => self.shapes.begin_waiting(key.shape),
            [true, false] => self.shapes.end_waiting(key.shape),
            _ => {}
        }
    }

    /// Follows keys that have changed. With `afresh`, so may the lanes that groups belong in.
    pub(crate) fn reseat_all(&mut self, afresh: bool) {
        if afresh {
            self.sequence = Sequence::default();
        }
        for (key, tier) in
            self.backlog.groups.iter().map(|(&key, it)| (key, it.tier)).collect::<Vec<_>>()
        {
            if afresh {
                self.backlog.groups.entry(key).and_modify(|group| group.tier = None);
                if Tier::is_served(tier) {
                    self.shapes.end_waiting(key.shape);
                }
            }
            self.seat(key, tier, self.place_of_group(key));
        }
    }
}
