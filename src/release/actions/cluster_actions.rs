//! Retrying or skipping a rollout's runs on some of its workers.

use super::refusal::{Refusal, has_another_failure};
use crate::api::end_reasons::LEFT_BEHIND;
use crate::api::{Placement, RunRecord, RunStatus};
use crate::fleet::Health;
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::records::{
    append_record, check_room_with_rollbacks, end_attempt, record_without_run, replace_record,
};
use crate::release::execution::reopen::reopen_keeping_failures;
use crate::release::execution::replicas::{ReplicaState, ReplicaStates};
use crate::release::model::wait::name_list;
use crate::tekton::RunIdentity;

/// Makes the failed and cancelled runs on `clusters` due again. Failures on other workers still count.
pub fn retry_on_clusters(plan: &mut PlanDraft, placement: &Placement, clusters: &[String]) -> Result<(), Refusal> {
    let (states, is_finished) = (ReplicaStates::in_plan(plan, placement), plan.phase.is_finished());
    let can_be_retried = |state| {
        matches!(state, ReplicaState::Failed | ReplicaState::Cancelled) || state == ReplicaState::Due && is_finished
    };
    let runs = replicas_on_clusters(placement, &states, clusters, can_be_retried, "has no run that failed")?;
    let replicas: Vec<_> = runs.into_iter().map(|(replica, _)| replica).collect();
    mark_resumed(plan, &placement.stage, &replicas);
    plan.placement_mut(&placement.stage).into_iter().for_each(|placement| placement.retrying.extend(&replicas));
    reopen_keeping_failures(plan);
    Ok(())
}

/// Skips the runs on `clusters` that are not done or, without `clusters`, all that are not done. Each gets a `Skipped`
/// record. An open attempt can be skipped only if its worker is unreachable.
pub fn skip_on_clusters(plan: &mut PlanDraft, placement: &Placement, clusters: &[String]) -> Result<(), Refusal> {
    let states = ReplicaStates::in_plan(plan, placement);
    let runs = if clusters.is_empty() {
        let cluster_of = |replica| placement.clusters.iter().find(|assignment| assignment.replicas.contains(&replica));
        let left =
            states.by_replica.iter().filter(|(_, state)| **state != ReplicaState::Done).map(|(replica, _)| *replica);
        left.map(|replica| {
            (replica, cluster_of(replica).map(|assignment| assignment.cluster.clone()).unwrap_or_default())
        })
        .collect()
    } else {
        replicas_on_clusters(
            placement,
            &states,
            clusters,
            |state| state != ReplicaState::Done,
            "has nothing left to skip",
        )?
    };
    check_room_with_rollbacks(plan, runs.len())?;
    for (_, cluster) in runs.iter().filter(|(replica, _)| states.of(*replica) == ReplicaState::Open) {
        match plan.view.worker_health(cluster) {
            Some(Health::Connecting) => return Err(Refusal::NotYet),
            health => Refusal::unless(
                health != Some(&Health::Ready) || plan.view.denial(cluster, &plan.calendar.namespace).is_some(),
                format!("a run is under way on {cluster}: wait for it"),
            )?,
        }
    }
    mark_resumed(plan, &placement.stage, &runs.iter().map(|(replica, _)| *replica).collect::<Vec<_>>());
    runs.into_iter().for_each(|(replica, cluster)| skip_replica(plan, placement, replica, cluster));
    if ReplicaStates::in_plan(plan, placement).final_phase(placement).is_none()
        && !has_another_failure(plan, &placement.stage)
    {
        reopen_keeping_failures(plan);
    }
    Ok(())
}

fn skip_replica(plan: &mut PlanDraft, placement: &Placement, replica: i32, cluster: String) {
    let identity = RunIdentity { replica: Some(replica), ..plan.identity_for(&placement.stage) };
    let mut records = plan.execution.pipeline_runs.iter().cloned().enumerate();
    if let Some((position, mut open)) =
        records.find(|(_, record)| !record.status.has_ended() && identity.is_same_work_as(record))
    {
        let message = "it was skipped while its worker was out of reach, and is cancelled when that returns";
        end_attempt(plan, &mut open, RunStatus::Cancelled, LEFT_BEHIND, message);
        replace_record(plan, position, open);
    }
    append_record(
        plan,
        RunRecord { cluster, status: RunStatus::Skipped, ..record_without_run(plan, &placement.stage, Some(replica)) },
    );
}

fn mark_resumed(plan: &mut PlanDraft, stage: &str, replicas: &[i32]) {
    let records = plan
        .execution
        .pipeline_runs
        .iter_mut()
        .filter(|record| record.is_attempt_at(stage) && record.is_failed_or_cancelled());
    records
        .filter(|record| record.replica.is_some_and(|replica| replicas.contains(&replica)))
        .for_each(|record| record.resumed = true);
}

/// The replicas on `clusters` whose state is `wanted`, each with its worker. Refuses, with `problem` in the message, if
/// a worker has none.
fn replicas_on_clusters(
    placement: &Placement,
    states: &ReplicaStates,
    clusters: &[String],
    wanted: impl Fn(ReplicaState) -> bool,
    problem: &str,
) -> Result<Vec<(i32, String)>, Refusal> {
    let (stage, assignments) = (&placement.stage, &placement.clusters);
    let runs = assignments.iter().filter(|assignment| clusters.contains(&assignment.cluster));
    let runs =
        runs.flat_map(|assignment| assignment.replicas.iter().map(|replica| (*replica, assignment.cluster.clone())));
    let runs: Vec<_> = runs.filter(|(replica, _)| wanted(states.of(*replica))).collect();
    let all = name_list(assignments.iter().map(|assignment| assignment.cluster.as_str()));
    for cluster in clusters {
        let is_assigned = assignments.iter().any(|assignment| assignment.cluster == *cluster);
        Refusal::unless(is_assigned, format!("stage {stage} is not on {cluster}, but on {all}"))?;
        Refusal::unless(runs.iter().any(|(_, on)| on == cluster), format!("stage {stage} {problem} on {cluster}"))?;
    }
    Ok(runs)
}
