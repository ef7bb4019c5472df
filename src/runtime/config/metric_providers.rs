//! The servers that checks may query.

use std::collections::BTreeMap;

use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;

use super::endpoint::Endpoint;
use super::section::section;
use super::values::Name;

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
pub struct MetricProviders(BTreeMap<Name, MetricProvider>);

/// A server with Prometheus's query API.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(try_from = "ProviderFields")]
pub struct MetricProvider {
    pub endpoint: Endpoint,
    pub headers: HeaderMap,
}

/// A provider as the file gives it, before validation.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct ProviderFields {
    url: Option<String>,
    secret_name: Option<String>,
    #[serde(default, deserialize_with = "section")]
    headers: BTreeMap<String, String>,
    #[serde(default, deserialize_with = "section")]
    namespaces: Vec<Name>,
}

impl TryFrom<ProviderFields> for MetricProvider {
    type Error = String;

    fn try_from(ProviderFields { url, secret_name, headers, namespaces }: ProviderFields) -> Result<Self, String> {
        let parse = |(name, value): (&String, &String)| {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value.trim()).ok());
            header.ok_or_else(|| format!("the header {name:?} is not valid: write it like X-Scope-OrgID: shop"))
        };
        let headers = headers.iter().map(parse).collect::<Result<_, _>>()?;
        Ok(Self { endpoint: Endpoint::new("provider", url, secret_name, namespaces)?, headers })
    }
}

impl MetricProviders {
    /// The provider, if `namespace` may use it. The error does not reveal whether another team has one of that name.
    pub fn get(&self, name: &str, namespace: &str) -> Result<&MetricProvider, String> {
        self.0.get(&Name(name.to_owned())).filter(|it| it.endpoint.is_open_to(namespace)).ok_or_else(|| {
            format!(
                "the hub's config has no provider {name} for namespace {namespace}: add it to metricProviders, or \
                 correct the name"
            )
        })
    }
}
