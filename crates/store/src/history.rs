//! What outlasts the jobs: each day's totals, samples of the shares, and the latest evictions.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::records::{Eviction, Sample, Totals};
use crate::row::{Value, values};
use crate::{Reader, Result, Store};

/// More totals than this are not kept in memory from one batch to the next.
const MOST_OPEN: usize = 10_000;

/// Whose work it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Account {
    /// Empty under the root.
    pub queue: String,
    /// Who is charged.
    pub user: String,
}

/// Totals that have been read, so that a batch writes each once however many jobs it ends.
#[derive(Default)]
pub(crate) struct OpenTotals {
    by_day: BTreeMap<u32, BTreeMap<Account, (Totals, bool)>>,
    changed: Vec<(u32, Account)>,
}

impl Reader {
    /// Gives `each` the totals of these days, in order of day.
    pub fn totals(
        &self,
        days: RangeInclusive<u32>,
        mut each: impl FnMut(u32, Account, Totals),
    ) -> Result<()> {
        let sql =
            "SELECT day, queue, owner, record FROM totals WHERE day BETWEEN ?1 AND ?2 ORDER BY day";
        self.all(sql, values![*days.start(), *days.end()], |row| {
            each(
                row.number(0)?,
                Account { queue: row.text(1)?, user: row.text(2)? },
                row.record(3)?,
            );
            Ok(())
        })
        .map(drop)
    }

    /// The time up to which running jobs are in the totals.
    pub fn charged_until(&self) -> Result<u64> {
        Ok(self.setting("charged_until")?.unwrap_or_default())
    }

    /// The samples of periods of this length that start at or after `from`, each with its start.
    pub fn samples(&self, length: u64, from: u64) -> Result<Vec<(u64, Sample)>> {
        let sql =
            "SELECT start, record FROM samples WHERE length = ?1 AND start >= ?2 ORDER BY start";
        self.all(sql, values![length, from], |row| Ok((row.number(0)?, row.record(1)?)))
    }

    /// The latest evictions, oldest first.
    pub fn evictions(&self) -> Result<Vec<Eviction>> {
        Ok(self.setting("evictions")?.unwrap_or_default())
    }
}

impl Store {
    /// Changes one day's totals of one account.
    pub fn add_to_totals(
        &mut self,
        day: u32,
        account: &Account,
        add: impl FnOnce(&mut Totals),
    ) -> Result<()> {
        self.change(|store| {
            if !store.known.totals.by_day.get(&day).is_some_and(|it| it.contains_key(account)) {
                let sql =
                    "SELECT day, record FROM totals WHERE day = ?1 AND queue = ?2 AND owner = ?3";
                let key = values![day, &*account.queue, &*account.user];
                let stored = store.one(sql, key, |row| row.record(1))?.unwrap_or_default();
                store
                    .known
                    .totals
                    .by_day
                    .entry(day)
                    .or_default()
                    .insert(account.clone(), (stored, false));
            }
            let OpenTotals { by_day, changed } = &mut store.known.totals;
            let open = by_day.get_mut(&day).and_then(|it| it.get_mut(account));
            let (totals, is_changed) = open.expect("it has been read");
            add(totals);
            changed.extend((!std::mem::replace(is_changed, true)).then(|| (day, account.clone())));
            Ok(())
        })
    }

    pub(crate) fn write_totals(&mut self) -> Result<()> {
        for (day, account) in std::mem::take(&mut self.known.totals.changed) {
            let open = self.known.totals.by_day.get_mut(&day).and_then(|it| it.get_mut(&account));
            let (totals, is_changed) = open.expect("it was read before it was changed");
            *is_changed = false;
            let record = Value::record(totals);
            self.write(
                "INSERT INTO totals VALUES (?1, ?2, ?3, ?4)
                 ON CONFLICT (day, queue, owner) DO UPDATE SET record = ?4",
                values![day, &*account.queue, &*account.user, record],
            )?;
        }
        let by_day = &mut self.known.totals.by_day;
        if by_day.values().map(BTreeMap::len).sum::<usize>() > MOST_OPEN {
            by_day.clear();
        }
        Ok(())
    }

    /// Records how far running jobs are in the totals.
    pub fn set_charged_until(&mut self, time: u64) -> Result<()> {
        self.set("charged_until", &time)
    }

    /// Adds or replaces a sample, and drops all of its length but so many periods before it.
    pub fn put_sample(
        &mut self,
        length: u64,
        start: u64,
        sample: &Sample,
        kept: u64,
    ) -> Result<()> {
        self.write(
            "INSERT INTO samples VALUES (?1, ?2, ?3) ON CONFLICT (length, start) DO UPDATE SET record = ?3",
            values![length, start, Value::record(sample)],
        )?;
        let sql = "DELETE FROM samples WHERE length = ?1 AND start < ?2";
        self.write(sql, values![length, start.saturating_sub(kept * length)])
    }

    /// Replaces the latest evictions.
    pub fn set_evictions(&mut self, evictions: &[Eviction]) -> Result<()> {
        self.set("evictions", &evictions)
    }
}
