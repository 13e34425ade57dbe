//! News for people who are not watching, which goes out once it is on disk.

use apportion_api::{Progress, State};
use apportion_store::Result;
use apportion_store::records::Happening;

use super::Scheduler;
use super::nodes::NodeKey;
use crate::listing::{self, Viewer};

/// Something that a site may want to pass on.
#[derive(Clone, Debug)]
pub struct Bulletin {
    /// What happened, and to whom.
    pub event: Event,
    /// The same, in a line.
    pub text: String,
}

/// What a [`Bulletin`] is about. A user is the job's submitter.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields are ids and names")]
pub enum Event {
    /// A job or a whole array that asked for a notice has ended.
    Ended { job: u64, user: String, state: State },
    /// A job holds GPUs that it does not use.
    UnusedGpu { job: u64, user: String },
    /// A node, or one of its GPUs, has ceased to take jobs, or takes them again.
    Node { node: String },
}

impl Scheduler {
    pub(super) fn announce(&mut self, event: Event, text: String) {
        self.bulletins.push(Bulletin { event, text });
    }

    /// `news` follows the node's name.
    pub(super) fn announce_node(&mut self, key: NodeKey, news: &str) {
        let node = self.nodes[key].name().to_owned();
        let text = format!("{node} {news}");
        tracing::warn!("{text}");
        self.note(Happening::Node(node.clone(), text.clone()));
        self.announce(Event::Node { node }, text);
    }

    /// Does nothing while some task of it has yet to end.
    pub(super) fn announce_end(&mut self, submission: u64) -> Result<()> {
        let stored = self.store.stored(submission)?;
        let tally = listing::tally(&stored);
        let Progress { succeeded, failed, cancelled, pending: 0, running: 0 } = tally else {
            return Ok(());
        };
        let (state, user) = (listing::state_of_array(tally), stored.job.submitter.clone());
        let name = stored.job.name.as_ref().unwrap_or(&stored.job.program);
        let text = if stored.is_array() {
            format!(
                "array {submission} ({name}) has ended: {succeeded} succeeded, {failed} failed, {cancelled} cancelled"
            )
        } else {
            let course = self.store.course(submission..=submission)?;
            let row = listing::row(
                &stored,
                submission,
                &course,
                Viewer { uid: stored.uid, admin: false },
            );
            format!(
                "job {submission} ({name}) {state}{}",
                row.reason.map(|it| format!(": {it}")).unwrap_or_default()
            )
        };
        self.announce(
            Event::Ended { job: submission, user, state },
            apportion_notation::name::printable(&text),
        );
        Ok(())
    }
}
