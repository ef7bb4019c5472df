//! Accepting connections from anyone, at a bounded cost until they have authenticated.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tracing::warn;

/// The time that a peer has to authenticate. It includes the hub's own requests about that peer.
const DEADLINE: Duration = Duration::from_secs(15);

/// Each takes about 100 KiB at most. One more closes another, so that idle connections cannot keep agents out.
const MAX_STRANGERS: usize = 256;

/// Accepting fails when descriptors run out, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_secs(1);

/// The rest of an authenticated connection's life.
pub type Session = BoxFuture<'static, ()>;

/// The other end of a connection that has no session yet.
pub struct Peer {
    address: IpAddr,
    is_known: AtomicBool,
}

impl Peer {
    /// A peer that has shown a secret is no longer closed to make room for strangers.
    pub fn recognise(&self) {
        self.is_known.store(true, Ordering::Relaxed);
    }
}

pub async fn accept<F>(listener: TcpListener, authenticate: impl Fn(TcpStream, Arc<Peer>) -> F) -> Infallible
where
    F: Future<Output = Option<Session>> + Send + 'static,
{
    let (mut unauthenticated, mut sessions) = (JoinSet::new(), JoinSet::new());
    let mut strangers = Vec::<(Arc<Peer>, AbortHandle)>::new();
    loop {
        tokio::select! {
            biased;
            Some(_) = sessions.join_next() => {}
            Some(ended) = unauthenticated.join_next() => {
                if let Ok(Ok(Some(session))) = ended {
                    sessions.spawn(session);
                }
            }
            accepted = listener.accept() => match accepted {
                Ok((socket, from)) => {
                    let _ = socket.set_nodelay(true);
                    strangers.retain(|(peer, task)| !task.is_finished() && !peer.is_known.load(Ordering::Relaxed));
                    if strangers.len() >= MAX_STRANGERS
                        && let Some(position) = first_of_the_busiest(strangers.iter().map(|(peer, _)| peer.address))
                    {
                        strangers.remove(position).1.abort();
                    }
                    let peer = Arc::new(Peer { address: from.ip(), is_known: AtomicBool::new(false) });
                    strangers.push((peer.clone(), unauthenticated.spawn(timeout(DEADLINE, authenticate(socket, peer)))));
                }
                Err(error) => {
                    warn!(%error, "cannot accept a connection; trying again");
                    sleep(ACCEPT_PAUSE).await;
                }
            },
        }
    }
}

/// The position of the first connection from the address that has the most, so that a flood closes its own.
fn first_of_the_busiest(mut addresses: impl Iterator<Item = IpAddr> + Clone) -> Option<usize> {
    let mut counts = BTreeMap::<_, usize>::new();
    addresses.clone().for_each(|address| *counts.entry(address).or_default() += 1);
    let most = counts.values().max();
    addresses.position(|address| counts.get(&address) == most)
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[test]
    fn room_is_made_at_the_cost_of_the_address_with_the_most_connections() {
        let closed = |hosts: &[u8]| first_of_the_busiest(hosts.iter().map(|host| IpAddr::from([10, 0, 0, *host])));
        assert_eq!([closed(&[1, 2, 3, 2]), closed(&[3, 2, 1]), closed(&[])], [Some(1), Some(0), None]);
    }

    #[tokio::test]
    async fn idle_strangers_close_each_other_and_neither_keep_a_peer_out_nor_close_one() {
        crate::runtime::open_files::raise_limit();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(accept(listener, |mut socket: TcpStream, peer: Arc<Peer>| async move {
            socket.read_u8().await.ok()?;
            peer.recognise();
            socket.write_u8(1).await.ok()?;
            socket.read_u8().await.ok()?;
            Some(async move { while socket.write_u8(1).await.is_ok() && socket.read_u8().await.is_ok() {} }.boxed())
        }));
        let is_answered = async |peer: &mut TcpStream| peer.write_u8(1).await.is_ok() && peer.read_u8().await.is_ok();
        let mut early = TcpStream::connect(address).await.unwrap();
        assert!(is_answered(&mut early).await);

        let mut strangers = Vec::new();
        for _ in 0..MAX_STRANGERS {
            strangers.push(TcpStream::connect(address).await.unwrap());
        }

        assert!(is_answered(&mut TcpStream::connect(address).await.unwrap()).await);
        assert!(is_answered(&mut early).await);
        assert!(!is_answered(&mut strangers[0]).await);
    }
}
