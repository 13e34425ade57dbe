//! The keeper's ends of the pipes and terminals that clients are attached to.

#![allow(unsafe_code, reason = "tokio has no safe way to wait on a terminal")]

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll, ready};

use apportion_api::keeper::Status;
use apportion_api::step::{Channel, StepAnswer, StepCall, StepId, WindowSize};
use rustix::fs::OFlags;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use serde_bytes::ByteBuf;
use tokio::io::unix::AsyncFd;

/// Beyond this much that its client has not taken, a step's writes block.
const MOST_UNREAD: usize = 256 << 10;
/// A read with nothing to say is answered after so many beats, which shows if its client is there.
const LONGEST_READ_BEATS: u32 = 15;
/// A step is hung up on when its client has been gone for so many beats. There are none while the
/// server is out of reach, so an outage ends nothing.
const ABANDONED_AFTER_BEATS: u32 = 150;
/// So that no one user can take all of the keeper's descriptors and memory.
pub(super) const MOST_STEPS_PER_USER: usize = 1024;

pub(super) type Reply = (u64, Result<StepAnswer, String>);

/// What become the child's standard input, output and error.
pub(super) struct ChildEnds([OwnedFd; 3]);

impl ChildEnds {
    pub(super) fn make_standard(&self) {
        let _ = rustix::stdio::dup2_stdin(&self.0[0]);
        let _ = rustix::stdio::dup2_stdout(&self.0[1]);
        let _ = rustix::stdio::dup2_stderr(&self.0[2]);
    }
}

#[derive(Debug)]
pub(super) struct Ends {
    input: Option<AsyncFd<OwnedFd>>,
    outputs: Vec<(Channel, AsyncFd<OwnedFd>)>,
    is_terminal: bool,
}

#[derive(Debug)]
struct Step {
    pid: Pid,
    ends: Ends,
    exit_code: Option<i32>,
    unread: VecDeque<(Channel, ByteBuf)>,
    /// The number of the first of those.
    first_unread: u64,
    /// The ticket of a read that waits.
    reader: Option<u64>,
    unwritten: Vec<u8>,
    next_write: u64,
    writer: Option<u64>,
    beats_since_call: u32,
}

#[derive(Debug, Default)]
pub(super) struct Steps {
    steps: BTreeMap<StepId, Step>,
    replies: Vec<Reply>,
}

fn resize(terminal: &OwnedFd, size: WindowSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(tcsetwinsize(terminal, size)?)
}

impl Steps {
    pub(super) fn open(terminal: Option<WindowSize>) -> io::Result<(Ends, ChildEnds)> {
        let watch = |end: OwnedFd| {
            rustix::fs::fcntl_setfl(&end, OFlags::NONBLOCK)?;
            // SAFETY: an owned descriptor stays open, and the same, for as long as it is held.
            io::Result::Ok(unsafe { AsyncFd::register(end) }?)
        };
        if let Some(size) = terminal {
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            let ours = pty::openpt(flags)?;
            pty::unlockpt(&ours)?;
            resize(&ours, size)?;
            let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
            let (input, output) =
                (Some(watch(ours.try_clone()?)?), (Channel::Output, watch(ours)?));
            let ends = Ends { input, outputs: vec![output], is_terminal: true };
            return Ok((ends, ChildEnds([theirs.try_clone()?, theirs.try_clone()?, theirs])));
        }
        let pipe = || pipe_with(PipeFlags::CLOEXEC);
        let (input, output, error) = (pipe()?, pipe()?, pipe()?);
        let outputs = vec![(Channel::Output, watch(output.0)?), (Channel::Error, watch(error.0)?)];
        let ends = Ends { input: Some(watch(input.1)?), outputs, is_terminal: false };
        Ok((ends, ChildEnds([input.0, output.1, error.1])))
    }

    pub(super) fn add(&mut self, id: StepId, pid: Pid, ends: Ends) {
        let step = Step {
            pid,
            ends,
            exit_code: None,
            unread: VecDeque::new(),
            first_unread: 0,
            reader: None,
            unwritten: Vec::new(),
            next_write: 0,
            writer: None,
            beats_since_call: 0,
        };
        self.close(id);
        self.steps.insert(id, step);
    }

    pub(super) fn contains(&self, id: StepId) -> bool {
        self.steps.contains_key(&id)
    }

    pub(super) fn count_of(&self, uid: u32) -> usize {
        self.steps.keys().filter(|id| id.uid == uid).count()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    pub(super) fn note_exit(&mut self, pid: Pid, status: &Status) {
        let step = self.steps.values_mut().find(|it| it.pid == pid && it.exit_code.is_none());
        if let Some(step) = step {
            step.exit_code = status.code();
        }
    }

    /// Tickets mean something only on the connection that they came by.
    pub(super) fn forget_tickets(&mut self) {
        self.replies.clear();
        self.steps.values_mut().for_each(|step| (step.reader, step.writer) = (None, None));
    }

    fn release(&mut self, tickets: impl IntoIterator<Item = u64>) {
        self.replies.extend(tickets.into_iter().map(|ticket| (ticket, Ok(StepAnswer::default()))));
    }

    fn close(&mut self, id: StepId) {
        if let Some(step) = self.steps.remove(&id) {
            step.signal(Signal::HUP);
            self.release(step.reader.into_iter().chain(step.writer));
        }
    }

    pub(super) fn beat(&mut self) {
        for id in self.steps.keys().copied().collect::<Vec<_>>() {
            let step = self.steps.get_mut(&id).expect("it was just listed");
            step.beats_since_call += 1;
            if step.beats_since_call > ABANDONED_AFTER_BEATS {
                self.close(id);
            } else if step.beats_since_call > LONGEST_READ_BEATS {
                let reader = step.reader.take();
                self.release(reader);
            }
        }
    }

    pub(super) fn call(&mut self, ticket: u64, id: StepId, call: StepCall) {
        let Some(step) = self.steps.get_mut(&id) else {
            return self.replies.push((ticket, Err("its input and output are gone".to_owned())));
        };
        let mut answered = Some(ticket);
        match call {
            StepCall::Read(from) => {
                step.beats_since_call = 0;
                while step.first_unread < from && step.unread.pop_front().is_some() {
                    step.first_unread += 1;
                }
                answered = step.reader.replace(ticket);
            }
            StepCall::Write(number, _)
                if number >= step.next_write + u64::from(step.unwritten.is_empty()) =>
            {
                return self
                    .replies
                    .push((ticket, Err(format!("piece {number} of its input came too soon"))));
            }
            StepCall::Write(number, bytes) => {
                if number == step.next_write {
                    step.next_write += 1;
                    step.ends.input.take_if(|_| bytes.is_empty() && !step.ends.is_terminal);
                    let ends_terminal = bytes.is_empty() && step.ends.is_terminal;
                    step.unwritten =
                        if ends_terminal { b"\x04".to_vec() } else { bytes.into_vec() };
                }
                answered = step.writer.replace(ticket);
            }
            StepCall::Resize(size) => {
                if let Some(terminal) = &step.ends.input {
                    drop(resize(terminal.get_ref(), size));
                }
            }
            StepCall::Signal(number) => {
                Signal::from_named_raw(number).into_iter().for_each(|it| step.signal(it))
            }
            StepCall::Remark(text) => {
                step.unread.push_back((
                    Channel::Error,
                    format!("\r\napportion: {text}\r\n").into_bytes().into(),
                ));
            }
            StepCall::Close => self.close(id),
        }
        self.release(answered);
    }

    /// Moves what can be moved, and returns the answers that are ready, once there are some.
    pub(super) fn poll(&mut self, context: &mut Context) -> Poll<Vec<Reply>> {
        for step in self.steps.values_mut() {
            if step.poll_input(context).is_ready() {
                self.replies.extend(step.writer.take().map(|it| (it, Ok(StepAnswer::default()))));
            }
            step.poll_outputs(context);
            let exit_code = step.exit_code.filter(|_| step.ends.outputs.is_empty());
            if let Some(ticket) =
                step.reader.take_if(|_| exit_code.is_some() || !step.unread.is_empty())
            {
                let output = step.unread.iter().cloned().collect();
                self.replies.push((ticket, Ok(StepAnswer { output, exit_code })));
            }
        }
        if self.replies.is_empty() {
            Poll::Pending
        } else {
            Poll::Ready(std::mem::take(&mut self.replies))
        }
    }
}

impl Step {
    /// Once it has been reaped, its number may be another's.
    fn signal(&self, signal: Signal) {
        if self.exit_code.is_none() {
            let _ = kill_process_group(self.pid, signal);
        }
    }

    /// Ready once all input is written, or nothing will ever read it.
    fn poll_input(&mut self, context: &mut Context) -> Poll<()> {
        while let Some(input) = self.ends.input.as_ref().filter(|_| !self.unwritten.is_empty()) {
            let Ok(mut ready) = ready!(input.poll_write_ready(context)) else { break };
            // A terminal that has been hung up on is for ever both ready and full.
            if ready.ready().is_write_closed() {
                break;
            }
            match ready.try_io(|input| Ok(rustix::io::write(input, &self.unwritten)?)) {
                Ok(Ok(written)) => drop(self.unwritten.drain(..written)),
                Ok(Err(_)) => break,
                Err(_would_block) => {}
            }
        }
        self.unwritten.clear();
        Poll::Ready(())
    }

    fn poll_outputs(&mut self, context: &mut Context) {
        let mut unread: usize = self.unread.iter().map(|(_, bytes)| bytes.len()).sum();
        // A terminal ends with its first process, whatever that leaves in the background.
        let is_over = self.ends.is_terminal && self.exit_code.is_some();
        let mut buffer = [0; 32 << 10];
        self.ends.outputs.retain(|(channel, output)| {
            while unread < MOST_UNREAD {
                let mut read =
                    |output: &AsyncFd<OwnedFd>| Ok(rustix::io::read(output, &mut buffer)?);
                let result = match output.poll_read_ready(context) {
                    _ if is_over => Ok(read(output)),
                    Poll::Ready(Ok(mut ready)) => ready.try_io(read),
                    Poll::Ready(Err(_)) => return false,
                    Poll::Pending => break,
                };
                match result {
                    Ok(Ok(0) | Err(_)) => return false,
                    Ok(Ok(length)) => {
                        unread += length;
                        self.unread.push_back((*channel, buffer[..length].to_vec().into()));
                    }
                    Err(_would_block) => {}
                }
            }
            true
        });
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::{CommandExt, ExitStatusExt};
    use std::process::Command;

    use apportion_api::keeper::AttemptId;

    use super::*;

    #[tokio::test]
    async fn a_step_is_hung_up_on_only_when_its_client_has_long_been_gone() {
        // Under `nohup` the child would inherit deafness to it.
        crate::keeper::spawn::restore_signals([libc::SIGHUP]);
        let mut child = Command::new("sleep").arg("300").process_group(0).spawn().unwrap();
        let id = StepId { attempt: AttemptId { job: 1, number: 1 }, uid: 0, key: [1; 16] };
        let mut steps = Steps::default();
        steps.add(id, Pid::from_child(&child), Steps::open(None).unwrap().0);
        for ticket in 0..2 {
            steps.call(ticket, id, StepCall::Read(0));
            (0..ABANDONED_AFTER_BEATS).for_each(|_| steps.beat());
            assert!(
                steps.contains(id) && steps.replies.last().is_some_and(|reply| reply.0 == ticket)
            );
        }
        steps.beat();
        assert!(steps.is_empty());
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGHUP));
    }
}
