//! The site's certificate, which is read again when its files change, as they do at each renewal.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use anyhow::{Context, Result};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::ParsedCertificate;

/// A chain and its key, in PEM files.
#[derive(Debug)]
pub struct Certificate {
    files: [PathBuf; 2],
    loaded: Mutex<Loaded>,
}

#[derive(Debug)]
struct Loaded {
    changed: [Option<SystemTime>; 2],
    leaf: CertificateDer<'static>,
    config: Arc<ServerConfig>,
}

fn last_changed(files: &[PathBuf; 2]) -> [Option<SystemTime>; 2] {
    files.each_ref().map(|it| it.metadata().and_then(|it| it.modified()).ok())
}

fn load(files @ [chain_file, key_file]: &[PathBuf; 2]) -> Result<Loaded> {
    let changed = last_changed(files);
    let no_chain = || format!("cannot read a certificate in PEM from {}", chain_file.display());
    let chain = CertificateDer::pem_file_iter(chain_file)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .with_context(no_chain)?;
    let leaf = chain.first().with_context(no_chain)?.clone();
    let key = PrivateKeyDer::from_pem_file(key_file).with_context(|| {
        format!("cannot read a private key in PEM, with no passphrase, from {}", key_file.display())
    })?;
    let config = apportion_trust::public_server(chain, key).with_context(|| {
        format!("cannot use {} with {}", chain_file.display(), key_file.display())
    })?;
    Ok(Loaded { changed, leaf, config: Arc::new(config) })
}

impl Certificate {
    /// Fails unless the two belong together.
    pub fn read(chain: PathBuf, key: PathBuf) -> Result<Self> {
        let files = [chain, key];
        Ok(Self { loaded: Mutex::new(load(&files)?), files })
    }

    pub(crate) fn config(&self) -> Arc<ServerConfig> {
        let (mut loaded, changed) =
            (self.loaded.lock().expect("a panic ends the process"), last_changed(&self.files));
        if std::mem::replace(&mut loaded.changed, changed) != changed {
            match load(&self.files) {
                Ok(renewed) => *loaded = renewed,
                Err(error) => tracing::warn!("the former certificate stays in use: {error:#}"),
            }
        }
        Arc::clone(&loaded.config)
    }

    pub(crate) fn is_for(&self, host: &str) -> bool {
        let loaded = self.loaded.lock().expect("a panic ends the process");
        let both =
            ParsedCertificate::try_from(&loaded.leaf).ok().zip(ServerName::try_from(host).ok());
        both.is_some_and(|(leaf, name)| rustls::client::verify_server_name(&leaf, &name).is_ok())
    }
}
