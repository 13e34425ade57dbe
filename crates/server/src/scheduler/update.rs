//! Edits a job that waits, in place.

use apportion_api::{Failure, Revision};
use apportion_engine::{Credential, JobId, JobRange};
use apportion_notation::explain;
use apportion_store::records::{Change, Condition, Job, Submission};

use super::submit::{complete, route_failure};
use super::validation::validate_record;
use super::{Fault, Scheduler, not_for_pods};
use crate::caller::Caller;
use crate::{convert, listing};

/// Each is kept, for the attempts that were made under it.
const MOST_REVISIONS: usize = 100;

impl Scheduler {
    /// An array's tasks that have started stay as they were.
    pub(crate) fn update(
        &mut self,
        caller: &Caller,
        id: u64,
        revision: &Revision,
    ) -> Result<String, Fault> {
        let mut stored = listing::find(&self.store, id)?;
        caller.check_control(self.engine.policy(), &stored, id)?;
        self.check_writable()?;
        if stored.job.pods.is_some() {
            return Err(not_for_pods(id, "change or replace its pods instead").into());
        }
        let waiting = check_waits(&stored, id).map_err(Failure::Invalid)?;
        let mut job = self.revised(caller, &stored, revision)?;
        if convert::owner(&job) != convert::owner(&stored.job) && stored.counts.running > 0 {
            let message = "the queue, app, class, qos and niceness of an array cannot change while its tasks run";
            return Err(Failure::Invalid(message.to_owned()).into());
        }
        if job != stored.job && self.store.any_started(stored.tasks.clone())? {
            if job.former.len() >= MOST_REVISIONS {
                let message =
                    format!("a job that has started may be changed at most {MOST_REVISIONS} times");
                return Err(Failure::Invalid(message).into());
            }
            job.former.push(Job { former: Vec::new(), ..stored.job.clone() });
        }
        stored.job = job;

        let revised = convert::submission(
            &stored,
            self.unfinished(&stored.job.after)?,
            self.nodes.barriers(stored.uid),
        );
        self.engine
            .check_revision(&revised)
            .map_err(|it| Failure::Invalid(explain::refusal(&it)))?;
        self.store.update(&stored)?;
        self.note_jobs(
            Change::Updated,
            JobRange { first: JobId(id), ..revised.jobs },
            &stored.job.user,
        );
        self.conditions.look_again(id);
        self.loaded = None;
        self.engine
            .revise(self.clock.now(), &revised)
            .expect("the check found every resource that it names");
        let done = match stored.is_array() {
            true => format!("updated {} of array {id}", explain::counted(waiting, "waiting task")),
            false => format!("updated job {id}"),
        };
        if stored.uid != caller.credentials.uid {
            self.log(caller, None, done.clone())?;
        }
        Ok(done)
    }

    fn revised(
        &self,
        caller: &Caller,
        stored: &Submission,
        revision: &Revision,
    ) -> Result<Job, Failure> {
        let (policy, mut job) = (self.engine.policy(), stored.job.clone());
        let admin = caller.is_admin(policy);
        if revision.throttle.is_some() && !stored.is_array() {
            return Err(Failure::Invalid("only an array has a throttle".to_owned()));
        }
        apply(revision, &mut job);
        validate_record(&job, revision.queue.as_deref()).map_err(Failure::Invalid)?;
        let is_moved = revision.queue.is_some() || job.app != stored.job.app;
        let is_retagged = revision.class.is_some() || revision.qos.is_some();
        // Where a job may go depends on who its user is, and only the caller's identity is at hand.
        if (is_moved || is_retagged) && job.user != caller.identity.user {
            caller.check_admin(policy, "change the queue, app, class or qos of another's job")?;
        }
        let refused = |error| route_failure(&error, &caller.identity, policy);
        if is_moved {
            let stays = Some(job.queue.as_str()).filter(|queue| admin || !queue.is_empty());
            job.queue = policy
                .route(revision.queue.as_deref().or(stays), &job.app, &caller.identity, admin)
                .map_err(refused)?;
        }
        let tags = [
            (Credential::Class, &revision.class, &mut job.class),
            (Credential::Qos, &revision.qos, &mut job.qos),
        ];
        for (credential, asked, tag) in tags {
            if let Some(asked) = asked {
                let asked = Some(asked.as_str()).filter(|name| !name.is_empty());
                *tag = policy
                    .choose_tag(credential, asked, &caller.identity, admin)
                    .map_err(refused)?;
            }
        }
        complete(&mut job, policy)?;
        Ok(job)
    }
}

/// Returns how many of its jobs wait.
fn check_waits(stored: &Submission, id: u64) -> Result<u64, String> {
    let counts = listing::tally(stored);
    match counts.pending {
        _ if id != stored.id => {
            Err(format!("job {id} is a task, and tasks are alike: update array {}", stored.id))
        }
        0 if counts.running > 0 => {
            Err(format!("job {id} is running, and only a job that waits can be updated"))
        }
        0 => Err(format!("job {id} has ended")),
        waiting => Ok(waiting),
    }
}

fn apply(revision: &Revision, job: &mut Job) {
    fn set<T: Clone>(setting: &mut T, value: &Option<T>) {
        if let Some(value) = &value {
            setting.clone_from(value);
        }
    }
    fn set_or_remove<T: Clone + Default + PartialEq>(setting: &mut Option<T>, value: &Option<T>) {
        if let Some(value) = &value {
            *setting = Some(value.clone()).filter(|it| *it != T::default());
        }
    }
    set(&mut job.app, &revision.app);
    set(&mut job.nice, &revision.nice);
    set(&mut job.own_constraint, &revision.constraint);
    set(&mut job.millicpus, &revision.millicpus);
    set(&mut job.gpus, &revision.gpus);
    set(&mut job.nodes, &revision.nodes);
    set(&mut job.priority, &revision.priority);
    set(&mut job.protect, &revision.protect);
    job.protect |= job.terminal.is_some();
    set_or_remove(&mut job.name, &revision.name);
    set_or_remove(&mut job.memory, &revision.memory);
    set_or_remove(&mut job.gpu_model, &revision.gpu_model);
    set_or_remove(&mut job.own_time_limit_ms, &revision.time_limit_ms);
    set_or_remove(&mut job.throttle, &revision.throttle);
    job.resources.extend(revision.resources.clone());
    job.resources.retain(|_, count| *count > 0);
    if revision.drop_dependencies {
        job.after.clear();
        job.conditions.retain(|choices| matches!(choices[..], [Condition::Time(_)]));
    }
    job.notes.extend(revision.notes.clone());
    job.notes.retain(|_, text| !text.is_empty());
}
