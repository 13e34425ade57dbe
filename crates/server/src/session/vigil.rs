//! Waiting for some jobs to move on.

use std::time::{Duration, Instant};

use apportion_api::{Failure, Progress};
use apportion_store::Reader;

use super::Session;
use crate::listing;
use crate::scheduler::Fault;

/// After a look, a vigil rests this many times as long as the look took.
const REST: u32 = 2;

/// What a session has learnt of the jobs that it last asked about. One that has ended is not read
/// again, so it costs nothing more, and is still counted once it is no longer on record.
#[derive(Clone, Debug, Default)]
pub(super) struct Vigil {
    asked: Vec<u64>,
    unended: Vec<u64>,
    ended: Progress,
    last_look: Duration,
}

impl Vigil {
    fn look(mut self, store: &Reader) -> Result<(Self, Progress), Fault> {
        let start = Instant::now();
        let (ids, mut unended) = (std::mem::take(&mut self.unended), Progress::default());
        let named = store.submissions_of(&ids)?;
        for id in ids {
            let progress = listing::progress_of(store, listing::find_among(&named, id)?, id)?;
            if progress.is_over() {
                self.ended = self.ended.plus(progress);
            } else {
                unended = unended.plus(progress);
                self.unended.push(id);
            }
        }
        let all = self.ended.plus(unended);
        Ok((Self { last_look: start.elapsed(), ..self }, all))
    }
}

impl Session {
    /// Answers once the progress is other than what was `seen`.
    pub(super) async fn progress(
        &mut self,
        ids: Vec<u64>,
        seen: Option<Progress>,
    ) -> Result<Progress, Failure> {
        let mut vigil = std::mem::take(&mut self.vigil);
        if vigil.asked != ids {
            vigil = Vigil { unended: ids.clone(), asked: ids, ..Vigil::default() };
        }
        loop {
            // A rest would only delay the news of one job, and the timer would round a shorter one up.
            if vigil.last_look.as_millis() > 0 && vigil.unended.len() > 1 {
                tokio::time::sleep(vigil.last_look * REST).await;
            }
            let progress;
            (vigil, progress) = self.query(move |store| vigil.look(store)).await?;
            if Some(progress) != seen {
                self.vigil = vigil;
                return Ok(progress);
            }
            self.pause(None).await?;
        }
    }
}
