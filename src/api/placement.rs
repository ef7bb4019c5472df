//! `status.placements`: where a placement policy has put a stage's runs, and why.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Amounts, Rollout, SchedulingMode, as_count};

/// Where a placement policy has put one stage's runs, and why.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Placement {
    pub stage: String,
    /// The name of the policy, from the `_placement` param.
    pub policy: String,
    pub mode: SchedulingMode,
    /// How many runs the stage has.
    pub replicas: i32,
    /// The runs on each worker. A replica that no entry lists is waiting for a worker.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clusters: Vec<ClusterAssignment>,
    /// The policy's `rollout`, as the hub last saw it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::copy")]
    pub rollout: Option<Rollout>,
    /// The policy's `resourceRequest`: what each run needs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_request: Option<Amounts>,
    /// The replicas that a Retry with `clusters` is repeating. They run even if other failures still exceed
    /// `maxFailures`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retrying: Vec<i32>,
    /// How many times the hub has placed this stage's runs. `time`, `explanation` and `scores` are from the last time.
    pub decisions: i32,
    /// When the hub last placed runs of this stage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<Time>,
    /// Why the policy chose these workers, for people to read.
    pub explanation: String,
    /// The workers with the highest scores, best first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub scores: Vec<Score>,
    pub inputs: PlacementInputs,
}

/// The runs of a stage that go to one worker.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ClusterAssignment {
    pub cluster: String,
    /// The replica number of each run, which it gets as the param `_replica`.
    pub replicas: Vec<i32>,
    /// The worker's value of the rollout's `waveLabel`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wave: Option<String>,
    /// The worker's `priority` in the policy's `placement`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
}

/// One worker's score.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Score {
    pub cluster: String,
    pub total: i64,
    /// Each plugin's points, times its weight.
    #[serde(default, skip_serializing_if = "std::collections::BTreeMap::is_empty")]
    pub plugins: std::collections::BTreeMap<String, i64>,
}

/// Digests of what the decision was based on. The hub compares them to tell whether it must decide again.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct PlacementInputs {
    /// A digest of the policy, its profile and its webhooks.
    pub policy: String,
    /// A digest of the names of all workers.
    pub clusters: String,
    /// A digest of the workers' labels, taints and namespaces.
    pub labels: String,
}

impl Placement {
    pub fn max_failures(&self) -> usize {
        self.rollout.as_ref().map_or(0, |rollout| as_count(rollout.max_failures))
    }
}
