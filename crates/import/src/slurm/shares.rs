//! What `sshare` prints: past usage, and the tree for a site that has no dump.

use std::collections::HashMap;

use super::accounts::Paths;
use super::dump::{Associations, ROOT};
use crate::columns::{Columns, Row};
use crate::draft::Draft;
use crate::ledger::Ledger;
use crate::setting::Setting;
use crate::source::{Result, Source};
use crate::value::fits;

pub(crate) fn is_heading(line: &str) -> bool {
    let has = |headings| line.split(['|', ' ']).any(|word| fits(headings, word));
    has("Account") && has("RawUsage RawShares")
}

pub(super) fn read(
    source: &Source,
    associations: &mut Associations,
    ledger: &mut Ledger,
) -> Result<()> {
    let columns = Columns::read(source, is_heading, 1)?;
    if ["Account", "User", "RawUsage"].iter().any(|it| columns.find(it).is_none()) {
        return Err(columns
            .place
            .error("Account, User and RawUsage are needed: use `sshare -a -P`"));
    }
    // The accounts above the present row, each with its indent.
    let mut above: Vec<(usize, String)> = Vec::new();
    for row in &columns.rows {
        let account = name(&columns, row, "Account", ledger)?;
        let account = account.ok_or_else(|| row.place.error("this row has no account"))?;
        let user = name(&columns, row, "User", ledger)?;
        let owner = user.as_ref().unwrap_or(&account).text();
        let shares = columns.setting(row, owner, "RawShares", ledger)?;
        let usage = columns.setting(row, owner, "RawUsage", ledger)?;
        let usage = usage.ok_or_else(|| row.place.error("this row has no RawUsage"))?;
        let raw_usage = usage.number()?;
        ledger.carried(usage.id);
        shares.iter().for_each(|it| ledger.implied(it));
        above.retain(|(indent, _)| *indent < row.indent);
        if account.text() != ROOT {
            associations.account(&account, above.last().map_or(ROOT, |it| &it.1))?;
        }
        let record = match &user {
            Some(user) => associations.user(user, account.text()),
            None => {
                above.push((row.indent, account.text().to_owned()));
                let Some(record) = associations.accounts.get_mut(account.text()) else { continue };
                record
            }
        };
        record.raw_usage += raw_usage;
        match (record.settings.get("Fairshare"), shares) {
            (None, Some(shares)) => record.settings.insert("Fairshare", shares, ledger),
            (Some(dumped), Some(shares)) if !shares.is("parent") => {
                ledger.replaced(&shares, dumped)
            }
            _ => {}
        }
    }
    Ok(())
}

fn name(
    columns: &Columns,
    row: &Row,
    heading: &str,
    ledger: &mut Ledger,
) -> Result<Option<Setting>> {
    let Some(name) = columns.setting(row, "sshare", heading, ledger)? else { return Ok(None) };
    if name.check_name(name.text())?.ends_with('+') {
        return Err(name.error(format!("`{}` is cut short: use `sshare -a -P`", name.text())));
    }
    ledger.implied(&name);
    Ok(Some(name))
}

/// `memory` is the raw usage of one CPU that is always held.
pub(super) fn write(associations: &Associations, paths: &Paths, memory: f64, draft: &mut Draft) {
    let mut listed = HashMap::<&str, f64>::new();
    for record in associations.accounts.values().chain(associations.users.values()) {
        *listed.entry(&record.parent).or_default() += record.raw_usage;
    }
    // An account keeps the usage of users who have left it, or whom the listing leaves out.
    let mut unlisted = Vec::new();
    for (name, account) in &associations.accounts {
        let rest = account.raw_usage - listed.get(&**name).unwrap_or(&0.0);
        if rest > account.raw_usage * 1e-4 && !paths[&**name].is_empty() {
            unlisted.push((&paths[&**name], rest));
        }
    }
    // Setting a queue scales what is below it, so parents go first.
    unlisted.sort_by_key(|(path, _)| path.len());
    unlisted.into_iter().for_each(|(path, rest)| draft.usage.add("queue", path, rest / memory));
    for ((account, name), user) in &associations.users {
        draft.usage.add_user(&paths[&**account], name, user.raw_usage / memory);
    }
}
