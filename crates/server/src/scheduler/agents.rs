//! Agents come, report and go.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use apportion_api::Failure;
use apportion_api::keeper::{AttemptId, Holding, LEASE_GRACE_MS, Notice, Order, StopCause};
use apportion_api::node::{Arrival, Beat, Condition, Echo, FromAgent, NodeInfo, Refusal, ToAgent};
use apportion_engine::{JobId, Time};
use apportion_notation::{label, name, quantity};
use apportion_store::records::{self, Ending};
use apportion_trust::Presented;
use tokio::sync::mpsc;

use super::attempts::Running;
use super::nodes::{Admission, Agent, BARRIER_PREFIX, ConnectionId, Node, NodeKey};
use super::parts::Stage;
use super::{Fault, Scheduler, Timer};
use crate::convert;

/// For a node's clock that runs slow, as a part of its lease.
const DRIFT_ALLOWANCE: f64 = 0.02;
/// For killed processes to die.
const LEASE_MARGIN: Duration = Duration::from_secs(3);
const LONGEST_REPORT: usize = 1000;

pub(super) fn another_folder(node: &str) -> String {
    format!(
        "{node} may still run jobs that its agent's folder knows nothing of; use the former folder, \
         or once they are surely dead run `apportion node remove {node}`"
    )
}

impl Node {
    /// From when its jobs are surely dead, if it stays out of contact.
    fn lease_lapses(&self) -> Option<Time> {
        let lease = Duration::from_millis(self.record.lease_ms? + LEASE_GRACE_MS);
        self.agent
            .is_none()
            .then(|| self.silent_since + lease.mul_f64(1.0 + DRIFT_ALLOWANCE) + LEASE_MARGIN)
    }
}

impl Scheduler {
    /// Gives a node's name to one connection. `presented` is `None` for a local one.
    pub(crate) fn arrive(
        &mut self,
        presented: Option<&Presented>,
        arrival: Arrival,
        sender: mpsc::UnboundedSender<ToAgent>,
    ) -> Result<Result<ConnectionId, Refusal>, Fault> {
        let known = self.nodes.find(&arrival.info.name);
        if let Err(refusal) = self.check_arrival(presented, &arrival, known) {
            return Ok(Err(refusal));
        }
        if let Some(key) = known {
            self.nodes[key].is_in_another_folder = self.has_lost_track(key, arrival.journal);
            if self.nodes[key].is_in_another_folder {
                return Ok(Err(Refusal::ForNow(another_folder(&arrival.info.name))));
            }
        }
        let key = match self.check_writable() {
            // It is kept only so that jobs can be cancelled, and joins properly afterwards.
            Err(failure) => {
                known.filter(|&key| self.is_recorded_well_enough(key)).ok_or(failure)?
            }
            Ok(()) => match self.register(&arrival, known) {
                Err(Fault::Refused(failure)) => {
                    return Ok(Err(Refusal::ForGood(failure.to_string())));
                }
                result => result?,
            },
        };
        let (connection, Arrival { info, condition, beat, .. }) =
            (self.nodes.connect(key), arrival);
        self.nodes[key].agent = Some(Agent {
            connection,
            sender,
            info,
            condition: Condition::default(),
            clock_offset_ms: 0,
            admission: Admission::Arrived,
            askers: BTreeMap::new(),
            strangers: BTreeSet::new(),
        });
        self.hear_beat(key, beat);
        self.hear_condition(key, condition)?;
        self.tell(key, ToAgent::Servers(self.servers.clone()));
        Ok(Ok(connection))
    }

    fn check_arrival(
        &self,
        presented: Option<&Presented>,
        &Arrival { ref info, epoch, .. }: &Arrival,
        known: Option<NodeKey>,
    ) -> Result<(), Refusal> {
        validate(info).map_err(Refusal::ForGood)?;
        // Such a server may not know the node at all, and must not turn it away for good.
        if epoch > self.store.epoch() {
            return Err(Refusal::ForNow(
                "it has served a later server than this one; if this one's state is a copy of an \
                 older one, put that in place with `apportion restore`"
                    .to_owned(),
            ));
        }
        let node = known.map(|key| &self.nodes[key]);
        match presented {
            Some(presented) => drop(self.check_member(&info.name, presented)?),
            None if node.is_some_and(|it| it.record.enrolment.is_some() && !it.record.removed) => {
                return Err(Refusal::ForGood(format!(
                    "{} is the name of another machine",
                    info.name
                )));
            }
            None => {}
        }
        let name = &info.name;
        match node.filter(|node| !node.record.removed) {
            Some(node) if node.is_for_pods() => {
                Err(Refusal::ForGood(format!("{name} is the name of a node of Kubernetes")))
            }
            Some(node) if node.agent.is_some() => {
                Err(Refusal::ForNow(format!("a node named {name} is already connected")))
            }
            _ => Ok(()),
        }
    }

    /// Whether an agent with this journal would deny having jobs that may run on its machine, which
    /// would then be launched beside themselves. After a restore, any machine may have some.
    fn has_lost_track(&self, key: NodeKey, journal: Option<u64>) -> bool {
        let node @ Node { record, jobs, .. } = &self.nodes[key];
        let may_have_jobs = node.runs_jobs() && (!jobs.is_empty() || self.restoration.is_some());
        may_have_jobs && record.journal.is_some_and(|it| Some(it) != journal)
    }

    fn register(
        &mut self,
        &Arrival { ref info, journal, lease_ms, .. }: &Arrival,
        known: Option<NodeKey>,
    ) -> Result<NodeKey, Fault> {
        let former = known.map(|key| &self.nodes[key]).filter(|node| !node.record.removed);
        let NodeInfo { name, capacity, gpu_model, labels, .. } = info.clone();
        if capacity.is_empty() && former.is_some_and(|node| !node.jobs.is_empty()) {
            return Err(Failure::Invalid(format!(
                "{name} still has jobs, so it cannot start with --no-jobs"
            ))
            .into());
        }
        let record = records::Node {
            name,
            capacity,
            gpu_model,
            labels,
            accepts: convert::accepts_record(info.accepts),
            journal,
            lease_ms: self.longest_lease(lease_ms),
            ..former.map(|node| node.record.clone()).unwrap_or_default()
        };
        if let Some(key) = known.filter(|&key| self.nodes[key].record == record) {
            return Ok(key);
        }
        let (node, now) = (Node { record, ..Node::default() }, self.clock.now());
        let changes_kind = former.is_some_and(|it| {
            it.runs_jobs() && (!node.runs_jobs() || it.record.accepts != node.record.accepts)
        });
        let adds_kind = node.runs_jobs() && !self.nodes.kinds.contains(&node.record.accepts);
        let id = node.runs_jobs().then(|| self.engine.set_node(now, &node.spec())).transpose();
        let id = id.map_err(|error| Failure::Invalid(error.to_string()))?;
        let key = self.nodes.put(node.record, now);
        self.nodes.by_id.extend(id.map(|id| (id, key)));
        (self.nodes[key].id, self.nodes[key].is_open) = (id, id.is_some());
        self.refresh(key);
        self.save_node(key)?;
        if changes_kind || adds_kind {
            self.rebuild()?;
        }
        Ok(key)
    }

    /// A keeper holds to the lease that it has or to the one that it is offered, and the server
    /// cannot know which until it hears.
    fn longest_lease(&self, held_ms: Option<u64>) -> Option<u64> {
        Some(held_ms?.max(self.settings.node_lease?.as_millis() as u64).min(convert::LONGEST_MS))
    }

    /// Whether a node can be kept in contact while its record cannot be written. It must not be
    /// offered a longer lease than the record has.
    pub(super) fn is_recorded_well_enough(&self, key: NodeKey) -> bool {
        let record = &self.nodes[key].record;
        !record.removed && self.longest_lease(record.lease_ms) == record.lease_ms
    }

    /// Its jobs stay as they are: silence does not say that they have stopped.
    pub(crate) fn leave(&mut self, connection: ConnectionId) {
        if let Some(key) = self.nodes.of_connection(connection) {
            self.hang_up(key);
        }
    }

    pub(super) fn hang_up(&mut self, key: NodeKey) {
        if self.nodes.disconnect(key, self.clock.now()).is_some() {
            for job in self.nodes[key].jobs.clone() {
                self.lose_sight(job, key);
            }
        }
        self.timers.extend(self.nodes[key].lease_lapses().map(|at| (at, Timer::Lease(key))));
        self.refresh(key);
    }

    pub(super) fn check_lease(&mut self, key: NodeKey) -> apportion_store::Result<()> {
        let node = &self.nodes[key];
        match node.lease_lapses().is_some_and(|at| at <= self.clock.now())
            && self.restoration.is_none()
        {
            true => self.write_off(key, &Ending::LeaseEnded(node.name().to_owned())),
            false => Ok(()),
        }
    }

    pub(crate) fn hear(
        &mut self,
        connection: ConnectionId,
        message: FromAgent,
    ) -> Result<(), Fault> {
        let Some(key) = self.nodes.of_connection(connection) else { return Ok(()) };
        match message {
            FromAgent::Beat(beat) => self.hear_beat(key, beat),
            FromAgent::Condition(condition) => self.hear_condition(key, condition)?,
            FromAgent::Answer { ticket, result } => self.hear_answer(key, ticket, result)?,
            FromAgent::Renew(public_key) => self.renew_certificate(key, &public_key),
            FromAgent::Inventory(inventory) => {
                self.check_writable()?;
                self.hear_inventory(key, inventory)?;
            }
            FromAgent::Notice(notice) => {
                self.check_writable()?;
                self.hear_notice(key, notice)?;
            }
        }
        Ok(())
    }

    fn hear_beat(&mut self, key: NodeKey, Beat { uptime_ms, clock_ms }: Beat) {
        let now_ms = self.clock.time_of_day_ms();
        let lease_ms = self.settings.node_lease.map(|lease| lease.as_millis() as u64);
        if let Some(agent) = &mut self.nodes[key].agent {
            agent.clock_offset_ms = (clock_ms as i64).saturating_sub(now_ms as i64);
        }
        self.has_promised = true;
        let echo = Echo { uptime_ms, lease_ms, clock_ms: now_ms };
        self.tell(key, ToAgent::Echo { epoch: self.store.epoch(), echo });
    }

    fn hear_condition(
        &mut self,
        key: NodeKey,
        mut condition: Condition,
    ) -> apportion_store::Result<()> {
        let node = &mut self.nodes[key];
        let Some(agent) = &mut node.agent else { return Ok(()) };
        let gpus =
            condition.gpus.iter_mut().flat_map(|gpu| gpu.process.iter_mut().chain(&mut gpu.fault));
        gpus.chain(&mut condition.unhealthy).for_each(|text| *text = reported(text));
        let news = (condition.unhealthy != agent.condition.unhealthy).then(|| {
            match &condition.unhealthy {
                Some(cause) => format!("takes no jobs, because {cause}"),
                None => "passes its health check again".to_owned(),
            }
        });
        let is_turn = condition.unhealthy.is_some() != agent.condition.unhealthy.is_some();
        agent.condition = condition;
        if let Some(news) = news.filter(|_| is_turn) {
            self.announce_node(key, &news);
        }
        self.refresh(key);
        self.review_gpus(key)
    }

    /// Makes good whatever either side missed.
    fn hear_inventory(&mut self, key: NodeKey, inventory: Vec<Holding>) -> Result<(), Fault> {
        let agent = self.nodes[key].agent.as_mut();
        let Some(agent) = agent.filter(|it| matches!(it.admission, Admission::Arrived)) else {
            return Ok(());
        };
        if self.restoration.is_some() {
            agent.admission = Admission::Waiting(inventory);
            return Ok(());
        }
        agent.admission = Admission::Joined;
        let mut unexpected: BTreeMap<_, _> =
            inventory.iter().map(|it| (it.attempt, it.is_over)).collect();
        for job in self.nodes[key].jobs.clone() {
            let attempt = AttemptId { job: job.0, number: self.running[&job].number };
            let stage =
                if unexpected.remove(&attempt).is_some() { Stage::Found } else { Stage::Absent };
            self.regain_sight(job, key, stage)?;
        }
        // Those that are over were recorded, and only the word to forget them was lost.
        for (attempt, _) in unexpected.into_iter().filter(|(_, is_over)| !is_over) {
            self.note_trespass(key, attempt);
            if let Some(agent) = &mut self.nodes[key].agent {
                agent.strangers.extend([attempt]);
            }
            // One that was submitted after a backup is somebody's work all the same.
            if self.store.submission(attempt.job)?.is_some() {
                self.order(key, Order::Stop { attempt, cause: StopCause::Evicted, grace_ms: 0 });
            }
        }
        self.refresh(key);
        Ok(self.review_gpus(key)?)
    }

    fn hear_notice(&mut self, key: NodeKey, notice: Notice) -> apportion_store::Result<()> {
        match notice {
            Notice::Leased(held_ms) => {
                self.nodes[key].record.lease_ms = self.longest_lease(held_ms);
                self.save_node(key)
            }
            _ if !self.nodes[key].has_joined() => Ok(()),
            Notice::Started(attempt) if self.is_part_of(key, attempt) => {
                self.hear_start(JobId(attempt.job), key)
            }
            Notice::Ended(attempt, exit) if self.is_part_of(key, attempt) => {
                self.hear_exit(JobId(attempt.job), key, exit)
            }
            Notice::Started(attempt) => {
                self.note_trespass(key, attempt);
                Ok(())
            }
            Notice::Ended(attempt, _) => {
                self.note_trespass(key, attempt);
                self.order(key, Order::Forget(attempt));
                if let Some(agent) = &mut self.nodes[key].agent {
                    agent.strangers.retain(|&it| it != attempt);
                }
                self.refresh(key);
                Ok(())
            }
        }
    }

    fn is_part_of(&self, key: NodeKey, attempt: AttemptId) -> bool {
        let job = JobId(attempt.job);
        self.nodes[key].jobs.contains(&job) && self.running[&job].number == attempt.number
    }

    /// Word of an attempt that is over is only late. Word of one that runs elsewhere is false.
    fn note_trespass(&self, key: NodeKey, AttemptId { job, number }: AttemptId) {
        let is_anothers =
            |it: &&Running| it.number == number && it.parts.iter().all(|part| part.node != key);
        if let Some(running) = self.running.get(&JobId(job)).filter(is_anothers) {
            let (node, actual) = (self.nodes[key].name(), &running.record.nodes[0].0);
            tracing::warn!("refused a report from {node} on job {job}, which runs on {actual}");
        }
    }

    pub(super) fn order(&mut self, key: NodeKey, order: Order) {
        self.tell(key, ToAgent::Order { epoch: self.store.epoch(), order });
    }

    /// Passes on to the agents any change in where the servers are.
    pub(crate) fn set_servers(&mut self, servers: Vec<String>) {
        if std::mem::replace(&mut self.servers, servers) != self.servers {
            self.nodes
                .keys()
                .into_iter()
                .for_each(|key| self.tell(key, ToAgent::Servers(self.servers.clone())));
        }
    }
}

/// A node's own words, fit for a log or a listing.
pub(super) fn reported(text: &str) -> String {
    name::printable(&text[..text.floor_char_boundary(LONGEST_REPORT)])
}

fn validate(info: &NodeInfo) -> Result<(), String> {
    super::enrolment::check_name(&info.name)?;
    name::check("version", &info.release)?;
    info.gpu_model.iter().try_for_each(|model| name::check("GPU model", model))?;
    info.labels.iter().try_for_each(|it| label::label(it).map(drop))?;
    if let Some(label) = info.labels.iter().find(|it| it.starts_with(BARRIER_PREFIX)) {
        return Err(format!("the label {label} is of a kind that only the server gives"));
    }
    info.capacity.keys().try_for_each(|resource| name::check_resource(resource))?;
    if info.capacity.is_empty() { Ok(()) } else { quantity::check_node(&info.capacity) }
}
