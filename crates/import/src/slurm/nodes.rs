//! What the nodes of `slurm.conf` add up to, which priorities are parts of.

use std::collections::HashMap;

use apportion_notation::quantity;

use crate::setting::Setting;
use crate::source::Result;
use crate::value::Parsed;

const SIZE_KEYS: [&str; 9] = [
    "cpus",
    "procs",
    "boards",
    "sockets",
    "socketsperboard",
    "corespersocket",
    "threadspercore",
    "realmemory",
    "gres",
];

#[derive(Debug, Default)]
pub(super) struct Nodes {
    /// By resource, with memory in MiB.
    pub(super) totals: HashMap<&'static str, f64>,
    defaults: HashMap<String, f64>,
}

impl Nodes {
    pub(super) fn add(&mut self, names: &Setting, pairs: &[(String, String)]) -> Result<()> {
        let mut sizes = self.defaults.clone();
        for (key, value) in pairs.iter().map(|(key, value)| (key.to_lowercase(), value)) {
            if SIZE_KEYS.contains(&&*key) {
                let size = names.parse(|_| match &*key {
                    "gres" => apportion_notation::slurm::gpus(value).map(|it| it as f64),
                    _ => quantity::number(value),
                })?;
                sizes.insert(key, size);
            }
        }
        if names.is("DEFAULT") {
            self.defaults = sizes;
            return Ok(());
        }
        let size = |key: &str| sizes.get(key).copied();
        let threads = SIZE_KEYS[2..7].iter().filter_map(|key| size(key)).product();
        let each = [
            ("node", 1.0),
            ("cpu", size("cpus").or(size("procs")).unwrap_or(threads)),
            ("memory", size("realmemory").unwrap_or(1.0)),
            ("gpu", size("gres").unwrap_or(0.0)),
        ];
        let count = names.parse(count)?;
        each.into_iter().for_each(|(resource, amount)| {
            *self.totals.entry(resource).or_default() += amount * count
        });
        Ok(())
    }
}

/// How many nodes a list such as `r[1-2]n[0-3,7],big` names, without naming them.
fn count(mut list: &str) -> Parsed<f64> {
    let (mut total, mut product) = (0.0, 1.0);
    while let Some(position) = list.find([',', '[']) {
        let rest = &list[position + 1..];
        if list[position..].starts_with(',') {
            (total, product, list) = (total + product, 1.0, rest);
            continue;
        }
        let (ranges, after) = rest.split_once(']').ok_or("the closing ] is missing")?;
        let length = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Ok((quantity::number(last)? - quantity::number(first)?).abs() + 1.0)
        };
        product *= ranges.split(',').map(length).sum::<Parsed<f64>>()?;
        list = after;
    }
    Ok(total + product)
}
