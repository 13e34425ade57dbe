//! Nodes in words, and invitations to become one.

use std::time::Duration;

use apportion_api::roster::{Invitation, NodeStatus, Trust};
use apportion_trust::{Token, digest};
use itertools::Itertools;

use crate::shares::amount;

/// Such as `3/8`, if the node has any of the resource.
pub fn use_of(node: &NodeStatus, resource: &str) -> Option<String> {
    let capacity = node.capacity.get(resource).filter(|capacity| capacity.0 > 0.0)?;
    let used = node.used.get(resource).map_or(0.0, |it| it.0);
    Some(format!("{}/{}", amount(resource, used), amount(resource, capacity.0)))
}

/// All that is amiss with it.
pub fn remarks(node: &NodeStatus) -> String {
    let unused = node.unused_gpus.iter().map(|gpu| format!("GPU {gpu} is held and unused"));
    node.reason.iter().cloned().chain(unused).join("; ")
}

/// With its secret. `is_login` is for a machine that runs no jobs.
pub fn invitation(
    is_login: bool,
    trust: Option<Trust>,
    uses: u32,
    lifetime: Duration,
) -> (Invitation, [u8; 16]) {
    let secret = apportion_trust::random();
    let trust = trust.unwrap_or(if is_login { Trust::Users } else { Trust::Jobs });
    let lifetime_ms = lifetime.as_millis() as u64;
    (Invitation { digest: digest(&secret).into(), lifetime_ms, uses, trust }, secret)
}

/// What to run on the new machine.
pub fn joining_command(token: &Token, servers: &[String], is_login: bool) -> String {
    // An IPv6 address has brackets, which a shell would take for a pattern.
    let servers = servers.join(",");
    let servers = if servers.contains('[') { format!("'{servers}'") } else { servers };
    let role = if is_login { " --no-jobs" } else { "" };
    format!("apportion agent --server {servers} --token {token}{role}")
}

/// A key to sort names by, so that `node9` comes before `node10`.
pub fn natural(name: &str) -> (String, usize, String) {
    (name.trim_end_matches(|it: char| it.is_ascii_digit()).to_owned(), name.len(), name.to_owned())
}
