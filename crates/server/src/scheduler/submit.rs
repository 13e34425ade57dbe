//! Takes in a job, or says exactly why not.

use std::collections::BTreeSet;

use apportion_api::why::Why;
use apportion_api::{Array, Command, Failure, NewJob, Response, State};
use apportion_engine::{
    Constraint, Credential, Engine, Identity, JobId, JobRange, Policy, RouteError, Submission, Time,
};
use apportion_notation::{explain, label, name};
use apportion_store::records::{self, Change, Secrets, Verdict};
use roaring::RoaringBitmap;
use serde_bytes::ByteBuf;

use super::{Fault, Scheduler};
use crate::caller::Caller;
use crate::convert::{self, job_range};

const MOST_TASKS: u64 = 10_000_000;
const MOST_DEPENDENCIES: usize = 10_000;
const LARGEST_COMMAND: usize = 8 << 20;
const LARGEST_NOTES: usize = 4096;
/// The kernel could not even start a program in less.
const LEAST_MEMORY: u64 = 1 << 20;

/// A job that the policy takes, and that has yet to be checked against the cluster.
pub(super) struct Prepared {
    pub(super) record: records::Job,
    command: records::Command,
    secrets: Secrets,
    after: Vec<JobRange>,
}

impl Scheduler {
    /// `charged` is the caller's identity, or that of the user whom the job names.
    pub(crate) fn submit(
        &mut self,
        caller: &Caller,
        charged: Identity,
        job: NewJob,
    ) -> Result<Response, Fault> {
        let (uid, key, hold, now) = (caller.credentials.uid, job.key, job.hold, self.clock.now());
        if let Some(id) = self.store.submitted_with(uid, &key)? {
            return Ok(Response::Submitted { id, notice: None });
        }
        let Prepared { record, command, secrets, after } = self.prepare(caller, charged, job)?;
        check(&mut self.engine, &record, self.nodes.barriers(uid))?;
        let stored = self.store.add(uid, &key, record, &command, &secrets)?;
        let submission = convert::submission(&stored, after, self.nodes.barriers(uid));
        enter(&mut self.engine, now, &submission, hold);
        self.note_jobs(
            Change::Submitted,
            JobRange { first: JobId(stored.id), ..submission.jobs },
            &stored.job.user,
        );
        if hold {
            let mut held = RoaringBitmap::new();
            held.insert_range(0..submission.jobs.count);
            self.store.set_held(stored.id, &held)?;
        }
        self.bar(&stored, now)?;
        let notice =
            self.engine.wait_for_maintenance(&submission.request).as_ref().map(explain::wait);
        Ok(Response::Submitted { id: stored.id, notice })
    }

    /// Returns the rest of the work, which is for another thread.
    pub(crate) fn dry_run(
        &self,
        caller: &Caller,
        charged: Identity,
        job: NewJob,
    ) -> Result<impl FnOnce() -> Result<Why, Failure> + use<>, Fault> {
        let hold = job.hold || !job.conditions.is_empty();
        let Prepared { record, after, .. } = self.prepare(caller, charged, job)?;
        let (stored, mut rehearsal) =
            (self.store.as_next(caller.credentials.uid, record)?, self.rehearsal());
        let barriers = self.nodes.barriers(stored.uid);
        Ok(move || {
            check(&mut rehearsal.engine, &stored.job, barriers.clone())?;
            let submission = convert::submission(&stored, after, barriers);
            enter(&mut rehearsal.engine, rehearsal.now, &submission, hold);
            Ok(rehearsal.why(&stored, submission.jobs, (stored.id, State::Pending)))
        })
    }

    pub(super) fn prepare(
        &self,
        caller: &Caller,
        charged: Identity,
        mut job: NewJob,
    ) -> Result<Prepared, Fault> {
        self.check_writable()?;
        validate(&job).map_err(Failure::Invalid)?;
        if job.notify && self.settings.bulletins.is_none() {
            return Err(Failure::Invalid(
                "this site sends no notices: its server has no --notice-hook".to_owned(),
            )
            .into());
        }
        let policy = self.engine.policy();
        if charged.user != caller.identity.user {
            caller.check_admin(policy, "submit with --as")?;
        }
        let (asked_queue, admin) = (job.queue.clone(), caller.is_admin(policy));
        let conditions = std::mem::take(&mut job.conditions);
        let (mut record, command, secrets) = split(job, caller);
        (record.user, record.group) = (charged.user.clone(), charged.groups.first().cloned());
        record.submitted = self.clock.now().millis();
        validate_record(&record, asked_queue.as_deref()).map_err(Failure::Invalid)?;
        route(&mut record, asked_queue.as_deref(), (&charged, admin), policy)?;
        self.nodes.check_accepts(caller.credentials.uid)?;
        record.conditions = self.read_conditions(conditions, &record)?;
        Ok(Prepared { after: self.unfinished(&record.after)?, record, command, secrets })
    }

    /// Those of these jobs and arrays that have yet to succeed. Refuses if one never will.
    pub(super) fn unfinished(&self, ids: &[u64]) -> Result<Vec<JobRange>, Fault> {
        let mut unfinished = Vec::new();
        for &id in ids {
            // It has been forgotten. Had it not succeeded, what waits for it would have been cancelled.
            let Some(submission) = self.store.submission(id)? else { continue };
            let jobs = job_range(submission.select(id));
            let (succeeded, hopeless) = if id == submission.id {
                let counts = submission.counts;
                (counts.succeeded == u64::from(jobs.count), counts.failed + counts.cancelled > 0)
            } else {
                let verdict = self.store.course(id..=id)?.verdict_of(id);
                (
                    verdict == Some(Verdict::Succeeded),
                    matches!(verdict, Some(Verdict::Failed | Verdict::Cancelled)),
                )
            };
            if hopeless {
                return Err(Failure::Invalid(format!(
                    "cannot run after job {id}: it did not succeed"
                ))
                .into());
            }
            unfinished.extend((!succeeded).then_some(jobs));
        }
        Ok(unfinished)
    }
}

/// Gives a job its queue and its tags, and what follows from them.
pub(super) fn route(
    job: &mut records::Job,
    asked_queue: Option<&str>,
    (charged, admin): (&Identity, bool),
    policy: &Policy,
) -> Result<(), Failure> {
    let refused = |error| route_failure(&error, charged, policy);
    job.queue = policy.route(asked_queue, &job.app, charged, admin).map_err(refused)?;
    for (credential, tag) in [(Credential::Class, &mut job.class), (Credential::Qos, &mut job.qos)]
    {
        *tag = policy.choose_tag(credential, tag.as_deref(), charged, admin).map_err(refused)?;
    }
    complete(job, policy)
}

pub(super) fn route_failure(error: &RouteError, identity: &Identity, policy: &Policy) -> Failure {
    let message = explain::route_error(error, &identity.user, policy);
    match error {
        RouteError::NotMember(..) | RouteError::Rejected(_) => Failure::Forbidden(message),
        RouteError::Unknown(..) | RouteError::Stopped(_) => Failure::Invalid(message),
    }
}

/// Adds what the policy gives a job: its queue's constraint, and perhaps a time limit.
pub(super) fn complete(job: &mut records::Job, policy: &Policy) -> Result<(), Failure> {
    job.constraint.clone_from(&job.own_constraint);
    job.time_limit_ms = job.own_time_limit_ms;
    let mut request = convert::request(job);
    policy.complete(&convert::owner(job), &mut request);
    job.constraint = request.constraint.to_string();
    job.time_limit_ms = request.time_limit.map(|limit| limit.as_millis() as u64);
    label::constraint(&job.constraint).map(drop).map_err(Failure::Invalid)
}

fn check(engine: &mut Engine, job: &records::Job, barriers: Constraint) -> Result<(), Failure> {
    let mut request = convert::request(job);
    request.constraint.0.extend(barriers.0);
    let tasks = job.indexes.iter().map(|&(_, count, _)| u64::from(count)).sum::<u64>().max(1);
    let check = engine.check(&convert::owner(job), &request, tasks);
    check.map_err(|refusal| Failure::Invalid(explain::refusal(&refusal)))
}

fn enter(engine: &mut Engine, now: Time, submission: &Submission, hold: bool) {
    engine.submit(now, submission).expect("the check found every resource that it names");
    if hold {
        engine.hold(now, submission.jobs);
    }
}

/// Checks what a job asks for, as far as that does not depend on the cluster. A client may be any
/// program, so none of it is left to ours.
pub(super) fn validate_record(job: &records::Job, queue: Option<&str>) -> Result<(), String> {
    name::check("user name", &job.user)?;
    name::check("app name", &job.app)?;
    queue.into_iter().try_for_each(name::check_queue)?;
    job.name.iter().try_for_each(|text| name::check("job name", &text.replace('/', "-")))?;
    job.gpu_model.iter().try_for_each(|model| name::check("GPU model", model))?;
    job.resources.keys().try_for_each(|resource| name::check_custom_resource(resource))?;
    label::constraint(&job.own_constraint)?;
    job.only_nodes
        .iter()
        .chain(&job.except_nodes)
        .try_for_each(|it| name::check("node name", it))?;
    let noted: usize = job.notes.iter().map(|(key, value)| key.len() + value.len()).sum();
    let times = job.own_time_limit_ms.into_iter().chain(job.warning.map(|(_, lead_ms)| lead_ms));
    first_of([
        (job.millicpus == 0, "a job needs more than 0 CPUs"),
        (job.memory.is_some_and(|it| it < LEAST_MEMORY), "a memory limit must be at least 1MiB"),
        (noted > LARGEST_NOTES, "a job's comment and other notes may be at most 4KiB together"),
        (job.nodes == 0, "a job needs at least 1 node"),
        (
            job.gpu_model.is_some() && job.gpus == 0,
            "the job names a GPU model, but asks for no GPUs",
        ),
        (
            job.own_time_limit_ms == Some(0),
            "a time limit must be more than 0; leave it out for no limit",
        ),
        (times.max() > Some(convert::LONGEST_MS), "a time may be at most 100 years"),
    ])
}

pub(super) fn first_of<const N: usize>(faults: [(bool, &str); N]) -> Result<(), String> {
    faults.iter().find(|fault| fault.0).map_or(Ok(()), |fault| Err(fault.1.to_owned()))
}

/// The same, of what cannot be changed afterwards.
fn validate(job: &NewJob) -> Result<(), String> {
    job.array.iter().try_for_each(validate_array)?;
    [&job.output, &job.errors, &job.input]
        .iter()
        .try_for_each(|it| validate_command(&job.command, it.as_ref()))?;
    first_of([
        (job.warning.is_some_and(|it| !(1..32).contains(&it.signal)), "there is no such signal"),
        (job.after.len() > MOST_DEPENDENCIES, "a job may depend on at most 10000 others"),
        (job.terminal.is_some() && job.array.is_some(), "an array cannot have a terminal"),
    ])
}

pub(super) fn validate_command(command: &Command, output: Option<&ByteBuf>) -> Result<(), String> {
    let strings = || command.arguments.iter().chain([&command.directory]).chain(output);
    let size = strings()
        .chain([&command.environment])
        .chain(&command.script)
        .map(|it| it.len() + 1)
        .sum::<usize>();
    first_of([
        (command.arguments.first().is_none_or(|it| it.is_empty()), "the command is empty"),
        (strings().any(|it| it.contains(&0)), "the command or a path contains a zero byte"),
        (!command.directory.starts_with(b"/"), "the working directory is not an absolute path"),
        (output.is_some_and(|it| it.is_empty()), "the output path is empty"),
        (
            size > LARGEST_COMMAND,
            "the command, script and environment may be at most 8MiB together",
        ),
    ])
}

fn validate_array(array: &Array) -> Result<(), String> {
    let tasks: u64 = array.indexes.iter().map(|run| u64::from(run.count)).sum();
    if tasks > MOST_TASKS {
        return Err(format!("an array may have at most {MOST_TASKS} tasks, not {tasks}"));
    }
    if tasks == 0
        || array.throttle == Some(0)
        || array.indexes.iter().any(|run| run.count == 0 || run.step == 0)
    {
        return Err("an array's size, steps and throttle must be at least 1".to_owned());
    }
    Ok(())
}

/// Into what everyone may see, what its submitter may, and what is erased when it ends.
fn split(job: NewJob, caller: &Caller) -> (records::Job, records::Command, Secrets) {
    let command = job.command;
    let program = command.arguments[0].rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    let indexes = job.array.iter().flat_map(|array| &array.indexes);
    let record = records::Job {
        submitter: caller.identity.user.clone(),
        app: job.app.unwrap_or_else(|| "default".to_owned()),
        class: job.class,
        qos: job.qos,
        nice: job.nice,
        own_constraint: job.constraint.unwrap_or_default(),
        name: job.name,
        program: String::from_utf8_lossy(program).chars().take(64).collect(),
        millicpus: job.millicpus,
        memory: job.memory,
        gpus: job.gpus,
        gpu_model: job.gpu_model,
        resources: job.resources,
        nodes: job.nodes,
        own_time_limit_ms: job.time_limit_ms,
        time_limit_ms: job.time_limit_ms,
        priority: job.priority,
        protect: job.protect || job.terminal.is_some(),
        terminal: job.terminal.map(|size| (size.rows, size.columns)),
        notify: job.notify,
        origin: caller.node().cloned(),
        warning: job.warning.map(|warning| (warning.signal, warning.lead_ms)),
        audience: convert::stored_audience(job.warning.map(|it| it.audience).unwrap_or_default()),
        only_nodes: job.only_nodes,
        except_nodes: job.except_nodes,
        notes: job.notes,
        once: job.once,
        indexes: indexes.map(|run| (run.start, run.count, run.step)).collect(),
        throttle: job.array.as_ref().and_then(|array| array.throttle),
        after: BTreeSet::from_iter(job.after).into_iter().collect(),
        ..records::Job::default()
    };
    let secrets = Secrets {
        environment: command.environment.into_vec(),
        script: command.script.map(|it| it.into_vec()),
    };
    let command = records::Command {
        gid: caller.credentials.gid,
        groups: caller.credentials.groups.clone(),
        arguments: command.arguments,
        directory: command.directory,
        output: job.output,
        errors: job.errors,
        input: job.input,
        append: job.append,
        umask: command.umask,
        open_files: command.open_files,
    };
    (record, command, secrets)
}
