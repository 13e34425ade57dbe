//! Reads a job's log with its user's rights and no others.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use apportion_api::Credentials;
use apportion_api::node::LogChunk;
use nix::unistd::{setfsgid, setfsuid};
use rustix::fs::{CWD, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags};
use rustix::process::{Gid, geteuid};

const CHUNK: u64 = 1 << 20;

/// Changes the calling thread's identity for good, so it needs a thread of its own.
pub(crate) fn read(
    credentials: &Credentials,
    path: &[u8],
    offset: u64,
) -> Result<LogChunk, String> {
    let path = Path::new(OsStr::from_bytes(path));
    let chunk = become_for_files(credentials).and_then(|()| read_chunk(path, offset));
    chunk.map_err(|error| format!("cannot read {}: {error}", path.display()))
}

/// Only the ids that files are checked against change. With its real ids changed, the user could
/// signal this thread, and so kill the agent.
fn become_for_files(credentials: &Credentials) -> io::Result<()> {
    if !geteuid().is_root() {
        return Ok(());
    }
    let groups: Vec<Gid> = credentials.groups.iter().map(|&gid| Gid::from_raw(gid)).collect();
    rustix::thread::set_thread_groups(&groups)?;
    let (uid, gid) = (credentials.uid.into(), credentials.gid.into());
    setfsgid(gid);
    setfsuid(uid);
    // These calls report no failure, only the id that was in force before.
    if setfsgid(gid) == gid && setfsuid(uid) == uid {
        Ok(())
    } else {
        Err(io::ErrorKind::PermissionDenied.into())
    }
}

fn read_chunk(path: &Path, mut offset: u64) -> io::Result<LogChunk> {
    // The user may have swapped the log for a link, and /proc would show them the agent's own.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let opened = rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS);
    let mut file = File::from(opened?);
    let mut bytes = Vec::new();
    let metadata = file.metadata()?;
    if metadata.is_file() && rustix::fs::fstatfs(&file)?.f_type != PROC_SUPER_MAGIC {
        offset = if metadata.len() < offset { 0 } else { offset };
        file.seek(SeekFrom::Start(offset))?;
        file.take(CHUNK).read_to_end(&mut bytes)?;
    }
    Ok(LogChunk { next: offset + bytes.len() as u64, bytes: bytes.into() })
}
