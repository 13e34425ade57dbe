//! Uses a job's files with its user's rights and no others.
//!
//! Each of these changes the calling thread's identity for good, so it needs a thread of its own.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use apportion_api::Credentials;
use apportion_api::node::{LogChunk, LogFile, Needs};
use nix::unistd::{setfsgid, setfsuid};
use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags};
use rustix::process::{Gid, geteuid};
use tokio::sync::Semaphore;

const CHUNK: u64 = 1 << 20;
/// A thread never returns from a mount that hangs.
static THREADS: Semaphore = Semaphore::const_new(1024);

/// Returns false if there are too many already.
pub(crate) fn on_own_thread(work: impl FnOnce() + Send + 'static) -> bool {
    let Ok(permit) = THREADS.try_acquire() else { return false };
    let work = move || {
        let _permit = permit;
        work();
    };
    std::thread::Builder::new().spawn(work).is_ok()
}

pub(crate) fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Where a user's jobs run on a node that lacks their own directory.
pub(crate) fn spare_folder(spare: &Path, uid: u32) -> PathBuf {
    spare.join(uid.to_string())
}

/// Whether a path that is missing would be on this machine's own disks. Anywhere else it would be
/// shared, and so it is missing for the machine that named it too.
pub(crate) fn would_be_local(path: &Path) -> bool {
    /// By `statfs`: ext4, XFS, Btrfs, ZFS, F2FS, tmpfs, overlayfs, SquashFS and EROFS.
    const LOCAL: [u32; 9] = [
        0xef53,
        0x5846_5342,
        0x9123_683e,
        0x2fc1_2fc1,
        0xf2f5_2010,
        0x0102_1994,
        0x794c_7630,
        0x7371_7368,
        0xe0f5_e1e2,
    ];
    let nearest = path.ancestors().find_map(|it| rustix::fs::statfs(it).ok());
    nearest.is_some_and(|it| LOCAL.contains(&(it.f_type as u32)))
}

fn locate(spare: &Path, log: &LogFile) -> PathBuf {
    spare_folder(spare, log.credentials.uid).join(path(&log.path))
}

pub(crate) fn read(spare: &Path, log: &LogFile, offset: u64) -> Result<LogChunk, String> {
    let path = locate(spare, log);
    let chunk = become_for_files(&log.credentials).and_then(|()| read_chunk(&path, offset));
    chunk.map_err(|error| format!("cannot read {}: {error}", path.display()))
}

pub(crate) fn remark(spare: &Path, log: &LogFile, text: &str) -> io::Result<()> {
    become_for_files(&log.credentials)?;
    let file = open(&locate(spare, log), OFlags::WRONLY | OFlags::APPEND)?;
    file.into_iter().try_for_each(|mut it| it.write_all(format!("apportion: {text}\n").as_bytes()))
}

/// Whether a job would find here all the files that its launch needs.
pub(crate) fn has(needs: &Needs) -> bool {
    let may =
        |path: &Path, access| rustix::fs::accessat(CWD, path, access, AtFlags::EACCESS).is_ok();
    let (directory, log) = (path(&needs.directory), path(&needs.log.path));
    let may_run = |program: PathBuf| program.is_file() && may(&program, Access::EXEC_OK);
    let may_log = || match log.symlink_metadata().is_ok() {
        true => !log.is_dir() && may(log, Access::WRITE_OK),
        false => log.parent().is_some_and(|it| it.is_dir() && may(it, Access::WRITE_OK)),
    };
    become_for_files(&needs.log.credentials).is_ok()
        && may(directory, Access::EXEC_OK)
        && may_log()
        && needs.programs.iter().any(|it| may_run(directory.join(path(it))))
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

/// `None` for anything but a plain file. The user may have swapped the log for a link, and /proc
/// would show them the agent's own.
fn open(path: &Path, access: OFlags) -> io::Result<Option<File>> {
    let flags = access | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let opened = rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS);
    let file = File::from(opened?);
    let is_plain =
        file.metadata()?.is_file() && rustix::fs::fstatfs(&file)?.f_type != PROC_SUPER_MAGIC;
    Ok(is_plain.then_some(file))
}

fn read_chunk(path: &Path, mut offset: u64) -> io::Result<LogChunk> {
    let (mut bytes, mut length) = (Vec::new(), 0);
    if let Some(mut file) = open(path, OFlags::RDONLY)? {
        length = file.metadata()?.len();
        offset = if length < offset { 0 } else { offset };
        file.seek(SeekFrom::Start(offset))?;
        file.take(CHUNK).read_to_end(&mut bytes)?;
    }
    Ok(LogChunk { next: offset + bytes.len() as u64, bytes: bytes.into(), length })
}
