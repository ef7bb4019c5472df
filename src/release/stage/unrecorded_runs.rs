//! Finding the runs that a restored status lacks, because they started after the snapshot was taken.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::api::RunRecord;
use crate::release::execution::draft::PlanDraft;
use crate::release::model::wait::{Blocked, Gate, name_list, wait_if};
use crate::release::run_spec::spec::{RunSpec, run_name_prefix};
use crate::tekton::{Run, RunIdentity};

/// The owner's runs that have started but have no record. The plan depends only on the fleet's health: a worker's runs
/// are listed before it becomes ready, and no more such runs appear later.
fn unrecorded_runs<'a>(plan: &PlanDraft<'a>) -> impl Iterator<Item = &'a Arc<Run>> {
    let prefix = plan.calendar.sibling(&run_name_prefix(&plan.identity.owner));
    let recorded = BTreeSet::from_iter(plan.execution.pipeline_runs.iter().filter_map(|record| record.uid.as_ref()));
    plan.view.runs_with_prefix_untracked(prefix).filter(move |run| {
        (&run.identity.hub, &run.identity.key) == (&plan.identity.hub, &plan.identity.key)
            && !(run.is_spec_pending || run.is_withdrawn)
            && !recorded.contains(&run.uid)
    })
}

/// The unrecorded runs of one stage, earliest attempt first. Runs of a later round are left until a user repeats the
/// Retry that the snapshot lacks.
pub fn unrecorded_runs_of<'a>(plan: &PlanDraft<'a>, stage: &str) -> Vec<&'a Arc<Run>> {
    let is_adoptable = |RunIdentity { stage: run_stage, rollback, round, .. }: &RunIdentity| {
        run_stage == stage && rollback.is_none() && *round <= plan.execution.round
    };
    let mut runs: Vec<_> = unrecorded_runs(plan).filter(|run| is_adoptable(&run.identity)).collect();
    runs.sort_by_key(|run| run.identity.attempt);
    runs
}

/// Whether the old hub has already started this rollback. A rollback has only one possible name, so its spec finds it.
pub fn can_adopt(plan: &PlanDraft, rollback: &RunSpec) -> bool {
    plan.execution.restored.is_some() && plan.created_run(rollback).is_some_and(|run| !run.is_spec_pending)
}

/// Whether the owner was restored, and the stage is known to have no unrecorded run.
pub fn has_nothing_to_adopt(plan: &PlanDraft, stage: &str) -> bool {
    plan.execution.restored.is_some() && check_fleet_listed(plan).is_ok() && unrecorded_runs_of(plan, stage).is_empty()
}

/// Adds the unrecorded runs, and the workers that are not ready, to a `Held` message. It lists the runs of all stages,
/// since a later stage's run shows that the earlier stages ran too.
pub fn mention_unrecorded_runs(plan: &PlanDraft, held: Blocked) -> Blocked {
    let runs = unrecorded_runs(plan).map(|run| format!("{} on {}", run.identity.pipeline(), run.identity.cluster));
    let runs: Vec<_> = runs.collect();
    let unready =
        plan.view.fleet().workers().filter(|worker| !plan.view.is_ready_for(worker, &plan.calendar.namespace));
    let unready: Vec<_> = unready.map(|worker| worker.name.as_str()).collect();
    held.edit_waiting(|waiting| {
        if !unready.is_empty() {
            waiting.message +=
                &format!(". Runs on these workers cannot be seen: {}", name_list(unready.iter().copied()));
        }
        if !runs.is_empty() {
            waiting.message += &format!(". These did run since: {}", name_list(runs.iter().map(String::as_str)));
        }
    })
}

/// Whether the owner was restored, and the attempt is not known to have started after that.
pub fn predates_restore(plan: &PlanDraft, record: &RunRecord) -> bool {
    let restored = plan.execution.restored.as_ref();
    restored.is_some_and(|restored| record.start_time.as_ref().is_none_or(|start| start <= restored))
}

/// After a restore, waits until every worker has listed its runs or failed to connect. Otherwise the hub might repeat a
/// stage that already ran.
pub fn check_fleet_listed(plan: &PlanDraft) -> Gate {
    wait_if(plan.view.fleet().workers().any(|worker| plan.view.is_connecting(worker)), || Blocked::Undetermined)
}
