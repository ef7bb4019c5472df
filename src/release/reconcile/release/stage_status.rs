//! Keeping `status.stages`, and choosing the stage that `status.stage` and `status.waiting` show.

use super::planner::ReleasePlanner;
use crate::api::{Phase, Reason, Stage, StageState, StageStatus, Waiting};
use crate::release::model::wait::Blocked;
use crate::release::reconcile::runners::{StageRunners, Step};
use crate::release::stage::owner::StageOwner;

/// How much a stage calls for attention, most first.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
enum Pressure {
    Stuck,
    NeedsApproval,
    UnderWay,
    WaitsAsPlanned,
}

impl<'a> ReleasePlanner<'a> {
    /// The step to show. Of equally pressing ones, that is the first.
    pub(super) fn most_pressing<'s>(&self, steps: &'s [Step]) -> Option<&'s Step> {
        steps.iter().min_by_key(|step| match self.wait_after(step) {
            Some(wait) if wait.is_or_hides_a_fault() => Pressure::Stuck,
            Some(wait) if wait.is_or_hides_an_approval() => Pressure::NeedsApproval,
            Some(wait) if wait.is_routine() && !Reason::Sealing.is(wait) => Pressure::WaitsAsPlanned,
            _ => Pressure::UnderWay,
        })
    }

    /// What the stage waits for after this plan. If the plan could not tell, that is what it waited for before.
    pub(super) fn wait_after<'s>(&self, step: &'s Step) -> Option<&'s Waiting>
    where
        'a: 's,
    {
        match &step.progress {
            Ok(_) => None,
            Err(Blocked::Waiting(wait)) => Some(wait),
            Err(Blocked::Undetermined) => self.stored_wait_at(&step.stage),
        }
    }

    /// Updates `status.stages`, and returns the name of the stage that `status.waiting` is about, if any.
    pub(super) fn update_stages(&mut self, runners: &StageRunners) -> Option<String> {
        let (execution, stored) = (&self.plan.execution, self.release.execution());
        // A settled release must not depend on its calendar, or every edit would wake it.
        let is_unchanged = || execution.pipeline_runs == stored.pipeline_runs && execution.revision == stored.revision;
        if self.release.is_settled() && self.plan.is_settled() && is_unchanged() {
            return None;
        }
        let next = self.next_stage_names();
        let shown = match (execution.rollbacks_owed.first(), self.most_pressing(&runners.steps)) {
            _ if self.plan.is_settled() => None,
            (Some(owed), _) => Some(owed.stage.clone()),
            (None, Some(step)) => Some(step.stage.clone()),
            (None, None) => execution.finally_owed().first().or(self.status.stage.as_ref()).cloned(),
        };
        let was_amended = self.status.amendments.len() != self.release.amendments().len();
        let update = |stage: StageStatus| {
            let is_next = next.contains(&stage.name);
            let waiting = match runners.step(&stage.name) {
                _ if !is_next && !execution.has_open_attempt_at(&stage.name) || was_amended => None,
                Some(step) => self.wait_after(step),
                None => self.stored_wait_at(&stage.name),
            };
            StageStatus {
                state: StageState::of(execution, self.plan.phase, &stage.name, is_next),
                waiting: waiting.cloned(),
                ..stage
            }
        };
        self.status.stages = self.listed_stages().into_iter().map(update).collect();
        if !self.plan.is_chain() || execution.ending.is_some() {
            self.drop_wait_of_another_stage(shown.as_deref());
            self.show_the_stage_that_ended_it();
        }
        shown
    }

    /// Where the plan cannot tell what the release waits for, `status.waiting` keeps its value. So that must be the
    /// wait of the `shown` stage.
    fn drop_wait_of_another_stage(&mut self, shown: Option<&str>) {
        let shown = self.status.stages.iter().find(|stage| Some(stage.name.as_str()) == shown);
        let current = shown.filter(|stage| matches!(stage.state, StageState::Waiting | StageState::Running));
        self.status.waiting =
            self.status.waiting.take().and(current).and_then(|it| self.stored_wait_at(&it.name)).cloned();
    }

    fn show_the_stage_that_ended_it(&mut self) {
        let last = match self.plan.phase {
            Phase::Completed => self.plan.execution.last_attempt(),
            Phase::Failed | Phase::Cancelled => self.plan.execution.unresolved_failure(),
            _ => None,
        };
        self.status.stage = last.map(|record| record.pipeline.clone()).or(self.status.stage.take());
    }

    /// The stages that the hub is trying to start.
    fn next_stage_names(&self) -> Vec<String> {
        let execution = &self.plan.execution;
        if execution.cancelling || !execution.rollbacks_owed.is_empty() {
            Vec::new()
        } else if self.plan.phase.is_finished() || !execution.finally_owed().is_empty() {
            execution.finally_owed().to_vec()
        } else {
            let startable = self.calendar().map(|calendar| self.startable_stages(calendar));
            startable.into_iter().flatten().map(|stage| stage.name.clone()).collect()
        }
    }

    /// Every stage of the release, with any state. Without its calendar, those are the ones that it has listed before.
    fn listed_stages(&self) -> Vec<StageStatus> {
        let Ok(calendar) = self.calendar() else { return self.status.stages.clone() };
        let entry = |stage: &Stage, needs, finally| StageStatus {
            name: stage.name.clone(),
            needs,
            state: StageState::NotStarted,
            state_in_group: None,
            environment: stage.environment.clone(),
            finally,
            has_rollback: stage.rollback_name().is_some(),
            verify: stage.verify.is_some(),
            waiting: None,
        };
        let mut previous = None;
        let main = calendar.definition.stages_in_order().map(|stage| {
            let needs = || calendar.definition.graph.needs(&stage.name);
            let has_own_needs = !needs().eq(previous.replace(stage.name.as_str()));
            entry(stage, has_own_needs.then(|| needs().map(str::to_owned).collect()), false)
        });
        main.chain(
            calendar.spec.finally.iter().filter(|_| self.release.is_ordinary()).map(|stage| entry(stage, None, true)),
        )
        .collect()
    }
}
