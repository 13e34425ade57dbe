//! The smallest change that would start a job now, found by trying changed requests.

use std::time::Duration;

use super::wait::Trial;
use super::{Room, Wait};
use crate::cluster::RENEWAL;
use crate::constraint::Constraint;
use crate::engine::Engine;
use crate::job::Request;
use crate::resources::{Amounts, MILLICPUS_PER_CPU};
use crate::shapes::Shape;

const MIB: u64 = 1 << 20;

/// Something that someone could do.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// Release it.
    Release,
    /// Let it run without the jobs that it waits for.
    DropDependencies,
    /// Let its array run this many at once.
    Throttle(u32),
    /// Ask for this time limit.
    Time(Duration),
    /// Ask for so many thousandths of a CPU.
    Cpus(u64),
    /// Ask for so many bytes.
    Memory(u64),
    /// Ask for so many GPUs.
    Gpus(u64),
    /// Ask for so many nodes.
    Nodes(u32),
    /// Accept any model of GPU.
    AnyModel,
    /// Drop its own constraint.
    AnyNode,
    /// Let it be evicted.
    Unprotect,
    /// Run a cycle by hand.
    RunCycle,
    /// Only an administrator can lift this.
    Lift(Wait),
    /// So much more must come free on this node.
    Free(String, Amounts),
}

/// One way in which a request can be made smaller, as a number that can be lowered.
struct Dial {
    read: fn(&Request) -> u64,
    change: fn(u64) -> Change,
    least: u64,
}

/// In the order in which they are given back, when it takes several.
const DIALS: [Dial; 8] = [
    Dial { read: |it| it.protected.into(), change: |_| Change::Unprotect, least: 0 },
    Dial { read: |it| it.gpu_model.is_some().into(), change: |_| Change::AnyModel, least: 0 },
    Dial { read: |it| (!it.constraint.is_empty()).into(), change: |_| Change::AnyNode, least: 0 },
    Dial { read: |it| it.gpus, change: Change::Gpus, least: 1 },
    Dial { read: |it| it.nodes.into(), change: |count| Change::Nodes(count as u32), least: 1 },
    Dial {
        read: |it| it.millicpus.div_ceil(MILLICPUS_PER_CPU),
        change: |cpus| Change::Cpus(cpus * MILLICPUS_PER_CPU),
        least: 1,
    },
    Dial {
        read: |it| it.memory.unwrap_or(0).div_ceil(MIB),
        change: |mib| Change::Memory(mib * MIB),
        least: 64,
    },
    Dial {
        read: |it| it.time_limit.unwrap_or(RENEWAL).as_secs(),
        change: |seconds| Change::Time(Duration::from_secs(seconds)),
        least: 1,
    },
];

impl Change {
    /// A time limit that is `longest` at most, and will still fit when someone has typed it.
    pub fn time_to_ask_for(longest: Duration) -> Duration {
        Duration::from_secs(match longest.as_secs() {
            seconds @ ..240 => (seconds / 2).max(1),
            seconds => (seconds / 60 - 2) * 60,
        })
    }

    /// Makes the change, if it is one to a request.
    pub fn apply_to(&self, request: &mut Request) {
        match *self {
            Self::Time(limit) => request.time_limit = Some(limit),
            Self::Cpus(millicpus) => request.millicpus = millicpus,
            Self::Memory(bytes) => request.memory = Some(bytes),
            Self::Gpus(gpus) => request.gpus = gpus,
            Self::Nodes(nodes) => request.nodes = nodes,
            Self::AnyModel => request.gpu_model = None,
            Self::AnyNode => request.constraint = Constraint::default(),
            Self::Unprotect => request.protected = false,
            _ => {}
        }
    }
}

impl Engine {
    pub(super) fn remedy(&self, trial: Trial, waits: &[Wait], room: Option<&Room>) -> Vec<Change> {
        let batch = self.backlog.batch_of(trial.job).map(|id| &self.backlog[id]);
        let (mut changes, mut obstacles) = (Vec::new(), Vec::new());
        for wait in waits {
            match wait {
                Wait::Held => changes.push(Change::Release),
                Wait::Dependencies(_) => changes.push(Change::DropDependencies),
                Wait::Throttle(_) => changes
                    .extend(batch.map(|it| Change::Throttle(it.places_before(trial.job) + 1))),
                Wait::Paused | Wait::NextCycle => changes.push(Change::RunCycle),
                obstacle => obstacles.push(obstacle),
            }
        }
        let by_others = || {
            let change = |&wait: &&Wait| match (wait, room) {
                (Wait::Room { .. }, Some(room)) => room
                    .nearest
                    .iter()
                    .map(|(node, lack)| Change::Free(node.clone(), lack.clone()))
                    .collect(),
                _ => vec![Change::Lift(wait.clone())],
            };
            obstacles.iter().flat_map(change).collect()
        };
        if !obstacles.is_empty() {
            changes.extend(self.smaller_request(trial).unwrap_or_else(by_others));
        }
        changes.sort_by_key(|change| *change == Change::RunCycle);
        changes
    }

    /// One dial turned as little as may be, or else several.
    fn smaller_request(&self, trial: Trial) -> Option<Vec<Change>> {
        let asked = DIALS.each_ref().map(|dial| (dial.read)(&trial.shape.request));
        let least: [u64; 8] = std::array::from_fn(|it| DIALS[it].least.min(asked[it]));
        let changes = |values: [u64; 8]| -> Vec<_> {
            (0..8)
                .filter(|&it| values[it] < asked[it])
                .map(|it| (DIALS[it].change)(values[it]))
                .collect()
        };
        let starts = |values| self.would_start(trial, &changes(values));
        let raised = |mut values: [u64; 8], dial: usize| {
            let with =
                |value| std::array::from_fn(|it| if it == dial { value } else { values[it] });
            let (mut low, mut high) = (values[dial], asked[dial]);
            while low < high {
                let middle = if high == asked[dial] { high } else { low.midpoint(high + 1) };
                (low, high) = if starts(with(middle)) { (middle, high) } else { (low, middle - 1) };
            }
            values[dial] = low;
            values
        };
        let alone = (0..8).filter(|&dial| least[dial] < asked[dial]).filter_map(|dial| {
            let mut values = asked;
            values[dial] = least[dial];
            let values = starts(values).then(|| raised(values, dial))?;
            // Giving something up altogether counts as halving it.
            let kept =
                if least[dial] == 0 { 0.5 } else { values[dial] as f64 / asked[dial] as f64 };
            Some((kept, values))
        });
        let best = alone.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, values)| values);
        let with_margin = |change| match change {
            Change::Time(longest) => Change::Time(Change::time_to_ask_for(longest)),
            other => other,
        };
        let values = best.or_else(|| starts(least).then(|| (0..8).fold(least, raised)))?;
        Some(changes(values).into_iter().map(with_margin).collect())
    }

    fn would_start(&self, trial: Trial, changes: &[Change]) -> bool {
        let mut request = trial.shape.request.clone();
        changes.iter().for_each(|change| change.apply_to(&mut request));
        self.policy.complete(&self.accounts[trial.badge].owner, &mut request);
        let find = |name: &str| self.cluster.catalog.find(name).ok_or(());
        Shape::new(&request, &trial.shape.ask.access, find).is_ok_and(|mut shape| {
            shape.refit(&self.cluster);
            self.obstacles(Trial { shape: &shape, ..trial }).is_empty()
        })
    }
}
