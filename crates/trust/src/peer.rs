//! Who is at the other end of a local socket. Nothing that they say enters into it.

#![allow(unsafe_code, reason = "no safe wrapper reads a peer's supplementary groups")]

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use apportion_api::frame::Link;
use apportion_api::{Credentials, Failure, Response};
use nix::unistd::{User, geteuid};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// So that no one user can take all of a daemon's descriptors.
const MOST_CONNECTIONS_PER_USER: usize = 1024;

/// Root and this process's own user, who could change its files anyway.
pub fn is_privileged(uid: u32) -> bool {
    uid == 0 || uid == geteuid().as_raw()
}

/// This machine's name for a uid. It may mean waiting for a directory service.
pub fn name_of(uid: u32) -> Option<String> {
    Some(User::from_uid(uid.into()).ok()??.name)
}

/// The reverse.
pub fn uid_of(name: &str) -> Option<u32> {
    Some(User::from_name(name).ok()??.uid.as_raw())
}

/// How this machine's accounts contradict that `name` has `uid`. Lacking both is no contradiction.
pub fn contradiction(name: &str, uid: u32) -> Option<String> {
    match uid_of(name) {
        Some(own) => (own != uid).then(|| format!("{name} has uid {own}")),
        None => name_of(uid).map(|own| format!("uid {uid} is {own}")),
    }
}

/// Counts each user's connections.
#[derive(Debug, Default)]
struct Allowances(BTreeMap<u32, Arc<Semaphore>>);

impl Allowances {
    /// Counts one more, until the permit is dropped.
    fn take(&mut self, uid: u32) -> Result<OwnedSemaphorePermit, Failure> {
        let most =
            if is_privileged(uid) { Semaphore::MAX_PERMITS } else { MOST_CONNECTIONS_PER_USER };
        let allowance = self.0.entry(uid).or_insert_with(|| Arc::new(Semaphore::new(most)));
        Arc::clone(allowance).try_acquire_owned().map_err(|_| {
            Failure::Unavailable(format!("you already have {most} connections to the server"))
        })
    }
}

/// Answers a client's first request, whatever it is.
pub async fn turn_away(link: Link, failure: Failure) -> io::Result<()> {
    link.send_last(&Err::<Response, _>(failure)).await
}

/// Hands each connection to a task of its own. A task's errors are its own: nearly always, that
/// the peer has gone.
pub async fn serve<Task: Future<Output = io::Result<()>> + Send + 'static>(
    listener: &UnixListener,
    task: impl Fn(UnixStream, Credentials) -> Task,
) -> ! {
    let (mut allowances, mut tasks) = (Allowances::default(), tokio::task::JoinSet::new());
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely; some connection will close.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        let Ok(credentials) = credentials(&stream) else { continue };
        match allowances.take(credentials.uid) {
            Ok(permit) => {
                let task = task(stream, credentials);
                tasks.spawn(async move { (task.await, permit).0 })
            }
            Err(failure) => tasks.spawn(turn_away(Link::new(stream), failure)),
        };
    }
}

/// The ids that the peer had when it connected.
fn credentials(stream: &UnixStream) -> io::Result<Credentials> {
    let peer = stream.peer_cred()?;
    let mut groups = vec![0_u32; 64];
    loop {
        let mut bytes = size_of_val(&groups[..]) as libc::socklen_t;
        let (socket, buffer) = (stream.as_raw_fd(), groups.as_mut_ptr().cast());
        // SAFETY: the kernel writes at most `bytes` to the buffer, which has that many.
        let result = unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERGROUPS, buffer, &mut bytes)
        };
        let error = io::Error::last_os_error();
        // On success this is how many there are, and on `ERANGE` how many there is need of.
        groups.resize(bytes as usize / size_of::<u32>(), 0);
        if result == 0 {
            return Ok(Credentials { uid: peer.uid(), gid: peer.gid(), groups });
        } else if error.raw_os_error() != Some(libc::ERANGE) {
            return Err(error);
        }
    }
}
