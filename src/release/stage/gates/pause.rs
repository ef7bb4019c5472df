//! The gates that only a user opens: a pause, and the held label of a restored release.

use kube::ResourceExt;

use crate::api::{Reason, ReleaseEvent, labels};
use crate::release::model::wait::{Because, Gate, wait_if};
use crate::release::store::view::Calendar;

pub fn check_not_paused(release: &ReleaseEvent, calendar: Calendar) -> Gate {
    let (release_name, calendar_name) = (release.name_any(), &release.spec.calendar);
    wait_if(release.spec.paused, || {
        Reason::Paused.because(format!("release {release_name} is paused: set its spec.paused to false to go on"))
    })?;
    wait_if(calendar.live().is_ok_and(|live| live.paused), || {
        Reason::CalendarPaused
            .because(format!("calendar {calendar_name} is paused: set its spec.paused to false to go on"))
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
