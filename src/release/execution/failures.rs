//! Which stages have failed or been cancelled for good, so that no retry follows.

use super::draft::PlanDraft;
use super::replicas::{ReplicaStates, allowed_retries};
use crate::api::end_reasons::{FAILED_OVER, RUN_REFUSED};
use crate::api::{Phase, RunRecord, RunStatus, as_count};
use crate::release::model::wait::Blocked;

/// A stage that stops its release.
pub struct StageFailure {
    pub stage: String,
    pub environment: Option<String>,
    /// `Failed` or `Cancelled`.
    pub phase: Phase,
    /// Whether one of the attempts may have changed something on a worker, or has found something wrong there.
    pub may_have_run: bool,
    pub is_rejection: bool,
    /// Whether the stage, or one of its waves, has failed its checks.
    pub is_check: bool,
}

/// The stages of an unfinished owner that have failed for good, oldest first. `finally` stages are left out.
pub fn failed_stages(plan: &PlanDraft) -> Result<Vec<StageFailure>, Blocked> {
    let unresolved = plan.execution.unresolved_failures().filter(|_| !plan.phase.is_finished());
    unresolved.filter_map(|record| failure_at(plan, &record.pipeline).transpose()).collect()
}

/// The rollouts that are being retried on some workers, and have failed for good on others.
pub fn partly_retried_failures<'p>(plan: &'p PlanDraft) -> impl Iterator<Item = StageFailure> + 'p {
    let retried = plan.execution.placements.iter().filter(|placement| !placement.retrying.is_empty());
    retried.filter_map(|placement| {
        let last = plan.execution.unresolved_failure_at(&placement.stage)?;
        let phase = ReplicaStates::in_plan(plan, placement).final_phase(placement)?;
        let (stage, environment) = (placement.stage.clone(), last.environment.clone());
        Some(StageFailure {
            stage,
            environment,
            phase,
            may_have_run: last.may_have_run(),
            is_rejection: false,
            is_check: has_failed_checks(plan, &placement.stage),
        })
    })
}

/// The stage's failure, unless it has none or will be retried.
pub fn failure_at(plan: &PlanDraft, stage: &str) -> Result<Option<StageFailure>, Blocked> {
    let Some(record) = plan.execution.unresolved_failure_at(stage) else { return Ok(None) };
    // A cancel is never retried, so it takes effect even without the calendar.
    let is_cancel = record.status == RunStatus::Cancelled && (record.replica.is_none() || record.shared);
    Ok(failure_after_retries(plan, record, if is_cancel { 0 } else { allowed_retries(plan, stage)? }))
}

/// The failure of the stage of `last`, which is its unresolved attempt, if it may have this many `retries`.
pub fn failure_after_retries(plan: &PlanDraft, last: &RunRecord, retries: i32) -> Option<StageFailure> {
    let stage = &last.pipeline;
    let attempts = || plan.execution.pipeline_runs.iter().filter(|record| record.is_attempt_at(stage));
    let failures = || attempts().filter(|record| record.is_failed_or_cancelled() && !record.resumed);
    let (phase, has_run) = if last.replica.is_some() && !last.shared {
        let placement = plan.execution.started_rollout(stage)?;
        let states = ReplicaStates::new(&plan.execution, placement, retries);
        let phase = states.final_phase(placement).filter(|_| !states.is_retrying(placement) || plan.is_deleting)?;
        (phase, attempts().any(RunRecord::may_have_run))
    } else {
        let phase = if last.status == RunStatus::Cancelled { Phase::Cancelled } else { Phase::Failed };
        let is_retried =
            phase == Phase::Failed && !last.has_reason(RUN_REFUSED) && failures().count() <= as_count(retries);
        (Some(phase).filter(|_| !is_retried)?, failures().any(RunRecord::may_have_run))
    };
    let is_check = has_failed_checks(plan, stage);
    Some(StageFailure {
        stage: stage.clone(),
        environment: last.environment.clone(),
        phase,
        may_have_run: has_run || is_check || attempts().any(|record| record.has_reason(FAILED_OVER)),
        is_rejection: last.is_rejection(),
        is_check,
    })
}

/// After a Retry on some workers, the last failure need not be the one of the checks.
fn has_failed_checks(plan: &PlanDraft, stage: &str) -> bool {
    plan.execution.pipeline_runs.iter().any(|it| it.is_attempt_at(stage) && it.is_check() && it.is_unresolved())
}
