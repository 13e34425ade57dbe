//! A cluster that is stated on the command line.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use apportion_engine::NodeSpec;
use apportion_notation::policy::Orders;
use apportion_notation::quantity;
use apportion_sim::{Scenario, read_nodes};
use clap::Args;

use crate::files;
use crate::values::Sizes;

#[derive(Debug, Args)]
#[command(next_help_heading = "A cluster to use instead")]
pub(crate) struct Stated {
    /// The nodes of this scenario, CSV file or output of sinfo
    #[arg(long, value_name = "FILE", conflicts_with_all = ["nodes", "Sizes"])]
    pub(super) cluster: Option<PathBuf>,
    /// So many nodes, each with the amounts below [default: 1]
    #[arg(long, value_name = "N", requires = "Sizes", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    nodes: Option<u32>,
    #[command(flatten)]
    each: Sizes,
}

impl Stated {
    pub(super) fn nodes(&self, orders: Orders) -> Result<Option<Vec<NodeSpec>>> {
        if let Some(file) = &self.cluster {
            let source = files::source(file)?;
            return Ok(Some(match source.is_toml() {
                true => Scenario::read(&files::document_of(file, source)?, orders)?.nodes,
                false => read_nodes(source)?,
            }));
        }
        let capacity = self.each.amounts();
        if capacity.is_empty() {
            return Ok(None);
        }
        if self.nodes.is_some() {
            quantity::check_node(&capacity).map_err(|message| anyhow!(message))?;
        }
        let node = |number| NodeSpec {
            name: format!("node{number}"),
            capacity: capacity.clone(),
            ..NodeSpec::default()
        };
        Ok(Some((1..=self.nodes.unwrap_or(1)).map(node).collect()))
    }
}
