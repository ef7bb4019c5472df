//! Going back to an earlier release: what the hub's new release for that holds, and the pin that it leaves.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Marks a release that the hub has created for a GoBack action. The hub runs none that it did not create.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct GoBack {
    /// The name of the ReleaseAction.
    #[schemars(length(max = 253))]
    pub action: String,
    /// The object name of the release to go back to.
    #[schemars(length(max = 253))]
    pub release: String,
    #[schemars(length(max = 63))]
    pub environment: String,
}

/// What the hub has established about the release that this one goes back to.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct GoBackStatus {
    /// The object name of the release that first had these params and results. The stages get it as the param `id`.
    pub release: String,
    pub environment: String,
    /// Why this release must pass the environment's gates. Absent if the old one was approved for the environment and
    /// completed there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gated_because: Option<String>,
    /// If this release passes no gate: the approval gates at which the old one was approved.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approved_at: Vec<String>,
    /// By stage: the ReleaseRevision with the followed definitions that the old release ran with.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub followers: BTreeMap<String, String>,
    /// Where this release stands among the environment's deployments. Absent until it enters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<DeploymentOrder>,
    /// True once an Unpin has been applied. The release then runs nothing more.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unpinned: bool,
}

/// Orders the deployments of one name, oldest first.
///
/// A release that goes back has the `time` and `arrival` of the deployment that it replaces, and one more in `goBacks`.
/// So it comes before the releases that were waiting, although it is newer.
#[derive(Clone, Debug, Deserialize, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DeploymentOrder {
    /// The release's `status.firstSeen` or, for shared stages, when the last of them completed.
    pub time: Time,
    /// The release's `status.arrival`.
    pub arrival: i64,
    /// How many releases in a row have gone back since.
    #[serde(default, skip_serializing_if = "super::values::is_zero")]
    pub go_backs: i32,
}

impl DeploymentOrder {
    /// The place of an import, before everything that the hub has deployed.
    pub const FIRST: Self = Self { time: Time(jiff::Timestamp::UNIX_EPOCH), arrival: 0, go_backs: 0 };

    /// The place of a release that goes back from this deployment.
    pub fn going_back(self) -> Self {
        Self { go_backs: self.go_backs.saturating_add(1), ..self }
    }
}

/// Keeps all other releases of a name out of an environment, until an Unpin.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Pin {
    pub environment: String,
    /// The stages that the release runs. They stay pinned even if an edit takes them out of the environment.
    pub stages: Vec<String>,
    /// The object name of the release that went back, which an Unpin must name. It may have been deleted since.
    pub release: String,
    /// That release's `status.key`.
    pub key: String,
    /// That release's `status.version`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The user who went back.
    pub by: String,
    /// The reason that the user gave.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// When the user went back.
    pub time: Time,
}

impl Pin {
    /// Such as `ann pinned environment production to 1.4.2 (checkout errors)`.
    pub fn summary(&self) -> String {
        let Self { by, environment, .. } = self;
        let reason = self.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
        format!("{by} pinned environment {environment} to {}{reason}", self.version.as_ref().unwrap_or(&self.release))
    }
}

/// For a GoBack: where to look for a release that is no longer on the hub.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct InArchive {
    /// The release's calendar, whose `history.bucket` has the archive.
    #[schemars(length(min = 1, max = 317))]
    pub calendar: String,
    /// The release's `status.key`. Default: that of the latest release with the object name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub key: Option<String>,
    /// If set, the hub refuses the action unless the name's DeploymentRecord has this UID. So a backup tool that
    /// creates the action again does not repeat it.
    #[serde(rename = "recordUID", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub record_uid: Option<String>,
}
