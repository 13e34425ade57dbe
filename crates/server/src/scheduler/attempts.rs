//! Attempts that are under way: from the engine's effects, to their keepers' word that they ended.

use std::collections::BTreeSet;
use std::time::Duration;

use apportion_api::keeper::{self, AttemptId, Exit, Order, Status};
use apportion_api::node::Question;
use apportion_api::{JobRow, State};
use apportion_engine::{Amounts, Cancellation, Effect, JobId, JobRange, NodeId, Outcome, names};
use apportion_notation::explain::counted;
use apportion_store::records::{
    self, Attempt, CancellationCause, Change, End, Ending, Eviction, Stop, StopCause, Submission,
    Verdict,
};
use apportion_store::{Account, Result, Submissions};
use itertools::Itertools;
use smallvec::SmallVec;

use super::Scheduler;
use super::agents::reported;
use super::parts::{Part, Stage};
use super::questions::Awaited;
use crate::convert;

/// The longest that a job has between the signal and the kill, when it is cancelled or out of time.
const LONGEST_STOP_GRACE: Duration = Duration::from_secs(5);

const MOST_CPUS: u64 = 10_000;
/// One job's failure may cancel a million.
const MOST_READ_AT_ONCE: usize = 1024;

#[derive(Debug)]
pub(super) struct Running {
    pub(super) submission: u64,
    pub(super) number: u32,
    pub(super) uid: u32,
    /// On each node.
    pub(super) millicpus: u64,
    /// The same, of those that are not built in.
    pub(super) resources: Amounts,
    pub(super) account: Account,
    /// In the order of the record's nodes.
    pub(super) parts: SmallVec<Part, 1>,
    pub(super) record: Attempt,
    /// Until then, a file of the log's name may be some earlier job's.
    pub(super) log_is_open: bool,
    /// Of GPUs that it leaves unused.
    pub(super) was_warned: bool,
    /// It would only fail to launch again.
    pub(super) must_be_held: bool,
    notify: bool,
    pub(super) once: bool,
}

impl Running {
    pub(super) fn new(
        stored: &Submission,
        number: u32,
        parts: SmallVec<Part, 1>,
        record: Attempt,
    ) -> Self {
        let job = stored.job.during(&record);
        Self {
            submission: stored.id,
            number,
            uid: stored.uid,
            millicpus: job.millicpus,
            resources: job.resources.clone(),
            account: convert::account(job),
            parts,
            record,
            log_is_open: false,
            was_warned: false,
            must_be_held: false,
            notify: stored.job.notify,
            once: stored.job.once,
        }
    }

    /// What it is booked on the node of this rank.
    pub(super) fn booked(&self, rank: usize) -> Amounts {
        let built_in = [
            (names::CPU, self.millicpus),
            (names::MEMORY, self.record.booked_memory),
            (names::GPU, self.record.nodes[rank].1.len() as u64),
        ];
        self.resources
            .clone()
            .into_iter()
            .chain(built_in.map(|it| (it.0.to_owned(), it.1)))
            .collect()
    }

    pub(super) fn is_cancelled(&self) -> bool {
        matches!(self.record.stop, Some(Stop { cause: StopCause::Cancelled { .. }, .. }))
    }
}

impl Scheduler {
    /// Records what the engine has decided, and queues the orders. `by` is who cancelled, if anyone.
    pub(super) fn carry_out_effects(&mut self, by: Option<&str>) -> Result<()> {
        self.carry_out_effects_of(&CancellationCause::By(by.unwrap_or_default().to_owned()))
    }

    /// The same, with the cause of any cancellation that was asked for.
    pub(super) fn carry_out_effects_of(&mut self, asked: &CancellationCause) -> Result<()> {
        self.carry_out_effects_on(&Submissions::default(), asked)
    }

    /// The same, where some of the submissions have just been read.
    pub(super) fn carry_out_effects_on(
        &mut self,
        known: &Submissions,
        asked: &CancellationCause,
    ) -> Result<()> {
        let by = || match asked {
            CancellationCause::By(user) => user.clone(),
            _ => "the server".to_owned(),
        };
        let mut cancelled = Vec::new();
        for effect in self.engine.take_effects() {
            let Some(effect) = self.frameworks.intercept(effect, self.clock.now()) else {
                continue;
            };
            match effect {
                Effect::Start { job, parts } if self.turns_down(job, &parts)? => {}
                Effect::Start { job, parts } => {
                    let booked_memory = self.engine.amount(&parts[0].amounts, names::MEMORY);
                    self.start(
                        job,
                        &parts.into_iter().map(|it| (it.node, it.gpus)).collect_vec(),
                        booked_memory,
                    )?
                }
                Effect::Evict(eviction) => {
                    let cause =
                        StopCause::Evicted { claimant: eviction.claimant.0, loan: eviction.loan };
                    self.stop(eviction.job, cause, eviction.grace)?;
                }
                Effect::Stop(job) => {
                    self.stop(job, StopCause::Cancelled { by: by() }, self.stop_grace())?
                }
                Effect::Cancelled { jobs, cause } => cancelled.push((jobs, cause)),
            }
        }
        // Events and rows go in the order of ids, whichever job was cancelled first.
        cancelled.sort_unstable_by_key(|it| it.0.first);
        self.record_cancellations(&cancelled, known, asked)?;
        self.order_stops()
    }

    fn record_cancellations(
        &mut self,
        cancelled: &[(JobRange, Cancellation)],
        known: &Submissions,
        asked: &CancellationCause,
    ) -> Result<()> {
        let mut to_announce = BTreeSet::new();
        for part in cancelled.chunks(MOST_READ_AT_ONCE) {
            let unknown = part.iter().map(|it| it.0.first.0).filter(|&it| known.of(it).is_none());
            let read = self.store.submissions_of(&unknown.collect_vec())?;
            for &(jobs, cause) in part {
                let cause = match cause {
                    Cancellation::Requested => asked.clone(),
                    Cancellation::Dependency(job) => CancellationCause::Dependency(job.0),
                };
                let record = records::Cancellation { at: self.clock.now().millis(), cause };
                let stored =
                    known.of(jobs.first.0).map_or_else(|| read.stored(jobs.first.0), Ok)?;
                self.store.cancel(stored.id, convert::ids(jobs), &record)?;
                self.pods.cancel(jobs.first, &record);
                self.count_cancelled(&convert::account(&stored.job), jobs.count.into())?;
                self.note_jobs(Change::Cancelled, jobs, &stored.job.user);
                to_announce.extend(stored.job.notify.then_some(stored.id));
            }
        }
        to_announce.into_iter().try_for_each(|submission| self.announce_end(submission))
    }

    pub(super) fn stop_grace(&self) -> Duration {
        self.engine.policy().reclaim.grace.min(LONGEST_STOP_GRACE)
    }

    pub(super) fn start(
        &mut self,
        job: JobId,
        parts: &[(NodeId, Vec<u32>)],
        booked_memory: u64,
    ) -> Result<()> {
        self.load(job)?;
        let stored = &self.loaded.as_ref().expect("just loaded").submission;
        let node = |(node, gpus): &(NodeId, Vec<u32>)| {
            (self.engine.node_name(*node).to_owned(), gpus.clone())
        };
        let record = Attempt {
            started: self.clock.now().millis(),
            revision: stored.job.former.len() as u32,
            nodes: parts.iter().map(node).collect(),
            booked_memory,
            ..Attempt::default()
        };
        let number = self.store.start_attempt(stored.id, job.0, &record)?;
        let part =
            |(node, _): &(NodeId, _)| Part { node: self.nodes.by_id[node], stage: Stage::Absent };
        let (running, submitted) = (
            Running::new(stored, number, parts.iter().map(part).collect(), record),
            stored.job.submitted,
        );
        if number == 1 {
            self.count_first_start(&running.account, submitted)?;
        }
        self.note_jobs(Change::Started, job.into(), &running.account.user);
        self.enter_running(job, running);
        self.usage_is_stale = true;
        self.advance(job)
    }

    pub(super) fn enter_running(&mut self, job: JobId, running: Running) {
        for part in &running.parts {
            let node = &mut self.nodes[part.node];
            node.jobs
                .extend((!running.record.removed_nodes.contains(&node.record.name)).then_some(job));
        }
        self.running.insert(job, running);
    }

    pub(super) fn stop(&mut self, job: JobId, cause: StopCause, grace: Duration) -> Result<()> {
        let running = self.running.get_mut(&job).expect("only what was started is stopped");
        running.record.stop =
            Some(Stop { grace_ms: grace.as_millis() as u64, cause: cause.clone() });
        self.store.update_attempt(running.submission, job.0, running.number, &running.record)?;
        let (user, started) = (running.account.user.clone(), running.record.started);
        if matches!(cause, StopCause::Evicted { .. } | StopCause::Drained { .. }) {
            self.note_jobs(Change::Evicting, job.into(), &user);
        }
        if let StopCause::Evicted { claimant, .. } = cause {
            self.note_eviction(Eviction {
                at: self.clock.now().millis(),
                job: job.0,
                user,
                started,
                claimant,
            });
        }
        self.stopped.push(job);
        Ok(())
    }

    /// Gives the orders for the stops that have been recorded. That ends at once an attempt of which
    /// nothing was launched, so it waits until all effects are on record.
    pub(super) fn order_stops(&mut self) -> Result<()> {
        for job in std::mem::take(&mut self.stopped) {
            if self.running.contains_key(&job) {
                self.advance(job)?;
            }
        }
        Ok(())
    }

    /// Stops a job without a record, for when none can be written.
    pub(super) fn order_cancellation(&mut self, job: JobId) {
        let running = &self.running[&job];
        let (attempt, grace_ms) = (
            AttemptId { job: job.0, number: running.number },
            self.stop_grace().as_millis() as u64,
        );
        self.order(
            running.parts[0].node,
            Order::Stop { attempt, cause: keeper::StopCause::Cancelled, grace_ms },
        );
    }

    /// Every part of it has ended.
    pub(super) fn end(&mut self, job: JobId) -> Result<()> {
        let is_cancelled = self.running[&job].is_cancelled();
        let mut running = self.running.remove(&job).expect("it is running");
        let Running { submission, number, ref mut record, ref parts, must_be_held, notify, .. } =
            running;
        let ends =
            parts.iter().zip(&record.nodes).filter_map(|(part, (node, _))| match &part.stage {
                Stage::Ended(end) => {
                    Some((&end.0, end.1.clone().or_else(|| ending_of(&end.0, node)), node))
                }
                _ => None,
            });
        let ends: Vec<_> = ends.collect();
        let (first, now) = (ends[0].0, self.clock.now());
        let ending = ends[0].1.clone().unwrap_or_else(|| ending_by_peers(&ends[1..]));
        let is_final = matches!(ending.verdict(), Verdict::Succeeded | Verdict::Failed);
        let ending = if record.must_run_again && is_final { Ending::Requeued } else { ending };
        let ending = if is_cancelled && ending.verdict() == Verdict::Requeued {
            Ending::Cancelled
        } else {
            ending
        };
        let (outcome, change) = match ending.verdict() {
            Verdict::Succeeded => (Outcome::Succeeded, Change::Succeeded),
            Verdict::Failed => (Outcome::Failed, Change::Failed),
            Verdict::Cancelled => (Outcome::Failed, Change::Cancelled),
            Verdict::Requeued => (Outcome::Requeued, Change::Requeued),
        };
        let at =
            first.elapsed_ms.map_or(u64::MAX, |elapsed| record.started.saturating_add(elapsed));
        let Exit { peak_memory, opened_log, .. } = *first;
        let (exit_code, each) = (first.status.code(), ends.iter().map(|end| end.0.cpu_ms));
        // A node is not believed to have used more than the largest could.
        let most_ms =
            (now.millis().saturating_sub(record.started) + 1000).saturating_mul(MOST_CPUS);
        let cpu_ms = each.map(|it| it.filter(|&it| it <= most_ms)).sum();
        record.end = Some(End {
            // The clock may have been set back while the server was down.
            at: at.min(now.millis()).max(record.started),
            ending,
            exit_code,
            peak_memory,
            cpu_ms,
            opened_log,
        });
        self.store.update_attempt(submission, job.0, number, record)?;
        self.charge_ended(&running)?;
        self.note_jobs(change, job.into(), &running.account.user);
        self.engine.finish(now, job, outcome);
        if must_be_held && outcome == Outcome::Requeued {
            self.set_held(&[(job.into(), &self.store.stored(submission)?)], true)?;
        }
        for (part, (_, gpus)) in running.parts.iter().zip(&running.record.nodes) {
            self.nodes[part.node].jobs.remove(&job);
            self.nodes[part.node].unused_gpus.remove(&job);
            self.order(part.node, Order::Forget(AttemptId { job: job.0, number }));
            if !gpus.is_empty() {
                self.review_gpus(part.node)?;
            }
        }
        self.usage_is_stale = true;
        if running.once && outcome == Outcome::Requeued {
            self.engine.cancel(now, job.into());
            return self.carry_out_effects_of(&CancellationCause::Once);
        }
        if notify {
            self.announce_end(submission)?;
        }
        self.carry_out_effects(None)
    }

    /// Asks each of a running job's nodes what it uses there.
    pub(crate) fn ask_consumption(&mut self, job: JobId) -> Vec<Awaited> {
        let Some(running) = self.running.get(&job) else { return Vec::new() };
        let (attempt, nodes) =
            (AttemptId { job: job.0, number: running.number }, running.record.nodes.clone());
        nodes.iter().map(|(node, _)| self.ask(node, Question::Consumption(attempt))).collect()
    }

    /// False for a job that is running and may have yet to open its log.
    pub(crate) fn log_is_ready(&self, job: JobId) -> bool {
        let is_settled =
            |it: &Running| it.log_is_open || matches!(it.parts[0].stage, Stage::Unknown);
        self.running.get(&job).is_none_or(is_settled)
    }

    /// Adds to a running job's row what only its nodes can say.
    pub(crate) fn annotate(&self, row: &mut JobRow) {
        let running = self.running.get(&JobId(row.id)).filter(|_| row.state == State::Running);
        let silence = running
            .and_then(|it| self.silent_node(it))
            .map(|node| format!("{node} is out of contact"));
        row.unused_gpus = self.unused_gpus(JobId(row.id));
        let waste = (row.unused_gpus > 0)
            .then(|| format!("leaves {} unused", counted(u64::from(row.unused_gpus), "GPU")));
        let reasons: Vec<_> = [row.reason.take(), silence, waste].into_iter().flatten().collect();
        row.reason = (!reasons.is_empty()).then(|| reasons.join("; "));
    }
}

/// The keeper says whether a stop came in time to matter: a job that had already ended by itself
/// keeps its result. `None` for a part that was stopped because another had ended.
fn ending_of(exit: &Exit, node: &str) -> Option<Ending> {
    Some(match (exit.stopped, &exit.status) {
        (Some(keeper::StopCause::PeerEnded), _) => return None,
        (Some(keeper::StopCause::Cancelled), _) => Ending::Cancelled,
        (Some(keeper::StopCause::OutOfMemory), _) => Ending::OutOfMemory,
        (Some(keeper::StopCause::TimeLimit), _) => Ending::TimeLimit,
        (Some(keeper::StopCause::Evicted), _) => Ending::Evicted,
        (Some(keeper::StopCause::Requeued), _) => Ending::Requeued,
        (Some(keeper::StopCause::LeaseEnded), _) => Ending::LeaseEnded(node.to_owned()),
        (None, &Status::Exited(code)) => Ending::Exited(code),
        (None, &Status::Signalled(signal)) => Ending::Signalled(signal),
        (None, Status::NotLaunched(_, message)) => Ending::NotLaunched(reported(message)),
        (None, Status::Unknown) => Ending::Unknown,
        (None, Status::Rebooted) => Ending::Rebooted,
    })
}

/// If no part says that it ended first, that part's record was lost in a restart of its node.
fn ending_by_peers(peers: &[(&Exit, Option<Ending>, &String)]) -> Ending {
    match peers.iter().find_map(|(_, ending, node)| Some((ending.clone()?, node))) {
        Some((Ending::Exited(_) | Ending::Signalled(_) | Ending::Unknown, node)) => {
            Ending::PeerEnded((*node).clone())
        }
        Some((ending, _)) => ending,
        None => Ending::Rebooted,
    }
}
