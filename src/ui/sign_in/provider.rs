//! The requests to an OpenID Connect provider. No error quotes a code, a token or the client's secret.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http_body_util::{BodyExt, Limited};
use reqwest::{RequestBuilder, Url};
use ring::digest::{SHA256, digest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::config::{Oidc, secure_url};
use super::id_token::verified_claims;
use super::identity::Claims;
use crate::api::names::abridge;
use crate::runtime::object::text_at;
use crate::runtime::tls;

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 1 << 20;

/// Short, so that a person is told of a provider that is down rather than sent there. Anyone can begin to sign in, so
/// without it anyone could flood the provider through the console.
const DISCOVERY_MAX_AGE: Duration = Duration::from_secs(2);

/// The secrets of one attempt to sign in, which the browser keeps meanwhile.
#[derive(Deserialize, Serialize)]
pub struct Attempt {
    pub state: String,
    pub nonce: String,
    pub verifier: String,
    pub return_to: String,
}

#[derive(Deserialize)]
struct Discovery {
    issuer: String,
    authorization_endpoint: String,
    token_endpoint: String,
    jwks_uri: String,
    #[serde(default)]
    token_endpoint_auth_methods_supported: Vec<String>,
}

type Discovered = Result<Arc<Discovery>, String>;

pub struct Provider {
    pub oidc: Oidc,
    redirect: String,
    http: reqwest::Client,
    discovered: Mutex<Option<(Instant, Discovered)>>,
}

impl Provider {
    /// `authority` replaces the system's certificates.
    pub fn new(oidc: Oidc, redirect: String, authority: Option<String>) -> Result<Self, String> {
        let builder = tls::client_builder(authority.as_deref())
            .ok_or("ca.crt in the console's Secret holds no PEM certificate")?
            .timeout(DEADLINE);
        let http = builder.build().map_err(|_| "the console has no certificates to trust: put ca.crt in its Secret")?;
        Ok(Self { oidc, redirect, http, discovered: Mutex::default() })
    }

    pub async fn check(&self) -> Result<(), String> {
        self.discover().await.map(drop)
    }

    /// Where the browser goes to sign in.
    pub async fn authorization_url(&self, attempt: &Attempt) -> Result<Url, String> {
        let mut url = secure_url("the provider's sign-in page", &self.discover().await?.authorization_endpoint)?;
        let scopes = self.oidc.scopes.iter().map(String::as_str).filter(|scope| *scope != "openid");
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("client_id", &self.oidc.client_id),
            ("redirect_uri", &self.redirect),
            ("scope", &Vec::from_iter(["openid"].into_iter().chain(scopes)).join(" ")),
            ("state", &attempt.state),
            ("nonce", &attempt.nonce),
            ("code_challenge", &URL_SAFE_NO_PAD.encode(digest(&SHA256, attempt.verifier.as_bytes()))),
            ("code_challenge_method", "S256"),
        ]);
        Ok(url)
    }

    /// Trades the code for an ID token, and checks that. The keys are read for each sign-in, so a key counts from the
    /// moment that the provider publishes it, and no longer than it does.
    pub async fn claims_for(&self, code: &str, attempt: &Attempt, secret: Option<&str>) -> Result<Claims, String> {
        let discovery = self.discover().await?;
        let tokens: Value = read_json("tokens", self.token_request(&discovery, code, attempt, secret)?).await?;
        let keys: Value =
            read_json("keys", self.http.get(secure_url("the provider's jwks_uri", &discovery.jwks_uri)?)).await?;
        let keys = keys.get("keys").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        verified_claims(text_at(&tokens, "/id_token"), keys, &self.oidc, &attempt.nonce)
    }

    fn token_request(
        &self,
        discovery: &Discovery,
        code: &str,
        attempt: &Attempt,
        secret: Option<&str>,
    ) -> Result<RequestBuilder, String> {
        let mut request = self.http.post(secure_url("the provider's token_endpoint", &discovery.token_endpoint)?);
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.extend_pairs([
            ("grant_type", "authorization_code"),
            ("code", code),
            ("redirect_uri", &self.redirect),
            ("code_verifier", &attempt.verifier),
        ]);
        let (methods, id) = (&discovery.token_endpoint_auth_methods_supported, self.oidc.client_id.as_str());
        let encoded = |text: &str| String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()));
        match secret {
            Some(secret) if methods.is_empty() || methods.iter().any(|it| it == "client_secret_basic") => {
                request = request.basic_auth(encoded(id), Some(encoded(secret)));
            }
            _ => _ = form.append_pair("client_id", id).extend_pairs(secret.map(|secret| ("client_secret", secret))),
        }
        Ok(request.header("content-type", "application/x-www-form-urlencoded").body(form.finish()))
    }

    async fn discover(&self) -> Discovered {
        let mut known = self.discovered.lock().await;
        if let Some((_, discovered)) = known.as_ref().filter(|(time, _)| time.elapsed() < DISCOVERY_MAX_AGE) {
            return discovered.clone();
        }
        let issuer = &self.oidc.issuer_url;
        let request = self.http.get(format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/')));
        let discovered =
            read_json("configuration", request).await.and_then(|it: Discovery| match it.issuer == *issuer {
                true => Ok(Arc::new(it)),
                false => Err(format!("the provider calls itself {}: set oidc.issuerUrl to exactly that", it.issuer)),
            });
        known.insert((Instant::now(), discovered)).1.clone()
    }
}

/// `what` is what the provider is asked for.
async fn read_json<T: DeserializeOwned>(what: &str, request: RequestBuilder) -> Result<T, String> {
    let reply = request.send().await.map_err(|error| match error.is_timeout() {
        true => format!("the provider did not answer within {DEADLINE:?}"),
        false => "the console cannot reach the provider: it is down, or oidc.issuerUrl or ca.crt is wrong".to_owned(),
    })?;
    let (status, body) = (reply.status(), http::Response::<reqwest::Body>::from(reply).into_body());
    let body = Limited::new(body, MAX_REPLY_BYTES).collect().await;
    let body = body.map_err(|_| format!("the provider did not finish sending its {what}"))?.to_bytes();
    if status.is_success() {
        return serde_json::from_slice(&body)
            .map_err(|_| format!("the provider's {what} cannot be read: check oidc.issuerUrl"));
    }
    let answer = serde_json::from_slice(&body).unwrap_or_default();
    Err(match text_at(&answer, "/error") {
        "invalid_client" => {
            "the provider does not accept the console: check oidc.clientId and client-secret".to_owned()
        }
        "" => format!("the provider answers {status} when asked for its {what}"),
        error => format!("the provider answers {} when asked for its {what}", abridge(error, 64)),
    })
}
