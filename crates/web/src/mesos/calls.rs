//! What frameworks send. A field that is not here is ignored, as Mesos ignores those it does not know.

use std::time::Duration;

use apportion_api::{Audience, NewJob, Warning};
use apportion_engine::MILLICPUS_PER_CPU;
use apportion_server::Session;
use apportion_server::framework::{Call, NewTask, Subscription};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use itertools::Itertools;
use rustix::process::Signal;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::events::{Dialect, MEGABYTE};
use crate::api::submission::command_of;
use crate::asker::fresh_key;
use crate::problem::Problem;

const USUAL_REFUSAL: Duration = Duration::from_secs(5);
const LONGEST_NAME: usize = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub(super) enum Kind {
    Subscribe,
    Teardown,
    Accept,
    Decline,
    AcceptInverseOffers,
    DeclineInverseOffers,
    Revive,
    Suppress,
    Kill,
    Shutdown,
    Acknowledge,
    AcknowledgeOperationStatus,
    Reconcile,
    ReconcileOperations,
    Message,
    Request,
    UpdateFramework,
}

#[derive(Clone, PartialEq, Deserialize)]
struct Id {
    value: String,
}

#[derive(Deserialize)]
pub(super) struct Envelope {
    #[serde(rename = "type")]
    pub(super) kind: Kind,
    framework_id: Option<Id>,
    subscribe: Option<Subscribe>,
    accept: Option<Accept>,
    decline: Option<Accept>,
    kill: Option<TaskName>,
    acknowledge: Option<Acknowledge>,
    reconcile: Option<Reconcile>,
}

#[derive(Deserialize)]
struct Subscribe {
    framework_info: FrameworkInfo,
    #[serde(default)]
    suppressed_roles: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct FrameworkInfo {
    name: String,
    id: Option<Id>,
    failover_timeout: Option<f64>,
    role: Option<String>,
    #[serde(default)]
    roles: Vec<String>,
    #[serde(default)]
    capabilities: Vec<Capability>,
}

#[derive(Deserialize)]
struct Capability {
    #[serde(rename = "type", default)]
    kind: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Accept {
    offer_ids: Vec<Id>,
    operations: Vec<Operation>,
    filters: Option<Filters>,
}

#[derive(Deserialize)]
struct Filters {
    refuse_seconds: Option<f64>,
}

#[derive(Deserialize)]
struct Operation {
    #[serde(rename = "type")]
    kind: String,
    launch: Option<Launch>,
}

#[derive(Deserialize)]
struct Launch {
    #[serde(default)]
    task_infos: Vec<TaskInfo>,
}

#[derive(Deserialize)]
struct TaskInfo {
    name: String,
    task_id: Id,
    agent_id: Option<Id>,
    #[serde(default)]
    resources: Vec<Resource>,
    command: Option<CommandInfo>,
    max_completion_time: Option<Length>,
    executor: Option<IgnoredAny>,
    container: Option<IgnoredAny>,
    health_check: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Resource {
    name: String,
    scalar: Option<Scalar>,
}

#[derive(Deserialize)]
struct Scalar {
    value: f64,
}

#[derive(Deserialize)]
struct Length {
    /// A number, or as Protobuf writes a large one, a text.
    nanoseconds: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CommandInfo {
    value: String,
    shell: Option<bool>,
    arguments: Vec<String>,
    environment: Environment,
    uris: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Environment {
    variables: Vec<Variable>,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
    value: Option<String>,
}

#[derive(Deserialize)]
struct TaskName {
    task_id: Id,
}

#[derive(Deserialize)]
struct Acknowledge {
    task_id: Id,
    uuid: String,
}

#[derive(Deserialize)]
struct Reconcile {
    #[serde(default)]
    tasks: Vec<TaskName>,
}

fn present<T>(name: &str, field: Option<T>) -> Result<T, Problem> {
    field.ok_or_else(|| {
        Problem::malformed(format!(
            "Failed to validate scheduler::Call: Expecting '{name}' to be present"
        ))
    })
}

fn length(seconds: f64) -> Option<Duration> {
    (seconds >= 0.0).then(|| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

impl Envelope {
    /// With the roles that are suppressed.
    pub(super) fn into_subscription(self) -> Result<(FrameworkInfo, Vec<String>), Problem> {
        let Subscribe { framework_info, suppressed_roles } = present("subscribe", self.subscribe)?;
        if framework_info.id != self.framework_id {
            return Err(Problem::malformed(
                "'framework_id' differs from 'subscribe.framework_info.id'",
            ));
        }
        Ok((framework_info, suppressed_roles))
    }

    /// With the framework's id. The inner error is for a call that is well formed, and not supported.
    pub(super) fn into_call(
        self,
        session: &Session,
    ) -> Result<(String, Result<Call, String>), Problem> {
        let framework = present("framework_id", self.framework_id)?.value;
        let call = match self.kind {
            Kind::Accept => present("accept", self.accept)?.into_call(session),
            Kind::Decline => Accept { operations: Vec::new(), ..present("decline", self.decline)? }
                .into_call(session),
            Kind::Revive => Ok(Call::Revive),
            Kind::Suppress => Ok(Call::Suppress),
            Kind::Teardown => Ok(Call::Teardown),
            Kind::Kill => Ok(Call::Kill(present("kill", self.kill)?.task_id.value)),
            Kind::Reconcile => Ok(Call::Reconcile(
                present("reconcile", self.reconcile)?
                    .tasks
                    .into_iter()
                    .map(|it| it.task_id.value)
                    .collect(),
            )),
            Kind::Acknowledge => {
                let Acknowledge { task_id, uuid } = present("acknowledge", self.acknowledge)?;
                let receipt = BASE64_STANDARD.decode(uuid).ok().and_then(|it| it.try_into().ok());
                Ok(Call::Acknowledge(
                    task_id.value,
                    receipt.ok_or_else(|| Problem::malformed("Not a valid UUID"))?,
                ))
            }
            // Mesos promises nothing of these either.
            Kind::AcceptInverseOffers
            | Kind::DeclineInverseOffers
            | Kind::Request
            | Kind::Message => Ok(Call::Nothing),
            other => Err(format!("Apportion does not support the call {other:?}")),
        };
        Ok((framework, call))
    }
}

pub(super) fn read_subscription(
    (info, suppressed): (FrameworkInfo, Vec<String>),
) -> Result<(Subscription, Dialect), String> {
    let has = |capability| info.capabilities.iter().any(|it| it.kind == capability);
    let role = info.roles.iter().chain(&info.role).unique().at_most_one();
    let role = role
        .map_err(|_| "Apportion gives a framework one role, which is its queue")?
        .map_or("*", |it| it);
    let subscription = Subscription {
        id: info.id.as_ref().map(|it| it.value.clone()).filter(|it| !it.is_empty()),
        name: info.name.clone(),
        queue: (role != "*").then(|| role.to_owned()),
        failover: length(info.failover_timeout.unwrap_or(0.0))
            .ok_or("The framework failover_timeout is invalid")?,
        wants_gpus: has("GPU_RESOURCES"),
        is_suppressed: suppressed.iter().any(|it| it == role),
    };
    Ok((
        subscription,
        Dialect {
            framework: String::new(),
            role: role.to_owned(),
            knows_partitions: has("PARTITION_AWARE"),
        },
    ))
}

impl Accept {
    fn into_call(self, session: &Session) -> Result<Call, String> {
        if let Some(other) = self.operations.iter().find(|it| it.kind != "LAUNCH") {
            return Err(format!(
                "Apportion supports only the operation LAUNCH, and not {}",
                other.kind
            ));
        }
        let tasks =
            self.operations.into_iter().filter_map(|it| it.launch).flat_map(|it| it.task_infos);
        let task = |it: TaskInfo| NewTask {
            id: it.task_id.value.clone(),
            node: it.agent_id.clone().map(|it| it.value),
            job: it.into_job(session),
        };
        Ok(Call::Accept {
            offers: self.offer_ids.into_iter().map(|it| it.value).collect(),
            tasks: tasks.map(task).collect(),
            refusal: self
                .filters
                .and_then(|it| length(it.refuse_seconds?))
                .unwrap_or(USUAL_REFUSAL),
        })
    }
}

impl TaskInfo {
    fn into_job(self, session: &Session) -> Result<NewJob, String> {
        let is_plain =
            self.executor.is_none() && self.container.is_none() && self.health_check.is_none();
        let command = self.command.filter(|it| is_plain && it.uris.is_empty());
        let CommandInfo { value, shell, arguments, environment, .. } = command.ok_or(
            "Apportion runs only commands, with no executor, container, health check or URIs",
        )?;
        if let Some(other) = self.resources.iter().find(|it| {
            !["cpus", "mem", "gpus"].contains(&&*it.name)
                || it.scalar.as_ref().is_none_or(|it| it.value < 0.0)
        }) {
            return Err(format!(
                "only amounts of cpus, mem and gpus are offered, and not this of {}",
                other.name
            ));
        }
        let sum = |name| {
            self.resources
                .iter()
                .filter(|it| it.name == name)
                .filter_map(|it| it.scalar.as_ref())
                .map(|it| it.value)
                .sum::<f64>()
        };
        let arguments = match shell {
            // The first is the name that the program is called by, which cannot be chosen here.
            Some(false) => [value].into_iter().chain(arguments.into_iter().skip(1)).collect(),
            _ => vec!["/bin/sh".to_owned(), "-c".to_owned(), value],
        };
        let home = session.login().map(|(home, _)| String::from_utf8_lossy(home).into_owned());
        let sandbox =
            Variable { name: "MESOS_SANDBOX".to_owned(), value: home.or(Some(String::new())) };
        let variables = [sandbox].into_iter().chain(environment.variables);
        let variables =
            variables.map(|it| it.value.map(|value| (it.name, value))).collect::<Option<_>>();
        let command = command_of(
            session,
            arguments,
            None,
            variables.ok_or("Apportion has no secrets to give a variable")?,
        );
        let nanoseconds = self
            .max_completion_time
            .map(|it| it.nanoseconds.as_u64().or_else(|| it.nanoseconds.as_str()?.parse().ok()));
        let name: String = self
            .name
            .chars()
            .filter(|&it| apportion_notation::name::is_printable(it))
            .take(LONGEST_NAME)
            .collect();
        Ok(NewJob {
            key: fresh_key(),
            name: Some(name.trim().to_owned()).filter(|it| !it.is_empty()),
            millicpus: (sum("cpus") * MILLICPUS_PER_CPU as f64).round() as u64,
            memory: Some((sum("mem") * MEGABYTE as f64) as u64).filter(|&it| it > 0),
            gpus: sum("gpus").ceil() as u64,
            time_limit_ms: nanoseconds
                .map(|it| it.ok_or("max_completion_time is invalid"))
                .transpose()?
                .map(|it| it.div_ceil(1_000_000)),
            // The framework is warned in its place, and has the grace in which to act. This signal does nothing.
            warning: Some(Warning {
                signal: Signal::CONT.as_raw(),
                lead_ms: 0,
                audience: Audience::All,
            }),
            command: command.map_err(|it| it.error.message)?,
            ..NewJob::default()
        })
    }
}
