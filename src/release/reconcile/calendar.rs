//! The status of a `ReleaseCalendar`: whether it is valid and open, so that mistakes show before a release needs it.

use jiff::{SignedDuration, Timestamp};

use crate::api::{BackupBucket, HolidayStatus, Reason, ReleaseCalendar, ReleaseCalendarStatus};
use crate::calendar::Timetable;
use crate::release::model::definition::usable_templates;
use crate::release::model::wait::{Blocked, Gate, name_list};
use crate::release::stage::gates::providers::check_providers_known;
use crate::release::stage::gates::time::{check_calendar_open, check_window_open, local_time};
use crate::release::store::calendar::Calendar;
use crate::release::store::view::View;
use crate::runtime::conditions::{ConditionStatus, Conditions, READY, STALLED, whole_seconds};
use crate::runtime::object::{Key, Object};

const OPEN: &str = "Open";
const ARCHIVING: &str = "Archiving";
const NOTIFYING: &str = "Notifying";

const MAX_LISTED_HOLIDAYS: usize = 16;
/// A holiday stays in the status for this long after its end, since the board's timeline shows the past too.
const LISTED_AFTER_END: SignedDuration = SignedDuration::from_hours(7 * 24);
/// A holiday that began before this is not listed, so that the search is short.
const LISTED_AFTER_START: SignedDuration = SignedDuration::from_hours(92 * 24);

/// The status that the calendar should have, and when the passing of time next changes that.
pub fn plan(
    view: &View,
    (object, calendar): (&ReleaseCalendar, Calendar),
    now: Timestamp,
) -> (ReleaseCalendarStatus, Option<Timestamp>) {
    let generation = object.metadata.generation;
    let mut status = object.status.clone().unwrap_or_default();
    let mut conditions = Conditions { list: &mut status.conditions, generation, now };

    // Each namespace that uses a shared calendar may have other providers.
    let checks = calendar.spec.pipelines.iter().flat_map(|stage| &stage.verify).filter(|_| !object.is_shared());
    let validity =
        check_valid(calendar, now).and_then(|()| check_providers_known(view, &object.key().namespace, checks));
    match validity.as_ref().map_err(|blocked| blocked.waiting()) {
        Err(None) => return (status, None),
        Err(Some(problem)) => {
            conditions.set(READY, ConditionStatus::False, &problem.reason, &problem.message);
            conditions.set_while(problem.needs_an_edit(), STALLED, &problem.reason, &problem.message);
        }
        Ok(()) => {
            let names: Vec<_> = calendar.spec.pipelines.iter().map(|stage| stage.name.as_str()).collect();
            conditions.set(READY, ConditionStatus::True, "Valid", &format!("stages: {}", names.join(", ")));
            conditions.remove(STALLED);
        }
    }

    set_archiving_condition(view, object, &mut conditions);
    set_notifying_condition(view, object, &mut conditions);

    match usable_templates(object, view.templates_of(object)) {
        Err(Blocked::Undetermined) => {}
        known => status.template_version = known.ok().and_then(|(_, templates)| templates.version.clone()),
    }

    let timetable = calendar.timetable();
    let next_change = timetable.as_ref().ok().and_then(|timetable| timetable.next_change(now));
    // The status says why the calendar is closed, and lists the holidays. Both can change before it opens.
    let next_reason_change =
        all_timetables(calendar).filter_map(|(_, timetable)| timetable.next_reason_change(now)).min();
    match timetable.and_then(|timetable| check_calendar_open(timetable, now).map(|()| timetable)) {
        Ok(timetable) => {
            let until = next_change.map(|time| format!(" until {}", local_time(timetable, time))).unwrap_or_default();
            conditions.set(OPEN, ConditionStatus::True, OPEN, &format!("the calendar is open{until}"));
        }
        Err(blocked) => blocked
            .waiting()
            .into_iter()
            .for_each(|closed| conditions.set(OPEN, ConditionStatus::False, &closed.reason, &closed.message)),
    }
    (
        ReleaseCalendarStatus {
            observed_generation: generation,
            revision: calendar.check_usable().ok().map(|()| calendar.definition.name.clone()),
            next_change: next_change.map(whole_seconds),
            holidays: listed_holidays(calendar, now),
            console_url: view.console_url().map(str::to_owned),
            ..status
        },
        next_change.into_iter().chain(next_reason_change).min(),
    )
}

/// Sets `Archiving`. A failing bucket blocks no release, so it does not affect `Ready`.
fn set_archiving_condition(view: &View, calendar: &ReleaseCalendar, conditions: &mut Conditions) {
    let Some(name) = calendar.spec.history.as_ref().and_then(|history| history.bucket.as_ref()) else {
        return conditions.remove(ARCHIVING);
    };
    let (buckets, namespace) = (view.buckets(), calendar.key().namespace.clone());
    match buckets
        .get(&Key::cluster_scoped(name))
        .filter(|bucket| bucket.is_open_to(&namespace))
        .map_or_else(|| Some(BackupBucket::not_open_message(name, &namespace)), |bucket| bucket.why_unusable())
    {
        _ if !buckets.is_synced() => {}
        Some(why) => conditions.set(
            ARCHIVING,
            ConditionStatus::False,
            "BucketNotReady",
            &format!("finished releases stay, as {why}"),
        ),
        None => conditions.set(
            ARCHIVING,
            ConditionStatus::True,
            ARCHIVING,
            &format!("finished releases go to BackupBucket {name}"),
        ),
    }
}

fn set_notifying_condition(view: &View, calendar: &ReleaseCalendar, conditions: &mut Conditions) {
    let (namespace, sinks) = (calendar.key().namespace.clone(), calendar.spec.notify.iter().map(|it| it.sink.as_str()));
    match sinks.clone().try_for_each(|sink| view.check_sink(sink, &namespace)) {
        _ if calendar.spec.notify.is_empty() => conditions.remove(NOTIFYING),
        Ok(()) => {
            conditions.set(NOTIFYING, ConditionStatus::True, NOTIFYING, &format!("its sinks: {}", name_list(sinks)))
        }
        Err(why) => conditions.set(NOTIFYING, ConditionStatus::False, "SinkNotFound", &why),
    }
}

/// A calendar is valid if releases can use it, and it and each of its windows is open now or will be.
fn check_valid(calendar: Calendar, now: Timestamp) -> Gate {
    calendar.check_usable()?;
    let windows =
        calendar.timetables()?.windows.keys().map(|environment| check_window_open(calendar, environment, now));
    let mut gates = [check_calendar_open(calendar.timetable()?, now)].into_iter().chain(windows);
    let stays_closed = |closed: &Blocked| closed.is_any_of(&[Reason::NeverOpens, Reason::HolidaysUnreadable]);
    gates.find(|gate| gate.as_ref().is_err_and(stays_closed)).unwrap_or(Ok(()))
}

/// The calendar's timetable, and then each window's with its environment.
fn all_timetables<'a>(calendar: Calendar<'a>) -> impl Iterator<Item = (Option<&'a String>, &'a Timetable)> {
    calendar.timetables().into_iter().flat_map(|all| {
        [(None, &all.calendar)].into_iter().chain(all.windows.iter().map(|(name, window)| (Some(name), window)))
    })
}

/// The status lists them for those who may not read the files, such as the board's users.
fn listed_holidays(calendar: Calendar, now: Timestamp) -> Vec<HolidayStatus> {
    let ago = |duration: SignedDuration| now.checked_sub(duration).unwrap_or(now);
    let mut listed = Vec::new();
    for (environment, timetable) in all_timetables(calendar) {
        let recent =
            timetable.holidays_after(ago(LISTED_AFTER_START)).filter(|(period, _)| period.end > ago(LISTED_AFTER_END));
        listed.extend(recent.take(MAX_LISTED_HOLIDAYS).map(|(period, name)| HolidayStatus {
            name: name.to_owned(),
            from: whole_seconds(period.start),
            to: whole_seconds(period.end),
            environment: environment.cloned(),
        }));
    }
    listed
}
