//! Jobs that wait for more than others' success, which is all that the engine knows of. It holds
//! them until their conditions are met. Nothing of that is stored: a restart works it out again.

use std::collections::{BTreeMap, BTreeSet};

use apportion_api::{self as api, Failure, Progress};
use apportion_engine::{JobId, JobRange, Time};
use apportion_notation::quantity::show_duration;
use apportion_store::records::{CancellationCause, Condition, Job, Submission, Verdict};
use apportion_store::{Reader, Result, Search, Stage};
use itertools::Itertools;
use roaring::RoaringBitmap;

use super::{Fault, Scheduler, Timer};
use crate::listing;

const MOST_CONDITIONS: usize = 10_000;
/// Of those that take a search, or a look for each task of an array.
const MOST_COSTLY: usize = 16;
const PAGE: u32 = 1000;

#[derive(Debug, Default)]
pub(super) struct Conditions {
    /// By submission.
    barriers: BTreeMap<u64, Barrier>,
    /// By the id of a submission that is waited for: its last task, and who waits.
    watchers: BTreeMap<u64, (u64, BTreeSet<u64>)>,
    /// Those to look at again, each with the jobs that have changed.
    stirred: BTreeMap<u64, Vec<JobRange>>,
}

#[derive(Debug)]
struct Barrier {
    /// The tasks that it still holds, as offsets from the first.
    tasks: RoaringBitmap,
    first_task: u64,
    /// The first list of conditions that is unmet. With none, only counterparts are awaited.
    unmet: Option<Vec<Condition>>,
}

/// From the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Outlook {
    Met,
    At(u64),
    Open,
    Never,
}

pub(super) fn offsets(submission: &Submission, jobs: JobRange) -> RoaringBitmap {
    let (mut offsets, first) =
        (RoaringBitmap::new(), (jobs.first.0 - submission.tasks.start()) as u32);
    offsets.insert_range(first..first + jobs.count);
    offsets
}

pub(super) fn runs(submission: &Submission, offsets: &RoaringBitmap) -> Vec<JobRange> {
    let mut offsets = offsets.iter();
    let runs = std::iter::from_fn(|| offsets.next_range());
    runs.map(|it| JobRange {
        first: JobId(submission.tasks.start() + u64::from(*it.start())),
        count: it.end() - it.start() + 1,
    })
    .collect()
}

fn subject(condition: Condition) -> Option<u64> {
    use Condition::*;
    match condition {
        Time(_) => None,
        Started(job, _) | Ended(job) | Succeeded(job) | Failed(job) | Counterpart(job) => Some(job),
    }
}

fn outlook(store: &Reader, condition: Condition, now: u64) -> Result<Outlook> {
    let by = |time: u64| if time <= now { Outlook::Met } else { Outlook::At(time) };
    // One that has been forgotten ended long ago, and was judged then.
    let found = subject(condition)
        .map(|id| Ok::<_, apportion_store::Error>(store.submission(id)?.map(|it| (id, it))));
    let Some((id, submission)) = found.transpose()?.flatten() else {
        return Ok(if let Condition::Time(time) = condition { by(time) } else { Outlook::Met });
    };
    let progress = listing::progress_of(store, &submission, id)?;
    let Progress { pending, succeeded, .. } = progress;
    let (is_over, is_marred) = (progress.is_over(), progress.ended() > succeeded);
    Ok(match condition {
        Condition::Started(_, delay_ms) => {
            let last = *submission.select(id).end();
            let course = store.course(last..=last)?;
            let start = course.attempts_of(last).first().map(|it| it.started);
            let start = start.or(course.cancellation_of(last).map(|it| it.at));
            start
                .filter(|_| pending == 0 || progress.total() == 1)
                .map_or(Outlook::Open, |it| by(it.saturating_add(delay_ms)))
        }
        Condition::Succeeded(_) | Condition::Counterpart(_) if is_marred => Outlook::Never,
        Condition::Failed(_) if is_over && !is_marred => Outlook::Never,
        _ if is_over => Outlook::Met,
        _ => Outlook::Open,
    })
}

fn describe(condition: Condition, now: Time) -> String {
    match condition {
        Condition::Time(time) => {
            format!("its time to begin, in {}", show_duration(Time::from_millis(time) - now))
        }
        Condition::Started(job, 0) => format!("job {job} to start"),
        Condition::Started(job, delay_ms) => format!(
            "{} after job {job} starts",
            show_duration(Time::from_millis(delay_ms) - Time::ZERO)
        ),
        Condition::Ended(job) => format!("job {job} to end"),
        Condition::Succeeded(job) => format!("job {job} to succeed"),
        Condition::Failed(job) => format!("job {job} to fail"),
        Condition::Counterpart(job) => format!("its counterpart in array {job} to succeed"),
    }
}

/// A list that each of an array's tasks meets by itself.
fn counterpart(choices: &[Condition], submission: &Submission) -> Option<u64> {
    match choices {
        &[Condition::Counterpart(array)] if submission.is_array() => Some(array),
        _ => None,
    }
}

impl Conditions {
    pub(super) fn stir(&mut self, jobs: JobRange) {
        let watched =
            self.watchers.range(..=jobs.first.0).next_back().filter(|it| jobs.first.0 <= it.1.0);
        // One that is cancelled need be watched for no longer.
        let own = self.barriers.range(..=jobs.first.0).next_back().filter(|it| {
            it.1.tasks.max().is_some_and(|last| jobs.first.0 <= it.1.first_task + u64::from(last))
        });
        for watcher in watched.iter().flat_map(|it| &it.1.1).chain(own.map(|it| it.0)) {
            self.stirred.entry(*watcher).or_default().push(jobs);
        }
    }

    pub(super) fn look_again(&mut self, submission: u64) {
        self.stirred.entry(submission).or_default();
    }

    pub(super) fn is_stirred(&self) -> bool {
        !self.stirred.is_empty()
    }
}

impl Scheduler {
    /// As they are stored. Refuses any that is of no job.
    pub(super) fn read_conditions(
        &self,
        stated: Vec<Vec<api::Condition>>,
        job: &Job,
    ) -> std::result::Result<Vec<Vec<Condition>>, Fault> {
        let invalid = |message: String| Fault::from(Failure::Invalid(message));
        let is_costly =
            |it: &&_| matches!(it, api::Condition::NamesakesEnded | api::Condition::Counterpart(_));
        if stated.iter().flatten().filter(is_costly).count() > MOST_COSTLY {
            return Err(invalid(format!(
                "a job may have at most {MOST_COSTLY} dependencies on namesakes or counterparts"
            )));
        }
        let mut all = Vec::new();
        for choices in stated.into_iter().filter(|it| !it.is_empty()) {
            let read = |condition: &api::Condition| match *condition {
                api::Condition::Time(time) => Ok(Condition::Time(time)),
                api::Condition::Started(job, delay_ms) => Ok(Condition::Started(job, delay_ms)),
                api::Condition::Ended(job) => Ok(Condition::Ended(job)),
                api::Condition::Succeeded(job) => Ok(Condition::Succeeded(job)),
                api::Condition::Failed(job) => Ok(Condition::Failed(job)),
                api::Condition::Counterpart(job) if choices.len() == 1 => {
                    Ok(Condition::Counterpart(job))
                }
                _ => Err(invalid(
                    "a dependency on namesakes or on counterparts cannot be one of several choices"
                        .to_owned(),
                )),
            };
            match choices[..] {
                [api::Condition::NamesakesEnded] => {
                    all.extend(self.namesakes(job)?.map(|it| vec![Condition::Ended(it)]))
                }
                _ => all.push(choices.iter().map(read).try_collect()?),
            }
        }
        if all.iter().flatten().count() > MOST_CONDITIONS {
            return Err(invalid(format!("a job may depend on at most {MOST_CONDITIONS} others")));
        }
        for id in
            all.iter().flatten().filter_map(|&it| subject(it)).chain(job.after.iter().copied())
        {
            self.store.submission(id)?.ok_or_else(|| {
                invalid(format!("cannot run after job {id}: there is no such job"))
            })?;
        }
        Ok(all)
    }

    fn namesakes(&self, job: &Job) -> Result<impl Iterator<Item = u64> + use<>> {
        let search = Search {
            stages: vec![Stage::Pending, Stage::Running],
            user: Some(&job.user),
            words: job.name.iter().flat_map(|it| it.split_whitespace().take(1)).collect(),
            ..Search::default()
        };
        let (mut ids, mut from) = (Vec::new(), Some(0));
        while let Some(start) = from {
            from = self.store.search(&search, start, PAGE, |found| {
                ids.extend((found.job.name == job.name).then_some(found.id));
                Ok(())
            })?;
        }
        Ok(ids.into_iter())
    }

    /// For a submission that the engine has just been given.
    pub(super) fn bar(&mut self, submission: &Submission, now: Time) -> Result<()> {
        let Some(first) = submission.job.conditions.first() else { return Ok(()) };
        let jobs = crate::convert::job_range(submission.tasks.clone());
        self.engine.hold(now, jobs);
        let barrier = Barrier {
            tasks: offsets(submission, jobs),
            first_task: jobs.first.0,
            unmet: Some(first.clone()),
        };
        self.conditions.barriers.insert(submission.id, barrier);
        for id in submission.job.conditions.iter().flatten().filter_map(|&it| subject(it)) {
            let awaited = self.store.submission(id)?.filter(|it| !listing::tally(it).is_over());
            if let Some(awaited) = awaited {
                let (_, watchers) = self
                    .conditions
                    .watchers
                    .entry(awaited.id)
                    .or_insert((*awaited.tasks.end(), BTreeSet::new()));
                watchers.insert(submission.id);
            }
        }
        self.conditions.look_again(submission.id);
        Ok(())
    }

    pub(super) fn barred(&self, submission: u64) -> RoaringBitmap {
        self.conditions.barriers.get(&submission).map(|it| it.tasks.clone()).unwrap_or_default()
    }

    /// The kind of wait and the reason, of each of these that waits for a condition and that
    /// nobody has held too.
    pub(crate) fn unmet_conditions(
        &self,
        jobs: impl IntoIterator<Item = JobId>,
    ) -> BTreeMap<JobId, (&'static str, String)> {
        let barred = jobs.into_iter().filter_map(|job| {
            let (&submission, barrier) = self.conditions.barriers.range(..=job.0).next_back()?;
            let offset = u32::try_from(job.0.checked_sub(barrier.first_task)?).ok()?;
            barrier.tasks.contains(offset).then_some((job, submission, offset, barrier))
        });
        let barred = barred.collect_vec();
        let Ok(held) = self.store.held_among(barred.iter().map(|it| it.1)) else {
            return BTreeMap::new();
        };
        let unheld = barred.into_iter().filter(|(_, submission, offset, _)| {
            held.get(submission).is_none_or(|held| !held.contains(*offset))
        });
        unheld.map(|(job, .., barrier)| (job, self.word_barrier(barrier))).collect()
    }

    fn word_barrier(&self, barrier: &Barrier) -> (&'static str, String) {
        let choices =
            barrier.unmet.iter().flatten().map(|&it| describe(it, self.clock.now())).join(", or ");
        let is_time = matches!(barrier.unmet.as_deref(), Some([Condition::Time(_)]));
        let awaited = if choices.is_empty() { "its counterpart to succeed" } else { &choices };
        (if is_time { "begin" } else { "dependency" }, format!("waiting for {awaited}"))
    }

    pub(super) fn review_conditions(&mut self) -> Result<()> {
        while let Some((id, changed)) = self.conditions.stirred.pop_first() {
            let Some(mut barrier) = self.conditions.barriers.remove(&id) else { continue };
            let Some(submission) = self.store.submission(id)? else { continue };
            if listing::tally(&submission).pending > 0 {
                self.review(&submission, &mut barrier, &changed)?;
            } else {
                barrier.tasks.clear();
            }
            if !barrier.tasks.is_empty() {
                self.conditions.barriers.insert(id, barrier);
                continue;
            }
            for awaited in submission.job.conditions.iter().flatten().filter_map(|&it| subject(it))
            {
                let watched = self.conditions.watchers.range_mut(..=awaited).next_back();
                let deserted = watched.and_then(|(&key, (_, all))| {
                    (all.remove(&id) && all.is_empty()).then_some(key)
                });
                if let Some(key) = deserted {
                    drop(self.conditions.watchers.remove(&key));
                }
            }
        }
        Ok(())
    }

    fn review(
        &mut self,
        submission: &Submission,
        barrier: &mut Barrier,
        changed: &[JobRange],
    ) -> Result<()> {
        let (lists, was_open) = (&submission.job.conditions, barrier.unmet.take().is_none());
        let mut worst = Outlook::Met;
        for choices in lists.iter().filter(|it| !was_open && counterpart(it, submission).is_none())
        {
            let each =
                choices.iter().map(|&it| outlook(&self.store, it, self.clock.now().millis()));
            let best = each.process_results(|it| it.min())?.unwrap_or(Outlook::Met);
            if let Outlook::At(time) = best {
                self.timers.insert((Time::from_millis(time), Timer::Conditions(submission.id)));
            }
            barrier.unmet =
                barrier.unmet.take().or((best != Outlook::Met).then(|| choices.clone()));
            worst = worst.max(best);
        }
        let (met, hopeless) = match worst {
            Outlook::Met => self.judge_tasks(submission, barrier, was_open.then_some(changed))?,
            Outlook::Never => (RoaringBitmap::new(), barrier.tasks.clone()),
            _ => return Ok(()),
        };
        barrier.tasks -= &met | &hopeless;
        self.is_changed = true;
        let now = self.clock.now();
        for jobs in runs(submission, &(met - self.store.held(submission.id)?)) {
            self.engine.release(now, jobs);
        }
        for jobs in runs(submission, &hopeless) {
            self.engine.cancel(now, jobs);
        }
        self.carry_out_effects_of(&CancellationCause::Conditions)
    }

    /// Those whose counterparts have all succeeded, and those of which one never will. With `changed`,
    /// only the counterparts of those jobs need be looked at.
    fn judge_tasks(
        &self,
        submission: &Submission,
        barrier: &Barrier,
        changed: Option<&[JobRange]>,
    ) -> Result<(RoaringBitmap, RoaringBitmap)> {
        let awaited = submission.job.conditions.iter().filter_map(|it| counterpart(it, submission));
        let arrays: Vec<_> =
            awaited.filter_map(|id| self.store.submission(id).transpose()).try_collect()?;
        if arrays.is_empty() {
            return Ok((barrier.tasks.clone(), RoaringBitmap::new()));
        }
        let is_over = |it: &Submission| listing::tally(it).is_over();
        let candidates = match changed.filter(|_| !arrays.iter().any(is_over)) {
            None => barrier.tasks.clone(),
            Some(changed) => {
                let jobs = changed.iter().flat_map(|it| it.first.0..=it.last().0);
                let indexes = jobs
                    .filter_map(|job| arrays.iter().find(|it| it.tasks.contains(&job))?.index(job));
                let tasks = indexes.filter_map(|it| submission.task_at(it));
                tasks.map(|it| (it - barrier.first_task) as u32).collect::<RoaringBitmap>()
                    & &barrier.tasks
            }
        };
        let (mut met, mut hopeless) = (RoaringBitmap::new(), RoaringBitmap::new());
        for offset in candidates {
            let index = submission.index(barrier.first_task + u64::from(offset));
            let of = |array: &Submission| match index.and_then(|it| array.task_at(it)) {
                None => outlook(&self.store, Condition::Succeeded(array.id), 0),
                Some(_) if listing::tally(array).ended() == 0 => Ok(Outlook::Open),
                Some(task) => Ok(match self.store.course(task..=task)?.verdict_of(task) {
                    Some(Verdict::Succeeded) => Outlook::Met,
                    Some(Verdict::Failed | Verdict::Cancelled) => Outlook::Never,
                    Some(Verdict::Requeued) | None => Outlook::Open,
                }),
            };
            let worst = arrays.iter().map(of).process_results(|it| it.max())?;
            met.extend((worst == Some(Outlook::Met)).then_some(offset));
            hopeless.extend((worst == Some(Outlook::Never)).then_some(offset));
        }
        Ok((met, hopeless))
    }
}
