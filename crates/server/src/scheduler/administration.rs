//! What administrators do by command, and the record of who did it.

use std::time::Duration;

use apportion_api::Failure;
use apportion_api::administration::{self as api, Administration, UsageOrder};
use apportion_engine::{
    ANY, Amounts, Credential, Fading, NodeSpec, RouteError, Subject, UsageChange, names,
};
use apportion_notation::policy::Review;
use apportion_notation::quantity::{self, show_amounts, show_duration, show_number};
use apportion_notation::{explain, usage};
use apportion_store::records::{
    Act, Decree, Happening, Maintenance, Override, SetAside, UserSetting,
};
use itertools::Itertools;

use super::{Fault, Scheduler};
use crate::caller::Caller;
use crate::convert::LONGEST_MS;

const MOST_AMENDMENTS: usize = 100_000;

fn ensure(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), String> {
    holds.ok_or_else(otherwise)
}

impl Scheduler {
    pub(crate) fn log(
        &mut self,
        caller: &Caller,
        key: Option<&[u8]>,
        text: String,
    ) -> apportion_store::Result<()> {
        let act = Act { at: self.clock.now().millis(), user: caller.identity.user.clone(), text };
        self.record_act(key, &act)
    }

    pub(super) fn record_act(
        &mut self,
        key: Option<&[u8]>,
        act: &Act,
    ) -> apportion_store::Result<()> {
        tracing::info!("{} {}", act.user, act.text);
        self.note(Happening::Act(act.user.clone(), act.text.clone()));
        self.store.add_act(key, act)
    }

    /// Returns what was done. `subject` is whom a change of usage is about, with their groups.
    pub(crate) fn administer(
        &mut self,
        caller: &Caller,
        key: &[u8],
        act: Administration,
        subject: Option<Subject>,
    ) -> Result<String, Fault> {
        caller.check_admin(self.engine.policy(), "do that")?;
        if let Some(done) = self.store.act_with(key)? {
            return Ok(done.text);
        }
        self.check_writable()?;
        let now = self.clock.now();
        self.amendments.maintenance.retain(|window| window.end > now.millis());
        let it = &self.amendments;
        let adds = match &act {
            Administration::Usage(order) => order.settings.iter().any(|it| it.1.is_some()),
            Administration::GiveBack { .. } | Administration::RemoveMaintenance(_) => false,
            _ => true,
        };
        let count = it.overrides.len() + it.set_aside.len() + it.maintenance.len();
        let done = match act {
            Administration::Nodes { names, action, reason } => {
                let decree = Decree { by: caller.identity.user.clone(), reason };
                Ok(self.act_on_nodes(&names, &action, &decree)?)
            }
            _ if adds && count >= MOST_AMENDMENTS => {
                Err(format!("commands may add at most {MOST_AMENDMENTS} settings"))
            }
            Administration::Usage(order) => {
                self.change_usage(&order, &subject.unwrap_or(Subject::Everyone))
            }
            Administration::SetAside(set_aside) => self.set_aside(set_aside),
            Administration::GiveBack { queue, node } => self.give_back(&queue, node.as_deref()),
            Administration::AddMaintenance { start_ms, length_ms, reason, nodes } => {
                self.add_maintenance(start_ms, length_ms, reason, nodes)
            }
            Administration::RemoveMaintenance(id) => {
                let removed =
                    self.amendments.maintenance.extract_if(.., |window| window.id == id).count();
                ensure(removed > 0, || format!("there is no maintenance {id}"))
                    .map(|()| format!("called off maintenance {id}"))
            }
        };
        let done = done.map_err(Failure::Invalid)?;
        self.store.set_amendments(&self.amendments)?;
        self.put_in_force();
        self.save_usage(now)?;
        self.log(caller, Some(key), done.clone())?;
        Ok(done)
    }

    fn check_exists(&mut self, credential: Credential, name: &str) -> Result<(), String> {
        let policy = self.engine.policy();
        let exists = match credential {
            Credential::Queue => policy.has_queue(name) || policy.template_for(name).is_some(),
            Credential::User | Credential::Group => true,
            _ => policy.tags.contains_key(&(credential, name.to_owned())),
        };
        // What the policy has dropped keeps its history.
        let mut has_history = || {
            let mut accounts = self.engine.usages(self.clock.now()).into_keys();
            accounts.any(|it| it.credential == credential && it.name == name)
        };
        ensure(exists || has_history(), || {
            let unknown = RouteError::Unknown(credential, name.to_owned());
            explain::route_error(&unknown, "", self.engine.policy())
        })
    }

    fn change_usage(&mut self, order: &UsageOrder, subject: &Subject) -> Result<String, String> {
        let now = self.clock.now();
        let user = match subject {
            Subject::Everyone => Some(ANY),
            Subject::User(identity, None) => Some(identity.user.as_str()),
            Subject::User(_, Some(queue)) => {
                self.check_exists(Credential::Queue, queue).map(|()| None)?
            }
            Subject::Other(credential, name) => {
                self.check_exists(*credential, name).map(|()| None)?
            }
        };
        let change = order.change.as_ref().map(read_change).transpose()?;
        let keeps_history = self.engine.policy().fading != Fading::Off;
        ensure(
            keeps_history || change.as_ref().is_none_or(|it| it.0 == UsageChange::Scale(0.0)),
            || "history is off (history.half_life), so there is no usage to change".to_owned(),
        )?;
        ensure(change.is_some() || !order.settings.is_empty(), || {
            "there is nothing to change".to_owned()
        })?;
        ensure(user.is_some() || order.settings.is_empty(), || {
            "a factor, a floor and a ceiling are a user's in every queue, so name the user alone"
                .to_owned()
        })?;
        ensure(
            order
                .lease_ms
                .is_none_or(|it| (1..=LONGEST_MS).contains(&it) && !order.settings.is_empty()),
            || {
                "a lease is for a factor, a floor or a ceiling, and lasts more than 0 and at most 100 years".to_owned()
            },
        )?;

        let mut done = Vec::from_iter(change.as_ref().map(|it| it.1.clone()));
        let mut overrides = self.amendments.overrides.clone();
        for (&(setting, value), user) in order.settings.iter().cartesian_product(user) {
            let (setting, word) = read_setting(setting, value)?;
            let until =
                order.lease_ms.filter(|_| value.is_some()).map(|lease| now.millis() + lease);
            // A lease lies over a lasting value, which is there again when it ends.
            overrides.retain(|it| {
                it.setting != setting
                    || (user != ANY && it.user != user)
                    || (until.is_some() && it.until.is_none())
            });
            overrides.extend(value.map(|value| Override {
                user: user.to_owned(),
                setting,
                value,
                until,
            }));
            done.push(match value {
                Some(value) => format!("set the {word} to {}", show_number(value, 3)),
                None if overrides.iter().any(|it| it.user == ANY && it.setting == setting) => {
                    format!("put the {word} back to the one that was set for everyone")
                }
                None => format!("put the {word} back to the policy's"),
            });
        }
        let former = std::mem::replace(&mut self.amendments.overrides, overrides);
        if let Err(contradiction) = self.check_floors() {
            self.amendments.overrides = former;
            return Err(contradiction);
        }
        if let Some((change, _)) = change {
            self.engine.change_usage(now, subject, change);
        }
        let whom = if order.who == ANY { "everyone" } else { &order.who };
        let lease =
            order.lease_ms.map(|ms| format!(", for {}", show_duration(Duration::from_millis(ms))));
        Ok(format!("for {whom}, {}{}", done.join(", "), lease.unwrap_or_default()))
    }

    fn check_floors(&self) -> Result<(), String> {
        let (policy, capacity) = (self.amended(&self.stated), self.engine.capacity());
        self.amendments
            .overrides
            .iter()
            .filter(|it| it.setting != UserSetting::Factor)
            .try_for_each(|it| {
                let user = &policy.users[&it.user];
                let [floor, ceiling] = [&user.guarantee, &user.terms.hard.max]
                    .map(|it| policy.amounts(it, &capacity).get(names::CPU).copied());
                ensure(ceiling.is_none() || floor <= ceiling, || {
                    format!("the floor of {} would be above the ceiling", it.user)
                })
            })
    }

    fn set_aside(
        &mut self,
        api::SetAside { queue, node, part }: api::SetAside,
    ) -> Result<String, String> {
        ensure(self.stated.has_queue(&queue), || explain::unknown_queue(&queue, &self.stated))?;
        ensure(self.stated.access(&queue).members().is_some(), || {
            format!("queue {queue} has no `members`, so anyone could use what is set aside for it")
        })?;
        ensure(part.is_empty() || part.values().any(|&amount| amount > 0), || {
            "that would set aside nothing; `set-aside remove` gives a node back".to_owned()
        })?;
        let spec = self.engine.nodes().find(|it| it.name == node);
        let spec = spec.ok_or_else(|| format!("no node that is up is named `{node}`"))?.clone();
        let record = SetAside { queue, node, part };
        let former = self.amendments.set_aside.clone();
        self.amendments
            .set_aside
            .retain(|it| (&it.queue, &it.node) != (&record.queue, &record.node));
        let left = self.left_on(&spec);
        let wanted = if record.part.is_empty() { &spec.capacity } else { &record.part };
        if wanted.iter().any(|(resource, amount)| left.get(resource).unwrap_or(&0) < amount) {
            self.amendments.set_aside = former;
            return Err(format!(
                "{} has only {} that is not set aside",
                record.node,
                show_amounts(&left)
            ));
        }
        let what =
            if record.part.is_empty() { "all".to_owned() } else { show_amounts(&record.part) };
        let done = format!("set aside {what} of {} for {}", record.node, record.queue);
        self.amendments.set_aside.push(record);
        Ok(done)
    }

    fn give_back(&mut self, queue: &str, node: Option<&str>) -> Result<String, String> {
        let chosen =
            |it: &mut SetAside| it.queue == queue && node.is_none_or(|node| it.node == node);
        let nodes = self.amendments.set_aside.extract_if(.., chosen).map(|it| it.node).join(", ");
        ensure(!nodes.is_empty(), || {
            format!(
                "no command has set that aside for {queue}; what the policy file sets aside is changed there"
            )
        })?;
        Ok(format!("gave back what was set aside of {nodes} for {queue}"))
    }

    fn add_maintenance(
        &mut self,
        start: u64,
        length: u64,
        reason: Option<String>,
        nodes: Vec<String>,
    ) -> Result<String, String> {
        let (now, span) =
            (self.clock.now().millis(), |ms| show_duration(Duration::from_millis(ms)));
        super::fleet::check_reason(reason.as_ref())?;
        self.find_nodes(&nodes)?;
        ensure((1..=LONGEST_MS).contains(&length) && start <= now + LONGEST_MS, || {
            "maintenance lasts more than 0, and begins and lasts at most 100 years".to_owned()
        })?;
        ensure(start + length > now, || "that maintenance would already be over".to_owned())?;
        self.amendments.maintenance_count += 1;
        let id = self.amendments.maintenance_count;
        let place =
            if nodes.is_empty() { String::new() } else { format!(" of {}", nodes.join(", ")) };
        self.amendments.maintenance.push(Maintenance {
            id,
            start,
            end: start + length,
            reason,
            nodes,
        });
        Ok(format!(
            "planned maintenance {id}{place}, to begin in {} and last {}",
            span(start.saturating_sub(now)),
            span(length)
        ))
    }

    /// What is not yet set aside of a node.
    fn left_on(&self, node: &NodeSpec) -> Amounts {
        let review = Review::new(&self.amended(&self.stated), std::slice::from_ref(node));
        let mut left = node.capacity.clone();
        for (resource, amount) in
            review.iter().flat_map(|it| it.limits.queues.values()).flat_map(|it| &it.set_aside)
        {
            left.entry(resource.clone()).and_modify(|left| *left = left.saturating_sub(*amount));
        }
        left
    }
}

fn read_change(change: &api::UsageChange) -> Result<(UsageChange, String), String> {
    let what = |level: &str| if level.contains('%') { "usage" } else { "real priority" };
    Ok(match change {
        api::UsageChange::Set(level) => (
            UsageChange::Set(usage::level(level, false)?),
            format!("set the {} to {level}", what(level)),
        ),
        api::UsageChange::Add(level) => (
            UsageChange::Add(usage::level(level, true)?),
            format!("changed the {} by {level}", what(level)),
        ),
        api::UsageChange::Scale(0.0) => (UsageChange::Scale(0.0), "forgot the usage".to_owned()),
        api::UsageChange::Scale(factor @ 0.0..=1e6) => {
            (UsageChange::Scale(*factor), format!("multiplied the usage by {factor}"))
        }
        api::UsageChange::Scale(_) => {
            return Err("usage can be multiplied by 0 to a million".to_owned());
        }
    })
}

fn read_setting(
    setting: api::UserSetting,
    value: Option<f64>,
) -> Result<(UserSetting, &'static str), String> {
    let text = value.unwrap_or(1.0).to_string();
    match setting {
        api::UserSetting::Factor => {
            quantity::factor(&text).map(|_| (UserSetting::Factor, "factor"))
        }
        api::UserSetting::Floor => {
            quantity::millicpus(&text).map(|_| (UserSetting::Floor, "floor"))
        }
        api::UserSetting::Ceiling => {
            quantity::millicpus(&text).map(|_| (UserSetting::Ceiling, "ceiling"))
        }
    }
}
