//! The scenario file.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use apportion_engine::{
    Amounts, JobId, JobRange, Maintenance, NodeSpec, Owner, Request, Time, UsageChange, names,
};
use apportion_notation::document::{Diagnostic, Document, Problem, Table, Value};
use apportion_notation::policy::{self, Orders};
use apportion_notation::{label, name, quantity, usage};

use itertools::Itertools;

use crate::expectation::Expectation;
use crate::scenario::{Arrival, Event, Origin, Scenario, Submitter};

pub(crate) const MOST_NODES: u32 = 100_000;
pub(crate) const MOST_JOBS: u32 = 20_000_000;

impl Scenario {
    /// Reads a scenario file.
    pub fn read(document: &Document, orders: Orders) -> Result<Self, Diagnostic> {
        document.read(|value| scenario(value, orders))
    }

    /// The resources of the nodes at the start.
    pub fn capacity(&self) -> Amounts {
        capacity(&self.nodes)
    }
}

fn capacity(nodes: &[NodeSpec]) -> Amounts {
    let mut total = Amounts::new();
    for (resource, amount) in nodes.iter().flat_map(|node| &node.capacity) {
        *total.entry(resource.clone()).or_default() += amount;
    }
    total
}

/// Positions of the arrivals that have names.
pub(crate) struct Named(BTreeMap<String, usize>);

impl Named {
    pub(crate) fn find(&self, value: &Value) -> Result<usize, Problem> {
        let wanted = value.text()?;
        self.0.get(&*wanted).copied().ok_or_else(|| {
            let problem = value.problem(format!("no earlier [[jobs]] has the name {wanted:?}"));
            match name::nearest(&wanted, self.0.keys().map(String::as_str)) {
                Some(meant) => problem.help(format!("did you mean {meant:?}?")),
                None => problem,
            }
        })
    }
}

fn scenario(value: &Value, orders: Orders) -> Result<Scenario, Problem> {
    let file =
        value.table(&["until", "policy", "nodes", "maintenance", "jobs", "events", "expect"])?;
    let until = file.read("until", time)?;
    let mut node_names = BTreeSet::new();
    let nodes = read_nodes(&file, &mut node_names, false)?;
    if nodes.is_empty() {
        return Err(file.problem("the scenario has no nodes").help("add [[nodes]], with cpu = 8"));
    }
    let capacity = capacity(&nodes);
    let policy =
        file.read("policy", |it| policy::from_value(it, &capacity, orders))?.unwrap_or_default();
    let maintenance = file.each("maintenance", |value| {
        let table = value.table(&["at", "length", "nodes"])?;
        let start = time(table.require("at")?)?;
        let end = start + table.require("length")?.positive_duration()?;
        Ok(Maintenance {
            start,
            end,
            nodes: table.each("nodes", |it| known_node(it, &node_names))?,
        })
    })?;

    let mut tables = file.each("jobs", |value| {
        let table = value.table(&JOB_KEYS)?;
        Ok((table.read("at", time)?.unwrap_or_default(), table))
    })?;
    tables.sort_by_key(|&(at, _)| at);
    let (mut named, mut arrivals) = (Named(BTreeMap::new()), Vec::<Arrival>::new());
    for (at, table) in &tables {
        let first = arrivals.last().map_or(1, |last| last.jobs.last().0 + 1);
        let arrival = arrival(table, *at, JobId(first), &named, until.is_some())?;
        if let Some(name) = arrival.name.clone()
            && named.0.insert(name, arrivals.len()).is_some()
        {
            return Err(table.require("name")?.problem("another [[jobs]] has this name"));
        }
        arrivals.push(arrival);
    }

    let mut events =
        file.each("events", |it| event(it, &named, &mut node_names, &capacity, orders))?;
    events.sort_by_key(|&(at, _)| at);
    let mut expectations = file.each("expect", |it| Expectation::read(it, &named, until))?;
    expectations.sort_by_key(|expectation| expectation.at);
    Ok(Scenario {
        origin: Origin::File,
        until,
        policy,
        nodes,
        maintenance,
        arrivals,
        events,
        expectations,
    })
}

fn known_node(value: &Value, nodes: &BTreeSet<String>) -> Result<String, Problem> {
    value.parse(|name| {
        nodes.get(name).cloned().ok_or_else(|| format!("there is no node named {name:?}"))
    })
}

pub(crate) fn time(value: &Value) -> Result<Time, Problem> {
    Ok(Time::ZERO + value.duration()?)
}

fn amount(table: &Table, resource: &str) -> Result<u64, Problem> {
    Ok(table.read(resource, |it| it.parse(|text| quantity::amount(resource, text)))?.unwrap_or(0))
}

fn custom_resources(table: &Table) -> Result<Amounts, Problem> {
    let read = |entry: &Value| {
        name::check_custom_resource(entry.key).map_err(|message| entry.key_problem(message))?;
        Ok((entry.key.to_owned(), entry.parse(quantity::count)?))
    };
    table.read("resources", Value::entries)?.unwrap_or_default().iter().map(read).collect()
}

/// `known` has the names so far. Only an event may name one of them again, to change it.
fn read_nodes(
    parent: &Table,
    known: &mut BTreeSet<String>,
    changes: bool,
) -> Result<Vec<NodeSpec>, Problem> {
    let keys = ["count", "name", "cpu", "memory", "gpu", "gpu_model", "resources", "labels"];
    let groups = parent.each("nodes", |value| {
        let table = value.table(&keys)?;
        let count = table.read("count", |it| it.count(1..=MOST_NODES))?.unwrap_or(1);
        if known.len() + count as usize > MOST_NODES as usize {
            return Err(table.problem(format!("a scenario may have at most {MOST_NODES} nodes")));
        }
        let mut capacity = custom_resources(&table)?;
        for resource in [names::CPU, names::MEMORY, names::GPU] {
            capacity.insert(resource.to_owned(), amount(&table, resource)?);
        }
        quantity::check_node(&capacity).map_err(|message| table.problem(message))?;
        let gpu_model = table.read("gpu_model", |it| it.name("GPU model"))?;
        let labels = BTreeSet::from_iter(table.each("labels", |it| it.parse(label::label))?);
        let stem = table.read("name", |it| it.name("node name"))?;
        let node = |number: u32| {
            let name = match &stem {
                Some(name) if count == 1 => name.clone(),
                Some(stem) => format!("{stem}{number}"),
                None => format!("node{}", known.len() + 1),
            };
            if !known.insert(name.clone()) && !changes {
                return Err(table.problem(format!("there is already a node named {name:?}")));
            }
            Ok(NodeSpec {
                name,
                capacity: capacity.clone(),
                gpu_model: gpu_model.clone(),
                labels: labels.clone(),
            })
        };
        (1..=count).map(node).collect::<Result<Vec<_>, _>>()
    })?;
    Ok(groups.concat())
}

const JOB_KEYS: [&str; 25] = [
    "user",
    "groups",
    "class",
    "qos",
    "nice",
    "constraint",
    "queue",
    "app",
    "name",
    "at",
    "count",
    "cpu",
    "memory",
    "gpu",
    "gpu_model",
    "resources",
    "nodes",
    "node",
    "runtime",
    "time",
    "priority",
    "protect",
    "notice",
    "throttle",
    "after",
];

fn arrival(
    table: &Table,
    at: Time,
    first: JobId,
    named: &Named,
    ends: bool,
) -> Result<Arrival, Problem> {
    let count = table.read("count", |it| it.count(1..=MOST_JOBS))?.unwrap_or(1);
    if first.0 - 1 + u64::from(count) > u64::from(MOST_JOBS) {
        return Err(table.problem(format!("a scenario may have at most {MOST_JOBS} jobs")));
    }
    let request = Request {
        millicpus: amount(table, names::CPU)?,
        memory: Some(amount(table, names::MEMORY)?),
        gpus: amount(table, names::GPU)?,
        gpu_model: table.read("gpu_model", |it| it.name("GPU model"))?,
        custom: custom_resources(table)?,
        nodes: table.read("nodes", |it| it.count(1..=MOST_NODES))?.unwrap_or(1),
        only_nodes: table.read("node", |it| it.name("node name"))?.into_iter().collect(),
        except_nodes: Default::default(),
        constraint: table.read("constraint", |it| it.parse(label::constraint))?.unwrap_or_default(),
        time_limit: table.read("time", Value::duration)?,
        protected: table.read("protect", Value::boolean)?.unwrap_or(false),
    };
    if request.gpu_model.is_some() && request.gpus == 0 {
        return Err(table.require("gpu_model")?.problem("the job names a model, but no `gpu`"));
    }
    let runtime = table.read("runtime", Value::duration)?;
    if runtime.is_none() && request.time_limit.is_none() && !ends {
        return Err(table.problem("`runtime` is missing").help("or end the scenario with `until`"));
    }
    let priority =
        |text: &str| text.parse().map_err(|_| format!("{text:?} is not a 32-bit integer"));
    let groups = table.each("groups", |it| it.name("group name"))?;
    Ok(Arrival {
        at,
        jobs: JobRange { first, count },
        name: table.read("name", |it| it.name("name"))?,
        submitter: Arc::new(Submitter { owner: owner(table, &groups)?, groups }),
        request: Arc::new(request),
        priority: table.read("priority", |it| it.parse(priority))?.unwrap_or(0),
        throttle: table.read("throttle", |it| it.count(1..=MOST_JOBS))?,
        notice: table.read("notice", Value::duration)?.unwrap_or_default(),
        after: table.each("after", |it| named.find(it))?,
        runtime,
    })
}

fn owner(table: &Table, groups: &[String]) -> Result<Owner, Problem> {
    let queue = |path: &str| name::check_queue(path).map(|()| path.to_owned());
    Ok(Owner {
        user: table.require("user")?.name("user name")?,
        queue: table.read("queue", |it| it.parse(queue))?.unwrap_or_default(),
        app: table.read("app", |it| it.name("app name"))?.unwrap_or_else(|| "default".to_owned()),
        group: groups.first().cloned(),
        class: table.read("class", |it| it.name("class"))?,
        qos: table.read("qos", |it| it.name("qos"))?,
        nice: table.read("nice", Value::boolean)?.unwrap_or(false),
    })
}

fn usage_event(value: &Value) -> Result<Event, Problem> {
    let table = value.table(&["who", "set", "add", "times"])?;
    let changes = [
        table.read("set", |it| it.parse(|text| usage::level(text, false)))?.map(UsageChange::Set),
        table.read("add", |it| it.parse(|text| usage::level(text, true)))?.map(UsageChange::Add),
        table.read("times", |it| it.number(0.0..=1e6))?.map(UsageChange::Scale),
    ];
    let change = changes.into_iter().flatten().exactly_one();
    let change = change.map_err(|_| table.problem("this needs one of set, add and times"))?;
    Ok(Event::Usage(table.require("who")?.parse(usage::subject)?, change))
}

fn event(
    value: &Value,
    named: &Named,
    nodes: &mut BTreeSet<String>,
    capacity: &Amounts,
    orders: Orders,
) -> Result<(Time, Event), Problem> {
    let table = value
        .table(&["at", "cancel", "hold", "release", "policy", "nodes", "down", "cycle", "usage"])?;
    let cycles =
        [("run", Event::RunCycle), ("pause", Event::Pause(true)), ("resume", Event::Pause(false))];
    let events = [
        table.read("cycle", |it| it.choice(&cycles))?,
        table.read("usage", usage_event)?,
        table.read("down", |it| known_node(it, nodes))?.map(Event::Down),
        table.read("cancel", |it| named.find(it))?.map(Event::Cancel),
        table.read("hold", |it| named.find(it))?.map(Event::Hold),
        table.read("release", |it| named.find(it))?.map(Event::Release),
        table
            .read("policy", |it| policy::from_value(it, capacity, orders))?
            .map(|it| Event::Policy(it.into())),
        table.read("nodes", |_| read_nodes(&table, nodes, true))?.map(Event::Nodes),
    ];
    let mut events = events.into_iter().flatten();
    match (events.next(), events.next()) {
        (Some(event), None) => Ok((time(table.require("at")?)?, event)),
        _ => Err(table.problem(
            "an event has one of cancel, hold, release, policy, nodes, down, cycle and usage",
        )),
    }
}
