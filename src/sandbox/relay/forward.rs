//! Passing one request to the API server, and its reply back.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Request, Response, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, Limited, StreamBody};
use hyper::body::Incoming;
use kube::client::Body;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tower::BoxError;

use super::call::{ApiCall, CallLog};
use super::refusal::Refusals;
use super::trap::Traps;

/// Above the API server's own limit of 3 MiB, so that callers get its refusal and not the relay's.
const MAX_REQUEST_BYTES: usize = 16 << 20;

type ReplyBody = UnsyncBoxBody<Bytes, kube::Error>;

pub struct Forwarder {
    upstream: kube::Client,
    /// Other clusters, each under a path prefix.
    pub mounts: Mutex<Vec<(String, kube::Client)>>,
    delay: Mutex<Duration>,
    /// Shared by the open watches. [`Self::silence_watches`] cancels it, and puts a new one in its place.
    watch_silencer: Mutex<CancellationToken>,
    pub breaks_watches: AtomicBool,
    pub calls: Mutex<CallLog>,
    pub traps: Traps,
    pub refusals: Refusals,
}

impl Forwarder {
    pub fn new(upstream: kube::Client) -> Self {
        Self {
            upstream,
            mounts: Mutex::default(),
            delay: Mutex::default(),
            watch_silencer: Mutex::default(),
            breaks_watches: AtomicBool::new(false),
            calls: Mutex::default(),
            traps: Traps::default(),
            refusals: Refusals::default(),
        }
    }

    pub fn delay(&self, by: Duration) {
        *self.delay.lock() = by;
    }

    pub fn silence_watches(&self) {
        std::mem::take(&mut *self.watch_silencer.lock()).cancel();
    }

    /// Answers `request`. An error closes its connection, or resets its stream, unanswered.
    pub async fn answer(&self, request: Request<Incoming>) -> Result<Response<ReplyBody>, BoxError> {
        let (mut head, body) = request.into_parts();
        let body = Limited::new(body, MAX_REQUEST_BYTES).collect().await?.to_bytes();
        let call = ApiCall::new(&head, &body);
        let silencer = call.is_watch().then(|| self.watch_silencer.lock().clone());
        let refusal = self.refusals.reply_to(&call);
        let trap = refusal.is_none().then(|| self.traps.take_match(&call)).flatten();
        self.calls.lock().record(call);
        if let Some(refusal) = refusal {
            return Ok(refusal.map(BodyExt::boxed_unsync));
        }

        // These headers describe the connection to the relay, not the one to the server.
        for name in [header::HOST, header::CONNECTION, header::TRANSFER_ENCODING] {
            head.headers.remove(name);
        }
        head.uri = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
        head.version = http::Version::HTTP_11;
        let exchange = self.exchange(Request::from_parts(head, body.into()));
        let reply = match trap {
            // In a task of its own, so that the request goes on even if the caller disconnects.
            Some(trap) => tokio::spawn(trap.apply(exchange)).await?.ok_or("trapped")?,
            None => exchange.await,
        }?;
        Ok(reply.map(|body| match silencer {
            Some(_) if self.breaks_watches.load(Ordering::Relaxed) => Body::empty().boxed_unsync(),
            Some(silencer) => stream_until_silenced(body, silencer),
            None => body.boxed_unsync(),
        }))
    }

    fn exchange(&self, mut request: Request<Body>) -> impl Future<Output = kube::Result<Response<Body>>> + use<> {
        let target = request.uri().to_string();
        let mounted = self.mounts.lock().iter().find_map(|(prefix, client)| {
            Some((client.clone(), target.strip_prefix(prefix).filter(|rest| rest.starts_with('/'))?.parse().ok()?))
        });
        let (upstream, uri) = mounted.unwrap_or_else(|| (self.upstream.clone(), request.uri().clone()));
        *request.uri_mut() = uri;
        let delay = *self.delay.lock();
        async move {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            upstream.send(request).await
        }
    }
}

/// Streams `body` until `silencer` is cancelled, and from then on neither yields nor ends.
fn stream_until_silenced(body: Body, silencer: CancellationToken) -> ReplyBody {
    let frames = stream::unfold((BodyStream::new(body), silencer), |(mut frames, silencer)| async move {
        let frame = frames.next().await;
        if silencer.is_cancelled() {
            drop(frames);
            return std::future::pending().await;
        }
        Some((frame?, (frames, silencer)))
    });
    StreamBody::new(frames).boxed_unsync()
}
