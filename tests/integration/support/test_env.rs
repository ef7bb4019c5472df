//! One test's own management cluster, namespaces and relays.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};
use tempfile::TempDir;
use yardmaster::sandbox::{Balancer, Cluster, Relay};

use super::agents::Agent;
use super::clusters::{PooledHubCluster, shared_clusters};
use super::{Hub, Objects, condition, deploy, items, params, rbac, records, text, token_for, user_name};

/// As the value of the param `duration`, this keeps a stage's run going until [`Worker::finish_run`].
pub const FOREVER: &str = "forever";

/// A test usually applies a calendar, starts a hub, applies a release and waits for its status.
pub struct TestEnv {
    pub hub_namespace: String,
    /// The releases' namespace, on the hub and on both workers.
    pub namespace: String,
    /// The relay between the hub and its own cluster.
    pub relay: Relay,
    pub eu: Worker,
    pub us: Worker,
    pub releases: Objects,
    pub calendars: Objects,
    pub templates: Objects,
    pub actions: Objects,
    pub groups: Objects,
    pub freezes: Objects,
    pub reports: Objects,
    pub clusters: Objects,
    pub secrets: Objects,
    /// The hub's config file.
    pub config: Value,
    /// Variables for the hub's environment.
    pub hub_variables: Vec<(&'static str, String)>,
    pub folder: TempDir,
    /// The Kubernetes user as whom the test acts.
    pub user: String,
    pub(super) agents: Vec<Agent>,
    pub(super) agent_service: Option<Balancer>,
    pooled_cluster: PooledHubCluster,
    /// Set by [`Self::switch_hub_cluster`].
    replacement_cluster: Option<Cluster>,
    /// Each running hub has a clone, so the reference count tells whether one runs.
    running_hubs: Arc<()>,
}

pub struct Worker {
    pub cluster: Cluster,
    /// The relay between the hub and this worker.
    pub relay: Relay,
    pub runs: Objects,
    /// The token of the hub's ServiceAccount on this worker, which has only the shipped roles.
    pub token: String,
    namespace: String,
}

impl TestEnv {
    /// An environment with the workers `eu` and `us` registered, and `eu` as the default cluster. No hub runs yet.
    pub async fn new() -> Self {
        Self::in_namespace(|number| format!("team-{number}")).await
    }

    /// `name_namespace` names the releases' namespace, given a number that no other test has.
    pub(super) async fn in_namespace(name_namespace: impl FnOnce(u32) -> String) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let (hub_namespace, namespace) = (format!("system-{number}"), name_namespace(number));
        let shared = shared_clusters().await;
        let pooled_cluster = shared.borrow_hub_cluster(format!("hub-{number}")).await;
        let (hub, [eu, us]) = (&pooled_cluster.cluster, &shared.workers);
        for (cluster, name) in [(hub, &hub_namespace), (hub, &namespace), (eu, &namespace), (us, &namespace)] {
            Objects::new(cluster, "v1", "", "Namespace").apply(name, json!({})).await;
        }

        let (relay, folder) = (hub.relay().await.unwrap(), TempDir::new().unwrap());
        let kubeconfig = folder.path().join("kubeconfig");
        let token = rbac::create_hub_account(hub, &hub_namespace).await;
        rbac::share_secrets(hub, &hub_namespace, &namespace).await;
        std::fs::write(&kubeconfig, relay.kubeconfig(&token)).unwrap();
        let env = Self {
            config: json!({
                "kubeconfig": kubeconfig,
                "namespace": hub_namespace,
                "defaultCluster": "eu",
                "listen": "127.0.0.1:0",
                "leaderElect": false,
                "log": {"format": "json", "level": "trace"},
                "collector": {"interval": "1s"},
            }),
            hub_variables: Vec::new(),
            eu: Worker::new(eu, &namespace).await,
            us: Worker::new(us, &namespace).await,
            releases: Objects::yardmaster(hub, &namespace, "ReleaseEvent"),
            calendars: Objects::yardmaster(hub, &namespace, "ReleaseCalendar"),
            templates: Objects::new(hub, "v1", &namespace, "ConfigMap"),
            actions: Objects::yardmaster(hub, &namespace, "ReleaseAction"),
            groups: Objects::yardmaster(hub, &namespace, "ReleaseGroup"),
            freezes: Objects::yardmaster(hub, "", "ReleaseFreeze"),
            user: user_name(hub).await,
            reports: Objects::yardmaster(hub, &namespace, "PipelineRunReport"),
            clusters: Objects::yardmaster(hub, "", "WorkerCluster"),
            secrets: Objects::new(hub, "v1", &hub_namespace, "Secret"),
            hub_namespace,
            namespace,
            relay,
            folder,
            pooled_cluster,
            agents: Vec::new(),
            agent_service: None,
            replacement_cluster: None,
            running_hubs: Arc::default(),
        };
        env.register_worker("eu", &env.eu.kubeconfig()).await;
        env.register_worker("us", &env.us.kubeconfig()).await;
        env
    }

    pub fn hub_cluster(&self) -> &Cluster {
        self.replacement_cluster.as_ref().unwrap_or(&self.pooled_cluster.cluster)
    }

    pub fn revisions(&self) -> Objects {
        Objects::yardmaster(self.hub_cluster(), &self.hub_namespace, "ReleaseRevision")
    }

    pub async fn hub_id(&self) -> String {
        let config_maps = Objects::new(self.hub_cluster(), "v1", &self.hub_namespace, "ConfigMap");
        text(&config_maps.get("yardmaster-hub").await["data"]["id"]).to_owned()
    }

    /// Cuts the hub off from its cluster, and points the test at `hub` instead. No objects are copied.
    pub fn switch_hub_cluster(&mut self, hub: &Cluster) {
        self.relay.cut();
        let objects = |kind| Objects::yardmaster(hub, &self.namespace, kind);
        [self.releases, self.calendars, self.actions, self.groups, self.reports] =
            ["ReleaseEvent", "ReleaseCalendar", "ReleaseAction", "ReleaseGroup", "PipelineRunReport"].map(objects);
        [self.freezes, self.clusters] =
            ["ReleaseFreeze", "WorkerCluster"].map(|kind| Objects::yardmaster(hub, "", kind));
        self.templates = Objects::new(hub, "v1", &self.namespace, "ConfigMap");
        self.secrets = Objects::new(hub, "v1", &self.hub_namespace, "Secret");
        self.replacement_cluster = Some(hub.clone());
    }

    /// Installs the manifest and the hub's ServiceAccount on the current management cluster, and points the hub's
    /// config at it.
    pub async fn install_manifest(&mut self) {
        let hub = self.hub_cluster().clone();
        hub.apply(deploy::MANIFEST).await.unwrap();
        let token = rbac::create_hub_account(&hub, &self.hub_namespace).await;
        self.relay = hub.relay().await.unwrap();
        std::fs::write(text(&self.config["kubeconfig"]), self.relay.kubeconfig(&token)).unwrap();
    }

    /// Does what the chart does for an entry of `secretNamespaces`. The test's namespace is one already.
    pub async fn share_secrets(&self, namespace: &str) {
        rbac::share_secrets(self.hub_cluster(), &self.hub_namespace, namespace).await;
    }

    /// Starts a hub, as the chart's ServiceAccount, and returns at once.
    pub async fn spawn_hub(&self) -> Hub {
        for source in ["argoCd", "clusterApi"] {
            for namespace in items(&self.config["discovery"][source]["namespaces"]) {
                self.share_secrets(text(namespace)).await;
            }
        }
        let path = self.folder.path().join("config.yaml");
        std::fs::write(&path, self.config.to_string()).unwrap();
        let hub = Hub::spawn_with_variables(&path, &self.hub_variables, self.running_hubs.clone()).await;
        if let Some((service, address)) = self.agent_service.as_ref().zip(hub.agents_address.clone()) {
            service.add(address);
        }
        hub
    }

    /// Starts a hub and waits until it is connected to both workers.
    pub async fn start_hub(&self) -> Hub {
        let hub = self.spawn_hub().await;
        for name in ["eu", "us"] {
            hub.until_metric(&format!("cluster_up{{cluster=\"{name}\"}}"), |up| up == 1.0).await;
            self.until_cluster(name, "Connected").await;
        }
        hub
    }

    pub async fn register_worker(&self, name: &str, kubeconfig: &str) {
        let labels = json!({"yardmaster.dev/cluster": name, "region": name});
        self.secrets
            .apply(name, json!({"metadata": {"labels": labels}, "stringData": {"kubeconfig": kubeconfig}}))
            .await;
    }

    /// Applies the calendar `shop`, with plain stages.
    pub async fn apply_calendar(&self, stages: &[&str]) {
        self.apply_calendar_with(
            json!({"pipelines": stages.iter().map(|name| json!({"name": name})).collect::<Value>()}),
        )
        .await;
    }

    /// Applies the calendar `shop`, with a [`stage_template`] for each stage and rollback.
    pub async fn apply_calendar_with(&self, mut spec: Value) {
        let names = items(&spec["pipelines"])
            .iter()
            .flat_map(|stage| [&stage["name"], &stage["rollback"]])
            .filter_map(Value::as_str);
        self.templates
            .apply("stages", json!({"data": names.map(|name| (name, stage_template(name, ""))).collect::<Value>()}))
            .await;
        spec["templateRef"] = json!({"name": "stages"});
        self.calendars.apply("shop", json!({"spec": spec})).await;
        self.until_calendar_is_seen().await;
    }

    /// If a hub runs, waits until it has seen the calendar and its templates. The hub watches each kind separately, so
    /// it could otherwise see a later release first.
    async fn until_calendar_is_seen(&self) {
        if Arc::strong_count(&self.running_hubs) > 1 {
            let version = self.templates.get("stages").await["metadata"]["resourceVersion"].take();
            let is_seen = |calendar: &Value| {
                let status = &calendar["status"];
                status["observedGeneration"] == calendar["metadata"]["generation"]
                    && status["templateVersion"] == version
            };
            self.calendars.until("shop", "has been seen", is_seen).await;
        }
    }

    pub async fn set_template(&self, key: &str, template: &str) {
        self.templates.merge("stages", json!({"data": {key: template}})).await;
        self.until_calendar_is_seen().await;
    }

    /// Creates or edits a release of the calendar `shop`.
    pub async fn apply_release(&self, name: &str, values: &[(&str, &str)]) {
        self.apply_release_with(name, values, json!({})).await;
    }

    pub async fn apply_release_with(&self, name: &str, values: &[(&str, &str)], mut spec: Value) {
        (spec["calendar"], spec["params"]) = (json!("shop"), params(values));
        // The admission policy makes whoever edits a release one of its authors.
        if spec["authors"].is_null() && self.releases.get(name).await.is_object() {
            spec["authors"] = json!([self.user]);
        }
        self.releases.apply(name, json!({"spec": spec})).await;
    }

    /// Runs the release `on-<cluster>` on that worker, and waits until it has completed.
    pub async fn run_a_release_on(&self, cluster: &str) {
        self.apply_calendar(&["deploy"]).await;
        self.apply_release(&format!("on-{cluster}"), &[("_cluster", cluster)]).await;
        self.until_phase(&format!("on-{cluster}"), "Completed").await;
    }

    /// Sets these params, and moves the release to the calendar as the hub last saw it.
    pub async fn amend(&self, release: &str, values: &[(&str, &str)]) {
        let mut spec = json!({"latestCalendar": true});
        if !values.is_empty() {
            spec["params"] = params(values);
        }
        self.take_action("Amend", release, spec).await.unwrap();
    }

    /// Takes an action, with `spec` as its further fields. If it is refused, returns why.
    pub async fn take_action(&self, action: &str, release: &str, spec: Value) -> Result<(), String> {
        let name = self.create_action(action, release, spec).await;
        let status = &self.actions.until(&name, "is decided", |action| action["status"].is_object()).await["status"];
        if status["phase"] == "Applied" { Ok(()) } else { Err(text(&status["message"]).to_owned()) }
    }

    /// Creates the action, and returns its name without waiting for a hub.
    pub async fn create_action(&self, action: &str, release: &str, mut spec: Value) -> String {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("action-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        (spec["action"], spec["release"], spec["by"]) = (json!(action), json!(release), json!(self.user));
        self.actions.apply(&name, json!({"spec": spec})).await;
        name
    }

    /// Waits until the release needs an approval, and returns its digest.
    pub async fn until_approval_needed(&self, release: &str) -> Value {
        let needs_approval = |release: &Value| release["status"]["waiting"]["reason"] == "Approval";
        self.releases.until(release, "needs an approval", needs_approval).await["status"]["waiting"]["digest"].clone()
    }

    pub async fn approve(&self, release: &str) {
        self.take_action("Approve", release, json!({"digest": self.until_approval_needed(release).await}))
            .await
            .unwrap();
    }

    /// Waits until nothing more will run, not even a rollback.
    pub async fn until_finished(&self, release: &str) -> Value {
        self.releases.until(release, "has finished", |release| condition(release, "Finished")["status"] == "True").await
    }

    /// Every run that ever began on `eu`, in order, as `owner stage`. A group is called `group`.
    pub fn start_order(&self) -> Vec<String> {
        let line = |run: Value| {
            let annotation = |key| run["metadata"]["annotations"][format!("yardmaster.dev/{key}")].as_str();
            format!(
                "{} {}",
                annotation("release").unwrap_or("group"),
                annotation("rollback").or(annotation("stage")).unwrap()
            )
        };
        self.eu.started_runs().into_iter().map(line).collect()
    }

    pub async fn until_phase(&self, release: &str, phase: &str) -> Value {
        self.releases.until(release, &format!("is {phase}"), |release| release["status"]["phase"] == phase).await
    }

    /// Waits until the release waits with `reason`, and returns the message.
    pub async fn until_waiting(&self, release: &str, reason: &str) -> String {
        let is_waiting = |release: &Value| release["status"]["waiting"]["reason"] == reason;
        let release = self.releases.until(release, &format!("waits with {reason}"), is_waiting).await;
        text(&release["status"]["waiting"]["message"]).to_owned()
    }

    /// Waits until the stage's run has started, and returns the run's name.
    pub async fn until_running(&self, release: &str, stage: &str) -> String {
        let running = |release: &Value| {
            let is_running =
                |run: &&Value| run["pipeline"] == stage && run["status"] == "Running" && run["startTime"].is_string();
            records(release).iter().find(is_running).map(|run| text(&run["name"]).to_owned())
        };
        running(&self.releases.until(release, &format!("runs {stage}"), |release| running(release).is_some()).await)
            .unwrap()
    }

    /// Waits until the worker's `Ready` condition has this reason, and returns its message.
    pub async fn until_cluster(&self, name: &str, reason: &str) -> String {
        let cluster = self
            .clusters
            .until(name, &format!("is {reason}"), |cluster| condition(cluster, "Ready")["reason"] == reason)
            .await;
        text(&condition(&cluster, "Ready")["message"]).to_owned()
    }

    /// Every run of the release that the workers saw begin, as `stage@cluster`. Those on `eu` come first.
    pub fn started_stages(&self, release: &str) -> Vec<String> {
        let mut starts = Vec::new();
        for worker in [&self.eu, &self.us] {
            let stages = worker
                .started_runs_of(release)
                .into_iter()
                .map(|run| run["metadata"]["annotations"]["yardmaster.dev/stage"].clone());
            starts.extend(stages.map(|stage| format!("{}@{}", text(&stage), worker.cluster.name())));
        }
        starts
    }

    /// Waits until the object has an Event with the reason `last`, and returns the reasons of all its Events.
    pub async fn until_event(&self, namespace: &str, object: &str, last: &str) -> Vec<String> {
        let reasons = |events: &[Value]| {
            let own = events.iter().filter(|event| event["involvedObject"]["name"] == object);
            own.map(|event| text(&event["reason"]).to_owned()).collect::<Vec<_>>()
        };
        let events = Objects::new(self.hub_cluster(), "v1", namespace, "Event");
        reasons(
            &events
                .until_list(&format!("include {last}"), |events| reasons(events).iter().any(|reason| reason == last))
                .await,
        )
    }
}

impl Worker {
    pub(super) async fn new(cluster: &Cluster, namespace: &str) -> Self {
        let runs = Objects::new(cluster, "tekton.dev/v1", namespace, "PipelineRun");
        rbac::until_may(cluster, "yardmaster-worker:yardmaster", "", "list nodes").await;
        let token = token_for(cluster, "yardmaster-worker", "yardmaster").await;
        Self {
            cluster: cluster.clone(),
            relay: cluster.relay().await.unwrap(),
            runs,
            token,
            namespace: namespace.to_owned(),
        }
    }

    pub fn kubeconfig(&self) -> String {
        self.relay.kubeconfig(&self.token)
    }

    pub fn objects(&self, api_version: &str, kind: &str) -> Objects {
        Objects::new(&self.cluster, api_version, &self.namespace, kind)
    }

    /// The runs that began here, as they were then.
    pub fn started_runs(&self) -> Vec<Value> {
        self.cluster
            .starts()
            .into_iter()
            .filter(|start| start.namespace == self.namespace)
            .map(|start| start.object)
            .collect()
    }

    pub fn started_runs_of(&self, release: &str) -> Vec<Value> {
        self.started_runs()
            .into_iter()
            .filter(|run| run["metadata"]["annotations"]["yardmaster.dev/release"] == release)
            .collect()
    }

    /// Ends a run that would go on for ever.
    pub async fn finish_run(&self, run: &str) {
        self.runs.merge(run, json!({"metadata": {"annotations": {"sandbox.yardmaster.dev/duration": "0s"}}})).await;
        self.runs.until(run, "has ended", |run| run["status"]["completionTime"].is_string()).await;
    }

    /// Waits until no run on this worker has a finalizer or is pending, and returns the runs.
    pub async fn until_cleaned_up(&self) -> Vec<Value> {
        let is_cleaned_up = |run: &Value| {
            items(&run["metadata"]["finalizers"]).is_empty() && run["spec"]["status"] != "PipelineRunPending"
        };
        self.runs.until_list("have no finalizer", |runs| runs.iter().all(is_cleaned_up)).await
    }
}

/// A stage's template, with `spec` as further lines of its spec. It passes the params `duration`, `outcome`, `results`
/// and `straggler` to the simulator. A param that ends in `_<stage>` overrides those for that stage.
pub fn stage_template(name: &str, spec: &str) -> String {
    let defaults = [("duration", "0s"), ("outcome", "Succeeded"), ("results", "{}"), ("straggler", "false")];
    let annotations = defaults.map(|(key, default)| {
        format!("    sandbox.yardmaster.dev/{key}: {{{{ coalesce (index . \"{key}_{name}\") .{key} {default:?} }}}}\n")
    });
    let (head, pipeline) = ("apiVersion: tekton.dev/v1\nkind: PipelineRun", "pipelineSpec: {tasks: [{name: work}]}");
    format!("{head}\nmetadata:\n  annotations:\n{}spec:\n  {pipeline}\n  {spec}\n", annotations.concat())
}
