//! Reaching an outside service that the hub's config defines, such as a sink. No error quotes its URL or its token.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use reqwest::{RequestBuilder, Url};

use super::client::{Client, Selector};
use super::config::Endpoint;
use super::{text, tls};

const DEADLINE: Duration = Duration::from_secs(10);

/// The clients for the services of one kind.
pub struct EndpointClients {
    /// What errors call such a service, such as `sink`.
    kind: &'static str,
    hub: Client,
    hub_namespace: String,
    /// By the service's name, with the CA that each was made for.
    clients: Mutex<BTreeMap<String, (Option<String>, reqwest::Client)>>,
}

impl EndpointClients {
    pub fn new(kind: &'static str, hub: Client, hub_namespace: String) -> Self {
        Self { kind, hub, hub_namespace, clients: Mutex::default() }
    }

    /// Begins a POST with the service's credentials. `path` is added to its URL.
    pub async fn post(&self, name: &str, endpoint: &Endpoint, path: &[&str]) -> Result<RequestBuilder, String> {
        let (kind, mut secret) = (self.kind, self.read_secret(endpoint).await?);
        let url = secret.remove("url").map(|url| Endpoint::parse_url(kind, &url)).transpose()?;
        let url = url.or(endpoint.url.clone()).ok_or_else(|| format!("the {kind}'s Secret has no key url: add it"))?;
        let request = self.client(name, secret.remove("ca.crt")).await?.post(with_path(url, path));
        Ok(match (secret.get("token"), secret.get("username")) {
            (Some(token), _) => request.bearer_auth(token.trim()),
            (None, Some(user)) => request.basic_auth(user.trim(), secret.get("password").map(|it| it.trim())),
            (None, None) => request,
        })
    }

    /// Says why a request got no answer, or only part of one.
    pub fn explain(&self, error: &reqwest::Error) -> String {
        let kind = self.kind;
        if error.is_timeout() {
            format!("the {kind} did not answer within {DEADLINE:?}")
        } else if error.is_builder() {
            format!("the token in the {kind}'s Secret is not valid")
        } else if error.is_connect() {
            format!("cannot connect to the {kind}: check its url and its CA")
        } else {
            format!("the {kind} broke off the connection")
        }
    }

    /// Reads the Secret for each request, so that a rotation needs no restart.
    async fn read_secret(&self, endpoint: &Endpoint) -> Result<BTreeMap<String, String>, String> {
        let (kind, Some(name)) = (self.kind, &endpoint.secret_name) else { return Ok(BTreeMap::new()) };
        let found = self.hub.objects::<Secret>(&self.hub_namespace).pages::<Secret>(Selector::name(name)).all().await;
        let secret = found.map_err(|_| format!("the hub cannot read the {kind}'s Secret {name}"))?.pop();
        let secret = secret.ok_or_else(|| format!("the {kind}'s Secret {name} does not exist: create it"))?;
        let data = secret.data.into_iter().flatten();
        Ok(data.filter_map(|(key, bytes)| Some((key, text::decode(&bytes.0)?))).collect())
    }

    async fn client(&self, name: &str, authority: Option<String>) -> Result<reqwest::Client, String> {
        let known = self.clients.lock().get(name).filter(|(made_for, _)| *made_for == authority).cloned();
        if let Some((_, client)) = known {
            return Ok(client);
        }
        let kind = self.kind;
        let builder = tls::client_builder(authority.as_deref())
            .ok_or_else(|| format!("ca.crt in the {kind}'s Secret holds no PEM certificate"))?
            .timeout(DEADLINE);
        // Building a client reads the system's certificates from disk.
        let built = tokio::task::spawn_blocking(|| builder.build().ok()).await.ok().flatten();
        let client =
            built.ok_or_else(|| format!("the hub has no certificates to trust: put ca.crt in the {kind}'s Secret"))?;
        self.clients.lock().insert(name.to_owned(), (authority, client.clone()));
        Ok(client)
    }
}

fn with_path(mut url: Url, path: &[&str]) -> Url {
    if let Some(mut segments) = url.path_segments_mut().ok().filter(|_| !path.is_empty()) {
        segments.pop_if_empty().extend(path);
    }
    url
}
