//! What a subtree would hold at each level of a progressive fill.

use crate::resources::{Fluid, ResourceId};
use crate::scale::Scale;

/// A trace of every resource is added to the share, so that the level rises whenever any amount
/// does. A level then names one point of a curve.
const TRACE: f64 = 1e-9;

#[derive(Clone, Debug)]
pub(super) struct Point {
    /// The weighted share of the subtree, which its siblings keep level with.
    pub(super) level: f64,
    /// The level of the nearest siblings below it at this point, or else its stream's progress.
    pub(super) inner: f64,
    pub(super) amounts: Fluid,
}

/// Straight lines between points, along which nothing ever falls. Flat outside its ends.
#[derive(Clone, Debug, Default)]
pub(super) struct Curve(Vec<Point>);

impl Curve {
    /// What siblings hold together at each level.
    ///
    /// Sums in pairs. A running total of slopes would be quicker, but with weights far apart it
    /// loses the light ones to rounding.
    pub(super) fn sum(curves: &[&Self]) -> Self {
        match curves {
            [] => Self::default(),
            [only] => (*only).clone(),
            [left, right] => left.plus(right),
            _ => {
                let (left, right) = curves.split_at(curves.len() / 2);
                Self::sum(left).plus(&Self::sum(right))
            }
        }
    }

    fn plus(&self, other: &Self) -> Self {
        let mut points = Vec::with_capacity(self.0.len() + other.0.len());
        let (mut left, mut right) = (0, 0);
        while left < self.0.len() || right < other.0.len() {
            let next = |curve: &Self, at: usize| curve.0.get(at).map_or(f64::MAX, |it| it.level);
            let level = next(self, left).min(next(other, right));
            let mut amounts = self.amounts_before(left, level);
            amounts += &other.amounts_before(right, level);
            points.push(Point { level, inner: level, amounts });
            left += usize::from(next(self, left) == level);
            right += usize::from(next(other, right) == level);
        }
        Self(points)
    }

    /// The two points around `level`, of which `next` is the later, and how far between it lies.
    fn span(&self, next: usize, level: f64) -> (&Point, &Point, f64) {
        let start = &self.0[next.saturating_sub(1)];
        let end = self.0.get(next).unwrap_or(start);
        let width = end.level - start.level;
        (start, end, if width > 0.0 { (level - start.level) / width } else { 1.0 })
    }

    fn amounts_before(&self, next: usize, level: f64) -> Fluid {
        let (start, end, fraction) = self.span(next, level);
        start.amounts.towards(&end.amounts, fraction)
    }

    pub(super) fn inner_at(&self, level: f64) -> f64 {
        let next = self.0.partition_point(|point| point.level < level);
        let (start, end, fraction) = self.span(next, level);
        start.inner + (end.inner - start.inner) * fraction
    }

    /// The level at which the amount of `resource` would pass `bound`.
    pub(super) fn crossing(&self, resource: ResourceId, bound: f64) -> f64 {
        let next = self.0.partition_point(|point| point.amounts.get(resource) <= bound);
        let (start, end, _) = self.span(next, 0.0);
        let (from, to) = (start.amounts.get(resource), end.amounts.get(resource));
        let fraction = if to > from { (bound - from) / (to - from) } else { 0.0 };
        start.level + (end.level - start.level) * fraction
    }

    /// An only child's curve as its parent's, with the inner levels left as they are. `factor` is the
    /// child's weight over the parent's.
    pub(super) fn handed_up(mut self, factor: f64) -> Self {
        self.0.iter_mut().for_each(|it| it.level *= factor);
        self
    }

    /// The same amounts as the parent's siblings see them: the old levels become the inner ones.
    /// The share bends where another resource becomes dominant, so a point is added there.
    pub(super) fn lifted(self, scale: &Scale, weight: f64) -> Self {
        Self::through(self.0.into_iter(), scale, weight)
    }

    /// The same, of the curve that has these points.
    pub(super) fn through(ends: impl Iterator<Item = Point>, scale: &Scale, weight: f64) -> Self {
        let point = |inner: f64, amounts: Fluid, floor: f64| {
            let trace: f64 = amounts.iter().map(|(it, amount)| scale.fraction(it, amount)).sum();
            let level = (scale.share(|it| amounts.get(it)) + TRACE * trace) / weight;
            Point { level: level.max(floor), inner, amounts }
        };
        let mut points: Vec<Point> = Vec::with_capacity(ends.size_hint().0);
        for end in ends {
            if let Some(start) = points.last().cloned() {
                for fraction in bends(scale, &start.amounts, &end.amounts) {
                    let inner = start.inner + (end.level - start.inner) * fraction;
                    let amounts = start.amounts.towards(&end.amounts, fraction);
                    points.push(point(inner, amounts, points[points.len() - 1].level));
                }
            }
            let floor = points.last().map_or(0.0, |last| last.level);
            points.push(point(end.level, end.amounts, floor));
        }
        Self(points)
    }
}

/// How far from `start` to `end` the dominant resource changes, each time that it does.
fn bends(scale: &Scale, start: &Fluid, end: &Fluid) -> impl Iterator<Item = f64> {
    let lines = move || {
        scale.rivals().iter().map(move |resource| {
            let height = scale.share_alone(resource, start.get(resource));
            (height, scale.share_alone(resource, end.get(resource)) - height)
        })
    };
    let mut top = lines().fold((0.0, 0.0), |top, line| if line > top { line } else { top });
    std::iter::from_fn(move || {
        let steeper = lines().filter(|line| line.1 > top.1 * (1.0 + 1e-9));
        let overtakes = steeper.map(|line| ((top.0 - line.0) / (line.1 - top.1), line));
        let (fraction, line) = overtakes.min_by(|a, b| a.0.total_cmp(&b.0))?;
        top = line;
        (fraction < 1.0).then_some(fraction.max(0.0))
    })
}
