//! The server's days, by which work is totalled. A day is written as 20300301.

use std::ops::Range;

use jiff::Timestamp;
use jiff::tz::TimeZone;

/// Remembers the last day that it was asked about, which is nearly always the next one too.
#[derive(Clone, Debug)]
pub(crate) struct Calendar {
    zone: TimeZone,
    last: (u32, Range<u64>),
}

impl Calendar {
    pub(crate) fn new(zone: TimeZone) -> Self {
        Self { zone, last: (0, 0..0) }
    }

    pub(crate) fn day_of(&mut self, millis: u64) -> u32 {
        if !self.last.1.contains(&millis) {
            self.last = self.look_up(millis).expect("the year is before 9999");
        }
        self.last.0
    }

    fn look_up(&self, millis: u64) -> Result<(u32, Range<u64>), jiff::Error> {
        let time = Timestamp::from_millisecond(millis as i64)?.to_zoned_datetime(self.zone.clone());
        let date = time.date();
        let [start, end] = [time.start_of_day()?, time.tomorrow()?.start_of_day()?]
            .map(|it| it.timestamp().as_millisecond().max(0) as u64);
        let day = date.year() as u32 * 10_000 + date.month() as u32 * 100 + date.day() as u32;
        Ok((day, start..end.max(millis + 1)))
    }

    /// The days from one time to another, each with its seconds, which are negative going back.
    pub(crate) fn split(&mut self, from: u64, to: u64) -> Vec<(u32, f64)> {
        let (mut start, end, sign) =
            (from.min(to), from.max(to), if to < from { -1.0 } else { 1.0 });
        let mut days = Vec::new();
        while start < end {
            let day = self.day_of(start);
            let until = end.min(self.last.1.end);
            days.push((day, sign * (until - start) as f64 / 1000.0));
            start = until;
        }
        days
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_is_split_at_local_midnights_of_days_of_any_length() {
        let mut calendar = Calendar::new(TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap());
        let millis = |text: &str| text.parse::<Timestamp>().unwrap().as_millisecond() as u64;
        let (from, to) = (millis("2030-03-30T23:00+01:00"), millis("2030-04-01T02:00+02:00"));
        let hours = [(20300330, 1.0), (20300331, 23.0), (20300401, 2.0)];
        assert_eq!(calendar.split(from, to), hours.map(|(day, it)| (day, it * 3600.0)));
        assert_eq!(calendar.split(to, from), hours.map(|(day, it)| (day, it * -3600.0)));
        assert_eq!(calendar.split(to, to), []);
    }
}
