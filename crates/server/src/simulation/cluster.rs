//! The servers, the wires between them and the nodes, and the clients.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use apportion_api::administration::Administration;
use apportion_api::node::{Arrival, FromAgent, ToAgent};
use apportion_api::roster::{NodeAction, NodeState};
use apportion_api::{Action, Command, Credentials, Failure, NewJob, Response};
use apportion_engine::Identity;
use apportion_notation::document::Document;
use apportion_store::{Location, Reader, Store};
use fastrand::Rng;
use tokio::sync::mpsc;

use super::host::{Host, SILENCE_MS};
use super::observer::Observer;
use crate::caller::Caller;
use crate::clock::{Clock, Reading};
use crate::scheduler::{ConnectionId, Fault, Scheduler, Settings};

pub(super) const STEP_MS: u64 = 100;
/// A directory that the nodes have, and one that only the submitter's machine has.
pub(super) const SHARED: &str = "/shared";
pub(super) const UNSHARED: &str = "/unshared";
const HOSTS: usize = 4;
const POLICY: &str = "reclaim = { after = '5s', grace = '2s' }";
const LONGEST_REST_MS: u64 = 2 * 60 * 60 * 1000;

/// A job, as its owner thinks of it.
#[derive(Clone, Debug)]
pub(super) struct Work {
    pub(super) user: &'static str,
    pub(super) ms: u64,
    pub(super) exit_code: i32,
    pub(super) dying_ms: u64,
    pub(super) cpus: u64,
    pub(super) gpus: u64,
    pub(super) nodes: u32,
    pub(super) directory: &'static str,
}

impl Default for Work {
    fn default() -> Self {
        Self {
            user: "bob",
            ms: 1000,
            exit_code: 0,
            dying_ms: 0,
            cpus: 1,
            gpus: 0,
            nodes: 1,
            directory: SHARED,
        }
    }
}

pub(super) struct Server {
    number: u64,
    scheduler: Scheduler,
    clock_offset_ms: u64,
    pub(super) frozen_until_ms: u64,
    /// It dies in its next batch, before the commit.
    pub(super) is_doomed: bool,
}

enum Upward {
    Arrival(Box<Arrival>, mpsc::UnboundedSender<ToAgent>),
    Message(FromAgent),
}

/// A connection. Like TCP it keeps its order, and either end may go on after the other has left.
pub(super) struct Wire {
    host: usize,
    server: u64,
    connection: Option<ConnectionId>,
    orders: mpsc::UnboundedReceiver<ToAgent>,
    upward: VecDeque<Upward>,
    downward: VecDeque<ToAgent>,
    heard_ms: u64,
    /// Nothing goes up before the first, or down before the second.
    pub(super) stalled_until_ms: [u64; 2],
}

pub(super) struct Cluster {
    pub(super) random: Rng,
    pub(super) now_ms: u64,
    pub(super) hosts: Vec<Host>,
    /// The last is in charge, and any others do not yet know that they are not.
    pub(super) servers: Vec<Server>,
    pub(super) wires: BTreeMap<u64, Wire>,
    pub(super) observer: Observer,
    pub(super) lease: Option<Duration>,
    /// Messages are delayed and repeated, and answers to clients lost.
    pub(super) is_unreliable: bool,
    pub(super) writes_fail: Arc<AtomicBool>,
    store: Location,
    numbers: u64,
    /// Submissions whose clients have had no answer, by key.
    unanswered: VecDeque<(u64, Work)>,
}

fn caller() -> Caller {
    let identity = Identity { user: "root".to_owned(), groups: Vec::new() };
    Caller {
        credentials: Credentials::default(),
        identity,
        voucher: None,
        has_powers: true,
        token: None,
        account: None,
    }
}

fn key(number: u64) -> [u8; 16] {
    u128::from(number).to_be_bytes()
}

impl Server {
    fn reading(&self, now_ms: u64) -> Reading {
        reading(now_ms, self.clock_offset_ms)
    }
}

fn reading(now_ms: u64, offset_ms: u64) -> Reading {
    Reading {
        time_of_day: Duration::from_millis((1 << 40) + now_ms + offset_ms),
        uptime: Duration::from_millis(now_ms),
    }
}

impl Cluster {
    pub(super) fn new(case: u64, has_lease: bool, is_traced: bool) -> Self {
        let mut cluster = Self {
            random: Rng::with_seed(case),
            now_ms: 0,
            hosts: (0..HOSTS).map(Host::new).collect(),
            servers: Vec::new(),
            wires: BTreeMap::new(),
            observer: Observer::new(is_traced),
            lease: has_lease.then_some(Duration::from_secs(12)),
            is_unreliable: false,
            writes_fail: Arc::default(),
            store: Location::memory(),
            numbers: 0,
            unanswered: VecDeque::new(),
        };
        cluster.start_server(0);
        cluster
            .request(|it| {
                it.apply_policy(&caller(), &Document::new("policy", POLICY.as_bytes()), None)
            })
            .unwrap();
        cluster.run_for(2000);
        cluster
    }

    fn number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    pub(super) fn start_server(&mut self, clock_offset_ms: u64) {
        let mut store = Store::open(&self.store).unwrap();
        let (fails, mut random) = (Arc::clone(&self.writes_fail), self.random.fork());
        store.inject_faults(Box::new(move || fails.load(Ordering::Relaxed) && random.u8(..4) == 0));
        let settings = Settings { node_lease: self.lease, ..Settings::default() };
        let scheduler =
            Scheduler::open(store, settings, Clock::new(reading(self.now_ms, clock_offset_ms)))
                .unwrap();
        let number = self.number();
        self.servers.push(Server {
            number,
            scheduler,
            clock_offset_ms,
            frozen_until_ms: 0,
            is_doomed: false,
        });
    }

    /// Runs one batch, as the server's own loop does. With no answer, the server has gone.
    fn batch<T>(
        &mut self,
        position: usize,
        calls: impl FnOnce(&mut Scheduler) -> T,
    ) -> Option<(T, Option<Failure>)> {
        let server = &mut self.servers[position];
        server.scheduler.clock.tick(server.reading(self.now_ms));
        let result = calls(&mut server.scheduler);
        let finished = (!server.is_doomed).then(|| server.scheduler.finish_batch());
        if let Some(Ok(batch)) = finished {
            return Some((result, batch.failure));
        }
        if let Some(Err(error)) = finished {
            assert!(
                matches!(error.downcast_ref(), Some(apportion_store::Error::Deposed)),
                "{error:#}"
            );
        }
        self.servers.remove(position);
        None
    }

    fn awake_server(&mut self) -> Option<usize> {
        let awake =
            (0..self.servers.len()).filter(|&it| self.servers[it].frozen_until_ms <= self.now_ms);
        self.random.choice(awake.collect::<Vec<_>>())
    }

    /// A client's request, to whichever server it finds.
    fn request<T>(&mut self, change: impl FnOnce(&mut Scheduler) -> Result<T, Fault>) -> Option<T> {
        let position = self.awake_server()?;
        let (result, failure) = self.batch(position, |it| it.attempt(change))?;
        result.ok().filter(|_| failure.is_none())
    }

    /// Its client tries until it has an answer.
    pub(super) fn submit(&mut self, work: Work) {
        let number = self.number();
        self.unanswered.push_back((number, work));
    }

    fn try_submissions(&mut self) {
        while let Some((number, work)) = self.unanswered.front().cloned() {
            let arguments = [
                "work".to_owned(),
                work.ms.to_string(),
                work.exit_code.to_string(),
                work.dying_ms.to_string(),
            ];
            let arguments = arguments.map(|it| it.into_bytes().into()).into();
            let command = Command {
                arguments,
                directory: work.directory.as_bytes().to_vec().into(),
                ..Command::default()
            };
            let job = NewJob {
                key: key(number),
                millicpus: work.cpus * 1000,
                gpus: work.gpus,
                nodes: work.nodes,
                command,
                ..NewJob::default()
            };
            // Each node is another machine than the one that the job comes from.
            let from =
                Caller { voucher: Some(("login".to_owned(), Default::default())), ..caller() };
            let charged = Identity { user: work.user.to_owned(), groups: Vec::new() };
            match self.request(|it| it.submit(&from, charged, job)) {
                Some(Response::Submitted { id, .. })
                    if !(self.is_unreliable && self.random.u8(..8) == 0) =>
                {
                    self.observer.note_answer(id, work);
                    self.unanswered.pop_front();
                }
                _ => return,
            }
        }
    }

    pub(super) fn control(&mut self, action: Action, job: u64) {
        self.observer.note_cancellation(job);
        self.request(|it| it.control(&caller(), action, &[job]));
    }

    /// Returns whether it is known to have been done.
    pub(super) fn act_on(&mut self, host: usize, action: NodeAction) -> bool {
        let act = Administration::Nodes {
            names: vec![self.hosts[host].name.clone()],
            action,
            reason: None,
        };
        let key = key(self.number());
        self.request(|it| it.administer(&caller(), &key, act, None)).is_some()
    }

    pub(super) fn remove(&mut self, host: usize) {
        self.act_on(host, NodeAction::Remove);
    }

    pub(super) fn failing_nodes(&self) -> Vec<String> {
        let rows = self.servers[0].scheduler.node_rows().into_iter();
        rows.filter(|row| row.state == NodeState::Failing).map(|row| row.name).collect()
    }

    pub(super) fn run_for(&mut self, ms: u64) {
        (0..ms / STEP_MS).for_each(|_| self.step());
    }

    pub(super) fn step(&mut self) {
        self.now_ms += STEP_MS;
        self.try_submissions();
        (0..self.servers.len()).rev().for_each(|position| self.serve(position));
        for host in 0..self.hosts.len() {
            self.run_host(host);
            let happenings = self.hosts[host].machine.take_happenings();
            self.observer.watch(self.now_ms, host, happenings);
        }
        self.observer.check_instant();
    }

    fn serve(&mut self, position: usize) {
        let (now_ms, server) = (self.now_ms, &mut self.servers[position]);
        if server.frozen_until_ms > now_ms {
            return self
                .wires
                .values_mut()
                .filter(|it| it.server == server.number)
                .for_each(|it| it.heard_ms = now_ms);
        }
        server.scheduler.clock.tick(server.reading(now_ms));
        let (number, mut wires) = (server.number, std::mem::take(&mut self.wires));
        let (mut arrived, mut silent) = (Vec::new(), Vec::new());
        for (&id, wire) in wires.iter_mut().filter(|(_, wire)| wire.server == number) {
            let host = &self.hosts[wire.host];
            let is_flowing = wire.stalled_until_ms[0].max(host.cut_off_until_ms) <= now_ms;
            if is_flowing && !wire.upward.is_empty() {
                wire.heard_ms = now_ms;
                arrived.extend(wire.upward.drain(..).map(|message| (id, message)));
            } else if wire.connection.is_some()
                && (now_ms > wire.heard_ms + SILENCE_MS || is_flowing && host.wire() != Some(id))
            {
                silent.push(id);
            }
        }
        if !arrived.is_empty()
            || !silent.is_empty()
            || server.scheduler.time_to_next_duty().is_some_and(|it| it.is_zero())
        {
            let mut newcomers = Vec::new();
            let calls = |scheduler: &mut Scheduler| {
                silent
                    .iter()
                    .filter_map(|id| wires.remove(id)?.connection)
                    .for_each(|it| scheduler.leave(it));
                for (id, message) in arrived {
                    let wire = wires.get_mut(&id).expect("only silent ones were removed");
                    match (message, wire.connection) {
                        (Upward::Arrival(arrival, sender), _) => {
                            let arrive = scheduler.attempt(|it| it.arrive(None, *arrival, sender));
                            wire.connection = arrive.ok().and_then(Result::ok);
                            newcomers.push(id);
                        }
                        (Upward::Message(message), Some(connection)) => {
                            drop(scheduler.attempt(|it| it.hear(connection, message)))
                        }
                        (Upward::Message(_), None) => {}
                    }
                }
            };
            if let Some((_, Some(_failure))) = self.batch(position, calls) {
                let refused = newcomers.iter().filter_map(|id| wires.remove(id)?.connection);
                refused.for_each(|connection| self.servers[position].scheduler.leave(connection));
            }
        }
        self.wires = wires;
    }

    fn run_host(&mut self, number: usize) {
        let (now_ms, server, id) = (self.now_ms, self.awake_server(), self.number());
        let host = &mut self.hosts[number];
        let is_reachable = host.cut_off_until_ms <= now_ms;
        if host.wire().is_none() && host.agent_down_until_ms <= now_ms && self.random.u8(..3) == 0 {
            match server.filter(|_| is_reachable) {
                None => drop(host.greet_keeper()),
                Some(server) => {
                    let (sender, orders) = mpsc::unbounded_channel();
                    let upward = [Upward::Arrival(Box::new(host.connect(id)), sender)].into();
                    let (server, downward) = (self.servers[server].number, VecDeque::new());
                    let stalled_until_ms = [
                        if self.is_unreliable && self.random.u8(..8) == 0 {
                            now_ms + self.random.u64(..25_000)
                        } else {
                            0
                        },
                        0,
                    ];
                    self.wires.insert(
                        id,
                        Wire {
                            host: number,
                            server,
                            connection: None,
                            orders,
                            upward,
                            downward,
                            heard_ms: now_ms,
                            stalled_until_ms,
                        },
                    );
                }
            }
        }
        let mut said = host.run_for(STEP_MS);
        let Some(id) = host.wire() else { return };
        let Some(wire) = self.wires.get_mut(&id) else {
            // A reset is a message too.
            if is_reachable {
                host.hang_up()
            }
            return;
        };
        let mut copies = || if self.is_unreliable && self.random.u8(..10) == 0 { 2 } else { 1 };
        while let Ok(order) = wire.orders.try_recv() {
            wire.downward.extend(std::iter::repeat_n(order, copies()));
        }
        if is_reachable && wire.stalled_until_ms[1] <= now_ms {
            for message in wire.downward.drain(..) {
                self.observer.trace(now_ms, number, &message);
                said.extend(host.hear(message));
            }
            if wire.orders.is_closed() {
                host.hang_up();
            }
        }
        for message in said {
            self.observer.trace(now_ms, number, &message);
            wire.upward.extend(std::iter::repeat_n(message, copies()).map(Upward::Message));
        }
    }

    /// Runs until all work is done, and then checks the books against what was seen.
    pub(super) fn run_to_rest(&mut self) {
        let (start_ms, store) = (self.now_ms, Reader::open(&self.store).unwrap());
        let is_busy = |cluster: &Self| {
            !cluster.unanswered.is_empty() || !store.submissions(0, false, 1).unwrap().is_empty()
        };
        while is_busy(self) {
            assert!(
                self.now_ms < start_ms + LONGEST_REST_MS,
                "it never came to rest: {:#?}",
                self.servers[0].scheduler.node_rows()
            );
            // As their owners would, for jobs that were held because no node could launch them.
            let live = store.submissions(0, false, u32::MAX).unwrap().into_iter().map(|it| it.id);
            let held: Vec<_> = live.filter(|&job| !store.held(job).unwrap().is_empty()).collect();
            self.request(|it| it.control(&caller(), Action::Release, &held));
            self.run_for(2000);
        }
        // Long enough for what was stalled to arrive, and for what is slow to die to do so.
        self.run_for(40_000);
        self.observer.check_outcomes(&store);
        let [server] = &mut self.servers[..] else { panic!("a deposed server has not noticed") };
        let scheduler = &mut server.scheduler;
        assert_eq!(scheduler.running_jobs(), 0);
        for share in scheduler.engine.shares(scheduler.clock.now()) {
            assert!(
                share.running == 0 && share.waiting == 0 && share.held.values().all(|&it| it == 0),
                "{share:?}"
            );
        }
        for row in scheduler.node_rows() {
            assert!(
                row.jobs.is_empty() && matches!(row.state, NodeState::Up | NodeState::Failing),
                "{row:?}"
            );
        }
        for host in &mut self.hosts {
            let left = host.greet_keeper().attempts;
            assert!(left.is_empty(), "{} still has {left:?}", host.name);
        }
    }
}
