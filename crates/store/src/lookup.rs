//! Reads of many jobs by id. They go in lots, since each query of PostgreSQL waits for a round
//! trip, and each of SQLite takes a lock.

use std::collections::BTreeMap;

use itertools::Itertools;
use roaring::RoaringBitmap;

use crate::reader::{select_submissions, submission};
use crate::records::Submission;
use crate::row::{Row, Value, values};
use crate::{Error, Reader, Result};

const LOT: usize = 128;

/// The submissions of some jobs.
#[derive(Debug, Default)]
pub struct Submissions(BTreeMap<u64, Submission>);

impl Submissions {
    /// The one that has this id, or has a task with it.
    pub fn of(&self, job: u64) -> Option<&Submission> {
        self.0.range(..=job).next_back().map(|it| it.1).filter(|it| job <= *it.tasks.end())
    }

    /// The same, of a job that must be there.
    pub fn stored(&self, job: u64) -> Result<&Submission> {
        self.of(job).ok_or(Error::Missing)
    }
}

impl Reader {
    /// Each is read once, however many of its tasks are named. Unknown jobs are left out.
    pub fn submissions_of(&self, jobs: &[u64]) -> Result<Submissions> {
        let mut found = Submissions::default();
        for lot in jobs.chunks(LOT) {
            let unread = lot.iter().copied().filter(|&it| found.of(it).is_none()).collect_vec();
            found.0.extend(self.submissions_with(&unread)?.into_iter().map(|it| (it.id, it)));
            for task in unread {
                if found.of(task).is_none() {
                    found.0.extend(self.submission(task)?.map(|it| (it.id, it)));
                }
            }
        }
        Ok(found)
    }

    /// The held tasks of a submission, as offsets from its first.
    pub fn held(&self, submission: u64) -> Result<RoaringBitmap> {
        Ok(self.held_among([submission])?.remove(&submission).unwrap_or_default())
    }

    /// The same, of each of these submissions that has ever had any, and perhaps of some between them.
    pub fn held_among(
        &self,
        submissions: impl IntoIterator<Item = u64>,
    ) -> Result<BTreeMap<u64, RoaringBitmap>> {
        let bitmap = |row: Row| {
            let tasks = RoaringBitmap::deserialize_from(row.sealed(1)?);
            Ok((row.number(0)?, tasks.map_err(|error| row.damaged(error))?))
        };
        let sql = "SELECT submission, held FROM live
                   WHERE submission BETWEEN ?1 AND ?2 AND held IS NOT NULL";
        let near = |a: (u64, u64), b: (u64, u64)| {
            if (a.1..=a.1 + LOT as u64).contains(&b.0) { Ok((a.0, b.1)) } else { Err((a, b)) }
        };
        let mut held = BTreeMap::new();
        for (first, last) in submissions.into_iter().map(|it| (it, it)).coalesce(near) {
            held.extend(self.all(sql, values![first, last], bitmap)?);
        }
        Ok(held)
    }

    fn submissions_with(&self, ids: &[u64]) -> Result<Vec<Submission>> {
        // One alone is left to the query that also finds tasks.
        if ids.len() < 2 {
            return Ok(Vec::new());
        }
        // Statements stay prepared, so they come in few lengths.
        let length = ids.len().next_power_of_two();
        let parameters = ids.iter().cycle().take(length).map(|&it| Value::from(it)).collect_vec();
        let list = (1..=length).format_with(", ", |number, put| put(&format_args!("?{number}")));
        self.all(
            &format!("{} ({list})", select_submissions!("WHERE id IN")),
            &parameters,
            submission,
        )
    }
}
