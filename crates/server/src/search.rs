//! One page of a listing of jobs.

use std::ops::{ControlFlow, RangeInclusive};
use std::time::{Duration, Instant};

use apportion_api::{Arrays, Failure, JobFilter, JobRow, Progress, State};
use apportion_store::records::{Condition, Course, Submission};
use apportion_store::{Courses, Reader, Search, Stage};
use itertools::Either;

use crate::listing::{self, Viewer};
use crate::scheduler::Fault;

const MOST_ROWS: u32 = 2000;
const MOST_WORDS: usize = 10;
const LONGEST_TEXT: usize = 4200;
/// How many of an array's tasks are read at once. They are cut at multiples of this, so that tasks
/// are folded alike in either direction.
const CHUNK: u64 = 2000;
/// Bounds what is read in vain, and how long the time goes unchecked.
const SUBMISSIONS_AT_ONCE: u32 = 256;
/// A page is cut short once it has taken this long, so that no search holds a thread.
const LONGEST_LOOK: Duration = Duration::from_millis(40);

fn search(filter: &JobFilter, viewer: Viewer) -> Result<Search<'_>, Failure> {
    let stage = |state: &State| match state {
        State::Pending => Stage::Pending,
        State::Running => Stage::Running,
        State::Succeeded => Stage::Succeeded,
        State::Failed => Stage::Failed,
        State::Cancelled => Stage::Cancelled,
    };
    let words: Vec<_> = filter.search.iter().flat_map(|it| it.split_whitespace()).collect();
    let mut texts = [&filter.user, &filter.queue, &filter.search].into_iter().flatten();
    if words.len() > MOST_WORDS || texts.any(|it| it.len() > LONGEST_TEXT || it.contains('\0')) {
        return Err(Failure::Invalid(format!(
            "a search may have at most {MOST_WORDS} words and {LONGEST_TEXT} bytes, and no zero byte"
        )));
    }
    Ok(Search {
        stages: State::ALL.iter().filter(|it| filter.states.contains(it)).map(stage).collect(),
        only: None,
        alive_since: filter.alive_since_ms,
        user: filter.user.as_deref(),
        queue: filter.queue.as_deref().map(|it| it.trim_end_matches('/')),
        words,
        only_programs_of: (!viewer.admin).then_some(viewer.uid),
        newest_first: filter.newest_first,
    })
}

/// The rows from an id on, and where the next page starts.
pub(crate) fn page(
    store: &Reader,
    filter: &JobFilter,
    (from, most): (Option<u64>, u32),
    viewer: Viewer,
) -> Result<(Vec<JobRow>, Option<u64>), Fault> {
    let (search, most) = (search(filter, viewer)?, most.clamp(1, MOST_ROWS));
    let mut from = from.unwrap_or(if filter.newest_first { u64::MAX } else { 0 });
    let mut page = Page {
        store,
        filter,
        viewer,
        most,
        began: Instant::now(),
        courses: Courses::default(),
        rows: Vec::with_capacity(if filter.id.is_some() { 0 } else { most as usize }),
    };
    let only = filter.id.map(|id| listing::find(store, id)).transpose()?.map(|it| it.id);
    let search = Search { only, ..search };
    loop {
        // One more than there is room for, which tells where the next page starts.
        let (wanted, mut flow) = (most + 1 - page.rows.len() as u32, ControlFlow::Continue(()));
        let next = store.search(
            &search,
            only.unwrap_or(from),
            wanted.min(SUBMISSIONS_AT_ONCE),
            |submission| {
                if flow.is_continue() {
                    flow = page.add(&submission, from)?;
                }
                Ok(())
            },
        )?;
        match (flow, next.filter(|_| only.is_none())) {
            (ControlFlow::Break(next), _) => return Ok((page.rows, Some(next))),
            (_, Some(next)) if !page.is_overdue() => from = next,
            (_, next) => return Ok((page.rows, next)),
        }
    }
}

pub(crate) fn rows(store: &Reader, ids: &[u64], viewer: Viewer) -> Result<Vec<JobRow>, Fault> {
    if ids.len() > MOST_ROWS as usize {
        return Err(
            Failure::Invalid(format!("at most {MOST_ROWS} jobs can be listed at once")).into()
        );
    }
    let (mut rows, named) = (Vec::new(), store.submissions_of(ids)?);
    for (id, submission) in ids.iter().filter_map(|&id| Some((id, named.of(id)?))) {
        rows.push(listing::row(submission, id, &store.course(id..=id)?, viewer));
    }
    Ok(rows)
}

struct Page<'a> {
    store: &'a Reader,
    filter: &'a JobFilter,
    viewer: Viewer,
    most: u32,
    began: Instant,
    courses: Courses,
    rows: Vec<JobRow>,
}

impl Page<'_> {
    fn is_overdue(&self) -> bool {
        self.began.elapsed() > LONGEST_LOOK
    }

    fn is_full(&self) -> bool {
        self.rows.len() == self.most as usize
    }

    /// Breaks with the id at which the next page starts.
    fn add(
        &mut self,
        submission: &Submission,
        from: u64,
    ) -> apportion_store::Result<ControlFlow<u64>> {
        let JobFilter { id, arrays, newest_first, .. } = *self.filter;
        if arrays == Arrays::Whole && submission.is_array() && id.is_none() {
            if self.is_full() {
                return Ok(ControlFlow::Break(submission.id));
            }
            self.rows.push(listing::row(
                submission,
                submission.id,
                &Default::default(),
                self.viewer,
            ));
            return Ok(ControlFlow::Continue(()));
        }
        let (first, last) = submission.select(id.unwrap_or(submission.id)).into_inner();
        let (mut first, mut last) =
            if newest_first { (first, last.min(from)) } else { (first.max(from), last) };
        while first <= last {
            let chunk = match newest_first {
                true => first.max(last - last % CHUNK)..=last,
                false => first..=last.min(first - first % CHUNK + CHUNK - 1),
            };
            (first, last) =
                if newest_first { (first, chunk.start() - 1) } else { (chunk.end() + 1, last) };
            if let stop @ ControlFlow::Break(_) = self.add_jobs(submission, chunk)? {
                return Ok(stop);
            }
            if first <= last && self.is_overdue() {
                return Ok(ControlFlow::Break(if newest_first { last } else { first }));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn add_jobs(
        &mut self,
        submission: &Submission,
        jobs: RangeInclusive<u64>,
    ) -> apportion_store::Result<ControlFlow<u64>> {
        let course = self.courses.of(self.store, submission, jobs.clone())?;
        let JobFilter { ref states, arrays, newest_first, .. } = *self.filter;
        let runs = match arrays == Arrays::Folded && submission.is_array() {
            true => Either::Left(self.fold(submission, &course, jobs)?.into_iter()),
            false => Either::Right(jobs.map(|id| (id, id))),
        };
        let runs = if newest_first { Either::Left(runs.rev()) } else { Either::Right(runs) };
        for (first, last) in runs {
            if !states.is_empty() && !states.contains(&listing::state(&course, first)) {
                continue;
            }
            if self.is_full() {
                return Ok(ControlFlow::Break(if newest_first { last } else { first }));
            }
            let mut row = listing::row(submission, first, &course, self.viewer);
            if first < last {
                row.tasks = Some(Progress { pending: last - first + 1, ..Progress::default() });
            }
            self.rows.push(row);
        }
        Ok(ControlFlow::Continue(()))
    }

    /// The first and last of each run of tasks that one row can stand for.
    fn fold(
        &self,
        array: &Submission,
        course: &Course,
        tasks: RangeInclusive<u64>,
    ) -> apportion_store::Result<Vec<(u64, u64)>> {
        let (held, mut runs) = (self.store.held(array.id)?, Vec::<(u64, u64)>::new());
        // Of the tasks that are not held, these may wait for another reason than their neighbours.
        let awaits_counterparts =
            array.job.conditions.iter().flatten().any(|it| matches!(it, Condition::Counterpart(_)));
        let tally = listing::tally(array);
        let begun = tally.total() - tally.pending + held.len();
        let within_throttle = array.job.throttle.map_or(0, |most| begun + 2 * u64::from(most));
        let singles = if awaits_counterparts { u64::MAX } else { within_throttle };
        let mut previous = None;
        for (task, index) in tasks.clone().zip(array.indexes_from(*tasks.start())) {
            let offset = task - array.tasks.start();
            let is_held = held.contains(offset as u32);
            let may_fold = (is_held || offset >= singles)
                && course.attempts_of(task).is_empty()
                && course.cancellation_of(task).is_none();
            match runs.last_mut() {
                Some(run) if may_fold && previous == Some((index, is_held)) => run.1 = task,
                _ => runs.push((task, task)),
            }
            previous = may_fold.then_some((index + 1, is_held));
        }
        Ok(runs)
    }
}
