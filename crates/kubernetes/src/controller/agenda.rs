//! The calls that are yet to be made, and which goes next.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::calls::{Call, Reason, Verb};
use crate::pod::{Key, Uid};

/// How many bindings and evictions are under way at once, and how many other calls.
const MOST_URGENT: usize = 32;
const MOST_MINOR: usize = 2;
/// Events that there is no time for are dropped beyond this, the oldest first.
const MOST_REMARKS: usize = 10_000;
const PAUSE_BEFORE_RETRY: Duration = Duration::from_secs(1);

pub(super) enum Errand {
    /// Which pods go where is settled only now, against the latest news.
    Start(Key),
    /// So is what it says.
    Explain(Uid),
    Call(Call),
}

/// First in, first out, and each at most once.
#[derive(Default)]
struct Line(VecDeque<Arc<str>>, HashSet<Arc<str>>);

impl Line {
    fn push(&mut self, name: Arc<str>) {
        if self.1.insert(Arc::clone(&name)) {
            self.0.push_back(name);
        }
    }

    fn pop(&mut self) -> Option<Arc<str>> {
        self.1.take(&self.0.pop_front()?)
    }
}

#[derive(Default)]
pub(super) struct Agenda {
    urgent: VecDeque<Call>,
    starts: Line,
    warnings: VecDeque<Call>,
    explanations: Line,
    /// That pods were bound, which is said only when no more are to be.
    receipts: VecDeque<Call>,
    retries: VecDeque<(Instant, Call)>,
    /// Urgent ones, and others.
    under_way: [usize; 2],
}

fn lane(call: &Call) -> usize {
    usize::from(matches!(call.verb, Verb::Explain { .. } | Verb::Remark { .. }))
}

impl Agenda {
    pub(super) fn start(&mut self, key: &Key) {
        self.starts.push(Arc::clone(key));
    }

    pub(super) fn explain(&mut self, uid: Uid) {
        self.explanations.push(uid);
    }

    pub(super) fn add(&mut self, call: Call) {
        let remarks = match call.verb {
            Verb::Bind(_) | Verb::Evict { .. } => return self.urgent.push_back(call),
            Verb::Explain { .. } => return self.explain(call.pod.uid),
            Verb::Remark { reason: Reason::Scheduled, .. } => &mut self.receipts,
            Verb::Remark { .. } => &mut self.warnings,
        };
        remarks.push_back(call);
        remarks.drain(..remarks.len().saturating_sub(MOST_REMARKS));
    }

    /// It holds no place meanwhile, so calls that keep failing keep no others waiting.
    pub(super) fn retry(&mut self, call: Call, now: Instant) {
        self.retries.push_back((now + PAUSE_BEFORE_RETRY, call));
    }

    pub(super) fn next_retry(&self) -> Option<Instant> {
        self.retries.front().map(|it| it.0)
    }

    pub(super) fn revive_retries(&mut self, now: Instant) {
        while let Some((_, call)) = self.retries.pop_front_if(|it| it.0 <= now) {
            self.add(call);
        }
    }

    pub(super) fn next(&mut self) -> Option<Errand> {
        let [urgent, minor] = self.under_way;
        if urgent < MOST_URGENT
            && let Some(errand) = self
                .urgent
                .pop_front()
                .map(Errand::Call)
                .or_else(|| self.starts.pop().map(Errand::Start))
        {
            return Some(errand);
        }
        (minor < MOST_MINOR).then_some(())?;
        let warning = self.warnings.pop_front().map(Errand::Call);
        warning
            .or_else(|| self.explanations.pop().map(Errand::Explain))
            .or_else(|| self.receipts.pop_front_if(|_| urgent == 0).map(Errand::Call))
    }

    pub(super) fn begin(&mut self, call: &Call) {
        self.under_way[lane(call)] += 1;
    }

    pub(super) fn end(&mut self, call: &Call) {
        self.under_way[lane(call)] -= 1;
    }
}
