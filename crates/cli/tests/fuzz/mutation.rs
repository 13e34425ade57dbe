//! Damages sound inputs at random. A failure names its case: `FUZZ_CASE=7` replays one, and
//! `FUZZ_CASES=100000` runs more.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use fastrand::Rng;

const NUMBERS: &str = "0 -1 1e-9 1e18 1e400 NaN 99.9999999 65 4294967295 4294967296 18446744073709551615 18446744073709551616";
const MARKS: &str =
    "\" ' [ ] { } ( ) , ; : | = % $( \\ / . - * @ # < > & ! ? \n \r \t \0 é İ 💥 \u{feff}";

pub(crate) fn for_each_case(usual: u64, mut check: impl FnMut(&mut Rng)) {
    let number = |name| std::env::var(name).ok().map(|it| it.parse::<u64>().unwrap());
    for case in
        number("FUZZ_CASE").map_or(0..number("FUZZ_CASES").unwrap_or(usual), |it| it..it + 1)
    {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| check(&mut Rng::with_seed(case)))) {
            eprintln!("case {case} failed");
            resume_unwind(panic);
        }
    }
}

/// One of the samples, with a few changes.
pub(crate) fn mutate(samples: &[impl AsRef<[u8]>], random: &mut Rng) -> Vec<u8> {
    let sample = |random: &mut Rng| random.choice(samples).unwrap().as_ref();
    let word = |words: &'static str, random: &mut Rng| {
        random.choice(Vec::from_iter(words.split(' '))).unwrap().as_bytes().to_vec()
    };
    let mut bytes = sample(random).to_vec();
    for _ in 0..random.usize(1..4) {
        let start = random.usize(..=bytes.len());
        let end = bytes.len().min(start + random.usize(..20));
        let (range, new) = match random.u8(..8) {
            0 => (start..end, Vec::new()),
            1 => (start..start, bytes[start..end].repeat(1 << random.u8(..8))),
            2 => (start..end.min(start + 1), vec![random.u8(..)]),
            3 => (start..start, word(MARKS, random)),
            4 => {
                let other = sample(random);
                (
                    start..start,
                    other
                        .iter()
                        .copied()
                        .skip(random.usize(..=other.len()))
                        .take(random.usize(..60))
                        .collect(),
                )
            }
            _ => {
                let first =
                    start + bytes[start..].iter().take_while(|it| !it.is_ascii_digit()).count();
                (
                    first
                        ..first
                            + bytes[first..].iter().take_while(|it| it.is_ascii_digit()).count(),
                    word(NUMBERS, random),
                )
            }
        };
        bytes.splice(range, new);
    }
    bytes
}
