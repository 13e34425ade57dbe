//! Slurm's commands, which this binary is when it is called by one of their names.
//!
//! Programs parse what these print, errors included, so the words and the exit statuses are Slurm's.

mod accounts;
mod allocation;
mod cluster;
mod columns;
mod environment;
mod fields;
mod hosts;
mod options;
mod plan;
mod rejection;
mod sacct;
mod sbatch;
mod scancel;
mod scontrol;
mod selection;
mod sinfo;
mod sizing;
mod slots;
mod squeue;
mod srun;
mod values;

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use apportion_api::{ClientError, Failure, folder};
use apportion_notation::policy::Orders;
use clap::Subcommand;
use itertools::Itertools;

use self::options::Options;
pub(crate) use self::sbatch::Directives;
use crate::connection::Connection;
use crate::table::say;

/// The release whose behaviour is followed. Open MPI chooses its options by it.
const VERSION: &str = "slurm 22.05.8";
const CLUSTER: &str = "apportion";
const NO_CONTACT: &str = "Unable to contact slurm controller (connect failure)";
/// Long enough for a restart, and shorter than any client waits for a command.
const PATIENCE: Duration = Duration::from_secs(3);

struct Command {
    name: &'static str,
    /// Of its arguments.
    example: &'static str,
    /// As [`Options::parse`] takes them.
    options: &'static [&'static str],
    /// Whatever follows its first operand is that operand's.
    runs_program: bool,
    /// For a mistake in its options.
    usage_status: u8,
    /// What it says before [`NO_CONTACT`], and its status then.
    outage: (&'static str, u8),
    run: fn(&Options, Orders) -> Result<u8>,
}

const COMMANDS: [Command; 10] = [
    sbatch::COMMAND,
    srun::COMMAND,
    allocation::COMMAND,
    squeue::COMMAND,
    scancel::COMMAND,
    sacct::COMMAND,
    sinfo::COMMAND,
    scontrol::COMMAND,
    accounts::SSHARE,
    accounts::SACCTMGR,
];

/// An error that is printed just as it is, and the status that goes with it.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct Verbatim(u8, String);

/// A mistake in how a command was called.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Misuse(String);

/// `None` unless `program` is one of Slurm's.
pub(crate) fn main(
    program: &OsStr,
    arguments: impl Iterator<Item = OsString>,
    orders: Orders,
) -> Option<ExitCode> {
    let command =
        COMMANDS.iter().find(|it| Path::new(program).file_name() == Some(it.name.as_ref()))?;
    let name = command.name;
    let error = match run(command, arguments.collect(), orders) {
        Ok(status) => return Some(status.into()),
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|it| it.kind() == ErrorKind::BrokenPipe) =>
        {
            return Some(ExitCode::from(128 + 13));
        }
        Err(error) => error,
    };
    let (status, text) = match error.downcast::<Verbatim>() {
        Ok(Verbatim(status, text)) => (status, text),
        Err(error) if is_outage(&error) => {
            (command.outage.1, format!("{}{NO_CONTACT}", command.outage.0))
        }
        Err(error) => {
            let status = if error.is::<Misuse>() { command.usage_status } else { 1 };
            (
                status,
                format!("{error:#}").lines().map(|it| format!("{name}: error: {it}")).join("\n"),
            )
        }
    };
    say(&text);
    Some(status.into())
}

fn run(command: &Command, arguments: Vec<OsString>, orders: Orders) -> Result<u8> {
    let options = Options::parse(command, arguments, None)?;
    if options.has("version") {
        writeln!(io::stdout(), "{VERSION}")?;
    } else if options.has("help") || options.has("usage") {
        writeln!(io::stdout(), "{}", options::help(command))?;
    } else {
        return (command.run)(&options, orders);
    }
    Ok(0)
}

fn is_outage(error: &anyhow::Error) -> bool {
    match error.downcast_ref() {
        Some(ClientError::Failure(failure)) => matches!(failure, Failure::Unreachable(_)),
        other => other.is_some(),
    }
}

fn connect() -> Result<Connection> {
    let (dir, start) = (
        std::env::var_os("APPORTION_DIR").filter(|it| !it.is_empty()).map(PathBuf::from),
        Instant::now(),
    );
    loop {
        let opened = Connection::open(dir.as_deref());
        let was_there = || {
            let folder = dir.clone().unwrap_or_else(folder::nearest);
            folder::is_a_servers(&folder) || folder::is_a_nodes(&folder)
        };
        if opened.is_ok() || start.elapsed() > PATIENCE || !was_there() {
            return opened;
        }
        std::thread::sleep(PATIENCE / 30);
    }
}

#[derive(Debug, Subcommand)]
pub(crate) enum Slurm {
    /// Link sbatch, srun, squeue and the rest to this program, in a folder to put on your PATH
    #[command(after_help = "Example: apportion slurm install ~/.local/slurm")]
    Install {
        /// It is made if need be
        folder: PathBuf,
    },
}

pub(crate) fn install(Slurm::Install { folder }: Slurm) -> Result<()> {
    let (binary, shown) = (std::env::current_exe()?, folder.display());
    std::fs::create_dir_all(&folder).with_context(|| format!("cannot make {shown}"))?;
    let links = COMMANDS.map(|it| folder.join(it.name));
    for link in links.iter().filter(|it| it.symlink_metadata().is_ok()) {
        let is_ours = link.read_link().is_ok_and(|it| it.file_name() == binary.file_name());
        ensure!(
            is_ours,
            "{} is something else, and is left alone; choose another folder",
            link.display()
        );
    }
    for link in links {
        let _ = std::fs::remove_file(&link);
        std::os::unix::fs::symlink(&binary, &link)
            .with_context(|| format!("cannot make {}", link.display()))?;
    }
    say(&format!("put {shown} first on your PATH; jobs need it at the same path on every node"));
    Ok(())
}

#[cfg(test)]
#[path = "../../tests/fuzz/mutation.rs"]
mod mutation;

#[cfg(test)]
mod tests {
    use super::mutation::{for_each_case, mutate};
    use super::{Directives, hosts, selection, values};

    #[test]
    fn every_example_is_accepted() {
        for command in &super::COMMANDS {
            let words = command.example.split(' ').map(Into::into).collect();
            assert!(super::Options::parse(command, words, None).is_ok(), "{}", command.name);
        }
    }

    #[test]
    fn no_value_or_directive_panics_its_reader() {
        assert_eq!(hosts::expand("a]b[1-2]"), None);
        assert_eq!(hosts::compress(&["n1", "n18446744073709551616"]), "n1,n18446744073709551616");
        let samples = [
            "2-03:04:05",
            "4G",
            "now+1hour",
            "2030-03-01T08:00",
            "0-15:4%2",
            "B:USR1@90",
            "gpu:a100:2",
            "%x-%4j.out",
            "a[08-10]b[1,3],c",
            "7_[4-9]",
            "#SBATCH -N2 --mem=4G -J 'a b'\n",
        ];
        for_each_case(20_000, |random| {
            let bytes = mutate(&samples, random);
            let text = &*String::from_utf8_lossy(&bytes);
            let _ = (
                values::time_limit(text),
                values::size(text),
                values::moment(text, true),
                values::array(text),
            );
            let _ = (
                values::warning(text),
                values::counted(text),
                selection::JobName::read(text),
                Directives::read("script", &bytes),
            );
            values::fill(text, true, |_| Some("7".to_owned()));
            if let Some(names) = hosts::expand(text)
                .filter(|it| it.len() < 1000 && it.iter().all(|name| name.len() <= 128))
            {
                assert_eq!(
                    hosts::expand(&hosts::compress(&names)).map(|it| it.len()),
                    Some(names.len()),
                    "{text:?}"
                );
            }
        });
    }
}
