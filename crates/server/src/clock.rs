//! The time of day, made never to jump.

use std::time::{Duration, SystemTime};

use apportion_engine::Time;
use rustix::time::{ClockId, clock_gettime};

/// Reads the wall clock once, and counts on from there. It stands still between ticks, so that all
/// of one batch happens at one instant, and a node that joins is not idle until its cycle.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    start: Time,
    uptime_at_start: Duration,
    elapsed: Duration,
}

/// Unlike `Instant`, this goes on while the machine sleeps.
fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

impl Clock {
    pub(crate) fn new() -> Self {
        let start = Time::ZERO + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { start, uptime_at_start: uptime(), elapsed: Duration::ZERO }
    }

    /// For a wall clock that has been set back since `earliest` was stored.
    pub(crate) fn not_before(self, earliest: Time) -> Self {
        Self { start: self.start.max(earliest), ..self }
    }

    pub(crate) fn tick(&mut self) {
        self.elapsed = uptime() - self.uptime_at_start;
    }

    pub(crate) fn now(self) -> Time {
        self.start + self.elapsed
    }
}
