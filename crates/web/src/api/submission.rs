//! Submitting a job, and changing one that waits.

use std::collections::BTreeMap;

use apportion_api::step::WindowSize;
use apportion_api::why::Why;
use apportion_api::{Command, NewJob, Request, Response, Revision};
use apportion_front::values;
use apportion_notation::quantity::{bytes, millicpus};
use apportion_server::Session;
use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::quantity::{self, Quantity};
use super::{Done, Routes};
use crate::asker::{Answer, Asker, Body, Keyed, ask};
use crate::problem::Problem;

const USUAL_UMASK: u32 = 0o022;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(submit)).routes(routes!(dry_run)).routes(routes!(update))
}

/// A job, or an array. Each field is the option of `apportion submit` with its name.
#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(examples(json!({"command": ["echo", "hello"], "cpus": 1, "memory": "64MiB", "time": "10m"})))]
struct Submission {
    /// The program and its arguments. With a script, the name that it is run under and its arguments.
    command: Vec<String>,
    /// The text of a script to run.
    script: Option<String>,
    /// The working directory, absolute. By default the user's home.
    directory: Option<String>,
    /// Laid over HOME, USER, LOGNAME, SHELL and a plain PATH.
    environment: BTreeMap<String, String>,
    output: Option<String>,
    name: Option<String>,
    cpus: Option<Quantity>,
    memory: Option<Quantity>,
    gpus: u32,
    gpu_model: Option<String>,
    resources: BTreeMap<String, u64>,
    constraint: Option<String>,
    nodes: Option<u32>,
    time: Option<Quantity>,
    queue: Option<String>,
    app: Option<String>,
    class: Option<String>,
    qos: Option<String>,
    nice: bool,
    /// Such as `1-100%10`.
    array: Option<String>,
    after: Vec<u64>,
    priority: i32,
    protect: bool,
    notify: bool,
    hold: bool,
    /// Such as `USR1@90`.
    signal: Option<String>,
    /// As `run --pty`: gives it a terminal of this size, which is its step `terminal`.
    terminal: Option<WindowSize>,
    /// Whom to charge. For administrators.
    #[serde(rename = "as")]
    charge_to: Option<String>,
}

/// A command in the surroundings that a login would give the caller.
pub(crate) fn command_of(
    session: &Session,
    arguments: Vec<String>,
    directory: Option<String>,
    variables: BTreeMap<String, String>,
) -> Result<Command, Problem> {
    if let Some(name) = variables
        .iter()
        .find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0'))
    {
        return Err(Problem::refused(format!(
            "environment: {:?} has a zero byte, or is no name for a variable",
            name.0
        )));
    }
    let (home, shell) =
        session.login().map(|(home, shell)| (home.to_vec(), shell.to_vec())).unzip();
    let user = || Some(session.user().as_bytes().to_vec());
    let usual = [
        ("HOME", home.clone()),
        ("SHELL", shell),
        ("USER", user()),
        ("LOGNAME", user()),
        ("PATH", Some(values::USUAL_PATH.into())),
    ];
    let mut all: BTreeMap<_, _> =
        usual.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect();
    all.extend(variables.into_iter().map(|(name, value)| (name, value.into_bytes())));
    let directory = directory.map(String::into_bytes).or(home);
    Ok(Command {
        arguments: arguments.into_iter().map(|it| it.into_bytes().into()).collect(),
        script: None,
        directory: directory
            .ok_or_else(|| Problem::refused("you have no home folder, so give a directory"))?
            .into(),
        environment: all
            .iter()
            .flat_map(|(name, value)| [name.as_bytes(), b"=", value, b"\0"].concat())
            .collect::<Vec<_>>()
            .into(),
        umask: USUAL_UMASK,
        open_files: None,
    })
}

/// Programs will not draw on a terminal of no kind.
pub(super) fn with_kind_of(
    terminal: Option<WindowSize>,
    mut variables: BTreeMap<String, String>,
) -> BTreeMap<String, String> {
    if terminal.is_some() {
        variables.entry("TERM".to_owned()).or_insert_with(|| "xterm".to_owned());
    }
    variables
}

impl Submission {
    fn into_job(mut self, session: &Session, key: [u8; 16]) -> Result<Box<NewJob>, Problem> {
        self.command.extend(
            (self.command.is_empty() && self.script.is_some()).then(|| "script".to_owned()),
        );
        let environment = with_kind_of(self.terminal, self.environment);
        let command = command_of(session, self.command, self.directory, environment)?;
        Ok(Box::new(NewJob {
            key,
            name: self.name,
            queue: self.queue,
            app: self.app,
            class: self.class,
            qos: self.qos,
            nice: self.nice,
            constraint: self.constraint,
            charge_to: self.charge_to,
            millicpus: self.cpus.unwrap_or(Quantity::Number(1.0)).amount("cpus", millicpus)?,
            memory: quantity::amount("memory", self.memory, bytes)?,
            gpus: self.gpus.into(),
            gpu_model: self.gpu_model,
            resources: self.resources,
            nodes: self.nodes.unwrap_or(1),
            time_limit_ms: quantity::milliseconds("time", self.time)?,
            priority: self.priority,
            protect: self.protect,
            notify: self.notify,
            hold: self.hold,
            warning: self
                .signal
                .map(|it| quantity::read("signal", &it, values::warning))
                .transpose()?,
            array: self.array.map(|it| quantity::read("array", &it, values::array)).transpose()?,
            after: self.after,
            terminal: self.terminal,
            output: self.output.map(|it| it.into_bytes().into()),
            command: Command { script: self.script.map(|it| it.into_bytes().into()), ..command },
            ..NewJob::default()
        }))
    }
}

#[derive(Serialize, ToSchema)]
struct Submitted {
    /// Of the job or the array. An array's tasks have the ids that follow.
    id: u64,
    /// What will keep it waiting that you could not have known.
    notice: Option<String>,
}

/// Submit a job or an array. It is on disk when this answers.
#[utoipa::path(
    post, path = "/v1/jobs", request_body = Submission, responses((status = 201, body = Submitted)),
    params(("Idempotency-Key" = Option<String>, Header, description = "The same submission again with the same key gets the first one's id."))
)]
async fn submit(
    mut session: Asker,
    Keyed(key, job): Keyed<Submission>,
) -> Result<(StatusCode, Json<Submitted>), Problem> {
    let job = job.into_job(&session, key)?;
    let submitted = ask!(session, Request::Submit(job), Response::Submitted { id, notice } => Submitted { id, notice });
    Ok((StatusCode::CREATED, Json(submitted)))
}

/// Say whether a job would start, and if not why. Nothing is submitted.
#[utoipa::path(post, path = "/v1/dry-runs", request_body = Submission, responses((status = 200, body = Why)))]
async fn dry_run(mut session: Asker, Body(job): Body<Submission>) -> Answer<Why> {
    let job = job.into_job(&session, Default::default())?;
    Ok(Json(ask!(session, Request::DryRun(job), Response::Why(why) => *why)))
}

/// Changes to a job that waits. An empty text, or 0 as a limit or a count, removes a setting.
#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct Update {
    name: Option<String>,
    cpus: Option<Quantity>,
    memory: Option<Quantity>,
    gpus: Option<u32>,
    gpu_model: Option<String>,
    resources: BTreeMap<String, u64>,
    constraint: Option<String>,
    nodes: Option<u32>,
    time: Option<Quantity>,
    queue: Option<String>,
    app: Option<String>,
    class: Option<String>,
    qos: Option<String>,
    nice: Option<bool>,
    priority: Option<i32>,
    protect: Option<bool>,
    /// The most of an array's tasks that run at once.
    throttle: Option<u32>,
    /// Wait no longer for other jobs.
    no_after: bool,
}

/// Change a job that waits, keeping its id and its place.
#[utoipa::path(patch, path = "/v1/jobs/{id}", request_body = Update, responses((status = 200, body = Done)))]
async fn update(mut session: Asker, Path(id): Path<u64>, Body(it): Body<Update>) -> Answer<Done> {
    let revision = Revision {
        name: it.name,
        queue: it.queue,
        app: it.app,
        class: it.class,
        qos: it.qos,
        nice: it.nice,
        constraint: it.constraint,
        millicpus: quantity::amount("cpus", it.cpus, millicpus)?,
        memory: quantity::amount("memory", it.memory, bytes)?,
        gpus: it.gpus.map(u64::from),
        gpu_model: it.gpu_model,
        resources: it.resources,
        nodes: it.nodes,
        time_limit_ms: quantity::milliseconds("time", it.time)?,
        priority: it.priority,
        protect: it.protect,
        throttle: it.throttle,
        notes: BTreeMap::new(),
        drop_dependencies: it.no_after,
    };
    if revision == Revision::default() {
        return Err(Problem::refused("name something to change"));
    }
    Ok(Json(
        ask!(session, Request::Update(id, Box::new(revision)), Response::Done(done) => Done { done }),
    ))
}
