//! Nodes, and how they came to be trusted.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub capacity: BTreeMap<String, u64>,
    pub gpu_model: Option<String>,
    pub labels: BTreeSet<String>,
    pub accepts: Accepts,
    /// With none, its agent is on the server's machine.
    pub enrolment: Option<Enrolment>,
    /// That of its keeper.
    pub journal: Option<u64>,
    /// The longest that its jobs can outlast a loss of contact; with none, for ever.
    pub lease_ms: Option<u64>,
    pub drain: Option<Decree>,
    pub revocation: Option<Decree>,
    /// It is kept only so that its agent can be told.
    pub removed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Accepts {
    #[default]
    Everyone,
    AllButRoot,
    Only(u32),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Enrolment {
    /// In each of its certificates.
    pub id: [u8; 16],
    /// Of the secret and the key that it applied with, so that it can safely apply twice.
    pub application: ByteBuf,
    pub trust: Trust,
}

/// Who ordered something of a node, and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decree {
    pub by: String,
    pub reason: Option<String>,
}

/// A token with which machines may join.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Invitation {
    /// Of its secret.
    pub digest: ByteBuf,
    pub by: String,
    pub expires: u64,
    pub uses_left: u32,
    pub trust: Trust,
}

/// For whom a node may vouch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trust {
    Jobs,
    Users,
    Admins,
}
