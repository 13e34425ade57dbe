//! The cluster at a glance, and over time. Amounts are CPUs, bytes and counts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::view::{Number, Progress, ShareRow};

/// The cluster at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Overview {
    /// When, in seconds since 1970.
    pub at: f64,
    /// What the cluster has.
    pub capacity: BTreeMap<String, Number>,
    /// What jobs hold of it.
    pub held: BTreeMap<String, Number>,
    /// Jobs that run.
    pub running: u64,
    /// Jobs that wait for room or for a limit.
    pub waiting: u64,
    /// The share tree, each member before its children.
    pub shares: Vec<ShareRow>,
    /// How many nodes are in each state.
    pub nodes: BTreeMap<String, u64>,
    /// GPUs that jobs hold and do not use.
    pub unused_gpus: u64,
    /// Why nothing starts, if that is so.
    pub standstill: Option<String>,
    /// The mean wait of the jobs that first started on the server's present day.
    pub mean_wait_s: Option<f64>,
    /// The longest.
    pub max_wait_s: Option<f64>,
    /// The latest evictions for share, newest first.
    pub evictions: Vec<EvictionRow>,
    /// Counts since this server began to lead.
    pub counters: Counters,
}

/// A job that was told to make way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EvictionRow {
    /// When, in seconds since 1970.
    pub at: f64,
    /// The job.
    pub job: u64,
    /// Its user.
    pub user: String,
    /// How long it had run.
    pub ran_s: f64,
    /// The job that got the room.
    pub claimant: u64,
}

/// Counts that only rise.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Counters {
    /// How many jobs have come into each state.
    pub jobs: Progress,
    /// Attempts that were evicted.
    pub evictions: u64,
    /// The CPU time held by attempts that had to run again.
    pub lost_cpu_s: f64,
    /// From submission to first start.
    pub waits: Histogram,
    /// The time that each cycle took.
    pub cycles: Histogram,
    /// The time that each commit took.
    pub commits: Histogram,
}

/// Lengths of time, counted by size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Histogram {
    /// Rising bounds, in seconds.
    pub bounds: Vec<f64>,
    /// How many were at most each bound and over the one before; and last, how many were over all.
    pub counts: Vec<u64>,
    /// Their sum.
    pub sum: f64,
}

impl Histogram {
    /// An empty one.
    pub fn new(bounds: &[f64]) -> Self {
        Self { bounds: bounds.to_vec(), counts: vec![0; bounds.len() + 1], sum: 0.0 }
    }

    /// Counts one more.
    pub fn add(&mut self, seconds: f64) {
        self.counts[self.bounds.partition_point(|&bound| bound < seconds)] += 1;
        self.sum += seconds;
    }
}

/// How far back to look.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "each is the length of time of its name")]
pub enum Span {
    #[default]
    Hour,
    Day,
    Week,
    Month,
}

impl Span {
    /// From the shortest.
    pub const ALL: [Self; 4] = [Self::Hour, Self::Day, Self::Week, Self::Month];
}

/// Shares of the cluster from 0 to 1, each the mean of a period. The last period is the present one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ShareHistory {
    /// When the first period began, in seconds since 1970.
    pub start: f64,
    /// How long each lasts.
    pub period_s: f64,
    /// The queues and users that held or were due anything.
    pub members: Vec<MemberHistory>,
    /// How much was held of each resource.
    pub resources: BTreeMap<String, Vec<f32>>,
}

/// One member's shares in each period.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct MemberHistory {
    /// Its path. A queue's ends with a slash.
    pub path: String,
    /// What it held, by the policy's measure. Members' dominant shares can add up to more than 1.
    pub held: Vec<f32>,
    /// What it was due.
    pub due: Vec<f32>,
    /// The part of the CPUs that it held.
    pub cpu: Vec<f32>,
    /// The part of the GPUs.
    pub gpu: Vec<f32>,
}
