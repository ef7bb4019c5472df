//! Keeping `status.unplannedWait`: since when a release has been stuck, and which reasons the sinks have been sent.
//!
//! Because this is in the status, a new leader neither restarts the clock nor notifies twice. It changes only in
//! writes that are made anyway, so a short wait costs no extra request.

use jiff::{SignedDuration, Timestamp};

use super::queue::sinks_for;
use crate::api::{NotificationEvent, Notify, Reason, ReleaseEventStatus, RunRecord, UnplannedWait, Waiting};
use crate::runtime::conditions::whole_seconds;

/// A wait that comes back within this time counts as the same wait. With a longer gap, unrelated short waits would add
/// up to a false alarm.
const MAX_GAP: SignedDuration = SignedDuration::from_mins(1);

/// The gap once the sinks have been notified. It can be longer, since it then only keeps a reason from being sent
/// twice.
const MAX_GAP_ONCE_NOTIFIED: SignedDuration = SignedDuration::from_mins(10);

/// Whether the sinks should be notified if the wait lasts. That includes `Sealing`, which is routine only while it
/// takes a moment.
pub fn is_unplanned(wait: &Waiting) -> bool {
    !wait.is_routine() || Reason::Sealing.is(wait)
}

pub fn current_unplanned_wait(status: &ReleaseEventStatus) -> Option<&Waiting> {
    status.waiting.as_ref().filter(|wait| is_unplanned(wait))
}

pub fn has_sink_for_stalled(notify: &[Notify]) -> bool {
    sinks_for(notify, NotificationEvent::Stalled).next().is_some()
}

/// Brings `status.unplannedWait` up to date with the change from `before`.
pub fn update_unplanned_wait(
    before: Option<&ReleaseEventStatus>,
    status: &mut ReleaseEventStatus,
    notify: &[Notify],
    now: Timestamp,
) {
    let known = status.unplanned_wait.take();
    let wait = current_unplanned_wait(status);
    let continuing = wait
        .filter(|wait| before.and_then(current_unplanned_wait).is_some_and(|earlier| earlier.reason == wait.reason));
    // Progress ends the wait, unless the release is still stuck for the same reason: a rollout's other runs may end
    // while one worker stays down.
    let has_progressed = before.map(progress_marker) != Some(progress_marker(status))
        && !continuing.is_some_and(Waiting::is_or_hides_a_fault);
    let is_over = |known: &UnplannedWait| {
        let max_gap = if known.notified.is_empty() { MAX_GAP } else { MAX_GAP_ONCE_NOTIFIED };
        has_progressed || known.ended.as_ref().is_some_and(|ended| now.duration_since(ended.0) > max_gap)
    };
    status.unplanned_wait = match (wait, known.filter(|known| !is_over(known))) {
        _ if !has_sink_for_stalled(notify) => None,
        (None, known) => known.map(|it| UnplannedWait { ended: it.ended.clone().or(Some(whole_seconds(now))), ..it }),
        (Some(_), None) => {
            // A wait that needs an edit was notified when it began.
            let notified =
                Vec::from_iter(continuing.filter(|wait| wait.needs_an_edit()).map(|wait| wait.reason.clone()));
            Some(UnplannedWait { since: whole_seconds(now), ended: None, notified })
        }
        // After a notification, a new reason starts a new clock.
        (Some(_), Some(known)) if continuing.is_none() && !known.notified.is_empty() => {
            Some(UnplannedWait { since: whole_seconds(now), ended: None, ..known })
        }
        (Some(_), Some(known)) => Some(UnplannedWait { ended: None, ..known }),
    };
}

/// A value that changes with an outcome, an action or an edit, but not when an attempt is only moved or replaced.
fn progress_marker(status: &ReleaseEventStatus) -> (usize, usize, Option<i64>, bool) {
    let has_an_outcome = |record: &&RunRecord| record.counts_as_done() || record.is_failed_or_cancelled();
    let outcomes = status.execution.pipeline_runs.iter().filter(has_an_outcome).count();
    (outcomes, status.execution.decided_action_count(), status.observed_generation, status.phase.is_finished())
}

/// Records the current waiting reason as notified. Returns whether it was new.
pub fn mark_as_notified(status: &mut ReleaseEventStatus) -> bool {
    match (&mut status.unplanned_wait, &status.waiting) {
        (Some(known), Some(wait)) if !known.notified.contains(&wait.reason) => {
            known.notified.push(wait.reason.clone());
            true
        }
        _ => false,
    }
}
