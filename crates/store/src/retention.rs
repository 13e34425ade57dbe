//! Forgets ended jobs, old events and old acts, a little in each call so that no batch is long.

use std::ops::RangeInclusive;

use crate::row::values;
use crate::{Reader, Result, Store};

/// How many jobs' attempts, or how many events, one call removes.
const PORTION: u64 = 2000;

impl Reader {
    /// How many jobs those submissions have that have ended.
    pub fn count_ended(&self) -> Result<u64> {
        let sql =
            "SELECT CAST(coalesce(sum(CASE WHEN last = id THEN 1 ELSE last - id END), 0) AS BIGINT)
                   FROM submissions WHERE ended IS NOT NULL";
        Ok(self.one(sql, &[], |row| row.number(0))?.unwrap_or(0))
    }

    /// A time before which no submission ended that has one of the latest `count` jobs.
    pub fn end_of_latest(&self, count: u64) -> Result<u64> {
        let sql =
            "SELECT id, last, ended FROM submissions WHERE ended IS NOT NULL ORDER BY ended DESC";
        let (mut later, mut time) = (0, u64::MAX);
        self.all(sql, &[], |row| {
            if later < count {
                later += (row.number::<u64>(1)? - row.number::<u64>(0)?).max(1);
                time = row.number(2)?;
            }
            Ok(())
        })?;
        Ok(time)
    }

    /// The ids, with their tasks', of up to `most` submissions from `from` on that ended before a time.
    pub fn ended_before(
        &self,
        time: u64,
        from: u64,
        most: u32,
    ) -> Result<Vec<RangeInclusive<u64>>> {
        let sql =
            "SELECT id, last FROM submissions WHERE id >= ?1 AND ended < ?2 ORDER BY id LIMIT ?3";
        self.all(sql, values![from, time, most], |row| Ok(row.number(0)?..=row.number(1)?))
    }

    /// The ids of forgotten jobs whose attempts have yet to be cleared away.
    fn remnants(&self) -> Result<Vec<(u64, u64)>> {
        Ok(self.setting("remnants")?.unwrap_or_default())
    }

    /// Whether [`Store::clear_away`] has anything to do.
    pub fn has_clutter(&self, kept_events: u64, kept_acts: u64) -> Result<bool> {
        let sql = "SELECT last FROM events WHERE last < (SELECT max(last) FROM events) - ?1
                   UNION ALL SELECT id FROM acts WHERE id <= (SELECT max(id) FROM acts) - ?2 LIMIT 1";
        let has_surplus = self.one(sql, values![kept_events, kept_acts], |_| Ok(()))?.is_some();
        Ok(has_surplus || !self.remnants()?.is_empty())
    }
}

impl Store {
    /// Removes submissions that have ended. Their ids are never given out again.
    pub fn forget(&mut self, submissions: &[RangeInclusive<u64>]) -> Result<()> {
        let mut remnants = self.remnants()?;
        self.write("UPDATE server SET first_id = ?1", values![self.next_id()?])?;
        for ids in submissions {
            self.write("DELETE FROM submissions WHERE id = ?1", values![*ids.start()])?;
            self.write("DELETE FROM records WHERE submission = ?1", values![*ids.start()])?;
            match remnants.last_mut().filter(|last| last.1 + 1 == *ids.start()) {
                Some(last) => last.1 = *ids.end(),
                None => remnants.push((*ids.start(), *ids.end())),
            }
        }
        self.set("remnants", &remnants)
    }

    /// Removes some of what forgotten jobs have left, and of the events and acts beyond so many.
    pub fn clear_away(&mut self, kept_events: u64, kept_acts: u64) -> Result<()> {
        let (mut remnants, mut left) = (self.remnants()?, PORTION);
        while let Some((first, last)) = remnants.pop_if(|_| left > 0) {
            let end = last.min(first + left - 1);
            self.write("DELETE FROM attempts WHERE job BETWEEN ?1 AND ?2", values![first, end])?;
            self.write(
                "DELETE FROM cancellations WHERE last BETWEEN ?1 AND ?2",
                values![first, end],
            )?;
            left -= end - first + 1;
            remnants.extend((end < last).then_some((end + 1, last)));
        }
        self.set("remnants", &remnants)?;
        self.write(
            "DELETE FROM events WHERE last < (SELECT max(last) FROM events) - ?1
               AND last < (SELECT min(last) FROM events) + ?2",
            values![kept_events, PORTION],
        )?;
        self.write(
            "DELETE FROM acts WHERE id <= (SELECT max(id) FROM acts) - ?1",
            values![kept_acts],
        )
    }
}
