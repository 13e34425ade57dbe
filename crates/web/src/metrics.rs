//! `/metrics`, for Prometheus. No label names a user, a job or a node, and queues are bounded.

use std::collections::BTreeMap;
use std::fmt;

use apportion_api::overview::{Histogram, Overview};
use apportion_api::roster::NodeState;
use apportion_api::{Number, Request, Response, ShareRow};
use axum::http::header;
use axum::response::IntoResponse;
use itertools::Itertools;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::asker::{Asker, ask};
use crate::problem::Problem;

/// Those nearest the root come first, so that the same ones are there from one scrape to the next.
const MOST_QUEUES: usize = 200;
const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(crate) async fn metrics(mut session: Asker) -> Result<impl IntoResponse, Problem> {
    let overview = ask!(session, Request::Overview, Response::Overview(it) => *it);
    let (mut registry, mut body) = (Registry::with_prefix("apportion"), String::new());
    registry.register_collector(Box::new(Metrics(overview)));
    text::encode(&mut body, &registry).expect("a string takes every write");
    Ok(([(header::CONTENT_TYPE, MEDIA_TYPE)], body))
}

#[derive(Debug)]
struct Metrics(Overview);

type Numbers = BTreeMap<String, Number>;
type Labels = Vec<(&'static str, String)>;

struct Writer<'a>(DescriptorEncoder<'a>);

impl Writer<'_> {
    fn family(
        &mut self,
        (name, help): (&str, &str),
        kind: MetricType,
        values: impl IntoIterator<Item = (Labels, f64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        values.into_iter().try_for_each(|(labels, value)| {
            let mut metric = family.encode_family(&labels)?;
            match kind {
                MetricType::Counter => metric.encode_counter::<NoLabelSet, _, f64>(&value, None),
                _ => metric.encode_gauge(&value),
            }
        })
    }

    fn gauge(
        &mut self,
        name: &str,
        help: &str,
        values: impl IntoIterator<Item = (Labels, f64)>,
    ) -> fmt::Result {
        self.family((name, help), MetricType::Gauge, values)
    }

    fn counter(
        &mut self,
        name: &str,
        help: &str,
        values: impl IntoIterator<Item = (Labels, f64)>,
    ) -> fmt::Result {
        self.family((name, help), MetricType::Counter, values)
    }

    fn histogram(
        &mut self,
        name: &str,
        help: &str,
        Histogram { bounds, counts, sum }: &Histogram,
    ) -> fmt::Result {
        let buckets =
            bounds.iter().copied().chain([f64::INFINITY]).zip(counts.iter().copied()).collect_vec();
        let mut metric = self.0.encode_descriptor(name, help, None, MetricType::Histogram)?;
        metric.encode_histogram::<NoLabelSet>(*sum, counts.iter().sum(), &buckets, None)
    }
}

fn one(value: f64) -> [(Labels, f64); 1] {
    [(Vec::new(), value)]
}

fn by(label: &'static str, name: impl ToString, value: f64) -> (Labels, f64) {
    (vec![(label, name.to_string())], value)
}

impl Collector for Metrics {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (mut out, Overview { capacity, held, nodes, counters, .. }) =
            (Writer(encoder), &self.0);
        let amounts = |it: &Numbers| {
            it.iter().map(|(resource, amount)| by("resource", resource, amount.0)).collect_vec()
        };
        out.gauge(
            "capacity",
            "What the cluster has, in CPUs, bytes and counts.",
            amounts(capacity),
        )?;
        out.gauge("held", "What jobs hold.", amounts(held))?;
        out.gauge("running_jobs", "Jobs that run.", one(self.0.running as f64))?;
        out.gauge(
            "waiting_jobs",
            "Jobs that wait for room or for a limit.",
            one(self.0.waiting as f64),
        )?;
        let count = |state: NodeState| nodes.get(&state.to_string()).copied().unwrap_or(0) as f64;
        out.gauge(
            "nodes",
            "Nodes in each state.",
            NodeState::ALL.map(|it| by("state", it, count(it))),
        )?;
        out.gauge(
            "unused_gpus",
            "GPUs that jobs hold and do not use.",
            one(self.0.unused_gpus as f64),
        )?;
        out.gauge(
            "stopped",
            "1 while nothing can start.",
            one(f64::from(self.0.standstill.is_some())),
        )?;
        self.encode_queues(&mut out)?;
        let entered =
            counters.jobs.by_state().map(|(state, count)| by("state", state, count as f64));
        out.counter("jobs", "Jobs that have come into each state.", entered)?;
        out.counter("evictions", "Attempts that were evicted.", one(counters.evictions as f64))?;
        out.counter(
            "lost_cpu_seconds",
            "CPU time held by attempts that had to run again.",
            one(counters.lost_cpu_s),
        )?;
        out.histogram("wait_seconds", "From submission to first start.", &counters.waits)?;
        out.histogram("cycle_seconds", "The time that a cycle takes.", &counters.cycles)?;
        out.histogram("commit_seconds", "The time that a commit takes.", &counters.commits)
    }
}

impl Metrics {
    fn encode_queues(&self, out: &mut Writer) -> fmt::Result {
        let queues = queues_of(&self.0.shares);
        let each = |figure: fn(&ShareRow) -> f64| {
            queues.iter().map(move |it| by("queue", &it.path, figure(it)))
        };
        let amounts = |of: fn(&ShareRow) -> &Numbers| {
            queues.iter().flat_map(move |queue| {
                let labels = |resource: &String| {
                    vec![("queue", queue.path.clone()), ("resource", resource.clone())]
                };
                of(queue).iter().map(move |(resource, amount)| (labels(resource), amount.0))
            })
        };
        out.gauge(
            "queue_held",
            "What a queue holds. Users outside any queue are together in /.",
            amounts(|it| &it.held),
        )?;
        out.gauge("queue_due", "What it is due.", amounts(|it| &it.due))?;
        out.gauge(
            "queue_usage",
            "Its faded holdings over faded capacity, from 0 to 1.",
            each(|it| it.usage),
        )?;
        out.gauge("queue_running_jobs", "Its jobs that run.", each(|it| it.running.into()))?;
        out.gauge("queue_waiting_jobs", "Its jobs that wait.", each(|it| it.waiting as f64))
    }
}

fn queues_of(shares: &[ShareRow]) -> Vec<ShareRow> {
    let depth = |row: &&ShareRow| row.path.matches('/').count();
    let queues =
        shares.iter().filter(|it| it.kind == "queue").sorted_by_key(depth).take(MOST_QUEUES);
    let loose = shares.iter().filter(|it| it.kind == "user" && depth(it) == 0).cloned().reduce(
        |mut sum, user| {
            for (sums, more) in [(&mut sum.held, user.held), (&mut sum.due, user.due)] {
                more.into_iter()
                    .for_each(|(resource, amount)| sums.entry(resource).or_default().0 += amount.0);
            }
            let (running, waiting) = (sum.running + user.running, sum.waiting + user.waiting);
            ShareRow { running, waiting, usage: (sum.usage + user.usage).min(1.0), ..sum }
        },
    );
    loose
        .map(|it| ShareRow { path: "/".to_owned(), ..it })
        .into_iter()
        .chain(queues.cloned())
        .collect()
}
