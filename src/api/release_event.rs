//! `ReleaseEvent`: one release.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::execution::{EMPTY_EXECUTION, run_key};
use super::going_back::{DeploymentOrder, GoBack};
use super::import::Import;
use super::names::short_version;
use super::pause::is_same_pause;
use super::{
    ActionRecord, Amendment, CalendarChange, ClampedTime, ExecutionStatus, LostNotifications, Notification,
    NotificationEvent, Notify, Param, Phase, PredecessorBinding, Reason, RunAfter, RunPolicy, RunRecord, Stage,
    StageStatus, UnplannedWait, Via, Waiting, as_count, labels, params_after,
};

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

impl ReleaseEvent {
    pub fn execution(&self) -> &ExecutionStatus {
        self.status.as_ref().map_or(&EMPTY_EXECUTION, |status| &status.execution)
    }

    pub fn phase(&self) -> Phase {
        self.status.as_ref().map_or(Phase::Pending, |status| status.phase)
    }

    pub fn waiting(&self) -> Option<&Waiting> {
        self.status.as_ref()?.waiting.as_ref()
    }

    pub fn stages(&self) -> &[StageStatus] {
        self.status.as_ref().map_or(&[], |status| &status.stages)
    }

    /// What each stage waits for, with the stage's name. The most pressing wait comes first.
    pub fn stage_waits(&self) -> impl Iterator<Item = (&str, &Waiting)> {
        self.status.iter().flat_map(ReleaseEventStatus::stage_waits)
    }

    /// When the release was first created. A restore resets `creationTimestamp`, so `status.firstSeen` then stands in.
    pub fn created(&self) -> Option<Timestamp> {
        let restored = self.status.as_ref().filter(|status| status.execution.restored.is_some());
        let first_seen = restored.and_then(|status| status.first_seen.as_ref());
        first_seen.or(self.metadata.creation_timestamp.as_ref()).map(|time| time.0)
    }

    /// Whether the release has finished and has nothing left to run, so that only an action can make it run again.
    pub fn is_settled(&self) -> bool {
        self.phase().is_finished() && !self.execution().has_work_left()
    }

    /// The `status.key`, which the release's runs are named after and labelled with.
    pub fn run_key(&self) -> &str {
        run_key(self.status.as_ref().map(|status| &status.key), &self.metadata)
    }

    pub fn amendments(&self) -> &[Amendment] {
        self.status.as_ref().map_or(&[], |status| &status.amendments)
    }

    /// The release's own params, with every amendment applied.
    pub fn params(&self) -> Vec<&Param> {
        params_after(&self.spec.params, self.amendments())
    }

    /// The user who created the release. Anyone can create a release that looks re-created, under any name, so such a
    /// release has no creator until someone amends it.
    pub fn creator(&self) -> Option<&String> {
        match self.is_recreated() {
            true => self.amendments().first().map(|amendment| &amendment.by),
            false => self.spec.requested_by.as_ref(),
        }
    }

    /// What created the release in its creator's name. As with [`Self::creator`], a re-created one has none.
    pub fn created_via(&self) -> Option<Via> {
        self.spec.via.filter(|_| !self.is_recreated())
    }

    /// The record of who paused the release, unless it may have been resumed and paused again since.
    pub fn pause_record(&self) -> Option<&ActionRecord> {
        let status = self.status.as_ref().filter(|_| self.spec.paused)?;
        let record = status.execution.action(status.pause_action.as_ref()?);
        record.filter(|_| is_same_pause(status.observed_generation, self.metadata.generation))
    }

    /// The creator, the authors, and everyone who amended the release. A name may repeat.
    pub fn authors(&self) -> impl Iterator<Item = &String> {
        let amenders = self.amendments().iter().map(|amendment| &amendment.by);
        self.spec.requested_by.iter().chain(&self.spec.authors).chain(amenders)
    }

    /// Whether the release was created with the sealed annotation already on it, as by a backup tool that drops
    /// statuses.
    pub fn is_recreated(&self) -> bool {
        self.status.as_ref().map_or_else(|| self.has_sealed_annotation(), |status| status.recreated)
    }

    /// Whether the annotation [`labels::SEALED`] names this release. A copy under another name does not count.
    pub fn has_sealed_annotation(&self) -> bool {
        self.annotations().get(labels::SEALED).is_some_and(|name| Some(name) == self.metadata.name.as_ref())
    }

    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers().iter().any(|name| name == finalizer)
    }

    /// `spec.group` as it is compared: in lower case, and absent if it is empty.
    pub fn group(&self) -> Option<String> {
        self.spec.group.as_ref().filter(|group| !group.is_empty()).map(|group| group.to_lowercase())
    }

    /// Whether the release's group runs the stage for it.
    pub fn is_shared_stage(&self, stage: &Stage) -> bool {
        stage.run_policy == RunPolicy::LeaderOnly && self.group().is_some()
    }

    /// The stages that the release runs itself.
    pub fn own_stages<'a>(&self, stages: &'a [Stage]) -> impl Iterator<Item = &'a Stage> {
        stages.iter().filter(|stage| !self.is_shared_stage(stage))
    }

    /// The names of the `ReleaseRevision`s that the release refers to.
    pub fn revisions(&self) -> impl Iterator<Item = &String> {
        self.status.iter().flat_map(ReleaseEventStatus::revisions)
    }

    pub fn amendment_count(&self) -> i32 {
        self.amendments().len().try_into().unwrap_or(i32::MAX)
    }

    /// The release's own params, as they were for one attempt.
    pub fn params_of(&self, attempt: &RunRecord) -> Vec<&Param> {
        let all = self.amendments();
        params_after(&self.spec.params, all.get(..as_count(attempt.amendment)).unwrap_or(all))
    }

    /// The version that the release had for one attempt or, for `None`, has now. If the status has none, the param
    /// `version_param` stands in.
    pub fn version_for(&self, attempt: Option<&RunRecord>, version_param: &str) -> Option<String> {
        let stored = match attempt.and_then(|attempt| self.amendments().get(as_count(attempt.amendment))) {
            Some(next_amendment) => next_amendment.previous_version.as_ref(),
            None => self.status.as_ref().and_then(|status| status.version.as_ref()),
        };
        let params = || attempt.map_or_else(|| self.params(), |attempt| self.params_of(attempt));
        stored.cloned().or_else(|| Some(short_version(&params().iter().find(|it| it.name == version_param)?.value)))
    }

    pub fn goes_back(&self) -> bool {
        self.spec.go_back.is_some()
    }

    pub fn is_imported(&self) -> bool {
        self.spec.imported.is_some()
    }

    /// Whether the release neither goes back nor is imported.
    pub fn is_ordinary(&self) -> bool {
        !self.goes_back() && !self.is_imported()
    }

    /// Where the release stands among the deployments of its name.
    pub fn deployment_order(&self) -> DeploymentOrder {
        let of_status = |status: &ReleaseEventStatus| match &status.execution.go_back {
            Some(go_back) => go_back.order.clone(),
            None => Some(DeploymentOrder {
                time: status.first_seen.clone()?,
                arrival: status.arrival.unwrap_or(0),
                go_backs: 0,
            }),
        };
        self.status.as_ref().filter(|_| !self.is_imported()).and_then(of_status).unwrap_or(DeploymentOrder::FIRST)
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

    /// Whether the stages that the release runs itself are done. A group's leader gets there before it is `Completed`,
    /// if shared stages follow its own.
    pub fn has_completed_own_stages(&self, stages: &[Stage]) -> bool {
        let execution = self.execution();
        match self.phase() {
            Phase::Completed => !execution.is_rolled_back(),
            _ => {
                self.own_stages(stages).next().is_some()
                    && self.own_stages(stages).all(|stage| execution.is_done(stage))
            }
        }
    }

    pub fn overtaken_by(&self) -> Option<&String> {
        self.status.as_ref()?.overtaken_by.as_ref()
    }

    pub fn time(&self) -> Option<Timestamp> {
        Some(self.status.as_ref()?.time.as_ref()?.0)
    }

    /// Whether the release completed, and has not been rolled back.
    pub fn is_deployed(&self) -> bool {
        self.phase() == Phase::Completed && !self.execution().is_rolled_back()
    }

    pub fn group_name(&self) -> Option<&String> {
        Some(&self.status.as_ref()?.group.as_ref()?.name)
    }

    /// Whether the release waits with the reason `PredecessorFailed`.
    pub fn has_failed_predecessor(&self) -> bool {
        self.waiting().is_some_and(|waiting| Reason::PredecessorFailed.is(waiting))
    }

    pub fn can_be_amended(&self) -> bool {
        !matches!(self.phase(), Phase::Completed | Phase::Superseded)
            && self.overtaken_by().is_none()
            && self.is_ordinary()
    }

    /// Whether even an Amend that changes nothing would help. It gives a re-created release a creator, and replaces an
    /// approval whose followed definitions are lost.
    pub fn benefits_from_empty_amend(&self) -> bool {
        self.is_recreated() || self.has_lost_a_revision() || self.waiting().is_some_and(|it| Reason::Followers.is(it))
    }

    pub fn has_lost_a_revision(&self) -> bool {
        self.waiting().is_some_and(|wait| Reason::RevisionNotFound.is(wait))
    }

    /// Whether the release was re-created without its status, and nobody has removed the held label yet.
    pub fn is_recreated_and_held(&self) -> bool {
        self.is_recreated() && self.is_held()
    }

    /// Whether the release is expedited and waits only for the turn, or for a slot that the release with the turn may
    /// keep taking.
    pub fn is_expedited_and_waiting(&self) -> bool {
        self.execution().is_expedited()
            && self.waiting().is_some_and(|waiting| Reason::Turn.is(waiting) || Reason::Queued.is(waiting))
    }

    pub fn lost_notifications(&self) -> &[LostNotifications] {
        self.status.as_ref().map_or(&[], |status| &status.lost_notifications)
    }

    /// Each sink that has lost notifications since the release was `before`, with how many it has lost since.
    pub fn notifications_lost_since<'a>(
        &'a self,
        before: &'a Self,
    ) -> impl Iterator<Item = (&'a LostNotifications, u32)> {
        self.lost_notifications().iter().filter_map(|loss| {
            let known = before.lost_notifications().iter().find(|it| it.sink == loss.sink).map_or(0, |it| it.count);
            Some((loss, u32::try_from(loss.count.saturating_sub(known)).ok().filter(|more| *more > 0)?))
        })
    }

    pub fn notifications(&self) -> &[Notification] {
        self.status.as_ref().map_or(&[], |status| &status.notifications)
    }

    /// Whether the release has the label [`labels::HELD`], which keeps a restored release from starting anything.
    pub fn is_held(&self) -> bool {
        self.labels().contains_key(labels::HELD)
    }
}

/// How many sinks `lostNotifications` lists: twice as many as a calendar may name, since it may name others later.
const MAX_SINKS_WITH_LOSSES: usize = 16;

impl ReleaseEventStatus {
    /// See [`ReleaseEvent::stage_waits`].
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

    /// Counts one more notification that `sink` will never get.
    pub fn count_lost_notification(&mut self, sink: &str, event: NotificationEvent, message: String, time: Time) {
        let losses = &mut self.lost_notifications;
        let earlier = losses.extract_if(.., |loss| loss.sink == sink).next().map_or(0, |loss| loss.count);
        losses.push(LostNotifications {
            sink: sink.to_owned(),
            count: earlier.saturating_add(1),
            event,
            time,
            message,
        });
        losses.drain(..losses.len().saturating_sub(MAX_SINKS_WITH_LOSSES));
    }
}
