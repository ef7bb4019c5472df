//! `yardmaster console`.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::cluster_access::ClusterArgs;
use super::error::Error;
use crate::operations::lookup;
use crate::runtime::config::Listen;
use crate::runtime::{logging, open_files, shutdown};
use crate::ui::{ConsoleConfig, Login, SignIn, Site, serve};

/// Serve the pages to everyone who signs in with your OpenID Connect provider.
///
/// The chart runs this in the cluster. Kubernetes' RBAC decides what each person sees and may do.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster console --config console.yaml")]
pub struct Args {
    /// A YAML file with the console's address and its provider
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to serve [default: 0.0.0.0:8080]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<Listen>,
}

impl Args {
    pub async fn run(self) -> Result<(), Error> {
        let config = self.config.as_deref().map(ConsoleConfig::load).transpose()?.unwrap_or_default();
        let sign_in = Arc::new(SignIn::new(&config)?);
        logging::init(&config.log);
        open_files::raise_limit();
        let (stop, address) = (shutdown::on_signal()?, self.listen.unwrap_or(config.listen).0);
        let client = ClusterArgs::new(config.kubeconfig, config.namespace.clone()).client().await?;
        let listener =
            TcpListener::bind(address).await.map_err(|error| format!("cannot listen on {address}: {error}"))?;
        info!(address = %listener.local_addr()?, url = sign_in.origin(), "serving the console");
        let _check = AbortOnDropHandle::new(tokio::spawn(check_provider(sign_in.clone())));
        let (login, watcher) = (Login::Provider(sign_in), lookup::watcher(&client)?);
        let site = Site { login, watcher, namespace: String::new(), hub_namespace: config.namespace.0 };
        Ok(serve(listener, site, stop).await?)
    }
}

/// A provider that is down does not keep the console from starting, since the people who are signed in still need it.
async fn check_provider(sign_in: Arc<SignIn>) {
    if let Err(why) = sign_in.check_provider().await {
        warn!("nobody can sign in now: {why}");
    }
}
