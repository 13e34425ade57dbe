//! Takes connections, so that those who have shown no token cannot crowd out those who have.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::AbortHandle;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

use crate::certificate::Certificate;
use crate::owner;

/// Beyond this many, the oldest is closed. On loopback there is no address to tell them apart by.
const MOST_STRANGERS: usize = 512;
/// For a handshake, for a request's head, and for a peer to take what is sent to it.
const PATIENCE: Duration = Duration::from_secs(30);
const LARGEST_HEAD: usize = 64 << 10;

/// What each request knows of its connection.
#[derive(Debug)]
pub(crate) struct Connection {
    /// Our address and theirs, unless it is to the socket.
    ends: Option<[SocketAddr; 2]>,
    owner: OnceLock<Option<u32>>,
    /// Its place among its user's, once it has shown a token.
    pub(crate) permit: OnceLock<OwnedSemaphorePermit>,
}

impl Connection {
    fn by_port(stream: &TcpStream) -> io::Result<Self> {
        let socket = SockRef::from(stream);
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_user_timeout(Some(PATIENCE))?;
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(PATIENCE))?;
        let ends = [stream.local_addr()?, stream.peer_addr()?]
            .map(|it| SocketAddr::new(it.ip().to_canonical(), it.port()));
        Ok(Self { ends: Some(ends), owner: OnceLock::new(), permit: OnceLock::new() })
    }

    fn by_socket(stream: &UnixStream) -> io::Result<Self> {
        let owner = Some(stream.peer_cred()?.uid()).into();
        Ok(Self { ends: None, owner, permit: OnceLock::new() })
    }

    pub(crate) fn local_address(&self) -> IpAddr {
        self.ends.map_or(Ipv4Addr::LOCALHOST.into(), |[local, _]| local.ip())
    }

    /// The uid of whoever made it, if they are on this machine and have not hung up.
    pub(crate) fn owner(&self) -> Option<u32> {
        *self.owner.get_or_init(|| self.ends.and_then(|[local, peer]| owner::uid_at(peer, local)))
    }
}

pub(crate) async fn serve(
    (port, socket): (TcpListener, UnixListener),
    certificate: Option<Arc<Certificate>>,
    router: Router,
) -> ! {
    let mut strangers = VecDeque::<(Weak<Connection>, AbortHandle)>::new();
    loop {
        let accepted = tokio::select! {
            it = port.accept() => it.map(|(it, _)| (Connection::by_port(&it), Either::Left(it))),
            it = socket.accept() => it.map(|(it, _)| (Connection::by_socket(&it), Either::Right(it))),
        };
        let Ok((connection, stream)) = accepted else {
            // Out of descriptors, most likely; some connection will close.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(connection) = connection.map(Arc::new) else { continue };
        if strangers.len() >= MOST_STRANGERS {
            // Those that have a request waiting get their turn to show a token first.
            tokio::task::yield_now().await;
            strangers.retain(|(it, _)| it.upgrade().is_some_and(|it| it.permit.get().is_none()));
            let surplus = (strangers.len() + 1).saturating_sub(MOST_STRANGERS);
            strangers.drain(..surplus).for_each(|(_, task)| task.abort());
        }
        let (known, router) = (Arc::downgrade(&connection), router.clone());
        let certificate = certificate.as_ref().filter(|_| connection.ends.is_some());
        let task = match certificate.map(|it| TlsAcceptor::from(it.config())) {
            None => tokio::spawn(speak(stream, connection, router)),
            Some(acceptor) => tokio::spawn(async move {
                if let Ok(Ok(stream)) =
                    tokio::time::timeout(PATIENCE, acceptor.accept(stream)).await
                {
                    speak(stream, connection, router).await;
                }
            }),
        };
        strangers.push_back((known, task.abort_handle()));
    }
}

async fn speak(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    connection: Arc<Connection>,
    router: Router,
) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: hyper::Request<_>| {
        request.extensions_mut().insert(Arc::clone(&connection));
        router.call(request)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(LARGEST_HEAD);
    // An error is nearly always that the peer has gone.
    let _ = builder.serve_connection(TokioIo::new(stream), service).await;
}
