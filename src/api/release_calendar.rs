//! `ReleaseCalendar`: the stages that a release passes through, and when they may start.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::labels;
use super::{
    CalendarInput, Environment, Freeze, HolidayFile, Hours, Notify, Param, RunSettings, SkipDay, Stage, Weekdays,
};

/// The stages, their templates and params, and the times when they may start.
#[derive(Clone, CustomResource, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[kube(
    group = "yardmaster.dev",
    version = "v1alpha1",
    kind = "ReleaseCalendar",
    doc = "The stages that a release passes through, and when they may start.",
    namespaced,
    category = "yardmaster",
    shortname = "calendar",
    shortname = "calendars",
    status = "ReleaseCalendarStatus",
    derive = "PartialEq",
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Open", type_ = "string", json_path = ".status.conditions[?(@.type==\"Open\")].status"),
    printcolumn(name = "Until", type_ = "string", json_path = ".status.nextChange"),
    printcolumn(name = "Paused", type_ = "boolean", json_path = ".spec.paused"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Status", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.templateRef) || self.pipelines.all(stage, has(stage.verify) \
             || has(stage.pipelineRef) && !has(stage.rollback)) \
             && (!has(self.finally) || self.finally.all(stage, has(stage.pipelineRef)))",
    "message": "a rollback, or a stage without a pipelineRef, needs a template: set templateRef"
}, {
    // The API server once stored `Stage` as a default, and keeps it although no manifest has it.
    "rule": "!has(self.environments) || has(oldSelf.environments) || !has(self.rollbackScope) \
             || !has(oldSelf.rollbackScope) || self.rollbackScope != 'Stage' || oldSelf.rollbackScope != 'Stage'",
    "message": "rollbackScope is Stage, which may be a stored default: set it to Environment in the edit that adds \
                environments. You can set it back afterwards"
}]))]
pub struct ReleaseCalendarSpec {
    /// The ConfigMap or Secret with the templates. A stage's template is under the key `<stage>` or `<stage>.yaml`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template_ref: Option<TemplateRef>,
    /// Params for every release. A release's own params override them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub params: Vec<CalendarParam>,
    /// The params that a release may set. If this is present, any other param is refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub inputs: Option<Vec<CalendarInput>>,
    /// The param, or the result, that is shown as a release's version. Default: `version`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub version_param: Option<String>,
    /// Fields of a PipelineRun's spec that every run gets, such as `workspaces`, `timeouts` and `taskRunTemplate`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_defaults: Option<RunSettings>,
    /// The calendar's time zone: a name such as `Europe/Berlin`, or whole hours from UTC. Default: UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::time_zone")]
    pub time_zone: Option<IntOrString>,
    /// The days of the week on which stages may start. Default: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 7))]
    pub weekdays: Vec<Weekdays>,
    /// The hours in which stages may start. Default: the whole day.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 24))]
    pub hours: Vec<Hours>,
    /// Local dates on which no stage starts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 512))]
    pub skip_days: Vec<SkipDay>,
    /// iCalendar files. No stage starts during their events.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub holidays: Vec<HolidayFile>,
    /// Periods in which no stage starts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128))]
    pub freezes: Vec<Freeze>,
    /// With `Daily`, only releases that are due on the same local date form a group.
    #[serde(default)]
    pub group_policy: GroupPolicy,
    /// With `Delete`, a new release supersedes older ones of its release name that have not started or await approval.
    /// With `Wait`, it waits for its turn.
    #[serde(default)]
    pub concurrent_policy: ConcurrentPolicy,
    /// How long a release with a `group` or `runAfter` waits for the other releases of the same `kubectl apply`.
    /// Default: 15s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::duration")]
    pub batch_window: Option<String>,
    /// What a failure rolls back: the failed `Stage`, all stages of its `Environment`, or the whole `Release`. Default:
    /// `Environment` if the calendar has environments, and otherwise `Stage`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollback_scope: Option<RollbackScope>,
    /// While true, no stage or automatic rollback starts. Runs under way finish and are recorded.
    #[serde(default)]
    pub paused: bool,
    /// How many finished releases stay, for how long, and where they are archived. Default: all stay, within the
    /// history limits of any ReleaseSchedule that created them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<HistoryPolicy>,
    /// The sinks to notify when a release needs approval, completes, fails, is rolled back or stalls.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["sink"]))]
    pub notify: Vec<Notify>,
    /// The places that releases go to. With these, releases of one name take turns in each environment, and nowhere
    /// else.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), extend("x-kubernetes-validations" = [{
        "rule": "self.all(a, self.exists_one(b, a.name == b.name))",
        "message": "two environments have the same name: rename one"
    }]))]
    pub environments: Vec<Environment>,
    /// The stages that run, side by side, once a release that started anything has ended in any way.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "super::stage::finally_stages")]
    pub finally: Vec<Stage>,
    /// The stages. Each runs after the one before it, unless it has `needs`.
    // The list is atomic, not a map, because a server-side apply may reorder a map's items.
    #[schemars(length(min = 1, max = 64), extend("x-kubernetes-validations" = [{
        "rule": "self.all(a, self.exists_one(b, a.name == b.name))",
        "message": "two stages have the same name: rename one"
    }]))]
    pub pipelines: Vec<Stage>,
}

/// The hub deletes a finished release once it is past either limit, unless something still needs it.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct HistoryPolicy {
    /// How many of the calendar's finished releases stay.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub keep: Option<i32>,
    /// How long a release stays after it has finished.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "super::schemas::duration")]
    pub ttl: Option<String>,
    /// The BackupBucket that the hub archives each release to, before the release may be deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub bucket: Option<String>,
}

/// A param that the calendar gives to every release.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct CalendarParam {
    #[serde(flatten)]
    pub param: Param,
    /// If true, no release may set this param. If the param chooses the worker, no release may override it with a
    /// stronger one either, such as `_cluster_deploy` for `_cluster`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub locked: bool,
}

#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr,
)]
pub enum GroupPolicy {
    #[default]
    All,
    Daily,
}

#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr,
)]
pub enum ConcurrentPolicy {
    #[default]
    Wait,
    Delete,
}

#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr,
)]
pub enum RollbackScope {
    #[default]
    Stage,
    Environment,
    Release,
}

/// The ConfigMap or Secret that has a calendar's templates.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct TemplateRef {
    #[serde(default)]
    pub kind: TemplateKind,
    #[schemars(length(max = 253), pattern(r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub name: String,
    /// The object's namespace. Default: the calendar's. An object in another namespace must be labelled
    /// `yardmaster.dev/shared: "true"`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), pattern(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub namespace: Option<String>,
}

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
    IntoStaticStr,
)]
pub enum TemplateKind {
    #[default]
    ConfigMap,
    Secret,
}

/// Whether releases can use the calendar, and whether it is open.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReleaseCalendarStatus {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The `resourceVersion` of the ConfigMap or Secret whose templates the hub is using.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template_version: Option<String>,
    /// The ReleaseRevision that a release would be sealed with now. Absent while the calendar is not ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// When the calendar next opens or closes. Absent if it never will.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_change: Option<Time>,
    /// The next holidays that the hub has read, and those of the past week: up to 16 for the calendar, and as many for
    /// each window.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holidays: Vec<HolidayStatus>,
    /// The `consoleUrl` of the hub's config, from which commands make their links.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub console_url: Option<String>,
    /// `Ready` says whether the calendar and its templates are valid, and `Open` whether the calendar is open now.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "super::schemas::conditions")]
    pub conditions: Vec<Condition>,
}

/// A period in which a holiday file closes the calendar or a window.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct HolidayStatus {
    /// The event's summary.
    pub name: String,
    pub from: Time,
    pub to: Time,
    /// The environment whose window is closed. Absent if the whole calendar is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub environment: Option<String>,
}

/// The `versionParam` of a calendar that sets none.
pub const DEFAULT_VERSION_PARAM: &str = "version";

impl ReleaseCalendarSpec {
    pub fn version_param(&self) -> &str {
        self.version_param.as_deref().unwrap_or(DEFAULT_VERSION_PARAM)
    }

    pub fn rollback_scope(&self) -> RollbackScope {
        let default = if self.environments.is_empty() { RollbackScope::Stage } else { RollbackScope::Environment };
        self.rollback_scope.unwrap_or(default)
    }

    pub fn environment(&self, name: &str) -> Option<&Environment> {
        self.environments.iter().find(|environment| environment.name == name)
    }

    /// The holiday files of the calendar itself, and of every window.
    pub fn holiday_files(&self) -> impl Iterator<Item = &HolidayFile> {
        let windows = self.environments.iter().filter_map(|environment| environment.window.as_ref());
        self.holidays.iter().chain(windows.flat_map(|window| &window.holidays))
    }
}

impl ReleaseCalendar {
    /// Whether releases of other namespaces may use the calendar.
    pub fn is_shared(&self) -> bool {
        labels::is_shared(&self.metadata)
    }
}
