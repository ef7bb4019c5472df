//! Where a stage that waits for a time could start its next run. This looks ahead, and so places nothing.

use jiff::Timestamp;

use super::gates::worker::check_worker_takes_stages;
use super::placement::candidates::{PlacedStage, as_candidate, is_covered_by_policy, replica_spec, with_unit};
use super::placement::rollout::{current_wave, wave_soak_end};
use super::runner::StageRunner;
use crate::api::{ClusterAssignment, Placement, Reason, SchedulingMode, labels};
use crate::fleet::Health;
use crate::placement::{self, FilterCategory, Worker};
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::replicas::{ReplicaState, ReplicaStates};
use crate::release::model::wait::{Because, Blocked, Gate, wait_if};
use crate::release::run_spec::spec::RunSpec;

pub struct NextWorkers {
    /// The stage goes on once any of these takes a run. Empty for a stage with `verify`, which needs none.
    pub names: Vec<String>,
    /// Closed if the stage would wait for a worker, even with no freeze. `Undetermined` while the hub connects to one.
    pub gate: Gate,
    /// When the wave before has soaked.
    pub soak_end: Option<Timestamp>,
    /// Whether runs under way must end first, at a time that nobody knows.
    pub follows_a_running_wave: bool,
}

impl NextWorkers {
    fn new(names: Vec<String>, gate: Gate) -> Self {
        Self { names, gate, soak_end: None, follows_a_running_wave: false }
    }
}

impl StageRunner {
    pub fn next_workers(&self, plan: &PlanDraft, spec: &RunSpec) -> NextWorkers {
        let Some(placement_request) = spec.placement_request() else {
            return match spec.has_worker() {
                true => NextWorkers::new(vec![spec.key.cluster.clone()], check_worker(plan, spec)),
                false => NextWorkers::new(Vec::new(), Ok(())),
            };
        };
        let placed = PlacedStage::new(plan, spec, placement_request);
        match plan.execution.placement(&spec.identity.stage) {
            Some(placement) => self.workers_of_next_wave(plan, &placed, placement),
            None => usable_workers(plan, &placed),
        }
    }

    fn workers_of_next_wave(&self, plan: &PlanDraft, placed: &PlacedStage, placement: &Placement) -> NextWorkers {
        let (states, request) = (ReplicaStates::in_plan(plan, placement), placed.placement_request);
        let wave = current_wave(placement, &states);
        let has_a_run_to_start = |it: &&ClusterAssignment| {
            it.replicas.iter().any(|replica| states.of(*replica) == ReplicaState::Due)
                || self.pending_runs.iter().any(|run| run.identity.cluster == it.cluster)
        };
        let due = Vec::from_iter(wave.iter().copied().filter(has_a_run_to_start));
        let may_be_placed_again = request.mode != SchedulingMode::Duplicate
            && !request.is_scheduling_disabled
            && request.policy.allows_rescheduling()
            && self.pending_runs.is_empty();
        let next = if due.is_empty() || may_be_placed_again {
            usable_workers(plan, placed)
        } else {
            let spec_on = |cluster| replica_spec(plan, placed.spec, placement, cluster, 0);
            let gate = due.iter().try_for_each(|it| check_worker(plan, &spec_on(&it.cluster)));
            NextWorkers::new(due.iter().map(|it| it.cluster.clone()).collect(), gate)
        };
        NextWorkers {
            soak_end: wave_soak_end(plan, placed, placement, &wave),
            follows_a_running_wave: due.is_empty() && !wave.is_empty(),
            ..next
        }
    }
}

/// The workers that the policy could pick, whatever their load.
fn usable_workers(plan: &PlanDraft, placed: &PlacedStage) -> NextWorkers {
    let is_usable = |worker: &Worker| {
        let applies = |category| matches!(category, FilterCategory::Membership | FilterCategory::Availability);
        let candidate = as_candidate(plan, placed, worker);
        with_unit(plan, placed, |unit| placement::first_exclusion(unit, &candidate, applies).is_none())
    };
    let may_be_usable = |worker: &Worker| plan.view.is_connecting(worker) && is_covered_by_policy(plan, placed, worker);
    let workers = Vec::from_iter(plan.view.fleet().workers().filter(|it| is_usable(it) || may_be_usable(it)));

    let gate = if placed.placement_request.is_scheduling_disabled {
        Err(Reason::PlacementHeld.because(format!("the release has the annotation {}", labels::NO_SCHEDULING)))
    } else if workers.is_empty() {
        let policy = &placed.placement_request.policy.title;
        Err(Reason::Unschedulable.because(format!("{policy} has no worker that it can use")))
    } else {
        wait_if(workers.iter().all(|worker| plan.view.is_connecting(worker)), || Blocked::Undetermined)
    };
    NextWorkers::new(workers.iter().map(|worker| worker.name.clone()).collect(), gate)
}

/// Every worker is connecting after a restart of the hub, which says nothing about it.
fn check_worker(plan: &PlanDraft, spec: &RunSpec) -> Gate {
    let is_connecting = plan.view.worker_health(&spec.key.cluster) == Some(&Health::Connecting);
    check_worker_takes_stages(plan.view, spec).map_err(|blocked| {
        if is_connecting && blocked.is_any_of(&[Reason::ClusterNotReady]) { Blocked::Undetermined } else { blocked }
    })
}
