//! Sets a log's jobs on a cluster, which makes it a scenario.

use std::sync::Arc;
use std::time::Duration;

use apportion_engine::{Amounts, JobId, MILLICPUS_PER_CPU, NodeSpec, Policy, Request, Time, names};
use apportion_notation::quantity::{self, show_amounts};
use rustc_hash::FxHashMap;

use super::{Entry, Log, Size, Unreadable};
use crate::scenario::{Arrival, Origin, Scenario};

impl Log {
    /// With no `nodes`, the cluster is one pool as large as the log says or shows.
    pub fn into_scenario(mut self, nodes: Option<Vec<NodeSpec>>) -> Result<Scenario, Unreadable> {
        let unit = if self.is_history { "job" } else { "on line" };
        let skipped = |(cause, (count, line))| {
            format!("skipped {count} of the log's jobs: {cause} (the first is {unit} {line})")
        };
        let mut notes = Vec::from_iter(self.skipped.iter().map(|(a, &b)| skipped((a, b))));
        // Stable, so jobs of one instant keep the log's order.
        self.entries.sort_by_key(|entry| entry.submit);
        let Some(origin) = self.entries.first().map(|entry| entry.submit) else {
            notes.insert(0, "the log has no job that can be replayed".to_owned());
            return Err(Unreadable(notes.join("\n")));
        };
        let nodes = nodes.map_or_else(|| self.pool(&mut notes).map(|it| vec![it]), Ok)?;
        let is_cut = |entry: &&Entry| entry.size.time_limit.is_some_and(|it| it < entry.runtime);
        match self.entries.iter().filter(is_cut).count() {
            0 => {}
            cut => notes.push(format!("cut {cut} of the log's jobs off at their time limits")),
        }
        let (largest, mut requests) = (Largest::of(&nodes), FxHashMap::default());
        let arrival = |(entry, id): (Entry, u64)| {
            let request = requests.entry(entry.size);
            let request = request.or_insert_with(|| Arc::new(largest.request(entry.size)));
            let at = Time::ZERO + (entry.submit - origin);
            let job = Arrival::new(at, JobId(id).into(), entry.submitter, Arc::clone(request));
            Arrival { runtime: Some(entry.runtime), ..job }
        };
        let skipped = self.skipped.values().map(|&(count, _)| count).sum();
        Ok(Scenario {
            arrivals: self.entries.into_iter().zip(1..).map(arrival).collect(),
            origin: Origin::Log { skipped, notes },
            until: None,
            policy: Policy::default(),
            nodes,
            maintenance: Vec::new(),
            events: Vec::new(),
            expectations: Vec::new(),
        })
    }

    fn pool(&self, notes: &mut Vec<String>) -> Result<NodeSpec, Unreadable> {
        let millicpus = self.stated_millicpus.unwrap_or_else(|| self.peak(|it| it.millicpus));
        if millicpus == 0 {
            let cause = "the log does not show how large its cluster was: give --cpus or --cluster";
            return Err(Unreadable(cause.to_owned()));
        }
        let capacity = [(names::CPU, millicpus), (names::GPU, self.peak(|it| it.gpus))];
        let capacity = Amounts::from(capacity.map(|(name, amount)| (name.to_owned(), amount)));
        quantity::check_node(&capacity)
            .map_err(|it| Unreadable(format!("{it}: give --cluster")))?;
        notes.extend(self.stated_millicpus.is_none().then(|| {
            let size = show_amounts(&capacity);
            format!("the cluster is taken to be {size}, the most that the log shows in use at once")
        }));
        Ok(NodeSpec { name: "pool".to_owned(), capacity, ..NodeSpec::default() })
    }

    fn peak(&self, amount: impl Fn(&Size) -> u64) -> u64 {
        let runs = self.entries.iter().filter(|entry| amount(&entry.size) > 0);
        let changes = runs.filter_map(|entry| {
            let (start, amount) = (entry.start?, i128::from(amount(&entry.size)));
            Some([(start, amount), (start + entry.runtime, -amount)])
        });
        let mut changes: Vec<(Duration, i128)> = changes.flatten().collect();
        changes.sort_unstable();
        let held = changes.iter().scan(0, |held, (_, change)| {
            *held += change;
            Some(*held)
        });
        held.max().map_or(0, |most| u64::try_from(most).unwrap_or(u64::MAX))
    }
}

/// The most that any node has.
struct Largest {
    millicpus: u64,
    memory: u64,
    gpus: u64,
    nodes: u64,
}

impl Largest {
    fn of(nodes: &[NodeSpec]) -> Self {
        let most = |name| nodes.iter().filter_map(|it| it.capacity.get(name).copied()).max();
        let [millicpus, memory, gpus] =
            [names::CPU, names::MEMORY, names::GPU].map(|name| most(name).unwrap_or(0));
        Self { millicpus, memory, gpus, nodes: nodes.len() as u64 }
    }

    /// Spreads a job evenly over as many nodes as the log says, or as few as will hold it.
    fn request(&self, size: Size) -> Request {
        let least = [(size.millicpus, self.millicpus), (size.gpus, self.gpus)]
            .map(|(wanted, most)| if most == 0 { 1 } else { wanted.div_ceil(most) });
        let nodes = size.nodes.max(least[0]).max(least[1]).clamp(1, self.nodes.max(1));
        let grain = if size.millicpus % MILLICPUS_PER_CPU == 0 { MILLICPUS_PER_CPU } else { 1 };
        let memory = size.memory.map(|bytes| bytes.div_ceil(nodes));
        Request {
            millicpus: (size.millicpus / grain).div_ceil(nodes).saturating_mul(grain),
            // A cluster whose memory is not known does not count it.
            memory: if self.memory == 0 { Some(0) } else { memory },
            gpus: size.gpus.div_ceil(nodes),
            nodes: nodes as u32,
            time_limit: size.time_limit,
            ..Request::default()
        }
    }
}
