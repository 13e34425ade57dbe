//! `maui.cfg`, and the `FS.*` files of its statistics folder.

mod credentials;
mod formula;
mod windows;

use itertools::Itertools;

use self::credentials::Credentials;
use self::windows::Fading;
pub(crate) use self::windows::is_line as is_window_line;
use crate::draft::{Draft, HISTORY, Origin, Section};
use crate::format::Format;
use crate::ledger::Ledger;
use crate::setting::{Setting, Settings};
use crate::source::{Result, Source, of_format, pairs, without_comment};
use crate::value::{self, DAY, HOUR, MINUTE, Parsed, duration, fits, number};

const DROPPED: &[(&str, &str)] = &[
    (
        "MAXNODE* MAXPS MAXWC",
        "limits count running jobs and their resources, not nodes or time still to run",
    ),
    ("MAXI*", "waiting jobs are not made ineligible; `max_waiting` would refuse them"),
    ("OMAX*", "every limit holds, and none overrides another"),
    ("*[*", "only a queue has limits for each of its users"),
    (
        "FLAGS QFLAGS JOBFLAGS PREEMPT*",
        "nothing is evicted under this order, and no flag lifts a limit",
    ),
    ("*WEIGHT *CAP XFTARGET QTTARGET", "the priority formula has no such part"),
    ("BACKFILLDEPTH BACKFILLMETRIC", "backfill looks at every job, in order"),
    ("NODEACCESSPOLICY", "jobs share nodes; one that needs a whole node asks for all its CPUs"),
    ("FSCONFIGFILE", "other files are not opened: name them in the command too"),
    ("ALIST", "accounts are open to all; a queue's `members` would close one"),
    ("ADMIN2", "there is one rank of administrator; queues can have their own `admins`"),
];

const UNRELATED: &str = "SERVER* RM* AM* LOG* STAT* SIM* ADMIN3 ADMINHOST* CHECKPOINT* CLIENT* NODE* \
    JOBNODEMATCHPOLICY JOBAGGREGATIONTIME DEFER* RESDEPTH *HOMEDIR TOOLSDIR NOTIFICATIONPROGRAM \
    ENABLEMULTI* DISPLAYFLAGS";

pub(crate) fn is_configuration_line(line: &str) -> bool {
    let (key, value) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    let keys =
        "*CFG[* FS* *WEIGHT SERVERHOST SERVERMODE ADMIN1 BACKFILL* RESERVATION* RMPOLLINTERVAL";
    fits(keys, key)
        && !key.contains(['=', '_'])
        && !value.trim_start().starts_with('=')
        && !value.is_empty()
}

pub(crate) fn read(sources: &[Source], draft: &mut Draft) -> Result<()> {
    let (mut settings, mut credentials) = (Settings::default(), Credentials::default());
    for source in of_format(sources, Format::MauiConfiguration) {
        read_lines(source, &mut settings, &mut credentials, &mut draft.ledger)?;
    }
    let windows = of_format(sources, Format::MauiWindow).collect_vec();
    let is_configured = windows.len() < sources.len();
    if is_configured {
        draft.set(&Section::Top, "order", "priority", "Maui orders jobs by priority")?;
    }
    let policy = settings.get("FSPOLICY").inspect(|it| draft.ledger.implied(it));
    let policy = policy.filter(|it| !it.is("NONE [NONE] OFF FALSE NO 0"));
    measure(policy, draft)?;
    let fading = history(&settings, &windows, draft)?;
    formula::write(&settings, policy.is_some(), draft)?;
    scheduling(&settings, draft)?;
    let usage = windows::read(&windows, fading, &mut draft.ledger)?;
    usage.iter().for_each(|((kind, name), (_, from))| credentials.mention(kind, name, from));
    credentials.write(draft)?;
    windows::write(&usage, draft);
    draft.ledger.explain_rest(DROPPED, UNRELATED);
    Ok(())
}

fn read_lines(
    source: &Source,
    settings: &mut Settings,
    credentials: &mut Credentials,
    ledger: &mut Ledger,
) -> Result<()> {
    for (place, text) in source.statements(|line| Some(without_comment(line))) {
        let (head, value) = text.split_once(char::is_whitespace).unwrap_or((&text, ""));
        let (key, index) = match head.split_once('[') {
            None => (head, ""),
            Some((key, rest)) => (
                key,
                rest.strip_suffix(']')
                    .ok_or_else(|| place.error(format!("`{head}` lacks its ]")))?,
            ),
        };
        if !key.chars().all(|it| it.is_ascii_alphanumeric()) || value.trim().is_empty() {
            return Err(
                place.error(format!("`{}` should be KEY VALUE", value::shortened(&text, 60)))
            );
        }
        if let Some(kind) = credentials::kind(key) {
            for (attribute, value) in pairs(&place, value)? {
                let setting = ledger.enter(&place, &format!("{head} {attribute}"), &value)?;
                credentials.insert(kind, index, setting, ledger)?;
            }
            continue;
        }
        let setting = ledger.enter(&place, head, value)?;
        if fits("SR*", key) {
            ledger.dropped(
                &setting,
                "there are no standing reservations; `set_aside` keeps nodes for a queue",
            );
        } else if fits("RMCFG AMCFG NODECFG SCHEDCFG CLIENTCFG RM*", key) {
            ledger.unrelated(&setting);
        } else if index.is_empty() || index == "0" {
            settings.insert(key, setting, ledger);
        } else {
            ledger.dropped(&setting, "there is one such setting for the whole cluster");
        }
    }
    Ok(())
}

/// `[[[DD:]HH:]MM:]SS`
fn seconds(text: &str) -> Parsed<f64> {
    let units = [DAY, HOUR, MINUTE, 1.0];
    value::clock(text, units.into_iter().skip(3_usize.saturating_sub(text.matches(':').count())))
}

fn measure(policy: Option<&Setting>, draft: &mut Draft) -> Result<()> {
    let Some(policy) = policy else {
        return draft.set(&Section::Top, "measure", "cpu", "Maui counts processors");
    };
    let (name, is_relative) =
        policy.text().strip_suffix('%').map_or((policy.text(), false), |it| (it, true));
    if is_relative {
        draft.set(&Section::Fixed("priority"), "relative_targets", true, policy)?;
    }
    if fits("DEDICATEDPES PESDEDICATED", name) {
        return draft.set(&Section::Top, "measure", "dominant", policy);
    }
    if fits("UTILIZEDPS PSUTILIZED", name) {
        draft
            .ledger
            .approximated(policy, "a job is charged for the CPUs that it holds, busy or not");
    } else if !fits("DEDICATEDPS PSDEDICATED", name) && value::boolean(name).is_err() {
        return Err(
            policy.error(format!("{name:?} should be DEDICATEDPS, DEDICATEDPES or UTILIZEDPS"))
        );
    }
    draft.set(&Section::Top, "measure", "cpu", policy)
}

fn history(settings: &Settings, windows: &[&Source], draft: &mut Draft) -> Result<Fading> {
    let [length, count, decay] = ["FSINTERVAL", "FSDEPTH", "FSDECAY"].map(|key| settings.get(key));
    let of_files = windows.iter().find_map(|it| windows::stated_length(it));
    let fading = Fading {
        length: length.map_or(Ok(of_files.unwrap_or(12.0 * HOUR)), |it| it.parse(seconds))?,
        count: count.map_or(Ok(8.0), Setting::number)?,
        decay: decay.map_or(Ok(1.0), Setting::number)?,
    };
    let parts = [
        ("length", duration(fading.length), length),
        ("count", number(fading.count), count),
        ("decay", number(fading.decay), decay),
    ];
    for (key, value, setting) in parts {
        draft.set(
            HISTORY,
            &format!("windows.{key}"),
            value,
            Origin::or(setting, "maui.cfg does not say"),
        )?;
    }
    draft.set(
        HISTORY,
        "base",
        "delivered",
        r#"as in Maui; with "capacity", an idle cluster is cheap to use"#,
    )?;
    Ok(fading)
}

fn scheduling(settings: &Settings, draft: &mut Draft) -> Result<()> {
    draft.copy(&Section::Fixed("backfill"), "reservations", settings.get("RESERVATIONDEPTH"))?;
    if let Some(admins) = settings.get("ADMIN1") {
        let names: Vec<_> = admins.items().map(|it| admins.check_name(it)).try_collect()?;
        draft.set(&Section::Top, "admins", names, admins)?;
    }
    let like_ours = [
        ("BACKFILLPOLICY", "FIRSTFIT ON", "backfill is always on, and goes in order"),
        ("RESERVATIONPOLICY", "CURRENTHIGHEST", "reservations go to the jobs that now lead"),
        ("ENABLENEGJOBPRIORITY", "TRUE ON YES", "a priority may be negative"),
        ("REJECTNEGPRIOJOBS", "FALSE OFF NO", "a job with a negative priority still runs"),
    ];
    for (key, ours, reason) in like_ours {
        match settings.get(key) {
            Some(setting) if setting.is(ours) => draft.ledger.implied(setting),
            Some(setting) => draft.ledger.dropped(setting, reason),
            None => {}
        }
    }
    Ok(())
}
