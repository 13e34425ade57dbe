//! What a scenario says should hold, and the check that it does.

use apportion_engine::{AccountName, Amounts, Credential, Engine, Share, Subject, Time, names};
use apportion_notation::document::{Problem, Table, Value};
use apportion_notation::quantity::{self, show_amount, show_duration, show_number};
use apportion_notation::{explain, name, usage};

use crate::ledger::{JobRecord, Ledger};
use crate::read::{Named, time};
use crate::scenario::Scenario;

type AmountsOf = fn(&Share) -> &Amounts;
type NumberOf = fn(&Share) -> Option<f64>;

/// Each key that gives amounts by resource, and what it is compared with.
const AMOUNTS: [(&str, AmountsOf); 3] =
    [("held", |it| &it.held), ("guarantee", |it| &it.guarantee), ("max", |it| &it.max)];

/// The same for plain numbers.
const NUMBERS: [(&str, NumberOf); 3] = [
    ("real_priority", |it| Some(it.priorities?.real)),
    ("effective_priority", |it| it.priorities.map(|it| it.real * it.factor)),
    ("tree_rank", |it| Some(it.priorities?.tree_rank)),
];

#[derive(Clone, Debug)]
pub(crate) struct Expectation {
    /// [`Time::NEVER`] for the end.
    pub(crate) at: Time,
    about: About,
    running: Option<u32>,
    evictions: Option<u32>,
}

#[derive(Clone, Debug)]
enum About {
    Cluster,
    Member(Box<Member>),
    Account(AccountName, Figure),
    Jobs(Jobs),
}

#[derive(Clone, Debug)]
struct Member {
    path: String,
    amounts: [Amounts; 3],
    numbers: [Option<Figure>; 3],
    due: Vec<(String, f64)>,
    usage: Option<Figure>,
}

#[derive(Clone, Debug)]
struct Jobs {
    arrival: usize,
    started: Option<Time>,
    ended: Option<u32>,
    priority: Option<Figure>,
    reason: Option<String>,
}

/// A number, which is compared to as many decimals as it was written with, and at least two.
#[derive(Clone, Copy, Debug)]
struct Figure {
    value: f64,
    places: usize,
}

impl Figure {
    fn read(text: &str) -> Result<Self, String> {
        let places = text.trim().split_once('.').map_or(0, |(_, decimals)| decimals.len());
        Ok(Self { value: quantity::signed(text)?, places: places.clamp(2, 12) })
    }

    /// A usage, as a percentage.
    fn of_usage(value: &Value) -> Result<Self, Problem> {
        value.parse(|text| match text.trim().strip_suffix('%') {
            Some(percent) => Self::read(percent),
            None => Ok(Self { value: quantity::number(text)? * 100.0, places: 2 }),
        })
    }
}

#[derive(Default)]
struct Unmet(Vec<String>);

impl Unmet {
    fn compare(&mut self, what: &str, expected: impl ToString, actual: impl ToString) {
        let (expected, actual) = (expected.to_string(), actual.to_string());
        if expected != actual {
            self.0.push(format!("{what} should be {expected}, but is {actual}"));
        }
    }

    fn figure(&mut self, what: &str, expected: Option<Figure>, actual: Option<f64>, unit: &str) {
        if let Some(Figure { value, places }) = expected {
            let show = |number| format!("{}{unit}", show_number(number, places));
            self.compare(what, show(value), actual.map_or("none".to_owned(), show));
        }
    }
}

impl Expectation {
    pub(crate) fn read(value: &Value, named: &Named, until: Option<Time>) -> Result<Self, Problem> {
        let subjects = ["path", "job", "account"];
        let entries = value.entries()?;
        let particular = match entries.iter().map(|it| it.key).find(|key| subjects.contains(key)) {
            Some("path") => {
                [&["path", "due", "usage"][..], &AMOUNTS.map(|it| it.0), &NUMBERS.map(|it| it.0)]
                    .concat()
            }
            Some("job") => vec!["job", "started", "ended", "priority", "reason"],
            Some(_) => vec!["account", "usage"],
            None => subjects.to_vec(),
        };
        let table = value.table(&[&["at", "running", "evictions"], &particular[..]].concat())?;
        if entries.iter().all(|entry| entry.key == "at" || subjects.contains(&entry.key)) {
            return Err(table.problem("this expects nothing"));
        }
        let at = table.read("at", time)?;
        if at.zip(until).is_some_and(|(at, until)| at > until) {
            return Err(table
                .require("at")?
                .problem("this is after `until`, so it is never checked"));
        }
        let count = |key| table.read(key, |it| it.count(0..=u32::MAX));
        let about = match subjects.map(|key| table.get(key)) {
            [Some(path), ..] => About::Member(Box::new(Member::read(path, &table)?)),
            [_, Some(job), _] => About::Jobs(Jobs {
                arrival: named.find(job)?,
                started: table.read("started", time)?,
                ended: count("ended")?,
                priority: table.read("priority", |it| it.parse(Figure::read))?,
                reason: table.read("reason", |it| Ok(it.text()?.into_owned()))?,
            }),
            [.., Some(name)] => {
                About::Account(name.parse(account)?, Figure::of_usage(table.require("usage")?)?)
            }
            _ => About::Cluster,
        };
        let at = at.unwrap_or(Time::NEVER);
        Ok(Self { at, about, running: count("running")?, evictions: count("evictions")? })
    }

    /// Each way in which it is not met.
    pub(crate) fn check(
        &self,
        scenario: &Scenario,
        engine: &mut Engine,
        now: Time,
        ledger: &Ledger,
    ) -> Vec<String> {
        let mut unmet = Unmet::default();
        let (mut running, mut evictions) = (ledger.running, ledger.evictions);
        let subject = match &self.about {
            About::Cluster => "the cluster".to_owned(),
            About::Account(name, usage) => {
                let actual = engine.usages(now).get(name).map(|usage| usage * 100.0);
                unmet.figure("usage", Some(*usage), actual, "%");
                explain::account(name)
            }
            About::Member(member) => {
                let share = engine.shares(now).into_iter().find(|share| share.path == member.path);
                if share.is_none() && !ledger.has_charged(&member.path) {
                    unmet.compare("the path", "in the share tree", "not");
                }
                running = share.as_ref().map_or(0, |it| it.running);
                member.check(share.as_ref(), &mut unmet);
                member.path.clone()
            }
            About::Jobs(jobs) => {
                let arrival = &scenario.arrivals[jobs.arrival];
                let records = ledger.records(arrival.jobs);
                running = records.iter().filter(|record| record.running).count() as u32;
                evictions = records.iter().map(|record| record.evictions).sum();
                jobs.check(records, &mut unmet);
                let (job, copy) = (arrival.jobs.last(), || engine.clone());
                unmet.figure(
                    "the priority",
                    jobs.priority,
                    jobs.priority.and_then(|_| copy().priority(now, job)),
                    "",
                );
                let explanation =
                    jobs.reason.as_ref().and_then(|_| copy().explain(now, job.into()));
                let waits = explanation.map(|it| it.waits).unwrap_or_default();
                let reasons = waits.iter().map(explain::wait).collect::<Vec<_>>().join("; and ");
                if let Some(reason) =
                    jobs.reason.as_ref().filter(|&reason| !reasons.contains(reason))
                {
                    unmet.compare("a reason", format!("{reason:?}"), format!("{reasons:?}"));
                }
                arrival.name.clone().unwrap_or_default()
            }
        };
        unmet.compare("running", self.running.unwrap_or(running), running);
        unmet.compare("evictions", self.evictions.unwrap_or(evictions), evictions);
        let when = if self.at == Time::NEVER {
            "the end".to_owned()
        } else {
            show_duration(self.at - Time::ZERO)
        };
        unmet.0.into_iter().map(|it| format!("at {when}, for {subject}: {it}")).collect()
    }
}

fn account(text: &str) -> Result<AccountName, String> {
    match usage::subject(text)? {
        Subject::Other(credential, name) => Ok(AccountName { credential, name, within: None }),
        Subject::User(it, None) => {
            Ok(AccountName { credential: Credential::User, name: it.user, within: None })
        }
        _ => Err("write one name, such as bob, queue:physics or group:staff".to_owned()),
    }
}

impl Jobs {
    fn check(&self, records: &[JobRecord], unmet: &mut Unmet) {
        if let Some(started) = self.started {
            let show = |time: Time| format!("{}s", time.millis() as f64 / 1000.0);
            let last = records.iter().filter_map(|record| record.start).max();
            unmet.compare(
                "the last start",
                show(started),
                last.map_or("yet to come".to_owned(), show),
            );
        }
        if let Some(ended) = self.ended {
            unmet.compare("ended", ended, records.iter().filter(|it| it.end.is_some()).count());
        }
    }
}

impl Member {
    fn read(path: &Value, table: &Table) -> Result<Self, Problem> {
        fn by_resource<T, C: FromIterator<(String, T)>>(
            table: &Table,
            key: &str,
            read: impl Fn(&str, &str) -> Result<T, String>,
        ) -> Result<C, Problem> {
            let read = |entry: &Value| {
                name::check_resource(entry.key).map_err(|message| entry.key_problem(message))?;
                Ok((entry.key.to_owned(), entry.parse(|text| read(entry.key, text))?))
            };
            table.read(key, Value::entries)?.unwrap_or_default().iter().map(read).collect()
        }
        // A due need not be a whole number of anything.
        let fluid = |resource: &str, text: &str| match names::whole_unit(resource) {
            1 => quantity::number(text),
            _ => Ok(quantity::amount(resource, text)? as f64),
        };
        let [held, guarantee, max] =
            AMOUNTS.map(|(key, _)| by_resource(table, key, quantity::amount));
        let [real, effective, rank] =
            NUMBERS.map(|(key, _)| table.read(key, |it| it.parse(Figure::read)));
        Ok(Self {
            path: path.text()?.into_owned(),
            amounts: [held?, guarantee?, max?],
            numbers: [real?, effective?, rank?],
            due: by_resource(table, "due", fluid)?,
            usage: table.read("usage", Figure::of_usage)?,
        })
    }

    fn check(&self, share: Option<&Share>, unmet: &mut Unmet) {
        for ((key, of), expected) in AMOUNTS.iter().zip(&self.amounts) {
            for (resource, &expected) in expected {
                let exactly = |amount: u64| match show_amount(resource, amount as f64) {
                    shown if resource == names::MEMORY => format!("{shown} ({amount} bytes)"),
                    shown => shown,
                };
                let actual = share.and_then(|it| of(it).get(resource).copied());
                let actual = actual.or((*key != "max").then_some(0));
                unmet.compare(key, exactly(expected), actual.map_or("none".to_owned(), exactly));
            }
        }
        for ((key, of), expected) in NUMBERS.iter().zip(self.numbers) {
            unmet.figure(key, expected, share.and_then(of), "");
        }
        for (resource, expected) in &self.due {
            let actual = share.and_then(|it| it.due.get(resource)).map_or(0.0, |it| *it);
            unmet.compare("due", show_amount(resource, *expected), show_amount(resource, actual));
        }
        unmet.figure("usage", self.usage, Some(share.map_or(0.0, |it| it.usage * 100.0)), "%");
    }
}
