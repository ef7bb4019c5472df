//! `DeploymentRecord`: which release is deployed on each worker, so that a rollback knows what to return to.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::going_back::{DeploymentOrder, Pin};
use super::names::unique_name;
use super::{FORMAT, Param, Results};

/// The whole record. There is no status, so that a backup tool which drops statuses restores everything.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "yardmaster.dev",
    version = "v1alpha1",
    kind = "DeploymentRecord",
    doc = "What the releases of one calendar and release name have deployed on each worker. Written by the hub.",
    namespaced,
    category = "yardmaster",
    derive = "PartialEq",
    printcolumn(name = "Calendar", type_ = "string", json_path = ".spec.calendar"),
    printcolumn(name = "Release name", type_ = "string", json_path = ".spec.releaseName"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct DeploymentRecordSpec {
    /// The version of this record's format. A hub does not touch a record whose format is later than its own.
    pub format: u32,
    /// The releases' calendar.
    pub calendar: String,
    /// The releases' release name. Empty in the record of the calendar's shared stages.
    pub release_name: String,
    /// The deployments, newest first. For each stage and worker, this has the last release that ran there, and the
    /// last two that completed and were not rolled back. After a rollback, also the one that it returned to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub deployments: Vec<Deployment>,
    /// For each environment, the last release that entered it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub environments: Vec<EnvironmentEntry>,
    /// The environments that a release has gone back in, and that nobody has unpinned since.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pins: Vec<Pin>,
    /// The UIDs of the latest Unpin actions that have removed a pin.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unpins: Vec<String>,
    /// The UIDs of the latest Unpin actions that a release has refused, and that stay refused if it is deleted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refused_unpins: Vec<String>,
}

/// A release's entry into an environment. It is stored before any of the release's runs starts there.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct EnvironmentEntry {
    /// The environment's name.
    pub name: String,
    /// The release's object name. The release may have been deleted since.
    pub release: String,
    /// The release's `status.key`.
    pub key: String,
    #[serde(flatten)]
    pub order: DeploymentOrder,
    /// When the release entered.
    pub entered: Time,
}

/// The stages that one release ran with one revision and one set of params.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Deployment {
    /// The release's object name. The release may have been deleted since.
    pub release: String,
    /// The release's `status.key`.
    pub key: String,
    /// The release's version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    #[serde(flatten)]
    pub order: DeploymentOrder,
    /// The release's `status.round`.
    #[serde(default, skip_serializing_if = "super::values::is_zero")]
    pub round: i32,
    /// How many of the release's runs and rollbacks had ended. The hub never replaces this entry with one that counts
    /// fewer in the same round.
    pub completed_runs: i64,
    /// The ReleaseRevision that has the calendar's params.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// The release's own params.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub params: Vec<Param>,
    /// The results of the stages that the release completed. If two stages give the same result, the earlier wins.
    #[serde(default, skip_serializing_if = "Results::is_empty")]
    pub results: Results,
    /// The params and results that were too large to keep.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub omitted: Vec<String>,
    /// The release's stages, without its checks and `finally` stages.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<DeployedStage>,
    /// Each stage and worker where the release ran.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub targets: Vec<DeploymentTarget>,
}

/// What it takes to tell which version a stage's targets stand for.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DeployedStage {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub environment: Option<String>,
    /// When the stage's last run or rollback ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<Time>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_rollback: bool,
    /// True if a `Single` or `Divide` policy picked the workers, so that the runs replace earlier ones on any worker.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub any_worker: bool,
    /// True if the release had no need of the stage, as when its `when` is false.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub not_needed: bool,
}

/// `PartlyDeployed` means that a run completed there, and another run or the rollback failed.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum TargetState {
    #[default]
    Deployed,
    PartlyDeployed,
    Failed,
    RolledBack,
}

impl TargetState {
    fn is_deployed(&self) -> bool {
        *self == Self::Deployed
    }

    /// Whether a later release's rollback may return to this.
    pub fn can_be_restored(self) -> bool {
        matches!(self, Self::Deployed | Self::PartlyDeployed)
    }
}

/// A stage, and a worker on which it ran.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct DeploymentTarget {
    pub stage: String,
    /// The worker. Empty if the release was imported, and a `Single` or `Divide` policy places the stage.
    pub cluster: String,
    /// How the stage ended there. Default: `Deployed`.
    #[serde(default, skip_serializing_if = "TargetState::is_deployed")]
    pub state: TargetState,
    /// For a shared stage, or one outside the release's environments: when the hub saw the run end. This orders the
    /// target, in place of the deployment's `time`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<Time>,
    /// The results of this worker's run and of the stages that it needs, where they differ from the deployment's.
    #[serde(default, skip_serializing_if = "Results::is_empty")]
    pub results: Results,
    /// The names of the deployment's results that come only from stages which this one does not need.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unseen: Vec<String>,
}

impl DeploymentRecord {
    /// The object name of the record for one calendar and release name.
    pub fn name_for(calendar: &str, release_name: &str) -> String {
        unique_name(&format!("{calendar}-{release_name}"), &[calendar, release_name])
    }

    /// The object names of the releases that have last entered an environment, or have a pin.
    pub fn releases_in_place(&self) -> impl Iterator<Item = &String> {
        let entered = self.spec.environments.iter().map(|entry| &entry.release);
        entered.chain(self.spec.pins.iter().map(|pin| &pin.release))
    }

    pub fn entry(&self, environment: &str) -> Option<&EnvironmentEntry> {
        self.spec.environments.iter().find(|entry| entry.name == environment)
    }

    pub fn pin(&self, environment: &str) -> Option<&Pin> {
        self.spec.pins.iter().find(|pin| pin.environment == environment)
    }

    pub fn is_from_a_later_version(&self) -> bool {
        self.spec.format > FORMAT
    }

    /// The names of the ReleaseRevisions that the record refers to.
    pub fn revisions(&self) -> impl Iterator<Item = &String> {
        self.spec.deployments.iter().filter_map(|deployment| deployment.revision.as_ref())
    }
}
