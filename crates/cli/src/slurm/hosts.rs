//! Lists of hosts, such as `a[08-10],b`.

use itertools::Itertools;

const MOST_HOSTS: usize = 1_000_000;
const LONGEST_NAME: usize = 255;

/// Splits at the commas that are outside brackets.
pub(super) fn items(text: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    text.split(move |character| {
        depth += i32::from(character == '[') - i32::from(character == ']');
        character == ',' && depth == 0
    })
}

pub(super) fn expand(text: &str) -> Option<Vec<String>> {
    let mut hosts = Vec::new();
    for mut rest in text.split_whitespace().flat_map(items).filter(|it| !it.is_empty()) {
        let mut names = vec![String::new()];
        while let Some((before, inner)) = rest.split_once('[') {
            let (ranges, after) = inner.split_once(']').filter(|_| !before.contains(']'))?;
            // Or each of a million names could have a copy of a long prefix.
            if names[0].len() + before.len() > LONGEST_NAME {
                return None;
            }
            let mut numbers = Vec::new();
            for range in ranges.split(',') {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let (width, first, last) =
                    (first.len(), first.parse::<usize>().ok()?, last.parse::<usize>().ok()?);
                let count = last
                    .checked_sub(first)?
                    .saturating_add(numbers.len() + 1)
                    .saturating_mul(names.len());
                (count <= MOST_HOSTS - hosts.len() && width < 20).then_some(())?;
                numbers.extend((first..=last).map(|it| format!("{before}{it:0width$}")));
            }
            (names, rest) = (
                names.iter().cartesian_product(&numbers).map(|(a, b)| format!("{a}{b}")).collect(),
                after,
            );
        }
        (!rest.contains(']')
            && rest.len() <= LONGEST_NAME
            && hosts.len() + names.len() <= MOST_HOSTS)
            .then_some(())?;
        hosts.extend(names.into_iter().map(|it| it + rest));
    }
    Some(hosts)
}

/// Keeps their order. A name has at most one pair of brackets, and none around a single number.
pub(super) fn compress(hosts: &[impl AsRef<str>]) -> String {
    fn split(host: &str) -> (&str, &str) {
        let (prefix, number) =
            host.split_at(host.trim_end_matches(|it: char| it.is_ascii_digit()).len());
        // A longer one could not be read back.
        if number.len() < 20 { (prefix, number) } else { (host, "") }
    }
    let follows = |first: &str, last: &str, next: &str| {
        last.parse::<u32>()
            .is_ok_and(|it| format!("{:01$}", u64::from(it) + 1, first.len()) == next)
    };
    let families = hosts.iter().map(|it| split(it.as_ref())).chunk_by(|it| (it.0, it.1.is_empty()));
    let mut families = families.into_iter().map(|((prefix, is_bare), family)| {
        let numbers = family.map(|it| it.1).collect_vec();
        if is_bare || numbers.len() == 1 {
            return numbers.iter().map(|it| format!("{prefix}{it}")).join(",");
        }
        let runs = numbers
            .into_iter()
            .map(|it| (it, it))
            .coalesce(|a, b| if follows(a.0, a.1, b.0) { Ok((a.0, b.1)) } else { Err((a, b)) });
        format!(
            "{prefix}[{}]",
            runs.map(|(first, last)| if first == last {
                first.to_owned()
            } else {
                format!("{first}-{last}")
            })
            .join(",")
        )
    });
    families.join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compressed_list_expands_to_itself() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let host = |_| {
                format!(
                    "{}{}",
                    ["a", "r1n"][random.usize(..2)],
                    ["", "8", "9", "10", "09", "010", "11"][random.usize(..7)]
                )
            };
            let hosts = (0..6).map(host).collect_vec();
            assert_eq!(expand(&compress(&hosts)), Some(hosts));
        }
        for bad in ["a[", "a]", "a[2-1]", "a[x]", "a[1-9999]b[1-9999]", "a[0-18446744073709551615]"]
        {
            assert_eq!(expand(bad), None, "{bad}");
        }
    }
}
