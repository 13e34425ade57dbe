//! A socket on a machine that is not the server's, which clients use as if it were.

use std::io;

use apportion_api::frame::Link;
use apportion_api::{Credentials, Failure, Hello, Role, Voucher};
use nix::unistd::geteuid;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;

use crate::{Dialler, peer};

/// How to reach the server.
#[derive(Clone)]
pub struct Route {
    /// The name of this node; with none, this is a standby server.
    pub node: Option<String>,
    /// With this machine's certificate.
    pub dialler: Dialler,
    /// The likeliest first.
    pub servers: Vec<String>,
}

/// Passes each connection on, after a word on who made it. When `route` changes, as it does on a
/// loss of contact, those that are open are closed, and their clients connect again.
pub async fn serve(listener: &UnixListener, route: watch::Receiver<Route>) -> ! {
    peer::serve(listener, |stream, credentials| {
        let mut changes = route.clone();
        let route = changes.borrow_and_update().clone();
        async move {
            tokio::select! {
                result = pass_on(stream, credentials, route) => result,
                _ = changes.changed() => Ok(()),
            }
        }
    })
    .await
}

async fn pass_on(mut client: UnixStream, credentials: Credentials, route: Route) -> io::Result<()> {
    let uid = credentials.uid;
    let user = tokio::task::spawn_blocking(move || peer::name_of(uid)).await?;
    let mut server = match route.dialler.dial(&route.servers).await {
        Ok((server, _)) => server,
        Err(error) => {
            return peer::turn_away(Link::new(client), Failure::Unreachable(error.to_string()))
                .await;
        }
    };
    let voucher =
        Voucher { node: route.node, credentials, user, is_own: uid == geteuid().as_raw() };
    server.send(&Hello::from(Role::Vouch(voucher))).await?;
    tokio::io::copy_bidirectional(&mut client, &mut server.into_stream()).await.map(drop)
}
