//! The labels that are ours.

use std::collections::{BTreeMap, BTreeSet};

use apportion_notation::name;
use apportion_server::pods::Terms;

pub(crate) type Labels = BTreeMap<String, String>;

pub(crate) const PREFIX: &str = "apportion/";
const OF_PODS: [&str; 8] =
    ["app", "class", "group", "group-size", "nice", "protect", "qos", "queue"];
const LARGEST_GROUP: u32 = 10_000;

/// Pods that are placed all or none.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Group {
    pub(crate) name: String,
    pub(crate) size: u32,
}

fn ours(labels: &Labels) -> impl Iterator<Item = (&str, &String)> {
    labels.iter().filter_map(|(key, value)| Some((key.strip_prefix(PREFIX)?, value)))
}

/// Lays what a pod's labels say over `terms`. A slip is refused, or it would be dropped in silence.
pub(crate) fn of_pod(labels: &Labels, terms: &mut Terms) -> Result<Option<Group>, String> {
    let (mut group, mut size) = (None, None);
    for (key, value) in ours(labels) {
        let must = |what: &str| format!("the label {PREFIX}{key} must be {what}, not {value:?}");
        let flag = || value.parse::<bool>().map_err(|_| must("true or false"));
        let name = || Some(value.clone()).filter(|it| !it.is_empty()).ok_or_else(|| must("a name"));
        match key {
            "app" => terms.app = Some(name()?),
            "class" => terms.class = Some(name()?),
            "qos" => terms.qos = Some(name()?),
            "queue" => terms.queue = Some(name()?),
            "nice" => terms.nice = flag()?,
            "protect" => terms.protect |= flag()?,
            "group" => group = Some(name()?),
            "group-size" => {
                let count = value.parse().ok().filter(|it| (1..=LARGEST_GROUP).contains(it));
                size = Some(count.ok_or_else(|| must(&format!("from 1 to {LARGEST_GROUP}")))?);
            }
            _ => {
                let hint =
                    name::nearest(key, OF_PODS).map(|it| format!("; did you mean {PREFIX}{it}?"));
                return Err(format!("unknown label {PREFIX}{key}{}", hint.unwrap_or_default()));
            }
        }
    }
    match (group, size) {
        (Some(name), Some(size)) => Ok(Some(Group { name, size })),
        (None, None) => Ok(None),
        _ => Err(format!("the labels {PREFIX}group and {PREFIX}group-size need each other")),
    }
}

/// `apportion/rack: a` is `rack=a` to a policy, and with an empty value `rack`.
pub(crate) fn of_node(labels: &Labels) -> BTreeSet<String> {
    let label = |(key, value): (&str, &String)| match value.is_empty() {
        true => key.to_owned(),
        false => format!("{key}={value}"),
    };
    ours(labels).map(label).collect()
}
