//! A run cut into equal periods, for plots.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::ledger::Spell;
use crate::report::{Job, Report};

/// Each series has a value for each period.
#[derive(Clone, Debug)]
pub struct Timeline<Group> {
    /// The length of one period.
    pub period: Duration,
    /// The part of the cluster's CPUs that each group held.
    pub held: BTreeMap<Group, Vec<f64>>,
    /// The part of that which was later thrown away.
    pub lost: Vec<f64>,
    /// How many runs ended in an eviction, or with their node.
    pub evictions: Vec<f64>,
}

impl Report<'_> {
    /// So many `periods`, which together are as long as `length`.
    pub fn timeline<'a, Group: Ord>(
        &'a self,
        length: Duration,
        periods: usize,
        group_of: impl Fn(Job<'a>) -> Group,
    ) -> Timeline<Group> {
        let (period, cpus) = (length.max(Duration::from_secs(1)) / periods as u32, self.cpus());
        let position = |millis: u64| millis as f64 / 1000.0 / period.as_secs_f64();
        let add = |series: &mut [f64], Spell { job, start, end }| {
            let (start, end) = (position(start.millis()), position(end.millis()));
            let share = self.job(job).cpus / cpus.max(f64::MIN_POSITIVE);
            let touched = series.iter_mut().enumerate().take(end as usize + 1).skip(start as usize);
            for (index, value) in touched {
                *value += share * (end.min(index as f64 + 1.0) - start.max(index as f64));
            }
        };
        let zeros = || vec![0.0; periods];
        let (mut held, mut lost, mut evictions) = (BTreeMap::new(), zeros(), zeros());
        let kept = self.jobs().filter_map(|Job { id, record, .. }| {
            let start = record.wait().and(record.start)?;
            Some(Spell { job: id, start, end: record.end.unwrap_or(self.end) })
        });
        for spell in kept.chain(self.ledger.lost_spells.iter().copied()) {
            add(held.entry(group_of(self.job(spell.job))).or_insert_with(zeros), spell);
        }
        for &spell in &self.ledger.lost_spells {
            add(&mut lost, spell);
            evictions[(position(spell.end.millis()) as usize).min(periods - 1)] += 1.0;
        }
        Timeline { period, held, lost, evictions }
    }
}
