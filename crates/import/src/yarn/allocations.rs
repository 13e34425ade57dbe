//! The elements of `fair-scheduler.xml`, gathered by queue and by user.

use indexmap::IndexMap;

use crate::element::Element;
use crate::ledger::Ledger;
use crate::setting::{Setting, Settings};
use crate::source::Result;

/// Older names, and the present ones.
const ALIASES: [(&str, &str); 2] = [
    ("schedulingMode", "schedulingPolicy"),
    ("defaultQueueSchedulingMode", "defaultQueueSchedulingPolicy"),
];

#[derive(Debug, Default)]
pub(super) struct Queue {
    pub(super) settings: Settings,
    /// Each with the element that first names it.
    pub(super) children: IndexMap<String, (Setting, Queue)>,
    pub(super) is_parent: bool,
}

#[derive(Debug, Default)]
pub(super) struct Allocations<'a> {
    pub(super) root: Queue,
    pub(super) defaults: Settings,
    pub(super) users: IndexMap<String, Settings>,
    pub(super) rules: Vec<&'a Element>,
}

impl<'a> Allocations<'a> {
    pub(super) fn add(&mut self, top: &'a Element, ledger: &mut Ledger) -> Result<()> {
        for element in &top.children {
            match element.name.as_str() {
                "queue" | "pool"
                    if element
                        .attribute("name")
                        .is_some_and(|it| it.eq_ignore_ascii_case("root")) =>
                {
                    self.root.add(element, "root", ledger)?;
                }
                "queue" | "pool" => self.root.add_child(element, "root", ledger)?,
                "queuePlacementPolicy" => self.rules.extend(&element.children),
                "user" => {
                    let name = name_of(element, ledger)?;
                    let settings = self.users.entry(name.text().to_owned()).or_default();
                    for child in &element.children {
                        insert(settings, child, &format!("user {}", name.value), ledger)?;
                    }
                }
                _ => insert(&mut self.defaults, element, "", ledger)?,
            }
        }
        Ok(())
    }
}

impl Queue {
    fn add(&mut self, element: &Element, full_name: &str, ledger: &mut Ledger) -> Result<()> {
        self.is_parent |= element.attribute("type") == Some("parent");
        element.children.iter().try_for_each(|child| match child.name.as_str() {
            "queue" | "pool" => self.add_child(child, full_name, ledger),
            _ => insert(&mut self.settings, child, full_name, ledger),
        })
    }

    fn add_child(&mut self, element: &Element, parent: &str, ledger: &mut Ledger) -> Result<()> {
        let name = name_of(element, ledger)?;
        let full_name = format!("{parent}.{}", name.value);
        if name.value.contains('.') {
            return Err(name.error("the name of a queue may not contain a dot"));
        }
        self.is_parent = true;
        let (_, child) =
            self.children.entry(name.text().to_owned()).or_insert((name, Self::default()));
        child.add(element, &full_name, ledger)
    }

    /// Whether this queue or one below it has a setting that passes the test.
    pub(super) fn has(&self, test: &dyn Fn(&Settings) -> bool) -> bool {
        test(&self.settings) || self.children.values().any(|(_, child)| child.has(test))
    }
}

fn name_of(element: &Element, ledger: &mut Ledger) -> Result<Setting> {
    let name = ledger.enter(
        &element.place,
        &element.name,
        element.attribute("name").unwrap_or_default(),
    )?;
    name.check_name(name.text())?;
    ledger.implied(&name);
    Ok(name)
}

fn insert(
    settings: &mut Settings,
    element: &Element,
    owner: &str,
    ledger: &mut Ledger,
) -> Result<()> {
    let key = ALIASES.iter().find(|it| it.0 == element.name).map_or(&*element.name, |it| it.1);
    settings.insert(key, element.enter(owner, ledger)?, ledger);
    Ok(())
}
