//! `WorkerCluster`: a registered Tekton cluster.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::names::abridge;
use super::pause::is_same_pause;
use super::{Taint, as_count, labels, quantity};

/// The most bytes that are kept, and shown, of who paused a worker and of why.
const MAX_PAUSE_TEXT: usize = 256;

/// Where a worker's credentials are, and what the hub may do there.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "yardmaster.dev",
    version = "v1alpha1",
    kind = "WorkerCluster",
    doc = "A worker: a Tekton cluster on which the hub runs stages.",
    category = "yardmaster",
    shortname = "worker",
    shortname = "workers",
    status = "WorkerClusterStatus",
    derive = "PartialEq",
    validation = Rule::new("size(self.metadata.name) <= 63")
        .message("a worker's name is also a label value: shorten it to 63 characters"),
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Paused", type_ = "boolean", json_path = ".spec.paused"),
    printcolumn(name = "Version", type_ = "string", json_path = ".status.serverVersion"),
    printcolumn(name = "Active", type_ = "integer", json_path = ".status.activeRuns"),
    printcolumn(name = "Max", type_ = "integer", json_path = ".spec.maxConcurrentRuns"),
    printcolumn(name = "Contact", type_ = "date", json_path = ".status.lastContact"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message")
)]
#[serde(rename_all = "camelCase")]
pub struct WorkerClusterSpec {
    /// The Secret that holds the worker's kubeconfig.
    pub secret_ref: SecretRef,
    /// The kubeconfig's context to use. Default: its current context, or its only one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context: Option<String>,
    /// If set, the hub watches and creates runs only in these namespaces.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "super::schemas::namespaces")]
    pub namespaces: Vec<String>,
    /// While true, no stage starts on this worker and no ReportSource collects from it. Runs under way finish and are
    /// recorded.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    /// The most unfinished runs that the hub has on this worker at one time. Further releases queue, oldest first.
    /// Rollbacks do not queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub max_concurrent_runs: Option<i32>,
    /// Taints, as on nodes. They apply to stages that a placement policy places, but not to stages that name the
    /// worker.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub taints: Vec<Taint>,
}

impl WorkerCluster {
    /// The condition on two registrations of one cluster whose namespaces overlap.
    pub const DUPLICATE: &str = "Duplicate";
    /// The reason of [`Self::DUPLICATE`] on the worker that was registered first.
    pub const OLDER: &str = "OlderRegistration";
    /// The reason of [`Self::DUPLICATE`] on the others.
    pub const YOUNGER: &str = "YoungerRegistration";
    /// The condition of a worker on which the hub may not use some of `spec.namespaces`.
    pub const NAMESPACE_FORBIDDEN: &str = "NamespaceForbidden";

    /// Whether an older registration has the same cluster and namespaces, so that placement must skip this one.
    pub fn is_younger_duplicate(&self) -> bool {
        let mut conditions = self.status.iter().flat_map(|status| &status.conditions);
        conditions.any(|condition| condition.type_ == Self::DUPLICATE && condition.reason == Self::YOUNGER)
    }

    /// The `Ready` condition.
    pub fn ready_condition(&self) -> Option<&Condition> {
        self.status.iter().flat_map(|status| &status.conditions).find(|condition| condition.type_ == "Ready")
    }

    pub fn is_ready(&self) -> bool {
        self.ready_condition().is_some_and(|ready| ready.status == "True")
    }

    /// The worker's state for display: one word, and a sentence that explains it.
    pub fn health_summary(&self) -> (&str, &str) {
        match self.ready_condition() {
            None => ("Unknown", "the hub has yet to see it"),
            Some(ready) if !self.is_ready() => (&ready.reason, &ready.message),
            Some(_) if self.spec.paused => ("Paused", "no stage starts here until it is resumed"),
            Some(ready) => ("Ready", &ready.message),
        }
    }

    /// Such as `paused by ann: node upgrade`, or just `paused` if nobody is known to have made this pause. `None` if
    /// the worker is not paused.
    pub fn pause_summary(&self) -> Option<String> {
        let part = |key: &str, prefix: &str| {
            let text = self.annotations().get(key).filter(|text| !text.is_empty() && self.is_pause_on_record());
            text.map(|text| format!("{prefix}{}", abridge(text, MAX_PAUSE_TEXT))).unwrap_or_default()
        };
        let (by, reason) = (part(labels::PAUSED_BY, " by "), part(labels::PAUSE_REASON, ": "));
        self.spec.paused.then(|| format!("paused{by}{reason}"))
    }

    /// The annotations outlast a resume by `kubectl`, and a restore, which starts the generations again.
    fn is_pause_on_record(&self) -> bool {
        let marked = self.annotations().get(labels::PAUSED_GENERATION).and_then(|mark| mark.rsplit_once('/'));
        marked.is_some_and(|(uid, generation)| {
            self.metadata.uid.as_deref() == Some(uid)
                && generation.parse().is_ok_and(|then| is_same_pause(Some(then), self.metadata.generation))
        })
    }

    /// The merge patch that pauses the worker, and records who did and why.
    pub fn pause_patch(&self, by: Option<&str>, reason: Option<&str>) -> Value {
        let generation = self.metadata.generation.unwrap_or(0).saturating_add((!self.spec.paused).into());
        let [by, reason] = [by, reason].map(|text| text.map(|text| abridge(text.trim(), MAX_PAUSE_TEXT)));
        let mark = format!("{}/{generation}", self.uid().unwrap_or_default());
        let annotations = json!({labels::PAUSED_BY: by, labels::PAUSE_REASON: reason, labels::PAUSED_GENERATION: mark});
        json!({"metadata": {"annotations": annotations}, "spec": {"paused": true}})
    }

    /// The merge patch that undoes [`Self::pause_patch`].
    pub fn resume_patch() -> Value {
        let annotations = json!({labels::PAUSED_BY: null, labels::PAUSE_REASON: null, labels::PAUSED_GENERATION: null});
        json!({"metadata": {"annotations": annotations}, "spec": {"paused": null}})
    }

    /// The number of active runs for display, such as `3`, or `3/10` if the worker has a limit.
    pub fn load_summary(&self) -> String {
        let runs = self.status.as_ref().and_then(|status| status.active_runs).unwrap_or(0);
        self.spec.max_concurrent_runs.map_or(runs.to_string(), |limit| format!("{runs}/{limit}"))
    }

    pub fn not_ready_since(&self) -> Option<jiff::Timestamp> {
        Some(self.ready_condition().filter(|ready| ready.status == "False")?.last_transition_time.0)
    }

    /// Whether `spec.namespaces` lets the hub use the namespace.
    pub fn allows(&self, namespace: &str) -> bool {
        self.spec.namespaces.is_empty() || self.spec.namespaces.iter().any(|allowed| allowed == namespace)
    }

    pub fn run_limit(&self) -> Option<usize> {
        self.spec.max_concurrent_runs.map(as_count)
    }

    /// The key in the worker's shard label. `None` if the hub instance without a key serves it.
    pub fn shard(&self) -> Option<&str> {
        self.labels().get(labels::SHARD).map(String::as_str).filter(|key| !key.is_empty())
    }
}

/// Names the Secret, and the key in it, that has a kubeconfig.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct SecretRef {
    /// The Secret's namespace. Default: the hub's namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), pattern(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub namespace: Option<String>,
    #[schemars(length(max = 253), pattern(r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub name: String,
    /// The key that has the kubeconfig. Default: the first of `kubeconfig`, `value`, `value.yaml` and `config`, or the
    /// only key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

/// The worker's health, versions and load, as the hub last saw them.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkerClusterStatus {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// `Ready` is true while the worker answers probes and the hub's watch on it works. `Duplicate` is present while
    /// another WorkerCluster has the same cluster and overlapping namespaces. `NamespaceForbidden` is present while the
    /// hub may not watch one of `spec.namespaces`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "super::schemas::conditions")]
    pub conditions: Vec<Condition>,
    /// The worker's Kubernetes version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_version: Option<String>,
    /// The versions of `tekton.dev` that the worker serves.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tekton_versions: Vec<String>,
    /// When the worker last answered a probe. Written at most once a minute.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_contact: Option<Time>,
    /// How many unfinished runs this hub has on the worker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active_runs: Option<i64>,
    /// The total resources of the Ready, schedulable nodes. Absent unless the credentials may list nodes and pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,
    /// What identifies the cluster, so that the hub can tell if it is registered twice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity: Option<ClusterIdentity>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ClusterIdentity {
    /// A digest of the server's URL and the proxy's.
    pub address: String,
    /// A digest of the certificate authorities and the server name that the credentials trust.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authority: Option<String>,
    /// The UID of the namespace `kube-system`, if the credentials may read it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Resources {
    /// What the nodes offer to pods.
    pub allocatable: Amounts,
    /// The part of `allocatable` that unfinished pods have not requested.
    pub free: Amounts,
}

/// An amount of CPU and memory.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default)]
pub struct Amounts {
    /// A CPU quantity, such as `7500m`.
    cpu: String,
    /// A memory quantity, such as `30Gi`.
    memory: String,
}

impl Amounts {
    pub fn new(millicores: u64, bytes: u64) -> Self {
        Self { cpu: quantity::from_millicores(millicores), memory: quantity::from_bytes(bytes) }
    }

    /// Zero if the quantity does not parse.
    pub fn millicores(&self) -> u64 {
        quantity::millicores(&self.cpu).unwrap_or(0)
    }

    /// Zero if the quantity does not parse.
    pub fn bytes(&self) -> u64 {
        quantity::bytes(&self.memory).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_names_a_person_only_while_it_must_be_that_persons() {
        let metadata = json!({"name": "eu", "uid": "first", "generation": 4});
        let mut worker = json!({"metadata": metadata, "spec": {"secretRef": {"name": "s"}}});
        let decode = |worker: &Value| serde_json::from_value::<WorkerCluster>(worker.clone()).unwrap();
        assert_eq!(decode(&worker).pause_summary(), None);
        let patch = decode(&worker).pause_patch(Some("ann"), Some("node upgrade\n"));
        json_patch::merge(&mut worker, &patch);

        let cases = [
            ("first", 5, "paused by ann: node upgrade"),
            ("first", 6, "paused by ann: node upgrade"),
            ("first", 7, "paused"),
            ("restored", 5, "paused"),
        ];
        for (uid, generation, expected) in cases {
            json_patch::merge(&mut worker, &json!({"metadata": {"uid": uid, "generation": generation}}));
            assert_eq!(decode(&worker).pause_summary().unwrap(), expected, "{uid} {generation}");
        }
        json_patch::merge(&mut worker, &WorkerCluster::resume_patch());
        assert_eq!((decode(&worker).pause_summary(), decode(&worker).annotations().len()), (None, 0));
    }
}
