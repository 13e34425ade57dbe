//! Where a server serves its dashboard and its HTTP API.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use apportion_api::folder;
use apportion_notation::policy::Orders;
use apportion_web::{Certificate, Options, Site};
use clap::Args;
use serde::{Deserialize, Serialize};

use super::{absolute, address_with, host_name};

const DEFAULT_PORT: u16 = 7170;
const OFF: &str = "off";

#[derive(Debug, Default, Args, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[command(next_help_heading = "The dashboard and the HTTP API")]
pub(super) struct Web {
    /// Serve them at HOST[:PORT], or "off". Beyond loopback that needs a certificate [default: 127.0.0.1:7170, or any free port]
    #[arg(long = "web", value_name = "ADDRESS", value_parser = web_address)]
    #[serde(rename = "web")]
    address: Option<String>,
    /// A certificate chain in PEM, which is read again whenever it changes
    #[arg(long, value_name = "FILE", requires = "web_key", value_parser = absolute)]
    web_certificate: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "web_certificate", value_parser = absolute)]
    web_key: Option<PathBuf>,
    /// The address that people use, if it is a proxy's or has another name for this machine
    #[arg(long, value_name = "URL")]
    web_url: Option<String>,
}

fn web_address(text: &str) -> Result<String, String> {
    if text == OFF { Ok(text.to_owned()) } else { address_with(text, DEFAULT_PORT) }
}

impl Web {
    pub(super) fn open(&self, folder: &Path, orders: Orders) -> Result<Option<Site>> {
        let listener = match self.address.as_deref() {
            Some(OFF) => return Ok(None),
            Some(address) => {
                let is_loopback =
                    address.to_socket_addrs().map(|mut all| all.all(|it| it.ip().is_loopback()));
                let cannot = || format!("cannot serve the dashboard on {address}");
                ensure!(
                    is_loopback.with_context(cannot)? || self.web_certificate.is_some(),
                    "on {address} tokens would cross the network in the clear; give --web-certificate and --web-key"
                );
                TcpListener::bind(address).with_context(cannot)?
            }
            None => bind_usual(folder)?,
        };
        let files = self.web_certificate.clone().zip(self.web_key.clone());
        let options = Options {
            listener,
            socket: folder::bind(folder, folder::HTTP_SOCKET)
                .context("cannot make the API's socket")?,
            certificate: files.map(|(chain, key)| Certificate::read(chain, key)).transpose()?,
            host: host_name()?,
            url: self.web_url.clone(),
            orders,
            errand_arguments: vec!["errand".into(), "--dir".into(), folder.into()],
        };
        Site::new(options).map(Some)
    }
}

/// Several people may each have a server here. Each keeps the port that it first found free.
fn bind_usual(folder: &Path) -> Result<TcpListener> {
    let file = folder.join("web-port");
    let former = fs::read_to_string(&file).ok().and_then(|text| text.parse().ok());
    let bind = |port| TcpListener::bind(SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    let listener = bind(former.unwrap_or(DEFAULT_PORT)).or_else(|_| bind(0));
    let listener =
        listener.context("cannot serve the dashboard on loopback; --web off does without")?;
    let port = listener.local_addr()?.port();
    if former != Some(port) {
        // A server must start on a full disk.
        let _ = fs::write(&file, port.to_string());
    }
    Ok(listener)
}
