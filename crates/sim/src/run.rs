//! The clock and the stand-in for running jobs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use apportion_engine::{
    Effect, Engine, JobId, NodeId, Outcome, Policy, Submission, Time, TooManyResources, names,
};
use apportion_notation::policy::Review;
use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::admission::{Admitted, admit};
use crate::ledger::{JobRecord, Ledger, Spell};
use crate::report::Report;
use crate::scenario::{Event, Origin, Scenario};

/// Runs a scenario to its end, starting with `policy`. `progress` is told now and then how far it
/// is, from 0 to 1.
pub fn run<'a>(
    scenario: &'a Scenario,
    policy: &Policy,
    mut progress: impl FnMut(f64),
) -> Result<Report<'a>, TooManyResources> {
    let mut simulation = Simulation::new(scenario, policy)?;
    let until = scenario.until.unwrap_or(Time::NEVER);
    let mut steps = 0_u64;
    while let Some(now) = simulation.next_instant().filter(|&now| now <= until) {
        simulation.step(now)?;
        steps += 1;
        if steps.is_multiple_of(256) {
            let by_jobs = simulation.ended as f64 / simulation.ledger.jobs.len().max(1) as f64;
            progress(by_jobs.max(now.millis() as f64 / until.millis() as f64));
        }
    }
    Ok(simulation.finish())
}

struct Attempt {
    nodes: SmallVec<NodeId, 1>,
    /// How much it holds of the resource that stands for work.
    size: f64,
    ends: Time,
    outcome: Outcome,
    cancelled: bool,
}

struct Simulation<'a> {
    scenario: &'a Scenario,
    engine: Engine,
    now: Time,
    ledger: Ledger,
    attempts: FxHashMap<JobId, Attempt>,
    /// An entry is stale unless it matches its attempt's end.
    ends: BinaryHeap<Reverse<(Time, JobId)>>,
    /// For each arrival: how many of its jobs have yet to succeed, or none if one never will.
    to_succeed: Vec<Option<u32>>,
    /// For each arrival: its own time limit, or the one that the policy gave it.
    time_limits: Vec<Option<Duration>>,
    /// How many arrivals, events and expectations have been dealt with.
    next: [usize; 3],
    /// CPUs, unless the cluster has none.
    work: String,
    work_capacity: f64,
    cycle_asked_for: bool,
    ended: u64,
    warnings: Vec<String>,
    unmet: Vec<String>,
}

impl<'a> Simulation<'a> {
    fn new(scenario: &'a Scenario, policy: &Policy) -> Result<Self, TooManyResources> {
        let mut engine = Engine::new(Time::ZERO, policy.clone());
        for node in &scenario.nodes {
            engine.set_node(Time::ZERO, node)?;
        }
        engine.set_maintenance(Time::ZERO, scenario.maintenance.clone());
        let capacity = engine.capacity();
        let work = capacity.iter().find(|(_, amount)| **amount > 0).map(|(name, _)| name.clone());
        let work = work.filter(|_| capacity[names::CPU] == 0).unwrap_or(names::CPU.to_owned());
        let mut ledger = Ledger::default();
        for (arrival, entry) in scenario.arrivals.iter().enumerate() {
            let record = JobRecord { arrival, ..JobRecord::default() };
            ledger.jobs.extend(std::iter::repeat_n(record, entry.jobs.count as usize));
        }
        Ok(Self {
            scenario,
            warnings: Review::new(policy, &scenario.nodes)?.warnings,
            engine,
            now: Time::ZERO,
            ledger,
            attempts: FxHashMap::default(),
            ends: BinaryHeap::new(),
            to_succeed: scenario.arrivals.iter().map(|it| Some(it.jobs.count)).collect(),
            time_limits: vec![None; scenario.arrivals.len()],
            next: [0; 3],
            work_capacity: capacity[&work] as f64,
            work,
            cycle_asked_for: false,
            ended: 0,
            unmet: Vec::new(),
        })
    }

    fn next_instant(&mut self) -> Option<Time> {
        while self.ends.peek().is_some_and(|&Reverse((time, job))| !self.ends_at(job, time)) {
            self.ends.pop();
        }
        let Scenario { arrivals, events, expectations, .. } = self.scenario;
        let unfinished = self.ended + self.ledger.skipped < self.ledger.jobs.len() as u64;
        let instants = [
            arrivals.get(self.next[0]).map(|arrival| arrival.at),
            events.get(self.next[1]).map(|&(at, _)| at),
            expectations.get(self.next[2]).map(|expectation| expectation.at),
            self.ends.peek().map(|&Reverse((time, _))| time),
            self.engine.next_wakeup().filter(|_| unfinished),
        ];
        instants.into_iter().flatten().filter(|&time| time != Time::NEVER).min()
    }

    fn ends_at(&self, job: JobId, time: Time) -> bool {
        self.attempts.get(&job).is_some_and(|attempt| attempt.ends == time)
    }

    fn advance(&mut self, now: Time) {
        if self.next[0] > 0 {
            self.ledger.offered += self.work_capacity * (now - self.now).as_secs_f64();
        }
        self.now = now;
    }

    /// Exits, then events, then arrivals, then a cycle, and last the expectations.
    fn step(&mut self, now: Time) -> Result<(), TooManyResources> {
        let Scenario { arrivals, events, expectations, .. } = self.scenario;
        self.advance(now);
        while let Some(&Reverse((time, job))) = self.ends.peek().filter(|end| end.0.0 <= now) {
            self.ends.pop();
            if self.ends_at(job, time) {
                self.end_attempt(job);
            }
        }
        while let Some((_, event)) = events.get(self.next[1]).filter(|(at, _)| *at <= now) {
            self.next[1] += 1;
            self.happen(event)?;
        }
        self.carry_out_effects();
        while arrivals.get(self.next[0]).is_some_and(|arrival| arrival.at <= now) {
            self.next[0] += 1;
            self.arrive(self.next[0] - 1)?;
        }
        if std::mem::take(&mut self.cycle_asked_for) {
            self.engine.run_cycle(now);
        } else {
            self.engine.cycle(now);
        }
        self.carry_out_effects();
        if self.ends.peek().is_none_or(|end| end.0.0 > now) {
            while expectations.get(self.next[2]).is_some_and(|it| it.at <= now) {
                self.check_next_expectation();
            }
        }
        Ok(())
    }

    fn check_next_expectation(&mut self) {
        let expectation = &self.scenario.expectations[self.next[2]];
        self.unmet.extend(expectation.check(
            self.scenario,
            &mut self.engine,
            self.now,
            &self.ledger,
        ));
        self.next[2] += 1;
    }

    fn arrive(&mut self, position: usize) -> Result<(), TooManyResources> {
        let arrivals = &self.scenario.arrivals;
        let arrival = &arrivals[position];
        let admitted =
            admit(&mut self.engine, arrival, self.scenario.is_log()).and_then(|admitted| {
                let may_run = arrival.after.iter().all(|&it| self.to_succeed[it].is_some());
                may_run
                    .then_some(admitted)
                    .ok_or_else(|| "a job that it depends on did not succeed".into())
            });
        let Admitted { owner, request, warning } = match admitted {
            Ok(admitted) => admitted,
            Err(cause) => {
                let whose =
                    if self.scenario.is_log() { "the log" } else { &arrival.submitter.owner.user };
                self.ledger.skip(arrival.jobs.count, format!("of {whose}'s jobs: {cause}"));
                self.to_succeed[position] = None;
                return Ok(());
            }
        };
        self.warnings.extend(warning);
        self.time_limits[position] = request.time_limit;
        if !self.scenario.expectations.is_empty() {
            self.ledger.note_owner(&owner);
        }
        let queue = self.ledger.queue_number(&owner.queue);
        for id in arrival.jobs.first.0..=arrival.jobs.last().0 {
            let record = self.ledger.job(JobId(id));
            (record.submit, record.queue) = (Some(self.now), queue);
        }
        let unfinished = arrival.after.iter().filter(|&&it| self.to_succeed[it] != Some(0));
        let submission = Submission {
            priority: arrival.priority,
            throttle: arrival.throttle,
            notice: arrival.notice,
            after: unfinished.map(|&it| arrivals[it].jobs).collect(),
            ..Submission::new(arrival.jobs, owner, request, self.now)
        };
        self.engine.submit(self.now, &submission)
    }

    fn happen(&mut self, event: &Event) -> Result<(), TooManyResources> {
        let (now, jobs) = (self.now, |position: &usize| self.scenario.arrivals[*position].jobs);
        match event {
            Event::Cancel(position) => drop(self.engine.cancel(now, jobs(position))),
            Event::Hold(position) => drop(self.engine.hold(now, jobs(position))),
            Event::Release(position) => drop(self.engine.release(now, jobs(position))),
            Event::Policy(policy) => self.engine.set_policy(now, (**policy).clone()),
            Event::Nodes(nodes) => {
                nodes.iter().try_for_each(|it| self.engine.set_node(now, it).map(drop))?
            }
            Event::Usage(subject, change) => self.engine.change_usage(now, subject, *change),
            Event::RunCycle => self.cycle_asked_for = true,
            Event::Pause(paused) => self.engine.set_paused(*paused),
            Event::Down(name) => self.lose_node(name),
        }
        self.work_capacity = self.engine.capacity().get(&self.work).map_or(0.0, |it| *it as f64);
        Ok(())
    }

    fn lose_node(&mut self, name: &str) {
        let Some(node) = self.engine.find_node(name) else { return };
        self.carry_out_effects();
        self.engine.take_node_down(self.now, node);
        let on_node = self.attempts.iter().filter(|(_, attempt)| attempt.nodes.contains(&node));
        let mut jobs: Vec<JobId> = on_node.map(|(&job, _)| job).collect();
        jobs.sort_unstable();
        for job in jobs {
            self.cut_short(job, self.now, Outcome::Requeued);
            self.end_attempt(job);
        }
    }

    fn carry_out_effects(&mut self) {
        for effect in self.engine.take_effects() {
            match effect {
                Effect::Start { job, parts } => {
                    let amounts =
                        parts.iter().map(|it| self.engine.amount(&it.amounts, &self.work));
                    let size = amounts.sum::<u64>() as f64;
                    self.begin_attempt(job, parts.iter().map(|part| part.node).collect(), size);
                }
                // A victim is taken to use all its grace, which is the worst case for the claimant.
                Effect::Evict(eviction) => {
                    self.ledger.evictions += 1;
                    self.ledger.job(eviction.job).evictions += 1;
                    self.cut_short(eviction.job, self.now + eviction.grace, Outcome::Requeued);
                }
                Effect::Stop(job) => self.cut_short(job, self.now, Outcome::Failed),
                Effect::Cancelled { jobs, .. } => {
                    (jobs.first.0..=jobs.last().0).for_each(|id| self.end_job(JobId(id), false));
                }
            }
        }
    }

    fn begin_attempt(&mut self, job: JobId, nodes: SmallVec<NodeId, 1>, size: f64) {
        let record = self.ledger.job(job);
        record.first_start.get_or_insert(self.now);
        (record.start, record.running) = (Some(self.now), true);
        let arrival = &self.scenario.arrivals[record.arrival];
        let after = |span: Option<_>| span.map_or(Time::NEVER, |span| self.now + span);
        let (done, limit) = (after(arrival.runtime), after(self.time_limits[record.arrival]));
        let outcome = if done <= limit { Outcome::Succeeded } else { Outcome::Failed };
        let ends = done.min(limit);
        self.attempts.insert(job, Attempt { nodes, size, ends, outcome, cancelled: false });
        self.ends.push(Reverse((ends, job)));
        self.ledger.running += 1;
    }

    fn cut_short(&mut self, job: JobId, by: Time, outcome: Outcome) {
        let attempt = self.attempts.get_mut(&job).expect("the engine stops only what it started");
        if !attempt.cancelled {
            (attempt.outcome, attempt.cancelled) = (outcome, outcome == Outcome::Failed);
        }
        attempt.ends = attempt.ends.min(by);
        self.ends.push(Reverse((attempt.ends, job)));
    }

    fn end_attempt(&mut self, job: JobId) {
        let attempt = self.attempts.remove(&job).expect("the job is running");
        let record = self.ledger.job(job);
        record.running = false;
        let start = record.start.unwrap_or(self.now);
        let work = attempt.size * (self.now - start).as_secs_f64();
        self.ledger.running -= 1;
        if attempt.outcome == Outcome::Requeued {
            self.ledger.lost += work;
            self.ledger.lost_spells.push(Spell { job, start, end: self.now });
        } else {
            self.ledger.useful += work;
            self.end_job(job, attempt.outcome == Outcome::Succeeded);
        }
        self.engine.finish(self.now, job, attempt.outcome);
    }

    fn end_job(&mut self, job: JobId, succeeded: bool) {
        let record = self.ledger.job(job);
        record.end = Some(self.now);
        let left = &mut self.to_succeed[record.arrival];
        *left = left.filter(|_| succeeded).map(|left| left - 1);
        self.ended += 1;
    }

    fn finish(mut self) -> Report<'a> {
        self.advance(self.scenario.until.unwrap_or(self.now));
        while self.next[2] < self.scenario.expectations.len() {
            self.check_next_expectation();
        }
        // In order of id, so that the sum does not depend on the order of a hash table.
        for (record, id) in self.ledger.jobs.iter().zip(1..).filter(|(record, _)| record.running) {
            let ran = self.now - record.start.unwrap_or(self.now);
            self.ledger.useful += self.attempts[&JobId(id)].size * ran.as_secs_f64();
        }
        let mut summary = self.ledger.summary();
        if let Origin::Log { skipped, notes } = &self.scenario.origin {
            summary.skipped += skipped;
            self.warnings.extend_from_slice(notes);
        }
        let warnings = self.warnings.into_iter().unique().chain(self.ledger.skips()).collect();
        Report {
            scenario: self.scenario,
            end: self.now,
            shares: self.engine.shares(self.now),
            summary,
            ledger: self.ledger,
            warnings,
            unmet: self.unmet,
        }
    }
}
