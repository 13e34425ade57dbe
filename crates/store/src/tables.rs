//! Walks every row of a store, to check it or to copy it.

use crate::row::{Row, Value};
use crate::{Reader, Result};

/// Few, because a row may have a script of a megabyte.
const PAGE: usize = 256;

pub(crate) struct Table {
    pub(crate) name: &'static str,
    /// Its first columns.
    key: &'static [&'static str],
    /// The columns that have a checksum, unless they are null.
    sealed: &'static [usize],
}

/// The cluster's state: every table but `server` and `addresses`, which are about the store itself.
pub(crate) const STATE: [Table; 15] = [
    Table { name: "settings", key: &["name"], sealed: &[1] },
    Table { name: "nodes", key: &["name"], sealed: &[1] },
    Table { name: "submissions", key: &["id"], sealed: &[] },
    Table { name: "records", key: &["submission"], sealed: &[1, 2] },
    Table { name: "live", key: &["submission"], sealed: &[2, 3] },
    Table { name: "environments", key: &["id"], sealed: &[2] },
    Table { name: "attempts", key: &["job", "number"], sealed: &[2] },
    Table { name: "cancellations", key: &["last"], sealed: &[2] },
    Table { name: "acts", key: &["id"], sealed: &[2] },
    Table { name: "totals", key: &["day", "queue", "owner"], sealed: &[3] },
    Table { name: "samples", key: &["length", "start"], sealed: &[2] },
    Table { name: "events", key: &["last"], sealed: &[1] },
    Table { name: "frameworks", key: &["id"], sealed: &[1] },
    Table { name: "framework_tasks", key: &["job"], sealed: &[1] },
    Table { name: "tokens", key: &["id"], sealed: &[1] },
];

pub(crate) const ADDRESSES: Table = Table { name: "addresses", key: &["address"], sealed: &[] };

/// `?1, ?2` and so on.
pub(crate) fn placeholders(count: usize) -> String {
    (1..=count).map(|number| format!("?{number}")).collect::<Vec<_>>().join(", ")
}

impl Table {
    /// Gives `each` the rows a page at a time, having checked them.
    pub(crate) fn walk(
        &self,
        reader: &Reader,
        mut each: impl FnMut(&[Vec<Value>]) -> Result<()>,
    ) -> Result<()> {
        let (name, key) = (self.name, self.key.join(", "));
        let mut last = Vec::new();
        loop {
            let after = last.clone();
            let rest = match after.len() {
                0 => String::new(),
                width => format!("WHERE ({key}) > ({})", placeholders(width)),
            };
            let sql = format!("SELECT * FROM {name} {rest} ORDER BY {key} LIMIT {PAGE}");
            let page = reader.all(&sql, &after, |row| self.checked(row, &mut last))?;
            if page.is_empty() {
                return Ok(());
            }
            each(&page)?;
        }
    }

    fn checked(&self, row: Row, last: &mut Vec<Value<'static>>) -> Result<Vec<Value<'static>>> {
        for &column in self.sealed {
            row.optional(column, Row::sealed)?;
        }
        let values: Vec<_> = row.0.iter().map(Value::owned).collect();
        let key = &values[..self.key.len()];
        // Or a damaged key could send the walk round for ever.
        if key <= &last[..] {
            return Err(row.damaged("it is out of order"));
        }
        *last = key.to_vec();
        Ok(values)
    }
}

impl Reader {
    /// Reads the whole store, and reports the first damage. Not for use within a snapshot.
    pub fn check(&self) -> Result<()> {
        self.database.check()?;
        self.header()?;
        STATE.iter().chain([&ADDRESSES]).try_for_each(|table| table.walk(self, |_| Ok(())))
    }

    pub(crate) fn has_state(&self) -> Result<bool> {
        for Table { name, .. } in STATE {
            if self.one(&format!("SELECT * FROM {name} LIMIT 1"), &[], |_| Ok(()))?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
