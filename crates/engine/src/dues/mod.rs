//! Dues: what each member would hold in a perfectly fair division of the cluster.

mod curve;
mod fill;
mod single;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::fill::{Branch, Stream};
use self::single::Single;
use crate::accounts::AccountId;
use crate::backlog::{Group, GroupKey};
use crate::engine::Engine;
use crate::resources::{Fluid, MILLICPUS_PER_CPU, ResourceId, ResourceSet, Resources};
use crate::scale::Scale;
use crate::tree::{Member, MemberId, ROOT, Role};

/// The default, for a member that arrived since dues were last worked out, is "under its due".
#[derive(Clone, Debug, Default)]
pub(crate) struct Due {
    pub(crate) amounts: Fluid,
    /// The resources that are wanted beyond the cluster, or beyond a maximum over this member.
    pub(crate) contended: ResourceSet,
    /// Its due is less than its demand.
    pub(crate) rationed: bool,
}

/// For each limited account, how many times over the jobs on offer would fill what it has left.
type Pressure = FxHashMap<AccountId, f64>;

pub(crate) type Dues = Vec<(MemberId, Due)>;

impl Due {
    /// Whether a member that holds this much is still due more work of this kind.
    pub(crate) fn has_room(&self, held: &Resources, kind: ResourceSet, scale: &Scale) -> bool {
        let under = |it| (held.get(it) as f64) < self.amounts.get(it) - scale.tolerance(it);
        !self.rationed || (kind & self.contended).iter().all(under)
    }

    pub(crate) fn is_exceeded(
        &self,
        held: &Resources,
        resource: ResourceId,
        scale: &Scale,
    ) -> bool {
        held.get(resource) as f64 > self.amounts.get(resource) + scale.tolerance(resource)
    }

    /// Whether `held` stays within the due, rounded up to a whole CPU or GPU, in each contended
    /// resource of `kind`. Memory stretches with them, or the rounding would be of no use.
    pub(crate) fn covers(&self, held: &Resources, kind: ResourceSet, scale: &Scale) -> bool {
        let rounded = |resource: ResourceId| {
            let unit = if scale.cpus.contains(resource) { MILLICPUS_PER_CPU as f64 } else { 1.0 };
            ((self.amounts.get(resource) - scale.tolerance(resource)) / unit).ceil() * unit
        };
        let contended = kind & self.contended;
        let whole = || contended.iter().filter(|&it| it != ResourceId::MEMORY);
        let memory_fits = || {
            let stretches = whole().map(|it| rounded(it) / self.amounts.get(it));
            let memory = self.amounts.get(ResourceId::MEMORY) * stretches.fold(1.0, f64::max);
            held.get(ResourceId::MEMORY) as f64 <= memory + scale.tolerance(ResourceId::MEMORY)
        };
        whole().all(|it| held.get(it) as f64 <= rounded(it))
            && (!contended.contains(ResourceId::MEMORY) || memory_fits())
    }
}

/// Whether past usage scales the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Weights {
    WithHistory,
    Plain,
}

impl Weights {
    /// An eviction must be justified under each.
    pub(crate) const BOTH: [Self; 2] = [Self::Plain, Self::WithHistory];

    pub(crate) fn due(self, member: &Member) -> &Due {
        match self {
            Self::WithHistory => &member.due_with_history,
            Self::Plain => &member.due,
        }
    }

    pub(crate) fn of(self, member: &Member) -> f64 {
        match self {
            Self::WithHistory => member.weight_with_history,
            Self::Plain => member.weight,
        }
    }
}

/// What everyone holds and wants, ready to be divided by either kind of weight.
pub(crate) enum Demands {
    Single(Single),
    General(Box<Branch>),
}

impl Engine {
    /// The due of every member that holds or wants something, the root first.
    pub(crate) fn dues(&self, weights: Weights) -> Dues {
        self.divide(&mut self.demands(), weights)
    }

    pub(crate) fn demands(&self) -> Demands {
        let pressure = self.pressure();
        Single::new(self, &pressure)
            .map_or_else(|| self.general_demands(&pressure), Demands::Single)
    }

    fn general_demands(&self, pressure: &Pressure) -> Demands {
        let mut root = self.branch(ROOT, pressure);
        let gpus_wanted = root.most_wanted(ResourceId::GPU);
        let resources = self.tree.scale.capacity.kind().iter();
        root.max = resources.map(|it| (it, self.room_to_divide(it, gpus_wanted))).collect();
        root.withhold_unlent();
        Demands::General(Box::new(root))
    }

    pub(crate) fn divide(&self, demands: &mut Demands, weights: Weights) -> Dues {
        match demands {
            Demands::Single(single) => single.dues(self, weights),
            Demands::General(root) => {
                self.weigh(ROOT, root, weights);
                root.fill(&self.tree.scale);
                let mut dues = Dues::with_capacity(self.tree.active_members + 1);
                self.read_dues(ROOT, root, ResourceSet::default(), &mut dues);
                dues
            }
        }
    }

    /// Checks the short way, and a second division of the same demands, against a general fill.
    pub(crate) fn audit_dues(&self) {
        let mut demands = self.demands();
        for weights in Weights::BOTH {
            let found: FxHashMap<_, _> = self.divide(&mut demands, weights).into_iter().collect();
            let expected = self.divide(&mut self.general_demands(&self.pressure()), weights);
            assert_eq!(found.len(), expected.len());
            for (id, expected) in expected {
                let due = &found[&id];
                let gap = due.amounts.zip(&expected.amounts, |a, b| (a - b).abs());
                assert!(gap.iter().all(|(it, gap)| gap <= self.tree.scale.tolerance(it)));
                assert_eq!((due.contended, due.rationed), (expected.contended, expected.rationed));
            }
        }
    }

    /// The cluster, less the CPUs and memory kept for GPUs that nobody wants, and what is idle for
    /// maintenance. No job can have those, so whoever held all the rest would otherwise seem to be
    /// within their due.
    fn room_to_divide(&self, resource: ResourceId, gpus_wanted: f64) -> f64 {
        let (capacity, kept) = (&self.tree.scale.capacity, self.cluster.kept);
        let unwanted = (capacity.get(ResourceId::GPU) - gpus_wanted) / kept.gpus.max(1) as f64;
        let kept = match resource {
            ResourceId::CPU => kept.millicpus,
            ResourceId::MEMORY => kept.memory,
            _ => 0,
        };
        let closed = self.cluster.idle_for_maintenance(resource) as f64;
        (capacity.get(resource) - closed - kept as f64 * unwanted.clamp(0.0, 1.0)).max(0.0)
    }

    fn weigh(&self, id: MemberId, branch: &mut Branch, weights: Weights) {
        branch.weight = weights.of(&self.tree[id]);
        for (&child, branch) in self.tree[id].active.iter().zip(&mut branch.children) {
            self.weigh(child, branch, weights);
        }
    }

    fn branch(&self, id: MemberId, pressure: &Pressure) -> Branch {
        let member = &self.tree[id];
        let children = match member.role {
            Role::App => exactly(self.streams(id, pressure).map(Branch::of_stream)),
            _ => exactly(member.active.iter().map(|&child| self.branch(child, pressure))),
        };
        let guarantee = member.guarantee.fluid().iter().collect();
        let max = member.max.iter().map(|(resource, bound)| (resource, bound as f64)).collect();
        let mut branch = Branch::new(guarantee, max, children);
        for &idle in member.keepers.difference(&member.active) {
            branch.unlent += &self.unlent(idle, &|_, _| 0).fluid();
        }
        branch.kept = member.kept.fluid();
        branch
    }

    fn streams(&self, app: MemberId, pressure: &Pressure) -> impl Iterator<Item = Stream> {
        // A job is of the same kind wherever it happened to land, unless that is in others' way.
        let unwanted = self.cluster.catalog.facets - self.tree.scale.measurable;
        let held = self.tree[app].holdings.iter();
        let held = held.map(|(kind, held)| (*kind - unwanted, held.fluid(), Fluid::default()));
        let waiting = self.backlog.groups_of(app).map(|(key, group)| {
            let shape = &self.shapes[key.shape];
            let jobs = self.jobs_in_demand(key, group, pressure);
            (shape.kind, Fluid::default(), shape.typical.scaled(jobs))
        });
        let mut by_kind = SmallVec::<(ResourceSet, Fluid, Fluid), 2>::new();
        for more in held.chain(waiting) {
            match by_kind.binary_search_by_key(&more.0, |it| it.0) {
                Ok(at) => {
                    by_kind[at].1 += &more.1;
                    by_kind[at].2 += &more.2;
                }
                Err(at) => by_kind.insert(at, more),
            }
        }
        let nice = self.tree[app].nice;
        by_kind.into_iter().map(move |(kind, held, waiting)| Stream::new(kind, nice, held, waiting))
    }

    /// Groups that share a limit each count for their part of what it leaves.
    fn jobs_in_demand(&self, key: GroupKey, group: &Group, pressure: &Pressure) -> f64 {
        let jobs = self.most_that_could_run(key, group) as f64;
        if pressure.is_empty() {
            return jobs;
        }
        let accounts = self.accounts[key.badge].limited.iter();
        jobs / accounts.filter_map(|it| pressure.get(it)).fold(1.0, |most, &it| it.max(most))
    }

    /// Demand that could not be met would take due from those who can use it.
    fn most_that_could_run(&self, GroupKey { app, shape, badge }: GroupKey, group: &Group) -> u64 {
        let shape = &self.shapes[shape];
        let too_large = self.tree.ancestors(app).any(|it| !self.tree[it].max.admits(&shape.least));
        let is_shut_out = !shape.request.only_nodes.is_empty() && self.cluster.is_closed_to(shape);
        if too_large || is_shut_out || self.maintenance_in_the_way(&shape.request).is_some() {
            return 0;
        }
        let accounts = self.accounts[badge].limited.iter().map(|&id| &self.accounts[id]);
        let protected = shape.request.protected.then(|| self.protected_places(app, shape));
        let places = accounts.map(|account| account.places(&shape.least)).chain(protected);
        places.fold(group.offered.min(shape.most), u64::min)
    }

    fn pressure(&self) -> Pressure {
        let mut pressure = Pressure::default();
        for (&key, group) in &self.backlog.groups {
            let limited = &self.accounts[key.badge].limited;
            let could_run =
                if limited.is_empty() { 0 } else { self.most_that_could_run(key, group) };
            for &id in limited.iter().filter(|_| could_run > 0) {
                let places = self.accounts[id].places(&self.shapes[key.shape].least);
                *pressure.entry(id).or_default() += could_run as f64 / places as f64;
            }
        }
        pressure
    }

    fn read_dues(&self, id: MemberId, branch: &Branch, above: ResourceSet, dues: &mut Dues) {
        let scale = &self.tree.scale;
        let demand = &branch.demand;
        let short = |it, amount: f64| demand.get(it) > amount + scale.tolerance(it);
        let exhausted = branch.max.iter().filter(|&&(resource, bound)| {
            short(resource, bound) && branch.total.get(resource) >= bound * (1.0 - 1e-6)
        });
        let contended = above | exhausted.map(|&(resource, _)| resource).collect();
        let rationed = demand.kind().iter().any(|it| short(it, branch.total.get(it)));
        dues.push((id, Due { amounts: branch.total.clone(), contended, rationed }));
        for (&child, branch) in self.tree[id].active.iter().zip(&branch.children) {
            self.read_dues(child, branch, contended, dues);
        }
    }
}

/// `collect` would make room for four, and most branches have one child.
fn exactly(children: impl Iterator<Item = Branch>) -> Vec<Branch> {
    let mut all = Vec::with_capacity(children.size_hint().0);
    children.for_each(|child| all.push(child));
    all
}
