//! A framework's tasks: launching them in offers, and telling it how they are until it has heard.

use std::time::Duration;

use apportion_api::{Failure, NewJob, Response};
use apportion_engine::{Adoption, JobId, JobRange, Time};
use apportion_store::Result;
use apportion_store::records::{Ending, FrameworkTask, StopCause};
use itertools::Itertools;

use super::offers::Taken;
use super::{Frameworks, random_id};
use crate::caller::Caller;
use crate::framework::{Fate, NewTask, Notice, Offer, Room, Update};
use crate::scheduler::{Fault, Scheduler};
use crate::{convert, wording};

const REPEAT_AFTER: Duration = Duration::from_secs(10);
const LONGEST_ID: usize = 255;

#[derive(Debug)]
pub(super) struct Task {
    pub(super) job: JobId,
    node: String,
    /// The last update that was sent, with the time unless it has been acknowledged.
    told: Option<(Fate, Option<Time>)>,
    was_reclaimed: bool,
}

/// The same after a restart, so that an acknowledgement still counts.
fn receipt(job: JobId, fate: Fate) -> [u8; 16] {
    (u128::from(job.0) << 8 | fate as u128).to_le_bytes()
}

impl Frameworks {
    pub(in crate::scheduler) fn stir(&mut self, jobs: JobRange) {
        self.stirred.extend(self.by_job.range(jobs.first..=jobs.last()).map(|it| it.0));
    }

    pub(super) fn enter(
        &mut self,
        job: JobId,
        FrameworkTask { framework, id, node }: FrameworkTask,
    ) {
        self.get(&framework)
            .tasks
            .insert(id.clone(), Task { job, node, told: None, was_reclaimed: false });
        self.by_job.insert(job, (framework, id));
        self.stirred.insert(job);
    }

    /// For a new connection.
    pub(super) fn repeat_updates(&mut self, id: &str) {
        let tasks = self.by_id.get_mut(id).into_iter().flat_map(|it| it.tasks.values_mut());
        for task in tasks {
            task.told.take_if(|it| it.1.is_some());
            self.stirred.insert(task.job);
        }
    }

    pub(super) fn repeat_overdue_updates(&mut self, now: Time) {
        for task in self
            .by_id
            .values_mut()
            .filter(|it| it.stream.is_some())
            .flat_map(|it| it.tasks.values_mut())
        {
            let overdue =
                task.told.take_if(|it| it.1.is_some_and(|sent| sent + REPEAT_AFTER <= now));
            self.stirred.extend(overdue.map(|_| task.job));
        }
    }

    /// Of what has no job, and so is not sent again.
    fn tell_once(&mut self, id: &str, task: String, fate: Fate, message: &str) {
        let (message, was_asked_for) = (Some(message.to_owned()), fate == Fate::Unknown);
        self.tell(
            id,
            Notice::Update(Update {
                task,
                node: None,
                fate,
                message,
                receipt: None,
                was_asked_for,
            }),
        );
    }
}

impl Scheduler {
    pub(super) fn accept(
        &mut self,
        caller: &Caller,
        id: &str,
        offers: &[String],
        tasks: Vec<NewTask>,
        refusal: Duration,
    ) -> std::result::Result<(), Fault> {
        let ((mut taken, is_usable), mut has_launched) = (self.take_offers(id, offers), false);
        // One that tries to launch has found memory enough.
        self.frameworks.get(id).appetite.has_revived &= tasks.is_empty();
        for task in tasks {
            if !is_usable {
                self.frameworks.tell_once(
                    id,
                    task.id,
                    Fate::Dropped,
                    "its offers are no longer good, or are of several agents",
                );
                continue;
            }
            let name = task.id.clone();
            match self.launch_task(caller, id, task, &mut taken[0]) {
                Ok(()) => has_launched = true,
                Err(Fault::Refused(cause)) => {
                    self.frameworks.tell_once(id, name, Fate::Invalid, &cause.to_string())
                }
                Err(fault) => return Err(fault),
            }
        }
        taken.iter().for_each(|left| self.note_answer(id, left, has_launched, refusal));
        Ok(())
    }

    fn launch_task(
        &mut self,
        caller: &Caller,
        id: &str,
        task: NewTask,
        left: &mut Taken,
    ) -> std::result::Result<(), Fault> {
        let (framework, node) =
            (&self.frameworks.by_id[id], self.engine.node_name(left.node).to_owned());
        let job = task.job.map_err(Failure::Invalid)?;
        let (asked, room) = (
            Room { millicpus: job.millicpus, memory: job.memory.unwrap_or(0), gpus: job.gpus },
            left.room,
        );
        crate::scheduler::validation::first_of([
            (
                task.id.is_empty() || task.id.len() > LONGEST_ID,
                "a task's id must have 1 to 255 bytes",
            ),
            (framework.tasks.contains_key(&task.id), "Task has duplicate ID"),
            (
                task.node.is_some_and(|it| it != node),
                "the task names another agent than its offers",
            ),
            (job.memory.is_none(), "a task needs mem"),
            (
                asked.millicpus > room.millicpus
                    || asked.memory > room.memory
                    || asked.gpus > room.gpus,
                "the task uses more resources than are left of its offers",
            ),
        ])
        .map_err(Failure::Invalid)?;
        let model = &framework.record.model;
        let queue = Some(model.queue.clone()).filter(|it| !it.is_empty());
        let job = NewJob {
            app: Some(model.app.clone()),
            queue,
            nodes: 1,
            once: true,
            only_nodes: [node.clone()].into(),
            ..job
        };
        let Response::Submitted { id: job, .. } =
            self.submit(caller, caller.identity.clone(), job)?
        else {
            unreachable!("that is how a submission is answered");
        };
        let (job, request) = (JobId(job), convert::request(&self.load(JobId(job))?.submission.job));
        let nodes = vec![(left.node, left.gpus.drain(..asked.gpus as usize).collect_vec())];
        left.room = Room {
            millicpus: room.millicpus - asked.millicpus,
            memory: room.memory - asked.memory,
            gpus: room.gpus - asked.gpus,
        };
        let adoption = Adoption {
            job,
            request,
            nodes: nodes.clone(),
            started: self.clock.now(),
            evicted: false,
        };
        self.engine.adopt(adoption).expect("its submission named the same resources");
        let record = FrameworkTask { framework: id.to_owned(), id: task.id, node };
        self.store.add_framework_task(job.0, &record)?;
        self.frameworks.enter(job, record);
        Ok(self.start(job, &nodes, asked.memory)?)
    }

    pub(super) fn kill_task(&mut self, id: &str, task: &str) -> Result<()> {
        let framework = &self.frameworks.by_id[id];
        let Some(job) = framework.tasks.get(task).map(|it| it.job) else {
            self.frameworks.tell_once(id, task.to_owned(), Fate::Unknown, "there is no such task");
            return Ok(());
        };
        let by = format!("its framework, {}", framework.record.model.app);
        self.engine.cancel(self.clock.now(), job.into());
        self.carry_out_effects(Some(&by))
    }

    pub(super) fn acknowledge(&mut self, id: &str, name: &str, given: [u8; 16]) -> Result<()> {
        let tasks = &mut self.frameworks.get(id).tasks;
        let Some(Task { job, told: Some((fate, sent)), .. }) = tasks.get_mut(name) else {
            return Ok(());
        };
        let job = *job;
        if given != receipt(job, *fate) {
            return Ok(());
        }
        if *fate == Fate::Running {
            *sent = None;
            self.frameworks.stirred.insert(job);
            return Ok(());
        }
        tasks.remove(name);
        self.frameworks.by_job.remove(&job);
        self.store.remove_framework_task(job.0)
    }

    pub(super) fn reconcile(&mut self, id: &str, mut names: Vec<String>) -> Result<()> {
        if names.is_empty() {
            names.extend(self.frameworks.by_id[id].tasks.keys().cloned());
        }
        for name in names.into_iter().filter(|it| it.len() <= LONGEST_ID) {
            match self.frameworks.by_id[id].tasks.get(&name) {
                Some(task) => {
                    let update = Update {
                        receipt: None,
                        was_asked_for: true,
                        ..self.update_of(name, task)?
                    };
                    self.frameworks.tell(id, Notice::Update(update));
                }
                None => self.frameworks.tell_once(id, name, Fate::Unknown, "there is no such task"),
            }
        }
        Ok(())
    }

    fn update_of(&self, name: String, Task { job, node, .. }: &Task) -> Result<Update> {
        let (fate, message) = match self.running.get(job) {
            Some(running) if running.log_is_open => (Fate::Running, None),
            Some(_) => (Fate::Staging, None),
            None => self.end_of(*job)?,
        };
        Ok(Update {
            task: name,
            node: Some(node.clone()),
            fate,
            message,
            receipt: Some(receipt(*job, fate)),
            was_asked_for: false,
        })
    }

    fn end_of(&self, JobId(job): JobId) -> Result<(Fate, Option<String>)> {
        let (submission, course) = (self.store.submission(job)?, self.store.course(job..=job)?);
        let Some((submission, attempt)) = submission.zip(course.attempts_of(job).last()) else {
            return Ok((Fate::Gone, Some("it ended too long ago to say how".to_owned())));
        };
        let fate = match attempt.end.as_ref().map(|it| &it.ending) {
            Some(Ending::Exited(0)) => Fate::Finished,
            Some(
                Ending::Exited(_) | Ending::Signalled(_) | Ending::NotLaunched(_) | Ending::Unknown,
            ) => Fate::Failed,
            Some(Ending::TimeLimit) => Fate::OutOfTime,
            Some(Ending::OutOfMemory) => Fate::OutOfMemory,
            Some(Ending::Cancelled) => Fate::Killed,
            Some(Ending::Evicted) => Fate::Preempted,
            _ => Fate::Gone,
        };
        Ok((fate, wording::outcome(attempt, &submission.job, true)))
    }

    /// A task's next update waits until its last has been acknowledged.
    pub(super) fn report_tasks(&mut self) -> Result<()> {
        let now = self.clock.now();
        for job in std::mem::take(&mut self.frameworks.stirred) {
            let Some((id, name)) = self.frameworks.by_job.get(&job).cloned() else { continue };
            let update = self.update_of(name.clone(), &self.frameworks.by_id[&id].tasks[&name])?;
            let (reclaim, framework) = (self.reclaim_of(job), self.frameworks.get(&id));
            let task = framework.tasks.get_mut(&name).expect("it was just read");
            let reclaim = reclaim.filter(|_| !std::mem::replace(&mut task.was_reclaimed, true));
            let is_news = update.fate != Fate::Staging
                && task.told.is_none_or(|(fate, sent)| sent.is_none() && fate != update.fate);
            if is_news {
                task.told = Some((update.fate, Some(now)));
                if update.fate != Fate::Running {
                    framework.appetite.reconsider(&task.node);
                }
            }
            let notices = is_news.then_some(Notice::Update(update)).into_iter().chain(reclaim);
            notices.for_each(|it| self.frameworks.tell(&id, it));
            self.frameworks.wake_at(now);
        }
        Ok(())
    }

    fn reclaim_of(&self, job: JobId) -> Option<Notice> {
        let running = self.running.get(&job)?;
        let stop = running.record.stop.as_ref().filter(|it| {
            matches!(it.cause, StopCause::Evicted { .. } | StopCause::Drained { .. })
        })?;
        let (node, gpus) = &running.record.nodes[0];
        let room = Room {
            millicpus: running.millicpus,
            memory: running.record.booked_memory,
            gpus: gpus.len() as u64,
        };
        let offer = Offer { id: random_id(), node: node.clone(), labels: Vec::new(), room };
        Some(Notice::Reclaim(offer, Duration::from_millis(stop.grace_ms)))
    }
}
