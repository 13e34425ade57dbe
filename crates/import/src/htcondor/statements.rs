//! The syntax of a configuration file. Nothing that a file names is opened or run.

use super::macros::Macros;
use crate::ledger::Ledger;
use crate::source::{Place, Result, Source};
use crate::value::{fits, shortened};

const DEEPEST: usize = 64;

/// An `if` that has not yet ended.
struct Branch {
    place: Place,
    is_active: bool,
    /// No later branch of it can be taken.
    is_settled: bool,
}

pub(super) fn read(source: &Source, macros: &mut Macros, ledger: &mut Ledger) -> Result<()> {
    let statements =
        source.statements(|line| Some(line).filter(|it| !it.trim_start().starts_with('#')));
    let mut statements = statements.into_iter();
    let mut branches: Vec<Branch> = Vec::new();
    while let Some((place, text)) = statements.next() {
        let is_in_name = |it: char| it.is_alphanumeric() || "_.-+".contains(it);
        let (name, rest) = text.split_at(text.find(|it| !is_in_name(it)).unwrap_or(text.len()));
        let (rest, is_active) = (rest.trim(), branches.last().is_none_or(|it| it.is_active));
        let value = if let Some(tag) = rest.strip_prefix("@=") {
            let (end, mut lines) = (format!("@{}", tag.trim()), Vec::new());
            loop {
                match statements
                    .next()
                    .ok_or_else(|| place.error(format!("`{end}` never comes")))?
                {
                    (_, line) if line == end => break lines.join("\n"),
                    (_, line) => lines.push(line),
                }
            }
        } else if let Some(value) = rest.strip_prefix('=').filter(|_| !name.is_empty()) {
            value.trim().to_owned()
        } else if fits("if elif else endif", name) {
            branch(&place, name, rest, &mut branches, macros, ledger)?;
            continue;
        } else {
            if is_active && !text.starts_with('[') {
                directive(&place, name, rest, ledger)?;
            }
            continue;
        };
        let setting = ledger.enter(&place, name, &value)?;
        if !is_active {
            ledger.dropped(&setting, "it is in a branch of an `if` that is not taken");
            continue;
        }
        if fits("LOCAL_CONFIG_FILE LOCAL_CONFIG_DIR", name) && !value.is_empty() {
            ledger.dropped(&setting, why_not_included(value.ends_with('|')));
        }
        macros.define(setting, ledger)?;
    }
    branches.pop().map_or(Ok(()), |open| Err(open.place.error("this `if` has no `endif`")))
}

fn branch(
    place: &Place,
    word: &str,
    condition: &str,
    branches: &mut Vec<Branch>,
    macros: &mut Macros,
    ledger: &mut Ledger,
) -> Result<()> {
    let (start, is_settled) = if fits("if", word) {
        (place.clone(), branches.last().is_some_and(|outer| !outer.is_active))
    } else {
        let open =
            branches.pop().ok_or_else(|| place.error(format!("this `{word}` has no `if`")))?;
        (open.place, open.is_settled)
    };
    if branches.len() == DEEPEST {
        return Err(place.error(format!("conditions are nested more than {DEEPEST} deep")));
    }
    if !fits("endif", word) {
        let is_active = !is_settled
            && (fits("else", word)
                || macros.holds(condition, ledger).map_err(|it| place.error(it))?);
        branches.push(Branch { place: start, is_active, is_settled: is_settled || is_active });
    }
    Ok(())
}

fn directive(place: &Place, word: &str, rest: &str, ledger: &mut Ledger) -> Result<()> {
    let parts = rest.split_once(':').filter(|_| fits("include use warning error", word));
    let Some((options, argument)) = parts else {
        let text = format!("{word} {rest}");
        return Err(place.error(format!("`{}` should be NAME = VALUE", shortened(text.trim(), 60))));
    };
    let setting = ledger.enter(place, format!("{word} {options}").trim(), argument)?;
    if fits("error", word) {
        return Err(setting.error(setting.text()));
    } else if fits("include", word) {
        ledger
            .dropped(&setting, why_not_included(fits("*command*", options) || rest.ends_with('|')));
    } else if fits("use", word) && !fits("role security", options.trim()) {
        ledger.dropped(
            &setting,
            "templates are not expanded; `condor_config_val -dump` prints what they set",
        );
    } else {
        ledger.unrelated(&setting);
    }
    Ok(())
}

fn why_not_included(is_command: bool) -> &'static str {
    match is_command {
        true => "the command was not run: save what it prints, and import that file too",
        false => "other files are not opened: name them in the command too, in HTCondor's order",
    }
}
