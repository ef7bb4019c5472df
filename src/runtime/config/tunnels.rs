//! The settings for workers that dial home.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;

use super::origin::parse_origin;
use super::values::Listen;

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Tunnels {
    pub url: Option<TunnelUrl>,
    pub ca: Option<Certificates>,
    pub agent_image: Option<String>,
    pub listen: Listen,
    pub tls_folder: Option<PathBuf>,
    pub relay_listen: Listen,
    pub pod_ip: IpAddr,
}

impl Default for Tunnels {
    fn default() -> Self {
        Self {
            url: None,
            ca: None,
            agent_image: None,
            listen: Listen((Ipv4Addr::UNSPECIFIED, 8443).into()),
            tls_folder: None,
            relay_listen: Listen((Ipv4Addr::UNSPECIFIED, 8444).into()),
            pod_ip: Ipv4Addr::LOCALHOST.into(),
        }
    }
}

/// `https://`, a host and any port, with no `/` at the end.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub struct TunnelUrl(pub String);

impl TryFrom<String> for TunnelUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        parse_origin(&text, "the URL that agents dial", &["https"], "https://agents.example.com").map(Self)
    }
}

/// PEM certificates and nothing else, since every invitation has a copy.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(try_from = "String")]
pub struct Certificates(pub String);

impl TryFrom<String> for Certificates {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let found = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>();
        if text.contains("PRIVATE KEY") {
            Err("`ca` has a private key, which every agent would get: leave only the certificates")
        } else if found.is_ok_and(|all| !all.is_empty()) {
            Ok(Self(text))
        } else {
            Err("`ca` is not a PEM certificate: write `ca: |`, and under it the lines from -----BEGIN CERTIFICATE-----")
        }
    }
}
