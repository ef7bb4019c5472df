//! A stage's `when`: evaluating it, and recording the stage as skipped.

use std::collections::BTreeSet;

use super::next_run::scope_of_stage;
use super::owner::StageOwner;
use crate::api::end_reasons::CONDITION_FALSE;
use crate::api::{Reason, RunRecord, RunStatus, Stage, StageGraph};
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::records::{check_room_with_rollbacks, end_stage_without_run};
use crate::release::execution::seal::seal;
use crate::release::model::wait::{Because, Blocked, Gate};
use crate::release::store::calendar::Calendar;

/// Whether the stage's `when` is false. Once the stage has had a run, it is not evaluated again.
pub fn is_ruled_out<'a>(owner: &impl StageOwner<'a>, calendar: Calendar<'a>, stage: &Stage) -> Result<bool, Blocked> {
    let has_had_a_run = || {
        let mut attempts = owner.plan().execution.pipeline_runs.iter().filter(|it| it.is_attempt_at(&stage.name));
        attempts.any(|record| record.uid.is_some() && !record.is_of_an_earlier_ending())
    };
    let Some(condition) = calendar.definition.condition(&stage.name).filter(|_| !has_had_a_run()) else {
        return Ok(false);
    };
    let holds = condition.evaluate(&scope_of_stage(owner, calendar, stage)?.condition_values());
    holds.map(|holds| !holds).map_err(|why| {
        Reason::ConditionError.because(format!("the when of stage {} cannot be evaluated: {why}", stage.name))
    })
}

/// Records the stage as skipped. That seals the owner, so that the params cannot change under the decision.
pub fn skip_ruled_out_stage(plan: &mut PlanDraft, stage: &Stage) -> Gate {
    check_room_with_rollbacks(plan, 0)?;
    seal(plan)?;
    let message = format!("its when is false: {}", stage.when.as_deref().unwrap_or_default());
    end_stage_without_run(plan, &stage.name, RunStatus::Skipped, CONDITION_FALSE, &message);
    plan.execution.placements.retain(|placement| placement.stage != stage.name);
    Ok(())
}

/// After an Amend, has the skipped stages of each environment that the release has yet to enter evaluated again, so
/// that what approvers then see follows from the new params. An environment that the release has gone past is left.
/// So is one that a newer release has entered, since a stage that is open again there would supersede this release.
pub fn reconsider_skipped_stages(plan: &mut PlanDraft, graph: &StageGraph) {
    let execution = &plan.execution;
    let is_still_ahead = |environment: &String| {
        let own = BTreeSet::from_iter(
            execution.pipeline_runs.iter().filter(|it| it.is_in(environment)).map(|it| &it.pipeline),
        );
        let has_run = |it: &&RunRecord| it.uid.is_some() || it.is_check() && it.status == RunStatus::Completed;
        let mut others = execution.pipeline_runs.iter().filter(|it| !it.is_in(environment)).filter(has_run);
        !execution.has_entered(environment)
            && execution.overtaker_in(environment).is_none()
            && !others.any(|other| own.iter().any(|stage| graph.is_ancestor(stage, &other.pipeline)))
    };
    let environments = BTreeSet::from_iter(execution.pipeline_runs.iter().filter_map(|it| it.environment.clone()));
    for environment in Vec::from_iter(environments.into_iter().filter(is_still_ahead)) {
        let skipped =
            plan.execution.pipeline_runs.iter_mut().filter(|it| it.has_reason(CONDITION_FALSE) && !it.finally);
        skipped.filter(|record| record.is_in(&environment)).for_each(|record| record.resumed = true);
    }
}
