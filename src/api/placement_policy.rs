//! `PlacementPolicy` and `ClusterPlacementPolicy`: how the workers for a stage are chosen.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::Toleration;
use super::verify::Verify;

/// Which workers may run a stage, and how many of them do.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "yardmaster.dev",
    version = "v1alpha1",
    kind = "PlacementPolicy",
    doc = "Chooses the workers for each stage in its namespace whose `_placement` param names it.",
    namespaced,
    category = "yardmaster",
    derive = "PartialEq",
    printcolumn(name = "Mode", type_ = "string", json_path = ".spec.schedulingMode"),
    printcolumn(name = "Selector", type_ = "string", json_path = ".spec.clusterSelector"),
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".spec.replicas"),
    printcolumn(name = "Profile", type_ = "string", json_path = ".spec.schedulingProfile"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.replicas) == (self.schedulingMode == 'Divide')",
    "message": "Divide, and no other schedulingMode, needs replicas: set both, or neither"
}, {
    "rule": "!has(self.rollout) || self.schedulingMode != 'Single'",
    "message": "a rollout needs several runs: set schedulingMode to Duplicate or Divide"
}, {
    "rule": "!has(self.autoMigration) || self.schedulingMode != 'Duplicate'",
    "message": "a Duplicate run belongs to its cluster, and cannot move: remove autoMigration"
}]))]
pub struct PlacementPolicySpec {
    /// Labels that a worker must have.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 64))]
    pub cluster_selector: BTreeMap<String, String>,
    /// If set, a worker must match at least one of these terms.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub cluster_affinity: Vec<Term>,
    /// Each term that a worker matches adds its `weight` to the worker's score.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub preferred_affinity: Vec<PreferredTerm>,
    /// The worker taints that the stage tolerates, as for pods.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub tolerations: Vec<Toleration>,
    /// If set, the stage runs only on these workers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(
        length(max = 1000),
        extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["cluster"])
    )]
    pub placement: Vec<ListedCluster>,
    /// `Single`: one run, on the best worker. `Duplicate`: one run on each worker. `Divide`: `replicas` runs, spread
    /// over the workers.
    #[serde(default)]
    pub scheduling_mode: SchedulingMode,
    /// The most workers that one stage uses.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub max_clusters: Option<i32>,
    /// For `Divide`: how many runs the stage has.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 900))]
    pub replicas: Option<i32>,
    /// For `Divide`: `Spread` shares the runs out by weight, and `Binpack` fills one worker after another.
    #[serde(default)]
    pub replicas_strategy: ReplicasStrategy,
    /// For `Duplicate` and `Divide`: the order and pace of the runs. Default: all runs start at once, and one failure
    /// fails the stage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout: Option<Rollout>,
    /// How much of a worker's free resources one run needs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_request: Option<ResourceRequest>,
    /// If true, prefer the worker that ran the previous stage. Default: true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sticky: Option<bool>,
    /// The SchedulingProfile that says which plugins decide.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub scheduling_profile: Option<String>,
    /// When the hub chooses a worker again for a run that it has not claimed yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reschedule_policy: Option<ReschedulePolicy>,
    /// When the hub moves a run that may have started to another worker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_migration: Option<AutoMigration>,
    /// If true, the hub copies nothing to the workers, even objects labelled `yardmaster.dev/follow`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub disable_follower_scheduling: bool,
}

/// Which workers may run a stage, and how many of them do.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "yardmaster.dev",
    version = "v1alpha1",
    kind = "ClusterPlacementPolicy",
    doc = "A placement policy for every namespace that has no PlacementPolicy of the same name.",
    category = "yardmaster",
    derive = "PartialEq",
    printcolumn(name = "Mode", type_ = "string", json_path = ".spec.schedulingMode"),
    printcolumn(name = "Selector", type_ = "string", json_path = ".spec.clusterSelector"),
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".spec.replicas"),
    printcolumn(name = "Profile", type_ = "string", json_path = ".spec.schedulingProfile"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(transparent)]
pub struct ClusterPlacementPolicySpec {
    pub policy: PlacementPolicySpec,
}

/// How many runs a stage has: one (`Single`), one on each worker (`Duplicate`), or a given number (`Divide`).
#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr,
)]
pub enum SchedulingMode {
    #[default]
    Single,
    Duplicate,
    Divide,
}

#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr,
)]
pub enum ReplicasStrategy {
    #[default]
    Spread,
    Binpack,
}

/// A set of requirements on a worker's labels.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Term {
    /// The requirements, all of which a worker must meet.
    #[schemars(length(min = 1, max = 16))]
    pub match_expressions: Vec<Requirement>,
}

/// A term that raises the score of the workers that match it.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct PreferredTerm {
    /// What a worker that matches adds to its score.
    #[schemars(range(min = 1, max = 100))]
    pub weight: i32,
    #[serde(flatten)]
    pub term: Term,
}

/// A requirement on one label of a worker.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "(self.operator in ['Exists', 'DoesNotExist']) != (has(self.values) && size(self.values) > 0)",
    "message": "give no values with Exists and DoesNotExist, and some with the other operators"
}, {
    "rule": "!(self.operator in ['Gt', 'Lt']) \
             || (has(self.values) && size(self.values) == 1 && self.values[0].matches('^-?[0-9]{1,18}$'))",
    "message": "Gt and Lt take one whole number, in quotes"
}]))]
pub struct Requirement {
    /// The label's key.
    #[schemars(length(min = 1, max = 317))]
    pub key: String,
    pub operator: Operator,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 63)))]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
}

/// A worker that the stage may run on.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ListedCluster {
    /// The worker's name.
    #[schemars(length(max = 63), pattern(r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub cluster: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preferences: Option<Preferences>,
}

/// The worker's priority, and its share of a `Divide`.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas",
    "message": "minReplicas is above maxReplicas: correct one"
}]))]
pub struct Preferences {
    /// The worker's relative share of a `Spread`. Default: 1 if any other worker has a weight, and otherwise its free
    /// capacity.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub weight: Option<i32>,
    /// Workers with a higher priority are chosen, filled and rolled out to first. Default: 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    /// For `Divide`: the runs that this worker gets before the rest are shared out.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub min_replicas: Option<i32>,
    /// For `Divide`: the most runs that this worker gets.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub max_replicas: Option<i32>,
}

/// The order and pace of a stage's several runs.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// The most runs of the stage at one time. Default: a whole wave.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub max_parallel: Option<i32>,
    /// How many runs may fail without failing the stage.
    #[serde(default)]
    #[schemars(range(min = 0))]
    pub max_failures: i32,
    /// Workers with the same value of this label form a wave. Numbers go first, in order, then words, then workers
    /// without the label. Default: waves go by `priority`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 317))]
    pub wave_label: Option<String>,
    /// How long to wait between two waves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::duration")]
    pub soak: Option<String>,
    /// Checks by metrics that must pass after each wave, the last included. Their queries get the wave's workers as the
    /// param `_clusters`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verify: Option<Verify>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ResourceRequest {
    /// The CPU that one run needs, such as `500m` or `2`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::quantity")]
    pub cpu: Option<IntOrString>,
    /// The memory that one run needs, such as `4Gi`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::quantity")]
    pub memory: Option<IntOrString>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReschedulePolicy {
    /// If true, a run waits for the worker that it was given, whatever changes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub disable_rescheduling: bool,
    /// The changes after which the hub chooses again. Default: all three.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reschedule_when: Option<RescheduleTriggers>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RescheduleTriggers {
    /// Choose again when the policy, its profile or one of the profile's webhooks is edited.
    pub policy_content_changed: bool,
    /// Choose again when a worker is registered or removed.
    pub cluster_joined: bool,
    /// Choose again when a worker's labels, taints or namespaces change.
    pub cluster_labels_changed: bool,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct AutoMigration {
    pub when: MigrationTriggers,
}

/// The causes for which the hub moves a run.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MigrationTriggers {
    /// Move a run if none of its tasks has started, and one of its pods has been unschedulable for this long.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::duration")]
    pub pod_unschedulable_for: Option<String>,
    /// Move a run if its worker has not been Ready for this long. Applies only to a stage that is `idempotent`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::duration")]
    pub cluster_unreachable_for: Option<String>,
}
