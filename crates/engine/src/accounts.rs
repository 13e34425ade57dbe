//! What each credential holds and has waiting, across the share tree, and the limits on that.
//!
//! A job's credentials together are its *badge*. Only accounts that have a limit or keep history
//! follow their badges' changes, so a policy with neither costs next to nothing.

use std::collections::BTreeMap;
use std::ops::Index;

use smallvec::SmallVec;

use crate::engine::Engine;
use crate::history::Meter;
use crate::job::Owner;
use crate::policy::{Credential, Limits, Policy, Queue, Quota, Target, Terms};
use crate::resources::{Amounts, Ceiling, Resources};
use crate::table::{Table, define_id};
use crate::tree::MemberId;

define_id!(pub(crate) AccountId);
define_id!(pub(crate) BadgeId);

/// Shares and weights are added up as multiples of this, so that taking one out again is exact.
const GRAIN: f64 = 1.0 / (1_u64 << 40) as f64;

/// Something that a limit can be set on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AccountName {
    /// Its kind.
    pub credential: Credential,
    /// Its name, or a queue's path.
    pub name: String,
    /// For a user: only their jobs in this queue and below it.
    pub within: Option<String>,
}

impl AccountName {
    pub(crate) fn new(credential: Credential, name: &str) -> Self {
        Self { credential, name: name.to_owned(), within: None }
    }

    /// `queue` finds the settings of one.
    fn terms<'a>(
        &self,
        policy: &'a Policy,
        queue: impl Fn(&str) -> Option<&'a Queue>,
    ) -> Option<&'a Terms> {
        match (&self.within, self.credential) {
            (Some(path), _) => Some(&queue(path)?.each_user.terms),
            (None, Credential::Queue) => Some(&queue(&self.name)?.terms),
            (None, credential) => policy.terms(credential, &self.name),
        }
    }
}

impl Policy {
    /// Those of an owner's accounts that have terms, the most particular first.
    pub(crate) fn terms_for<'a>(
        &'a self,
        owner: &Owner,
    ) -> impl Iterator<Item = (AccountName, &'a Terms)> + use<'a> {
        let has_any = !(self.users.is_empty() && self.tags.is_empty() && owner.queue.is_empty());
        let accounts = if has_any { owner.accounts() } else { Vec::new() };
        let queue = self.queue_among_those_over(&owner.queue);
        accounts.into_iter().filter_map(move |name| name.terms(self, &queue).map(|it| (name, it)))
    }
}

impl Owner {
    /// The accounts that its jobs count in, the most particular first.
    pub(crate) fn accounts(&self) -> Vec<AccountName> {
        let tag = |credential, name: &Option<String>| {
            name.as_ref().map(|it| AccountName::new(credential, it))
        };
        let user = AccountName::new(Credential::User, &self.user);
        let queues = || Queue::lineage(&self.queue);
        let mut names = Vec::from_iter(tag(Credential::Qos, &self.qos));
        names.extend(tag(Credential::Class, &self.class));
        names
            .extend(queues().map(|it| AccountName { within: Some(it.to_owned()), ..user.clone() }));
        names.push(user);
        names.extend(queues().map(|path| AccountName::new(Credential::Queue, path)));
        names.extend(tag(Credential::Group, &self.group));
        names
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Tally {
    /// Running, leaving or pledged.
    pub(crate) jobs: u32,
    pub(crate) allocated: Resources,
    /// The part of that which is on nodes.
    pub(crate) held: Resources,
    /// Waiting or held.
    pub(crate) waiting: u64,
    pub(crate) offered: u64,
}

impl Tally {
    pub(crate) fn add(&mut self, other: &Self) {
        self.jobs += other.jobs;
        self.allocated += &other.allocated;
        self.held += &other.held;
        self.waiting += other.waiting;
        self.offered += other.offered;
    }
}

/// A [`Quota`] in amounts.
#[derive(Clone, Debug, Default)]
pub(crate) struct Bounds {
    pub(crate) max: Ceiling,
    pub(crate) running: Option<u32>,
}

impl Bounds {
    fn is_open(&self) -> bool {
        self.max.is_open() && self.running.is_none()
    }
}

/// Holds a user to an even part of a queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Even {
    pub(crate) queue: AccountId,
    minimum_part: f64,
    weight: f64,
    /// The queue's, as a share.
    guarantee: f64,
}

/// The users of a queue with a minimum part, or one user's part in that. In grains.
#[derive(Clone, Copy, Debug, Default)]
struct Crowd {
    shares: u128,
    /// Of those with jobs on offer.
    contending_shares: u128,
    contending_weights: u128,
}

#[derive(Clone, Debug)]
pub(crate) struct Account {
    pub(crate) name: AccountName,
    badges: u32,
    /// Whether its tally is kept.
    watched: bool,
    pub(crate) tally: Tally,
    pub(crate) hard: Bounds,
    pub(crate) soft: Bounds,
    pub(crate) even: Option<Even>,
    crowd: Crowd,
    pub(crate) priority: Option<f64>,
    pub(crate) target: Option<Target>,
    /// In a group, a class or a quality of service. The tree has the others' history.
    pub(crate) meter: Meter,
    /// As of the last refresh, if it has a target.
    pub(crate) usage: f64,
}

impl Account {
    pub(crate) fn is_tag(&self) -> bool {
        Credential::TAGS.contains(&self.name.credential)
    }

    fn is_limited(&self) -> bool {
        !(self.hard.is_open() && self.soft.is_open() && self.even.is_none())
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Badge {
    /// With no app.
    pub(crate) owner: Owner,
    user: MemberId,
    pub(crate) submissions: u32,
    pub(crate) tally: Tally,
    accounts: Vec<AccountId>,
    watched: SmallVec<AccountId, 2>,
    /// The accounts that limit running jobs.
    pub(crate) limited: SmallVec<AccountId, 2>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Accounts {
    pub(crate) table: Table<AccountId, Account>,
    by_name: BTreeMap<AccountName, AccountId>,
    pub(crate) badges: Table<BadgeId, Badge>,
}

impl Index<AccountId> for Accounts {
    type Output = Account;

    fn index(&self, account: AccountId) -> &Account {
        &self.table[account]
    }
}

impl Index<BadgeId> for Accounts {
    type Output = Badge;

    fn index(&self, badge: BadgeId) -> &Badge {
        &self.badges[badge]
    }
}

impl Accounts {
    pub(crate) fn of(&self, badge: BadgeId) -> impl Iterator<Item = &Account> {
        self[badge].accounts.iter().map(|&account| &self[account])
    }

    pub(crate) fn find(&self, name: &AccountName) -> Option<&Account> {
        self.by_name.get(name).map(|&account| &self[account])
    }

    /// A user's share, and the share at which they stop while a job of `size` waits. The queue
    /// counts as full to its guarantee, or else as just large enough for that job, so that someone
    /// is always under the limit.
    pub(crate) fn even_limit(&self, user: &Account, size: f64) -> Option<(f64, f64)> {
        let Even { queue, minimum_part, weight, guarantee } = user.even?;
        let (crowd, number) = (self[queue].crowd, |grains: u128| grains as f64 * GRAIN);
        let whole = guarantee.max(number(crowd.shares) + size);
        let at_stake = whole - number(crowd.shares - crowd.contending_shares);
        // A job that is held, or yet to be submitted, is asked about as if it were on offer.
        let own = user.crowd;
        let at_stake = at_stake + number(own.shares - own.contending_shares);
        let weights = number(crowd.contending_weights - own.contending_weights) + weight;
        Some((number(own.shares), (at_stake / weights).max(whole * minimum_part) * weight))
    }

    /// Checks the tallies that are kept against their badges'.
    pub(crate) fn audit(&self) {
        for (id, account) in self.table.iter().filter(|(_, it)| it.watched) {
            let mut tally = Tally::default();
            let badges = self.badges.iter().filter(|(_, badge)| badge.accounts.contains(&id));
            badges.for_each(|(_, badge)| tally.add(&badge.tally));
            assert_eq!(account.tally, tally, "{:?}", account.name);
        }
    }
}

impl Engine {
    /// Counts one more submission of this owner, whose user is the member `user`.
    pub(crate) fn acquire_badge(&mut self, user: MemberId, owner: &Owner) -> BadgeId {
        let tags = |it: &'_ Owner| {
            (it.group == owner.group) && (it.class == owner.class) && (it.qos == owner.qos)
        };
        let known =
            self.tree[user].badges.iter().find(|&&it| tags(&self.accounts[it].owner)).copied();
        let id = known.unwrap_or_else(|| {
            let accounts: Vec<_> =
                owner.accounts().into_iter().map(|it| self.open_account(it)).collect();
            accounts.iter().for_each(|&account| self.accounts.table[account].badges += 1);
            let owner = Owner { app: String::new(), ..owner.clone() };
            let (submissions, tally, watched, limited) = Default::default();
            let badge = Badge { owner, user, submissions, tally, accounts, watched, limited };
            let id = self.accounts.badges.insert(badge);
            self.tree[user].badges.push(id);
            self.watch_accounts_of(id);
            self.upkeep.note_new_credentials(&self.policy);
            id
        });
        self.accounts.badges[id].submissions += 1;
        id
    }

    pub(crate) fn open_account(&mut self, name: AccountName) -> AccountId {
        if let Some(&id) = self.accounts.by_name.get(&name) {
            return id;
        }
        let (badges, watched, tally, hard, soft, even, crowd, priority, target, usage) =
            Default::default();
        let meter = Meter { at: self.now, ..Meter::default() };
        let account = Account {
            name: name.clone(),
            badges,
            watched,
            tally,
            hard,
            soft,
            even,
            crowd,
            priority,
            target,
            meter,
            usage,
        };
        let id = self.accounts.table.insert(account);
        self.accounts.by_name.insert(name, id);
        self.configure_account(id);
        id
    }

    pub(crate) fn configure_accounts(&mut self) {
        self.accounts.table.ids().into_iter().for_each(|id| self.configure_account(id));
        self.accounts.badges.ids().into_iter().for_each(|id| self.watch_accounts_of(id));
    }

    /// Leaves its tally empty.
    fn configure_account(&mut self, id: AccountId) {
        let name = self.accounts[id].name.clone();
        let queue = match name.credential {
            Credential::Queue => self.tree.find_queue(&name.name),
            _ => name.within.as_ref().and_then(|path| self.tree.find_queue(path)),
        };
        let settings = queue.and_then(|queue| self.settings_of(queue));
        let terms = match (queue, &name.within) {
            (Some(_), Some(_)) => settings.map(|it| &it.each_user.terms),
            (Some(_), None) => settings.map(|it| &it.terms),
            (None, _) => name.terms(&self.policy, |path| self.policy.queue(path)),
        };
        let bounds = |quota: &Quota| Bounds {
            max: self
                .cluster
                .catalog
                .dense(&self.policy.amounts(&quota.max, &self.resolved.capacity)),
            running: quota.running,
        };
        let (mut hard, soft) =
            terms.map(|it| (bounds(&it.hard), bounds(&it.soft))).unwrap_or_default();
        let (priority, target) = terms.map(|it| (it.priority, it.target)).unwrap_or_default();
        let caps_waiting = terms.is_some_and(|it| it.max_waiting.is_some());

        let mut even = None;
        if let (Some(queue), Some(settings), Some(path)) = (queue, settings, &name.within) {
            let by_factor: Ceiling =
                self.cluster.catalog.dense(&self.most_by_factor(&name, &self.resolved.limits));
            by_factor.iter().for_each(|(resource, most)| hard.max.lower(resource, most));
            let guarantee = self.tree.scale.share_of(&self.tree[queue].guarantee);
            let weight = self.weight_in(queue, &name.name).max(1e-6);
            even = settings.each_user.minimum_part.map(|minimum_part| {
                let queue = self.open_account(AccountName::new(Credential::Queue, path));
                Even { queue, minimum_part, weight, guarantee }
            });
        }
        let account = &mut self.accounts.table[id];
        if account.is_tag() {
            account.meter.advance(self.now, &account.tally.held, self.policy.fading);
        }
        (account.hard, account.soft, account.even) = (hard, soft, even);
        (account.priority, account.target, account.tally, account.crowd) =
            (priority, target, Tally::default(), Crowd::default());
        account.watched = account.is_limited() || account.is_tag() || caps_waiting;
    }

    /// The most that a user may hold of a queue that limits them to a multiple of its guarantee.
    pub(crate) fn most_by_factor(&self, user: &AccountName, limits: &Limits) -> Amounts {
        let most = || {
            let path = user.within.as_ref()?;
            let queue = self.tree.find_queue(path)?;
            let factor =
                self.settings_of(queue)?.each_user.factor? * self.weight_in(queue, &user.name);
            let guarantee = limits.queues.get(path)?.guarantee.iter();
            Some(
                guarantee
                    .map(|(it, &amount)| (it.clone(), (amount as f64 * factor) as u64))
                    .collect(),
            )
        };
        most().unwrap_or_default()
    }

    fn watch_accounts_of(&mut self, id: BadgeId) {
        let Accounts { table, badges, .. } = &mut self.accounts;
        let badge = &mut badges[id];
        badge.watched = badge.accounts.iter().copied().filter(|&it| table[it].watched).collect();
        badge.limited =
            badge.accounts.iter().copied().filter(|&it| table[it].is_limited()).collect();
        let tally = std::mem::take(&mut badge.tally);
        self.update_tally(id, |total| total.add(&tally));
    }

    /// The one way to change what a badge holds or has waiting.
    pub(crate) fn update_tally(&mut self, id: BadgeId, change: impl Fn(&mut Tally)) {
        let Accounts { table, badges, .. } = &mut self.accounts;
        change(&mut badges[id].tally);
        for &id in &badges[id].watched {
            let account = &mut table[id];
            let jobs = account.tally.jobs;
            change(&mut account.tally);
            if account.tally.jobs < jobs {
                self.gates.open_account(id);
            }
            let Some(even) = account.even else { continue };
            let grains = |number: f64| (number / GRAIN) as u128;
            let share = grains(self.tree.scale.share_of(&account.tally.allocated));
            let contends = u128::from(account.tally.offered > 0);
            let own = Crowd {
                shares: share,
                contending_shares: share * contends,
                contending_weights: grains(even.weight) * contends,
            };
            let former = std::mem::replace(&mut account.crowd, own);
            let crowd = &mut table[even.queue].crowd;
            crowd.shares = crowd.shares + own.shares - former.shares;
            crowd.contending_shares =
                crowd.contending_shares + own.contending_shares - former.contending_shares;
            crowd.contending_weights =
                crowd.contending_weights + own.contending_weights - former.contending_weights;
            self.gates.open_account(even.queue);
        }
    }

    /// The same for what is on nodes, which is what history counts.
    pub(crate) fn update_tally_held(&mut self, id: BadgeId, change: impl Fn(&mut Resources)) {
        let Accounts { table, badges, .. } = &mut self.accounts;
        change(&mut badges[id].tally.held);
        for &id in &badges[id].watched {
            let account = &mut table[id];
            if account.is_tag() {
                account.meter.advance(self.now, &account.tally.held, self.policy.fading);
            }
            change(&mut account.tally.held);
        }
    }

    /// Forgets badges that have no jobs, and accounts that have no badges and no history.
    pub(crate) fn prune_accounts(&mut self, has_history: impl Fn(&Account) -> bool) {
        let Accounts { table, by_name, badges } = &mut self.accounts;
        for id in badges.ids() {
            if badges[id].submissions == 0 {
                let badge = badges.remove(id);
                self.tree[badge.user].badges.retain(|it| *it != id);
                badge.accounts.iter().for_each(|&account| table[account].badges -= 1);
            }
        }
        for id in table.ids() {
            if table[id].badges == 0 && !has_history(&table[id]) {
                by_name.remove(&table.remove(id).name);
            }
        }
    }
}
