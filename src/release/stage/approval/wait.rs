//! Waiting for an approval, and ending the attempt when it is rejected or times out.

use super::check::ApprovalRequest;
use crate::api::end_reasons::APPROVAL_TIMED_OUT;
use crate::api::{Reason, RunStatus};
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::records::{append_record, check_room_with_rollbacks, end_attempt, record_without_run};
use crate::release::execution::replicas::{ReplicaState, ReplicaStates};
use crate::release::execution::stage_end::handle_stage_end;
use crate::release::model::time::time_after;
use crate::release::model::wait::{Blocked, Gate};
use crate::release::model::watches::Watched;
use crate::release::stage::gates::watches::check_working;
use crate::runtime::conditions::whole_seconds_up;

/// Adds the digest to whatever the stage waits for, so that it can be approved ahead of time. Ends the attempt, and
/// returns `Ok`, once the approval's timeout has passed.
pub fn await_approval(plan: &mut PlanDraft, request: &ApprovalRequest, mut blocked: Blocked) -> Gate {
    let waits_for_approval = blocked.is_any_of(&[Reason::Approval]);
    if let Some(timeout) = request.gate.policy.and_then(|policy| policy.timeout) {
        let timers = &mut plan.execution.awaiting_approval;
        if waits_for_approval {
            timers.entry(request.gate.name.clone()).or_insert_with(|| whole_seconds_up(plan.now));
        }
        match timers.get(&request.gate.name).map(|since| time_after(since.0, timeout)) {
            Some(end) if plan.now < end && waits_for_approval => blocked = blocked.until(end),
            Some(end) if plan.now < end => plan.effects.wake_by(end),
            // An undecided action may be an Approve that came in time, so actions are decided first.
            Some(_) if !plan.has_actions_to_decide && !plan.execution.has_open_attempt_at(&request.stage) => {
                check_working(plan.view, [Watched::Actions])?;
                let message = format!("it was not approved within {timeout:#}: it {request}");
                return end_unapproved(plan, request, APPROVAL_TIMED_OUT, &message);
            }
            _ => {}
        }
    }
    // A shared stage's params are not known until the group's members are ready.
    let digest = (!blocked.is_any_of(&[Reason::GroupMembers])).then(|| request.record.digest.clone());
    Err(blocked.edit_waiting(|waiting| waiting.digest = digest))
}

/// Records a cancelled attempt for a stage that was rejected or timed out. That cancels the owner and, for a group, its
/// members, until a Retry.
pub fn end_unapproved(plan: &mut PlanDraft, request: &ApprovalRequest, reason: &str, message: &str) -> Gate {
    check_room_with_rollbacks(plan, 0)?;
    let stage = &request.stage;
    let rollout = plan.execution.started_rollout(stage);
    let replica =
        rollout.and_then(|placement| ReplicaStates::in_plan(plan, placement).replicas_in(ReplicaState::Due).next());
    let mut record = record_without_run(plan, stage, replica);
    end_attempt(plan, &mut record, RunStatus::Cancelled, reason, message);
    append_record(plan, record);
    plan.placement_mut(stage).into_iter().for_each(|placement| placement.retrying.clear());
    plan.execution.void_approval(&request.gate.name, message);
    plan.execution.awaiting_approval.remove(&request.gate.name);
    handle_stage_end(plan)
}
