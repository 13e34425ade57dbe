//! The syntax of `slurm.conf`.

use indexmap::IndexMap;

use super::nodes::Nodes;
use crate::ledger::Ledger;
use crate::setting::{Setting, Settings};
use crate::source::{Result, Source, pairs, without_comment};
use crate::value::fits;

#[derive(Debug, Default)]
pub(super) struct Configuration {
    pub(super) is_given: bool,
    pub(super) settings: Settings,
    /// Each with its `PartitionName`, and with the defaults that stood before it.
    pub(super) partitions: IndexMap<String, (Setting, Settings)>,
    pub(super) nodes: Nodes,
    partition_defaults: Settings,
}

const MOST_PARTITIONS: usize = 1000;
const MOST_DEFAULTS: usize = 100;

pub(crate) fn is_line(line: &str) -> bool {
    let keys = "ClusterName ControlMachine Slurm* Priority* NodeName PartitionName Scheduler* \
                AccountingStorage* SelectType* Preempt* AuthType Licenses";
    line.split_once('=').is_some_and(|(key, _)| {
        fits(keys, key.trim()) && !key.contains('_') && !fits("PREEMPT", key.trim())
    })
}

impl Configuration {
    pub(super) fn add(&mut self, source: &Source, ledger: &mut Ledger) -> Result<()> {
        self.is_given = true;
        for (place, text) in source.statements(|line| Some(without_comment(line))) {
            if let Some((word, file)) =
                text.split_once(char::is_whitespace).filter(|it| fits("Include", it.0))
            {
                let include = ledger.enter(&place, word, file)?;
                ledger
                    .dropped(&include, "other files are not opened: name them in the command too");
                continue;
            }
            let pairs = pairs(&place, &text)?;
            let (key, name) = &pairs[0];
            if fits("NodeName PartitionName", key) && (name.is_empty() || name.contains('=')) {
                return Err(
                    place.error(format!("{key} needs a name, and then a space before each key"))
                );
            }
            if fits("NodeName", key) {
                let nodes = ledger.enter(&place, key, name)?;
                self.nodes.add(&nodes, &pairs[1..])?;
                ledger.unrelated(&nodes);
            } else if fits("FrontendName DownNodes NodeSet", key) {
                let nodes = ledger.enter(&place, key, name)?;
                ledger.unrelated(&nodes);
            } else if fits("PartitionName", key) {
                let name = ledger.enter(&place, key, name)?;
                self.add_partition(name, &pairs[1..], ledger)?;
            } else {
                for (key, value) in &pairs {
                    self.settings.insert(key, ledger.enter(&place, key, value)?, ledger);
                }
            }
        }
        Ok(())
    }

    fn add_partition(
        &mut self,
        name: Setting,
        pairs: &[(String, String)],
        ledger: &mut Ledger,
    ) -> Result<()> {
        if self.partitions.len() == MOST_PARTITIONS
            || self.partition_defaults.iter().count() > MOST_DEFAULTS
        {
            let most = format!("{MOST_PARTITIONS} partitions, with {MOST_DEFAULTS} defaults");
            return Err(name.error(format!("at most {most}, can be imported")));
        }
        ledger.implied(&name);
        let mut own = Settings::default();
        for (key, value) in pairs {
            let setting =
                ledger.enter(&name.place, &format!("partition {} {key}", name.text()), value)?;
            own.insert(key, setting, ledger);
        }
        own.fall_back_on(&self.partition_defaults);
        if name.is("DEFAULT") {
            self.partition_defaults = own;
            return Ok(());
        }
        let key = name.check_name(name.text())?.to_owned();
        match self.partitions.insert(key, (name.clone(), own)) {
            Some((first, _)) => {
                Err(name.error(format!("this partition is already defined at {}", first.place)))
            }
            None => Ok(()),
        }
    }
}
