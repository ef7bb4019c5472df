//! After a restore, recording the runs that the old hub started after the snapshot was taken.
//!
//! Those runs passed their gates then, so no gate is checked. They are adopted stage by stage, as the release reaches
//! them, so that retries and rollbacks follow as they did the first time.

use super::placement::assign::{new_assignment, store_placement, stored_or_new_placement};
use super::placement::candidates::replica_spec;
use super::runner::StageRunner;
use super::unrecorded_runs::{check_fleet_listed, unrecorded_runs_of};
use crate::api::{Placement, RunRecord, SchedulingMode};
use crate::release::execution::draft::{PlanDraft, Progress};
use crate::release::execution::records::new_record;
use crate::release::execution::replicas::{ReplicaState, ReplicaStates};
use crate::release::model::wait::Blocked;
use crate::release::run_spec::placement_request::PlacementRequest;
use crate::release::run_spec::spec::RunSpec;
use crate::tekton::Run;

impl StageRunner {
    /// Adopts the stage's unrecorded runs. Returns `Some` if the plan must end here: it has adopted a run, or a worker
    /// has yet to list its runs.
    pub fn adopt(&mut self, plan: &mut PlanDraft, spec: &RunSpec) -> Option<Result<Progress, Blocked>> {
        plan.execution.restored.as_ref()?;
        let known_records = plan.execution.pipeline_runs.len();
        for run in unrecorded_runs_of(plan, &spec.identity.stage) {
            adopt_run(plan, spec, run);
        }
        if plan.execution.pipeline_runs.len() > known_records {
            return Some(self.progress(plan));
        }
        check_fleet_listed(plan).err().map(Err)
    }
}

/// Records the run as an open attempt, if the stage still needs that run.
fn adopt_run(plan: &mut PlanDraft, spec: &RunSpec, run: &Run) {
    let run_spec = match spec.placement_request() {
        Some(placement_request) => assign_adopted_run(plan, spec, placement_request, run),
        None => (!plan.execution.has_open_attempt_at(&spec.identity.stage) && run.identity.replica.is_none())
            .then(|| spec.clone()),
    };
    plan.execution.pipeline_runs.extend(run_spec.map(|spec| RunRecord {
        attempt: spec.identity.attempt.max(run.identity.attempt),
        cluster: run.identity.cluster.clone(),
        name: run.key.name.clone(),
        uid: Some(run.uid.clone()),
        ..new_record(&spec)
    }));
}

/// Assigns the run's replica to the worker that has the run, whatever the policy would choose today. Returns the
/// replica's spec, or `None` if that replica needs no attempt.
fn assign_adopted_run(
    plan: &mut PlanDraft,
    spec: &RunSpec,
    placement_request: &PlacementRequest,
    run: &Run,
) -> Option<RunSpec> {
    let (stage, cluster) = (&spec.identity.stage, &run.identity.cluster);
    let mut placement = stored_or_new_placement(plan, placement_request, stage);
    if placement.mode == SchedulingMode::Duplicate && !placement.clusters.is_empty() {
        add_duplicate_worker(plan, placement_request, &mut placement, cluster);
    }
    let on_worker = placement.clusters.iter().find(|assignment| assignment.cluster == *cluster);
    let replica = match placement.mode {
        SchedulingMode::Duplicate => *on_worker?.replicas.first()?,
        _ => run.identity.replica.unwrap_or(0),
    };
    ReplicaStates::in_plan(plan, &placement).replicas_in(ReplicaState::Due).find(|due| *due == replica)?;
    if !on_worker.is_some_and(|assignment| assignment.replicas.contains(&replica)) {
        placement.clusters.iter_mut().for_each(|assignment| assignment.replicas.retain(|other| *other != replica));
        match placement.clusters.iter_mut().find(|assignment| assignment.cluster == *cluster) {
            Some(assignment) => assignment.replicas.push(replica),
            None => placement.clusters.push(new_assignment(plan, placement_request, stage, cluster, vec![replica])),
        }
        placement.clusters.retain(|assignment| !assignment.replicas.is_empty());
        placement.decisions = placement.decisions.saturating_add(1);
        placement.explanation = "its runs were found on their workers after a restore".to_owned();
    }
    let spec = replica_spec(plan, spec, &placement, cluster, replica);
    store_placement(plan, placement_request, placement);
    Some(spec)
}

/// Adds a worker to a `Duplicate`. Although the policy no longer chooses it, it has run the stage and may need a
/// rollback.
fn add_duplicate_worker(
    plan: &mut PlanDraft,
    placement_request: &PlacementRequest,
    placement: &mut Placement,
    cluster: &str,
) {
    if placement.clusters.iter().any(|assignment| assignment.cluster == cluster) {
        return;
    }
    placement.clusters.push(new_assignment(
        plan,
        placement_request,
        &placement.stage,
        cluster,
        vec![placement.replicas],
    ));
    placement.replicas = placement.replicas.saturating_add(1);
    let records = plan.execution.pipeline_runs.iter_mut();
    for record in records.filter(|record| record.pipeline == placement.stage && record.replicas.is_some()) {
        record.replicas = Some(placement.replicas);
    }
}
