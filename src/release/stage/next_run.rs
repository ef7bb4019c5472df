//! Making the spec of a stage's next run.

use std::sync::Arc;

use super::owner::StageOwner;
use crate::api::{RunRecord, RunStatus, Stage};
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::previous::previous_for_stage;
use crate::release::execution::visible_results::records_seen_by_stage;
use crate::release::model::wait::Blocked;
use crate::release::run_spec::params::{ParamScope, WorkerChoice};
use crate::release::run_spec::placement_request::PlacementRequest;
use crate::release::run_spec::source::RunSource;
use crate::release::run_spec::spec::{RunSpec, RunTarget};
use crate::release::store::calendar::Calendar;

/// The spec of the stage's next attempt, with the owner's params and before any approval is applied.
pub fn run_spec<'a>(
    owner: &impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &Stage,
) -> Result<Arc<RunSpec>, Blocked> {
    if !calendar.spec.is_finally(&stage.name) && !owner.plan().execution.goes_back_without_gates() {
        calendar.timetable()?;
    }
    stage_spec(owner.plan(), &scope_of_stage(owner, calendar, stage)?, stage)
}

/// What the params of the stage's next attempt come from.
pub fn scope_of_stage<'a: 's, 's>(
    owner: &'s impl StageOwner<'a>,
    calendar: Calendar<'a>,
    stage: &Stage,
) -> Result<ParamScope<'s>, Blocked> {
    let execution = &owner.plan().execution;
    let records = records_seen_by_stage(execution, calendar.definition, &stage.name);
    let scope = owner.param_scope(calendar, Some(stage), owner.leader()?, records);
    let Some(ending) = execution.ending.as_ref().filter(|_| calendar.spec.is_finally(&stage.name)) else {
        return Ok(scope);
    };

    // A `finally` stage needs no approval, so an Amend that no run has used must not reach it.
    let is_in_its_environment = |record: &&RunRecord| stage.environment.as_ref().is_none_or(|name| record.is_in(name));
    let mut attempts = execution.pipeline_runs.iter().filter(|it| it.is_main_attempt() && it.claimed_uid().is_some());
    let last = attempts.rfind(is_in_its_environment);
    Ok(ParamScope { outcome: Some(ending.outcome), ..last.into_iter().fold(scope, ParamScope::for_attempt) })
}

/// The spec of the next attempt at `stage`, or of the attempt that is claimed and has not started.
pub fn stage_spec(plan: &PlanDraft, scope: &ParamScope, stage: &Stage) -> Result<Arc<RunSpec>, Blocked> {
    let stored = plan.execution.placement(&stage.name);
    // Only the policy that placed a started run may move it, whatever the params say now.
    let is_running = plan.execution.open_attempts_at(&stage.name).any(|record| record.status == RunStatus::Running);
    let begun = plan.execution.started_rollout(&stage.name).or(stored.filter(|_| is_running));
    let choice = match begun {
        _ if stage.verify.is_some() => WorkerChoice::Cluster { name: String::new(), by: String::new() },
        Some(placement) => WorkerChoice::Policy(placement.policy.clone()),
        None => scope.choose_worker(stage, plan.view.default_cluster())?,
    };
    let target = match choice {
        WorkerChoice::Cluster { name, by } => RunTarget::Named { cluster: name, by },
        WorkerChoice::Policy(name) => {
            RunTarget::Placed(Arc::new(PlacementRequest::new(plan.view, scope, name, stored, begun.is_some())?))
        }
    };
    let source = RunSource::of_stage(scope.calendar, stage)?;
    let (identity, previous) =
        (plan.with_next_attempt(plan.identity_for(&stage.name)), || Ok(previous_for_stage(plan, scope.release, stage)));
    RunSpec::new(scope, source, target, identity, plan.execution.revision.clone(), previous).map(Arc::new)
}
