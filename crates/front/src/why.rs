//! Why a job waits, in words.

use apportion_api::State;
use apportion_api::why::{Basis, Forecast, Why};

use crate::time;

/// An answer, ready to lay out.
#[derive(Clone, Debug)]
pub struct Answer {
    /// A sentence.
    pub headline: String,
    /// Lines under labels. A line that is indented is a command.
    pub sections: Vec<(&'static str, Vec<String>)>,
}

/// Of the job or the array with this id.
pub fn of_job(id: u64, why: &Why) -> Answer {
    let subject = if why.job == id {
        format!("Job {id}")
    } else {
        format!("Job {}, the next task of array {id},", why.job)
    };
    let headline = match why.state {
        State::Pending if why.blockers.is_empty() => format!("{subject} is about to start."),
        State::Pending => format!("{subject} is waiting{}.", in_queue(why)),
        state => format!("Job {id} does not wait: its state is {state}."),
    };
    let release = why
        .blockers
        .iter()
        .any(|it| it.kind == "held")
        .then(|| format!("apportion release {}", why.job));
    let update = (!why.options.is_empty())
        .then(|| format!("apportion update {} {}", why.submission, why.options.join(" ")));
    Answer { headline, sections: sections(why, update.into_iter().chain(release).collect()) }
}

/// Of a job that was not submitted.
pub fn of_dry_run(why: &Why) -> Answer {
    let limit = why.time_limit_s.map(|it| format!(", with a time limit of {}", time::length(it.0)));
    let outcome = if why.blockers.is_empty() { "start at once" } else { "wait" };
    let headline = format!(
        "Nothing was submitted. The job would {outcome}{}{}.",
        in_queue(why),
        limit.unwrap_or_default()
    );
    let command =
        (!why.options.is_empty()).then(|| format!("submit with {}", why.options.join(" ")));
    Answer { headline, sections: sections(why, Vec::from_iter(command)) }
}

fn in_queue(why: &Why) -> String {
    if why.queue.is_empty() { String::new() } else { format!(" in queue {}", why.queue) }
}

fn sections(why: &Why, commands: Vec<String>) -> Vec<(&'static str, Vec<String>)> {
    if why.blockers.is_empty() {
        return Vec::new();
    }
    let changes = why
        .changes
        .iter()
        .enumerate()
        .map(|(index, it)| format!("{}{it}", if index > 0 { "and " } else { "" }));
    vec![
        ("blocked by", why.blockers.iter().map(|it| it.text.clone()).collect()),
        ("standing", why.standing.clone()),
        ("ahead of it", vec![why.ahead.clone()]),
        ("forecast", forecast(why.forecast)),
        ("to start now", changes.chain(commands.iter().map(|it| format!("  {it}"))).collect()),
    ]
}

fn forecast(forecast: Option<Forecast>) -> Vec<String> {
    let Some(Forecast { start, in_s, basis }) = forecast else {
        return vec!["it does not start until someone changes something".to_owned()];
    };
    let (delay, time) = (time::length(in_s), time::show(start));
    let when = match basis {
        Basis::Simulated => format!("starts in {delay}, at {time}"),
        Basis::Extrapolated => format!("starts in roughly {delay}, around {time}"),
        Basis::NotBefore => format!("starts in more than {delay}, after {time}"),
    };
    vec![
        when,
        "if nothing else arrives, cycles run, and jobs run to their time limits (24h with none); \
         sooner if they end sooner"
            .to_owned(),
    ]
}
