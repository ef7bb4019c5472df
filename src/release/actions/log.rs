//! `status.actions`: the record of decided actions, which keeps each from being decided twice.
//!
//! A refusal is recorded too, so that a single write decides every action. Its record can be dropped once the action's
//! own status has the answer. But a hub replica whose cache does not show that answer yet could then decide the action
//! again. So once any record has been dropped, every decision first checks the action with a live read.

use super::refusal::Refusal;
use crate::api::names::abridge;
use crate::api::{ActionPhase, ActionRecord, ExecutionStatus, Verb};
use crate::release::execution::draft::PlanDraft;
use crate::release::model::writes::Precondition;
use crate::runtime::conditions::whole_seconds;

/// The most applied actions of one owner, whose records are never dropped. Cancel, Rollback and Unpin do not count,
/// since they must always be possible. Nor do Pause and Resume, which would otherwise use up what an Approve needs.
const MAX_APPLIED: usize = 128;

/// How many of the latest refused or forwarded actions keep their records, how many Cancels and Rollbacks, and how many
/// Pauses and Resumes.
const LATEST_KEPT: usize = 16;

/// The list gets this long only if the actions' own statuses cannot be written. All but Cancel and Rollback then wait.
const MAX_ACTION_RECORDS: usize = 320;

const MAX_REFUSAL_LENGTH: usize = 256;

fn is_always_possible(verb: Verb) -> bool {
    matches!(verb, Verb::Cancel | Verb::Rollback | Verb::Unpin)
}

/// Whether the list has room to record another decision on this kind of action.
pub fn has_room_to_record(execution: &ExecutionStatus, verb: Verb) -> bool {
    is_always_possible(verb) || execution.actions.len() < MAX_ACTION_RECORDS
}

/// Refuses the actions that count towards [`MAX_APPLIED`], once that many have been applied.
pub fn check_room_to_apply(execution: &ExecutionStatus, verb: Verb) -> Result<(), Refusal> {
    let counts = |verb: Verb| !is_always_possible(verb) && !verb.is_only_a_record();
    let is_permanent = |it: &&ActionRecord| it.refused.is_none() && it.group.is_none() && counts(it.action);
    Refusal::unless(
        !counts(verb) || execution.actions.iter().filter(is_permanent).count() < MAX_APPLIED,
        format!("it has had {MAX_APPLIED} actions, and now takes only Cancel and Rollback: create a new release"),
    )
}

/// Adds the decision to `status.actions`, unless it is [`Refusal::NotYet`].
pub fn record_action(plan: &mut PlanDraft, mut record: ActionRecord, decision: Result<(), Refusal>) {
    plan.has_actions_to_decide = true;
    record.time = whole_seconds(plan.now);
    match decision {
        Err(Refusal::NotYet) => return,
        Err(Refusal::Because(why)) => record.refused = Some(abridge(&why, MAX_REFUSAL_LENGTH)),
        Ok(()) => {}
    }
    if plan.execution.dropped_actions > 0 {
        let key = plan.calendar.sibling(&record.name);
        plan.effects.preconditions.push(Precondition::ActionIsUnanswered(key, record.uid.clone()));
    }
    plan.execution.actions.push(record);
    drop_answered_actions(plan);
}

/// Drops old records from a full list. That normally happens with the next decision, which a full list would prevent.
pub fn make_room_for_actions(plan: &mut PlanDraft) {
    if plan.execution.actions.len() >= MAX_ACTION_RECORDS {
        drop_answered_actions(plan);
    }
}

/// Drops the old records of refused and forwarded actions, of Cancels and Rollbacks, and of Pauses and Resumes, once
/// each action has its own status or is gone.
fn drop_answered_actions(plan: &mut PlanDraft) {
    let is_refused_or_forwarded = |it: &ActionRecord| it.refused.is_some() || it.group.is_some();
    let kinds: [&dyn Fn(&ActionRecord) -> bool; 3] =
        [&is_refused_or_forwarded, &|it| !is_refused_or_forwarded(it) && is_always_possible(it.action), &|it| {
            !is_refused_or_forwarded(it) && it.action.is_only_a_record()
        }];
    let old = kinds.map(|is_of_the_kind| {
        plan.execution.actions.iter().rev().filter(move |it| is_of_the_kind(it)).skip(LATEST_KEPT)
    });
    let mut dropped = Vec::new();
    for record in old.into_iter().flatten() {
        let key = plan.calendar.sibling(&record.name);
        let action = plan.view.action(&key).filter(|action| action.first_uid() == record.uid);
        match action.map(|action| action.status.as_ref().map(|status| status.phase)) {
            Some(None) => continue,
            // Keep it: the group's `MAX_APPLIED` bounds these, and the group may be deleted before the release.
            Some(Some(ActionPhase::Applied)) if record.group.is_some() => continue,
            Some(Some(_)) => {}
            None => plan.effects.preconditions.push(Precondition::ActionIsGone(key, record.uid.clone())),
        }
        dropped.push(record.uid.clone());
    }
    plan.execution.actions.retain(|record| !dropped.contains(&record.uid));
    plan.execution.dropped_actions =
        plan.execution.dropped_actions.saturating_add(dropped.len().try_into().unwrap_or(0));
}
