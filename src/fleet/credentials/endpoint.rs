//! A worker's API server: its URL, the proxy on the way, and the certificates to trust.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use http::Uri;
use pem::{EncodeConfig, LineEnding, Pem};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use serde_json::{Value, json};

use super::decode::{decode_pem_field, nonempty};
use super::error::Error;
use super::kubeconfig::{Cluster, Extension};
use crate::api::names::Digest;
use crate::runtime::config::Server;

#[derive(PartialEq)]
pub struct Endpoint {
    pub server: Uri,
    proxy: Option<Uri>,
    authorities: Option<Vec<Vec<u8>>>,
    tls_server_name: Option<String>,
    skip_tls_verify: bool,
    /// The cluster's settings for an exec plugin.
    exec_extension: Option<Value>,
}

impl Endpoint {
    pub fn new(cluster: Cluster) -> Result<Self, Error> {
        let tls_server_name = nonempty(cluster.tls_server_name);
        if tls_server_name.as_deref().is_some_and(|name| ServerName::try_from(name).is_err()) {
            return Err(Error::Invalid { field: "tls-server-name", expected: "a host name, without a scheme or port" });
        }
        Ok(Self {
            server: parse_server(&cluster.server)?,
            proxy: nonempty(cluster.proxy_url).map(|url| parse_proxy(&url)).transpose()?,
            authorities: parse_authorities(cluster.certificate_authority_data)?,
            tls_server_name,
            skip_tls_verify: cluster.insecure_skip_tls_verify == Some(true),
            exec_extension: find_exec_extension(cluster.extensions)?,
        })
    }

    /// Everything that decides who receives a token. `None` if anybody on the path could.
    pub fn verified_server(&self) -> Option<Server> {
        let (authorities, name) = (self.authorities.as_deref(), self.tls_server_name.as_deref());
        (!self.skip_tls_verify).then(|| Server::new(&self.server, authorities, self.proxy.as_ref(), name))
    }

    /// The config takes nothing from the hub's environment.
    pub fn to_config(&self) -> kube::Config {
        let mut config = kube::Config::new(self.server.clone());
        config.proxy_url.clone_from(&self.proxy);
        config.root_cert.clone_from(&self.authorities);
        config.tls_server_name.clone_from(&self.tls_server_name);
        config.accept_invalid_certs = self.skip_tls_verify;
        config
    }

    /// A digest that is the same for every spelling of one server behind one proxy, whatever the proxy's login.
    pub fn address(&self) -> String {
        let endpoint = |uri: &Uri| format!("{}:{}", uri.host().unwrap_or_default().trim_end_matches('.'), port(uri));
        let [server, proxy] =
            [Some(&self.server), self.proxy.as_ref()].map(|uri| uri.map(endpoint).unwrap_or_default());
        let path = self.server.path().trim_end_matches('/');
        Digest::of(&[&server.to_ascii_lowercase(), path, &proxy.to_ascii_lowercase()]).chars().take(32).collect()
    }

    /// A digest of the trusted certificates and the TLS server name. It tells apart two clusters that have had one
    /// address, or that a gateway serves under different names.
    pub fn authority_digest(&self) -> String {
        let trusted: String = self.authorities.iter().flatten().map(|der| BASE64.encode(der)).collect();
        Digest::of(&[&trusted, self.tls_server_name.as_deref().unwrap_or_default()]).chars().take(32).collect()
    }

    /// The `spec.cluster` of an `ExecCredential`, for a plugin with `provideClusterInfo`.
    pub fn cluster_info(&self) -> Value {
        let format = EncodeConfig::new().set_line_ending(LineEnding::LF);
        let to_pem = |der: &Vec<u8>| pem::encode_config(&Pem::new("CERTIFICATE", der.clone()), format);
        let authorities =
            self.authorities.as_ref().map(|all| BASE64.encode(all.iter().map(to_pem).collect::<String>()));
        let mut info = json!({
            "server": self.server.to_string().trim_end_matches('/'),
            "tls-server-name": self.tls_server_name,
            "insecure-skip-tls-verify": self.skip_tls_verify,
            "certificate-authority-data": authorities,
            "proxy-url": self.proxy.as_ref().map(Uri::to_string),
        });
        if let Some((info, extension)) = info.as_object_mut().zip(self.exec_extension.clone()) {
            info.insert("config".to_owned(), extension);
        }
        info
    }
}

/// A plugin gets the extension in a variable, and Linux limits those to 128 KiB.
const MAX_EXTENSION: usize = 32 << 10;

fn find_exec_extension(extensions: Option<Vec<Extension>>) -> Result<Option<Value>, Error> {
    let field = "client.authentication.k8s.io/exec";
    match extensions.into_iter().flatten().find(|it| it.name == field).map(|it| it.extension) {
        Some(found) if found.to_string().len() > MAX_EXTENSION => {
            Err(Error::Invalid { field, expected: "32 KiB at most" })
        }
        found => Ok(found),
    }
}

fn port(uri: &Uri) -> u16 {
    uri.port_u16().unwrap_or(match uri.scheme_str() {
        Some("https") => 443,
        Some("http") => 80,
        _ => 1080,
    })
}

/// A port that is no number would otherwise be taken for none.
fn has_host_and_port(uri: &Uri) -> bool {
    let place = uri.authority().and_then(|authority| authority.as_str().rsplit('@').next());
    uri.host().is_some_and(|host| !host.is_empty() && (place == Some(host) || uri.port().is_some()))
}

fn parse_server(url: &str) -> Result<Uri, Error> {
    let is_usable = |uri: &Uri| {
        uri.scheme_str() == Some("https")
            && uri.query().is_none()
            && has_host_and_port(uri)
            && uri.authority().is_some_and(|host| !host.as_str().contains('@'))
    };
    let invalid = Error::Invalid {
        field: "server",
        expected: "a URL such as https://example.com:6443, without a login or query",
    };
    url.trim().parse().ok().filter(|uri| url.len() <= MAX_URL && is_usable(uri)).ok_or(invalid)
}

/// kube panics if a server's URL and a request's path are together too long for a URL.
const MAX_URL: usize = 2048;

fn parse_proxy(url: &str) -> Result<Uri, Error> {
    // A path or a second `@` is a password that was not encoded, part of which would pass for the host.
    let is_usable = |uri: &Uri| {
        matches!(uri.scheme_str(), Some("http" | "https" | "socks5" | "socks5h"))
            && has_host_and_port(uri)
            && url.matches('@').count() == uri.authority().map_or(0, |host| usize::from(host.as_str().contains('@')))
    };
    let with_port = |uri: Uri| match uri.port() {
        Some(_) => Some(uri),
        None => format!("{}://{}:{}", uri.scheme()?, uri.authority()?, port(&uri)).parse().ok(),
    };
    let invalid =
        Error::Invalid { field: "proxy-url", expected: "an http, https or socks5 URL, with any login percent-encoded" };
    url.parse().ok().filter(is_usable).and_then(with_port).ok_or(invalid)
}

fn parse_authorities(data: Option<String>) -> Result<Option<Vec<Vec<u8>>>, Error> {
    let field = "certificate-authority-data";
    let Some(pem) = decode_pem_field(field, data)? else { return Ok(None) };
    let certificates = CertificateDer::pem_slice_iter(&pem).map(|certificate| certificate.map(|der| der.to_vec()));
    let certificates = certificates.collect::<Result<Vec<_>, _>>().ok().filter(|found| !found.is_empty());
    certificates.map(Some).ok_or(Error::Invalid { field, expected: "the base64 of PEM certificates" })
}
