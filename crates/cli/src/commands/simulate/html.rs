//! `--html`: one page, with plots.

use apportion_engine::Time;
use apportion_notation::name::printable;
use apportion_plot::{COLOURS, Plot, Series, Unit};
use apportion_sim::{Job, Timeline};
use itertools::Itertools;
use maud::{Markup, html};

use super::outcome::{Group, Outcome, groups};

const PERIODS: usize = 150;
const USERS_PLOTTED: usize = 15;

pub(super) fn page(name: &str, outcome: &Outcome) -> Markup {
    let runs = outcome.runs;
    let length = runs.iter().map(|run| run.report.end).max().unwrap_or_default() - Time::ZERO;
    let largest = &outcome.users[..outcome.users.len().min(COLOURS - 1)];
    let band =
        |job: Job| largest.iter().position(|it| it.name == job.user).unwrap_or(largest.len());
    let timelines = runs.iter().map(|run| run.report.timeline(length, PERIODS, band)).collect_vec();
    let seconds = timelines[0].period.as_secs_f64() * PERIODS as f64;
    let over_time = |title, unit, values: &dyn Fn(&Timeline<usize>) -> Vec<f64>| {
        let series = runs.iter().zip(&timelines);
        let series =
            series.map(|(run, it)| Series { name: run.policy.clone(), values: values(it) });
        Plot { title, unit, series: &series.collect_vec() }.lines(seconds)
    };
    let used = |it: &Timeline<usize>| {
        (0..PERIODS).map(|period| it.held.values().map(|held| held[period]).sum()).collect()
    };
    let sizes = groups(runs, |job| Some(size_class(job)), |&it| size_name(it));
    let body = html! {
        @if let Some(verdict) = outcome.verdict() { p { (verdict) } }
        .scroll { table {
            tr { th {} @for run in runs { th { (run.policy) } } }
            @for (label, values) in outcome.summary() {
                tr { td { (label) } @for value in values { td { (value) } } }
            }
        } }
        ul { @for warning in outcome.warnings() { li { (printable(&warning)) } } }

        h2 { "Share over time" }
        @for (run, timeline) in runs.iter().zip(&timelines) { (shares(&run.policy, timeline, largest, seconds)) }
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
            .scroll tabindex="0" { table {
                tr { @for heading in outcome.headings(heading) { th { (heading.trim_start_matches('>')) } } }
                @for group in groups { tr { @for cell in group.cells() { td { (cell) } } } }
            } }
        }
    };
    apportion_plot::page(&format!("Replay of {}", printable(name)), &body)
}

fn shares(policy: &str, timeline: &Timeline<usize>, largest: &[Group], seconds: f64) -> Markup {
    let names = largest.iter().map(|it| &*it.name);
    let has_rest = timeline.held.contains_key(&largest.len());
    let series =
        names.chain(has_rest.then_some("everyone else")).enumerate().map(|(band, name)| {
            let values = timeline.held.get(&band).cloned().unwrap_or_else(|| vec![0.0; PERIODS]);
            Series { name: name.to_owned(), values }
        });
    let title = &format!("CPUs held under {policy}");
    Plot { title, unit: Unit::Fraction, series: &series.collect_vec() }.stack(seconds)
}

fn waits(title: &str, outcome: &Outcome, groups: &[Group]) -> Markup {
    let series = outcome.runs.iter().enumerate().map(|(position, run)| Series {
        name: run.policy.clone(),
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
