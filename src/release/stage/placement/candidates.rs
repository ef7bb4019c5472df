//! Describing a stage and the workers to [`crate::placement`], which does the choosing.

use std::collections::{BTreeMap, BTreeSet};

use jiff::SignedDuration;
use kube::ResourceExt;

use crate::api::names::fingerprint;
use crate::api::{ClusterAssignment, Placement, SchedulingMode};
use crate::placement::{self, Candidate, ComputeResources, FilterCategory, SchedulingUnit, Worker};
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::replicas::ReplicaStates;
use crate::release::model::time::time_after;
use crate::release::run_spec::placement_request::PlacementRequest;
use crate::release::run_spec::spec::RunSpec;
use crate::release::stage::gates::freezes::ActiveFreezes;
use crate::tekton::RunIdentity;

/// How long a stage avoids a worker that it was moved from. Without a limit, the stage would be stuck if that worker
/// became the only one. With a very short one, it would go straight back.
pub const AVOID_AFTER_MOVE: SignedDuration = SignedDuration::from_mins(10);

/// A stage that has a placement policy, with what one plan needs to place its runs.
pub struct PlacedStage<'s> {
    pub spec: &'s RunSpec,
    pub placement_request: &'s PlacementRequest,
    pub freezes: ActiveFreezes<'s>,
    /// The workers that the stage must avoid, because it was moved or evicted from them.
    pub evicted: BTreeSet<String>,
    /// For a `Divide`: the runs that each worker already has.
    pub assigned: BTreeMap<String, AssignedRuns>,
    /// Breaks ties between workers.
    seed: u64,
}

impl<'s> PlacedStage<'s> {
    /// The stage with no freezes, evictions or assigned runs.
    pub fn new(plan: &PlanDraft, spec: &'s RunSpec, placement_request: &'s PlacementRequest) -> Self {
        let (freezes, evicted, assigned) = Default::default();
        Self { spec, placement_request, freezes, evicted, assigned, seed: fingerprint(&[&plan.identity.key]) }
    }
}

/// How many of a stage's runs are assigned to one worker.
#[derive(Clone, Copy, Default)]
pub struct AssignedRuns {
    pub all: usize,
    /// The unfinished runs that the worker's reported resources do not include yet.
    pub uncounted: usize,
    /// The runs that are due and take no slot yet.
    pub uncreated: usize,
}

/// Gathers the stage's evictions and freezes, and asks for a new plan when one of them begins or ends.
pub fn placed_stage<'a, 's>(
    plan: &mut PlanDraft<'a>,
    spec: &'s RunSpec,
    placement_request: &'s PlacementRequest,
    is_expedited: bool,
) -> PlacedStage<'s>
where
    'a: 's,
{
    let moves = plan.execution.pipeline_runs.iter().filter(|record| record.is_attempt_at(&spec.identity.stage));
    let moves = moves.filter(|record| record.was_moved() || record.moving.is_some()).map(|record| {
        (&record.cluster, time_after(record.completion_time.as_ref().map_or(plan.now, |time| time.0), AVOID_AFTER_MOVE))
    });
    let evictions = moves.chain(placement_request.evictions.iter().map(|(cluster, until)| (cluster, *until)));
    let (evicted, ends): (_, Vec<_>) =
        evictions.filter(|(_, until)| *until > plan.now).map(|(cluster, until)| (cluster.clone(), until)).unzip();
    let freezes = match spec.is_ungated {
        true => ActiveFreezes::default(),
        false => ActiveFreezes::new(plan.view, &plan.calendar.namespace, is_expedited, plan.now),
    };
    let starts = plan.view.freezes().filter_map(|freeze| Some(freeze.spec.from?.0)).filter(|from| *from > plan.now);
    ends.into_iter().chain(freezes.first_end()).chain(starts.min()).for_each(|time| plan.effects.wake_by(time));
    PlacedStage { freezes, evicted, ..PlacedStage::new(plan, spec, placement_request) }
}

/// The spec of the next attempt at one replica of a stage, on `cluster`.
pub fn replica_spec(
    plan: &PlanDraft,
    stage_spec: &RunSpec,
    placement: &Placement,
    cluster: &str,
    replica: i32,
) -> RunSpec {
    let several = (placement.mode != SchedulingMode::Single).then_some((replica, placement.replicas));
    let identity = RunIdentity {
        cluster: cluster.to_owned(),
        replica: several.map(|(replica, _)| replica),
        ..stage_spec.identity.clone()
    };
    stage_spec.for_run(plan.with_next_attempt(identity), several.map(|(_, replicas)| replicas))
}

/// For a `Divide`, counts the runs on each worker. Empty for the other modes.
pub fn assigned_runs(plan: &PlanDraft, spec: &RunSpec, placement: &Placement) -> BTreeMap<String, AssignedRuns> {
    if placement.mode != SchedulingMode::Divide {
        return BTreeMap::new();
    }
    let startable = ReplicaStates::in_plan(plan, placement).startable(placement);
    let count = |ClusterAssignment { cluster, replicas, .. }: &ClusterAssignment| {
        let due: Vec<_> = replicas.iter().filter(|replica| startable.contains(replica)).collect();
        let is_taken = |replica: i32| {
            plan.view.slots_untracked().is_taken(&replica_spec(plan, spec, placement, cluster, replica).key)
        };
        let uncreated = due.iter().filter(|replica| !is_taken(***replica)).count();
        let is_counted =
            |start| plan.view.fleet().get(cluster).is_some_and(|worker| worker.resources_include_run(start));
        let open = plan.execution.open_attempts_at(&placement.stage).filter(|record| record.cluster == *cluster);
        let open_uncounted = open.filter(|record| !is_counted(record.start_time.as_ref().map(|time| time.0))).count();
        (cluster.clone(), AssignedRuns { all: replicas.len(), uncounted: due.len() + open_uncounted, uncreated })
    };
    placement.clusters.iter().map(count).collect()
}

/// The worker as the placement plugins see it, including the load of the runs that are assigned to it.
pub fn as_candidate<'w>(plan: &PlanDraft, placed: &PlacedStage, worker: &'w Worker) -> Candidate<'w> {
    let load = plan.view.slots_untracked().load_seen_by(worker, &plan.queue_entry);
    let AssignedRuns { all, uncounted, uncreated } = placed.assigned.get(&worker.name).copied().unwrap_or_default();
    let is_evicted = placed.evicted.contains(&worker.name);
    Candidate {
        worker,
        is_ready: plan.view.is_ready_for(worker, &plan.calendar.namespace),
        is_frozen: placed.freezes.has_any() && placed.freezes.check_worker(Some(worker.object.labels())).is_err(),
        is_paused: worker.is_paused && !placed.spec.passes_pauses(),
        is_evicted,
        load: load.load + uncreated,
        free_slots: load.free_slots.map(|free| free.saturating_sub(uncreated)),
        reserved: std::iter::repeat_n(placed.placement_request.policy.request, uncounted)
            .chain(plan.reserved_by_other_stages.get(&worker.name).copied())
            .fold(load.reserved, ComputeResources::plus),
        assigned: if is_evicted { 0 } else { all },
    }
}

/// Calls `work` with the stage as the placement plugins see it.
pub fn with_unit<T>(
    plan: &PlanDraft,
    PlacedStage { spec, placement_request, seed, .. }: &PlacedStage,
    work: impl FnOnce(&SchedulingUnit) -> T,
) -> T {
    let stage = &spec.identity.stage;
    work(&SchedulingUnit {
        policy: &placement_request.policy,
        mode: placement_request.mode,
        namespace: &plan.calendar.namespace,
        tekton_version: spec.tekton_version(),
        previous: &placement_request.previous_workers,
        seed: *seed,
        describe: &|| placement_request.scheduling_unit(stage, plan.execution.placement(stage)),
    })
}

/// Whether the policy selects the worker, regardless of the worker's health and load.
pub fn is_covered_by_policy(plan: &PlanDraft, placed: &PlacedStage, worker: &Worker) -> bool {
    with_unit(plan, placed, |unit| {
        placement::first_exclusion(unit, &as_candidate(plan, placed, worker), |category| {
            category == FilterCategory::Membership
        })
        .is_none()
    })
}
