//! Accepting connections from anyone, at a bounded cost until they have authenticated.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tracing::warn;

/// The time that a peer has to authenticate. It includes the hub's own requests about that peer.
const DEADLINE: Duration = Duration::from_secs(15);

/// Each takes about 100 KiB at most. One more closes the oldest, so that idle connections cannot keep agents out.
const MAX_UNAUTHENTICATED: usize = 256;

/// Accepting fails when descriptors run out, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_secs(1);

/// The rest of an authenticated connection's life.
pub type Session = BoxFuture<'static, ()>;

pub async fn accept<F>(listener: TcpListener, authenticate: impl Fn(TcpStream) -> F) -> Infallible
where
    F: Future<Output = Option<Session>> + Send + 'static,
{
    let (mut unauthenticated, mut sessions) = (JoinSet::new(), JoinSet::new());
    let mut oldest_first = VecDeque::<AbortHandle>::new();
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
                Ok((socket, _)) => {
                    let _ = socket.set_nodelay(true);
                    oldest_first.retain(|task| !task.is_finished());
                    oldest_first.push_back(unauthenticated.spawn(timeout(DEADLINE, authenticate(socket))));
                    let excess = oldest_first.len().saturating_sub(MAX_UNAUTHENTICATED);
                    oldest_first.drain(..excess).for_each(|task| task.abort());
                }
                Err(error) => {
                    warn!(%error, "cannot accept a connection; trying again");
                    sleep(ACCEPT_PAUSE).await;
                }
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn idle_strangers_close_each_other_and_keep_no_peer_out() {
        crate::runtime::open_files::raise_limit();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(accept(listener, |mut socket: TcpStream| async move {
            socket.read_u8().await.ok()?;
            Some(async move { while socket.write_u8(1).await.is_ok() && socket.read_u8().await.is_ok() {} }.boxed())
        }));
        let is_answered = async |peer: &mut TcpStream| peer.write_u8(1).await.is_ok() && peer.read_u8().await.is_ok();
        let mut early = TcpStream::connect(address).await.unwrap();
        assert!(is_answered(&mut early).await);

        let mut strangers = Vec::new();
        for _ in 0..MAX_UNAUTHENTICATED {
            strangers.push(TcpStream::connect(address).await.unwrap());
        }

        assert!(is_answered(&mut TcpStream::connect(address).await.unwrap()).await);
        assert!(is_answered(&mut early).await);
        assert!(!is_answered(&mut strangers[0]).await);
    }
}
