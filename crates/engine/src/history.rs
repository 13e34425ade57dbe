//! Decayed usage, measured against equally decayed capacity.

use std::time::Duration;

use crate::resources::{Fluid, Resources};
use crate::time::Time;

/// Overuse divides a weight by at most this, so that nobody is shut out by their past.
const GREATEST_PENALTY: f64 = 4.0;

/// An exponentially weighted average of a quantity that changes in steps. It is exact however
/// the time is cut, provided that it is advanced before each change.
#[derive(Clone, Debug, Default)]
pub(crate) struct Meter {
    pub(crate) average: Fluid,
    pub(crate) at: Time,
}

impl Meter {
    pub(crate) fn advance(&mut self, now: Time, level: &Resources, half_life: Option<Duration>) {
        if now > self.at {
            self.average = self.reading(now, level, half_life);
            self.at = now;
        }
    }

    pub(crate) fn reading(
        &self,
        now: Time,
        level: &Resources,
        half_life: Option<Duration>,
    ) -> Fluid {
        match half_life {
            Some(half_life) => {
                self.average.towards(&level.fluid(), faded(now - self.at, half_life))
            }
            None => Fluid::default(),
        }
    }
}

/// The part of the past that is forgotten in `elapsed`.
pub(crate) fn faded(elapsed: Duration, half_life: Duration) -> f64 {
    // `1 - 2^-x` would lose the digits of a short step against a long half-life.
    -(-elapsed.div_duration_f64(half_life) * std::f64::consts::LN_2).exp_m1()
}

/// What divides the weight of a member with this usage. Use within the entitlement is free.
pub(crate) fn penalty(usage: f64, entitlement: f64) -> f64 {
    let overuse = usage / entitlement;
    // Usage at the entitlement comes out a rounding error above it as often as not.
    if overuse > 1.0 + 1e-6 { overuse.min(GREATEST_PENALTY) } else { 1.0 }
}

/// How often usage is read anew for the order: every five minutes for a half-life of a day.
pub(crate) fn refresh_period(half_life: Option<Duration>) -> Duration {
    let longest = Duration::from_secs(5 * 60);
    half_life.map_or(longest, |half_life| (half_life / 288).clamp(Duration::from_secs(1), longest))
}
