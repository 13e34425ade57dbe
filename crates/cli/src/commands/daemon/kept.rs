//! A daemon's options, kept from one start to the next. One that was forgotten would otherwise take
//! a node's GPUs away, or have a server delete its records.

use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};
use clap::Args;
use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::table::say;

const FILE: &str = "options.json";

#[derive(Debug, Default, Args)]
#[command(next_help_heading = None)]
pub(super) struct Memory {
    /// Drop these options of earlier starts, or all, which otherwise still hold
    #[arg(long, value_name = "OPTION", num_args = 0..=1, value_delimiter = ',')]
    forget: Option<Vec<String>>,
}

fn is_stated(value: &Value) -> bool {
    !value.is_null() && value.as_array().is_none_or(|it| !it.is_empty())
}

/// By the names of the options.
fn fields(options: &impl Serialize) -> Result<Map<String, Value>> {
    Ok(serde_json::from_value(serde_json::to_value(options)?)?)
}

fn read(folder: &Path) -> Result<Map<String, Value>> {
    let file = folder.join(FILE);
    match std::fs::read(&file) {
        // Whoever prepares the folder says what is wrong with it.
        Err(error) if error.kind() == ErrorKind::NotFound || !file.is_file() => Ok(Map::new()),
        bytes => (bytes
            .map_err(anyhow::Error::from)
            .and_then(|it| Ok(serde_json::from_slice(&it)?)))
        .with_context(|| format!("cannot read {}; --forget does without it", file.display())),
    }
}

impl Memory {
    /// Those that are stated, and for the rest those that are kept in the folder.
    pub(super) fn recall<T: Serialize + DeserializeOwned>(
        &self,
        stated: &T,
        folder: &Path,
    ) -> Result<T> {
        let forgets_all = self.forget.as_ref().is_some_and(Vec::is_empty);
        let mut all = fields(stated)?;
        let former =
            read(folder).or_else(|error| if forgets_all { Ok(Map::new()) } else { Err(error) })?;
        let unstated =
            former.into_iter().filter(|(name, _)| all.get(name).is_some_and(|it| !is_stated(it)));
        let (dropped, kept): (Map<_, _>, Map<_, _>) = unstated
            .partition(|(name, _)| forgets_all || self.forget.iter().flatten().contains(name));
        let names = |options: &Map<_, _>| options.keys().map(|it| format!("--{it}")).join(", ");
        if !dropped.is_empty() {
            say(&format!("forgetting {}", names(&dropped)));
        }
        if !kept.is_empty() {
            say(&format!("as before: {}; --forget drops them", names(&kept)));
        }
        all.extend(kept);
        serde_json::from_value(all.into())
            .context("cannot use the options of the last start; --forget drops them")
    }
}

/// Writes only what has changed, so that a daemon can start on a full disk.
pub(super) fn keep(options: &impl Serialize, folder: &Path) -> Result<()> {
    let mut stated = fields(options)?;
    stated.retain(|_, it| is_stated(it));
    if read(folder).is_ok_and(|kept| kept == stated) {
        return Ok(());
    }
    let write = || {
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(&serde_json::to_vec_pretty(&stated)?)?;
        draft.as_file().sync_all()?;
        anyhow::Ok(draft.persist(folder.join(FILE)).map(drop)?)
    };
    write().with_context(|| format!("cannot write in {}", folder.display()))
}
