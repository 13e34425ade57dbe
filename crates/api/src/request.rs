//! What a client asks, and what the server answers.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use utoipa::ToSchema;

use crate::access::{NewToken, TokenRow};
use crate::administration::{
    Administration, AuditRow, MaintenanceRow, Preview, SetAsideRow, UsageRow,
};
use crate::event::Event;
use crate::job::{Audience, Credentials, NewJob, Revision};
use crate::node::{Application, Arrival, LogChunk};
use crate::overview::{Overview, ShareHistory, Span};
use crate::report::{ReportQuery, ReportRow};
use crate::roster::{Diagnosis, Invitation, NodeStatus};
use crate::step::{NewStep, StepAddress, StepAnswer, StepCall};
use crate::view::{Consumption, JobDetail, JobRow, NodeRow, PlanStep, Progress, ShareRow, State};
use crate::why::Why;

/// The first message on a connection to the server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    /// The sender's [`crate::VERSION`].
    pub version: u32,
    /// What follows.
    pub role: Role,
}

/// What a connection is for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Role {
    /// Each [`Request`] is answered by a `Result<Response, Failure>`.
    Client,
    /// The messages of [`crate::node`].
    Agent(Box<Arrival>),
    /// Answered by a `Result<Certificate, Failure>`.
    Enrol(Application),
    /// What follows is a connection that was made to another machine's socket.
    Vouch(Voucher),
}

impl From<Role> for Hello {
    fn from(role: Role) -> Self {
        Self { version: crate::VERSION, role }
    }
}

/// One machine's word for who has connected to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Voucher {
    /// The node that gives it; with none, a standby server.
    pub node: Option<String>,
    /// What its kernel said.
    pub credentials: Credentials,
    /// The name that it has for that uid.
    pub user: Option<String>,
    /// The uid is that of the process which vouches.
    pub is_own: bool,
}

/// A client's request. Each is safe to repeat. An id names a job, a task, or a whole array.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered by [`Response::Submitted`], once the job is on disk.
    Submit(Box<NewJob>),
    /// Answered by [`Response::Why`], or refused as the submission would be. Changes nothing.
    DryRun(Box<NewJob>),
    /// Answered by [`Response::Why`].
    Why(u64),
    /// Answered by [`Response::Done`].
    Update(u64, Box<Revision>),
    /// Answered by [`Response::Done`].
    Administer {
        /// Chosen at random by the client. A second request with it does nothing.
        #[serde(with = "serde_bytes")]
        key: [u8; 16],
        /// What to do.
        act: Administration,
    },
    /// Answered by the response of the same name.
    List(Listing),
    /// Answered by [`Response::Jobs`].
    Jobs {
        /// Which jobs.
        filter: JobFilter,
        /// The id to start at; with none, the oldest or the newest.
        from: Option<u64>,
        /// The most rows to give.
        most: u32,
    },
    /// Answered by [`Response::Jobs`], with a row for each of these that is on record.
    Rows(Vec<u64>),
    /// Answered by [`Response::Job`].
    Show(u64),
    /// Answered by [`Response::Consumption`].
    Consumption(u64),
    /// Answered by [`Response::Changed`]. Unless it is allowed for all, it is done to none.
    Control(Action, Vec<u64>),
    /// Answered by [`Response::Changed`]. Sent twice, it may signal twice.
    Signal(u64, i32, Audience),
    /// Answered by [`Response::Progress`], once that differs from what was `seen`.
    Progress {
        /// The jobs.
        ids: Vec<u64>,
        /// The last answer.
        seen: Option<Progress>,
    },
    /// Answered by [`Response::Log`].
    Log {
        /// One job or task.
        id: u64,
        /// The byte to start from.
        offset: u64,
        /// Wait until there is more, or the job has ended.
        follow: bool,
    },
    /// Answered by [`Response::Step`], once the step has started.
    StartStep(StepAddress, Box<NewStep>),
    /// Answered by [`Response::Step`].
    Step(StepAddress, StepCall),
    /// Answered by [`Response::Invited`].
    Invite(Invitation),
    /// Answered by [`Response::Diagnoses`].
    Diagnose,
    /// Answered by [`Response::Shares`].
    Shares,
    /// Answered by [`Response::Plan`]. Sent twice, it may run two cycles.
    Cycle(CycleAction),
    /// Answered by [`Response::Policy`].
    Policy,
    /// Answered by [`Response::Applied`], or in a dry run by [`Response::Preview`].
    ApplyPolicy {
        /// Only say what would change.
        dry_run: bool,
        /// The file's name, for errors.
        name: String,
        /// Its text.
        text: String,
        /// Refuse unless the policy in force has this revision.
        replaces: Option<String>,
    },
    /// Answered by [`Response::Overview`].
    Overview,
    /// Answered by [`Response::ShareHistory`].
    ShareHistory(Span),
    /// Answered by [`Response::Report`].
    Report(ReportQuery),
    /// Answered by [`Response::Events`], once some follow the one with this number. With no number,
    /// at once and with none.
    Events(Option<u64>),
    /// Answered by [`Response::Token`].
    CreateToken(NewToken),
    /// Answered by [`Response::Done`].
    RevokeToken(String),
    /// Answered by [`Response::SignIn`].
    SignIn {
        /// The SHA-256 of a code that the client chose, and that a browser may then use once.
        digest: ByteBuf,
        /// The browser stays signed in for good, and only sees what everyone does.
        for_wall: bool,
    },
}

impl Request {
    /// Whether it changes nothing, and is answered for everyone.
    pub fn only_looks(&self) -> bool {
        match self {
            Self::List(listing) => !matches!(listing, Listing::Tokens),
            Self::Why(_)
            | Self::Jobs { .. }
            | Self::Rows(_)
            | Self::Show(_)
            | Self::Consumption(_)
            | Self::Progress { .. }
            | Self::Shares
            | Self::Policy
            | Self::Overview
            | Self::ShareHistory(_)
            | Self::Report(_)
            | Self::Events(_) => true,
            _ => false,
        }
    }
}

/// What can be listed, beside jobs and shares.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Listing {
    /// Every node.
    Nodes,
    /// The labels that Slurm's commands take for partitions.
    Partitions,
    /// Everyone's history.
    Usage,
    /// Room that is kept for queues.
    SetAside,
    /// Maintenance that is planned or under way.
    Maintenance,
    /// The latest things that administrators did, oldest first.
    Audit {
        /// At most this many.
        most: u32,
        /// Only those before the one with this number.
        before: Option<u64>,
    },
    /// The caller's tokens; for an administrator, everyone's.
    Tokens,
}

/// Which jobs a listing has, and in what order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobFilter {
    /// Only those in one of these states; with none, all.
    pub states: Vec<State>,
    /// Only this user's.
    pub user: Option<String>,
    /// Only those in this queue, or beneath it.
    pub queue: Option<String>,
    /// Only those with each of these words in their name, app, user or queue.
    pub search: Option<String>,
    /// Only those that had not ended by this time, in milliseconds since 1970; of an array, all or none.
    pub alive_since_ms: Option<u64>,
    /// Only this job, or this array's tasks.
    pub id: Option<u64>,
    /// Which rows an array has.
    pub arrays: Arrays,
    /// From high ids to low.
    pub newest_first: bool,
}

/// Which rows an array has in a listing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Arrays {
    /// One for each task.
    #[default]
    Tasks,
    /// The same, but a task that has yet to start may stand for like ones with the next ids and
    /// indexes. Its [`JobRow::tasks`] then counts them all.
    Folded,
    /// One, which is listed if any of its tasks would be.
    Whole,
}

impl JobFilter {
    /// This job, or all of this array's tasks.
    pub fn of(id: u64) -> Self {
        Self { id: Some(id), ..Self::default() }
    }
}

/// What can be done to a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// End it.
    Cancel,
    /// Keep it from starting.
    Hold,
    /// Undo a hold.
    Release,
    /// Stop it, and have it run again under the same id.
    Requeue,
}

/// What can be done to scheduling as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum CycleAction {
    /// Run no more cycles unasked.
    Pause,
    /// Undo that.
    Resume,
    /// Run one now.
    Run,
    /// Say what one would do.
    DryRun,
}

/// The server's answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Response {
    /// The job or the array is on disk.
    Submitted {
        /// Its id.
        id: u64,
        /// What will keep it waiting that its submitter could not have known.
        notice: Option<String>,
    },
    /// Why a job waits.
    Why(Box<Why>),
    /// It is on disk. This says what was done.
    Done(String),
    /// From a step.
    Step(StepAnswer),
    /// What a new machine must know, beside the secret.
    Invited {
        /// The public key that signs the cluster's certificates.
        authority: ByteBuf,
        /// Where its servers can be reached.
        servers: Vec<String>,
    },
    /// What is wrong with the cluster.
    Diagnoses(Vec<Diagnosis>),
    /// For [`Listing::Nodes`].
    Nodes(Vec<NodeStatus>),
    /// For [`Listing::Usage`].
    Usage(Vec<UsageRow>),
    /// For [`Listing::SetAside`].
    SetAside(Vec<SetAsideRow>),
    /// For [`Listing::Maintenance`].
    Maintenance(Vec<MaintenanceRow>),
    /// For [`Listing::Audit`].
    Audit(Vec<AuditRow>),
    /// For [`Listing::Tokens`].
    Tokens(Vec<TokenRow>),
    /// The token that was made.
    Token(TokenRow),
    /// The dashboard's address.
    SignIn(String),
    /// First the default one, which has every node.
    Partitions(Vec<String>),
    /// The cluster at a glance.
    Overview(Box<Overview>),
    /// Who has held what.
    ShareHistory(ShareHistory),
    /// A row for each group that was asked for, and what they come to.
    Report(Vec<ReportRow>, Box<ReportRow>),
    /// What has happened.
    Events {
        /// In order.
        events: Vec<Event>,
        /// The number to ask with next.
        last: u64,
    },
    /// What a job uses; nothing, unless it runs and all its nodes answer.
    Consumption(Option<Consumption>),
    /// What a policy would change.
    Preview(Preview),
    /// One page of a listing, in order of id.
    Jobs {
        /// May be empty though more follows.
        #[serde(with = "crate::frame::nameless")]
        rows: Vec<JobRow>,
        /// Where the next page starts, if there is one.
        next: Option<u64>,
    },
    /// One job or array.
    Job(Box<JobDetail>),
    /// How many jobs the action applied to, for each id.
    Changed(Vec<u64>),
    /// How far some jobs have got.
    Progress(Progress),
    /// Part of a log.
    Log {
        /// What was read.
        chunk: LogChunk,
        /// The job had ended before this was read.
        ended: bool,
    },
    /// The share tree, each member before its children.
    Shares(Vec<ShareRow>),
    /// What a cycle did, or would do.
    Plan(Vec<PlanStep>),
    /// The policy in force.
    Policy {
        /// As it was applied.
        text: String,
        /// Differs whenever the text does.
        revision: String,
        /// The nodes that make up the cluster.
        nodes: Vec<NodeRow>,
    },
    /// The policy is in force, with these warnings.
    Applied(Vec<String>),
}

/// Why a request was not carried out. Nothing has changed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    /// The request is at fault.
    #[error("{0}")]
    Invalid(String),
    /// There is no such job.
    #[error("there is no job {0}")]
    NoSuchJob(u64),
    /// There is no such other thing.
    #[error("{0}")]
    Missing(String),
    /// It was made for a state that has since changed.
    #[error("{0}")]
    Conflict(String),
    /// A token is not one that is in force.
    #[error("{0}")]
    Unauthenticated(String),
    /// It would take too much of the scheduler's time just now.
    #[error("{0}")]
    Busy(String),
    /// The caller may not do it.
    #[error("{0}")]
    Forbidden(String),
    /// It cannot be done now, but may be later.
    #[error("{0}")]
    Unavailable(String),
    /// No server could be asked, or the one that was has stepped down. The client asks again.
    #[error("{0}")]
    Unreachable(String),
}
