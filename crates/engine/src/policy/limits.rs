//! Guarantees and maximums as written, and what they come to on a cluster of a given size.

use std::collections::{BTreeMap, BTreeSet};

use super::{Measure, Policy, Queue, Terms};
use crate::resources::{Amounts, names};

/// A guarantee or a maximum, as written.
#[derive(Clone, Debug, PartialEq)]
pub enum Limit {
    /// One part of every resource, or of the measured one if the policy names one.
    Every(Bound),
    /// A bound on each named resource, and none on the rest.
    Each(BTreeMap<String, Bound>),
}

impl Default for Limit {
    fn default() -> Self {
        Self::Each(BTreeMap::new())
    }
}

impl From<&Amounts> for Limit {
    fn from(amounts: &Amounts) -> Self {
        Self::Each(
            amounts.iter().map(|(it, &amount)| (it.clone(), Bound::Amount(amount))).collect(),
        )
    }
}

/// A guarantee or a maximum on one resource.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bound {
    /// So much, in the resource's unit.
    Amount(u64),
    /// A part of something else.
    Percentage(Percentage),
    /// In a guarantee: a part, by this weight, of what the siblings' other guarantees leave.
    Weight(f64),
}

/// A percentage, and what it is a percentage of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Percentage {
    /// From 0 to 100.
    pub percent: f64,
    /// Of what.
    pub of: Base,
}

/// What a percentage is a percentage of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    /// The parent's guarantee in a guarantee, and its maximum in a maximum.
    Parent,
    /// The nodes that are up.
    Cluster,
    /// In a guarantee: what the siblings' amounts and other percentages leave of the parent's.
    Rest,
}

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
    /// Its own guarantee, or else the sum of its children's; and raised to what is set aside.
    pub guarantee: Amounts,
    /// Its own maximum, lowered to its parent's.
    pub max: Amounts,
    /// What is set aside for it on particular nodes.
    pub set_aside: Amounts,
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
    /// What the limits come to with this capacity, leaving out made queues and nodes set aside.
    pub fn limits(&self, capacity: &Amounts) -> Limits {
        self.limits_with(capacity, &BTreeMap::new())
    }

    /// `present` has the queues made from templates, and what is set aside for any queue.
    pub(crate) fn limits_with(
        &self,
        capacity: &Amounts,
        present: &BTreeMap<String, Amounts>,
    ) -> Limits {
        let paths = self.queues_and_templates().map(|queue| &queue.path).chain(present.keys());
        let mut all = BTreeSet::from([""]);
        for path in paths {
            let mut above = Queue::lineage(path).filter(|it| !Queue::is_template(it));
            above.all(|path| all.insert(path));
        }
        let listed: BTreeMap<_, _> = self.queues.iter().map(|it| (it.path.as_str(), it)).collect();
        let place = |path| Place {
            path,
            queue: listed.get(path).copied().or_else(|| self.template_for(path)),
            set_aside: present.get(path).cloned().unwrap_or_default(),
            children: Vec::new(),
        };
        let mut places: Vec<_> = all.into_iter().map(place).collect();
        for child in 1..places.len() {
            let parent = Queue::lineage(places[child].path).nth(1).unwrap_or("");
            let parent = places.partition_point(|place| place.path < parent);
            places[parent].children.push(child);
        }

        let unlimited =
            |it: &Place| QueueLimits { set_aside: it.set_aside.clone(), ..Default::default() };
        let (mut found, mut oversubscribed) =
            (Vec::from_iter(places.iter().map(unlimited)), Vec::new());
        let resources: BTreeSet<&String> = capacity.keys().chain(self.named_resources()).collect();
        for resource in resources {
            let cluster = capacity.get(resource).copied().unwrap_or(0);
            let resolver = Resolver::new(self, &places, resource, cluster);
            resolver.divide(0, (cluster, cluster), &mut found, &mut oversubscribed);
        }
        Limits {
            queues: places.iter().map(|it| it.path.to_owned()).zip(found).skip(1).collect(),
            max_protected: self.amounts(&self.max_protected, capacity),
            oversubscribed,
        }
    }

    /// What a limit that has no parent comes to.
    pub fn amounts(&self, limit: &Limit, capacity: &Amounts) -> Amounts {
        let amount = |resource: &String| {
            let cluster = capacity.get(resource).copied().unwrap_or(0);
            Some((resource.clone(), self.bound(limit, resource)?.firm(cluster, cluster)))
        };
        capacity.keys().chain(limit.named()).filter_map(amount).collect()
    }

    /// The resources that some limit names.
    pub fn named_resources(&self) -> impl Iterator<Item = &String> {
        let queues = || self.queues_and_templates();
        let terms = queues().flat_map(|queue| [&queue.terms, &queue.each_user.terms]);
        let terms = terms.chain(self.users.values().map(|user| &user.terms));
        let terms = terms.chain(self.tags.values().map(|tag| &tag.terms));
        terms
            .flat_map(|it: &Terms| [&it.hard.max, &it.soft.max, &it.max_job])
            .chain(queues().flat_map(|queue| [&queue.guarantee, &queue.max]))
            .chain(self.users.values().map(|user| &user.guarantee))
            .chain([&self.max_protected])
            .flat_map(Limit::named)
    }

    /// What `limit` says of one resource.
    pub fn bound(&self, limit: &Limit, resource: &str) -> Option<Bound> {
        match (limit, &self.measure) {
            (Limit::Each(bounds), _) => bounds.get(resource).copied(),
            (Limit::Every(bound), Measure::Resource(measured)) => {
                (measured == resource).then_some(*bound)
            }
            // Half of the GPUs may be all of one model, and half of one licence is none.
            _ if names::is_facet(resource) || self.counted.contains_key(resource) => None,
            (Limit::Every(bound), _) => Some(*bound),
        }
    }
}

impl Limit {
    fn named(&self) -> impl Iterator<Item = &String> {
        let bounds = match self {
            Self::Each(bounds) => Some(bounds),
            Self::Every(_) => None,
        };
        bounds.into_iter().flat_map(BTreeMap::keys)
    }
}

impl Bound {
    /// What it comes to before siblings are considered.
    fn firm(self, parent: u64, cluster: u64) -> u64 {
        match self {
            Self::Amount(amount) => amount,
            Self::Percentage(Percentage { percent, of: Base::Parent }) => {
                part(parent, percent, 100.0)
            }
            Self::Percentage(Percentage { percent, of: Base::Cluster }) => {
                part(cluster, percent, 100.0)
            }
            Self::Percentage(Percentage { of: Base::Rest, .. }) | Self::Weight(_) => 0,
        }
    }
}

/// In integers, because 29% of 100 in floating point rounds down to 28.
fn part(whole: u64, numerator: f64, denominator: f64) -> u64 {
    let millionths = |number: f64| (number * 1e6).round() as u128;
    (u128::from(whole) * millionths(numerator) / millionths(denominator).max(1)) as u64
}

/// A queue, whether or not the policy lists it. They are numbered in order of path, so the root is
/// first, and each comes before its children.
struct Place<'a> {
    path: &'a str,
    queue: Option<&'a Queue>,
    set_aside: Amounts,
    children: Vec<usize>,
}

/// What a queue and all below it say of one resource.
#[derive(Clone, Copy, Default)]
struct Subtree {
    set_aside: u64,
    /// To its children.
    promised: u64,
    is_guaranteed: bool,
    /// The same, of memory if this is CPUs, and the other way round.
    other_is_guaranteed: bool,
}

/// Resolves one resource, from the root down.
struct Resolver<'a> {
    policy: &'a Policy,
    places: &'a [Place<'a>],
    subtrees: Vec<Subtree>,
    resource: &'a str,
    cluster: u64,
}

struct Child {
    place: usize,
    stated: Option<Bound>,
    granted: u64,
    max: Option<u64>,
}

impl<'a> Resolver<'a> {
    fn new(policy: &'a Policy, places: &'a [Place<'a>], resource: &'a str, cluster: u64) -> Self {
        let other = match resource {
            names::CPU => Some(names::MEMORY),
            names::MEMORY => Some(names::CPU),
            _ => None,
        };
        let subtrees = vec![Subtree::default(); places.len()];
        let mut resolver = Self { policy, places, subtrees, resource, cluster };
        for (number, place) in places.iter().enumerate().rev() {
            let states =
                |it| place.queue.is_some_and(|own| policy.bound(&own.guarantee, it).is_some());
            let mut subtree = Subtree {
                set_aside: place.set_aside.get(resource).copied().unwrap_or(0),
                promised: 0,
                is_guaranteed: states(resource),
                other_is_guaranteed: other.is_some_and(states),
            };
            for &child in &place.children {
                let below = resolver.subtrees[child];
                subtree.set_aside += below.set_aside;
                subtree.promised = subtree.promised.saturating_add(resolver.promised(child, 0));
                subtree.is_guaranteed |= below.is_guaranteed;
                subtree.other_is_guaranteed |= below.other_is_guaranteed;
            }
            resolver.subtrees[number] = subtree;
        }
        resolver
    }

    fn divide(
        &self,
        parent: usize,
        (guarantee, max): (u64, u64),
        found: &mut [QueueLimits],
        oversubscribed: &mut Vec<Oversubscription>,
    ) {
        let child = |&place: &usize| {
            let own_max =
                self.bound(place, |queue| &queue.max).map(|it| it.firm(max, self.cluster));
            Child {
                place,
                stated: self.bound(place, |queue| &queue.guarantee),
                granted: self.promised(place, guarantee).min(own_max.unwrap_or(u64::MAX)),
                max: own_max.map(|own| own.min(max)),
            }
        };
        let mut children: Vec<_> = self.places[parent].children.iter().map(child).collect();
        let total: u128 = children.iter().map(|child| u128::from(child.granted)).sum();
        if total > u128::from(guarantee) {
            oversubscribed.push(Oversubscription {
                parent: self.places[parent].path.to_owned(),
                resource: self.resource.to_owned(),
                promised: u64::try_from(total).unwrap_or(u64::MAX),
                available: guarantee,
            });
            for child in &mut children {
                child.granted = (u128::from(child.granted) * u128::from(guarantee) / total) as u64;
            }
        }
        self.share_the_rest(&mut children, guarantee);

        for Child { place, stated, granted, max: own_max } in children {
            let held_to_it = stated.and(self.places[place].queue).is_some_and(|it| !it.surplus);
            let own_max = if held_to_it { Some(granted.min(max)) } else { own_max };
            // A guarantee covers work only until one of its amounts is used up. So the memory that is
            // set aside must not join a guarantee of CPUs alone, nor the other way round.
            let Subtree { is_guaranteed, other_is_guaranteed, .. } = self.subtrees[place];
            if granted > 0 && (is_guaranteed || !other_is_guaranteed) {
                found[place].guarantee.insert(self.resource.to_owned(), granted);
            }
            found[place].max.extend(own_max.map(|amount| (self.resource.to_owned(), amount)));
            self.divide(place, (granted, own_max.unwrap_or(max)), found, oversubscribed);
        }
    }

    /// Percentages of the rest and then weights, in whole CPUs and MiB, as YARN gives them.
    fn share_the_rest(&self, children: &mut [Child], guarantee: u64) {
        let unit = names::whole_unit(self.resource);
        let left = |children: &[Child]| {
            guarantee.saturating_sub(children.iter().map(|it| it.granted).sum())
        };
        let grant = |child: &mut Child, amount: u64| {
            child.granted = amount.min(child.max.unwrap_or(u64::MAX)).max(child.granted);
        };
        let percent = |child: &Child| match child.stated {
            Some(Bound::Percentage(Percentage { percent, of: Base::Rest })) => percent,
            _ => 0.0,
        };
        let (rest, whole) = (left(children), children.iter().map(percent).sum::<f64>().max(100.0));
        children.iter_mut().for_each(|it| grant(it, part(rest, percent(it), whole) / unit * unit));

        let weight = |child: &Child| match child.stated {
            Some(Bound::Weight(weight)) => weight,
            _ => 0.0,
        };
        // Rounding the running total, and not each part, gives all of it out.
        let (rest, whole) = (left(children), children.iter().map(weight).sum::<f64>());
        let (mut weights, mut given) = (0.0, 0);
        for child in children {
            weights += weight(child);
            let so_far = part(rest, weights, whole) / unit * unit;
            grant(child, so_far - std::mem::replace(&mut given, so_far));
        }
    }

    /// A child's guarantee means nothing unless its parent is due at least as much.
    fn promised(&self, place: usize, parent: u64) -> u64 {
        let own = self.bound(place, |queue| &queue.guarantee);
        let Subtree { set_aside, promised, .. } = self.subtrees[place];
        own.map_or(promised, |it| it.firm(parent, self.cluster)).max(set_aside)
    }

    fn bound(&self, place: usize, limit: fn(&Queue) -> &Limit) -> Option<Bound> {
        self.policy.bound(limit(self.places[place].queue?), self.resource)
    }
}
