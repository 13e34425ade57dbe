//! What a scenario says should hold, and the check that it does.

use apportion_engine::{Amounts, Share, Time};
use apportion_notation::document::{Problem, Table, Value};
use apportion_notation::name;
use apportion_notation::quantity::{self, show_amount, show_duration, show_number};

use crate::ledger::{JobRecord, Ledger};
use crate::read::{Named, time};
use crate::scenario::Scenario;

#[derive(Clone, Debug)]
pub(crate) struct Expectation {
    /// [`Time::NEVER`] for the end.
    pub(crate) at: Time,
    subject: Subject,
    running: Option<u32>,
    evictions: Option<u32>,
}

#[derive(Clone, Debug)]
enum Subject {
    Cluster,
    Member { path: String, held: Amounts, due: Vec<(String, f64)>, usage: Option<f64> },
    Jobs { arrival: usize, started: Option<Time>, ended: Option<u32> },
}

impl Expectation {
    pub(crate) fn read(value: &Value, named: &Named, until: Option<Time>) -> Result<Self, Problem> {
        let has = |key: &str| value.entries().is_ok_and(|all| all.iter().any(|it| it.key == key));
        let particular: &[&str] = match (has("path"), has("job")) {
            (true, _) => &["path", "held", "due", "usage"],
            (_, true) => &["job", "started", "ended"],
            _ => &["path", "job"],
        };
        let table = value.table(&[&["at", "running", "evictions"], particular].concat())?;
        if value.entries()?.iter().all(|entry| ["at", "path", "job"].contains(&entry.key)) {
            return Err(table.problem("this expects nothing"));
        }
        let at = table.read("at", time)?;
        if at.zip(until).is_some_and(|(at, until)| at > until) {
            return Err(table
                .require("at")?
                .problem("this is after `until`, so it is never checked"));
        }
        let count = |key| table.read(key, |it| it.count(0..=u32::MAX));
        let subject = match (table.get("path"), table.get("job")) {
            (Some(path), _) => member(path, &table)?,
            (_, Some(job)) => Subject::Jobs {
                arrival: named.find(job)?,
                started: table.read("started", time)?,
                ended: count("ended")?,
            },
            _ => Subject::Cluster,
        };
        let at = at.unwrap_or(Time::NEVER);
        Ok(Self { at, subject, running: count("running")?, evictions: count("evictions")? })
    }

    /// Each way in which it is not met.
    pub(crate) fn check(
        &self,
        scenario: &Scenario,
        shares: &[Share],
        ledger: &Ledger,
    ) -> Vec<String> {
        let mut unmet = Vec::new();
        let mut compare = |what: &str, expected: String, actual: String| {
            if expected != actual {
                unmet.push(format!("{what} should be {expected}, but is {actual}"));
            }
        };
        let (mut running, mut evictions) = (ledger.running, ledger.evictions);
        let subject = match &self.subject {
            Subject::Cluster => "the cluster",
            Subject::Member { path, held, due, usage } => {
                let share = shares.iter().find(|share| share.path == *path);
                if share.is_none() && !ledger.has_charged(path) {
                    compare("the path", "in the share tree".to_owned(), "not".to_owned());
                }
                running = share.map_or(0, |it| it.running);
                for (resource, &expected) in held {
                    let actual = share.and_then(|it| it.held.get(resource)).map_or(0, |it| *it);
                    let exactly = |amount: u64| match show_amount(resource, amount as f64) {
                        shown if resource == "memory" => format!("{shown} ({amount} bytes)"),
                        shown => shown,
                    };
                    compare("held", exactly(expected), exactly(actual));
                }
                for (resource, expected) in due {
                    let actual = share.and_then(|it| it.due.get(resource)).map_or(0.0, |it| *it);
                    compare("due", show_amount(resource, *expected), show_amount(resource, actual));
                }
                if let Some(usage) = usage {
                    let percent = |usage: f64| format!("{}%", show_number(usage * 100.0, 2));
                    compare("usage", percent(*usage), percent(share.map_or(0.0, |it| it.usage)));
                }
                path
            }
            Subject::Jobs { arrival, started, ended } => {
                let arrival = &scenario.arrivals[*arrival];
                let records = ledger.records(arrival.jobs);
                let count =
                    |test: fn(&JobRecord) -> bool| records.iter().filter(|it| test(it)).count();
                running = count(|record| record.running) as u32;
                evictions = records.iter().map(|record| record.evictions).sum();
                if let Some(started) = started {
                    let show = |time: Time| format!("{}s", time.millis() as f64 / 1000.0);
                    let last = records.iter().filter_map(|record| record.start).max();
                    compare(
                        "the last start",
                        show(*started),
                        last.map_or("yet to come".to_owned(), show),
                    );
                }
                if let Some(ended) = ended {
                    compare("ended", ended.to_string(), count(|it| it.end.is_some()).to_string());
                }
                arrival.name.as_deref().unwrap_or_default()
            }
        };
        for (what, expected, actual) in
            [("running", self.running, running), ("evictions", self.evictions, evictions)]
        {
            compare(what, expected.unwrap_or(actual).to_string(), actual.to_string());
        }
        let when = if self.at == Time::NEVER {
            "the end".to_owned()
        } else {
            show_duration(self.at - Time::ZERO)
        };
        unmet.into_iter().map(|it| format!("at {when}, for {subject}: {it}")).collect()
    }
}

fn member(path: &Value, table: &Table) -> Result<Subject, Problem> {
    let entries = |key| {
        let entries = table.read(key, Value::entries)?.unwrap_or_default();
        for entry in &entries {
            name::check_resource(entry.key).map_err(|message| entry.key_problem(message))?;
        }
        Ok::<_, Problem>(entries)
    };
    let amount = |entry: &Value| entry.parse(|text| quantity::amount(entry.key, text));
    // A due need not be a whole number of anything.
    let fluid = |entry: &Value| match entry.key {
        "cpu" | "memory" => Ok(amount(entry)? as f64),
        _ => entry.parse(quantity::number),
    };
    let percent = |text: &str| match text.trim().strip_suffix('%') {
        Some(number) => Ok(quantity::number(number)? / 100.0),
        None => quantity::number(text),
    };
    Ok(Subject::Member {
        path: path.text()?.into_owned(),
        held: entries("held")?
            .iter()
            .map(|it| Ok((it.key.to_owned(), amount(it)?)))
            .collect::<Result<_, _>>()?,
        due: entries("due")?
            .iter()
            .map(|it| Ok((it.key.to_owned(), fluid(it)?)))
            .collect::<Result<_, _>>()?,
        usage: table.read("usage", |it| it.parse(percent))?,
    })
}
