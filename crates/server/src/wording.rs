//! Why an attempt or a job ended, in words.

use std::time::Duration;

use apportion_notation::quantity::{show_bytes, show_duration};
use apportion_store::records::{Attempt, Cancellation, CancellationCause, Ending, Job, StopCause};
use nix::sys::signal::Signal;

pub(crate) fn cancellation(cancellation: &Cancellation) -> String {
    match &cancellation.cause {
        CancellationCause::By(user) => format!("cancelled by {user}"),
        CancellationCause::Conditions => "what it waited for can no longer come about".to_owned(),
        CancellationCause::Once => "it may not start twice".to_owned(),
        CancellationCause::Dependency(job) => {
            format!("job {job}, which it depended on, did not succeed")
        }
    }
}

pub(crate) fn stop(cause: &StopCause) -> String {
    match cause {
        StopCause::Cancelled { by } => format!("cancelled by {by}"),
        StopCause::Requeued { by } => format!("requeued by {by}"),
        StopCause::Drained { by } => format!("evicted because {by} drained its node"),
        StopCause::Evicted { claimant, loan: false } => {
            format!(
                "evicted to return borrowed share to {}",
                apportion_api::claimant_name(*claimant)
            )
        }
        StopCause::Evicted { claimant, loan: true } => {
            format!(
                "evicted from room that was reserved for {}",
                apportion_api::claimant_name(*claimant)
            )
        }
    }
}

/// How an attempt ended, or why it is being stopped. A launch error names paths, so it is given
/// only to those who may see the command.
pub(crate) fn outcome(attempt: &Attempt, job: &Job, private: bool) -> Option<String> {
    let ordered = attempt.stop.as_ref().map(|it| stop(&it.cause));
    let Some(end) = &attempt.end else { return ordered.map(|it| format!("stopping: {it}")) };
    let peak = end.peak_memory.map_or("unknown".to_owned(), |bytes| show_bytes(bytes as f64));
    Some(match &end.ending {
        Ending::Exited(code) => format!("exited with code {code}"),
        Ending::Signalled(number) => match Signal::try_from(*number) {
            Ok(signal) => format!("killed by {signal}"),
            Err(_) => format!("killed by signal {number}"),
        },
        Ending::NotLaunched(message) if private => message.clone(),
        Ending::NotLaunched(_) => "could not be launched".to_owned(),
        Ending::TimeLimit => {
            let limit = Duration::from_millis(job.time_limit_ms.unwrap_or_default());
            format!("reached its time limit of {}", show_duration(limit))
        }
        Ending::OutOfMemory => match job.memory {
            Some(limit) => format!(
                "out of memory: peak {peak}, against a limit of {}",
                show_bytes(limit as f64)
            ),
            None => format!(
                "out of memory: the node ran short; peak {peak}, against a booking of {}",
                show_bytes(attempt.booked_memory as f64)
            ),
        },
        Ending::Unknown => {
            "it ran to its end, but its exit code was lost when the keeper process died".to_owned()
        }
        Ending::Cancelled => ordered.unwrap_or_else(|| "cancelled".to_owned()),
        Ending::Evicted => ordered.unwrap_or_else(|| "evicted".to_owned()),
        Ending::Requeued => ordered.unwrap_or_else(|| "requeued".to_owned()),
        Ending::Rebooted => "its node restarted".to_owned(),
        Ending::NodeFault(node, message) if private => {
            format!("{node} could not launch it: {message}")
        }
        Ending::NodeFault(node, _) => format!("{node} could not launch it"),
        Ending::LeaseEnded(node) => format!("{node} was out of contact for longer than its lease"),
        Ending::NodeRemoved(node) => format!("{node} was removed"),
        Ending::PeerEnded(node) => format!("the process that kept its place on {node} was killed"),
        Ending::Unrecorded => {
            "it ended after the backup that was restored, so its result is unknown".to_owned()
        }
    })
}

pub(crate) fn kind_of_ending(ending: &Ending) -> Option<&'static str> {
    match ending {
        Ending::Signalled(_) => Some("signal"),
        Ending::TimeLimit => Some("time_limit"),
        Ending::OutOfMemory => Some("out_of_memory"),
        Ending::Rebooted
        | Ending::NodeFault(..)
        | Ending::LeaseEnded(_)
        | Ending::NodeRemoved(_)
        | Ending::PeerEnded(_) => Some("node"),
        _ => None,
    }
}
