//! `--html`: one page, with plots.

use apportion_engine::Time;
use apportion_notation::name::printable;
use apportion_plot::{COLOURS, Extent, Plot, Series, Unit, table};
use apportion_sim::{Job, Timeline};
use itertools::Itertools;
use maud::{Markup, html};

use super::outcome::{Group, Outcome, groups};

const PERIODS: usize = 150;
const USERS_PLOTTED: usize = 15;

pub(super) fn page(name: &str, outcome: &Outcome) -> Markup {
    apportion_plot::page(&format!("Replay of {}", printable(name)), &body(outcome))
}

pub(super) fn body(outcome: &Outcome) -> Markup {
    let runs = outcome.runs;
    let length = runs.iter().map(|run| run.report.end).max().unwrap_or_default() - Time::ZERO;
    let largest = &outcome.users[..outcome.users.len().min(COLOURS - 1)];
    let band =
        |job: Job| largest.iter().position(|it| it.name == job.user).unwrap_or(largest.len());
    let timelines = runs.iter().map(|run| run.report.timeline(length, PERIODS, band)).collect_vec();
    let extent = Extent::Lasting(timelines[0].period.as_secs_f64() * PERIODS as f64);
    let over_time = |title, unit, values: &dyn Fn(&Timeline<usize>) -> Vec<f64>| {
        let series = runs.iter().zip(&timelines);
        let series = series.enumerate().map(|(colour, (run, it))| Series {
            name: run.policy.clone(),
            colour,
            values: values(it),
        });
        Plot { title, unit, series: &series.collect_vec() }.lines(extent)
    };
    let used = |it: &Timeline<usize>| {
        (0..PERIODS).map(|period| it.held.values().map(|held| held[period]).sum()).collect()
    };
    let sizes = groups(runs, |job| Some(size_class(job)), |&it| size_name(it));
    let policies =
        [String::new()].into_iter().chain(runs.iter().map(|run| format!(">{}", run.policy)));
    let summary = outcome
        .summary()
        .into_iter()
        .map(|(label, values)| [label.to_owned()].into_iter().chain(values));
    html! {
        @if let Some(verdict) = outcome.verdict() { p { (verdict) } }
        (table(&policies.collect_vec(), summary))
        ul { @for warning in outcome.warnings() { li { (printable(&warning)) } } }

        h2 { "Share over time" }
        @for (run, timeline) in runs.iter().zip(&timelines) { (shares(&run.policy, timeline, largest, extent)) }
        h2 { "Waits" }
        (waits("Mean wait of the largest users", outcome, &outcome.users[..outcome.users.len().min(USERS_PLOTTED)]))
        (waits("Mean wait by a job's CPUs", outcome, &sizes))
        h2 { "Utilization" }
        (over_time("CPUs held", Unit::Fraction, &used))
        h2 { "Evictions" }
        (over_time("Evictions in each period", Unit::Count, &|it| it.evictions.clone()))
        (over_time("CPUs held by work that was later lost", Unit::Fraction, &|it| it.lost.clone()))

        @for (heading, groups) in outcome.tables() {
            h2 { "By " (heading.to_lowercase()) }
            (table(&outcome.headings(heading), groups.iter().map(Group::cells)))
        }
    }
}

fn shares(policy: &str, timeline: &Timeline<usize>, largest: &[Group], extent: Extent) -> Markup {
    let names = largest.iter().map(|it| &*it.name);
    let has_rest = timeline.held.contains_key(&largest.len());
    let series =
        names.chain(has_rest.then_some("everyone else")).enumerate().map(|(band, name)| {
            let values = timeline.held.get(&band).cloned().unwrap_or_else(|| vec![0.0; PERIODS]);
            Series { name: name.to_owned(), colour: band, values }
        });
    let title = &format!("CPUs held under {policy}");
    Plot { title, unit: Unit::Fraction, series: &series.collect_vec() }.stack(extent)
}

fn waits(title: &str, outcome: &Outcome, groups: &[Group]) -> Markup {
    let series = outcome.runs.iter().enumerate().map(|(position, run)| Series {
        name: run.policy.clone(),
        colour: position,
        values: groups.iter().map(|it| it.runs[position].mean_wait.as_secs_f64()).collect(),
    });
    let names = groups.iter().map(|it| it.name.clone()).collect_vec();
    Plot { title, unit: Unit::Seconds, series: &series.collect_vec() }.bars(&names)
}

/// The power of two that its CPUs do not exceed.
fn size_class(job: Job) -> u64 {
    (job.cpus.ceil() as u64).next_power_of_two()
}

fn size_name(most: u64) -> String {
    match most {
        1 => "up to 1".to_owned(),
        2 => "2".to_owned(),
        _ => format!("{} to {most}", most / 2 + 1),
    }
}
