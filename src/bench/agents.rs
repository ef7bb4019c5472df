//! Making the testbed's workers dial home.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::error::Result;
use super::hub::{ALLOCATOR_SETTINGS, HubProcess};
use super::process::MeasuredProcess;
use super::setup::Setup;
use super::testbed::{RelayedCluster, Testbed, hub_namespace};
use super::wait::poll_until;
use crate::runtime::object::text_at;
use crate::sandbox::{AgentAddress, Balancer};
use crate::tunnel::{AgentRecord, HubAddress, Invitation};

const AGENT_NAMESPACE: &str = "default";
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Agents<'a> {
    setup: &'a Setup,
    testbed: &'a Testbed,
    pub service: Balancer,
    /// The `tunnels` section of the hubs' config.
    pub config: Value,
}

impl<'a> Agents<'a> {
    pub async fn new(setup: &'a Setup, testbed: &'a Testbed) -> Result<Self> {
        let AgentAddress { balancer, config } = AgentAddress::new(testbed.sandbox.dir()).await?;
        Ok(Self { setup, testbed, service: balancer, config })
    }

    /// Invites the worker, and starts its agent.
    pub async fn invite(&self, worker: &RelayedCluster) -> Result<MeasuredProcess> {
        let [url, authority] = ["/url", "/ca"].map(|key| text_at(&self.config, key).to_owned());
        let invitation = Invitation::new(worker.cluster.name(), Timestamp::now() + Duration::from_secs(3600))?;
        let for_agent = invitation.agent_secret(AGENT_NAMESPACE, &HubAddress { url, authority });
        self.testbed.hub.create::<Secret>(&hub_namespace(), json!(invitation.hub_secret(Secret::default())?)).await?;
        worker.create::<Secret>(AGENT_NAMESPACE, json!(for_agent)).await?;
        self.start(worker)
    }

    /// The agent reaches its API server through the worker's relay, as a hub without a tunnel does.
    pub fn start(&self, worker: &RelayedCluster) -> Result<MeasuredProcess> {
        let name = worker.cluster.name();
        let kubeconfig = self.testbed.write_file(&format!("agent-{name}.kubeconfig"), &worker.kubeconfig())?;
        let arguments = ["agent", name, "--namespace", AGENT_NAMESPACE, "--kubeconfig", &kubeconfig].map(String::from);
        let process = self.testbed.sandbox.run("the agent", &self.setup.hub, arguments.into(), &ALLOCATOR_SETTINGS)?;
        Ok(MeasuredProcess::new(process))
    }

    /// Makes the worker's agent dial `hub`, and no other replica.
    pub async fn move_tunnel(&self, worker: &RelayedCluster, hub: &HubProcess) -> Result<()> {
        let secrets = self.testbed.hub.client.objects::<Secret>(&hub_namespace());
        let tunnel = async || -> Result<_> {
            let secret = secrets.get::<Secret>(worker.cluster.name()).await?;
            Ok(secret.and_then(|secret| AgentRecord::in_force(&secret)?.tunnel().cloned()))
        };
        let before = poll_until("the agent to join", POLL_INTERVAL, &tunnel).await?;
        self.service.forward_to(hub.agents_address());
        self.service.close_connections();
        let has_moved = async || Ok(tunnel().await?.filter(|now| *now != before).map(drop));
        poll_until("the agent to dial again", POLL_INTERVAL, has_moved).await
    }
}
