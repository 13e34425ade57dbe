//! What an invitation gives a new machine.

use std::fmt;
use std::str::FromStr;

use sha2::{Digest, Sha256};

use crate::keys::PUBLIC_KEY_BYTES;

const SECRET_BYTES: usize = 16;

/// Proves the server to the machine, and the machine to the server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    /// The public key that signs the cluster's certificates.
    pub authority: Vec<u8>,
    /// The server keeps only its [`digest`].
    pub secret: [u8; SECRET_BYTES],
}

/// The secret of a user's token. Its prefix lets a scanner know one that has leaked.
pub fn secret() -> String {
    format!("apportion_{}", hex::encode(crate::random::<24>()))
}

/// SHA-256.
pub fn digest(secret: &[u8]) -> Vec<u8> {
    Sha256::digest(secret).to_vec()
}

impl fmt::Display for Token {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", hex::encode(&self.authority), hex::encode(self.secret))
    }
}

impl FromStr for Token {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut bytes = [0; PUBLIC_KEY_BYTES + SECRET_BYTES];
        hex::decode_to_slice(text.trim(), &mut bytes).map_err(|_| {
            format!("a token is {} hexadecimal digits; was all of it copied?", bytes.len() * 2)
        })?;
        let (authority, secret) = bytes.split_last_chunk().expect("it is long enough");
        Ok(Self { authority: authority.to_vec(), secret: *secret })
    }
}
