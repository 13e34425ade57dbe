//! Whom reclaim looks to: the owners above their dues, furthest first.

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::claimant::Claimant;
use super::paper::Paper;
use super::search::{Candidate, Patience};
use super::tenants::Tenant;
use crate::allocation::Phase;
use crate::cluster::NodeId;
use crate::engine::Engine;
use crate::job::JobId;
use crate::resources::{ResourceSet, Resources};
use crate::time::Time;
use crate::tree::{MemberId, ROOT, Role};

impl Engine {
    pub(crate) fn is_evictable(&self, job: JobId) -> bool {
        let allocation = self.allocations.by_job.get(&job);
        allocation.is_some_and(|it| it.phase == Phase::Running && !it.protected)
            && !self.allocations.is_spared(job)
    }

    /// Whether a job of this app that started then has run long enough to be warned.
    pub(super) fn is_ripe(&self, app: MemberId, started: Time) -> bool {
        self.tree[app].reclaim.ripe_at().is_some_and(|age| started + age <= self.now)
    }

    /// How far a member that holds `standing` is above its due, as a fraction of the cluster.
    fn excess(&self, id: MemberId, standing: &Resources) -> u64 {
        let (due, scale) = (&self.tree[id].due, &self.tree.scale);
        let exceeded = standing.iter().filter(|&(it, _)| due.is_exceeded(standing, it, scale));
        let parts =
            exceeded.map(|(it, held)| scale.fraction(it, held as f64 - due.amounts.get(it)));
        // Coarse, so that rounding in the dues does not decide between equals.
        (parts.fold(0.0, f64::max) * 1e7).ceil() as u64
    }
}

pub(super) struct Donor {
    parent: Option<MemberId>,
    excess: u64,
    /// In order.
    pub(super) children: SmallVec<(Reverse<u64>, MemberId), 1>,
    /// The least of each resource that any one of its jobs holds, once that is worked out.
    smallest_job: OnceCell<Resources>,
    /// The same, of the greatest weighted shares that any child could be left with.
    most_left: Cell<Option<[u64; 2]>>,
    /// The same, of an app's first job of each shape, in order.
    pub(super) firsts: OnceCell<Vec<Candidate>>,
    /// The last search that asked whether it might give, and the answer.
    might_give: Cell<Option<(u64, bool)>>,
}

/// The apps above their dues, and the members above them. Good for one pass of reclaim.
#[derive(Default)]
pub(super) struct Donors {
    members: FxHashMap<MemberId, Donor>,
    /// Evicted in this pass, or taken on paper for the claim in the making.
    taken: FxHashSet<JobId>,
    tenants: RefCell<FxHashMap<NodeId, Vec<Tenant>>>,
    pub(super) patience: Patience,
    /// How many have begun.
    pub(super) searches: Cell<u64>,
}

impl Donors {
    pub(super) fn new(engine: &Engine) -> Self {
        let mut donors = Self::default();
        donors.gather(engine, ROOT);
        donors
    }

    /// Returns the member's excess, if it is or has a donor.
    fn gather(&mut self, engine: &Engine, id: MemberId) -> Option<u64> {
        // Whoever is due all that they want is not above their due.
        let member = Some(&engine.tree[id]).filter(|member| member.due.rationed)?;
        let mut children = SmallVec::new();
        for &child in &member.active {
            if let Some(excess) = self.gather(engine, child) {
                children.push((Reverse(excess), child));
            }
        }
        let is_app = member.role == Role::App;
        if !is_app && children.is_empty() {
            return None;
        }
        let excess = engine.excess(id, &member.standing);
        let has_jobs = || engine.allocations.evictable_of(id).next().is_some();
        if is_app && !(excess > 0 && member.reclaim.evictable && has_jobs()) {
            return None;
        }
        children.sort_unstable();
        let (parent, (smallest_job, most_left, firsts, might_give)) =
            (member.parent, Default::default());
        self.members.insert(
            id,
            Donor { parent, excess, children, smallest_job, most_left, firsts, might_give },
        );
        Some(excess)
    }

    pub(super) fn get(&self, id: MemberId) -> Option<&Donor> {
        self.members.get(&id)
    }

    pub(super) fn is_taken(&self, job: JobId) -> bool {
        self.taken.contains(&job)
    }

    /// The donors that have jobs on a node. Some of the jobs may since have been evicted.
    pub(super) fn tenants_of(&self, engine: &Engine, node: NodeId) -> RefMut<'_, Vec<Tenant>> {
        let gather = || {
            self.patience.spend(engine.cluster[node].occupants.len() / 4);
            Tenant::all_on(&engine.cluster[node], |app| self.members.contains_key(&app))
        };
        RefMut::map(self.tenants.borrow_mut(), |all| all.entry(node).or_insert_with(gather))
    }

    /// How far each of an app's owners is above its due, from the top down.
    pub(super) fn excesses(
        &self,
        engine: &Engine,
        app: MemberId,
        paper: &Paper,
    ) -> SmallVec<u64, 4> {
        let (mut excesses, mut id) = (SmallVec::new(), app);
        while let Donor { parent: Some(parent), excess, .. } = self.members[&id] {
            let is_changed = paper.has_taken_from(id);
            excesses.push(if is_changed { engine.excess(id, &paper.standing(id)) } else { excess });
            id = parent;
        }
        excesses.reverse();
        excesses
    }

    /// False if no job below a donor could be evicted for the claimant of the search under way.
    pub(super) fn might_give(&self, id: MemberId, claimant: &Claimant, paper: &Paper) -> bool {
        let donor = &self.members[&id];
        if let Some((search, answer)) = donor.might_give.get()
            && search == self.searches.get()
        {
            return answer;
        }
        let parent = donor.parent.unwrap_or(ROOT);
        let depth = claimant.depth_below(parent);
        let is_within_reach = match depth {
            Some(depth) => claimant.lineage[depth] != id && claimant.may_take_at(depth),
            None => self.might_give(parent, claimant, paper),
        };
        let answer = is_within_reach && claimant.might_take_from(id, depth, paper);
        donor.might_give.set(Some((self.searches.get(), answer)));
        answer
    }

    fn smallest_job(&self, engine: &Engine, id: MemberId) -> &Resources {
        let donor = &self.members[&id];
        donor.smallest_job.get_or_init(|| {
            let own = engine.allocations.evictable_of(id).map(|(it, _)| &engine.shapes[it].least);
            let below = donor.children.iter().map(|&(_, child)| self.smallest_job(engine, child));
            own.chain(below).cloned().reduce(|a, b| a.zip(&b, u64::min)).unwrap_or_default()
        })
    }

    /// No eviction from a child of `donor` leaves it with more than these weighted shares.
    pub(super) fn most_left(&self, donor: &Donor, engine: &Engine, paper: &Paper) -> [u64; 2] {
        let most = donor.most_left.get().unwrap_or_else(|| {
            let above = donor.children.iter().filter(|(Reverse(excess), _)| *excess > 0);
            above.fold([0; 2], |most, &(_, id)| {
                let left = paper.standing(id).minus(self.smallest_job(engine, id));
                let shares = engine.weighted_shares(id, &left, ResourceSet::default());
                [most[0].max(shares[0]), most[1].max(shares[1])]
            })
        });
        donor.most_left.set(Some(most));
        most
    }

    /// Follows a job that was taken on paper, or put back.
    pub(super) fn follow(&mut self, engine: &Engine, job: JobId, paper: &Paper) {
        if paper.has_taken(job) {
            self.taken.insert(job);
        } else {
            self.taken.remove(&job);
        }
        self.follow_app(engine, engine.allocations.by_job[&job].app, paper);
    }

    /// Follows a change in what an app holds.
    pub(super) fn follow_app(&mut self, engine: &Engine, app: MemberId, paper: &Paper) {
        for id in engine.tree.ancestors(app) {
            let Some(donor @ &mut Donor { parent: Some(parent), .. }) = self.members.get_mut(&id)
            else {
                continue;
            };
            let excess = engine.excess(id, &paper.standing(id));
            let former = std::mem::replace(&mut donor.excess, excess);
            let parent = self.members.get_mut(&parent).expect("a donor's owners are donors");
            let place =
                |children: &[_], excess| children.partition_point(|it| *it < (Reverse(excess), id));
            parent.children.remove(place(&parent.children, former));
            parent.children.insert(place(&parent.children, excess), (Reverse(excess), id));
            parent.most_left.set(None);
        }
    }
}
