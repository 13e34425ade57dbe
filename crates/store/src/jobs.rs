//! Writes of jobs and their attempts. They seldom read, since on PostgreSQL a read waits for a
//! round trip and a write does not.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use roaring::RoaringBitmap;
use sha2::{Digest, Sha256};

use crate::history::OpenTotals;
use crate::reader::numbered;
use crate::records::{Attempt, Cancellation, Command, Job, Secrets, Submission, Verdict};
use crate::row::{Row, Value, values};
use crate::search::Entry;
use crate::{Error, Result, Store};

/// How many neighbouring jobs are asked about at once.
const BLOCK: u64 = 1024;
/// What is known is forgotten beyond this, so that ended jobs take no memory.
const MOST_BLOCKS: usize = 4096;

/// What the one writer need not ask the database again.
#[derive(Default)]
pub(crate) struct Known {
    next_id: Option<u64>,
    /// The environment that was stored last, and its digest, until any submission ends.
    environment: Option<(Vec<u8>, [u8; 32])>,
    /// By block, the offsets of the jobs that have ever started.
    started: BTreeMap<u64, RoaringBitmap>,
    /// By array, how many tasks have yet to end.
    unfinished: BTreeMap<u64, u64>,
    pub(crate) totals: OpenTotals,
}

impl Store {
    /// Stores a job or an array, under the next id.
    pub fn add(
        &mut self,
        uid: u32,
        key: &[u8],
        job: Job,
        command: &Command,
        secrets: &Secrets,
    ) -> Result<Submission> {
        self.change(|store| {
            let id = store.known.next_id.map_or_else(|| store.next_id(), Ok)?;
            let submission = numbered(id, uid, job);
            let last = *submission.tasks.end();
            store.known.next_id = Some(last + 1);
            let Entry { owner, queue, public, private } = Entry::of(&submission.job);
            store.write(
                "INSERT INTO submissions
                     (id, last, uid, key, owner, queue, public_words, private_words)
                 VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)",
                values![id, last, uid, key, owner, queue, &*public, &*private],
            )?;
            let sql = "INSERT INTO records VALUES (?1, ?2, ?3)";
            store
                .write(sql, values![id, Value::record(&submission.job), Value::record(command)])?;
            let digest = store.put_environment(id, &secrets.environment)?;
            store.write(
                "INSERT INTO live
                 VALUES (?1, (SELECT id FROM environments WHERE digest = ?2), NULL, ?3)",
                values![id, &digest[..], secrets.script.clone().map(Value::sealed)],
            )?;
            Ok(submission)
        })
    }

    fn put_environment(&mut self, submission: u64, entries: &[u8]) -> Result<[u8; 32]> {
        if let Some((_, digest)) = self.known.environment.as_ref().filter(|it| it.0 == entries) {
            return Ok(*digest);
        }
        let digest: [u8; 32] = Sha256::digest(entries).into();
        self.write(
            "INSERT INTO environments VALUES (?1, ?2, ?3) ON CONFLICT (digest) DO NOTHING",
            values![submission, &digest[..], Value::sealed(entries.to_vec())],
        )?;
        self.known.environment = Some((entries.to_vec(), digest));
        Ok(digest)
    }

    /// Replaces what a submission asks for.
    pub fn update(&mut self, submission: &Submission) -> Result<()> {
        let Entry { owner, queue, public, private } = Entry::of(&submission.job);
        self.write(
            "UPDATE submissions SET owner = ?2, queue = ?3, public_words = ?4, private_words = ?5
             WHERE id = ?1",
            values![submission.id, owner, queue, &*public, &*private],
        )?;
        let sql = "UPDATE records SET job = ?2 WHERE submission = ?1";
        self.write(sql, values![submission.id, Value::record(&submission.job)])
    }

    /// Replaces what it runs.
    pub fn set_command(&mut self, submission: u64, command: &Command) -> Result<()> {
        let sql = "UPDATE records SET command = ?2 WHERE submission = ?1";
        self.write(sql, values![submission, Value::record(command)])
    }

    /// Replaces the set of a submission's held tasks.
    pub fn set_held(&mut self, submission: u64, tasks: &RoaringBitmap) -> Result<()> {
        let mut bytes = Vec::new();
        tasks.serialize_into(&mut bytes)?;
        let sql = "UPDATE live SET held = ?2 WHERE submission = ?1";
        self.write(sql, values![submission, Value::sealed(bytes)])
    }

    /// Records that a job has started, and returns the number of the attempt.
    pub fn start_attempt(&mut self, submission: u64, job: u64, attempt: &Attempt) -> Result<u32> {
        self.change(|store| {
            let number = store.take_attempt_number(job)?;
            let sql = "INSERT INTO attempts VALUES (?1, ?2, ?3)";
            store.write(sql, values![job, number, Value::record(attempt)])?;
            let sql = "UPDATE submissions SET running = running + 1 WHERE id = ?1";
            store.write(sql, values![submission])?;
            Ok(number)
        })
    }

    fn take_attempt_number(&mut self, job: u64) -> Result<u32> {
        let offset = |job: u64| (job % BLOCK) as u32;
        let first = job - job % BLOCK;
        if !self.known.started.contains_key(&first) {
            if self.known.started.len() >= MOST_BLOCKS {
                self.known.started.clear();
            }
            let sql = "SELECT job FROM attempts WHERE job >= ?1 AND job < ?2 AND number = 1";
            let jobs = self.all(sql, values![first, first + BLOCK], |row| row.number(0))?;
            self.known.started.insert(first, jobs.into_iter().map(offset).collect());
        }
        if self.known.started.entry(first).or_default().insert(offset(job)) {
            return Ok(1);
        }
        let sql = "SELECT count(*) + 1 FROM attempts WHERE job = ?1";
        self.one(sql, values![job], |row| row.number(0))?.ok_or(Error::Missing)
    }

    /// Records that an attempt has been told to stop, or has ended.
    pub fn update_attempt(
        &mut self,
        submission: u64,
        job: u64,
        number: u32,
        attempt: &Attempt,
    ) -> Result<()> {
        self.change(|store| {
            let sql = "UPDATE attempts SET record = ?3 WHERE job = ?1 AND number = ?2";
            store.write(sql, values![job, number, Value::record(attempt)])?;
            match &attempt.end {
                Some(end) => store.count(submission, job..=job, end.ending.verdict(), 1, end.at),
                None => Ok(()),
            }
        })
    }

    /// Records that jobs which were not running are cancelled.
    pub fn cancel(
        &mut self,
        submission: u64,
        jobs: RangeInclusive<u64>,
        record: &Cancellation,
    ) -> Result<()> {
        self.change(|store| {
            let sql = "INSERT INTO cancellations VALUES (?1, ?2, ?3)";
            store.write(sql, values![*jobs.end(), *jobs.start(), Value::record(record)])?;
            store.count(submission, jobs, Verdict::Cancelled, 0, record.at)
        })
    }

    fn count(
        &mut self,
        submission: u64,
        jobs: RangeInclusive<u64>,
        verdict: Verdict,
        were_running: u64,
        at: u64,
    ) -> Result<()> {
        let count = jobs.end() - jobs.start() + 1;
        // Only a job that is not an array has its submission's id.
        let is_last = verdict != Verdict::Requeued
            && (*jobs.start() == submission || self.finish_tasks(submission, count)? == 0);
        let [succeeded, failed, cancelled] =
            [Verdict::Succeeded, Verdict::Failed, Verdict::Cancelled]
                .map(|counted| if counted == verdict { count } else { 0 });
        self.write(
            "UPDATE submissions SET running = running - ?2, succeeded = succeeded + ?3,
                 failed = failed + ?4, cancelled = cancelled + ?5, ended = ?6 WHERE id = ?1",
            values![submission, were_running, succeeded, failed, cancelled, is_last.then_some(at)],
        )?;
        if is_last { self.erase_secrets(submission) } else { Ok(()) }
    }

    /// Returns how many of the array's tasks are left.
    fn finish_tasks(&mut self, array: u64, count: u64) -> Result<u64> {
        let sql = "SELECT id, last - id - succeeded - failed - cancelled FROM submissions
                   WHERE id = ?1";
        let before = match self.known.unfinished.get(&array) {
            Some(known) => *known,
            None => {
                self.one(sql, values![array], |row: Row| row.number(1))?.ok_or(Error::Missing)?
            }
        };
        let left = before.saturating_sub(count);
        self.known.unfinished.insert(array, left);
        Ok(left)
    }

    fn erase_secrets(&mut self, submission: u64) -> Result<()> {
        self.known.unfinished.remove(&submission);
        self.known.environment = None;
        self.needs_scrub = true;
        self.write(
            "DELETE FROM environments
             WHERE id = (SELECT environment FROM live WHERE submission = ?1)
               AND (SELECT submission FROM live
                    WHERE environment = environments.id AND submission <> ?1 LIMIT 1) IS NULL",
            values![submission],
        )?;
        self.write("DELETE FROM live WHERE submission = ?1", values![submission])
    }
}
