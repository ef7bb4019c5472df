//! What follows a stage's end: another attempt, or the end of the release with the rollbacks that it owes.

use super::choose_rollbacks::{automatic_rollbacks, set_rollbacks_owed};
use super::draft::PlanDraft;
use super::failures::{StageFailure, failed_stages, failure_after_retries};
use super::next_stages::startable_stages;
use super::replicas::{ReplicaState, ReplicaStates, allowed_retries};
use crate::api::{Phase, RunRecord};
use crate::release::model::wait::{Blocked, Gate};

/// Applies a Cancel, or ends an owner whose stage has failed for good. Either waits until no attempt is open, and a
/// failure also until the release has finished the other environments that it is inside.
///
/// A retry takes no change: the stage is not done, so it runs again.
pub fn handle_stage_end(plan: &mut PlanDraft) -> Gate {
    if !plan.execution.cancelling && !plan.phase.is_finished() {
        let stages = Vec::from_iter(plan.execution.unresolved_failures().map(|record| record.pipeline.clone()));
        stages.iter().try_for_each(|stage| conclude_rollout(plan, stage))?;
    }
    if plan.execution.has_open_attempt() {
        return Ok(());
    }
    if std::mem::take(&mut plan.execution.cancelling) {
        plan.execution.rollbacks_owed.clear();
        if !plan.phase.is_finished() {
            plan.phase = Phase::Cancelled;
        }
    }
    let failures = failed_stages(plan)?;
    if failures.is_empty() || has_an_environment_to_finish(plan, &failures)? { Ok(()) } else { end_with_failures(plan) }
}

/// If a stage with several runs has no run left to make, and few enough have failed, completes it by tolerating those.
pub fn conclude_rollout(plan: &mut PlanDraft, stage: &str) -> Gate {
    let rollout = plan.execution.started_rollout(stage).filter(|_| !plan.execution.has_open_attempt_at(stage));
    let Some(placement) = rollout else { return Ok(()) };
    let states = ReplicaStates::new(&plan.execution, placement, allowed_retries(plan, stage)?);
    if states.final_phase(placement).is_some() || states.has(ReplicaState::Due) {
        return Ok(());
    }
    let has_no_retry_left =
        |record: &RunRecord| record.replica.is_some_and(|replica| states.of(replica) == ReplicaState::Failed);
    let failed = plan.execution.pipeline_runs.iter_mut().filter(|it| it.is_attempt_at(stage) && it.is_unresolved());
    failed.for_each(|record| record.tolerated = has_no_retry_left(record));
    plan.placement_mut(stage).into_iter().for_each(|placement| placement.retrying.clear());
    Ok(())
}

fn has_an_environment_to_finish(plan: &PlanDraft, failures: &[StageFailure]) -> Result<bool, Blocked> {
    let may_go_on = !plan.is_deleting && !plan.execution.environments.is_empty();
    Ok(may_go_on && !startable_stages(&plan.execution, plan.calendar()?.definition, failures).is_empty())
}

/// Ends the owner as failed or cancelled, with the automatic rollbacks that it then owes.
fn end_with_failures(plan: &mut PlanDraft) -> Gate {
    // A stage that had retries left gets none now, so it has failed too.
    let failures = plan.execution.unresolved_failures().filter_map(|record| failure_after_retries(plan, record, 0));
    let failures = Vec::from_iter(failures);
    let calls_for_rollback = |failure: &&StageFailure| {
        let is_inside = failure.environment.as_ref().is_some_and(|name| plan.execution.has_entered(name));
        failure.phase == Phase::Failed && (failure.may_have_run || is_inside) || failure.is_rejection && is_inside
    };
    let to_undo = Vec::from_iter(failures.iter().filter(calls_for_rollback));
    // That would bring back the very version that a person has just gone back from.
    if !to_undo.is_empty() && !plan.execution.goes_back_without_gates() {
        let owed = automatic_rollbacks(plan, &to_undo)?;
        set_rollbacks_owed(plan, owed);
    }
    plan.execution.placements.iter_mut().for_each(|placement| placement.retrying.clear());
    plan.phase = if failures.iter().any(|it| it.phase == Phase::Failed) { Phase::Failed } else { Phase::Cancelled };
    Ok(())
}
