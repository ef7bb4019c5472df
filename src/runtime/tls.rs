//! The cryptography beneath the clients and servers.
//!
//! rustls parses a client's certificate only to compare it with the key, and its parser knows only X.509 version 3.
//! MicroK8s issues version 1, which API servers accept. So the keys loaded here hide their public half, which makes
//! rustls skip the comparison. [`is_key_mismatch`] does it instead, for any version.

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, KeyProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{Signer, SigningKey};
use rustls::{SignatureAlgorithm, SignatureScheme};

#[expect(deprecated, reason = "ring has no post-quantum key exchange, and is what kube uses too")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Installs the provider for every TLS client in the process, including kube's.
pub fn install_provider() {
    // This fails only if a provider is installed already.
    let _ = CryptoProvider { key_provider: &SignOnlyKeys, ..provider() }.install_default();
}

/// A client that follows no redirect, which would take its credentials to a place that nobody configured. It trusts only
/// `authority`, if there is one. `None` if that holds no PEM certificate.
pub fn client_builder(authority: Option<&str>) -> Option<reqwest::ClientBuilder> {
    install_provider();
    let builder = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
    let Some(pem) = authority else { return Some(builder) };
    let certificates = reqwest::Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|all| !all.is_empty())?;
    Some(builder.tls_certs_only(certificates))
}

/// Whether both are PEM that can be read, and the first certificate is for another key.
pub fn is_key_mismatch(certificate: &[u8], key: &[u8]) -> bool {
    let compare = || {
        let certificate = CertificateDer::from_pem_slice(certificate).ok()?;
        let key = provider().key_provider.load_private_key(PrivateKeyDer::from_pem_slice(key).ok()?).ok()?;
        let public = key.public_key().filter(|public| !public.is_empty())?;
        Some(!certificate.windows(public.len()).any(|part| part == &*public))
    };
    compare().unwrap_or(false)
}

#[derive(Debug)]
struct SignOnlyKeys;

impl KeyProvider for SignOnlyKeys {
    fn load_private_key(&self, key: PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, rustls::Error> {
        Ok(Arc::new(SignOnly(provider().key_provider.load_private_key(key)?)))
    }
}

#[derive(Debug)]
struct SignOnly(Arc<dyn SigningKey>);

impl SigningKey for SignOnly {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        self.0.choose_scheme(offered)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.0.algorithm()
    }
}
