//! Times of day, in the local zone.

use std::time::{Duration, SystemTime};

use apportion_notation::quantity::show_duration;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

/// Seconds since 1970.
pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// Such as `2030-03-01 08:00:00`.
pub fn show(seconds: f64) -> String {
    match Timestamp::from_second(seconds as i64) {
        Ok(time) => time.to_zoned_datetime(TimeZone::system()).strftime("%F %T").to_string(),
        Err(_) => "the far future".to_owned(),
    }
}

/// `2027-03-01 08:00` here, or the same with an offset. Returns milliseconds since 1970.
pub fn read(text: &str) -> Result<u64, String> {
    let local = || {
        Ok::<_, jiff::Error>(
            text.parse::<DateTime>()?.to_zoned_datetime(TimeZone::system())?.timestamp(),
        )
    };
    let time = text.parse::<Timestamp>().or_else(|_| local());
    let millis = time.ok().and_then(|time| u64::try_from(time.as_millisecond()).ok());
    millis
        .ok_or_else(|| format!("{text:?} is not a time: write, for example, \"2030-03-01 08:00\""))
}

/// So many seconds, such as `2m30s`.
pub fn length(seconds: f64) -> String {
    show_duration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

/// From `start` to `end`, or to now.
pub fn elapsed(start: f64, end: Option<f64>) -> String {
    length(end.unwrap_or_else(now) - start)
}
