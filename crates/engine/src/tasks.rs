//! A set of a submission's jobs, by their offsets from its first.

use std::ops::Range;

use itertools::Either;
use roaring::RoaringBitmap;

/// Nearly always one run: a single job, or the part of an array that has yet to start. That takes
/// no allocation, which matters with a million of them.
#[derive(Clone, Debug)]
pub(crate) enum Tasks {
    Run(Range<u32>),
    Scattered(Box<RoaringBitmap>),
}

impl Default for Tasks {
    fn default() -> Self {
        Self::Run(0..0)
    }
}

impl Tasks {
    pub(crate) fn len(&self) -> u32 {
        match self {
            Self::Run(run) => run.len() as u32,
            Self::Scattered(offsets) => offsets.len() as u32,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.first().is_none()
    }

    pub(crate) fn first(&self) -> Option<u32> {
        match self {
            Self::Run(run) => run.clone().next(),
            Self::Scattered(offsets) => offsets.min(),
        }
    }

    /// How many come before `offset`, if it is one of these.
    pub(crate) fn position(&self, offset: u32) -> Option<u32> {
        match self {
            Self::Run(run) => run.contains(&offset).then(|| offset - run.start),
            Self::Scattered(all) => all.contains(offset).then(|| all.rank(offset) as u32 - 1),
        }
    }

    /// The runs of those that lie within `bounds`.
    pub(crate) fn runs(&self, bounds: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        let runs = match self {
            Self::Run(run) => {
                Either::Left(std::iter::once(run.start.max(bounds.start)..run.end.min(bounds.end)))
            }
            Self::Scattered(offsets) => {
                let mut within = offsets.range(bounds);
                Either::Right(std::iter::from_fn(move || {
                    within.next_range().map(|it| *it.start()..it.end() + 1)
                }))
            }
        };
        runs.filter(|run| !run.is_empty())
    }

    /// Adds offsets that are not among these.
    pub(crate) fn insert(&mut self, added: Range<u32>) {
        match self {
            Self::Run(run) if run.start >= run.end => *run = added,
            Self::Run(run) if run.end == added.start => run.end = added.end,
            Self::Run(run) if run.start == added.end => run.start = added.start,
            _ => self.scatter(|offsets| offsets.insert_range(added)),
        }
    }

    /// Removes offsets that are among these.
    pub(crate) fn remove(&mut self, removed: Range<u32>) {
        match self {
            Self::Run(run) if run.start == removed.start => run.start = removed.end,
            Self::Run(run) if run.end == removed.end => run.end = removed.start,
            _ => self.scatter(|offsets| offsets.remove_range(removed)),
        }
    }

    fn scatter(&mut self, change: impl FnOnce(&mut RoaringBitmap) -> u64) {
        if let Self::Run(run) = self {
            let mut offsets = RoaringBitmap::new();
            offsets.insert_range(run.clone());
            *self = Self::Scattered(Box::new(offsets));
        }
        if let Self::Scattered(offsets) = self {
            assert!(change(offsets) > 0, "a job is in two states, or in none");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set() {
        for case in 0..200 {
            let mut random = fastrand::Rng::with_seed(case);
            let (mut tasks, mut plain) = (Tasks::default(), BTreeSet::new());
            for _ in 0..30 {
                let offset = random.u32(..6);
                if plain.insert(offset) {
                    tasks.insert(offset..offset + 1);
                } else {
                    plain.remove(&offset);
                    tasks.remove(offset..offset + 1);
                }
                assert_eq!(
                    (tasks.len() as usize, tasks.first()),
                    (plain.len(), plain.first().copied())
                );
                assert_eq!(
                    tasks.position(3),
                    plain.iter().position(|&it| it == 3).map(|it| it as u32)
                );
                assert!(tasks.runs(1..5).flatten().eq(plain.range(1..5).copied()));
            }
        }
    }
}
