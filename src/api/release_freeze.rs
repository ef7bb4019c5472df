//! `ReleaseFreeze`: a period in which no stage starts, across calendars or workers.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::ClampedTime;

/// Where and when no stage may start. With no fields, it stops the whole fleet until it is deleted.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "yardmaster.dev",
    version = "v1alpha1",
    kind = "ReleaseFreeze",
    doc = "Keeps stages from starting, across calendars or workers.",
    category = "yardmaster",
    shortname = "freeze",
    shortname = "freezes",
    status = "ReleaseFreezeStatus",
    derive = "PartialEq",
    printcolumn(name = "From", type_ = "string", json_path = ".spec.from"),
    printcolumn(name = "To", type_ = "string", json_path = ".spec.to"),
    printcolumn(name = "Hard", type_ = "boolean", json_path = ".spec.hard"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".spec.reason")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.from) || !has(self.to) || self.from < self.to",
    "message": "a freeze must end after it begins: correct from or to"
}]))]
pub struct ReleaseFreezeSpec {
    /// The namespaces whose releases the freeze stops. Default: all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::label_selector")]
    pub namespace_selector: Option<LabelSelector>,
    /// The workers on which no stage may start. Default: all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::label_selector")]
    pub cluster_selector: Option<LabelSelector>,
    /// When the freeze begins. Default: at once.
    #[serde(default, deserialize_with = "time_if_readable", skip_serializing_if = "Option::is_none")]
    pub from: Option<ClampedTime>,
    /// When the freeze ends. Default: when it is deleted.
    #[serde(default, deserialize_with = "time_if_readable", skip_serializing_if = "Option::is_none")]
    pub to: Option<ClampedTime>,
    /// The reason for the freeze, which every release that waits for it shows.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub reason: Option<String>,
    /// If true, the freeze stops expedited releases too.
    #[serde(default)]
    pub hard: bool,
}

/// An earlier schema admitted times that cannot be read. Without its bounds, such a freeze stops more, and not nothing.
fn time_if_readable<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<ClampedTime>, D::Error> {
    Ok(Option::<String>::deserialize(deserializer)?.and_then(|text| text.try_into().ok()))
}

/// Whether the hub has acknowledged the freeze.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReleaseFreezeStatus {
    /// Once this equals `metadata.generation`, the hub has acknowledged the freeze, and starts no further run that the
    /// freeze forbids.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

impl ReleaseFreeze {
    pub fn is_acknowledged(&self) -> bool {
        self.status.as_ref().and_then(|status| status.observed_generation) == self.metadata.generation
    }

    pub fn summary(&self) -> String {
        let ReleaseFreezeSpec { namespace_selector, cluster_selector, to, reason, hard, .. } = &self.spec;
        let scope = if namespace_selector.is_none() && cluster_selector.is_none() { "all" } else { "some" };
        let (name, hard) =
            (self.metadata.name.as_deref().unwrap_or_default(), if *hard { ", even expedited ones" } else { "" });
        let until = to.map(|to| format!(", until {}", to.0)).unwrap_or_default();
        let reason = reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        format!("ReleaseFreeze {name} stops {scope} releases{hard}{until}{reason}")
    }
}

impl ReleaseFreezeSpec {
    pub fn is_active_at(&self, time: jiff::Timestamp) -> bool {
        self.from.is_none_or(|from| from.0 <= time) && self.to.is_none_or(|to| time < to.0)
    }
}

#[cfg(test)]
#[test]
fn a_stored_freeze_whose_times_cannot_be_read_is_in_force() {
    let spec = serde_json::json!({"from": "2027-05-10T10:00:00+02:60", "to": "2027-05-11T10:00:00+02:60"});
    assert!(serde_json::from_value::<ReleaseFreezeSpec>(spec).unwrap().is_active_at(jiff::Timestamp::UNIX_EPOCH));
}
