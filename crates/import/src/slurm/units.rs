//! Slurm's times and lists of resources.

use apportion_notation::{quantity, slurm};

use crate::value::{Parsed, fits};

/// None for no limit.
pub(super) fn seconds(text: &str) -> Parsed<Option<f64>> {
    if fits("UNLIMITED INFINITE NONE -1", text) {
        return Ok(None);
    }
    let seconds = slurm::seconds(text).map(|it| Some(it as f64));
    seconds.ok_or_else(|| format!("{text:?} is not a time, such as 90, 1:30:00 or 7-0"))
}

/// One entry of a list such as `cpu=8,mem=4G,gres/gpu=1`.
pub(super) struct Tracked {
    /// Our name for it; none for nodes, energy and the like.
    pub(super) resource: Option<String>,
    pub(super) name: String,
    pub(super) number: f64,
    /// What its suffix stands for; for memory, in MiB.
    pub(super) unit: f64,
}

pub(super) fn tracked(text: &str) -> Parsed<Vec<Tracked>> {
    let entry = |entry: &str| {
        let (name, amount) =
            entry.split_once('=').ok_or_else(|| format!("{entry:?} should be NAME=NUMBER"))?;
        let (name, amount) = (name.trim().to_lowercase(), amount.trim());
        let resource = match name.split_once('/') {
            None if name == "cpu" => Some("cpu"),
            None if name == "mem" => Some("memory"),
            Some(("gres" | "license", resource)) => Some(resource),
            _ => None,
        };
        let power = amount.chars().last().and_then(|it| "KMGTP".find(it.to_ascii_uppercase()));
        let number = quantity::signed(&amount[..amount.len() - usize::from(power.is_some())])?;
        let unit =
            power.map_or(1.0, |it| 1024_f64.powi(it as i32 + if name == "mem" { -1 } else { 1 }));
        Ok(Tracked { resource: resource.map(str::to_owned), name, number, unit })
    };
    text.split(',').filter(|it| !it.trim().is_empty()).map(entry).collect()
}
