//! Refusals of a job, in Slurm's words.

use anyhow::anyhow;
use apportion_api::{ClientError, Failure};

use super::options::Options;

pub(super) const BAD_ACCOUNT: &str = "Invalid account or account/partition combination specified";
pub(super) const BAD_DEPENDENCY: &str = "Job dependency problem";
const NO_SUCH_NODES: &str = "Requested node configuration is not available";
/// Words in a refusal of ours, the option that is then at fault, and what Slurm calls that.
const KINDS: [(&str, &str, &str); 6] = [
    ("cannot run after", "dependency", BAD_DEPENDENCY),
    ("a dependency", "dependency", BAD_DEPENDENCY),
    ("qos", "qos", "Invalid qos specification"),
    (
        " at most ",
        "",
        "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)",
    ),
    ("queue", "account", BAD_ACCOUNT),
    ("name ", "job-name", "Invalid job name specified"),
];

/// A refusal as Slurm words it: the cause on a line of its own, and then the kind.
#[derive(Debug, thiserror::Error)]
#[error("{}", cause.as_deref().unwrap_or(kind))]
pub(super) struct Rejection {
    cause: Option<String>,
    kind: &'static str,
}

pub(super) fn rejection(kind: &'static str, cause: Option<String>) -> anyhow::Error {
    anyhow!(Rejection { cause, kind })
}

/// `failed` is how the command says that it got no job.
pub(super) fn reword(error: anyhow::Error, failed: &str, options: &Options) -> anyhow::Error {
    let Rejection { cause, kind } = match (error.downcast_ref::<Rejection>(), error.downcast_ref())
    {
        (Some(it), _) => Rejection { cause: it.cause.clone(), kind: it.kind },
        (_, Some(ClientError::Failure(Failure::Invalid(cause) | Failure::Forbidden(cause)))) => {
            let kind = KINDS.iter().find(|it| cause.contains(it.0));
            let (_, option, kind) = kind.unwrap_or(&("", "", NO_SUCH_NODES));
            Rejection { cause: Some(options.place_of(option) + cause), kind }
        }
        _ => return error,
    };
    anyhow!("{}{failed}: {kind}", cause.map(|it| it + "\n").unwrap_or_default())
}
