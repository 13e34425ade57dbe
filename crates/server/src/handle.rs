//! The way in to the one task that owns the scheduler, and that task's loop.

use std::time::Duration;

use apportion_api::Failure;
use tokio::sync::{mpsc, oneshot, watch};

use crate::clock::Reading;
use crate::scheduler::{Fault, Scheduler};

/// How many messages may wait, and so how many one commit covers at most.
const BATCH: usize = 4096;

/// Sends the answer, given the failure of the commit if there was one.
type Reply = Box<dyn FnOnce(Option<&Failure>) + Send>;
type Call = Box<dyn FnOnce(&mut Scheduler) -> Option<Reply> + Send>;

#[derive(Clone, Debug)]
pub(crate) struct Handle {
    calls: mpsc::Sender<Call>,
    /// Ticks whenever a job's state may have changed.
    pub(crate) changes: watch::Receiver<()>,
    pub(crate) is_writable: watch::Receiver<bool>,
}

pub(crate) struct Inbox {
    calls: mpsc::Receiver<Call>,
    changes: watch::Sender<()>,
    is_writable: watch::Sender<bool>,
}

pub(crate) fn channel() -> (Handle, Inbox) {
    let (calls, called) = mpsc::channel(BATCH);
    let (changed, changes) = watch::channel(());
    let writable = watch::Sender::new(true);
    let handle = Handle { calls, changes, is_writable: writable.subscribe() };
    (handle, Inbox { calls: called, changes: changed, is_writable: writable })
}

pub(crate) fn stopping() -> Failure {
    Failure::Unreachable("the server is stopping".to_owned())
}

impl Handle {
    /// Looks at the scheduler, between batches or within one.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        look: impl FnOnce(&mut Scheduler) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let (sender, answer) = oneshot::channel();
        self.call(Box::new(|scheduler| {
            let _ = sender.send(look(scheduler));
            None
        }))
        .await;
        answer.await.map_err(|_| stopping())
    }

    /// Changes something, and returns once that is on disk.
    pub(crate) async fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Scheduler) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Failure> {
        let (sender, answer) = oneshot::channel();
        self.call(Box::new(|scheduler| {
            let result = scheduler.attempt(change);
            Some(Box::new(|failure: Option<&Failure>| {
                let _ = sender.send(failure.map_or(result, |failure| Err(failure.clone())));
            }))
        }))
        .await;
        answer.await.map_err(|_| stopping())?
    }

    /// Changes something, and does not wait to hear of it.
    pub(crate) async fn tell(
        &self,
        change: impl FnOnce(&mut Scheduler) -> Result<(), Fault> + Send + 'static,
    ) {
        self.call(Box::new(|scheduler| {
            let _ = scheduler.attempt(change);
            None
        }))
        .await;
    }

    async fn call(&self, call: Call) {
        // If the scheduler has gone, dropping the call drops its reply, and the caller sees that.
        let _ = self.calls.send(call).await;
    }
}

impl Inbox {
    /// Serves until the store cannot even be read, or is another server's.
    pub(crate) async fn serve(mut self, scheduler: &mut Scheduler) -> anyhow::Error {
        let mut calls = Vec::new();
        loop {
            scheduler.clock.tick(Reading::now());
            let pause = scheduler.time_to_next_duty().unwrap_or(Duration::MAX);
            let _ = tokio::time::timeout(pause, self.calls.recv_many(&mut calls, BATCH)).await;
            scheduler.clock.tick(Reading::now());
            let replies: Vec<Reply> = calls.drain(..).filter_map(|call| call(scheduler)).collect();
            let failure = match scheduler.finish_batch() {
                Ok(batch) => {
                    if batch.changed {
                        self.changes.send_replace(());
                    }
                    batch.failure
                }
                Err(error) => return error,
            };
            self.is_writable.send_replace(scheduler.check_writable().is_ok());
            replies.into_iter().for_each(|reply| reply(failure.as_ref()));
        }
    }
}
