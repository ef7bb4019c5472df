//! The sinks that calendars may notify.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

use super::endpoint::Endpoint;
use super::section::section;
use super::{LongInterval, Name};

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Notifications {
    #[serde(deserialize_with = "section")]
    sinks: BTreeMap<Name, Sink>,
    pub stuck_after: LongInterval,
    pub expiry: LongInterval,
}

impl Default for Notifications {
    fn default() -> Self {
        let [stuck_after, expiry] = [5, 24 * 60].map(|minutes| LongInterval(Duration::from_secs(minutes * 60)));
        Self { sinks: BTreeMap::new(), stuck_after, expiry }
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(try_from = "SinkFields")]
pub struct Sink {
    pub format: SinkFormat,
    pub endpoint: Endpoint,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum SinkFormat {
    CloudEvents,
    Slack,
}

/// A sink as the file gives it, before validation.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct SinkFields {
    #[serde(rename = "type")]
    format: SinkFormat,
    url: Option<String>,
    secret_name: Option<String>,
    #[serde(default, deserialize_with = "section")]
    namespaces: Vec<Name>,
}

impl TryFrom<SinkFields> for Sink {
    type Error = String;

    fn try_from(SinkFields { format, url, secret_name, namespaces }: SinkFields) -> Result<Self, String> {
        Ok(Self { format, endpoint: Endpoint::new("sink", url, secret_name, namespaces)? })
    }
}

impl Notifications {
    /// The sink, if `namespace` may use it. The error does not reveal whether another team has a sink of that name.
    pub fn sink(&self, name: &str, namespace: &str) -> Result<&Sink, String> {
        let is_open = |sink: &&Sink| sink.endpoint.is_open_to(namespace);
        self.sinks.get(&Name(name.to_owned())).filter(is_open).ok_or_else(|| {
            format!("the hub's config has no sink {name} for namespace {namespace}: add it, or correct the name")
        })
    }

    pub fn sink_names(&self) -> impl Iterator<Item = &str> {
        self.sinks.keys().map(|name| name.0.as_str())
    }
}
