//! The address that agents dial, and the settings that put hubs behind it.

use std::path::Path;

use serde_json::{Value, json};

use super::{Balancer, Error, endpoint};

pub struct AgentAddress {
    /// Add each hub's listener to it.
    pub balancer: Balancer,
    /// The `tunnels` section of a hub's config.
    pub config: Value,
}

impl AgentAddress {
    /// Writes the hubs' certificate and its key into `folder`.
    pub async fn new(folder: &Path) -> Result<Self, Error> {
        let (balancer, pair) = (Balancer::bind().await?, endpoint::new_certificate()?);
        for (name, pem) in [("tls.crt", pair.cert.pem()), ("tls.key", pair.signing_key.serialize_pem())] {
            std::fs::write(folder.join(name), pem).map_err(Error::making_keys)?;
        }
        let config = json!({
            "url": format!("https://{}", balancer.address),
            "ca": pair.cert.pem(),
            "agentImage": "yardmaster",
            "listen": "127.0.0.1:0",
            "tlsFolder": folder,
            "relayListen": "127.0.0.1:0",
        });
        Ok(Self { balancer, config })
    }
}
