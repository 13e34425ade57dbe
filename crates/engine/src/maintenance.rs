//! Times at which nothing should be running.

use crate::cluster::RENEWAL;
use crate::engine::Engine;
use crate::gates::Gate;
use crate::job::Request;
use crate::time::Time;

/// No job starts that is planned to run between these times. None is stopped for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Maintenance {
    /// When it begins.
    pub start: Time,
    /// When it is over.
    pub end: Time,
}

impl Engine {
    /// Replaces the cluster's maintenance windows.
    pub fn set_maintenance(&mut self, now: Time, mut windows: Vec<Maintenance>) {
        self.advance(now);
        windows.sort_unstable();
        self.maintenance = windows;
        self.gates.open(Gate::Maintenance);
        self.note_change();
    }

    pub(crate) fn maintenance_in_the_way(&self, request: &Request) -> Option<Maintenance> {
        let end = || self.now + request.time_limit.unwrap_or(RENEWAL);
        self.maintenance.iter().find(|it| it.end > self.now && end() > it.start).copied()
    }

    /// Forgets the windows that are over, and returns when the next will be.
    pub(crate) fn pass_maintenance(&mut self) -> Option<Time> {
        if self.maintenance.extract_if(.., |window| window.end <= self.now).count() > 0 {
            self.gates.open(Gate::Maintenance);
            self.note_change();
        }
        self.maintenance.iter().map(|window| window.end).min()
    }
}
