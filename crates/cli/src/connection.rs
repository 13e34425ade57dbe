//! Each request to the server, with the answer that it expects.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use apportion_api::node::LogChunk;
use apportion_api::{
    Action, Client, CycleAction, JobDetail, JobFilter, JobRow, NewJob, PlanStep, Progress, Request,
    Response, ShareRow, folder,
};
use apportion_engine::Amounts;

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

impl Connection {
    pub(crate) fn open(dir: Option<&Path>) -> Result<Self> {
        let folder = dir.map_or_else(folder::nearest, Path::to_owned);
        Ok(Self { client: Client::connect(&folder)?, folder })
    }

    /// For commands that wait on jobs, which outlive their server.
    pub(crate) fn outlast_restarts(&mut self) {
        self.client.set_patience(Duration::MAX);
    }

    pub(crate) fn submit(&mut self, job: NewJob) -> Result<u64> {
        expect!(self, Request::Submit(Box::new(job)), Response::Submitted(id) => id)
    }

    /// Hands `visit` one page after another, until it returns false.
    pub(crate) fn jobs(
        &mut self,
        filter: &JobFilter,
        mut visit: impl FnMut(&mut Self, Vec<JobRow>) -> Result<bool>,
    ) -> Result<()> {
        let mut next = Some(0);
        while let Some(from) = next {
            let request = Request::Jobs { filter: filter.clone(), from };
            let page: Result<_> =
                expect!(self, request, Response::Jobs { rows, next } => (rows, next));
            let (rows, following) = page?;
            next = if visit(self, rows)? { following } else { None };
        }
        Ok(())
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
        while progress.ended() < progress.total() {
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

    /// The policy's text, and the cluster's capacity.
    pub(crate) fn policy(&mut self) -> Result<(String, Amounts)> {
        expect!(self, Request::Policy, Response::Policy { text, capacity } => (text, capacity))
    }

    pub(crate) fn apply_policy(&mut self, name: String, text: String) -> Result<Vec<String>> {
        expect!(self, Request::ApplyPolicy { name, text }, Response::Applied(warnings) => warnings)
    }
}
