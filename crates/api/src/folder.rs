//! The state folder: where it is by default, what is in it, and who may be behind its socket.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::process::geteuid;

const MACHINE_FOLDER: &str = "/var/lib/apportion";
const SOCKET: &str = "socket";
/// Where a server speaks HTTP. Unlike a port, no other user can take it while the server is down.
pub const HTTP_SOCKET: &str = "http";
const GATEWAY_LOCK: &str = "gateway.lock";
/// What a server holds, in the state folder.
pub const SERVER_LOCK: &str = "server.lock";
/// What an agent holds, in a folder of its own within that.
pub const AGENT_LOCK: &str = "agent.lock";
/// What its keeper holds there.
pub const KEEPER_LOCK: &str = "keeper.lock";

/// Where a server keeps its state when it is told nothing: root's is the machine's.
pub fn own() -> io::Result<PathBuf> {
    if geteuid().is_root() {
        return Ok(MACHINE_FOLDER.into());
    }
    let stated =
        std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let base = stated.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    let base =
        base.ok_or_else(|| io::Error::other("you have no home folder, so name one with --dir"))?;
    // A home folder is often shared between machines, and a server's state must not be.
    Ok(base.join("apportion").join(nix::unistd::gethostname()?))
}

/// Where a client looks when it is told nothing: its user's own server, else the machine's.
pub fn nearest() -> PathBuf {
    let machine = PathBuf::from(MACHINE_FOLDER);
    match own() {
        Ok(own) if !machine.join(SOCKET).exists() || dial(&own).is_ok() => own,
        _ => machine,
    }
}

/// Makes a folder if need be, and checks that only its user can change what is in it.
pub fn prepare(folder: &Path, mode: u32) -> io::Result<()> {
    if !folder.exists() {
        DirBuilder::new().recursive(true).mode(mode).create(folder)?;
        fs::set_permissions(folder, fs::Permissions::from_mode(mode))?;
    }
    let metadata = fs::metadata(folder)?;
    if !metadata.is_dir() {
        Err(io::ErrorKind::NotADirectory.into())
    } else if metadata.uid() != geteuid().as_raw() {
        Err(io::Error::other(format!("it belongs to another user (uid {})", metadata.uid())))
    } else if is_open_to_others(&metadata) {
        Err(io::Error::other("other users can write to it; choose another, or `chmod go-w` it"))
    } else {
        Ok(())
    }
}

/// A group that may write is no danger if it is the owner's private one, as `umask 002` assumes.
fn is_open_to_others(metadata: &fs::Metadata) -> bool {
    let private = || {
        let user = nix::unistd::User::from_uid(metadata.uid().into()).ok()??;
        let group = nix::unistd::Group::from_gid(metadata.gid().into()).ok()??;
        (group.name == user.name && group.mem.iter().all(|it| *it == user.name)).then_some(())
    };
    metadata.mode() & 0o002 != 0 || (metadata.mode() & 0o020 != 0 && private().is_none())
}

/// Takes a lock that lasts as long as the returned file is open, or `None` if another has it.
pub fn lock(path: &Path) -> io::Result<Option<File>> {
    let file = File::options().create(true).append(true).mode(0o600).open(path)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Prepares a state folder, and takes the lock that its server holds.
pub fn take(folder: &Path, mode: u32) -> io::Result<File> {
    let shown = folder.display();
    let taken = prepare(folder, mode).and_then(|()| lock(&folder.join(SERVER_LOCK)));
    let taken = taken
        .map_err(|error| io::Error::other(format!("cannot keep state in {shown}: {error}")))?;
    taken.ok_or_else(|| {
        io::Error::other(format!(
            "a server is already running in {shown}; `apportion down` stops it and its jobs"
        ))
    })
}

/// Whether a server has ever run in the folder.
pub fn is_a_servers(folder: &Path) -> bool {
    folder.join(SERVER_LOCK).exists()
}

/// Whether the agent of a server elsewhere has ever had the folder's socket.
pub fn is_a_nodes(folder: &Path) -> bool {
    folder.join(GATEWAY_LOCK).exists()
}

/// Takes the socket for such an agent, unless it is a server's or another agent's.
pub fn take_for_gateway(folder: &Path) -> io::Result<Option<(File, tokio::net::UnixListener)>> {
    if is_a_servers(folder) {
        return Ok(None);
    }
    prepare(folder, 0o755)?;
    lock(&folder.join(GATEWAY_LOCK))?.map(|lock| Ok((lock, listen(folder)?))).transpose()
}

/// A socket's address may be only 107 bytes, so it is reached through a handle on its folder.
fn with_socket<T>(
    folder: &Path,
    name: &str,
    action: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let handle = rustix::fs::open(folder, flags, Mode::empty())?;
    action(Path::new(&format!("/proc/self/fd/{}/{name}", handle.as_raw_fd())))
}

/// Listens on the folder's socket. The caller holds the lock.
pub fn listen(folder: &Path) -> io::Result<tokio::net::UnixListener> {
    tokio::net::UnixListener::from_std(bind(folder, SOCKET)?)
}

/// Makes a socket that does not block, in place of any that was left. The caller holds the lock.
pub fn bind(folder: &Path, name: &str) -> io::Result<UnixListener> {
    with_socket(folder, name, |socket| {
        if socket.symlink_metadata().is_ok() {
            fs::remove_file(socket)?;
        }
        let listener = UnixListener::bind(socket)?;
        // Who may connect is up to the folder's mode, and what they may do is up to the server.
        fs::set_permissions(socket, fs::Permissions::from_mode(0o666))?;
        listener.set_nonblocking(true).map(|()| listener)
    })
}

fn dial(folder: &Path) -> io::Result<UnixStream> {
    with_socket(folder, SOCKET, |socket| UnixStream::connect(socket))
}

/// Connects to the folder's socket, if what listens there can be trusted with our environment:
/// ourselves, root, or a user to whom root has given the folder.
pub fn connect(folder: &Path) -> io::Result<UnixStream> {
    let stream = dial(folder)?;
    let peer = rustix::net::sockopt::socket_peercred(&stream)?.uid;
    let given_by_root = || {
        let path = std::path::absolute(folder)?;
        let closed = |path: &Path, owner: u32| {
            let metadata = fs::symlink_metadata(path);
            metadata
                .is_ok_and(|it| it.uid() == owner && (it.is_symlink() || !is_open_to_others(&it)))
        };
        let parent_is_roots = path.parent().is_some_and(|parent| closed(parent, 0));
        io::Result::Ok(parent_is_roots && closed(&path, peer.as_raw()))
    };
    if peer.is_root() || peer == geteuid() || given_by_root()? {
        return Ok(stream);
    }
    let message = format!("its socket belongs to another user (uid {})", peer.as_raw());
    Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
}
