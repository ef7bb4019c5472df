//! `verify`: checking a deployment by its metrics, and what a status keeps of that.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::is_zero;

/// Checks that the hub samples at intervals, and that must all stay within their bounds.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Verify {
    /// How long the checks must hold. Samples without a usable answer do not count.
    #[schemars(schema_with = "super::schemas::duration")]
    pub duration: String,
    /// The time before the first sample, and between two samples. Default: 1m, or `duration` if that is shorter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::duration")]
    pub interval: Option<String>,
    /// How many bad samples each check may have. One more fails the stage.
    #[serde(default, skip_serializing_if = "is_zero")]
    #[schemars(range(min = 0))]
    pub failure_limit: i32,
    /// The stage fails as `Inconclusive` once its samples without a usable answer add up to this long. Default: 10m,
    /// or three intervals if that is longer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::duration")]
    pub inconclusive_after: Option<String>,
    #[schemars(length(min = 1, max = 8))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub checks: Vec<Check>,
}

/// A query, and the bounds that every series of its answer must lie within.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.min) || has(self.max)",
    "message": "a check needs a bound: set min, max or both"
}]))]
pub struct Check {
    /// The check's name, made of letters, digits, `-`, `_` and `.`.
    #[schemars(length(max = 63), pattern(r"^[-._a-zA-Z0-9]+$"))]
    pub name: String,
    /// The name of a metric provider in the hub's config.
    #[schemars(length(max = 63), pattern(r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub provider: String,
    /// An instant query in PromQL, as a template. Whatever it prints of a param stays inside one string.
    #[schemars(length(min = 1, max = 4096))]
    pub query: String,
    /// The lowest value that is good.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min: Option<f64>,
    /// The highest value that is good.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max: Option<f64>,
    /// Overrides the `failureLimit` of `verify` for this check.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub failure_limit: Option<i32>,
}

/// The latest round of checks of one stage, or of one of its waves.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Verification {
    pub stage: String,
    /// A digest of what is checked, and how. The checks begin again if that changes.
    pub digest: String,
    pub state: VerificationState,
    pub start_time: Time,
    /// When the last sample was taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sample_time: Option<Time>,
    /// How many samples count towards `duration`.
    #[serde(default)]
    pub samples: i32,
    /// How many samples do not count, because a check had no usable answer.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub unusable_samples: i32,
    /// Why the last sample does not count. Absent if it does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    pub checks: Vec<CheckStatus>,
}

/// `Stopped` means that the stage was skipped, or its release ended, before the checks did.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display)]
pub enum VerificationState {
    Running,
    Passed,
    Failed,
    Inconclusive,
    Stopped,
}

/// What one check has measured. The values are strings, since they may be infinite.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CheckStatus {
    pub name: String,
    /// The check's bounds, such as `max 0.01`.
    pub bounds: String,
    /// The lowest value that is good.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min: Option<f64>,
    /// The highest value that is good.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max: Option<f64>,
    /// The values of the last 30 usable answers, oldest first, to six digits. Kept for up to 16 stages of a release.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recent: Vec<String>,
    /// The value of the last usable answer. Of several series, this is the one furthest out or nearest to a bound.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last: Option<String>,
    /// The value that has been furthest out, or nearest to a bound.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worst: Option<String>,
    /// The labels of the series that had the worst value.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub worst_series: String,
    /// How many samples were out of bounds.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub bad_samples: i32,
}
