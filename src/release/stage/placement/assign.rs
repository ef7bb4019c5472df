//! Assigning a stage's runs to workers, and storing that decision with its reasons.

use std::collections::BTreeSet;

use kube::ResourceExt;

use super::candidates::{
    PlacedStage, as_candidate, assigned_runs, is_covered_by_policy, placed_stage, replica_spec, with_unit,
};
use super::pick_workers::{Selection, select_workers, wait_for_a_worker};
use super::queues::wait_for_ranking;
use crate::api::names::abridge;
use crate::api::{Amounts, ClusterAssignment, Placement, Reason, Rollout, RunRecord, SchedulingMode, as_count};
use crate::fleet::Health;
use crate::placement::{self, FilterCategory};
use crate::release::effects::output::SchedulingResult;
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::records::check_room_with_rollbacks;
use crate::release::execution::replicas::{ReplicaState, ReplicaStates};
use crate::release::model::wait::{Because, Blocked, Gate, name_list, wait_if};
use crate::release::run_spec::placement_request::PlacementRequest;
use crate::release::run_spec::spec::RunSpec;
use crate::release::stage::runner::StageRunner;
use crate::release::stage::unrecorded_runs::predates_restore;
use crate::runtime::conditions::{MAX_MESSAGE, whole_seconds};

impl StageRunner {
    /// Assigns a worker to each run of a `Single` or `Divide` that has none, or should get another.
    pub fn place_runs(&mut self, plan: &mut PlanDraft, placed: &mut PlacedStage) -> Gate {
        let (placement_request, stage) = (placed.placement_request, &placed.spec.identity.stage);
        if placement_request.mode == SchedulingMode::Duplicate {
            store_rollout_rules(plan, placement_request, stage);
            return Ok(());
        }
        let mut placement = stored_or_new_placement(plan, placement_request, stage);
        let states = ReplicaStates::in_plan(plan, &placement);
        if !states.has(ReplicaState::Due) {
            store_rollout_rules(plan, placement_request, stage);
            return Ok(());
        }
        if plan.execution.placement(stage).is_none() {
            let max_workers = placement_request.policy.spec.max_clusters.unwrap_or(i32::MAX).min(placement.replicas);
            let workers = plan.view.fleet().workers().filter(|worker| is_covered_by_policy(plan, placed, worker));
            let workers = workers.take(as_count(max_workers)).count();
            check_room_for_rollout(plan, placement_request, as_count(placement.replicas), workers)?;
        }
        unassign_runs(plan, placed, &mut placement, &states);
        let assigned: BTreeSet<_> =
            placement.clusters.iter().flat_map(|assignment| &assignment.replicas).copied().collect();
        let mut unplaced = (&states.startable(&placement) - &assigned).into_iter();
        if unplaced.len() == 0 {
            store_placement(plan, placement_request, placement);
            return Ok(());
        }
        check_policy_workers_ready(plan, placed)?;
        placed.assigned = assigned_runs(plan, placed.spec, &placement);
        // On an error the stored placement is kept, so a failing webhook takes no worker from a run.
        let mut selection = select_workers(plan, placed, unplaced.len())?;
        selection.counts.sort();
        if placement_request.mode == SchedulingMode::Single {
            selection
                .counts
                .iter()
                .try_for_each(|(cluster, _)| wait_for_ranking(plan, placed, cluster, &selection.full))?;
        }
        for (cluster, more) in &selection.counts {
            let replicas: Vec<_> = unplaced.by_ref().take(*more).collect();
            match placement.clusters.iter_mut().find(|assignment| assignment.cluster == *cluster) {
                Some(assignment) => assignment.replicas.extend(replicas),
                None => placement.clusters.push(new_assignment(plan, placement_request, stage, cluster, replicas)),
            }
        }
        if unplaced.len() > 0 {
            let part = format!("{} of {} runs have no place; ", unplaced.len(), placement.replicas);
            let wait = wait_for_a_worker(
                plan,
                placed,
                &selection,
                if placement_request.mode == SchedulingMode::Divide { &part } else { "" },
            );
            self.note_wait(plan, Err(wait));
        }
        if !selection.counts.is_empty() {
            record_decision(plan, placement_request, &mut placement, selection);
        }
        store_placement(plan, placement_request, placement);
        Ok(())
    }
}

/// Chooses the workers of a `Duplicate`, and returns whether they have changed. This happens before any gate, since an
/// approval covers the workers. They change with the policy until the first run is claimed.
pub fn choose_duplicate_workers(plan: &mut PlanDraft, spec: &RunSpec) -> Result<bool, Blocked> {
    let stage = &spec.identity.stage;
    let Some(placement_request) = spec.placement_request().filter(|request| request.mode == SchedulingMode::Duplicate)
    else {
        return Ok(false);
    };
    if plan.execution.started_rollout(stage).is_some() || plan.execution.has_open_attempt_at(stage) {
        return Ok(false);
    }
    let mut placement = stored_or_new_placement(plan, placement_request, stage);
    if !placement.clusters.is_empty() && !is_outdated(plan, placement_request, &placement) {
        store_placement(plan, placement_request, placement);
        return Ok(false);
    }
    let placed = placed_stage(plan, spec, placement_request, false);
    let selection = select_workers(plan, &placed, usize::MAX)?;
    // A listed worker that is not registered stays in the set, so that only a Skip can leave it out.
    let is_unknown = |name: &&String| plan.view.fleet().get(name).is_none();
    let unknown = placement_request
        .policy
        .listed
        .keys()
        .filter(is_unknown)
        .filter(|_| placement_request.policy.spec.max_clusters.is_none());
    let workers: BTreeSet<_> = selection.counts.iter().map(|(cluster, _)| cluster).chain(unknown).collect();
    placement.clusters = (0..)
        .zip(workers)
        .map(|(replica, cluster)| new_assignment(plan, placement_request, stage, cluster, vec![replica]))
        .collect();
    placement.replicas = placement.clusters.len().try_into().unwrap_or(i32::MAX);
    check_room_for_rollout(plan, placement_request, placement.clusters.len(), placement.clusters.len())?;
    if placement.clusters.is_empty() {
        plan.execution.placements.retain(|stored| stored.stage != *stage);
        return Err(wait_for_a_worker(plan, &placed, &selection, ""));
    }
    let has_changed = plan.execution.placement(stage).is_none_or(|before| before.clusters != placement.clusters);
    record_decision(plan, placement_request, &mut placement, selection);
    store_placement(plan, placement_request, placement);
    Ok(has_changed)
}

/// The stored placement, if its runs have begun or it still matches the policy. Otherwise an empty one.
pub fn stored_or_new_placement(plan: &PlanDraft, placement_request: &PlacementRequest, stage: &str) -> Placement {
    let (stored, has_begun) = (plan.execution.placement(stage), plan.execution.started_rollout(stage).is_some());
    let replicas = placement_request
        .policy
        .spec
        .replicas
        .filter(|_| placement_request.mode == SchedulingMode::Divide)
        .unwrap_or(1);
    let is_the_same = |stored: &&Placement| {
        (&stored.policy, stored.mode) == (&placement_request.policy_name, placement_request.mode)
            && (stored.replicas == replicas || stored.mode == SchedulingMode::Duplicate)
    };
    stored
        .filter(|stored| has_begun || plan.execution.has_open_attempt_at(stage) || is_the_same(stored))
        .cloned()
        .unwrap_or_else(|| Placement {
            stage: stage.to_owned(),
            policy: placement_request.policy_name.clone(),
            mode: placement_request.mode,
            replicas,
            decisions: stored.map_or(0, |stored| stored.decisions),
            ..Placement::default()
        })
}

/// After a restore, waits until every worker that the policy covers is ready. One that is down may have the stage's
/// run, which would be repeated if the stage went elsewhere. The check ends once this hub has started a run, since the
/// release is then past everything that the old hub did.
fn check_policy_workers_ready(plan: &PlanDraft, placed: &PlacedStage) -> Gate {
    let is_new = |record: &RunRecord| record.uid.is_some() && !predates_restore(plan, record);
    if plan.execution.restored.is_none() || plan.execution.pipeline_runs.iter().any(is_new) {
        return Ok(());
    }
    let unready = plan.view.fleet().workers().filter(|worker| {
        !plan.view.is_ready_for(worker, &plan.calendar.namespace) && is_covered_by_policy(plan, placed, worker)
    });
    let unready: Vec<_> = unready.map(|worker| worker.name.as_str()).collect();
    wait_if(!unready.is_empty(), || {
        Reason::ClusterNotReady.because(format!(
            "this stage may have run since the snapshot on a worker that is not ready: {}. Bring it back, \
             or take it out of {} to place the stage without it",
            name_list(unready.iter().copied()),
            placed.placement_request.policy.title
        ))
    })
}

/// A rollout begins only if the status has room to record all of its runs, and a rollback on each worker.
fn check_room_for_rollout(plan: &PlanDraft, placement_request: &PlacementRequest, runs: usize, workers: usize) -> Gate {
    check_room_with_rollbacks(plan, runs + workers).map_err(|blocked| {
        blocked.edit_waiting(|waiting| {
            waiting.message = format!(
                "{runs} runs, with a rollback on each of {workers} workers, do not fit the release's records: lower \
                 replicas or maxClusters in {}",
                placement_request.policy.title
            );
        })
    })
}

/// Whether the policy or the workers have changed in a way that calls for placing the runs again.
fn is_outdated(plan: &PlanDraft, placement_request: &PlacementRequest, placement: &Placement) -> bool {
    !placement_request.is_scheduling_disabled
        && placement_request.policy.reschedules(&placement.inputs, &plan.view.fleet().inputs(&placement_request.policy))
}

/// Takes the worker away from each unclaimed run that should be placed again.
fn unassign_runs(plan: &PlanDraft, placed: &PlacedStage, placement: &mut Placement, states: &ReplicaStates) {
    let (placement_request, is_outdated) =
        (placed.placement_request, is_outdated(plan, placed.placement_request, placement));
    let mut assignments = std::mem::take(&mut placement.clusters);
    for ClusterAssignment { cluster, replicas, .. } in &mut assignments {
        let candidate = plan.view.fleet().get(cluster).map(|worker| as_candidate(plan, placed, worker));
        let is_excluded_by = |category| {
            with_unit(plan, placed, |unit| {
                candidate
                    .as_ref()
                    .is_none_or(|candidate| placement::first_exclusion(unit, candidate, |it| it == category).is_some())
            })
        };
        // A restart of the hub must move nothing, so a worker that it is still connecting to keeps its runs.
        let is_unusable = plan.view.worker_health(cluster) != Some(&Health::Connecting)
            && is_excluded_by(FilterCategory::Availability);
        let may_leave = !placement_request.is_scheduling_disabled && placement_request.policy.allows_rescheduling();
        let must_leave =
            !placement_request.is_scheduling_disabled && placed.evicted.contains(cluster) || may_leave && is_unusable;
        // Older releases have taken the worker's free slots. This release's own queue entry is not counted.
        let is_outranked = may_leave
            && placement_request.mode == SchedulingMode::Single
            && candidate.as_ref().is_some_and(|candidate| {
                plan.view.slots_untracked().load_seen_by(candidate.worker, &plan.queue_entry).free_slots == Some(0)
            });
        let is_uncovered = may_leave && is_excluded_by(FilterCategory::Membership);
        let leaves = |replica: i32| {
            let spec = || replica_spec(plan, placed.spec, placement, cluster, replica);
            // A change made while an earlier attempt was open no longer shows in `inputs`, so retries leave too.
            must_leave
                || is_uncovered && (is_outdated || spec().identity.attempt > 1)
                || (is_outdated || is_outranked) && !plan.view.slots_untracked().is_taken(&spec().key)
        };
        replicas.retain(|replica| states.of(*replica) != ReplicaState::Due || !leaves(*replica));
    }
    placement.clusters = assignments.into_iter().filter(|assignment| !assignment.replicas.is_empty()).collect();
}

/// An entry for `placement.clusters`, with the worker's wave and priority.
pub fn new_assignment(
    plan: &PlanDraft,
    placement_request: &PlacementRequest,
    stage: &str,
    cluster: &str,
    replicas: Vec<i32>,
) -> ClusterAssignment {
    let begun = plan.execution.started_rollout(stage);
    let label = wave_label(begun.map_or(&placement_request.policy.spec.rollout, |begun| &begun.rollout));
    let wave = label.and_then(|label| plan.view.fleet().get(cluster)?.object.labels().get(label).cloned());
    let priority = placement_request.policy.listed.get(cluster).and_then(|preferences| preferences.priority);
    ClusterAssignment { cluster: cluster.to_owned(), replicas, wave, priority }
}

fn record_decision(
    plan: &mut PlanDraft,
    placement_request: &PlacementRequest,
    placement: &mut Placement,
    selection: Selection,
) {
    let chosen = name_list(placement.clusters.iter().map(|assignment| assignment.cluster.as_str()));
    let explanation = format!("{} chose {chosen}; {}", placement_request.policy.title, selection.summary);
    (placement.explanation, placement.scores) = (abridge(&explanation, MAX_MESSAGE), selection.scores);
    (placement.decisions, placement.time) = (placement.decisions.saturating_add(1), Some(whole_seconds(plan.now)));
    plan.effects.scheduling_result = Some(SchedulingResult::Placed);
}

/// Puts the placement into the status, unless nothing has been decided for it yet.
pub fn store_placement(plan: &mut PlanDraft, placement_request: &PlacementRequest, mut placement: Placement) {
    if !placement_request.is_scheduling_disabled {
        placement.inputs = plan.view.fleet().inputs(&placement_request.policy);
    }
    let stage = placement.stage.clone();
    // It keeps its place in the list, so that stages which are placed side by side do not reorder it in every plan.
    match plan.placement_mut(&stage) {
        Some(stored) => *stored = placement,
        None => plan.execution.placements.push(placement),
    }
    plan.execution.placements.retain(|stored| stored.decisions > 0);
    store_rollout_rules(plan, placement_request, &stage);
}

/// Copies the policy's `rollout` and `resourceRequest` into the placement, so that the runs can be judged even if the
/// policy is deleted.
fn store_rollout_rules(plan: &mut PlanDraft, placement_request: &PlacementRequest, stage: &str) {
    let Some(stored) = plan.execution.placement(stage) else { return };
    let (mut rollout, mut relabelled) = (placement_request.policy.spec.rollout.clone(), None);
    // Queries are too long to copy for each stage.
    rollout.iter_mut().for_each(|rollout| rollout.verify = None);
    if plan.execution.started_rollout(stage).is_none() {
        let relabel =
            |it: &ClusterAssignment| new_assignment(plan, placement_request, stage, &it.cluster, it.replicas.clone());
        let has_another_label = wave_label(&stored.rollout) != wave_label(&rollout);
        relabelled = has_another_label.then(|| stored.clusters.iter().map(relabel).collect());
    } else if let Some(rollout) = &mut rollout {
        // The workers' waves are values of the old label. Under a new label, they could all become one wave.
        rollout.wave_label = wave_label(&stored.rollout).cloned();
    }
    let (Some(placement), request) = (plan.placement_mut(stage), placement_request.policy.request) else { return };
    placement.rollout = rollout;
    if let Some(assignments) = relabelled {
        placement.clusters = assignments;
    }
    placement.resource_request = (!request.is_zero()).then(|| Amounts::new(request.cpu, request.memory));
}

fn wave_label(rollout: &Option<Rollout>) -> Option<&String> {
    rollout.as_ref()?.wave_label.as_ref()
}
