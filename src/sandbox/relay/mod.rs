//! A relay in front of an API server that breaks the network on demand.
//!
//! Start at [`Relay`], which has a method for each fault. [`connectivity`] decides whether a connection moves any
//! bytes, and [`forward`] passes each request on. A [`trap`] applies a fault to one chosen request, and a [`refusal`]
//! answers in the server's place.

mod balancer;
mod call;
mod connectivity;
mod forward;
mod idle_worker;
mod refusal;
mod trap;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::StatusCode;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rcgen::{CertifiedKey, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

pub use self::balancer::Balancer;
pub use self::call::ApiCall;
use self::connectivity::{Connectivity, ConnectivityMode};
use self::forward::Forwarder;
pub use self::refusal::RefusalGuard;
pub use self::trap::{RelayFault, Trap};
use super::Error;
use super::endpoint::{self, ANY_PORT, Endpoint};

/// The pause after a failed accept. Accepting fails when descriptors run out, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

const HTTP2: &[u8] = b"h2";

/// The fewest streams on one connection that servers allow.
const MAX_STREAMS: u32 = 100;

/// A second address for a cluster. Dropping it closes the port and every connection.
///
/// It terminates TLS with its own certificate and has no credentials: callers bring theirs.
pub struct Relay {
    endpoint: Endpoint,
    tls: Arc<Mutex<ServerConfig>>,
    connectivity: Connectivity,
    forwarder: Arc<Forwarder>,
    _server: AbortOnDropHandle<()>,
}

impl Relay {
    pub(super) async fn start(upstream: &Endpoint) -> Result<Self, Error> {
        Self::in_front_of(&upstream.cluster, upstream.client(None)?).await
    }

    /// A relay with no cluster behind it, but a light stand-in for a worker that runs nothing.
    pub async fn to_an_idle_worker(name: &str) -> Result<Self, Error> {
        Self::in_front_of(name, idle_worker::client(name)).await
    }

    async fn in_front_of(cluster: &str, upstream: kube::Client) -> Result<Self, Error> {
        let identity = endpoint::new_certificate()?;
        let tls = Arc::new(Mutex::new(tls_config(&identity).map_err(Error::making_keys)?));
        let listener = TcpListener::bind(ANY_PORT).await.map_err(Error::Listen)?;
        let endpoint = Endpoint {
            cluster: cluster.to_owned(),
            address: listener.local_addr().map_err(Error::Listen)?,
            certificate: identity.cert,
        };
        let connectivity = Connectivity::default();
        let forwarder = Arc::new(Forwarder::new(upstream));
        let server = tokio::spawn(accept(listener, tls.clone(), connectivity.clone(), Arc::clone(&forwarder)));
        Ok(Self { endpoint, tls, connectivity, forwarder, _server: AbortOnDropHandle::new(server) })
    }

    /// A self-contained kubeconfig that reaches the cluster through this relay.
    pub fn kubeconfig(&self, token: &str) -> String {
        self.endpoint.kubeconfig(token)
    }

    pub(crate) fn config(&self, token: &str) -> Result<kube::Config, Error> {
        self.endpoint.config(Some(token))
    }

    /// Also serves the cluster behind `other` under a path `prefix`, as Rancher serves many at one address.
    pub fn mount(&self, prefix: &str, other: &Self) -> Result<(), Error> {
        self.forwarder.mounts.lock().push((prefix.to_owned(), other.endpoint.client(None)?));
        Ok(())
    }

    /// Offers later connections no HTTP/2, like an old proxy.
    pub fn speak_only_http1(&self) {
        self.tls.lock().alpn_protocols.clear();
    }

    /// How many connections are open.
    pub fn connections(&self) -> usize {
        self.connectivity.connections()
    }

    /// Closes the open connections, and every new one at once.
    pub fn cut(&self) {
        self.connectivity.set(ConnectivityMode::Cut);
    }

    /// Keeps accepting connections, but moves nothing on any, not even a TLS handshake.
    pub fn silence(&self) {
        self.connectivity.set(ConnectivityMode::Silent);
    }

    /// Stalls the connections that are open now for good, like a firewall that has forgotten them. New ones work.
    pub fn silence_connections(&self) {
        self.connectivity.silence_connections();
    }

    /// Answers each request that `matches` with 403.
    pub fn forbid(&self, matches: impl Fn(&ApiCall) -> bool + Send + Sync + 'static) -> RefusalGuard {
        self.forwarder.refusals.add(StatusCode::FORBIDDEN, None, Box::new(matches))
    }

    /// Answers the first request that `matches` with 429, and asks for a pause of this many seconds.
    pub fn throttle(&self, seconds: u32, matches: impl Fn(&ApiCall) -> bool + Send + Sync + 'static) -> RefusalGuard {
        let is_spent = AtomicBool::new(false);
        let is_first = move |call: &ApiCall| matches(call) && !is_spent.swap(true, Ordering::Relaxed);
        self.forwarder.refusals.add(StatusCode::TOO_MANY_REQUESTS, Some(seconds), Box::new(is_first))
    }

    /// Leaves the watches that are open now open for good, delivering nothing, not even their end.
    pub fn silence_watches(&self) {
        self.forwarder.silence_watches();
    }

    /// Answers each later watch with its headers and then ends it, as a proxy that cannot stream does.
    pub fn break_watches(&self) {
        self.forwarder.breaks_watches.store(true, Ordering::Relaxed);
    }

    /// Delays each later request for this long before passing it on.
    pub fn delay(&self, by: Duration) {
        self.forwarder.delay(by);
    }

    /// Ends a cut, a silence, a delay and the breaking of watches. Silenced watches stay silent, and traps stay armed.
    pub fn restore(&self) {
        self.forwarder.delay(Duration::ZERO);
        self.forwarder.breaks_watches.store(false, Ordering::Relaxed);
        self.connectivity.set(ConnectivityMode::Open);
    }

    /// Applies `fault` to the first request that `matches`, and to no other.
    pub fn trap(&self, fault: RelayFault, matches: impl Fn(&ApiCall) -> bool + Send + Sync + 'static) -> Trap {
        self.forwarder.traps.arm(fault, Box::new(matches))
    }

    /// The requests received so far, oldest first, up to the latest 10,000 or 32 MiB of bodies.
    pub fn calls(&self) -> Vec<ApiCall> {
        self.forwarder.calls.lock().calls()
    }

    /// Returns what [`Self::calls`] does, and clears the list.
    pub fn take_calls(&self) -> Vec<ApiCall> {
        std::mem::take(&mut *self.forwarder.calls.lock()).calls()
    }
}

fn tls_config(identity: &CertifiedKey<KeyPair>) -> Result<ServerConfig, rustls::Error> {
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let mut config = ServerConfig::builder_with_provider(crate::runtime::tls::provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key.into())?;
    config.alpn_protocols = vec![HTTP2.to_vec(), b"http/1.1".to_vec()];
    Ok(config)
}

async fn accept(
    listener: TcpListener,
    tls: Arc<Mutex<ServerConfig>>,
    connectivity: Connectivity,
    forwarder: Arc<Forwarder>,
) {
    // Owned here, so that aborting this task closes them all.
    let mut connections = JoinSet::new();
    loop {
        match listener.accept().await {
            Ok((socket, _)) => {
                let tls = Arc::new(tls.lock().clone()).into();
                connections.spawn(connectivity.drive(serve(socket, tls, Arc::clone(&forwarder))));
            }
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
        while connections.try_join_next().is_some() {}
    }
}

/// Serves one connection. The relay breaks connections on purpose, so their errors go unreported.
async fn serve(socket: TcpStream, tls: TlsAcceptor, forwarder: Arc<Forwarder>) {
    let _ = socket.set_nodelay(true);
    let Ok(stream) = tls.accept(socket).await else { return };
    let service = service_fn(|request| {
        let forwarder = forwarder.clone();
        async move { forwarder.answer(request).await.map_err(io::Error::other) }
    });
    let _ = if stream.get_ref().1.alpn_protocol() == Some(HTTP2) {
        let mut server = http2::Builder::new(TokioExecutor::new());
        server.max_concurrent_streams(MAX_STREAMS).serve_connection(TokioIo::new(stream), service).await
    } else {
        http1::Builder::new().serve_connection(TokioIo::new(stream), service).await
    };
}
