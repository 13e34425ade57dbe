//! Turns a policy's guarantees and maximums into amounts, for a cluster of a given size.

use std::collections::{BTreeMap, BTreeSet};

use crate::policy::{Base, Bound, Limit, Measure, Policy, Queue};
use crate::resources::{Amounts, names};

/// A policy's limits in amounts. A resource that is absent has no such limit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits {
    /// By path, parents that the policy only implies included.
    pub queues: BTreeMap<String, QueueLimits>,
    /// The most that protected jobs may hold together.
    pub max_protected: Amounts,
    /// Where guarantees were scaled down.
    pub oversubscribed: Vec<Oversubscription>,
}

/// One queue's limits in amounts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueLimits {
    /// Its own guarantee, or else the sum of its children's.
    pub guarantee: Amounts,
    /// Its own maximum, lowered to its parent's.
    pub max: Amounts,
}

/// Siblings were promised more of a resource than their parent has, and are cut in proportion.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Oversubscription {
    /// The parent's path, or empty for the root.
    pub parent: String,
    /// The resource.
    pub resource: String,
    /// The sum of the guarantees as written.
    pub promised: u64,
    /// What there is to promise.
    pub available: u64,
}

impl Policy {
    /// What the limits come to on a cluster with this capacity.
    pub fn limits(&self, capacity: &Amounts) -> Limits {
        let mut limits = Limits::default();
        let mut children = BTreeMap::<&str, BTreeSet<&str>>::new();
        for path in self.queues.iter().flat_map(|queue| Queue::lineage(&queue.path)) {
            children.entry(Queue::lineage(path).nth(1).unwrap_or("")).or_default().insert(path);
            limits.queues.entry(path.to_owned()).or_default();
        }
        let queues = self.queues.iter().map(|queue| (queue.path.as_str(), queue)).collect();
        let resources: BTreeSet<&String> = capacity.keys().chain(self.named_resources()).collect();
        for resource in resources {
            let cluster = capacity.get(resource).copied().unwrap_or(0);
            let resolver =
                Resolver { policy: self, queues: &queues, children: &children, resource, cluster };
            resolver.divide("", cluster, cluster, &mut limits);
            if let Some(amount) = resolver.amount(&self.reclaim.max_protected, cluster) {
                limits.max_protected.insert(resource.clone(), amount);
            }
        }
        limits
    }

    /// The resources that some limit names.
    pub fn named_resources(&self) -> impl Iterator<Item = &String> {
        let of_queues = self.queues.iter().flat_map(|queue| [&queue.guarantee, &queue.max]);
        of_queues
            .chain([&self.reclaim.max_protected])
            .filter_map(|limit| match limit {
                Limit::Each(bounds) => Some(bounds.keys()),
                Limit::Every(_) => None,
            })
            .flatten()
    }

    /// What `limit` says of one resource.
    pub fn bound(&self, limit: &Limit, resource: &str) -> Option<Bound> {
        match (limit, &self.measure) {
            (Limit::Each(bounds), _) => bounds.get(resource).copied(),
            (Limit::Every(_), Measure::Resource(measured)) if measured != resource => None,
            // Half of the GPUs may be all of one model.
            (Limit::Every(_), Measure::Dominant) if names::is_gpu_model(resource) => None,
            (Limit::Every(percentage), _) => Some(Bound::Percentage(*percentage)),
        }
    }
}

/// Resolves one resource, from the root down.
struct Resolver<'a> {
    policy: &'a Policy,
    queues: &'a BTreeMap<&'a str, &'a Queue>,
    children: &'a BTreeMap<&'a str, BTreeSet<&'a str>>,
    resource: &'a str,
    cluster: u64,
}

impl Resolver<'_> {
    fn divide(&self, parent: &str, guarantee: u64, max: u64, limits: &mut Limits) {
        let resolve = |path: &str| {
            let own_max = self.queues.get(path).and_then(|queue| self.amount(&queue.max, max));
            let promised = self.promised(path, guarantee).min(own_max.unwrap_or(u64::MAX));
            (promised, own_max.map(|own| own.min(max)))
        };
        let resolved: Vec<_> = self.children_of(parent).map(|path| (path, resolve(path))).collect();
        let total: u128 = resolved.iter().map(|(_, (promised, _))| u128::from(*promised)).sum();
        if total > u128::from(guarantee) {
            limits.oversubscribed.push(Oversubscription {
                parent: parent.to_owned(),
                resource: self.resource.to_owned(),
                promised: u64::try_from(total).unwrap_or(u64::MAX),
                available: guarantee,
            });
        }
        for (path, (promised, own_max)) in resolved {
            let scaled = u128::from(promised) * u128::from(guarantee) / total.max(1);
            let granted = promised.min(scaled as u64);
            let queue = limits.queues.get_mut(path).expect("every path was entered");
            if granted > 0 {
                queue.guarantee.insert(self.resource.to_owned(), granted);
            }
            queue.max.extend(own_max.map(|amount| (self.resource.to_owned(), amount)));
            self.divide(path, granted, own_max.unwrap_or(max), limits);
        }
    }

    /// A child's guarantee means nothing unless its parent is due at least as much.
    fn promised(&self, path: &str, parent: u64) -> u64 {
        let own = self.queues.get(path).and_then(|queue| self.amount(&queue.guarantee, parent));
        own.unwrap_or_else(|| {
            self.children_of(path).map(|child| self.promised(child, 0)).fold(0, u64::saturating_add)
        })
    }

    fn children_of(&self, path: &str) -> impl Iterator<Item = &str> {
        self.children.get(path).into_iter().flatten().copied()
    }

    fn amount(&self, limit: &Limit, parent: u64) -> Option<u64> {
        Some(match self.policy.bound(limit, self.resource)? {
            Bound::Amount(amount) => amount,
            Bound::Percentage(percentage) => {
                let base = if percentage.of == Base::Parent { parent } else { self.cluster };
                // In integers, because 29% of 100 in floating point rounds down to 28.
                let millionths = (percentage.percent * 1e6).round() as u128;
                (u128::from(base) * millionths / 100_000_000) as u64
            }
        })
    }
}
