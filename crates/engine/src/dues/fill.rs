//! Progressive filling of a tree: hierarchical dominant resource fairness, solved exactly.
//!
//! Siblings rise together, level in weighted share, until a bound is reached: a maximum, or at
//! the root the cluster. The streams that use the exhausted resource then freeze, and the rest go
//! on rising. Guarantees are an earlier fill, whose result is the floor of the later one.

use super::curve::{Curve, Point};
use crate::resources::{Fluid, ResourceId, ResourceSet};
use crate::scale::Scale;

pub(super) type Bounds = Vec<(ResourceId, f64)>;

/// An app's demand for one kind of job. Its progress runs from 0 to 1 through what it holds, and
/// on to 2 through what waits, so that a due covers running work before any other.
#[derive(Debug)]
pub(super) struct Stream {
    kind: ResourceSet,
    nice: bool,
    held: Fluid,
    demand: Fluid,
    floor: f64,
    ceiling: f64,
    /// The depth of the highest branch whose bound set the ceiling.
    frozen_at_depth: Option<usize>,
}

const SATISFIED: f64 = 2.0;

impl Stream {
    pub(super) fn new(kind: ResourceSet, nice: bool, held: Fluid, mut demand: Fluid) -> Self {
        demand += &held;
        Self { kind, nice, held, demand, floor: 0.0, ceiling: SATISFIED, frozen_at_depth: None }
    }

    fn at(&self, progress: f64) -> Fluid {
        if progress < 1.0 {
            self.held.scaled(progress)
        } else {
            self.held.towards(&self.demand, progress - 1.0)
        }
    }

    fn points(&self) -> impl Iterator<Item = Point> {
        let corner = (self.floor < 1.0 && 1.0 < self.ceiling).then_some(1.0);
        let stops = [self.floor].into_iter().chain(corner).chain([self.ceiling]);
        stops.map(|it| Point { level: it, inner: it, amounts: self.at(it) })
    }

    /// Lowers the floor until it takes `factor` as much of `resource`.
    fn shrink_floor(&mut self, resource: ResourceId, factor: f64) {
        let target = self.at(self.floor).get(resource) * factor;
        let (held, demand) = (self.held.get(resource), self.demand.get(resource));
        if target < held {
            self.floor = target / held;
        } else if demand > held {
            self.floor = self.floor.min(1.0 + (target - held) / (demand - held));
        }
    }
}

/// A member of the tree, or below an app one of its streams.
#[derive(Debug, Default)]
pub(crate) struct Branch {
    pub(super) weight: f64,
    pub(super) guarantee: Bounds,
    /// The part of the guarantee that is not lent.
    pub(super) kept: Fluid,
    /// What those of its children that have no branch keep idle.
    pub(super) unlent: Fluid,
    pub(super) max: Bounds,
    pub(super) children: Vec<Branch>,
    pub(super) stream: Option<Stream>,
    /// Everything that its streams ask for.
    pub(super) demand: Fluid,
    /// What it gets, given the ceilings so far. In the end, its due.
    pub(super) total: Fluid,
    /// Kept until a ceiling below it moves.
    curve: Option<Curve>,
}

impl Branch {
    pub(super) fn new(guarantee: Bounds, max: Bounds, children: Vec<Self>) -> Self {
        let mut demand = Fluid::default();
        children.iter().for_each(|child| demand += &child.demand);
        Self { guarantee, max, children, demand, ..Self::default() }
    }

    pub(super) fn of_stream(stream: Stream) -> Self {
        Self { weight: 1.0, demand: stream.demand.clone(), stream: Some(stream), ..Self::default() }
    }

    pub(super) fn fill(&mut self, scale: &Scale) {
        self.for_each_stream(&mut |stream| stream.floor = 0.0);
        // Where there is enough for all, it does not matter who comes first.
        if !self.is_ample() {
            self.set_floors(scale);
        }
        self.reset(&|_| true);
        self.settle(scale, 0, &[]);
    }

    fn is_ample(&self) -> bool {
        self.max.iter().all(|&(resource, bound)| self.demand.get(resource) <= bound)
            && self.children.iter().all(Self::is_ample)
    }

    fn set_floors(&mut self, scale: &Scale) {
        self.grant_guarantees(scale);
        // Work that adds nothing to anyone's share would rise at no cost, and take all the rest.
        if scale.measured != scale.measurable {
            self.raise_floors(scale, &[], &|it| !it.nice && !(it.kind & scale.measured).is_empty());
        }
        if self.has(&|stream| stream.nice) {
            self.raise_floors(scale, &[], &|stream| !stream.nice);
        }
    }

    /// Fills with some of the streams, which then keep what they got whatever the others want.
    fn raise_floors(
        &mut self,
        scale: &Scale,
        bounds: &[(ResourceId, f64)],
        rises: &dyn Fn(&Stream) -> bool,
    ) {
        self.reset(rises);
        self.settle(scale, 0, bounds);
        self.for_each_stream(&mut |stream| stream.floor = stream.ceiling);
    }

    fn has(&self, wanted: &dyn Fn(&Stream) -> bool) -> bool {
        self.stream.iter().any(wanted) || self.children.iter().any(|child| child.has(wanted))
    }

    /// Its demand for one resource, as far as maximums let it be met.
    pub(super) fn most_wanted(&self, resource: ResourceId) -> f64 {
        let own = self.stream.iter().map(|stream| stream.demand.get(resource));
        let wanted = own.chain(self.children.iter().map(|child| child.most_wanted(resource))).sum();
        self.max
            .iter()
            .filter(|bound| bound.0 == resource)
            .fold(wanted, |most, bound| most.min(bound.1))
    }

    /// Lowers each limit by the guarantees below it that are neither wanted nor lent. Returns
    /// what this subtree so keeps from the rest.
    pub(super) fn withhold_unlent(&mut self) -> Fluid {
        let mut unlent = std::mem::take(&mut self.unlent);
        self.children.iter_mut().for_each(|child| unlent += &child.withhold_unlent());
        self.max.iter_mut().for_each(|(it, max)| *max = (*max - unlent.get(*it)).max(0.0));
        let within = unlent.clone();
        for (it, kept) in self.kept.iter() {
            unlent.set(it, within.get(it).max(kept - self.most_wanted(it)));
        }
        self.guarantee
            .iter_mut()
            .for_each(|(it, amount)| *amount = (*amount - within.get(*it)).max(0.0));
        unlent
    }

    /// Inner guarantees first, since they are part of the outer. Scarce resources first, so that
    /// jobs without GPUs cannot use up the CPUs that a guarantee of GPUs needs.
    fn grant_guarantees(&mut self, scale: &Scale) {
        self.children.iter_mut().for_each(|child| child.grant_guarantees(scale));
        if self.guarantee.is_empty() {
            return;
        }
        let (common, scarce): (Bounds, Bounds) =
            self.guarantee.iter().partition(|(it, _)| ResourceSet::COMMON.contains(*it));
        let scarce_set: ResourceSet = scarce.iter().map(|&(resource, _)| resource).collect();
        for (bounds, excluded) in [(scarce, ResourceSet::default()), (common, scarce_set)] {
            let included: ResourceSet = bounds.iter().map(|&(resource, _)| resource).collect();
            if !included.is_empty() {
                self.raise_floors(scale, &bounds, &|it| {
                    !it.nice && !(it.kind & included).is_empty() && (it.kind & excluded).is_empty()
                });
            }
        }
    }

    /// Lets some streams rise without limit, and pins the others to their floors.
    fn reset(&mut self, rises: &dyn Fn(&Stream) -> bool) {
        self.for_each_stream(&mut |stream| {
            let rises = rises(stream);
            stream.ceiling = if rises { SATISFIED } else { stream.floor };
            stream.frozen_at_depth = (!rises).then_some(0);
        });
    }

    /// Lowers ceilings until this subtree is within its maximums and `further` bounds.
    fn settle(&mut self, scale: &Scale, depth: usize, further: &[(ResourceId, f64)]) {
        if let Some(stream) = &self.stream {
            self.total = stream.at(stream.ceiling);
            return;
        }
        if let ([only], true) = (&mut self.children[..], self.max.is_empty() && further.is_empty())
        {
            only.settle(scale, depth + 1, &[]);
            return self.total.clone_from(&only.total);
        }
        self.fit_floors_under_max(scale);
        let mut bounds: Bounds = self.max.iter().chain(further).copied().collect();
        loop {
            self.total = Fluid::default();
            for child in &mut self.children {
                child.settle(scale, depth + 1, &[]);
                self.total += &child.total;
            }
            let passed = |&(resource, bound): &(ResourceId, f64)| {
                self.total.get(resource) > bound + scale.tolerance(resource)
            };
            let passed: Bounds = bounds.iter().copied().filter(passed).collect();
            if passed.is_empty() {
                return;
            }
            let together = self.children_together(scale);
            let crossings = passed.iter().map(|&(it, bound)| (together.crossing(it, bound), it));
            let (level, resource) =
                crossings.min_by(|a, b| a.0.total_cmp(&b.0)).expect("not empty");
            self.curve = None;
            self.children.iter_mut().for_each(|child| child.freeze(level, resource, depth));
            bounds.retain(|&(bounded, _)| bounded != resource);
        }
    }

    /// Guarantees of different resources can between them need more of a third than there is.
    fn fit_floors_under_max(&mut self, scale: &Scale) {
        let mut floors = None;
        for position in 0..self.max.len() {
            let (resource, bound) = self.max[position];
            let sum = floors.get_or_insert_with(|| self.sum(&|it| it.at(it.floor))).get(resource);
            if sum > bound + scale.tolerance(resource) {
                self.for_each_stream(&mut |stream| stream.shrink_floor(resource, bound / sum));
                floors = None;
            }
        }
    }

    fn children_together(&mut self, scale: &Scale) -> Curve {
        let curves: Vec<&Curve> = self.children.iter_mut().map(|it| it.curve(scale)).collect();
        Curve::sum(&curves)
    }

    fn curve(&mut self, scale: &Scale) -> &Curve {
        let curve = self.take_curve(scale);
        self.curve.insert(curve)
    }

    fn take_curve(&mut self, scale: &Scale) -> Curve {
        self.curve.take().unwrap_or_else(|| match (&self.stream, &mut self.children[..]) {
            (Some(stream), _) => Curve::through(stream.points(), scale, self.weight),
            (_, [only]) => only.take_curve(scale).handed_up(only.weight / self.weight),
            _ => self.children_together(scale).lifted(scale, self.weight),
        })
    }

    /// Stops the streams that use `resource` where they are at `level`. The others lose any
    /// ceiling from a deeper bound, since the stopped ones may now leave them more room under it.
    fn freeze(&mut self, level: f64, resource: ResourceId, depth: usize) {
        let inner = self.curve.take().expect("the parent has just built it").inner_at(level);
        self.freeze_within(inner, resource, depth);
    }

    fn freeze_within(&mut self, inner: f64, resource: ResourceId, depth: usize) {
        match &mut self.children[..] {
            [only] => only.freeze_within(inner, resource, depth),
            all => all.iter_mut().for_each(|child| child.freeze(inner, resource, depth)),
        }
        let Some(stream) = &mut self.stream else { return };
        if stream.kind.contains(resource) {
            stream.ceiling = inner.clamp(stream.floor, stream.ceiling);
            stream.frozen_at_depth = Some(stream.frozen_at_depth.map_or(depth, |it| it.min(depth)));
        } else if stream.frozen_at_depth.is_some_and(|frozen| frozen > depth) {
            stream.ceiling = SATISFIED;
            stream.frozen_at_depth = None;
        }
    }

    fn for_each_stream(&mut self, visit: &mut dyn FnMut(&mut Stream)) {
        self.curve = None;
        self.stream.iter_mut().for_each(&mut *visit);
        self.children.iter_mut().for_each(|child| child.for_each_stream(visit));
    }

    fn sum(&self, of: &dyn Fn(&Stream) -> Fluid) -> Fluid {
        let mut sum = self.stream.as_ref().map(of).unwrap_or_default();
        self.children.iter().for_each(|child| sum += &child.sum(of));
        sum
    }
}
