//! Kubernetes: the link to its back end, and the orders that go there. Units of pods are jobs.

mod hosts;
mod orders;
mod units;
mod waiting;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use apportion_api::Failure;
use apportion_engine::Wait;
use apportion_engine::{JobId, Time};
use apportion_notation::explain;
use apportion_store::Result;
use itertools::Itertools;
use tokio::sync::mpsc;

use self::units::Unit;
use super::{Fault, Scheduler};
use crate::pods::{Books, Order, Orders, Report, Ticket};

/// Whose the jobs of all namespaces are, to the store. No account may have it. The two above it
/// mean nobody, and on some systems NFS's nobody.
pub(crate) const POD_UID: u32 = u32::MAX - 2;

/// Units that wait are looked at in turn, for so long in each period.
const ROUND_PERIOD: Duration = Duration::from_millis(500);
const LONGEST_ROUND: Duration = Duration::from_millis(10);
/// Each explanation is a write to the API server, so one of the same kind is renewed only so often.
const EXPLANATION_LIFE: Duration = Duration::from_mins(5);

#[derive(Debug, Default)]
pub(super) struct Pods {
    links: u64,
    sender: Option<mpsc::UnboundedSender<(Ticket, Order)>>,
    units: BTreeMap<Arc<str>, Unit>,
    keys: BTreeMap<JobId, Arc<str>>,
    /// When the next round is, and after which key it starts.
    round: Option<(Time, Arc<str>)>,
    outbox: Vec<(Ticket, Order)>,
}

impl Pods {
    pub(super) fn next_duty(&self) -> Option<Time> {
        self.round.as_ref().map(|it| it.0)
    }

    /// The batch is on disk.
    pub(super) fn send_orders(&mut self) {
        for order in self.outbox.drain(..) {
            let _ = self.sender.as_ref().map(|it| it.send(order));
        }
    }

    /// For a scheduler that starts afresh from its store.
    pub(super) fn forget(&mut self) {
        *self = Self { links: self.links, ..Self::default() };
    }

    pub(super) fn enter(&mut self, key: &str, job: JobId) {
        let key = Arc::<str>::from(key);
        self.units.entry(Arc::clone(&key)).or_default().job = Some(job);
        self.keys.insert(job, key);
    }

    pub(super) fn has(&self, job: JobId) -> bool {
        self.keys.contains_key(&job)
    }

    fn order(&mut self, key: &Arc<str>, order: Order) {
        self.outbox.push((Ticket { key: Arc::clone(key), life: self.units[key].life }, order));
    }

    fn plan_round(&mut self, now: Time) {
        self.round.get_or_insert_with(|| (now + ROUND_PERIOD, Arc::default()));
    }
}

/// For what only an agent can do.
pub(crate) fn not_for_pods(job: u64, instead: &str) -> Failure {
    Failure::Invalid(format!("job {job} runs on Kubernetes; {instead}"))
}

impl Scheduler {
    pub(crate) fn link_pods(&mut self) -> std::result::Result<(u64, Books, Orders), Fault> {
        self.outage().map_or(Ok(()), |cause| Err(Failure::Unavailable(cause)))?;
        self.close_hosts();
        let (sender, orders) = mpsc::unbounded_channel();
        (self.pods.links, self.pods.sender) = (self.pods.links + 1, Some(sender));
        self.pods.outbox.clear();
        self.pods.units.retain(|_, unit| unit.job.is_some());
        self.pods.units.values_mut().for_each(Unit::relink);
        let mut books = Books { hosts: self.host_names(), units: Vec::new() };
        for (job, key) in self.pods.keys.clone() {
            books.units.push((key, self.running.contains_key(&job).then(|| self.booking(job))));
            self.order_stop_of_pods(job);
        }
        Ok((self.pods.links, books, orders))
    }

    pub(crate) fn hear_of_pods(
        &mut self,
        link: u64,
        reports: Vec<Report>,
    ) -> std::result::Result<(), Fault> {
        self.check_writable()?;
        if link != self.pods.links || self.pods.sender.is_none() {
            return Err(Failure::Conflict("the scheduler has started afresh".to_owned()).into());
        }
        for report in reports {
            match report {
                Report::Host(host) => self.put_host(host)?,
                Report::HostGone(name) => self.lose_host(&name)?,
                Report::Unit(ticket, news) => self.hear_of_unit(ticket, news)?,
            }
        }
        Ok(())
    }

    /// Comes before each cycle, and costs nothing unless something is due.
    pub(super) fn tend_pods(&mut self) -> Result<()> {
        if self.pods.sender.take_if(|it| it.is_closed()).is_some() {
            self.close_hosts();
            self.pods.round = None;
        }
        let now = self.clock.now();
        let Some((_, mut last)) = self.pods.round.take_if(|it| it.0 <= now) else { return Ok(()) };
        let (began, mut any_waits) = (Instant::now(), !last.is_empty());
        loop {
            let rest = (std::ops::Bound::Excluded(&last), std::ops::Bound::Unbounded);
            let mut rest = self.pods.units.range::<Arc<str>, _>(rest);
            let Some((key, _)) = rest.find(|it| it.1.work.is_some()) else {
                last = Arc::default();
                break;
            };
            (last, any_waits) = (Arc::clone(key), true);
            self.explain_unit(&last)?;
            if began.elapsed() > LONGEST_ROUND {
                break;
            }
        }
        self.pods.round = any_waits.then(|| (now + ROUND_PERIOD, last));
        Ok(())
    }

    /// One that was refused is tried again, since the policy or the nodes may have changed.
    fn explain_unit(&mut self, key: &Arc<str>) -> Result<()> {
        let (now, unit) = (self.clock.now(), &self.pods.units[key]);
        let Some(job) = unit.job else { return self.offer_unit(key) };
        let waits = self.engine.waits(job).unwrap_or_default();
        let kinds = waits.iter().map(explain::kind_of_wait).join(" ");
        let is_news =
            |(former, at): &(String, Time)| *former != kinds || *at + EXPLANATION_LIFE < now;
        if !waits.is_empty() && unit.explained.as_ref().is_none_or(is_news) {
            let text = format!("job {job}: {}", waits.iter().map(explain::wait).join("; "));
            self.pods.unit(key).explained = Some((kinds, now));
            let is_rule = |it: &Wait| {
                matches!(
                    it,
                    Wait::Held
                        | Wait::Paused
                        | Wait::Max { .. }
                        | Wait::Counted(_)
                        | Wait::Limit(..)
                        | Wait::MaxProtected(_)
                )
            };
            self.pods.order(key, Order::Explain { text, is_by_policy: waits.iter().any(is_rule) });
        }
        Ok(())
    }
}
