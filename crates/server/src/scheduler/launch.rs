//! Puts together all that a keeper needs to start an attempt. Commands and environments stay on
//! disk until then, which is why a waiting job takes so little memory.

use std::sync::Arc;

use apportion_api::node::{AttemptId, Launch, Order, ToAgent};
use apportion_api::{Command, Credentials, Warning};
use apportion_engine::{JobId, MILLICPUS_PER_CPU};
use apportion_notation::quantity::show_number;
use apportion_store::Result;
use apportion_store::records::{self, Submission};
use itertools::Itertools;

use super::Scheduler;
use super::attempts::Running;
use crate::convert::log_path;

/// A job that is submitted from within a task must not think that it is that task.
const ARRAY_VARIABLES: [&str; 2] = ["APPORTION_ARRAY_ID", "APPORTION_ARRAY_INDEX"];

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
        let entries = secrets.environment.split_inclusive(|&byte| byte == 0);
        let inherited = entries
            .filter(|it| !ARRAY_VARIABLES.iter().any(|name| it.starts_with(name.as_bytes())));
        let command = Arc::new(Command {
            arguments: stored.arguments.clone(),
            script: secrets.script.map(Into::into),
            directory: stored.directory.clone(),
            environment: inherited.collect_vec().concat().into(),
            umask: stored.umask,
            open_files: stored.open_files,
        });
        Ok(self.loaded.insert(Loaded { submission, stored, command }))
    }

    pub(super) fn order_launch(&mut self, job: JobId) -> Result<()> {
        self.load(job)?;
        let Loaded { submission, stored, command } = self.loaded.as_ref().expect("just loaded");
        let running = &self.running[&job];
        let asked = submission.job.during(&running.record);
        let output = log_path(submission, stored, Some(job.0));
        // Tasks that share one log must not empty it under each other.
        let shared = submission.is_array() && output == log_path(submission, stored, None);
        let launch = Launch {
            attempt: AttemptId { job: job.0, number: running.number },
            credentials: Credentials {
                uid: submission.uid,
                gid: stored.gid,
                groups: stored.groups.clone(),
            },
            command: Arc::clone(command),
            variables: variables(submission, job, running, self.agents.has_gpus(running.node)),
            output: output.into(),
            truncate: running.number == 1 && !shared,
            millicpus: asked.millicpus,
            memory: running.record.booked_memory,
            memory_is_limit: asked.memory.is_some(),
            time_limit_ms: asked.time_limit_ms,
            limit_grace_ms: self.stop_grace().as_millis() as u64,
            warning: asked.warning.map(|(signal, lead_ms)| Warning { signal, lead_ms }),
        };
        self.outbox.push((running.node, ToAgent::Order(Order::Launch(Box::new(launch)))));
        Ok(())
    }
}

/// On a node that declares no GPUs, the job keeps whichever its submitter could see.
fn variables(
    submission: &Submission,
    job: JobId,
    running: &Running,
    gpus: bool,
) -> Vec<(String, String)> {
    let nodes = &running.record.nodes;
    let cpus = submission.job.during(&running.record).millicpus as f64 / MILLICPUS_PER_CPU as f64;
    let common = [
        ("APPORTION_JOB_ID", job.to_string()),
        ("APPORTION_ATTEMPT", running.number.to_string()),
        ("APPORTION_CPUS", show_number(cpus, 3)),
        ("APPORTION_MEMORY", running.record.booked_memory.to_string()),
        ("APPORTION_NODES", nodes.iter().map(|(name, _)| name).join(",")),
    ];
    let of_array =
        submission.index(job.0).map(|index| [submission.id, index].map(|it| it.to_string()));
    let of_array = ARRAY_VARIABLES.into_iter().zip(of_array.into_iter().flatten());
    let gpus = gpus.then(|| ("CUDA_VISIBLE_DEVICES", nodes[0].1.iter().join(",")));
    common
        .into_iter()
        .chain(of_array)
        .chain(gpus)
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}
