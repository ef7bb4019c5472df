//! The state of one group's plan, and how a group serves as the owner of its shared stages.

use std::sync::Arc;

use jiff::Timestamp;

use super::members::{MemberProgress, Members};
use crate::api::{Reason, ReleaseEvent, ReleaseGroup, ReleaseGroupStatus, RunPolicy, RunRecord, Stage, Waiting};
use crate::release::execution::draft::PlanDraft;
use crate::release::model::series::{GroupKey, SeriesKey};
use crate::release::model::wait::{Because, Blocked, Gate, wait_if};
use crate::release::run_spec::params::ParamScope;
use crate::release::stage::gates::stray_runs::check_no_stray_run;
use crate::release::stage::gates::time::check_batch_window_over;
use crate::release::stage::owner::StageOwner;
use crate::release::store::calendar::Calendar;
use crate::release::store::view::View;

pub(super) struct GroupPlanner<'a> {
    pub view: &'a View<'a>,
    pub group: &'a ReleaseGroup,
    pub key: GroupKey,
    pub members: Members<'a>,
    pub now: Timestamp,
    /// The new status, except for the members, and for the execution status and phase, which are in `plan`.
    pub status: ReleaseGroupStatus,
    pub plan: PlanDraft<'a>,
}

impl<'a> GroupPlanner<'a> {
    /// The first shared stage that is not done. A stage that every member ran itself, before the calendar made it
    /// shared, counts as done.
    pub(super) fn next_stage(&self, calendar: Calendar<'a>) -> Option<&'a Stage> {
        let is_needed = |stage: &&Stage| {
            stage.run_policy == RunPolicy::LeaderOnly
                && !self.members.present().all(|member| member.execution().is_done(stage))
        };
        self.plan.execution.next_stage(calendar.spec.pipelines.iter().filter(is_needed))
    }

    pub(super) fn calendar(&self) -> Result<Calendar<'a>, Blocked> {
        self.plan.calendar()
    }

    /// Closed until every member is past the ordinary stages before `stage`, or has dropped out. With
    /// `requireAllSucceeded`, none may have dropped out.
    fn check_members_ready(&self, stage: &Stage) -> Gate {
        if let Some(id) = self.members.first_with_progress(stage, MemberProgress::Unfinished) {
            return Err(Reason::GroupMembers
                .because(format!("member {id} has yet to end the stages before it"))
                .on_release(id));
        }
        match self
            .members
            .first_with_progress(stage, MemberProgress::Unsuccessful)
            .filter(|_| stage.require_all_succeeded)
        {
            Some(id) => Err(Reason::MemberFailed.because(format!(
                "it needs every member to succeed, and {id} did not: retry that, or skip this stage"
            ))),
            None => Ok(()),
        }
    }
}

impl<'a> StageOwner<'a> for GroupPlanner<'a> {
    fn plan(&self) -> &PlanDraft<'a> {
        &self.plan
    }

    fn plan_mut(&mut self) -> &mut PlanDraft<'a> {
        &mut self.plan
    }

    fn leader(&self) -> Result<&'a ReleaseEvent, Blocked> {
        let leader = self.status.leader.as_ref().and_then(|leader| self.members.get(leader));
        leader.ok_or_else(|| Reason::GroupMembers.because("no member has reached it yet"))
    }

    /// A shared stage sees the results of the release's own stages, and of the `shared` ones.
    fn param_scope<'s>(
        &'s self,
        calendar: Calendar<'s>,
        stage: Option<&Stage>,
        release: &'s ReleaseEvent,
        shared: Vec<&'s RunRecord>,
    ) -> ParamScope<'s> {
        let mut records: Vec<_> =
            release.execution().done_records().filter(|record| !record.shared).chain(shared).collect();
        records.sort_by_key(|record| calendar.spec.pipelines.iter().position(|stage| stage.name == record.pipeline));
        ParamScope {
            members: self.members.for_params(calendar, stage),
            ..ParamScope::new(calendar, release, self.time_of(release), records)
        }
    }

    fn time_of(&self, release: &ReleaseEvent) -> Timestamp {
        release.time().unwrap_or(self.now)
    }

    fn is_expedited(&self) -> bool {
        self.members.is_expedited()
    }

    fn stored_wait_at(&self, stage: &str) -> Option<&'a Waiting> {
        self.group.status.as_ref().filter(|status| status.stage.as_deref() == Some(stage))?.waiting.as_ref()
    }

    fn check_other_releases(&self, calendar: Calendar<'a>, stage: &Stage) -> Gate {
        self.check_members_ready(stage)?;
        if !self.group.accepts_members() {
            return Ok(());
        }
        check_batch_window_over(self.leader()?, calendar.timetable()?, self.now)?;
        // After a restart, the batch window may be long over before every release of the batch has asked to join.
        let has_yet_to_join = |release: &Arc<ReleaseEvent>| {
            let has_shared_stages = || self.view.stages_of(release).iter().any(|stage| release.is_shared_stage(stage));
            release.group_name().is_none() && !release.is_recreated_and_held() && has_shared_stages()
        };
        wait_if(self.view.unfinished_releases_with(&self.key).any(has_yet_to_join), || {
            Reason::BatchWindow.because("waiting for the other releases of this batch")
        })
    }

    /// Groups take no turns, so only the group's own stray runs can be in its way.
    fn take_turn(&mut self, _: Calendar<'a>, stage: &Stage) -> Gate {
        self.check_no_stray_run(&stage.name)
    }

    fn check_no_stray_run(&self, _: &str) -> Gate {
        if !self.plan.execution.pipeline_runs.iter().any(RunRecord::was_closed_unobserved) {
            return Ok(());
        }
        let shared_series = SeriesKey { calendar: self.key.calendar.clone(), name: String::new() };
        check_no_stray_run(
            self.view,
            self.view.unfinished_runs(&shared_series).filter(|run| run.identity.key == self.status.key),
        )
    }
}
