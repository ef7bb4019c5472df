//! The connection to a worker that the hub dials: any proxy, TLS, and HTTP/2 if the worker offers it.
//!
//! kube's own stack speaks only HTTP/1.1, which takes a connection for each watch and each request under way. It also
//! leaves out a SOCKS5 proxy's login.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::{HeaderValue, Uri};
use http_body_util::BodyExt;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{ClientBuilder, ConfigExt, DynBody};
use percent_encoding::percent_decode_str;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt};
use tower_http::decompression::DecompressionLayer;

use crate::runtime::client::HttpStack;

/// How long a ping may go unanswered. A shorter time would close connections that are only slow, and fail their
/// requests.
const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// The most that one reply can have on its way. At 100 ms for a round trip it allows each reply 2.5 MiB a second.
const STREAM_WINDOW: u32 = 256 * 1024;

/// More than all of a connection's streams can fill, so that replies which nobody reads stall no other.
const CONNECTION_WINDOW: u32 = 100 * STREAM_WINDOW;

/// The pause between pings that finds a dead connection within `probe_interval`. `None` if that is too short for pings.
pub fn ping_interval(probe_interval: Duration) -> Option<Duration> {
    probe_interval.checked_sub(PING_TIMEOUT).filter(|interval| *interval >= PING_TIMEOUT)
}

/// The stack sends no request twice.
pub fn new(config: &kube::Config, ping_interval: Option<Duration>) -> kube::Result<HttpStack> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    let Some(proxy) = &config.proxy_url else { return over(tcp, config, ping_interval) };
    match (proxy.scheme_str(), login_of(proxy)) {
        (Some("socks5" | "socks5h"), None) => over(SocksV5::new(proxy.clone(), tcp), config, ping_interval),
        (Some("socks5" | "socks5h"), Some([user, password])) => {
            over(SocksV5::new(proxy.clone(), tcp).with_auth(user, password), config, ping_interval)
        }
        (Some("http"), _) => over(http_proxy(proxy, tcp), config, ping_interval),
        (Some("https"), _) => {
            over(http_proxy(proxy, config.rustls_https_connector_with_connector(tcp)?), config, ping_interval)
        }
        _ => Err(kube::Error::ProxyProtocolUnsupported { proxy_url: Box::new(proxy.clone()) }),
    }
}

/// The user and the password.
fn login_of(proxy: &Uri) -> Option<[String; 2]> {
    let (login, _) = proxy.authority()?.as_str().split_once('@')?;
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    Some([user, password].map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned()))
}

fn http_proxy<C>(proxy: &Uri, connector: C) -> Tunnel<C> {
    let header =
        |login: [String; 2]| HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(login.join(":"))));
    match login_of(proxy).and_then(|login| header(login).ok()) {
        Some(header) => Tunnel::new(proxy.clone(), connector).with_auth(header),
        None => Tunnel::new(proxy.clone(), connector),
    }
}

fn over<C>(connector: C, config: &kube::Config, ping_interval: Option<Duration>) -> kube::Result<HttpStack>
where
    C: Service<Uri, Error: Into<BoxError>, Future: Send + 'static> + Clone + Send + Sync + 'static,
    C::Response: Connection + hyper::rt::Read + hyper::rt::Write + Send + Unpin + 'static,
{
    let mut tls = HttpsConnectorBuilder::new().with_tls_config(config.rustls_client_config()?).https_only();
    if let Some(name) = config.tls_server_name.clone() {
        let name = name.try_into().map_err(|error| kube::Error::Service(Box::new(error)))?;
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let http = hyper_util::client::legacy::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .http2_keep_alive_interval(ping_interval)
        .http2_keep_alive_timeout(PING_TIMEOUT)
        .http2_initial_stream_window_size(STREAM_WINDOW)
        .http2_initial_connection_window_size(CONNECTION_WINDOW)
        .build(tls.enable_all_versions().wrap_connector(connector));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(DecompressionLayer::new())
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http)
        .map_response(|reply: http::Response<_>| {
            reply.map(|body| Box::new(BodyExt::map_err(body, BoxError::from)) as Box<DynBody>)
        });
    Ok(ClientBuilder::new(service.boxed(), config.default_namespace.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pings_find_a_dead_connection_as_soon_as_a_probe_would_be_sent() {
        let seconds = |probe_interval| ping_interval(Duration::from_secs(probe_interval)).map(|it| it.as_secs());
        assert_eq!([1, 9, 10, 60].map(seconds), [None, None, Some(5), Some(55)]);
    }
}
