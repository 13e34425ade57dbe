//! `sshare`, and the listings of `sacctmgr`. An account is a queue, and the policy file defines them.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;

use anyhow::{Result, bail};
use apportion_api::ShareRow;
use apportion_engine::{ANY, Credential, Policy, Principal, Weight};
use apportion_notation::policy::Orders;
use apportion_notation::quantity::show_number;
use apportion_server::identity_of;
use itertools::Itertools;

use super::cluster::{self, account_of, is_account};
use super::columns::{Columns, Field, field};
use super::options::Options;
use super::{CLUSTER, Command, connect};
use crate::table::stdout;
use crate::values::own_name;

pub(super) const SSHARE: Command = Command {
    name: "sshare",
    example: "--all",
    options: &[
        "accounts,A= all,a clusters,M= format,o= noheader,n parsable,p parsable2,P users,u= Users,U json long,l partition,m yaml",
    ],
    runs_program: false,
    usage_status: 1,
    outage: ("sshare: error: Couldn't get shares from controller: ", 255),
    run: sshare,
};
pub(super) const SACCTMGR: Command = Command {
    name: "sacctmgr",
    example: "show associations",
    options: &[
        "associations,s immediate,i noheader,n parsable,p parsable2,P quiet,Q readonly,r json yaml",
    ],
    runs_program: false,
    usage_status: 1,
    outage: ("sacctmgr: error: Problem talking to the database: ", 1),
    run: sacctmgr,
};

/// An account, or a user in one.
#[derive(Clone, Default)]
struct Association {
    queue: String,
    user: String,
    default_queue: String,
    weight: f64,
    /// Its part of its siblings' weights.
    part: f64,
    usage: f64,
    rank: Option<f64>,
}

type Value = fn(&Association) -> String;

const SHARE_FIELDS: &[Field<Value>] = &[
    field(' ', "account", "Account%-20", |it| account_of(&it.queue).to_owned()),
    field(' ', "user", "User%10", |it| it.user.clone()),
    field(' ', "cluster", "Cluster%10", |_| CLUSTER.to_owned()),
    field(' ', "rawshares", "RawShares%10", |it| show_number(it.weight, 3)),
    field(' ', "normshares", "NormShares%11", |it| format!("{:.6}", it.part)),
    // Only a fraction of the cluster's faded capacity is kept, so this is millionths of that.
    field(' ', "rawusage", "RawUsage%11", |it| format!("{:.0}", it.usage * 1e6)),
    field(' ', "normusage", "NormUsage%11", |it| format!("{:.6}", it.usage)),
    field(' ', "effectvusage", "EffectvUsage%13", |it| format!("{:.6}", it.usage)),
    field(' ', "fairshare", "FairShare%10", |it| {
        it.rank.map(|it| format!("{it:.6}")).unwrap_or_default()
    }),
];
const MANAGER_FIELDS: &[Field<Value>] = &[
    field(' ', "account", "Account%10", |it| account_of(&it.queue).to_owned()),
    field(' ', "user", "User%10", |it| it.user.clone()),
    field(' ', "cluster", "Cluster%10", |_| CLUSTER.to_owned()),
    field(' ', "defaultaccount", "Def Acct%10", |it| account_of(&it.default_queue).to_owned()),
    field(' ', "partition", "Partition%10", |_| String::new()),
    field(' ', "share fairshare", "Share%9", |it| show_number(it.weight, 3)),
    field(' ', "parentname", "ParentName%10", |it| {
        account_of(it.queue.rsplit_once('/').unwrap_or_default().0).to_owned()
    }),
    field(' ', "name", "Name%10", |it| it.queue.clone()),
];

/// Each account, followed by those of `users` who may submit to it. With none, by all who are known.
fn associations(policy: &Policy, shares: &[ShareRow], users: &[String]) -> Vec<Association> {
    let members = policy.queues.iter().flat_map(|it| it.members.iter().flatten());
    let named =
        members.filter_map(|it| if let Principal::User(user) = it { Some(&**user) } else { None });
    let active = shares.iter().filter(|it| it.kind == "user").map(apportion_front::shares::name);
    let known = named
        .chain(active)
        .chain(policy.users.keys().map(String::as_str))
        .filter(|&it| it != ANY)
        .map(str::to_owned);
    let users: BTreeSet<_> =
        if users.is_empty() { known.collect() } else { users.iter().cloned().collect() };
    let users = users
        .into_iter()
        .map(identity_of)
        .map(|it| (policy.route(None, "default", &it, false).ok(), it))
        .collect_vec();
    let shares: HashMap<_, _> = shares.iter().map(|it| ((&*it.kind, &*it.path), it)).collect();
    let usage = |kind: &str, path: &str| shares.get(&(kind, path)).map_or(0.0, |it| it.usage);
    let queues = policy
        .queues
        .iter()
        .map(|it| (&*it.path, if let Weight::Fixed(weight) = it.weight { weight } else { 1.0 }));
    let overrides = policy.placement.iter().any(|it| it.overrides);
    let mut all = Vec::new();
    for (queue, weight) in [("", 1.0)].into_iter().chain(queues.sorted_by_key(|it| it.0)) {
        let own = Association { queue: queue.to_owned(), weight, ..Association::default() };
        all.push(Association { usage: usage("queue", queue), ..own });
        let access = policy.access(queue);
        // Routing takes a pass over the policy, and only a rule that overrides can send them elsewhere.
        let may_enter = |identity| {
            let route = || policy.route(Some(queue), "default", identity, false);
            access.admits(identity) && (!overrides || route().is_ok_and(|it| it == queue))
        };
        for (usual, identity) in &users {
            if usual.as_deref() == Some(queue) || (!queue.is_empty() && may_enter(identity)) {
                let (user, default_queue) =
                    (identity.user.clone(), usual.clone().unwrap_or_default());
                let usage = usage("user", format!("{queue}/{user}").trim_start_matches('/'));
                let weight = policy.user(&user).cloned().unwrap_or_default().weight;
                all.push(Association {
                    queue: queue.to_owned(),
                    user,
                    default_queue,
                    weight,
                    usage,
                    ..Association::default()
                });
            }
        }
    }
    all
}

fn print(columns: &Columns<Value>, rows: impl Iterator<Item = Association>) -> Result<u8> {
    let mut out = stdout();
    columns.write_headings(&mut out)?;
    rows.into_iter().try_for_each(|row| {
        columns.write(&mut out, columns.all.iter().map(|it| (it.field.value)(&row)))
    })?;
    Ok(out.flush().map(|()| 0)?)
}

fn sshare(options: &Options, orders: Orders) -> Result<u8> {
    let format = Some(options.list("format")).filter(|it| !it.is_empty());
    let usual =
        "account,user,rawshares,normshares,rawusage,effectvusage,fairshare".split(',').collect();
    let columns = Columns::of_accounts(options, &format.unwrap_or(usual), SHARE_FIELDS)?;
    let mut users = options.list("users").into_iter().map(str::to_owned).collect_vec();
    users.extend((users.is_empty() & !options.has("all")).then(own_name));
    let (accounts, only_users) = (options.list("accounts"), options.has("Users"));
    options.finish("json yaml")?;
    let mut connection = connect()?;
    let (policy, shares, ranks) =
        (cluster::policy(&mut connection, orders)?, connection.shares()?, connection.usage()?);
    let parent = |it: &Association| {
        if it.user.is_empty() { it.queue.rsplit_once('/').unwrap_or_default().0 } else { &it.queue }
            .to_owned()
    };
    let is_root = |it: &Association| it.queue.is_empty() && it.user.is_empty();
    let asked = associations(&policy, &shares, &users);
    let others = if users.is_empty() { Vec::new() } else { associations(&policy, &shares, &[]) };
    let ranks: HashMap<_, _> = ranks.iter().map(|row| (&*row.who, row.tree_rank)).collect();
    let everyone =
        asked.iter().chain(&others).filter(|it| !is_root(it)).unique_by(|it| (&it.queue, &it.user));
    let totals = everyone.map(|it| (parent(it), it.weight)).into_grouping_map().sum();
    let rows = asked.into_iter().map(|it| {
        let path = format!("{}/{}", it.queue, it.user);
        let rank = ranks.get(path.trim_start_matches('/')).copied().flatten();
        let part = if is_root(&it) {
            1.0
        } else {
            it.weight / totals[&parent(&it)].max(f64::MIN_POSITIVE)
        };
        Association { part, rank: (!it.user.is_empty()).then(|| rank.unwrap_or(1.0)), ..it }
    });
    let is_chosen = |it: &Association| {
        (accounts.is_empty() || accounts.iter().any(|name| is_account(&it.queue, name)))
            && !(only_users && it.user.is_empty())
    };
    print(&columns, rows.filter(is_chosen))
}

fn sacctmgr(options: &Options, orders: Orders) -> Result<u8> {
    let words = options.operands.iter().map(|it| it.to_string_lossy().into_owned()).collect_vec();
    let (entity, conditions) = match &words[..] {
        [verb, entity, conditions @ ..] if ["list", "show"].contains(&&*verb.to_lowercase()) => {
            (entity.to_lowercase(), conditions)
        }
        _ => bail!(
            "Apportion's sacctmgr only lists; accounts are the queues of the policy file, which `apportion policy` changes"
        ),
    };
    let entities = ["users", "accounts", "associations", "qos", "clusters"];
    let Some(entity) = entities.into_iter().find(|it| entity.len() > 2 && it.starts_with(&entity))
    else {
        bail!("Apportion's sacctmgr lists only {}", entities.join(", "));
    };
    let (mut format, mut users, mut accounts) = (Vec::new(), Vec::new(), Vec::new());
    let mut with_associations = options.has("associations") || entity == "associations";
    for condition in conditions {
        let (key, values) = condition.split_once('=').unwrap_or(("name", condition));
        match (key.to_lowercase().trim_end_matches('s'), &*values.to_lowercase()) {
            ("name", "where" | "tree") | ("cluster", CLUSTER) => {}
            ("name", "withassoc") => with_associations = true,
            ("format", _) => format.extend(values.split(',')),
            ("user", _) => users.extend(values.split(',').map(str::to_owned)),
            ("name", _) if entity == "users" => users.extend(values.split(',').map(str::to_owned)),
            ("account" | "name", _) => accounts.extend(values.split(',')),
            _ => bail!("Unknown condition: {condition}"),
        }
    }
    let usual = match entity {
        _ if with_associations => "cluster,account,user,partition,share",
        "users" => "user,defaultaccount",
        "accounts" => "account,parentname",
        "qos" => "name",
        _ => "cluster",
    };
    let columns = Columns::of_accounts(
        options,
        &if format.is_empty() { usual.split(',').collect() } else { format },
        MANAGER_FIELDS,
    )?;
    options.accept(&["immediate", "quiet", "readonly"]);
    options.finish("json yaml")?;
    let mut connection = connect()?;
    let policy = cluster::policy(&mut connection, orders)?;
    let mut rows = associations(&policy, &connection.shares()?, &users);
    match entity {
        "qos" => {
            let names = policy.tags.keys().filter(|it| it.0 == Credential::Qos).map(|it| &*it.1);
            rows = ["normal"]
                .into_iter()
                .chain(names)
                .unique()
                .map(|it| Association { queue: it.to_owned(), ..Association::default() })
                .collect();
        }
        "clusters" => rows.truncate(1),
        "users" if !with_associations => {
            rows = rows
                .into_iter()
                .filter(|it| !it.user.is_empty())
                .unique_by(|it| it.user.clone())
                .collect()
        }
        "accounts" if !with_associations => rows.retain(|it| it.user.is_empty()),
        _ => rows.retain(|it| !it.user.is_empty() || (entity != "users" && users.is_empty())),
    }
    print(
        &columns,
        rows.into_iter().filter(|it| {
            accounts.is_empty() || accounts.iter().any(|name| is_account(&it.queue, name))
        }),
    )
}
