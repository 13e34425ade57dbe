//! Readers of the options that only the command line has.

use std::time::Duration;

use apportion_engine::{Amounts, names};
pub(crate) use apportion_front::values::{array, milliseconds, warning};
use apportion_notation::{name, quantity};
use clap::Args;
use itertools::Itertools;
use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

// Amounts of resources, each of which may be left out.
#[derive(Clone, Debug, Default, Args, Serialize, Deserialize)]
pub(crate) struct Sizes {
    /// CPUs
    #[arg(long, value_name = "N", value_parser = quantity::millicpus, allow_negative_numbers = true)]
    pub(crate) cpus: Option<u64>,
    /// Memory, such as 64GiB
    #[arg(long, value_name = "SIZE", value_parser = quantity::bytes, allow_hyphen_values = true)]
    memory: Option<u64>,
    /// GPUs
    #[arg(long, value_name = "N", value_parser = quantity::count, allow_negative_numbers = true)]
    gpus: Option<u64>,
    /// Another resource; may be repeated
    #[arg(long = "resource", value_name = "NAME=COUNT", value_parser = resource)]
    #[serde(rename = "resource")]
    resources: Vec<(String, u64)>,
}

impl Sizes {
    pub(crate) fn amounts(&self) -> Amounts {
        let built_in =
            [(names::CPU, self.cpus), (names::MEMORY, self.memory), (names::GPU, self.gpus)];
        let built_in = built_in
            .into_iter()
            .filter_map(|(resource, amount)| Some((resource.to_owned(), amount?)));
        built_in.chain(self.resources.iter().cloned()).collect()
    }
}

/// A duration of at least this many milliseconds.
pub(crate) fn at_least<const LEAST_MS: u64>(text: &str) -> Result<Duration, String> {
    let least = Duration::from_millis(LEAST_MS);
    let duration = Duration::from_millis(milliseconds(text)?);
    (duration >= least)
        .then_some(duration)
        .ok_or_else(|| format!("it must be at least {}", quantity::show_duration(least)))
}

/// What `read` reads, or `none`, which the server knows as 0. So 0 itself is refused.
pub(crate) fn or_none(
    read: fn(&str) -> Result<u64, String>,
) -> impl Fn(&str) -> Result<u64, String> + Clone {
    move |text| match text.eq_ignore_ascii_case("none") {
        true => Ok(0),
        false => Some(read(text)?)
            .filter(|&it| it > 0)
            .ok_or_else(|| r#"it must be more than 0, or "none""#.to_owned()),
    }
}

/// `NAME=COUNT`.
pub(crate) fn resource(text: &str) -> Result<(String, u64), String> {
    let (name, count) = text.split_once('=').ok_or("write NAME=COUNT, for example fpga=2")?;
    name::check_custom_resource(name)?;
    Ok((name.to_owned(), quantity::count(count)?))
}

/// Of the user who runs this.
pub(crate) fn own_name() -> String {
    apportion_trust::peer::name_of(geteuid().as_raw()).unwrap_or_else(|| geteuid().to_string())
}

/// Rising indexes, such as `1,3,7-9`.
pub(crate) fn show_indexes(runs: impl Iterator<Item = (u64, u64)>) -> String {
    let runs = runs.coalesce(|a, b| if a.1 + 1 == b.0 { Ok((a.0, b.1)) } else { Err((a, b)) });
    runs.map(
        |(first, last)| if first == last { first.to_string() } else { format!("{first}-{last}") },
    )
    .join(",")
}
