//! The two hub replicas. Each is restarted when it exits, as a Deployment would do.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::timeout;

use crate::bench::error::Result;
use crate::bench::hub::HubProcess;
use crate::bench::setup::Setup;
use crate::bench::testbed::Testbed;
use crate::bench::wait::poll_until;
use crate::sandbox::{Balancer, Relay};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A replica that takes longer to answer may be frozen, so the search for the leader goes on to the other.
const ANSWER_DEADLINE: Duration = Duration::from_secs(5);

pub struct Replica {
    /// The relay between this replica and the management cluster.
    pub relay: Relay,
    current: Mutex<Option<(Arc<HubProcess>, Instant)>>,
}

impl Replica {
    pub async fn new(testbed: &Testbed) -> Result<Self> {
        Ok(Self { relay: testbed.hub.cluster.relay().await?, current: Mutex::default() })
    }

    pub fn agents_address(&self) -> Option<String> {
        self.current.lock().as_ref()?.0.agents_address()
    }

    /// Runs a hub, and another whenever that one exits. Returns only if one panics or cannot start.
    pub async fn keep_running(
        &self,
        setup: &Setup,
        testbed: &Testbed,
        config: &Value,
        agent_service: &Balancer,
    ) -> Result<std::convert::Infallible> {
        let kubeconfig = self.relay.kubeconfig(testbed.hub.cluster.admin_token());
        loop {
            let hub = Arc::new(HubProcess::spawn(setup, testbed, &kubeconfig, config.clone()).await?);
            hub.agents_address().into_iter().for_each(|address| agent_service.add(address));
            *self.current.lock() = Some((hub.clone(), Instant::now()));
            while hub.process.check_running().is_ok() {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            check_for_panic(&hub)?;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

pub fn check_for_panic(hub: &HubProcess) -> Result<()> {
    match hub.process.log().lines().find(|line| line.contains("panicked")) {
        Some(line) => Err(format!("a hub panicked: {line}").into()),
        None => Ok(()),
    }
}

pub struct Leader<'a> {
    pub hub: Arc<HubProcess>,
    pub relay: &'a Relay,
    pub started: Instant,
}

/// Waits until one of `replicas` is the leader.
pub async fn until_leader(replicas: &[Replica]) -> Result<Leader<'_>> {
    until_leader_other_than(replicas, None).await
}

/// Waits until a process other than `former` is the leader.
pub async fn until_leader_other_than<'a>(
    replicas: &'a [Replica],
    former: Option<&Arc<HubProcess>>,
) -> Result<Leader<'a>> {
    let find_leader = async || {
        for Replica { relay, current } in replicas {
            let Some((hub, started)) = current.lock().clone() else { continue };
            let is_former = former.is_some_and(|former| Arc::ptr_eq(former, &hub));
            if !is_former && matches!(timeout(ANSWER_DEADLINE, hub.metric("leader")).await, Ok(Ok(1.0))) {
                return Ok(Some(Leader { hub, relay, started }));
            }
        }
        Ok(None)
    };
    poll_until("a leader", POLL_INTERVAL, find_leader).await
}
