//! The Fair Scheduler's `queuePlacementPolicy`.

use apportion_engine::ANY;
use itertools::Itertools;

use super::fair::Writer;
use crate::draft::Rule;
use crate::element::Element;
use crate::setting::Setting;
use crate::source::Result;
use crate::value::{self, within};

/// Each is compared with every queue.
const MOST_RULES: usize = 1000;

/// One step of the path that a rule gives, and whether a queue may be made for it.
type Step = (String, bool);

/// `top` is the path that stands for YARN's root.
pub(super) fn read(rules: &[&Element], top: &str, writer: &mut Writer) -> Result<()> {
    if let Some(rule) = rules.get(MOST_RULES) {
        return Err(rule.place.error(format!("at most {MOST_RULES} rules can be imported")));
    }
    // Until a rule lets a job have the queue that it names, the rules decide for every job.
    let mut overrides = true;
    for element in rules {
        let (name, ledger) =
            (element.attribute("name").unwrap_or_default(), &mut writer.draft.ledger);
        let setting = ledger.enter(&element.place, &element.name, name)?;
        match (name, steps(element, &setting)?) {
            ("specified", _) => {
                overrides = false;
                ledger.implied(&setting);
                if may_create(element, &setting)? {
                    ledger.approximated(
                        &setting,
                        "naming a queue that does not exist does not make it",
                    );
                }
            }
            ("reject", _) => {
                writer.draft.add_rule(Rule { overrides, ..Rule::default() }, &setting)?
            }
            (_, None) => ledger.dropped(&setting, "this rule is not known"),
            (_, Some(steps)) => match target(top, &steps, &setting, writer)? {
                None => writer
                    .draft
                    .ledger
                    .dropped(&setting, "no queue fits it, and it may not make one"),
                queue => {
                    writer.draft.add_rule(Rule { queue, overrides, ..Rule::default() }, &setting)?
                }
            },
        }
    }
    Ok(())
}

fn may_create(rule: &Element, setting: &Setting) -> Result<bool> {
    rule.attribute("create").map_or(Ok(true), value::boolean).map_err(|cause| setting.error(cause))
}

fn steps(rule: &Element, setting: &Setting) -> Result<Option<Vec<Step>>> {
    let create = may_create(rule, setting)?;
    let one = |step: &str, create| Some(vec![(step.to_owned(), create)]);
    Ok(match rule.attribute("name").unwrap_or_default() {
        "user" => one("%user", create),
        "primaryGroup" => one("%group", create),
        "secondaryGroupExistingQueue" => one("%other_group", false),
        "default" => {
            let queue = rule.attribute("queue").unwrap_or("default");
            let names = queue.strip_prefix("root.").unwrap_or(queue).split('.');
            Some(
                names
                    .map(|name| Ok((setting.check_name(name)?.to_owned(), create)))
                    .collect::<Result<_>>()?,
            )
        }
        "nestedUserQueue" => {
            let parent =
                rule.child("rule").map(|inner| steps(inner, setting)).transpose()?.flatten();
            parent.map(|steps| [steps, vec![("%user".to_owned(), create)]].concat())
        }
        _ => None,
    })
}

/// Makes the queues and templates that the rule may make, and gives its path if any queue fits.
fn target(
    top: &str,
    steps: &[Step],
    from: &Setting,
    writer: &mut Writer,
) -> Result<Option<String>> {
    let mut reached = vec![top.to_owned()];
    for (step, create) in steps {
        let is_variable = step.starts_with('%');
        let fitting = writer.draft.queues.iter().filter(|path| {
            let (parent, name) = path.rsplit_once('/').unwrap_or(("", path));
            (is_variable || name == step)
                && reached.binary_search_by(|it| it.as_str().cmp(parent)).is_ok()
        });
        let mut next = fitting.cloned().collect_vec();
        for parent in reached.iter().filter(|_| *create) {
            let path = within(parent, if is_variable { ANY } else { step });
            writer.on_demand(&path, from)?;
            next.push(path);
        }
        reached = next.into_iter().sorted().dedup().collect();
    }
    Ok((!reached.is_empty()).then(|| within(top, &steps.iter().map(|step| &step.0).join("/"))))
}
