//! Runs the production engine on a scenario or a log, in virtual time.

mod admission;
mod expectation;
mod ledger;
mod log;
mod read;
mod report;
mod run;
mod scenario;
mod timeline;

pub use ledger::{JobRecord, Summary};
pub use log::{LARGEST_LOG, Log, LoggedJob, Source, Unreadable, read_nodes};
pub use report::{Figures, Job, Placement, Report};
pub use run::run;
pub use scenario::Scenario;
pub use timeline::Timeline;
