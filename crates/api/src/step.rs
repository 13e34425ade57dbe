//! Processes within a job whose input and output are a client's: steps, and a job's own terminal.
//!
//! The keeper holds their ends, and numbers what passes. So each call is safe to repeat, and a step
//! outlasts any break between it and its client.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use utoipa::ToSchema;

use crate::job::Command;
use crate::keeper::{AttemptId, Launch};

/// The key of a job's own terminal.
pub const TERMINAL: [u8; 16] = [0; 16];

/// A step, as its client names it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepAddress {
    /// What it is part of.
    pub attempt: AttemptId,
    /// One of that attempt's nodes.
    pub node: String,
    /// Chosen at random by the client, or else [`TERMINAL`].
    #[serde(with = "serde_bytes")]
    pub key: [u8; 16],
}

/// A step, as its keeper knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StepId {
    /// What it is part of.
    pub attempt: AttemptId,
    /// Whose client it has. The server fills this in, so that nobody can name another's step.
    pub uid: u32,
    /// As in [`StepAddress`].
    #[serde(with = "serde_bytes")]
    pub key: [u8; 16],
}

/// A step that a client asks for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewStep {
    /// What to run.
    pub command: Command,
    /// Which of the job's GPUs there it is to see, by their order; with none, all.
    pub gpus: Option<Vec<u32>>,
    /// Makes it a terminal's.
    pub terminal: Option<WindowSize>,
}

/// The size of a terminal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct WindowSize {
    /// Its height.
    #[schema(maximum = 65535)]
    pub rows: u16,
    /// Its width.
    #[schema(maximum = 65535)]
    pub columns: u16,
}

/// How a process is joined to its client.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Attachment {
    /// What the client calls it.
    pub id: StepId,
    /// By a terminal, or else by pipes.
    pub terminal: Option<WindowSize>,
}

/// What a keeper is asked about a step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum StepRequest {
    /// Start it, within the attempt that the launch names.
    Start(Box<Launch>),
    /// Its client's word.
    Call(StepId, StepCall),
}

/// What a client does with its step. One read and one write may be under way at once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum StepCall {
    /// Wait for output from the piece with this number, having taken all before it.
    Read(u64),
    /// Give it the piece of input with this number. An empty one ends the input.
    Write(u64, ByteBuf),
    /// Its terminal has changed.
    Resize(WindowSize),
    /// Signal its processes.
    Signal(i32),
    /// Add to its output.
    Remark(String),
    /// The client wants no more of it.
    Close,
}

/// A keeper's answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StepAnswer {
    /// For a read: the pieces from the one that was asked for.
    pub output: Vec<(Channel, ByteBuf)>,
    /// For a read: its exit code, or 128 plus a signal, if no output follows.
    pub exit_code: Option<i32>,
}

/// Where output was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Channel {
    /// Standard output, or the terminal.
    Output,
    /// Standard error.
    Error,
}
