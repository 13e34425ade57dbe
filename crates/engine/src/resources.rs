//! Resources: named at the engine's edge, dense vectors inside it.

use std::collections::BTreeMap;
use std::ops::{Add, AddAssign, BitAnd, BitOr, Sub, SubAssign};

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

    /// The resource that counts the CPUs of the nodes with a label, if that is a partition: one
    /// word, and not `key=value`.
    pub fn of_partition(label: &str) -> Option<String> {
        (!label.contains('=')).then(|| format!("{CPU}:{label}"))
    }

    /// Whether a resource counts part of another: one model's GPUs, or one partition's CPUs.
    pub fn is_facet(name: &str) -> bool {
        whole_of(name) != name
    }

    /// The resource that a facet is part of. Any other is its own.
    pub fn whole_of(name: &str) -> &str {
        name.split_once(':')
            .map(|(whole, _)| whole)
            .filter(|it| [CPU, GPU].contains(it))
            .unwrap_or(name)
    }

    /// A CPU, a MiB, or one of anything else, in the resource's own unit.
    pub fn whole_unit(name: &str) -> u64 {
        match whole_of(name) {
            CPU => super::MILLICPUS_PER_CPU,
            MEMORY => 1 << 20,
            _ => 1,
        }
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

    /// Its one resource, if it has exactly one.
    pub(crate) fn only(self) -> Option<ResourceId> {
        self.iter().next().filter(|_| self.0.is_power_of_two())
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

/// How many resources a vector holds in place: the built-in ones, and one more.
const INLINE: usize = 4;

/// An amount of each resource. Positions past the end are zero, so a new resource costs nothing
/// to the vectors that do not use it.
#[derive(Debug, Default)]
pub struct Vector<T> {
    head: [T; INLINE],
    /// Boxed twice, so that the usual vector, which has none, stays small.
    #[expect(clippy::box_collection)]
    tail: Option<Box<Vec<T>>>,
}

impl<T: Copy> Clone for Vector<T> {
    #[inline]
    fn clone(&self) -> Self {
        #[inline(never)]
        fn boxed<T: Copy, U: From<Vec<T>>>(tail: &[T]) -> U {
            tail.to_vec().into()
        }
        Self { head: self.head, tail: self.tail.as_ref().map(|tail| boxed(tail)) }
    }
}

/// Whole amounts: what nodes have and jobs hold.
pub type Resources = Vector<u64>;

/// Divisible amounts: dues, demand and decayed usage.
pub(crate) type Fluid = Vector<f64>;

impl<T: Copy + Default + PartialOrd> Vector<T> {
    /// The amount of one resource.
    #[inline]
    pub fn get(&self, resource: ResourceId) -> T {
        match self.head.get(resource.index()) {
            Some(amount) => *amount,
            None => self.tail().get(resource.index() - INLINE).copied().unwrap_or_default(),
        }
    }

    #[inline]
    pub(crate) fn set(&mut self, resource: ResourceId, amount: T) {
        match resource.index().checked_sub(INLINE) {
            None => self.head[resource.index()] = amount,
            Some(_) if amount == self.get(resource) => {}
            Some(index) => self.tail_of(index + 1)[index] = amount,
        }
    }

    fn tail(&self) -> &[T] {
        self.tail.as_deref().map_or(&[], Vec::as_slice)
    }

    #[cold]
    fn tail_of(&mut self, least_length: usize) -> &mut [T] {
        let tail = self.tail.get_or_insert_default();
        tail.resize(least_length.max(tail.len()), T::default());
        tail
    }

    /// The resources of which there is some.
    #[inline]
    pub(crate) fn kind(&self) -> ResourceSet {
        let bits = |amounts: &[T]| {
            amounts.iter().rfold(0, |bits, amount| bits << 1 | u64::from(*amount > T::default()))
        };
        ResourceSet(bits(&self.head) | bits(self.tail()) << INLINE)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (ResourceId, T)> {
        self.kind().iter().map(|resource| (resource, self.get(resource)))
    }

    pub(crate) fn is_zero(&self) -> bool {
        self.kind().is_empty()
    }

    #[inline]
    pub(crate) fn covers(&self, need: &Self) -> bool {
        self.head.iter().zip(&need.head).all(|(amount, need)| amount >= need)
            && (need.tail.is_none() || self.covers_tail(need))
    }

    #[inline(never)]
    fn covers_tail(&self, need: &Self) -> bool {
        need.iter().all(|(it, amount)| self.get(it) >= amount)
    }

    /// Changes each amount by the other vector's.
    #[inline]
    fn update(&mut self, other: &Self, combine: impl Fn(T, T) -> T) {
        self.head = std::array::from_fn(|index| combine(self.head[index], other.head[index]));
        if self.tail.is_some() || other.tail.is_some() {
            self.update_tail(other, combine);
        }
    }

    /// Out of line, so that the usual case is a few instructions where it is used.
    #[inline(never)]
    fn update_tail(&mut self, other: &Self, combine: impl Fn(T, T) -> T) {
        let others = other.tail().iter().copied().chain(std::iter::repeat(T::default()));
        for (amount, other) in self.tail_of(other.tail().len()).iter_mut().zip(others) {
            *amount = combine(*amount, other);
        }
    }

    /// Combines two vectors resource by resource.
    #[inline]
    pub(crate) fn zip(&self, other: &Self, combine: impl Fn(T, T) -> T) -> Self {
        let mut result = self.clone();
        result.update(other, combine);
        result
    }

    #[inline]
    fn map<U>(&self, convert: impl Fn(T) -> U) -> Vector<U> {
        let tail =
            self.tail.as_ref().map(|tail| Box::new(tail.iter().copied().map(&convert).collect()));
        Vector { head: self.head.map(convert), tail }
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
        self.covers(other) && other.covers(self)
    }
}

impl<T: Copy + Default + PartialOrd + Add<Output = T>> AddAssign<&Self> for Vector<T> {
    #[inline]
    fn add_assign(&mut self, other: &Self) {
        self.update(other, T::add);
    }
}

impl SubAssign<&Self> for Resources {
    #[inline]
    fn sub_assign(&mut self, other: &Self) {
        assert!(self.covers(other), "only what was booked is released");
        self.update(other, u64::wrapping_sub);
    }
}

impl Resources {
    #[inline]
    pub(crate) fn plus(&self, other: &Self) -> Self {
        self.zip(other, u64::saturating_add)
    }

    /// What is left after taking `other`, and never less than nothing.
    #[inline]
    pub(crate) fn minus(&self, other: &Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }

    pub(crate) fn times(&self, factor: u64) -> Self {
        self.map(|amount| amount.saturating_mul(factor))
    }

    pub(crate) fn fluid(&self) -> Fluid {
        self.map(|amount| amount as f64)
    }
}

impl Fluid {
    pub(crate) fn scaled(&self, factor: f64) -> Self {
        self.map(|amount| amount * factor)
    }

    /// The point `fraction` of the way from here to `end`.
    #[inline]
    pub(crate) fn towards(&self, end: &Self, fraction: f64) -> Self {
        self.zip(end, |start, end| start + (end - start) * fraction)
    }
}

/// Upper bounds on some resources. Unlike a vector, it leaves the others unbounded.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Ceiling(SmallVec<(ResourceId, u64), 3>);

impl Ceiling {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (ResourceId, u64)> {
        self.0.iter().copied()
    }

    pub(crate) fn is_open(&self) -> bool {
        self.0.is_empty()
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
#[error(
    "a cluster can have at most {} kinds of resource, GPU models and partitions included",
    u64::BITS
)]
pub struct TooManyResources;

/// The names of the positions in a vector.
#[derive(Clone, Debug)]
pub(crate) struct Catalog {
    names: Vec<String>,
    pub(crate) facets: ResourceSet,
    /// The facets of CPUs.
    pub(crate) partitions: ResourceSet,
}

impl Default for Catalog {
    fn default() -> Self {
        let names = [names::CPU, names::MEMORY, names::GPU].map(String::from).into();
        Self { names, facets: ResourceSet::default(), partitions: ResourceSet::default() }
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
        if names::is_facet(name) {
            self.facets.insert(resource);
            if names::whole_of(name) == names::CPU {
                self.partitions.insert(resource);
            }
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
