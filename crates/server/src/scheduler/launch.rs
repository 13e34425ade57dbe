//! Puts together all that a keeper needs to start an attempt. Commands and environments stay on
//! disk until then, which is why a waiting job takes so little memory.

use std::sync::Arc;

use apportion_api::keeper::{AttemptId, Launch, Place};
use apportion_api::node::Question;
use apportion_api::step::{
    Attachment, NewStep, StepAddress, StepId, StepRequest, TERMINAL, WindowSize,
};
use apportion_api::{ALIASES, Audience, Command, Failure, Warning};
use apportion_engine::{JobId, MILLICPUS_PER_CPU};
use apportion_notation::quantity::show_number;
use apportion_store::Result;
use apportion_store::records::{self, Submission};
use itertools::Itertools;
use nix::sys::signal::Signal;
use serde_bytes::ByteBuf;

use super::attempts::Running;
use super::nodes::Nodes;
use super::parts::Stage;
use super::{Fault, Scheduler, not_for_pods};
use crate::caller::Caller;
use crate::convert;
use crate::paths::{expand, log_path};

/// A job that is submitted from within a task must not think that it is that task.
const ARRAY_VARIABLES: [&str; 2] = ["APPORTION_ARRAY_ID", "APPORTION_ARRAY_INDEX"];

const MOST_ALIASES: usize = 32;
const LATER_MS: u64 = 60 * 60 * 1000;

#[derive(Debug)]
pub(super) struct Loaded {
    pub(super) submission: Submission,
    stored: records::Command,
    command: Arc<Command>,
}

impl Scheduler {
    pub(super) fn load(&mut self, job: JobId) -> Result<&Loaded> {
        if let Some(loaded) = self.loaded.take().filter(|it| it.submission.tasks.contains(&job.0)) {
            return Ok(self.loaded.insert(loaded));
        }
        let submission = self.store.stored(job.0)?;
        let (stored, secrets) =
            (self.store.command(submission.id)?, self.store.secrets(submission.id)?);
        let command = Arc::new(Command {
            arguments: stored.arguments.clone(),
            script: secrets.script.map(Into::into),
            directory: stored.directory.clone(),
            environment: inherited(&secrets.environment).into(),
            umask: stored.umask,
            open_files: stored.open_files,
        });
        Ok(self.loaded.insert(Loaded { submission, stored, command }))
    }

    /// For the node with this place among a running job's.
    pub(super) fn launch_for(&mut self, job: JobId, rank: usize) -> Result<Launch> {
        self.load(job)?;
        let Loaded { submission, stored, command } = self.loaded.as_ref().expect("just loaded");
        let running = &self.running[&job];
        let (asked, record) = (submission.job.during(&running.record), &running.record);
        let output = log_path(submission, stored, Some(job.0), Some(record));
        let file = |it: &Option<ByteBuf>| {
            Some(expand(it.as_ref()?, submission, stored, Some(job.0), Some(record)).into())
        };
        // Tasks that share one log must not empty it under each other.
        let is_shared = |pattern: &[u8]| {
            let [own, common] = [Some(job.0), None]
                .map(|task| expand(pattern, submission, stored, task, Some(record)));
            submission.is_array() && own == common
        };
        let shared = stored.output.iter().chain(&stored.errors).any(|it| is_shared(it));
        let opened_log =
            |attempt: &records::Attempt| attempt.end.as_ref().is_some_and(|end| end.opened_log);
        let has_log = running.number > 1
            && self.store.course(job.0..=job.0)?.attempts_of(job.0).iter().any(opened_log);
        let attempt = AttemptId { job: job.0, number: running.number };
        let attachment = asked.terminal.map(|(rows, columns)| Attachment {
            id: StepId { attempt, uid: submission.uid, key: TERMINAL },
            terminal: Some(WindowSize { rows, columns }),
        });
        let launch = Launch {
            attempt,
            place: Place { rank: rank as u32, gpus: record.nodes[rank].1.clone() },
            credentials: convert::credentials(submission, stored),
            user: asked.submitter.clone(),
            check_account: !self.nodes[running.parts[rank].node].is_origin(asked.origin.as_deref()),
            command: Arc::clone(command),
            variables: variables(submission, job, running)
                .chain(aliases(&command.environment, submission, job, (running, rank), &self.nodes))
                .collect(),
            output: output.into(),
            errors: file(&stored.errors),
            input: file(&stored.input),
            attachment,
            may_relocate: record.relocated,
            truncate: !shared && !has_log && !stored.append,
            millicpus: asked.millicpus,
            memory: record.booked_memory,
            memory_is_limit: asked.memory.is_some(),
            time_limit_ms: asked.time_limit_ms,
            limit_grace_ms: self.stop_grace().as_millis() as u64,
            warning: convert::warning(asked),
        };
        Ok(if rank == 0 { launch } else { placeholder(launch) })
    }

    /// What to ask a node for a step to start there. `None` until the job itself has.
    pub(crate) fn step_for(
        &mut self,
        caller: &Caller,
        address: &StepAddress,
        NewStep { command, gpus, terminal }: &NewStep,
    ) -> std::result::Result<Option<Question>, Fault> {
        let (attempt, job) = (address.attempt, JobId(address.attempt.job));
        let running = self.running.get(&job).filter(|running| running.number == attempt.number);
        let running =
            running.ok_or_else(|| Failure::Invalid(format!("job {job} is not running")))?;
        if self.pods.has(job) {
            return Err(not_for_pods(job.0, "use `kubectl exec`").into());
        }
        // An administrator may stop anyone's job, but only root may act as its user.
        if running.uid != caller.credentials.uid
            && !(caller.credentials.uid == 0 && caller.has_powers)
        {
            return Err(Failure::Forbidden(format!(
                "only the submitter of job {job}, or root, may enter it"
            ))
            .into());
        }
        let rank = running.record.nodes.iter().position(|(node, _)| *node == address.node);
        let rank = rank.ok_or_else(|| {
            Failure::Invalid(format!("job {job} does not run on {}", address.node))
        })?;
        super::validation::validate_command(command, None).map_err(Failure::Invalid)?;
        if matches!(
            running.parts[rank].stage,
            Stage::Absent | Stage::Ordered | Stage::Found | Stage::Questioned(_)
        ) {
            return Ok(None);
        }
        let id = StepId { attempt, uid: caller.credentials.uid, key: address.key };
        let is_owner = running.uid == caller.credentials.uid;
        let own = Arc::clone(&self.load(job)?.command);
        // The job's user can read a step's environment, so root's is not given to it.
        let command = match is_owner {
            true => {
                Command { environment: inherited(&command.environment).into(), ..command.clone() }
            }
            false => Command {
                arguments: command.arguments.clone(),
                script: None,
                ..Command::clone(&own)
            },
        };
        let attachment = Some(Attachment { id, terminal: *terminal });
        let mut launch = Launch {
            command: Arc::new(command),
            attachment,
            may_relocate: true,
            ..self.launch_for(job, rank)?
        };
        if let Some(chosen) = gpus {
            launch.place.gpus = chosen
                .iter()
                .unique()
                .filter_map(|&it| launch.place.gpus.get(it as usize).copied())
                .collect();
        }
        Ok(Some(Question::Step(StepRequest::Start(Box::new(launch)))))
    }

    /// Whether this attempt is still on the books.
    pub(crate) fn is_running(&self, attempt: AttemptId) -> bool {
        self.running
            .get(&JobId(attempt.job))
            .is_some_and(|running| running.number == attempt.number)
    }
}

fn inherited(environment: &[u8]) -> Vec<u8> {
    let entries = environment.split_inclusive(|&byte| byte == 0);
    let is_ours =
        |entry: &[u8]| ARRAY_VARIABLES.iter().any(|name| entry.starts_with(name.as_bytes()));
    entries.filter(|entry| !is_ours(entry)).collect_vec().concat()
}

/// On each node but its first, a job is a process that only waits, beside which its steps run.
fn placeholder(launch: Launch) -> Launch {
    let command = Command {
        arguments: vec![ByteBuf::from("sleep"), ByteBuf::from(i32::MAX.to_string())],
        directory: ByteBuf::from("/"),
        ..Command::default()
    };
    // The first node keeps the time limit. Here there is one only so that steps are warned as early.
    let warning = launch.warning.and_then(|it| match it.audience {
        Audience::All => None,
        Audience::Steps => Some(Warning { lead_ms: it.lead_ms + LATER_MS, ..it }),
        // The steps must outlast the script's grace, and this signal does nothing.
        Audience::Script => {
            Some(Warning { signal: Signal::SIGCONT as i32, lead_ms: 0, audience: Audience::All })
        }
    });
    Launch {
        command: Arc::new(command),
        output: ByteBuf::from("/dev/null"),
        errors: None,
        input: None,
        attachment: None,
        may_relocate: false,
        time_limit_ms: launch.time_limit_ms.filter(|_| warning.is_some()).map(|it| it + LATER_MS),
        warning,
        ..launch
    }
}

/// See [`ALIASES`].
fn aliases(
    environment: &[u8],
    submission: &Submission,
    job: JobId,
    (running, rank): (&Running, usize),
    cluster: &Nodes,
) -> Vec<(String, String)> {
    let mut entries = environment.split(|&byte| byte == 0);
    let listed = entries.find_map(|it| {
        str::from_utf8(it.strip_prefix(ALIASES.as_bytes())?.strip_prefix(b"=")?).ok()
    });
    let nodes = &running.record.nodes;
    let fact = |name: &str| match name {
        "id" => Some(job.to_string()),
        "array" => submission.is_array().then(|| submission.id.to_string()),
        "index" => submission.index(job.0).map(|it| it.to_string()),
        "node" => Some(nodes[rank].0.clone()),
        "nodes" => Some(nodes.iter().map(|(name, _)| name).join(",")),
        "user" => Some(submission.job.submitter.clone()),
        "partition" => {
            let labels = &cluster[running.parts[0].node].record.labels;
            let mut asked = submission.job.notes.get(name).into_iter().flat_map(|it| it.split(','));
            asked
                .find(|&it| labels.contains(it))
                .or(Some(&cluster.partitions()[0]))
                .map(str::to_owned)
        }
        "queue" => Some(running.account.queue.clone()).filter(|it| !it.is_empty()),
        "restarts" => (running.number > 1).then(|| (running.number - 1).to_string()),
        _ => None,
    };
    let pairs = listed
        .into_iter()
        .flat_map(|it| it.split(',').take(MOST_ALIASES))
        .filter_map(|it| it.split_once('='));
    pairs.filter_map(|(alias, name)| Some((alias.to_owned(), fact(name)?))).collect()
}

/// The keeper adds those that depend on the node.
fn variables(
    submission: &Submission,
    job: JobId,
    running: &Running,
) -> impl Iterator<Item = (String, String)> {
    let common = [
        ("APPORTION_CPUS", show_number(running.millicpus as f64 / MILLICPUS_PER_CPU as f64, 3)),
        ("APPORTION_MEMORY", running.record.booked_memory.to_string()),
        ("APPORTION_NODES", running.record.nodes.iter().map(|(name, _)| name).join(",")),
    ];
    let of_array =
        submission.index(job.0).map(|index| [submission.id, index].map(|it| it.to_string()));
    let of_array = ARRAY_VARIABLES.into_iter().zip(of_array.into_iter().flatten());
    common.into_iter().chain(of_array).map(|(name, value)| (name.to_owned(), value))
}
