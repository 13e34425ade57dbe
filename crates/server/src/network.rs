//! Takes connections from other machines.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use apportion_notation::name::printable;
use apportion_trust::Acceptor;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::connection::{self, LONGEST_GREETING};
use crate::shared::Shared;

/// Enough for a whole cluster to come back at once.
const BACKLOG: u32 = 8192;
/// So that strangers cannot take all of the server's descriptors.
const MOST_HANDSHAKES: usize = 1024;
/// A peer that keeps trying is logged once in this long.
const REPEAT_AFTER: Duration = Duration::from_secs(60);
const MOST_LOGGED: usize = 1000;

pub(crate) fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().with_context(|| format!("cannot listen on {address}"))
}

pub(crate) async fn serve(listener: TcpListener, acceptor: Acceptor, shared: Arc<Shared>) -> ! {
    let handshakes = Arc::new(Semaphore::new(MOST_HANDSHAKES));
    let (mut tasks, mut refusals) = (JoinSet::new(), Refusals::default());
    loop {
        let accept =
            async { (Arc::clone(&handshakes).acquire_owned().await, listener.accept().await) };
        tokio::select! {
            Some(Ok((from, result))) = tasks.join_next() => refusals.note(from, result),
            (permit, accepted) = accept => {
                let Ok((stream, from)) = accepted else {
                    // Out of descriptors, most likely; some connection will close.
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                };
                let (acceptor, shared) = (acceptor.clone(), Arc::clone(&shared));
                let serve = async move {
                    let (link, presented) = tokio::time::timeout(LONGEST_GREETING, Box::pin(acceptor.accept(stream))).await??;
                    let _held_by_strangers = (!presented.is_certified()).then_some(permit);
                    connection::serve_remote(shared, link, presented).await
                };
                tasks.spawn(async move { (from.ip(), serve.await) });
            }
        }
    }
}

/// What has been logged lately.
#[derive(Default)]
struct Refusals(BTreeMap<(IpAddr, String), Instant>);

impl Refusals {
    fn note(&mut self, from: IpAddr, result: io::Result<()>) {
        let Some(error) = result.err().filter(|error| error.kind() == ErrorKind::InvalidData)
        else {
            return;
        };
        self.0.retain(|_, at| at.elapsed() < REPEAT_AFTER);
        let cause = printable(&error.to_string().chars().take(500).collect::<String>());
        if self.0.len() < MOST_LOGGED && !self.0.contains_key(&(from, cause.clone())) {
            tracing::warn!("refused a connection from {from}: {cause}");
            self.0.insert((from, cause), Instant::now());
        }
    }
}
