//! The state of each replica of a placed stage, derived from the records.

use std::collections::{BTreeMap, BTreeSet};

use super::draft::PlanDraft;
use crate::api::end_reasons::RUN_REFUSED;
use crate::api::{ExecutionStatus, Phase, Placement, RunRecord, RunStatus, SchedulingMode, as_count};
use crate::release::model::wait::Blocked;

/// The state of one of a stage's runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReplicaState {
    /// The replica needs an attempt, its first or another.
    Due,
    /// An attempt is claimed, and has not ended.
    Open,
    /// The last attempt completed, was skipped, or failed within `maxFailures`.
    Done,
    /// The last attempt failed, and no retry follows.
    Failed,
    Cancelled,
}

/// The state of every replica of one placed stage.
pub struct ReplicaStates {
    pub by_replica: BTreeMap<i32, ReplicaState>,
    /// How many failures were tolerated when the stage last completed. Their replicas are `Done`, but they still count
    /// towards `maxFailures`.
    tolerated: usize,
    /// Whether a wave has failed its checks. No `maxFailures` tolerates that.
    has_failed_checks: bool,
    /// How many replicas are `Failed`, and whether any is `Cancelled`. A plan asks for these once for each worker.
    failed: usize,
    has_cancelled: bool,
}

impl ReplicaStates {
    pub fn new(execution: &ExecutionStatus, placement: &Placement, retries: i32) -> Self {
        let current = execution.current_attempts(&placement.stage);
        let is_of_the_stage = |record: &&RunRecord| {
            record.is_attempt_at(&placement.stage)
                && !record.is_of_an_earlier_ending()
                && record.replica.is_some() == (placement.mode != SchedulingMode::Single)
        };
        let (mut states, mut failures) = (
            (0..placement.replicas).map(|replica| (replica, ReplicaState::Due)).collect::<BTreeMap<_, _>>(),
            BTreeMap::<_, i32>::new(),
        );
        // Unlike `current`, this keeps the attempts that are rolled back, since that resolves no failed check.
        let mut last_attempts = BTreeMap::new();
        for record in execution.pipeline_runs.iter().filter(is_of_the_stage) {
            last_attempts.insert(record.replica, record);
            let failures = failures.entry(record.replica).or_default();
            *failures += i32::from(record.is_unresolved());
            let state = match record.status {
                status if !status.has_ended() => ReplicaState::Open,
                _ if record.counts_as_done()
                    && current.get(&record.replica).is_some_and(|last| std::ptr::eq(*last, record)) =>
                {
                    ReplicaState::Done
                }
                _ if !record.is_unresolved() => ReplicaState::Due,
                RunStatus::Cancelled => ReplicaState::Cancelled,
                _ if *failures > retries || record.has_reason(RUN_REFUSED) || record.is_check() => ReplicaState::Failed,
                _ => ReplicaState::Due,
            };
            states.insert(record.replica.unwrap_or(0), state);
        }
        Self {
            failed: states.values().filter(|state| **state == ReplicaState::Failed).count(),
            has_cancelled: states.values().any(|state| *state == ReplicaState::Cancelled),
            by_replica: states,
            has_failed_checks: last_attempts.values().any(|record| record.is_check() && record.is_unresolved()),
            tolerated: current.values().filter(|record| record.tolerated && !record.resumed).count(),
        }
    }

    /// Like [`Self::new`], with the retries that the plan's calendar allows.
    pub fn in_plan(plan: &PlanDraft, placement: &Placement) -> Self {
        Self::new(&plan.execution, placement, allowed_retries(plan, &placement.stage).unwrap_or(0))
    }

    pub fn of(&self, replica: i32) -> ReplicaState {
        self.by_replica.get(&replica).copied().unwrap_or(ReplicaState::Due)
    }

    pub fn replicas_in(&self, wanted: ReplicaState) -> impl Iterator<Item = i32> {
        self.by_replica.iter().filter(move |(_, state)| **state == wanted).map(|(replica, _)| *replica)
    }

    pub fn has(&self, wanted: ReplicaState) -> bool {
        self.replicas_in(wanted).next().is_some()
    }

    /// The replicas that need an attempt and may have one. Once the rollout has stopped, only those that a Retry names
    /// may.
    pub fn startable(&self, placement: &Placement) -> BTreeSet<i32> {
        let is_stopped = self.final_phase(placement).is_some();
        self.replicas_in(ReplicaState::Due)
            .filter(|replica| !is_stopped || placement.retrying.contains(replica))
            .collect()
    }

    /// The phase that the owner ends in if the rollout has stopped, because too many runs failed or one was cancelled.
    /// `None` while further runs may start.
    pub fn final_phase(&self, placement: &Placement) -> Option<Phase> {
        let has_failed =
            self.has_failed_checks || self.failed > 0 && self.failed + self.tolerated > placement.max_failures();
        if has_failed { Some(Phase::Failed) } else { self.has_cancelled.then_some(Phase::Cancelled) }
    }

    /// Whether a replica that a Retry named has yet to end.
    pub fn is_retrying(&self, placement: &Placement) -> bool {
        placement.retrying.iter().any(|replica| matches!(self.of(*replica), ReplicaState::Due | ReplicaState::Open))
    }
}

/// The stage's `retries`, or 0 if the owner is being deleted.
pub fn allowed_retries(plan: &PlanDraft, stage: &str) -> Result<i32, Blocked> {
    Ok(plan.calendar()?.spec.stage(stage).filter(|_| !plan.is_deleting).map_or(0, |stage| stage.retries))
}

pub fn has_several_runs(plan: &PlanDraft, stage: &str) -> bool {
    plan.execution.placement(stage).is_some_and(|placement| as_count(placement.replicas) > 1)
}
