//! `PipelineRunReport`: the hub's copy of one PipelineRun's status.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{PackedResults, Results};

/// Which PipelineRun the report is about.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "yardmaster.dev",
    version = "v1alpha1",
    kind = "PipelineRunReport",
    doc = "The hub's copy of one PipelineRun's status. Written by the hub.",
    namespaced,
    category = "yardmaster",
    shortname = "report",
    shortname = "reports",
    status = "PipelineRunReportStatus",
    derive = "PartialEq",
    printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.cluster"),
    printcolumn(name = "Release", type_ = "string", json_path = ".spec.release"),
    printcolumn(name = "Stage", type_ = "string", json_path = ".spec.stage"),
    printcolumn(name = "Source", type_ = "string", json_path = ".spec.source"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.reason"),
    printcolumn(name = "Started", type_ = "date", json_path = ".status.startTime"),
    printcolumn(name = "Ended", type_ = "date", json_path = ".status.completionTime"),
    printcolumn(name = "Run", type_ = "string", json_path = ".spec.name", priority = "1"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.message", priority = "1")
)]
pub struct PipelineRunReportSpec {
    /// The worker that has the PipelineRun.
    pub cluster: String,
    /// The PipelineRun's namespace on the worker.
    pub namespace: String,
    /// The PipelineRun's name.
    pub name: String,
    /// The PipelineRun's UID.
    pub uid: String,
    /// The ReleaseEvent that the run belongs to, if the hub created the run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release: Option<String>,
    /// The run's stage, if the hub created the run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
    /// The ReportSource that collected the run, if someone else created it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

/// The PipelineRun's status, as the hub last saw it.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PipelineRunReportStatus {
    pub phase: RunPhase,
    /// Tekton's reason for the phase, or the hub's own where that is more accurate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The Pipeline that the run refers to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pipeline: Option<String>,
    /// When the run started, by the worker's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<Time>,
    /// When the run ended, by the worker's clock, or by the hub's if Tekton never ended it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_time: Option<Time>,
    /// The run's results by name. Each is a string, an array of strings or an object of strings.
    #[serde(default, skip_serializing_if = "PackedResults::is_empty")]
    #[schemars(with = "Results")]
    pub results: PackedResults,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tasks: Option<TaskCounts>,
    /// True if the message was cut, or results were left out, to keep the report under 32 KiB.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
    /// When the hub found that the run or its worker was gone. The ReportSource's `retainFor` counts from this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gone_since: Option<Time>,
    /// For a run that the hub created: what is on record of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub created: Option<Box<CreatedRun>>,
    /// For a run that the hub created: where Tekton's resolver found its Pipeline.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ref_source: Option<Box<RefSource>>,
}

/// The run as it was created. Its JSON is in the report's annotation `yardmaster.dev/created-run`.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct CreatedRun {
    /// The SHA-256 of the run's `spec` without `spec.status`, as compact JSON with sorted keys.
    pub digest: String,
    /// Why the report has only the digest. Absent if it has the run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub omitted: Option<Omission>,
}

/// `Secret` means that the run's template came from a Secret, and `Pruned` that the run was gone too soon.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum Omission {
    Secret,
    TooLarge,
    Pruned,
}

/// The run's `status.provenance.refSource`. If the run's template came from a Secret, it has only `digest`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RefSource {
    /// The repository or the bundle.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub uri: String,
    /// By algorithm, such as `sha1` for a commit.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub digest: BTreeMap<String, String>,
    /// The Pipeline's path or name within the source.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub entry_point: String,
}

impl PipelineRunReport {
    pub fn created(&self) -> Option<&CreatedRun> {
        self.status.as_ref()?.created.as_deref()
    }

    /// Whether the stored report has the annotation with its run. A cached report never shows that annotation.
    pub fn has_created_run(&self) -> bool {
        self.created().is_some_and(|created| created.omitted.is_none())
    }
}

/// The phase of a PipelineRun.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    Deserialize,
    Eq,
    JsonSchema,
    Ord,
    PartialEq,
    PartialOrd,
    Serialize,
    strum::Display,
    strum::IntoStaticStr,
)]
pub enum RunPhase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
    Unknown,
}

impl RunPhase {
    /// The phases that a run on a worker can have: all but `Unknown`.
    pub const OBSERVABLE: [Self; 5] = [Self::Pending, Self::Running, Self::Succeeded, Self::Failed, Self::Cancelled];

    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }
}

/// How many of the run's tasks had each outcome, if Tekton's message says so.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct TaskCounts {
    pub succeeded: i32,
    pub failed: i32,
    pub cancelled: i32,
    pub skipped: i32,
    pub incomplete: i32,
}
