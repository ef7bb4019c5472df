//! `RunLog`: the last lines of an attempt's steps, which the hub reads from the worker.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::ObjectMeta;
use kube::{CustomResource, Resource};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::names::unique_name;
use super::{RunRecord, RunStatus};

/// Which attempt's logs to read, and how much of them. Immutable.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
// It is in no category, so that `kubectl get yardmaster -o yaml` shows no logs and needs no permission to read them.
#[kube(
    group = "yardmaster.dev",
    version = "v1alpha1",
    kind = "RunLog",
    doc = "The last lines of an attempt's steps, which the hub reads from the worker. They may contain secrets.",
    namespaced,
    status = "RunLogStatus",
    derive = "PartialEq",
    printcolumn(name = "Release", type_ = "string", json_path = ".spec.release"),
    printcolumn(name = "Stage", type_ = "string", json_path = ".status.run.stage"),
    printcolumn(name = "Cluster", type_ = "string", json_path = ".status.run.cluster"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.message")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self == oldSelf",
    "message": "a RunLog cannot change: create a new one"
}, {
    "rule": "has(self.release) != has(self.group)",
    "message": "name either a release or a group"
}, {
    "rule": "!has(self.run) || !has(self.stage) && !has(self.attempt) && !has(self.cluster) && !has(self.rollback)",
    "message": "run already names one attempt: remove stage, attempt, cluster and rollback"
}]))]
pub struct RunLogSpec {
    /// The name of a ReleaseEvent in this namespace. Its group's shared stages count as its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), pattern(r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub release: Option<String>,
    /// The name of a ReleaseGroup in this namespace, in place of `release`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), pattern(r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub group: Option<String>,
    /// The stage to read. Default: the last stage that ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 128))]
    pub stage: Option<String>,
    /// Which attempt at the stage to read, from 1. Default: the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub attempt: Option<i32>,
    /// The worker, if the stage ran on several.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub cluster: Option<String>,
    /// If true, read the stage's rollback instead.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rollback: bool,
    /// In place of `stage`, `attempt`, `cluster` and `rollback`: a `name` from the release's or group's
    /// `status.pipelineRuns`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub run: Option<String>,
    /// If true, read only the step at which each task failed, and the tasks that have not ended.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub failed_only: bool,
    /// The most lines to read from each step. Default: 200.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 5000))]
    pub tail_lines: Option<i32>,
    /// If true, each line begins with the time at which it was written.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub timestamps: bool,
}

/// The logs that the hub has read, or why it has not.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct RunLogStatus {
    #[serde(flatten)]
    pub state: RunLogState,
    /// The log of each step, in the order in which their tasks were created.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<StepLog>,
}

/// A RunLog's status without the steps' text.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct RunLogState {
    #[serde(default)]
    pub phase: RunLogPhase,
    /// The reason for the phase, as one word for programs.
    #[serde(default)]
    pub reason: String,
    /// What the log contains or, after a failure, the cause and the fix.
    #[serde(default)]
    pub message: String,
    /// True if this is the RunLog that the hub keeps by itself for a failed attempt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub automatic: bool,
    /// The attempt that the spec selects.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<LoggedRun>,
    /// When the hub deletes this RunLog.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<Time>,
}

#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr,
)]
pub enum RunLogPhase {
    #[default]
    Pending,
    Collected,
    Failed,
    Expired,
}

/// The attempt whose logs were read.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct LoggedRun {
    pub stage: String,
    pub attempt: i32,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rollback: bool,
    pub cluster: String,
    /// The PipelineRun's name on the worker.
    pub name: String,
    pub uid: String,
    /// The attempt's status just before the hub read the steps.
    pub status: RunStatus,
}

/// The last lines of one step.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StepLog {
    /// The task's name in the Pipeline.
    pub task: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub pod: String,
    /// The step's name. Absent if none of the task's steps can be read.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub step: String,
    /// The step's exit code, once it has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// The step's last lines. Colours are removed, and other control characters are escaped.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub text: String,
    /// True if the step wrote more than `text` shows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
    /// Why there is no text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// A `RunLog` as the hub keeps it in memory: without the text.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = "RunLog")]
pub struct RunLogOutline {
    pub metadata: ObjectMeta,
    pub spec: RunLogSpec,
    pub status: Option<RunLogState>,
}

impl RunLog {
    pub const DEFAULT_LINES: i32 = 200;
    pub const MAX_LINES: i32 = 5000;

    /// The name of the RunLog that the hub keeps if the attempt fails.
    pub fn automatic_name(record: &RunRecord) -> String {
        unique_name(&record.name, &["RunLog", record.uid.as_deref().unwrap_or_default()])
    }
}

impl RunLogOutline {
    /// The status, once the hub has read the steps or has given up.
    pub fn outcome(&self) -> Option<&RunLogState> {
        self.status.as_ref().filter(|status| status.phase != RunLogPhase::Pending)
    }
}
