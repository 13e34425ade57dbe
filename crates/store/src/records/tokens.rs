//! Users' tokens.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// What lets a program act as a user.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub id: String,
    /// Of its secret.
    pub digest: ByteBuf,
    pub name: String,
    /// The name of the account, if it has one.
    pub account: Option<String>,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub has_powers: bool,
    /// The node that vouched for its maker, and that node's enrolment.
    pub origin: Option<(String, [u8; 16])>,
    /// The token with which it was made.
    pub parent: Option<String>,
    pub read_only: bool,
    pub made: u64,
    pub expires: Option<u64>,
}
