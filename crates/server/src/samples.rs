//! Shares over time. Each look at them is added to one period of each span, so that however long
//! the span, it is read as about the same number of rows.

use std::collections::BTreeMap;

use apportion_api::overview::{MemberHistory, ShareHistory, Span};
use apportion_store::records::Sample;
use apportion_store::{Reader, Result, Store};
use itertools::Itertools;

use crate::convert::seconds;

/// How often shares are looked at. Every period is a multiple of it.
pub(crate) const INTERVAL_MS: u64 = 10_000;
/// A look is surely on disk this long after it was due.
const LAG_MS: u64 = 1000;
/// A period keeps only the largest.
const MOST_MEMBERS: usize = 300;

/// The length of a span's periods, and how many it has.
fn periods(span: Span) -> (u64, u64) {
    const MINUTE_MS: u64 = 60_000;
    match span {
        Span::Hour => (MINUTE_MS / 2, 120),
        Span::Day => (10 * MINUTE_MS, 144),
        Span::Week => (60 * MINUTE_MS, 168),
        Span::Month => (6 * 60 * MINUTE_MS, 120),
    }
}

/// The start of the period that has the interval which ends at `end`.
fn start_of(end: u64, length: u64) -> u64 {
    end.saturating_sub(1) / length * length
}

/// `look` stands for the interval that ends at `end`.
pub(crate) fn add(store: &mut Store, end: u64, look: &Sample) -> Result<()> {
    for (length, count) in Span::ALL.map(periods) {
        let (start, part) = (start_of(end, length), INTERVAL_MS as f32 / length as f32);
        let stored = store.samples(length, start)?.into_iter().find(|it| it.0 == start);
        let mut sample = stored.unwrap_or_default().1;
        sample.until = end;
        for (path, shares) in &look.members {
            let sums = sample.members.entry(path.clone()).or_default();
            sums.iter_mut().zip(shares).for_each(|(sum, share)| *sum += share * part);
        }
        for (resource, held) in &look.resources {
            *sample.resources.entry(resource.clone()).or_default() += held * part;
        }
        let largest_first =
            |a: &(_, [f32; 4]), b: &(_, [f32; 4])| (b.1[0] + b.1[1]).total_cmp(&(a.1[0] + a.1[1]));
        sample.members =
            sample.members.into_iter().k_smallest_by(MOST_MEMBERS, largest_first).collect();
        store.put_sample(length, start, &sample, count)?;
    }
    Ok(())
}

/// A history changes only when this does.
pub(crate) fn end_by(now: u64) -> u64 {
    now.saturating_sub(LAG_MS) / INTERVAL_MS * INTERVAL_MS
}

pub(crate) fn history(store: &Reader, span: Span, now: u64) -> Result<ShareHistory> {
    let ((length, count), end) = (periods(span), end_by(now));
    let last = start_of(end, length);
    let first = last.saturating_sub((count - 1) * length);
    let zeros = || vec![0.0; count as usize];
    let (mut members, mut resources) = (BTreeMap::new(), BTreeMap::new());
    for (start, sample) in store.samples(length, first)?.into_iter().filter(|it| it.0 <= last) {
        let index = ((start - first) / length) as usize;
        // The last period is not over.
        let mean = |sum: f32| {
            (sum * length as f32 / (end.max(sample.until) - start).min(length) as f32).min(1.0)
        };
        for (path, sums) in sample.members {
            let series = members.entry(path).or_insert_with(|| sums.map(|_| zeros()));
            series.iter_mut().zip(sums).for_each(|(series, sum)| series[index] = mean(sum));
        }
        for (resource, held) in sample.resources {
            resources.entry(resource).or_insert_with(zeros)[index] = mean(held);
        }
    }
    let members = members.into_iter().map(|(path, [held, due, cpu, gpu])| MemberHistory {
        path,
        held,
        due,
        cpu,
        gpu,
    });
    Ok(ShareHistory {
        start: seconds(first),
        period_s: seconds(length),
        members: members.collect(),
        resources,
    })
}

#[cfg(test)]
mod tests {
    use apportion_store::Location;

    use super::*;

    #[test]
    fn a_period_shows_the_mean_of_its_looks_so_far() {
        let mut store = Store::open(&Location::memory()).unwrap();
        let start = 1_000 * 6 * 3_600_000;
        // Half for a minute, nothing for twenty seconds, and then all for twenty.
        for (interval, held) in
            [(1, 0.5), (2, 0.5), (3, 0.5), (4, 0.5), (5, 0.5), (6, 0.5), (9, 1.0), (10, 1.0)]
        {
            let look =
                Sample { members: [("bob".to_owned(), [held; 4])].into(), ..Sample::default() };
            add(&mut store, start + interval * INTERVAL_MS, &look).unwrap();
        }
        let percents = |span, count| {
            let history = history(&store, span, start + 105_000).unwrap();
            let held = history.members[0].held.iter().tail(count);
            held.map(|it| (it * 100.0).round() as u32).collect_vec()
        };
        assert_eq!(percents(Span::Hour, 5), [0, 50, 50, 33, 100]);
        assert_eq!(percents(Span::Month, 2), [0, 50]);
        let just_after_a_look = history(&store, Span::Month, start + 100_001).unwrap();
        assert!((just_after_a_look.members[0].held[119] - 0.5).abs() < 1e-4);
    }
}
