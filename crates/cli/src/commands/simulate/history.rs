//! `--history`: the server's own jobs as a log.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use apportion_api::{Arrays, JobFilter, JobRow};
use apportion_engine::{MILLICPUS_PER_CPU, NodeSpec};
use apportion_front::time;
use apportion_notation::document::Document;
use apportion_notation::policy::{self, Orders};
use apportion_sim::{Log, LoggedJob, Scenario};

use crate::connection::Connection;

pub(super) const POLICY: &str = "the policy in force";

pub(super) fn read(
    mut connection: Connection,
    since: Option<Duration>,
    nodes: Option<Vec<NodeSpec>>,
    orders: Orders,
) -> Result<Scenario> {
    let (text, present) = connection.policy()?;
    let mut log = Log::history();
    let (earliest, mut first) = (since.map_or(0.0, |it| time::now() - it.as_secs_f64()), None);
    if since.is_some() {
        let newest =
            JobFilter { arrays: Arrays::Whole, newest_first: true, ..JobFilter::default() };
        connection.jobs(&newest, |_, rows| {
            first = rows
                .iter()
                .take_while(|it| it.submitted >= earliest)
                .last()
                .map(|it| it.id)
                .or(first);
            Ok(rows.iter().all(|it| it.submitted >= earliest))
        })?;
        ensure!(first.is_some(), "no job was submitted in that time");
    }
    connection.jobs_from(&JobFilter::default(), first, |_, rows| {
        for row in &rows {
            match (row.started, row.ended) {
                (_, None) => log.skip("it has not ended", row.id),
                (None, _) => log.skip("it never started", row.id),
                (Some(start), Some(end)) => {
                    log.add(&logged(row, start, end)).map_err(|it| anyhow!(it))?
                }
            }
        }
        Ok(true)
    })?;
    let mut scenario = log.into_scenario(nodes.or(Some(present).filter(|it| !it.is_empty())))?;
    let document = Document { name: POLICY.to_owned(), text };
    scenario.policy = policy::read(&document, &scenario.capacity(), orders)?;
    Ok(scenario)
}

fn logged(row: &JobRow, start: f64, end: f64) -> LoggedJob<'_> {
    let (span, nodes) = (
        |seconds: f64| Duration::from_millis((seconds * 1000.0).round() as u64),
        u64::from(row.node_count),
    );
    LoggedJob {
        line: row.id,
        submit: Some(span(row.submitted)),
        start: Some(span(start)),
        runtime: Some(span(end - start).max(Duration::from_millis(1))),
        time_limit: row.time_limit_s.map(|limit| span(limit.0)),
        millicpus: (row.cpus.0 * MILLICPUS_PER_CPU as f64).round() as u64 * nodes,
        memory: row.memory.map(|each| each.saturating_mul(nodes)),
        gpus: row.gpus * nodes,
        nodes,
        user: Some(&row.user),
        group: row.group.as_deref(),
        queue: Some(&*row.queue).filter(|queue| !queue.is_empty()),
        class: row.class.as_deref(),
        qos: row.qos.as_deref(),
        app: Some(&row.app),
    }
}
