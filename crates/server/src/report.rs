//! Adds the days' totals up into a report.

use std::collections::BTreeMap;

use apportion_api::report::{Grouping, ReportQuery, ReportRow};
use apportion_engine::{MILLICPUS_PER_CPU, Queue, names};
use apportion_store::records::Totals;
use apportion_store::{Account, Reader};

use crate::scheduler::Fault;

const HOUR: f64 = 3600.0;
const GIBIBYTE: f64 = (1_u64 << 30) as f64;

/// Month, day, queue and user.
type Group = (Option<u32>, Option<u32>, Option<String>, Option<String>);

/// The rows, and what they come to.
pub(crate) fn report(
    store: &Reader,
    query: &ReportQuery,
) -> Result<(Vec<ReportRow>, ReportRow), Fault> {
    let [by_month, by_day, by_queue, by_user] = Grouping::ALL.map(|it| query.by.contains(&it));
    let mut groups = BTreeMap::<Group, Totals>::new();
    groups.extend(query.by.is_empty().then(Default::default));
    let days = query.from.unwrap_or(0)..=query.to.unwrap_or(u32::MAX);
    store.totals(days, |day, Account { queue, user }, totals| {
        if query.user.as_ref().is_none_or(|it| *it == user)
            && query
                .queue
                .as_ref()
                .is_none_or(|it| Queue::is_within(&queue, it.trim_end_matches('/')))
        {
            let group = (
                by_month.then_some(day / 100),
                by_day.then_some(day),
                by_queue.then_some(queue),
                by_user.then_some(user),
            );
            add(groups.entry(group).or_default(), totals);
        }
    })?;
    let mut total = Totals::default();
    groups.values().for_each(|it| add(&mut total, it.clone()));
    Ok((
        groups.into_iter().map(|(group, totals)| row(group, totals)).collect(),
        row(Group::default(), total),
    ))
}

fn add(sum: &mut Totals, more: Totals) {
    let Totals {
        held,
        cpu,
        memory,
        lost,
        started,
        waited,
        longest_wait,
        succeeded,
        failed,
        cancelled,
        evictions,
    } = more;
    held.into_iter()
        .for_each(|(resource, amount)| *sum.held.entry(resource).or_default() += amount);
    sum.cpu = (sum.cpu.0 + cpu.0, sum.cpu.1 + cpu.1);
    sum.memory = (sum.memory.0 + memory.0, sum.memory.1 + memory.1);
    sum.lost += lost;
    sum.started += started;
    sum.waited += waited;
    sum.longest_wait = sum.longest_wait.max(longest_wait);
    sum.succeeded += succeeded;
    sum.failed += failed;
    sum.cancelled += cancelled;
    sum.evictions += evictions;
}

/// Sums and corrections leave noise in the last digits.
fn rounded(figure: f64) -> f64 {
    (figure * 1e9).round().max(0.0) / 1e9
}

fn hours(resource: &str, amount_seconds: f64) -> f64 {
    let unit = match resource {
        names::CPU => MILLICPUS_PER_CPU as f64,
        names::MEMORY => GIBIBYTE,
        _ => 1.0,
    };
    rounded(amount_seconds / unit / HOUR)
}

fn row((month, day, queue, user): Group, mut totals: Totals) -> ReportRow {
    let show_month = |month: u32| format!("{:04}-{:02}", month / 100, month % 100);
    let ratio = |(whole, part): (f64, f64)| (whole > 0.0).then(|| rounded(part / whole));
    for resource in [names::CPU, names::MEMORY, names::GPU] {
        totals.held.entry(resource.to_owned()).or_default();
    }
    ReportRow {
        month: month.map(show_month),
        day: day.map(|day| format!("{}-{:02}", show_month(day / 100), day % 100)),
        queue,
        user,
        hours: totals.held.iter().map(|(it, &amount)| (it.clone(), hours(it, amount))).collect(),
        started: totals.started,
        mean_wait_s: ratio((totals.started as f64, totals.waited)),
        max_wait_s: (totals.started > 0).then_some(totals.longest_wait),
        succeeded: totals.succeeded,
        failed: totals.failed,
        cancelled: totals.cancelled,
        evictions: totals.evictions,
        lost_cpu_hours: hours(names::CPU, totals.lost),
        cpu_efficiency: ratio(totals.cpu),
        memory_efficiency: ratio(totals.memory),
    }
}
