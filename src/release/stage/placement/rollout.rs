//! Which of a stage's runs go next: wave by wave, and at most `maxParallel` at a time.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;

use super::candidates::{PlacedStage, as_candidate, assigned_runs, placed_stage, replica_spec, with_unit};
use crate::api::{ClusterAssignment, Placement, Reason, RunRecord, SchedulingMode, Stage, as_count};
use crate::placement::{self, Candidate, ComputeResources, FilterCategory};
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::replicas::{ReplicaState, ReplicaStates};
use crate::release::execution::stage_end::{conclude_rollout, handle_stage_end};
use crate::release::model::time::time_after;
use crate::release::model::wait::{Because, Blocked, Gate, name_list, wait_if};
use crate::release::run_spec::spec::RunSpec;
use crate::release::stage::capacity::{cannot_be_created_now, note_resources_of_other_stages};
use crate::release::stage::gates::worker::check_worker_takes_stages;
use crate::release::stage::runner::StageRunner;

/// The most runs that one plan creates on one worker, and the most rollbacks that it starts. This bounds the cost of a
/// plan. The rest follow as these are claimed.
pub const MAX_RUNS_PER_PLAN: usize = 32;

impl StageRunner {
    /// The specs of the runs to create, claim or start next, for a stage whose own gates are open. If the stage has a
    /// placement policy, this moves and places its runs first.
    pub fn runs_to_dispatch(
        &mut self,
        plan: &mut PlanDraft,
        stage: &Stage,
        spec: Arc<RunSpec>,
        is_expedited: bool,
    ) -> Result<Vec<Arc<RunSpec>>, Blocked> {
        let Some(placement_request) = spec.placement_request() else {
            // A stage that has started keeps its worker, whatever is edited later.
            if plan.execution.has_open_attempt_at(&stage.name) && self.pending_runs.is_empty() {
                return Ok(Vec::new());
            }
            plan.execution.placements.retain(|placement| placement.stage != stage.name);
            return Ok(vec![spec]);
        };
        note_resources_of_other_stages(plan, &stage.name);
        let mut placed = placed_stage(plan, &spec, placement_request, is_expedited);
        if plan
            .execution
            .open_attempts_at(&stage.name)
            .any(|record| record.replica.is_some() != (placement_request.mode != SchedulingMode::Single))
        {
            return Ok(Vec::new());
        }
        count_assigned_runs(plan, &mut placed);
        self.move_runs(plan, &mut placed, stage);
        let result = self.place_runs(plan, &mut placed);
        let may_create = result.is_ok();
        self.note_wait(plan, result);
        let Some(placement) = plan.execution.placement(&stage.name).cloned() else { return Ok(Vec::new()) };
        count_assigned_runs(plan, &mut placed);
        let states = ReplicaStates::in_plan(plan, &placement);
        if !states.has(ReplicaState::Open)
            && (states.final_phase(&placement).is_some() || !states.has(ReplicaState::Due))
        {
            conclude_rollout(plan, &stage.name).and_then(|()| handle_stage_end(plan))?;
        }
        let wave = current_wave(&placement, &states);
        let mut specs = Vec::new();
        for assignment in &wave {
            specs.extend(self.specs_on_worker(plan, &placed, &placement, &states, assignment, may_create));
        }
        if !specs.is_empty() {
            let soaked = check_wave_soak(plan, &placed, &placement, &wave);
            specs.retain(|_| soaked.is_ok());
            self.note_wait(plan, soaked);
        }
        // A run that is placed again can reopen an earlier wave. Pending runs of later waves must then still start, or
        // they would use up `maxParallel` for ever.
        let limit = placement.rollout.as_ref().and_then(|rollout| rollout.max_parallel);
        let is_used_up = |limit| plan.execution.open_attempts_at(&stage.name).count() >= as_count(limit);
        if !self.pending_runs.is_empty() && limit.is_some_and(is_used_up) {
            for assignment in placement.clusters.iter().filter(|assignment| !wave.contains(assignment)) {
                specs.extend(self.specs_on_worker(plan, &placed, &placement, &states, assignment, false));
            }
        }
        Ok(self.within_max_parallel(plan, &placement, specs))
    }

    /// The specs of one worker's runs that pass its gates: the pending runs and, if `may_create`, those that are due.
    fn specs_on_worker(
        &mut self,
        plan: &mut PlanDraft,
        placed: &PlacedStage,
        placement: &Placement,
        states: &ReplicaStates,
        assignment: &ClusterAssignment,
        may_create: bool,
    ) -> Vec<Arc<RunSpec>> {
        let is_stopped = states.final_phase(placement).is_some();
        let is_pending =
            |replica: i32| self.pending_runs.iter().any(|run| run.identity.replica.unwrap_or(0) == replica);
        let replicas =
            assignment.replicas.iter().copied().filter(|replica| !is_stopped || placement.retrying.contains(replica));
        let waiting = replicas.filter(|replica| match states.of(*replica) {
            ReplicaState::Open => is_pending(*replica),
            state => state == ReplicaState::Due && may_create,
        });
        let spec = |replica| Arc::new(replica_spec(plan, placed.spec, placement, &assignment.cluster, replica));
        let specs: Vec<_> = waiting.take(MAX_RUNS_PER_PLAN).map(spec).collect();
        let (mut accepted, mut new_runs) = (Vec::new(), 0);
        for spec in specs {
            match check_worker_takes_run(plan, placed, &spec, new_runs) {
                Ok(()) => {
                    new_runs += usize::from(!plan.view.slots_untracked().is_taken(&spec.key));
                    accepted.push(spec);
                }
                Err(blocked) => {
                    let hint = format!("; to go on without it, Skip with clusters: [{}]", assignment.cluster);
                    let hint = (placement.mode == SchedulingMode::Duplicate && !spec.is_finally).then_some(hint);
                    self.note_wait(plan, Err(blocked.edit_waiting(|waiting| waiting.message.extend(hint))));
                }
            }
        }
        accepted
    }

    /// Drops the specs that exceed `maxParallel`. Claimed runs are counted already, so they stay. Of the rest, runs
    /// that exist on their workers go first.
    fn within_max_parallel(
        &self,
        plan: &PlanDraft,
        placement: &Placement,
        mut specs: Vec<Arc<RunSpec>>,
    ) -> Vec<Arc<RunSpec>> {
        let Some(limit) = placement.rollout.as_ref().and_then(|rollout| rollout.max_parallel) else { return specs };
        let mut room = 0..as_count(limit).saturating_sub(plan.execution.open_attempts_at(&placement.stage).count());
        // A run whose worker is full, or refuses it for now, keeps trying but must not use up `maxParallel`.
        specs.sort_by_cached_key(|spec| {
            (
                !cannot_be_created_now(plan, spec),
                plan.created_run(spec).is_none(),
                !plan.view.slots_untracked().is_taken(&spec.key),
            )
        });
        specs.retain(|spec| {
            self.pending_run_for(plan, spec).is_some()
                || cannot_be_created_now(plan, spec) && !room.is_empty()
                || room.next().is_some()
        });
        specs
    }
}

fn count_assigned_runs(plan: &PlanDraft, placed: &mut PlacedStage) {
    let stored = plan.execution.placement(&placed.spec.identity.stage);
    placed.assigned = stored.map(|placement| assigned_runs(plan, placed.spec, placement)).unwrap_or_default();
}

/// Checks the worker's gates and filters just before a run is dispatched. A `Duplicate`'s worker was chosen regardless
/// of its state, and a `Divide`'s may have filled up while the run waited for its wave. `new_runs` is how many runs
/// this plan creates there before this one.
fn check_worker_takes_run(plan: &PlanDraft, placed: &PlacedStage, spec: &RunSpec, new_runs: usize) -> Gate {
    let cluster = &spec.key.cluster;
    check_worker_takes_stages(plan.view, spec)?;
    placed.freezes.check_worker(plan.view.worker_labels(cluster))?;
    if placed.placement_request.mode == SchedulingMode::Single || plan.view.slots_untracked().is_taken(&spec.key) {
        return Ok(());
    }
    if !placed.placement_request.policy.request.is_zero() {
        plan.view.depend_on_resources();
    }
    let Some(candidate) = plan.view.fleet().get(cluster).map(|worker| as_candidate(plan, placed, worker)) else {
        return Ok(());
    };
    let assigned = placed.assigned.get(cluster).copied().unwrap_or_default();
    let (others, own) = (
        plan.view.slots_untracked().load_seen_by(candidate.worker, &plan.queue_entry).reserved,
        assigned.uncounted - assigned.uncreated + new_runs,
    );
    let reserved = std::iter::repeat_n(placed.placement_request.policy.request, own)
        .chain(plan.reserved_by_other_stages.get(cluster).copied())
        .fold(others, ComputeResources::plus);
    let candidate = Candidate { reserved, assigned: usize::MAX, ..candidate };
    let applies = |category| {
        category == FilterCategory::Resources
            || category == FilterCategory::Availability && placed.placement_request.mode == SchedulingMode::Duplicate
    };
    let exclusion = with_unit(plan, placed, |unit| placement::first_exclusion(unit, &candidate, applies));
    exclusion.map_or(Ok(()), |why| {
        Err(Reason::Unschedulable.because(format!("worker {cluster} cannot take its run: {why}")))
    })
}

/// Closed until the rollout's `soak` has passed since the last run of an earlier wave ended.
fn check_wave_soak(plan: &PlanDraft, placed: &PlacedStage, placement: &Placement, wave: &[&ClusterAssignment]) -> Gate {
    let Some(end) = wave_soak_end(plan, placed, placement, wave) else { return Ok(()) };
    wait_if(plan.now < end, || {
        let next = name_list(wave.iter().map(|assignment| assignment.cluster.as_str()));
        Reason::Soaking.because(format!("the last wave soaks until {end:.0}, before {next}")).until(end)
    })
}

/// `None` if the wave need not soak.
pub fn wave_soak_end(
    plan: &PlanDraft,
    placed: &PlacedStage,
    placement: &Placement,
    wave: &[&ClusterAssignment],
) -> Option<Timestamp> {
    let (soak, first) = (placed.placement_request.policy.soak.filter(|_| !placed.spec.is_ungated)?, wave.first()?);
    let earlier =
        placement.clusters.iter().filter(|assignment| wave_of(placement, assignment) < wave_of(placement, first));
    let earlier: BTreeSet<_> = earlier.flat_map(|assignment| &assignment.replicas).copied().collect();
    let records = plan
        .execution
        .pipeline_runs
        .iter()
        .filter(|it| it.is_attempt_at(&placement.stage) && it.may_have_run() && !it.is_of_an_earlier_ending());
    let ends = records.filter(|record| record.replica.is_some_and(|replica| earlier.contains(&replica)));
    Some(time_after(ends.filter_map(|record| Some(record.observed_end()?.0)).max()?, soak))
}

/// The runs that await their checks, and whose wave has ended. There are none once the rollout has stopped.
pub fn runs_to_verify(plan: &PlanDraft, stage: &str) -> Vec<RunRecord> {
    let Some(placement) = plan.execution.started_rollout(stage) else { return Vec::new() };
    let states = ReplicaStates::in_plan(plan, placement);
    let unfinished = current_wave(placement, &states).first().map(|assignment| wave_of(placement, assignment));
    let later =
        placement.clusters.iter().filter(|it| unfinished.as_ref().is_some_and(|wave| wave_of(placement, it) >= *wave));
    let later = BTreeSet::from_iter(later.flat_map(|assignment| &assignment.replicas).copied());
    let runs = plan.execution.current_attempts(stage).into_values().filter(|_| states.final_phase(placement).is_none());
    runs.filter(|run| run.awaits_its_checks() && run.replica.is_some_and(|it| !later.contains(&it))).cloned().collect()
}

/// The assignments in the first wave that still has runs to start or under way.
pub fn current_wave<'p>(placement: &'p Placement, states: &ReplicaStates) -> Vec<&'p ClusterAssignment> {
    let is_stopped = states.final_phase(placement).is_some();
    let is_unfinished = |replica: &i32| match states.of(*replica) {
        ReplicaState::Due => !is_stopped || placement.retrying.contains(replica),
        state => state == ReplicaState::Open,
    };
    let unfinished = placement.clusters.iter().filter(|assignment| assignment.replicas.iter().any(is_unfinished));
    let first = unfinished.clone().map(|assignment| wave_of(placement, assignment)).min();
    unfinished.filter(|assignment| Some(wave_of(placement, assignment)) == first).collect()
}

/// A wave's position in a rollout. Lower values go first.
#[derive(Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Wave<'p> {
    Only,
    Priority(Reverse<i32>),
    Number(i64),
    Word(&'p str),
    Unlabelled,
}

fn wave_of<'p>(placement: &Placement, assignment: &'p ClusterAssignment) -> Wave<'p> {
    match (placement.rollout.as_ref().map(|rollout| &rollout.wave_label), &assignment.wave) {
        (None, _) => Wave::Only,
        (Some(None), _) => Wave::Priority(Reverse(assignment.priority.unwrap_or(0))),
        (Some(Some(_)), Some(value)) => value.parse().map_or(Wave::Word(value), Wave::Number),
        (Some(Some(_)), None) => Wave::Unlabelled,
    }
}
