//! The way to a worker that its Secret gives: a kubeconfig, or an agent's tunnel.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;

use super::credentials::Credentials;
use super::health::{Outage, OutageReason};
use crate::api::names::Digest;
use crate::api::{ClusterIdentity, WorkerClusterSpec};
use crate::runtime::config::Config;
use crate::runtime::object::Object;
use crate::tunnel::{AgentRecord, TunnelAddress};

#[derive(Debug, PartialEq)]
pub enum Access {
    Direct(Box<Credentials>),
    Tunnel { cluster_uid: String, address: TunnelAddress },
}

impl Access {
    pub fn read(secret: &Secret, spec: &WorkerClusterSpec, config: &Config) -> Result<Self, Outage> {
        let key = secret.key();
        let bad =
            |why: &dyn std::fmt::Display| Outage::new(OutageReason::BadCredentials, format!("Secret {key}: {why}"));
        // Whoever writes Secrets in another namespace must not get the use of a tunnel.
        match AgentRecord::read(secret).filter(|_| key.namespace == config.namespace.0) {
            None => Ok(Self::Direct(Credentials::read(secret, spec, &config.workers).map_err(|it| bad(&it))?.into())),
            Some(_) if config.tunnels.url.is_none() => {
                Err(bad(&"this worker dials home, but the hub's config has no tunnels.url"))
            }
            Some(Err(_)) => Err(bad(&"its record of the agent is damaged: run `yardmaster cluster invite --replace`")),
            Some(Ok(AgentRecord::Invited { expires_at, .. })) => Err(Outage::awaiting_agent(expires_at)),
            Some(Ok(AgentRecord::Joined { cluster_uid, tunnel, .. })) => {
                Ok(Self::Tunnel { cluster_uid, address: tunnel })
            }
        }
    }

    /// A digest. It does not change when an agent connects again.
    pub fn address(&self) -> String {
        match self {
            Self::Direct(credentials) => credentials.address(),
            Self::Tunnel { cluster_uid, .. } => Digest::of(&["agent", cluster_uid]).chars().take(32).collect(),
        }
    }

    pub fn identity(&self, uid: Option<String>) -> ClusterIdentity {
        match self {
            Self::Direct(credentials) => credentials.identity(uid),
            Self::Tunnel { .. } => ClusterIdentity { address: self.address(), authority: None, uid },
        }
    }

    /// What to do about a 401.
    pub fn advice_if_rejected(&self) -> &'static str {
        match self {
            Self::Direct(credentials) if credentials.uses_cloud_identity() => {
                "the worker does not know the hub's cloud identity: let it in, and check the kubeconfig's cluster and role"
            }
            Self::Direct(_) => "the worker rejects the credentials: renew them in the Secret",
            Self::Tunnel { .. } => {
                "the worker rejects its agent's ServiceAccount: check that it exists, and restart the agent"
            }
        }
    }

    /// When someone must have renewed the Secret.
    pub fn expiry(&self) -> Option<Timestamp> {
        match self {
            Self::Direct(credentials) => credentials.expiry(),
            Self::Tunnel { .. } => None,
        }
    }
}
