//! A token or a client certificate, and when it expires.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::decode::nonempty;
use super::error::Error;
use crate::runtime::tls;

/// This has no `Debug`, so that it cannot be logged.
#[derive(Clone, PartialEq)]
pub struct Login {
    pub(super) token: Option<String>,
    /// PEM, as is the key.
    pub(super) certificate: Option<Vec<u8>>,
    pub(super) key: Option<Vec<u8>>,
}

impl Login {
    pub fn new(token: Option<String>, certificate: Option<Vec<u8>>, key: Option<Vec<u8>>) -> Result<Self, Error> {
        let token = nonempty(token);
        if token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::Invalid { field: "token", expected: "one line of ASCII, without spaces" });
        }
        if token.as_deref() == Some("REDACTED") {
            return Err(Error::Invalid { field: "token", expected: "the token, as `kubectl config view --raw` gives" });
        }
        if certificate.is_some() != key.is_some() {
            return Err(Error::Invalid { field: "client-key-data", expected: "given together with its certificate" });
        }
        if certificate
            .as_ref()
            .zip(key.as_ref())
            .is_some_and(|(certificate, key)| tls::is_key_mismatch(certificate, key))
        {
            return Err(Error::Invalid { field: "client-key-data", expected: "the key of its certificate" });
        }
        Ok(Self { token, certificate, key })
    }

    pub fn take_token(&mut self) -> Option<String> {
        self.token.take()
    }

    /// The earlier of the token's expiry and the certificate's, of those that have one.
    pub fn expiry(&self) -> Option<Timestamp> {
        let token = self.token.as_deref().and_then(token_expiry);
        token.into_iter().chain(self.certificate.as_deref().and_then(certificate_expiry)).min()
    }
}

/// A login, and when it must be replaced.
#[derive(Clone)]
pub struct ExpiringLogin {
    pub login: Login,
    /// `None` if it is used until the worker rejects it.
    pub expires_at: Option<Timestamp>,
}

impl ExpiringLogin {
    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|expires_at| expires_at <= now)
    }
}

fn token_expiry(token: &str) -> Option<Timestamp> {
    let [_, claims, _] = token.split('.').collect::<Vec<_>>()[..] else { return None };
    let claims = URL_SAFE_NO_PAD.decode(claims.trim_end_matches('=')).ok()?;
    let claims: serde_json::Value = serde_json::from_slice(&claims).ok()?;
    Timestamp::from_second(claims.get("exp")?.as_f64()? as i64).ok()
}

/// The `notAfter` of the first certificate, of any X.509 version.
fn certificate_expiry(pem: &[u8]) -> Option<Timestamp> {
    let der = CertificateDer::from_pem_slice(pem).ok()?;
    let (_, certificate) = x509_parser::parse_x509_certificate(&der).ok()?;
    Timestamp::from_second(certificate.validity().not_after.timestamp()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn jwt(claims: &str) -> Option<String> {
        Some(format!("e30.{}.c2ln", URL_SAFE_NO_PAD.encode(claims)))
    }

    #[test]
    fn only_a_jwt_with_an_end_expires() {
        let cases = [
            (jwt(r#"{"exp": 1900000000}"#), Some(1_900_000_000)),
            (jwt(r#"{"exp": 1.9e9}"#), Some(1_900_000_000)),
            (jwt(r#"{"exp": 1e99}"#), None),
            (jwt(r#"{"sub": "legacy"}"#), None),
            (Some("kubeconfig-u-abc:opaque".to_owned()), None),
        ];
        for (token, expected) in cases {
            assert_eq!(Login::new(token, None, None).unwrap().expiry().map(Timestamp::as_second), expected);
        }
    }

    #[cfg(feature = "sandbox")]
    #[test]
    fn a_certificate_expires_at_its_not_after_unless_the_token_does_sooner() {
        for (year, expected) in
            [(1999, "1999-03-04T00:00:00Z"), (2049, "2049-03-04T00:00:00Z"), (2060, "2055-01-01T00:00:00Z")]
        {
            let mut params = rcgen::CertificateParams::default();
            params.not_after = rcgen::date_time_ymd(year, 3, 4);
            let pem = params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().pem();
            let login = Login::new(jwt(r#"{"exp": 2682374400}"#), Some(pem.into()), Some(Vec::new())).unwrap();
            assert_eq!(login.expiry().unwrap().to_string(), expected);
        }
    }
}
