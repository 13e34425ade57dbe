//! The HTTP API, the dashboard, the metrics, and Mesos's API for frameworks.
//!
//! They run on a thread of their own, below the scheduler's priority, and reach the server only by
//! the requests that the command line makes. No cookie is used: cookies are shared between ports, so
//! any other user's server on the same machine would be sent them.

mod api;
mod asker;
mod certificate;
mod connections;
pub mod errand;
mod guard;
mod mesos;
mod metrics;
mod owner;
mod pages;
mod problem;

use std::ffi::OsString;
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use anyhow::{Context, Result};
use apportion_notation::policy::Orders;
use apportion_server::Entrance;
use axum::http::Uri;
use axum::routing::{get, post};
use axum::{Router, middleware};

pub use crate::certificate::Certificate;
use crate::errand::Errands;
use crate::guard::Guard;

const NICENESS: i32 = 5;
/// For reading the store, and for other work that would hold the thread up.
const HELPER_THREADS: usize = 4;

/// How a site is set up.
#[derive(Debug)]
pub struct Options {
    /// Where it listens.
    pub listener: TcpListener,
    /// Where it listens too, always in plain HTTP.
    pub socket: UnixListener,
    /// With none, it speaks plain HTTP.
    pub certificate: Option<Certificate>,
    /// This machine's name.
    pub host: String,
    /// The address that people use, if it is not the obvious one.
    pub url: Option<String>,
    /// The orders that a policy may name, beside the built-in ones.
    pub orders: Orders,
    /// The arguments with which this binary does an [`errand::Errand`].
    pub errand_arguments: Vec<OsString>,
}

/// A site that has its port, and has yet to serve.
#[derive(Debug)]
pub struct Site {
    options: Options,
    url: String,
}

/// What all requests share.
struct App {
    entrance: Entrance,
    guard: Guard,
    orders: Orders,
    errands: Errands,
    pages: pages::Cache,
    /// Held while a policy is checked, so that large ones cannot take every thread.
    checking: Arc<tokio::sync::Mutex<()>>,
}

type State = axum::extract::State<Arc<App>>;

impl Site {
    /// Checks the options.
    pub fn new(options: Options) -> Result<Self> {
        let address = options.listener.local_addr()?;
        let scheme = if options.certificate.is_some() { "https" } else { "http" };
        let url = match &options.url {
            Some(url) => url.trim_end_matches('/').to_owned(),
            None if address.ip().is_unspecified() => {
                format!("{scheme}://{}:{}", options.host, address.port())
            }
            None => format!("{scheme}://{address}"),
        };
        let is_plain = |it: &Uri| {
            matches!(it.scheme_str(), Some("http" | "https"))
                && it.path_and_query().is_none_or(|it| it == "/")
        };
        url.parse().ok().filter(is_plain).with_context(|| {
            format!("{url:?} is not an address with no path, such as https://head.example.org")
        })?;
        Ok(Self { options, url })
    }

    /// The address that people use.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Serves from another thread, until the process ends.
    pub fn serve(self, entrance: Entrance) -> Result<()> {
        let Options { listener, socket, certificate, host, url, orders, errand_arguments } =
            self.options;
        let is_bare = certificate.is_none() && url.is_none();
        let certificate = certificate.map(Arc::new);
        let app = Arc::new(App {
            entrance,
            guard: Guard::new(host, self.url.parse()?, certificate.clone(), is_bare),
            orders,
            errands: Errands::new(errand_arguments),
            pages: pages::Cache::default(),
            checking: Arc::default(),
        });
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(HELPER_THREADS)
            .build()?;
        listener.set_nonblocking(true)?;
        let listeners = {
            let _within = runtime.enter();
            (
                tokio::net::TcpListener::from_std(listener)?,
                tokio::net::UnixListener::from_std(socket)?,
            )
        };
        std::thread::Builder::new().name("web".to_owned()).spawn(move || {
            // On Linux this is of one thread, and of those that it starts.
            let _ = rustix::process::nice(NICENESS);
            runtime.block_on(connections::serve(listeners, certificate, router(app)))
        })?;
        Ok(())
    }
}

fn router(app: Arc<App>) -> Router {
    let guarded = api::router()
        .merge(pages::router())
        .route("/metrics", get(metrics::metrics))
        .route(mesos::PATH, post(mesos::scheduler));
    guarded
        .fallback(problem::no_such_route)
        .with_state(Arc::clone(&app))
        .layer(middleware::from_fn_with_state(app, guard::guard))
        .layer(middleware::map_response(problem::finish))
}
