//! Cleaning up runs on workers: removing the hub's finalizer, and deleting pending runs that will never start.
//!
//! A run that has no open attempt keeps its finalizer until this code has seen it end, with all of its tasks. Every
//! rule here rests on a stored fact that cannot be undone, so a stale cache can only delay a cleanup.

use std::cmp::Ordering;
use std::sync::Arc;

use crate::api::end_reasons::LEFT_RUNNING;
use crate::api::{Owner, RunRecord};
use crate::fleet::{Health, RunKey};
use crate::release::effects::request::RunRef;
use crate::release::effects::requester::Requester;
use crate::release::model::wait::Blocked;
use crate::release::model::writes::Precondition;
use crate::release::stage::gates::worker::check_namespace_allowed;
use crate::release::store::view::View;
use crate::tekton::{Run, StopMode};

/// A write that cleans up one run.
#[derive(Debug)]
pub struct Cleanup {
    pub run: Arc<Run>,
    pub action: CleanupAction,
    pub precondition: Option<Precondition>,
    /// True if nothing waits for this cleanup, since it frees neither a slot nor a turn.
    pub may_be_delayed: bool,
}

#[derive(Debug, PartialEq)]
pub enum CleanupAction {
    RemoveFinalizer {
        position: usize,
    },
    /// Delete the run only if it has not changed since it was seen, and so is still pending.
    Delete,
}

/// The cleanup that the run needs now, if any. An error says what keeps the hub from seeing the run end.
pub fn plan(view: &View, key: &RunKey, mut requester: Requester) -> Result<Option<Cleanup>, Blocked> {
    let Some((run, action)) = view.run(key).and_then(|run| Some((run, cleanup_action(run)?))) else { return Ok(None) };
    let owner = view.owner_of(run);
    let claim =
        owner.iter().flat_map(|owner| &owner.execution().pipeline_runs).find(|it| it.claimed_uid() == Some(&run.uid));
    let is_needed = |owner: &Owner| {
        owner.execution().is_from_a_later_version()
            || claim.map_or_else(|| could_claim(owner, run), |claim| !claim.status.has_ended())
    };
    if owner.as_ref().is_some_and(is_needed) || view.worker_health(&key.cluster) != Some(&Health::Ready) {
        return Ok(None);
    }
    let ended_unobserved = |claim: &RunRecord| claim.was_closed_unobserved() || claim.has_reason(LEFT_RUNNING);
    let may_be_running_unobserved = claim.is_none_or(ended_unobserved) && run.may_be_active();
    if may_be_running_unobserved && !run.is_spec_pending {
        check_namespace_allowed(view, key)?;
        if !stop_or_await_run(&mut requester, run, claim)? {
            return Ok(None);
        }
    }
    let owner_is_gone = || {
        Precondition::OwnerIsGone(
            run.identity.owner_kind,
            key.run.sibling(&run.identity.owner),
            Some(run.identity.key.clone()),
        )
    };
    Ok(Some(Cleanup {
        run: run.clone(),
        action,
        precondition: (owner.is_none() && !run.identity.owner.is_empty()).then(owner_is_gone),
        may_be_delayed: run.phase.has_ended() && !may_be_running_unobserved,
    }))
}

/// Watches a started run that has no open attempt, and cancels it if it was given up. Returns whether the hub is done
/// with it.
fn stop_or_await_run(requester: &mut Requester, run: &Arc<Run>, claim: Option<&RunRecord>) -> Result<bool, Blocked> {
    let has_ended = run.phase.has_ended() || run.is_deleting;
    let stop = match claim {
        Some(claim) if claim.forced => StopMode::AtOnce,
        Some(claim) if claim.was_given_up() => StopMode::RunFinally,
        _ => StopMode::None,
    };
    let ended = match stop {
        _ if has_ended => requester.stop_remaining_tasks(RunRef::of(run)).map(Some),
        StopMode::None => requester.end_if_tekton_cannot(run),
        stop => requester.cancel(run, stop),
    };
    // Nothing waits for the tasks of a run that was left running. It is enough that the worker accepted their cancels.
    let is_left_running = claim.is_some_and(|claim| claim.has_reason(LEFT_RUNNING));
    if is_left_running && requester.remaining_tasks(RunRef::of(run)).is_some_and(|tasks| tasks.cancel_error.is_none()) {
        return Ok(true);
    }
    Ok(ended?.is_some())
}

/// What is left to do once no owner needs the run. A pending run is deleted first, so that a late start cannot begin
/// it.
fn cleanup_action(run: &Run) -> Option<CleanupAction> {
    match run.is_spec_pending && !run.is_deleting {
        true => Some(CleanupAction::Delete),
        false => run.finalizer_index.map(|position| CleanupAction::RemoveFinalizer { position }),
    }
}

/// Whether the owner may yet claim this unclaimed run. A finished owner can be reopened, but only into a new round,
/// whose runs have other names.
fn could_claim(owner: &Owner, run: &Run) -> bool {
    let (execution, identity) = (owner.execution(), &run.identity);
    let is_the_attempt = |record: &RunRecord| {
        !record.shared && identity.shares_attempt_numbers_with(record) && record.attempt == identity.attempt
    };
    match execution.round.cmp(&identity.round) {
        Ordering::Less => true,
        Ordering::Equal => {
            (!owner.phase().is_finished() || execution.has_work_left())
                && !execution.pipeline_runs.iter().any(is_the_attempt)
        }
        Ordering::Greater => false,
    }
}
