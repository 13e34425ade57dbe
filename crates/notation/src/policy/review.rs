//! What a valid policy comes to on some nodes, and what its author should know.

use apportion_engine::{
    ANY, Amounts, Base, Basis, Bound, Credential, Engine, Factor, Fading, Formula, Limit, Limits,
    Measure, NodeSpec, OrderBy, Owner, Percentage, Policy, Queue, Reclaim, Request, Selector,
    Terms, Time, TooManyResources, User, names,
};
use itertools::Itertools;

use crate::quantity::show_amount;

/// A policy on a cluster.
#[derive(Clone, Debug)]
pub struct Review {
    /// The cluster's resources.
    pub capacity: Amounts,
    /// The limits in amounts.
    pub limits: Limits,
    /// Every other limit on resources, in amounts: whose it is, and its key.
    pub other_limits: Vec<(String, String, Amounts)>,
    /// What cannot hold as it is written, and what has no effect.
    pub warnings: Vec<String>,
}

impl Review {
    /// Works it out with an engine of its own.
    pub fn new(policy: &Policy, nodes: &[NodeSpec]) -> Result<Self, TooManyResources> {
        Self::with_engine(policy, nodes).map(|it| it.0)
    }

    /// The same, with the limits of templates and `other_limits`, which are slow to work out.
    pub fn in_full(policy: &Policy, nodes: &[NodeSpec]) -> Result<Self, TooManyResources> {
        let (mut review, engine) = Self::with_engine(policy, nodes)?;
        review.resolve_templates(policy, &engine);
        review.resolve_other_limits(policy);
        Ok(review)
    }

    fn with_engine(
        policy: &Policy,
        nodes: &[NodeSpec],
    ) -> Result<(Self, Engine), TooManyResources> {
        let mut engine = Engine::new(Time::ZERO, policy.clone());
        nodes.iter().try_for_each(|node| engine.set_node(Time::ZERO, node).map(drop))?;
        let (capacity, limits) = (engine.capacity(), engine.limits().clone());
        let mut review = Self { capacity, limits, other_limits: Vec::new(), warnings: Vec::new() };
        review.check_guarantees(policy);
        review.check_resources(policy, nodes);
        review.check_orders(policy);
        review.check_defaults(policy);
        Ok((review, engine))
    }

    /// As each would be if one queue were made from it.
    fn resolve_templates(&mut self, policy: &Policy, engine: &Engine) {
        for template in &policy.templates {
            let (mut engine, queue) = (engine.clone(), template.path.replace(ANY, "\0"));
            // The check makes the queue, whatever it finds.
            let _ = engine.check(
                &Owner { queue: queue.clone(), ..Owner::default() },
                &Request::default(),
                0,
            );
            self.limits.queues.extend(
                engine.limits().queues.get(&queue).map(|it| (template.path.clone(), it.clone())),
            );
        }
    }

    fn resolve_other_limits(&mut self, policy: &Policy) {
        let (capacity, rows) = (&self.capacity, &mut self.other_limits);
        let mut add = |whose: &str, key: String, amounts: Amounts| {
            rows.extend((!amounts.is_empty()).then(|| (whose.to_owned(), key, amounts)));
        };
        let of_terms = |prefix: &str, it: &Terms| {
            let limits =
                [("max", &it.hard.max), ("soft_max", &it.soft.max), ("max_job", &it.max_job)];
            limits.map(|(key, limit)| (format!("{prefix}{key}"), policy.amounts(limit, capacity)))
        };
        for queue in policy.queues_and_templates() {
            let (whose, limits) = (
                format!("queue {}", queue.path),
                self.limits.queues.get(&queue.path).cloned().unwrap_or_default(),
            );
            let times = |factor: f64| {
                limits
                    .guarantee
                    .iter()
                    .map(|(it, &amount)| (it.clone(), (amount as f64 * factor) as u64))
                    .collect()
            };
            add(&whose, "set_aside".to_owned(), limits.set_aside.clone());
            add(
                &whose,
                "each_user.factor".to_owned(),
                queue.each_user.factor.map(times).unwrap_or_default(),
            );
            add(
                &whose,
                "each_user.min_percent".to_owned(),
                queue.each_user.minimum_part.map(times).unwrap_or_default(),
            );
            let limits = of_terms("", &queue.terms)
                .into_iter()
                .chain(of_terms("each_user.", &queue.each_user.terms));
            limits.for_each(|(key, amounts)| add(&whose, key, amounts));
        }
        for (name, user) in &policy.users {
            let guarantee = ("guarantee".to_owned(), policy.amounts(&user.guarantee, capacity));
            [guarantee]
                .into_iter()
                .chain(of_terms("", &user.terms))
                .for_each(|(key, amounts)| add(&format!("user {name}"), key, amounts));
        }
        for ((credential, name), tag) in &policy.tags {
            of_terms("", &tag.terms)
                .into_iter()
                .for_each(|(key, amounts)| add(&format!("{credential} {name}"), key, amounts));
        }
    }

    fn check_guarantees(&mut self, policy: &Policy) {
        for it in &self.limits.oversubscribed {
            let (within, owner) = match it.parent.as_str() {
                "" => (String::new(), "the cluster has".to_owned()),
                parent => (format!(" within {parent}"), format!("{parent} is guaranteed")),
            };
            self.warnings.push(format!(
                "guarantees{within} add up to {}, but {owner} {}, so they are scaled down in proportion",
                show_amount(&it.resource, it.promised as f64),
                show_amount(&it.resource, it.available as f64),
            ));
        }
        for queue in &policy.queues {
            for (resource, &max) in &self.limits.queues[&queue.path].max {
                let stated = match policy.bound(&queue.guarantee, resource) {
                    Some(Bound::Amount(amount)) => Some(amount),
                    Some(Bound::Percentage(Percentage { of: Base::Cluster, .. })) => {
                        policy.amounts(&queue.guarantee, &self.capacity).get(resource).copied()
                    }
                    _ => None,
                };
                if queue.surplus && stated > Some(max) {
                    let max = show_amount(resource, max as f64);
                    self.warnings.push(format!(
                        "the guarantee of {} is cut to its maximum, {max}",
                        queue.path
                    ));
                }
            }
        }
        let is_lent = |it: &&Queue| it.lend && it.guarantee != Limit::default();
        let keeps_more = |it: &&Queue| {
            it.reclaim.evictable == Some(false) && it.surplus && it.max == Limit::default()
        };
        for queue in policy.queues.iter().filter(keeps_more) {
            let is_apart = |it: &&Queue| {
                !Queue::is_within(&it.path, &queue.path) && !Queue::is_within(&queue.path, &it.path)
            };
            self.warnings.extend(policy.queues.iter().filter(is_lent).find(is_apart).map(|other| format!(
                "{} is never evicted and has no maximum, so it can keep what it borrows of the guarantee of {}",
                queue.path, other.path
            )));
        }
        let floors = policy
            .users
            .values()
            .map(|user| policy.amounts(&user.guarantee, &self.capacity))
            .collect_vec();
        let top = self
            .limits
            .queues
            .iter()
            .filter(|(path, _)| !path.contains('/'))
            .map(|it| &it.1.guarantee);
        for (resource, &available) in &self.capacity {
            let sum = |all: &mut dyn Iterator<Item = &Amounts>| {
                all.filter_map(|it| it.get(resource)).map(|&it| it as f64).sum::<f64>()
            };
            let (of_users, of_queues) = (sum(&mut floors.iter()), sum(&mut top.clone()));
            if of_users > 0.0 && of_users + of_queues > available as f64 {
                self.warnings.push(format!(
                    "guarantees of users and queues add up to {}, but the cluster has {}, so they cannot all be met at once",
                    show_amount(resource, of_users + of_queues),
                    show_amount(resource, available as f64),
                ));
            }
        }
    }

    fn check_resources(&mut self, policy: &Policy, nodes: &[NodeSpec]) {
        let measured = match &policy.measure {
            Measure::Resource(resource) => vec![resource],
            Measure::Billing(billing) => billing.rates.keys().collect(),
            Measure::Dominant => policy.unmeasured.iter().collect(),
        };
        let mut present = self.capacity.iter().filter(|(_, amount)| **amount > 0).peekable();
        let is_left_out =
            |name: &str| policy.unmeasured.iter().any(|it| it == names::whole_of(name));
        if present.peek().is_some() && present.all(|(resource, _)| is_left_out(resource)) {
            self.warnings
                .push("`unmeasured` leaves nothing to measure, so it has no effect".to_owned());
        }
        let named = policy.named_resources().chain(measured).unique();
        let absent =
            named.filter(|&resource| self.capacity.get(resource).is_none_or(|it| *it == 0));
        for resource in absent {
            let remedy = match &policy.measure {
                Measure::Resource(it) if it == resource => {
                    ", so shares are measured by all resources instead, and a single percentage \
                     limits nothing; change `measure`, or state how much there is"
                }
                _ => "",
            };
            self.warnings.push(format!("no node that is up has any `{resource}`{remedy}"));
        }
        for (queue, set_aside) in
            policy.queues.iter().flat_map(|queue| queue.set_aside.iter().map(move |it| (queue, it)))
        {
            let (mut chosen, which): (Box<dyn Iterator<Item = &NodeSpec>>, _) =
                match &set_aside.nodes {
                    Selector::Node(name) => (
                        Box::new(nodes.iter().filter(move |it| it.name == *name)),
                        format!("is named `{name}`"),
                    ),
                    Selector::Label(label) => (
                        Box::new(nodes.iter().filter(move |it| it.labels.contains(label))),
                        format!("has the label `{label}`"),
                    ),
                };
            let (path, given) = (&queue.path, &self.limits.queues[&queue.path].set_aside);
            let is_short =
                |(resource, amount): (&String, &u64)| given.get(resource).unwrap_or(&0) < amount;
            if chosen.next().is_none() {
                self.warnings.push(format!(
                    "no node that is up {which}, so none such is set aside for {path}"
                ));
            } else if set_aside.part.iter().flatten().any(is_short)
                || given.values().all(|&it| it == 0)
            {
                self.warnings.push(format!(
                    "the node that {which} has less left than is to be set aside for {path}"
                ));
            }
        }
        for queue in policy.queues_and_templates() {
            if !nodes.is_empty()
                && !nodes.iter().any(|node| queue.constraint.is_met_by(&node.labels))
            {
                self.warnings
                    .push(format!("no node that is up meets the constraint of {}", queue.path));
            }
        }
    }

    fn check_defaults(&mut self, policy: &Policy) {
        for Queue { path, terms, .. } in policy.queues_and_templates() {
            let is_shorter =
                |it: &&Queue| it.terms.max_time.is_some_and(|it| Some(it) < terms.default_time);
            self.warnings.extend(policy.queues_over(path).find(is_shorter).map(|above| {
                format!("the default_time of {path} is cut to the max_time of {}", above.path)
            }));
        }
        let defaults = policy.tags.iter().filter(|((_, name), tag)| tag.default && name != ANY);
        for (((credential, first), tag), ((kind, second), _)) in defaults.tuple_windows() {
            if credential == kind && tag.members.is_none() {
                self.warnings.push(format!(
                    "{credential} {first} is everyone's default, so {second} is nobody's"
                ));
            }
        }
    }

    fn check_orders(&mut self, policy: &Policy) {
        let orders = policy
            .queues_and_templates()
            .filter_map(|it| it.order)
            .chain([policy.order])
            .collect_vec();
        for queue in policy.queues.iter().filter(|it| it.lend && it.guarantee != Limit::default()) {
            let parent = Queue::lineage(&queue.path).nth(1).unwrap_or_default();
            let order = policy.order_in(parent);
            if order.basis() == Basis::Jobs && !policy.reclaim_in(parent).acts_under(order) {
                self.warnings.push(format!(
                    "nothing is reclaimed under {:?}, so the guarantee of {} holds only with lend = false or reclaim.between_children = true",
                    order.name(),
                    queue.path
                ));
            }
        }
        let reclaims = policy.queues_and_templates().map(|it| it.path.as_str()).chain([""]);
        let is_idle =
            reclaims.into_iter().all(|it| !policy.reclaim_in(it).acts_under(policy.order_in(it)));
        if is_idle
            && policy.reclaim.between_children.is_none()
            && policy.reclaim.after.is_some_and(|it| Some(it) != Reclaim::default().after)
        {
            let order = policy.order.name();
            self.warnings.push(format!("reclaim.after has no effect under {order:?} without reclaim.between_children = true"));
        }
        if policy.users.values().any(|it| it.factor != User::FACTOR)
            && !orders.contains(&OrderBy::INVERSE_USAGE)
        {
            self.warnings
                .push(r#"a user's `factor` counts only under order = "inverse-usage""#.to_owned());
        }
        let by_priority = orders.iter().any(|&it| it.basis() == Basis::Jobs && it != OrderBy::FIFO);
        if policy.priority != Formula::default() && !by_priority {
            self.warnings.push(r#"[priority] counts only under order = "priority""#.to_owned());
        }
        let users = policy.users.values().map(|it| (Credential::User, &it.terms));
        let queues = policy.queues_and_templates().map(|it| (Credential::Queue, &it.terms));
        let tags = policy.tags.iter().map(|((credential, _), it)| (*credential, &it.terms));
        let unused =
            users.chain(queues).chain(tags).flat_map(|(credential, terms): (_, &Terms)| {
                let priority = terms
                    .priority
                    .map(|_| (Factor::Priority(credential), "priority", "credentials"));
                let target =
                    terms.target.map(|_| (Factor::Shortfall(credential), "target", "fair_share"));
                let stated = priority.into_iter().chain(target);
                stated.filter(|it| !by_priority || !policy.priority.uses(|used| used == it.0)).map(
                    move |(_, key, component)| {
                        let needed = if by_priority {
                            format!("with a weight at priority.{component}.{credential}")
                        } else {
                            r#"under order = "priority""#.to_owned()
                        };
                        format!("a {credential}'s `{key}` counts only {needed}")
                    },
                )
            });
        self.warnings.extend(unused.unique());
        let needs_history = orders.contains(&OrderBy::FAIR_TREE)
            || (by_priority
                && policy
                    .priority
                    .uses(|it| matches!(it, Factor::Shortfall(_) | Factor::TreeRank)));
        if needs_history && policy.fading == Fading::Off {
            self.warnings
                .push("history is off, so the order sees everyone's usage as 0".to_owned());
        }
    }
}
