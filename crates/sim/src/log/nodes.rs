//! A table of nodes, such as `sinfo` prints.

use std::collections::BTreeMap;

use apportion_engine::{Amounts, NodeSpec, names};
use apportion_notation::{name, quantity, slurm};

use super::cells::{self, CPUS, GPUS, MEMORY};
use super::sheet::Sheet;
use super::{Source, Unreadable};
use crate::read::MOST_NODES;

/// Reads a list of nodes. One that is listed twice, as `sinfo` does for each partition, counts once.
pub fn read_nodes(source: Source) -> Result<Vec<NodeSpec>, Unreadable> {
    let Some(header) = Sheet::find_header(&source, CPUS) else {
        return Err(source.place.fault("it needs a header, such as name,cpus,memory,gpus"));
    };
    let mut sheet = Sheet::below(source, header);
    let columns = [
        &["name", "node", "nodelist", "hostnames", "hostname"],
        &["count", "nodes"][..],
        CPUS,
        MEMORY,
        GPUS,
        &["gres"],
    ]
    .map(|names| sheet.header.column(names));
    sheet.header.check_unique(&columns).map_err(|cause| sheet.place.fault(cause))?;
    let [stem, count, cpus, memory, gpus, generic] = columns;
    let is_from_sinfo = sheet.header.column(&["nodelist", "hostnames"]).is_some();
    let mut nodes = BTreeMap::<String, Amounts>::new();
    sheet.each(|row| {
        if row.text(stem).is_some_and(|name| name.eq_ignore_ascii_case("total")) {
            return Ok(());
        }
        let size = |text: &str, column: &str| {
            cells::bytes(text, if is_from_sinfo { "memorymib" } else { column })
        };
        let gpus =
            row.read(gpus, cells::count)?.or(row.read(generic, |text, _| slurm::gpus(text))?);
        let capacity = [
            (names::CPU, row.read(cpus, cells::millicpus)?),
            (names::MEMORY, row.read(memory, size)?),
            (names::GPU, gpus),
        ];
        let capacity = capacity.map(|(name, amount)| (name.to_owned(), amount.unwrap_or(0))).into();
        quantity::check_node(&capacity)?;
        let count = row.read(count, cells::count)?.unwrap_or(1);
        if nodes.len() as u64 + count > u64::from(MOST_NODES) {
            return Err(format!("a list may have at most {MOST_NODES} nodes"));
        }
        for number in 1..=count {
            let name = match row.text(stem) {
                Some(name) if count == 1 && name.contains(['[', ',']) => {
                    return Err(format!("{name:?} names several nodes: give sinfo -N"));
                }
                Some(name) if count == 1 => name.to_owned(),
                Some(stem) => format!("{stem}-{number}"),
                None => format!("node{}", nodes.len() + 1),
            };
            name::check("node name", &name)?;
            if nodes.get(&name).is_some_and(|listed| *listed != capacity) {
                return Err(format!("an earlier row gives {name:?} other amounts"));
            }
            nodes.insert(name, capacity.clone());
        }
        Ok(())
    })?;
    let spec = |(name, capacity)| NodeSpec { name, capacity, ..NodeSpec::default() };
    let nodes = Some(Vec::from_iter(nodes.into_iter().map(spec))).filter(|it| !it.is_empty());
    nodes.ok_or_else(|| sheet.place.fault("it lists no nodes"))
}
