//! Does the HTTP API's replays and imports, in a process that the server can kill and outlive.

use std::io::Write;

use anyhow::Result;
use apportion_notation::document::Document;
use apportion_notation::policy::Orders;
use apportion_web::errand::{Errand, Imported};
use rustix::process::{Resource, Rlimit, nice, setrlimit};

use super::simulate;
use crate::connection::Connection;

const MOST_MEMORY: u64 = 4 << 30;

pub(crate) fn errand(connect: impl Fn() -> Result<Connection>, orders: Orders) -> Result<()> {
    // Either fails only if this process is already held tighter.
    let _ = nice(19);
    let _ = setrlimit(
        Resource::Data,
        Rlimit { current: Some(MOST_MEMORY), maximum: Some(MOST_MEMORY) },
    );
    let answer = match serde_json::from_reader(std::io::stdin().lock())? {
        Errand::Simulate { simulation, as_html } => {
            simulate::for_api(connect, simulation, as_html, orders)?
        }
        Errand::Import(import) => {
            let documents =
                import.files.into_iter().map(|(name, text)| Document::new(name, text.as_bytes()));
            let apportion_import::Imported { policy, usage_script, .. } =
                apportion_import::import(&documents.collect::<Vec<_>>())?;
            serde_json::to_string(&Imported { policy, usage_script })?
        }
    };
    Ok(std::io::stdout().write_all(answer.as_bytes())?)
}
