//! What a release's stages ask of it: their params, and whether other releases let them start.

use jiff::Timestamp;
use kube::ResourceExt;

use super::planner::ReleasePlanner;
use crate::api::{Reason, ReleaseEvent, RunPolicy, RunRecord, Stage, Waiting, ordinary_stages_before};
use crate::release::execution::draft::PlanDraft;
use crate::release::model::wait::{Blocked, Gate};
use crate::release::reconcile::going_back::check_environment_unmoved;
use crate::release::run_spec::params::{GroupMember, ParamScope};
use crate::release::stage::condition::is_ruled_out;
use crate::release::stage::owner::StageOwner;
use crate::release::store::calendar::Calendar;

impl<'a> StageOwner<'a> for ReleasePlanner<'a> {
    fn plan(&self) -> &PlanDraft<'a> {
        &self.plan
    }

    fn plan_mut(&mut self) -> &mut PlanDraft<'a> {
        &mut self.plan
    }

    fn leader(&self) -> Result<&'a ReleaseEvent, Blocked> {
        Ok(self.release)
    }

    fn param_scope<'s>(
        &'s self,
        calendar: Calendar<'s>,
        stage: Option<&Stage>,
        release: &'s ReleaseEvent,
        records: Vec<&'s RunRecord>,
    ) -> ParamScope<'s> {
        let mut scope = ParamScope::new(calendar, release, self.time(), records);
        // A release without a group runs a `LeaderOnly` stage itself, as the only member.
        if let Some(stage) = stage.filter(|stage| stage.run_policy == RunPolicy::LeaderOnly) {
            scope.members.push(GroupMember {
                name: scope.name.clone(),
                id: release.name_any(),
                time: scope.time,
                release: Some(release),
                succeeded: ordinary_stages_before(&calendar.spec.pipelines, stage).next().map(|_| true),
            });
        }
        scope
    }

    fn time_of(&self, _: &ReleaseEvent) -> Timestamp {
        self.time()
    }

    fn is_expedited(&self) -> bool {
        self.plan.execution.is_expedited()
    }

    fn stored_wait_at(&self, stage: &str) -> Option<&'a Waiting> {
        self.release.stage_waits().find(|(name, _)| *name == stage).map(|(_, wait)| wait)
    }

    fn check_other_releases(&self, calendar: Calendar<'a>, stage: &Stage) -> Gate {
        // A release enters an environment only once none of its stages there will have to wait for a predecessor.
        let to_enter = stage.environment.iter().filter(|name| !self.plan.execution.is_inside(name));
        for name in to_enter.clone().filter(|_| self.release.goes_back()) {
            check_environment_unmoved(calendar.spec, calendar.live()?, name)?;
        }
        let mut stages = [stage].into_iter().chain(to_enter.flat_map(|name| calendar.spec.stages_in(name)));
        let predecessors = stages.try_for_each(|stage| self.check_predecessors(calendar, stage));
        let is_inside = stage.environment.as_ref().is_some_and(|name| self.plan.execution.is_inside(name));
        let comes_first = [Reason::PredecessorFailed, Reason::InvalidRunAfter];
        if is_inside || !predecessors.as_ref().is_err_and(|blocked| blocked.is_any_of(&comes_first)) {
            // Skipping a stage changes nothing there, and lets the release go on to where it can be approved.
            let is_to_be_skipped = || !is_inside && is_ruled_out(self, calendar, stage) == Ok(true);
            self.check_not_pinned(stage).or_else(|pinned| if is_to_be_skipped() { Ok(()) } else { Err(pinned) })?;
            if !is_inside {
                self.check_no_older_goes_first(calendar)?;
            }
        }
        predecessors
    }

    fn check_may_enter(&mut self, calendar: Calendar<'a>, stage: &Stage) -> Gate {
        match &stage.environment {
            Some(name) if self.release.goes_back() => self.enter_going_back(calendar, name),
            Some(name) if !self.plan.execution.is_inside(name) && !calendar.spec.is_finally(&stage.name) => {
                self.check_turn_in(calendar, name, stage)
            }
            _ => Ok(()),
        }
    }

    fn take_turn(&mut self, calendar: Calendar<'a>, stage: &Stage) -> Gate {
        match &stage.environment {
            // The release still has the turn from its other stages, has lost it for good, or needed none for them.
            _ if calendar.spec.is_finally(&stage.name) => self.check_no_stray_run(&stage.name),
            Some(environment) => self.enter(calendar, environment, stage),
            None if calendar.definition.has_environments() => self.check_no_stray_run(&stage.name),
            None => self.overtake_older_releases(calendar, stage),
        }
    }

    fn check_no_stray_run(&self, stage: &str) -> Gate {
        self.check_no_stray_run_in_series(stage)
    }
}
