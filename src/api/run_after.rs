//! A release's `runAfter`, and the predecessors that the hub picks for it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A predecessor: a release that this one waits for.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.pipeline) || !has(self.lockstep) || !self.lockstep",
    "message": "lockstep already says which stage to wait for: remove pipeline or lockstep"
}]))]
pub struct RunAfter {
    /// The predecessor's release name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// The predecessor's namespace, which must allow it with the annotation `yardmaster.dev/allow-run-after`. Default:
    /// this release's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), pattern(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub namespace: Option<String>,
    /// The predecessor's `spec.calendar`. Default: any if `namespace` is set, and otherwise this release's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 317))]
    pub calendar: Option<String>,
    /// The stage that the predecessor must have completed. Default: all of its stages, except those that it shares with
    /// a group.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 128))]
    pub pipeline: Option<String>,
    /// This release is due no sooner than the predecessor's `status.time` plus this offset.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::offset")]
    pub time_offset: Option<String>,
    /// If true, this release does not wait when no release has that name.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
    /// If true, each stage waits only for the same stage of the predecessor.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lockstep: bool,
}

impl RunAfter {
    /// The name, namespace and calendar. Entries that agree on these wait for the same release.
    pub fn target(&self) -> (&String, &Option<String>, &Option<String>) {
        (&self.name, &self.namespace, &self.calendar)
    }

    /// Whether this can only mean a release of the successor's own namespace and calendar.
    pub fn is_in_own_calendar(&self) -> bool {
        self.namespace.is_none() && self.calendar.is_none()
    }
}

/// The release that the hub has picked for one name in `spec.runAfter`.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct PredecessorBinding {
    /// The release name in `spec.runAfter`.
    pub name: String,
    /// The entry's `namespace`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The entry's `calendar`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calendar: Option<String>,
    /// The predecessor's object name.
    pub release: String,
    /// The predecessor's `status.key`.
    pub key: String,
    /// The predecessor's `status.sequence`.
    pub sequence: i64,
    /// The predecessor's `status.firstSeen`.
    #[serde(default, rename = "firstSeen", skip_serializing_if = "Option::is_none")]
    pub first_seen: Option<Time>,
    /// True once the batch window is over. The hub then picks again only if this predecessor is superseded, or is
    /// deleted before it completes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fixed: bool,
    /// True if the predecessor had completed when the hub last saw it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub completed: bool,
}
