//! A share of time, which may be saved up only so far.

use std::time::{Duration, Instant};

/// Lets work go on for one part in so many of the time.
#[derive(Clone, Debug)]
pub struct Ration {
    one_in: u32,
    burst: Duration,
    /// When all that has been spent will have been earned.
    paid_until: Instant,
}

impl Ration {
    /// So much work may be done at once after a rest.
    pub fn new(one_in: u32, burst: Duration) -> Self {
        Self { one_in, burst, paid_until: Instant::now() }
    }

    /// How long to wait before doing more.
    pub fn delay(&self) -> Duration {
        self.paid_until.saturating_duration_since(Instant::now() + self.burst * self.one_in)
    }

    /// Counts work that was done.
    pub fn spend(&mut self, work: Duration) {
        self.paid_until = self.paid_until.max(Instant::now()) + work * self.one_in;
    }
}
