//! The ways into and out of a pod's own network namespace, in which it can listen on the ports that the chart gives it.
//!
//! Each way is a Unix socket. This process serves its outer end, and `start-pod` runs socat for its inner end.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::task::JoinSet;

/// Every pod has this address, which exists only in its namespace.
pub const POD_IP: &str = "192.0.2.10";

#[derive(Default)]
pub struct Network {
    /// For each of the pod's ports, the address on this machine's loopback that leads to it.
    pub addresses: BTreeMap<u16, String>,
    listeners: JoinSet<()>,
}

impl Network {
    /// Lets the pod reach a port of this machine's loopback, at the same address.
    pub fn let_out(&mut self, folder: &Path, port: u16) {
        let listener = UnixListener::bind(folder.join(format!("out-{port}"))).unwrap();
        self.listeners.spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                tokio::spawn(async move {
                    copy_bidirectional(&mut client, &mut TcpStream::connect(("127.0.0.1", port)).await?).await
                });
            }
        });
    }

    pub async fn let_in(&mut self, folder: &Path, port: u16) {
        let (listener, socket) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), folder.join(format!("in-{port}")));
        self.addresses.insert(port, listener.local_addr().unwrap().to_string());
        self.listeners.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(forward_in(client, socket.clone()));
            }
        });
    }
}

async fn forward_in(mut client: TcpStream, socket: PathBuf) -> std::io::Result<(u64, u64)> {
    copy_bidirectional(&mut client, &mut UnixStream::connect(socket).await?).await
}

pub fn port_of(url: &str) -> u16 {
    reqwest::Url::parse(url).unwrap().port().unwrap()
}
