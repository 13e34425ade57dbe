//! Where a server listens for agents, and how they are told to reach it.

use std::fs;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::path::Path;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{address, host_name};

/// What was last asked for, since a server that forgot it would lose all its nodes.
pub(super) fn lasting_addresses(
    asked: Option<SocketAddr>,
    advertise: &[String],
    folder: &Path,
) -> Result<(Option<SocketAddr>, Vec<String>)> {
    let file = folder.join("addresses");
    if let Some(asked) = asked {
        fs::write(&file, [asked.to_string()].iter().chain(advertise).join("\n"))?;
    }
    let text = fs::read_to_string(&file).unwrap_or_default();
    let mut lines = text.lines();
    Ok((lines.next().and_then(|line| line.parse().ok()), lines.map(str::to_owned).collect()))
}

pub(super) fn resolve(address: &str) -> Result<SocketAddr> {
    let found = address.to_socket_addrs().map(|mut all| all.next());
    found
        .with_context(|| format!("cannot listen on {address}"))?
        .with_context(|| format!("{address} has no address"))
}

/// Port 0 is any that is free, and the same one next time if it can be, since agents remember it.
pub(super) fn with_lasting_port(address: SocketAddr, folder: &Path) -> Result<SocketAddr> {
    if address.port() != 0 {
        return Ok(address);
    }
    let file = folder.join("port");
    let former = fs::read_to_string(&file).ok().and_then(|text| text.parse().ok()).unwrap_or(0);
    let trial = TcpListener::bind((address.ip(), former)).or_else(|_| TcpListener::bind(address));
    let found = trial
        .and_then(|it| it.local_addr())
        .with_context(|| format!("cannot listen on {address}"))?;
    if found.port() != former {
        fs::write(&file, found.port().to_string())
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(found)
}

/// A host's name may mean nothing to other machines, and its addresses may change, so they get both.
pub(super) fn addresses_of(listen: SocketAddr) -> Result<Vec<String>> {
    if !listen.ip().is_unspecified() {
        return Ok(vec![listen.to_string()]);
    }
    let own = nix::ifaddrs::getifaddrs()?.filter_map(|it| Some(it.address?.as_sockaddr_in()?.ip()));
    let own = own.filter(|ip| !ip.is_loopback() && !ip.is_link_local()).map(|ip| ip.to_string());
    let hosts = [host_name()?].into_iter().chain(own).unique();
    Ok(hosts.filter_map(|host| address(&format!("{host}:{}", listen.port())).ok()).collect())
}
