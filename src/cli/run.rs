//! `yardmaster run`.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::builder::BoolishValueParser;

use super::error::Error;
use crate::hub::Hub;
use crate::runtime::config::{self, Config, Listen, LogFormat, LogLevel, Name};
use crate::runtime::{logging, shutdown};

/// Run the hub.
///
/// Flags override YARDMASTER_* variables, which override the config file.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  yardmaster run --default-cluster build-eu --listen 127.0.0.1:8080")]
pub struct Args {
    /// The management cluster's kubeconfig [default: $KUBECONFIG, ~/.kube/config, or the pod's ServiceAccount]
    #[arg(long, env = "YARDMASTER_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The hub's namespace, which has the workers' Secrets [default: yardmaster-system]
    #[arg(long, env = "YARDMASTER_NAMESPACE", value_name = "NAME")]
    namespace: Option<Name>,

    /// The worker for stages whose params name no worker
    #[arg(long, env = "YARDMASTER_DEFAULT_CLUSTER", value_name = "NAME")]
    default_cluster: Option<Name>,

    /// Where to serve /metrics, /healthz and /readyz [default: 0.0.0.0:8080]
    #[arg(long, env = "YARDMASTER_LISTEN", value_name = "ADDR")]
    listen: Option<Listen>,

    /// Use leader election: work only while holding the Lease [default: true]
    #[arg(long, env = "YARDMASTER_LEADER_ELECT", value_name = "true|false", hide_possible_values = true)]
    #[arg(num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    leader_elect: Option<bool>,

    /// Run as a shard, which only collects runs and serves buckets, for the workers and buckets labelled
    /// yardmaster.dev/shard=KEY
    #[arg(long, env = "YARDMASTER_SHARD", value_name = "KEY")]
    shard: Option<Name>,

    /// The address at which other replicas reach this one, for workers that dial home [default: 127.0.0.1]
    #[arg(long, env = "POD_IP", value_name = "IP")]
    pod_ip: Option<IpAddr>,

    /// How to write logs [default: text]
    #[arg(long, env = "YARDMASTER_LOG_FORMAT", value_name = "FORMAT")]
    log_format: Option<LogFormat>,

    /// How much to log [default: info]
    #[arg(long, env = "YARDMASTER_LOG_LEVEL", value_name = "LEVEL")]
    log_level: Option<LogLevel>,

    /// A YAML file with these settings and more
    #[arg(long, env = "YARDMASTER_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Args {
    pub async fn run(self) -> Result<(), Error> {
        let config = self.into_config()?;
        logging::init(&config.log);
        let stop = shutdown::on_signal()?;
        Ok(Hub::listen(config).await?.run(stop).await?)
    }

    fn into_config(self) -> Result<Config, config::Error> {
        let mut config = self.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
        config.kubeconfig = self.kubeconfig.or(config.kubeconfig);
        config.namespace = self.namespace.unwrap_or(config.namespace);
        config.default_cluster = self.default_cluster.or(config.default_cluster);
        config.listen = self.listen.unwrap_or(config.listen);
        config.leader_elect = self.leader_elect.unwrap_or(config.leader_elect);
        config.shard = self.shard.or(config.shard);
        config.tunnels.pod_ip = self.pod_ip.unwrap_or(config.tunnels.pod_ip);
        config.log.format = self.log_format.unwrap_or(config.log.format);
        config.log.level = self.log_level.unwrap_or(config.log.level);
        Ok(config)
    }
}
