//! `backup`, `restore` and `migrate`, which work on the store itself, and so need no server.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use apportion_api::folder;
use apportion_front::time;
use apportion_store::{Error, Location};
use clap::Args;

use super::daemon::state_folder;
use crate::table::say;

#[derive(Debug, Default, Args)]
pub(crate) struct StoreChoice {
    /// Keep the state in PostgreSQL, at postgres://USER@HOST/DATABASE [default: in the state folder]
    #[arg(long, value_name = "URL", env = "APPORTION_STORE", hide_env_values = true)]
    store: Option<String>,
}

const FILE: &str = "state.db";

fn in_folder(folder: &Path) -> Location {
    Location::file(folder.join(FILE))
}

pub(crate) fn has_own_state(folder: &Path) -> bool {
    folder.join(FILE).exists()
}

impl StoreChoice {
    pub(crate) fn locate(&self, folder: &Path) -> Result<Location> {
        let url = self.store.as_deref().filter(|url| !url.is_empty());
        Ok(url.map_or_else(|| Ok(in_folder(folder)), Location::postgres)?)
    }
}

#[derive(Debug, Args)]
pub(crate) struct Copy {
    /// The backup, which is one file
    file: PathBuf,
    #[command(flatten)]
    store: StoreChoice,
}

#[derive(Debug, Args)]
pub(crate) struct Migrate {
    /// An empty PostgreSQL database, as postgres://USER@HOST/DATABASE
    #[arg(value_name = "URL")]
    to: String,
}

pub(crate) fn backup(dir: Option<PathBuf>, Copy { file, store }: &Copy) -> Result<()> {
    let from = store.locate(&dir.unwrap_or_else(folder::nearest))?;
    let folder = file.parent().filter(|it| !it.is_empty() && !it.is_dir());
    ensure!(folder.is_none(), "there is no folder for {}; make it first", file.display());
    apportion_store::backup(&from, file).with_context(|| format!("cannot back {from} up"))?;
    say(&format!(
        "wrote {}; it holds the cluster's key and its jobs' environments, so keep it private",
        file.display()
    ));
    Ok(())
}

pub(crate) fn restore(dir: Option<PathBuf>, Copy { file, store }: &Copy) -> Result<()> {
    let folder = state_folder(dir)?;
    let to = store.locate(&folder)?;
    ensure!(file.is_file(), "there is no file {}", file.display());
    let _lock = folder::take(&folder, 0o755)?;
    let restored = apportion_store::restore(file, &to).map_err(|error| match error {
        // The folder also has the records of the jobs that `up` runs on this machine.
        Error::Occupied(_) if matches!(to, Location::File(_)) => anyhow!(
            "{to} has state, which is never overwritten; first move {to}* out of that folder, and leave the rest"
        ),
        error => error.into(),
    });
    let restored = restored.with_context(|| format!("cannot restore {}", file.display()))?;
    say(&format!(
        "restored the state of {} to {to}; new jobs get ids from {}\n\
         start the server with the options that it had, --listen too; if its address is new, restart each agent once with --server ADDRESS\n\
         do again what was done since: change the policy, drain nodes, invite them, or revoke and remove them\n\
         if jobs waited in the backup, cycles stay paused until `apportion cycle resume`, since they may have run since",
        time::show(restored.backed_up as f64 / 1000.0),
        restored.first_id,
    ));
    Ok(())
}

pub(crate) fn migrate(dir: Option<PathBuf>, Migrate { to }: &Migrate) -> Result<()> {
    let (folder, to) = (state_folder(dir)?, Location::postgres(to)?);
    ensure!(folder::is_a_servers(&folder), "no server has ever run in {}", folder.display());
    let _lock = folder::take(&folder, 0o755).context("stop the server first; its jobs go on")?;
    apportion_store::transfer(&in_folder(&folder), &to)
        .with_context(|| format!("cannot move the state to {to}"))?;
    say(&format!("moved the state to {to}; start the server with --store and that address"));
    Ok(())
}
