//! Turns amounts into shares of the cluster, by the policy's measure.

use crate::policy::{Measure, Policy};
use crate::resources::{
    Catalog, Fluid, MILLICPUS_PER_CPU, ResourceId, ResourceSet, Resources, names,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Scale {
    pub(crate) capacity: Fluid,
    pub(crate) measured: ResourceSet,
    /// What would be measured under the plain dominant measure.
    pub(crate) measurable: ResourceSet,
    /// CPUs, and each partition of them.
    pub(crate) cpus: ResourceSet,
    /// Under billing: the rates, and the resources whose charges are added and not compared.
    billing: Option<(Fluid, ResourceSet)>,
    /// The whole cluster, in units of billing or else in CPUs.
    pub(crate) units: f64,
}

impl Scale {
    /// `measurable` is what the cluster has, less the facets that no job insists on.
    pub(crate) fn new(
        policy: &Policy,
        catalog: &Catalog,
        capacity: Fluid,
        measurable: ResourceSet,
    ) -> Self {
        let present = capacity.kind();
        let find = |names: &mut dyn Iterator<Item = &String>| {
            names.filter_map(|name| catalog.find(name)).collect::<ResourceSet>() & present
        };
        let measurable = measurable - find(&mut policy.counted.keys());
        let (measured, billing) = match &policy.measure {
            Measure::Dominant => {
                let left_out = |it| {
                    policy.unmeasured.iter().any(|name| name == it || name == names::whole_of(it))
                };
                (measurable.iter().filter(|&it| !left_out(catalog.name(it))).collect(), None)
            }
            Measure::Resource(name) => (find(&mut [name].into_iter()), None),
            Measure::Billing(billing) => {
                let rates: Fluid = catalog.dense(&billing.rates);
                let billed = rates.kind() & present;
                (billed, Some((rates, billed - find(&mut billing.largest_of.iter()))))
            }
        };
        let (measured, billing) =
            if measured.is_empty() { (measurable, None) } else { (measured, billing) };
        let cpus = catalog.partitions.iter().chain([ResourceId::CPU]).collect();
        let mut scale = Self { capacity, measured, measurable, cpus, billing, units: 0.0 };
        let cpus = scale.capacity.get(ResourceId::CPU) / MILLICPUS_PER_CPU as f64;
        let other = || scale.capacity.iter().last().map_or(0.0, |(_, amount)| amount);
        scale.units = scale.bill(|it| scale.capacity.get(it)).unwrap_or(if cpus > 0.0 {
            cpus
        } else {
            other()
        });
        scale
    }

    pub(crate) fn fraction(&self, resource: ResourceId, amount: f64) -> f64 {
        let capacity = self.capacity.get(resource);
        if capacity > 0.0 { amount / capacity } else { 0.0 }
    }

    fn bill(&self, amount: impl Fn(ResourceId) -> f64) -> Option<f64> {
        let (rates, added) = self.billing.as_ref()?;
        let charge = |it| rates.get(it) * amount(it);
        Some(
            self.rivals().iter().map(charge).fold(0.0, f64::max)
                + added.iter().map(charge).sum::<f64>(),
        )
    }

    /// The resources of which only the largest counts.
    pub(crate) fn rivals(&self) -> ResourceSet {
        self.billing.as_ref().map_or(self.measured, |(_, added)| self.measured - *added)
    }

    /// The share that an amount of one measured resource would be by itself.
    pub(crate) fn share_alone(&self, resource: ResourceId, amount: f64) -> f64 {
        match &self.billing {
            Some((rates, _)) => rates.get(resource) * amount / self.units,
            None => self.fraction(resource, amount),
        }
    }

    pub(crate) fn share(&self, amount: impl Fn(ResourceId) -> f64) -> f64 {
        self.size(self.measured, amount)
    }

    /// The share by which jobs of this kind are compared. To those that use none of the measured
    /// resources all shares would be alike, so for them it is the dominant one.
    pub(crate) fn size(&self, kind: ResourceSet, amount: impl Fn(ResourceId) -> f64) -> f64 {
        let is_measured = !(kind & self.measured).is_empty();
        if is_measured && let Some(bill) = self.bill(&amount) {
            return bill / self.units;
        }
        let resources = if is_measured { self.measured } else { self.measurable };
        resources.iter().map(|it| self.fraction(it, amount(it))).fold(0.0, f64::max)
    }

    pub(crate) fn share_of(&self, amounts: &Resources) -> f64 {
        self.share(|resource| amounts.get(resource) as f64)
    }

    /// The share that `used` is of `base`, which need not be the present capacity.
    pub(crate) fn share_within(&self, used: &Fluid, base: &Fluid) -> f64 {
        match (self.bill(|it| used.get(it)), self.bill(|it| base.get(it))) {
            (Some(used), Some(base)) if base > 0.0 => used / base,
            _ => (self.measured & base.kind())
                .iter()
                .map(|it| used.get(it) / base.get(it))
                .fold(0.0, f64::max),
        }
    }

    /// Two amounts closer than this differ only by rounding in the dues.
    pub(crate) fn tolerance(&self, resource: ResourceId) -> f64 {
        self.capacity.get(resource) * 1e-8
    }
}
