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
pub fn gpus(resources: &str) -> u64 {
    let entries = resources.split(',').filter_map(|it| it.split('(').next());
    let gpus = entries.filter(|it| it.split(':').next() == Some("gpu"));
    gpus.map(|it| it.rsplit(':').next().and_then(|it| it.parse::<u32>().ok()).map_or(1, u64::from))
        .sum()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_gpu_with_no_count_is_one() {
        for (text, count) in
            [("gpu", 1), ("gpu:a100", 1), ("gpu:a100:4(S:0,1),gpu:2", 6), ("(null)", 0)]
        {
            assert_eq!(super::gpus(text), count, "{text}");
        }
    }
}
