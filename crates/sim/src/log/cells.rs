//! Times and amounts as logs write them. Each reader is also given its column's name.

use std::time::Duration;

use apportion_notation::quantity;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use super::sheet::Names;

pub(super) const CPUS: Names =
    &["cpus", "cpu", "ncpus", "cores", "processors", "millicpus", "cpumilli"];
pub(super) const MEMORY: Names = &["memory", "mem", "memorymib", "memorygib"];
pub(super) const GPUS: Names = &["gpus", "gpu", "numgpu"];

/// About 300 years, which leaves room for seconds since 1970 and none for milliseconds.
const MOST_SECONDS: f64 = 1e10;

pub(super) fn seconds(seconds: f64) -> Result<Duration, String> {
    match seconds {
        ..=MOST_SECONDS => Ok(Duration::from_millis((seconds * 1000.0).round() as u64)),
        _ => Err(format!("{seconds} seconds is more than 300 years")),
    }
}

/// Seconds from any origin, or an ISO 8601 date and time. With no offset it is taken as UTC.
pub(super) fn instant(text: &str, _: &str) -> Result<Duration, String> {
    if let Some(number) = Some(text.trim_end_matches('s')).filter(|it| it.parse::<f64>().is_ok()) {
        return seconds(quantity::number(number)?);
    }
    // Only a date that starts with its year gets through, so slashes are as clear as dashes.
    let dashed = text.replace('/', "-");
    let civil = |_| TimeZone::UTC.to_timestamp(dashed.parse::<DateTime>()?);
    let since = dashed.parse::<Timestamp>().or_else(civil).map(|it| it.as_duration().try_into());
    since.ok().and_then(Result::ok).ok_or_else(|| {
        format!("{text:?} is not a time: write seconds, or a date such as 2030-03-01 08:00:00")
    })
}

/// Seconds, `[DAYS-]HH:MM:SS`, or such as `1h30m`.
pub(super) fn span(text: &str, _: &str) -> Result<Duration, String> {
    if !text.contains(':') {
        return match text.ends_with(char::is_alphabetic) {
            true => quantity::duration(text),
            false => seconds(quantity::number(text)?),
        };
    }
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let parts: Vec<_> = clock.split(':').chain([days]).map(quantity::number).collect();
    match parts[..] {
        [Ok(hours), Ok(minutes), Ok(rest), Ok(days)] => {
            seconds(((days * 24.0 + hours) * 60.0 + minutes) * 60.0 + rest)
        }
        _ => Err(format!("{text:?} is ambiguous: write seconds, or hours:minutes:seconds")),
    }
}

pub(super) fn millicpus(text: &str, column: &str) -> Result<u64, String> {
    if column.contains("milli") { quantity::count(text) } else { quantity::millicpus(text) }
}

pub(super) fn bytes(text: &str, column: &str) -> Result<u64, String> {
    quantity::bytes(&format!("{text}{}", column.strip_prefix("memory").unwrap_or("")))
}

pub(super) fn count(text: &str, _: &str) -> Result<u64, String> {
    quantity::count(text)
}
