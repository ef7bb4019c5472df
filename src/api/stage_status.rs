//! `status.stages`: the state of each of a release's stages.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ExecutionStatus, Phase, RunStatus, Waiting};

/// One stage of the release, and what it waits for.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct StageStatus {
    pub name: String,
    pub state: StageState,
    /// For a shared stage that the release's group has run without it, as after the release failed: its state there.
    #[serde(rename = "stateInGroup", skip_serializing_if = "Option::is_none")]
    pub state_in_group: Option<StageState>,
    /// The stages that it needs. Absent if that is just the one before it, and for a `finally` stage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub needs: Option<Vec<String>>,
    /// The environment that the stage runs in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub environment: Option<String>,
    /// True for one of the calendar's `finally` stages.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub finally: bool,
    /// True if the stage has a rollback.
    #[serde(default, rename = "hasRollback", skip_serializing_if = "std::ops::Not::not")]
    pub has_rollback: bool,
    /// True if the stage has `verify`, and so no run.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub verify: bool,
    /// What the stage or its rollback waits for, unless that is just the end of a run or of the stages that it needs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<Waiting>,
}

/// A stage is `NotStarted` until the stages that it needs are done, and then `Waiting` until its run has started.
#[derive(Clone, Copy, Debug, Deserialize, Eq, JsonSchema, PartialEq, Serialize, strum::Display)]
pub enum StageState {
    Completed,
    Skipped,
    Running,
    Waiting,
    Failed,
    Cancelled,
    RolledBack,
    NotStarted,
}

impl StageState {
    /// `is_next` says whether the hub is trying to start the stage.
    pub fn of(execution: &ExecutionStatus, phase: Phase, stage: &str, is_next: bool) -> Self {
        let mut records =
            execution.pipeline_runs.iter().filter(|it| it.stage() == stage && !it.is_of_an_earlier_ending());
        if records.clone().any(|record| record.status == RunStatus::Running) || is_next && execution.is_verifying(stage)
        {
            return Self::Running;
        }
        match (execution.finished_stage_records(stage), records.next_back()) {
            (_, Some(last)) if last.is_rollback() && !is_next => match last.status {
                RunStatus::Completed => Self::RolledBack,
                status if status.has_ended() => Self::Failed,
                _ => Self::Waiting,
            },
            (Some(done), _) if done.iter().all(|record| record.status == RunStatus::Skipped) => Self::Skipped,
            (Some(_), _) => Self::Completed,
            (_, Some(last)) if !last.status.has_ended() => Self::Waiting,
            _ if is_next => Self::Waiting,
            (_, Some(last)) => match execution.unresolved_failure_at(stage) {
                Some(failure) if failure.was_cancelled() => Self::Cancelled,
                Some(_) => Self::Failed,
                None if execution.rollbacks_owed.iter().any(|owed| owed.stage == stage) => Self::Waiting,
                None if phase.is_finished() && last.status != RunStatus::Skipped => Self::Cancelled,
                None => Self::NotStarted,
            },
            (_, None) => Self::NotStarted,
        }
    }
}
