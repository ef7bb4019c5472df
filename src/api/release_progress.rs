//! How far a release has come, and what it waits for.

use jiff::Timestamp;

use super::execution::EMPTY_EXECUTION;
use super::pause::is_same_pause;
use super::{
    ActionRecord, DeploymentOrder, ExecutionStatus, Phase, Reason, ReleaseEvent, ReleaseEventStatus, Stage,
    StageStatus, Waiting,
};

impl ReleaseEvent {
    pub fn execution(&self) -> &ExecutionStatus {
        self.status.as_ref().map_or(&EMPTY_EXECUTION, |status| &status.execution)
    }

    pub fn phase(&self) -> Phase {
        self.status.as_ref().map_or(Phase::Pending, |status| status.phase)
    }

    pub fn stages(&self) -> &[StageStatus] {
        self.status.as_ref().map_or(&[], |status| &status.stages)
    }

    pub fn time(&self) -> Option<Timestamp> {
        Some(self.status.as_ref()?.time.as_ref()?.0)
    }

    pub fn overtaken_by(&self) -> Option<&String> {
        self.status.as_ref()?.overtaken_by.as_ref()
    }

    /// The names of the `ReleaseRevision`s that the release refers to.
    pub fn revisions(&self) -> impl Iterator<Item = &String> {
        self.status.iter().flat_map(ReleaseEventStatus::revisions)
    }

    /// Whether the release has finished and has nothing left to run, so that only an action can make it run again.
    pub fn is_settled(&self) -> bool {
        self.phase().is_finished() && !self.execution().has_work_left()
    }

    /// Whether the release completed, and has not been rolled back.
    pub fn is_deployed(&self) -> bool {
        self.phase() == Phase::Completed && !self.execution().is_rolled_back()
    }

    /// Whether the stages that the release runs itself are done. A group's leader gets there before it is `Completed`,
    /// if shared stages follow its own.
    pub fn has_completed_own_stages(&self, stages: &[Stage]) -> bool {
        let execution = self.execution();
        match self.phase() {
            Phase::Completed => !execution.is_rolled_back(),
            _ => {
                self.own_stages(stages).next().is_some()
                    && self.own_stages(stages).all(|stage| execution.is_done(stage))
            }
        }
    }

    /// Where the release stands among the deployments of its name.
    pub fn deployment_order(&self) -> DeploymentOrder {
        let of_status = |status: &ReleaseEventStatus| match &status.execution.go_back {
            Some(go_back) => go_back.order.clone(),
            None => Some(DeploymentOrder {
                time: status.first_seen.clone()?,
                arrival: status.arrival.unwrap_or(0),
                go_backs: 0,
            }),
        };
        self.status.as_ref().filter(|_| !self.is_imported()).and_then(of_status).unwrap_or(DeploymentOrder::FIRST)
    }

    pub fn waiting(&self) -> Option<&Waiting> {
        self.status.as_ref()?.waiting.as_ref()
    }

    /// See [`ReleaseEventStatus::stage_waits`].
    pub fn stage_waits(&self) -> impl Iterator<Item = (&str, &Waiting)> {
        self.status.iter().flat_map(ReleaseEventStatus::stage_waits)
    }

    /// The record of who paused the release, unless it may have been resumed and paused again since.
    pub fn pause_record(&self) -> Option<&ActionRecord> {
        let status = self.status.as_ref().filter(|_| self.spec.paused)?;
        let record = status.execution.action(status.pause_action.as_ref()?);
        record.filter(|_| is_same_pause(status.observed_generation, self.metadata.generation))
    }

    /// Whether the release waits with the reason `PredecessorFailed`.
    pub fn has_failed_predecessor(&self) -> bool {
        self.waiting().is_some_and(|waiting| Reason::PredecessorFailed.is(waiting))
    }

    pub fn has_lost_a_revision(&self) -> bool {
        self.waiting().is_some_and(|wait| Reason::RevisionNotFound.is(wait))
    }

    /// Whether the release is expedited and waits only for the turn, or for a slot that the release with the turn may
    /// keep taking.
    pub fn is_expedited_and_waiting(&self) -> bool {
        self.execution().is_expedited()
            && self.waiting().is_some_and(|waiting| Reason::Turn.is(waiting) || Reason::Queued.is(waiting))
    }
}
