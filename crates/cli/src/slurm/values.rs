//! Slurm's ways of writing times, sizes, indexes and signals.

use apportion_api::{Array, Audience, Warning};
use apportion_front::{time, values};
use itertools::Itertools;
use jiff::civil::Time;
use jiff::{Timestamp, ToSpan};

pub(super) const MEBIBYTE: u64 = 1 << 20;
const MINUTE_MS: u64 = 60_000;

/// In milliseconds, rounded up to a minute; 0 for no limit.
pub(super) fn time_limit(text: &str) -> Option<u64> {
    if ["unlimited", "infinite", "-1"].contains(&&*text.to_lowercase()) {
        return Some(0);
    }
    Some(apportion_notation::slurm::seconds(text)?.div_ceil(60) * MINUTE_MS)
}

/// In bytes. With no unit it is mebibytes, and every unit is binary.
pub(super) fn size(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = match unit.to_uppercase().trim_end_matches("IB").trim_end_matches('B') {
        "K" => 1,
        "" if unit.is_empty() => 2,
        "M" => 2,
        "G" => 3,
        "T" => 4,
        _ => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(1 << (10 * power))?.checked_next_multiple_of(MEBIBYTE)
}

pub(super) fn show_size(bytes: u64) -> String {
    let (unit, letter) = [(1 << 40, 'T'), (1 << 30, 'G')]
        .into_iter()
        .find(|it| bytes >= it.0 && bytes.is_multiple_of(it.0 / 2))
        .unwrap_or((MEBIBYTE, 'M'));
    match bytes.is_multiple_of(unit) || unit == MEBIBYTE {
        true => format!("{}{letter}", bytes / unit),
        false => format!("{:.2}{letter}", bytes as f64 / unit as f64),
    }
}

/// Such as `1:02:00`, or when it `is_full`, `01:02:00`.
pub(super) fn show_length(seconds: f64, is_full: bool) -> String {
    let seconds = seconds as u64;
    match [seconds / 86_400, seconds / 3600 % 24, seconds / 60 % 60, seconds % 60] {
        [0, hours, minutes, seconds] if is_full => format!("{hours:02}:{minutes:02}:{seconds:02}"),
        [0, 0, minutes, seconds] => format!("{minutes}:{seconds:02}"),
        [0, hours, minutes, seconds] => format!("{hours}:{minutes:02}:{seconds:02}"),
        [days, hours, minutes, seconds] => format!("{days}-{hours:02}:{minutes:02}:{seconds:02}"),
    }
}

pub(super) fn show_time(seconds: f64) -> String {
    time::show(seconds).replace(' ', "T")
}

/// The line that a long listing starts with.
pub(super) fn show_now() -> String {
    Timestamp::now()
        .to_zoned_datetime(jiff::tz::TimeZone::system())
        .strftime("%a %b %d %T %Y")
        .to_string()
}

/// In milliseconds since 1970. A bare time of day is today's, or if it `must_follow` and is past, tomorrow's.
pub(super) fn moment(text: &str, must_follow: bool) -> Option<u64> {
    let (now, text) = ((time::now() * 1000.0) as u64, text.to_lowercase());
    if let Some(offset) = text.strip_prefix("now") {
        let (number, unit) =
            offset.split_at(offset.find(char::is_alphabetic).unwrap_or(offset.len()));
        let units = [
            ("seconds", 1),
            ("minutes", 60),
            ("hours", 3600),
            ("days", 86_400),
            ("weeks", 604_800),
        ];
        let seconds = units.iter().find(|it| it.0.starts_with(unit))?.1;
        let count = if offset.is_empty() { 0 } else { number.parse::<i32>().ok()? };
        return now.checked_add_signed(i64::from(count) * seconds * 1000);
    }
    let today = Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::system()).date();
    let at = |days: i64, time: Time| {
        time::read(&(today + days.days()).to_datetime(time).to_string()).ok()
    };
    let clock = match &*text {
        "today" => return at(0, Time::MIN),
        "tomorrow" => return at(1, Time::MIN),
        "midnight" => "00:00",
        "noon" => "12:00",
        _ if text.contains('-') => return time::read(&text.to_uppercase()).ok(),
        other => other,
    };
    let clock = format!("{}{clock}", if clock.find(':')? == 1 { "0" } else { "" }).parse().ok()?;
    at(0, clock).filter(|&it| !must_follow || it >= now).or_else(|| at(1, clock))
}

/// They may be in any order.
pub(super) fn array(text: &str) -> Option<Array> {
    let (list, throttle) = text.split_at(text.find('%').unwrap_or(text.len()));
    let first = |item: &&str| item.split(['-', ':']).next().and_then(|it| it.parse::<u32>().ok());
    let list = list.trim_matches(['[', ']']).split(',').sorted_by_key(first).dedup().join(",");
    values::array(&format!("{list}{}", if throttle == "%0" { "" } else { throttle })).ok()
}

/// Such as `USR1@90`, which goes to the steps, or `B:USR1`, which goes to the script.
pub(super) fn warning(text: &str) -> Option<Warning> {
    let (prefix, rest) = text.split_once(':').unwrap_or(("", text));
    prefix.chars().all(|it| "BRbr".contains(it)).then_some(())?;
    let audience = if prefix.contains(['B', 'b']) { Audience::Script } else { Audience::Steps };
    Some(Warning { audience, ..values::warning(rest).ok()? })
}

/// `NAME`, `NAME:COUNT`, `NAME:TYPE` or `NAME:TYPE:COUNT`.
pub(super) fn counted(text: &str) -> Option<(&str, Option<&str>, u64)> {
    match text.split([':', '=']).collect_vec()[..] {
        [name] => Some((name, None, 1)),
        [name, last] => {
            Some(last.parse::<u32>().map_or((name, Some(last), 1), |it| (name, None, it.into())))
        }
        [name, kind, count] => Some((name, Some(kind), count.parse::<u32>().ok()?.into())),
        _ => None,
    }
}

/// Fills in a file name's pattern. What `value` does not know stays, and so does `%%` unless `is_last`.
pub(super) fn fill(pattern: &str, is_last: bool, value: impl Fn(char) -> Option<String>) -> String {
    let (mut name, mut rest) = (String::new(), pattern);
    while let Some((before, after)) = rest.split_once('%') {
        let (digits, field) =
            after.split_at(after.find(|it: char| !it.is_ascii_digit()).unwrap_or(after.len()));
        let letter = field.chars().next();
        name += before;
        match letter.and_then(&value) {
            Some(text) if text.parse::<u64>().is_ok() => {
                name += &format!("{text:0>width$}", width = digits.parse().unwrap_or(0).min(10))
            }
            Some(text) => name += &if is_last { text } else { text.replace('%', "%%") },
            None if is_last && letter == Some('%') => name.push('%'),
            None => name.extend(['%'].into_iter().chain(digits.chars()).chain(letter)),
        }
        rest = &field[letter.map_or(0, char::len_utf8)..];
    }
    name + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_no_time_size_or_moment_is_refused() {
        assert_eq!(["", "1:2:3:4", "1-", "-5", "1h", "99999999999"].map(time_limit), [None; 6]);
        assert_eq!(["", "G", "1.5G", "1B", "-1", "99999999999T"].map(size), [None; 6]);
        assert_eq!(
            ["", "now+", "now+1fortnight", "25:00", "2030-13-01"].map(|it| moment(it, true)),
            [None; 5]
        );
        let now = (time::now() * 1000.0) as u64;
        assert_eq!(moment("now+2hours", true).map(|it| (it - now) / 3_600_000), Some(2));
        assert!(
            moment("0:00", false) <= Some(now) && moment("0:00", true) == moment("tomorrow", true)
        );
    }
}
