//! `ReleaseAction`: a user's decision about a release, such as an approval or a cancel.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::going_back::InArchive;
use super::{Param, ReleaseEvent, Verb, Via};

/// The action, the release that it is for, and who takes it. Immutable.
#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "yardmaster.dev",
    version = "v1alpha1",
    kind = "ReleaseAction",
    doc = "A person's decision about a release, such as an approval or a cancel.",
    namespaced,
    category = "yardmaster",
    shortname = "action",
    shortname = "actions",
    status = "ReleaseActionStatus",
    derive = "PartialEq",
    printcolumn(name = "Release", type_ = "string", json_path = ".spec.release"),
    printcolumn(name = "Action", type_ = "string", json_path = ".spec.action"),
    printcolumn(name = "By", type_ = "string", json_path = ".spec.by"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.message")
)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self == oldSelf",
    "message": "an action cannot change: create a new one"
}, {
    "rule": "has(self.digest) == (self.action == 'Approve')",
    "message": "an Approve, and no other action, needs a digest: copy it from the release's status.waiting.digest"
}, {
    "rule": "!has(self.stage) || !(self.action in ['Cancel', 'Expedite', 'Amend', 'GoBack', 'Unpin'])",
    "message": "Cancel, Expedite, Amend, GoBack and Unpin apply to the whole release: remove stage"
}, {
    "rule": "!has(self.stage) || !(self.action in ['Pause', 'Resume'])",
    "message": "Pause and Resume apply to the whole release: remove stage"
}, {
    "rule": "!has(self.clusters) || self.action in ['Retry', 'Skip', 'Rollback']",
    "message": "only Retry, Skip and Rollback can name clusters: remove clusters"
}, {
    "rule": "(has(self.params) || has(self.unset) || has(self.latestCalendar) && self.latestCalendar) \
             == (self.action == 'Amend')",
    "message": "an Amend, and no other action, needs params, unset or latestCalendar"
}, {
    "rule": "!has(self.revision) || has(self.latestCalendar) && self.latestCalendar",
    "message": "revision goes with latestCalendar: set that, or remove it"
}, {
    "rule": "!has(self.force) || !self.force || self.action == 'Cancel'",
    "message": "only a Cancel can be forced: remove force"
}, {
    "rule": "has(self.environment) == (self.action == 'GoBack')",
    "message": "a GoBack, and no other action, needs an environment"
}, {
    "rule": "!has(self.archived) || self.action == 'GoBack'",
    "message": "only a GoBack can be for an archived release: remove archived"
}]))]
pub struct ReleaseActionSpec {
    /// The object name of a ReleaseEvent in this namespace. For a GoBack, the release to go back to. For an Unpin, the
    /// release that went back.
    #[schemars(length(max = 253), pattern(r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub release: String,
    /// If set, the hub refuses the action unless the release has this UID.
    #[serde(rename = "releaseUID", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub release_uid: Option<String>,
    pub action: Verb,
    /// The stage that the action is for. It is needed only if the release is at several that the action could mean. For
    /// a Rollback: undo only this stage, rather than every stage that ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 128), pattern(r"^[-._a-zA-Z0-9]+$"))]
    pub stage: Option<String>,
    /// For a Retry, Skip or Rollback: only the runs on these workers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 64), inner(length(max = 63), pattern(r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$")))]
    pub clusters: Vec<String>,
    /// For an Approve: the release's `status.waiting.digest`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64), pattern(r"^[0-9a-f]+$"))]
    pub digest: Option<String>,
    /// For an Amend: the params to set.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(
        length(min = 1, max = 256),
        extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"])
    )]
    pub params: Vec<Param>,
    /// For an Amend: the params to remove.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 256), inner(length(min = 1, max = 253)))]
    pub unset: Vec<String>,
    /// For an Amend: take the calendar's stages, params and templates as they are now.
    #[serde(default, rename = "latestCalendar", skip_serializing_if = "std::ops::Not::not")]
    pub latest_calendar: bool,
    /// With `latestCalendar`: the hub refuses the action unless this is the calendar's `status.revision`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63))]
    pub revision: Option<String>,
    /// For a Cancel: run no `finally` tasks, and stop waiting for the run if its worker is unreachable or the run does
    /// not end within a minute.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
    /// For a GoBack: the environment to go back in.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), pattern(r"^[-._a-zA-Z0-9]+$"))]
    pub environment: Option<String>,
    /// For a GoBack: if the release is not on the hub, take it from the archive.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archived: Option<InArchive>,
    /// Why you take the action, as free text for the record.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub reason: Option<String>,
    /// Your user name, as `kubectl auth whoami` gives it.
    #[schemars(length(min = 1, max = 253))]
    pub by: String,
    /// Set by the console on an action that it creates in the name of `by`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<Via>,
}

/// The hub's answer. Absent until the hub has applied or refused the action.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ReleaseActionStatus {
    pub phase: ActionPhase,
    /// What the action did, or why the hub refused it.
    pub message: String,
    /// For a GoBack that was applied: the object name of the release that the hub has created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release: Option<String>,
    /// `Decided` is true once the hub has applied or refused the action, and `Applied` says which.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "super::schemas::conditions")]
    pub conditions: Vec<Condition>,
}

#[derive(
    Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, strum::IntoStaticStr,
)]
pub enum ActionPhase {
    Applied,
    Refused,
}

impl ReleaseActionSpec {
    /// An action that is tied to this release's UID, so that it cannot apply to a later release of the same object
    /// name.
    pub fn on(release: &ReleaseEvent, action: Verb, by: &str) -> Self {
        let name = release.metadata.name.as_deref().unwrap_or_default();
        Self { release_uid: release.metadata.uid.clone(), ..Self::on_name(name, action, by) }
    }

    /// An action for whichever release has this object name, or had it.
    pub fn on_name(release: &str, action: Verb, by: &str) -> Self {
        Self {
            release: release.to_owned(),
            release_uid: None,
            action,
            stage: None,
            clusters: Vec::new(),
            digest: None,
            params: Vec::new(),
            unset: Vec::new(),
            latest_calendar: false,
            revision: None,
            force: false,
            environment: None,
            archived: None,
            reason: None,
            by: by.to_owned(),
            via: None,
        }
    }
}

impl ReleaseAction {
    /// The UID under which `status.actions` lists this action. A restore gives the object a new UID, and keeps the
    /// first in an annotation.
    pub fn first_uid(&self) -> &str {
        let annotated = self.metadata.annotations.as_ref().and_then(|all| all.get(super::labels::FIRST_UID));
        annotated.or(self.metadata.uid.as_ref()).map_or("", String::as_str)
    }
}
