//! Other schedulers' files in; a commented policy and their past usage out. Nothing here does I/O.
//!
//! A reader enters every setting that it finds in the ledger, and writes keys into a draft. What no
//! reader took up is listed as dropped, so a setting cannot go missing by being overlooked.

mod columns;
mod draft;
mod element;
mod format;
mod htcondor;
mod json;
mod ledger;
mod maui;
mod mesos;
mod render;
mod setting;
mod slurm;
mod source;
mod usage;
mod value;
mod xml;
mod yarn;

use apportion_notation::document::Document;

use crate::draft::Draft;
use crate::format::System;
pub use crate::ledger::Tally;
pub use crate::source::Error;
use crate::source::{Result, Source};

/// What the files of one site come to.
#[derive(Clone, Debug)]
pub struct Imported {
    /// A policy file that the policy reader has accepted.
    pub policy: String,
    /// A shell script that gives a server the past usage, if the files hold any.
    pub usage_script: Option<String>,
    /// What became of the settings.
    pub tally: Tally,
}

/// Imports files of one scheduler. Where they set the same thing, the later one holds.
pub fn import(documents: &[Document]) -> Result<Imported> {
    let sources: Vec<_> = documents.iter().map(Source::new).collect::<Result<_>>()?;
    let first = sources.first().ok_or_else(|| Error::general("there is no file to import"))?;
    let system = first.format.system();
    if let Some(other) = sources.iter().find(|it| it.format.system() != system) {
        return Err(Error::general(format!(
            "{} is for {}, but {} is for {}: import one scheduler at a time",
            first.name,
            system.name(),
            other.name,
            other.format.system().name()
        )));
    }
    let mut draft = Draft::default();
    match system {
        System::Yarn => yarn::read(&sources, &mut draft),
        System::Mesos => mesos::read(&sources, &mut draft),
        System::HtCondor => htcondor::read(&sources, &mut draft),
        System::Maui => maui::read(&sources, &mut draft),
        System::Slurm => slurm::read(&sources, &mut draft),
    }?;
    Ok(Imported {
        policy: render::policy(&draft, system, &sources)?,
        usage_script: draft.usage.script(),
        tally: draft.ledger.tally(),
    })
}
