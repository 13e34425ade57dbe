//! A waiting job as an order sees it, and its priority by the policy's formula.

use super::{OrderBy, Place, ordered};
use crate::accounts::Account;
use crate::backlog::Batch;
use crate::cluster::RENEWAL;
use crate::engine::Engine;
use crate::job::{Owner, Request};
use crate::policy::{Credential, Factor};
use crate::resources::{MILLICPUS_PER_CPU, ResourceId};
use crate::time::Time;

/// A waiting job.
pub struct Applicant<'a> {
    engine: &'a Engine,
    batch: &'a Batch,
    at: Time,
}

impl Engine {
    pub(crate) fn applicant<'a>(&'a self, batch: &'a Batch, at: Time) -> Applicant<'a> {
        Applicant { engine: self, batch, at }
    }

    /// Where a batch stands in an order that compares jobs. All keys are worked out for one
    /// moment, so that time does not favour whichever was last looked at.
    pub(crate) fn place_by(&self, order: OrderBy, batch: &Batch) -> Place {
        (ordered(order.job_key(&self.applicant(batch, self.upkeep.keyed_at))), batch.jobs.first)
    }
}

impl Applicant<'_> {
    /// Who is charged. The app is left empty.
    pub fn owner(&self) -> &Owner {
        &self.engine.accounts[self.batch.badge].owner
    }

    /// What it asks for.
    pub fn request(&self) -> &Request {
        &self.engine.shapes[self.batch.shape].request
    }

    /// For how long it could have started. Just below zero for a job that is newer than the keys.
    pub fn waited_seconds(&self) -> f64 {
        (self.at.millis() as f64 - self.batch.ready.millis() as f64) / 1000.0
    }

    /// Its priority by the policy's formula.
    pub fn priority(&self) -> f64 {
        self.components().map(|(_, value)| value).sum()
    }

    pub(crate) fn components(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let components = self.engine.policy.priority.components.iter();
        components.map(|component| (component.name, component.value(|it| self.factor(it))))
    }

    /// Of several queues, the nearest that has the setting.
    fn setting(&self, credential: Credential, of: impl Fn(&Account) -> Option<f64>) -> f64 {
        let accounts = self.engine.accounts.of(self.batch.badge);
        accounts.filter(|it| it.name.credential == credential).find_map(of).unwrap_or(0.0)
    }

    fn factor(&self, factor: Factor) -> f64 {
        let Engine { tree, shapes, policy, cluster, .. } = self.engine;
        let (shape, formula) = (&shapes[self.batch.shape], &policy.priority);
        let amount = |resource| shape.least.get(resource) as f64;
        let (cpus, nodes) =
            (amount(ResourceId::CPU) / MILLICPUS_PER_CPU as f64, f64::from(shape.request.nodes));
        let time = shape.request.time_limit.unwrap_or(RENEWAL);
        match factor {
            Factor::Priority(credential) => self.setting(credential, |it| it.priority),
            Factor::Shortfall(credential) => self.setting(credential, |it| {
                Some(it.target?.shortfall(it.usage, formula.relative_targets))
            }),
            Factor::TreeRank => tree[tree.user_of(self.batch.app)].tree_rank,
            Factor::QueueTime => self.waited_seconds() / 60.0,
            Factor::Expansion => {
                1.0 + self.waited_seconds() / time.max(formula.least_time).as_secs_f64()
            }
            Factor::Nodes => nodes,
            Factor::Cpus => cpus,
            Factor::Memory => amount(ResourceId::MEMORY) / f64::from(1 << 20),
            Factor::Gpus => amount(ResourceId::GPU),
            Factor::Time => time.as_secs_f64(),
            Factor::CpuSeconds => cpus * time.as_secs_f64(),
            Factor::Equivalents => tree.scale.share_of(&shape.least) * tree.scale.units,
            Factor::Fraction => {
                let of_cpus = tree.scale.fraction(ResourceId::CPU, amount(ResourceId::CPU));
                (nodes / cluster.nodes.len().max(1) as f64 + of_cpus) / 2.0
            }
        }
    }
}
