//! One attempt, from its launch until nothing of it is left.

use apportion_api::keeper::{Exit, Launch, Status, StopCause};
use apportion_api::{Audience, Consumption};
use rustix::process::{Pid, Signal};

use super::journal::{Record, Slot};
use super::kernel::{Failure, Kernel};
use crate::hook;

/// An attempt that ends sooner than this costs no message but its exit.
const ANNOUNCE_AFTER_MS: u64 = 20;
/// What a launch takes beyond this, as in a hook, does not count against its time limit.
const USUAL_LAUNCH_MS: u64 = 100;
/// How long other processes may outlast the first, as a `tee` must that has its last output.
const LINGER_MS: u64 = 1000;
/// How often memory is looked at, and a process that is not our child is looked for.
const WATCH_PERIOD_MS: u64 = 200;
/// How often memory is sampled just to report its peak.
const SAMPLE_PERIOD_MS: u64 = 2000;

/// A launch that has not got as far as its program.
#[derive(Debug)]
pub(super) struct Pending {
    pub(super) launch: Box<Launch>,
    /// How often the node has been too short of something for it.
    pub(super) tries: u32,
}

#[derive(Debug)]
pub(super) struct Attempt {
    pub(super) slot: Slot,
    pub(super) record: Record,
    /// Kept until its program has started, in case the launch must be tried again.
    pub(super) launching: Option<Pending>,
    /// A predecessor started it, so its first process is not our child.
    pub(super) orphaned: bool,
    /// What became of its first process.
    pub(super) status: Option<Status>,
    /// Its other processes that are our own children: steps, and with no cgroup, orphans.
    pub(super) strays: Vec<Pid>,
    pub(super) sampled_peak: u64,
    /// Of those of its processes that we have reaped.
    pub(super) reaped_cpu_ms: u64,
    /// Of all of them, when they were last signalled. Parents that die then wait for no children.
    sampled_cpu_ms: u64,
    pub(super) next_look_ms: u64,
    warned: bool,
    /// Doubles while processes are slow to die.
    kill_pause_ms: u64,
}

/// What a look at an attempt found.
#[derive(Debug)]
pub(super) enum Finding {
    Nothing,
    Started,
    /// The node was short of something, and nothing ran.
    TryAgain(Pending, Failure),
    Ended(Exit),
}

/// A client waits for word that its terminal has started, and a job's first node for the others.
fn next_launch_look_ms(record: &Record, now_ms: u64) -> u64 {
    let is_awaited = record.has_terminal || record.place.rank > 0;
    let eager_ms = (now_ms.saturating_sub(record.started_ms) / 2).clamp(1, ANNOUNCE_AFTER_MS);
    now_ms + if is_awaited { eager_ms } else { ANNOUNCE_AFTER_MS }
}

impl Attempt {
    pub(super) fn new(slot: Slot, record: Record, launching: Option<Pending>) -> Self {
        Self {
            slot,
            orphaned: launching.is_none(),
            launching,
            status: None,
            strays: Vec::new(),
            sampled_peak: 0,
            reaped_cpu_ms: 0,
            sampled_cpu_ms: 0,
            next_look_ms: next_launch_look_ms(&record, record.started_ms),
            warned: false,
            kill_pause_ms: 1,
            record,
        }
    }

    /// Its first process, while that is our child and has not been reaped.
    pub(super) fn child(&self) -> Option<Pid> {
        self.record.first_process().filter(|_| !self.orphaned && self.status.is_none())
    }

    fn members(&self, kernel: &impl Kernel) -> Vec<Pid> {
        let children = || self.strays.iter().copied().chain(self.child());
        let mut members = match &self.record.quarters.cgroup {
            Some(cgroup) => cgroup.members(),
            None if self.orphaned => kernel.orphans(&self.record),
            None => kernel.with_descendants(children().collect()),
        };
        // Just after a fork, the child has yet to join the cgroup.
        members.extend(children().filter(|child| !members.contains(child)).collect::<Vec<_>>());
        members
    }

    /// Returns whether there was anyone to get it.
    pub(super) fn signal(
        &mut self,
        signal: Signal,
        audience: Audience,
        kernel: &mut impl Kernel,
    ) -> bool {
        let members = self.members(kernel);
        self.sampled_cpu_ms = self.cpu_ms(&members, kernel);
        let chosen = match audience {
            Audience::All => members,
            Audience::Script => {
                members.into_iter().filter(|&it| Some(it) == self.record.first_process()).collect()
            }
            Audience::Steps => kernel.with_descendants(self.strays.clone()),
        };
        chosen.iter().for_each(|&pid| kernel.signal(pid, signal));
        !chosen.is_empty()
    }

    fn cpu_ms(&self, members: &[Pid], kernel: &impl Kernel) -> u64 {
        self.sampled_cpu_ms.max(self.reaped_cpu_ms + kernel.cpu_ms(members))
    }

    pub(super) fn measure(&self, kernel: &impl Kernel) -> Consumption {
        let members = self.members(kernel);
        let cpu_s = self.cpu_ms(&members, kernel) as f64 / 1000.0;
        Consumption { cpu_s, memory: kernel.memory(&members, self.record.memory_limit()) }
    }

    /// Gives the job's own warning, if it has one, and returns whether anyone got it.
    fn warn(&mut self, kernel: &mut impl Kernel) -> bool {
        let warning = self
            .record
            .warning
            .and_then(|it| Some((Signal::from_named_raw(it.signal)?, it.audience)));
        warning.is_some_and(|(signal, audience)| self.signal(signal, audience, kernel))
    }

    /// Warns every process, unless that was done, and sets when the survivors are killed.
    pub(super) fn stop(
        &mut self,
        cause: StopCause,
        grace_ms: u64,
        now_ms: u64,
        kernel: &mut impl Kernel,
    ) {
        let ended_by_itself = self.status.is_some() && self.record.stopped.is_none();
        if ended_by_itself {
            return;
        }
        // A job that is making way runs again whatever else befalls it, unless it is cancelled.
        let overrides = |former| match cause {
            StopCause::Cancelled => former != cause,
            StopCause::Requeued => former == StopCause::Evicted,
            _ => false,
        };
        if self.record.stopped.is_none_or(overrides) {
            self.record.stopped = Some(cause);
            // A shell at a terminal takes no notice of the usual one.
            let usual = if self.record.has_terminal { Signal::HUP } else { Signal::TERM };
            if cause != StopCause::Evicted || !self.warn(kernel) {
                self.signal(usual, Audience::All, kernel);
            }
        } else if cause == StopCause::PeerEnded {
            return;
        }
        let kill_at =
            self.record.kill_at_ms.unwrap_or(u64::MAX).min(now_ms.saturating_add(grace_ms));
        self.record.kill_at_ms = Some(kill_at);
        self.next_look_ms = now_ms;
    }

    /// Does whatever is due, and sets the time of the next look.
    pub(super) fn look(&mut self, now_ms: u64, kernel: &mut impl Kernel) -> Finding {
        self.next_look_ms = u64::MAX;
        let mut finding = Finding::Nothing;
        if let Some((pending, pid)) = self.launching.take().zip(self.record.first_process()) {
            match kernel.outcome_of_spawn(pid) {
                Some(Ok(())) => {
                    let delay_ms =
                        (now_ms - self.record.started_ms).saturating_sub(USUAL_LAUNCH_MS);
                    self.record.deadline_ms = self.record.deadline_ms.map(|it| it + delay_ms);
                    finding = Finding::Started;
                }
                Some(Err(failure)) if failure.passing && self.record.stopped.is_none() => {
                    return Finding::TryAgain(pending, failure);
                }
                Some(Err(it)) => self.status = Some(Status::NotLaunched(it.obstacle, it.message)),
                None => {
                    self.launching = Some(pending);
                    self.look_again(next_launch_look_ms(&self.record, now_ms));
                }
            }
        }
        if self.orphaned && self.status.is_none() {
            let members = self.members(kernel);
            if self
                .record
                .first_process()
                .map_or(members.is_empty(), |first| !members.contains(&first))
            {
                self.status = Some(Status::Unknown);
            }
            self.look_again(now_ms + WATCH_PERIOD_MS);
        }
        if self.status.is_none() {
            self.enforce_time(now_ms, kernel);
            self.enforce_memory(now_ms, kernel);
        } else if self.members(kernel).is_empty() {
            return Finding::Ended(self.exit(now_ms));
        } else {
            self.record.kill_at_ms.get_or_insert(now_ms + LINGER_MS);
            self.look_again(now_ms + ANNOUNCE_AFTER_MS);
        }
        self.kill_if_due(now_ms, kernel);
        finding
    }

    fn look_again(&mut self, at_ms: u64) {
        self.next_look_ms = self.next_look_ms.min(at_ms);
    }

    fn enforce_time(&mut self, now_ms: u64, kernel: &mut impl Kernel) {
        let Some(mut deadline) = self.record.deadline_ms else { return };
        if self.launching.is_some() {
            deadline += hook::LONGEST_RUN.as_millis() as u64;
        }
        if let Some(warning) = self.record.warning
            && !self.warned
            && self.record.stopped.is_none()
        {
            let warn_at = deadline.saturating_sub(warning.lead_ms);
            // A lead as long as the limit would kill the job before it could set a handler.
            self.warned = now_ms >= warn_at;
            if !self.warned {
                self.look_again(warn_at);
            } else if warn_at > self.record.started_ms {
                self.warn(kernel);
            }
        }
        if now_ms < deadline {
            self.look_again(deadline);
        } else if self.record.kill_at_ms.is_none_or(|at| at > deadline + self.record.limit_grace_ms)
        {
            self.stop(StopCause::TimeLimit, self.record.limit_grace_ms, deadline, kernel);
        }
    }

    fn enforce_memory(&mut self, now_ms: u64, kernel: &mut impl Kernel) {
        let limit = self.record.memory_limit();
        let exceeded =
            match self.record.quarters.cgroup.as_ref().filter(|cgroup| cgroup.limits_memory()) {
                Some(_) if limit.is_none() => return,
                // The kernel kills only the largest process; the rest must not carry on without it.
                Some(cgroup) => cgroup.ran_out_of_memory(),
                None => {
                    let used = kernel.memory(&self.members(kernel), limit);
                    self.sampled_peak = self.sampled_peak.max(used);
                    limit.is_some_and(|limit| used > limit)
                }
            };
        self.look_again(now_ms + if limit.is_some() { WATCH_PERIOD_MS } else { SAMPLE_PERIOD_MS });
        if exceeded {
            self.stop(StopCause::OutOfMemory, 0, now_ms, kernel);
        }
    }

    fn kill_if_due(&mut self, now_ms: u64, kernel: &mut impl Kernel) {
        let Some(kill_at) = self.record.kill_at_ms else { return };
        if now_ms < kill_at {
            return self.look_again(kill_at);
        }
        if let Some(cgroup) = &self.record.quarters.cgroup {
            self.sampled_cpu_ms = self.cpu_ms(&self.members(kernel), kernel);
            cgroup.kill();
        }
        self.signal(Signal::KILL, Audience::All, kernel);
        self.next_look_ms = now_ms + self.kill_pause_ms;
        self.kill_pause_ms = (self.kill_pause_ms * 2).min(WATCH_PERIOD_MS);
    }

    fn exit(&mut self, now_ms: u64) -> Exit {
        let status = self.status.clone().expect("its first process has ended");
        let cgroup = self.record.quarters.cgroup.as_ref();
        let peak_memory = cgroup.and_then(|it| it.peak_memory()).or(Some(self.sampled_peak));
        let limit = self.record.memory_limit();
        // Without a limit, the kernel kills only when the whole node runs short.
        let killed = (limit.is_some() || status != Status::Exited(0))
            && cgroup.is_some_and(|cgroup| cgroup.ran_out_of_memory());
        let launched = !matches!(status, Status::NotLaunched(..));
        Exit {
            stopped: self.record.stopped.or(killed.then_some(StopCause::OutOfMemory)),
            peak_memory: peak_memory.filter(|&peak| launched && peak > 0),
            cpu_ms: (launched && !self.orphaned)
                .then(|| self.sampled_cpu_ms.max(self.reaped_cpu_ms)),
            elapsed_ms: Some(now_ms - self.record.started_ms),
            opened_log: launched,
            had_gpus: !self.record.place.gpus.is_empty(),
            status,
        }
    }
}
