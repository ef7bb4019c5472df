//! The agent's requests to the hub, through any proxy that `HTTPS_PROXY` names.

use std::net::IpAddr;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use http_body_util::{BodyExt, Limited};
use reqwest::{Response, Upgraded, Url};

use super::store::Settings;
use crate::runtime::client::cause;
use crate::runtime::secrets::random_bytes;
use crate::runtime::tls;
use crate::tunnel::protocol::{Call, Claim};
use crate::tunnel::websocket::{self, ByteStream};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
const DEADLINE: Duration = Duration::from_secs(20);

/// The hub's refusals are shorter. A proxy may answer with a whole web page.
const MAX_REFUSAL_BYTES: usize = 512;

pub struct Dialer {
    http: reqwest::Client,
    url: String,
    worker: String,
}

impl Dialer {
    pub fn new(Settings { hub, worker, .. }: &Settings) -> Result<Self, String> {
        let builder = tls::client_builder(Some(hub.authority.as_str()).filter(|pem| !pem.is_empty()))
            .ok_or("ca.crt in the agent's Secret holds no PEM certificate")?;
        let mut builder = builder.http1_only().connect_timeout(CONNECT_DEADLINE).pool_max_idle_per_host(0);
        if is_loopback(&hub.url) {
            builder = builder.no_proxy();
        }
        let http = builder.build().map_err(|error| format!("cannot set up TLS: {}", cause(&error)))?;
        Ok(Self { http, url: hub.url.clone(), worker: worker.clone() })
    }

    pub async fn open_tunnel(&self, claim: &Claim) -> Result<ByteStream<Upgraded>, String> {
        let headers = random_bytes().ok().and_then(websocket::request_headers).ok_or("cannot make a WebSocket key")?;
        let reply = self.call(Call::OpenTunnel, claim, headers, StatusCode::SWITCHING_PROTOCOLS).await?;
        Ok(ByteStream::of_client(reply.upgrade().await.map_err(|error| self.unreachable(&error))?))
    }

    pub async fn rotate_credential(&self, claim: &Claim) -> Result<(), String> {
        // Some proxies refuse a POST that does not give its length.
        let headers = HeaderMap::from_iter([(http::header::CONTENT_LENGTH, 0.into())]);
        self.call(Call::RotateCredential, claim, headers, StatusCode::NO_CONTENT).await.map(drop)
    }

    async fn call(
        &self,
        call: Call,
        claim: &Claim,
        headers: HeaderMap,
        success: StatusCode,
    ) -> Result<Response, String> {
        let (method, path) = call.method_and_path(&self.worker);
        let claim =
            claim.to_headers().map_err(|_| "the invitation in the agent's Secret is damaged: invite it again")?;
        let request = self.http.request(method, format!("{}{path}", self.url)).headers(claim).headers(headers);
        let exchange = async {
            let reply = request.send().await.map_err(|error| self.unreachable(&error))?;
            if reply.status() == success { Ok(reply) } else { Err(self.refusal(reply).await) }
        };
        let late = || format!("the hub at {} did not answer within {} s", self.url, DEADLINE.as_secs());
        tokio::time::timeout(DEADLINE, exchange).await.unwrap_or_else(|_| Err(late()))
    }

    fn unreachable(&self, error: &reqwest::Error) -> String {
        let cause = cause(error);
        let advice = match cause.contains("certificate") {
            true => "; the hub's `tunnels.ca` must vouch for that address, and is ca.crt in the agent's Secret",
            false => "",
        };
        format!("cannot reach the hub at {}: {cause}{advice}", self.url)
    }

    async fn refusal(&self, reply: Response) -> String {
        let (status, body) = (reply.status(), http::Response::<reqwest::Body>::from(reply).into_body());
        let bytes = Limited::new(body, MAX_REFUSAL_BYTES).collect().await.map(|body| body.to_bytes());
        let text = String::from_utf8_lossy(&bytes.unwrap_or_default()).replace(char::is_control, " ");
        format!("the hub at {} answers {status}: {}", self.url, text.trim())
    }
}

/// No proxy can reach this machine's loopback.
fn is_loopback(url: &str) -> bool {
    let host = Url::parse(url).ok().and_then(|url| Some(url.host_str()?.trim_matches(['[', ']']).to_owned()));
    host.is_some_and(|host| host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback()))
}
