//! Two hubs, each started again when it ends, as a Deployment would have it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::Value;

use crate::bench::program::Hub;
use crate::bench::rig::{Rig, until};
use crate::bench::{Result, Setup};
use crate::sandbox::Relay;

const GLANCE: Duration = Duration::from_millis(250);

pub struct Replica {
    /// Between this replica and the hub cluster.
    pub relay: Relay,
    current: Mutex<Option<(Arc<Hub>, Instant)>>,
}

impl Replica {
    pub async fn new(rig: &Rig) -> Result<Self> {
        Ok(Self { relay: rig.hub.cluster.relay().await?, current: Mutex::default() })
    }

    /// Ends only if a hub panics.
    pub async fn keep_running(&self, setup: &Setup, rig: &Rig, config: &Value) -> Result<std::convert::Infallible> {
        let kubeconfig = self.relay.kubeconfig(rig.hub.cluster.admin_token());
        loop {
            let hub = Arc::new(Hub::spawn(setup, rig, &kubeconfig, config.clone()).await?);
            *self.current.lock() = Some((hub.clone(), Instant::now()));
            while hub.program.check_running().is_ok() {
                tokio::time::sleep(GLANCE).await;
            }
            has_not_panicked(&hub)?;
            tokio::time::sleep(GLANCE).await;
        }
    }
}

pub fn has_not_panicked(hub: &Hub) -> Result<()> {
    match hub.program.log().lines().find(|line| line.contains("panicked")) {
        Some(line) => Err(format!("a hub panicked: {line}").into()),
        None => Ok(()),
    }
}

pub struct Leader<'a> {
    pub hub: Arc<Hub>,
    pub relay: &'a Relay,
    pub started: Instant,
}

/// Waits until one leads.
pub async fn leader(replicas: &[Replica]) -> Result<Leader<'_>> {
    let look = async || {
        for Replica { relay, current } in replicas {
            let Some((hub, started)) = current.lock().clone() else { continue };
            if hub.metric("leader").await.is_ok_and(|leads| leads > 0.0) {
                return Ok(Some(Leader { hub, relay, started }));
            }
        }
        Ok(None)
    };
    until("a leader", GLANCE, look).await
}
