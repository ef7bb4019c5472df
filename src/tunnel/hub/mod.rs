//! The hub's end of the tunnels. Every replica runs all of it, whether it leads or not.
//!
//! Start at [`Listeners`]. [`accept`] takes connections, with a [`certificate`] or without, and [`calls`] answers the
//! agents by the rules in [`admission`]. [`records`] is the cache of the workers' Secrets. Open tunnels are kept in
//! [`Tunnels`], and the other replicas reach them through the [`relay`], with the [`relay_key`] in the [`settings`].
//! A worker's clients send their requests by a [`TunnelRoute`].

mod accept;
mod admission;
mod call_limit;
mod calls;
mod certificate;
mod records;
mod relay;
mod relay_key;
mod route;
mod settings;
mod tunnels;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpListener;

use self::calls::Calls;
use self::certificate::ServingCertificate;
use self::records::Records;
pub use self::route::TunnelRoute;
pub use self::tunnels::Tunnels;
use super::HubAddress;
use crate::runtime::config::{Config, Listen};
use crate::runtime::metrics::Metrics;
use crate::runtime::object_watch::Watcher;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot listen on {1}: {2}; choose another address for tunnels.{0}")]
    Listen(&'static str, SocketAddr, std::io::Error),
    #[error("cannot use tunnels.tlsFolder: {0}")]
    Certificate(String),
}

pub struct Listeners {
    agents: TcpListener,
    relay: TcpListener,
    certificate: Option<Arc<ServingCertificate>>,
    hub_address: HubAddress,
    pub agents_address: SocketAddr,
    /// As the other replicas reach it.
    relay_address: SocketAddr,
}

impl Listeners {
    /// `None` unless the config has an address for agents to dial.
    pub async fn bind(config: &Config) -> Result<Option<Self>, StartError> {
        let config = &config.tunnels;
        let Some(url) = &config.url else { return Ok(None) };
        let certificate = config.tls_folder.clone().map(ServingCertificate::read).transpose();
        let (agents, agents_address) = bind("listen", config.listen).await?;
        let (relay, bound) = bind("relayListen", config.relay_listen).await?;
        let authority = config.ca.clone().map(|pem| pem.0).unwrap_or_default();
        Ok(Some(Self {
            agents,
            relay,
            certificate: certificate.map_err(StartError::Certificate)?.map(Arc::new),
            hub_address: HubAddress { url: url.0.clone(), authority },
            agents_address,
            relay_address: if bound.ip().is_unspecified() { (config.pod_ip, bound.port()).into() } else { bound },
        }))
    }

    /// Dropping the future closes every tunnel.
    pub async fn serve(self, config: &Config, tunnels: Tunnels, watcher: Watcher, metrics: Arc<Metrics>) -> Infallible {
        let (namespace, image) = (&config.namespace.0, config.tunnels.agent_image.as_deref().unwrap_or_default());
        let records = Records::new(&watcher.client, namespace);
        let calls = Calls { records: records.clone(), tunnels: tunnels.clone(), relay: self.relay_address, metrics };
        let agents = async {
            // Until then a valid credential would be refused as unknown.
            records.until_listed().await;
            let serve = |socket, peer| calls.clone().serve(socket, peer, self.certificate.clone());
            accept::accept(self.agents, serve).await
        };
        tokio::select! {
            never = records.keep_current(&watcher) => never,
            never = settings::keep_published(&watcher, namespace, &self.hub_address, image, &tunnels) => never,
            never = accept::accept(self.relay, |socket, _| relay::authenticate(socket, tunnels.clone())) => never,
            never = agents => never,
        }
    }
}

async fn bind(key: &'static str, Listen(address): Listen) -> Result<(TcpListener, SocketAddr), StartError> {
    let bound = TcpListener::bind(address).await.and_then(|listener| Ok((listener.local_addr()?, listener)));
    bound.map(|(bound, listener)| (listener, bound)).map_err(|error| StartError::Listen(key, address, error))
}
