//! Retrying a release in one environment, after it was rolled back in an earlier one that a newer release now has.

use super::refusal::Refusal;
use crate::api::end_reasons::OVERTAKEN;
use crate::api::{ActionRecord, EnvironmentStatus, RunRecord, RunStatus, Stage};
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::next_stages::{has_stages_left_in, startable_stages};
use crate::release::execution::records::{append_record, check_room_for_record, end_attempt, record_without_run};
use crate::release::execution::reopen::reopen;
use crate::release::model::definition::Definition;

/// Reopens the release, if stages that it completed once and may not repeat are all that keeps it from an environment
/// where it is the newest. Those are recorded as skipped, with the results that they had. Returns whether it did.
pub fn retry_past_overtaken_stages(plan: &mut PlanDraft, action: &ActionRecord) -> Result<bool, Refusal> {
    let definition = plan.calendar()?.definition;
    let skipped = Vec::from_iter(needed_stages(plan, definition).filter_map(|stage| skipped_record(plan, stage)));
    if skipped.is_empty() || !plan.phase.is_finished() {
        return Ok(false);
    }
    check_room_for_record(plan, skipped.len())?;
    let mut execution = plan.execution.clone();
    execution.pipeline_runs.extend(skipped.iter().cloned());
    let startable = startable_stages(&execution, definition, &[]);
    let can_go_on = startable.iter().any(|stage| action.stage.as_ref().is_none_or(|name| *name == stage.name));
    if can_go_on {
        reopen(plan);
        skipped.into_iter().for_each(|record| append_record(plan, record));
    }
    Ok(can_go_on)
}

/// The stages that are not done, and are needed by an environment where the release is the newest and has stages left.
fn needed_stages<'d>(plan: &PlanDraft, definition: &'d Definition) -> impl Iterator<Item = &'d Stage> {
    let is_unfinished =
        |it: &&EnvironmentStatus| it.is_newest() && has_stages_left_in(&plan.execution, definition, &it.name);
    let environments = plan.execution.environments.iter().filter(is_unfinished);
    let needed = Vec::from_iter(environments.flat_map(|it| definition.graph.needed_by_environment(&it.name)));
    definition.stages_in_order().filter(move |it| needed.contains(&it.name.as_str()) && !plan.execution.is_done(it))
}

/// `None` unless a newer release has entered the stage's environment, and the stage's last attempt had completed.
fn skipped_record(plan: &PlanDraft, stage: &Stage) -> Option<RunRecord> {
    let environment = stage.environment.as_ref()?;
    let newer = plan.execution.overtaker_in(environment)?;
    let attempts = || plan.execution.pipeline_runs.iter().filter(|record| record.is_attempt_at(&stage.name));
    attempts().next_back().filter(|last| last.counts_as_done())?;
    // Of a stage's several runs, later stages see the first replica's that completed.
    let completed = attempts().filter(|record| record.status == RunStatus::Completed && record.has_results());
    let mut record = record_without_run(plan, &stage.name, None);
    if let Some(first) = completed.min_by_key(|record| record.replica) {
        (record.results, record.omitted_results) = (first.results.clone(), first.omitted_results.clone());
    }
    let message =
        format!("it completed before its rollback, and release {newer} has entered environment {environment}");
    end_attempt(plan, &mut record, RunStatus::Skipped, OVERTAKEN, &message);
    Some(record)
}
