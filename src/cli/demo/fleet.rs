//! The demo's clusters, and the steps that a user would take on them.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use futures::TryStreamExt;
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::api::DynamicObject;
use kube::config::Kubeconfig;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use crate::api::{PipelineRunReport, ReleaseEvent, WorkerCluster, labels};
use crate::cli::cluster_access::connect;
use crate::cli::crds;
use crate::cli::error::Error;
use crate::runtime::cache::Cache;
use crate::runtime::client::{Client, Selector};
use crate::runtime::config::{Collector, Config, Interval, Listen, Name};
use crate::runtime::object::{Object, text_at};
use crate::runtime::object_watch::Watcher;
use crate::sandbox::{AgentAddress, Cluster, Programs, Sandbox};
use crate::tunnel::{Agent, HubAddress, Invitation};

pub const WORKERS: [&str; 3] = ["build-eu", "staging-eu", "prod-eu"];

/// The worker that the hub has no credentials for.
pub const DIALS_HOME: &str = "prod-eu";

/// The users who may approve the teams' releases. Each has a context of that name in the demo's kubeconfig.
pub const APPROVERS: [&str; 2] = ["ann", "bob"];

const CALENDAR: &str = include_str!("../../../config/merge-to-production/calendar.yaml");
const HOLIDAYS: &str = include_str!("../../../config/merge-to-production/holidays.yaml");
const TEAMS: &str = include_str!("../../../config/merge-to-production/teams.yaml");
const PIPELINES: &str = include_str!("../../../config/merge-to-production/pipelines.yaml");

// The guides to placement and to a weekly release build on these, in the namespace `default`.
const SHOP_PIPELINE: &str = include_str!("../../../config/samples/pipeline.yaml");
const SHOP_CALENDAR: &str = include_str!("../../../config/samples/calendar.yaml");

const INSTALLATION: &str = include_str!("../../../deploy/install.yaml");

pub struct DemoFleet {
    hub: Cluster,
    workers: Vec<Cluster>,
    pub agent_address: AgentAddress,
    kubectl: PathBuf,
    /// Holds a kubeconfig for each cluster.
    folder: PathBuf,
}

impl DemoFleet {
    pub async fn start(programs: &Programs, sandbox: &Sandbox) -> Result<Self, Error> {
        let (hub, workers) =
            tokio::try_join!(start_hub(sandbox), try_join_all(WORKERS.map(|name| start_worker(sandbox, name))))?;
        let agent_address = AgentAddress::new(sandbox.dir()).await?;
        let fleet = Self { hub, workers, agent_address, kubectl: programs.kubectl(), folder: sandbox.dir().to_owned() };
        let mut contexts = Kubeconfig::from_yaml(&fleet.hub.kubeconfig())?;
        for worker in &fleet.workers {
            std::fs::write(fleet.kubeconfig_path(worker.name()), worker.kubeconfig())?;
            contexts = contexts.merge(Kubeconfig::from_yaml(&worker.kubeconfig())?)?;
        }
        for name in APPROVERS {
            contexts = contexts.merge(fleet.kubeconfig_of(name)?)?;
        }
        std::fs::write(fleet.kubeconfig_path(fleet.hub.name()), serde_saphyr::to_string(&contexts)?)?;
        Ok(fleet)
    }

    pub fn hub_config(&self) -> Result<Config, Error> {
        Ok(Config {
            tunnels: serde_json::from_value(self.agent_address.config.clone())?,
            kubeconfig: Some(self.kubeconfig_path(self.hub.name())),
            default_cluster: WORKERS.first().map(|name| Name((*name).to_owned())),
            listen: Listen((Ipv4Addr::LOCALHOST, 0).into()),
            // One replica needs no Lease, and a laptop that sleeps would lose it.
            leader_elect: false,
            // Short enough that the collector makes a few passes during the release.
            collector: Collector { interval: Interval(Duration::from_secs(2)) },
            ..Config::default()
        })
    }

    /// Gives the worker [`DIALS_HOME`] its invitation, and returns its agent.
    pub async fn invite_worker(&self, user: &Watcher) -> Result<Agent, Error> {
        let (worker, config) = (self.workers.iter().find(|it| it.name() == DIALS_HOME), &self.agent_address.config);
        let worker = worker.ok_or("no worker dials home")?.config()?;
        let [url, authority] = ["/url", "/ca"].map(|key| text_at(config, key).to_owned());
        let invitation = Invitation::new(DIALS_HOME, jiff::Timestamp::now() + Duration::from_secs(3600))?;
        let for_hub = invitation.hub_secret(serde_json::from_value(json!({"metadata": metadata_of(DIALS_HOME)}))?)?;
        let for_agent = invitation.agent_secret("default", &HubAddress { url, authority });
        user.client.objects::<Secret>(&Config::default().namespace.0).create::<Secret>(&for_hub).await?;
        connect(worker.clone())?.collection_of(&for_agent).create::<Secret>(&for_agent).await?;
        Ok(Agent::new(worker, for_agent.key())?)
    }

    /// Creates the other workers' Secrets, and shows the workers once all are ready.
    pub async fn register_workers(&self, user: &Watcher) -> Result<String, Error> {
        let secrets = user.client.objects::<Secret>(&Config::default().namespace.0);
        for worker in self.workers.iter().filter(|worker| worker.name() != DIALS_HOME) {
            let data = json!({"kubeconfig": worker.kubeconfig()});
            secrets.create::<Secret>(&json!({"metadata": metadata_of(worker.name()), "stringData": data})).await?;
        }
        wait_for_count(user, WORKERS.len(), WorkerCluster::is_ready).await?;
        self.kubectl(&["get", "workerclusters"]).await
    }

    /// A client of the management cluster that acts as one of the [`APPROVERS`].
    pub fn client_of(&self, approver: &str) -> Result<Client, Error> {
        let mut config = self.hub.config()?;
        config.auth_info.impersonate = Some(approver.to_owned());
        connect(config)
    }

    /// Makes every deployment of this version to production fail.
    pub async fn break_production_for(&self, namespace: &str, version: &str) -> Result<(), Error> {
        let script = format!("sandbox.yardmaster.dev/fail-if=version={version}");
        self.kubectl(&["--context=prod-eu", "-n", namespace, "annotate", "pipeline", "deploy", &script]).await.map(drop)
    }

    /// The reports of a release's runs, as kubectl shows them.
    pub async fn reports(&self, user: &Watcher, release: &ReleaseEvent) -> Result<String, Error> {
        let (namespace, name) = (release.namespace().unwrap_or_default(), release.name_any());
        let runs = release.execution().pipeline_runs.iter().filter(|record| record.uid.is_some()).count();
        let has_ended = |report: &PipelineRunReport| {
            report.labels().get(labels::RELEASE) == Some(&name)
                && report.status.as_ref().is_some_and(|status| status.phase.has_ended())
        };
        wait_for_count(user, runs, has_ended).await?;
        let selector = format!("{}={name}", labels::RELEASE);
        self.kubectl(&["get", "reports", "-n", &namespace, "-l", &selector, "--sort-by=.status.startTime"]).await
    }

    /// The commands that point a shell at the fleet.
    pub fn shell_setup(&self) -> [String; 2] {
        let quoted = |path: &std::path::Path| format!("'{}'", path.display().to_string().replace('\'', r"'\''"));
        let programs = [self.kubectl.clone()].into_iter().chain(std::env::current_exe());
        let programs = programs.filter_map(|program| program.parent().map(quoted)).collect::<Vec<_>>().join(":");
        let kubeconfig = quoted(&self.kubeconfig_path(self.hub.name()));
        [format!("export KUBECONFIG={kubeconfig}"), format!("export PATH=\"$PATH\":{programs}")]
    }

    /// A context in which the administrator impersonates `user` on the management cluster.
    fn kubeconfig_of(&self, user: &str) -> Result<Kubeconfig, Error> {
        Ok(serde_json::from_value(json!({
            "users": [{"name": user, "user": {"token": self.hub.admin_token(), "as": user}}],
            "contexts": [{"name": user, "context": {"cluster": self.hub.name(), "user": user}}],
        }))?)
    }

    fn kubeconfig_path(&self, cluster: &str) -> PathBuf {
        self.folder.join(format!("{cluster}.kubeconfig"))
    }

    /// Runs kubectl on the management cluster. Returns the command and its output, as a terminal would show them.
    pub async fn kubectl(&self, arguments: &[&str]) -> Result<String, Error> {
        let mut command = tokio::process::Command::new(&self.kubectl);
        command
            .env("KUBECONFIG", self.kubeconfig_path(self.hub.name()))
            .env("KUBECACHEDIR", self.folder.join("kubectl-cache"));
        let output = command.args(arguments).kill_on_drop(true).output().await?;
        if !output.status.success() {
            return Err(format!("kubectl failed: {}", String::from_utf8_lossy(&output.stderr)).into());
        }
        Ok(format!("\n$ kubectl {}\n{}", arguments.join(" "), String::from_utf8_lossy(&output.stdout)))
    }
}

fn metadata_of(worker: &str) -> Value {
    json!({"name": worker, "labels": {labels::CLUSTER: worker, "tier": worker.split('-').next()}})
}

async fn start_hub(sandbox: &Sandbox) -> Result<Cluster, Error> {
    let hub = sandbox.add_cluster("hub").await?;
    let namespace =
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": Config::default().namespace.0}});
    for manifest in [&crds::manifest()?, &namespace.to_string(), SHOP_CALENDAR, CALENDAR, HOLIDAYS, TEAMS] {
        hub.apply(manifest).await?;
    }
    // Without the admission policies, a stage with an `approvalPolicy` cannot start.
    for object in serde_saphyr::from_multiple::<Value>(INSTALLATION)? {
        let kind = text_at(&object, "/kind");
        if kind.starts_with("ValidatingAdmissionPolicy") || kind == "ClusterRole" {
            hub.apply(&object.to_string()).await?;
        }
    }
    hub.apply(&approver_binding().to_string()).await?;
    Ok(hub)
}

fn approver_binding() -> Value {
    let group = "rbac.authorization.k8s.io";
    json!({
        "apiVersion": format!("{group}/v1"),
        "kind": "ClusterRoleBinding",
        "metadata": {"name": "approvers"},
        "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": "yardmaster-approve"},
        "subjects": APPROVERS.map(|name| json!({"apiGroup": group, "kind": "User", "name": name})),
    })
}

/// Every worker gets every Pipeline, so that a release can be sent to any of them.
async fn start_worker(sandbox: &Sandbox, name: &str) -> Result<Cluster, Error> {
    let worker = sandbox.add_worker(name).await?;
    for manifest in [SHOP_PIPELINE, TEAMS] {
        worker.apply(manifest).await?;
    }
    for team in serde_saphyr::from_multiple::<Namespace>(TEAMS)? {
        for mut object in serde_saphyr::from_multiple::<DynamicObject>(PIPELINES)? {
            object.metadata.namespace = Some(team.name_any());
            worker.apply(&serde_json::to_string(&object)?).await?;
        }
    }
    Ok(worker)
}

/// Waits until `count` objects of kind `K` pass `test`.
async fn wait_for_count<K>(user: &Watcher, count: usize, test: impl Fn(&K) -> bool) -> Result<(), Error>
where
    K: Object + Resource<DynamicType = ()>,
{
    let mut changes = std::pin::pin!(user.watch::<K>("", Selector::default()).into_stream());
    let mut cache = Cache::default();
    while let Some(change) = changes.try_next().await? {
        cache.apply(change);
        if cache.objects().filter(|object| test(object)).count() >= count {
            break;
        }
    }
    Ok(())
}
