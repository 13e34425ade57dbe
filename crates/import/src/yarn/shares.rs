//! The Capacity Scheduler's guarantees and maximums, of the cluster and of labelled nodes.

use indexmap::IndexSet;
use toml::Value;

use super::capacity::Keys;
use super::resources::{Part, Resources};
use crate::draft::{Draft, Origin, Section};
use crate::setting::{Setting, Settings};
use crate::source::Result;
use crate::value::table;

const LABELS: &str = "accessible-node-labels";
const MOST_LABELS: usize = 60;
const BOTH: &[&str] = &["memory", "cpu"];

/// What a queue hands down to its children.
#[derive(Clone, Debug, Default)]
pub(super) struct Shares<'a> {
    pub(super) has_no_guarantee: bool,
    /// The labels of which it has a guarantee.
    labels: IndexSet<&'a str>,
}

pub(super) struct Cluster<'a> {
    is_dominant: bool,
    labels: IndexSet<&'a str>,
}

impl<'a> Cluster<'a> {
    pub(super) fn new(properties: &'a Settings, is_dominant: bool) -> Result<Self> {
        let mut labels = IndexSet::new();
        for (key, setting) in properties.iter().filter(|(key, _)| key.starts_with("root.")) {
            match key.split_once(LABELS).map(|(_, rest)| rest) {
                Some("") => labels.extend(setting.items().filter(|&label| label != "*")),
                Some(rest) if setting.text() != "-1" => labels.extend(rest.split('.').nth(1)),
                _ => {}
            }
            if labels.len() > MOST_LABELS {
                return Err(setting.error(format!("at most {MOST_LABELS} labels can be imported")));
            }
        }
        Ok(Self { is_dominant, labels })
    }

    pub(super) fn root(&self) -> Shares<'a> {
        Shares { has_no_guarantee: false, labels: self.labels.clone() }
    }

    /// `base` is what a percentage in `capacity` is of, and `unset` stands for a missing one.
    pub(super) fn write(
        &self,
        keys: &Keys,
        parent: &Shares,
        (base, unset): (&str, Part),
        draft: &mut Draft,
    ) -> Result<Shares<'a>> {
        let (queue, capacity) = (Section::queue(&keys.path), keys.get("capacity"));
        let stated = capacity.map(|it| it.parse(Resources::of_capacity)).transpose()?;
        let mut guarantee = stated.unwrap_or(Resources::Every(unset));
        let is_plain = self.is_dominant && self.labels.is_empty();
        let max = maximum(keys.get("maximum-capacity"), draft)?;
        if let (Some((max, _)), Some(capacity)) = (&max, capacity)
            && guarantee.lower_to(max)
        {
            draft.ledger.approximated(capacity, "it is lowered to the queue's maximum");
        }
        let value = guarantee.value(base, if is_plain { &[] } else { BOTH });
        draft.set(&queue, "guarantee", value, Origin::or(capacity, "YARN's default"))?;
        draft.set(&queue, "weight", "guarantee", "spare capacity goes by guarantee")?;
        if let Some((max, setting)) = max {
            let spread = if self.is_dominant { BOTH } else { &["memory"] };
            let value =
                max.value(keys.parent_word(), if self.labels.is_empty() { &[] } else { spread });
            draft.set(&queue, "max", value, setting)?;
        }
        Ok(Shares {
            has_no_guarantee: parent.has_no_guarantee || guarantee.is_zero(),
            labels: self.write_labels(keys, parent, draft)?,
        })
    }

    fn write_labels(
        &self,
        keys: &Keys,
        parent: &Shares,
        draft: &mut Draft,
    ) -> Result<IndexSet<&'a str>> {
        let (queue, base) = (Section::queue(&keys.path), keys.parent_word());
        let accessible = keys.get(LABELS).inspect(|it| draft.ledger.implied(it));
        let mut guaranteed = IndexSet::new();
        for &label in &self.labels {
            let of_label = |value: Value| table([(format!("cpu:{label}"), value)]);
            let of_cpus =
                |it: &Resources| it.get("cpu").map(|part| of_label(part.value("cpu", base)));
            if let Some(list) =
                accessible.filter(|it| !it.items().any(|it| it == "*" || it == label))
            {
                draft.set(&queue, "max", of_label(0.into()), list)?;
                continue;
            }
            let max = maximum(keys.get(&format!("{LABELS}.{label}.maximum-capacity")), draft)?;
            if let Some((value, setting)) = max.and_then(|(max, it)| Some((of_cpus(&max)?, it))) {
                draft.set(&queue, "max", value, setting)?;
            }
            let Some(capacity) = keys.get(&format!("{LABELS}.{label}.capacity")) else { continue };
            if capacity.text() == "-1" {
                draft.ledger.implied(capacity);
            } else if !parent.labels.contains(label) {
                draft.ledger.dropped(capacity, "the queue's parent has no capacity of this label");
            } else if let Some(value) = of_cpus(&capacity.parse(Resources::of_capacity)?) {
                draft.set(&queue, "guarantee", value, capacity)?;
                draft.ledger.approximated(
                    capacity,
                    "labelled nodes are shared by their CPUs, and count as part of the cluster \
                     too, so jobs that ask for no label may run on them",
                );
                guaranteed.insert(label);
            }
        }
        Ok(guaranteed)
    }
}

/// None for one that limits nothing.
fn maximum<'a>(
    setting: Option<&'a Setting>,
    draft: &mut Draft,
) -> Result<Option<(Resources, &'a Setting)>> {
    let Some(setting) = setting else { return Ok(None) };
    draft.ledger.implied(setting);
    if setting.signed() == Ok(-1.0) {
        return Ok(None);
    }
    let max = setting.parse(Resources::of_capacity)?;
    Ok((!max.is_everything()).then_some((max, setting)))
}
