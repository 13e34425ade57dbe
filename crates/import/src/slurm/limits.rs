//! The limits of associations and of qualities of service.

use toml::Value;

use super::units::{seconds, tracked};
use crate::draft::{Draft, Section};
use crate::setting::{Setting, Settings};
use crate::source::Result;
use crate::value::{amount, duration, fits, number, table};

/// How a limit is written.
#[derive(Clone, Copy)]
enum Form {
    Count,
    Time,
    Resources,
    /// A number of this resource.
    Only(&'static str),
}

/// What it bounds.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Total,
    EachUser,
    EachJob,
}

const LIMITS: [(&str, &str, Scope, Form); 10] = [
    ("GrpTRES", "max", Scope::Total, Form::Resources),
    ("GrpCPUs", "max", Scope::Total, Form::Only("cpu")),
    ("GrpMemory GrpMem", "max", Scope::Total, Form::Only("memory")),
    ("GrpJobs", "max_running", Scope::Total, Form::Count),
    ("GrpSubmitJobs GrpSubmit", "max_waiting", Scope::Total, Form::Count),
    ("MaxJobs", "max_running", Scope::EachUser, Form::Count),
    ("MaxSubmitJobs MaxSubmit", "max_waiting", Scope::EachUser, Form::Count),
    ("MaxTRESPerJob MaxTRES", "max_job", Scope::EachJob, Form::Resources),
    ("MaxCPUsPerJob MaxCPUs", "max_job", Scope::EachJob, Form::Only("cpu")),
    ("MaxWallDurationPerJob MaxWallDuration MaxWall", "max_time", Scope::EachJob, Form::Time),
];

/// Whose limits they are.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Holder {
    Cluster,
    Account,
    User,
    Quality,
}

pub(super) fn stated(settings: &Settings) -> impl Iterator<Item = &Setting> {
    settings.iter().filter(|(key, _)| fits("Grp* Max*", key)).map(|(_, setting)| setting)
}

pub(super) fn write(
    section: &Section,
    holder: Holder,
    settings: &Settings,
    is_enforced: bool,
    draft: &mut Draft,
) -> Result<()> {
    if !is_enforced {
        let reason = "Slurm does not enforce it, since AccountingStorageEnforce lacks `limits`";
        stated(settings).for_each(|limit| draft.ledger.dropped(limit, reason));
        return Ok(());
    }
    for (keys, ours, scope, form) in LIMITS {
        let Some(limit) = settings.any(keys) else { continue };
        let key = match (holder, scope) {
            (Holder::Cluster, Scope::Total) => continue,
            (Holder::Quality, Scope::EachUser) => {
                draft.ledger.dropped(limit, "only a queue has limits for each of its users");
                continue;
            }
            (Holder::Account, Scope::EachUser) => format!("each_user.{ours}"),
            _ => ours.to_owned(),
        };
        draft.ledger.implied(limit);
        let Some(mut value) = read(limit, form, draft)? else { continue };
        if ours == "max_waiting" {
            draft
                .ledger
                .approximated(limit, "running jobs are not counted, and at least one may wait");
            value = value.as_integer().map_or(value.clone(), |most| most.max(1).into());
        }
        if holder == Holder::Cluster && scope == Scope::EachUser {
            draft.ledger.approximated(limit, "it counts a user's jobs in all accounts together");
        }
        // A user's GrpJobs and MaxJobs come to one key.
        match (draft.get(section, &key).and_then(Value::as_integer), value.as_integer()) {
            (Some(earlier), Some(later)) if earlier < later => {}
            _ => draft.set(section, &key, value, limit)?,
        }
    }
    Ok(())
}

/// Notes the limits that in Slurm replace one of these, which here hold as well.
pub(super) fn note_overrides<'a>(
    own: &Settings,
    above: impl Iterator<Item = &'a Settings>,
    draft: &mut Draft,
) {
    for outer in above {
        let both = LIMITS.iter().filter(|it| it.2 != Scope::Total && outer.any(it.0).is_some());
        for limit in both.filter_map(|it| own.any(it.0)) {
            draft.ledger.dropped(
                limit,
                "it does not replace the like limit above it, so the tighter holds",
            );
        }
    }
}

/// None for no limit.
fn read(limit: &Setting, form: Form, draft: &mut Draft) -> Result<Option<Value>> {
    let most = || Ok(Some(limit.signed()?).filter(|most| (0.0..1e9).contains(most)));
    Ok(match form {
        Form::Count => most()?.map(number),
        Form::Only(resource) => most()?.map(|most| table([(resource, amount(resource, most))])),
        Form::Time => limit.parse(seconds)?.map(duration),
        Form::Resources => {
            let mut amounts = Vec::new();
            for it in limit.parse(tracked)?.into_iter().filter(|it| it.number >= 0.0) {
                match it.resource {
                    Some(resource) => {
                        amounts.push((resource.clone(), amount(&resource, it.number * it.unit)))
                    }
                    None => draft.ledger.dropped(limit, format!("`{}` cannot be limited", it.name)),
                }
            }
            (!amounts.is_empty()).then(|| table(amounts))
        }
    })
}
