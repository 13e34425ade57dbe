//! Which of a job's CPUs and GPUs its steps have, so that steps in the background take turns.
//!
//! Each is a locked byte of one file, where the job's `srun`s run. The kernel unlocks it however its
//! `srun` ends, and the server need know nothing of it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

/// Names the file, where there is no scratch folder to have it.
pub(super) const VARIABLE: &str = "APPORTION_STEPS";
/// The bytes for one resource of one node.
const STRIDE: u64 = 1 << 24;

/// CPUs, and then GPUs.
pub(super) type Counts = [u64; 2];

pub(super) struct Slots(File);

/// Of the job that this process is in, if that is the one with this id.
pub(super) fn path(job: u64) -> Option<PathBuf> {
    let is = |variable| std::env::var(variable).is_ok_and(|it| it == job.to_string());
    let scratch = std::env::var_os("APPORTION_SCRATCH").filter(|_| is("APPORTION_JOB_ID"));
    let stated = || std::env::var_os(VARIABLE).filter(|_| is("SLURM_JOB_ID")).map(PathBuf::from);
    scratch.map(|it| Path::new(&it).join(".steps")).or_else(stated)
}

/// A node's rank in the job, and which of the job's GPUs there were taken.
type Place = (usize, Vec<u32>);

impl Slots {
    /// With no path, nothing is ever taken.
    pub(super) fn open(path: Option<&Path>) -> io::Result<Self> {
        let open =
            |path| File::options().read(true).write(true).create(true).truncate(false).open(path);
        path.map_or_else(tempfile::tempfile, open).map(Self)
    }

    /// For the whole file, which others must wait for.
    fn exclusively<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.0.lock()?;
        let result = work();
        self.0.unlock().and(result)
    }

    fn set(&self, kind: i32, start: u64, length: u64) -> bool {
        let lock = libc::flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: start as _,
            l_len: length as _,
            l_pid: 0,
        };
        fcntl(&self.0, FcntlArg::F_OFD_SETLK(&lock)).is_ok()
    }

    pub(super) fn next_step(&self) -> io::Result<u64> {
        self.exclusively(|| {
            let mut bytes = [0; 8];
            self.0.read_at(&mut bytes, 0)?;
            let number = u64::from_le_bytes(bytes);
            self.0.write_all_at(&(number + 1).to_le_bytes(), 0).map(|()| number)
        })
    }

    /// Finds a node among `ranks` for each of `needs`, all or none. Gives each one's rank and GPUs.
    pub(super) fn take(
        &self,
        ranks: &[usize],
        each: Counts,
        needs: &[Counts],
    ) -> io::Result<Option<Vec<Place>>> {
        self.exclusively(|| {
            let (mut places, mut ranks) = (Vec::new(), ranks.iter());
            for need in needs {
                let place = ranks.by_ref().find_map(|&rank| {
                    let start = |kind: usize| (2 * rank + kind) as u64 * STRIDE;
                    let free = |kind: usize| {
                        (0..each[kind])
                            .filter(move |it| self.set(libc::F_WRLCK, start(kind) + it, 1))
                    };
                    let [cpus, gpus] = [0, 1].map(|kind| {
                        free(kind).take(need[kind] as usize).map(|it| it as u32).collect::<Vec<_>>()
                    });
                    let is_enough = [cpus.len() as u64, gpus.len() as u64] == *need;
                    (is_enough || !self.set(libc::F_UNLCK, start(0), 2 * STRIDE))
                        .then_some((rank, gpus))
                });
                let Some(place) = place else {
                    self.set(libc::F_UNLCK, 0, 0);
                    return Ok(None);
                };
                places.push(place);
            }
            Ok(Some(places))
        })
    }
}
