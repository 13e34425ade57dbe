//! Which jobs are refused, and the cap on protected work.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::accounts::AccountName;
use crate::backlog::GroupKey;
use crate::cluster::Class;
use crate::engine::Engine;
use crate::job::{Owner, Request, Submission};
use crate::policy::Queue;
use crate::resources::{Amounts, Ceiling, ResourceId, Resources};
use crate::shapes::Shape;
use crate::tree::{Member, MemberId, ROOT};

/// Why a job is not taken: nearly always, that it could not run even on an idle cluster with every
/// node up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// It asks for no resource at all.
    Empty,
    /// No node has this resource, or this model of GPU.
    UnknownResource(String),
    /// There is no node of this name.
    UnknownNode(String),
    /// No node has all that it asks for.
    TooLarge {
        /// What it asks of each node.
        asked: Amounts,
        /// The node that comes nearest.
        node: String,
        /// What that node has.
        largest: Amounts,
    },
    /// Too few nodes are large enough.
    TooFewNodes {
        /// How many it asks for.
        asked: u32,
        /// How many could hold their part.
        available: u64,
    },
    /// It is by itself larger than a maximum.
    OverMax {
        /// The queue with the maximum.
        queue: String,
        /// The resource.
        resource: String,
        /// What the job needs over all its nodes.
        asked: u64,
        /// The maximum.
        max: u64,
    },
    /// It is larger than what other queues' unlent guarantees leave.
    Unlent {
        /// The resource.
        resource: String,
        /// What the job needs over all its nodes.
        asked: u64,
        /// What they leave.
        left: u64,
    },
    /// It is protected, needs several nodes, and is larger than protected work may be.
    OverMaxProtected,
    /// It is both nice and protected.
    NiceAndProtected,
    /// No node meets its constraint, which is given.
    NoSuchLabels(String),
    /// Every node that could hold it is set aside for other queues.
    SetAside,
    /// It needs more than the cluster counts of a resource.
    OverCounted {
        /// The resource.
        resource: String,
        /// What the job needs over all its nodes.
        asked: u64,
        /// How many there are.
        total: u64,
    },
    /// It is by itself larger than one of its credentials may hold, or may ask for in one job.
    OverLimit {
        /// The credential.
        account: AccountName,
        /// Whether the limit is that on one job.
        per_job: bool,
        /// The resource.
        resource: String,
        /// What the job needs over all its nodes.
        asked: u64,
        /// The limit.
        max: u64,
    },
    /// Its time limit is longer than this credential's longest.
    TooLong(AccountName, Duration),
    /// One of its credentials would have too many jobs waiting.
    TooManyWaiting {
        /// The credential.
        account: AccountName,
        /// How many it has.
        waiting: u64,
        /// How many more it would have.
        added: u64,
        /// How many it may have.
        max: u64,
    },
}

/// Waiting jobs that would be refused if they were submitted now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stranded {
    /// How many.
    pub jobs: u64,
    /// The user of one of them.
    pub user: String,
    /// Why that one would be.
    pub refusal: Refusal,
}

/// How many more jobs would wait in each account.
type Added<'a> = &'a dyn Fn(&AccountName) -> u64;

impl Engine {
    /// Checks that jobs of this owner could ever run, and that `added` more may wait. With no
    /// nodes yet, there is no telling whether they fit.
    pub fn check(&mut self, owner: &Owner, request: &Request, added: u64) -> Result<(), Refusal> {
        self.check_adding(owner, request, &|_| added)
    }

    /// The same for [`Self::revise`].
    pub fn check_revision(&mut self, revised: &Submission) -> Result<(), Refusal> {
        let batch = self.backlog.batch_of(revised.jobs.first).map(|id| &self.backlog[id]);
        let (pending, counted_in) = batch
            .map(|it| (it.pending(), self.accounts[it.badge].owner.accounts()))
            .unwrap_or_default();
        self.check_adding(&revised.owner, &revised.request, &|it| {
            if counted_in.contains(it) { 0 } else { pending }
        })
    }

    /// The waiting jobs that only another policy or cluster could start, if there are any.
    pub fn stranded(&mut self) -> Option<Stranded> {
        self.settle();
        let mut pending = BTreeMap::<GroupKey, u64>::new();
        for (_, batch) in self.backlog.batches.iter().filter(|it| it.1.pending() > 0) {
            *pending.entry(batch.group()).or_default() += batch.pending();
        }
        pending.retain(|&GroupKey { app, shape, badge }, _| {
            let headroom = self.headroom_to_start(app, badge, &Resources::default());
            self.shapes[shape].most == 0 || !headroom.admits(&self.shapes[shape].least)
        });
        let mut found = None;
        for (key, jobs) in pending {
            let owner = self.accounts[key.badge].owner.clone();
            match self.check(&owner, &self.shapes[key.shape].request.clone(), 0) {
                // These limits hold only as a job is submitted.
                Ok(()) | Err(Refusal::TooLong(..) | Refusal::OverLimit { per_job: true, .. }) => {}
                Err(refusal) => {
                    let first = Stranded { jobs: 0, user: owner.user, refusal };
                    found.get_or_insert(first).jobs += jobs;
                }
            }
        }
        found
    }

    fn check_adding(
        &mut self,
        owner: &Owner,
        request: &Request,
        added: Added,
    ) -> Result<(), Refusal> {
        self.prepare_queue(&owner.queue);
        self.settle();
        if owner.nice && request.protected {
            return Err(Refusal::NiceAndProtected);
        }
        let mut classes = self.cluster.classes.iter().map(|(_, class)| class);
        if self.cluster.nodes.len() > 0
            && !classes.any(|it| request.constraint.is_met_by(&it.build.labels))
        {
            return Err(Refusal::NoSuchLabels(request.constraint.to_string()));
        }
        let find = |name: &str| self.cluster.catalog.find(name).ok_or_else(|| name.to_owned());
        let queue = Queue::lineage(&owner.queue).find_map(|path| self.tree.find_queue(path));
        let shape = Shape::new(request, &self.tree[queue.unwrap_or(ROOT)].access, find);
        let shape = shape.map_err(Refusal::UnknownResource)?;
        if shape.kind.is_empty() {
            return Err(Refusal::Empty);
        }
        let total =
            if self.cluster.nodes.len() > 0 { Some(self.check_nodes(&shape)?) } else { None };
        total.iter().try_for_each(|total| self.check_tree(&owner.queue, &shape, total))?;
        self.check_accounts(owner, request, total.as_ref(), added)
    }

    /// Returns the least that the job would be booked.
    fn check_nodes(&self, shape: &Shape) -> Result<Resources, Refusal> {
        let nodes = shape.request.nodes;
        if let Some((resource, total)) =
            self.tree[ROOT].max.broken_by(&shape.ask.amounts.times(nodes.into()))
        {
            let asked = shape.ask.amounts.get(resource).saturating_mul(nodes.into());
            let resource = self.cluster.catalog.name(resource).to_owned();
            return Err(Refusal::OverCounted { resource, asked, total });
        }
        let hosts = shape.hosts(&self.cluster, |class| class.nodes);
        let needs = hosts.iter().map(|(class, _)| class.need(&shape.ask));
        let least =
            needs.reduce(|a, b| a.zip(&b, u64::min)).ok_or_else(|| self.too_large(shape))?;
        match hosts.iter().map(|host| host.1).sum() {
            available if available < u64::from(nodes) => {
                Err(Refusal::TooFewNodes { asked: nodes, available })
            }
            _ => Ok(least.times(nodes.into())),
        }
    }

    fn check_tree(&self, queue: &str, shape: &Shape, total: &Resources) -> Result<(), Refusal> {
        let (catalog, limits) = (&self.cluster.catalog, &self.resolved.limits_with_every_node);
        let queues = || Queue::lineage(queue).filter_map(|path| limits.queues.get_key_value(path));
        for (path, limits) in queues() {
            if let Some((resource, max)) = catalog.dense::<_, Ceiling>(&limits.max).broken_by(total)
            {
                let (queue, asked) = (path.clone(), total.get(resource));
                let resource = catalog.name(resource).to_owned();
                return Err(Refusal::OverMax { queue, resource, asked, max });
            }
        }
        // With nodes down, the tree has the limits of a smaller cluster.
        let is_whole = self.cluster.classes.iter().all(|(_, it)| it.nodes_up == it.nodes);
        let place = self.tree.find_queue(queue).filter(|_| is_whole);
        let mut caps = place.into_iter().flat_map(|queue| self.caps(queue, &|_, _| 0));
        if let Some(cap) = caps.find(|cap| cap.unlent > 0 && total.get(cap.resource) > cap.most()) {
            let (resource, asked) =
                (catalog.name(cap.resource).to_owned(), total.get(cap.resource));
            return Err(Refusal::Unlent { resource, asked, left: cap.most() });
        }
        let guaranteed = |(path, _): (&String, _)| {
            self.tree.find_queue(path).is_some_and(|it| self.tree[it].guarantees(shape.kind, total))
        };
        let capped = !catalog.dense::<_, Ceiling>(&limits.max_protected).admits(total);
        if shape.request.protected && shape.request.nodes > 1 && capped && !queues().any(guaranteed)
        {
            return Err(Refusal::OverMaxProtected);
        }
        Ok(())
    }

    fn check_accounts(
        &self,
        owner: &Owner,
        request: &Request,
        total: Option<&Resources>,
        added: Added,
    ) -> Result<(), Refusal> {
        let Self { policy, resolved, cluster, .. } = self;
        for (account, terms) in policy.terms_for(owner) {
            let amounts = |limit| policy.amounts(limit, &resolved.capacity_with_every_node);
            let by_factor = self.most_by_factor(&account, &resolved.limits_with_every_node);
            for (per_job, max) in [
                (true, amounts(&terms.max_job)),
                (false, amounts(&terms.hard.max)),
                (false, by_factor),
            ] {
                let max: Ceiling = cluster.catalog.dense(&max);
                if let Some(total) = total
                    && let Some((it, max)) = max.broken_by(total)
                {
                    let (resource, asked) = (cluster.catalog.name(it).to_owned(), total.get(it));
                    return Err(Refusal::OverLimit { account, per_job, resource, asked, max });
                }
            }
            if let Some(longest) =
                terms.max_time.filter(|&it| request.time_limit.is_none_or(|own| own > it))
            {
                return Err(Refusal::TooLong(account, longest));
            }
            let (waiting, added) =
                (self.accounts.find(&account).map_or(0, |it| it.tally.waiting), added(&account));
            if let Some(max) = terms.max_waiting.filter(|&max| added > 0 && waiting + added > max) {
                return Err(Refusal::TooManyWaiting { account, waiting, added, max });
            }
        }
        Ok(())
    }

    fn too_large(&self, shape: &Shape) -> Refusal {
        let asked = &shape.ask.amounts;
        let coverage = |class: &Class| {
            let parts =
                asked.iter().map(|(it, amount)| class.capacity.get(it) as f64 / amount as f64);
            parts.fold(f64::MAX, f64::min)
        };
        let nodes =
            self.cluster.nodes.iter().filter(|(_, node)| shape.request.accepts(node.name()));
        let nodes = nodes.map(|(id, node)| (node, self.cluster.class_of(id)));
        let nodes = nodes.filter(|(_, class)| shape.ask.constraint.is_met_by(&class.build.labels));
        match nodes.min_by(|a, b| coverage(b.1).total_cmp(&coverage(a.1))) {
            Some((_, class)) if class.capacity.covers(asked) => Refusal::SetAside,
            Some((node, class)) => Refusal::TooLarge {
                asked: self.cluster.catalog.named(asked),
                node: node.name().to_owned(),
                largest: self.cluster.catalog.named(&class.build.own.plus(&self.cluster.pools)),
            },
            None => {
                match shape.request.only_nodes.iter().find(|it| self.cluster.find(it).is_none()) {
                    Some(name) => Refusal::UnknownNode(name.clone()),
                    None => Refusal::TooFewNodes { asked: shape.request.nodes, available: 0 },
                }
            }
        }
    }

    pub(crate) fn admits_protected(&self, app: MemberId, shape: &Shape) -> bool {
        !shape.request.protected || self.protected_places(app, shape) > 0
    }

    /// How many more protected jobs of this shape an app may start: by the cap on all protected
    /// work, by a guarantee over it, or as its user's only one.
    pub(crate) fn protected_places(&self, app: MemberId, shape: &Shape) -> u64 {
        let places = |member: &Member, resource: ResourceId, bound: u64| {
            let left = bound.saturating_sub(member.protected.get(resource));
            left.checked_div(shape.least.get(resource)).unwrap_or(u64::MAX)
        };
        let cap = self.resolved.max_protected.iter();
        let by_cap = cap.map(|(it, bound)| places(&self.tree[ROOT], it, bound)).min();
        let by_guarantee = self.tree.ancestors(app).filter_map(|id| {
            let member = &self.tree[id];
            let guaranteed = member.guaranteed_for(shape.kind).iter();
            guaranteed.map(|it| places(member, it, member.guarantee.get(it))).min()
        });
        let user = &self.tree[self.tree.user_of(app)].name;
        let only_one =
            shape.request.nodes == 1 && !self.allocations.protected_jobs.contains_key(user);
        by_guarantee.fold(by_cap.unwrap_or(u64::MAX), u64::max).max(only_one.into())
    }
}
