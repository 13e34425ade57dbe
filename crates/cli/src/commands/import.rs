//! `import`.

use std::fs::OpenOptions;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use apportion_import::Tally;
use clap::Args;

use crate::files;
use crate::table::say;

#[derive(Debug, Args)]
pub(crate) struct Import {
    /// Files of one YARN, Mesos, HTCondor, Maui or Slurm site, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Write past usage to this new file, as a script of `apportion usage set` commands
    #[arg(long, value_name = "SCRIPT")]
    usage: Option<PathBuf>,
}

pub(crate) fn import(Import { files, usage }: &Import) -> Result<()> {
    let documents: Vec<_> = files.iter().map(|it| files::document(it)).collect::<Result<_>>()?;
    let imported = apportion_import::import(&documents)?;
    match (usage, &imported.usage_script) {
        (Some(path), Some(script)) => {
            // In `--usage FS.*`, the shell makes the first of the site's own files this path.
            let file = OpenOptions::new().write(true).create_new(true).open(path);
            file.and_then(|mut file| file.write_all(script.as_bytes()))
                .with_context(|| format!("cannot create {}", path.display()))?;
            say(&format!("once the policy is in force, `sh {}` sets past usage", path.display()));
        }
        (Some(_), None) => say("warning: these files hold no past usage, so no script is written"),
        (None, Some(_)) => {
            say("warning: these files hold past usage: add --usage SCRIPT to keep it")
        }
        (None, None) => {}
    }
    std::io::stdout().write_all(imported.policy.as_bytes())?;
    let Tally { carried, approximated, dropped, unrelated } = imported.tally;
    say(&format!(
        "settings: {carried} carried over, {approximated} approximated, {dropped} dropped, \
         {unrelated} with no bearing on sharing"
    ));
    Ok(())
}
