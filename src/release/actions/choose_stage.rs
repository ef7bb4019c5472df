//! Which stage an action is for, when its release is at several.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::next_stage::{NextStage, repeats_an_approval};
use super::refusal::Refusal;
use crate::api::{ActionRecord, ApprovalRecord, Verb};
use crate::release::execution::draft::PlanDraft;
use crate::release::execution::next_stages::{startable_stages, superseded_in};
use crate::release::model::wait::{Blocked, name_list};
use crate::release::stage::approval::check::ApprovalState;

/// The name of the stage that a Retry or a Skip is for: one that failed or was cancelled, or else one of the `next`.
/// If the action names a stage that it cannot be for, this returns another, and the action is refused later.
pub fn stage_to_continue(
    plan: &PlanDraft,
    action: &ActionRecord,
    next: &[NextStage],
) -> Result<Option<String>, Refusal> {
    let failed = Vec::from_iter(plan.execution.unresolved_failures().map(|record| record.pipeline.as_str()));
    let next = Vec::from_iter(next.iter().map(|next| next.stage.name.as_str()));
    if let Some(named) = action.stage.as_deref() {
        let is_possible = failed.contains(&named) || next.contains(&named) && !plan.is_chain();
        let first = failed.into_iter().chain(next).next();
        return Ok(if is_possible { Some(named) } else { first }.map(str::to_owned));
    }
    let idle = Vec::from_iter(next.iter().copied().filter(|stage| !plan.execution.has_open_attempt_at(stage)));
    let is_for_workers = !action.clusters.is_empty();
    let possible = [failed, if is_for_workers { Vec::new() } else { idle }, next].into_iter().find(|it| !it.is_empty());
    let possible = possible.unwrap_or_default();
    // A Retry of the whole release repeats every stage that failed.
    let is_ambiguous = possible.len() > 1 && !plan.is_chain() && (action.action == Verb::Skip || is_for_workers);
    Refusal::unless(!is_ambiguous, ambiguous(possible.iter().copied()))?;
    Ok(possible.first().map(|stage| (*stage).to_owned()))
}

/// The one of the `next` stages that an Approve or a Reject is for.
pub fn stage_to_decide<'a>(
    plan: &PlanDraft,
    action: &ActionRecord,
    mut next: Vec<NextStage<'a>>,
) -> Result<Option<NextStage<'a>>, Refusal> {
    let is_the_digest = |record: &ApprovalRecord| Some(&record.digest) == action.digest.as_ref();
    let request = |next: &NextStage| match &next.approval {
        Ok(ApprovalState::Missing(request)) => Some((request.gate.name.clone(), is_the_digest(&request.record))),
        _ => None,
    };
    let gates = BTreeSet::from_iter(next.iter().filter_map(request).map(|(gate, _)| gate));
    let unapproved = next.iter().filter(|next| request(next).is_some()).map(|next| next.stage.name.as_str());
    Refusal::unless(
        action.action != Verb::Reject || action.stage.is_some() || gates.len() <= 1,
        ambiguous(unapproved),
    )?;

    next.sort_by_key(|next| {
        let fits = [
            action.stage.as_ref() == Some(&next.stage.name),
            request(next).is_some_and(|(_, has_the_digest)| has_the_digest),
            repeats_an_approval(plan, action, next.stage),
            matches!(next.approval, Err(Blocked::Undetermined)),
            request(next).is_some(),
        ];
        Reverse(fits)
    });
    Ok(next.into_iter().next())
}

/// Refuses to go on with `stage` or, for `None`, with any stage, if that would take an environment backwards.
pub fn check_not_superseded(plan: &PlanDraft, stage: Option<&str>) -> Result<(), Refusal> {
    let definition = plan.calendar()?.definition;
    let Some((environment, newer)) = superseded_in(&plan.execution, definition) else { return Ok(()) };
    let startable = startable_stages(&plan.execution, definition, &[]);
    Refusal::unless(
        startable.iter().any(|it| stage.is_none_or(|stage| it.name == stage)),
        format!("release {newer} has entered environment {environment}, and an environment never goes backwards"),
    )
}

fn ambiguous<'s>(stages: impl Iterator<Item = &'s str>) -> String {
    format!("it could be for any of the stages {}: name one, with --stage", name_list(stages))
}
