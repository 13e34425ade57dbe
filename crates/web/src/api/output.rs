//! What jobs print: their logs, and commands that are run inside them.

use std::collections::BTreeMap;
use std::time::Duration;

use apportion_api::keeper::AttemptId;
use apportion_api::step::{Channel, NewStep, StepAddress, StepAnswer, StepCall};
use apportion_api::{Failure, Request, Response, State};
use apportion_server::Session;
use axum::Json;
use axum::extract::{Path, Query};
use axum::http::header;
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use super::quantity::{self, Quantity};
use super::submission::command_of;
use crate::asker::{Answer, Asker, Body, ask};
use crate::problem::Problem;

const LARGEST_OUTPUT: usize = 8 << 20;
const USUAL_STEP_MS: u64 = 60_000;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(log)).routes(routes!(exec))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Part {
    /// The byte to start from.
    offset: Option<u64>,
    /// Start no further than this many bytes from the end.
    tail: Option<u64>,
    /// Keep sending until the job has ended.
    #[serde(default, deserialize_with = "super::flag")]
    follow: bool,
}

/// Read the log of a job or a task. If the transfer breaks, go on from `Log-Offset` plus the bytes read.
#[utoipa::path(get, path = "/v1/jobs/{id}/log", params(Part), responses((
    status = 200, body = String, content_type = "text/plain",
    headers(("Log-Offset" = u64, description = "Where in the log the body starts."))
)))]
async fn log(
    mut session: Asker,
    Path(id): Path<u64>,
    Query(part): Query<Part>,
) -> Result<impl IntoResponse, Problem> {
    let read = |offset| Request::Log { id, offset, follow: false };
    let mut first =
        ask!(session, read(part.offset.unwrap_or(0)), Response::Log { chunk, .. } => chunk);
    let start = first.length.saturating_sub(part.tail.unwrap_or(u64::MAX));
    if start > first.next.saturating_sub(first.bytes.len() as u64) {
        first = ask!(session, read(start), Response::Log { chunk, .. } => chunk);
    }
    let (start, follow) = (first.next.saturating_sub(first.bytes.len() as u64), part.follow);
    let rest = stream::try_unfold((session, first.next), move |(mut session, offset)| async move {
        let (chunk, ended) = ask!(session, Request::Log { id, offset, follow }, Response::Log { chunk, ended } => (chunk, ended));
        let is_over = chunk.bytes.is_empty() && (ended || !follow);
        Ok::<_, Failure>((!is_over).then(|| (chunk.bytes.into_vec(), (session, chunk.next))))
    });
    let body =
        axum::body::Body::from_stream(stream::iter([Ok(first.bytes.into_vec())]).chain(rest));
    Ok((
        [(header::CONTENT_TYPE, "text/plain; charset=utf-8")],
        [("log-offset", start.to_string())],
        body,
    ))
}

/// A command to run inside a job.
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
async fn exec(mut session: Asker, Path(job): Path<u64>, Body(it): Body<Exec>) -> Answer<Executed> {
    let limit = Duration::from_millis(
        quantity::milliseconds("timeout", it.timeout)?.unwrap_or(USUAL_STEP_MS),
    );
    session.check_not_read_only()?;
    let detail = ask!(session, Request::Show(job), Response::Job(detail) => *detail);
    let node = it
        .node
        .or(detail.row.nodes.into_iter().next())
        .filter(|_| detail.row.state == State::Running);
    let node = node
        .ok_or_else(|| Problem::refused(format!("{job} is not a job or a task that is running")))?;
    let directory = it.directory.or(detail.private.map(|it| it.directory)).or(Some("/".to_owned()));
    let new = NewStep {
        command: command_of(&session, it.command, directory, it.environment)?,
        gpus: None,
        terminal: None,
    };
    let attempt = AttemptId { job, number: detail.row.attempts };
    let address = StepAddress { attempt, node, key: uuid::Uuid::new_v4().into_bytes() };
    let (step, mut printed) =
        (Step { session: session.0.clone(), address: address.clone() }, [Vec::new(), Vec::new()]);
    let run = async {
        session.answer(Request::StartStep(address, Box::new(new))).await?;
        tokio::select! {
            Err(failure) = step.feed(it.input) => Err(failure),
            ended = step.drain(&mut printed) => ended,
        }
    };
    let exit_code = tokio::time::timeout(limit, run).await.unwrap_or(Ok(None))?;
    let [stdout, stderr] = printed.map(|it| String::from_utf8_lossy(&it).into_owned());
    Ok(Json(Executed { exit_code, stdout, stderr }))
}

/// It is closed when this is dropped, which it also is if the client hangs up.
struct Step {
    session: Session,
    address: StepAddress,
}

impl Step {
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

impl Drop for Step {
    fn drop(&mut self) {
        let (mut session, close) =
            (self.session.clone(), Request::Step(self.address.clone(), StepCall::Close));
        tokio::spawn(async move { session.answer(close).await });
    }
}
