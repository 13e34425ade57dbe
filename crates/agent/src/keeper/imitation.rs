//! The real keeper, on a machine whose processes, disk and clock are made up.
//!
//! A command is read as `PROGRAM MILLISECONDS EXIT-CODE MILLISECONDS-TO-DIE`, and with fewer
//! arguments it runs until it is stopped. One that takes time to die heeds no signal but the last.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use apportion_api::keeper::{
    AttemptId, Inventory, Launch, Notice, Obstacle, Place, Status, ToKeeper,
};
use rustix::process::{Pid, Signal};

use super::journal::{Disk, Journal, Record};
use super::kernel::{Failure, Kernel, Quarters, Reaped};
use super::state::Keeper;

/// A job's first process on one node.
#[derive(Clone, Debug)]
pub struct Process {
    /// Whose.
    pub attempt: AttemptId,
    /// What it was given.
    pub place: Place,
    /// The same.
    pub millicpus: u64,
    /// When it will end, and how.
    fate: (u64, Status),
    dying_ms: u64,
    is_keepers_child: bool,
}

/// What an observer sees on a machine.
#[derive(Clone, Debug)]
pub enum Happening {
    /// A process has started.
    Born(Process),
    /// It has ended.
    Died(Process, Status),
}

/// What is wrong with a machine.
#[derive(Clone, Debug, Default)]
pub struct Ailments {
    /// Its journal cannot be written.
    pub failing_disk: bool,
    /// It cannot start processes.
    pub broken: bool,
    /// Directories that it lacks.
    pub missing: Vec<&'static str>,
}

#[derive(Debug, Default)]
struct World {
    uptime_ms: u64,
    ailments: Ailments,
    last_pid: i32,
    processes: BTreeMap<i32, Process>,
    unreaped: Vec<(i32, Status)>,
    failures: BTreeMap<i32, Failure>,
    cached: Vec<u8>,
    synced: Vec<u8>,
    happenings: Vec<Happening>,
}

#[derive(Debug)]
struct Imitation {
    boot: String,
    world: Rc<RefCell<World>>,
}

fn pid(number: i32) -> Pid {
    Pid::from_raw(number).expect("numbers start at 1")
}

impl Disk for Rc<RefCell<World>> {
    fn write_at(&self, bytes: &[u8], offset: usize) -> io::Result<()> {
        let world = &mut *self.borrow_mut();
        if world.ailments.failing_disk {
            return Err(io::Error::from_raw_os_error(libc::ENOSPC));
        }
        world.cached.resize(world.cached.len().max(offset + bytes.len()), 0);
        world.cached[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let world = &mut *self.borrow_mut();
        world.synced.clone_from(&world.cached);
        Ok(())
    }
}

impl Kernel for Imitation {
    fn boot(&self) -> &str {
        &self.boot
    }

    fn house(&mut self, _: &Launch) -> io::Result<Quarters> {
        Ok(Quarters::default())
    }

    fn spawn(&mut self, launch: &Launch, _: &Record) -> io::Result<Pid> {
        let world = &mut *self.world.borrow_mut();
        world.last_pid += 1;
        let is_lost =
            world.ailments.missing.iter().any(|it| it.as_bytes() == &launch.command.directory[..]);
        let obstacle = (is_lost && !launch.may_relocate).then_some(Obstacle::Directory);
        if let Some(obstacle) = obstacle.or(world.ailments.broken.then_some(Obstacle::Node)) {
            world
                .failures
                .insert(world.last_pid, Failure::new(obstacle, "start", io::ErrorKind::NotFound));
            world.unreaped.push((world.last_pid, Status::Exited(127)));
            return Ok(pid(world.last_pid));
        }
        let number = |argument: &serde_bytes::ByteBuf| str::from_utf8(argument).ok()?.parse().ok();
        let (fate, dying_ms) =
            match launch.command.arguments.iter().filter_map(number).collect::<Vec<u64>>()[..] {
                [ms, code, dying_ms] => {
                    ((world.uptime_ms + ms, Status::Exited(code as i32)), dying_ms)
                }
                _ => ((u64::MAX, Status::Unknown), 0),
            };
        let Launch { attempt, millicpus, .. } = *launch;
        let process = Process {
            attempt,
            place: launch.place.clone(),
            millicpus,
            fate,
            dying_ms,
            is_keepers_child: true,
        };
        world.happenings.push(Happening::Born(process.clone()));
        world.processes.insert(world.last_pid, process);
        Ok(pid(world.last_pid))
    }

    fn outcome_of_spawn(&mut self, pid: Pid) -> Option<Result<(), Failure>> {
        Some(self.world.borrow_mut().failures.remove(&pid.as_raw_pid()).map_or(Ok(()), Err))
    }

    fn reap(&mut self) -> Option<Reaped> {
        let (number, status) = self.world.borrow_mut().unreaped.pop()?;
        Some(Reaped { pid: pid(number), status, peak_memory: 0, cpu_ms: 0 })
    }

    fn loose_children(&self) -> Vec<(Pid, Option<Pid>)> {
        Vec::new()
    }

    fn with_descendants(&self, roots: Vec<Pid>) -> Vec<Pid> {
        roots
    }

    fn orphans(&self, record: &Record) -> Vec<Pid> {
        let world = self.world.borrow();
        world
            .processes
            .iter()
            .filter(|(_, it)| it.attempt == record.attempt)
            .map(|(&it, _)| pid(it))
            .collect()
    }

    fn signal(&mut self, pid: Pid, signal: Signal) {
        let world = &mut *self.world.borrow_mut();
        let process = world.processes.get_mut(&pid.as_raw_pid());
        if let Some(process) = process.filter(|it| signal == Signal::KILL || it.dying_ms == 0)
            && world.uptime_ms + process.dying_ms < process.fate.0
        {
            process.fate = (world.uptime_ms + process.dying_ms, Status::Signalled(signal.as_raw()));
        }
    }

    fn memory(&self, _: &[Pid], _: Option<u64>) -> u64 {
        0
    }

    fn cpu_ms(&self, _: &[Pid]) -> u64 {
        0
    }

    fn vacate(&mut self, _: &Record, _: u64) -> Option<Pid> {
        None
    }
}

/// A machine, and its keeper if that is alive.
#[derive(Debug, Default)]
pub struct Machine {
    world: Rc<RefCell<World>>,
    boots: u32,
    keeper: Option<Keeper<Imitation>>,
}

impl Machine {
    /// Its own count.
    pub fn uptime_ms(&self) -> u64 {
        self.world.borrow().uptime_ms
    }

    /// Changes what is wrong with it.
    pub fn afflict(&mut self, change: impl FnOnce(&mut Ailments)) {
        change(&mut self.world.borrow_mut().ailments);
    }

    /// Lets time pass.
    pub fn run_for(&mut self, ms: u64) {
        let now_ms = self.uptime_ms() + ms;
        {
            let world = &mut *self.world.borrow_mut();
            world.uptime_ms = now_ms;
            for (number, process) in world.processes.extract_if(.., |_, it| it.fate.0 <= now_ms) {
                let status = process.fate.1.clone();
                world.unreaped.extend(process.is_keepers_child.then(|| (number, status.clone())));
                world.happenings.push(Happening::Died(process, status));
            }
        }
        if let Some(keeper) = &mut self.keeper {
            keeper.reap(now_ms);
            keeper.tend(now_ms);
        }
    }

    /// An agent connects to the keeper, and starts one if there is none.
    pub fn greet(&mut self) -> Inventory {
        let start = || {
            let bytes = self.world.borrow().cached.clone();
            let kernel = Imitation { boot: self.boots.to_string(), world: Rc::clone(&self.world) };
            Keeper::recover(kernel, Journal::on(Box::new(Rc::clone(&self.world)), &bytes))
        };
        self.keeper.get_or_insert_with(start).greet()
    }

    /// From its agent.
    pub fn tell(&mut self, message: ToKeeper) {
        let now_ms = self.uptime_ms();
        match (&mut self.keeper, message) {
            (Some(keeper), ToKeeper::Echo(epoch, echo)) => keeper.renew(epoch, echo),
            (Some(keeper), ToKeeper::Order(order)) => keeper.obey(order, now_ms),
            _ => {}
        }
    }

    /// For its agent.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        self.keeper.as_mut().map(Keeper::take_notices).unwrap_or_default()
    }

    /// Its jobs go on.
    pub fn kill_keeper(&mut self) {
        let world = &mut *self.world.borrow_mut();
        world.processes.values_mut().for_each(|process| process.is_keepers_child = false);
        (self.keeper, world.unreaped) = (None, Vec::new());
    }

    /// Everything stops, and what was not synced is lost.
    pub fn cut_power(&mut self) {
        self.kill_keeper();
        let world = &mut *self.world.borrow_mut();
        let processes = std::mem::take(&mut world.processes).into_values();
        world.happenings.extend(processes.map(|it| Happening::Died(it, Status::Rebooted)));
        (world.cached, world.uptime_ms, self.boots) = (world.synced.clone(), 0, self.boots + 1);
    }

    /// Since it was last asked.
    pub fn take_happenings(&mut self) -> Vec<Happening> {
        std::mem::take(&mut self.world.borrow_mut().happenings)
    }
}
