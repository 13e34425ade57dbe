//! Between the types of the engine, the disk and the wire.

use std::ffi::OsStr;
use std::ops::RangeInclusive;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::time::Duration;

use apportion_api::{Number, ShareRow};
use apportion_engine::{
    JobId, JobRange, MILLICPUS_PER_CPU, NodeSpec, Owner, Request, Role, Share, Submission, Time,
    UsageRecord, UsageSnapshot, names,
};
use apportion_store::records;

pub(crate) fn job_range(ids: RangeInclusive<u64>) -> JobRange {
    JobRange { first: JobId(*ids.start()), count: (ids.end() - ids.start() + 1) as u32 }
}

pub(crate) fn ids(jobs: JobRange) -> RangeInclusive<u64> {
    jobs.first.0..=jobs.last().0
}

pub(crate) fn request(job: &records::Job) -> Request {
    Request {
        millicpus: job.millicpus,
        memory: job.memory,
        gpus: job.gpus,
        gpu_model: job.gpu_model.clone(),
        custom: job.resources.clone(),
        nodes: job.nodes,
        node: None,
        time_limit: job.time_limit_ms.map(Duration::from_millis),
        protected: job.protect,
    }
}

pub(crate) fn submission(stored: &records::Submission, after: Vec<JobRange>) -> Submission {
    let job = &stored.job;
    Submission {
        jobs: job_range(stored.tasks.clone()),
        owner: Owner { queue: job.queue.clone(), user: job.user.clone(), app: job.app.clone() },
        request: request(job),
        submitted: Time::from_millis(job.submitted),
        priority: job.priority,
        throttle: job.throttle,
        after,
        notice: Duration::from_millis(job.warning.map_or(0, |(_, lead_ms)| lead_ms)),
    }
}

pub(crate) fn node_spec(node: records::Node) -> NodeSpec {
    NodeSpec { name: node.name, capacity: node.capacity, gpu_model: node.gpu_model }
}

pub(crate) fn usage_record(snapshot: UsageSnapshot) -> records::Usage {
    let member = |UsageRecord { path, average }| {
        let mut member =
            records::MemberUsage { queues: Vec::new(), user: None, app: None, average };
        for (role, name) in path {
            match role {
                Role::Queue => member.queues.push(name),
                Role::User => member.user = Some(name),
                Role::App => member.app = Some(name),
            }
        }
        member
    };
    let UsageSnapshot { at, unrecorded, capacity, members } = snapshot;
    records::Usage {
        at: at.millis(),
        unrecorded,
        capacity,
        members: members.into_iter().map(member).collect(),
    }
}

pub(crate) fn usage_snapshot(usage: records::Usage) -> UsageSnapshot {
    let member = |records::MemberUsage { queues, user, app, average }| {
        let queues = queues.into_iter().map(|name| (Role::Queue, name));
        let below = user
            .map(|name| (Role::User, name))
            .into_iter()
            .chain(app.map(|name| (Role::App, name)));
        UsageRecord { path: queues.chain(below).collect(), average }
    };
    let records::Usage { at, unrecorded, capacity, members } = usage;
    let members = members.into_iter().map(member).collect();
    UsageSnapshot { at: Time::from_millis(at), unrecorded, capacity, members }
}

/// A member of the share tree as listings have it.
pub fn share_row(share: Share) -> ShareRow {
    // Rounded, since a due carries noise in its last digits.
    let amount = |resource: String, amount: f64| {
        let number = match resource.as_str() {
            names::CPU => amount.round() / MILLICPUS_PER_CPU as f64,
            names::MEMORY => (amount / 4096.0).round() * 4096.0,
            _ => (amount * 1000.0).round() / 1000.0,
        };
        (resource, Number(number))
    };
    let held = |(resource, held): (String, u64)| match resource.as_str() {
        names::MEMORY => (resource, Number(held as f64)),
        _ => amount(resource, held as f64),
    };
    let due = |(resource, due): (String, f64)| match share.held.get(&resource) {
        Some(&same) if (due - same as f64).abs() <= due * 1e-7 => held((resource, same)),
        _ => amount(resource, due),
    };
    let kind = match share.role {
        Role::Queue => "queue",
        Role::User => "user",
        Role::App => "app",
    };
    ShareRow {
        due: share.due.into_iter().map(due).collect(),
        held: share.held.into_iter().map(held).collect(),
        path: share.path,
        kind: kind.to_owned(),
        weight: Number(share.weight),
        running: share.running,
        waiting: share.waiting,
        held_share: (share.held_share * 1e6).round() / 1e6,
        due_share: (share.due_share * 1e6).round() / 1e6,
        usage: share.usage,
    }
}

/// The full path of a job's log. With no `task`, the pattern for a whole array.
pub(crate) fn log_path(
    submission: &records::Submission,
    command: &records::Command,
    task: Option<u64>,
) -> Vec<u8> {
    let mut rest = command.output.as_ref().map_or(&b"apportion-%j.out"[..], |pattern| pattern);
    let mut name = Vec::new();
    while let [byte, tail @ ..] = rest {
        let replacement = match (byte, tail.first(), task) {
            (b'%', Some(b'%'), _) => Some("%".to_owned()),
            (b'%', Some(b'A'), _) => Some(submission.id.to_string()),
            (b'%', Some(b'j'), Some(task)) => Some(task.to_string()),
            (b'%', Some(b'a'), Some(task)) => Some(submission.index(task).unwrap_or(0).to_string()),
            _ => None,
        };
        name.extend(
            replacement.as_ref().map_or(std::slice::from_ref(byte), |text| text.as_bytes()),
        );
        rest = &tail[usize::from(replacement.is_some())..];
    }
    let directory = Path::new(OsStr::from_bytes(&command.directory));
    directory.join(OsStr::from_bytes(&name)).into_os_string().into_vec()
}
