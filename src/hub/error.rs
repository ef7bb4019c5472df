//! Why the hub cannot start, or must stop.

use std::net::SocketAddr;

use super::preflight;
use crate::runtime::client::ApiError;
use crate::runtime::hub_id;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot find the management cluster: {0}; pass --kubeconfig, or run in a pod")]
    Kubeconfig(String),
    #[error("cannot make a client for the management cluster: {0}")]
    Client(ApiError),
    #[error("cannot listen on {0}: {1}; choose another address with --listen")]
    Listen(SocketAddr, std::io::Error),
    #[error(transparent)]
    Tunnels(#[from] crate::tunnel::StartError),
    #[error("cannot set up metrics: {0}")]
    Metrics(#[from] prometheus::Error),
    #[error(transparent)]
    Preflight(#[from] preflight::Error),
    #[error(transparent)]
    Identity(#[from] hub_id::Error),
    #[error("stopping, because the Lease could not be renewed and another replica may lead")]
    LeaseLost,
    #[error("stopping, because a restore is changing the hub's objects; the next start waits for it")]
    Restored,
    #[error("stopping, because the watch of {0} has ended, and what it keeps would go stale; this is a bug")]
    WatchEnded(String),
    #[error("a controller stopped unexpectedly: {0}")]
    Controller(#[from] tokio::task::JoinError),
}
