//! Views of jobs, read from the store. Only the reason for a wait comes from the engine, later.

use apportion_api::node::LogFile;
use apportion_api::{AttemptView, Failure, JobDetail, JobRow, Number, Private, Progress, State};
use apportion_engine::MILLICPUS_PER_CPU;
use apportion_store::records::{
    Attempt, CancellationCause, Counts, Course, Ending, Submission, Verdict,
};
use apportion_store::{Reader, Submissions};

use crate::convert::{self, seconds};
use crate::paths::log_path;
use crate::scheduler::{Fault, not_for_pods};
use crate::wording;

/// Who is looking.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Viewer {
    pub(crate) uid: u32,
    pub(crate) admin: bool,
}

impl Viewer {
    /// No process can have this uid.
    pub(crate) const ANYONE: Self = Self { uid: u32::MAX, admin: false };

    fn may_see_inside(self, submission: &Submission) -> bool {
        self.admin || self.uid == submission.uid
    }
}

pub(crate) fn find(store: &Reader, id: u64) -> Result<Submission, Fault> {
    Ok(store.submission(id)?.ok_or(Failure::NoSuchJob(id))?)
}

pub(crate) fn find_among(read: &Submissions, id: u64) -> Result<&Submission, Failure> {
    read.of(id).ok_or(Failure::NoSuchJob(id))
}

fn node_names(attempt: &Attempt) -> Vec<String> {
    attempt.nodes.iter().map(|(name, _)| name.clone()).collect()
}

pub(crate) fn state(course: &Course, id: u64) -> State {
    match course.verdict_of(id) {
        Some(Verdict::Succeeded) => State::Succeeded,
        Some(Verdict::Failed) => State::Failed,
        Some(Verdict::Cancelled) => State::Cancelled,
        None if !course.attempts_of(id).is_empty() => State::Running,
        Some(Verdict::Requeued) | None => State::Pending,
    }
}

pub(crate) fn row(submission: &Submission, id: u64, course: &Course, viewer: Viewer) -> JobRow {
    let private = viewer.may_see_inside(submission);
    let (state, attempts, cancellation) =
        (state(course, id), course.attempts_of(id), course.cancellation_of(id));
    let tasks = (submission.is_array() && id == submission.id).then(|| tally(submission));
    let last = attempts.last().filter(|_| {
        state != State::Pending && cancellation.is_none_or(|it| it.cause == CancellationCause::Once)
    });
    let job = last.map_or(&submission.job, |attempt| submission.job.during(attempt));
    let end = last.and_then(|attempt| attempt.end.as_ref());
    let outcome = last
        .filter(|_| state != State::Succeeded)
        .and_then(|it| wording::outcome(it, job, private));
    let is_setback = |it: &&Attempt| {
        let ending = it.end.as_ref().map(|end| &end.ending);
        state == State::Pending
            && matches!(ending, Some(Ending::NodeFault(..) | Ending::Unrecorded))
    };
    let outcome =
        outcome.or_else(|| wording::outcome(attempts.last().filter(is_setback)?, job, private));
    JobRow {
        id,
        name: job.name.clone().or(private.then(|| job.program.clone())).unwrap_or_default(),
        user: job.user.clone(),
        group: job.group.clone(),
        queue: job.queue.clone(),
        app: job.app.clone(),
        state: tasks.map_or(state, state_of_array),
        attempts: attempts.len() as u32,
        reason: cancellation
            .map(wording::cancellation)
            .into_iter()
            .chain(outcome)
            .reduce(|why, how| format!("{how}; {why}")),
        wait: None,
        exit_code: end.and_then(|end| end.exit_code),
        array: submission.is_array().then_some(submission.id),
        index: submission.index(id),
        tasks,
        cpus: Number(job.millicpus as f64 / MILLICPUS_PER_CPU as f64),
        memory: job.memory,
        gpus: job.gpus,
        unused_gpus: 0,
        node_count: job.nodes,
        class: job.class.clone(),
        qos: job.qos.clone(),
        time_limit_s: job.time_limit_ms.map(|limit| Number(seconds(limit))),
        nodes: last.map(node_names).unwrap_or_default(),
        priority: job.priority,
        throttle: job.throttle,
        notes: job.notes.clone(),
        ending: end.and_then(|it| wording::kind_of_ending(&it.ending)).map(str::to_owned),
        cpu_s: end.and_then(|it| it.cpu_ms).map(seconds),
        peak_memory: end.and_then(|it| it.peak_memory),
        submitted: seconds(job.submitted),
        started: last.map(|attempt| seconds(attempt.started)),
        ended: cancellation.map(|it| it.at).or(end.map(|end| end.at)).map(seconds),
    }
}

pub(crate) fn tally(submission: &Submission) -> Progress {
    let Counts { running, succeeded, failed, cancelled } = submission.counts;
    let begun = Progress { pending: 0, running, succeeded, failed, cancelled };
    Progress {
        pending: submission.tasks.end() - submission.tasks.start() + 1 - begun.total(),
        ..begun
    }
}

/// Of the jobs that `id` names.
pub(crate) fn progress_of(
    store: &Reader,
    submission: &Submission,
    id: u64,
) -> apportion_store::Result<Progress> {
    if id == submission.id {
        return Ok(tally(submission));
    }
    let state = state(&store.course(id..=id)?, id);
    let [pending, running, succeeded, failed, cancelled] =
        State::ALL.map(|it| u64::from(it == state));
    Ok(Progress { pending, running, succeeded, failed, cancelled })
}

pub(crate) fn state_of_array(tasks: Progress) -> State {
    match tasks {
        Progress { running: 1.., .. } => State::Running,
        Progress { pending: 1.., .. } => State::Pending,
        Progress { failed: 1.., .. } => State::Failed,
        Progress { cancelled: 1.., .. } => State::Cancelled,
        _ => State::Succeeded,
    }
}

pub(crate) fn detail(store: &Reader, id: u64, viewer: Viewer) -> Result<JobDetail, Fault> {
    let submission = find(store, id)?;
    let (course, inside) = (store.course(id..=id)?, viewer.may_see_inside(&submission));
    let last = course.attempts_of(id).last().filter(|_| state(&course, id) != State::Pending);
    let job = last.map_or(&submission.job, |attempt| submission.job.during(attempt));
    let row = row(&submission, id, &course, viewer);
    let whole_array = row.tasks.is_some();

    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let private = (inside && job.pods.is_none())
        .then(|| store.command(submission.id))
        .transpose()?
        .map(|command| Private {
            command: command.arguments.iter().map(|argument| text(argument)).collect(),
            directory: text(&command.directory),
            errors: command.errors.as_ref().map(|it| {
                text(&crate::paths::expand(
                    it,
                    &submission,
                    &command,
                    (!whole_array).then_some(id),
                    last,
                ))
            }),
            output: text(&log_path(&submission, &command, (!whole_array).then_some(id), last)),
        });
    let view = |attempt: &Attempt| AttemptView {
        nodes: node_names(attempt),
        started: seconds(attempt.started),
        ended: attempt.end.as_ref().map(|end| seconds(end.at)),
        outcome: wording::outcome(attempt, submission.job.during(attempt), inside),
        booked_memory: attempt.booked_memory,
        peak_memory: attempt.end.as_ref().and_then(|end| end.peak_memory),
        cpu_s: attempt.end.as_ref().and_then(|end| end.cpu_ms).map(seconds),
    };
    Ok(JobDetail {
        row,
        submitter: job.submitter.clone(),
        nice: job.nice,
        constraint: Some(job.constraint.clone()).filter(|it| !it.is_empty()),
        tenure: None,
        gpu_model: job.gpu_model.clone(),
        resources: job.resources.clone(),
        protected: job.protect,
        kubernetes: job.pods.is_some(),
        after: job.after.clone(),
        history: course.attempts_of(id).iter().map(view).collect(),
        private,
    })
}

/// Where a job's log is.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LogSource {
    pub(crate) node: String,
    pub(crate) file: LogFile,
    /// How often the job had started when this was read.
    attempts: usize,
}

/// The job's state, and its log if it has ever had one.
pub(crate) fn log_source(
    store: &Reader,
    id: u64,
    viewer: Viewer,
) -> Result<(State, Option<LogSource>), Fault> {
    let submission = find(store, id)?;
    if submission.job.pods.is_some() {
        return Err(not_for_pods(id, "use `kubectl logs`").into());
    }
    if !viewer.may_see_inside(&submission) {
        let submitter = &submission.job.submitter;
        let message = format!(
            "only {submitter}, who submitted job {id}, or an administrator may read its log"
        );
        return Err(Failure::Forbidden(message).into());
    }
    if !submission.tasks.contains(&id) {
        return Err(
            Failure::Invalid(format!("{id} is an array, and each of its tasks has a log")).into()
        );
    }
    let (course, command) = (store.course(id..=id)?, store.command(submission.id)?);
    let ran = |attempt: &&Attempt| attempt.end.as_ref().is_none_or(|end| end.opened_log);
    let source =
        course.attempts_of(id).iter().rfind(ran).filter(|_| submission.job.terminal.is_none());
    let source = source.map(|attempt| {
        let path = log_path(&submission, &command, Some(id), Some(attempt)).into();
        let file = LogFile { credentials: convert::credentials(&submission, &command), path };
        LogSource { node: attempt.nodes[0].0.clone(), file, attempts: course.attempts_of(id).len() }
    });
    Ok((state(&course, id), source))
}
