//! Runs the production engine on a scenario, in virtual time.

mod expectation;
mod ledger;
mod read;
mod run;
mod scenario;

pub use ledger::{JobRecord, Summary};
pub use run::{Report, run};
pub use scenario::Scenario;
