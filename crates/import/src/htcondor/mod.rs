//! HTCondor's configuration, and what `condor_userprio` prints.

mod arithmetic;
mod groups;
mod macros;
mod priorities;
mod statements;

use self::macros::Macros;
pub(crate) use self::priorities::is_heading as is_priorities_heading;
use crate::draft::{Draft, HISTORY, Origin, RECLAIM, Section};
use crate::format::Format;
use crate::source::{Result, Source, of_format};
use crate::value::{duration, fits, number, table};

const DEFAULT_FACTOR: f64 = 1000.0;

const DROPPED: &[(&str, &str)] = &[
    (
        "GROUP_QUOTA_MAX_ALLOCATION_ROUNDS GROUP_QUOTA_ROUND_ROBIN_RATE GROUP_SORT_EXPR",
        "dues are worked out exactly, with no rounds and in no order of groups",
    ),
    (
        "GROUP_QUOTA_* GROUP_ACCEPT_SURPLUS_* GROUP_AUTOREGROUP_* GROUP_PRIO_FACTOR_*",
        "GROUP_NAMES has no such group",
    ),
    ("NICE_USER_PRIO_FACTOR", "nice jobs come after all other work, whatever their factor"),
    ("REMOTE_PRIO_FACTOR ACCOUNTANT_LOCAL_DOMAIN", "users have no domains"),
    ("CONCURRENCY_LIMIT_DEFAULT*", "a counted resource must be named in [resources]"),
    (
        "NEGOTIATOR_ALLOW_QUOTA_OVERSUBSCRIPTION",
        "guarantees that add up to too much are always scaled down",
    ),
    ("CLAIM_WORKLIFE", "every job is placed afresh"),
    (
        "START PREEMPT SUSPEND CONTINUE KILL WANT_* *RANK *REQUIREMENTS* SUBMIT_REQUIREMENT* \
         JOB_TRANSFORM* SYSTEM_PERIODIC*",
        "ClassAd expressions are not evaluated: use labels, constraints and limits",
    ),
    (
        "MAX_JOBS_* MAX_RUNNING_*",
        "this bounds one submit machine; a user's `max_running` and `max_waiting` are the nearest",
    ),
    (
        "*SLOT_TYPE* NUM_SLOTS*",
        "nodes are not cut into slots; `set_aside` keeps part of one for a queue",
    ),
    ("JOB_RENICE_INCREMENT", "running jobs share a node's CPUs by what they asked for"),
];

const UNRELATED: &str = "CONDOR_* DAEMON_LIST COLLECTOR_* ALLOW_* DENY_* HOSTALLOW_* SEC_* *_DOMAIN \
    *_DIR *LOG *_DEBUG *_FILE *_PORT *PORT NETWORK_* USE_* SPOOL EXECUTE LOCK RUN BIN SBIN LIB* MAIL \
    NUM_CPUS MEMORY RESERVED_* SUBMIT_EXPRS SUBMIT_ATTRS STARTD_* STARTER_* SHADOW_* MASTER_* CCB_* \
    *_SIZE_LIMIT *_TIME_LIMIT *_MEMORY_LIMIT *CGROUP* *UPDATE_INTERVAL NEGOTIATOR_MAX_TIME_* \
    NEGOTIATOR_CYCLE_DELAY NEGOTIATOR_MIN_INTERVAL";

pub(crate) fn is_configuration_line(line: &str) -> bool {
    let Some((name, _)) = line.split_once(['=', ':']) else { return false };
    let name = name.trim();
    let is_capitals = name.starts_with(|it: char| it.is_ascii_uppercase())
        && name
            .chars()
            .all(|it| it.is_ascii_uppercase() || it.is_ascii_digit() || "_.".contains(it));
    if line[name.len()..].trim_start().starts_with(':') {
        return name.contains(' ') && fits("use* include*", name) || fits("include", name);
    }
    is_capitals
        || fits(
            "GROUP_* NEGOTIATOR* PRIORITY_HALFLIFE *_PRIO_FACTOR PREEMPTION_* SLOT_WEIGHT",
            name,
        )
}

pub(crate) fn read(sources: &[Source], draft: &mut Draft) -> Result<()> {
    let mut macros = Macros::default();
    for source in of_format(sources, Format::HtCondorConfiguration) {
        statements::read(source, &mut macros, &mut draft.ledger)?;
    }
    draft.set(&Section::Top, "order", "inverse-usage", "HTCondor shares by inverse priority")?;
    measure(&mut macros, draft)?;
    draft.set(HISTORY, "half_life", "1d", "HTCondor's default")?;
    if let Some((seconds, setting)) = macros.number("PRIORITY_HALFLIFE", &mut draft.ledger)? {
        // A half-life that is over at once is how sites turn history off.
        let value = if (0.0..1.0).contains(&seconds) { "off".into() } else { duration(seconds) };
        draft.set(HISTORY, "half_life", value, &setting)?;
    }
    if let Some((seconds, setting)) = macros.number("NEGOTIATOR_INTERVAL", &mut draft.ledger)? {
        draft.set(&Section::Fixed("cycle"), "mode", duration(seconds), &setting)?;
    }
    let mut factor = DEFAULT_FACTOR;
    if let Some((stated, setting)) = macros.number("DEFAULT_PRIO_FACTOR", &mut draft.ledger)? {
        factor = stated.max(1.0);
        draft.set(&Section::every_user(), "factor", number(factor), &setting)?;
    }
    preemption(&mut macros, draft)?;
    let mut groups = groups::read(&mut macros, draft)?;
    for name in macros.names().into_iter().filter(|it| fits("*_LIMIT", it) && !fits(UNRELATED, it))
    {
        let Some(setting) = macros.expanded(&name, &mut draft.ledger)? else { continue };
        // A site's own macro may end so too.
        match arithmetic::evaluate(&setting.value, &[]) {
            Ok(count) => {
                draft.add_counted(&name[..name.len() - "_LIMIT".len()], count, &setting)?
            }
            Err(_) => {
                draft.ledger.dropped(&setting, "it is not a number, so it is no concurrency limit")
            }
        }
    }
    for source in of_format(sources, Format::UserPriorities) {
        priorities::read(source, &mut groups, factor, draft)?;
    }
    draft.ledger.explain_rest(DROPPED, UNRELATED);
    Ok(())
}

fn measure(macros: &mut Macros, draft: &mut Draft) -> Result<()> {
    draft.set(&Section::Top, "measure", "cpu", "HTCondor's default slot weight")?;
    if let Some((false, switch)) =
        macros.boolean("NEGOTIATOR_USE_SLOT_WEIGHTS", &mut draft.ledger)?
    {
        draft.ledger.approximated(&switch, "CPUs are counted, not slots");
        return Ok(());
    }
    let Some(weight) = macros.expanded("SLOT_WEIGHT", &mut draft.ledger)? else { return Ok(()) };
    let at = |[cpus, gibibytes, gpus]: [f64; 3]| {
        arithmetic::evaluate(
            &weight.value,
            &[("Cpus", cpus), ("Memory", gibibytes * 1024.0), ("GPUs", gpus)],
        )
        .ok()
    };
    let prices =
        [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]].map(|one| at(one).unwrap_or(f64::NAN));
    let [cpu, memory, gpu] = prices;
    let is_sum = at([3.0, 5.0, 7.0])
        .is_some_and(|it| (it - 3.0 * cpu - 5.0 * memory - 7.0 * gpu).abs() < 1e-6);
    if prices == [1.0, 0.0, 0.0] && is_sum {
        draft.set(&Section::Top, "measure", "cpu", &weight)
    } else if is_sum {
        let priced = ["cpu", "memory", "gpu"].into_iter().zip(prices).filter(|it| it.1 != 0.0);
        draft
            .ledger
            .approximated(&weight, "shares go by these prices, but static quotas are read as CPUs");
        draft.set(
            &Section::Top,
            "measure",
            table(priced.map(|(it, price)| (it, number(price)))),
            &weight,
        )
    } else {
        draft.ledger.dropped(
            &weight,
            "only a sum of Cpus, Memory and GPUs, each at a price, can be a measure",
        );
        Ok(())
    }
}

fn preemption(macros: &mut Macros, draft: &mut Draft) -> Result<()> {
    let considered = macros.boolean("NEGOTIATOR_CONSIDER_PREEMPTION", &mut draft.ledger)?;
    let requirements = macros.expanded("PREEMPTION_REQUIREMENTS", &mut draft.ledger)?;
    let off = considered.as_ref().filter(|it| !it.0).map(|it| &it.1);
    let is_false = |text: &str| arithmetic::evaluate(text, &[]) == Ok(0.0);
    match requirements.as_ref().filter(|it| off.is_none() && !is_false(&it.value)) {
        Some(requirements) => draft.ledger.approximated(
            requirements,
            "the expression is not evaluated: reclaim is on, and takes from those above their due",
        ),
        None => {
            let origin =
                Origin::or(off.or(requirements.as_ref()), "HTCondor evicts nobody by default");
            draft.set(RECLAIM, "after", "never", origin)?;
        }
    }
    draft.set(RECLAIM, "grace", "10m", "HTCondor's default")?;
    for (name, key) in [("MAXJOBRETIREMENTTIME", "min_runtime"), ("MachineMaxVacateTime", "grace")]
    {
        let Some(setting) = macros.expanded(name, &mut draft.ledger)? else { continue };
        match arithmetic::evaluate(&setting.value, &[]) {
            Ok(seconds) => draft.set(RECLAIM, key, duration(seconds), &setting)?,
            Err(_) => draft
                .ledger
                .dropped(&setting, "it is not a constant; queues can have their own `reclaim`"),
        }
    }
    Ok(())
}
