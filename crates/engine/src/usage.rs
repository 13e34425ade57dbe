//! Everyone's history: reading it, changing it by hand, and keeping it across a restart.

use std::collections::BTreeMap;

use crate::accounts::{Account, AccountName};
use crate::arrears::Lag;
use crate::engine::Engine;
use crate::history::{Fading, Meter};
use crate::policy::{Credential, Factor, Identity, UsageBase};
use crate::resources::{Fluid, ResourceId, Resources};
use crate::time::Time;
use crate::tree::{LEAST_REAL_PRIORITY, MemberId, ROOT, Role, Step, queue_steps};

/// Usage below this is forgotten.
const NEGLIGIBLE: f64 = 1e-9;

/// What usage is measured against.
#[derive(Clone, Debug, Default)]
pub(crate) struct Records {
    capacity: Meter,
    /// Of a level of one, and so the part of a full history that lies since records began.
    coverage: Meter,
}

fn one() -> Resources {
    [(ResourceId::CPU, 1)].into_iter().collect()
}

impl Records {
    pub(crate) fn new(now: Time) -> Self {
        let meter = Meter { at: now, ..Meter::default() };
        Self { capacity: meter.clone(), coverage: meter }
    }

    pub(crate) fn advance(&mut self, now: Time, capacity: &Resources, fading: Fading) {
        self.capacity.advance(now, capacity, fading);
        self.coverage.advance(now, &one(), fading);
    }
}

/// Whose usage.
#[derive(Clone, Debug)]
pub enum Subject {
    /// Every user's.
    Everyone,
    /// A user's: in one queue, or else in each in which they have any, or else where their jobs go.
    User(Identity, Option<String>),
    /// A queue's, a group's, a class's or a quality of service's.
    Other(Credential, String),
}

/// An amount of usage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Level {
    /// A part of the cluster's capacity, from 0 to 1.
    Fraction(f64),
    /// CPUs, or units of billing: a real priority.
    Units(f64),
}

/// What to do to someone's usage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UsageChange {
    /// Replace it.
    Set(Level),
    /// Add to it, or with a negative level take from it.
    Add(Level),
    /// Multiply it.
    Scale(f64),
}

/// One meter, by resource: the average under a half-life, or each window's total, newest first.
pub type History = Vec<BTreeMap<String, f64>>;

/// All history, as it stood at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UsageSnapshot {
    /// The moment.
    pub at: Time,
    /// How it was fading.
    pub fading: Fading,
    /// The cluster's capacity.
    pub capacity: History,
    /// How much of a full history is on record.
    pub coverage: History,
    /// What the members of the tree held, by their paths from the root.
    pub members: Vec<(Vec<Step>, History)>,
    /// What groups, classes and qualities of service held.
    pub tags: Vec<(Credential, String, History)>,
    /// When the work that evictions have lost will have been earned back.
    pub budget_repaid: Time,
    /// Of the users who have jobs waiting, by their paths.
    pub lags: Vec<(Vec<Step>, Lag)>,
}

impl Engine {
    fn reading(&self, meter: &Meter, level: &Resources) -> Fluid {
        meter.reading(self.now, level, self.policy.fading)
    }

    pub(crate) fn reading_of(&self, id: MemberId) -> Fluid {
        self.reading(&self.tree[id].meter, &self.tree[id].held)
    }

    pub(crate) fn reading_of_tag(&self, account: &Account) -> Fluid {
        self.reading(&account.meter, &account.tally.held)
    }

    /// Faded capacity, as if the cluster had been this size since long before records began.
    /// Against this, a minute's use of a new cluster is next to nothing.
    pub(crate) fn full_history(&self) -> Fluid {
        let unrecorded = 1.0 - self.reading(&self.records.coverage, &one()).get(ResourceId::CPU);
        let mut base = self.cluster.capacity.fluid().scaled(unrecorded.max(0.0));
        base += &self.recorded_history();
        base
    }

    /// What usage is a fraction of, since records began.
    pub(crate) fn recorded_history(&self) -> Fluid {
        match self.policy.usage_base {
            UsageBase::Capacity => self.reading(&self.records.capacity, &self.cluster.capacity),
            UsageBase::Delivered => self.reading_of(ROOT),
        }
    }

    /// A user's faded holdings in CPUs or units of billing.
    pub(crate) fn real_priority(&self, used: &Fluid) -> f64 {
        (self.tree.scale.share(|it| used.get(it)) * self.tree.scale.units).max(LEAST_REAL_PRIORITY)
    }

    pub(crate) fn read_active_usage(&mut self) {
        let (base, mut unread) = (self.full_history(), vec![ROOT]);
        while let Some(id) = unread.pop() {
            self.read_usage_of(id, &base);
            unread.extend(&self.tree[id].active);
        }
    }

    pub(crate) fn read_usage_of(&mut self, id: MemberId, full_history: &Fluid) {
        let used = self.reading_of(id);
        self.tree[id].usage = self.tree.scale.share_within(&used, full_history);
        if self.tree[id].role == Role::User {
            self.tree[id].real_priority = self.real_priority(&used);
        }
    }

    /// Brings up to date all that the orders see of history, and forgets whoever has none.
    pub(crate) fn read_usage(&mut self) {
        let base = self.full_history();
        self.tree.members.ids().into_iter().for_each(|id| self.read_usage_of(id, &base));
        let (now, fading, scale) = (self.now, self.policy.fading, self.tree.scale.clone());
        self.prune_accounts(|it| {
            scale.share_within(&it.meter.reading(now, &Resources::default(), fading), &base)
                >= NEGLIGIBLE
                && it.is_tag()
        });
        self.tree.prune(ROOT, NEGLIGIBLE);
        if self.policy.priority.uses(|factor| matches!(factor, Factor::Shortfall(_))) {
            let usages = self.usage_by_credential();
            for account in self.accounts.table.values_mut() {
                account.usage = usages.get(&account.name).copied().unwrap_or(0.0);
            }
        }
        if self.policy.priority.uses(|factor| factor == Factor::TreeRank) {
            let ranks = self.tree.fair_tree_ranks(&|id| self.tree[id].usage);
            ranks.into_iter().for_each(|(user, rank)| self.tree[user].tree_rank = rank);
        }
    }

    /// The usage that is reported, and that targets are compared with.
    pub(crate) fn usage_by_credential(&self) -> BTreeMap<AccountName, f64> {
        let mut used = BTreeMap::<AccountName, Fluid>::new();
        for (id, member) in self.tree.members.iter().filter(|&(id, _)| id != ROOT) {
            let name = match member.role {
                Role::Queue => AccountName::new(Credential::Queue, &member.queue),
                Role::User => AccountName::new(Credential::User, &member.name),
                Role::App => continue,
            };
            *used.entry(name).or_default() += &self.reading_of(id);
        }
        let tags = self.accounts.table.iter().filter(|(_, account)| account.is_tag());
        used.extend(tags.map(|(_, account)| (account.name.clone(), self.reading_of_tag(account))));
        let base = self.recorded_history();
        used.into_iter()
            .map(|(name, used)| (name, self.tree.scale.share_within(&used, &base).min(1.0)))
            .collect()
    }

    /// Brings every meter up to date, and shows it to `change`.
    fn for_each_meter(&mut self, fading: Fading, mut change: impl FnMut(&mut Meter)) {
        let members = self.tree.members.values_mut().map(|it| (&mut it.meter, &it.held));
        let tags = self.accounts.table.values_mut().filter(|account| account.is_tag());
        for (meter, level) in members.chain(tags.map(|it| (&mut it.meter, &it.tally.held))) {
            meter.advance(self.now, level, fading);
            change(meter);
        }
    }

    pub(crate) fn convert_history(&mut self, from: Fading, to: Fading) {
        self.for_each_meter(from, |meter| meter.convert(from, to));
        self.records.capacity.convert(from, to);
        self.records.coverage.convert(from, to);
    }

    /// Changes someone's history, which then fades as any other does.
    pub fn change_usage(&mut self, now: Time, subject: &Subject, change: UsageChange) {
        self.advance(now);
        self.settle();
        self.upkeep.refresh_usage_now();
        self.for_each_meter(self.policy.fading, |_| {});
        if !matches!(change, UsageChange::Scale(_)) {
            self.complete_records();
        }
        let users = || self.tree.members.iter().filter(|(_, it)| it.role == Role::User);
        let members: Vec<_> = match (subject, change) {
            (Subject::Everyone, UsageChange::Scale(factor)) => {
                return self.for_each_meter(self.policy.fading, |meter| meter.scale(factor));
            }
            (Subject::Everyone, _) => {
                users().filter(|(_, it)| !it.nice).map(|(id, _)| id).collect()
            }
            (Subject::User(identity, queue), _) => {
                let theirs = users().filter(|(_, it)| it.name == identity.user && queue.is_none());
                let theirs: Vec<_> = theirs.map(|(id, _)| id).collect();
                let usual = || self.policy.route(None, "", identity, false).unwrap_or_default();
                let queue = queue.clone().unwrap_or_else(usual);
                let steps = queue_steps(&queue).chain([(Role::User, identity.user.clone())]);
                if theirs.is_empty() { vec![self.enter(steps)] } else { theirs }
            }
            (Subject::Other(Credential::Queue, path), _) => vec![self.enter(queue_steps(path))],
            (Subject::Other(credential, name), _) => {
                let id = self.open_account(AccountName::new(*credential, name));
                self.accounts.table[id].meter = self.changed(&self.accounts[id].meter, change).0;
                return;
            }
        };
        members.into_iter().for_each(|id| self.change_usage_of(id, change));
    }

    /// A stated past has no meaning against a record of minutes, so the time before records began
    /// becomes time in which the cluster stood idle.
    fn complete_records(&mut self) {
        let whole = Meter::steady(self.now, &one().fluid(), self.policy.fading);
        let mut missing = whole.clone();
        missing.combine(&self.records.coverage, |all, known| {
            all.zip(known, |all, known| (all - known).max(0.0))
        });
        let capacity = self.cluster.capacity.fluid();
        self.records.capacity.combine(&missing, |known, missing| {
            known.zip(&capacity.scaled(missing.get(ResourceId::CPU)), |known, added| known + added)
        });
        self.records.coverage = whole;
    }

    /// The meter after the change, and how many times larger it is.
    fn changed(&self, meter: &Meter, change: UsageChange) -> (Meter, f64) {
        let scale = &self.tree.scale;
        let fraction_and_base = |level| match level {
            Level::Fraction(fraction) => {
                (fraction, self.reading(&self.records.capacity, &self.cluster.capacity))
            }
            Level::Units(units) => {
                (units / scale.units.max(f64::MIN_POSITIVE), scale.capacity.clone())
            }
        };
        let mut meter = Meter { at: self.now, ..meter.clone() };
        let level = match change {
            UsageChange::Set(level) | UsageChange::Add(level) => level,
            UsageChange::Scale(factor) => {
                meter.scale(factor);
                return (meter, factor);
            }
        };
        let (fraction, base) = fraction_and_base(level);
        let before = scale.share_within(&self.reading(&meter, &Resources::default()), &base);
        let after =
            if change == UsageChange::Add(level) { (before + fraction).max(0.0) } else { fraction };
        let factor = if before > 0.0 { after / before } else { 0.0 };
        (Meter::steady(self.now, &base.scaled(after), self.policy.fading), factor)
    }

    /// Those above a member change by as much, and those below it in proportion.
    fn change_usage_of(&mut self, id: MemberId, change: UsageChange) {
        let (meter, factor) = self.changed(&self.tree[id].meter, change);
        let mut difference = meter.clone();
        let former = std::mem::replace(&mut self.tree[id].meter, meter);
        difference.combine(&former, |new, old| new.zip(old, |new, old| new - old));
        for above in self.tree.ancestors(id).skip(1).collect::<Vec<_>>() {
            let meter = &mut self.tree[above].meter;
            meter.at = self.now;
            meter.combine(&difference, |own, added| {
                own.zip(added, |own, added| (own + added).max(0.0))
            });
        }
        let mut below: Vec<_> = self.tree[id].children.values().copied().collect();
        while let Some(id) = below.pop() {
            self.tree[id].meter.scale(factor);
            below.extend(self.tree[id].children.values());
        }
    }

    /// History, for [`Self::restore_usage`].
    pub fn usage_snapshot(&mut self, now: Time) -> UsageSnapshot {
        self.advance(now);
        let (catalog, fading) = (&self.cluster.catalog, self.policy.fading);
        let history = |meter: &Meter, level: &Resources| {
            let mut meter = meter.clone();
            meter.advance(self.now, level, fading);
            let parts = || [&meter.latest].into_iter().chain(&meter.earlier);
            parts()
                .any(|it| !it.is_zero())
                .then(|| parts().map(|it| catalog.named(it)).collect::<History>())
        };
        let members = self.tree.members.iter().filter_map(|(id, member)| {
            let history = history(&member.meter, &member.held)?;
            Some((self.path_of(id), history))
        });
        let tags =
            self.accounts.table.iter().filter(|(_, it)| it.is_tag()).filter_map(|(_, it)| {
                Some((
                    it.name.credential,
                    it.name.name.clone(),
                    history(&it.meter, &it.tally.held)?,
                ))
            });
        UsageSnapshot {
            at: self.now,
            fading,
            capacity: history(&self.records.capacity, &self.cluster.capacity).unwrap_or_default(),
            coverage: history(&self.records.coverage, &one()).unwrap_or_default(),
            members: members.collect(),
            tags: tags.collect(),
            budget_repaid: self.upkeep.budget.repaid,
            lags: self.lags(),
        }
    }

    pub(crate) fn path_of(&self, member: MemberId) -> Vec<Step> {
        let step = |&it: &MemberId| (self.tree[it].role, self.tree[it].name.clone());
        self.tree.lineage(member).iter().map(step).collect()
    }

    /// Takes up history in an engine that was made at the snapshot's moment, and has its nodes.
    pub fn restore_usage(&mut self, snapshot: &UsageSnapshot) {
        self.settle();
        let (catalog, at, fading) = (self.cluster.catalog.clone(), self.now, self.policy.fading);
        let meter = |history: &History| {
            let mut parts = history.iter().map(|named| catalog.dense(named));
            let mut meter =
                Meter { latest: parts.next().unwrap_or_default(), earlier: parts.collect(), at };
            meter.convert(snapshot.fading, fading);
            meter
        };
        self.records =
            Records { capacity: meter(&snapshot.capacity), coverage: meter(&snapshot.coverage) };
        self.upkeep.budget.repaid = snapshot.budget_repaid;
        for (path, history) in &snapshot.members {
            let member = self.enter(path.iter().cloned());
            self.tree[member].meter = meter(history);
        }
        for (credential, name, history) in &snapshot.tags {
            let account = self.open_account(AccountName::new(*credential, name));
            self.accounts.table[account].meter = meter(history);
        }
    }
}
