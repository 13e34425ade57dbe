//! `token` and `web`, which let programs and browsers act as the caller.

use std::io::{ErrorKind, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use apportion_api::access::NewToken;
use apportion_api::folder;
use apportion_front::time;
use apportion_trust::{digest, secret};
use clap::{Args, Subcommand};

use super::daemon::host_name;
use crate::connection::Connection;
use crate::table::{Table, print_json, say};
use crate::{Format, values};

#[derive(Debug, Subcommand)]
pub(crate) enum Token {
    /// Print a new token that acts as you. It is shown only this once
    #[command(after_help = "Example: apportion token create --name notebook --for 90d")]
    Create {
        /// What it is for
        #[arg(long, default_value = "unnamed")]
        name: String,
        /// How long it lasts [default: until it is revoked]
        #[arg(long = "for", value_name = "DURATION", value_parser = values::milliseconds)]
        lifetime_ms: Option<u64>,
        /// It changes nothing, and sees only what everyone does; for Prometheus, say
        #[arg(long)]
        read_only: bool,
    },
    /// List your tokens and signed-in browsers; an administrator sees everyone's
    #[command(after_help = "Example: apportion token list")]
    List(Format),
    /// End a token, and those that were made with it
    #[command(after_help = "Example: apportion token revoke 3fa85f64")]
    Revoke {
        /// Its id in the list
        id: String,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Web {
    /// For a display: it stays signed in for good, changes nothing, and sees only what everyone does
    #[arg(long)]
    wall: bool,
    /// For programs on the server's machine: print the path of the HTTP API's socket instead
    #[arg(long, conflicts_with = "wall")]
    socket: bool,
}

pub(crate) fn token(mut connection: Connection, command: Token) -> Result<()> {
    match command {
        Token::Create { name, lifetime_ms, read_only } => {
            let secret = secret();
            let digest = digest(secret.as_bytes()).into();
            let row = connection.create_token(NewToken { digest, name, lifetime_ms, read_only })?;
            writeln!(std::io::stdout(), "{secret}")?;
            if std::io::stdout().is_terminal() {
                say(&format!(
                    "keep it like a password; `apportion token revoke {}` ends it",
                    row.id
                ));
            }
            Ok(())
        }
        Token::List(Format { json: true }) => Ok(print_json(&connection.tokens()?)?),
        Token::List(_) => {
            let mut table = Table::new(["ID", "USER", "NAME", "MAY", "CREATED", "EXPIRES"]);
            for row in connection.tokens()? {
                let may = if row.read_only { "look" } else { "act" }.to_owned();
                let expires = row.expires.map_or("never".to_owned(), time::show);
                table.push([row.id, row.user, row.name, may, time::show(row.created), expires]);
            }
            Ok(table.print()?)
        }
        Token::Revoke { id } => connection.revoke_token(id).map(|done| say(&done)),
    }
}

pub(crate) fn web(connection: Connection, &Web { wall, socket }: &Web) -> Result<()> {
    if socket { print_socket(&connection.folder) } else { print_link(connection, wall) }
}

/// The connection has shown that the folder is a trusted server's.
fn print_socket(folder: &Path) -> Result<()> {
    ensure!(
        folder::is_a_servers(folder),
        "only the server's machine has that socket; from here, use the address that `apportion web` prints"
    );
    let path = std::path::absolute(folder)?.join(folder::HTTP_SOCKET);
    let address = SocketAddr::from_pathname(&path).map_err(|_| {
        anyhow!(
            "{} is too long for a socket; name the state folder by a shorter link",
            path.display()
        )
    })?;
    UnixStream::connect_addr(&address).map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            anyhow!("this server has no HTTP API, since it was started with `--web off`")
        }
        _ => anyhow!("cannot connect to {}: {error}", path.display()),
    })?;
    Ok(std::io::stdout().write_all(&[path.as_os_str().as_bytes(), b"\n"].concat())?)
}

/// The code is in the fragment, which a browser sends to no server and no proxy logs.
fn print_link(mut connection: Connection, wall: bool) -> Result<()> {
    let code = secret();
    let address = connection.sign_in(digest(code.as_bytes()), wall)?;
    writeln!(std::io::stdout(), "{address}/#{code}")?;
    say("the link works once, within ten minutes");
    if let Some(port) = address.strip_prefix("http://127.0.0.1:") {
        let is_here = folder::is_a_servers(&connection.folder);
        let host = if is_here { host_name()? } else { "SERVER".to_owned() };
        say(&format!("from another machine, first run: ssh -N -L {port}:127.0.0.1:{port} {host}"));
    }
    Ok(())
}
