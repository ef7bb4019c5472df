//! An address on loopback that is known before the servers behind it start, and outlasts them.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

/// Passes each connection to the next of its servers. It closes the connection if there is none.
pub struct Forwarder {
    pub url: String,
    servers: Arc<Mutex<VecDeque<String>>>,
    _task: AbortOnDropHandle<()>,
}

impl Forwarder {
    pub async fn bind() -> Self {
        let (listener, servers) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<VecDeque<String>>>::default());
        let (url, in_turn) = (format!("http://{}", listener.local_addr().unwrap()), servers.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                let mut servers = in_turn.lock();
                let Some(server) = servers.pop_front() else { continue };
                servers.push_back(server.clone());
                connections.spawn(async move {
                    tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await
                });
            }
        });
        Self { url, servers, _task: AbortOnDropHandle::new(task) }
    }

    pub fn forward_to(&self, servers: impl IntoIterator<Item = String>) {
        *self.servers.lock() = servers.into_iter().collect();
    }
}
