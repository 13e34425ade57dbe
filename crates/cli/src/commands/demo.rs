//! `demo`: Bob and Jane, with real processes, on a server that is thrown away.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use apportion_api::{Action, Array, IndexRun, JobFilter, NewJob, ShareRow};
use apportion_engine::MILLICPUS_PER_CPU;
use apportion_notation::document::Document;
use console::Term;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::daemon::offer::Offer;
use super::daemon::{self, server::Up};
use super::{shares, submit};
use crate::connection::Connection;

const CPUS: u32 = 20;
const BOBS_APPS: [&str; 5] = ["spark", "hadoop", "storm", "mpi", "chronos"];
const POLICY: &str = "[reclaim]\nafter = \"3s\"\ngrace = \"1s\"\n";
const JANE_ARRIVES: Duration = Duration::from_secs(2);

pub(crate) fn demo() -> Result<()> {
    let folder = tempfile::Builder::new().prefix("apportion-demo-").tempdir()?;
    let state = folder.path().join("state");
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&interrupted))?;
    }
    let (listening, is_listening) = std::sync::mpsc::channel();
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    std::thread::scope(|scope| {
        let server = scope.spawn(|| {
            let policy = Document::new("the demo's policy", POLICY.as_bytes());
            let survey = Offer::of_cpus(u64::from(CPUS) * MILLICPUS_PER_CPU).survey()?;
            let stopped = async { stopped.await.or(Ok(())) };
            let listening = move || listening.send(()).unwrap_or_default();
            daemon::runtime()?.block_on(daemon::server::serve_machine(
                &state,
                (&Up::default(), survey),
                Some(&policy),
                &[],
                listening,
                stopped,
            ))
        });
        let played = is_listening.recv().map_or(Ok(()), |()| play(&state, &interrupted));
        drop(stop);
        server.join().expect("a panic ends the process").and(played)
    })
}

fn play(state: &Path, interrupted: &AtomicBool) -> Result<()> {
    let mut stage = Stage {
        connection: Connection::open(Some(state))?,
        terminal: Term::stdout(),
        started: Instant::now(),
        interrupted,
        arrays: Vec::new(),
        drawn: String::new(),
    };
    let played = stage.tell_story();
    // Whatever happened, no job is left behind.
    stage.connection.control(Action::Cancel, &stage.arrays)?;
    stage.connection.await_end(&stage.arrays)?;
    played
}

struct Stage<'a> {
    connection: Connection,
    terminal: Term,
    started: Instant,
    interrupted: &'a AtomicBool,
    arrays: Vec<u64>,
    /// The picture that is on the screen, below the last caption.
    drawn: String,
}

fn running(shares: &[ShareRow], path: &str) -> u32 {
    shares.iter().find(|row| row.path == path).map_or(0, |row| row.running)
}

impl Stage<'_> {
    fn tell_story(&mut self) -> Result<()> {
        self.terminal.write_line(&format!(
            "A machine with {CPUS} CPUs, where share is reclaimed after 3s (normally 2m).\n{}",
            shares::LEGEND
        ))?;
        for app in BOBS_APPS {
            self.submit("bob", app, CPUS / 5, "11")?;
        }
        self.caption("Bob starts five apps. Nobody else wants the machine, so he gets all of it.")?;
        let started = self.started;
        self.watch(|_| started.elapsed() >= JANE_ARRIVES)?;

        self.submit("jane", "default", CPUS, "2.5")?;
        self.caption("Jane submits twenty jobs. She is due half, however many apps Bob has.")?;
        self.watch(|shares| running(shares, "jane") > 0)?;
        self.caption("She has waited long enough. Bob's borrowed jobs are warned, and make way.")?;
        self.watch(|shares| {
            shares.iter().any(|it| it.path == "jane" && it.running == 0 && it.waiting == 0)
        })?;
        self.caption("Jane is done. Bob's evicted jobs run again, under their old ids.")?;
        self.watch(|shares| shares.iter().all(|row| row.running == 0 && row.waiting == 0))?;

        let mut evictions = 0;
        self.connection.jobs(&JobFilter::default(), |_, rows| {
            evictions += rows.iter().map(|row| row.attempts.saturating_sub(1)).sum::<u32>();
            Ok(true)
        })?;
        let progress = self.connection.progress(&self.arrays, None)?;
        let (succeeded, total) = (progress.succeeded, progress.total());
        self.caption(&format!(
            "{succeeded} of {total} jobs succeeded, after {evictions} evictions."
        ))?;
        ensure!(succeeded == total, "some of the demo's jobs failed; is `sleep` on your PATH?");
        Ok(())
    }

    fn submit(&mut self, user: &str, app: &str, count: u32, seconds: &str) -> Result<()> {
        let job = NewJob {
            key: uuid::Uuid::new_v4().into_bytes(),
            charge_to: Some(user.to_owned()),
            app: Some(app.to_owned()),
            millicpus: MILLICPUS_PER_CPU,
            nodes: 1,
            array: Some(Array {
                indexes: vec![IndexRun { start: 1, count, step: 1 }],
                throttle: None,
            }),
            output: Some(b"/dev/null".to_vec().into()),
            command: submit::command_from_here(vec!["sleep".into(), seconds.into()])?,
            ..NewJob::default()
        };
        self.arrays.push(self.connection.submit(job)?);
        Ok(())
    }

    fn caption(&mut self, text: &str) -> Result<()> {
        self.drawn.clear();
        Ok(self
            .terminal
            .write_line(&format!("\n[{:4.1}s] {text}", self.started.elapsed().as_secs_f64()))?)
    }

    /// Draws the shares as they move, until `done`. On a terminal each picture replaces the last.
    fn watch(&mut self, done: impl Fn(&[ShareRow]) -> bool) -> Result<()> {
        loop {
            std::thread::sleep(Duration::from_millis(100));
            ensure!(!self.interrupted.load(Ordering::SeqCst), "interrupted");
            let shares = self.connection.shares()?;
            if done(&shares) {
                return Ok(());
            }
            let picture = shares::draw_brief(&shares);
            if picture != self.drawn {
                if self.terminal.is_term() {
                    self.terminal.clear_last_lines(self.drawn.lines().count())?;
                }
                self.terminal.write_str(&picture)?;
                self.drawn = picture;
            }
        }
    }
}
