//! A unit's job while it waits: its record, its checks, and the nodes that will do.

use std::sync::Arc;
use std::time::Duration;

use apportion_api::Failure;
use apportion_engine::{Identity, JobId, NodeId, Outcome, Part, Submission, names};
use apportion_notation::explain;
use apportion_store::Result;
use apportion_store::records::{self, CancellationCause, Change};
use nix::sys::signal::Signal;

use super::POD_UID;
use crate::convert;
use crate::pods::{Hosts, Order, Work};
use crate::scheduler::{Scheduler, submit};

impl Scheduler {
    /// The namespace is the user, and has no groups and no powers.
    pub(super) fn route_unit(
        &self,
        mut job: records::Job,
        queue: Option<&String>,
    ) -> std::result::Result<records::Job, Failure> {
        let policy = self.engine.policy();
        let path =
            |it: &String| if policy.has_queue(it) { it.clone() } else { it.replace('.', "/") };
        let identity = Identity { user: job.user.clone(), groups: Vec::new() };
        submit::route(&mut job, queue.map(path).as_deref(), (&identity, false), policy)
            .map(|()| job)
    }

    /// As it is before the policy has seen it.
    pub(super) fn record_of(&self, key: &str, work: &Work) -> records::Job {
        let terms = &work.terms;
        let mut resources = work.part.clone();
        let [millicpus, memory, gpus] =
            [names::CPU, names::MEMORY, names::GPU].map(|it| resources.remove(it).unwrap_or(0));
        let milliseconds = |it: Duration| (it.as_millis() as u64).min(convert::LONGEST_MS);
        records::Job {
            submitted: self.clock.now().millis(),
            submitter: work.namespace.clone(),
            user: work.namespace.clone(),
            app: terms.app.clone().unwrap_or_else(|| "default".to_owned()),
            class: terms.class.clone(),
            qos: terms.qos.clone(),
            nice: terms.nice,
            name: Some(work.name.clone()),
            millicpus,
            memory: Some(memory),
            gpus,
            resources,
            nodes: work.nodes,
            own_time_limit_ms: terms.time.map(milliseconds),
            priority: terms.priority,
            protect: terms.protect,
            warning: Some((Signal::SIGTERM as i32, milliseconds(terms.grace))),
            once: true,
            pods: Some(key.to_owned()),
            ..records::Job::default()
        }
    }

    /// Which nodes will do is not stored: it changes with them, and is reported after each restart.
    fn submission_of(&self, stored: &records::Submission, hosts: &Hosts) -> Submission {
        let mut submission = convert::submission(stored, Vec::new(), self.nodes.barriers(POD_UID));
        match hosts {
            Hosts::Only(names) => submission.request.only_nodes.clone_from(names),
            Hosts::AllBut(names) => submission.request.except_nodes.clone_from(names),
        }
        submission
    }

    /// Gives a unit that waits a job, or brings its job up to date, or says why it can have none.
    pub(super) fn offer_unit(&mut self, key: &Arc<str>) -> Result<()> {
        let (now, unit) = (self.clock.now(), &self.pods.units[key]);
        let (job, work) = (unit.job, unit.work.clone().expect("it waits"));
        let former = job.map(|job| self.store.stored(job.0)).transpose()?;
        let stored =
            match (self.route_unit(self.record_of(key, &work), work.terms.queue.as_ref()), &former)
            {
                (Ok(job), Some(former)) => Ok(records::Submission {
                    job: records::Job { submitted: former.job.submitted, ..job },
                    ..former.clone()
                }),
                (Ok(job), None) => Ok(self.store.as_next(POD_UID, job)?),
                (Err(failure), _) => Err(failure.to_string()),
            };
        let checked = stored.and_then(|stored| {
            let submission = self.submission_of(&stored, &work.hosts);
            let check = match job {
                Some(_) => self.engine.check_revision(&submission),
                None => self.engine.check(&submission.owner, &submission.request, 1),
            };
            check.map(|()| (stored, submission)).map_err(|it| explain::refusal(&it))
        });
        match (checked, former) {
            (Ok((stored, submission)), Some(former)) => {
                if stored != former {
                    self.store.update(&stored)?;
                    self.loaded = None;
                }
                self.engine.revise(now, &submission).expect("the check found its resources");
            }
            (Ok((stored, submission)), None) => {
                self.engine.submit(now, &submission).expect("the check found its resources");
                self.store_unit(key, stored)?;
            }
            (Err(cause), _) => {
                self.withdraw_unit(key)?;
                let explained = &mut self.pods.unit(key).explained;
                if explained.replace((cause.clone(), now)).is_none_or(|it| it.0 != cause) {
                    self.pods.order(key, Order::Explain { text: cause, is_by_policy: false });
                }
            }
        }
        Ok(())
    }

    /// It is in the engine already, under the store's next id.
    pub(super) fn store_unit(&mut self, key: &str, next: records::Submission) -> Result<()> {
        let (job, user) = (JobId(next.id), next.job.user.clone());
        let command = records::Command::default();
        let once = [next.id.to_be_bytes(), [0; 8]].concat();
        self.store.add(POD_UID, &once, next.job, &command, &records::Secrets::default())?;
        self.note_jobs(Change::Submitted, job.into(), &user);
        self.pods.enter(key, job);
        Ok(())
    }

    /// Cancels its job, if it has one that waits, and leaves its pods alone.
    pub(super) fn withdraw_unit(&mut self, key: &str) -> Result<()> {
        let Some(job) = self.pods.unit(key).job.take() else { return Ok(()) };
        self.pods.keys.remove(&job);
        self.engine.cancel(self.clock.now(), job.into());
        self.carry_out_effects_of(&CancellationCause::By("Kubernetes".to_owned()))
    }

    /// The engine knows nothing of ports, so two jobs of one cycle may want the same. Returns
    /// whether this one does, and so waits again for another node.
    pub(in crate::scheduler) fn turns_down(&mut self, job: JobId, parts: &[Part]) -> Result<bool> {
        let Some(key) = self.pods.keys.get(&job).cloned() else { return Ok(false) };
        let ports_of = |job| self.pods.keys.get(job).map(|key| &self.pods.units[key].ports);
        let own = &self.pods.units[&key].ports;
        let is_taken = |node: &NodeId| {
            let mut others = self.nodes[self.nodes.by_id[node]].jobs.iter().filter_map(ports_of);
            !own.is_empty() && others.any(|it| !it.is_disjoint(own))
        };
        let Some(node) = parts.iter().map(|it| it.node).find(is_taken) else { return Ok(false) };
        let (now, name) = (self.clock.now(), self.engine.node_name(node).to_owned());
        let mut hosts = Arc::clone(&self.pods.unit(&key).work.as_ref().expect("it waited").hosts);
        match Arc::make_mut(&mut hosts) {
            // No node has an empty name.
            Hosts::Only(names) if names.len() == 1 => *names = [String::new()].into(),
            Hosts::Only(names) => drop(names.remove(&name)),
            Hosts::AllBut(names) => drop(names.insert(name)),
        }
        let revised = self.submission_of(&self.store.stored(job.0)?, &hosts);
        if let Some(it) = &mut self.pods.unit(&key).work {
            it.hosts = Arc::clone(&hosts);
        }
        self.engine.finish(now, job, Outcome::Requeued);
        self.engine.revise(now, &revised).expect("its resources are the same");
        Ok(true)
    }
}
