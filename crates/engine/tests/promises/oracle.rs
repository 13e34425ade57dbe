//! Dues the slow and obvious way: hand out crumbs, one at a time, to whoever has least.

use std::collections::BTreeMap;

/// Amounts are fractions of the cluster's three resources.
pub(crate) type Vector = [f64; 3];

const CRUMB: f64 = 2e-4;

#[derive(Debug, Default)]
pub(crate) struct Member {
    pub(crate) weight: f64,
    pub(crate) max: [Option<f64>; 3],
    pub(crate) children: BTreeMap<String, Member>,
    /// In an app.
    pub(crate) demand: Option<Vector>,
    pub(crate) due: Vector,
}

fn dominant(vector: Vector) -> f64 {
    vector.into_iter().fold(0.0, f64::max)
}

impl Member {
    pub(crate) fn fill(&mut self) {
        while self.feed([f64::MAX; 3]).is_some() {}
    }

    /// Gives a crumb to the neediest app below that can take one within `room`.
    fn feed(&mut self, room: Vector) -> Option<Vector> {
        let room: Vector = std::array::from_fn(|it| {
            room[it].min(self.max[it].map_or(f64::MAX, |max| max - self.due[it]))
        });
        let crumb = match self.demand {
            Some(demand) => {
                let crumb = demand.map(|amount| amount / dominant(demand) * CRUMB);
                let fits = (0..3).all(|it| {
                    crumb[it] == 0.0 || crumb[it] <= room[it].min(demand[it] - self.due[it])
                });
                // A resource with less than a crumb left is exhausted, even for those who need little.
                let exhausted = (0..3).any(|it| crumb[it] > 0.0 && room[it] < CRUMB);
                (fits && !exhausted).then_some(crumb)?
            }
            None => {
                let mut children: Vec<_> = self.children.values_mut().collect();
                children.sort_by(|a, b| {
                    (dominant(a.due) / a.weight).total_cmp(&(dominant(b.due) / b.weight))
                });
                children.into_iter().find_map(|child| child.feed(room))?
            }
        };
        (0..3).for_each(|it| self.due[it] += crumb[it]);
        Some(crumb)
    }
}
