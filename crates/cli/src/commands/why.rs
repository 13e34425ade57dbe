//! `why`, and the same answer for `submit --dry-run`.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use apportion_api::State;
use apportion_api::why::{Basis, Forecast, Why};
use apportion_notation::name::printable;
use apportion_notation::quantity::show_duration;

use super::show::Show;
use crate::connection::Connection;
use crate::table::{Table, print_json};
use crate::time;

pub(crate) fn why(mut connection: Connection, &Show { id, format }: &Show) -> Result<()> {
    let why = connection.why(id)?;
    if format.json {
        return Ok(print_json(&why)?);
    }
    let subject = if why.job == id {
        format!("Job {id}")
    } else {
        format!("Job {}, the next task of array {id},", why.job)
    };
    let headline = match why.state {
        State::Pending if why.blockers.is_empty() => format!("{subject} is about to start."),
        State::Pending => format!("{subject} is waiting{}.", in_queue(&why)),
        state => format!("Job {id} does not wait: its state is {state}."),
    };
    let release = why
        .blockers
        .iter()
        .any(|it| it.kind == "held")
        .then(|| format!("apportion release {}", why.job));
    let update = (!why.options.is_empty())
        .then(|| format!("apportion update {} {}", why.submission, why.options.join(" ")));
    print(&headline, &why, update.into_iter().chain(release).collect())
}

pub(crate) fn print_dry_run(why: &Why) -> Result<()> {
    let limit = why.time_limit_s.map(|it| {
        format!(", with a time limit of {}", show_duration(Duration::from_secs_f64(it.0)))
    });
    let outcome = if why.blockers.is_empty() { "start at once" } else { "wait" };
    let headline = format!(
        "Nothing was submitted. The job would {outcome}{}{}.",
        in_queue(why),
        limit.unwrap_or_default()
    );
    print(
        &headline,
        why,
        Vec::from_iter(
            (!why.options.is_empty()).then(|| format!("submit with {}", why.options.join(" "))),
        ),
    )
}

fn in_queue(why: &Why) -> String {
    if why.queue.is_empty() { String::new() } else { format!(" in queue {}", why.queue) }
}

fn print(headline: &str, why: &Why, commands: Vec<String>) -> Result<()> {
    writeln!(std::io::stdout(), "{}", printable(headline))?;
    if why.blockers.is_empty() {
        return Ok(());
    }
    let changes = why
        .changes
        .iter()
        .enumerate()
        .map(|(index, it)| format!("{}{it}", if index > 0 { "and " } else { "" }));
    let sections = [
        ("blocked by", why.blockers.iter().map(|it| it.text.clone()).collect()),
        ("standing", why.standing.clone()),
        ("ahead of it", vec![why.ahead.clone()]),
        ("forecast", describe(why.forecast)),
        ("to start now", changes.chain(commands.iter().map(|it| format!("  {it}"))).collect()),
    ];
    let mut table = Table::new(["", ""]);
    table.push(Default::default());
    for (label, lines) in sections {
        let labels = [label].into_iter().chain(std::iter::repeat(""));
        labels.zip(lines).for_each(|(label, line)| table.push([label.to_owned(), line]));
    }
    Ok(table.print()?)
}

fn describe(forecast: Option<Forecast>) -> Vec<String> {
    let Some(Forecast { start, in_s, basis }) = forecast else {
        return vec!["it does not start until someone changes something".to_owned()];
    };
    let (delay, time) =
        (show_duration(Duration::try_from_secs_f64(in_s).unwrap_or_default()), time::show(start));
    let when = match basis {
        Basis::Simulated => format!("starts in {delay}, at {time}"),
        Basis::Extrapolated => format!("starts in roughly {delay}, around {time}"),
        Basis::NotBefore => format!("starts in more than {delay}, after {time}"),
    };
    vec![
        when,
        "if nothing else arrives, cycles run, and jobs run to their time limits (24h with none)"
            .to_owned(),
    ]
}
