//! What all parts of one hub process share, and the clients that they make from it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::error::Error;
use crate::runtime::client::{Client, Limits, PoolGroup};
use crate::runtime::config::Config;
use crate::runtime::failing_watches::FailingWatches;
use crate::runtime::http::Readiness;
use crate::runtime::metrics::Metrics;
use crate::runtime::object_watch::Watcher;
use crate::runtime::standby::Leadership;
use crate::runtime::supervisor::Supervisor;
use crate::tunnel::Tunnels;

/// Each part of the hub has a client of its own with these limits, so that a flood of reports or Events never queues
/// ahead of a release's writes or the Lease.
const LIMITS: Limits = Limits { deadline: Duration::from_secs(15), concurrency: 20, page_size: 250 };

/// For the lists that leave out retired objects. If the API server cannot answer from its cache, it reads them all from
/// etcd, retired ones included. That holds for every page before Kubernetes 1.31, and for all but the first before 1.34.
/// The deadline is the server's own.
const CURRENT_LIST_LIMITS: Limits = Limits { deadline: Duration::from_secs(60), page_size: 1000, ..LIMITS };

pub struct Context {
    pub config: Arc<Config>,
    pub metrics: Arc<Metrics>,
    pub readiness: watch::Sender<Readiness>,
    pub failing_watches: FailingWatches,
    pub supervisor: Supervisor,
    pub leadership: Leadership,
    pub tunnels: Tunnels,
    cluster: kube::Config,
    pools: PoolGroup,
}

impl Context {
    pub fn new(config: Config, cluster: kube::Config) -> Result<Self, Error> {
        Ok(Self {
            config: Arc::new(config),
            metrics: Arc::new(Metrics::new()?),
            readiness: watch::Sender::new(Readiness::Starting),
            failing_watches: FailingWatches::default(),
            supervisor: Supervisor::default(),
            leadership: Leadership::default(),
            tunnels: Tunnels::default(),
            cluster,
            pools: PoolGroup::default(),
        })
    }

    /// A new client for the management cluster.
    pub fn client(&self) -> Result<Client, Error> {
        self.client_with(LIMITS)
    }

    fn client_with(&self, limits: Limits) -> Result<Client, Error> {
        let client = Client::new(self.cluster.clone(), limits, self.metrics.hub_request_duration.clone());
        Ok(client.map_err(Error::Client)?.in_pool_group(&self.pools))
    }

    /// Opens watches on the management cluster, through a new client.
    pub fn watcher(&self) -> Result<Watcher, Error> {
        let (period, restarts) = (self.config.watch_period.0, self.metrics.hub_watch_restarts.clone());
        Ok(Watcher { client: self.client()?, period, restarts, supervisor: self.supervisor.clone() })
    }

    /// A client for the lists that leave out retired objects.
    pub fn client_for_current_lists(&self) -> Result<Client, Error> {
        self.client_with(CURRENT_LIST_LIMITS)
    }

    /// A watcher whose requests no metric counts, for watches that may be refused for ever although nothing is wrong.
    pub fn unmeasured_watcher(&self) -> Result<Watcher, Error> {
        let client =
            Client::unmeasured(self.cluster.clone(), LIMITS).map_err(Error::Client)?.in_pool_group(&self.pools);
        Ok(Watcher { client, ..self.watcher()? })
    }
}
