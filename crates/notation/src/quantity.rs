//! Amounts, sizes and durations, as text. Each reader's error says what to write instead.

use std::time::Duration;

use apportion_engine::{Amounts, MILLICPUS_PER_CPU, names};
use itertools::Itertools;
use jiff::{Span, SpanRelativeTo};

const MOST_UNITS: f64 = 1e9;
const MOST_BYTES: f64 = (1_u64 << 60) as f64;
const LONGEST: Duration = Duration::from_secs(36_500 * 24 * 60 * 60);
const PREFIXES: [&str; 6] = ["K", "M", "G", "T", "P", "E"];

/// A number that is neither negative nor infinite.
pub fn number(text: &str) -> Result<f64, String> {
    match signed(text)? {
        number if number < 0.0 => Err(format!("{text:?} is negative")),
        number => Ok(number.abs()),
    }
}

/// A user's priority factor.
pub fn factor(text: &str) -> Result<f64, String> {
    let factor = Some(number(text)?).filter(|factor| (1.0..=1e15).contains(factor));
    factor
        .ok_or_else(|| format!("a factor must be from 1 to 1e15, not {text}; the default is 1000"))
}

/// A number of either sign.
pub fn signed(text: &str) -> Result<f64, String> {
    match text.trim().parse::<f64>() {
        Ok(number) if number.is_finite() => Ok(number),
        _ if text.contains(',') => {
            Err(format!("{text:?} is ambiguous: write decimals with a point, and no other marks"))
        }
        _ => Err(format!("{text:?} is not a number")),
    }
}

/// A whole number of things, up to a billion.
pub fn count(text: &str) -> Result<u64, String> {
    match number(text)? {
        number if number > MOST_UNITS => Err(format!("{text:?} is more than a billion")),
        number if number.fract() != 0.0 => Err(format!("{text:?} is not a whole number")),
        number => Ok(number as u64),
    }
}

/// CPUs, such as `4` or `0.5`, in thousandths.
pub fn millicpus(text: &str) -> Result<u64, String> {
    let cpus = number(text)?;
    let thousandths = cpus * MILLICPUS_PER_CPU as f64;
    if cpus > MOST_UNITS {
        Err(format!("{text:?} is more than a billion CPUs"))
    } else if (thousandths - thousandths.round()).abs() > 1e-3 || (cpus > 0.0 && thousandths < 0.5)
    {
        Err(format!("{text:?} is finer than a thousandth of a CPU"))
    } else {
        Ok(thousandths.round() as u64)
    }
}

/// A size in bytes. `4G` and `4GiB` are binary, and `4GB` is decimal.
pub fn bytes(text: &str) -> Result<u64, String> {
    let digits = text.trim().trim_end_matches(char::is_alphabetic);
    let unit = text.trim()[digits.len()..].to_ascii_uppercase();
    let usage = || format!("{text:?} is not a size: write, for example, 512MiB or 4GiB");
    let amount =
        number(digits).map_err(|problem| if digits.is_empty() { usage() } else { problem })?;
    let scaled =
        PREFIXES.iter().zip(1..).find_map(|(prefix, power)| match unit.strip_prefix(prefix)? {
            "" | "I" | "IB" => Some(1024_f64.powi(power)),
            "B" => Some(1000_f64.powi(power)),
            _ => None,
        });
    let factor = match unit.as_str() {
        // Other schedulers read a bare number as megabytes; only a huge one must mean bytes.
        "" if amount > 0.0 && amount < 16.0 * 1024.0 * 1024.0 => {
            return Err(format!("{text:?} needs a unit: write {digits}MiB or {digits}GiB"));
        }
        "" | "B" => 1.0,
        _ => scaled.ok_or_else(usage)?,
    };
    match amount * factor {
        total if total > MOST_BYTES => Err(format!("{text:?} is more than 1EiB")),
        total => Ok(total.round() as u64),
    }
}

/// An amount of the named resource, in its unit.
pub fn amount(resource: &str, text: &str) -> Result<u64, String> {
    match names::whole_of(resource) {
        names::CPU => millicpus(text),
        names::MEMORY => bytes(text),
        _ => count(text),
    }
}

/// Checks that a node is not so large that a cluster of them would overflow the engine's sums.
pub fn check_node(capacity: &Amounts) -> Result<(), String> {
    for (resource, &amount) in capacity {
        let most = match resource.as_str() {
            names::CPU => 1_000_000 * MILLICPUS_PER_CPU,
            names::MEMORY => 64 << 40,
            names::GPU => 10_000,
            _ => MOST_UNITS as u64,
        };
        if amount > most {
            return Err(format!("a node may have at most {}", show_amount(resource, most as f64)));
        }
    }
    match capacity.values().any(|&amount| amount > 0) {
        true => Ok(()),
        false => Err("a node needs some CPUs, memory or other resource".to_owned()),
    }
}

/// A duration, such as `90s`, `1h30m`, `2d` or `01:30:00`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    match number(text) {
        Ok(0.0) => return Ok(Duration::ZERO),
        Ok(_) => return Err(format!("{text:?} needs a unit: write {text}s, {text}m or {text}h")),
        Err(_) => {}
    }
    // ISO 8601 durations start with a capital; in the short form the library wants none.
    let span = text.parse::<Span>().or_else(|_| text.to_lowercase().parse::<Span>());
    let signed = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    match signed.map(Duration::try_from) {
        Ok(Ok(duration)) if duration > LONGEST => Err(format!("{text:?} is more than 100 years")),
        Ok(Ok(duration)) => {
            Ok(Duration::from_millis(duration.as_nanos().div_ceil(1_000_000) as u64))
        }
        Ok(Err(_)) => Err(format!("{text:?} is negative")),
        Err(_) => Err(format!(
            "{text:?} is not a duration of up to 100 years: write, for example, 90s, 1h30m or 7d"
        )),
    }
}

/// A number with at most `places` decimals, and no zeros at the end of them.
pub fn show_number(number: f64, places: usize) -> String {
    let text = format!("{number:.places$}");
    match if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { &text }
    {
        "-0" => "0".to_owned(),
        text => text.to_owned(),
    }
}

/// A fraction, such as `12.5%`.
pub fn show_percent(fraction: f64) -> String {
    format!("{}%", show_number(fraction * 100.0, 1))
}

/// A size, such as `1.5GiB`.
pub fn show_bytes(bytes: f64) -> String {
    let units = PREFIXES.iter().zip(1..7).map(|(prefix, power)| (prefix, 1024_f64.powi(power)));
    match units.rev().find(|&(_, unit)| bytes >= unit * 0.9995) {
        Some((prefix, unit)) => format!("{}{prefix}iB", show_number(bytes / unit, 1)),
        None => format!("{bytes:.0}B"),
    }
}

/// An amount with its resource, such as `4 CPUs` or `2GiB of memory`.
pub fn show_amount(resource: &str, amount: f64) -> String {
    let counted = |number: f64, noun: &str| {
        let number = show_number(number, 3);
        format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
    };
    match resource {
        names::CPU => counted(amount / MILLICPUS_PER_CPU as f64, "CPU"),
        names::MEMORY => format!("{} of memory", show_bytes(amount)),
        names::GPU => counted(amount, "GPU"),
        _ => match resource.strip_prefix("cpu:") {
            Some(label) => format!("{} on {label} nodes", show_amount(names::CPU, amount)),
            None => format!("{} {resource}", show_number(amount, 3)),
        },
    }
}

/// The amounts that are not zero, such as `4 CPUs, 1 GPU, 2GiB of memory`.
pub fn show_amounts(amounts: &Amounts) -> String {
    let mut present = amounts.iter().filter(|(_, amount)| **amount > 0).peekable();
    if present.peek().is_none() {
        return "nothing".to_owned();
    }
    present.map(|(resource, &amount)| show_amount(resource, amount as f64)).join(", ")
}

/// A duration in its two largest units, such as `2m30s` or `3d4h`.
pub fn show_duration(duration: Duration) -> String {
    if duration < Duration::from_secs(10) {
        return format!("{}s", show_number(duration.as_secs_f64(), 2));
    }
    let seconds = duration.as_secs();
    let parts = [
        (seconds / 86_400, 'd'),
        (seconds / 3600 % 24, 'h'),
        (seconds / 60 % 60, 'm'),
        (seconds % 60, 's'),
    ];
    let leading = parts.into_iter().skip_while(|part| part.0 == 0).take(2);
    leading.filter(|part| part.0 > 0).map(|(number, unit)| format!("{number}{unit}")).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes_are_binary_unless_they_say_otherwise() {
        for text in ["4G", "4g", "4GiB", "4 gib", "4Gi", "4096M", " 4294967296 "] {
            assert_eq!(bytes(text), Ok(4 << 30), "{text}");
        }
        assert_eq!(bytes("4GB"), Ok(4_000_000_000));
        assert_eq!(bytes("1.5KiB"), Ok(1536));
        assert_eq!(bytes("0"), Ok(0));
    }

    #[test]
    fn doubtful_quantities_are_refused_with_the_cause() {
        let problems = [
            (bytes("512").unwrap_err(), "needs a unit"),
            (bytes("1,5G").unwrap_err(), "ambiguous"),
            (bytes("-1G").unwrap_err(), "negative"),
            (bytes("99999999999999999999G").unwrap_err(), "more than 1EiB"),
            (bytes("lots").unwrap_err(), "not a size"),
            (millicpus("NaN").unwrap_err(), "not a number"),
            (millicpus("1e30").unwrap_err(), "more than a billion"),
            (millicpus("0.0000001").unwrap_err(), "finer"),
            (count("1.5").unwrap_err(), "whole"),
            (duration("30").unwrap_err(), "needs a unit"),
            (duration("-5m").unwrap_err(), "negative"),
            (duration("99999d").unwrap_err(), "100 years"),
            (duration("1 month").unwrap_err(), "not a duration"),
        ];
        for (problem, cause) in problems {
            assert!(problem.contains(cause), "{problem}");
        }
    }

    #[test]
    fn durations_have_the_usual_spellings() {
        for text in ["90m", "1h30m", "1h 30m", "1.5h", "01:30:00", "90 minutes", "1H30M"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(5400)), "{text}");
        }
        assert_eq!(duration("1w"), duration("7d"));
        assert_eq!(show_duration(Duration::from_secs(150)), "2m30s");
        assert_eq!(show_duration(Duration::from_secs(86_400 + 59)), "1d");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_shown_size_reads_back_nearly_the_same(size in 0_u64..1 << 59, shift in 0_u32..59) {
            let size = size >> shift;
            let read = bytes(&show_bytes(size as f64)).unwrap();
            prop_assert!(read.abs_diff(size) <= size / 19);
        }

        #[test]
        fn no_text_makes_a_reader_panic(text in "[-+0-9.,e: a-zA-Zµé]{0,24}") {
            let _ = (bytes(&text), millicpus(&text), count(&text), duration(&text));
        }
    }
}
