//! Tokens, with which programs and browsers act as a user.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use utoipa::ToSchema;

/// A token for the caller.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewToken {
    /// The SHA-256 of a secret that the client chose.
    pub digest: ByteBuf,
    /// What it is for.
    pub name: String,
    /// How long it lasts; with none, until it is revoked.
    pub lifetime_ms: Option<u64>,
    /// It changes nothing, and sees only what everyone does.
    pub read_only: bool,
}

/// A token, without its secret. Times are seconds since 1970.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TokenRow {
    /// What to revoke it by.
    pub id: String,
    /// Whom it acts as.
    pub user: String,
    /// What it is for.
    pub name: String,
    /// It changes nothing, and sees only what everyone does.
    pub read_only: bool,
    /// When it was made.
    pub created: f64,
    /// When it ceases to work.
    pub expires: Option<f64>,
}
