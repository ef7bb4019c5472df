//! A member at a shared stage: it waits for its group, and then copies the group's records of the stage.

use kube::ResourceExt;

use super::planner::ReleasePlanner;
use crate::api::names::abridge;
use crate::api::{Phase, Reason, ReleaseGroup, RunRecord, Stage, StageState};
use crate::release::execution::draft::Progress;
use crate::release::execution::records::{append_record, check_room_for_record};
use crate::release::execution::reopen::reopen;
use crate::release::model::wait::{Because, Blocked};
use crate::release::stage::approval::rules::ApprovalGate;
use crate::release::stage::gates::pause::check_not_held;
use crate::release::store::calendar::Calendar;
use crate::runtime::conditions::MAX_MESSAGE;

impl<'a> ReleasePlanner<'a> {
    /// Waits for the group to run `stage`. Returns `Ok(None)` if the stage is done and the release can go on to the
    /// next, and `Ok(Some(_))` if the release has ended.
    pub(super) fn advance_shared_stage(
        &mut self,
        calendar: Calendar,
        stage: &Stage,
    ) -> Result<Option<Progress>, Blocked> {
        if !self.plan.is_deleting {
            calendar.timetable()?;
            calendar.definition.check_params_allowed(&self.release.params())?;
        }
        let group = self.joined_group().ok_or_else(|| self.wait_for_membership())?;
        if self.is_done_as_member(calendar) {
            self.status.stage = self.plan.execution.last_attempt().map(|record| record.pipeline.clone());
            return Ok(Some(self.end_as(Phase::Completed)));
        }
        if !group.accepts_members() {
            self.plan.phase = Phase::Running;
        }
        if let Some(done) = group.execution().finished_stage_records(&stage.name) {
            check_room_for_record(&self.plan, done.len() - 1)?;
            done.into_iter()
                .for_each(|record| append_record(&mut self.plan, RunRecord { shared: true, ..record.clone() }));
            self.copy_group_approval(calendar, stage, group);
            return Ok(None);
        }
        match group.execution().unresolved_failure().filter(|_| group.has_failed()) {
            Some(failed) => {
                append_record(&mut self.plan, RunRecord { shared: true, ..failed.clone() });
                Ok(Some(self.end_as(group.phase())))
            }
            None => Err(wait_for_group(group, stage)),
        }
    }

    /// Copies the group's approval, which also covers the members' own stages up to the next gate.
    fn copy_group_approval(&mut self, calendar: Calendar, stage: &Stage, group: &ReleaseGroup) {
        let applies = |gate: &ApprovalGate| {
            (gate.is_sealed || group.execution().approval(&gate.name).is_some())
                && !gate.was_ruled_out(&self.plan.execution)
        };
        let Some(gate) = ApprovalGate::covering(calendar, &stage.name, applies).pop() else {
            return;
        };
        let has_its_own = self.plan.execution.approval(&gate.name).is_some_and(|own| own.voided.is_none());
        let Some(mut approval) = group.execution().approval(&gate.name).filter(|_| !has_its_own).cloned() else {
            return;
        };
        let seen = group.status.as_ref().and_then(|status| status.member_amendments.get(&self.status.key));
        if seen.copied().unwrap_or(0) != self.release.amendment_count() {
            approval.void("the release was amended");
        } else if group.execution().revision.as_ref() != Some(&calendar.definition.name) {
            approval.void("it was given for another revision of the calendar");
        }
        self.plan.execution.set_approval(approval);
    }

    /// The group's stage and wait, for a leader that has finished unsuccessfully. A group whose members have all
    /// dropped out may still need an approval or get stuck, and users see that on its leader.
    pub(super) fn wait_shown_for_group(&self) -> Option<(&'a Stage, Blocked)> {
        let is_deployed = self.plan.phase == Phase::Completed && !self.plan.execution.is_rolled_back();
        let group =
            (self.plan.is_settled() && !is_deployed && !self.plan.is_deleting).then(|| self.joined_group())??;
        let status = group.status.as_ref().filter(|status| status.leader == self.release.metadata.name)?;
        status
            .waiting
            .as_ref()
            .filter(|wait| wait.digest.is_some() || !wait.is_routine() || wait.is_or_hides_a_fault())?;
        let stage = self.calendar().ok()?.spec.stage(status.stage.as_ref()?)?;
        Some((stage, wait_for_group(group, stage)))
    }

    /// Keeps `stateInGroup`. A group goes on without a member that has dropped out, and that member copies none of its
    /// records. If the group is gone, the last states stay.
    pub(super) fn note_stages_run_without_it(&mut self) {
        let Some(group) = self.joined_group().filter(|_| self.plan.phase != Phase::Completed) else { return };
        for stage in &mut self.status.stages {
            let in_group = || StageState::of(group.execution(), group.phase(), &stage.name, false);
            let in_group = (stage.state == StageState::NotStarted).then(in_group);
            stage.state_in_group = in_group.filter(|it| !matches!(it, StageState::NotStarted | StageState::Waiting));
        }
    }

    /// Reopens a member that failed with a shared stage, once a Retry or Skip through any member has resumed that
    /// stage.
    pub(super) fn resume_with_the_group(&mut self) {
        let execution = &self.plan.execution;
        let Some(copy) = execution
            .unresolved_failure()
            .filter(|copy| copy.shared && self.status.overtaken_by.is_none() && !execution.is_rolled_back())
        else {
            return;
        };
        let Some(group) = self.joined_group().map(|group| group.execution()) else { return };
        // After an edit to its policy, the stage may end on other replicas than the one that failed.
        let has_ended_well = group.finished_stage_records(&copy.pipeline).is_some();
        let is_resumed = |original: &RunRecord| {
            (original.resumed || original.tolerated || has_ended_well)
                && !original.is_rollback()
                && (&original.pipeline, original.replica, original.attempt)
                    == (&copy.pipeline, copy.replica, copy.attempt)
        };
        if group.pipeline_runs.iter().any(is_resumed) {
            reopen(&mut self.plan);
        }
    }

    /// Whether the release can complete without the shared stages after its last own stage. Only the leader waits for
    /// those.
    fn is_done_as_member(&self, calendar: Calendar) -> bool {
        let mut own_stages = self.release.own_stages(&calendar.spec.pipelines).peekable();
        self.status.leader.as_ref().is_some_and(|leader| *leader != self.release.name_any())
            && own_stages.peek().is_some()
            && own_stages.all(|stage| self.plan.execution.is_done(stage))
    }

    /// The wait of a release that no group lists.
    fn wait_for_membership(&self) -> Blocked {
        let name = self.status.group.as_ref().map_or("", |group| &group.name);
        if let Err(held) = check_not_held(self.release)
            && self.release.is_recreated()
        {
            held
        } else if self.has_shared_records() {
            Reason::GroupNotFound.because(format!(
                "ReleaseGroup {name} was deleted with its shared stages: cancel this release, and create a new one"
            ))
        } else {
            Reason::SharedStage.because(format!("joining group {name}"))
        }
    }
}

/// A member shows what its group waits for, so that users need not look at the group.
fn wait_for_group(group: &ReleaseGroup, stage: &Stage) -> Blocked {
    let status = group.status.as_ref();
    let current = status.and_then(|status| status.stage.as_ref()).unwrap_or(&stage.name);
    let about = format!("shared stage {current} of group {}", group.name_any());
    match status.and_then(|status| status.waiting.clone()) {
        Some(waiting) => Blocked::Waiting(Box::new(waiting))
            .edit_waiting(|waiting| waiting.message = abridge(&format!("{about}: {}", waiting.message), MAX_MESSAGE)),
        None => Reason::SharedStage.because(format!("{about} is under way")),
    }
}
