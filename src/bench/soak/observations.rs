//! What the checks are given: each release as its users saw it, and each run as its worker saw it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::Value;

use super::editor::LAST_STAGE_NAMES;
use super::script::{Intervention, ScriptedRelease};
use crate::api::Verb;
use crate::bench::testbed::Testbed;
use crate::sandbox::RunStart;

/// A release, and what the users did to it.
#[derive(Clone, Debug, Default)]
pub struct SubmittedRelease {
    pub script: ScriptedRelease,
    /// The release's `spec.time`, or when it was resumed.
    pub not_before: Option<Timestamp>,
    /// Each action, with the time just before it was sent.
    pub actions: Vec<(Verb, Timestamp)>,
    /// The param `version`, as a user last set it.
    pub version: String,
    pub approvals: Vec<AppliedApproval>,
    /// When the release was created again without its status.
    pub recreated: Option<Timestamp>,
    /// When each Retry or Rollback was sent that the hub applied. Each makes the release end once more.
    pub reopenings: Vec<Timestamp>,
}

impl SubmittedRelease {
    pub fn has_sent(&self, action: Verb, by: Timestamp) -> bool {
        self.actions.iter().any(|(verb, time)| *verb == action && *time <= by)
    }

    /// Whether a user cancelled or deleted the release, which may stop it at any point.
    pub fn may_be_cut_short(&self) -> bool {
        self.has_sent(Verb::Cancel, Timestamp::MAX) || self.script.intervention == Some(Intervention::Delete)
    }
}

/// An approval that the hub applied, with what it covered.
#[derive(Clone, Debug)]
pub struct AppliedApproval {
    pub sent: Timestamp,
    pub version: String,
    /// The last edit of the calendar `changing` that had begun when the approval was applied.
    pub last_edition: u32,
}

impl AppliedApproval {
    pub fn covers(&self, run: &StartedRun) -> bool {
        let mut words = run.first_param.split(' ');
        self.sent <= run.began
            && words.next() == Some(&self.version)
            && words.all(|edition| edition.parse().is_ok_and(|edition: u32| edition <= self.last_edition))
    }
}

/// A run that began on a worker.
#[derive(Clone, Debug, Default)]
pub struct StartedRun {
    pub name: String,
    pub uid: String,
    pub worker: String,
    /// The object name of its release or its group.
    pub owner: String,
    pub stage: String,
    pub is_rollback: bool,
    pub replica: String,
    pub attempt: String,
    /// Depending on the stage: the build's result, a group's members, the version that a rollback returns to, a
    /// `finally` stage's `_outcome`, or what [`super::editor`] puts there.
    pub first_param: String,
    pub params: BTreeMap<String, String>,
    pub service_account: String,
    pub began: Timestamp,
    /// Tekton's reason, and the time by which the run and all its tasks had ended.
    pub end: Option<(&'static str, Timestamp)>,
}

impl StartedRun {
    /// Every run that has begun on a worker so far.
    pub fn all_on(testbed: &Testbed) -> Vec<Self> {
        let clusters = testbed.workers.iter().map(|worker| &worker.cluster);
        clusters.flat_map(|it| it.starts().into_iter().map(|start| Self::new(it.name(), start))).collect()
    }

    fn new(worker: &str, RunStart { name, uid, object, time, end, task_stopped, .. }: RunStart) -> Self {
        let text = |pointer: &str| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned();
        let annotation = |key: &str| text(&format!("/metadata/annotations/yardmaster.dev~1{key}"));
        let params: BTreeMap<_, _> = (0..)
            .map(|index| (text(&format!("/spec/params/{index}/name")), text(&format!("/spec/params/{index}/value"))))
            .take_while(|(name, _)| !name.is_empty())
            .collect();
        // The run of a `rollbackRef` has no template to put the version first.
        let version = params.get("version").filter(|_| object.pointer("/spec/pipelineRef").is_some()).cloned();
        Self {
            name,
            uid,
            worker: worker.to_owned(),
            owner: annotation("release") + &annotation("group"),
            // The editor keeps renaming this stage, and both names count as one.
            stage: if LAST_STAGE_NAMES.contains(&annotation("stage").as_str()) {
                "ship".to_owned()
            } else {
                annotation("stage")
            },
            is_rollback: !annotation("rollback").is_empty(),
            replica: annotation("replica"),
            attempt: annotation("attempt"),
            first_param: version.unwrap_or_else(|| text("/spec/params/0/value")),
            params,
            service_account: text("/spec/taskRunTemplate/serviceAccountName"),
            began: time,
            end: match (end, task_stopped) {
                (Some((reason, time)), Some(stopped)) => Some((reason, stopped.max(time))),
                // After `CouldntGetTask`, Tekton leaves the run's task going.
                (end, _) => end.filter(|(reason, _)| *reason != "CouldntGetTask"),
            },
        }
    }

    pub fn ended_by(&self, time: Timestamp) -> bool {
        self.end.is_some_and(|(_, ended)| ended <= time)
    }

    pub fn succeeded_by(&self, time: Timestamp) -> bool {
        self.ended_by(time) && self.end.is_some_and(|(reason, _)| reason == "Succeeded")
    }

    pub fn param(&self, name: &str) -> &str {
        self.params.get(name).map_or("", String::as_str)
    }

    pub fn is_finally(&self) -> bool {
        ["teardown", "announce"].contains(&self.stage.as_str())
    }

    pub fn is_attempt_at(&self, stage: &str) -> bool {
        self.stage == stage && !self.is_rollback
    }
}
