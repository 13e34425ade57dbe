//! Events, numbered without gaps in the order in which they were committed.

use crate::records::Event;
use crate::row::{Value, values};
use crate::{Reader, Result, Store};

const MOST_IN_A_ROW: usize = 200;
const ROWS_READ: u32 = 20;

impl Reader {
    /// The number of the latest event, or 0.
    pub fn last_event(&self) -> Result<u64> {
        let sql = "SELECT last FROM events ORDER BY last DESC LIMIT 1";
        Ok(self.one(sql, &[], |row| row.number(0))?.unwrap_or(0))
    }

    /// Some of the events that follow the one with this number. `None` if the next is no longer
    /// kept, or there has never been such an event.
    pub fn events_after(&self, number: u64) -> Result<Option<Vec<Event>>> {
        let sql = "SELECT last, record FROM events WHERE last > ?1 ORDER BY last LIMIT ?2";
        let runs: Vec<(u64, Vec<Event>)> =
            self.all(sql, values![number, ROWS_READ], |row| Ok((row.number(0)?, row.record(1)?)))?;
        let seen = match runs.first() {
            Some((last, events)) => (number + events.len() as u64).checked_sub(*last),
            None => (number == self.last_event()?).then_some(0),
        };
        Ok(seen.map(|seen| runs.into_iter().flat_map(|run| run.1).skip(seen as usize).collect()))
    }
}

impl Store {
    /// Adds events, under the next numbers.
    pub fn add_events(&mut self, events: &[Event]) -> Result<()> {
        let sql =
            "INSERT INTO events VALUES (coalesce((SELECT max(last) FROM events), 0) + ?1, ?2)";
        events
            .chunks(MOST_IN_A_ROW)
            .try_for_each(|run| self.write(sql, values![run.len() as u64, Value::record(&run)]))
    }
}
