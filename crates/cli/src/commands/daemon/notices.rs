//! Passes a server's news to the site's hook.

use std::path::PathBuf;
use std::time::Duration;

use apportion_agent::hook;
use apportion_server::{Bulletin, Event};
use tokio::sync::mpsc;

const LONGEST_NOTICE: Duration = Duration::from_mins(1);
/// Further news is dropped.
const MOST_UNSENT: usize = 100_000;

/// One at a time, on a thread of its own, so that a slow mail server holds nothing else up.
pub(super) fn post_with(program: PathBuf) -> mpsc::Sender<Bulletin> {
    let (sender, mut bulletins) = mpsc::channel(MOST_UNSENT);
    std::thread::spawn(move || {
        while let Some(Bulletin { event, text }) = bulletins.blocking_recv() {
            let of_job = |job: u64, user| {
                vec![("APPORTION_JOB_ID", job.to_string()), ("APPORTION_USER", user)]
            };
            let (kind, mut variables) = match event {
                Event::Ended { job, user, state } => (
                    "ended",
                    [of_job(job, user), vec![("APPORTION_RESULT", state.to_string())]].concat(),
                ),
                Event::UnusedGpu { job, user } => ("unused-gpu", of_job(job, user)),
                Event::Node { node } => ("node", vec![("APPORTION_NODE", node)]),
            };
            variables.extend([("APPORTION_EVENT", kind.to_owned()), ("APPORTION_MESSAGE", text)]);
            if let Err(failure) = hook::run(&program, &variables, LONGEST_NOTICE) {
                tracing::error!("a notice was not sent: {failure}");
            }
        }
    });
    sender
}
