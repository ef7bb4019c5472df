//! A stand-in for a Service: an address that is known before the servers behind it start, and outlasts them.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::connectivity::{Connectivity, ConnectivityMode};
use crate::sandbox::Error;
use crate::sandbox::endpoint::ANY_PORT;

type Servers = Arc<Mutex<VecDeque<String>>>;

/// Passes each connection to the next of its servers. It closes the connection if there is none.
pub struct Balancer {
    pub address: SocketAddr,
    servers: Servers,
    connectivity: Connectivity,
    _task: AbortOnDropHandle<()>,
}

impl Balancer {
    pub async fn bind() -> Result<Self, Error> {
        let listener = TcpListener::bind(ANY_PORT).await.map_err(Error::Listen)?;
        let address = listener.local_addr().map_err(Error::Listen)?;
        let (servers, connectivity) = (Servers::default(), Connectivity::default());
        let (in_turn, switch) = (servers.clone(), connectivity.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(switch.drive(pass_on(client, in_turn.clone())));
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(Self { address, servers, connectivity, _task: AbortOnDropHandle::new(task) })
    }

    /// The address as a URL, for plain HTTP.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Replaces the servers. Open connections stay.
    pub fn forward_to(&self, servers: impl IntoIterator<Item = String>) {
        *self.servers.lock() = servers.into_iter().collect();
    }

    /// Adds a server, which stays until it refuses a connection.
    pub fn add(&self, server: String) {
        self.servers.lock().push_back(server);
    }

    pub fn close_connections(&self) {
        self.connectivity.set(ConnectivityMode::Cut);
        self.connectivity.set(ConnectivityMode::Open);
    }

    /// Stalls the connections that are open now for good, like a firewall that has forgotten them. New ones work.
    pub fn silence_connections(&self) {
        self.connectivity.silence_connections();
    }
}

async fn pass_on(mut client: TcpStream, servers: Servers) {
    while let Some(address) = take_turn(&servers) {
        let Ok(mut server) = TcpStream::connect(&address).await else {
            servers.lock().retain(|other| *other != address);
            continue;
        };
        let _ = (client.set_nodelay(true), server.set_nodelay(true));
        return drop(tokio::io::copy_bidirectional(&mut client, &mut server).await);
    }
}

fn take_turn(servers: &Servers) -> Option<String> {
    let mut servers = servers.lock();
    let next = servers.pop_front()?;
    servers.push_back(next.clone());
    Some(next)
}
