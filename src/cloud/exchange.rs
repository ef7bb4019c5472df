//! Running one of reqsign's providers of credentials, which know each cloud's requests and replies.
//!
//! A provider gets no variables, files or commands, so it cannot fall back to another source. Its own errors are
//! dropped, since they may quote a reply.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{Context, HttpSend, ProvideCredential};
use reqwest::{Request, Url};
use ring::{digest, hmac};

use super::error::{Error, Service};
use super::http::Http;

#[derive(Clone)]
pub struct Exchange {
    http: Arc<Http>,
    service: Service,
    url: Option<Url>,
    failure: Arc<Mutex<Option<Error>>>,
}

impl Exchange {
    pub fn new(http: &Arc<Http>, service: Service) -> Self {
        Self { http: http.clone(), service, url: None, failure: Arc::default() }
    }

    /// For a provider whose address cannot be set.
    pub fn sent_to(self, url: Url) -> Self {
        Self { url: Some(url), ..self }
    }

    pub fn context(&self) -> Context {
        Context::new().with_http_send(self.clone()).with_crypto(RingForSigning)
    }

    pub async fn run<P: ProvideCredential>(&self, provider: P) -> Result<P::Credential, Error> {
        let credential = provider.provide_credential(&self.context()).await.ok().flatten();
        credential.ok_or_else(|| self.failure.lock().take().unwrap_or(Error::Malformed(self.service)))
    }
}

impl HttpSend for Exchange {
    async fn http_send(&self, request: http::Request<Bytes>) -> reqsign_core::Result<http::Response<Bytes>> {
        let mut request = Request::try_from(request).map_err(|_| reqsign_core::Error::request_invalid("no URL"))?;
        if let Some(url) = &self.url {
            request.url_mut().clone_from(url);
        }
        let reply = self.http.send(self.service, request).await;
        *self.failure.lock() = reply.as_ref().err().cloned();
        reply.map(http::Response::new).map_err(|error| reqsign_core::Error::unexpected(error.to_string()))
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.service.name)
    }
}

pub fn timestamp(time: Option<reqsign_core::time::Timestamp>) -> Option<Timestamp> {
    Timestamp::new(time?.as_second(), time?.subsec_nanosecond()).ok()
}

/// What a request to STS is signed with. reqsign brings no cryptography of its own.
#[derive(Debug)]
struct RingForSigning;

impl CryptoProvider for RingForSigning {
    fn sha1(&self, input: &[u8]) -> reqsign_core::Result<[u8; 20]> {
        to_array(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> reqsign_core::Result<[u8; 32]> {
        to_array(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> reqsign_core::Result<[u8; 20]> {
        to_array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> reqsign_core::Result<[u8; 32]> {
        to_array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }
}

fn to_array<const N: usize>(digest: impl AsRef<[u8]>) -> reqsign_core::Result<[u8; N]> {
    digest.as_ref().try_into().map_err(|_| reqsign_core::Error::unexpected("a digest has another length"))
}
