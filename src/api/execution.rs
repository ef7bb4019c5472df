//! The part of a status that releases and groups have in common: attempts, approvals, actions and rollbacks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::ObjectMeta;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::going_back::GoBackStatus;
use super::values::is_zero;
use super::verify::{Verification, VerificationState};
use super::{
    ActionRecord, ApprovalRecord, Ending, EnvironmentState, EnvironmentStatus, FORMAT, OwedRollback, Placement,
    RunRecord, RunStatus, Stage, Verb, as_count,
};

/// The attempts, approvals, actions and rollbacks of a release or a group.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ExecutionStatus {
    /// The version of this status's format; 1 if absent. A hub does not touch an object whose format is later than its
    /// own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<u32>,
    /// The ReleaseRevision, in the hub's namespace, with the sealed stages and templates. Absent until the seal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// The last approval at each approval gate that has been reached.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approvals: Vec<ApprovalRecord>,
    /// By approval gate: when its `timeout` began to count.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub awaiting_approval: BTreeMap<String, Time>,
    /// Each environment that the release is ready for or has entered, or that a newer release has entered.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub environments: Vec<EnvironmentStatus>,
    /// How the release last ended, if its calendar has `finally` stages.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ending: Option<Ending>,
    /// Present if the release goes back to an earlier one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub go_back: Option<GoBackStatus>,
    /// For each stage that is checked by its metrics: the latest round of checks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub verifications: Vec<Verification>,
    /// Every attempt at a stage or a rollback, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pipeline_runs: Vec<RunRecord>,
    /// For each stage that a placement policy places: where it runs, and why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub placements: Vec<Placement>,
    /// The rollbacks that have yet to complete, in the order in which they run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rollbacks_owed: Vec<OwedRollback>,
    /// The ReleaseActions that the hub has decided, oldest first. Of the refused ones, and of Cancels and Rollbacks,
    /// only the latest are kept.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub actions: Vec<ActionRecord>,
    /// How many actions the hub has dropped from `actions`. Each ReleaseAction's own status still has its outcome.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub dropped_actions: i32,
    /// True from when a Cancel is applied until the runs under way have ended.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cancelling: bool,
    /// How many times an action has continued or rolled back the release or group after it had finished.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub round: i32,
    /// When this object was restored from a snapshot. The workers may have runs of it that `pipelineRuns` lacks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restored: Option<Time>,
}

/// How far a release, or a group's shared stages, have come.
#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, Hash, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr,
)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Completed,
    Failed,
    Cancelled,
    Superseded,
}

impl Phase {
    pub fn is_finished(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

impl ExecutionStatus {
    pub fn is_from_a_later_version(&self) -> bool {
        self.format.is_some_and(|format| format > FORMAT)
    }

    /// The names of the ReleaseRevisions that the status refers to. A name may repeat.
    pub fn revisions(&self) -> impl Iterator<Item = &String> {
        let from_runs = self.pipeline_runs.iter().flat_map(|record| [&record.revision, &record.followers]);
        let from_approvals = self.approvals.iter().map(|approval| &approval.followers);
        let gone_back_to = self.go_back.iter().flat_map(|go_back| go_back.followers.values());
        from_runs.chain(from_approvals).chain([&self.revision]).flatten().chain(gone_back_to)
    }

    /// Whether the release goes back to one that was approved and completed there, and so is treated as a rollback.
    pub fn goes_back_without_gates(&self) -> bool {
        self.go_back.as_ref().is_some_and(|go_back| go_back.gated_because.is_none())
    }

    pub fn verification(&self, stage: &str) -> Option<&Verification> {
        self.verifications.iter().find(|verification| verification.stage == stage)
    }

    pub fn is_verifying(&self, stage: &str) -> bool {
        self.verification(stage).is_some_and(|verification| verification.state == VerificationState::Running)
    }

    /// How many actions were ever recorded, including those that have been dropped.
    pub fn decided_action_count(&self) -> usize {
        self.actions.len() + usize::try_from(self.dropped_actions).unwrap_or(0)
    }

    /// The attempts that have not ended.
    pub fn open_attempts(&self) -> impl Iterator<Item = &RunRecord> {
        self.pipeline_runs.iter().filter(|record| !record.status.has_ended())
    }

    pub fn has_open_attempt(&self) -> bool {
        self.open_attempts().next().is_some()
    }

    /// The open attempts at one stage, without its rollbacks.
    pub fn open_attempts_at<'a>(&'a self, stage: &'a str) -> impl Iterator<Item = &'a RunRecord> {
        self.open_attempts().filter(move |record| record.is_attempt_at(stage))
    }

    pub fn has_open_attempt_at(&self, stage: &str) -> bool {
        self.open_attempts_at(stage).next().is_some()
    }

    pub fn placement(&self, stage: &str) -> Option<&Placement> {
        self.placements.iter().find(|placement| placement.stage == stage)
    }

    /// Whether a run is under way, or a rollback or a `finally` stage is owed.
    pub fn has_work_left(&self) -> bool {
        self.has_open_attempt() || !self.rollbacks_owed.is_empty() || !self.finally_owed().is_empty()
    }

    /// The `finally` stages that have yet to end.
    pub fn finally_owed(&self) -> &[String] {
        self.ending.as_ref().map_or(&[], |ending| &ending.owed)
    }

    pub fn environment(&self, name: &str) -> Option<&EnvironmentStatus> {
        self.environments.iter().find(|environment| environment.name == name)
    }

    /// Edits the entry for the environment, which is added if there is none.
    pub fn edit_environment(&mut self, name: &str, edit: impl FnOnce(&mut EnvironmentStatus)) {
        if self.environment(name).is_none() {
            self.environments.push(EnvironmentStatus { name: name.to_owned(), ..EnvironmentStatus::default() });
        }
        if let Some(environment) = self.environments.iter_mut().find(|environment| environment.name == name) {
            edit(environment);
        }
    }

    pub fn state_in(&self, environment: &str) -> EnvironmentState {
        self.environment(environment).map(|it| it.state).unwrap_or_default()
    }

    pub fn is_inside(&self, environment: &str) -> bool {
        self.state_in(environment) == EnvironmentState::Inside
    }

    pub fn has_entered(&self, environment: &str) -> bool {
        self.environment(environment).is_some_and(|it| it.entered.is_some())
    }

    /// The newer release that has entered the environment, if one has.
    pub fn overtaker_in(&self, environment: &str) -> Option<&String> {
        self.environment(environment)?.overtaken_by.as_ref()
    }

    /// The actions of one kind that were applied, and not refused or forwarded to a group.
    pub fn applied_actions(&self, verb: Verb) -> impl Iterator<Item = &ActionRecord> {
        self.actions
            .iter()
            .filter(move |record| record.action == verb && record.refused.is_none() && record.group.is_none())
    }

    pub fn action(&self, uid: &str) -> Option<&ActionRecord> {
        self.actions.iter().find(|record| record.uid == uid)
    }

    /// The last attempt at each replica of a stage, except those that a rollback has begun to undo. A stage with a
    /// single run has the replica `None`.
    pub fn current_attempts(&self, stage: &str) -> BTreeMap<Option<i32>, &RunRecord> {
        let mut current = BTreeMap::<_, &RunRecord>::new();
        for record in self.pipeline_runs.iter().filter(|it| it.stage() == stage && !it.is_of_an_earlier_ending()) {
            if !record.is_rollback() {
                if record.replica.is_none() || current.contains_key(&None) {
                    current.clear();
                }
                current.insert(record.replica, record);
            } else if record.may_have_run() {
                // A tolerated failure still counts after its rollback: only a Retry runs that replica again.
                let is_still_tolerated = |run: &RunRecord| run.tolerated && !run.resumed;
                current.retain(|replica, run| {
                    replica.is_some() && (run.cluster != record.cluster || is_still_tolerated(run))
                });
            }
        }
        current
    }

    /// Whether the stage is done by a run that completed, or by an import. A skipped stage is not.
    pub fn has_deployed_stage(&self, stage: &str) -> bool {
        let records = self.finished_stage_records(stage).unwrap_or_default();
        records.iter().any(|record| record.status == RunStatus::Completed || record.is_imported())
    }

    /// If the stage is done, the record of each of its runs. See [`RunRecord::counts_as_done`].
    pub fn finished_stage_records(&self, stage: &str) -> Option<Vec<&RunRecord>> {
        let records: Vec<_> = self.current_attempts(stage).into_values().collect();
        let is_done = records.len() == records.first()?.replicas.map_or(1, as_count)
            && records.iter().all(|record| record.counts_as_done() && !record.awaits_its_checks())
            && !self.rollbacks_owed.iter().any(|owed| owed.stage == stage);
        is_done.then_some(records)
    }

    /// Whether all of the stage's runs count as done, with no rollback of them begun or owed.
    pub fn is_done(&self, stage: &Stage) -> bool {
        self.finished_stage_records(&stage.name).is_some()
    }

    /// The records of the stages that are done, oldest stage first. `finally` stages are left out.
    pub fn done_records(&self) -> impl Iterator<Item = &RunRecord> {
        let mut stages = Vec::new();
        for record in self.pipeline_runs.iter().rev().filter(|record| record.is_main_attempt()) {
            if !stages.contains(&&record.pipeline) {
                stages.push(&record.pipeline);
            }
        }
        stages.into_iter().rev().filter_map(|stage| self.finished_stage_records(stage)).flatten()
    }

    /// The first of `stages` that is not done, except that a stage which is part way through its runs is finished
    /// first.
    pub fn next_stage<'s>(&self, stages: impl Iterator<Item = &'s Stage> + Clone) -> Option<&'s Stage> {
        let last = self.pipeline_runs.iter().rfind(|it| !it.finally).filter(|last| !last.is_rollback() && !last.shared);
        // Skipping a worker before the first run begins nothing, and an edit may still put another stage first.
        // So may an Amend, after a rollout whose runs have all failed.
        let is_part_way =
            |stage| self.current_attempts(stage).values().any(|it| it.counts_as_done() || !it.status.has_ended());
        let begun = last.filter(|last| {
            last.replica.is_some() && self.has_started() && is_part_way(&last.pipeline)
                || last.status == RunStatus::Running
        });
        // An earlier stage that has since been rolled back still goes before the stage that has begun.
        let is_undone = |stage: &Stage| {
            let mut undone = self.pipeline_runs.iter().filter_map(|record| record.rollback_of.as_ref());
            undone.any(|name| *name == stage.name) && !self.is_done(stage)
        };
        let is_begun = |stage: &Stage| begun.is_some_and(|record| record.pipeline == stage.name);
        let under_way = stages.clone().filter(|stage| is_begun(stage) || is_undone(stage)).filter(|_| begun.is_some());
        under_way.chain(stages).find(|stage| !self.is_done(stage))
    }

    /// The placement of a stage with several runs, once the first run is claimed. From then on, no edit replaces it.
    pub fn started_rollout(&self, stage: &str) -> Option<&Placement> {
        let last = self.pipeline_runs.iter().rfind(|record| record.is_attempt_at(stage))?;
        self.placement(stage).filter(|_| last.replica.is_some() && !last.shared && !last.is_of_an_earlier_ending())
    }

    /// The last attempt at any stage, not counting rollbacks and `finally` stages.
    pub fn last_attempt(&self) -> Option<&RunRecord> {
        self.pipeline_runs.iter().rfind(|record| record.is_main_attempt())
    }

    /// When the hub last saw a run end, among the stages that are done.
    pub fn last_completion(&self) -> Option<Timestamp> {
        self.done_records().filter_map(|record| Some(record.observed_end()?.0)).max()
    }

    /// The failed or cancelled attempt that the stage ended with, unless a Retry or Skip has moved past it or it is
    /// tolerated. For a stage with several runs, each replica's last attempt is considered.
    pub fn unresolved_failure_at(&self, stage: &str) -> Option<&RunRecord> {
        let attempts = self.pipeline_runs.iter().rev().filter(|record| record.is_attempt_at(stage));
        let (last, mut seen) = (attempts.clone().next()?, BTreeSet::new());
        let mut latest =
            attempts.take_while(|record| record.replicas == last.replicas).filter(|record| seen.insert(record.replica));
        latest.find(|record| record.is_unresolved())
    }

    /// [`Self::unresolved_failure_at`] each stage that has one, oldest first. `finally` stages are left out.
    pub fn unresolved_failures(&self) -> impl Iterator<Item = &RunRecord> {
        let mut seen = BTreeSet::new();
        let failures = self.pipeline_runs.iter().filter(|record| record.is_main_attempt() && record.is_unresolved());
        let stages = failures.filter(move |record| seen.insert(&record.pipeline));
        stages.filter_map(|record| self.unresolved_failure_at(&record.pipeline))
    }

    /// The one of [`Self::unresolved_failures`] that tells best what went wrong: a failure before a cancel.
    pub fn unresolved_failure(&self) -> Option<&RunRecord> {
        self.unresolved_failures().min_by_key(|record| record.status == RunStatus::Cancelled)
    }

    /// The rollback that tells how the current rollbacks went: one that did not complete, or else the last. `None` if a
    /// stage has been attempted since, or a Retry or Skip has moved past them.
    pub fn last_rollback(&self) -> Option<&RunRecord> {
        let records = self.pipeline_runs.iter().rev().filter(|record| !record.finally);
        let rollbacks = records.take_while(|record| record.is_rollback() && !record.resumed);
        let mut seen = BTreeSet::new();
        let mut latest = rollbacks.clone().filter(|record| seen.insert((record.stage(), &record.cluster)));
        latest.find(|record| record.status != RunStatus::Completed).or_else(|| rollbacks.clone().next())
    }

    /// Whether a rollback is owed, or has been attempted and not moved past. It need not have succeeded.
    pub fn is_rolled_back(&self) -> bool {
        !self.rollbacks_owed.is_empty() || self.last_rollback().is_some()
    }

    /// Whether any run has been claimed, since its start may then land at any moment. A group's runs do not count for
    /// its members.
    pub fn has_started(&self) -> bool {
        self.pipeline_runs.iter().any(|record| record.claimed_uid().is_some())
    }

    pub fn is_expedited(&self) -> bool {
        self.applied_actions(Verb::Expedite).next().is_some()
    }

    pub fn approval(&self, gate: &str) -> Option<&ApprovalRecord> {
        self.approvals.iter().find(|approval| approval.gate == gate)
    }

    /// Stores an approval, in place of the last one at its gate.
    pub fn set_approval(&mut self, approval: ApprovalRecord) {
        self.approvals.retain(|earlier| earlier.gate != approval.gate);
        self.approvals.push(approval);
    }

    /// Voids the approval at one gate. Users see `why` after the words "void, as".
    pub fn void_approval(&mut self, gate: &str, why: &str) {
        self.approvals.iter_mut().filter(|it| it.gate == gate).for_each(|approval| approval.void(why));
    }

    /// Voids every approval. Users see `why` after the words "void, as".
    pub fn void_approvals(&mut self, why: &str) {
        self.approvals.iter_mut().for_each(|approval| approval.void(why));
        self.awaiting_approval.clear();
    }

    /// The attempt that a rollback of `stage` on `cluster` undoes.
    pub fn last_run_on(&self, stage: &str, cluster: &str) -> Option<&RunRecord> {
        let mut runs = self.pipeline_runs.iter().filter(|record| !record.is_rollback() && record.may_have_run());
        runs.rfind(|record| record.pipeline == stage && record.cluster == cluster && !record.shared)
    }
}

/// The execution status of an object that has no status yet.
pub(super) static EMPTY_EXECUTION: LazyLock<ExecutionStatus> = LazyLock::new(ExecutionStatus::default);

/// An owner's `status.key` or, before that is stored, the UID that will become its key.
pub(super) fn run_key<'a>(stored: Option<&'a String>, metadata: &'a ObjectMeta) -> &'a str {
    stored.filter(|key| !key.is_empty()).or(metadata.uid.as_ref()).map_or("", String::as_str)
}
