//! Where an axis has its marks, and what they say.

use std::time::Duration;

use apportion_notation::quantity::{show_duration, show_number, show_percent};

const MOST_STEPS: f64 = 6.0;
const DAY: f64 = 86_400.0;
const CLOCK_STEPS: [f64; 12] =
    [1.0, 5.0, 15.0, 30.0, 60.0, 300.0, 900.0, 1800.0, 3600.0, 7200.0, 21_600.0, 43_200.0];

/// What a plot's values are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// So many things.
    Count,
    /// Parts of a whole, from 0 to 1.
    Fraction,
    /// Lengths of time.
    Seconds,
}

/// The least of 1, 2, 5, 10, 20 and so on that is at least `least`, from `finest` up.
fn round_step(least: f64, finest: f64) -> f64 {
    let power = 10_f64.powf(least.log10().floor().max(finest.log10()));
    [1.0, 2.0, 5.0].into_iter().map(|it| it * power).find(|&it| it >= least).unwrap_or(10.0 * power)
}

impl Unit {
    /// Marks from 0 to the first that no value passes, and that one.
    pub(crate) fn ticks_over<'a>(self, values: impl Iterator<Item = &'a f64>) -> (Vec<f64>, f64) {
        // A sum that should be exactly full must not bring another mark.
        let most = values.copied().fold(0.0, f64::max) * (1.0 - 1e-9);
        let least = most / MOST_STEPS;
        let step = match self {
            Self::Count => round_step(least, if most > 0.0 && most < 0.9 { 1e-4 } else { 1.0 }),
            Self::Fraction => round_step(least * 100.0, 1.0) / 100.0,
            Self::Seconds => CLOCK_STEPS
                .into_iter()
                .find(|&it| it >= least)
                .unwrap_or(round_step(least / DAY, 1.0) * DAY),
        };
        let steps = (most / step).ceil().max(1.0);
        ((0..=steps as u32).map(|it| f64::from(it) * step).collect(), steps * step)
    }

    pub(crate) fn show(self, value: f64) -> String {
        match self {
            Self::Count => show_number(value, if value < 1.0 { 4 } else { 1 }),
            Self::Fraction => show_percent(value),
            Self::Seconds => show_duration(Duration::from_secs_f64(value.round())),
        }
    }
}
