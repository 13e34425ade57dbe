//! Which jobs a command is about.

use std::cmp::Reverse;
use std::fmt;

use anyhow::{Result, anyhow};
use apportion_api::{Array, Arrays, JobFilter, JobRow, State};
use itertools::Itertools;

use super::options::Options;
use super::{cluster, fields, sizing, values};
use crate::connection::{Connection, last_id};
use crate::values::own_name;

/// `7`, `7_3` or `7_[4-9]`.
#[derive(Clone, Debug)]
pub(super) struct JobName {
    pub(super) id: u64,
    pub(super) indexes: Option<Array>,
    text: String,
}

impl fmt::Display for JobName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl JobName {
    pub(super) fn read(text: &str) -> Option<Self> {
        let (id, indexes) = text.split_once('_').unwrap_or((text, "*"));
        let indexes = if indexes == "*" {
            None
        } else {
            Some(values::array(indexes.trim_matches(['[', ']']))?)
        };
        Some(Self { id: id.parse().ok()?, indexes, text: text.to_owned() })
    }

    fn includes(&self, row: &JobRow) -> bool {
        let has = |array: &Array, index: u64| {
            let distances = array.indexes.iter().filter_map(|it| {
                Some((index.checked_sub(it.start.into())?, u64::from(it.step), it.count))
            });
            distances.into_iter().any(|(distance, step, count)| {
                distance % step == 0 && distance / step < count.into()
            })
        };
        self.indexes.as_ref().is_none_or(|array| {
            row.array == Some(self.id) && row.index.is_some_and(|it| has(array, it))
        })
    }

    /// Our ids for it, of which there are none if it is unknown.
    pub(super) fn resolve(&self, connection: &mut Connection) -> Result<Vec<u64>> {
        match self.indexes {
            None => Ok(connection.rows(vec![self.id])?.iter().map(|it| it.id).collect()),
            Some(_) => {
                Ok(self.rows(connection, &JobFilter::default())?.iter().map(|it| it.id).collect())
            }
        }
    }

    fn rows(&self, connection: &mut Connection, filter: &JobFilter) -> Result<Vec<JobRow>> {
        let mut found = Vec::new();
        // Indexes rise, so nothing beyond the last need be read.
        let last = self
            .indexes
            .iter()
            .flat_map(|it| it.indexes.last())
            .map(|it| u64::from(it.start) + u64::from(it.count - 1) * u64::from(it.step))
            .next();
        connection.jobs_on_record(
            &JobFilter { id: Some(self.id), ..filter.clone() },
            |_, rows| {
                let goes_on =
                    last.is_none_or(|last| rows.last().is_none_or(|it| it.index < Some(last)));
                found.extend(rows.into_iter().filter(|it| self.includes(it)));
                Ok(goes_on)
            },
        )?;
        Ok(found)
    }
}

/// A job is chosen if it has one of each list that is not empty.
#[derive(Debug, Default)]
pub(super) struct Selection {
    pub(super) jobs: Vec<JobName>,
    pub(super) users: Vec<String>,
    /// As [`fields::STATES`] has them in full.
    pub(super) states: Vec<&'static str>,
    names: Vec<String>,
    partitions: Vec<String>,
    accounts: Vec<String>,
    qualities: Vec<String>,
    nodes: Vec<String>,
    /// In milliseconds since 1970.
    pub(super) alive_since: Option<u64>,
    pub(super) arrays: Arrays,
}

impl Selection {
    pub(super) fn read(options: &Options) -> Result<Self> {
        let list = |names: &[&str]| {
            names.iter().flat_map(|it| options.list(it)).map(str::to_owned).collect_vec()
        };
        let user = |text: String| {
            text.parse().ok().and_then(apportion_trust::peer::name_of).unwrap_or(text)
        };
        let job = |text: &str| {
            JobName::read(text.split('.').next().unwrap_or(text))
                .ok_or_else(|| anyhow!("Invalid job id: {text}"))
        };
        let mut states = Vec::new();
        for word in list(&["states", "state"]) {
            let named = fields::STATES
                .iter()
                .filter(|it| ["all", it.0, it.1].iter().any(|it| it.eq_ignore_ascii_case(&word)));
            let count = states.len();
            states.extend(named.map(|it| it.0));
            anyhow::ensure!(states.len() > count, "Invalid job state specified: {word}");
        }
        Ok(Self {
            jobs: options.list("jobs").into_iter().map(job).try_collect()?,
            users: list(&["user", "users", "uid"])
                .into_iter()
                .map(user)
                .chain(options.has("me").then(own_name))
                .collect(),
            states,
            names: list(&["name", "jobname"]),
            partitions: list(&["partition"]),
            accounts: list(&["account", "accounts"]),
            qualities: list(&["qos"]),
            nodes: sizing::node_names(options, "nodelist")?,
            ..Self::default()
        })
    }

    /// Whether it says no more than ids do.
    pub(super) fn is_plain(&self) -> bool {
        let lists = [
            &self.users,
            &self.names,
            &self.partitions,
            &self.accounts,
            &self.qualities,
            &self.nodes,
        ];
        self.states.is_empty() && lists.iter().all(|it| it.is_empty())
    }

    pub(super) fn names_tasks(&self) -> bool {
        self.jobs.iter().any(|it| it.indexes.is_some())
    }

    /// Whether it says nothing that holds for only some of an array's tasks.
    pub(super) fn takes_arrays_whole(&self) -> bool {
        self.jobs.is_empty() && self.states.is_empty() && self.nodes.is_empty()
    }

    /// Our ids for the jobs that it names, less those that are unknown.
    pub(super) fn resolve(&self, connection: &mut Connection) -> Result<Vec<u64>> {
        let (whole, tasks): (Vec<_>, Vec<_>) =
            self.jobs.iter().partition(|it| it.indexes.is_none());
        let mut ids = Vec::new();
        for names in whole.chunks(1000) {
            let rows = connection.rows(names.iter().map(|it| it.id).collect())?;
            ids.extend(rows.iter().map(|it| it.id));
        }
        for name in tasks {
            ids.extend(name.resolve(connection)?);
        }
        Ok(ids)
    }

    fn includes(&self, row: &JobRow, default_partition: &str) -> bool {
        let any = |list: &[String], test: &dyn Fn(&str) -> bool| {
            list.is_empty() || list.iter().any(|it| test(it))
        };
        any(&self.users, &|it| it == row.user)
            && any(&self.names, &|it| it == row.name)
            && any(&self.partitions, &|it| {
                fields::partition(row, default_partition).split(',').contains(it)
            })
            && any(&self.accounts, &|it| cluster::is_account(&row.queue, it))
            && any(&self.qualities, &|it| it == fields::quality(row))
            && any(&self.nodes, &|it| row.nodes.iter().any(|node| node == it))
            && (self.states.is_empty() || self.states.contains(&fields::state(row).0))
            && row
                .ended
                .zip(self.alive_since)
                .is_none_or(|(end, since)| end * 1000.0 >= since as f64)
    }

    /// A row for each job and task, in order of id.
    pub(super) fn rows(
        &self,
        connection: &mut Connection,
        default_partition: &str,
    ) -> Result<Vec<JobRow>> {
        Ok(self.pages(connection, default_partition, |rows| rows)?.into_iter().flatten().collect())
    }

    /// The same in parts, each of which `digest` is given as soon as it has come.
    pub(super) fn pages<T>(
        &self,
        connection: &mut Connection,
        default_partition: &str,
        digest: impl Fn(Vec<JobRow>) -> T,
    ) -> Result<Vec<T>> {
        let ours =
            fields::STATES.iter().filter(|it| self.states.contains(&it.0)).filter_map(|it| it.2);
        let states: Vec<State> = ours.collect();
        if states.is_empty() && !self.states.is_empty() {
            return Ok(Vec::new());
        }
        let only = |list: &[String]| list.iter().exactly_one().ok().cloned();
        let search =
            only(&self.names).and_then(|it| it.split_whitespace().next().map(str::to_owned));
        let filter = JobFilter {
            states,
            user: only(&self.users),
            search,
            alive_since_ms: self.alive_since,
            arrays: if self.names_tasks() { Arrays::Tasks } else { self.arrays },
            ..JobFilter::default()
        };
        let digest = |mut rows: Vec<JobRow>| {
            rows.retain(|it| self.includes(it, default_partition));
            digest(rows)
        };
        if self.jobs.is_empty() {
            return connection.all_jobs(&filter, digest);
        }
        let mut found = Vec::new();
        for job in &self.jobs {
            found.extend(job.rows(connection, &filter)?);
        }
        // A task may be named both by itself and with its array.
        found.sort_by_key(|it| (it.id, Reverse(last_id(it))));
        found.dedup_by(|row, before| last_id(row) <= last_id(before));
        Ok(vec![digest(found)])
    }
}
