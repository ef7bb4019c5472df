//! What the hub keeps about an agent, in the worker's Secret. None of it would let anyone pose as the agent.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::api::labels;
use crate::api::names::Digest;

const KEY: &str = "yardmaster-agent.json";

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(tag = "state", rename_all_fields = "camelCase")]
pub enum AgentRecord {
    Invited {
        invitation_digest: String,
        expires_at: Timestamp,
    },
    Joined {
        credential_digest: String,
        /// The UID of the namespace `kube-system` in the cluster that used the invitation.
        cluster_uid: String,
        /// The latest tunnel, which may have closed since.
        tunnel: TunnelAddress,
    },
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TunnelAddress {
    pub id: String,
    /// Differs for each start of an agent.
    pub agent_process: String,
    /// Where the replica that has the tunnel relays for the others.
    pub relay: SocketAddr,
}

impl AgentRecord {
    /// `None` unless the record is all that the Secret holds, so that adding a kubeconfig revokes the agent.
    pub fn read(secret: &Secret) -> Option<Result<Self, serde_json::Error>> {
        let data = secret.data.as_ref().filter(|data| data.len() == 1)?;
        Some(serde_json::from_slice(&data.get(KEY)?.0))
    }

    /// The record by which an agent may connect, as the worker that has the Secret's name.
    pub fn in_force(secret: &Secret) -> Option<Self> {
        let is_registration = secret.labels().get(labels::CLUSTER) == secret.metadata.name.as_ref();
        Self::read(secret)?.ok().filter(|_| is_registration && secret.metadata.deletion_timestamp.is_none())
    }

    /// `secret` with this record in place of all its data.
    pub fn stored_in(&self, secret: Secret) -> Result<Secret, serde_json::Error> {
        Ok(Secret { data: Some(BTreeMap::from([(KEY.to_owned(), ByteString(serde_json::to_vec(self)?))])), ..secret })
    }

    pub fn tunnel(&self) -> Option<&TunnelAddress> {
        match self {
            Self::Invited { .. } => None,
            Self::Joined { tunnel, .. } => Some(tunnel),
        }
    }
}

/// Invitations and credentials are 192 random bits, so their digests need no salt or stretching.
pub fn digest(secret: &str) -> String {
    Digest::of(&[secret])
}
