//! The units that a framework has waiting.
//!
//! Nobody knows how much a framework wants, so it asks for a node's worth more, or as much again as
//! it has. Only one that took its last offer may reclaim, or an idle one would evict for nothing.
//! One that holds on to offers may be gathering nodes, so it also asks for more of what is free.

use std::time::Duration;

use apportion_api::FIRST_UNIT;
use apportion_engine::{JobId, JobRange, MILLICPUS_PER_CPU, Submission, Time, names};
use apportion_store::records;
use itertools::Itertools;

use super::offers::{Appetite, UNIT_MEMORY};
use crate::convert;
use crate::scheduler::Scheduler;

const NEVER_RECLAIM: Duration = Duration::from_millis(convert::LONGEST_MS);
/// An offer that has had no answer for this long is being held.
const HOLDING: Duration = Duration::from_millis(250);
/// Each of their CPUs is a job to the engine.
const MOST_HELD: usize = 128;

#[derive(Debug, PartialEq)]
pub(super) struct Terms {
    /// Units without a GPU and with one, those that are offered included.
    counts: [u32; 2],
    /// The same, of further ones that never reclaim.
    spare_counts: [u32; 2],
    eager_since: Option<Time>,
    wants_memory: bool,
    refused: Vec<String>,
    offers: Vec<String>,
}

impl Scheduler {
    /// Units that have claimed room stay, since others are already being evicted for them.
    pub(super) fn retract_bids(&mut self, id: &str) {
        for units in std::mem::take(&mut self.frameworks.get(id).appetite.bids).0 {
            match self.engine.retract(self.clock.now(), units) {
                0 => {}
                count => drop(self.frameworks.units.count_off(units.first, count)),
            }
        }
    }

    fn terms(&mut self, id: &str) -> Terms {
        let now = self.clock.now();
        self.frameworks.get(id).appetite.refusals.retain(|_, until| *until > now);
        let framework = &self.frameworks.by_id[id];
        let running = || framework.tasks.values().filter_map(|it| self.running.get(&it.job));
        let held = [
            running().map(|it| it.millicpus).sum::<u64>() / MILLICPUS_PER_CPU,
            running().map(|it| it.record.nodes[0].1.len() as u64).sum(),
        ];
        let largest = self.engine.largest_node();
        let largest = [
            largest[names::CPU] / MILLICPUS_PER_CPU,
            largest[names::GPU] * u64::from(framework.record.wants_gpus),
        ];
        let Appetite { is_suppressed, eager_since, rests_until, ref refusals, ref offers, .. } =
            framework.appetite;
        let count = |kind: usize| match eager_since {
            _ if is_suppressed || rests_until > now || largest[kind] == 0 => 0,
            Some(_) => largest[kind].max(held[kind]) as u32,
            None => largest[kind] as u32,
        };
        let held_offers = offers.values().filter(|it| it.made + HOLDING <= now).count();
        let spare_nodes = (2 * held_offers).min(MOST_HELD).saturating_sub(offers.len()) as u32;
        let spare_count = |kind: usize| count(kind).min(largest[kind] as u32) * spare_nodes;
        Terms {
            counts: [0, 1].map(count),
            spare_counts: [0, 1].map(spare_count),
            eager_since,
            wants_memory: framework.appetite.wants_memory_until > now,
            refused: refusals.keys().cloned().collect(),
            offers: offers.keys().cloned().collect(),
        }
    }

    pub(super) fn bid(&mut self, id: &str) {
        let (terms, now) = (self.terms(id), self.clock.now());
        let (runs, former) = &self.frameworks.by_id[id].appetite.bids;
        let is_spent = runs.iter().any(|it| !self.frameworks.units.waiting.contains_key(&it.first));
        if former.as_ref() == Some(&terms) && !is_spent {
            return;
        }
        self.retract_bids(id);
        let (framework, mut runs) = (&self.frameworks.by_id[id], Vec::new());
        let claimed: u32 =
            self.frameworks.units.waiting.values().filter(|it| it.0 == id).map(|it| it.1).sum();
        let offered = framework
            .appetite
            .offers
            .values()
            .flat_map(|it| &it.units)
            .counts_by(|it| it.1.gpus.len());
        let usual = terms.counts.into_iter().enumerate().map(|(gpus, count)| {
            let had = claimed + offered.get(&gpus).map_or(0, |&it| it as u32);
            (gpus, count.saturating_sub(had), terms.eager_since)
        });
        let spare = terms.spare_counts.into_iter().enumerate().map(|it| (it.0, it.1, None));
        for (gpus, count, eager_since) in usual.chain(spare).filter(|it| it.1 > 0) {
            let job = records::Job {
                gpus: gpus as u64,
                memory: (!terms.wants_memory).then_some(UNIT_MEMORY),
                except_nodes: terms.refused.iter().cloned().collect(),
                ..framework.record.model.clone()
            };
            let mut request = convert::request(&job);
            request.constraint.0.extend(self.nodes.barriers(framework.record.uid).0);
            let units = JobRange { first: JobId(FIRST_UNIT + self.frameworks.units.count), count };
            let since = eager_since.unwrap_or(now + NEVER_RECLAIM);
            if self
                .engine
                .submit(now, &Submission::new(units, convert::owner(&job), request, since))
                .is_ok()
            {
                self.frameworks.units.count += u64::from(count);
                self.frameworks.units.waiting.insert(units.first, (id.to_owned(), count));
                runs.push(units);
            }
        }
        self.frameworks.get(id).appetite.bids = (runs, Some(terms));
    }
}
