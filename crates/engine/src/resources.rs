//! Resources: named at the engine's edge, dense vectors inside it.

use std::collections::BTreeMap;
use std::ops::{AddAssign, BitAnd, BitOr, Sub, SubAssign};

use smallvec::SmallVec;

/// CPUs are counted in thousandths, so that a job can ask for part of one.
pub const MILLICPUS_PER_CPU: u64 = 1000;

/// Amounts by resource name: thousandths of a CPU, bytes of memory, and counts of all else.
pub type Amounts = BTreeMap<String, u64>;

/// The names of the built-in resources.
pub mod names {
    /// Processors.
    pub const CPU: &str = "cpu";
    /// Main memory.
    pub const MEMORY: &str = "memory";
    /// GPUs of any model.
    pub const GPU: &str = "gpu";

    /// The resource that counts GPUs of one model.
    pub fn of_gpu_model(model: &str) -> String {
        format!("{GPU}:{model}")
    }

    /// Whether a resource counts GPUs of one model.
    pub fn is_gpu_model(name: &str) -> bool {
        name.starts_with("gpu:")
    }
}

/// A position in a resource vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourceId(u8);

impl ResourceId {
    /// Thousandths of a CPU.
    pub const CPU: Self = Self(0);
    /// Bytes of memory.
    pub const MEMORY: Self = Self(1);
    /// GPUs of any model.
    pub const GPU: Self = Self(2);

    fn index(self) -> usize {
        usize::from(self.0)
    }
}

/// A set of resources. The set that a job asks for is its *kind*.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ResourceSet(u64);

impl ResourceSet {
    /// What nearly every job needs. The rest are *scarce*: only some jobs and nodes have them.
    pub(crate) const COMMON: Self = Self(0b11);

    pub(crate) fn contains(self, resource: ResourceId) -> bool {
        self.0 >> resource.0 & 1 == 1
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn insert(&mut self, resource: ResourceId) {
        self.0 |= 1 << resource.0;
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = ResourceId> {
        let mut bits = self.0;
        std::iter::from_fn(move || {
            let lowest = (bits != 0).then(|| ResourceId(bits.trailing_zeros() as u8))?;
            bits &= bits - 1;
            Some(lowest)
        })
    }
}

impl FromIterator<ResourceId> for ResourceSet {
    fn from_iter<I: IntoIterator<Item = ResourceId>>(resources: I) -> Self {
        Self(resources.into_iter().fold(0, |bits, resource| bits | 1 << resource.0))
    }
}

impl BitAnd for ResourceSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for ResourceSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Sub for ResourceSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// An amount of each resource. Positions past the end are zero, so a new resource costs nothing
/// to the vectors that do not use it.
#[derive(Debug, Default)]
pub struct Vector<T>(SmallVec<[T; 6]>);

/// Whole amounts: what nodes have and jobs hold.
pub type Resources = Vector<u64>;

/// Divisible amounts: dues, demand and decayed usage.
pub(crate) type Fluid = Vector<f64>;

impl<T: Copy> Clone for Vector<T> {
    fn clone(&self) -> Self {
        // The derived clone would copy element by element.
        Self(SmallVec::from_slice(&self.0))
    }
}

impl<T: Copy + Default + PartialOrd> Vector<T> {
    /// The amount of one resource.
    pub fn get(&self, resource: ResourceId) -> T {
        self.0.get(resource.index()).copied().unwrap_or_default()
    }

    pub(crate) fn set(&mut self, resource: ResourceId, amount: T) {
        self.widen(resource.index() + 1);
        self.0[resource.index()] = amount;
    }

    /// The resources of which there is some.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (ResourceId, T)> {
        let amounts = self.0.iter().enumerate().filter(|(_, amount)| **amount > T::default());
        amounts.map(|(index, amount)| (ResourceId(index as u8), *amount))
    }

    pub(crate) fn kind(&self) -> ResourceSet {
        self.iter().map(|(resource, _)| resource).collect()
    }

    pub(crate) fn is_zero(&self) -> bool {
        self.iter().next().is_none()
    }

    pub(crate) fn covers(&self, need: &Self) -> bool {
        need.iter().all(|(resource, amount)| self.get(resource) >= amount)
    }

    /// Combines two vectors resource by resource.
    pub(crate) fn zip(&self, other: &Self, combine: impl Fn(T, T) -> T) -> Self {
        let mut result = self.clone();
        result.widen(other.0.len());
        let others = other.0.iter().copied().chain(std::iter::repeat(T::default()));
        for (amount, other) in result.0.iter_mut().zip(others) {
            *amount = combine(*amount, other);
        }
        result
    }

    fn widen(&mut self, length: usize) {
        if self.0.len() < length {
            self.0.resize(length, T::default());
        }
    }
}

impl<T: Copy + Default + PartialOrd> FromIterator<(ResourceId, T)> for Vector<T> {
    fn from_iter<I: IntoIterator<Item = (ResourceId, T)>>(amounts: I) -> Self {
        let mut vector = Self::default();
        amounts.into_iter().for_each(|(resource, amount)| vector.set(resource, amount));
        vector
    }
}

impl<T: Copy + Default + PartialOrd> PartialEq for Vector<T> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl<T: Copy + Default + PartialOrd + AddAssign> AddAssign<&Self> for Vector<T> {
    fn add_assign(&mut self, other: &Self) {
        self.widen(other.0.len());
        self.0.iter_mut().zip(&other.0).for_each(|(amount, other)| *amount += *other);
    }
}

impl SubAssign<&Self> for Resources {
    fn sub_assign(&mut self, other: &Self) {
        self.widen(other.0.len());
        for (amount, other) in self.0.iter_mut().zip(&other.0) {
            *amount = amount.checked_sub(*other).expect("only what was booked is released");
        }
    }
}

impl Resources {
    pub(crate) fn plus(&self, other: &Self) -> Self {
        self.zip(other, u64::saturating_add)
    }

    /// What is left after taking `other`, and never less than nothing.
    pub(crate) fn minus(&self, other: &Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }

    pub(crate) fn times(&self, factor: u64) -> Self {
        Self(self.0.iter().map(|amount| amount.saturating_mul(factor)).collect())
    }

    pub(crate) fn fluid(&self) -> Fluid {
        Vector(self.0.iter().map(|amount| *amount as f64).collect())
    }
}

impl Fluid {
    pub(crate) fn scaled(&self, factor: f64) -> Self {
        Self(self.0.iter().map(|amount| amount * factor).collect())
    }

    /// The point `fraction` of the way from here to `end`.
    pub(crate) fn towards(&self, end: &Self, fraction: f64) -> Self {
        self.zip(end, |start, end| start + (end - start) * fraction)
    }
}

/// Upper bounds on some resources. Unlike a vector, it leaves the others unbounded.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Ceiling(SmallVec<[(ResourceId, u64); 3]>);

impl Ceiling {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (ResourceId, u64)> {
        self.0.iter().copied()
    }

    /// The first bound that `amounts` goes past.
    pub(crate) fn broken_by(&self, amounts: &Resources) -> Option<(ResourceId, u64)> {
        self.iter().find(|&(resource, bound)| amounts.get(resource) > bound)
    }

    pub(crate) fn admits(&self, amounts: &Resources) -> bool {
        self.broken_by(amounts).is_none()
    }

    pub(crate) fn lower(&mut self, resource: ResourceId, bound: u64) {
        match self.0.iter_mut().find(|(bounded, _)| *bounded == resource) {
            Some((_, current)) => *current = bound.min(*current),
            None => self.0.push((resource, bound)),
        }
    }
}

impl FromIterator<(ResourceId, u64)> for Ceiling {
    fn from_iter<I: IntoIterator<Item = (ResourceId, u64)>>(bounds: I) -> Self {
        Self(bounds.into_iter().collect())
    }
}

/// The cluster would have more kinds of resource than the engine can tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a cluster can have at most {} kinds of resource, GPU models included", u64::BITS)]
pub struct TooManyResources;

/// The names of the positions in a vector.
#[derive(Clone, Debug)]
pub(crate) struct Catalog {
    names: Vec<String>,
    pub(crate) gpu_models: ResourceSet,
}

impl Default for Catalog {
    fn default() -> Self {
        let names = [names::CPU, names::MEMORY, names::GPU].map(String::from).into();
        Self { names, gpu_models: ResourceSet::default() }
    }
}

impl Catalog {
    pub(crate) fn find(&self, name: &str) -> Option<ResourceId> {
        self.names.iter().position(|known| known == name).map(|index| ResourceId(index as u8))
    }

    pub(crate) fn intern(&mut self, name: &str) -> Result<ResourceId, TooManyResources> {
        if let Some(resource) = self.find(name) {
            return Ok(resource);
        }
        if self.names.len() == u64::BITS as usize {
            return Err(TooManyResources);
        }
        let resource = ResourceId(self.names.len() as u8);
        self.names.push(name.to_owned());
        if names::is_gpu_model(name) {
            self.gpu_models.insert(resource);
        }
        Ok(resource)
    }

    pub(crate) fn name(&self, resource: ResourceId) -> &str {
        &self.names[resource.index()]
    }

    /// Names each amount. The built-in resources appear even when zero.
    pub(crate) fn named<T>(&self, vector: &Vector<T>) -> BTreeMap<String, T>
    where
        T: Copy + Default + PartialOrd,
    {
        let built_in = [ResourceId::CPU, ResourceId::MEMORY, ResourceId::GPU];
        let resources = built_in.into_iter().chain(vector.kind().iter());
        resources.map(|resource| (self.name(resource).to_owned(), vector.get(resource))).collect()
    }

    /// The reverse of [`Self::named`], less any resource that the cluster has never had.
    pub(crate) fn dense<T: Copy, V: FromIterator<(ResourceId, T)>>(
        &self,
        named: &BTreeMap<String, T>,
    ) -> V {
        named.iter().filter_map(|(name, amount)| Some((self.find(name)?, *amount))).collect()
    }
}
