//! One run, or two to compare, as tables and as JSON.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use apportion_api::{Number, ShareRow};
use apportion_engine::Time;
use apportion_front::rows::share_row;
use apportion_notation::quantity::{show_duration, show_number};
use apportion_sim::{Figures, Job, Report};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::commands::shares;
use crate::table::{Table, stdout};

/// A terminal gets this many rows of a table.
const MOST_ROWS: usize = 20;

pub(super) struct Run<'a> {
    /// What to call it.
    pub(super) policy: String,
    pub(super) report: Report<'a>,
}

/// A user's or a queue's figures in each run.
pub(super) struct Group {
    pub(super) name: String,
    pub(super) runs: Vec<Figures>,
}

pub(super) struct Outcome<'a> {
    pub(super) runs: &'a [Run<'a>],
    /// The largest first.
    pub(super) users: Vec<Group>,
    pub(super) queues: Vec<Group>,
    is_log: bool,
}

/// Joins the groups that `group_of` forms in each run. A job that either policy refuses is in none,
/// or refusing work would look like serving it well.
pub(super) fn groups<'a, Key: Ord>(
    runs: &'a [Run],
    group_of: impl Fn(Job<'a>) -> Option<Key>,
    name: impl Fn(&Key) -> String,
) -> Vec<Group> {
    let is_in_all = |job: &Job| runs.iter().all(|run| run.report.accepted(job.id));
    let group_of = |job| Some(job).filter(is_in_all).and_then(&group_of);
    let each = runs.iter().map(|run| run.report.figures(group_of)).collect_vec();
    let runs = |key| each.iter().map(|it| it.get(key).cloned().unwrap_or_default()).collect();
    let keys = each.iter().map(BTreeMap::keys).kmerge().dedup();
    keys.map(|key| Group { name: name(key), runs: runs(key) }).collect()
}

fn seconds(duration: Duration) -> Number {
    Number(duration.as_millis() as f64 / 1000.0)
}

fn brief(duration: Duration) -> String {
    show_duration(Duration::from_millis(duration.as_millis() as u64))
}

impl Group {
    /// How much longer it waits in the second run, in seconds.
    pub(super) fn change(&self) -> Option<f64> {
        let [first, second] = &self.runs[..] else { return None };
        Some(seconds(second.mean_wait).0 - seconds(first.mean_wait).0)
    }

    /// Jobs, CPU hours, the figures that `headings` names, and the change.
    pub(super) fn cells(&self) -> [String; 7] {
        let each =
            |show: &dyn Fn(&Figures) -> String| self.runs.iter().map(show).dedup().join(" → ");
        let change =
            self.change().map(|change| match brief(Duration::from_secs_f64(change.abs())) {
                _ if change == 0.0 => "same".to_owned(),
                amount if change < 0.0 => format!("gains {amount}"),
                amount => format!("loses {amount}"),
            });
        [
            self.name.clone(),
            each(&|it| it.jobs.to_string()),
            each(&|it| show_number(it.cpu_hours, 1)),
            each(&|it| brief(it.mean_wait)),
            each(&|it| brief(it.max_wait)),
            each(&|it| it.evictions.to_string()),
            change.unwrap_or_default(),
        ]
    }

    fn json(&self, run: usize) -> Value {
        let Figures { jobs, cpu_hours, mean_wait, max_wait, evictions } = self.runs[run];
        json!({
            "name": self.name,
            "jobs": jobs,
            "cpu_hours": cpu_hours,
            "mean_wait_s": seconds(mean_wait),
            "max_wait_s": seconds(max_wait),
            "evictions": evictions,
        })
    }
}

impl<'a> Outcome<'a> {
    pub(super) fn new(runs: &'a [Run<'a>], is_log: bool) -> Self {
        // A queue is the same jobs in both runs: those that the policy with more queues puts there.
        let placements = runs.iter().rev().map(|run| run.report.placement());
        let placement = placements.max_by_key(|it| it.queues()).expect("there is a run");
        let by = |group_of: &dyn Fn(Job<'a>) -> Option<&'a str>| {
            let mut groups = groups(runs, group_of, ToString::to_string);
            groups.sort_by(|a, b| b.runs[0].cpu_hours.total_cmp(&a.runs[0].cpu_hours));
            groups
        };
        let (users, queues) = (by(&|job| Some(job.user)), by(&|job| placement.queue_of(job.id)));
        Self { runs, users, queues, is_log }
    }

    /// One that holds for only one of two policies names it.
    pub(super) fn warnings(&self) -> Vec<String> {
        let is_common = |it: &String| self.runs.iter().all(|run| run.report.warnings.contains(it));
        let all =
            self.runs.iter().flat_map(|run| run.report.warnings.iter().map(move |it| (run, it)));
        let text = |(run, it): (&Run, &String)| match is_common(it) {
            true => it.clone(),
            false => format!("under {}, {it}", run.policy),
        };
        all.map(text).unique().collect()
    }

    /// The summary's rows: a label, and a value for each run.
    pub(super) fn summary(&self) -> Vec<(&'static str, Vec<String>)> {
        fn percent(fraction: f64) -> String {
            format!("{}%", show_number(fraction * 100.0, 2))
        }
        type Row = (&'static str, fn(&Report) -> String);
        let rows: [Row; 9] = [
            ("jobs", |Report { summary: it, .. }| {
                format!("{} ({} still waiting), and {} skipped", it.jobs, it.waiting, it.skipped)
            }),
            ("mean wait", |it| brief(it.summary.mean_wait)),
            ("median user's mean wait", |it| brief(it.median_user_wait())),
            ("light users' wait, 9 in 10", |it| brief(it.light_user_wait())),
            ("longest wait", |it| brief(it.summary.max_wait)),
            ("mean bounded slowdown", |it| show_number(it.summary.mean_bounded_slowdown, 2)),
            ("utilization", |it| percent(it.summary.utilization)),
            ("evictions", |it| it.summary.evictions.to_string()),
            ("lost work", |it| percent(it.summary.lost_work)),
        ];
        rows.map(|(label, show)| (label, self.runs.iter().map(|it| show(&it.report)).collect()))
            .into()
    }

    /// Who would gain by the second policy, in a sentence.
    pub(super) fn verdict(&self) -> Option<String> {
        let count = |is: fn(f64) -> bool| {
            self.users.iter().filter_map(Group::change).filter(|&it| is(it)).count()
        };
        let shared: u64 = self.users.iter().map(|user| user.runs[0].jobs).sum();
        let caveat = self.runs.iter().any(|run| run.report.summary.jobs != shared).then(|| {
            format!(" That is of the {shared} jobs that both accept, and one that refuses others has more room for them.")
        });
        Some(format!(
            "From {} to {}, the mean wait falls for {} of {} users, and rises for {}.{}",
            self.runs[0].policy,
            self.runs.get(1)?.policy,
            count(|change| change < 0.0),
            self.users.len(),
            count(|change| change > 0.0),
            caveat.unwrap_or_default(),
        ))
    }

    pub(super) fn headings(&self, first: &'static str) -> [&'static str; 7] {
        let change = if self.runs.len() > 1 { "CHANGE PER JOB" } else { "" };
        [first, ">JOBS", ">CPU HOURS", ">MEAN WAIT", ">LONGEST", ">EVICTIONS", change]
    }

    /// Users, and queues unless all is under the root.
    pub(super) fn tables(&self) -> impl Iterator<Item = (&'static str, &[Group])> {
        let has_queues = self.queues.iter().any(|queue| queue.name != "/");
        [("USER", &self.users[..])]
            .into_iter()
            .chain(has_queues.then_some(("QUEUE", &self.queues[..])))
    }

    pub(super) fn print(&self) -> io::Result<()> {
        let (mut out, report) = (stdout(), &self.runs[0].report);
        let is_comparison = self.runs.len() > 1;
        if !self.is_log && !is_comparison {
            let end = show_duration(report.end - Time::ZERO);
            writeln!(out, "After {end}:\n\n{}", shares::draw(&share_rows(report)))?;
        }
        let mut table = Table::new(["", "", ""]);
        let names =
            is_comparison.then(|| ("", self.runs.iter().map(|it| it.policy.clone()).collect()));
        for (label, values) in names.into_iter().chain(self.summary()) {
            let value = |run: usize| values.get(run).cloned().unwrap_or_default();
            table.push([label.to_owned(), value(0), value(1)]);
        }
        write!(out, "{}", table.render())?;
        if let Some(verdict) = self.verdict() {
            writeln!(out, "\n{}", apportion_notation::name::printable(&verdict))?;
        }
        for (heading, groups) in self.tables().filter(|_| self.is_log || is_comparison) {
            write!(out, "\n{}", self.draw(heading, groups))?;
        }
        out.flush()
    }

    /// The largest groups, or in a comparison those that gain and lose most.
    fn draw(&self, heading: &'static str, groups: &[Group]) -> String {
        let change = |group: &&Group| group.change().unwrap_or(0.0);
        let mut shown =
            groups.iter().sorted_by(|a, b| change(a).total_cmp(&change(b))).collect_vec();
        let hidden = shown.len().saturating_sub(MOST_ROWS);
        let (gap, which) = match self.runs.len() {
            1 => (shown.len() - hidden, "smaller"),
            _ => ((shown.len() - hidden) / 2, "in between"),
        };
        shown.drain(gap..gap + hidden);
        let mut table = Table::new(self.headings(heading));
        shown.into_iter().for_each(|group| table.push(group.cells()));
        let rest = format!("{hidden} more are {which}; --html and --json have them all.\n");
        table.render() + if hidden > 0 { &rest } else { "" }
    }

    pub(super) fn json(&self) -> Value {
        let mut runs = self.runs.iter().enumerate().map(|(run, Run { report, .. })| {
            let summary = &report.summary;
            json!({
                "shares": share_rows(report),
                "summary": {
                    "jobs": summary.jobs,
                    "skipped": summary.skipped,
                    "waiting": summary.waiting,
                    "mean_wait_s": seconds(summary.mean_wait),
                    "median_user_wait_s": seconds(report.median_user_wait()),
                    "light_user_wait_s": seconds(report.light_user_wait()),
                    "max_wait_s": seconds(summary.max_wait),
                    "mean_bounded_slowdown": summary.mean_bounded_slowdown,
                    "utilization": summary.utilization,
                    "evictions": summary.evictions,
                    "lost_work": summary.lost_work,
                },
                "users": self.users.iter().map(|it| it.json(run)).collect_vec(),
                "queues": self.queues.iter().map(|it| it.json(run)).collect_vec(),
                "warnings": report.warnings,
            })
        });
        let mut first = runs.next().expect("there is a run");
        runs.for_each(|second| first["compared"] = second);
        first
    }
}

fn share_rows(report: &Report) -> Vec<ShareRow> {
    report.shares.iter().cloned().map(share_row).collect()
}
