//! A job as it is submitted.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::step::WindowSize;

const LONGEST_FILE_NAME: usize = 255;
/// Of a job's PATH, that are searched to say why it failed to launch.
const MOST_FOLDERS: usize = 1024;

/// A job, or an array of like jobs. Amounts are per node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NewJob {
    /// Chosen at random by the client. A second submission with it gets the first one's id.
    #[serde(with = "serde_bytes")]
    pub key: [u8; 16],
    /// A name for listings, which everyone sees.
    pub name: Option<String>,
    /// The queue; with none, the policy chooses.
    pub queue: Option<String>,
    /// The app; with none, `default`.
    pub app: Option<String>,
    /// The class; with none, the policy's default.
    pub class: Option<String>,
    /// The quality of service; with none, the policy's default.
    pub qos: Option<String>,
    /// To run only in room that no other work wants.
    pub nice: bool,
    /// The labels that its nodes must have, such as `ssd,!old`.
    pub constraint: Option<String>,
    /// The only nodes that will do, unless it is empty.
    pub only_nodes: BTreeSet<String>,
    /// Nodes that will not.
    pub except_nodes: BTreeSet<String>,
    /// What a front end wants back in listings, which everyone sees.
    pub notes: BTreeMap<String, String>,
    /// Whom to charge instead of the submitter. For administrators.
    pub charge_to: Option<String>,
    /// Thousandths of a CPU.
    pub millicpus: u64,
    /// A hard limit, in bytes.
    pub memory: Option<u64>,
    /// GPUs.
    pub gpus: u64,
    /// The only model of GPU that will do.
    pub gpu_model: Option<String>,
    /// Resources that nodes declare, or that the cluster counts.
    pub resources: BTreeMap<String, u64>,
    /// How many nodes.
    pub nodes: u32,
    /// The time limit.
    pub time_limit_ms: Option<u64>,
    /// Higher goes first, among the jobs of one app.
    pub priority: i32,
    /// Never to be evicted.
    pub protect: bool,
    /// Never to start twice. Whatever would requeue it cancels it.
    pub once: bool,
    /// Its input and output are a terminal, which its submitter's client attaches to.
    pub terminal: Option<WindowSize>,
    /// The site's notice hook is run when it ends.
    pub notify: bool,
    /// Held from the start.
    pub hold: bool,
    /// Its own warning of an eviction or of its time limit.
    pub warning: Option<Warning>,
    /// Makes it an array.
    pub array: Option<Array>,
    /// Jobs or arrays that must succeed first.
    pub after: Vec<u64>,
    /// One condition of each list must hold first.
    pub conditions: Vec<Vec<Condition>>,
    /// Where output goes: a path in which `%j`, `%A`, `%a` and `%N` stand for ids, the index and the
    /// first node. A number, as in `%3a`, pads with zeros.
    pub output: Option<ByteBuf>,
    /// The same for standard error, if it goes elsewhere.
    pub errors: Option<ByteBuf>,
    /// The same for standard input.
    pub input: Option<ByteBuf>,
    /// Output is added to what the files already have.
    pub append: bool,
    /// What to run.
    pub command: Command,
}

/// What a job can wait for. An id names a job, a task or a whole array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Condition {
    /// This time, in milliseconds since 1970.
    Time(u64),
    /// It started or was cancelled, at least so many milliseconds ago.
    Started(u64, u64),
    /// It has ended in any way.
    Ended(u64),
    /// It has succeeded.
    Succeeded(u64),
    /// It has ended, and not succeeded.
    Failed(u64),
    /// For each task, the one of that array with the same index has succeeded.
    Counterpart(u64),
    /// Each of its user's earlier jobs of the same name has ended.
    NamesakesEnded,
}

/// An entry of a job's environment with this name lists others that are to be set when it starts,
/// as `NAME=fact,...`. The facts are `id`, `array`, `index`, `node`, `nodes`, `user`, `queue`,
/// `restarts` and `partition`, which is that of its note by that name, or else the default.
pub const ALIASES: &str = "APPORTION_ALIASES";

/// Which of a job's processes a signal is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Audience {
    /// Every one.
    #[default]
    All,
    /// Only its first.
    Script,
    /// Only those of its steps.
    Steps,
}

/// Changes to a job that waits. Each is as in [`NewJob`], and `None` leaves the setting alone. An
/// empty text, or 0 as a limit or a count, removes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each field is that of the same name in `NewJob`")]
pub struct Revision {
    pub name: Option<String>,
    pub queue: Option<String>,
    pub app: Option<String>,
    pub class: Option<String>,
    pub qos: Option<String>,
    pub nice: Option<bool>,
    pub constraint: Option<String>,
    pub millicpus: Option<u64>,
    pub memory: Option<u64>,
    pub gpus: Option<u64>,
    pub gpu_model: Option<String>,
    pub resources: BTreeMap<String, u64>,
    pub nodes: Option<u32>,
    pub time_limit_ms: Option<u64>,
    pub priority: Option<i32>,
    pub protect: Option<bool>,
    /// The most of an array's tasks that may run at once.
    pub throttle: Option<u32>,
    /// These are added, and an empty one is removed.
    pub notes: BTreeMap<String, String>,
    /// It no longer waits for other jobs, or for a time.
    pub drop_dependencies: bool,
}

/// What to run, and in what surroundings. Paths and arguments are bytes, as the kernel has them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Command {
    /// The program, or the script's name, and then the arguments.
    pub arguments: Vec<ByteBuf>,
    /// The script's text, as it was at submission.
    pub script: Option<ByteBuf>,
    /// The working directory.
    pub directory: ByteBuf,
    /// `NAME=value` entries, each ended by a zero byte.
    pub environment: ByteBuf,
    /// The file mode mask.
    pub umask: u32,
    /// The soft limit on open files.
    pub open_files: Option<u64>,
}

impl Command {
    /// The files of which one must be there for it to start, absolute or from its directory.
    pub fn programs(&self) -> Vec<ByteBuf> {
        let is_gap = |byte: &u8| b" \t\n".contains(byte);
        match (self.script.as_ref().map(|script| script.strip_prefix(b"#!")), &self.arguments[0]) {
            (Some(Some(line)), _) => {
                line.split(is_gap).filter(|it| !it.is_empty()).take(1).map(ByteBuf::from).collect()
            }
            (Some(None), _) => vec![ByteBuf::from("/bin/sh")],
            (None, program) if program.contains(&b'/') => vec![program.clone()],
            (None, program) if program.len() > LONGEST_FILE_NAME => Vec::new(),
            (None, program) => {
                let path = self
                    .environment
                    .split(|&byte| byte == 0)
                    .find_map(|it| it.strip_prefix(b"PATH="));
                let folders = path.unwrap_or(b"/bin:/usr/bin").split(|&byte| byte == b':');
                let folders =
                    folders.take(MOST_FOLDERS).map(|it| if it.is_empty() { b"." } else { it });
                folders.map(|folder| [folder, b"/", program].concat().into()).collect()
            }
        }
    }
}

/// A signal that a job wants some time before it is killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    /// The signal's number.
    pub signal: i32,
    /// How long before.
    pub lead_ms: u64,
    /// Who gets it.
    pub audience: Audience,
}

/// The indexes of an array's tasks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Array {
    /// In order.
    pub indexes: Vec<IndexRun>,
    /// The most that may run at once.
    pub throttle: Option<u32>,
}

/// Evenly spaced indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexRun {
    /// The first.
    pub start: u32,
    /// How many.
    pub count: u32,
    /// The distance between them.
    pub step: u32,
}

/// Who a process is, as the kernel told the server.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    /// The user.
    pub uid: u32,
    /// The primary group.
    pub gid: u32,
    /// The supplementary groups.
    pub groups: Vec<u32>,
}

/// Ids from here up are of no job. They stand for room that a framework asks for.
pub const FIRST_UNIT: u64 = 1 << 62;

/// Whom a job was evicted for, in words.
pub fn claimant_name(id: u64) -> String {
    if id < FIRST_UNIT { format!("job {id}") } else { "a framework".to_owned() }
}
