//! Connecting to clusters as kubectl would, with the user's own credentials.

use std::path::{Path, PathBuf};
use std::time::Duration;

use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};

use super::error::Error;
use crate::operations::client::NamespacedClient;
use crate::operations::lookup::suggestion;
use crate::runtime::client::{Client, Limits};
use crate::runtime::config::Name;

const LIMITS: Limits = Limits { deadline: Duration::from_secs(30), concurrency: 16, page_size: 250 };

#[derive(clap::Args)]
pub struct ClusterArgs {
    /// The management cluster's kubeconfig [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE", help_heading = "Cluster")]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig's context [default: its current one]
    #[arg(long, global = true, value_name = "NAME", help_heading = "Cluster")]
    context: Option<String>,

    /// The namespace that the hub runs in
    #[arg(long, global = true, env = "YARDMASTER_NAMESPACE", default_value = "yardmaster-system", value_name = "NAME")]
    #[arg(help_heading = "Cluster")]
    pub hub_namespace: Name,
}

#[derive(clap::Args)]
pub struct ScopeArgs {
    /// The namespace [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    pub namespace: Option<Name>,

    /// All namespaces
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    pub all_namespaces: bool,
}

impl ClusterArgs {
    /// For a command that has these in its config file.
    pub fn new(kubeconfig: Option<PathBuf>, hub_namespace: Name) -> Self {
        Self { kubeconfig, context: None, hub_namespace }
    }

    pub async fn client(&self) -> Result<Client, Error> {
        connect(self.config().await?)
    }

    pub async fn client_in(&self, namespace: &str) -> Result<NamespacedClient, Error> {
        let (namespace, hub_namespace) = (namespace.to_owned(), self.hub_namespace.0.clone());
        Ok(NamespacedClient { client: self.client().await?, namespace, hub_namespace, on_behalf_of: None })
    }

    /// The namespace that `scope` selects, or else the context's. Empty for all namespaces.
    pub async fn namespace(&self, scope: &ScopeArgs) -> Result<String, Error> {
        Ok(match &scope.namespace {
            _ if scope.all_namespaces => String::new(),
            Some(name) => name.0.clone(),
            None => self.config().await?.default_namespace,
        })
    }

    /// Reads `file`, or without one, the hub's kubeconfig.
    pub fn read_kubeconfig(&self, file: Option<&Path>) -> Result<Kubeconfig, Error> {
        read_kubeconfig(file.or(self.kubeconfig.as_deref()))
    }

    async fn config(&self) -> Result<kube::Config, Error> {
        find_cluster(self.kubeconfig.as_deref(), self.context.as_deref()).await
    }
}

/// With neither a file nor a context, this falls back to the pod's ServiceAccount.
pub async fn find_cluster(file: Option<&Path>, context: Option<&str>) -> Result<kube::Config, Error> {
    match read_kubeconfig(file) {
        Ok(kubeconfig) => select_context(kubeconfig, context).await,
        Err(error) if file.is_none() && context.is_none() => kube::Config::incluster().or(Err(error)),
        Err(error) => Err(error),
    }
}

fn read_kubeconfig(file: Option<&Path>) -> Result<Kubeconfig, Error> {
    file.map_or_else(Kubeconfig::read, Kubeconfig::read_from).map_err(kubeconfig_error)
}

pub async fn select_context(kubeconfig: Kubeconfig, context: Option<&str>) -> Result<kube::Config, Error> {
    let names = || kubeconfig.contexts.iter().map(|context| &context.name);
    if let Some(unknown) = context.filter(|wanted| names().all(|name| name != wanted)) {
        return Err(format!("the kubeconfig has no context {unknown}{}", suggestion(unknown, names())).into());
    }
    let options = KubeConfigOptions { context: context.map(str::to_owned), ..KubeConfigOptions::default() };
    kube::Config::from_custom_kubeconfig(kubeconfig, &options).await.map_err(kubeconfig_error)
}

pub fn connect(config: kube::Config) -> Result<Client, Error> {
    Ok(Client::unmeasured(config, LIMITS).map_err(|error| format!("cannot use the kubeconfig: {error}"))?)
}

fn kubeconfig_error(error: KubeconfigError) -> Error {
    match error {
        // The parser's message would quote the text around the mistake, which may be a token.
        KubeconfigError::Parse(_) => "the kubeconfig is not valid: check it with `kubectl config view`".into(),
        other => format!("cannot find the cluster: {other}; pass --kubeconfig or --context").into(),
    }
}
