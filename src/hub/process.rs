//! The life of the hub process: start-up, leadership and shutdown.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use kube::config::{KubeConfigOptions, Kubeconfig};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::field::display;
use tracing::{info, warn};

use super::context::Context;
use super::error::Error;
use super::{controllers, preflight};
use crate::runtime::config::Config;
use crate::runtime::http::{self, Readiness};
use crate::runtime::lease::LeaseCandidate;
use crate::runtime::object_watch::Watcher;
use crate::runtime::{hub_id, open_files};
use crate::tunnel::Listeners;

/// How long writes under way may take to finish at shutdown. Abandoning one is safe, only slower. Together with a
/// standby's polling interval, this must stay well under the 3 s that a hand-over may take.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct Hub {
    context: Context,
    address: SocketAddr,
    tunnel_listeners: Option<Listeners>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

impl Hub {
    /// Starts serving metrics and health, before the management cluster has to answer.
    pub async fn listen(config: Config) -> Result<Self, Error> {
        open_files::raise_limit();
        let cluster = find_cluster(config.kubeconfig.as_deref()).await.map_err(Error::Kubeconfig)?;
        let cannot_listen = |error| Error::Listen(config.listen.0, error);
        let listener = TcpListener::bind(config.listen.0).await.map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;
        let tunnel_listeners = Listeners::bind(&config).await?;
        let context = Context::new(config, cluster)?;
        let Context { metrics, readiness, failing_watches, .. } = &context;
        let server = http::serve(listener, metrics.clone(), readiness.subscribe(), failing_watches.clone());
        Ok(Self { context, address, tunnel_listeners, _server: AbortOnDropHandle::new(tokio::spawn(server)) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where the hub listens for agents, if it does.
    pub fn agents_address(&self) -> Option<SocketAddr> {
        self.tunnel_listeners.as_ref().map(|listeners| listeners.agents_address)
    }

    #[cfg(feature = "sandbox")]
    pub fn metrics(&self) -> std::sync::Arc<crate::runtime::metrics::Metrics> {
        self.context.metrics.clone()
    }

    /// Opens watches on the management cluster, through a new client.
    pub fn watcher(&self) -> Result<Watcher, Error> {
        self.context.watcher()
    }

    /// Checks the management cluster, and then runs the controllers until `stop`, as a standby or as the leader.
    pub async fn run(mut self, stop: CancellationToken) -> Result<(), Error> {
        let (agents, tunnel_listeners) = (self.agents_address().map(display), self.tunnel_listeners.take());
        let (client, namespace) = (self.context.client()?, &self.context.config.namespace.0);
        info!(version = env!("CARGO_PKG_VERSION"), address = %self.address(), agents, namespace, "starting");
        let Some(hub_id) = stop.run_until_cancelled(preflight::wait_until_passed(&client, namespace)).await else {
            return Ok(());
        };
        let (hub_id, watcher) = (hub_id?, self.watcher()?);
        let _tunnels = tunnel_listeners.map(|listeners| self.serve_tunnels(listeners)).transpose()?;
        let (work, restore_begun) =
            (self.elect_and_lead(hub_id.clone(), &stop), hub_id::wait_until_replaced(&watcher, namespace, &hub_id));
        tokio::pin!(work);
        let reason = tokio::select! {
            result = &mut work => return result,
            name = self.context.supervisor.first_to_end() => Error::WatchEnded(name),
            () = restore_begun => Error::Restored,
        };
        stop.cancel();
        work.await.and(Err(reason))
    }

    /// Standbys and shards accept agents too, so that it does not matter which pod a Service picks.
    fn serve_tunnels(&self, listeners: Listeners) -> Result<AbortOnDropHandle<()>, Error> {
        let Context { config, tunnels, metrics, supervisor, .. } = &self.context;
        let (config, tunnels, watcher, metrics) = (config.clone(), tunnels.clone(), self.watcher()?, metrics.clone());
        Ok(supervisor
            .spawn("agents".to_owned(), async move { listeners.serve(&config, tunnels, watcher, metrics).await }))
    }

    async fn elect_and_lead(&self, hub_id: String, stop: &CancellationToken) -> Result<(), Error> {
        let (client, namespace) = (self.context.client()?, &self.context.config.namespace.0);
        if !self.context.config.leader_elect {
            self.begin_leading(&hub_id);
            return self.work(&hub_id, stop).await;
        }

        self.context.readiness.send_replace(Readiness::Standby);
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "yardmaster".to_owned());
        let shard = self.context.config.shard.as_ref().map(|key| key.0.as_str());
        let candidate = LeaseCandidate::new(&client, namespace, shard, format!("{host}_{}", hub_id::random_id()?));
        // The first try comes before any work, so that a replica which leads at once lists everything only once.
        let Some(first_try) = stop.run_until_cancelled(candidate.try_to_lead()).await else { return Ok(()) };
        let mut work = std::pin::pin!(self.work(&hub_id, stop));
        let mut leader = match first_try {
            Ok(leader) => leader,
            Err(candidate) => tokio::select! {
                Some(leader) = stop.run_until_cancelled(candidate.wait_to_lead()) => leader,
                result = &mut work => return result,
            },
        };
        self.begin_leading(&hub_id);
        let result = tokio::select! {
            result = work => result,
            () = leader.keep_renewing() => return Err(Error::LeaseLost),
        };
        if !matches!(tokio::time::timeout(DRAIN_TIMEOUT, leader.resign()).await, Ok(Ok(()))) {
            warn!("cannot free the Lease; it will expire");
        }
        result
    }

    fn begin_leading(&self, hub_id: &str) {
        info!(hub_id, "leading");
        self.context.metrics.leader.set(1);
        self.context.readiness.send_if_modified(|readiness| {
            let was_standing_by = *readiness == Readiness::Standby;
            if was_standing_by {
                *readiness = Readiness::Starting;
            }
            was_standing_by
        });
        self.context.leadership.begin();
    }

    /// Stands by until the leadership begins, and then leads, until `stop`.
    async fn work(&self, hub_id: &str, stop: &CancellationToken) -> Result<(), Error> {
        let deadline = async {
            stop.cancelled().await;
            info!("stopping");
            self.context.readiness.send_replace(Readiness::Stopping);
            tokio::time::sleep(DRAIN_TIMEOUT).await;
        };
        tokio::select! {
            result = controllers::run(&self.context, hub_id.to_owned(), stop) => result,
            () = deadline => Ok(()),
        }
    }
}

/// The hub's own kubeconfig is the operator's, and is trusted as kubectl would trust it.
async fn find_cluster(kubeconfig: Option<&Path>) -> Result<kube::Config, String> {
    let Some(path) = kubeconfig else {
        return kube::Config::infer().await.map_err(|_| "there is no usable kubeconfig or ServiceAccount".to_owned());
    };
    // A parse error quotes the text around it, which may be a token.
    let explain = |error| match error {
        kube::config::KubeconfigError::Parse(_) => format!("{} is not a valid kubeconfig", path.display()),
        other => other.to_string(),
    };
    let kubeconfig = Kubeconfig::read_from(path).map_err(explain)?;
    kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await.map_err(explain)
}
