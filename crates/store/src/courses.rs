//! What has befallen the jobs of one submission after another.

use std::ops::RangeInclusive;

use crate::records::{Counts, Course, Submission};
use crate::{Reader, Result};

const BLOCK: u64 = 128;

/// A backlog is mostly of jobs that have never started, so this asks about many at once. It is
/// good for as long as nothing starts.
#[derive(Debug, Default)]
pub struct Courses {
    /// The ids that were last asked about, and whether any has started.
    block: Option<(RangeInclusive<u64>, bool)>,
}

impl Courses {
    /// Of these jobs of a submission.
    pub fn of(
        &mut self,
        store: &Reader,
        submission: &Submission,
        jobs: RangeInclusive<u64>,
    ) -> Result<Course> {
        if submission.counts == Counts::default() && !self.may_have_started(store, &jobs)? {
            return Ok(Course::default());
        }
        store.course(jobs)
    }

    fn may_have_started(&mut self, store: &Reader, jobs: &RangeInclusive<u64>) -> Result<bool> {
        if let Some((block, any)) = &self.block
            && block.contains(jobs.start())
            && block.contains(jobs.end())
        {
            return Ok(*any);
        }
        let (first, last) = (jobs.start() / BLOCK * BLOCK, jobs.end() / BLOCK * BLOCK + BLOCK - 1);
        let any = store.any_started(first..=last)?;
        self.block = Some((first..=last, any));
        Ok(any)
    }
}
