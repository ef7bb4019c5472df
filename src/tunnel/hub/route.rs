//! Sending requests into one tunnel, whichever replica has it.

use std::sync::Arc;

use http::{Request, Response, Uri};
use kube::client::{ClientBuilder, DynBody};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_http::decompression::DecompressionLayer;

use super::tunnels::{NOT_CONNECTED, Tunnels};
use crate::runtime::client::{HttpStack, cause};
use crate::tunnel::multiplex::{Body, Sender, boxed};
use crate::tunnel::record::TunnelAddress;

/// Each route has its own connection to a relay, so that one worker never slows another there.
pub struct TunnelRoute {
    tunnels: Tunnels,
    address: TunnelAddress,
    relayed: Mutex<Option<(Sender, AbortOnDropHandle<hyper::Result<()>>)>>,
}

impl TunnelRoute {
    pub fn new(tunnels: Tunnels, address: TunnelAddress) -> Self {
        Self { tunnels, address, relayed: Mutex::default() }
    }

    /// What a worker's client has in place of a connection, TLS and a login.
    pub fn stack(self: Arc<Self>) -> HttpStack {
        let send = move |request: Request<kube::client::Body>| {
            let route = self.clone();
            async move { route.send(request.map(boxed)).await.map_err(BoxError::from) }
        };
        let service = ServiceBuilder::new().layer(DecompressionLayer::new()).service_fn(send);
        let service = service.map_response(|reply: Response<_>| reply.map(|body| Box::new(body) as Box<DynBody>));
        ClientBuilder::new(service.boxed(), "default")
    }

    pub(super) async fn send(&self, mut request: Request<Body>) -> Result<Response<Body>, String> {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let uri = Uri::builder().scheme("http").authority(self.address.id.as_str()).path_and_query(path).build();
        *request.uri_mut() = uri.map_err(|_| NOT_CONNECTED)?;
        if self.tunnels.has(&self.address.id) {
            return self.tunnels.clone().send(request).await;
        }
        let relay = self.address.relay;
        let gone = |error: BoxError| {
            format!(
                "{NOT_CONNECTED}. The replica at {relay}, which had its tunnel, does not answer: {}",
                cause(&*error)
            )
        };
        self.connect_to_relay().await.map_err(gone)?.send(request).await
    }

    /// Holds the lock while it dials, so that the route's requests share one connection.
    async fn connect_to_relay(&self) -> Result<Sender, BoxError> {
        let mut relayed = self.relayed.lock().await;
        if let Some((sender, _)) = relayed.as_ref().filter(|(sender, _)| !sender.is_closed()) {
            return Ok(sender.clone());
        }
        let key = self.tunnels.relay_key().await.ok_or("the hub has no key for its relays")?;
        let socket = TcpStream::connect(self.address.relay).await?;
        socket.set_nodelay(true)?;
        let (sender, connection) = Sender::open(key.connect(socket).await?).await?;
        *relayed = Some((sender.clone(), AbortOnDropHandle::new(tokio::spawn(connection))));
        Ok(sender)
    }
}
