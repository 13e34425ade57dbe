//! What a policy makes of the nodes: resources that the cluster counts, and room that is set aside.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::class::{Ask, Build, memory_for};
use super::{Cluster, NodeId, NodeSpec, Term};
use crate::job::JobId;
use crate::policy::{Policy, Queue, Selector};
use crate::resources::{Amounts, ResourceId, Resources, TooManyResources, names};

/// For which queue, and how much if not all.
pub(super) type Allotments = BTreeMap<Selector, Vec<(Arc<str>, Option<Amounts>)>>;

impl Cluster {
    /// Returns whether any node has changed.
    pub(crate) fn arrange(&mut self, policy: &Policy) -> bool {
        // One that the catalog has no room for is unknown, so jobs that ask for it are refused.
        let known = |(name, &amount): (&String, _)| Some((self.catalog.intern(name).ok()?, amount));
        let pools: Resources = policy.counted.iter().filter_map(known).collect();
        let mut allotments = Allotments::new();
        for queue in &policy.queues {
            for it in &queue.set_aside {
                allotments
                    .entry(it.nodes.clone())
                    .or_default()
                    .push((queue.path.as_str().into(), it.part.clone()));
            }
        }
        if (&pools, &allotments) == (&self.pools, &self.allotments) {
            return false;
        }
        self.capacity = self.capacity.minus(&self.pools).plus(&pools);
        (self.pools, self.allotments) = (pools, allotments);
        for id in self.nodes.ids() {
            let (spec, up) = (Arc::clone(&self.nodes[id].spec), self.nodes[id].up);
            self.set(&spec).expect("its resources are known");
            self.set_up(id, up);
        }
        true
    }

    pub(super) fn build_of(&mut self, spec: &NodeSpec) -> Result<Build, TooManyResources> {
        let mut build = Build { labels: spec.labels.clone(), ..Build::default() };
        for (name, &amount) in &spec.capacity {
            let resource = self.catalog.intern(name)?;
            build.own.set(resource, if self.pools.get(resource) > 0 { 0 } else { amount });
        }
        let mut left = build.own.clone();
        let gpus = left.get(ResourceId::GPU);
        let model = spec.gpu_model.as_deref().filter(|_| gpus > 0).map(names::of_gpu_model);
        build.gpu_model = model.map(|name| self.catalog.intern(&name)).transpose()?;
        if let Some(model) = build.gpu_model {
            build.own.set(model, gpus);
        }
        for name in spec.labels.iter().filter_map(|label| names::of_partition(label)) {
            let partition = self.catalog.intern(&name)?;
            build.partitions.insert(partition);
            build.own.set(partition, left.get(ResourceId::CPU));
        }

        let labels = spec.labels.iter().cloned().map(Selector::Label);
        let selectors = labels.chain([Selector::Node(spec.name.clone())]);
        let mut allotments: Vec<_> =
            selectors.filter_map(|it| self.allotments.get(&it)).flatten().collect();
        // Parts come out of a whole, and a child's out of its parent's.
        allotments
            .sort_by_key(|(queue, part)| (part.is_none(), Reverse(queue.matches('/').count())));
        for (queue, part) in allotments {
            let mut wanted = part.as_ref().map_or(left.clone(), |part| self.catalog.dense(part));
            if part.as_ref().is_some_and(|part| !part.contains_key(names::MEMORY)) {
                wanted.set(ResourceId::MEMORY, memory_for(&build.own, wanted.get(ResourceId::CPU)));
            }
            let granted = wanted.zip(&left, u64::min);
            left -= &granted;
            match build.set_aside.iter_mut().find(|(known, _)| known == queue) {
                Some((_, amounts)) => *amounts += &granted,
                None => build.set_aside.push((Arc::clone(queue), granted)),
            }
        }
        build.set_aside.sort_by_key(|(queue, _)| Reverse(queue.matches('/').count()));
        Ok(build)
    }

    /// The capacity of the nodes that are up, or of all, and what is set aside on them by queue.
    pub(crate) fn totals(&self, up_only: bool) -> (Resources, BTreeMap<Arc<str>, Resources>) {
        let (mut total, mut set_aside) = (self.pools.clone(), BTreeMap::<_, Resources>::new());
        for (_, class) in self.classes.iter() {
            let nodes = if up_only { class.nodes_up } else { class.nodes };
            total += &class.build.own.times(nodes);
            for (queue, amounts) in &class.build.set_aside {
                *set_aside.entry(Arc::clone(queue)).or_default() += &amounts.times(nodes);
            }
        }
        (total, set_aside)
    }

    /// The room on a node that is set aside for others, less what their jobs that `stay` have of it.
    pub(crate) fn withheld(
        &self,
        node: NodeId,
        ask: &Ask,
        stays: impl Fn(Term, JobId) -> bool,
    ) -> Resources {
        let set_aside = &self.class_of(node).build.set_aside;
        let mut withheld = Resources::default();
        for (position, (_, amounts)) in
            set_aside.iter().enumerate().filter(|(_, it)| !ask.has_access_to(&it.0))
        {
            let home = |queue: &str| {
                set_aside.iter().position(|(owner, _)| Queue::is_within(queue, owner))
            };
            let occupants = self.nodes[node].occupants.iter();
            let inside = occupants.filter(|&(&(term, job), it)| {
                home(&it.queue) == Some(position) && stays(term, job)
            });
            withheld += &inside.fold(amounts.clone(), |left, (_, it)| left.minus(&it.amounts));
        }
        withheld
    }
}
