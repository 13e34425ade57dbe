//! Each request to the server, with the answer that it expects.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use anyhow::{Result, bail};
use apportion_api::access::{NewToken, TokenRow};
use apportion_api::administration::{
    Administration, AuditRow, MaintenanceRow, Preview, SetAsideRow, UsageRow,
};
use apportion_api::node::LogChunk;
use apportion_api::overview::Overview;
use apportion_api::report::{ReportQuery, ReportRow};
use apportion_api::roster::{Diagnosis, Invitation, NodeStatus};
use apportion_api::step::{NewStep, StepAddress, StepAnswer, StepCall};
use apportion_api::why::Why;
use apportion_api::{
    Action, Audience, Client, ClientError, Consumption, CycleAction, Failure, JobDetail, JobFilter,
    JobRow, Listing, NewJob, PlanStep, Progress, Request, Response, Revision, ShareRow, folder,
};
use apportion_engine::NodeSpec;
use apportion_front::rows::node_spec;
use apportion_notation::document::Document;

use crate::allocator;
use crate::table::say;

/// Larger ones are slower, since their memory goes back to the kernel between one and the next.
const PAGE: u32 = 500;

pub(crate) struct Connection {
    client: Client,
    pub(crate) folder: PathBuf,
}

macro_rules! expect {
    ($connection:expr, $request:expr, $answer:pat => $result:expr) => {
        match $connection.client.call(&$request)? {
            $answer => Ok($result),
            _ => bail!("the server's answer does not match the request"),
        }
    };
}

/// Whether a request failed for naming a job that there never was, or that is no longer on record.
pub(crate) fn is_unknown(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(ClientError::Failure(Failure::NoSuchJob(_))))
}

/// Of the tasks that are folded into a row, or else its own.
pub(crate) fn last_id(row: &JobRow) -> u64 {
    row.id + row.tasks.filter(|_| row.index.is_some()).map_or(0, |it| it.total() - 1)
}

/// Cuts a row down to those of its tasks that are among `ids`, and returns whether any is.
fn clip(row: &mut JobRow, ids: &Range<u64>) -> bool {
    let kept = row.id.max(ids.start)..(last_id(row) + 1).min(ids.end);
    if let (Some(index), Some(tasks), false) = (&mut row.index, &mut row.tasks, kept.is_empty()) {
        (*index, tasks.pending) = (*index + kept.start - row.id, kept.end - kept.start);
        row.id = kept.start;
    }
    !kept.is_empty()
}

impl Connection {
    pub(crate) fn open(dir: Option<&Path>) -> Result<Self> {
        let folder = dir.map_or_else(folder::nearest, Path::to_owned);
        Ok(Self { client: Client::connect(&folder)?, folder })
    }

    /// A further connection of a command that waits on a job, made even if the server is away.
    pub(crate) fn patient(folder: &Path) -> Result<Self> {
        Ok(Self { client: Client::await_server(folder)?, folder: folder.to_owned() })
    }

    /// For commands that wait on jobs, which outlive their server.
    pub(crate) fn outlast_restarts(&mut self) {
        self.set_patience(Duration::MAX);
    }

    pub(crate) fn set_patience(&mut self, patience: Duration) {
        self.client.set_patience(patience);
    }

    pub(crate) fn submit(&mut self, job: NewJob) -> Result<u64> {
        expect!(self, Request::Submit(Box::new(job)), Response::Submitted { id, notice } => {
            if let Some(notice) = &notice { say(&format!("job {id} waits: {notice}")); }
            id
        })
    }

    pub(crate) fn dry_run(&mut self, job: NewJob) -> Result<Why> {
        expect!(self, Request::DryRun(Box::new(job)), Response::Why(why) => *why)
    }

    pub(crate) fn why(&mut self, id: u64) -> Result<Why> {
        expect!(self, Request::Why(id), Response::Why(why) => *why)
    }

    /// Returns what was done, in words.
    pub(crate) fn update(&mut self, id: u64, revision: Revision) -> Result<String> {
        expect!(self, Request::Update(id, Box::new(revision)), Response::Done(done) => done)
    }

    /// The same.
    pub(crate) fn administer(&mut self, act: Administration) -> Result<String> {
        let key = uuid::Uuid::new_v4().into_bytes();
        expect!(self, Request::Administer { key, act }, Response::Done(done) => done)
    }

    pub(crate) fn nodes(&mut self) -> Result<Vec<NodeStatus>> {
        expect!(self, Request::List(Listing::Nodes), Response::Nodes(rows) => rows)
    }

    /// The default one first.
    pub(crate) fn partitions(&mut self) -> Result<Vec<String>> {
        expect!(self, Request::List(Listing::Partitions), Response::Partitions(all) => all)
    }

    /// The cluster's public key, and the addresses of its servers.
    pub(crate) fn invite(&mut self, invitation: Invitation) -> Result<(Vec<u8>, Vec<String>)> {
        expect!(self, Request::Invite(invitation), Response::Invited { authority, servers } => (authority.into_vec(), servers))
    }

    pub(crate) fn diagnose(&mut self) -> Result<Vec<Diagnosis>> {
        expect!(self, Request::Diagnose, Response::Diagnoses(found) => found)
    }

    pub(crate) fn start_step(&mut self, address: &StepAddress, step: &NewStep) -> Result<()> {
        expect!(self, Request::StartStep(address.clone(), Box::new(step.clone())), Response::Step(_) => ())
    }

    pub(crate) fn step(&mut self, address: &StepAddress, call: StepCall) -> Result<StepAnswer> {
        expect!(self, Request::Step(address.clone(), call), Response::Step(answer) => answer)
    }

    pub(crate) fn usage(&mut self) -> Result<Vec<UsageRow>> {
        expect!(self, Request::List(Listing::Usage), Response::Usage(rows) => rows)
    }

    pub(crate) fn set_aside(&mut self) -> Result<Vec<SetAsideRow>> {
        expect!(self, Request::List(Listing::SetAside), Response::SetAside(rows) => rows)
    }

    pub(crate) fn maintenance(&mut self) -> Result<Vec<MaintenanceRow>> {
        expect!(self, Request::List(Listing::Maintenance), Response::Maintenance(rows) => rows)
    }

    pub(crate) fn audit(&mut self, most: u32) -> Result<Vec<AuditRow>> {
        expect!(self, Request::List(Listing::Audit { most, before: None }), Response::Audit(rows) => rows)
    }

    /// Hands `visit` one page after another, until it returns false.
    pub(crate) fn jobs(
        &mut self,
        filter: &JobFilter,
        visit: impl FnMut(&mut Self, Vec<JobRow>) -> Result<bool>,
    ) -> Result<()> {
        self.jobs_from(filter, None, visit)
    }

    /// The same, but a job that is not on record has no rows, and is no error.
    pub(crate) fn jobs_on_record(
        &mut self,
        filter: &JobFilter,
        visit: impl FnMut(&mut Self, Vec<JobRow>) -> Result<bool>,
    ) -> Result<()> {
        self.jobs(filter, visit)
            .or_else(|error| if is_unknown(&error) { Ok(()) } else { Err(error) })
    }

    /// As [`Self::jobs`], from an id on.
    pub(crate) fn jobs_from(
        &mut self,
        filter: &JobFilter,
        mut from: Option<u64>,
        mut visit: impl FnMut(&mut Self, Vec<JobRow>) -> Result<bool>,
    ) -> Result<()> {
        loop {
            let (rows, next) = self.page(filter, from)?;
            if !visit(self, rows)? || next.is_none() {
                return Ok(());
            }
            from = next;
        }
    }

    /// What `digest` makes of each page of them, oldest first. A long listing is read from both
    /// ends at once, so that the server and this process both have work all the time.
    pub(crate) fn all_jobs<T>(
        &mut self,
        filter: &JobFilter,
        digest: impl Fn(Vec<JobRow>) -> T,
    ) -> Result<Vec<T>> {
        let (first, next) = self.page(filter, None)?;
        let Some(next) = next else { return Ok(vec![digest(first)]) };
        let unread = Mutex::new(next..u64::MAX);
        let read =
            |connection: &mut Self, newest_first, mut from, pages: SyncSender<Vec<JobRow>>| {
                let filter = JobFilter { newest_first, ..filter.clone() };
                loop {
                    let (mut rows, next) = connection.page(&filter, from)?;
                    let mut ids = unread.lock().expect("a panic ends the process");
                    rows.retain_mut(|row| clip(row, &ids));
                    match newest_first {
                        true => ids.end = ids.end.min(next.map_or(0, |it| it + 1)),
                        false => ids.start = ids.start.max(next.unwrap_or(u64::MAX)),
                    }
                    let has_met = ids.is_empty();
                    drop(ids);
                    newest_first.then(|| rows.reverse());
                    if pages.send(rows).is_err() || has_met {
                        return anyhow::Ok(());
                    }
                    from = next;
                }
            };
        let (mut other, (sender, pages)) = (Self::open(Some(&self.folder))?, sync_channel(2));
        std::thread::scope(|scope| {
            let ends =
                [(self, false, Some(next), sender.clone()), (&mut other, true, None, sender)];
            let readers = ends.map(|it| scope.spawn(move || read(it.0, it.1, it.2, it.3)));
            let digests = [first].into_iter().chain(pages);
            let mut digests: Vec<_> =
                digests.filter_map(|rows| Some((rows.first()?.id, digest(rows)))).collect();
            readers.into_iter().try_for_each(|it| it.join().expect("a panic ends the process"))?;
            digests.sort_unstable_by_key(|it| it.0);
            Ok(digests.into_iter().map(|it| it.1).collect())
        })
    }

    fn page(
        &mut self,
        filter: &JobFilter,
        from: Option<u64>,
    ) -> Result<(Vec<JobRow>, Option<u64>)> {
        if from.is_some() {
            allocator::expect_much();
        }
        let request = Request::Jobs { filter: filter.clone(), from, most: PAGE };
        expect!(self, request, Response::Jobs { rows, next } => (rows, next))
    }

    /// Only so many, and only if they are soon found.
    pub(crate) fn first_jobs(&mut self, filter: JobFilter, most: u32) -> Result<Vec<JobRow>> {
        expect!(self, Request::Jobs { filter, from: None, most }, Response::Jobs { rows, .. } => rows)
    }

    /// Of those that are on record.
    pub(crate) fn rows(&mut self, ids: Vec<u64>) -> Result<Vec<JobRow>> {
        expect!(self, Request::Rows(ids), Response::Jobs { rows, .. } => rows)
    }

    /// Returns how many jobs were running.
    pub(crate) fn signal(&mut self, id: u64, signal: i32, audience: Audience) -> Result<u64> {
        expect!(self, Request::Signal(id, signal, audience), Response::Changed(counts) => counts.iter().sum())
    }

    pub(crate) fn consumption(&mut self, id: u64) -> Result<Option<Consumption>> {
        expect!(self, Request::Consumption(id), Response::Consumption(it) => it)
    }

    pub(crate) fn overview(&mut self) -> Result<Overview> {
        expect!(self, Request::Overview, Response::Overview(it) => *it)
    }

    pub(crate) fn report(&mut self, query: ReportQuery) -> Result<(Vec<ReportRow>, ReportRow)> {
        expect!(self, Request::Report(query), Response::Report(rows, total) => (rows, *total))
    }

    pub(crate) fn create_token(&mut self, token: NewToken) -> Result<TokenRow> {
        expect!(self, Request::CreateToken(token), Response::Token(row) => row)
    }

    pub(crate) fn tokens(&mut self) -> Result<Vec<TokenRow>> {
        expect!(self, Request::List(Listing::Tokens), Response::Tokens(rows) => rows)
    }

    pub(crate) fn revoke_token(&mut self, id: String) -> Result<String> {
        expect!(self, Request::RevokeToken(id), Response::Done(done) => done)
    }

    /// Returns the dashboard's address.
    pub(crate) fn sign_in(&mut self, digest: Vec<u8>, for_wall: bool) -> Result<String> {
        expect!(self, Request::SignIn { digest: digest.into(), for_wall }, Response::SignIn(address) => address)
    }

    pub(crate) fn job(&mut self, id: u64) -> Result<JobDetail> {
        expect!(self, Request::Show(id), Response::Job(detail) => *detail)
    }

    pub(crate) fn control(&mut self, action: Action, ids: &[u64]) -> Result<Vec<u64>> {
        expect!(self, Request::Control(action, ids.to_vec()), Response::Changed(counts) => counts)
    }

    pub(crate) fn progress(&mut self, ids: &[u64], seen: Option<Progress>) -> Result<Progress> {
        expect!(self, Request::Progress { ids: ids.to_vec(), seen }, Response::Progress(it) => it)
    }

    /// Waits until all of these jobs have ended.
    pub(crate) fn await_end(&mut self, ids: &[u64]) -> Result<Progress> {
        let mut progress = self.progress(ids, None)?;
        while !progress.is_over() {
            progress = self.progress(ids, Some(progress))?;
        }
        Ok(progress)
    }

    /// Some bytes, and whether the job had ended before they were read.
    pub(crate) fn log(&mut self, id: u64, offset: u64, follow: bool) -> Result<(LogChunk, bool)> {
        expect!(self, Request::Log { id, offset, follow }, Response::Log { chunk, ended } => (chunk, ended))
    }

    pub(crate) fn shares(&mut self) -> Result<Vec<ShareRow>> {
        expect!(self, Request::Shares, Response::Shares(rows) => rows)
    }

    pub(crate) fn cycle(&mut self, action: CycleAction) -> Result<Vec<PlanStep>> {
        expect!(self, Request::Cycle(action), Response::Plan(plan) => plan)
    }

    /// The policy's text, and the cluster's nodes.
    pub(crate) fn policy(&mut self) -> Result<(String, Vec<NodeSpec>)> {
        expect!(self, Request::Policy, Response::Policy { text, nodes, .. } => (text, nodes.into_iter().map(node_spec).collect()))
    }

    pub(crate) fn apply_policy(
        &mut self,
        Document { name, text }: Document,
    ) -> Result<Vec<String>> {
        expect!(self, Request::ApplyPolicy { name, text, replaces: None, dry_run: false }, Response::Applied(warnings) => warnings)
    }

    pub(crate) fn preview_policy(&mut self, Document { name, text }: Document) -> Result<Preview> {
        expect!(self, Request::ApplyPolicy { name, text, replaces: None, dry_run: true }, Response::Preview(preview) => preview)
    }
}

#[cfg(test)]
mod tests {
    use apportion_api::{JobRow, Progress};

    #[test]
    fn tasks_that_the_other_end_has_listed_are_cut_from_a_run() {
        let clipped = |ids| {
            let tasks = Some(Progress { pending: 10, ..Progress::default() });
            let mut row = JobRow { id: 100, index: Some(1), tasks, ..JobRow::default() };
            super::clip(&mut row, &ids).then(|| (row.id, super::last_id(&row), row.index))
        };
        assert_eq!(clipped(0..200), Some((100, 109, Some(1))));
        assert_eq!(clipped(103..108), Some((103, 107, Some(4))));
        assert_eq!((clipped(110..200), clipped(0..100)), (None, None));
    }
}
