//! Inviting a worker: one Secret for the hub, and one for the agent.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::record::{AgentRecord, digest};
use crate::api::labels;
use crate::runtime::secrets::{NoRandomness, random_token};

/// The Secret in the hub's namespace in which the hub publishes its [`HubAddress`], and keeps the key of its relays.
pub const SETTINGS_SECRET: &str = "yardmaster-tunnels";

pub const IMAGE_KEY: &str = "image";
pub const WORKER_KEY: &str = "worker";
pub const INVITATION_KEY: &str = "invitation";

/// The name of the agent's objects. It has the worker's name, so that an invitation which is applied to the wrong
/// cluster does not replace that cluster's agent.
pub fn agent_name(worker: &str) -> String {
    format!("yardmaster-agent-{worker}")
}

/// The image that the hub's [`SETTINGS_SECRET`] names for agents.
pub fn agent_image(settings: &Secret) -> Option<String> {
    text_of(settings, IMAGE_KEY)
}

/// Where agents dial, and whom they trust there.
#[derive(Clone, Debug, PartialEq)]
pub struct HubAddress {
    pub url: String,
    /// PEM. If it is empty, the agent trusts the public authorities.
    pub authority: String,
}

impl HubAddress {
    pub fn read(secret: &Secret) -> Option<Self> {
        Some(Self { url: text_of(secret, "url")?, authority: text_of(secret, "ca.crt").unwrap_or_default() })
    }

    pub fn entries(&self) -> [(&str, &str); 2] {
        [("url", &self.url), ("ca.crt", &self.authority)]
    }
}

pub struct Invitation {
    worker: String,
    token: String,
    expires_at: Timestamp,
}

impl Invitation {
    pub fn new(worker: &str, expires_at: Timestamp) -> Result<Self, NoRandomness> {
        Ok(Self { worker: worker.to_owned(), token: random_token()?, expires_at })
    }

    /// Makes `secret` the worker's registration. Whatever credentials it had are revoked.
    pub fn hub_secret(&self, mut secret: Secret) -> Result<Secret, serde_json::Error> {
        secret.metadata.name = Some(self.worker.clone());
        secret.labels_mut().insert(labels::CLUSTER.to_owned(), self.worker.clone());
        AgentRecord::Invited { invitation_digest: digest(&self.token), expires_at: self.expires_at }.stored_in(secret)
    }

    pub fn agent_secret(&self, namespace: &str, hub: &HubAddress) -> Secret {
        let own = [(WORKER_KEY, self.worker.as_str()), (INVITATION_KEY, self.token.as_str())];
        let mut secret = with_entries(Secret::default(), hub.entries().into_iter().chain(own));
        (secret.metadata.name, secret.metadata.namespace) =
            (Some(agent_name(&self.worker)), Some(namespace.to_owned()));
        secret
    }
}

/// One value of a Secret, without the line end that an editor or `echo` adds. `None` if it is missing or empty.
pub fn text_of(secret: &Secret, key: &str) -> Option<String> {
    let text = String::from_utf8_lossy(&secret.data.as_ref()?.get(key)?.0).trim().to_owned();
    Some(text).filter(|text| !text.is_empty())
}

pub fn with_entries<'a>(mut secret: Secret, entries: impl IntoIterator<Item = (&'a str, &'a str)>) -> Secret {
    let entries = entries.into_iter().map(|(key, value)| (key.to_owned(), ByteString(value.into())));
    secret.data.get_or_insert_with(BTreeMap::new).extend(entries);
    secret
}
