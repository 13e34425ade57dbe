//! From the scheduler's orders to calls, and from their outcomes back.

use std::sync::Arc;
use std::time::Duration;

use apportion_engine::LONGEST_NOTICE;
use apportion_server::pods::{Booking, End, News, Order, Stop, Ticket};
use itertools::Itertools;

use super::agenda::Errand;
use super::units::{Stage, uids};
use super::{Controller, Timer};
use crate::calls::{Call, Outcome, Reason, Verb};
use crate::pod::{Key, Pod, Uid};
use crate::{layout, requests};

/// How long a unit is left alone after its node had changed, and after its binding was refused.
const PAUSE_AFTER_RACE: Duration = Duration::from_secs(1);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(30);

/// For an eviction that the scheduler has not asked for.
pub(super) fn own_stop(cause: String) -> Stop {
    Stop { cause, within: LONGEST_NOTICE, is_reclaim: false, is_final: false }
}

impl Controller {
    pub(crate) fn obey(&mut self, Ticket { key, life }: Ticket, order: Order) {
        let is_current =
            |it: &&mut super::Unit| it.life == life && !matches!(it.stage, Stage::Unreported);
        let Some(unit) = self.units.get_mut(&key).filter(is_current) else { return };
        match order {
            Order::Start(_) if matches!(unit.stage, Stage::Booked(_)) => {}
            Order::Start(booking) => {
                (unit.stage, unit.explanation) = (Stage::Booked(booking), None);
                self.agenda.start(&key);
            }
            Order::Stop(stop) => self.stop(&key, &stop),
            Order::Explain { text, is_by_policy } => {
                (unit.explanation, unit.waits_by_policy) = (Some(text), is_by_policy);
                self.explain(&key);
            }
        }
    }

    fn stop(&mut self, key: &Key, stop: &Stop) {
        let census = self.census(key);
        if stop.is_reclaim
            && let [first, _, ..] = census.placed[..]
            && let Some(budget) = self.mirror.budgets.in_the_way(&census.placed)
        {
            let text = format!("the disruption budget {budget} would not let its whole group go");
            let verb = Verb::Remark { reason: Reason::EvictionRefused, text };
            self.agenda.add(Call { pod: first.reference.clone(), verb });
            return self.tell(key, News::Stays);
        }
        let doomed = match census.placed.is_empty() && stop.is_final {
            true => uids(&census.waiting[..census.wanted().min(census.waiting.len())]),
            false => uids(&census.placed),
        };
        doomed.iter().for_each(|uid| self.evict(uid, stop));
        self.unit(key).is_stopping = true;
        self.stirred_units.insert(Arc::clone(key));
    }

    /// Of a pod that is leaving already, it can only cut the grace short.
    pub(super) fn evict(&mut self, uid: &str, stop: &Stop) {
        let Some(pod) = self.mirror.pod(uid) else { return };
        let stop = Stop { within: pod.own().terms.grace.min(stop.within), ..stop.clone() };
        let is_certain = !stop.is_reclaim;
        self.agenda.add(Call {
            pod: pod.reference.clone(),
            verb: Verb::Evict { stop, was_refused: false },
        });
        self.mirror.spend_budget(uid);
        self.mirror.change_pod(uid, |it| it.is_leaving |= is_certain);
    }

    pub(super) fn explain(&mut self, key: &Key) {
        let unit = &self.units[key];
        let is_behind = |pod: &&Pod| {
            pod.waits() && unit.explanation.is_some() && pod.own().explanation != unit.explanation
        };
        let behind = uids(&self.members(unit).filter(is_behind).collect_vec());
        behind.into_iter().for_each(|uid| self.agenda.explain(uid));
    }

    /// `None` while there is nothing to do, or enough is under way.
    pub(crate) fn next_call(&mut self) -> Option<Call> {
        loop {
            let call = match self.agenda.next()? {
                Errand::Start(key) => {
                    self.start(&key);
                    continue;
                }
                Errand::Explain(uid) => self.explanation_of(&uid),
                Errand::Call(call) => Some(call).filter(|it| self.is_needed(it)),
            };
            if let Some(call) = call {
                self.agenda.begin(&call);
                return Some(call);
            }
        }
    }

    fn explanation_of(&self, uid: &str) -> Option<Call> {
        let pod = self.mirror.pod(uid).filter(|it| it.waits())?;
        let unit = self.units.get(&pod.own().key)?;
        let (text, wants_nodes) =
            (unit.explanation.clone()?, !unit.waits_by_policy && unit.short_since.is_none());
        let is_news = pod.own().explanation.as_ref() != Some(&text);
        let verb = Verb::Explain { text, wants_nodes, version: pod.own().version.clone() };
        is_news.then(|| Call { pod: pod.reference.clone(), verb })
    }

    fn is_needed(&self, call: &Call) -> bool {
        let pod = self.mirror.pod(&call.pod.uid);
        match call.verb {
            Verb::Bind(_) => pod.is_some_and(|it| !it.is_bound && it.end.is_none()),
            Verb::Evict { .. } => pod.is_some_and(|it| it.end.is_none()),
            Verb::Explain { .. } | Verb::Remark { .. } => true,
        }
    }

    /// Fills a booking's vacancies. The cluster may have changed since it was made, so each pod is
    /// checked once more, and a unit that has not begun is placed whole or not at all.
    fn start(&mut self, key: &Key) {
        let Some(super::Unit { stage: Stage::Booked(booking), is_stopping: false, .. }) =
            self.units.get(key)
        else {
            return;
        };
        let (booking, census) = (booking.clone(), self.census(key));
        let (is_first, vacancies) = match census.placed.len() {
            0 => (true, census.wanted()),
            placed => (false, census.size.saturating_sub(placed)),
        };
        if is_first && self.units[key].has_begun {
            return;
        }
        let chosen = census.waiting.into_iter().take(vacancies);
        let chosen =
            uids(&chosen.sorted_by_key(|it| layout::largest_first(&it.needs)).collect_vec());
        let placed =
            chosen.iter().filter_map(|uid| Some((uid, self.place(uid, &booking)?))).collect_vec();
        if is_first && placed.len() < vacancies {
            placed.iter().for_each(|(uid, _)| self.unplace(uid));
            return self.set_back(
                key,
                "its nodes changed as it was being bound".to_owned(),
                PAUSE_AFTER_RACE,
            );
        }
        self.unit(key).has_begun = true;
        for (uid, node) in placed {
            let pod = self.mirror.pod(uid).expect("it was just placed").reference.clone();
            self.agenda.add(Call { pod, verb: Verb::Bind(node) });
        }
    }

    /// On the node of the booking that has fewest of its unit, among those that it fits on.
    fn place(&mut self, uid: &Uid, booking: &Booking) -> Option<String> {
        let pod = self.mirror.pod(uid)?;
        let objection = self.mirror.judge(pod).ok()?;
        let placed = self.members(&self.units[&pod.own().key]).filter(|it| it.is_placed());
        let mut fellows = placed.into_group_map_by(|it| it.node.as_ref());
        let nodes = booking.nodes.iter().filter_map(|it| self.mirror.node(it));
        let nodes = nodes.map(|node| (node, fellows.remove(&Some(&node.name)).unwrap_or_default()));
        let (node, _) = nodes.sorted_by_key(|it| it.1.len()).find(|(node, fellows)| {
            let together = requests::sum(fellows.iter().chain([&pod]).map(|it| &it.needs));
            node.closure.is_none()
                && objection(node).is_none()
                && requests::covers(&booking.part, &together)
                && self.mirror.has_room_for(node, pod)
        })?;
        let name = node.name.clone();
        drop(objection);
        self.move_pod(uid, Some(name.clone()));
        Some(name)
    }

    fn unplace(&mut self, uid: &str) {
        self.move_pod(uid, None);
    }

    fn move_pod(&mut self, uid: &str, node: Option<String>) {
        if let Some(mut pod) = self.mirror.remove_pod(uid) {
            self.note_move(&pod);
            pod.node = if pod.is_bound { pod.node } else { node };
            self.mirror.add_pod(pod);
        }
    }

    /// Gives its room back, unless some of its pods are in it.
    fn set_back(&mut self, key: &Key, cause: String, pause: Duration) {
        self.unit(key).setback = Some((cause.clone(), self.now + pause));
        self.wake_in(pause, Timer::Unit(Arc::clone(key)));
        self.stirred_units.insert(Arc::clone(key));
        if self.census(key).placed.is_empty() {
            self.end_life(key, End::NotBound(cause));
        }
    }

    pub(crate) fn hear(&mut self, call: Call, outcome: Outcome) {
        self.agenda.end(&call);
        let (uid, pod) = (Arc::clone(&call.pod.uid), call.pod.clone());
        let key = self.mirror.pod(&uid).map(|it| Arc::clone(&it.own().key));
        let (reason, text) = match (&call.verb, outcome, key) {
            (Verb::Remark { .. }, ..) => return,
            (_, Outcome::Unknown(_), _) => return self.agenda.retry(call, self.now),
            (Verb::Bind(node), Outcome::Done, _) => {
                self.mirror.change_pod(&uid, |it| it.is_bound = true);
                (Reason::Scheduled, format!("bound to {node}"))
            }
            (Verb::Bind(node), Outcome::Refused(cause), Some(key)) => {
                self.unplace(&uid);
                let cause = format!("its binding to {node} was refused: {cause}");
                return self.set_back(&key, cause, PAUSE_AFTER_REFUSAL);
            }
            (Verb::Evict { stop, .. }, Outcome::Done, _) => (Reason::Evicted, stop.cause.clone()),
            (
                Verb::Evict { stop: Stop { is_reclaim: true, .. }, .. },
                Outcome::Refused(cause),
                Some(key),
            ) => {
                if std::mem::take(&mut self.unit(&key).is_stopping) {
                    self.tell(&key, News::Stays);
                    self.stirred_units.insert(key);
                }
                (Reason::EvictionRefused, cause)
            }
            (Verb::Evict { stop, was_refused: false }, Outcome::Refused(cause), _) => {
                tracing::warn!(
                    "{}/{} ({}) cannot be evicted yet: {cause}",
                    pod.namespace,
                    pod.name,
                    stop.cause
                );
                let verb = Verb::Evict { stop: stop.clone(), was_refused: true };
                self.agenda.retry(Call { pod: pod.clone(), verb }, self.now);
                (Reason::EvictionRefused, format!("{}; {cause}", stop.cause))
            }
            (Verb::Evict { .. }, Outcome::Refused(_), _) => {
                return self.agenda.retry(call, self.now);
            }
            (Verb::Explain { text, .. }, Outcome::Done, _) => {
                let said = Some(text.clone());
                self.mirror.change_pod(&uid, |it| {
                    it.own.iter_mut().for_each(|it| it.explanation.clone_from(&said))
                });
                (Reason::FailedScheduling, text.clone())
            }
            (_, Outcome::Refused(cause), _) => {
                return tracing::warn!(
                    "Kubernetes refused a change to {}/{}: {cause}",
                    pod.namespace,
                    pod.name
                );
            }
        };
        self.agenda.add(Call { pod, verb: Verb::Remark { reason, text } });
    }
}
