//! A unit's job, from the news that it waits to the news that it has ended.

use std::collections::BTreeSet;
use std::sync::Arc;

use apportion_api::keeper::{Exit, Status};
use apportion_engine::{Adoption, JobId, Time};
use apportion_store::Result;
use apportion_store::records::{self, Ending, StopCause};
use itertools::Itertools;

use super::orders::final_stop;
use super::{POD_UID, Pods};
use crate::pods::{End, News, Order, Ticket, Work};
use crate::scheduler::Scheduler;
use crate::scheduler::parts::Stage;
use crate::{convert, wording};

#[derive(Debug, Default)]
pub(super) struct Unit {
    pub(super) life: u64,
    /// With none, it was refused or has been cancelled.
    pub(super) job: Option<JobId>,
    /// While it waits.
    pub(super) work: Option<Work>,
    /// What kind of thing was last said of its wait, and when.
    pub(super) explained: Option<(String, Time)>,
    pub(super) ports: BTreeSet<String>,
    pub(super) is_overdue: bool,
}

impl Unit {
    fn is_cancelled(&self) -> bool {
        self.job.is_none() && self.work.is_none()
    }

    pub(super) fn relink(&mut self) {
        (self.life, self.work, self.explained) = (0, None, None);
    }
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

    pub(super) fn finish_unit(&mut self, key: &str, status: Status, ending: Ending) -> Result<()> {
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
