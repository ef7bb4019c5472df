//! `ReleaseEvent`: one release.
//!
//! This file has the spec, and `release_status` the status. Further methods are in `release_progress`,
//! `release_params`, `release_origin`, `release_notifications` and `finished_release`.

use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::execution::run_key;
use super::{ClampedTime, GoBack, Import, Param, ReleaseEventStatus, RunAfter, RunPolicy, Stage, Via, labels};

/// What to release, and through which calendar.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "yardmaster.dev",
    version = "v1alpha1",
    kind = "ReleaseEvent",
    doc = "A release: one pass through a calendar's stages, with its own params.",
    namespaced,
    category = "yardmaster",
    shortname = "release",
    shortname = "releases",
    status = "ReleaseEventStatus",
    derive = "PartialEq",
    validation = Rule::new(
        "!has(oldSelf.status) || oldSelf.status.phase in ['Pending', 'Running'] && !has(oldSelf.status.revision) \
         && !has(oldSelf.status.amendments) \
         || (has(self.spec.params) ? has(oldSelf.spec.params) && self.spec.params == oldSelf.spec.params \
         : !has(oldSelf.spec.params))"
    ).message(
        "the params of a release that is sealed, amended or finished cannot change: use `yardmaster release amend`, \
         or create a new release"
    ),
    printcolumn(name = "Calendar", type_ = "string", json_path = ".spec.calendar"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Stage", type_ = "string", json_path = ".status.stage"),
    printcolumn(name = "Waiting", type_ = "string", json_path = ".status.waiting.reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.calendar == oldSelf.calendar",
    "message": "calendar cannot change: create a new release"
}, {
    "rule": "has(self.releaseName) ? has(oldSelf.releaseName) && self.releaseName == oldSelf.releaseName \
             : !has(oldSelf.releaseName)",
    "message": "releaseName cannot change: create a new release"
}, {
    "rule": "has(self.group) ? has(oldSelf.group) && self.group == oldSelf.group : !has(oldSelf.group)",
    "message": "group cannot change: create a new release"
}, {
    "rule": "has(self.requestedBy) ? has(oldSelf.requestedBy) && self.requestedBy == oldSelf.requestedBy \
             : !has(oldSelf.requestedBy)",
    "message": "requestedBy cannot change: add yourself to authors"
}, {
    "rule": "has(self.via) ? has(oldSelf.via) && self.via == oldSelf.via : !has(oldSelf.via)",
    "message": "via cannot change: it records how the release was created"
}, {
    "rule": super::schemas::AUTHORS_ONLY_GROW,
    "message": "authors only grows: keep the names that it has"
}, {
    "rule": "has(self.goBack) ? has(oldSelf.goBack) && self.goBack == oldSelf.goBack : !has(oldSelf.goBack)",
    "message": "goBack cannot change: use `yardmaster release rollback --to`"
}, {
    "rule": "has(self.imported) == has(oldSelf.imported)",
    "message": "imported cannot change: create a new release"
}]))]
pub struct ReleaseEventSpec {
    /// The ReleaseCalendar whose stages the release passes through: its name or, for one that another namespace shares,
    /// `<namespace>/<name>`. Immutable.
    #[schemars(length(min = 1, max = 317))]
    pub calendar: String,
    /// What is being released, such as a service. Releases with the same calendar and release name run one at a time.
    /// Default: the `name` label, else `generateName` without its dash, else the object's name without a leading
    /// `<calendar>-`. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub release_name: Option<String>,
    /// Params for the stages, which override the calendar's. Once the release is sealed, only an Amend changes them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub params: Vec<Param>,
    /// When the release is due. Default: when the hub first sees it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<ClampedTime>,
    /// Releases with the same group, in any letter case, share their `LeaderOnly` stages. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253))]
    pub group: Option<String>,
    /// The predecessors: releases that must go first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub run_after: Vec<RunAfter>,
    /// The user name of whoever creates the release, as `kubectl auth whoami` gives it. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub requested_by: Option<String>,
    /// Set by the console on a release that it creates in the name of `requestedBy`. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<Via>,
    /// The user names of others who contributed, such as a commit's author. You can add names, but not remove them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "super::schemas::authors")]
    pub authors: Vec<String>,
    /// Free text for people.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 16_384))]
    pub note: Option<String>,
    /// While true, no stage or automatic rollback starts. A run under way finishes and is recorded.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    /// Set by the hub on the release that it creates for a GoBack action. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub go_back: Option<GoBack>,
    /// If set, the release runs nothing, and is recorded as what was deployed before. This needs the verb `import`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub imported: Option<Import>,
}

impl ReleaseEvent {
    /// The `status.key`, which the release's runs are named after and labelled with.
    pub fn run_key(&self) -> &str {
        run_key(self.status.as_ref().map(|status| &status.key), &self.metadata)
    }

    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers().iter().any(|name| name == finalizer)
    }

    /// Whether the release has the metadata that it needs before a run starts. The annotation shows if it is exported
    /// and created again, and the finalizer keeps it if it is deleted.
    pub fn has_seal_and_finalizer(&self) -> bool {
        // No finalizer can be added once deletion has begun.
        self.has_sealed_annotation() && (self.has_finalizer(labels::RELEASE_FINALIZER) || self.is_deleting())
    }

    pub fn is_deleting(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// `spec.group` as it is compared: in lower case, and absent if it is empty.
    pub fn group(&self) -> Option<String> {
        self.spec.group.as_ref().filter(|group| !group.is_empty()).map(|group| group.to_lowercase())
    }

    pub fn group_name(&self) -> Option<&String> {
        Some(&self.status.as_ref()?.group.as_ref()?.name)
    }

    /// Whether the release's group runs the stage for it.
    pub fn is_shared_stage(&self, stage: &Stage) -> bool {
        stage.run_policy == RunPolicy::LeaderOnly && self.group().is_some()
    }

    /// The stages that the release runs itself.
    pub fn own_stages<'a>(&self, stages: &'a [Stage]) -> impl Iterator<Item = &'a Stage> {
        stages.iter().filter(|stage| !self.is_shared_stage(stage))
    }
}
