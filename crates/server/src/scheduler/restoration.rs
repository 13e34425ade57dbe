//! Squares a state that was restored from a backup with what the nodes have run since.
//!
//! A job that waited in the backup may be running on any node, so nothing starts until all have
//! said what they run.

use std::collections::BTreeMap;

use apportion_api::keeper::Place;
use apportion_store::Result;
use apportion_store::records::{Attempt, Command, End, Ending, Trust, Verdict};
use itertools::Itertools;

use super::agents::another_folder;
use super::nodes::{Admission, Node};
use super::{Fault, MOST_NAMED, Scheduler};
use crate::listing;

const PAGE: u32 = 4096;

/// A node that claims more attempts since the backup is not believed.
const MOST_UNRECORDED: u32 = 1000;

/// A job's latest attempt that any node has: its number, and its place on each.
type Sighting = (u32, Vec<(Place, String)>);

fn inventory_of(node: &Node) -> Option<&[apportion_api::keeper::Holding]> {
    match &node.agent.as_ref()?.admission {
        Admission::Waiting(inventory) => Some(inventory),
        _ => None,
    }
}

impl Scheduler {
    /// The nodes that have yet to say.
    fn awaited_nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes
            .iter()
            .filter(|node| node.runs_jobs() && !node.is_for_pods() && inventory_of(node).is_none())
    }

    /// Why nothing starts, while there are any.
    pub(super) fn unsettled(&self) -> Option<String> {
        self.restoration?;
        let awaited = self.awaited_nodes().take(MOST_NAMED).map(Node::name).join(", ");
        let remedy = match self.awaited_nodes().find(|it| it.is_in_another_folder) {
            Some(node) => another_folder(node.name()),
            None => "`apportion node remove` any that is off or revoked".to_owned(),
        };
        Some(format!(
            "after a restore, nothing starts until every node has reported or been removed; \
             awaited: {awaited}; {remedy}"
        ))
    }

    /// Does nothing while there are any.
    pub(super) fn settle_restoration(&mut self) -> std::result::Result<(), Fault> {
        if self.restoration.is_none() || self.awaited_nodes().next().is_some() {
            return Ok(());
        }
        let mut sightings = BTreeMap::<u64, Sighting>::new();
        for node in self.nodes.iter() {
            for holding in inventory_of(node).unwrap_or_default() {
                let sighting = sightings.entry(holding.attempt.job).or_default();
                if holding.attempt.number > sighting.0 {
                    *sighting = (holding.attempt.number, Vec::new());
                }
                sighting.1.extend(
                    (holding.attempt.number == sighting.0)
                        .then(|| (holding.place.clone(), node.name().to_owned())),
                );
            }
        }
        let mut held = 0;
        for (job, running) in std::mem::take(&mut self.running) {
            let seen = sightings.get(&job.0).map_or(0, |sighting| sighting.0);
            if seen != running.number && !self.pods.has(job) {
                let is_cancelled = running.is_cancelled();
                self.charge_until(&running, self.restoration.map_or(0, |it| it.backed_up))?;
                let mut record = running.record;
                record.end = Some(self.unrecorded_end(
                    record.started,
                    if is_cancelled { Ending::Cancelled } else { Ending::Unrecorded },
                ));
                self.store.update_attempt(running.submission, job.0, running.number, &record)?;
                if is_cancelled {
                    self.engine.finish(self.clock.now(), job, apportion_engine::Outcome::Failed);
                } else if seen < running.number {
                    // It has very likely finished, and only its owner can say whether to run it again.
                    self.mark_held(job.0, true)?;
                    held += 1;
                }
            }
        }
        self.carry_out_effects(None)?;
        let adopted = sightings
            .into_iter()
            .map(|(job, it)| self.adopt(job, it).map(u64::from))
            .sum::<Result<u64>>()?;
        let doubtful = self.review_waiting()?;
        if doubtful > 0 {
            self.store.set_paused(true)?;
            tracing::warn!(
                "cycles are paused, because jobs that waited in the backup ({doubtful}) may have run since; \
                 invite any node that joined after it, cancel what must not run again, and run `apportion cycle resume`"
            );
        }
        self.store.set_restoration(None)?;
        let usage = self.engine.usage_snapshot(self.clock.now());
        self.restore(Some(usage)).map_err(Fault::Broken)?;
        tracing::info!(
            "every node has reported since the restore; jobs running: {}, of which {adopted} started after the backup; \
             held because they ended after it: {held}",
            self.running.len()
        );
        // They join in the ordinary way, and say again how far each attempt has got.
        self.hang_up_on_all();
        Ok(())
    }

    /// Counts those of the backup's jobs that would start. Any may have run since, so none will empty its log.
    fn review_waiting(&mut self) -> Result<u64> {
        let (mut waiting, mut from) = (0, 0);
        let first_new = self.restoration.map_or(0, |restoration| restoration.first_id);
        while let submissions @ [.., last] = &self.store.submissions(from, false, PAGE)?[..] {
            for submission in
                submissions.iter().filter(|it| it.id < first_new && it.job.pods.is_none())
            {
                waiting += listing::tally(submission)
                    .pending
                    .saturating_sub(self.store.held(submission.id)?.len());
                let command = Command { append: true, ..self.store.command(submission.id)? };
                self.store.set_command(submission.id, &command)?;
            }
            from = last.tasks.end() + 1;
        }
        Ok(waiting)
    }

    /// A node that was revoked after the backup is not in it, so none keeps the power to stay.
    pub(super) fn withdraw_powers(&mut self) -> Result<()> {
        for key in self.nodes.keys() {
            if let Some(enrolment) =
                self.nodes[key].record.enrolment.as_mut().filter(|it| it.trust == Trust::Admins)
            {
                enrolment.trust = Trust::Users;
                self.save_node(key)?;
                let name = self.nodes[key].name();
                tracing::warn!(
                    "since the restore, {name} is trusted only for users; `apportion node trust admins {name}` undoes that"
                );
            }
        }
        self.store.commit().map(drop)
    }

    fn unrecorded_end(&self, started: u64, ending: Ending) -> End {
        End {
            at: self.clock.now().millis().max(started),
            ending,
            exit_code: None,
            peak_memory: None,
            cpu_ms: None,
            opened_log: true,
        }
    }

    fn mark_held(&mut self, job: u64, is_held: bool) -> Result<()> {
        let stored = self.store.stored(job)?;
        let (mut held, offset) = (self.store.held(stored.id)?, (job - stored.tasks.start()) as u32);
        let is_changed = if is_held { held.insert(offset) } else { held.remove(offset) };
        if is_changed { self.store.set_held(stored.id, &held) } else { Ok(()) }
    }

    /// Records an attempt that began after the backup, of a job that waits in it.
    fn adopt(&mut self, job: u64, (number, mut places): Sighting) -> Result<bool> {
        let Some(mut stored) = self.store.submission(job)?.filter(|it| it.tasks.contains(&job))
        else {
            return Ok(false);
        };
        let course = self.store.course(job..=job)?;
        let known = course.attempts_of(job).len() as u32;
        let waits =
            course.verdict_of(job).map_or(known == 0, |verdict| verdict == Verdict::Requeued);
        places.sort_by_key(|(place, _)| place.rank);
        let is_whole = places.iter().map(|(place, _)| place.rank).eq(0..stored.job.nodes);
        if !waits || !is_whole || !(known + 1..=known + MOST_UNRECORDED).contains(&number) {
            return Ok(false);
        }
        let record = Attempt {
            started: self.clock.now().millis(),
            revision: stored.job.former.len() as u32,
            nodes: places.into_iter().map(|(place, node)| (node, place.gpus)).collect_vec(),
            booked_memory: stored.job.memory.unwrap_or(0),
            ..Attempt::default()
        };
        for missed in known + 1..number {
            self.store.start_attempt(stored.id, job, &record)?;
            let ended = Attempt {
                end: Some(self.unrecorded_end(record.started, Ending::Unrecorded)),
                ..record.clone()
            };
            self.store.update_attempt(stored.id, job, missed, &ended)?;
        }
        self.store.start_attempt(stored.id, job, &record)?;
        // That it started shows that nothing holds it back.
        stored.job.after.clear();
        stored.job.conditions.clear();
        self.store.update(&stored)?;
        self.mark_held(job, false).map(|()| true)
    }
}
