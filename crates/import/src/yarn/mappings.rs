//! The Capacity Scheduler's rules for which queue an application goes to.

use apportion_engine::ANY;
use itertools::Itertools;

use crate::draft::{Draft, Rule};
use crate::element::Element;
use crate::json;
use crate::setting::{Setting, Settings, is_on};
use crate::source::Result;

/// Each is compared with every queue.
const MOST_MAPPINGS: usize = 5000;

pub(super) fn read(properties: &Settings, draft: &mut Draft) -> Result<()> {
    let overrides = is_on(properties.get("queue-mappings-override.enable"), &mut draft.ledger)?;
    let format = properties.get("mapping-rule-format").inspect(|it| draft.ledger.implied(it));
    if format.is_some_and(|it| it.is("json")) {
        properties.get("mapping-rule-json").map_or(Ok(()), |rules| read_json(rules, draft))?;
    } else if let Some(list) = properties.get("queue-mappings") {
        draft.ledger.implied(list);
        let entries =
            list.text().split(',').map(str::trim).filter(|it| !it.is_empty()).collect_vec();
        check_count(list, entries.len())?;
        for entry in entries {
            let (who, target) = match entry.split(':').map(str::trim).collect_vec()[..] {
                ["u", "%user", target] => (None, target),
                ["u", user, target] => (Some(list.check_name(user)?.to_owned()), target),
                ["g", group, target] => (Some(format!("@{}", list.check_name(group)?)), target),
                _ => {
                    return Err(
                        list.error(format!("{entry:?} should be u:USER:QUEUE or g:GROUP:QUEUE"))
                    );
                }
            };
            add(Rule { who, overrides, ..Rule::default() }, target, list, draft)?;
        }
    }
    if draft.queues.contains("default") {
        let rule = Rule { queue: Some("default".to_owned()), ..Rule::default() };
        draft.add_rule(rule, "where YARN puts a job that names no queue")?;
    }
    Ok(())
}

fn check_count(setting: &Setting, count: usize) -> Result<()> {
    if count > MOST_MAPPINGS {
        return Err(setting.error(format!("at most {MOST_MAPPINGS} mappings can be imported")));
    }
    Ok(())
}

fn read_json(setting: &Setting, draft: &mut Draft) -> Result<()> {
    let top = json::read(setting.text(), &|_| setting.place.clone())?;
    let rules = &top.child("rules").ok_or_else(|| setting.error("`rules` is missing"))?.children;
    check_count(setting, rules.len())?;
    draft.ledger.implied(setting);
    let mut overrides = true;
    for element in rules {
        let matches = element.field("matches").filter(|&it| it != ANY);
        let name = matches.map(|it| setting.check_name(it).map(str::to_owned)).transpose()?;
        let rule = match element.field("type") {
            Some("group") => {
                Rule { who: name.map(|it| format!("@{it}")), overrides, ..Rule::default() }
            }
            Some("application") => Rule { app: name, overrides, ..Rule::default() },
            _ => Rule { who: name, overrides, ..Rule::default() },
        };
        match (element.field("policy").unwrap_or_default(), target(element)) {
            ("specified", _) => overrides = false,
            ("reject", _) => draft.add_rule(rule, setting)?,
            (_, Some(target)) => add(rule, &target, setting, draft)?,
            (policy, None) => draft.ledger.dropped(setting, format!("no rule is like `{policy}`")),
        }
        if element.field("fallbackResult").is_some_and(|it| it != "skip") {
            draft.ledger.approximated(setting, "a rule that finds no queue passes the job on");
        }
    }
    Ok(())
}

fn target(rule: &Element) -> Option<String> {
    let leaf = match rule.field("policy")? {
        "custom" => return rule.field("customPlacement").map(str::to_owned),
        "defaultQueue" => return Some("root.default".to_owned()),
        "user" => "%user",
        "primaryGroup" => "%primary_group",
        "secondaryGroup" => "%secondary_group",
        "primaryGroupUser" => "%primary_group.%user",
        "secondaryGroupUser" => "%secondary_group.%user",
        _ => return None,
    };
    Some(rule.field("parentQueue").into_iter().chain([leaf]).join("."))
}

/// A target that does not start at the root names the end of a path, so it may fit in many places.
fn add(rule: Rule, target: &str, from: &Setting, draft: &mut Draft) -> Result<()> {
    let relative = target.strip_prefix("root.");
    let step = |step| match step {
        "%primary_group" => "%group",
        "%secondary_group" => "%other_group",
        other => other,
    };
    let steps = relative.unwrap_or(target).split('.').map(step).collect_vec();
    let is_variable = |step: &str| apportion_engine::Rule::VARIABLES.contains(&step);
    let is_bare = relative.is_none() && steps.len() == 1;
    let fitting = draft.queues.iter().filter_map(|path| {
        let known = path.split('/').collect_vec();
        let (head, tail) = known.split_at(known.len().checked_sub(steps.len())?);
        let fits = |(&known, &step): (&&str, &&str)| match known {
            ANY => !is_bare && (is_variable(step) || !step.contains('%')),
            _ => known == step || is_variable(step),
        };
        let is_placed = relative.is_none() || head.is_empty();
        (is_placed && tail.iter().zip(&steps).all(fits))
            .then(|| head.iter().chain(&steps).join("/"))
    });
    let paths = fitting.unique().collect_vec();
    if paths.is_empty() {
        draft.ledger.dropped(from, format!("no queue fits `{target}`"));
    }
    paths
        .into_iter()
        .try_for_each(|path| draft.add_rule(Rule { queue: Some(path), ..rule.clone() }, from))
}
