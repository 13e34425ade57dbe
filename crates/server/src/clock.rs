//! The time of day, made never to jump.

use std::time::{Duration, SystemTime};

use apportion_engine::Time;
use rustix::time::{ClockId, clock_gettime};

/// Reads the wall clock once, and counts on from there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    start: Time,
    uptime_at_start: Duration,
}

/// Unlike `Instant`, this goes on while the machine sleeps.
fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

impl Clock {
    pub(crate) fn new() -> Self {
        let start = Time::ZERO + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { start, uptime_at_start: uptime() }
    }

    /// For a wall clock that has been set back since `earliest` was stored.
    pub(crate) fn not_before(self, earliest: Time) -> Self {
        Self { start: self.start.max(earliest), ..self }
    }

    pub(crate) fn now(self) -> Time {
        self.start + (uptime() - self.uptime_at_start)
    }
}
