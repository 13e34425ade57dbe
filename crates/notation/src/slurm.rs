//! Slurm's spellings, which its commands, its configuration and its logs have in common.

/// A time in seconds, from `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`.
pub fn seconds(text: &str) -> Option<u64> {
    let number =
        |text: &str| text.parse::<u32>().ok().filter(|_| !text.starts_with('+')).map(u64::from);
    let (days, clock) =
        text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let parts: Vec<_> = clock.split(':').map(number).collect::<Option<_>>()?;
    let (hours, minutes, seconds) = match (days, &parts[..]) {
        (_, &[hours, minutes, seconds]) => (hours, minutes, seconds),
        (Some(_), &[hours, minutes]) => (hours, minutes, 0),
        (Some(_), &[hours]) => (hours, 0, 0),
        (None, &[minutes, seconds]) => (0, minutes, seconds),
        (None, &[minutes]) => (0, minutes, 0),
        _ => return None,
    };
    Some(((days.map_or(Some(0), number)? * 24 + hours) * 60 + minutes) * 60 + seconds)
}

/// How many GPUs a node's list such as `gpu:a100:4(S:0,1),tmp:100G` has. One with no count has 1.
pub fn gpus(resources: &str) -> Result<u64, String> {
    let count = |entry: &str| match entry.split(':').collect::<Vec<_>>()[..] {
        ["gpu"] => Ok(1),
        ["gpu", .., last] if let Ok(count) = last.parse::<u32>() => Ok(count.into()),
        // A model, or a flag such as `no_consume`.
        ["gpu", _] | ["gpu", _, "no_consume"] => Ok(1),
        ["gpu", ..] => Err(format!("{entry:?} does not end in a number of GPUs")),
        _ => Ok(0),
    };
    resources.split(',').filter_map(|it| it.split('(').next()).map(count).sum()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_gpu_with_no_count_is_one_and_a_bad_count_is_refused() {
        for (text, count) in
            [("gpu", 1), ("gpu:a100", 1), ("gpu:a100:4(S:0,1),gpu:2", 6), ("(null)", 0)]
        {
            assert_eq!(super::gpus(text), Ok(count), "{text}");
        }
        assert!(super::gpus("gpu:a100:4x").unwrap_err().contains("gpu:a100:4x"));
    }
}
