//! An attempt's part on each of its nodes.
//!
//! The command starts only once every other node holds a place for it. When any part ends, the rest
//! are stopped, and the attempt is over only when all have ended. None of this is stored: keepers
//! remember their exits until the attempt's end is on disk, so their inventories give it all again.

use std::time::Duration;

use apportion_api::keeper::{AttemptId, Exit, Obstacle, Order, Status, StopCause};
use apportion_engine::JobId;
use apportion_store::Result;
use apportion_store::records::{self, Ending};

use super::Scheduler;
use super::attempts::Running;
use super::failures::Inquest;
use super::nodes::NodeKey;

/// Beyond this many in a batch, launches wait for the next. Each carries a whole environment, so
/// filling a large cluster at once would take gigabytes.
const MOST_ORDERS: usize = 4096;

#[derive(Debug)]
pub(super) struct Part {
    pub(super) node: NodeKey,
    pub(super) stage: Stage,
}

#[derive(Debug)]
pub(super) enum Stage {
    /// Its node has said nothing since it was last out of contact.
    Unknown,
    /// Its keeper does not have it, and has not been told to launch it.
    Absent,
    /// Its keeper has been told to.
    Ordered,
    /// Its keeper had it when it came into contact.
    Found,
    Started,
    /// It has been told to stop, for this cause.
    Stopping(StopCause),
    /// It could not be launched, and other nodes are being asked whose fault that is.
    Questioned(Box<Inquest>),
    /// With what befell its node, if that decides how the attempt ends.
    Ended(Box<(Exit, Option<Ending>)>),
}

impl Stage {
    pub(super) fn ended(exit: Exit, fate: Option<Ending>) -> Self {
        Self::Ended(Box::new((exit, fate)))
    }

    /// Taken for dead, without its keeper's word.
    pub(super) fn written_off(fate: Ending) -> Self {
        Self::ended(Exit { opened_log: true, ..Exit::without_running(Status::Unknown) }, Some(fate))
    }

    fn has_ended(&self) -> bool {
        matches!(self, Self::Ended(_))
    }
}

impl Running {
    pub(super) fn rank_of(&self, node: NodeKey) -> usize {
        self.parts.iter().position(|part| part.node == node).expect("the job has a part there")
    }

    /// Why and how fast its parts must stop, if they must.
    fn stop_order(&self, usual_grace: Duration) -> Option<(StopCause, u64)> {
        let ordered = self.record.stop.as_ref().map(|stop| match stop.cause {
            records::StopCause::Cancelled { .. } => (StopCause::Cancelled, stop.grace_ms),
            records::StopCause::Requeued { .. } => (StopCause::Requeued, stop.grace_ms),
            // The command has made way, so the rest need not use up its grace.
            _ if matches!(&self.parts[0].stage, Stage::Ended(end) if end.0.stopped == Some(StopCause::Evicted)) => {
                (StopCause::Requeued, usual_grace.as_millis() as u64)
            }
            _ => (StopCause::Evicted, stop.grace_ms),
        });
        let is_broken = || self.parts.iter().any(|part| part.stage.has_ended());
        ordered.or_else(|| {
            is_broken().then_some((StopCause::PeerEnded, usual_grace.as_millis() as u64))
        })
    }
}

impl Scheduler {
    pub(super) fn stage_mut(&mut self, job: JobId, node: NodeKey) -> &mut Stage {
        let running = self.running.get_mut(&job).expect("it is running");
        let rank = running.rank_of(node);
        &mut running.parts[rank].stage
    }

    /// Gives whatever orders are due, and ends the attempt if nothing of it is left.
    pub(super) fn advance(&mut self, job: JobId) -> Result<()> {
        if self.pods.has(job) {
            return self.advance_pods(job);
        }
        let running = &self.running[&job];
        let attempt = AttemptId { job: job.0, number: running.number };
        let stop = running.stop_order(self.stop_grace());
        let are_places_held =
            running.parts[1..].iter().all(|it| matches!(it.stage, Stage::Started));
        for rank in 0..running.parts.len() {
            let Part { node, ref stage } = self.running[&job].parts[rank];
            let next = match (stage, stop) {
                (Stage::Absent, None)
                    if self.nodes[node].has_joined() && (rank > 0 || are_places_held) =>
                {
                    if self.outbox.len() >= MOST_ORDERS {
                        self.unlaunched.push_back(job);
                        return Ok(());
                    }
                    let launch = self.launch_for(job, rank)?;
                    self.order(node, Order::Launch(Box::new(launch)));
                    Stage::Ordered
                }
                (Stage::Absent, Some((cause, _))) => Stage::ended(
                    Exit { stopped: Some(cause), ..Exit::without_running(Status::Unknown) },
                    None,
                ),
                (&Stage::Stopping(told), Some((cause, _))) if told == cause => continue,
                (
                    Stage::Ordered | Stage::Found | Stage::Started | Stage::Stopping(_),
                    Some((cause, grace_ms)),
                ) => {
                    self.order(node, Order::Stop { attempt, cause, grace_ms });
                    Stage::Stopping(cause)
                }
                _ => continue,
            };
            self.running.get_mut(&job).expect("it is running").parts[rank].stage = next;
        }
        match self.running[&job].parts.iter().all(|part| part.stage.has_ended()) {
            true => self.end(job),
            false => Ok(()),
        }
    }

    /// Goes on with the launches that earlier batches had no room for.
    pub(super) fn continue_launches(&mut self) -> Result<()> {
        while self.outbox.len() < MOST_ORDERS
            && let Some(job) = self.unlaunched.pop_front()
        {
            if self.running.contains_key(&job) {
                self.advance(job)?;
            }
        }
        Ok(())
    }

    pub(super) fn lose_sight(&mut self, job: JobId, node: NodeKey) {
        let stage = self.stage_mut(job, node);
        if !matches!(stage, Stage::Absent | Stage::Ended(_)) {
            *stage = Stage::Unknown;
        }
    }

    pub(super) fn regain_sight(&mut self, job: JobId, node: NodeKey, found: Stage) -> Result<()> {
        let stage = self.stage_mut(job, node);
        if !stage.has_ended() {
            *stage = found;
        }
        self.advance(job)
    }

    pub(super) fn hear_start(&mut self, job: JobId, node: NodeKey) -> Result<()> {
        let stage = self.stage_mut(job, node);
        if matches!(stage, Stage::Ordered | Stage::Found) {
            *stage = Stage::Started;
        }
        let running = self.running.get_mut(&job).expect("it is running");
        self.is_changed = true;
        // To hold a place, a node needs none of the job's files.
        if running.parts[0].node == node {
            running.log_is_open = true;
            self.frameworks.stir(job.into());
            self.note_launch(job, node);
        }
        self.advance(job)
    }

    pub(super) fn hear_exit(&mut self, job: JobId, node: NodeKey, exit: Exit) -> Result<()> {
        let running = &self.running[&job];
        let rank = running.rank_of(node);
        let obstacle = match exit.status {
            Status::NotLaunched(obstacle, _) if exit.stopped.is_none() => Some(obstacle),
            _ => None,
        };
        let stage = match (obstacle, &running.parts[rank].stage) {
            (_, Stage::Ended(_) | Stage::Questioned(_) | Stage::Absent) => return Ok(()),
            // It is from before the job was relocated, and the word to forget it may have been lost.
            (Some(Obstacle::Directory), Stage::Found) if running.record.relocated => {
                return self.launch_again(job);
            }
            (Some(Obstacle::Directory), Stage::Ordered | Stage::Started)
                if running.record.relocated =>
            {
                return Ok(());
            }
            (Some(Obstacle::Directory | Obstacle::Files), _) if rank == 0 => {
                return self.open_inquest(job, exit);
            }
            (Some(Obstacle::Node | Obstacle::Directory | Obstacle::Files), _) => {
                self.blame(job, node, exit)
            }
            _ => {
                if rank == 0 && exit.opened_log && exit.status != Status::Rebooted {
                    self.note_launch(job, node);
                }
                Stage::ended(exit, None)
            }
        };
        *self.stage_mut(job, node) = stage;
        self.advance(job)
    }

    /// Takes every job's part on a node for dead, without its word.
    pub(super) fn write_off(&mut self, node: NodeKey, fate: &Ending) -> Result<()> {
        for job in self.nodes[node].jobs.clone() {
            let stage = self.stage_mut(job, node);
            if !stage.has_ended() {
                *stage = Stage::written_off(fate.clone());
                self.advance(job)?;
            }
        }
        Ok(())
    }

    /// The first of a job's nodes that is out of contact.
    pub(super) fn silent_node(&self, running: &Running) -> Option<&str> {
        let awaited = running.parts.iter().filter(|part| !part.stage.has_ended());
        awaited
            .map(|part| &self.nodes[part.node])
            .find(|node| !node.is_in_contact())
            .map(|node| node.name())
    }
}
