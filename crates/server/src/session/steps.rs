//! Carries a client's calls to its step, and waits out any loss of contact with the node.

use std::sync::Arc;
use std::time::Duration;

use apportion_api::node::{Answer, Question};
use apportion_api::step::{NewStep, StepAddress, StepCall, StepId, StepRequest, TERMINAL};
use apportion_api::{Failure, Response};
use apportion_engine::JobId;
use nix::sys::signal::Signal;

use super::Session;
use crate::scheduler::{Fault, Scheduler};

const LOOK_AGAIN: Duration = Duration::from_millis(200);
const LARGEST_INPUT: usize = 1 << 20;

impl Session {
    pub(super) async fn start_step(
        &mut self,
        address: StepAddress,
        step: NewStep,
    ) -> Result<Response, Failure> {
        let caller = Arc::clone(&self.caller);
        self.reach_step(address, move |it, address| it.step_for(&caller, address, &step)).await
    }

    pub(super) async fn call_step(
        &mut self,
        address: StepAddress,
        call: StepCall,
    ) -> Result<Response, Failure> {
        if matches!(&call, StepCall::Remark(_))
            || matches!(&call, StepCall::Write(_, it) if it.len() > LARGEST_INPUT)
        {
            return Err(Failure::Invalid(
                "a step takes no remarks, and at most 1MiB of input at a time".to_owned(),
            ));
        }
        if matches!(call, StepCall::Signal(number) if Signal::try_from(number).is_err()) {
            return Err(Failure::Invalid("there is no such signal".to_owned()));
        }
        let id =
            StepId { attempt: address.attempt, uid: self.caller.credentials.uid, key: address.key };
        self.reach_step(address, move |it, _| {
            let is_there = id.key != TERMINAL
                || it.log_is_ready(JobId(id.attempt.job))
                || !it.is_running(id.attempt);
            Ok(is_there.then(|| Question::Step(StepRequest::Call(id, call.clone()))))
        })
        .await
    }

    /// `question` gives `None` while it is too soon to ask.
    async fn reach_step(
        &mut self,
        address: StepAddress,
        question: impl Fn(&mut Scheduler, &StepAddress) -> Result<Option<Question>, Fault>
        + Send
        + Sync
        + 'static,
    ) -> Result<Response, Failure> {
        let request = Arc::new((address, question));
        loop {
            let shared = Arc::clone(&request);
            let ask = self.shared.scheduler.read(move |it| {
                let (address, question) = &*shared;
                let asked = it
                    .attempt(|it| question(it, address))?
                    .map(|question| it.ask(&address.node, question));
                Ok((asked, it.is_running(address.attempt)))
            });
            let (asked, is_running) = ask.await??;
            let node = &request.0.node;
            match (async { asked?.await.ok() }.await, is_running) {
                (Some(Ok(Answer::Step(answer))), _) => return Ok(Response::Step(answer)),
                (Some(other), _) => {
                    return Err(Failure::Invalid(format!(
                        "on {node}, {}",
                        other.err().unwrap_or_default()
                    )));
                }
                (None, true) => self.pause(Some(LOOK_AGAIN)).await?,
                (None, false) => {
                    return Err(Failure::Unavailable(format!(
                        "the job has ended, and {node} is out of contact"
                    )));
                }
            }
        }
    }
}
