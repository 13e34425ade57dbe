//! Keys, which are all Ed25519, and what the two ends of a connection set up alike.

use std::io;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ED25519,
    PublicKeyData, SignatureAlgorithm,
};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use rustls::{RootCertStore, ServerConfig};

pub(crate) const PUBLIC_KEY_BYTES: usize = 32;

#[expect(deprecated, reason = "the provider with post-quantum key exchange takes minutes to build")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

/// TLS for browsers and other programs, with a certificate of the site's own.
pub fn public_server(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> Result<ServerConfig, rustls::Error> {
    let versions =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    versions?.with_no_client_auth().with_single_cert(chain, key)
}

/// Bytes that nobody can guess.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    provider().secure_random.fill(&mut bytes).expect("the kernel has random bytes");
    bytes
}

/// A private key.
#[derive(Debug)]
pub struct Key(pub(crate) KeyPair);

impl Key {
    /// A new one.
    pub fn generate() -> Self {
        Self(KeyPair::generate_for(&PKCS_ED25519).expect("the kernel has random bytes"))
    }

    /// Reads what [`Self::private`] gave.
    pub fn read(private: &[u8]) -> io::Result<Self> {
        KeyPair::try_from(private).map(Self).map_err(io::Error::other)
    }

    /// PKCS #8.
    pub fn private(&self) -> &[u8] {
        self.0.serialized_der()
    }

    /// The public half.
    pub fn public(&self) -> &[u8] {
        self.0.public_key_raw()
    }

    pub(crate) fn for_tls(&self) -> PrivateKeyDer<'static> {
        PrivatePkcs8KeyDer::from(self.private().to_vec()).into()
    }

    /// This key, under the name that signs the cluster's certificates.
    pub(crate) fn as_issuer(&self) -> Issuer<'static, &KeyPair> {
        Issuer::new(authority_fields(), &self.0)
    }
}

pub(crate) struct PublicKey<'a>(&'a [u8]);

impl<'a> PublicKey<'a> {
    pub(crate) fn read(bytes: &'a [u8]) -> io::Result<Self> {
        let refusal = || io::Error::other("that is not an Ed25519 public key");
        (bytes.len() == PUBLIC_KEY_BYTES).then_some(Self(bytes)).ok_or_else(refusal)
    }
}

impl PublicKeyData for PublicKey<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &PKCS_ED25519
    }
}

fn authority_fields() -> CertificateParams {
    let mut fields = CertificateParams::default();
    fields.distinguished_name.push(DnType::CommonName, "Apportion cluster");
    fields.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    fields
}

/// Trust in one public key alone. Only a root's name and key are read, so anyone may sign it.
pub(crate) fn roots(authority: &[u8]) -> io::Result<Arc<RootCertStore>> {
    let root =
        authority_fields().signed_by(&PublicKey::read(authority)?, &Key::generate().as_issuer());
    let mut roots = RootCertStore::empty();
    roots.add(root.map_err(io::Error::other)?.into()).map_err(io::Error::other)?;
    Ok(Arc::new(roots))
}
