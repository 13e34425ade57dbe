//! Faded usage, measured against equally faded capacity.

use std::time::Duration;

use crate::resources::{Fluid, Resources};
use crate::time::Time;

/// Overuse divides a weight by at most this, so that nobody is shut out by their past.
const GREATEST_PENALTY: f64 = 4.0;

/// How past usage fades.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Fading {
    /// No history is kept.
    #[default]
    Off,
    /// Smoothly, by half in this time.
    HalfLife(Duration),
    /// In steps.
    Windows(Windows),
}

/// Periods of equal length, the first of which began at the epoch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Windows {
    /// The length of one.
    pub length: Duration,
    /// How many count, the present one included.
    pub count: u32,
    /// What each counts for against the one after it.
    pub decay: f64,
}

impl Windows {
    /// The number of the window at `time`, and the seconds of it that have passed. A boundary
    /// belongs to the window that it ends, so that some have always passed.
    fn locate(self, time: Time) -> (i64, f64) {
        let (last, length) = (time.millis() as i64 - 1, self.length.as_millis().max(1) as i64);
        (last.div_euclid(length), (last.rem_euclid(length) + 1) as f64 / 1000.0)
    }
}

impl Fading {
    /// How often usage is read anew for the order: every five minutes for a half-life of a day.
    pub(crate) fn refresh_period(self) -> Duration {
        let longest = Duration::from_mins(5);
        let period = match self {
            Self::Off => longest,
            Self::HalfLife(half_life) => half_life / 288,
            Self::Windows(windows) => windows.length / 144,
        };
        period.clamp(Duration::from_secs(1), longest)
    }
}

/// A weighted average of a quantity that changes in steps. It is exact however the time is cut,
/// provided that it is advanced before each change.
#[derive(Clone, Debug, Default)]
pub(crate) struct Meter {
    /// Under a half-life, the average. Under windows, the present one's amounts times seconds.
    pub(crate) latest: Fluid,
    /// The earlier windows, newest first.
    pub(crate) earlier: Vec<Fluid>,
    pub(crate) at: Time,
}

impl Meter {
    /// As if `level` had held since long before `now`.
    pub(crate) fn steady(now: Time, level: &Fluid, fading: Fading) -> Self {
        let (latest, earlier) = match fading {
            Fading::Off => Default::default(),
            Fading::HalfLife(_) => (level.clone(), Vec::new()),
            Fading::Windows(windows) => {
                let whole = level.scaled(windows.length.as_secs_f64());
                (level.scaled(windows.locate(now).1), vec![whole; windows.count as usize - 1])
            }
        };
        Self { latest, earlier, at: now }
    }

    pub(crate) fn advance(&mut self, now: Time, level: &Resources, fading: Fading) {
        if now <= self.at {
            return;
        }
        match fading {
            Fading::Windows(windows) => self.fill_windows(now, &level.fluid(), windows),
            _ => self.latest = self.reading(now, level, fading),
        }
        self.at = now;
    }

    fn fill_windows(&mut self, now: Time, level: &Fluid, windows: Windows) {
        let ((first, begun), (last, passed)) = (windows.locate(self.at), windows.locate(now));
        if first == last {
            return self.latest += &level.scaled(passed - begun);
        }
        let (length, kept) = (windows.length.as_secs_f64(), windows.count as usize - 1);
        let mut closed = std::mem::replace(&mut self.latest, level.scaled(passed));
        closed += &level.scaled(length - begun);
        let whole = std::iter::repeat_n(level.scaled(length), (last - first - 1) as usize);
        self.earlier = whole.chain([closed]).chain(self.earlier.drain(..)).take(kept).collect();
    }

    pub(crate) fn reading(&self, now: Time, level: &Resources, fading: Fading) -> Fluid {
        match fading {
            Fading::Off => Fluid::default(),
            Fading::HalfLife(half_life) => {
                // `1 - 2^-x` would lose the digits of a short step against a long half-life.
                let halvings = (now - self.at).div_duration_f64(half_life);
                self.latest.towards(&level.fluid(), -(-halvings * std::f64::consts::LN_2).exp_m1())
            }
            Fading::Windows(windows) => {
                let mut meter = self.clone();
                meter.advance(now, level, fading);
                let (mut seconds, mut weight) = (windows.locate(now).1, 1.0);
                for age in 0..windows.count as usize - 1 {
                    weight *= windows.decay;
                    seconds += weight * windows.length.as_secs_f64();
                    if let Some(it) = &meter.earlier.get(age) {
                        meter.latest += &it.scaled(weight);
                    }
                }
                meter.latest.scaled(1.0 / seconds)
            }
        }
    }

    /// Carries the reading over to another way of fading. The meter must be up to date.
    pub(crate) fn convert(&mut self, from: Fading, to: Fading) {
        let kept_as_it_is = match (from, to) {
            (Fading::HalfLife(_), Fading::HalfLife(_)) => true,
            (Fading::Windows(from), Fading::Windows(to)) => {
                from.length == to.length && from.count <= to.count
            }
            _ => false,
        };
        if !kept_as_it_is {
            *self = Self::steady(self.at, &self.reading(self.at, &Resources::default(), from), to);
        }
    }

    pub(crate) fn scale(&mut self, factor: f64) {
        self.combine(&Self::default(), |own, _| own.scaled(factor));
    }

    /// Changes each part by the same part of another meter that is as up to date.
    pub(crate) fn combine(&mut self, other: &Self, change: impl Fn(&Fluid, &Fluid) -> Fluid) {
        self.earlier.resize(self.earlier.len().max(other.earlier.len()), Fluid::default());
        self.latest = change(&self.latest, &other.latest);
        for (age, own) in self.earlier.iter_mut().enumerate() {
            *own = change(own, other.earlier.get(age).unwrap_or(&Fluid::default()));
        }
    }
}

/// What divides the weight of a member with this usage. Use within the entitlement is free.
pub(crate) fn penalty(usage: f64, entitlement: f64) -> f64 {
    let overuse = usage / entitlement;
    // Usage at the entitlement comes out a rounding error above it as often as not.
    if overuse > 1.0 + 1e-6 { overuse.min(GREATEST_PENALTY) } else { 1.0 }
}
