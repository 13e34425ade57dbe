//! Lays what administrators have ordered by command over the policy file.

use apportion_engine::{
    ANY, Bound, Limit, MILLICPUS_PER_CPU, Maintenance, Policy, Queue, Selector, SetAside, Time,
    User, names,
};
use apportion_store::records::{Override, UserSetting};

use super::Scheduler;

impl Scheduler {
    pub(crate) fn amended(&self, stated: &Policy) -> Policy {
        let mut policy = stated.clone();
        for it in &self.amendments.overrides {
            let mut user = policy.user(&it.user).cloned().unwrap_or_default();
            if it.user == ANY {
                policy.users.values_mut().for_each(|user| apply(it, user, stated));
            }
            apply(it, &mut user, stated);
            policy.users.insert(it.user.clone(), user);
        }
        for it in self.amendments.set_aside.iter().filter(|it| stated.has_queue(&it.queue)) {
            if policy.queue(&it.queue).is_none() {
                policy.queues.push(Queue::new(&it.queue));
            }
            let part = Some(it.part.clone()).filter(|part| !part.is_empty());
            let queue = policy
                .queues
                .iter_mut()
                .find(|queue| queue.path == it.queue)
                .expect("it is listed");
            queue.set_aside.push(SetAside { nodes: Selector::Node(it.node.clone()), part });
        }
        policy
    }

    pub(super) fn put_in_force(&mut self) {
        self.put_in_force_at(self.clock.now());
    }

    pub(super) fn put_in_force_at(&mut self, now: Time) {
        self.engine.set_policy(now, self.amended(&self.stated));
        let windows = self.amendments.maintenance.iter();
        let windows = windows.map(|it| Maintenance {
            nodes: it.nodes.clone(),
            start: Time::from_millis(it.start),
            end: Time::from_millis(it.end),
        });
        self.engine.set_maintenance(now, windows.collect());
    }

    pub(super) fn next_override_end(&self) -> Option<Time> {
        self.amendments.overrides.iter().filter_map(|it| it.until).min().map(Time::from_millis)
    }

    pub(super) fn end_overrides(&mut self, now: Time) -> apportion_store::Result<()> {
        if self.next_override_end().is_some_and(|end| end <= now) {
            self.amendments
                .overrides
                .retain(|it| it.until.is_none_or(|until| until > now.millis()));
            self.store.set_amendments(&self.amendments)?;
            self.put_in_force();
        }
        Ok(())
    }
}

fn apply(change: &Override, user: &mut User, policy: &Policy) {
    let limit = match change.setting {
        UserSetting::Factor => return user.factor = change.value,
        UserSetting::Floor => &mut user.guarantee,
        UserSetting::Ceiling => &mut user.terms.hard.max,
    };
    let mut bounds = match &*limit {
        Limit::Each(bounds) => bounds.clone(),
        every => [names::MEMORY, names::GPU]
            .into_iter()
            .filter_map(|it| Some((it.to_owned(), policy.bound(every, it)?)))
            .collect(),
    };
    bounds.insert(
        names::CPU.to_owned(),
        Bound::Amount((change.value * MILLICPUS_PER_CPU as f64).round() as u64),
    );
    *limit = Limit::Each(bounds);
}
