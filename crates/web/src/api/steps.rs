//! Commands that are run inside jobs: to their end in one request, or a call at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use apportion_api::keeper::AttemptId;
use apportion_api::step::{
    Channel, NewStep, StepAddress, StepAnswer, StepCall, TERMINAL, WindowSize,
};
use apportion_api::{Failure, JobDetail, Request, Response, State};
use apportion_server::Session;
use axum::Json;
use axum::extract::{Path, Query};
use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use uuid::Uuid;

use super::quantity::{self, Quantity};
use super::submission::{command_of, with_kind_of};
use super::{Done, Routes};
use crate::asker::{Answer, Asker, Body, ask};
use crate::problem::Problem;

const LARGEST_OUTPUT: usize = 8 << 20;
const USUAL_STEP_MS: u64 = 60_000;
/// What the terminal of a job that was submitted with one is called.
const OWN_TERMINAL: &str = "terminal";

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(exec))
        .routes(routes!(start_step))
        .routes(routes!(read_step, call_step, close_step))
}

/// A command to run inside a job, to its end.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Exec {
    /// The program and its arguments.
    command: Vec<String>,
    /// One of the job's nodes. By default its first.
    node: Option<String>,
    /// By default the job's own.
    directory: Option<String>,
    /// Laid over HOME, USER, LOGNAME, SHELL and a plain PATH.
    #[serde(default)]
    environment: BTreeMap<String, String>,
    /// Its standard input, of at most 1MiB.
    #[serde(default)]
    input: String,
    /// It is ended after this long. By default a minute.
    timeout: Option<Quantity>,
}

#[derive(Serialize, ToSchema)]
struct Executed {
    /// Null if it was ended at its timeout, or for printing more than 8MiB.
    exit_code: Option<i32>,
    stdout: String,
    stderr: String,
}

/// Run a command inside a running job, and give what it printed.
#[utoipa::path(post, path = "/v1/jobs/{id}/exec", request_body = Exec, responses((status = 200, body = Executed)))]
async fn exec(session: Asker, Path(job): Path<u64>, Body(it): Body<Exec>) -> Answer<Executed> {
    let Exec { command, node, directory, environment, input, timeout } = it;
    let limit_ms = quantity::milliseconds("timeout", timeout)?.unwrap_or(USUAL_STEP_MS);
    let order = StepOrder { command, node, directory, environment, terminal: None };
    let (step, new) = Step::plan(session.0, job, order).await?;
    let (step, mut printed) = (ClosedOnDrop(step), [Vec::new(), Vec::new()]);
    let run = async {
        step.0.start(new).await?;
        tokio::select! {
            Err(failure) = step.0.feed(input) => Err(failure),
            ended = step.0.drain(&mut printed) => ended,
        }
    };
    let exit_code =
        tokio::time::timeout(Duration::from_millis(limit_ms), run).await.unwrap_or(Ok(None))?;
    let [stdout, stderr] = printed.map(|it| String::from_utf8_lossy(&it).into_owned());
    Ok(Json(Executed { exit_code, stdout, stderr }))
}

/// A command to start inside a job. Its other fields are as in `exec`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct StepOrder {
    command: Vec<String>,
    node: Option<String>,
    directory: Option<String>,
    #[serde(default)]
    environment: BTreeMap<String, String>,
    /// Gives it a terminal of this size.
    terminal: Option<WindowSize>,
}

#[derive(Serialize, ToSchema)]
struct Started {
    /// Its name in other routes.
    step: String,
}

/// Start a command inside a running job. It is hung up on once nobody has read from it for five minutes.
#[utoipa::path(post, path = "/v1/jobs/{id}/steps", request_body = StepOrder, responses((status = 201, body = Started)))]
async fn start_step(
    session: Asker,
    Path(job): Path<u64>,
    Body(order): Body<StepOrder>,
) -> Result<(StatusCode, Json<Started>), Problem> {
    let (step, new) = Step::plan(session.0, job, order).await?;
    step.start(new).await?;
    let StepAddress { attempt, node, key } = step.address;
    let step = format!("{}.{}.{node}", attempt.number, Uuid::from_bytes(key).simple());
    Ok((StatusCode::CREATED, Json(Started { step })))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Position {
    /// The `next` of the last answer. Output before it is then forgotten.
    #[serde(default)]
    from: u64,
}

#[derive(Serialize, ToSchema)]
struct Output {
    /// In base64. A terminal's output is all here.
    stdout: String,
    /// In base64.
    stderr: String,
    /// What to pass as `from`.
    next: u64,
    /// Its exit code, or 128 plus a signal, once no output follows.
    exit_code: Option<i32>,
}

/// Wait for a step's output, for up to half a minute. A job's own terminal is the step `terminal`.
#[utoipa::path(get, path = "/v1/jobs/{id}/steps/{step}", params(Position), responses((status = 200, body = Output)))]
async fn read_step(
    session: Asker,
    Path((job, name)): Path<(u64, String)>,
    Query(Position { from }): Query<Position>,
) -> Answer<Output> {
    let step = Step::find(session.0, job, &name).await?;
    let StepAnswer { output, exit_code } = step.call(StepCall::Read(from)).await?;
    let [stdout, stderr] = [Channel::Output, Channel::Error].map(|channel| {
        let pieces = output.iter().filter(|it| it.0 == channel).map(|it| &it.1[..]);
        BASE64_STANDARD.encode(pieces.collect_vec().concat())
    });
    Ok(Json(Output { stdout, stderr, next: from.saturating_add(output.len() as u64), exit_code }))
}

/// Exactly one thing to do to a step.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Call {
    /// Give it input.
    input: Option<Input>,
    /// Change the size of its terminal.
    resize: Option<WindowSize>,
    /// Send its processes the signal with this number.
    signal: Option<i32>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Input {
    /// Pieces count from 0, and each follows the answer to the last. One that is sent again counts once.
    number: u64,
    /// In base64, at most 1MiB. An empty piece ends the input.
    data: String,
}

/// Give a step input, a new size for its terminal, or a signal.
#[utoipa::path(post, path = "/v1/jobs/{id}/steps/{step}", request_body = Call, responses((status = 200, body = Done)))]
async fn call_step(
    session: Asker,
    Path((job, name)): Path<(u64, String)>,
    Body(call): Body<Call>,
) -> Answer<Done> {
    let call = match (call.input, call.resize, call.signal) {
        (Some(Input { number, data }), None, None) => {
            let not_base64 = |error| Problem::refused(format!("data is not base64: {error}"));
            StepCall::Write(number, BASE64_STANDARD.decode(data).map_err(not_base64)?.into())
        }
        (None, Some(size), None) => StepCall::Resize(size),
        (None, None, Some(number)) => StepCall::Signal(number),
        _ => return Err(Problem::refused("give one of input, resize and signal")),
    };
    Step::find(session.0, job, &name).await?.call(call).await?;
    Ok(Json(Done { done: "passed on".to_owned() }))
}

/// Hang up on a step.
#[utoipa::path(delete, path = "/v1/jobs/{id}/steps/{step}", responses((status = 200, body = Done)))]
async fn close_step(session: Asker, Path((job, name)): Path<(u64, String)>) -> Answer<Done> {
    Step::find(session.0, job, &name).await?.call(StepCall::Close).await?;
    Ok(Json(Done { done: "hung up".to_owned() }))
}

#[derive(Clone)]
struct Step {
    session: Session,
    address: StepAddress,
}

/// The job, if the caller may see inside it.
async fn enter(session: &mut Session, job: u64) -> Result<JobDetail, Failure> {
    session.check_not_read_only()?;
    let detail = ask!(session, Request::Show(job), Response::Job(detail) => *detail);
    let refusal = || format!("only the submitter of job {job}, or root, may enter it");
    if detail.private.is_some() || detail.kubernetes {
        Ok(detail)
    } else {
        Err(Failure::Forbidden(refusal()))
    }
}

impl Step {
    async fn plan(
        mut session: Session,
        job: u64,
        order: StepOrder,
    ) -> Result<(Self, NewStep), Problem> {
        let JobDetail { row, private, .. } = enter(&mut session, job).await?;
        let node = order.node.or(row.nodes.into_iter().next());
        let node = node.filter(|_| row.state == State::Running).ok_or_else(|| {
            Problem::refused(format!("{job} is not a job or a task that is running"))
        })?;
        let directory = order.directory.or(private.map(|it| it.directory));
        let environment = with_kind_of(order.terminal, order.environment);
        let command = command_of(&session, order.command, directory, environment)?;
        let attempt = AttemptId { job, number: row.attempts };
        let address = StepAddress { attempt, node, key: Uuid::new_v4().into_bytes() };
        Ok((Self { session, address }, NewStep { command, gpus: None, terminal: order.terminal }))
    }

    async fn find(mut session: Session, job: u64, name: &str) -> Result<Self, Problem> {
        let JobDetail { row, history, .. } = enter(&mut session, job).await?;
        let (number, key, node) = if name == OWN_TERMINAL {
            let how =
                if row.state.has_ended() { "ended without starting" } else { "has yet to start" };
            let too_soon = || Problem::refused(format!("job {job} {how}"));
            (row.attempts, TERMINAL, history.last().ok_or_else(too_soon)?.nodes[0].as_str())
        } else {
            let parts = name.splitn(3, '.').collect_tuple().and_then(|(number, key, node)| {
                Some((number.parse().ok()?, key.parse::<Uuid>().ok()?.into_bytes(), node))
            });
            let is_its_own = |node| history.iter().flat_map(|it| &it.nodes).any(|it| it == node);
            let unknown = || Problem::not_found(format!("job {job} has no step {name:?}"));
            parts.filter(|it| is_its_own(it.2)).ok_or_else(unknown)?
        };
        let attempt = AttemptId { job, number };
        Ok(Self { session, address: StepAddress { attempt, node: node.to_owned(), key } })
    }

    async fn start(&self, new: NewStep) -> Result<(), Failure> {
        let request = Request::StartStep(self.address.clone(), Box::new(new));
        self.session.clone().answer(request).await.map(drop)
    }

    async fn call(&self, call: StepCall) -> Result<StepAnswer, Failure> {
        Ok(
            ask!(self.session.clone(), Request::Step(self.address.clone(), call), Response::Step(it) => it),
        )
    }

    async fn feed(&self, input: String) -> Result<(), Failure> {
        let pieces = Some(input).filter(|it| !it.is_empty()).into_iter().chain([String::new()]);
        for (piece, number) in pieces.zip(0..) {
            self.call(StepCall::Write(number, piece.into_bytes().into())).await?;
        }
        Ok(())
    }

    async fn drain(&self, printed: &mut [Vec<u8>; 2]) -> Result<Option<i32>, Failure> {
        let mut next = 0;
        loop {
            let StepAnswer { output, exit_code } = self.call(StepCall::Read(next)).await?;
            next += output.len() as u64;
            output.into_iter().for_each(|(channel, bytes)| {
                printed[usize::from(channel == Channel::Error)].extend(bytes)
            });
            if exit_code.is_some() || printed.iter().map(Vec::len).sum::<usize>() > LARGEST_OUTPUT {
                return Ok(exit_code);
            }
        }
    }
}

/// So also when the client hangs up.
struct ClosedOnDrop(Step);

impl Drop for ClosedOnDrop {
    fn drop(&mut self) {
        let step = self.0.clone();
        tokio::spawn(async move { step.call(StepCall::Close).await });
    }
}
