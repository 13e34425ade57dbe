//! Joins this process's input and output to a step's.
//!
//! Each direction has a connection of its own, since a connection carries one request at a time.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use apportion_api::step::{Channel, StepAddress, StepCall, WindowSize};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use signal_hook::consts::SIGWINCH;
use signal_hook::iterator::Signals;

use crate::connection::Connection;

const USUAL_SIZE: WindowSize = WindowSize { rows: 24, columns: 80 };
/// A line that is longer is broken, rather than kept for ever.
const LONGEST_LINE: usize = 64 << 10;
/// How soon after its step has ended the reader of standard input lets go of it.
const INPUT_LOOK: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

pub(crate) fn window_size() -> WindowSize {
    let size = tcgetwinsize(io::stdin()).ok().filter(|size| size.ws_row > 0);
    size.map_or(USUAL_SIZE, |size| WindowSize { rows: size.ws_row, columns: size.ws_col })
}

/// While this lasts, every key goes to the step as it is typed.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Option<Self> {
        let former = tcgetattr(io::stdin()).ok()?;
        let mut raw = former.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(former))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// A step, and the server through which it is reached.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub(crate) folder: PathBuf,
    pub(crate) address: StepAddress,
}

impl Step {
    pub(crate) fn call(&self, call: StepCall) -> Result<()> {
        Connection::patient(&self.folder)?.step(&self.address, call).map(drop)
    }

    /// Returns its exit code. `print` takes its output.
    pub(crate) fn follow(
        &self,
        connection: &mut Connection,
        mut print: impl FnMut(Channel, &[u8]) -> io::Result<()>,
    ) -> Result<i32> {
        let mut next = 0;
        loop {
            let answer = connection.step(&self.address, StepCall::Read(next))?;
            next += answer.output.len() as u64;
            let printed =
                answer.output.iter().try_for_each(|(channel, bytes)| print(*channel, bytes));
            if printed.is_err() || answer.exit_code.is_some() {
                let _ = connection.step(&self.address, StepCall::Close);
                return Ok(printed.map(|()| answer.exit_code.unwrap_or_default())?);
            }
        }
    }

    /// Makes this terminal the step's until it ends, and returns its exit code.
    pub(crate) fn take_terminal(&self, connection: &mut Connection) -> Result<i32> {
        let (mut resizes, step) = (Signals::new([SIGWINCH])?, self.clone());
        let watcher = resizes.handle();
        // It may have changed while the job waited.
        connection.step(&self.address, StepCall::Resize(window_size()))?;
        std::thread::spawn(move || {
            resizes.forever().try_for_each(|_| step.call(StepCall::Resize(window_size())))
        });
        let (_raw, _feed) = (RawMode::enter(), feed(vec![self.clone()]));
        let result = self.follow(connection, print_as_it_is);
        watcher.close();
        result
    }
}

/// Gives each of them all of standard input, until the returned value is dropped.
pub(crate) fn feed(mut steps: Vec<Step>) -> Feed {
    let is_over = Arc::new(AtomicBool::new(false));
    let feed = Feed(Arc::clone(&is_over));
    std::thread::spawn(move || {
        let (mut connection, mut buffer, input) =
            (Connection::patient(&steps[0].folder)?, vec![0; 64 << 10], io::stdin());
        let mut number = 0;
        loop {
            let is_ready = poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&INPUT_LOOK))
                .is_ok_and(|count| count > 0);
            if is_over.load(Ordering::SeqCst) || steps.is_empty() {
                return anyhow::Ok(());
            } else if is_ready {
                let length = rustix::io::retry_on_intr(|| rustix::io::read(&input, &mut buffer))
                    .unwrap_or(0);
                let piece = || StepCall::Write(number, buffer[..length].to_vec().into());
                steps.retain(|step| connection.step(&step.address, piece()).is_ok());
                is_over.fetch_or(length == 0, Ordering::SeqCst);
                number += 1;
            }
        }
    });
    feed
}

/// Prints in whole lines, each after a prefix, so that steps do not write into each other's.
pub(crate) struct Lines {
    prefix: String,
    begun: [Vec<u8>; 2],
}

impl Lines {
    pub(crate) fn new(prefix: String) -> Self {
        Self { prefix, begun: Default::default() }
    }

    /// As [`Step::follow`].
    pub(crate) fn follow(
        mut self,
        step: &Step,
        connection: &mut Connection,
        print: impl Fn(Channel, &[u8]) -> io::Result<()>,
    ) -> Result<i32> {
        let code = step.follow(connection, |channel, bytes| {
            let (line, mut whole) = (&mut self.begun[channel as usize], Vec::new());
            for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
                line.extend(piece);
                if line.ends_with(b"\n") || line.len() > LONGEST_LINE {
                    whole.extend(self.prefix.bytes().chain(line.drain(..)));
                }
            }
            print(channel, &whole)
        })?;
        for (channel, line) in [Channel::Output, Channel::Error]
            .into_iter()
            .zip(self.begun)
            .filter(|it| !it.1.is_empty())
        {
            print(channel, &[self.prefix.as_bytes(), &line, b"\n"].concat())?;
        }
        Ok(code)
    }
}

pub(crate) struct Feed(Arc<AtomicBool>);

impl Drop for Feed {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

pub(crate) fn print_as_it_is(channel: Channel, bytes: &[u8]) -> io::Result<()> {
    match channel {
        Channel::Output => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        Channel::Error => io::stderr().write_all(bytes),
    }
}

/// The user's own, for a terminal that is given no command.
pub(crate) fn shell() -> std::ffi::OsString {
    std::env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or_else(|| "/bin/sh".into())
}
