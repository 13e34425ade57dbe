//! Copies a job's output from pipes to its log.
//!
//! Were the job given the file itself, `> /dev/stderr` in any of its scripts would open that anew
//! and empty it. A scribe is a child of the keeper's, outside the job, and outlives every daemon.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use apportion_api::keeper::{AttemptId, Status};
use nix::sys::signal::SigSet;
use nix::unistd::seteuid;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use rustix::process::{Pid, Signal, kill_process};

use super::journal::Record;
use super::spawn;

/// All that a pipe holds, so that no write is split between two to a log that tasks share.
const BUFFER: usize = 64 << 10;
const TWO_DESCRIPTORS: usize = rustix::cmsg_space!(ScmRights(2));
/// After its job has ended, a scribe that takes longer is stuck on a mount.
const PATIENCE_MS: u64 = 30_000;

/// The keeper's books of its scribes.
#[derive(Debug, Default)]
pub(super) struct Scribes {
    /// Those that have yet to be reaped, and whose they are until that attempt is over.
    alive: HashMap<Pid, Option<AttemptId>>,
    by_attempt: BTreeMap<AttemptId, Scribe>,
}

#[derive(Debug)]
struct Scribe {
    pid: Pid,
    desk: Desk,
    dismissed_ms: Option<u64>,
    /// Once it has ended.
    has_written_all: Option<bool>,
}

impl Scribes {
    pub(super) fn start(&mut self, record: &Record) -> io::Result<&Desk> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (desk, inbox) = rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
        let pid = Inbox(inbox).attend(record.uid)?;
        self.alive.insert(pid, Some(record.attempt));
        let scribe = Scribe { pid, desk: Desk(desk), dismissed_ms: None, has_written_all: None };
        Ok(&self.by_attempt.entry(record.attempt).insert_entry(scribe).into_mut().desk)
    }

    pub(super) fn has(&self, pid: Pid) -> bool {
        self.alive.contains_key(&pid)
    }

    pub(super) fn note_exit(&mut self, pid: Pid, status: &Status) {
        let attempt = self.alive.remove(&pid).flatten();
        if let Some(scribe) = attempt.and_then(|it| self.by_attempt.get_mut(&it)) {
            scribe.has_written_all = Some(*status == Status::Exited(0));
        }
    }

    /// Whether it has written all. `None` until it has ended.
    pub(super) fn dismiss(&mut self, attempt: AttemptId, now_ms: u64) -> Option<bool> {
        let Some(scribe) = self.by_attempt.get_mut(&attempt) else { return Some(true) };
        let since_ms = *scribe.dismissed_ms.get_or_insert_with(|| {
            scribe.desk.dismiss();
            now_ms
        });
        if scribe.has_written_all.is_none() && now_ms > since_ms + PATIENCE_MS {
            let _ = kill_process(scribe.pid, Signal::KILL);
            return Some(false);
        }
        scribe.has_written_all
    }

    /// One that is still there ends when its pipes do.
    pub(super) fn forget(&mut self, attempt: AttemptId) {
        if let Some(scribe) =
            self.by_attempt.remove(&attempt).filter(|it| it.has_written_all.is_none())
        {
            self.alive.insert(scribe.pid, None);
        }
    }
}

/// The way to a scribe, for its job's first process and for the keeper.
#[derive(Debug)]
pub(super) struct Desk(OwnedFd);

/// A scribe's own end of that.
struct Inbox(OwnedFd);

impl Desk {
    pub(super) fn descriptor(&self) -> &OwnedFd {
        &self.0
    }

    /// Hands a log over, and returns a pipe that leads to it.
    pub(super) fn pipe_to(&self, log: &File) -> io::Result<OwnedFd> {
        let (reader, writer) = io::pipe()?;
        let (both, mut space) =
            ([reader.as_fd(), log.as_fd()], [MaybeUninit::uninit(); TWO_DESCRIPTORS]);
        let mut enclosure = SendAncillaryBuffer::new(&mut space);
        enclosure.push(SendAncillaryMessage::ScmRights(&both));
        rustix::net::sendmsg(&self.0, &[IoSlice::new(&[0])], &mut enclosure, SendFlags::NOSIGNAL)?;
        Ok(writer.into())
    }

    /// Has it copy what is left and end, even if something outside the job still has a pipe.
    fn dismiss(&self) {
        let _ = rustix::net::send(&self.0, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    }
}

enum Message {
    Log(Channel),
    Dismissal,
    /// The keeper has died, or has forgotten it.
    NoMore,
}

struct Channel {
    pipe: File,
    log: File,
}

impl Channel {
    /// Returns how many bytes, which is 0 at the end.
    fn advance(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.pipe.read(buffer)?;
        self.log.write_all(&buffer[..length]).map(|()| length)
    }

    fn finish(&mut self) -> io::Result<()> {
        let left = rustix::io::ioctl_fionread(&self.pipe)?;
        let mut rest = Vec::new();
        (&self.pipe).take(left).read_to_end(&mut rest)?;
        self.log.write_all(&rest)
    }
}

impl Inbox {
    /// Starts the scribe, which exits with 0 only if it has written all that it was sent.
    fn attend(self, uid: u32) -> io::Result<Pid> {
        spawn::in_child(
            &[&self.0],
            || {},
            || {
                let _ = rustix::thread::set_name(c"apportion-log");
                // As the user it keeps to their quota. Its real uid stays, so that they cannot stop it.
                let settled = SigSet::all().thread_block().and_then(|()| seteuid(uid.into()));
                i32::from(settled.is_err() || self.copy_all().is_err())
            },
        )
    }

    fn receive(&self) -> io::Result<Message> {
        let mut space = [MaybeUninit::uninit(); TWO_DESCRIPTORS];
        let mut enclosure = RecvAncillaryBuffer::new(&mut space);
        let mut byte = [0];
        let mut bytes = [IoSliceMut::new(&mut byte)];
        if rustix::net::recvmsg(&self.0, &mut bytes, &mut enclosure, RecvFlags::empty())?.bytes == 0
        {
            return Ok(Message::NoMore);
        }
        let Some(RecvAncillaryMessage::ScmRights(both)) = enclosure.drain().next() else {
            return Ok(Message::Dismissal);
        };
        let [pipe, log] =
            Vec::from_iter(both.map(File::from)).try_into().or(Err(ErrorKind::InvalidData))?;
        Ok(Message::Log(Channel { pipe, log }))
    }

    /// A failure closes the pipes, which is how the job hears of it.
    fn copy_all(&self) -> io::Result<()> {
        let (mut channels, mut buffer) = (Vec::<Channel>::new(), vec![0; BUFFER]);
        let mut has_keeper = true;
        while has_keeper || !channels.is_empty() {
            let sources =
                channels.iter().map(|it| it.pipe.as_fd()).chain(has_keeper.then(|| self.0.as_fd()));
            let mut sources =
                Vec::from_iter(sources.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
            rustix::io::retry_on_intr(|| poll(&mut sources, None))?;
            let mut ready = Vec::from_iter(sources.iter().map(|it| !it.revents().is_empty()));
            let has_message = has_keeper && ready.pop() == Some(true);
            for position in (0..ready.len()).rev().filter(|&it| ready[it]) {
                if channels[position].advance(&mut buffer)? == 0 {
                    channels.remove(position);
                    // Any other pipe was handed over before the job began.
                    if channels.is_empty() && !has_message {
                        return Ok(());
                    }
                }
            }
            match has_message.then(|| self.receive()).transpose()? {
                Some(Message::Log(channel)) => channels.push(channel),
                Some(Message::Dismissal) => {
                    return channels.iter_mut().try_for_each(Channel::finish);
                }
                Some(Message::NoMore) => has_keeper = false,
                None => {}
            }
        }
        Ok(())
    }
}
