//! A WebSocket as a stream of bytes. Ingresses and proxies pass WebSockets, and few pass anything else both ways.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use http::header::{CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_websockets::{ClientBuilder, Limits, Message, ServerBuilder, WebSocketStream};

const MAX_MESSAGE_BYTES: usize = 64 * 1024;

/// From RFC 6455, section 1.3.
const ACCEPT_SUFFIX: &[u8] = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11";

const UPGRADE_HEADERS: [(HeaderName, HeaderValue); 2] =
    [(CONNECTION, HeaderValue::from_static("Upgrade")), (UPGRADE, HeaderValue::from_static("websocket"))];

pub fn request_headers(nonce: [u8; 16]) -> Option<HeaderMap> {
    let own = [(SEC_WEBSOCKET_VERSION, 13.into()), (SEC_WEBSOCKET_KEY, BASE64.encode(nonce).try_into().ok()?)];
    Some(UPGRADE_HEADERS.into_iter().chain(own).collect())
}

/// The headers that accept a request. `None` if it does not ask for a WebSocket.
pub fn reply_headers(request: &HeaderMap) -> Option<HeaderMap> {
    request.get(UPGRADE).filter(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))?;
    let proof =
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[request.get(SEC_WEBSOCKET_KEY)?.as_bytes(), ACCEPT_SUFFIX].concat());
    let own = (SEC_WEBSOCKET_ACCEPT, BASE64.encode(proof).try_into().ok()?);
    Some(UPGRADE_HEADERS.into_iter().chain([own]).collect())
}

pub struct ByteStream<S> {
    socket: WebSocketStream<S>,
    unread: Bytes,
    /// The library queues a pong for each ping. Reading waits for it to be sent, or a peer could fill that queue.
    owes_pong: bool,
}

impl<S: AsyncRead + AsyncWrite + Unpin> ByteStream<S> {
    pub fn of_client(upgraded: S) -> Self {
        Self::new(ClientBuilder::new().take_over(upgraded))
    }

    pub fn of_server(upgraded: S) -> Self {
        Self::new(ServerBuilder::new().serve(upgraded))
    }

    fn new(mut socket: WebSocketStream<S>) -> Self {
        *socket.limits_mut() = Limits::default().max_payload_len(Some(MAX_MESSAGE_BYTES));
        Self { socket, unread: Bytes::new(), owes_pong: false }
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for ByteStream<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            if self.owes_pong {
                ready!(self.as_mut().poll_flush(context))?;
            }
            let Some(message) = ready!(self.socket.poll_next_unpin(context)) else { break };
            let message = message.map_err(io::Error::other)?;
            self.owes_pong = message.is_ping();
            if message.is_binary() {
                self.unread = message.into_payload().into();
            }
        }
        let length = self.unread.len().min(into.remaining());
        into.put_slice(&self.unread.split_to(length));
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for ByteStream<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.socket.poll_ready_unpin(context)).map_err(io::Error::other)?;
        let part = bytes.get(..MAX_MESSAGE_BYTES).unwrap_or(bytes);
        let queued = self.socket.start_send_unpin(Message::binary(part.to_vec()));
        Poll::Ready(queued.map(|()| part.len()).map_err(io::Error::other))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_flush_unpin(context).map_err(io::Error::other)
    }

    /// WebSocket's own closing would wait for a peer that may be dead, and HTTP/2 has already said all that matters.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[test]
    fn the_example_key_of_the_rfc_gets_its_answer() {
        let request = request_headers(*b"the sample nonce").unwrap();
        assert_eq!(reply_headers(&request).unwrap()[SEC_WEBSOCKET_ACCEPT], "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
        assert_eq!(reply_headers(&HeaderMap::new()), None);
    }

    #[tokio::test]
    async fn more_bytes_than_a_message_holds_arrive_whole_and_in_order() {
        let (near, far) = tokio::io::duplex(1000);
        let (mut client, mut server) = (ByteStream::of_client(near), ByteStream::of_server(far));
        let sent = Vec::from_iter((0..=250).cycle().take(3 * MAX_MESSAGE_BYTES + 1));
        let mut received = vec![0; sent.len()];
        let write = async { client.write_all(&sent).await.and(client.flush().await) };
        tokio::try_join!(write, server.read_exact(&mut received)).unwrap();
        assert_eq!(received, sent);
    }

    #[tokio::test]
    async fn a_flood_of_pings_stalls_once_their_pongs_go_unread() {
        const MASKED_EMPTY_PING: [u8; 6] = [0x89, 0x80, 1, 2, 3, 4];
        let ((mut peer, far), mut pings) = (tokio::io::duplex(1000), 0);
        let mut server = ByteStream::of_server(far);
        let flood = async {
            while peer.write_all(&MASKED_EMPTY_PING).await.is_ok() {
                pings += 1;
            }
        };
        tokio::select! {
            biased;
            () = flood => panic!("the pipe has closed"),
            read = server.read_u8() => panic!("pings are no data: {read:?}"),
            () = tokio::time::sleep(std::time::Duration::from_millis(300)) => {}
        }
        // The pipe holds 500 pongs, and it and the library's buffer some more pings.
        assert!((1..5000).contains(&pings), "{pings}");
    }
}
