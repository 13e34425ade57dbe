//! Finds submissions by their owner, queue, state and words, a stretch of ids at a time.
//!
//! No index serves this, since each would slow every submission, and none could find part of a name.

use crate::reader::{select_submissions, submission};
use crate::records::{Job, Submission};
use crate::row::{Row, Value, values};
use crate::{Reader, Result};

/// How many ids one query looks at.
const STRETCH: u64 = 20_000;

/// Where a job is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is the state of its name")]
pub enum Stage {
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

/// What to look for.
#[derive(Clone, Debug, Default)]
pub struct Search<'a> {
    /// Some job of it is in one of these. With none, any will do.
    pub stages: Vec<Stage>,
    /// It had not ended by this time.
    pub alive_since: Option<u64>,
    /// It has this id.
    pub only: Option<u64>,
    /// It is charged to this user.
    pub user: Option<&'a str>,
    /// It is in this queue, or one beneath it.
    pub queue: Option<&'a str>,
    /// Each of these words is part of its name, app, user or queue, in either case.
    pub words: Vec<&'a str>,
    /// A program's name stands in for a job's only in this uid's jobs; with none, in everyone's.
    pub only_programs_of: Option<u32>,
    /// Go from high ids to low.
    pub newest_first: bool,
}

/// What a job is found by.
pub(crate) struct Entry<'a> {
    pub(crate) owner: &'a str,
    pub(crate) queue: &'a str,
    pub(crate) public: String,
    pub(crate) private: String,
}

impl<'a> Entry<'a> {
    pub(crate) fn of(job: &'a Job) -> Self {
        let name = job.name.as_deref();
        let public = [name.unwrap_or_default(), &job.app, &job.user, &job.queue].join(" ");
        let private = if name.is_some() { String::new() } else { job.program.to_lowercase() };
        Self { owner: &job.user, queue: &job.queue, public: public.to_lowercase(), private }
    }
}

impl Stage {
    fn condition(self) -> &'static str {
        match self {
            Self::Pending => {
                "running + succeeded + failed + cancelled
                 < CASE WHEN last = id THEN 1 ELSE last - id END"
            }
            Self::Running => "running > 0",
            Self::Succeeded => "succeeded > 0",
            Self::Failed => "failed > 0",
            Self::Cancelled => "cancelled > 0",
        }
    }
}

impl<'a> Search<'a> {
    fn is_of_live(&self) -> bool {
        !self.stages.is_empty()
            && self.stages.iter().all(|it| matches!(it, Stage::Pending | Stage::Running))
    }

    /// Conditions that each start with `AND`. Their values are added to `parameters`.
    fn conditions(&self, parameters: &mut Vec<Value<'a>>) -> String {
        let mut bind = |value: Value<'a>| {
            parameters.push(value);
            format!("?{}", parameters.len())
        };
        let mut conditions = Vec::new();
        if !self.stages.is_empty() {
            let any: Vec<_> = self.stages.iter().map(|it| it.condition()).collect();
            conditions.push(any.join(" OR "));
        }
        conditions.extend(self.user.map(|user| format!("owner = {}", bind(user.into()))));
        conditions.extend(
            self.alive_since.map(|it| format!("ended IS NULL OR ended >= {}", bind(it.into()))),
        );
        if let Some(queue) = self.queue {
            let [same, from, to] =
                ["", "/", "0"].map(|end| bind(Value::Text(format!("{queue}{end}").into())));
            conditions.push(format!("queue = {same} OR (queue >= {from} AND queue < {to})"));
        }
        for word in &self.words {
            let literal =
                word.to_lowercase().replace('!', "!!").replace('%', "!%").replace('_', "!_");
            let like =
                format!("LIKE {} ESCAPE '!'", bind(Value::Text(format!("%{literal}%").into())));
            let own = self.only_programs_of.map(|uid| format!("uid = {} AND ", bind(uid.into())));
            conditions.push(format!(
                "public_words {like} OR ({}private_words {like})",
                own.unwrap_or_default()
            ));
        }
        conditions.iter().map(|it| format!(" AND ({it})")).collect()
    }
}

impl Reader {
    /// Hands `each` up to `most` submissions with jobs at or beyond `from`, and returns where to go on
    /// from if there may be more. It looks only so far, and may find none though more follow.
    pub fn search(
        &self,
        search: &Search,
        from: u64,
        most: u32,
        mut each: impl FnMut(Submission) -> Result<()>,
    ) -> Result<Option<u64>> {
        let (table, id) =
            if search.is_of_live() { ("live", "live.submission") } else { ("submissions", "id") };
        let (side, order) = if search.newest_first { ("<=", "DESC") } else { (">=", "ASC") };
        let start = self.submission(from)?.map_or(from, |it| it.id);
        let sql =
            format!("SELECT {id} FROM {table} WHERE {id} {side} ?1 ORDER BY {id} {order} LIMIT 1");
        let Some(nearest) = self.one(&sql, values![start], |row: Row| row.number::<u64>(0))? else {
            return Ok(None);
        };
        let (low, high) = match search.only {
            Some(id) => (id, id),
            None if search.newest_first => {
                // A stretch that began within an array would pass over its later tasks.
                let low = nearest.saturating_sub(STRETCH);
                (self.submission(low)?.map_or(low, |it| it.id), nearest)
            }
            None => (nearest, nearest.max(from) + STRETCH),
        };
        let select = match search.is_of_live() {
            true => select_submissions!("JOIN live ON live.submission = id"),
            false => select_submissions!(""),
        };
        let mut parameters = values![low, high, most].to_vec();
        let conditions = search.conditions(&mut parameters);
        let sql = format!(
            "{select} WHERE {id} BETWEEN ?1 AND ?2{conditions} ORDER BY {id} {order} LIMIT ?3"
        );
        let (mut count, mut last) = (0, 0..=0);
        self.database.query(&sql, &parameters, &mut |row| {
            let found = submission(row).map_err(|error| self.name_table(&sql, error))?;
            (count, last) = (count + 1, found.id..=*found.tasks.end());
            each(found)
        })?;
        let is_full = count == most;
        Ok(match search.newest_first {
            true => if is_full { *last.start() } else { low }.checked_sub(1),
            false => Some(if is_full { *last.end() } else { high.max(*last.end()) } + 1),
        })
    }
}
