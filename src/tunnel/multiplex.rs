//! HTTP/2 on one connection: from the hub to an agent, or from one replica to another. No request is ever sent twice.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::client::conn::http2::SendRequest;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use percent_encoding::{CONTROLS, percent_decode, utf8_percent_encode};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;
use tower::BoxError;

use crate::api::names::abridge;
use crate::runtime::client::cause;

/// Both ends ping. A dead link is closed after the sum of these, and a live one is never idle long enough for a proxy
/// to drop it.
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(10);

/// The most that one reply can have on its way, and so ahead of a watch's event. At 100 ms for a round trip it allows
/// each reply 2.5 MiB a second.
const STREAM_WINDOW: u32 = 256 * 1024;

/// Enough for the watches of 256 namespaces, several times over.
const MAX_STREAMS: u32 = 4096;

/// The others go on while up to 63 replies are full and unread. A larger window would let one agent take more of the
/// hub's memory, since it also decides how many tiny frames the library keeps.
const CONNECTION_WINDOW: u32 = 64 * STREAM_WINDOW;

/// Marks a reply that is not the API server's, and says why there is none. The hub must not take it for a refusal,
/// since the request may have been carried out.
const FAILURE: HeaderName = HeaderName::from_static("yardmaster-failure");

pub type Body = UnsyncBoxBody<Bytes, BoxError>;

pub type Reply = BoxFuture<'static, Result<Response<Body>, String>>;

pub fn boxed<B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static>(body: B) -> Body {
    body.map_err(Into::into).boxed_unsync()
}

pub fn empty_body() -> Body {
    boxed(Empty::new())
}

/// Runs hyper's tasks for one connection until the token is cancelled. By themselves they would go on for as long as
/// any request is open, and a watch always is.
#[derive(Clone)]
struct UntilCancelled(CancellationToken);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for UntilCancelled {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task).map(drop));
    }
}

/// The end of a connection that sends requests.
#[derive(Clone)]
pub struct Sender(SendRequest<Body>);

impl Sender {
    /// The returned future ends with the connection. Dropping it closes the connection.
    pub async fn open<S: AsyncRead + AsyncWrite + Send + Unpin + 'static>(
        stream: S,
    ) -> hyper::Result<(Self, impl Future<Output = hyper::Result<()>> + Send + use<S>)> {
        let close = CancellationToken::new();
        let (tasks, close) = (UntilCancelled(close.clone()), close.drop_guard());
        let (sender, connection) = hyper::client::conn::http2::Builder::new(tasks)
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .keep_alive_while_idle(true)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(TokioIo::new(stream))
            .await?;
        Ok((Self(sender), connection.inspect(move |_| drop(close))))
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// The error says why no reply came from the API server, here or further along.
    pub async fn send(mut self, request: Request<Body>) -> Result<Response<Body>, String> {
        let reply =
            self.0.send_request(request).await.map_err(|error| format!("its tunnel broke: {}", cause(&error)))?;
        match reply.headers().get(FAILURE) {
            Some(why) => Err(percent_decode(why.as_bytes()).decode_utf8_lossy().into_owned()),
            None => Ok(reply.map(boxed)),
        }
    }
}

/// Answers the requests that come on `stream`, until it closes. An error of `forward` reaches [`Sender::send`].
pub async fn serve<S>(stream: S, forward: impl Fn(Request<Incoming>) -> Reply) -> hyper::Result<()>
where
    S: AsyncRead + AsyncWrite + Unpin + 'static,
{
    let answer = |request| -> BoxFuture<'static, Result<Response<Body>, Infallible>> {
        forward(request).map(|reply| Ok(reply.unwrap_or_else(|why| failure(&why)))).boxed()
    };
    hyper::server::conn::http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buf_size(STREAM_WINDOW as usize)
        .max_concurrent_streams(MAX_STREAMS)
        // After a stall, all the requests that the hub has given up arrive at once.
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .serve_connection(TokioIo::new(stream), hyper::service::service_fn(answer))
        .await
}

fn failure(why: &str) -> Response<Body> {
    let (mut reply, text) =
        (Response::new(empty_body()), utf8_percent_encode(&abridge(why, 512), CONTROLS).to_string());
    *reply.status_mut() = StatusCode::BAD_GATEWAY;
    reply.headers_mut().insert(FAILURE, HeaderValue::try_from(text).unwrap_or(HeaderValue::from_static("no reply")));
    reply
}

#[cfg(test)]
mod tests {
    use futures::stream;
    use http_body::Frame;
    use http_body_util::StreamBody;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
    use tokio::task::JoinHandle;

    use super::*;
    use crate::tunnel::websocket::ByteStream;

    /// `/endless` floods, and any other path fails with its own name.
    async fn connect() -> (Sender, JoinHandle<hyper::Result<()>>, JoinHandle<hyper::Result<()>>) {
        let (near, far) = tokio::io::duplex(4096);
        let server = tokio::spawn(serve(far, |request: Request<Incoming>| {
            Box::pin(async move {
                let chunks = stream::repeat_with(|| Ok::<_, Infallible>(Frame::data(Bytes::from_static(&[0; 8192]))));
                match request.uri().path() {
                    "/endless" => Ok(Response::new(boxed(StreamBody::new(chunks)))),
                    other => Err(format!("größer\n{other}")),
                }
            })
        }));
        let (sender, connection) = Sender::open(near).await.unwrap();
        (sender, tokio::spawn(connection), server)
    }

    async fn get(sender: &Sender, path: &str) -> Result<Response<Body>, String> {
        sender.clone().send(Request::get(format!("http://agent{path}")).body(empty_body()).unwrap()).await
    }

    #[tokio::test]
    async fn a_failure_further_along_is_an_error_and_no_reply() {
        let (sender, ..) = connect().await;
        assert_eq!(get(&sender, "/runs").await.err().unwrap(), "größer\n/runs");
    }

    #[tokio::test]
    async fn replies_that_nobody_reads_stall_no_other() {
        let (sender, ..) = connect().await;
        let mut unread = Vec::new();
        for _ in 0..32 {
            unread.push(get(&sender, "/endless").await.unwrap());
        }
        let (mut body, mut received) = (get(&sender, "/endless").await.unwrap().into_body(), 0);
        while received < 4 * STREAM_WINDOW as usize {
            received += body.frame().await.unwrap().unwrap().into_data().unwrap().len();
        }
        assert!(get(&sender, "/runs").await.is_err_and(|why| why.ends_with("/runs")));
    }

    const DATA: u8 = 0;
    const HEADERS: u8 = 1;
    const SETTINGS: u8 = 4;

    /// Sends one HTTP/2 frame in a WebSocket message of its own.
    async fn send_frame(agent: &mut ByteStream<DuplexStream>, kind: u8, payload: &[u8]) -> std::io::Result<()> {
        let (end_headers, stream) = (if kind == HEADERS { 4 } else { 0 }, u8::from(kind != SETTINGS));
        let head = [0, 0, payload.len().try_into().unwrap(), kind, end_headers, 0, 0, 0, stream];
        agent.write_all(&[&head[..], payload].concat()).await?;
        agent.flush().await
    }

    /// Answers the first request with DATA frames of this payload. Returns how many it sent before the hub hung up.
    async fn flood(mut agent: ByteStream<DuplexStream>, payload: &[u8]) -> u32 {
        send_frame(&mut agent, SETTINGS, &[]).await.unwrap();
        let (mut preface, mut head) = ([0; 24], [0; 9]);
        agent.read_exact(&mut preface).await.unwrap();
        while head[3] != HEADERS {
            agent.read_exact(&mut head).await.unwrap();
            agent.read_exact(&mut vec![0; head[2].into()]).await.unwrap();
        }
        let status_200 = [0x88];
        send_frame(&mut agent, HEADERS, &status_200).await.unwrap();
        let mut sent = 0;
        while sent < STREAM_WINDOW && send_frame(&mut agent, DATA, payload).await.is_ok() {
            sent += 1;
        }
        sent
    }

    /// Flow control counts only payloads, and the library takes about 256 bytes to keep a frame. So the windows alone
    /// would let an agent queue 4 GiB in frames of one byte, and send empty frames without end.
    #[tokio::test]
    async fn a_flood_of_tiny_frames_closes_the_tunnel_before_they_take_a_windows_worth_of_memory() {
        for (payload, tolerated) in [(&b"x"[..], 1000), (b"", 100)] {
            let (near, far) = tokio::io::duplex(4096);
            let (sender, connection) = Sender::open(ByteStream::of_server(near)).await.unwrap();
            tokio::spawn(connection);
            let (_unread, sent) = tokio::join!(get(&sender, "/runs"), flood(ByteStream::of_client(far), payload));
            assert!((tolerated..CONNECTION_WINDOW / 256).contains(&sent), "{sent} frames of {payload:?}");
        }
    }

    #[tokio::test]
    async fn dropping_a_connection_closes_it_although_a_reply_is_open() {
        let (sender, connection, server) = connect().await;
        let open = get(&sender, "/endless").await.unwrap();
        connection.abort();
        let _ = server.await.unwrap();
        assert!(open.into_body().collect().await.is_err());
    }
}
