//! What all of a leader's connections share.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use apportion_api::Failure;
use apportion_api::overview::{Overview, ShareHistory, Span};
use apportion_store::{Location, Reader};
use tokio::sync::{Mutex as Turns, watch};

use crate::handle::Handle;
use crate::keyring::Keyring;
use crate::ration::Ration;
use crate::scheduler::Fault;
use crate::server::Options;
use crate::session::blocking;

/// Each kind of costly look gets one part in this many of the scheduler's time.
pub(crate) const LOOKS_ONE_IN: u32 = 40;
const LOOKS_AT_ONCE: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) scheduler: Handle,
    pub(crate) folder: PathBuf,
    pub(crate) store: Location,
    /// Held while one is made.
    pub(crate) backups: Arc<Turns<()>>,
    pub(crate) personal: bool,
    /// The dashboard's address.
    pub(crate) web: Option<String>,
    pub(crate) keyring: Keyring,
    idle_readers: Mutex<Vec<Reader>>,
    /// Held while a copy of the engine is in use.
    pub(crate) stage: Arc<Turns<()>>,
    /// For callers with tokens: copies of the engine, and whole listings of it.
    pub(crate) copies: Arc<Turns<Ration>>,
    pub(crate) listings: Arc<Turns<Ration>>,
    /// The latest, and until when it will do.
    pub(crate) overview: Turns<Option<(Overview, Instant)>>,
    /// The latest of each span, with its end.
    pub(crate) histories: [Turns<(u64, ShareHistory)>; Span::ALL.len()],
    /// Clients are answered once this is true.
    pub(crate) ready: watch::Sender<bool>,
}

impl Shared {
    pub(crate) fn new(scheduler: Handle, keyring: Keyring, options: &Options) -> Self {
        let ration = || Arc::new(Turns::new(Ration::new(LOOKS_ONE_IN, LOOKS_AT_ONCE)));
        Self {
            scheduler,
            folder: options.folder.clone(),
            store: options.store.clone(),
            backups: Arc::default(),
            personal: options.settings.personal,
            web: options.web.clone(),
            keyring,
            idle_readers: Mutex::default(),
            stage: Arc::default(),
            copies: ration(),
            listings: ration(),
            overview: Turns::default(),
            histories: Default::default(),
            ready: watch::Sender::new(!options.expects_agent),
        }
    }

    /// Reads the store on another thread.
    pub(crate) async fn query<T: Send + 'static>(
        self: &Arc<Self>,
        query: impl FnOnce(&Reader) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Failure> {
        let shared = Arc::clone(self);
        let result = blocking(move || {
            let readers = || shared.idle_readers.lock().expect("a panic ends the process");
            let idle = readers().pop();
            let reader = idle.map_or_else(|| Reader::open(&shared.store), Ok)?;
            let result = reader.snapshot(query)?;
            readers().push(reader);
            result
        });
        result.await?.map_err(|fault| match fault {
            Fault::Refused(failure) => failure,
            error => Failure::Unavailable(format!("the server cannot read its state: {error}")),
        })
    }
}
