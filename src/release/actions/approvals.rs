//! Approve and Reject, and what a Skip needs at an approval gate.

use kube::ResourceExt;

use super::next_stage::{NextStage, repeats_an_approval};
use super::refusal::{Refusal, check_named_stage, check_stage_idle, refusal_for_sealing, too_late_message};
use crate::api::end_reasons::REJECTED;
use crate::api::{ActionRecord, ApprovalRecord, OwnerKind, RunRecord};
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::seal::{check_releases_sealed, seal, store_revision};
use crate::release::model::wait::Blocked;
use crate::release::stage::approval::check::{ApprovalRequest, ApprovalState, approval_gates_for};
use crate::release::stage::approval::rules::ApprovalGate;
use crate::release::stage::approval::wait::end_unapproved;

/// Adds the action's user to the approvers of the next stage, and seals the owner.
pub fn approve(plan: &mut PlanDraft, action: &mut ActionRecord, next: Option<NextStage>) -> Result<(), Refusal> {
    let is_repeated = next.as_ref().is_some_and(|next| repeats_an_approval(plan, action, next.stage));
    let (stage, state) = approval_state_for(plan, action, next)?;
    let ApprovalState::Missing(request) = &state else {
        // Approving what is already approved is no error. Users may approve each member of a group, and several users
        // may approve one release at the same time.
        let is_given = matches!(state, ApprovalState::Given { .. }) && is_repeated;
        return Refusal::unless(is_given, format!("stage {stage} needs no approval"));
    };
    let ApprovalRequest { gate, record, followers, approvers, .. } = &**request;
    Refusal::unless(
        action.digest.as_ref() == Some(&record.digest),
        format!(
            "that digest is not of what stage {stage} would run now: check its params, templates and workers, \
             and approve {}",
            record.digest
        ),
    )?;
    state.check_names_verified(plan.view)?;
    gate.why_not_counted(plan.view, &plan.releases, &action.by).map_or(Ok(()), |why| Err(Refusal::Because(why)))?;
    Refusal::unless(!approvers.contains(&action.by), format!("{} has approved it already: it {request}", action.by))?;

    let stored =
        followers.as_ref().map_or(Ok(()), |it| store_revision(plan, &it.name_any(), || ((**it).clone(), None)));
    // A group waits for its members' seals. Otherwise a member's params could change after the approval.
    let check_members_sealed = |plan: &PlanDraft| {
        if plan.identity.owner_kind == OwnerKind::Group { check_releases_sealed(plan) } else { Ok(()) }
    };
    let sealed = stored.and_then(|()| seal(plan)).and_then(|()| check_members_sealed(plan));
    sealed.map_err(|blocked| refusal_for_sealing(plan, blocked))?;
    let by = record.by.iter().chain([&action.by]).cloned().collect();
    plan.execution.set_approval(ApprovalRecord { by, ..record.clone() });
    Ok(())
}

/// Cancels an owner whose next stage waits for approval.
pub fn reject(plan: &mut PlanDraft, action: &mut ActionRecord, next: Option<NextStage>) -> Result<(), Refusal> {
    let (stage, state) = approval_state_for(plan, action, next)?;
    let ApprovalState::Missing(request) = state else {
        return Err(Refusal::Because(format!("stage {stage} is not waiting for approval: cancel the release instead")));
    };
    check_stage_idle(plan, &stage)?;
    let reason = action.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    Ok(end_unapproved(plan, &request, REJECTED, &format!("{} rejected it{reason}", action.by))?)
}

/// An approval gate can be skipped only once it is approved, and so can the way into a gated environment. `next`
/// describes the stage, if the owner is at it.
pub fn check_skippable(plan: &PlanDraft, stage: &str, next: Option<&NextStage>) -> Result<(), Refusal> {
    let calendar = plan.calendar()?;
    calendar.live()?;
    let environment =
        calendar.spec.stage(stage).and_then(|it| it.environment.as_ref()).filter(|it| !plan.execution.has_entered(it));
    let is_a_gate = ApprovalGate::of_stage(calendar, stage)
        .or_else(|| ApprovalGate::of_environment(calendar, environment?))
        .is_some();
    // A stage that has run was approved then, unless the gate has been added to the calendar since.
    let has_run = plan.execution.unresolved_failure_at(stage).is_some_and(RunRecord::may_have_run);
    let needs_approval = is_a_gate
        && !plan.execution.goes_back_without_gates()
        && !(has_run && plan.execution.approval(stage).is_some());
    match next.map(|next| &next.approval) {
        Some(Err(Blocked::Undetermined)) => Err(Refusal::NotYet),
        _ if !needs_approval => Ok(()),
        Some(Ok(state @ ApprovalState::Given { .. })) => Ok(state.check_names_verified(plan.view)?),
        Some(Err(blocked)) => Err(blocked.clone().into()),
        _ => {
            let remedy = if plan.phase.is_finished() { "retry and approve" } else { "approve" };
            Err(Refusal::Because(format!("stage {stage} needs approval: {remedy} it before you skip it")))
        }
    }
}

/// Voids the approval of a stage that was skipped before it had enough approvers, so that it covers no later stage.
pub fn void_incomplete_approval(plan: &mut PlanDraft, skipped: &NextStage) {
    if matches!(skipped.approval, Ok(ApprovalState::Given { .. } | ApprovalState::NotRequired)) {
        return;
    }
    let stage = skipped.stage;
    for approval in plan.execution.approvals.iter_mut().filter(|it| it.stage == stage.name) {
        approval.void(&format!("stage {} was skipped before it was approved", stage.name));
    }
    let gates = plan.calendar().map(|calendar| approval_gates_for(plan, calendar, stage)).unwrap_or_default();
    plan.execution.awaiting_approval.retain(|name, _| gates.iter().all(|gate| gate.name != *name));
}

/// The next stage's name and approval state. Refuses if the owner has finished, or the action names another stage.
fn approval_state_for(
    plan: &PlanDraft,
    action: &mut ActionRecord,
    next: Option<NextStage>,
) -> Result<(String, ApprovalState), Refusal> {
    let next = next.filter(|_| !plan.phase.is_finished()).ok_or_else(|| Refusal::Because(too_late_message(plan)))?;
    Ok((check_named_stage(action, &next.stage.name)?, next.approval?))
}
