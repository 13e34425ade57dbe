//! Past usage, as commands that give it to a server.

use apportion_notation::quantity::show_number;
use indexmap::IndexMap;
use itertools::Itertools;

use crate::value::within;

const PLACES: usize = 6;

/// Faded usage in CPUs or units of price, by whose it is, as `usage set` names them.
#[derive(Debug, Default)]
pub(crate) struct Usage(IndexMap<String, f64>);

impl Usage {
    /// The names must have been checked. `queue` is empty for the root.
    pub(crate) fn add_user(&mut self, queue: &str, user: &str, units: f64) {
        self.add("user", &within(queue, user), units);
    }

    /// What is added to a queue counts beside that of its users.
    pub(crate) fn add(&mut self, credential: &str, name: &str, units: f64) {
        if show_number(units, PLACES) != "0" {
            *self.0.entry(format!("{credential}:{name}")).or_default() += units;
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn script(&self) -> Option<String> {
        // A user with no queue is set in each where they have history, so none may have any yet.
        let in_order =
            self.0.iter().sorted_by_key(|(who, _)| who.starts_with("user:") && who.contains('/'));
        let commands = in_order.map(|(who, &units)| {
            let who = shlex::try_quote(who).expect("a checked name has no NUL");
            format!("apportion usage set {who} --real {}\n", show_number(units, PLACES))
        });
        let head = "#!/bin/sh\n\
                    # Imported past usage. Run this once, as an administrator, when the imported\n\
                    # policy is in force and the nodes are up.\n\
                    set -e\n";
        (!self.is_empty()).then(|| head.to_owned() + &commands.collect::<String>())
    }
}
