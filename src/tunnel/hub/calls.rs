//! Answering an agent: opening its tunnel, and rotating its credential.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio_util::either::Either;
use tracing::{debug, info, warn};

use super::accept::{Peer, Session};
use super::admission::{self, Refusal};
use super::certificate::ServingCertificate;
use super::records::Records;
use super::route::TunnelRoute;
use super::tunnels::{Slot, Tunnels};
use crate::runtime::client::{ApiError, cause};
use crate::runtime::metrics::Metrics;
use crate::runtime::secrets::{NoRandomness, random_token};
use crate::tunnel::multiplex::{Sender, empty_body};
use crate::tunnel::protocol::{Call, Claim, RIVAL_PATH};
use crate::tunnel::record::{AgentRecord, TunnelAddress};
use crate::tunnel::websocket::{self, ByteStream};

const MAX_HEAD_BYTES: usize = 16 * 1024;

/// An agent that does not answer in this time loses its worker to another that has the credential. A pod that is
/// replaced on a dead node waits as long.
const RIVAL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("this address is for the agents of Yardmaster's workers")]
    NoAgent,
    #[error("the request no longer asks for a WebSocket: a proxy must pass on the headers Upgrade and Connection")]
    NoWebSocket,
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("this worker's agent calls too often")]
    TooOften,
    #[error("the hub cannot read or write the worker's Secret just now; its log says why")]
    Storage(#[from] ApiError),
    #[error(transparent)]
    NoRandomness(#[from] NoRandomness),
}

#[derive(Clone)]
pub struct Calls {
    pub records: Records,
    pub tunnels: Tunnels,
    /// This replica's own relay.
    pub relay: SocketAddr,
    pub metrics: Arc<Metrics>,
}

impl Calls {
    /// Serves one connection, until it closes or becomes a tunnel.
    pub async fn serve(
        self,
        socket: TcpStream,
        peer: Arc<Peer>,
        certificate: Option<Arc<ServingCertificate>>,
    ) -> Option<Session> {
        let stream = match certificate {
            Some(certificate) => Either::Left(certificate.acceptor().accept(socket).await.ok()?),
            None => Either::Right(socket),
        };
        let session = Arc::new(Mutex::new(None));
        let service = hyper::service::service_fn(|request| {
            let (calls, peer, session) = (self.clone(), peer.clone(), session.clone());
            async move { Ok::<_, Infallible>(calls.answer(request, &peer, &session).await) }
        });
        let connection =
            http1::Builder::new().max_buf_size(MAX_HEAD_BYTES).serve_connection(TokioIo::new(stream), service);
        connection.with_upgrades().await.ok()?;
        session.lock().take()
    }

    async fn answer(
        &self,
        request: Request<Incoming>,
        peer: &Peer,
        session: &Mutex<Option<Session>>,
    ) -> Response<String> {
        // Load balancers check one of these.
        if ["/", "/healthz"].contains(&request.uri().path()) {
            return reply(StatusCode::OK, "ok\n".to_owned());
        }
        let path = request.uri().path().to_owned();
        let Some((call, worker)) = Call::recognise(request.method(), &path) else {
            return self.explain(Failure::NoAgent, "");
        };
        let result = match (Claim::from_headers(request.headers()), call) {
            (None, _) => Err(Refusal::Unknown.into()),
            (Some(claim), Call::RotateCredential) => self.rotate_credential(worker, &claim, peer).await,
            (Some(claim), Call::OpenTunnel) => {
                self.open_tunnel(worker, &claim, peer, request).await.map(|(reply, tunnel)| {
                    *session.lock() = Some(tunnel);
                    reply
                })
            }
        };
        result.unwrap_or_else(|failure| self.explain(failure, worker))
    }

    async fn rotate_credential(&self, worker: &str, claim: &Claim, peer: &Peer) -> Result<Response<String>, Failure> {
        let (record, secret) = self.authenticate(worker, claim, peer).await?;
        self.records.write(&secret, &admission::rotated(&record, claim)?).await?;
        Ok(reply(StatusCode::NO_CONTENT, String::new()))
    }

    async fn open_tunnel(
        &self,
        worker: &str,
        claim: &Claim,
        peer: &Peer,
        request: Request<Incoming>,
    ) -> Result<(Response<String>, Session), Failure> {
        let mut accepted = reply(StatusCode::SWITCHING_PROTOCOLS, String::new());
        *accepted.headers_mut() = websocket::reply_headers(request.headers()).ok_or(Failure::NoWebSocket)?;
        let (record, secret) = self.authenticate(worker, claim, peer).await?;
        if let Some(rival) = admission::rival(&record, claim)
            && self.is_alive(rival).await
        {
            return Err(Refusal::OtherAgent.into());
        }
        let address =
            TunnelAddress { id: random_token()?, agent_process: claim.agent_process.clone(), relay: self.relay };
        let slot = self.tunnels.reserve(&address.id);
        self.records.write(&secret, &admission::joined(claim, address)).await?;
        Ok((accepted, self.clone().hold(worker.to_owned(), slot, hyper::upgrade::on(request)).boxed()))
    }

    async fn authenticate(
        &self,
        worker: &str,
        claim: &Claim,
        peer: &Peer,
    ) -> Result<(AgentRecord, Arc<Secret>), Failure> {
        admission::authenticate(&self.records.cached(worker).ok_or(Refusal::Unknown)?, claim, Timestamp::now())?;
        if !self.records.allows_another_call(worker) {
            return Err(Failure::TooOften);
        }
        peer.recognise();
        let (record, secret) = self.records.read(worker).await?.ok_or(Refusal::Unknown)?;
        admission::authenticate(&record, claim, Timestamp::now())?;
        Ok((record, secret))
    }

    /// Asking also makes that agent rotate its credential, which locks out the one that has just called.
    async fn is_alive(&self, tunnel: &TunnelAddress) -> bool {
        let (route, mut ping) = (TunnelRoute::new(self.tunnels.clone(), tunnel.clone()), Request::new(empty_body()));
        *ping.uri_mut() = http::Uri::from_static(RIVAL_PATH);
        matches!(tokio::time::timeout(RIVAL_TIMEOUT, route.send(ping)).await, Ok(Ok(_)))
    }

    async fn hold(self, worker: String, slot: Slot, upgrade: OnUpgrade) {
        let tunnel = async {
            let (sender, connection) = Sender::open(ByteStream::of_server(TokioIo::new(upgrade.await?))).await?;
            slot.fill(sender);
            connection.await
        };
        info!(cluster = worker, "an agent has connected");
        self.metrics.tunnels.open.inc();
        let why = tokio::select! {
            end = tunnel => end.map_or_else(|error| cause(&error), |()| "the agent closed it, or stopped answering".into()),
            () = self.records.until_revoked(&worker, &slot.id) => "the worker's Secret no longer names it".to_owned(),
        };
        self.metrics.tunnels.open.dec();
        info!(cluster = worker, why, "a tunnel has closed");
    }

    /// Only those who know a secret get into the log, which strangers could otherwise flood.
    fn explain(&self, failure: Failure, cluster: &str) -> Response<String> {
        match &failure {
            Failure::Refused(Refusal::Unknown) => debug!(cluster, "refused a stranger"),
            Failure::Refused(refusal) => warn!(cluster, "refused an agent: {refusal}"),
            Failure::Storage(error) => warn!(cluster, %error, "cannot record an agent; it will try again"),
            _ => {}
        }
        let status = match &failure {
            Failure::NoAgent => StatusCode::NOT_FOUND,
            Failure::NoWebSocket => StatusCode::BAD_REQUEST,
            Failure::TooOften => StatusCode::TOO_MANY_REQUESTS,
            Failure::Refused(refusal) => {
                self.metrics.tunnels.refusals.with_label_values(&[<&str>::from(refusal)]).inc();
                StatusCode::FORBIDDEN
            }
            Failure::Storage(_) | Failure::NoRandomness(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        reply(status, format!("{failure}\n"))
    }
}

fn reply(status: StatusCode, text: String) -> Response<String> {
    let mut reply = Response::new(text);
    *reply.status_mut() = status;
    reply
}
