//! Sets a log's jobs on a cluster, which makes it a scenario.

use std::collections::BTreeMap;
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
        notes.append(&mut self.notes);
        // Stable, so jobs of one instant keep the log's order.
        self.entries.sort_by_key(|entry| entry.submit);
        let Some(origin) = self.entries.first().map(|entry| entry.submit) else {
            notes.insert(0, "the log has no job that can be replayed".to_owned());
            return Err(Unreadable(notes.join("\n")));
        };
        let nodes = nodes.map_or_else(|| self.pool(&mut notes).map(|it| vec![it]), Ok)?;
        let hosts = Hosts::of(&nodes);
        if hosts.total[0] == 0 {
            return Err(Unreadable("the cluster has no CPUs: give --cpus".to_owned()));
        }
        let is_cut = |entry: &&Entry| entry.size.time_limit.is_some_and(|it| it < entry.runtime);
        match self.entries.iter().filter(is_cut).count() {
            0 => {}
            cut => notes.push(format!("cut {cut} of the log's jobs off at their time limits")),
        }
        let mut requests = FxHashMap::default();
        let arrival = |(entry, id): (Entry, u64)| {
            let request = requests.entry(entry.size);
            let request = request.or_insert_with(|| Arc::new(hosts.request(entry.size)));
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
        // Each idle GPU keeps a CPU from other work, and the pool must have those to spare.
        let (gpus, cpu) = (self.peak(|it| it.gpus.into()), i128::from(MILLICPUS_PER_CPU));
        let beyond_gpus = || self.peak(|it| i128::from(it.millicpus) - cpu * i128::from(it.gpus));
        let millicpus = self.stated_millicpus.unwrap_or_else(|| {
            beyond_gpus().saturating_add(gpus.saturating_mul(MILLICPUS_PER_CPU))
        });
        if millicpus == 0 {
            let cause = "the log does not show how large its cluster was: give --cpus or --cluster";
            return Err(Unreadable(cause.to_owned()));
        }
        let capacity = [(names::CPU, millicpus), (names::GPU, gpus)];
        let capacity = Amounts::from(capacity.map(|(name, amount)| (name.to_owned(), amount)));
        quantity::check_node(&capacity)
            .map_err(|it| Unreadable(format!("{it}: give --cluster")))?;
        notes.extend(self.stated_millicpus.is_none().then(|| {
            let size = show_amounts(&capacity);
            format!("the cluster is taken to be {size}, the least that holds what the log shows running at once")
        }));
        Ok(NodeSpec { name: "pool".to_owned(), capacity, ..NodeSpec::default() })
    }

    fn peak(&self, amount: impl Fn(&Size) -> i128) -> u64 {
        let runs = self.entries.iter().filter(|entry| amount(&entry.size) != 0);
        let changes = runs.filter_map(|entry| {
            let (start, amount) = (entry.start?, amount(&entry.size));
            Some([(start, amount), (start + entry.runtime, -amount)])
        });
        let mut changes: Vec<(Duration, i128)> = changes.flatten().collect();
        changes.sort_unstable();
        let held = changes.iter().scan(0, |held, (_, change)| {
            *held += change;
            Some(*held)
        });
        held.max().map_or(0, |most| u64::try_from(most.max(0)).unwrap_or(u64::MAX))
    }
}

/// The nodes, by their CPUs, memory and GPUs.
struct Hosts {
    kinds: BTreeMap<[u64; 3], u64>,
    total: [u64; 3],
    count: u64,
}

impl Hosts {
    fn of(nodes: &[NodeSpec]) -> Self {
        let (mut kinds, mut total) = (BTreeMap::new(), [0_u64; 3]);
        for node in nodes {
            let has = [names::CPU, names::MEMORY, names::GPU]
                .map(|it| node.capacity.get(it).copied().unwrap_or(0));
            total = std::array::from_fn(|it| total[it].saturating_add(has[it]));
            *kinds.entry(has).or_default() += 1;
        }
        Self { kinds, total, count: nodes.len() as u64 }
    }

    /// Spreads a job evenly over as many nodes as the log says, or the fewest more that will hold it.
    fn request(&self, size: Size) -> Request {
        // A cluster whose memory is not known does not count it.
        let memory = if self.total[1] == 0 { Some(0) } else { size.memory };
        let grain =
            if size.millicpus.is_multiple_of(MILLICPUS_PER_CPU) { MILLICPUS_PER_CPU } else { 1 };
        let part = |nodes: u64| {
            let millicpus = (size.millicpus / grain).div_ceil(nodes) * grain;
            [millicpus, memory.unwrap_or(0).div_ceil(nodes), size.gpus.div_ceil(nodes)]
        };
        let holds = |has: &[u64; 3], part: [u64; 3]| (0..3).all(|it| has[it] >= part[it]);
        let fits = |&nodes: &u64| {
            let hosts = self.kinds.iter().filter(|(has, _)| holds(has, part(nodes)));
            hosts.map(|(_, count)| count).sum::<u64>() >= nodes
        };
        // More nodes than CPUs would only round each part up.
        let least = size.nodes.clamp(1, self.count);
        let most = self.count.min(size.millicpus.div_ceil(MILLICPUS_PER_CPU)).max(least);
        let nodes = holds(&self.total, part(1))
            .then(|| (least..=most).find(fits))
            .flatten()
            .unwrap_or(least);
        let [millicpus, each, gpus] = part(nodes);
        Request {
            millicpus,
            memory: memory.map(|_| each),
            gpus,
            nodes: nodes as u32,
            time_limit: size.time_limit,
            ..Request::default()
        }
    }
}
