//! How machines and people show who they are.
//!
//! A cluster has one signing key, which stays in its store. An invitation carries the public half,
//! so a new machine knows its server from the first byte. Each node makes a key of its own, and is
//! known by a certificate for it. People are known to the kernel of the machine that they are on,
//! whose [`gateway`] vouches for them.

mod authority;
mod dial;
pub mod gateway;
mod keys;
pub mod peer;
mod token;

pub use authority::{Acceptor, Authority, Presented};
pub use dial::Dialler;
pub use keys::{Key, public_server, random};
pub use token::{Token, digest, secret};

/// The name in every server's certificate. Its address plays no part, so it can move.
const SERVER_NAME: &str = "server.apportion";
/// The name in the certificate with which a standby passes its clients on.
const STANDBY_NAME: &str = "standby.apportion";
