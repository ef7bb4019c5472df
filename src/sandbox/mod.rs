//! A local fleet: real API servers on loopback, with a simulator playing Tekton's side.
//!
//! Start with [`Programs::ensure`] and [`Sandbox::start`], then add a [`Cluster`] for the hub and
//! one for each worker. A [`Relay`] in front of a cluster breaks its network on demand.

mod agent_address;
mod cluster;
mod endpoint;
mod error;
mod guard;
mod manifest;
mod programs;
mod relay;
mod s3;
mod servers;
mod simulator;

use std::path::Path;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

pub use self::agent_address::AgentAddress;
pub use self::cluster::Cluster;
pub use self::error::Error;
pub(crate) use self::guard::Process;
pub use self::programs::{Programs, Tool};
pub use self::relay::{ApiCall, Balancer, RefusalGuard, Relay, RelayFault, Trap};
pub use self::s3::S3Server;
use self::servers::Servers;
pub use self::simulator::RunStart;
pub(crate) use self::simulator::is_finished;

/// One etcd, the API servers above it and the private folder that they write to.
///
/// Dropping it ends the processes and removes the folder, blocking briefly. Both also happen when
/// this process ends without dropping it, however it ends.
pub struct Sandbox {
    // Dropped first, so that no simulator complains about a server that has gone.
    simulators: Mutex<Vec<AbortOnDropHandle<()>>>,
    servers: Servers,
}

impl Sandbox {
    /// Starts etcd. The sandbox has no cluster yet.
    pub async fn start(programs: &Programs) -> Result<Self, Error> {
        Ok(Self { simulators: Mutex::default(), servers: Servers::start(programs).await? })
    }

    /// Makes each cluster that is added later compact etcd's history at this interval.
    pub(crate) fn compact_every(&mut self, interval: Duration) {
        self.servers.extra_api_server_flags.push(format!("--etcd-compaction-interval={}s", interval.as_secs()));
    }

    /// Makes each cluster that is added later ask the webhook in this kubeconfig about every unknown token.
    pub fn authenticate_with_webhook(&mut self, kubeconfig: &Path) {
        self.servers.extra_api_server_flags.extend([
            format!("--authentication-token-webhook-config-file={}", kubeconfig.display()),
            "--authentication-token-webhook-cache-ttl=0s".to_owned(),
        ]);
    }

    /// Kills the cluster's API server, starts it again and waits until it is ready.
    pub(crate) async fn restart(&self, cluster: &Cluster) -> Result<(), Error> {
        self.servers.restart_api_server(&cluster.endpoint).await
    }

    /// Runs a program in the private folder, with only `env` for its environment. Drop it before the sandbox.
    pub(crate) fn run(
        &self,
        name: &str,
        program: &Path,
        arguments: Vec<String>,
        env: servers::Environment,
    ) -> Result<Process, Error> {
        self.servers.run(name, program, arguments, env)
    }

    /// Adds a plain API server and waits until it is ready.
    pub async fn add_cluster(&self, name: &str) -> Result<Cluster, Error> {
        let endpoint = self.servers.add_api_server(name).await?;
        Ok(Cluster::new(endpoint, self.servers.admin_token()))
    }

    /// Adds an API server with Tekton's kinds and the simulator, which runs on the caller's runtime.
    pub async fn add_worker(&self, name: &str) -> Result<Cluster, Error> {
        let cluster = self.add_cluster(name).await?;
        manifest::apply(&cluster.client()?, simulator::definitions()).await?;
        let simulator = tokio::spawn(simulator::run(cluster.client()?, cluster.history()));
        self.simulators.lock().push(AbortOnDropHandle::new(simulator));
        Ok(cluster)
    }

    /// The private folder. It holds the programs' logs, and whatever the caller puts there.
    pub fn dir(&self) -> &Path {
        self.servers.dir()
    }

    /// Returns once every process is gone and the folder is removed.
    pub async fn stop(self) {
        // A task that the runtime refuses to run is dropped, which does the same work.
        let _ = tokio::task::spawn_blocking(move || drop(self)).await;
    }
}
