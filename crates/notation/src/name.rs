//! What the names of queues, users, apps and resources may be, and near misses among names.

use apportion_engine::names;

const LONGEST_NAME: usize = 128;
const DEEPEST_QUEUE: usize = 32;

/// Checks a name that becomes one step of a path in the share tree. `what` is for the error.
pub fn check(what: &str, name: &str) -> Result<(), String> {
    if name.is_empty() {
        Err(format!("the {what} is empty"))
    } else if name.len() > LONGEST_NAME {
        Err(format!("the {what} is longer than {LONGEST_NAME} bytes"))
    } else if name.trim() != name {
        Err(format!("the {what} {name:?} starts or ends with a space"))
    } else if let Some(bad) =
        name.chars().find(|&it| it == '/' || it == '\u{fffd}' || !is_printable(it))
    {
        Err(format!("the {what} {name:?} may not contain {bad:?}"))
    } else {
        Ok(())
    }
}

/// Checks a queue's path, such as `physics/hep`.
pub fn check_queue(path: &str) -> Result<(), String> {
    if path.split('/').count() > DEEPEST_QUEUE {
        return Err(format!("queues may be nested at most {DEEPEST_QUEUE} deep"));
    }
    path.split('/').try_for_each(|name| check("queue name", name))
}

/// Checks the name of a resource. Any name may be a site's own, except a slip of a built-in one,
/// which would otherwise limit nothing without a word.
pub fn check_resource(name: &str) -> Result<(), String> {
    check("resource name", name)?;
    if !name.is_ascii() {
        return Err(format!("the resource name {name:?} may have only ASCII characters"));
    }
    let built_in = [names::CPU, names::MEMORY, names::GPU];
    let meant = match name.to_lowercase().as_str() {
        _ if built_in.contains(&names::whole_of(name)) => None,
        "tpu" | "npu" | "dpu" | "ipu" | "xpu" => None,
        "core" | "cores" | "vcores" | "vcpu" | "vcpus" => Some(names::CPU),
        "mem" | "ram" => Some(names::MEMORY),
        lower => nearest(lower, built_in),
    };
    meant.map_or(Ok(()), |meant| Err(format!("unknown resource `{name}`: did you mean `{meant}`?")))
}

/// Checks the name of a resource that a node declares, beyond the built-in ones.
pub fn check_custom_resource(name: &str) -> Result<(), String> {
    if [names::CPU, names::MEMORY, names::GPU].contains(&name) || names::is_facet(name) {
        return Err(format!("`{name}` is built in, and has a setting of its own"));
    }
    check_resource(name)
}

/// The known word that `word` is most likely a slip of.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase().replace('-', "_");
    let distances =
        known.into_iter().map(|it| (strsim::osa_distance(&word, &it.to_lowercase()), it));
    let close = distances.filter(|&(distance, it)| {
        let abbreviated = word.len() > 3 && it.starts_with(&word);
        distance <= (it.len() / 3).max(1) || abbreviated || (it, &*word) == ("max", "maximum")
    });
    close.min_by_key(|&(distance, _)| distance).map(|(_, it)| it)
}

/// False for what would move a terminal's cursor or reorder its text.
pub fn is_printable(character: char) -> bool {
    !character.is_control()
        && !matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Text that is safe to print on one line, with anything else escaped.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if is_printable(character) {
            shown.push(character);
        } else {
            shown.extend(character.escape_default());
        }
    }
    shown
}
