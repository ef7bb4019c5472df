//! The record of one attempt at a stage or a rollback.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::Results;
use super::end_reasons::{
    ABANDONED, APPROVAL_TIMED_OUT, CHECK_FAILED, CONDITION_FALSE, FAILED_OVER, IMPORTED, INCONCLUSIVE, LEFT_BEHIND,
    NOT_NEEDED, ORPHANED, OVERTAKEN, RAN_BEFORE, REJECTED, REPLACED, UNSCHEDULABLE, VERIFIED, WITHDRAWN,
};
use super::values::is_zero;

/// One attempt at a stage, or at its rollback.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RunRecord {
    /// The stage's name or, for a rollback, its template's name. A `rollbackRef` has the name `<stage>-rollback`.
    pub pipeline: String,
    /// For a rollback: the stage that it undoes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollback_of: Option<String>,
    /// The environment of the stage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub environment: Option<String>,
    /// True for an attempt at a `finally` stage.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub finally: bool,
    /// Which attempt this is, from 1.
    pub attempt: i32,
    /// Which of the stage's runs this is, from 0, if a placement policy gives the stage several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replica: Option<i32>,
    /// How many runs the stage has, if a placement policy gives it several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// The worker. Absent if the stage was skipped before it had one.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cluster: String,
    /// The PipelineRun's name on the worker.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// The PipelineRun's UID. Absent if no run was created.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
    pub status: RunStatus,
    /// The reason for the status: Tekton's, or the hub's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The cause, if the attempt did not succeed. Only the last few attempts keep their messages.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// When the run started, by the worker's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<Time>,
    /// When the run ended, by the worker's clock, or by the hub's if Tekton never ended it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_time: Option<Time>,
    /// When the hub saw the run end, by the hub's clock and rounded up. Soak times count from this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_time: Option<Time>,
    /// The ReleaseRevision that the run was made from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// How many of the release's `status.amendments` applied to the run's params.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub amendment: i32,
    /// For a shared stage: the member whose params the run got.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leader: Option<String>,
    /// The ReleaseRevision with the followed Pipelines, Tasks and StepActions that were approved for the run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub followers: Option<String>,
    /// The run's results by name. Each is a string, an array of strings or an object of strings.
    #[serde(default, skip_serializing_if = "Results::is_empty")]
    pub results: Results,
    /// The names of the results that were too large to keep, or `*` if there were too many names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub omitted_results: Vec<String>,
    /// True if this is a copy of an attempt that the release's group made at a shared stage.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shared: bool,
    /// True if a Retry or Skip has moved past this failed or cancelled attempt, or past this rollback. Also true
    /// for a `finally` stage of an earlier ending, and for a `when` that an Amend has made due again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub resumed: bool,
    /// True if the run failed but the stage still completed, within its `maxFailures`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tolerated: bool,
    /// True until the checks of `rollout.verify` have passed after the run's wave.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unverified: bool,
    /// True if a Cancel with `force` gave up on the run. Its `finally` tasks do not run.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub forced: bool,
    /// Set while the hub cancels the run to move the stage to another worker: the reason that the attempt will end
    /// with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moving: Option<String>,
}

impl RunRecord {
    /// The stage that the attempt runs or undoes.
    pub fn stage(&self) -> &str {
        self.rollback_of.as_ref().unwrap_or(&self.pipeline)
    }

    pub fn is_rollback(&self) -> bool {
        self.rollback_of.is_some()
    }

    /// Whether this is an attempt at one of the calendar's `pipelines`, and not at a rollback or a `finally` stage.
    pub fn is_main_attempt(&self) -> bool {
        !self.is_rollback() && !self.finally
    }

    /// Whether this is an attempt at the stage, and not at a rollback whose template has that name.
    pub fn is_attempt_at(&self, stage: &str) -> bool {
        !self.is_rollback() && self.pipeline == stage
    }

    pub fn is_in(&self, environment: &str) -> bool {
        self.environment.as_deref() == Some(environment)
    }

    /// Whether this is a `finally` stage's attempt, and the release has ended again since.
    pub fn is_of_an_earlier_ending(&self) -> bool {
        self.finally && self.resumed
    }

    /// Whether the attempt was cancelled, also if its rollback has become due since.
    pub fn was_cancelled(&self) -> bool {
        self.status == RunStatus::Cancelled || self.status == RunStatus::Rollback && self.has_reason("Cancelled")
    }

    /// Such as `stage deploy failed on eu: Failed: task apply exited with 3`.
    pub fn describe_failure(&self) -> String {
        let kind = if self.finally { "finally stage" } else { "stage" };
        let what = match self.cluster.as_str() {
            "" if self.is_check() => "failed".to_owned(),
            "" => "did not start".to_owned(),
            cluster if self.was_cancelled() => format!("was cancelled on {cluster}"),
            cluster => format!("failed on {cluster}"),
        };
        format!("{kind} {} {what}{}", self.pipeline, self.cause())
    }

    /// The reason and the message, each after a colon, to end a sentence with.
    pub fn cause(&self) -> String {
        [&self.reason, &self.message].into_iter().flatten().flat_map(|part| [": ", part]).collect()
    }

    /// Whether this is the outcome of checks by metrics, which have no run.
    pub fn is_check(&self) -> bool {
        self.has_own_reason(&[VERIFIED, CHECK_FAILED, INCONCLUSIVE])
    }

    /// Whether the run has completed, and its wave has yet to pass its checks.
    pub fn awaits_its_checks(&self) -> bool {
        self.unverified && self.status == RunStatus::Completed
    }

    /// Whether the record stands for a deployment from before Yardmaster.
    pub fn is_imported(&self) -> bool {
        self.has_own_reason(&[IMPORTED])
    }

    /// Whether the record has the results of a run that completed elsewhere: before an import, or in the release that
    /// this one goes back to.
    pub fn completed_elsewhere(&self) -> bool {
        self.has_own_reason(&[IMPORTED, RAN_BEFORE])
    }

    /// Whether a Retry has skipped the stage, which had completed before, since a newer release has its environment.
    pub fn was_passed_over(&self) -> bool {
        self.status == RunStatus::Skipped && self.has_reason(OVERTAKEN)
    }

    /// Counts those that were too large to keep.
    pub fn has_results(&self) -> bool {
        !self.results.is_empty() || !self.omitted_results.is_empty()
    }

    /// Whether the hub made the record as it accepted a release that goes back or is imported.
    pub fn is_made_up_front(&self) -> bool {
        self.has_own_reason(&[IMPORTED, RAN_BEFORE, NOT_NEEDED])
    }

    /// Whether the hub left the stage out because the release has no need of it.
    pub fn was_not_needed(&self) -> bool {
        self.has_own_reason(&[CONDITION_FALSE, RAN_BEFORE, NOT_NEEDED]) && !self.resumed
    }

    /// A run's reason comes from Tekton, and could be any word.
    fn has_own_reason(&self, reasons: &[&str]) -> bool {
        self.uid.is_none() && reasons.iter().any(|reason| self.has_reason(reason))
    }

    /// Whether the stage was rejected, or not approved in time.
    pub fn is_rejection(&self) -> bool {
        self.has_own_reason(&[REJECTED, APPROVAL_TIMED_OUT])
    }

    /// The run's UID, unless the record is a member's copy of its group's attempt.
    pub fn claimed_uid(&self) -> Option<&String> {
        self.uid.as_ref().filter(|_| !self.shared)
    }

    pub fn has_reason(&self, reason: &str) -> bool {
        self.reason.as_deref() == Some(reason)
    }

    /// When the hub saw the attempt end. Records of format 1 have only the worker's time, which then stands in.
    pub fn observed_end(&self) -> Option<&Time> {
        self.observed_time.as_ref().or(self.completion_time.as_ref())
    }

    /// Whether the attempt may have changed anything on its worker.
    pub fn may_have_run(&self) -> bool {
        self.uid.is_some() && ![REPLACED, WITHDRAWN, UNSCHEDULABLE].iter().any(|reason| self.has_reason(reason))
    }

    /// Whether the attempt failed or was cancelled. An attempt that was replaced, left behind or moved does not count.
    pub fn is_failed_or_cancelled(&self) -> bool {
        matches!(self.status, RunStatus::Failed | RunStatus::Rollback | RunStatus::Cancelled)
            && !(self.has_reason(REPLACED) || self.has_reason(LEFT_BEHIND) || self.was_moved())
    }

    /// Whether the attempt failed or was cancelled, is not tolerated, and no Retry or Skip has moved past it.
    pub fn is_unresolved(&self) -> bool {
        self.is_failed_or_cancelled() && !self.resumed && !self.tolerated
    }

    pub fn was_moved(&self) -> bool {
        self.has_reason(UNSCHEDULABLE) || self.has_reason(FAILED_OVER)
    }

    /// Whether the hub ended the attempt without seeing its run end, and so cancels the run once the worker is
    /// reachable.
    pub fn was_given_up(&self) -> bool {
        [ABANDONED, FAILED_OVER, LEFT_BEHIND].iter().any(|reason| self.has_reason(reason))
    }

    /// Whether the attempt was given up or orphaned, so that its run may still be running.
    pub fn was_closed_unobserved(&self) -> bool {
        self.was_given_up() || self.has_reason(ORPHANED)
    }

    /// Whether the attempt completed, was skipped, or failed within `maxFailures`. Later rollbacks are not considered.
    pub fn counts_as_done(&self) -> bool {
        matches!(self.status, RunStatus::Completed | RunStatus::Skipped) && !self.resumed || self.tolerated
    }

    /// When the hub saw the attempt fail, if its run may have left logs. `None` for a member's copy of a group's
    /// attempt.
    pub fn failed_at(&self) -> Option<Timestamp> {
        let has_failed =
            matches!(self.status, RunStatus::Failed | RunStatus::Rollback) && !self.has_reason("Cancelled");
        let has_run = !self.shared && self.may_have_run() && !self.was_given_up();
        self.observed_time.as_ref().filter(|_| has_failed && has_run).map(|time| time.0)
    }
}

/// The state of an attempt. `Rollback` means that it failed or was cancelled, and its rollback is due or has run.
/// `Unknown` means that its worker is not registered.
#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display, IntoStaticStr,
)]
pub enum RunStatus {
    #[default]
    Pending,
    Running,
    Completed,
    Failed,
    Cancelled,
    Rollback,
    Skipped,
    Unknown,
}

impl RunStatus {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Running | Self::Unknown)
    }
}

/// A rollback of one stage on one worker, which has yet to complete.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct OwedRollback {
    pub stage: String,
    pub template: String,
    pub cluster: String,
    /// True if a person asked for the rollback. It then runs even during a pause.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub requested: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_whose_worker_gives_the_reason_rejected_is_no_rejection() {
        let rejection = RunRecord { reason: Some(REJECTED.to_owned()), ..RunRecord::default() };
        let run = RunRecord { uid: Some("u".to_owned()), ..rejection.clone() };
        assert!(rejection.is_rejection() && !run.is_rejection());
    }
}
