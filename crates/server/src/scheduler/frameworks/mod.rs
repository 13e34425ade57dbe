//! Frameworks: their connections and their calls. Each is an app of its user, and its tasks are jobs.

mod bids;
mod offers;
mod tasks;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use apportion_api::{Command, Failure, NewJob};
use apportion_engine::{JobId, MILLICPUS_PER_CPU, Time};
use apportion_notation::name::is_printable;
use apportion_store::records;
use itertools::Itertools;
use tokio::sync::mpsc;

use self::offers::{Appetite, Units};
use self::tasks::Task;
use super::{Fault, Scheduler};
use crate::caller::Caller;
use crate::framework::{Call, Notice, Notices, Stranger, StreamId, Subscription};

const MOST_PER_USER: usize = 100;
/// Further notices are dropped. Updates are sent again, and offers run out.
const MOST_UNREAD: usize = 100_000;
const LONGEST_NAME: usize = 30;
/// A framework is not to blame for a restart of the server, whatever its own timeout.
const LEAST_AFTER_RESTART: Duration = Duration::from_mins(10);

type Sender = mpsc::Sender<Notice>;

#[derive(Debug, Default)]
pub(super) struct Frameworks {
    by_id: BTreeMap<String, Framework>,
    /// Each task's framework and name there.
    by_job: BTreeMap<JobId, (String, String)>,
    /// Tasks whose jobs may have changed.
    stirred: BTreeSet<JobId>,
    units: Units,
    /// When there is next something to do.
    wakeup: Option<Time>,
    /// Sent once the batch is on disk.
    pub(super) outbox: Vec<(Sender, Notice)>,
}

#[derive(Debug, Default)]
struct Framework {
    record: records::Framework,
    stream: Option<(String, Sender)>,
    /// While it has none: when it is given up.
    deadline: Time,
    appetite: Appetite,
    tasks: BTreeMap<String, Task>,
}

impl Frameworks {
    pub(super) fn next_duty(&self) -> Option<Time> {
        if self.stirred.is_empty() { self.wakeup } else { Some(Time::ZERO) }
    }

    fn wake_at(&mut self, time: Time) {
        self.wakeup = Some(self.wakeup.map_or(time, |it| it.min(time)));
    }

    fn get(&mut self, id: &str) -> &mut Framework {
        self.by_id.get_mut(id).expect("it has not been removed")
    }

    fn tell(&mut self, id: &str, notice: Notice) {
        let stream = self.by_id.get(id).and_then(|it| it.stream.as_ref());
        self.outbox.extend(stream.map(|(_, sender)| (sender.clone(), notice)));
    }
}

fn random_id() -> String {
    hex::encode(apportion_trust::random::<16>())
}

impl Scheduler {
    pub(crate) fn subscribe(
        &mut self,
        caller: &Caller,
        subscription: Subscription,
    ) -> Result<(StreamId, Notices), Fault> {
        let Subscription { id, name, queue, failover, wants_gpus, is_suppressed } = subscription;
        let (uid, now) = (caller.credentials.uid, self.clock.now());
        let theirs =
            || self.frameworks.by_id.values().map(|it| &it.record).filter(|it| it.uid == uid);
        let app = match &id {
            Some(id) => {
                let known = theirs().find(|it| it.id == *id);
                known
                    .ok_or_else(|| Failure::Missing("Framework has been removed".to_owned()))?
                    .model
                    .app
                    .clone()
            }
            None if theirs().count() >= MOST_PER_USER => {
                return Err(Failure::Invalid(format!(
                    "you already have {MOST_PER_USER} frameworks"
                ))
                .into());
            }
            None => app_for(&name, |app| theirs().any(|it| it.model.app == app)),
        };
        let command = Command {
            arguments: vec![b"offer".to_vec().into()],
            directory: b"/".to_vec().into(),
            ..Command::default()
        };
        let sample = NewJob {
            app: Some(app),
            queue,
            millicpus: MILLICPUS_PER_CPU,
            nodes: 1,
            command,
            ..NewJob::default()
        };
        let model = self.prepare(caller, caller.identity.clone(), sample)?.record;
        let (id, failover_ms) =
            (id.unwrap_or_else(random_id), failover.as_millis().try_into().unwrap_or(u64::MAX));
        let record = records::Framework { id: id.clone(), uid, model, failover_ms, wants_gpus };
        self.store.put_framework(&record)?;

        self.frameworks.by_id.entry(id.clone()).or_default().record = record;
        self.frameworks.tell(&id, Notice::Error("Framework failed over".to_owned()));
        self.drop_stream(&id);
        let (stream, (sender, notices)) = (random_id(), mpsc::channel(MOST_UNREAD));
        let framework = self.frameworks.get(&id);
        framework.stream = Some((stream.clone(), sender));
        framework.appetite.renew(now, is_suppressed);
        self.frameworks.repeat_updates(&id);
        self.frameworks.wake_at(now);
        Ok((StreamId { framework: id, stream }, notices))
    }

    fn drop_stream(&mut self, id: &str) {
        self.frameworks.get(id).stream = None;
        self.withdraw_offers(id);
    }

    pub(crate) fn lose_framework(&mut self, StreamId { framework: id, stream }: &StreamId) {
        let Some(framework) = self.frameworks.by_id.get_mut(id) else { return };
        if framework.stream.as_ref().is_some_and(|it| it.0 == *stream) {
            framework.deadline =
                self.clock.now() + Duration::from_millis(framework.record.failover_ms);
            self.drop_stream(id);
            self.frameworks.wake_at(self.clock.now());
        }
    }

    pub(crate) fn hear_framework(
        &mut self,
        caller: &Caller,
        from: &StreamId,
        call: Call,
    ) -> Result<Result<(), Stranger>, Fault> {
        let (id, now) = (&from.framework, self.clock.now());
        match self.frameworks.by_id.get(id).map(|it| (it.record.uid, &it.stream)) {
            None => return Ok(Err(Stranger::Unknown)),
            Some((uid, _)) if uid != caller.credentials.uid => return Ok(Err(Stranger::Foreign)),
            Some((_, None)) => return Ok(Err(Stranger::Disconnected)),
            Some((_, Some((stream, _)))) if *stream != from.stream => {
                return Ok(Err(Stranger::Stale));
            }
            Some(_) => self.check_writable()?,
        }
        match call {
            Call::Accept { offers, tasks, refusal } => {
                self.accept(caller, id, &offers, tasks, refusal)?
            }
            Call::Revive => self.frameworks.get(id).appetite.revive(now),
            Call::Suppress => self.frameworks.get(id).appetite.renew(now, true),
            Call::Kill(task) => self.kill_task(id, &task)?,
            Call::Acknowledge(task, receipt) => self.acknowledge(id, &task, receipt)?,
            Call::Reconcile(tasks) => self.reconcile(id, tasks)?,
            Call::Teardown => self.remove_framework(id)?,
            Call::Nothing => {}
        }
        self.frameworks.wake_at(now);
        Ok(Ok(()))
    }

    fn remove_framework(&mut self, id: &str) -> apportion_store::Result<()> {
        self.drop_stream(id);
        let Framework { record, tasks, .. } =
            self.frameworks.by_id.remove(id).expect("it is there");
        for task in tasks.into_values() {
            self.frameworks.by_job.remove(&task.job);
            self.store.remove_framework_task(task.job.0)?;
            self.engine.cancel(self.clock.now(), task.job.into());
        }
        self.carry_out_effects(Some(&format!("the end of its framework, {}", record.model.app)))?;
        self.store.remove_framework(id)
    }

    /// Comes before each cycle, and costs nothing unless something is due.
    pub(super) fn tend_frameworks(&mut self) -> apportion_store::Result<()> {
        let now = self.clock.now();
        self.report_tasks()?;
        if self.frameworks.wakeup.take_if(|it| *it <= now).is_none() {
            return Ok(());
        }
        self.make_offers();
        for id in self.frameworks.by_id.keys().cloned().collect_vec() {
            match self.frameworks.get(&id) {
                Framework { stream: Some(_), .. } => self.tend_offers(&id),
                &mut Framework { deadline, .. } if deadline > now => {
                    self.frameworks.wake_at(deadline)
                }
                _ => self.remove_framework(&id)?,
            }
        }
        self.frameworks.repeat_overdue_updates(now);
        Ok(())
    }

    /// After the engine has been built again, which has no offers then. Connections are kept.
    pub(super) fn restore_frameworks(&mut self) -> apportion_store::Result<()> {
        let (now, mut former) = (self.clock.now(), std::mem::take(&mut self.frameworks.by_id));
        self.frameworks.units.forget();
        self.frameworks.by_job.clear();
        for record in self.store.frameworks()? {
            let (id, failover) = (record.id.clone(), Duration::from_millis(record.failover_ms));
            let fresh = Framework {
                deadline: now + failover.max(LEAST_AFTER_RESTART),
                ..Framework::default()
            };
            let mut framework =
                Framework { record, tasks: BTreeMap::new(), ..former.remove(&id).unwrap_or(fresh) };
            let offers = framework.appetite.forget();
            self.frameworks.by_id.insert(id.clone(), framework);
            offers.into_iter().for_each(|offer| self.frameworks.tell(&id, Notice::Rescind(offer)));
            self.frameworks.wake_at(now);
        }
        for (job, task) in self.store.framework_tasks()? {
            self.frameworks.enter(JobId(job), task);
        }
        Ok(())
    }
}

/// Two frameworks of one name are still two apps.
fn app_for(name: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let fit = |it: char| if it == '/' || it == '\u{fffd}' || !is_printable(it) { '-' } else { it };
    let name: String = name.chars().map(fit).take(LONGEST_NAME).collect();
    let name = Some(name.trim()).filter(|it| !it.is_empty()).unwrap_or("framework");
    let mut choices =
        [name.to_owned()].into_iter().chain((2..).map(|number| format!("{name}-{number}")));
    choices.find(|it| !is_taken(it)).expect("a user has few frameworks")
}
