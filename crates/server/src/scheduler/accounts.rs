//! Adds work to the days' totals, in the batch that records it, so that each is counted once.

use std::time::Duration;

use apportion_engine::names;
use apportion_store::records::{Ending, Totals, Verdict};
use apportion_store::{Account, Result};
use jiff::tz::TimeZone;

use super::attempts::Running;
use super::{Fault, Scheduler};
use crate::calendar::Calendar;
use crate::convert::seconds;

/// How far a report may lag behind jobs that are still running.
const LAG: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Accounts {
    calendar: Calendar,
    /// Every running job is in the totals up to then.
    pub(super) charged_until: u64,
}

impl Accounts {
    pub(super) fn new() -> Self {
        Self { calendar: Calendar::new(TimeZone::system()), charged_until: 0 }
    }
}

fn add_holdings(totals: &mut Totals, running: &Running, seconds: f64) {
    let nodes = running.record.nodes.len() as u64;
    let gpus: usize = running.record.nodes.iter().map(|(_, gpus)| gpus.len()).sum();
    let each = [(names::CPU, running.millicpus), (names::MEMORY, running.record.booked_memory)];
    let each = each.into_iter().chain(running.resources.iter().map(|(it, &count)| (&**it, count)));
    let all = each
        .map(|(it, amount)| (it, amount as f64 * nodes as f64))
        .chain([(names::GPU, gpus as f64)]);
    for (resource, amount) in all.filter(|it| it.1 > 0.0) {
        match totals.held.get_mut(resource) {
            Some(held) => *held += amount * seconds,
            None => drop(totals.held.insert(resource.to_owned(), amount * seconds)),
        }
    }
}

impl Scheduler {
    pub(super) fn today(&mut self) -> u32 {
        self.accounts.calendar.day_of(self.clock.now().millis())
    }

    pub(super) fn count_first_start(&mut self, account: &Account, submitted: u64) -> Result<()> {
        let (day, wait) =
            (self.today(), seconds(self.clock.now().millis().saturating_sub(submitted)));
        self.chronicle.counters.waits.add(wait);
        self.store.add_to_totals(day, account, |totals| {
            totals.started += 1;
            totals.waited += wait;
            totals.longest_wait = totals.longest_wait.max(wait);
        })
    }

    pub(super) fn count_cancelled(&mut self, account: &Account, count: u64) -> Result<()> {
        let day = self.today();
        self.store.add_to_totals(day, account, |totals| totals.cancelled += count)
    }

    /// Adds what a job has held up to then, and has not been charged for. It may have been charged
    /// past its end, if its node was slow to report that.
    pub(super) fn charge_until(&mut self, running: &Running, until: u64) -> Result<()> {
        let Accounts { calendar, charged_until } = &mut self.accounts;
        for (day, seconds) in calendar.split(running.record.started.max(*charged_until), until) {
            self.store
                .add_to_totals(day, &running.account, |it| add_holdings(it, running, seconds))?;
        }
        Ok(())
    }

    /// Of an attempt whose record has its end.
    pub(super) fn charge_ended(&mut self, running: &Running) -> Result<()> {
        let Running { account, record, .. } = running;
        let end = record.end.as_ref().expect("it has ended");
        self.charge_until(running, end.at)?;
        let calendar = &mut self.accounts.calendar;
        let (verdict, length) =
            (end.ending.verdict(), seconds(end.at.saturating_sub(record.started)));
        let millicpus = running.millicpus as f64 * record.nodes.len() as f64;
        let lost = if verdict == Verdict::Requeued { millicpus } else { 0.0 };
        for (day, seconds) in calendar.split(record.started, end.at) {
            self.store.add_to_totals(day, account, |totals| {
                if let Some(cpu_ms) = end.cpu_ms {
                    totals.cpu.0 += millicpus * seconds;
                    totals.cpu.1 += cpu_ms as f64 * seconds / length;
                }
                if let Some(peak) = end.peak_memory {
                    totals.memory.0 += record.booked_memory as f64 * seconds;
                    totals.memory.1 += peak as f64 * seconds;
                }
                totals.lost += lost * seconds;
            })?;
        }
        let evictions = u64::from(end.ending == Ending::Evicted);
        self.chronicle.counters.evictions += evictions;
        self.chronicle.counters.lost_cpu_s += lost * length / 1000.0;
        self.store.add_to_totals(calendar.day_of(end.at), account, |totals| match verdict {
            Verdict::Succeeded => totals.succeeded += 1,
            Verdict::Failed => totals.failed += 1,
            Verdict::Cancelled => totals.cancelled += 1,
            Verdict::Requeued => totals.evictions += evictions,
        })
    }

    /// Brings the totals up to date with the jobs that are running.
    pub(crate) fn charge_running(&mut self) -> std::result::Result<(), Fault> {
        let (now, Accounts { calendar, charged_until }) =
            (self.clock.now().millis(), &mut self.accounts);
        if self.outage.is_some()
            || self.running.is_empty()
            || now < *charged_until + LAG.as_millis() as u64
        {
            return Ok(());
        }
        for running in self.running.values() {
            for (day, seconds) in
                calendar.split(running.record.started.max(*charged_until).min(now), now)
            {
                self.store.add_to_totals(day, &running.account, |it| {
                    add_holdings(it, running, seconds)
                })?;
            }
        }
        *charged_until = now;
        Ok(self.store.set_charged_until(now)?)
    }
}
