//! Keeping `status.ending`: which `finally` stages a release owes, and the outcome that they get.

use super::draft::PlanDraft;
use crate::api::{Ending, Outcome, Phase, ReleaseEvent, RunRecord, RunStatus};

/// Makes the `finally` stages owed after a new ending. `stored` is the release as the plan found it.
pub fn note_ending(plan: &mut PlanDraft, stored: &ReleaseEvent) {
    // A group's runs do not count. A member that has none of its own has never had the turn.
    let is_own_run = |record: &RunRecord| record.may_have_run() && !record.shared;
    let has_started_anything = || plan.execution.pipeline_runs.iter().any(is_own_run);
    if is_new_ending(plan, stored)
        && !stored.goes_back()
        && has_started_anything()
        && let Ok(calendar) = plan.calendar()
    {
        let owed = Vec::from_iter(calendar.spec.finally.iter().map(|stage| stage.name.clone()));
        plan.execution.ending = (!owed.is_empty()).then(|| Ending { outcome: outcome(plan), owed, failed: Vec::new() });
        for record in plan.execution.pipeline_runs.iter_mut().filter(|record| record.finally) {
            (record.resumed, record.tolerated) = (true, false);
        }
        // The workers may have changed since the last ending, so each stage is placed afresh.
        plan.execution.placements.retain(|placement| !calendar.spec.is_finally(&placement.stage));
    }
    note_failed_rollback(plan);
}

/// Whether the release has ended in this plan, or a person has asked for its rollback.
pub fn is_new_ending(plan: &PlanDraft, stored: &ReleaseEvent) -> bool {
    plan.phase.is_finished() && (!stored.phase().is_finished() || stored.execution().round != plan.execution.round)
}

/// The outcome is not `RolledBack` after all if that rollback has failed or been cancelled.
pub fn note_failed_rollback(plan: &mut PlanDraft) {
    let has_completed = plan.execution.last_rollback().is_some_and(|last| last.status == RunStatus::Completed);
    let has_failed = plan.phase.is_finished() && plan.execution.rollbacks_owed.is_empty() && !has_completed;
    if let Some(ending) = plan.execution.ending.as_mut().filter(|it| has_failed && it.outcome == Outcome::RolledBack) {
        ending.outcome = Outcome::Failed;
    }
}

/// Takes a `finally` stage off those that are owed.
pub fn end_finally_stage(plan: &mut PlanDraft, stage: &str, has_failed: bool) {
    if let Some(ending) = &mut plan.execution.ending {
        ending.owed.retain(|owed| owed != stage);
        ending.failed.extend(has_failed.then(|| stage.to_owned()));
    }
}

fn outcome(plan: &PlanDraft) -> Outcome {
    let execution = &plan.execution;
    match plan.phase {
        _ if execution.rollbacks_owed.iter().any(|owed| owed.requested) => Outcome::RolledBack,
        Phase::Completed if !execution.is_rolled_back() => Outcome::Completed,
        Phase::Cancelled if plan.is_deleting && execution.unresolved_failure().is_none() => Outcome::Deleted,
        Phase::Cancelled => Outcome::Cancelled,
        Phase::Superseded => Outcome::Superseded,
        _ => Outcome::Failed,
    }
}
