//! Takes in a job, or says exactly why not.

use std::collections::BTreeSet;

use apportion_api::why::Why;
use apportion_api::{Failure, NewJob, Response, State};
use apportion_engine::{
    Constraint, Credential, Engine, Identity, JobId, JobRange, Policy, RouteError, Submission, Time,
};
use apportion_notation::{explain, label};
use apportion_store::records::{self, Change, Secrets};
use roaring::RoaringBitmap;

use super::validation::{validate, validate_record};
use super::{Fault, Scheduler};
use crate::caller::Caller;
use crate::convert::{self, job_range};
use crate::listing;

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
            let progress = listing::progress_of(&self.store, &submission, id)?;
            if progress.ended() > progress.succeeded {
                return Err(Failure::Invalid(format!(
                    "cannot run after job {id}: it did not succeed"
                ))
                .into());
            }
            unfinished.extend((!progress.is_over()).then_some(jobs));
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
