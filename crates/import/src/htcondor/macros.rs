//! `$(NAME)`, expanded within a budget.

use indexmap::IndexMap;

use super::arithmetic;
use crate::ledger::Ledger;
use crate::setting::Setting;
use crate::source::Result;
use crate::value::{self, Parsed};

const DEEPEST: usize = 64;
const LONGEST: usize = 1 << 20;
/// Bytes that all expansions together may read.
const BUDGET: usize = 64 << 20;
const BUILT_IN: [(&str, &str); 2] = [("minute", "60"), ("hour", "3600")];
const OF_NEGOTIATOR: &str = "negotiator.";

#[derive(Debug, Default)]
pub(super) struct Macros {
    /// By name in lower case, each with its references to itself already expanded.
    definitions: IndexMap<String, Setting>,
    spent: usize,
}

/// The text before a reference, its name in lower case, its default, and the text after it.
fn next_reference(text: &str) -> Option<(&str, String, &str, &str)> {
    let (before, rest) = text.split_once("$(")?;
    let mut depth = 0;
    let (inner, after) = rest.split_once(|character| {
        depth += i32::from(character == '(') - i32::from(character == ')');
        depth < 0
    })?;
    let (name, default) = inner.split_once(':').unwrap_or((inner, ""));
    Some((before, name.trim().to_lowercase(), default, after))
}

impl Macros {
    pub(super) fn define(&mut self, mut setting: Setting, ledger: &mut Ledger) -> Result<()> {
        let name = setting.name.to_lowercase();
        let (mut value, mut rest, mut extends) = (String::new(), &*setting.value, false);
        while let Some((before, reference, default, after)) = next_reference(rest) {
            if reference == name || Some(&*reference) == name.strip_prefix(OF_NEGOTIATOR) {
                value.extend([
                    before,
                    self.definitions.get(&reference).map_or(default, |it| &it.value),
                ]);
                extends = true;
            } else {
                value += &rest[..rest.len() - after.len()];
            }
            check_length(&value).map_err(|cause| setting.error(cause))?;
            rest = after;
        }
        setting.value = (value + rest).into();
        self.spend(setting.value.len()).map_err(|cause| setting.error(cause))?;
        match self.definitions.insert(name, setting.clone()) {
            Some(earlier) if extends => ledger.implied(&earlier),
            Some(earlier) => ledger.replaced(&earlier, &setting),
            None => {}
        }
        Ok(())
    }

    /// As the negotiator sees it.
    fn find(&self, name: &str) -> Option<&Setting> {
        self.definitions.get(&format!("{OF_NEGOTIATOR}{name}")).or(self.definitions.get(name))
    }

    /// In lower case.
    pub(super) fn names(&self) -> Vec<String> {
        self.definitions.keys().map(|it| it.trim_start_matches(OF_NEGOTIATOR).to_owned()).collect()
    }

    /// None for one that is not defined, or is empty.
    pub(super) fn expanded(&mut self, name: &str, ledger: &mut Ledger) -> Result<Option<Setting>> {
        let name = name.to_lowercase();
        let Some(setting) = self.find(&name).cloned() else { return Ok(None) };
        if let Some(general) = self.definitions.get(&name).filter(|it| it.id != setting.id) {
            ledger.replaced(general, &setting);
        }
        let mut value = String::new();
        self.expand(&setting.value, &mut vec![name], &mut value, ledger)
            .map_err(|it| setting.error(it))?;
        if value.trim().is_empty() && !setting.text().is_empty() {
            ledger.dropped(&setting, "the macros in it are not defined in these files");
        }
        ledger.implied(&setting);
        Ok(Some(Setting { value: value.into(), ..setting }).filter(|it| !it.text().is_empty()))
    }

    pub(super) fn number(
        &mut self,
        name: &str,
        ledger: &mut Ledger,
    ) -> Result<Option<(f64, Setting)>> {
        let Some(setting) = self.expanded(name, ledger)? else { return Ok(None) };
        Ok(Some((setting.parse(|text| arithmetic::evaluate(text, &[]))?, setting)))
    }

    pub(super) fn boolean(
        &mut self,
        name: &str,
        ledger: &mut Ledger,
    ) -> Result<Option<(bool, Setting)>> {
        let Some(setting) = self.expanded(name, ledger)? else { return Ok(None) };
        Ok(Some((setting.parse(truth)?, setting)))
    }

    /// The condition of an `if`.
    pub(super) fn holds(&mut self, condition: &str, ledger: &mut Ledger) -> Parsed<bool> {
        let mut text = String::new();
        self.expand(condition, &mut Vec::new(), &mut text, ledger)?;
        let test = text.trim_start_matches(['!', ' ']).to_lowercase();
        let holds = if let Some(name) = test.strip_prefix("defined") {
            self.find(name.trim()).is_some_and(|it| !it.text().is_empty())
        } else if let Some(comparison) = test.strip_prefix("version") {
            // The files are read as by a version that is newer than any they name.
            comparison.trim().starts_with(['>', '!'])
        } else {
            !test.trim().is_empty() && truth(test.trim())?
        };
        Ok(holds != text.trim_start().starts_with('!'))
    }

    fn spend(&mut self, bytes: usize) -> Parsed<()> {
        self.spent += bytes;
        if self.spent > BUDGET {
            return Err(format!("the macros expand to more than {}MiB in all", BUDGET >> 20));
        }
        Ok(())
    }

    /// `open` has the macros that are being expanded, the outermost first.
    fn expand(
        &mut self,
        mut text: &str,
        open: &mut Vec<String>,
        into: &mut String,
        ledger: &mut Ledger,
    ) -> Parsed<()> {
        // Even a macro that expands to nothing takes time.
        self.spend(text.len() + 256)?;
        while let Some((before, name, default, after)) = next_reference(text) {
            if open.contains(&name) {
                let names = format!("{} -> {name}", open.join(" -> ")).to_uppercase();
                return Err(format!("these macros form a loop: {names}"));
            }
            if open.len() == DEEPEST {
                return Err(format!("macros are nested more than {DEEPEST} deep"));
            }
            let defined = self.find(&name).inspect(|it| ledger.implied(it)).map(|it| &*it.value);
            let built_in = BUILT_IN.iter().find(|it| it.0 == name).map(|it| it.1);
            let value = defined.or(built_in).unwrap_or(default).to_owned();
            into.push_str(before);
            open.push(name);
            self.expand(&value, open, into, ledger)?;
            open.pop();
            text = after;
        }
        into.push_str(text);
        check_length(into)
    }
}

fn truth(text: &str) -> Parsed<bool> {
    arithmetic::evaluate(text, &[]).map(|number| number != 0.0).or_else(|_| value::boolean(text))
}

fn check_length(value: &str) -> Parsed<()> {
    if value.len() > LONGEST {
        return Err(format!("this expands to more than {}MiB", LONGEST >> 20));
    }
    Ok(())
}
