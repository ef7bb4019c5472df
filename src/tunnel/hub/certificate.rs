//! The certificate that the hub shows to agents, if no ingress ends TLS for it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WantsServerCert;
use rustls::{ConfigBuilder, ServerConfig};
use tokio_rustls::TlsAcceptor;
use tower::BoxError;
use tracing::warn;

use crate::runtime::tls;

/// A renewed certificate is in use this soon after its files change.
const MAX_AGE: Duration = Duration::from_secs(1);

pub struct ServingCertificate {
    folder: PathBuf,
    current: Mutex<(Instant, TlsAcceptor)>,
}

impl ServingCertificate {
    pub fn read(folder: PathBuf) -> Result<Self, String> {
        Ok(Self { current: Mutex::new((Instant::now(), read_acceptor(&folder)?)), folder })
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        let (read_at, acceptor) = &mut *self.current.lock();
        if read_at.elapsed() > MAX_AGE {
            *read_at = Instant::now();
            match read_acceptor(&self.folder) {
                Ok(renewed) => *acceptor = renewed,
                Err(why) => warn!("cannot use tunnels.tlsFolder: {why}; keeping the last certificate"),
            }
        }
        acceptor.clone()
    }
}

fn read_acceptor(folder: &Path) -> Result<TlsAcceptor, String> {
    let read =
        |name| std::fs::read(folder.join(name)).map_err(|error| format!("{}: {error}", folder.join(name).display()));
    let (certificate, key) = (read("tls.crt")?, read("tls.key")?);
    let config = || {
        let builder =
            ServerConfig::builder_with_provider(tls::provider().into()).with_safe_default_protocol_versions()?;
        acceptor(builder.with_no_client_auth(), &certificate, &key)
    };
    // The library's own message may quote a line of the key.
    config().map_err(|_| "tls.crt and tls.key must be PEM: a certificate chain, and its unencrypted key".to_owned())
}

pub fn acceptor(
    builder: ConfigBuilder<ServerConfig, WantsServerCert>,
    chain: &[u8],
    key: &[u8],
) -> Result<TlsAcceptor, BoxError> {
    let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>()?;
    Ok(Arc::new(builder.with_single_cert(chain, PrivateKeyDer::from_pem_slice(key)?)?).into())
}
