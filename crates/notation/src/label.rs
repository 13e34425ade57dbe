//! Node labels, and constraints on them.

use apportion_engine::{Constraint, LabelTest};

use crate::name;

const MOST_TESTS: usize = 64;

/// A word, or `key=value`.
pub fn label(text: &str) -> Result<String, String> {
    name::check("label", text)?;
    match text.chars().find(|&it| !it.is_ascii_alphanumeric() && !"_-.=".contains(it)) {
        Some(bad) => Err(format!("the label {text:?} may not contain {bad:?}")),
        None => Ok(text.to_owned()),
    }
}

/// Such as `ssd,a100|h100,!old`: a comma or `&` is "and", `|` is "or", and `!` is "not".
pub fn constraint(text: &str) -> Result<Constraint, String> {
    if text.split([',', '&', '|']).count() > MOST_TESTS {
        return Err(format!("a constraint may name at most {MOST_TESTS} labels"));
    }
    let test = |text: &str| {
        let (present, name) =
            text.trim().strip_prefix('!').map_or((true, text), |name| (false, name));
        let label = label(name.trim())
            .map_err(|it| format!("{it}; write, for example, ssd,a100|h100,!old"))?;
        Ok(LabelTest { label, present })
    };
    let clauses = text.split([',', '&']).filter(|_| !text.trim().is_empty());
    clauses
        .map(|clause| clause.split('|').map(test).collect())
        .collect::<Result<_, _>>()
        .map(Constraint)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_constraint_reads_back_as_it_is_shown() {
        let read = constraint(" ssd & rack=1 | rack=2, ! old").unwrap();
        assert_eq!(read.to_string(), "ssd,rack=1|rack=2,!old");
        assert_eq!(constraint(&read.to_string()), Ok(read));
        assert!(constraint("").unwrap().is_empty());
        for bad in ["a,,b", "a|", "!", "(a|b)", "a b", "a:b"] {
            assert!(constraint(bad).is_err(), "{bad}");
        }
    }
}
