//! Whose fault it is when a launch fails, and what becomes of a node that keeps failing.
//!
//! A missing file may be a mistake in the job or a mount that one node has lost. Only other nodes
//! can tell which, so a few are asked whether they would have found it.

use std::time::Duration;

use apportion_api::keeper::{AttemptId, Exit, Obstacle, Order, Status};
use apportion_api::node::{LogFile, Needs, Question};
use apportion_engine::{JobId, Time};
use apportion_notation::quantity::show_duration;
use apportion_store::Result;
use apportion_store::records::Ending;

use super::agents::reported;
use super::nodes::{Failures, NodeKey};
use super::parts::Stage;
use super::questions::Asker;
use super::{Scheduler, Timer};

const WITNESSES: usize = 3;
/// A witness may itself hang on the mount.
const LONGEST_INQUEST: Duration = Duration::from_secs(5);
/// A node is set aside after this many failures of one job, or of any with no launch between them.
const FAILURES_TO_SET_ASIDE: u32 = 3;
const MOST_JOBS_COUNTED: usize = 1000;
/// It doubles with each further failure.
const FIRST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_mins(10);
/// From this attempt on, a failed launch is final, so that no job goes round for ever.
const LAST_ATTEMPT: u32 = 50;

#[derive(Debug)]
pub(super) struct Inquest {
    exit: Exit,
    ends: Time,
    awaited: usize,
    /// How many more witnesses have the files than lack them.
    margin: i32,
}

impl Scheduler {
    pub(super) fn open_inquest(&mut self, job: JobId, exit: Exit) -> Result<()> {
        let (launch, node) = (self.launch_for(job, 0)?, self.running[&job].parts[0].node);
        let origin = self.load(job)?.submission.job.origin.clone();
        // The machine that it came from has its files whether or not they are shared.
        let witnesses = self.nodes.after(node).filter(|&key| {
            let other = &self.nodes[key];
            other.has_joined()
                && other.accepts(launch.credentials.uid)
                && !other.is_origin(origin.as_deref())
        });
        let witnesses: Vec<_> =
            witnesses.take(if launch.may_relocate { 0 } else { WITNESSES }).collect();
        let needs = Needs {
            log: LogFile { credentials: launch.credentials, path: launch.output },
            directory: launch.command.directory.clone(),
            programs: launch.command.programs(),
        };
        for &witness in &witnesses {
            self.put_question(
                witness,
                Question::Witness(needs.clone()),
                Asker::Inquest(launch.attempt),
            );
        }
        let ends = self.clock.now() + LONGEST_INQUEST;
        self.timers.extend((!witnesses.is_empty()).then_some((ends, Timer::Inquest(job))));
        let inquest = Inquest { exit, ends, awaited: witnesses.len(), margin: 0 };
        *self.stage_mut(job, node) = Stage::Questioned(Box::new(inquest));
        self.close_inquest(job)
    }

    pub(super) fn hear_witness(&mut self, attempt: AttemptId, has_files: bool) -> Result<()> {
        let running =
            self.running.get_mut(&JobId(attempt.job)).filter(|it| it.number == attempt.number);
        if let Some(Stage::Questioned(inquest)) = running.map(|it| &mut it.parts[0].stage) {
            inquest.awaited = inquest.awaited.saturating_sub(1);
            inquest.margin += if has_files { 1 } else { -1 };
        }
        self.close_inquest(JobId(attempt.job))
    }

    /// Does nothing while there are witnesses to wait for.
    pub(super) fn close_inquest(&mut self, job: JobId) -> Result<()> {
        let Some(part) = self.running.get(&job).map(|running| &running.parts[0]) else {
            return Ok(());
        };
        let (node, Stage::Questioned(inquest)) = (part.node, &part.stage) else { return Ok(()) };
        if inquest.awaited > 0 && inquest.ends > self.clock.now() {
            return Ok(());
        }
        let (exit, is_nodes_fault) = (inquest.exit.clone(), inquest.margin > 0);
        let origin = self.load(job)?.submission.job.origin.clone();
        let is_unshared = matches!(exit.status, Status::NotLaunched(Obstacle::Directory, _))
            && !self.nodes[node].is_origin(origin.as_deref());
        *self.stage_mut(job, node) = if is_nodes_fault {
            self.blame(job, node, exit)
        } else if is_unshared {
            return self.launch_again(job);
        } else {
            Stage::ended(exit, None)
        };
        self.advance(job)
    }

    /// In its user's spare folder. Nothing of it has run, so it is still the same attempt.
    pub(super) fn launch_again(&mut self, job: JobId) -> Result<()> {
        let running = self.running.get_mut(&job).expect("it is running");
        (running.record.relocated, running.parts[0].stage) = (true, Stage::Absent);
        let (node, number) = (running.parts[0].node, running.number);
        self.store.update_attempt(running.submission, job.0, number, &running.record)?;
        self.order(node, Order::Forget(AttemptId { job: job.0, number }));
        self.advance(job)
    }

    /// Counts a failed launch against its node, and returns the end of that part.
    pub(super) fn blame(&mut self, job: JobId, key: NodeKey, exit: Exit) -> Stage {
        let Status::NotLaunched(obstacle, message) = &exit.status else {
            return Stage::ended(exit, None);
        };
        let (message, uid) = (reported(message), self.running[&job].uid);
        self.nodes[key].failures.users.insert(uid);
        let is_users_fault = self.excuse_nodes(uid);
        self.running.entry(job).and_modify(|running| running.must_be_held |= is_users_fault);
        let failures = &mut self.nodes[key].failures;
        // Launches that were already on their way say nothing new.
        if failures.set_aside_until.is_none() && !is_users_fault {
            if failures.by_job.len() >= MOST_JOBS_COUNTED {
                failures.by_job.pop_first();
            }
            let of_job = failures.by_job.entry(job).and_modify(|count| *count += 1).or_insert(1);
            failures.count = (failures.count + 1).max(*of_job);
            // A job's paths are not for everyone's eyes.
            failures.last = match obstacle {
                Obstacle::Node => message.clone(),
                _ => format!(
                    "it lacks files of job {job} that other nodes have; is a mount missing?"
                ),
            };
            if let Some(excess) = failures.count.checked_sub(FAILURES_TO_SET_ASIDE) {
                let pause =
                    FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(excess)).min(LONGEST_PAUSE);
                let until = *failures.set_aside_until.insert(self.clock.now() + pause);
                let news = format!("is set aside for {}: {}", show_duration(pause), failures.last);
                self.timers.insert((until, Timer::Probation(key)));
                self.refresh(key);
                match excess {
                    0 => self.announce_node(key, &news),
                    _ => tracing::warn!("{} {news}", self.nodes[key].name()),
                }
            }
        }
        let fate = Ending::NodeFault(self.nodes[key].name().to_owned(), message);
        Stage::ended(exit, (self.running[&job].number < LAST_ATTEMPT).then_some(fate))
    }

    /// Whether it is one user who cannot launch, rather than nodes: several fail that user and no
    /// other, and none runs a job of theirs. If so, they take jobs again at once.
    fn excuse_nodes(&mut self, uid: u32) -> bool {
        let mut keys = self.nodes.keys();
        keys.retain(|&key| self.nodes[key].accepts(uid));
        let enough = (keys.len() / 2 + 1).clamp(2, WITNESSES);
        keys.retain(|&key| self.nodes[key].failures.users.iter().eq([&uid]));
        if keys.len() < enough || self.running.values().any(|it| it.uid == uid && it.log_is_open) {
            return false;
        }
        for key in keys {
            self.nodes[key].failures = Failures { users: [uid].into(), ..Failures::default() };
            self.refresh(key);
        }
        true
    }

    pub(super) fn note_launch(&mut self, job: JobId, key: NodeKey) {
        self.nodes[key].failures.users.remove(&self.running[&job].uid);
        if self.nodes[key].failures.set_aside_until.is_none() {
            self.nodes[key].failures.count = 0;
        }
    }

    /// One more failure sets it aside again, for longer.
    pub(super) fn begin_probation(&mut self, key: NodeKey) {
        let now = self.clock.now();
        self.nodes[key].failures.set_aside_until.take_if(|until| *until <= now);
        self.refresh(key);
    }
}
