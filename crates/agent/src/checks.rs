//! Watches a node's health and its GPUs, each on a thread of its own, since either may hang.

use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use apportion_api::node::Condition;
use tokio::sync::{oneshot, watch};

use crate::gpus::{Gpu, Library};
use crate::hook;

const LONGEST_HEALTH_CHECK: Duration = Duration::from_secs(60);
/// Use that falls between two looks goes unseen, so GPUs are looked at at least this often.
const SLOWEST_GPU_LOOK: Duration = Duration::from_secs(10);
/// A driver that hangs must not keep the agent from the server.
const LONGEST_GPU_LOOK: Duration = Duration::from_secs(2);

/// What an agent checks.
#[derive(Debug)]
pub struct Checks {
    /// A program that fails while the node should take no jobs.
    pub health: Option<PathBuf>,
    /// How often.
    pub period: Duration,
    /// To look at the GPUs with.
    pub library: Library,
    /// Those that the node offers, by number.
    pub gpus: Vec<Gpu>,
}

/// Checks that are going on. They end when this is dropped.
#[derive(Debug)]
pub(crate) struct Watch {
    pub(crate) condition: watch::Receiver<Condition>,
    gpu_looks: mpsc::Sender<oneshot::Sender<()>>,
}

impl Checks {
    /// Returns once each has run, so that a broken node never joins as a sound one.
    pub(crate) async fn start(self, node: String) -> Watch {
        let Self { health, period, library, gpus } = self;
        let (found, condition) = watch::channel(Condition::default());
        let (first, has_run) = oneshot::channel::<()>();
        let publish = found.clone();
        let check = move |program: PathBuf| {
            let mut first = Some(first);
            while !publish.is_closed() {
                let result =
                    hook::run(&program, &[("APPORTION_NODE", &node)], LONGEST_HEALTH_CHECK);
                publish.send_if_modified(|it| {
                    std::mem::replace(&mut it.unhealthy, result.err()) != it.unhealthy
                });
                drop(first.take());
                std::thread::sleep(period);
            }
        };
        let _detached = health.map(|program| std::thread::spawn(|| check(program)));
        let (gpu_looks, asked) = mpsc::channel();
        let can_look = gpus.iter().any(|gpu| gpu.uuid.is_some() || gpu.fault.is_some());
        let look =
            move || watch_gpus(&library, &gpus, period.min(SLOWEST_GPU_LOOK), &asked, &found);
        let _detached = can_look.then(move || std::thread::spawn(look));
        let watch = Watch { condition, gpu_looks };
        watch.look_at_gpus().await;
        let _ = has_run.await;
        watch
    }
}

fn watch_gpus(
    library: &Library,
    gpus: &[Gpu],
    period: Duration,
    asked: &mpsc::Receiver<oneshot::Sender<()>>,
    found: &watch::Sender<Condition>,
) {
    let (mut idle_ms, mut looked) = (vec![0; gpus.len()], Instant::now());
    loop {
        let _answered_by_drop = match asked.recv_timeout(period) {
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
            asker => asker,
        };
        let elapsed_ms =
            std::mem::replace(&mut looked, Instant::now()).elapsed().as_millis() as u64;
        let read = |(gpu, idle_ms): (&Gpu, &u64)| library.read(gpu, idle_ms + elapsed_ms);
        let readings: Vec<_> = gpus.iter().zip(&idle_ms).map(read).collect();
        idle_ms = readings.iter().map(|reading| reading.idle_ms).collect();
        found.send_modify(|condition| condition.gpus = readings);
    }
}

impl Watch {
    /// Brings the condition of the GPUs up to date.
    pub(crate) async fn look_at_gpus(&self) {
        let (asker, done) = oneshot::channel();
        let _ = self.gpu_looks.send(asker);
        let _ = tokio::time::timeout(LONGEST_GPU_LOOK, done).await;
    }
}
