//! Keeping `status.environments`: which environments the release is inside, and which it is ready to enter.

use std::collections::BTreeSet;

use super::planner::ReleasePlanner;
use crate::api::{EnvironmentState, EnvironmentStatus, Phase, Reason, ReleaseEventStatus, Stage};
use crate::release::execution::choose_rollbacks::environment_of_rollback;
use crate::release::execution::next_stages::has_stages_left_in;
use crate::release::model::wait::Blocked;
use crate::release::reconcile::runners::{StageRunners, Step};
use crate::release::store::calendar::Calendar;
use crate::runtime::conditions::whole_seconds;

/// The waits that an older release would meet too, so that it gains nothing by going first.
const SHARED_WITH_OLDER: [Reason; 17] = [
    Reason::Pinned,
    Reason::CalendarClosed,
    Reason::WindowClosed,
    Reason::HolidaysUnreadable,
    Reason::Frozen,
    Reason::Turn,
    Reason::Sealing,
    Reason::WatchFailing,
    Reason::Queued,
    Reason::Unschedulable,
    Reason::Webhook,
    Reason::ClusterNotReady,
    Reason::ClusterPaused,
    Reason::NamespaceNotAllowed,
    Reason::NamespaceForbidden,
    Reason::NamespaceNotFound,
    Reason::WorkerError,
];

impl<'a> ReleasePlanner<'a> {
    /// Sets each environment's state from the attempts, the rollbacks and the stages' waits. Every plan that changes
    /// those ends with this, so one write stores both.
    pub(super) fn update_environments(&mut self, runners: &StageRunners) {
        let execution = &self.plan.execution;
        let running = execution.open_attempts().filter_map(|record| record.environment.clone());
        let known = execution.environments.iter().map(|environment| environment.name.clone());
        let waiting =
            runners.steps.iter().filter_map(|step| self.calendar().ok()?.spec.stage(&step.stage)?.environment.clone());
        for name in BTreeSet::from_iter(running.chain(known).chain(waiting)) {
            let state = if self.keeps_others_out_of(&name) {
                EnvironmentState::Inside
            } else if self.is_ready_for(&name, runners) {
                EnvironmentState::Ready
            } else {
                EnvironmentState::Outside
            };
            let entered = (state == EnvironmentState::Inside).then(|| whole_seconds(self.now));
            self.plan
                .execution
                .edit_environment(&name, |it| (it.state, it.entered) = (state, it.entered.take().or(entered)));
        }
        let says_anything = |it: &EnvironmentStatus| {
            it.state != EnvironmentState::Outside || it.entered.is_some() || it.overtaken_by.is_some()
        };
        self.plan.execution.environments.retain(says_anything);
    }

    fn keeps_others_out_of(&self, environment: &str) -> bool {
        let execution = &self.plan.execution;
        if execution.open_attempts().any(|record| record.is_in(environment)) {
            return true;
        } else if self.plan.is_settled()
            || self.status.overtaken_by.is_some()
            || execution.overtaker_in(environment).is_some()
        {
            return false;
        }
        let was_inside = execution.is_inside(environment);
        let Ok(Calendar { definition, spec, .. }) = self.calendar() else { return was_inside };
        // A release that has left comes back only when its next run is there, so that a rollback which is stuck
        // elsewhere blocks nobody here.
        let rollbacks = execution.rollbacks_owed.iter().take(if was_inside { usize::MAX } else { 1 });
        let owes_a_rollback =
            rollbacks.filter_map(|owed| environment_of_rollback(execution, owed)).any(|it| it == environment);
        let owes_a_finally_stage = execution.has_entered(environment)
            && (was_inside || execution.rollbacks_owed.is_empty())
            && execution
                .finally_owed()
                .iter()
                .filter_map(|name| spec.stage(name))
                .any(|stage| stage.is_in(environment));
        // A Retry that waited for the `finally` stages must enter again.
        let goes_on = was_inside
            && !self.plan.phase.is_finished()
            && self.release.execution().finally_owed().is_empty()
            && has_stages_left_in(execution, definition, environment);
        owes_a_rollback || owes_a_finally_stage || goes_on
    }

    /// Whether older releases should let this one enter first.
    fn is_ready_for(&self, environment: &str, runners: &StageRunners) -> bool {
        let execution = &self.plan.execution;
        let is_active = !self.plan.phase.is_finished()
            && !self.plan.is_deleting
            && !execution.cancelling
            && execution.finally_owed().is_empty();
        let Some(calendar) = is_active.then(|| self.calendar().ok()).flatten() else { return false };
        let is_ready = |stage: &Stage| match runners.step(&stage.name) {
            Some(Step { progress: Ok(_), .. }) => true,
            Some(Step { progress: Err(Blocked::Undetermined), .. }) | None => {
                execution.state_in(environment) == EnvironmentState::Ready
            }
            Some(Step { progress: Err(blocked), is_approved, .. }) => {
                *is_approved && blocked.is_any_of(&SHARED_WITH_OLDER)
            }
        };
        let ready = Vec::from_iter(calendar.spec.stages_in(environment).filter(|stage| is_ready(stage)));
        !ready.is_empty()
            && self.startable_stages(calendar).iter().any(|stage| ready.iter().any(|it| it.name == stage.name))
            && self.check_no_older_goes_first(calendar).is_ok()
    }
}

/// Sets `overtakenBy` on a settled release that can run in no environment any more. History may then delete it, and
/// newer releases no longer look at it.
pub(super) fn note_if_overtaken_everywhere(status: &mut ReleaseEventStatus) {
    let execution = &status.execution;
    let is_settled = status.phase.is_finished() && !execution.has_work_left();
    if status.overtaken_by.is_some() || !is_settled || execution.environments.iter().any(EnvironmentStatus::is_newest) {
        return;
    }
    let overtakers =
        || status.stages.iter().filter_map(|stage| Some(execution.overtaker_in(stage.environment.as_ref()?)));
    let is_through = status.phase == Phase::Completed || overtakers().all(|newer| newer.is_some());
    status.overtaken_by = status.superseded_by().or(overtakers().flatten().last().filter(|_| is_through)).cloned();
    if status.overtaken_by.is_some() {
        status.calendar_changed = None;
    }
}
