//! `yardmaster agent`.

use std::path::PathBuf;

use tracing::info;

use super::cluster_access::find_cluster;
use super::error::Error;
use crate::runtime::config::{Log, LogFormat, Name};
use crate::runtime::object::Key;
use crate::runtime::{logging, shutdown};
use crate::tunnel::{Agent, agent_name};

/// Run on a worker, and dial the hub. `cluster invite` prints its Deployment.
///
/// The agent passes the hub's requests to its own API server, as its own account. It opens no port, and uses the proxy
/// that HTTPS_PROXY names.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster agent edge-7")]
pub struct Args {
    /// The worker's name
    worker: Name,

    /// The namespace of the Secret that came with the invitation
    #[arg(long, default_value = "yardmaster-worker", value_name = "NAME")]
    namespace: Name,

    /// The worker's kubeconfig [default: $KUBECONFIG, ~/.kube/config, or the pod's ServiceAccount]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// How to write logs
    #[arg(long, default_value = "text", value_name = "FORMAT")]
    log_format: LogFormat,
}

impl Args {
    pub async fn run(self) -> Result<(), Error> {
        logging::init(&Log { format: self.log_format, ..Log::default() });
        let (stop, secret) = (shutdown::on_signal()?, Key::new(&self.namespace.0, &agent_name(&self.worker.0)));
        info!(version = env!("CARGO_PKG_VERSION"), %secret, "starting");
        let agent = Agent::new(find_cluster(self.kubeconfig.as_deref(), None).await?, secret)?;
        stop.run_until_cancelled(agent.run()).await;
        Ok(())
    }
}
