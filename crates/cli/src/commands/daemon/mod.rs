//! `up`, `server`, `agent` and the keeper.

mod addresses;
pub(crate) mod agent;
pub(crate) mod background;
mod kept;
mod notices;
pub(crate) mod offer;
pub(crate) mod server;
mod web;

use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

use anyhow::Result;
use apportion_api::folder;
use tokio::signal::unix::{SignalKind, signal};

const DEFAULT_PORT: u16 = 7171;

fn start_log() {
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr);
    log.with_target(false).log_internal_errors(false).init();
}

pub(crate) fn state_folder(dir: Option<PathBuf>) -> Result<PathBuf> {
    Ok(std::path::absolute(dir.map_or_else(folder::own, Ok)?)?)
}

/// Of a state folder. `up` without root serves its user alone.
fn folder_mode(is_up: bool) -> u32 {
    if is_up && !rustix::process::geteuid().is_root() { 0o700 } else { 0o755 }
}

/// A path that means the same at a later start, from another folder.
fn absolute(text: &str) -> std::io::Result<PathBuf> {
    std::path::absolute(text)
}

/// The scheduler gets its turn after at most so many other tasks, so this bounds how many clients
/// share a commit. With Tokio's 61 a busy server syncs too often, and more gains nothing.
const TASKS_PER_TURN: u32 = 256;

pub(crate) fn runtime() -> Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(8)
        .event_interval(TASKS_PER_TURN)
        .build()?)
}

/// Listens from when it is called, and not only from when it is awaited.
fn interruption() -> Result<impl Future<Output = Result<()>>> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
        }
    })
}

/// `HOST` or `HOST:PORT`, as the latter.
fn address(text: &str) -> Result<String, String> {
    address_with(text, DEFAULT_PORT)
}

fn address_with(text: &str, usual_port: u16) -> Result<String, String> {
    let is_name = |host: &str| {
        !host.is_empty() && host.chars().all(|it| it.is_ascii_alphanumeric() || "-._".contains(it))
    };
    let is_host =
        |host: &str| is_name(host) || host.trim_matches(['[', ']']).parse::<Ipv6Addr>().is_ok();
    match (text.parse::<IpAddr>(), text.rsplit_once(':')) {
        (Ok(ip), _) => Ok(std::net::SocketAddr::new(ip, usual_port).to_string()),
        _ if is_host(text) && text.parse::<u16>().is_err() => Ok(format!("{text}:{usual_port}")),
        (_, Some((host, port))) if is_host(host) && port.parse::<u16>().is_ok() => {
            Ok(text.to_owned())
        }
        _ => Err("write HOST or HOST:PORT, such as head.example.org or 0.0.0.0:7171".to_owned()),
    }
}

/// Hooks run with a daemon's rights, so one that cannot run is refused before any job depends on it.
fn program(text: &str) -> Result<PathBuf, String> {
    let path = std::path::absolute(text).map_err(|error| error.to_string())?;
    let is_runnable =
        path.is_file() && rustix::fs::access(&path, rustix::fs::Access::EXEC_OK).is_ok();
    is_runnable
        .then_some(path)
        .ok_or_else(|| "it must be an executable file, with no arguments".to_owned())
}

pub(crate) fn host_name() -> Result<String> {
    Ok(nix::unistd::gethostname()?.to_string_lossy().into_owned())
}

pub(crate) fn keeper(folder: &Path) -> Result<()> {
    start_log();
    apportion_agent::keeper::run(folder)
}

#[cfg(test)]
mod tests {
    use super::address;

    #[test]
    fn an_address_gets_the_usual_port() {
        for (text, full) in [
            ("head", "head:7171"),
            ("::", "[::]:7171"),
            ("[::1]", "[::1]:7171"),
            ("[::1]:9", "[::1]:9"),
            ("0.0.0.0:0", "0.0.0.0:0"),
        ] {
            assert_eq!(address(text).as_deref(), Ok(full));
        }
        for bad in ["", "7171", ":7171", "head:port", "a b", "$(reboot)", "https://head"] {
            assert!(address(bad).is_err(), "{bad}");
        }
    }
}
