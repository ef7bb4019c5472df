//! Sealing a group, and passing approvals and amendments between it and its members.

use super::members::MemberProgress;
use super::planner::GroupPlanner;
use crate::api::{RunPolicy, Stage, as_count};
use crate::release::execution::seal::seal;
use crate::release::stage::approval::rules::ApprovalGate;
use crate::release::store::calendar::Calendar;

impl<'a> GroupPlanner<'a> {
    /// Seals a group that has an attempt or an approval, so that its members keep agreeing on its stages.
    pub(super) fn seal_if_closed(&mut self) {
        let execution = &self.plan.execution;
        let has_begun =
            execution.revision.is_some() || !execution.pipeline_runs.is_empty() || !execution.approvals.is_empty();
        if has_begun && (execution.has_work_left() || self.members.has_unfinished()) {
            // If sealing fails, the next claim reports why.
            let _ = seal(&mut self.plan);
        }
    }

    /// An Amend of any member voids the group's approvals. If it moved the member to a new revision with the same
    /// shared stages, the group moves too.
    pub(super) fn apply_member_amendments(&mut self) {
        for member in self.members.present() {
            let seen = self.status.member_amendments.get(member.run_key()).copied().unwrap_or(0);
            let new_amendments = member.amendments().get(as_count(seen)..).unwrap_or_default();
            let Some(last) = new_amendments.last() else { continue };
            let was_listed = self.group.has_member(member.run_key());
            if was_listed
                && self.plan.execution.revision.is_some()
                && new_amendments.iter().any(|it| it.revision.is_some())
            {
                let Ok(latest) = self.view.calendar_of(member).map(|calendar| calendar.definition) else { continue };
                if self.plan.calendar().ok().is_none_or(|own| own.definition.has_same_shared_stages(latest)) {
                    self.plan.execution.revision = Some(latest.name.clone());
                }
            }
            let name = member.metadata.name.as_deref().unwrap_or_default();
            self.plan.execution.void_approvals(&format!("{} amended release {name}", last.by));
            self.status.member_amendments.insert(member.run_key().to_owned(), member.amendment_count());
        }
    }

    /// Voids the approvals when the leader changes, since approvers saw the previous leader's params and workers.
    pub(super) fn void_last_leaders_approvals(&mut self, calendar: Calendar<'a>) {
        let is_shared = |name: &str| calendar.spec.stage(name).is_some_and(|it| it.run_policy == RunPolicy::LeaderOnly);
        // An approval that was copied from a member is removed, so that it is copied again from the new leader.
        self.plan.execution.approvals.retain(|it| is_shared(&it.stage) || it.voided.is_some());
        self.plan.execution.void_approvals("the group has another leader, whose params its stages get");
    }

    /// Copies an approval from the members to the group. A gate that each member has passed by itself also covers the
    /// shared stages after it.
    pub(super) fn copy_members_approval(&mut self, calendar: Calendar<'a>, stage: &Stage) {
        // Members that have dropped out count only if no other member is left.
        let has_any_succeeded = self.members.first_with_progress(stage, MemberProgress::Succeeded).is_some();
        let members: Vec<_> = self
            .members
            .all_with_progress(
                stage,
                if has_any_succeeded { MemberProgress::Succeeded } else { MemberProgress::Unsuccessful },
            )
            .collect();
        let applies = |gate: &ApprovalGate| {
            let mut executions = members.iter().map(|member| member.execution()).chain([&self.plan.execution]);
            let was_ruled_out = self.members.present().all(|member| gate.was_ruled_out(member.execution()));
            (gate.is_sealed || executions.any(|execution| execution.approval(&gate.name).is_some())) && !was_ruled_out
        };
        let Some(gate) = ApprovalGate::covering(calendar, &stage.name, applies).pop() else { return };
        if self.plan.execution.approval(&gate.name).is_some()
            || self.members.first_with_progress(stage, MemberProgress::Unfinished).is_some()
        {
            return;
        }
        // One member's approval does not cover another's params, so if any lacks one, the group asks for its own.
        if gate.is_sealed && members.iter().any(|member| member.execution().approval(&gate.name).is_none()) {
            return;
        }
        let approvals = members.iter().filter_map(|member| Some((member, member.execution().approval(&gate.name)?)));
        let approvals = approvals.map(|(member, approval)| {
            let mut approval = approval.clone();
            if member.execution().revision.as_ref() != Some(&calendar.definition.name) {
                approval.void("it was given for another revision of the calendar");
            } else if !has_any_succeeded && gate.approvers(self.view, &[member], &approval.by).len() < gate.count() {
                approval.void("too few people gave it");
            }
            (member.metadata.name != self.status.leader, approval)
        });
        // A void approval wins. Otherwise take the leader's, since the stage gets the leader's params.
        let first = approvals.min_by_key(|(is_not_the_leader, it)| (it.voided.is_none(), *is_not_the_leader));
        let Some((_, approval)) = first else { return };
        self.plan.execution.set_approval(approval);
    }
}
