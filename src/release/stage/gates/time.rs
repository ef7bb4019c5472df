//! The gates of time: the calendar's open hours, an environment's window, and the batch window.

use jiff::Timestamp;

use crate::api::{Reason, ReleaseEvent};
use crate::calendar::{ClosedReason, Timetable};
use crate::release::model::time::time_after;
use crate::release::model::wait::{Because, Blocked, Gate, wait_if};
use crate::release::store::calendar::Calendar;

pub fn check_calendar_open(timetable: &Timetable, now: Timestamp) -> Gate {
    check_open(timetable, "the calendar", Reason::CalendarClosed, now)
}

/// Closed while the environment's window is.
pub fn check_window_open(calendar: Calendar, environment: &str, now: Timestamp) -> Gate {
    window_of(calendar, environment)?.map_or(Ok(()), |window| {
        check_open(window.timetable(), &format!("the window of environment {environment}"), Reason::WindowClosed, now)
    })
}

/// An environment's window. The current calendar has it or, if that lacks the environment, the sealed one.
pub enum EnvironmentWindow<'a> {
    Current(&'a Timetable),
    Sealed(Box<Timetable>),
}

impl EnvironmentWindow<'_> {
    pub fn timetable(&self) -> &Timetable {
        match self {
            Self::Current(timetable) => timetable,
            Self::Sealed(timetable) => timetable,
        }
    }
}

/// `None` if the environment has no window.
pub fn window_of<'a>(calendar: Calendar<'a>, environment: &str) -> Result<Option<EnvironmentWindow<'a>>, Blocked> {
    if calendar.live()?.environment(environment).is_some() {
        return Ok(calendar.timetables()?.windows.get(environment).map(EnvironmentWindow::Current));
    }
    let Some(window) = calendar.spec.environment(environment).and_then(|it| it.window.as_ref()) else {
        return Ok(None);
    };
    let unknown = "the calendar no longer has the environment, so its holidays are unknown: put it back, or amend the \
                   release with --latest-calendar";
    let sealed = Timetable::for_window(calendar.spec.time_zone.as_ref(), window)
        .map_err(|why| Reason::InvalidCalendar.because(why))?;
    let holidays = if window.holidays.is_empty() { Ok(Vec::new()) } else { Err(unknown.to_owned()) };
    Ok(Some(EnvironmentWindow::Sealed(Box::new(sealed.with_holidays(holidays)))))
}

fn check_open(timetable: &Timetable, subject: &str, closed: Reason, now: Timestamp) -> Gate {
    let why = match timetable.closed_reason(now) {
        None => return Ok(()),
        Some(ClosedReason::HolidaysUnreadable(why)) => {
            return Err(Reason::HolidaysUnreadable.because(format!("{subject} is closed, as {why}")));
        }
        Some(ClosedReason::Frozen(freeze)) => format!("frozen{}", reason_suffix(&freeze.reason)),
        Some(ClosedReason::SkipDay(date)) => format!("{date} is a skip day"),
        Some(ClosedReason::Holiday(name)) => format!("holiday: {name}"),
        Some(ClosedReason::OutOfHours) => "outside its weekdays and hours".to_owned(),
    };
    Err(match timetable.next_change(now) {
        Some(opening) => closed
            .because(format!("{subject} is closed until {} ({why})", local_time(timetable, opening)))
            .until(opening),
        None => Reason::NeverOpens.because(format!("{subject} never opens, as {}", timetable.why_it_never_opens())),
    })
}

/// Waits for the calendar's `batchWindow`, so that the hub sees all releases of one `kubectl apply` before it decides.
pub fn check_batch_window_over(release: &ReleaseEvent, timetable: &Timetable, now: Timestamp) -> Gate {
    let end = time_after(release.created().unwrap_or_default(), timetable.batch_window);
    wait_if(now < end, || Reason::BatchWindow.because("waiting for the other releases of this batch").until(end))
}

/// Formats a time in the calendar's zone, for a message.
pub fn local_time(timetable: &Timetable, time: Timestamp) -> String {
    timetable.local(time).strftime("%a %Y-%m-%d %H:%M:%S %Z").to_string()
}

pub fn reason_suffix(reason: &Option<String>) -> String {
    reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default()
}
