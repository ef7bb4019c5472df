//! Mutual TLS between replicas. They share one key, and each trusts only that key's certificate.

use std::sync::Arc;

use rcgen::{CertificateParams, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};
use tower::BoxError;

use super::certificate;
use crate::runtime::tls;

const NAME: &str = "yardmaster-relay";

#[derive(Clone)]
pub struct RelayKey {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

impl RelayKey {
    /// A certificate that does not expire, and its key, as PEM.
    pub fn generate() -> Result<[String; 2], rcgen::Error> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        Ok([CertificateParams::new([NAME.to_owned()])?.self_signed(&key)?.pem(), key.serialize_pem()])
    }

    pub fn from_pem(certificate: &str, key: &str) -> Result<Self, BoxError> {
        let (own, mut trusted) = (CertificateDer::from_pem_slice(certificate.as_bytes())?, RootCertStore::empty());
        trusted.add(own.clone())?;
        let (provider, trusted) = (Arc::new(tls::provider()), Arc::new(trusted));
        let verifier = WebPkiClientVerifier::builder_with_provider(trusted.clone(), provider.clone()).build()?;
        let server = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&[&TLS13])?;
        let client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(trusted)
            .with_client_auth_cert(vec![own], PrivateKeyDer::from_pem_slice(key.as_bytes())?)?;
        let server = server.with_client_cert_verifier(verifier);
        let acceptor = certificate::acceptor(server, certificate.as_bytes(), key.as_bytes())?;
        Ok(Self { acceptor, connector: Arc::new(client).into() })
    }

    pub async fn accept(&self, socket: TcpStream) -> std::io::Result<server::TlsStream<TcpStream>> {
        self.acceptor.accept(socket).await
    }

    pub async fn connect(&self, socket: TcpStream) -> Result<client::TlsStream<TcpStream>, BoxError> {
        Ok(self.connector.connect(ServerName::try_from(NAME)?, socket).await?)
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    fn new_key() -> RelayKey {
        let [certificate, key] = RelayKey::generate().unwrap();
        RelayKey::from_pem(&certificate, &key).unwrap()
    }

    async fn accepts(server: &RelayKey, client: &RelayKey) -> bool {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        tokio::join!(server.accept(listener.accept().await.unwrap().0), client.connect(socket)).0.is_ok()
    }

    #[tokio::test]
    async fn a_relay_accepts_only_a_client_that_has_its_key() {
        let [certificate, key] = RelayKey::generate().unwrap();
        let own = RelayKey::from_pem(&certificate, &key).unwrap();
        let mut trusted = RootCertStore::empty();
        trusted.add(CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()).unwrap();
        let builder = ClientConfig::builder_with_provider(tls::provider().into()).with_protocol_versions(&[&TLS13]);
        let anonymous = Arc::new(builder.unwrap().with_root_certificates(trusted).with_no_client_auth());

        assert!(accepts(&own, &own).await);
        assert!(!accepts(&own, &new_key()).await);
        assert!(!accepts(&own, &RelayKey { connector: anonymous.into(), ..own.clone() }).await);
    }
}
