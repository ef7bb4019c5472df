//! The status of a `ReleaseEvent`.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Amendment, CalendarChange, ExecutionStatus, LostNotifications, Notification, Notify, Phase, PredecessorBinding,
    StageStatus, UnplannedWait, Waiting,
};

/// How far the release has come, and what it waits for.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ReleaseEventStatus {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    #[serde(default)]
    pub phase: Phase,
    /// The release's first UID, which a restore does not change. Its runs are named after it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub key: String,
    /// The release name, as it was when the hub first saw the release.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub release_name: String,
    /// The value of the param or result that the calendar's `versionParam` names, cut short if it is long.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// Why the hub did not accept a release that goes back or is imported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
    /// The release's number among the releases of its calendar and release name, in the order of their creation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sequence: Option<i64>,
    /// In a worker's queue, this orders the releases that were created in the same second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arrival: Option<i64>,
    /// When the hub first saw the release.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_seen: Option<Time>,
    /// When the release is due, including any delay from `runAfter`. Fixed once the release starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<Time>,
    /// The release that the hub has picked for each name in `spec.runAfter`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub run_after: Vec<PredecessorBinding>,
    /// The ReleaseGroup that the release belongs to, or asks to join.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<GroupRef>,
    /// The object name of the leader of the release's group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leader: Option<String>,
    /// The newer release that took the turn or, with environments, the last one that this release could run in. This
    /// release can no longer be started, retried, skipped or rolled back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overtaken_by: Option<String>,
    /// The stage that is running or is next; of several, the most pressing. Once the release has finished, the last
    /// stage that ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
    /// What that stage waits for, unless that is just the end of a run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<Waiting>,
    /// While the release is paused: the UID of the Pause in `actions` that says by whom, and why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_action: Option<String>,
    /// The state of every stage, each after those that it needs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<StageStatus>,
    /// Each Amend that was applied, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub amendments: Vec<Amendment>,
    /// How the calendar has changed since the release was sealed. Present only while the release can still be amended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calendar_changed: Option<CalendarChange>,
    /// True if the release was created with the annotation `yardmaster.dev/sealed`. It is then a sealed release that
    /// was re-created without its status, as by a backup tool.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub recreated: bool,
    /// The sinks and the bucket that the calendar last named. The hub uses them if the calendar is deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub report_to: Option<ReportTo>,
    /// The notifications that a sink has yet to accept, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notifications: Vec<Notification>,
    /// For each sink, the notifications that the hub gave up delivering.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lost_notifications: Vec<LostNotifications>,
    /// Since when the release has been stuck. The hub keeps this only if a sink is to be notified of `Stalled`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unplanned_wait: Option<UnplannedWait>,
    /// The conditions `Finished`, `Succeeded`, `RolledBack`, `FinallySucceeded`, `Ready` and `Stalled`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(schema_with = "super::schemas::conditions")]
    pub conditions: Vec<Condition>,
    #[serde(flatten)]
    pub execution: ExecutionStatus,
}

/// Where a release's notifications and its archive go.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ReportTo {
    /// The calendar's `notify`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notify: Vec<Notify>,
    /// The calendar's `history.bucket`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bucket: Option<String>,
}

/// Names a ReleaseGroup.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct GroupRef {
    /// The ReleaseGroup's object name.
    pub name: String,
    /// The ReleaseGroup's `spec.number`.
    pub number: i32,
}

impl ReleaseEventStatus {
    /// What each stage waits for, with the stage's name. The most pressing wait comes first.
    pub fn stage_waits(&self) -> impl Iterator<Item = (&str, &Waiting)> {
        let waits = self.stages.iter().filter_map(|stage| Some((stage.name.as_str(), stage.waiting.as_ref()?)));
        let shown_at = waits.clone().find(|(_, wait)| Some(*wait) == self.waiting.as_ref()).map(|(stage, _)| stage);
        let first = self.waiting.as_ref().map(|wait| (shown_at.or(self.stage.as_deref()).unwrap_or_default(), wait));
        first.into_iter().chain(waits.filter(move |(stage, _)| first.is_none_or(|(shown, _)| shown != *stage)))
    }

    pub fn revisions(&self) -> impl Iterator<Item = &String> {
        self.execution.revisions().chain(self.amendments.iter().filter_map(|amendment| amendment.revision.as_ref()))
    }

    pub fn environment_of(&self, stage: &str) -> Option<&str> {
        self.stages.iter().find(|it| it.name == stage)?.environment.as_deref()
    }

    /// The newer release that superseded this one: the one that took the turn, or that entered an environment where
    /// this release has stages left.
    pub fn superseded_by(&self) -> Option<&String> {
        let unfinished =
            self.stages.iter().filter(|it| !it.finally && self.execution.finished_stage_records(&it.name).is_none());
        let mut environments = unfinished.filter_map(|stage| stage.environment.as_ref());
        environments.find_map(|name| self.execution.overtaker_in(name)).or(self.overtaken_by.as_ref())
    }
}
