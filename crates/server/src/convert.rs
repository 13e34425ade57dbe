//! Between the types of the engine, the disk and the wire.

use std::ops::RangeInclusive;
use std::time::Duration;

use apportion_api::node::Accepts;
use apportion_api::roster::Trust;
use apportion_api::{Audience, Credentials, Warning};
use apportion_engine::{
    Constraint, Credential, Fading, JobId, JobRange, Lag, Owner, Request, Role, Step, Submission,
    Time, UsageSnapshot, Windows,
};
use apportion_notation::label;
use apportion_store::{Account, records};

/// A hundred years.
pub(crate) const LONGEST_MS: u64 = 100 * 366 * 24 * 60 * 60 * 1000;

pub(crate) fn seconds(millis: u64) -> f64 {
    Duration::from_millis(millis).as_secs_f64()
}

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
        only_nodes: job.only_nodes.clone(),
        except_nodes: job.except_nodes.clone(),
        constraint: label::constraint(&job.constraint)
            .expect("it was checked before it was stored"),
        time_limit: job.time_limit_ms.map(Duration::from_millis),
        protected: job.protect,
    }
}

pub(crate) fn account(job: &records::Job) -> Account {
    Account { queue: job.queue.clone(), user: job.user.clone() }
}

pub(crate) fn owner(job: &records::Job) -> Owner {
    Owner {
        queue: job.queue.clone(),
        user: job.user.clone(),
        app: job.app.clone(),
        group: job.group.clone(),
        class: job.class.clone(),
        qos: job.qos.clone(),
        nice: job.nice,
    }
}

/// `barriers` keep it off the nodes that would refuse its user.
pub(crate) fn submission(
    stored: &records::Submission,
    after: Vec<JobRange>,
    barriers: Constraint,
) -> Submission {
    let (job, mut request) = (&stored.job, request(&stored.job));
    request.constraint.0.extend(barriers.0);
    Submission {
        jobs: job_range(stored.tasks.clone()),
        owner: owner(job),
        request,
        submitted: Time::from_millis(job.submitted),
        priority: job.priority,
        throttle: job.throttle,
        after,
        notice: Duration::from_millis(job.warning.map_or(0, |(_, lead_ms)| lead_ms)),
    }
}

pub(crate) fn accepts(record: records::Accepts) -> Accepts {
    match record {
        records::Accepts::Everyone => Accepts::Everyone,
        records::Accepts::AllButRoot => Accepts::AllButRoot,
        records::Accepts::Only(uid) => Accepts::Only(uid),
    }
}

pub(crate) fn accepts_record(accepts: Accepts) -> records::Accepts {
    match accepts {
        Accepts::Everyone => records::Accepts::Everyone,
        Accepts::AllButRoot => records::Accepts::AllButRoot,
        Accepts::Only(uid) => records::Accepts::Only(uid),
    }
}

pub(crate) fn trust(record: records::Trust) -> Trust {
    match record {
        records::Trust::Jobs => Trust::Jobs,
        records::Trust::Users => Trust::Users,
        records::Trust::Admins => Trust::Admins,
    }
}

pub(crate) fn trust_record(trust: Trust) -> records::Trust {
    match trust {
        Trust::Jobs => records::Trust::Jobs,
        Trust::Users => records::Trust::Users,
        Trust::Admins => records::Trust::Admins,
    }
}

/// Its queues, its user and its app.
fn path_parts(path: Vec<Step>) -> (Vec<String>, Option<String>, Option<String>) {
    let (mut queues, mut user, mut app) = (Vec::new(), None, None);
    for (role, name) in path {
        match role {
            Role::Queue => queues.push(name),
            Role::User => user = Some(name),
            Role::App => app = Some(name),
        }
    }
    (queues, user, app)
}

fn path_from(queues: Vec<String>, user: Option<String>, app: Option<String>) -> Vec<Step> {
    let queues = queues.into_iter().map(|name| (Role::Queue, name));
    queues.chain(user.map(|it| (Role::User, it))).chain(app.map(|it| (Role::App, it))).collect()
}

pub(crate) fn usage_record(snapshot: UsageSnapshot) -> records::Usage {
    let member = |(path, history)| {
        let (queues, user, app) = path_parts(path);
        records::MemberUsage { queues, user, app, history }
    };
    let lag = |(path, Lag { owed, last_moved })| {
        let (queues, user, _) = path_parts(path);
        Some(records::Lag { queues, user: user?, owed, last_moved: last_moved.millis() })
    };
    let UsageSnapshot { at, fading, capacity, coverage, members, tags, budget_repaid, lags } =
        snapshot;
    let fading = match fading {
        Fading::Off => records::Fading::Off,
        Fading::HalfLife(half_life) => {
            records::Fading::HalfLife { ms: half_life.as_millis() as u64 }
        }
        Fading::Windows(Windows { length, count, decay }) => {
            records::Fading::Windows { length_ms: length.as_millis() as u64, count, decay }
        }
    };
    let members = members.into_iter().map(member).collect();
    let tags =
        tags.into_iter().map(|(kind, name, history)| (kind.to_string(), name, history)).collect();
    records::Usage {
        at: at.millis(),
        fading,
        capacity,
        coverage,
        members,
        tags,
        budget_repaid: budget_repaid.millis(),
        lags: lags.into_iter().filter_map(lag).collect(),
    }
}

pub(crate) fn usage_snapshot(usage: records::Usage) -> UsageSnapshot {
    let member = |records::MemberUsage { queues, user, app, history }| {
        (path_from(queues, user, app), history)
    };
    let tag = |(kind, name, history): (String, _, _)| {
        Some((Credential::TAGS.into_iter().find(|it| it.word() == kind)?, name, history))
    };
    let lag = |records::Lag { queues, user, owed, last_moved }| {
        (
            path_from(queues, Some(user), None),
            Lag { owed, last_moved: Time::from_millis(last_moved) },
        )
    };
    let records::Usage { at, fading, capacity, coverage, members, tags, budget_repaid, lags } =
        usage;
    let fading = match fading {
        records::Fading::Off => Fading::Off,
        records::Fading::HalfLife { ms } => Fading::HalfLife(Duration::from_millis(ms)),
        records::Fading::Windows { length_ms, count, decay } => {
            Fading::Windows(Windows { length: Duration::from_millis(length_ms), count, decay })
        }
    };
    let (members, tags) =
        (members.into_iter().map(member).collect(), tags.into_iter().filter_map(tag).collect());
    UsageSnapshot {
        at: Time::from_millis(at),
        fading,
        capacity,
        coverage,
        members,
        tags,
        budget_repaid: Time::from_millis(budget_repaid),
        lags: lags.into_iter().map(lag).collect(),
    }
}

pub(crate) fn credentials(
    submission: &records::Submission,
    command: &records::Command,
) -> Credentials {
    Credentials { uid: submission.uid, gid: command.gid, groups: command.groups.clone() }
}

/// Of a policy's text.
pub(crate) fn revision_of(text: &str) -> String {
    hex::encode(&apportion_trust::digest(text.as_bytes())[..8])
}

pub(crate) fn warning(job: &records::Job) -> Option<Warning> {
    let audience = match job.audience {
        records::Audience::All => Audience::All,
        records::Audience::Script => Audience::Script,
        records::Audience::Steps => Audience::Steps,
    };
    job.warning.map(|(signal, lead_ms)| Warning { signal, lead_ms, audience })
}

pub(crate) fn stored_audience(audience: Audience) -> records::Audience {
    match audience {
        Audience::All => records::Audience::All,
        Audience::Script => records::Audience::Script,
        Audience::Steps => records::Audience::Steps,
    }
}
