//! Accounts as queues, and the shares and limits of their users.

use std::collections::HashMap;

use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;

use super::dump::{Associations, ROOT, Record};
use super::limits::{self, Holder};
use crate::draft::{Draft, Origin, Rule, Section};
use crate::setting::Setting;
use crate::source::Result;
use crate::value::{number, quoted, within};

/// The greatest weight that a policy takes.
const VAST: f64 = 1e9;

/// The queue of each account, which is empty for the root.
pub(super) type Paths<'a> = HashMap<&'a str, String>;

fn shares(record: &Record) -> Option<&Setting> {
    record.settings.any("Fairshare Shares Share")
}

fn inherits(shares: &Setting) -> bool {
    shares.is("parent 2147483647")
}

pub(super) fn write<'a>(
    associations: &'a Associations,
    is_enforced: bool,
    draft: &mut Draft,
) -> Result<Paths<'a>> {
    associations.cluster.get("Fairshare").inspect(|it| draft.ledger.implied(it));
    limits::write(
        &Section::every_user(),
        Holder::Cluster,
        &associations.cluster,
        is_enforced,
        draft,
    )?;
    let mut paths = Paths::from([(ROOT, String::new())]);
    let mut members = IndexMap::<String, IndexSet<&str>>::new();
    for (name, account) in &associations.accounts {
        let mut path = paths[&*account.parent].clone();
        if let Some(shares) = shares(account).filter(|it| inherits(it)) {
            draft
                .ledger
                .approximated(shares, "the account has no queue: what is in it joins its parent");
            limits::stated(&account.settings)
                .for_each(|it| draft.ledger.dropped(it, "the account has no queue"));
        } else {
            path = within(&path, name);
            let queue = draft.add_queue(&path, &account.name)?;
            draft.copy(&queue, "weight", shares(account))?;
            draft.copy(&queue, "priority", account.settings.get("Priority"))?;
            limits::write(&queue, Holder::Account, &account.settings, is_enforced, draft)?;
            let above = associations.lineage(&account.parent).map(|it| &it.settings);
            limits::note_overrides(&account.settings, above.chain([&associations.cluster]), draft);
            members.insert(path.clone(), IndexSet::new());
        }
        paths.insert(name, path);
    }
    for (account, name) in associations.users.keys() {
        members.entry(paths[&**account].clone()).or_default().insert(name);
    }
    for (path, users) in members.into_iter().filter(|(path, _)| !path.is_empty()) {
        draft.set(
            &Section::queue(&path),
            "members",
            Vec::from_iter(users),
            "the account's users",
        )?;
    }
    write_users(associations, &paths, is_enforced, draft)?;
    Ok(paths)
}

fn write_users(
    associations: &Associations,
    paths: &Paths,
    is_enforced: bool,
    draft: &mut Draft,
) -> Result<()> {
    let counts = associations.users.keys().map(|(_, name)| name).counts();
    let (mut admins, mut levels) = (IndexSet::new(), Vec::new());
    for ((account, name), user) in &associations.users {
        let (path, own, is_alone) =
            (&paths[&**account], Section::named("user", name), counts[name] == 1);
        let weight = match shares(user) {
            Some(shares) if inherits(shares) => {
                draft
                    .ledger
                    .approximated(shares, "a vast weight puts the user first in the account");
                VAST
            }
            shares => shares.map_or(Ok(1.0), Setting::number)?,
        };
        let origin = Origin::or(shares(user), "Slurm's default");
        match path.as_str() {
            "" => draft.set(&own, "weight", number(weight), origin)?,
            path => draft.set(
                &Section::queue(path),
                &format!("user_weights.{}", quoted(name)),
                number(weight),
                origin,
            )?,
        }
        if is_alone {
            limits::write(&own, Holder::User, &user.settings, is_enforced, draft)?;
            limits::note_overrides(
                &user.settings,
                associations.lineage(account).map(|it| &it.settings),
                draft,
            );
        } else {
            let reason = "the user has several accounts, and a user's own limit would hold in all";
            limits::stated(&user.settings).for_each(|it| draft.ledger.dropped(it, reason));
        }
        if let Some(priority) = user.settings.get("Priority") {
            draft.ledger.dropped(priority, "of associations, only accounts have a priority");
        }
        // With one account, the user's jobs go to the queue that names them.
        match user.settings.get("DefaultAccount") {
            Some(usual) if is_alone || usual.text() != account => draft.ledger.implied(usual),
            Some(usual) if path.is_empty() => {
                draft.ledger.dropped(usual, "jobs go to the first queue that names their user")
            }
            Some(usual) => draft.add_rule(
                Rule { who: Some(name.clone()), queue: Some(path.clone()), ..Rule::default() },
                usual,
            )?,
            None => {}
        }
        match user.settings.get("AdminLevel") {
            Some(level) if level.is("Admin*") => {
                admins.insert(name.as_str());
                levels.push(level);
            }
            Some(level) if level.is("None") => draft.ledger.implied(level),
            Some(level) => draft.ledger.dropped(
                level,
                "there is one rank of administrator; queues can have their own `admins`",
            ),
            None => {}
        }
    }
    levels.iter().for_each(|level| draft.ledger.carried(level.id));
    levels
        .first()
        .map_or(Ok(()), |&first| draft.set(&Section::Top, "admins", Vec::from_iter(admins), first))
}
