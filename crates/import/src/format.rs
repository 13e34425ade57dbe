//! Tells the formats apart by their content.

use crate::source::without_comment;
use crate::{htcondor, maui, slurm};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum System {
    Yarn,
    Mesos,
    HtCondor,
    Maui,
    Slurm,
}

impl System {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Yarn => "YARN",
            Self::Mesos => "Mesos",
            Self::HtCondor => "HTCondor",
            Self::Maui => "Maui",
            Self::Slurm => "Slurm",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Xml,
    Json,
    HtCondorConfiguration,
    UserPriorities,
    MauiConfiguration,
    MauiWindow,
    SlurmConfiguration,
    SlurmDump,
    SlurmShares,
}

const LINES_LOOKED_AT: usize = 1000;

type LineTest = fn(&str) -> bool;

/// Of two that fit as many lines, the later is taken.
const TYPICAL_LINES: [(Format, LineTest); 5] = [
    (Format::HtCondorConfiguration, htcondor::is_configuration_line),
    (Format::MauiConfiguration, maui::is_configuration_line),
    (Format::MauiWindow, maui::is_window_line),
    (Format::SlurmConfiguration, slurm::is_configuration_line),
    (Format::SlurmDump, slurm::is_dump_line),
];

impl Format {
    pub(crate) fn of(text: &str) -> Option<Self> {
        let start = text.trim_start();
        let in_list = start.strip_prefix('[').map(str::trim_start);
        if start.starts_with('<') {
            return Some(Self::Xml);
        }
        if start.starts_with('{') || in_list.is_some_and(|it| it.starts_with(['{', '[', ']'])) {
            return Some(Self::Json);
        }
        let lines = text.lines().map(|it| without_comment(it).trim()).filter(|it| !it.is_empty());
        let lines: Vec<_> = lines.take(LINES_LOOKED_AT).collect();
        if lines.iter().take(10).any(|it| slurm::is_shares_heading(it)) {
            return Some(Self::SlurmShares);
        }
        if lines.iter().take(10).any(|it| htcondor::is_priorities_heading(it)) {
            return Some(Self::UserPriorities);
        }
        let counts =
            TYPICAL_LINES.map(|(it, fits)| (it, lines.iter().filter(|it| fits(it)).count()));
        counts.into_iter().filter(|it| it.1 > 0).max_by_key(|it| it.1).map(|it| it.0)
    }

    pub(crate) fn system(self) -> System {
        match self {
            Self::Xml => System::Yarn,
            Self::Json => System::Mesos,
            Self::HtCondorConfiguration | Self::UserPriorities => System::HtCondor,
            Self::MauiConfiguration | Self::MauiWindow => System::Maui,
            Self::SlurmConfiguration | Self::SlurmDump | Self::SlurmShares => System::Slurm,
        }
    }
}
