//! The multifactor priority, and how usage fades.

use std::f64::consts::LN_2;

use toml::Value;

use super::configuration::Configuration;
use super::units::{seconds, tracked};
use crate::draft::{Draft, HISTORY, Origin, Section};
use crate::setting::{Setting, Settings, is_on};
use crate::source::Result;
use crate::value::{DAY, duration, fits, number, table};

const WEEK: f64 = 7.0 * DAY;
const PERIODS: [(&str, f64); 5] =
    [("DAILY", 1.0), ("WEEKLY", 7.0), ("MONTHLY", 30.0), ("QUARTERLY", 91.0), ("YEARLY", 365.0)];
const SIZE: &Section = &Section::Fixed("priority.size");

/// Gives the raw usage that one CPU comes to when it is always held.
pub(super) fn history(settings: &Settings, draft: &mut Draft) -> Result<f64> {
    draft.set(HISTORY, "base", "delivered", "Slurm's usage is a part of what was delivered")?;
    let (stated, reset) =
        (settings.get("PriorityDecayHalfLife"), settings.get("PriorityUsageResetPeriod"));
    let period =
        reset.and_then(|reset| Some((reset, PERIODS.iter().find(|it| reset.is(it.0))?.1 * DAY)));
    reset.filter(|it| it.is("NONE NOW")).inspect(|it| draft.ledger.implied(it));
    let half_life = stated.map_or(Ok(Some(WEEK)), |it| it.parse(seconds))?.filter(|&it| it > 0.0);
    if let (None, Some((reset, length))) = (half_life, period) {
        draft.set(
            HISTORY,
            "windows",
            table([("length", duration(length)), ("count", 1.into())]),
            reset,
        )?;
        draft.ledger.approximated(reset, "periods have one length, and do not follow the calendar");
        stated.inspect(|it| draft.ledger.implied(it));
        return Ok(length);
    }
    period.inspect(|it| {
        draft.ledger.dropped(it.0, "usage fades by a half-life or by periods, not both")
    });
    stated.filter(|_| half_life.is_none()).inspect(|it| {
        draft.ledger.approximated(it, "usage always fades, so it is given ten years")
    });
    let half_life = half_life.unwrap_or(3650.0 * DAY);
    draft.set(HISTORY, "half_life", duration(half_life), Origin::or(stated, "Slurm's default"))?;
    Ok(half_life / LN_2)
}

pub(super) fn write(configuration: &Configuration, draft: &mut Draft) -> Result<()> {
    let settings = &configuration.settings;
    if !configuration.is_given {
        return draft.set(
            &Section::Top,
            "order",
            "fair-tree",
            "slurm.conf would say what else counts",
        );
    }
    if let Some(scheduler) = settings.get("SchedulerType") {
        let reason = "backfill is always on, and keeps room for `backfill.reservations` jobs";
        draft.ledger.approximated(scheduler, reason);
    }
    let weights = settings.iter().filter(|(key, _)| key.starts_with("priorityweight"));
    let kind = settings.get("PriorityType");
    if let Some(basic) = kind.filter(|it| it.is("*basic")) {
        weights.for_each(|(_, it)| draft.ledger.dropped(it, "priority/basic has no weights"));
        return draft.set(&Section::Top, "order", "fifo", basic);
    }
    let mut formula = Formula { configuration, draft, parts: 0 };
    formula.flags();
    formula.write()?;
    let (parts, origin) = (formula.parts, Origin::or(kind, "Slurm's default"));
    let fair_share = weight(settings, "PriorityWeightFairshare", draft)?;
    match (parts, fair_share) {
        (0, None) => draft.set(&Section::Top, "order", "fifo", origin),
        (0, Some((_, alone))) => {
            kind.into_iter().for_each(|it| draft.ledger.implied(it));
            draft.set(&Section::Top, "order", "fair-tree", alone)
        }
        (_, fair_share) => {
            draft.copy(
                &Section::Fixed("priority.fair_share"),
                "tree",
                fair_share.map(|it| it.1),
            )?;
            draft.set(&Section::Top, "order", "priority", origin)
        }
    }
}

/// None for 0.
fn weight<'a>(
    settings: &'a Settings,
    key: &str,
    draft: &mut Draft,
) -> Result<Option<(f64, &'a Setting)>> {
    let Some(setting) = settings.get(key).inspect(|it| draft.ledger.implied(it)) else {
        return Ok(None);
    };
    Ok(Some((setting.number()?, setting)).filter(|it| it.0 > 0.0))
}

/// All of the formula but fair share.
struct Formula<'a> {
    configuration: &'a Configuration,
    draft: &'a mut Draft,
    parts: usize,
}

impl Formula<'_> {
    fn flags(&mut self) {
        let Some(flags) = self.configuration.settings.get("PriorityFlags") else { return };
        self.draft.ledger.implied(flags);
        for flag in flags
            .items()
            .filter(|it| !fits("FAIR_TREE NO_NORMAL_* MAX_TRES* CALCULATE_RUNNING", it))
        {
            match fits("NO_FAIR_TREE DEPTH_OBLIVIOUS", flag) {
                true => self
                    .draft
                    .ledger
                    .approximated(flags, "Fair Tree is used, not the classic factor"),
                false => {
                    self.draft.ledger.approximated(flags, format!("{flag} has no counterpart"))
                }
            }
        }
    }

    fn is_normalised(&self, word: &str) -> bool {
        let flags = self.configuration.settings.get("PriorityFlags");
        !flags.is_some_and(|it| it.is(&format!("*NO_NORMAL_ALL* *NO_NORMAL_{word}*")))
    }

    fn part(
        &mut self,
        section: &Section,
        key: &str,
        (weight, from): (f64, &Setting),
        per: f64,
    ) -> Result<()> {
        self.parts += 1;
        let value = if per == 1.0 {
            number(weight)
        } else {
            table([("weight", number(weight)), ("per", number(per))])
        };
        self.draft.set(section, key, value, from)
    }

    fn write(&mut self) -> Result<()> {
        let settings = &self.configuration.settings;
        let oldest = settings.get("PriorityMaxAge").inspect(|it| self.draft.ledger.implied(it));
        if let Some((weight, from)) = weight(settings, "PriorityWeightAge", self.draft)? {
            let per = oldest.map(|it| it.parse(seconds)).transpose()?.flatten().unwrap_or(WEEK);
            let service = Section::Fixed("priority.service");
            self.parts += 1;
            self.draft.set(&service, "queue_time", table([("weight", number(weight))]), from)?;
            let rest = table([("per", duration(per)), ("cap", 1.into())]);
            self.draft.set(&service, "queue_time", rest, oldest.unwrap_or(from))?;
        }
        let favours_small = is_on(settings.get("PriorityFavorSmall"), &mut self.draft.ledger)?;
        if let Some((weight, from)) = weight(settings, "PriorityWeightJobSize", self.draft)? {
            // One less the size orders jobs as the negated size does.
            self.part(SIZE, "fraction", (if favours_small { -weight } else { weight }, from), 1.0)?;
        }
        for (key, word, kind) in
            [("Partition", "PART", "class"), ("QOS", "QOS", "qos"), ("Assoc", "ASSOC", "queue")]
        {
            let Some(weight) = weight(settings, &format!("PriorityWeight{key}"), self.draft)?
            else {
                continue;
            };
            let highest = self.highest_priority(kind);
            if highest.is_none() {
                let reason =
                    format!("these files give no {kind} a priority: give each one from 0 to 1");
                self.draft.ledger.approximated(weight.1, reason);
            }
            let per = highest.filter(|_| self.is_normalised(word)).unwrap_or(1.0);
            self.part(&Section::Fixed("priority.credentials"), kind, weight, per)?;
        }
        settings.get("PriorityWeightTRES").map_or(Ok(()), |weights| self.resources(weights))
    }

    fn highest_priority(&self, kind: &str) -> Option<f64> {
        let sections = self
            .draft
            .sections
            .keys()
            .filter(|it| matches!(it, Section::Named(own, _) if *own == kind));
        let priorities =
            sections.filter_map(|it| self.draft.get(it, "priority").and_then(Value::as_integer));
        priorities.max().filter(|&it| it > 0).map(|it| it as f64)
    }

    fn resources(&mut self, weights: &Setting) -> Result<()> {
        self.draft.ledger.implied(weights);
        for it in weights.parse(tracked)?.into_iter().filter(|it| it.number != 0.0) {
            let resource = it.resource.as_deref().unwrap_or(&it.name);
            let keys = [("cpu", "cpus"), ("memory", "memory"), ("gpu", "gpus"), ("node", "nodes")];
            let Some((_, key)) = keys.into_iter().find(|key| key.0 == resource) else {
                self.draft
                    .ledger
                    .dropped(weights, format!("`{}` cannot count in a priority", it.name));
                continue;
            };
            let weight = (it.number / it.unit, weights);
            match self.configuration.nodes.totals.get(resource).filter(|&&total| total > 0.0) {
                _ if !self.is_normalised("TRES") => self.part(SIZE, key, weight, 1.0)?,
                Some(&total) => {
                    self.draft.ledger.approximated(
                        weights,
                        "a request is a part of all the nodes, not of its partition",
                    );
                    self.part(SIZE, key, weight, total)?;
                }
                None => self
                    .draft
                    .ledger
                    .dropped(weights, format!("no NodeName line has any `{}`", it.name)),
            }
        }
        Ok(())
    }
}
