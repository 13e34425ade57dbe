//! Readers of the values that only a job's options have.

use apportion_api::{Array, Audience, IndexRun, Warning};
use apportion_notation::quantity;
use nix::sys::signal::Signal;

/// For a job that does not get its submitter's.
pub const USUAL_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const DEFAULT_LEAD_MS: u64 = 60_000;

/// `1-100`, `0,5,10-20:2`, and any of those with `%10`.
pub fn array(text: &str) -> Result<Array, String> {
    let number = |text: &str| {
        text.trim().parse::<u32>().map_err(|_| {
            format!("{text:?} is not a number from 0 to {}; write, for example, 1-100%10", u32::MAX)
        })
    };
    let (list, throttle) =
        text.split_once('%').map_or((text, None), |(list, most)| (list, Some(most)));
    let mut indexes = Vec::new();
    let mut highest = None;
    for item in list.split(',') {
        let (range, step) = item.split_once(':').unwrap_or((item, "1"));
        let (start, end) = range.split_once('-').unwrap_or((range, range));
        let (start, end, step) = (number(start)?, number(end)?, number(step)?);
        if end < start || highest.replace(end).is_some_and(|highest| start <= highest) {
            return Err("indexes must rise from left to right".to_owned());
        }
        let steps = (end - start).checked_div(step).ok_or("a step must be at least 1")?;
        indexes.push(IndexRun { start, count: steps.saturating_add(1), step });
    }
    Ok(Array { indexes, throttle: throttle.map(number).transpose()? })
}

/// `USR1`, `SIGUSR1@90` or `10@2m`. A lead with no unit is in seconds, as in Slurm.
pub fn warning(text: &str) -> Result<Warning, String> {
    let (name, lead) = text.split_once('@').map_or((text, None), |(name, lead)| (name, Some(lead)));
    let signal = match name.parse::<i32>() {
        Ok(number) => Signal::try_from(number),
        Err(_) => format!("SIG{}", name.to_uppercase().trim_start_matches("SIG")).parse(),
    };
    let signal =
        signal.map_err(|_| format!("there is no signal {name:?}; write, for example, USR1@90"))?;
    let lead_ms = match lead {
        None => DEFAULT_LEAD_MS,
        Some(lead) if quantity::number(lead).is_ok() => milliseconds(&format!("{lead}s"))?,
        Some(lead) => milliseconds(lead)?,
    };
    Ok(Warning { signal: signal as i32, lead_ms, audience: Audience::All })
}

/// A duration.
pub fn milliseconds(text: &str) -> Result<u64, String> {
    Ok(quantity::duration(text)?.as_millis() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_array_has_runs_and_a_throttle() {
        let run = |start, count, step| IndexRun { start, count, step };
        let indexes = vec![run(0, 1, 1), run(5, 3, 1), run(10, 3, 4)];
        assert_eq!(array("0,5-7,10-20:4%2"), Ok(Array { indexes, throttle: Some(2) }));
        for bad in ["", "5-1", "1-3,2", "1-9:0", "1-x", "1-99999999999", "-1", "1%"] {
            assert!(array(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_warning_has_a_signal_and_a_lead() {
        let usr1 = |lead_ms| {
            Ok(Warning { signal: Signal::SIGUSR1 as i32, lead_ms, audience: Audience::All })
        };
        assert_eq!(warning("usr1"), usr1(60_000));
        assert_eq!(warning("SIGUSR1@90"), usr1(90_000));
        assert_eq!(warning("USR1@2m"), usr1(120_000));
        assert!(warning("USR9").is_err() && warning("0").is_err() && warning("USR1@-1").is_err());
    }
}
