//! The slow ways against which tests check every index, running total and shortcut.

use std::collections::{BTreeMap, BTreeSet};

use crate::accounts::Tally;
use crate::allocation::Phase;
use crate::cluster::{Horizon, NodeId, Size};
use crate::engine::Engine;
use crate::explain::Wait;
use crate::order::Tier;
use crate::resources::{Ceiling, Resources};
use crate::tree::{MemberId, ROOT};

/// A stage of a cycle that takes shortcuts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Finding free room.
    Placement,
    /// Finding victims.
    Reclaim,
}

impl Engine {
    /// Makes this the slow reference for a stage, which then passes over nothing as hopeless and
    /// remembers nothing from one job to the next. For tests.
    pub fn forgo_shortcuts(&mut self, stage: Stage) {
        self.exhaustive = Some(stage);
    }

    pub(crate) fn is_exhaustive(&self, stage: Stage) -> bool {
        self.exhaustive == Some(stage)
    }

    /// Panics if the books disagree. For tests, just after a cycle; it takes time in proportion to
    /// the whole state.
    pub fn audit(&self) {
        self.audit_nodes();
        self.audit_tree();
        self.audit_backlog();
        self.audit_accounts();
        self.audit_dues();
        if self.backlog.batches.len() == 0 {
            let allocations = &self.allocations;
            assert!(
                self.shapes.len() == 0 && self.dependencies.is_empty() && self.sequence.is_empty()
            );
            assert!(allocations.loans.is_empty() && allocations.setbacks.is_empty());
            assert!(allocations.deadlines.is_empty() && allocations.protected_jobs.is_empty());
            assert!(self.tree.active_members == 0 && self.ageing.next_after(None).is_none());
        }
    }

    fn audit_nodes(&self) {
        let mut books = BTreeMap::<NodeId, [Resources; 3]>::new();
        let mut gpus = BTreeSet::new();
        for allocation in self.allocations.by_job.values() {
            for part in &allocation.parts {
                let [used, leaving, pledged] = books.entry(part.node).or_default();
                *if allocation.phase == Phase::Claimed { pledged } else { used } += &part.amounts;
                if allocation.phase.is_leaving() {
                    *leaving += &part.amounts;
                }
                assert!(
                    part.gpus.iter().all(|&gpu| gpus.insert((part.node, gpu))),
                    "a GPU is shared"
                );
            }
        }
        let mut capacity = self.cluster.pools.clone();
        for (id, node) in self.cluster.nodes.iter() {
            let class = self.cluster.class_of(id);
            let mut expected = books.remove(&id).unwrap_or_default();
            expected[0] += &node.withheld.0;
            assert_eq!([&node.used, &node.leaving, &node.pledged], expected.each_ref());
            assert_eq!(node.room_now, class.capacity.minus(&node.used.plus(&node.pledged)));
            assert_eq!(node.indexed[0], node.up.then(|| Size::from(&node.room_now)));
            assert_eq!(class.now.emptiest().filter(|&it| it == id).count(), usize::from(node.up));
            if node.up || !node.occupants.is_empty() {
                capacity += &class.build.own;
            }
        }
        assert_eq!(self.cluster.capacity, capacity);
    }

    fn audit_tree(&self) {
        let evictable = self.allocations.by_job.iter().filter(|(job, _)| self.is_evictable(**job));
        let evictable: BTreeSet<_> =
            evictable.map(|(&job, it)| (it.app, it.shape, it.youth(job))).collect();
        let indexed = self.allocations.evictable.iter();
        let indexed =
            indexed.flat_map(|(&(app, shape), jobs)| jobs.iter().map(move |&it| (app, shape, it)));
        assert_eq!(indexed.collect::<BTreeSet<_>>(), evictable);
        for (app, job) in &self.allocations.idle {
            let marked = &self.allocations.by_job[job];
            assert_eq!((marked.app, marked.phase), (*app, Phase::Running));
        }

        let mut books = BTreeMap::<MemberId, [Resources; 4]>::new();
        for allocation in self.allocations.by_job.values() {
            let counts = [
                allocation.phase != Phase::Claimed,
                !allocation.phase.is_leaving(),
                allocation.protected,
                allocation.phase == Phase::Claimed,
            ];
            for member in self.tree.ancestors(allocation.app) {
                let totals = books.entry(member).or_default().iter_mut().zip(counts);
                totals.filter(|it| it.1).for_each(|(total, _)| *total += &allocation.total);
            }
        }
        let waiting = self.backlog.groups.keys().flat_map(|key| self.tree.ancestors(key.app));
        let active: BTreeSet<_> =
            books.keys().copied().chain(waiting).filter(|&it| it != ROOT).collect();
        let recorded =
            self.tree.members.iter().flat_map(|(_, member)| member.active.iter().copied());
        assert_eq!(recorded.collect::<BTreeSet<_>>(), active);
        assert_eq!(self.tree.active_members, active.len());
        for (id, member) in self.tree.members.iter() {
            let expected = books.remove(&id).unwrap_or_default();
            assert_eq!(
                [&member.held, &member.standing, &member.protected, &member.pledged],
                expected.each_ref()
            );
        }
    }

    fn audit_accounts(&self) {
        let mut tallies = BTreeMap::<_, Tally>::new();
        for allocation in self.allocations.by_job.values() {
            let allocated = allocation.total.clone();
            let held = allocated.times((allocation.phase != Phase::Claimed).into());
            let tally = Tally { jobs: 1, allocated, held, ..Tally::default() };
            tallies.entry(allocation.badge).or_default().add(&tally);
        }
        for (_, batch) in self.backlog.batches.iter() {
            let tally = Tally {
                waiting: batch.pending(),
                offered: batch.offered.into(),
                ..Tally::default()
            };
            tallies.entry(batch.badge).or_default().add(&tally);
        }
        for (id, badge) in self.accounts.badges.iter() {
            assert_eq!(badge.tally, tallies.remove(&id).unwrap_or_default());
        }
        self.accounts.audit();
    }

    fn audit_backlog(&self) {
        let mut groups = BTreeMap::<_, u64>::new();
        for (_, batch) in self.backlog.batches.iter() {
            assert!(!batch.has_ended() && batch.offered == batch.startable());
            if batch.offered > 0 {
                *groups.entry(batch.group()).or_default() += u64::from(batch.offered);
                assert!(self.backlog.groups[&batch.group()].batches.contains_key(&batch.rank()));
            }
        }
        let seats = groups.keys().filter_map(|key| {
            Some((*key, self.backlog.groups[key].tier?, self.place_of_group(*key)))
        });
        assert_eq!(self.sequence.audit(&self.tree), seats.collect());
        assert_eq!(self.backlog.groups.len(), groups.len());
        for (&key, &offered) in &groups {
            let (group, shape) = (&self.backlog.groups[&key], &self.shapes[key.shape]);
            assert_eq!(group.offered, offered);
            assert_eq!(group.batches.values().next(), Some(&self.backlog.first_of(key)));
            let tier = self.verdict(key).0;
            assert!(
                tier.is_none() || (group.tier.is_some() && group.tier <= tier),
                "a gate is stuck"
            );
            let nodes = self.cluster.nodes.iter();
            let by_scan =
                nodes.filter(|(id, it)| self.cluster.fit(shape, *id, &it.room_now).is_some());
            let by_index =
                self.cluster.search(shape, Horizon::Now, &Ceiling::default(), |_, _| true);
            assert_eq!(by_index.parts.len(), by_scan.take(shape.request.nodes as usize).count());
            for (id, node) in self.cluster.nodes.iter().filter(|_| Tier::is_served(group.tier)) {
                let mut fitting = self.shapes.fitting(&self.cluster, id);
                let fits = self.cluster.fit(shape, id, &node.room_now).is_some();
                assert_eq!(fitting.any(|(it, _)| std::ptr::eq(it, shape)), fits);
            }
            let job = self.backlog[self.backlog.first_of(key)].next_job();
            assert_ne!(self.wait(job), Some(Wait::Turn), "job {job} fits, and was not started");
        }
    }
}
