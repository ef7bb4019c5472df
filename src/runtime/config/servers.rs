//! The servers that may receive a token which the hub obtains as itself.
//!
//! Whoever registers a worker writes its kubeconfig. Its proxy, CA and TLS server name decide who receives the token
//! as much as its URL does, so an entry must match all four.

use std::fmt;

use http::Uri;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::api::names::hex;

/// Domains in which anybody can get a host, so that a wildcard would match strangers' clusters.
const SHARED_DOMAINS: [&str; 19] = [
    "amazonaws.com",
    "amazonaws.com.cn",
    "amazonaws.eu",
    "amazonwebservices.com.cn",
    "aws",
    "azk8s.cn",
    "azmk8s.io",
    "azure.com",
    "azure.us",
    "goog",
    "googleapis.com",
    "googleusercontent.com",
    "linodelke.net",
    "nip.io",
    "ondigitalocean.com",
    "openshiftapps.com",
    "ovh.net",
    "scw.cloud",
    "sslip.io",
];

/// As a `ca`, accepts whatever a kubeconfig trusts.
const ANY_CA: &str = "any";

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
pub struct Servers(Vec<Server>);

impl Servers {
    pub fn allow(&self, server: &Server) -> bool {
        self.0.iter().any(|entry| entry.matches(server))
    }
}

/// An entry of the list, or the server of a kubeconfig. It displays as the entry that allows it.
#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    host: String,
    port: u16,
    path: String,
    /// The SHA-256 of the trusted certificates, in hex. `None` stands for the public authorities.
    ca: Option<String>,
    /// Without any login.
    proxy: Option<String>,
    tls_server_name: Option<String>,
}

impl Server {
    /// `authorities` are in DER.
    pub fn new(url: &Uri, authorities: Option<&[Vec<u8>]>, proxy: Option<&Uri>, tls_server_name: Option<&str>) -> Self {
        let host = |url: &Uri| url.host().unwrap_or_default().to_ascii_lowercase();
        let without_login = |proxy: &Uri| {
            let (scheme, port) = (proxy.scheme_str().unwrap_or_default(), proxy.port_u16().unwrap_or_default());
            format!("{scheme}://{}:{port}", host(proxy))
        };
        let fingerprint = |all: &[Vec<u8>]| hex(ring::digest::digest(&ring::digest::SHA256, &all.concat()).as_ref());
        Self {
            host: host(url),
            port: url.port_u16().unwrap_or(443),
            path: url.path().trim_end_matches('/').to_owned(),
            ca: authorities.map(fingerprint),
            proxy: proxy.map(without_login),
            tls_server_name: tls_server_name.map(str::to_ascii_lowercase),
        }
    }

    fn matches(&self, server: &Self) -> bool {
        let is_host = match self.host.strip_prefix('*') {
            Some(domain) => server.host.strip_suffix(domain).is_some_and(is_label),
            None => self.host == server.host,
        };
        is_host
            && (self.port, &self.path) == (server.port, &server.path)
            && (self.ca == server.ca || self.ca.as_deref() == Some(ANY_CA))
            && (&self.proxy, &self.tls_server_name) == (&server.proxy, &server.tls_server_name)
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = if self.port == 443 { String::new() } else { format!(":{}", self.port) };
        let fields = [
            ("url", Some(format!("https://{}{port}{}", self.host, self.path))),
            ("ca", self.ca.clone()),
            ("proxy", self.proxy.clone()),
            ("tlsServerName", self.tls_server_name.clone()),
        ];
        // Each value is quoted, so that a URL cannot add fields to the line that someone pastes.
        let fields = fields.into_iter().filter_map(|(key, value)| Some(format!("{key}: {}", Value::from(value?))));
        write!(f, "{{{}}}", fields.collect::<Vec<_>>().join(", "))
    }
}

/// An entry as the file gives it, before validation.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Fields {
    url: String,
    ca: Option<String>,
    proxy: Option<String>,
    tls_server_name: Option<String>,
}

impl TryFrom<Fields> for Server {
    type Error = String;

    fn try_from(Fields { url, ca, proxy, tls_server_name }: Fields) -> Result<Self, String> {
        let url = parse_url(&url).filter(|url| url.scheme_str() == Some("https"));
        let url = url.ok_or("a server's url must be like https://example.com:6443, without a login or query")?;
        let parse_proxy = |proxy: String| {
            let proxy = parse_url(&proxy).filter(|url| url.scheme().is_some() && url.port().is_some());
            proxy.ok_or("a server's proxy must be like http://proxy.example.com:3128, with a port and no login")
        };
        let proxy = proxy.map(parse_proxy).transpose()?;
        let server = Self::new(&url, None, proxy.as_ref(), tls_server_name.as_deref());
        check_wildcard(&server)?;
        Ok(Self { ca: ca.as_deref().map(parse_ca).transpose()?, ..server })
    }
}

/// An entry is a map, or only its `url`.
impl<'de> Deserialize<'de> for Server {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(EntryVisitor)
    }
}

struct EntryVisitor;

impl<'de> Visitor<'de> for EntryVisitor {
    type Value = Server;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a URL, or a map with the keys url and ca")
    }

    fn visit_str<E: Error>(self, url: &str) -> Result<Server, E> {
        Fields { url: url.to_owned(), ..Fields::default() }.try_into().map_err(E::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Server, A::Error> {
        Fields::deserialize(MapAccessDeserializer::new(map))?.try_into().map_err(Error::custom)
    }
}

/// `None` for a URL with a login, a query, or a port that is no number.
fn parse_url(text: &str) -> Option<Uri> {
    let url: Uri = text.trim().parse().ok()?;
    let (host, authority) = (url.host()?, url.authority()?.as_str());
    let is_plain = authority == host || authority == format!("{host}:{}", url.port_u16()?);
    (is_plain && !host.is_empty() && url.query().is_none()).then_some(url)
}

/// Also accepts the capitals and colons in which openssl prints a fingerprint.
fn parse_ca(text: &str) -> Result<String, &'static str> {
    let digits = text.trim().to_ascii_lowercase().replace(':', "");
    let is_valid = digits == ANY_CA || digits.len() == 64 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_valid.then_some(digits).ok_or("a server's ca must be the SHA-256 fingerprint of its CA certificate, or `any`")
}

fn check_wildcard(Server { host, path, .. }: &Server) -> Result<(), String> {
    let domain = host.strip_prefix("*.");
    if domain.unwrap_or(host).contains('*') || path.contains('*') {
        return Err("a server's url may have `*` only as its first label, as in https://*.k8s.example.com".to_owned());
    }
    let Some(domain) = domain.map(|domain| domain.trim_end_matches('.')) else { return Ok(()) };
    let is_shared = SHARED_DOMAINS.iter().any(|shared| format!(".{domain}").ends_with(&format!(".{shared}")));
    let is_address = domain.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    if is_shared || is_address || !domain.contains('.') {
        return Err(format!("{host} would match other people's servers too: list each of yours"));
    }
    Ok(())
}

fn is_label(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The SHA-256 of `abc`.
    const CA: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    fn list(entry: &str) -> Result<Servers, String> {
        serde_saphyr::from_str(&format!("- {entry}")).map_err(|error| error.to_string())
    }

    fn server(url: &str, ca: &str, proxy: &str, name: &str) -> Server {
        let (authorities, proxy) = ([ca.as_bytes().to_vec()], proxy.parse().ok());
        let (ca, name) = ((!ca.is_empty()).then_some(&authorities[..]), Some(name).filter(|name| !name.is_empty()));
        Server::new(&url.parse().unwrap(), ca, proxy.as_ref(), name)
    }

    #[test]
    fn an_entry_allows_a_server_only_if_everything_that_decides_the_receiver_is_the_same() {
        let pinned = format!("{{url: 'https://eu.example.com/c/1', ca: {}}}", CA.to_uppercase().replace('F', "F:"));
        let cases = [
            (server("https://EU.example.com:443/c/1/", "abc", "", ""), true),
            (server("https://eu.example.com/c/1", "other", "", ""), false),
            (server("https://eu.example.com/c/1", "", "", ""), false),
            (server("https://eu.example.com/c/1", "abc", "http://proxy:3128", ""), false),
            (server("https://eu.example.com/c/1", "abc", "", "us.example.com"), false),
            (server("https://eu.example.com/c/12", "abc", "", ""), false),
            (server("https://eu.example.com/c/1/../2", "abc", "", ""), false),
            (server("https://eu.example.com:444/c/1", "abc", "", ""), false),
            (server("https://eu.example.com.other.example/c/1", "abc", "", ""), false),
        ];
        for (server, expected) in cases {
            assert_eq!(list(&pinned).unwrap().allow(&server), expected, "{server}");
            assert!(!Servers::default().allow(&server));
        }
    }

    #[test]
    fn a_bare_url_trusts_only_the_public_authorities() {
        let with_ca = server("https://eu.example.com", "abc", "", "");
        assert!(list("https://eu.example.com").unwrap().allow(&server("https://eu.example.com", "", "", "")));
        assert!(!list("https://eu.example.com").unwrap().allow(&with_ca));
        assert!(list("{url: 'https://eu.example.com', ca: any}").unwrap().allow(&with_ca));
    }

    #[test]
    fn a_wildcard_stands_for_one_label() {
        let servers = list("https://*.example.com").unwrap();
        let hosts = ["eu-1.example.com", "a.b.example.com", "example.com", "anexample.com", "*.example.com"];
        let allowed = hosts.map(|host| servers.allow(&server(&format!("https://{host}"), "", "", "")));
        assert_eq!(allowed, [true, false, false, false, false]);
    }

    #[test]
    fn a_server_displays_as_the_entry_that_allows_it_and_hides_its_proxys_login() {
        let servers = [
            server("https://34.1.2.3", "abc", "", ""),
            server("https://[::1]:6443/a,ca:any'", "", "socks5://ann:s3cret@proxy:1080", "Eu"),
        ];
        for server in servers {
            assert_eq!(list(&server.to_string()).unwrap().0, std::slice::from_ref(&server));
            assert!(!server.to_string().contains("s3cret"));
        }
    }

    #[test]
    fn an_entry_that_is_wrong_or_matches_strangers_is_refused() {
        let cases = [
            ("https://*.gr7.eu-west-1.eks.amazonaws.com", "other people's"),
            ("https://*.hcp.westeurope.AZMK8S.io.", "other people's"),
            ("https://*.europe-west1.gke.goog", "other people's"),
            ("https://*.com", "other people's"),
            ("https://*.1.2.3", "other people's"),
            ("https://*", "first label"),
            ("https://prod-*.example.com", "first label"),
            ("https://example.com/*", "first label"),
            ("http://example.com", "must be like https"),
            ("example.com", "must be like https"),
            ("https://ann@example.com", "without a login"),
            ("https://example.com:port", "must be like https"),
            ("{url: 'https://example.com', ca: abc}", "fingerprint"),
            ("{url: 'https://example.com', proxy: 'http://proxy'}", "with a port"),
            ("{server: 'https://example.com'}", "unknown field"),
        ];
        for (entry, expected) in cases {
            let error = list(entry).unwrap_err();
            assert!(error.contains(expected), "{entry}: {error}");
        }
    }
}
