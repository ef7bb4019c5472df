//! The gates that only a user opens: a pause, and the held label of a restored release.

use kube::ResourceExt;

use super::time::reason_suffix;
use crate::api::{Reason, ReleaseEvent, labels};
use crate::release::model::wait::{Because, Gate, wait_if};
use crate::release::store::calendar::Calendar;

pub fn check_not_paused(release: &ReleaseEvent, calendar: Calendar) -> Gate {
    check_release_not_paused(release)?;
    wait_if(calendar.live().is_ok_and(|live| live.paused), || {
        let name = &release.spec.calendar;
        Reason::CalendarPaused.because(format!("calendar {name} is paused: set its spec.paused to false to go on"))
    })
}

pub fn check_release_not_paused(release: &ReleaseEvent) -> Gate {
    wait_if(release.spec.paused, || {
        let name = release.name_any();
        Reason::Paused.because(match release.pause_record() {
            Some(pause) => format!(
                "release {name} is paused by {}{}; `yardmaster release resume` lets it go on",
                pause.by,
                reason_suffix(&pause.reason)
            ),
            None => format!("release {name} is paused: set its spec.paused to false to go on"),
        })
    })
}

/// A restored release waits for a user, because a stage that its status shows as still to come may already have run.
pub fn check_not_held(release: &ReleaseEvent) -> Gate {
    wait_if(release.is_held(), || {
        let (name, label) = (release.name_any(), labels::HELD);
        Reason::Held.because(match release.is_recreated() && !release.execution().has_started() {
            true => format!(
                "release {name} was restored without its status, and may have run already: delete it, or remove the \
                 label {label} to run it from its first stage"
            ),
            false => format!(
                "release {name} was restored from a snapshot, and its next stage may have run since: check, and Skip \
                 it if so; then remove the label {label} to go on"
            ),
        })
    })
}
