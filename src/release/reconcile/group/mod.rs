//! The planner of a `ReleaseGroup`: its members, its leader, and the shared stages that it runs for them.
//!
//! Start at [`GroupPlanner::advance`].

mod actions;
mod members;
mod planner;
mod revision;
mod sealing;

use jiff::Timestamp;
use kube::ResourceExt;

use self::members::Members;
use self::planner::GroupPlanner;
pub use self::revision::{can_share, definition_of};
use super::finish::finish;
use super::runners::StageRunners;
use crate::api::{ExecutionStatus, OwnerKind, Phase, ReleaseEvent, ReleaseGroup, ReleaseGroupStatus, RunRecord};
use crate::release::effects::output::Effects;
use crate::release::effects::state::ReconcileState;
use crate::release::execution::draft::{PlanDraft, Progress};
use crate::release::execution::reopen::reopen;
use crate::release::model::key::ReconcileKey;
use crate::release::model::series::GroupKey;
use crate::release::model::slots::QueueEntry;
use crate::release::model::wait::Blocked;
use crate::release::model::writes::Precondition;
use crate::release::stage::capacity::give_up_idle_slots;
use crate::release::store::calendar::Calendar;
use crate::release::store::view::View;
use crate::runtime::object::Object;
use crate::tekton::RunIdentity;

/// The result of planning one group.
#[derive(Debug)]
pub struct GroupPlan {
    /// The status that the group should have, or `None` if the group should be deleted.
    pub status: Option<ReleaseGroupStatus>,
    pub effects: Effects,
}

/// Decides a group's next step.
pub fn plan(view: &View, group: &ReleaseGroup, state: &ReconcileState, now: Timestamp) -> GroupPlan {
    let mut status = ReleaseGroupStatus { key: group.run_key().to_owned(), ..group.status.clone().unwrap_or_default() };
    let (group_key, members) = (GroupKey::of_group(group), Members::load(view, group));
    let identity = RunIdentity {
        owner_kind: OwnerKind::Group,
        owner: group.name_any(),
        key: status.key.clone(),
        ..RunIdentity::default()
    };
    let created = group.creation_timestamp().map(|time| time.0);
    let entry = QueueEntry { created, arrival: 0, owner: ReconcileKey::Group(group.key()), stage: 0, replica: 0 };
    let mut plan = PlanDraft::new(view, state, now, group_key.calendar.clone(), identity, entry).with_stored(
        std::mem::take(&mut status.execution),
        status.phase,
        members.present().collect(),
    );
    plan.inherited_revision =
        plan.execution.revision.is_none().then(|| revision::inherited_revision(view, group)).flatten();
    let mut planner = GroupPlanner { view, group, key: group_key, members, now, status, plan };
    let mut runners = StageRunners::default();
    let progress = planner.advance(&mut runners);
    planner.seal_if_closed();
    if matches!(progress, Err(Blocked::Waiting(_))) {
        give_up_idle_slots(&mut planner.plan, |_| true);
    }

    let GroupPlanner { mut status, plan, members, .. } = planner;
    let (execution, phase, mut effects) = finish(plan, &runners, group.execution(), &progress);
    (status.execution, status.phase, status.members) = (execution, phase, members.for_status());
    match progress {
        Ok(_) => status.waiting = None,
        Err(Blocked::Waiting(waiting)) => status.waiting = Some(*waiting),
        Err(Blocked::Undetermined) => {}
    }
    if !members.newly_gone.is_empty() {
        effects.requests.clear();
    }
    let is_needed = members.present().next().is_some() || status.execution.has_open_attempt();
    effects.preconditions.extend(members.newly_gone);
    if !is_needed && let Some(unseen) = preconditions_for_deletion(view, group, &status.execution) {
        effects.preconditions.extend(unseen);
        return GroupPlan { status: None, effects };
    }
    GroupPlan { status: Some(status), effects }
}

impl<'a> GroupPlanner<'a> {
    /// Takes the group one step further, or returns what it waits for.
    fn advance(&mut self, runners: &mut StageRunners) -> Result<Progress, Blocked> {
        self.stop_or_resume_with_the_members();
        self.apply_member_amendments();
        self.elect_leader();
        self.decide_actions();
        if let Some(progress) = runners.observe(&mut self.plan) {
            return progress;
        }
        if self.plan.execution.has_open_attempt() && self.members.present().next().is_none() {
            return runners.withdraw_pending_runs(&mut self.plan);
        }
        if !self.plan.execution.rollbacks_owed.is_empty() {
            return runners.for_rollbacks().roll_back(self);
        }
        if self.plan.is_failed_or_cancelled() || self.plan.phase == Phase::Completed && !self.members.has_unfinished() {
            return Ok(Progress::Settled);
        }
        self.advance_stages(runners, self.calendar()?)
    }

    fn advance_stages(&mut self, runners: &mut StageRunners, calendar: Calendar<'a>) -> Result<Progress, Blocked> {
        let next = self.next_stage(calendar);
        if self.plan.execution.open_attempts().any(|record| next.is_none_or(|stage| stage.name != record.pipeline)) {
            return runners.withdraw_pending_runs(&mut self.plan);
        }
        let Some(stage) = next else {
            self.plan.phase = Phase::Completed;
            return Ok(Progress::Settled);
        };
        // A shared stage was added to the calendar after the group completed, and a member has yet to pass it.
        if self.plan.phase == Phase::Completed {
            reopen(&mut self.plan);
        }
        self.status.stage = Some(stage.name.clone());
        self.copy_members_approval(calendar, stage);
        runners.for_stage(&stage.name).run_stage(self, calendar, stage)
    }

    /// Stops the group once all of its members are cancelled or superseded, and resumes it when one is retried.
    ///
    /// If a shared stage has already completed, the later ones still run, for example to close a ticket that it opened.
    /// Cancelling a member while it is at such a stage stops that stage too.
    fn stop_or_resume_with_the_members(&mut self) {
        // A stale cache may show a member as it was before the group last stopped or resumed.
        let is_up_to_date = |member: &ReleaseEvent| {
            member.execution().round >= self.status.member_rounds.get(member.run_key()).copied().unwrap_or(0)
        };
        let execution = &self.plan.execution;
        if self.status.called_off {
            if self.plan.phase.is_finished()
                && self.members.present().any(|member| !member.phase().is_finished() && is_up_to_date(member))
            {
                reopen(&mut self.plan);
                self.status.member_rounds = self.members.rounds(0);
            }
            self.status.called_off = self.plan.phase.is_finished() || self.plan.execution.cancelling;
        } else if !self.plan.phase.is_finished()
            && self.members.have_all_left()
            && self.members.present().all(is_up_to_date)
        {
            let next = || Some(self.next_stage(self.calendar().ok()?)?.name.as_str());
            let Some(stage) = execution.open_attempts().next().map(RunRecord::stage).or_else(next) else { return };
            if execution.done_records().next().is_none() || self.members.was_cancelled_at(stage) {
                (self.status.called_off, self.plan.execution.cancelling) = (true, true);
                self.status.member_rounds = self.members.rounds(1);
            }
        }
    }

    fn elect_leader(&mut self) {
        if self.plan.phase == Phase::Completed && !self.members.has_unfinished() {
            return;
        }
        let last = self.status.leader.take();
        let incumbent = last.clone().filter(|leader| self.members.get(leader).is_some());
        let next = self.calendar().ok().and_then(|calendar| Some((calendar, self.next_stage(calendar)?)));
        self.status.leader = match next {
            Some((calendar, stage)) => {
                self.members.elect_leader(calendar, stage, incumbent, self.group.accepts_members())
            }
            None => incumbent,
        };
        if let Some((calendar, _)) = next.filter(|_| last.is_some() && last != self.status.leader) {
            self.void_last_leaders_approvals(calendar);
        }
    }
}

/// A group has the only record of the actions that it decided, so it stays until each action has its own status.
/// Returns `None` until then, and afterwards a precondition for each action that the cache lacks.
fn preconditions_for_deletion(
    view: &View,
    group: &ReleaseGroup,
    execution: &ExecutionStatus,
) -> Option<Vec<Precondition>> {
    let mut unseen = Vec::new();
    for record in &execution.actions {
        let key = group.key().sibling(&record.name);
        match view.action(&key).filter(|action| action.metadata.uid.as_ref() == Some(&record.uid)) {
            Some(action) if action.status.is_none() => return None,
            Some(_) => {}
            None => unseen.push(Precondition::ActionIsGone(key, record.uid.clone())),
        }
    }
    Some(unseen)
}
