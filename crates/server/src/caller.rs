//! Who is at the other end of a connection. Nothing that a client says enters into it.

#![allow(unsafe_code, reason = "no safe wrapper reads a peer's supplementary groups")]

use std::ffi::CString;
use std::io;
use std::os::fd::AsRawFd;

use apportion_api::{Credentials, Failure};
use apportion_engine::{Identity, Policy};
use apportion_store::records::Submission;
use itertools::Itertools;
use nix::libc;
use nix::unistd::{Group, User, getegid, geteuid, getgrouplist};
use tokio::net::UnixStream;

#[derive(Clone, Debug)]
pub(crate) struct Caller {
    pub(crate) credentials: Credentials,
    pub(crate) identity: Identity,
}

impl Caller {
    /// Looks up names, which may mean waiting for a directory service. An account that has no
    /// name goes by its number.
    pub(crate) fn new(credentials: Credentials) -> Self {
        let user = User::from_uid(credentials.uid.into()).ok().flatten();
        let user = user.map_or_else(|| credentials.uid.to_string(), |user| user.name);
        let groups =
            group_names([credentials.gid].into_iter().chain(credentials.groups.iter().copied()));
        Self { credentials, identity: Identity { user, groups } }
    }

    pub(crate) fn is_admin(&self, policy: &Policy) -> bool {
        is_trusted(self.credentials.uid) || self.identity.is_among(&policy.admins)
    }

    /// `act` completes "only an administrator may".
    pub(crate) fn check_admin(&self, policy: &Policy, act: &str) -> Result<(), Failure> {
        let refusal = || Failure::Forbidden(format!("only an administrator may {act}"));
        self.is_admin(policy).then_some(()).ok_or_else(refusal)
    }

    /// Its submitter may control a job, and so may the administrators of the site or of its queue.
    pub(crate) fn check_control(
        &self,
        policy: &Policy,
        submission: &Submission,
        id: u64,
    ) -> Result<(), Failure> {
        let is_allowed = submission.uid == self.credentials.uid
            || self.is_admin(policy)
            || policy.administers(&submission.job.queue, &self.identity);
        let submitter = &submission.job.submitter;
        is_allowed.then_some(()).ok_or_else(|| {
            Failure::Forbidden(format!(
                "only {submitter}, who submitted job {id}, or an administrator may do that"
            ))
        })
    }

    /// The user that the server runs as.
    pub(crate) fn of_server() -> Self {
        Self::new(Credentials {
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
            groups: Vec::new(),
        })
    }
}

/// Root and the server's own user, who could change its files anyway.
pub(crate) fn is_trusted(uid: u32) -> bool {
    uid == 0 || uid == geteuid().as_raw()
}

/// The groups of someone who is charged for a job, and who need not have an account.
pub(crate) fn identity_of(user: String) -> Identity {
    let gids = || {
        let account = User::from_name(&user).ok()??;
        let all = getgrouplist(&CString::new(user.as_str()).ok()?, account.gid).ok()?;
        Some([account.gid].into_iter().chain(all))
    };
    let groups = group_names(gids().into_iter().flatten().map(|gid| gid.as_raw()));
    Identity { user, groups }
}

fn group_names(gids: impl Iterator<Item = u32>) -> Vec<String> {
    let name = |gid: u32| {
        Group::from_gid(gid.into()).ok().flatten().map_or_else(|| gid.to_string(), |it| it.name)
    };
    gids.unique().map(name).collect()
}

/// The ids that the peer had when it connected.
pub(crate) fn credentials(stream: &UnixStream) -> io::Result<Credentials> {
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
