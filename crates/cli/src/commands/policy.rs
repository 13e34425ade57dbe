//! `policy check`, `apply` and `show`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use apportion_api::Number;
use apportion_engine::{Amounts, Limits, MILLICPUS_PER_CPU, Principal, names};
use apportion_notation::document::Document;
use apportion_notation::quantity::{show_amount, show_amounts, show_number};
use apportion_notation::{explain, policy};
use clap::Subcommand;
use itertools::Itertools;
use nix::unistd::Group;
use serde_json::json;

use super::daemon::Offer;
use crate::connection::Connection;
use crate::table::{Table, print_json, say, warn};
use crate::{Format, files};

const DEFAULTS: &str = include_str!("default-policy.toml");

#[derive(Debug, Subcommand)]
pub(crate) enum Policy {
    /// Check a file, and show its limits in amounts: for the cluster, or with no server this machine
    Check {
        /// A policy file, or - for standard input
        file: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Put a file in force, whole or not at all. For administrators
    Apply {
        /// A policy file, or - for standard input
        file: PathBuf,
    },
    /// Print the policy in force
    Show(Format),
}

pub(crate) fn policy(connect: impl Fn() -> Result<Connection>, command: Policy) -> Result<()> {
    match command {
        Policy::Check { file, format } => {
            let document = files::document(&file)?;
            let live = connect().and_then(|mut connection| connection.policy());
            let (capacity, whose) = match live {
                Ok((_, capacity)) => (capacity, "the cluster"),
                Err(_) => (Offer::default().capacity()?, "this machine"),
            };
            let resolved = Resolved::new(document, capacity)?;
            if format.json { Ok(print_json(&resolved.json())?) } else { resolved.print(whose) }
        }
        Policy::Apply { file } => {
            let document = files::document(&file)?;
            warn(&connect()?.apply_policy(document.name.clone(), document.text.clone())?);
            warn(&unknown_groups(&policy::read(&document, &Amounts::new())?));
            say(match document.text.trim() {
                "" => "warning: the file is empty, so the defaults are now in force",
                _ => "the policy is in force",
            });
            Ok(())
        }
        Policy::Show(format) => {
            let (text, capacity) = connect()?.policy()?;
            let text = if text.is_empty() { DEFAULTS.to_owned() } else { text };
            if format.json {
                let document = Document { name: "the policy".to_owned(), text };
                return Ok(print_json(&Resolved::new(document, capacity)?.json())?);
            }
            Ok(std::io::stdout().write_all(text.as_bytes())?)
        }
    }
}

/// A misspelt group would let nobody in, without a word.
fn unknown_groups(policy: &apportion_engine::Policy) -> Vec<String> {
    let members = policy.queues.iter().flat_map(|queue| queue.members.iter().flatten());
    let groups = members.chain(&policy.admins).filter_map(|principal| match principal {
        Principal::Group(name) => Some(name),
        _ => None,
    });
    let unknown = groups.unique().filter(|name| matches!(Group::from_name(name), Ok(None)));
    unknown.map(|name| format!("this machine has no group named `{name}`")).collect()
}

/// A policy on a cluster of some size.
struct Resolved {
    document: Document,
    policy: apportion_engine::Policy,
    capacity: Amounts,
    limits: Limits,
}

impl Resolved {
    fn new(document: Document, capacity: Amounts) -> Result<Self> {
        let policy = policy::read(&document, &capacity)?;
        Ok(Self { limits: policy.limits(&capacity), document, policy, capacity })
    }

    fn weight(&self, path: &str) -> f64 {
        self.policy.queue(path).map_or(1.0, |queue| queue.weight)
    }

    fn members(&self, path: &str) -> Vec<String> {
        let show = |principal: &Principal| match principal {
            Principal::User(user) => user.clone(),
            Principal::Group(group) => format!("@{group}"),
            Principal::Everyone => "*".to_owned(),
        };
        self.policy.members(path).unwrap_or(&[Principal::Everyone]).iter().map(show).collect()
    }

    fn warnings(&self) -> Vec<String> {
        [
            explain::warnings(&self.policy, &self.limits, &self.capacity),
            unknown_groups(&self.policy),
        ]
        .concat()
    }

    fn print(&self, whose: &str) -> Result<()> {
        warn(&self.warnings());
        let name = apportion_notation::name::printable(&self.document.name);
        writeln!(
            std::io::stdout(),
            "{name} is valid. On {whose}, with {}:",
            show_amounts(&self.capacity)
        )?;
        // A limit of nothing is worth showing, unless the cluster has none of the resource anyway.
        let show = |amounts: &Amounts| {
            let present = amounts
                .iter()
                .filter(|&(it, &amount)| amount > 0 || self.capacity.get(it) > Some(&0));
            let text =
                present.map(|(resource, &amount)| show_amount(resource, amount as f64)).join(", ");
            if text.is_empty() { "-".to_owned() } else { text }
        };
        let mut table = Table::new(["QUEUE", ">WEIGHT", "GUARANTEE", "MAXIMUM", "MEMBERS"]);
        for (path, limits) in &self.limits.queues {
            let (weight, members) =
                (show_number(self.weight(path), 6), self.members(path).join(", "));
            table.push([path.clone(), weight, show(&limits.guarantee), show(&limits.max), members]);
        }
        if !self.limits.queues.is_empty() {
            table.print()?;
        }
        Ok(writeln!(
            std::io::stdout(),
            "Protected jobs may hold at most: {}",
            show(&self.limits.max_protected)
        )?)
    }

    fn json(&self) -> serde_json::Value {
        let numbers = |amounts: &Amounts| -> BTreeMap<String, Number> {
            let unit = |resource: &str| {
                if resource == names::CPU { MILLICPUS_PER_CPU as f64 } else { 1.0 }
            };
            amounts
                .iter()
                .map(|(it, &amount)| (it.clone(), Number(amount as f64 / unit(it))))
                .collect()
        };
        let queues = self.limits.queues.iter().map(|(path, limits)| {
            json!({
                "path": path,
                "weight": Number(self.weight(path)),
                "guarantee": numbers(&limits.guarantee),
                "max": numbers(&limits.max),
                "members": self.members(path),
            })
        });
        json!({
            "text": self.document.text,
            "capacity": numbers(&self.capacity),
            "queues": queues.collect_vec(),
            "max_protected": numbers(&self.limits.max_protected),
            "warnings": self.warnings(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_defaults_that_are_shown_are_those_in_force() {
        let document = Document::new("defaults", DEFAULTS.as_bytes());
        assert_eq!(policy::read(&document, &Amounts::new()), Ok(Default::default()));
    }
}
