//! A unit's job, from the news that it waits to the news that it has ended.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use apportion_api::Failure;
use apportion_api::keeper::{Exit, Status};
use apportion_engine::{
    Adoption, Amounts, Identity, JobId, LONGEST_NOTICE, NodeId, Outcome, Part, Submission, Time,
    names,
};
use apportion_notation::explain;
use apportion_store::Result;
use apportion_store::records::{self, CancellationCause, Change, Ending, StopCause};
use itertools::Itertools;
use nix::sys::signal::Signal;

use super::{POD_UID, Pods};
use crate::pods::{Booking, End, Hosts, News, Order, Stop, Ticket, Work};
use crate::scheduler::parts::Stage;
use crate::scheduler::{Scheduler, Timer, submit};
use crate::{convert, wording};

/// For how long reclaim leaves alone a unit whose eviction was refused.
const SHIELD: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct Unit {
    pub(super) life: u64,
    /// With none, it was refused or has been cancelled.
    pub(super) job: Option<JobId>,
    /// While it waits.
    pub(super) work: Option<Work>,
    /// What kind of thing was last said of its wait, and when.
    pub(super) explained: Option<(String, Time)>,
    ports: BTreeSet<String>,
    is_overdue: bool,
}

impl Unit {
    fn is_cancelled(&self) -> bool {
        self.job.is_none() && self.work.is_none()
    }

    pub(super) fn relink(&mut self) {
        (self.life, self.work, self.explained) = (0, None, None);
    }
}

fn final_stop(cause: String) -> Stop {
    Stop { cause, within: LONGEST_NOTICE, is_reclaim: false, is_final: true }
}

impl Pods {
    pub(super) fn unit(&mut self, key: &str) -> &mut Unit {
        self.units.get_mut(key).expect("it has not ended")
    }

    /// A job that waited has been cancelled, so its pods must go.
    pub(in crate::scheduler) fn cancel(&mut self, job: JobId, record: &records::Cancellation) {
        let Some(key) = self.keys.remove(&job) else { return };
        (self.unit(&key).job, self.unit(&key).work) = (None, None);
        let stop = final_stop(wording::cancellation(record));
        self.order(&key, Order::Stop(stop));
    }
}

impl Scheduler {
    pub(super) fn hear_of_unit(&mut self, Ticket { key, life }: Ticket, news: News) -> Result<()> {
        let job = self.pods.units.get(&key).and_then(|it| it.job);
        let is_running = job.is_some_and(|it| self.running.contains_key(&it));
        match news {
            // That crossed the order to start or to stop it.
            News::Waits(_) if is_running => {}
            News::Waits(_) if self.pods.units.get(&key).is_some_and(Unit::is_cancelled) => {}
            News::Waits(work) => {
                let unit = self.pods.units.entry(Arc::clone(&key)).or_default();
                (unit.life, unit.ports, unit.work) = (life, work.ports.clone(), Some(*work));
                self.pods.plan_round(self.clock.now());
                self.offer_unit(&key)?;
            }
            News::Runs(work, nodes) => {
                self.end_unit(&key, End::Withdrawn)?;
                self.adopt_unit(Ticket { key, life }, &work, &nodes)?;
            }
            News::Stays => job.filter(|_| is_running).map_or(Ok(()), |job| self.reprieve(job))?,
            News::Ended(end) => self.end_unit(&key, end)?,
        }
        Ok(())
    }

    /// The namespace is the user, and has no groups and no powers.
    fn route_unit(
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
    fn record_of(&self, key: &str, work: &Work) -> records::Job {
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
                    self.pods.order(key, Order::Explain(cause));
                }
            }
        }
        Ok(())
    }

    /// It is in the engine already, under the store's next id.
    fn store_unit(&mut self, key: &str, next: records::Submission) -> Result<()> {
        let (job, user) = (JobId(next.id), next.job.user.clone());
        let command = records::Command::default();
        let once = [next.id.to_be_bytes(), [0; 8]].concat();
        self.store.add(POD_UID, &once, next.job, &command, &records::Secrets::default())?;
        self.note_jobs(Change::Submitted, job.into(), &user);
        self.pods.enter(key, job);
        Ok(())
    }

    /// Cancels its job, if it has one that waits, and leaves its pods alone.
    fn withdraw_unit(&mut self, key: &str) -> Result<()> {
        let Some(job) = self.pods.unit(key).job.take() else { return Ok(()) };
        self.pods.keys.remove(&job);
        self.engine.cancel(self.clock.now(), job.into());
        self.carry_out_effects_of(&CancellationCause::By("Kubernetes".to_owned()))
    }

    /// What runs is charged, whatever the policy would have said to it.
    fn adopt_unit(
        &mut self,
        Ticket { key, life }: Ticket,
        work: &Work,
        names: &[String],
    ) -> Result<()> {
        let asked = self.record_of(&key, work);
        let plain = records::Job { class: None, qos: None, ..asked.clone() };
        let routed = self.route_unit(asked, work.terms.queue.as_ref());
        let job = routed.or_else(|_| self.route_unit(plain.clone(), None)).unwrap_or(plain);
        // A node that was left out gets no other pods, so nothing need be counted there.
        let find = |name: &String| self.find_host(name).filter(|&it| self.nodes[it].runs_jobs());
        let Some(hosts) = names.iter().map(find).collect::<Option<Vec<_>>>() else { return Ok(()) };
        let place = |host| {
            let running = self.nodes[host].jobs.iter().map(|job| &self.running[job]);
            let taken: BTreeSet<_> =
                running.flat_map(|it| &it.record.nodes[it.rank_of(host)].1).collect();
            let gpus = (0..).filter(|it| !taken.contains(it)).take(job.gpus as usize);
            (self.nodes[host].id.expect("it runs jobs"), gpus.collect_vec())
        };
        let (nodes, now) = (hosts.into_iter().map(place).collect_vec(), self.clock.now());
        let stored = self.store.as_next(POD_UID, job)?;
        let submission = convert::submission(&stored, Vec::new(), self.nodes.barriers(POD_UID));
        if self.engine.submit(now, &submission).is_err() {
            return Ok(());
        }
        let (job, request, memory) = (JobId(stored.id), submission.request, stored.job.memory);
        let adoption =
            Adoption { job, request, nodes: nodes.clone(), started: now, evicted: false };
        self.engine.adopt(adoption).expect("its submission named the same resources");
        // Or a pod could run for ever, by being resized into one job after another.
        self.watch_time_limit(job, work.started_ms.map_or(now, Time::from_millis), &stored.job);
        self.store_unit(&key, stored)?;
        (self.pods.unit(&key).life, self.pods.unit(&key).ports) = (life, work.ports.clone());
        self.start(job, &nodes, memory.unwrap_or(0))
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
        self.pods.unit(&key).work.iter_mut().for_each(|it| it.hosts = Arc::clone(&hosts));
        self.engine.finish(now, job, Outcome::Requeued);
        self.engine.revise(now, &revised).expect("its resources are the same");
        Ok(true)
    }

    pub(super) fn booking(&self, job: JobId) -> Booking {
        let running = &self.running[&job];
        let (nodes, gpus) = (&running.record.nodes, running.record.nodes[0].1.len() as u64);
        let built_in = [
            (names::CPU, running.millicpus),
            (names::MEMORY, running.record.booked_memory),
            (names::GPU, gpus),
        ];
        let mut part: Amounts = running.resources.clone();
        part.extend(built_in.map(|(name, amount)| (name.to_owned(), amount)));
        Booking { nodes: nodes.iter().map(|it| it.0.clone()).collect(), part }
    }

    /// As [`Self::advance`], for a unit's job.
    pub(in crate::scheduler) fn advance_pods(&mut self, job: JobId) -> Result<()> {
        let (key, running) = (Arc::clone(&self.pods.keys[&job]), &self.running[&job]);
        let fate = running.parts.iter().find_map(|part| match &part.stage {
            Stage::Ended(end) => end.1.clone(),
            _ => None,
        });
        if let Some(fate) = fate {
            return self.finish_unit(&key, Status::Unknown, fate);
        }
        if matches!(running.parts[0].stage, Stage::Absent) {
            self.pods.unit(&key).work = None;
            self.pods.order(&key, Order::Start(self.booking(job)));
            let parts = &mut self.running.get_mut(&job).expect("it runs").parts;
            parts.iter_mut().for_each(|it| it.stage = Stage::Started);
            let stored = self.load(job)?.submission.job.clone();
            self.watch_time_limit(job, self.clock.now(), &stored);
        }
        self.order_stop_of_pods(job);
        Ok(())
    }

    /// A kubelet keeps a pod to its own limit, but knows nothing of the policy's.
    pub(in crate::scheduler) fn watch_time_limit(
        &mut self,
        job: JobId,
        started: Time,
        record: &records::Job,
    ) {
        let limit_ms =
            record.time_limit_ms.filter(|_| record.own_time_limit_ms != record.time_limit_ms);
        let end = limit_ms.map(|it| started + Duration::from_millis(it));
        self.timers.extend(end.map(|at| (at, Timer::TimeLimitOfPods(job))));
    }

    pub(in crate::scheduler) fn reach_time_limit(&mut self, job: JobId) {
        let Some(key) = self.pods.keys.get(&job).cloned() else { return };
        self.pods.unit(&key).is_overdue = true;
        self.order_stop_of_pods(job);
    }

    pub(super) fn order_stop_of_pods(&mut self, job: JobId) {
        let key = Arc::clone(&self.pods.keys[&job]);
        let stop = match self.running.get(&job).and_then(|it| it.record.stop.as_ref()) {
            _ if self.pods.units[&key].is_overdue => {
                final_stop("reached its time limit".to_owned())
            }
            Some(records::Stop { cause: cause @ StopCause::Cancelled { .. }, .. }) => {
                final_stop(wording::stop(cause))
            }
            Some(records::Stop { cause, grace_ms }) => Stop {
                cause: wording::stop(cause),
                within: Duration::from_millis(*grace_ms),
                is_reclaim: matches!(cause, StopCause::Evicted { .. }),
                is_final: false,
            },
            None => return,
        };
        self.pods.order(&key, Order::Stop(stop));
    }

    fn reprieve(&mut self, job: JobId) -> Result<()> {
        let (now, running) = (self.clock.now(), self.running.get_mut(&job).expect("it runs"));
        if running.record.stop.take_if(|it| matches!(it.cause, StopCause::Evicted { .. })).is_none()
        {
            return Ok(());
        }
        self.store.update_attempt(running.submission, job.0, running.number, &running.record)?;
        self.forget_eviction(job);
        self.engine.set_shielded(now, job, true);
        self.timers.insert((now + SHIELD, Timer::Shield(job)));
        Ok(())
    }

    fn end_unit(&mut self, key: &Arc<str>, end: End) -> Result<()> {
        let Some(unit) = self.pods.units.get(key) else { return Ok(()) };
        let Some(running) = unit.job.and_then(|job| self.running.get(&job)) else {
            self.withdraw_unit(key)?;
            self.pods.units.remove(key);
            return Ok(());
        };
        let status =
            if let End::Exited(code) = end { Status::Exited(code) } else { Status::Unknown };
        let ending = match (end, running.record.stop.as_ref().map(|it| &it.cause)) {
            (_, Some(StopCause::Cancelled { .. })) | (End::Withdrawn, None) if !unit.is_overdue => {
                Ending::Cancelled
            }
            (_, Some(_)) if !unit.is_overdue => Ending::Evicted,
            (End::Exited(code), _) if !unit.is_overdue => Ending::Exited(code),
            (End::OutOfMemory, _) => Ending::OutOfMemory,
            (End::Rejected(cause), _) => Ending::NotLaunched(cause),
            (End::NotBound(cause), _) => {
                Ending::NodeFault(running.record.nodes[0].0.clone(), cause)
            }
            _ => Ending::TimeLimit,
        };
        self.finish_unit(key, status, ending)
    }

    fn finish_unit(&mut self, key: &str, status: Status, ending: Ending) -> Result<()> {
        let job = self.pods.units.remove(key).and_then(|it| it.job).expect("it runs");
        self.pods.keys.remove(&job);
        let parts = &mut self.running.get_mut(&job).expect("it runs").parts;
        let exit = Exit::without_running(status);
        parts.iter_mut().for_each(|it| it.stage = Stage::ended(exit.clone(), Some(ending.clone())));
        let hosts = parts.iter().map(|it| it.node).collect_vec();
        self.end(job)?;
        hosts.into_iter().try_for_each(|host| self.remove_host_if_done(host))
    }
}
