//! Events, as clients get them.

use apportion_api::event::{Event, EventKind};
use apportion_store::records::{self, Change, Happening};
use apportion_store::{Reader, Result};

use crate::convert::seconds;
use crate::keyring::time_of_day_ms;

/// Some of those that follow the one with this number.
pub(crate) fn after(store: &Reader, number: u64) -> Result<Vec<Event>> {
    Ok(match store.events_after(number)? {
        Some(events) => {
            events.into_iter().zip(number + 1..).map(|(it, id)| event(id, it)).collect()
        }
        None => vec![Event {
            id: store.last_event()?,
            at: seconds(time_of_day_ms()),
            ..Event::default()
        }],
    })
}

fn event(id: u64, records::Event(at, happening): records::Event) -> Event {
    let plain = Event { id, at: seconds(at), ..Event::default() };
    match happening {
        Happening::Jobs(change, job, count, user) => Event {
            kind: kind(change),
            job: Some(job),
            count: Some(count),
            user: Some(user),
            ..plain
        },
        Happening::Node(node, text) => {
            Event { kind: EventKind::Node, node: Some(node), text: Some(text), ..plain }
        }
        Happening::Act(user, text) => {
            Event { kind: EventKind::Administered, user: Some(user), text: Some(text), ..plain }
        }
    }
}

fn kind(change: Change) -> EventKind {
    match change {
        Change::Submitted => EventKind::Submitted,
        Change::Updated => EventKind::Updated,
        Change::Held => EventKind::Held,
        Change::Released => EventKind::Released,
        Change::Started => EventKind::Started,
        Change::Evicting => EventKind::Evicting,
        Change::Requeued => EventKind::Requeued,
        Change::Succeeded => EventKind::Succeeded,
        Change::Failed => EventKind::Failed,
        Change::Cancelled => EventKind::Cancelled,
    }
}
