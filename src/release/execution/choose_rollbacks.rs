//! Choosing which stages to roll back, on which workers and in which order.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::draft::PlanDraft;
use super::failures::StageFailure;
use crate::api::{
    ExecutionStatus, OwedRollback, OwnerKind, RollbackPolicy, RollbackScope, RunRecord, RunStatus, Stage, StageGraph,
};
use crate::release::model::definition::Definition;
use crate::release::model::wait::Blocked;

/// The rollbacks that these failures call for, by the calendar's `rollbackScope` and each `rollbackPolicy`.
pub fn automatic_rollbacks(plan: &PlanDraft, failures: &[&StageFailure]) -> Result<Vec<OwedRollback>, Blocked> {
    // A group rolls back only the stage that failed, since its members' own stages rely on the earlier shared ones.
    let scope = match plan.identity.owner_kind {
        OwnerKind::Release => plan.calendar()?.spec.rollback_scope,
        OwnerKind::Group => RollbackScope::Stage,
    };
    let definition = plan.calendar().ok().map(|calendar| calendar.definition);
    let undoes = |failure: &StageFailure, stage: &Stage| match scope {
        RollbackScope::Release => true,
        _ if failure.is_check && failure.environment.is_some() => stage.environment == failure.environment,
        // A stage with `verify` has nothing of its own to undo.
        _ if let Some(definition) = definition.filter(|it| failure.is_check && is_check(it, &failure.stage)) => {
            stages_checked_by(definition, &failure.stage).contains(stage.name.as_str())
        }
        RollbackScope::Environment if stage.environment.is_some() => stage.environment == failure.environment,
        RollbackScope::Environment | RollbackScope::Stage => stage.name == failure.stage,
    };
    rollbacks_of_stages(plan, |stage| {
        stage.rollback_policy == RollbackPolicy::Auto && failures.iter().any(|failure| undoes(failure, stage))
    })
}

fn is_check(definition: &Definition, stage: &str) -> bool {
    definition.spec.stage(stage).is_some_and(|stage| stage.verify.is_some())
}

/// The stages that a check needs, directly or through other checks.
fn stages_checked_by<'d>(definition: &'d Definition, check: &str) -> BTreeSet<&'d str> {
    let mut checked = BTreeSet::from_iter(definition.graph.needs(check));
    for stage in Vec::from_iter(definition.graph.ancestors(check)).into_iter().rev() {
        if checked.contains(stage) && is_check(definition, stage) {
            checked.extend(definition.graph.needs(stage));
        }
    }
    checked
}

/// The rollbacks of the `chosen` stages, each before those of its ancestors. There is one for each worker where the
/// stage ran, with the template that the stage named at the time. Environments that a newer release has entered are
/// left out.
pub fn rollbacks_of_stages(plan: &PlanDraft, chosen: impl Fn(&Stage) -> bool) -> Result<Vec<OwedRollback>, Blocked> {
    let mut owed = Vec::new();
    for (name, cluster) in runs_not_undone(plan) {
        let stage = plan.calendar_of(plan.execution.last_run_on(name, cluster))?.spec.stage(name);
        let template = stage.filter(|stage| chosen(stage)).and_then(Stage::rollback_name);
        let (stage, cluster) = (name.to_owned(), cluster.to_owned());
        owed.extend(template.map(|template| OwedRollback { stage, template, cluster, requested: false }));
    }
    owed.retain(|owed| overtaker_of_rollback(&plan.execution, owed).is_none());
    let graph = plan.calendar().ok().map(|calendar| &calendar.definition.graph);
    if let Some(graph) = graph.filter(|graph| !graph.is_chain() || ran_in_the_order_of(graph, plan, &owed)) {
        owed.sort_by_key(|owed| (Reverse(graph.position(&owed.stage)), owed.stage.clone()));
    }
    Ok(owed)
}

/// Whether the revisions that the stages ran at list them as `chain` does. If an edit has moved or removed one, only the
/// order of the runs says which built on which.
fn ran_in_the_order_of(chain: &StageGraph, plan: &PlanDraft, owed: &[OwedRollback]) -> bool {
    let mut stages = Vec::from_iter(BTreeSet::from_iter(owed.iter().map(|owed| &owed.stage)));
    stages.sort_by_key(|stage| chain.position(stage));
    let runs = owed.iter().filter_map(|owed| plan.execution.last_run_on(&owed.stage, &owed.cluster));
    let agrees = |then: &StageGraph| stages.iter().filter_map(|stage| then.position(stage)).is_sorted();
    stages.iter().all(|stage| chain.position(stage).is_some())
        && BTreeMap::from_iter(runs.map(|run| (&run.revision, run))).into_values().all(|run| {
            run.revision.is_some() && plan.calendar_of(Some(run)).is_ok_and(|then| agrees(&then.definition.graph))
        })
}

/// The environment that the rollback runs in.
pub fn environment_of_rollback<'e>(execution: &'e ExecutionStatus, owed: &OwedRollback) -> Option<&'e String> {
    execution.last_run_on(&owed.stage, &owed.cluster)?.environment.as_ref()
}

/// Drops the owed rollbacks whose environment a newer release has entered while they waited for the others.
pub fn drop_overtaken_rollbacks(execution: &mut ExecutionStatus) {
    let mut owed = std::mem::take(&mut execution.rollbacks_owed);
    owed.retain(|owed| overtaker_of_rollback(execution, owed).is_none());
    execution.rollbacks_owed = owed;
}

fn overtaker_of_rollback<'e>(execution: &'e ExecutionStatus, owed: &OwedRollback) -> Option<&'e String> {
    execution.environments.first()?;
    execution.overtaker_in(environment_of_rollback(execution, owed)?)
}

/// Each stage and worker with a run that has not been rolled back, latest first.
pub fn runs_not_undone<'p>(plan: &'p PlanDraft) -> Vec<(&'p str, &'p str)> {
    runs_not_undone_in(&plan.execution)
}

/// [`runs_not_undone`], for a stored status.
pub fn runs_not_undone_in(execution: &ExecutionStatus) -> Vec<(&str, &str)> {
    let mut ran = BTreeMap::new();
    let records = execution.pipeline_runs.iter().filter(|it| !it.shared && !it.finally && it.may_have_run());
    for (position, record) in records.enumerate() {
        let stage_and_worker = (record.stage(), record.cluster.as_str());
        if !record.is_rollback() {
            ran.insert(stage_and_worker, position);
        } else if record.status == RunStatus::Completed {
            ran.remove(&stage_and_worker);
        }
    }
    let mut ran: Vec<_> = ran.into_iter().collect();
    ran.sort_by_key(|(_, position)| Reverse(*position));
    ran.into_iter().map(|(stage_and_worker, _)| stage_and_worker).collect()
}

/// Stores the rollbacks to run, and voids the approvals if there are any. The failed attempts that they undo get the
/// status `Rollback`.
pub fn set_rollbacks_owed(plan: &mut PlanDraft, owed: Vec<OwedRollback>) {
    let last_attempts = plan.execution.unresolved_failures().chain(plan.execution.last_attempt());
    let current = last_attempts.flat_map(|last| plan.execution.current_attempts(&last.pipeline).into_values());
    let is_undone = |record: &&RunRecord| {
        let is_owed = |owed: &OwedRollback| {
            owed.stage == record.pipeline && (record.replica.is_none() || owed.cluster == record.cluster)
        };
        record.is_failed_or_cancelled() && !record.is_rejection() && owed.iter().any(is_owed)
    };
    let undone: Vec<_> = current.filter(is_undone).cloned().collect();
    for record in plan.execution.pipeline_runs.iter_mut().filter(|record| undone.contains(record)) {
        record.status = RunStatus::Rollback;
    }
    if !owed.is_empty() {
        plan.execution.void_approvals("there has been a rollback");
    }
    plan.execution.rollbacks_owed = owed;
}
