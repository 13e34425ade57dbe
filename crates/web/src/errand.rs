//! Replays and imports, whose cost is up to whoever asks. Each runs in a process of its own, which
//! can be killed, and which can fail without taking the scheduler with it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::process::{Output, Stdio};
use std::time::Duration;

use apportion_server::Session;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::Mutex;
use utoipa::ToSchema;

use crate::problem::Problem;

const LONGEST_RUN: Duration = Duration::from_mins(5);
const LONGEST_QUEUE: Duration = Duration::from_secs(2);

/// What such a process reads, as JSON, from its standard input. It prints its answer.
#[derive(Debug, Serialize, Deserialize)]
pub enum Errand {
    /// Answered as `simulate --json` is, or by a part of a page.
    Simulate {
        /// What to run.
        simulation: Simulation,
        /// Which of the two.
        as_html: bool,
    },
    /// Answered by [`Imported`].
    Import(Import),
}

/// A run in virtual time.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Simulation {
    /// The text of a scenario or a log. With none, the server's own jobs are replayed.
    pub input: Option<String>,
    /// Only those of the server's jobs that were submitted within this long, such as `7d`.
    pub since: Option<String>,
    /// The text of a policy to start with.
    pub policy: Option<String>,
    /// The text of another to compare it with.
    pub compare: Option<String>,
}

/// One site's files from another scheduler.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Import {
    /// Their texts by name. Where two set the same thing, the one whose name sorts later holds.
    pub files: BTreeMap<String, String>,
}

/// What they come to.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Imported {
    /// A policy file, whose comments say what did not carry over.
    pub policy: String,
    /// A shell script that sets past usage, if the files hold any.
    pub usage_script: Option<String>,
}

pub(crate) struct Errands {
    arguments: Vec<OsString>,
    /// One runs at a time for administrators, and one for everyone else.
    turns: [Mutex<()>; 2],
}

impl Errands {
    pub(crate) fn new(arguments: Vec<OsString>) -> Self {
        Self { arguments, turns: Default::default() }
    }

    pub(crate) async fn run(&self, session: &Session, errand: &Errand) -> Result<String, Problem> {
        session.check_not_read_only()?;
        let turn = &self.turns[usize::from(session.is_admin().await)];
        let turn = tokio::time::timeout(LONGEST_QUEUE, turn.lock()).await;
        let _turn = turn.map_err(|_| Problem::busy("another replay or import is under way"))?;
        let advice = "run it with the command line instead";
        let output = tokio::time::timeout(LONGEST_RUN, self.output_of(errand)).await;
        let output = output
            .map_err(|_| Problem::refused(format!("it took more than 5 minutes; {advice}")))?;
        let output = output
            .map_err(|error| Problem::unavailable(format!("cannot start a process: {error}")))?;
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        match output.status.code() {
            Some(0) => Ok(text(&output.stdout)),
            Some(1) => {
                Err(Problem::refused(text(&output.stderr).trim_start_matches("error: ").trim_end()))
            }
            _ => Err(Problem::refused(format!(
                "it was killed, most likely for want of memory; {advice}"
            ))),
        }
    }

    async fn output_of(&self, errand: &Errand) -> io::Result<Output> {
        // This binary, even if its file has been replaced.
        let mut command = Command::new("/proc/self/exe");
        command
            .args(&self.arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn()?;
        child.stdin.take().expect("it is piped").write_all(&serde_json::to_vec(errand)?).await?;
        child.wait_with_output().await
    }
}
