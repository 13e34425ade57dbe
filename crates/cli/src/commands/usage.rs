//! `usage`, and `usage set`, `reset` and `adjust`.

use anyhow::{Result, ensure};
use apportion_api::Number;
use apportion_api::administration::{
    Administration, UsageChange, UsageOrder, UsageRow, UserSetting,
};
use apportion_engine::ANY;
use apportion_front::or_dash;
use apportion_front::time;
use apportion_notation::quantity::{self, show_number, show_percent};
use clap::{Args, Subcommand};

use crate::connection::Connection;
use crate::table::{Table, print_json, say};
use crate::{Format, values};

#[derive(Debug, Args)]
pub(crate) struct Usage {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, Args)]
#[group(required = true, multiple = false)]
struct Who {
    /// A user; QUEUE/USER; or queue:PATH, group:NAME, class:NAME or qos:NAME
    who: Option<String>,
    /// Everyone at once
    #[arg(long)]
    all: bool,
}

/// A number, or the policy file's value.
#[derive(Clone, Copy, Debug)]
struct Setting(Option<f64>);

fn setting(text: &str) -> Result<Setting, String> {
    (!text.eq_ignore_ascii_case("none")).then(|| quantity::number(text)).transpose().map(Setting)
}

fn percentage(text: &str) -> Result<String, String> {
    text.ends_with('%')
        .then(|| text.to_owned())
        .ok_or_else(|| "write a percentage of the cluster, such as 10%".to_owned())
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Set someone's past usage, or a user's factor, floor or ceiling. For administrators
    #[command(after_help = "Example: apportion usage set bob --factor 2000 --for 7d")]
    Set {
        #[command(flatten)]
        who: Who,
        /// Past usage, as a percentage of the cluster; it fades as any other does
        #[arg(long, value_name = "N%", value_parser = percentage, allow_hyphen_values = true)]
        usage: Option<String>,
        /// The same as a real priority, in CPUs
        #[arg(long, value_name = "N", conflicts_with = "usage", value_parser = quantity::number, allow_negative_numbers = true)]
        real: Option<f64>,
        /// Multiplies the real priority; higher is served less; "none" for the policy's
        #[arg(long, value_name = "N", value_parser = setting, allow_negative_numbers = true)]
        factor: Option<Setting>,
        /// CPUs that are served first; "none" for the policy's
        #[arg(long, value_name = "CPUS", value_parser = setting, allow_negative_numbers = true)]
        floor: Option<Setting>,
        /// The most CPUs that they may hold; "none" for the policy's
        #[arg(long, value_name = "CPUS", value_parser = setting, allow_negative_numbers = true)]
        ceiling: Option<Setting>,
        /// The factor, floor or ceiling lasts only this long
        #[arg(long = "for", value_name = "DURATION", value_parser = values::milliseconds, allow_hyphen_values = true)]
        lease: Option<u64>,
    },
    /// Forget someone's past usage. For administrators
    #[command(after_help = "Example: apportion usage reset bob")]
    Reset {
        #[command(flatten)]
        who: Who,
        /// Also put the factor, floor and ceiling back to the policy's
        #[arg(long)]
        settings: bool,
    },
    /// Add to someone's past usage, take from it, or scale it. For administrators
    #[command(after_help = "Example: apportion usage adjust bob --times 0.5")]
    Adjust {
        #[command(flatten)]
        who: Who,
        /// Points of usage, such as -5%, or CPUs of real priority, such as 20
        #[arg(
            long,
            value_name = "N[%]",
            allow_hyphen_values = true,
            required_unless_present = "times"
        )]
        by: Option<String>,
        /// A factor, such as 0.5
        #[arg(long, value_name = "N", conflicts_with = "by", value_parser = quantity::number, allow_negative_numbers = true)]
        times: Option<f64>,
    },
}

pub(crate) fn usage(mut connection: Connection, Usage { command, format }: Usage) -> Result<()> {
    let Some(command) = command else {
        let rows = connection.usage()?;
        return Ok(if format.json { print_json(&rows) } else { print(&rows) }?);
    };
    let all = [UserSetting::Factor, UserSetting::Floor, UserSetting::Ceiling];
    let (who, change, settings, lease_ms) = match command {
        Command::Set { who, usage, real, factor, floor, ceiling, lease } => {
            let level = usage.or(real.map(|real| real.to_string()));
            let stated = all.into_iter().zip([factor, floor, ceiling]);
            let settings: Vec<_> =
                stated.filter_map(|(setting, value)| Some((setting, value?.0))).collect();
            ensure!(
                level.is_some() || !settings.is_empty(),
                "name what to set: --usage, --real, --factor, --floor or --ceiling"
            );
            (who, level.map(UsageChange::Set), settings, lease)
        }
        Command::Reset { who, settings } => {
            let cleared = all.into_iter().filter(|_| settings).map(|setting| (setting, None));
            (who, Some(UsageChange::Scale(0.0)), cleared.collect(), None)
        }
        Command::Adjust { who, by, times } => {
            (who, by.map(UsageChange::Add).or(times.map(UsageChange::Scale)), Vec::new(), None)
        }
    };
    let order =
        UsageOrder { who: who.who.unwrap_or_else(|| ANY.to_owned()), change, settings, lease_ms };
    connection.administer(Administration::Usage(order)).map(|done| say(&done))
}

fn print(rows: &[UsageRow]) -> std::io::Result<()> {
    let headings = [
        "WHO",
        ">USAGE",
        "TARGET",
        ">REAL",
        ">FACTOR",
        ">EFFECTIVE",
        ">TREE RANK",
        ">FLOOR",
        ">CEILING",
        "LEASE ENDS",
    ];
    let mut table = Table::new(headings);
    let number = |number: Option<f64>| or_dash(number.map(|it| show_number(it, 2)));
    let stated = |value: Option<Number>| or_dash(value.map(|it| show_number(it.0, 3)));
    for row in rows {
        table.push([
            row.who.clone(),
            show_percent(row.usage),
            or_dash(row.target.clone()),
            number(row.real_priority),
            stated(row.factor),
            number(row.effective_priority),
            number(row.tree_rank),
            stated(row.floor),
            stated(row.ceiling),
            or_dash(row.lease_ends.map(time::show)),
        ]);
    }
    table.print()
}
