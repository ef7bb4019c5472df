//! Sending a query to a provider.

use reqwest::header::CONTENT_TYPE;

use super::reading::Reading;
use crate::runtime::client::Client;
use crate::runtime::config::{Config, MetricProviders};
use crate::runtime::endpoint::EndpointClients;

/// Enough for several thousand series. A check is meant to aggregate them.
const MAX_ANSWER_BYTES: usize = 2 << 20;

pub struct ProviderClients {
    providers: MetricProviders,
    clients: EndpointClients,
}

impl ProviderClients {
    pub fn new(hub: Client, config: &Config) -> Self {
        let clients = EndpointClients::new("provider", hub, config.namespace.0.clone());
        Self { providers: config.metric_providers.clone(), clients }
    }

    /// Runs an instant query for a release in `namespace`. The error says why there is no usable answer.
    pub async fn query(&self, name: &str, namespace: &str, query: &str) -> Result<Reading, String> {
        let provider = self.providers.get(name, namespace)?;
        let request = self.clients.post(name, &provider.endpoint, &["api", "v1", "query"]).await?;
        let request =
            request.header(CONTENT_TYPE, "application/x-www-form-urlencoded").headers(provider.headers.clone());
        let form = form_urlencoded::Serializer::new(String::new()).append_pair("query", query).finish();
        let mut reply = request.body(form).send().await.map_err(|error| self.clients.explain(&error))?;
        let mut body = Vec::new();
        while let Some(chunk) = reply.chunk().await.map_err(|error| self.clients.explain(&error))? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_ANSWER_BYTES {
                return Err("the answer is larger than 2 MiB: aggregate its series, as with max".to_owned());
            }
        }
        Reading::from_reply(query, reply.status(), &body)
    }
}
