//! A job as Slurm's listings show it.

use apportion_api::{JobRow, Private, State};
use apportion_front::time;
use itertools::Itertools;

use super::values::{show_length, show_size, show_time};
use super::{hosts, values};
use crate::connection::last_id;
use crate::values::show_indexes;

/// Each in full and in short, and which of ours it is. Those with none may be asked for, and never occur.
pub(super) const STATES: [(&str, &str, Option<State>); 18] = [
    ("PENDING", "PD", Some(State::Pending)),
    ("RUNNING", "R", Some(State::Running)),
    ("COMPLETED", "CD", Some(State::Succeeded)),
    ("CANCELLED", "CA", Some(State::Cancelled)),
    ("FAILED", "F", Some(State::Failed)),
    ("TIMEOUT", "TO", Some(State::Failed)),
    ("OUT_OF_MEMORY", "OOM", Some(State::Failed)),
    ("NODE_FAIL", "NF", Some(State::Cancelled)),
    ("COMPLETING", "CG", None),
    ("CONFIGURING", "CF", None),
    ("SUSPENDED", "S", None),
    ("STOPPED", "ST", None),
    ("PREEMPTED", "PR", None),
    ("REQUEUED", "RQ", None),
    ("RESIZING", "RS", None),
    ("REVOKED", "RV", None),
    ("BOOT_FAIL", "BF", None),
    ("DEADLINE", "DL", None),
];
pub(super) const NULL: &str = "(null)";

pub(super) fn state(row: &JobRow) -> (&'static str, &'static str) {
    let full = match (row.state, row.ending.as_deref()) {
        (State::Failed, Some("time_limit")) => Some("TIMEOUT"),
        (State::Failed, Some("out_of_memory")) => Some("OUT_OF_MEMORY"),
        (State::Cancelled, Some("node")) => Some("NODE_FAIL"),
        _ => None,
    };
    let found =
        STATES.iter().find(|it| it.2 == Some(row.state) && full.is_none_or(|full| full == it.0));
    found.map(|it| (it.0, it.1)).expect("each of ours has one")
}

pub(super) fn partition<'a>(row: &'a JobRow, default: &'a str) -> &'a str {
    row.notes.get("partition").map_or(default, String::as_str)
}

pub(super) fn quality(row: &JobRow) -> &str {
    row.qos.as_deref().unwrap_or("normal")
}

/// One line of a listing: a job, a task, or tasks of an array that have yet to start.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub(super) row: &'a JobRow,
    /// All of those tasks; otherwise empty.
    pub waiting: &'a [JobRow],
    pub(super) default_partition: &'a str,
    /// Only if a field needs it, and the caller may see it.
    pub(super) private: Option<&'a Private>,
}

pub(super) fn entries<'a>(
    rows: &'a [JobRow],
    default_partition: &'a str,
    folds: bool,
) -> impl Iterator<Item = Entry<'a>> {
    let is_folded = move |it: &JobRow| {
        folds && it.index.is_some() && it.attempts == 0 && it.state == State::Pending
    };
    let alike = rows.chunk_by(move |a, b| {
        is_folded(a) && is_folded(b) && a.array == b.array && a.wait == b.wait
    });
    alike.map(move |all| Entry {
        row: &all[0],
        waiting: if is_folded(&all[0]) { all } else { &[] },
        default_partition,
        private: None,
    })
}

impl Entry<'_> {
    pub(super) fn indexes(&self) -> Option<String> {
        let throttle = self.row.throttle.map(|it| format!("%{it}")).unwrap_or_default();
        match self.waiting {
            [] => self.row.index.map(|it| it.to_string()),
            all => {
                let run = |it: &JobRow| it.index.map(|first| (first, first + last_id(it) - it.id));
                Some(show_indexes(all.iter().filter_map(run)) + &throttle)
            }
        }
    }

    pub(super) fn id(&self) -> String {
        match self.row.array.zip(self.indexes()) {
            Some((array, index)) if self.waiting.is_empty() => format!("{array}_{index}"),
            Some((array, indexes)) => format!("{array}_[{indexes}]"),
            None => self.row.id.to_string(),
        }
    }

    pub(super) fn note(&self, name: &str, otherwise: &str) -> String {
        self.row.notes.get(name).map_or(otherwise, String::as_str).to_owned()
    }

    pub(super) fn partition(&self) -> String {
        partition(self.row, self.default_partition).to_owned()
    }

    pub(super) fn cpus(&self) -> u64 {
        self.row.cpus.0.ceil() as u64 * u64::from(self.row.node_count)
    }

    pub(super) fn nodes(&self) -> String {
        hosts::compress(&self.row.nodes)
    }

    pub(super) fn memory(&self) -> String {
        let per_cpu = self.row.notes.get("mem-per-cpu").and_then(|it| values::size(it));
        per_cpu.or(self.row.memory).map_or("0".to_owned(), show_size)
    }

    pub(super) fn resources(&self) -> String {
        let nodes = u64::from(self.row.node_count);
        let memory =
            self.row.memory.map(|it| format!("mem={}", show_size(it.saturating_mul(nodes))));
        let gpus = (self.row.gpus > 0).then(|| format!("gres/gpu={}", self.row.gpus * nodes));
        [Some(format!("cpu={}", self.cpus())), gpus, memory, Some(format!("node={nodes}"))]
            .into_iter()
            .flatten()
            .join(",")
    }

    pub(super) fn elapsed(&self) -> f64 {
        self.row.started.map_or(0.0, |start| self.row.ended.unwrap_or_else(time::now) - start)
    }

    pub(super) fn limit(&self, is_full: bool) -> String {
        self.row.time_limit_s.map_or("UNLIMITED".to_owned(), |it| show_length(it.0, is_full))
    }

    /// When it did, or when its limit is.
    pub(super) fn end(&self) -> Option<f64> {
        self.row.ended.or(self
            .row
            .started
            .zip(self.row.time_limit_s)
            .map(|(start, limit)| start + limit.0))
    }

    pub(super) fn exit_code(&self) -> String {
        match (
            self.row.exit_code.unwrap_or(0),
            self.row.ending.is_some() || self.row.state == State::Cancelled,
        ) {
            (code @ 129.., true) => format!("0:{}", code - 128),
            (code, _) => format!("{code}:0"),
        }
    }

    pub(super) fn reason(&self) -> &'static str {
        match self.row.wait.as_deref() {
            Some("held") => "JobHeldUser",
            Some("dependency") => "Dependency",
            Some("begin") => "BeginTime",
            Some("throttle") => "JobArrayTaskLimit",
            Some("maintenance" | "nodes_down") => "ReqNodeNotAvail",
            Some("max" | "limit" | "max_protected") => "AssociationResourceLimit",
            Some("counted") => "Licenses",
            Some("reserved" | "paused") => "Priority",
            Some("next_cycle") | None => match state(self.row).0 {
                "FAILED" => "NonZeroExitCode",
                "TIMEOUT" => "TimeLimit",
                "OUT_OF_MEMORY" => "OutOfMemory",
                _ => "None",
            },
            Some(_) => "Resources",
        }
    }

    pub(super) fn dependency(&self) -> String {
        let stated = self
            .row
            .notes
            .get("dependency")
            .filter(|_| self.row.wait.as_deref() == Some("dependency"));
        stated.map_or(NULL.to_owned(), |it| format!("{it}(unfulfilled)"))
    }

    pub(super) fn private(&self, part: fn(&Private) -> String) -> String {
        self.private.map_or(NULL.to_owned(), part)
    }
}

pub(super) fn time_or(seconds: Option<f64>, otherwise: &str) -> String {
    seconds.map_or(otherwise.to_owned(), show_time)
}
