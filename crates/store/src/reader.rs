//! Queries.

use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

use crate::database::{Access, Database, Transaction};
use crate::records::{
    Act, Amendments, Command, Counts, Course, Invitation, Job, Node, Restoration, Secrets,
    Submission, Token, Usage,
};
use crate::row::{Row, Value, values};
use crate::{Error, Location, Result};

/// A connection that only reads. If it breaks, the next query or snapshot makes another.
#[derive(Debug)]
pub struct Reader {
    pub(crate) database: Box<dyn Database>,
}

/// A record that is missing is then reported, where an inner join would hide its job.
macro_rules! select_submissions {
    ($rest:literal) => {
        concat!(
            "SELECT id, last, uid, job, running, succeeded, failed, cancelled
             FROM submissions LEFT JOIN records ON records.submission = id ",
            $rest
        )
    };
}
pub(crate) use select_submissions;

pub(crate) fn submission(row: Row) -> Result<Submission> {
    let (id, last) = (row.number(0)?, row.number(1)?);
    let counts = Counts {
        running: row.number(4)?,
        succeeded: row.number(5)?,
        failed: row.number(6)?,
        cancelled: row.number(7)?,
    };
    Ok(Submission { counts, ..Submission::new(id, last, row.number(2)?, row.record(3)?) })
}

/// A job or an array with this id.
pub(crate) fn numbered(id: u64, uid: u32, job: Job) -> Submission {
    let last = id + job.indexes.iter().map(|&(_, count, _)| u64::from(count)).sum::<u64>();
    Submission::new(id, last, uid, job)
}

impl Reader {
    /// Opens a store, whether or not a server has it. A file must have been a store before.
    pub fn open(location: &Location) -> Result<Self> {
        let reader = Self::connect(location, Access::Read)?;
        if !reader.has_tables()? {
            if let Location::File(_) = location {
                return Err(Error::Empty(location.to_string()));
            }
            // A standby may get here before the first leader has made them.
            reader.make_tables()?;
        }
        Ok(reader)
    }

    pub(crate) fn connect(location: &Location, access: Access) -> Result<Self> {
        Ok(Self { database: location.connect(access)? })
    }

    /// Runs queries that all see the store as it was at one moment.
    pub fn snapshot<T>(&self, queries: impl FnOnce(&Self) -> T) -> Result<T> {
        self.database.begin(Transaction::Snapshot)?;
        let answer = queries(self);
        self.database.rollback();
        Ok(answer)
    }

    pub(crate) fn all<T>(
        &self,
        sql: &str,
        parameters: &[Value],
        mut read: impl FnMut(Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut answers = Vec::new();
        self.database.query(sql, parameters, &mut |row| {
            answers.push(read(row).map_err(|error| self.name_table(sql, error))?);
            Ok(())
        })?;
        Ok(answers)
    }

    /// Adds to a report of a damaged row the table whose key it gives.
    pub(crate) fn name_table(&self, sql: &str, error: Error) -> Error {
        let Error::Damaged(row) = error else { return error };
        self.database.preserve();
        let table = sql.split_whitespace().skip_while(|word| *word != "FROM").nth(1);
        Error::Damaged(format!("table {}, {row}", table.unwrap_or("server")))
    }

    pub(crate) fn one<T>(
        &self,
        sql: &str,
        parameters: &[Value],
        read: impl FnMut(Row) -> Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.all(sql, parameters, read)?.pop())
    }

    /// The submission that has this id, or has a task with it.
    pub fn submission(&self, id: u64) -> Result<Option<Submission>> {
        let sql = select_submissions!("WHERE id <= ?1 ORDER BY id DESC LIMIT 1");
        Ok(self.one(sql, values![id], submission)?.filter(|it| id <= *it.tasks.end()))
    }

    /// The same, of a job that must be there.
    pub fn stored(&self, id: u64) -> Result<Submission> {
        self.submission(id)?.ok_or(Error::Missing)
    }

    /// Up to `most` submissions with jobs at or after `from`, in order. Unless `ended`, only those
    /// that have not ended.
    pub fn submissions(&self, from: u64, ended: bool, most: u32) -> Result<Vec<Submission>> {
        let start = self.submission(from)?.map_or(from, |submission| submission.id);
        let sql = if ended {
            select_submissions!("WHERE id >= ?1 ORDER BY id LIMIT ?2")
        } else {
            select_submissions!(
                "JOIN live ON live.submission = id
                 WHERE live.submission >= ?1 ORDER BY live.submission LIMIT ?2"
            )
        };
        self.all(sql, values![start, most], submission)
    }

    /// The submission that this user made with this key.
    pub fn submitted_with(&self, uid: u32, key: &[u8]) -> Result<Option<u64>> {
        let sql = "SELECT id FROM submissions WHERE uid = ?1 AND key = ?2";
        self.one(sql, values![uid, key], |row| row.number(0))
    }

    /// What a submission runs.
    pub fn command(&self, submission: u64) -> Result<Command> {
        let sql = "SELECT submission, command FROM records WHERE submission = ?1";
        self.one(sql, values![submission], |row| row.record(1))?.ok_or(Error::Missing)
    }

    /// The environment and script of a submission that has not ended.
    pub fn secrets(&self, submission: u64) -> Result<Secrets> {
        let sql =
            "SELECT submission, entries, script FROM live JOIN environments ON id = environment
                   WHERE submission = ?1";
        let secrets = |row: Row| {
            let script = row.optional(2, Row::sealed)?.map(Vec::from);
            Ok(Secrets { environment: row.sealed(1)?.into(), script })
        };
        self.one(sql, values![submission], secrets)?.ok_or(Error::Missing)
    }

    /// What has happened to these jobs.
    pub fn course(&self, jobs: RangeInclusive<u64>) -> Result<Course> {
        let bounds = values![*jobs.start(), *jobs.end()];
        let mut course = Course::default();
        let sql =
            "SELECT job, record FROM attempts WHERE job BETWEEN ?1 AND ?2 ORDER BY job, number";
        self.all(sql, bounds, |row| {
            course.attempts.entry(row.number(0)?).or_default().push(row.record(1)?);
            Ok(())
        })?;
        // The ranges do not overlap, so only the first to end at or after these can reach back.
        let sql = "SELECT last, first, record FROM cancellations
                   WHERE last >= ?1 AND first <= ?2
                     AND last <= coalesce((SELECT min(last) FROM cancellations WHERE last >= ?2), ?2)
                   ORDER BY last";
        let cancellation = |row: Row| Ok((row.number(1)?..=row.number(0)?, row.record(2)?));
        course.cancellations = self.all(sql, bounds, cancellation)?;
        Ok(course)
    }

    /// Every node that has ever joined.
    pub fn nodes(&self) -> Result<Vec<Node>> {
        self.all("SELECT name, record FROM nodes ORDER BY name", &[], |row| row.record(1))
    }

    /// The text of the policy in force; empty if none was ever applied.
    pub fn policy(&self) -> Result<String> {
        Ok(self.setting("policy")?.unwrap_or_default())
    }

    /// What commands have added to it.
    pub fn amendments(&self) -> Result<Amendments> {
        Ok(self.setting("amendments")?.unwrap_or_default())
    }

    /// Up to `most` of the latest things that administrators did before the one with this number,
    /// with their own numbers, oldest first.
    pub fn acts(&self, before: u64, most: u32) -> Result<Vec<(u64, Act)>> {
        let sql = "SELECT id, record FROM acts WHERE id < ?1 ORDER BY id DESC LIMIT ?2";
        let mut acts =
            self.all(sql, values![before, most], |row| Ok((row.number(0)?, row.record(1)?)))?;
        acts.reverse();
        Ok(acts)
    }

    /// What was done for the request with this key.
    pub fn act_with(&self, key: &[u8]) -> Result<Option<Act>> {
        self.one("SELECT id, record FROM acts WHERE key = ?1", values![key], |row| row.record(1))
    }

    /// A job or an array as it would be stored next.
    pub fn as_next(&self, uid: u32, job: Job) -> Result<Submission> {
        Ok(numbered(self.next_id()?, uid, job))
    }

    pub(crate) fn next_id(&self) -> Result<u64> {
        let sql =
            "SELECT first_id, coalesce((SELECT last FROM submissions ORDER BY id DESC LIMIT 1), 0)
                   FROM server";
        let next = |row: Row| Ok(u64::max(row.number(0)?, row.number::<u64>(1)? + 1));
        self.one(sql, &[], next)?.ok_or(Error::Missing)
    }

    /// Whether any of these jobs has ever started.
    pub fn any_started(&self, jobs: RangeInclusive<u64>) -> Result<bool> {
        let sql = "SELECT job FROM attempts WHERE job BETWEEN ?1 AND ?2 LIMIT 1";
        Ok(self.one(sql, values![*jobs.start(), *jobs.end()], |_| Ok(()))?.is_some())
    }

    /// Whether cycles are paused.
    pub fn paused(&self) -> Result<bool> {
        Ok(self.setting("paused")?.unwrap_or_default())
    }

    /// The private key that signs the cluster's certificates, once one has been made.
    pub fn authority(&self) -> Result<Option<ByteBuf>> {
        self.setting("authority")
    }

    /// The invitations that have not been cleared away.
    pub fn invitations(&self) -> Result<Vec<Invitation>> {
        Ok(self.setting("invitations")?.unwrap_or_default())
    }

    /// Every token that has not been revoked.
    pub fn tokens(&self) -> Result<Vec<Token>> {
        self.all("SELECT id, record FROM tokens ORDER BY id", &[], |row| row.record(1))
    }

    /// Present from a restore until the state has been squared with the nodes.
    pub fn restoration(&self) -> Result<Option<Restoration>> {
        Ok(self.setting("restoration")?.flatten())
    }

    /// History, as it was last saved.
    pub fn usage(&self) -> Result<Option<Usage>> {
        self.setting("usage")
    }

    pub(crate) fn setting<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.one("SELECT name, value FROM settings WHERE name = ?1", values![name], |row| {
            row.record(1)
        })
    }
}
