//! What is kept on disk. These types change only in ways that can still read what was stored, so
//! they share nothing with the engine's or the wire's. Times are milliseconds since 1970.

#![expect(missing_docs, reason = "most fields are those of the same name in the API")]

mod administration;
mod attempts;
mod chronicle;
mod frameworks;
mod jobs;
mod nodes;
mod tokens;
mod usage;

pub use self::administration::{
    Act, Amendments, Maintenance, Override, Restoration, SetAside, UserSetting,
};
pub use self::attempts::{
    Attempt, Cancellation, CancellationCause, Course, End, Ending, Stop, StopCause, Verdict,
};
pub use self::chronicle::{Change, Event, Eviction, Happening, Sample, Totals};
pub use self::frameworks::{Framework, FrameworkTask};
pub use self::jobs::{Audience, Command, Condition, Counts, Job, Secrets, Submission};
pub use self::nodes::{Accepts, Decree, Enrolment, Invitation, Node, Trust};
pub use self::tokens::Token;
pub use self::usage::{Fading, History, Lag, MemberUsage, Usage};
