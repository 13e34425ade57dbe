//! Past usage, from the files that Maui writes for each window.

use apportion_notation::quantity;
use indexmap::IndexMap;
use itertools::Itertools;

use crate::draft::Draft;
use crate::ledger::Ledger;
use crate::setting::Setting;
use crate::source::{Result, Source, without_comment};
use crate::value::fits;

/// Maui's spellings, and our word.
const KINDS: [(&str, &str); 5] = [
    ("user", "user"),
    ("group", "group"),
    ("acct account", "queue"),
    ("class", "class"),
    ("qos", "qos"),
];
const TOTALS: &str = "sched total";

#[derive(Clone, Copy, Debug)]
pub(super) struct Fading {
    /// In seconds.
    pub(super) length: f64,
    pub(super) count: f64,
    pub(super) decay: f64,
}

/// Faded usage in CPUs by kind and name, each with the first line that has some.
pub(super) type Used = IndexMap<(&'static str, String), (f64, Setting)>;

fn kind(word: &str) -> Option<&'static str> {
    KINDS.iter().find(|it| fits(it.0, word)).map(|it| it.1)
}

pub(crate) fn is_line(line: &str) -> bool {
    let words = line.split_whitespace().take(4).collect_vec();
    match words[..] {
        [word, _, value] | [word, value] => {
            (kind(word).is_some() || fits(TOTALS, word)) && value.parse::<f64>().is_ok()
        }
        _ => false,
    }
}

/// From a first line such as `# FS Data File (Duration: 43200 seconds)`.
pub(super) fn stated_length(source: &Source) -> Option<f64> {
    let (_, rest) = source.lines().next()?.1.split_once("Duration:")?;
    quantity::number(rest.split_whitespace().next()?).ok().filter(|&seconds| seconds > 0.0)
}

/// The latest of the files is taken for the present window.
pub(super) fn read(sources: &[&Source], fading: Fading, ledger: &mut Ledger) -> Result<Used> {
    let start = |source: &Source| match source.name.rsplit_once("FS.").map(|it| it.1.parse::<u64>())
    {
        Some(Ok(start)) => Ok(start),
        _ if sources.len() == 1 => Ok(0),
        _ => Err(source
            .place(1)
            .error("only its name, FS.SECONDS, says when a window starts: keep that name")),
    };
    let starts: Vec<_> = sources.iter().map(|it| start(it)).try_collect()?;
    let latest = starts.iter().copied().max().unwrap_or(0);
    let weights = (0..(fading.count as i32).min(1000)).map(|age| fading.decay.powi(age));
    let seconds = weights.sum::<f64>() * fading.length;
    let mut used = Used::new();
    for (position, (source, start)) in sources.iter().zip(&starts).enumerate() {
        if starts[..position].contains(start) {
            return Err(source.place(1).error("this window is given twice"));
        }
        if let Some(length) = stated_length(source).filter(|&length| length != fading.length) {
            let cause = format!(
                "this window lasts {length} seconds, but the others last {}",
                fading.length
            );
            return Err(source.place(1).error(cause));
        }
        let age = ((latest - start) as f64 / fading.length).round();
        if age >= fading.count {
            let window = ledger.enter(&source.place(1), "window", "")?;
            ledger.dropped(&window, "it is older than FSDEPTH reaches");
            continue;
        }
        for (place, line) in source.lines() {
            let (kind, name, value) = match without_comment(line).split_whitespace().collect_vec()[..]
            {
                [] => continue,
                [word, ..] if fits(TOTALS, word) => continue,
                [word, name, value] => (kind(word), name, value),
                _ => (None, "", ""),
            };
            let kind = kind.ok_or_else(|| {
                place.error("this should be KIND NAME USAGE, such as `user bob 3600`")
            })?;
            let setting = ledger.enter(&place, &format!("{kind} {name} usage"), value)?;
            if fits("DEFAULT [NONE] [ALL] NONE ALL", name) && !name.contains(char::is_lowercase) {
                ledger.implied(&setting);
                continue;
            }
            ledger.carried(setting.id);
            let cpus = setting.number()? * fading.decay.powf(age) / seconds;
            let key = (kind, setting.check_name(name)?.to_owned());
            used.entry(key).or_insert((0.0, setting)).0 += cpus;
        }
    }
    Ok(used)
}

/// A user's usage counts for the queue that it is in, and the files do not say who used which
/// account. Priorities see only the sums, so users fill the accounts in turn, which keeps both.
pub(super) fn write(used: &Used, draft: &mut Draft) {
    let of_kind = |kind| {
        used.iter().filter(move |it| it.0.0 == kind).map(|((_, name), (cpus, _))| (name, *cpus))
    };
    let (mut accounts, mut parts) = (of_kind("queue").collect_vec(), Vec::new());
    for (user, mut left) in of_kind("user") {
        while left > 0.0
            && let Some((account, room)) = accounts.pop()
        {
            parts.push((account.as_str(), user, left.min(room)));
            accounts.extend((room > left).then_some((account, room - left)));
            left -= room;
        }
        parts.push(("", user, left.max(0.0)));
    }
    accounts.into_iter().for_each(|(account, cpus)| draft.usage.add("queue", account, cpus));
    parts.into_iter().for_each(|(account, user, cpus)| draft.usage.add_user(account, user, cpus));
    for kind in ["group", "class", "qos"] {
        of_kind(kind).for_each(|(name, cpus)| draft.usage.add(kind, name, cpus));
    }
}
