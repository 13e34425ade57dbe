//! The engine's typed answers, in words.

mod refusal;
mod wait;
mod why;

use apportion_engine::{AccountName, Amounts, names};

pub use self::refusal::{refusal, route_error, stranded, unknown_queue};
pub use self::wait::{kind_of_wait, wait};
pub use self::why::{NodeStates, Why, why};
use crate::quantity::{show_amount, show_amounts};

/// Such as `group physics`, or `user bob in queue physics`.
pub fn account(AccountName { credential, name, within }: &AccountName) -> String {
    match within {
        Some(queue) => format!("{credential} {name} in queue {queue}"),
        None => format!("{credential} {name}"),
    }
}

fn amount(resource: &str, amount: u64) -> String {
    show_amount(resource, amount as f64)
}

/// Leaves out a resource of which a facet is named, since that says the same and more.
fn needs(amounts: &Amounts) -> String {
    let has_facet = |name: &str| {
        amounts.iter().any(|(it, &amount)| amount > 0 && it != name && names::whole_of(it) == name)
    };
    show_amounts(
        &amounts
            .iter()
            .filter(|(name, _)| !has_facet(name))
            .map(|(name, &it)| (name.clone(), it))
            .collect(),
    )
}

/// Such as `1 job` or `2 jobs`.
pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    let count = count.into();
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
