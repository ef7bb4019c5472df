//! The timeline page: each calendar's open hours, windows, freezes and releases, along one time axis.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use jiff::{SignedDuration, Timestamp, ToSpan, Zoned};
use kube::ResourceExt;
use maud::{Markup, html};
use serde::Deserialize;

use super::board::Board;
use super::components::{paginate, release_class, release_url, url_encode, why_not_loaded};
use super::layout::Page;
use crate::api::{ClampedTime, Environment, ReleaseCalendar, ReleaseEvent, ReleaseFreeze, RunStatus};
use crate::calendar::{Timetable, freeze_selects};
use crate::release::overview::{self, Urgency};
use crate::runtime::conditions;
use crate::runtime::object::{Key, Object};

const CALENDARS_PER_PAGE: usize = 10;
const MAX_RELEASE_ROWS: usize = 10;
/// Enough for a month of a calendar with the most windows that it can have.
const MAX_WINDOW_EDGES: usize = 1500;

/// The zoom levels: the hours shown, the name of the button, and the hours between two ticks.
const SCALES: [(i64, &str, i64); 4] = [(4, "Hours", 1), (24, "Day", 3), (168, "Week", 24), (672, "Month", 96)];

const LEGEND: [(&str, &str); 6] = [
    ("open", "Open"),
    ("frozen", "Frozen"),
    ("good", "Ran"),
    ("bad", "Failed"),
    ("busy", "Running"),
    ("wait", "Waiting"),
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct TimelineQuery {
    hours: i64,
    /// How far the axis is moved from the present, in halves of its length.
    shift: i8,
    page: usize,
}

struct Axis(Range<Timestamp>);

impl Axis {
    fn percent(&self, time: Timestamp) -> f64 {
        let (start, end) = (self.0.start, self.0.end);
        100.0 * time.clamp(start, end).duration_since(start).as_secs_f64() / end.duration_since(start).as_secs_f64()
    }

    fn x(&self, time: Timestamp) -> String {
        format!("{:.3}%", self.percent(time))
    }

    fn overlaps(&self, period: &Range<Timestamp>) -> bool {
        period.start < self.0.end && self.0.start <= period.end
    }

    /// A bar for `period`. A short one is widened so that it can be seen, and to the left, so that it does not seem to
    /// be still running.
    fn band(&self, class: &str, period: &Range<Timestamp>, title: &str) -> Markup {
        let end = self.percent(period.end);
        let start = self.percent(period.start).min(end - 0.6);
        let (x, width) = (format!("{start:.3}%"), format!("{:.3}%", end - start));
        html! {
            @if self.overlaps(period) { rect class=(class) x=(x) width=(width) height="100%" { title { (title) } } }
        }
    }
}

pub fn page(board: &Board, query: &TimelineQuery, now: &Zoned) -> Page {
    let (hours, _, step) = SCALES.into_iter().find(|scale| scale.0 == query.hours).unwrap_or(SCALES[2]);
    // Unshifted, the axis shows a third of its length before the present, and two thirds after.
    let at = |sixths: i64| {
        now.timestamp().checked_add(SignedDuration::from_mins(hours * 10 * sixths)).unwrap_or(now.timestamp())
    };
    let axis = Axis(at(3 * i64::from(query.shift) - 2)..at(3 * i64::from(query.shift) + 4));
    let link = |hours: i64, shift: i8| format!("/timeline?hours={hours}&shift={shift}");
    let calendars: Vec<_> = board.all_calendars().collect();
    let (shown, pager) =
        paginate(&calendars, CALENDARS_PER_PAGE, query.page, &format!("{}&page=", link(hours, query.shift)));
    let mut releases = BTreeMap::<Key, Vec<&ReleaseEvent>>::new();
    for release in board.releases.objects().filter(|release| axis.overlaps(&lifetime(release, now.timestamp()))) {
        if let Some(calendar) = board.calendar_of(release) {
            releases.entry(calendar.key()).or_default().push(release);
        }
    }
    let ticks = axis_ticks(&axis, step, now);
    let body = html! {
        div.bar {
            h1 { "Timeline" }
            ul.legend aria-label="Legend" {
                @for (class, name) in LEGEND {
                    li { svg aria-hidden="true" { rect class=(class) width="100%" height="100%" {} } (name) }
                }
            }
            nav.pager aria-label="Period" {
                a.button href=(link(hours, query.shift.saturating_sub(1))) { "Earlier" }
                @for (scale, name, _) in SCALES {
                    a.button href=(link(scale, 0)) aria-current=[(scale == hours).then_some("true")] { (name) }
                }
                a.button href=(link(hours, query.shift.saturating_add(1))) { "Later" }
            }
        }
        @if shown.is_empty() {
            p.card.empty {
                (why_not_loaded(board, "releasecalendars", board.calendars.is_synced())
                    .unwrap_or("There are no calendars yet."))
            }
        }
        @for calendar in shown {
            (chart(board, calendar, releases.remove(&calendar.key()).unwrap_or_default(), (&axis, &ticks), now))
        }
        (pager)
    };
    Page { title: "Timeline".to_owned(), tab: "/timeline", body }
}

fn axis_ticks(axis: &Axis, step: i64, now: &Zoned) -> Vec<(Timestamp, String)> {
    let midnight = axis.0.start.to_zoned(now.time_zone().clone()).start_of_day().ok();
    let step = if step < 24 { step.hours() } else { (step / 24).days() };
    let times = std::iter::successors(midnight, |time| time.checked_add(step).ok())
        .take_while(|time| time.timestamp() < axis.0.end);
    let label = |time: Zoned| {
        (time.timestamp(), time.strftime(if time.hour() == 0 { "%a %-d %b" } else { "%H:%M" }).to_string())
    };
    times.filter(|time| time.timestamp() > axis.0.start).map(label).collect()
}

fn chart(
    board: &Board,
    calendar: &ReleaseCalendar,
    mut releases: Vec<&ReleaseEvent>,
    (axis, ticks): (&Axis, &[(Timestamp, String)]),
    now: &Zoned,
) -> Markup {
    releases.sort_by_key(|release| (Urgency::of(release), Reverse(release.created())));
    let condition = |kind| conditions::find(&calendar.status.as_ref()?.conditions, kind);
    let state = condition("Ready").filter(|ready| ready.status == "False").or(condition("Open"));
    let (key, rows, freezes) =
        (calendar.key(), releases.len().min(MAX_RELEASE_ROWS), freeze_periods(board, calendar, &releases));
    let open = Timetable::new(&calendar.spec)
        .map(|timetable| open_periods(&timetable.closed_during(holidays(calendar, None)), axis))
        .unwrap_or_default();
    html! {
        section.card.chart aria-label=(key) {
            div.title {
                h2 { (key) }
                span.faint { @if calendar.spec.paused { "paused; " } (state.map_or("", |state| &state.message)) }
            }
            svg.axis aria-hidden="true" {
                @for (time, label) in ticks.iter().filter(|(time, _)| axis.percent(*time) < 93.0) {
                    text x=(axis.x(*time)) dx="4" y="16" { (label) }
                }
            }
            div.lanes {
                svg.backdrop aria-hidden="true" {
                    @for period in &open { (axis.band("open", period, "Open")) }
                    @for (period, reason) in &freezes { (axis.band("frozen", period, reason)) }
                    @for (time, _) in ticks { line.mark x1=(axis.x(*time)) x2=(axis.x(*time)) y2="100%" {} }
                    @if axis.0.contains(&now.timestamp()) {
                        line.now x1=(axis.x(now.timestamp())) x2=(axis.x(now.timestamp())) y2="100%" {}
                    }
                }
                @for environment in &calendar.spec.environments { (window_row(calendar, environment, axis)) }
                @for release in releases.iter().take(MAX_RELEASE_ROWS) {
                    (release_row(release, &key, axis, now.timestamp()))
                }
                @if rows == 0 { div.lane { span.faint { "No releases in this period" } } }
                @if releases.len() > rows {
                    div.lane { a href={"/?q=" (url_encode(&key.to_string()))} { (releases.len() - rows) " more" } }
                }
            }
            @for (_, reason) in freezes.iter().filter(|(period, _)| axis.overlaps(period)) {
                p.faint.footnote { (reason) }
            }
        }
    }
}

/// When releases may enter the environment. Nothing if it has no window.
fn window_row(calendar: &ReleaseCalendar, environment: &Environment, axis: &Axis) -> Markup {
    let zone = calendar.spec.time_zone.as_ref();
    html! {
        @if let Some(Ok(timetable)) = environment.window.as_ref().map(|window| Timetable::for_window(zone, window)) {
            @let rules = timetable.describe();
            @let timetable = timetable.closed_during(holidays(calendar, Some(&environment.name)));
            div.lane {
                span.faint title=(rules) { (environment.name) " window" }
                svg role="img" aria-label=(rules) {
                    @for period in open_periods(&timetable, axis) { (axis.band("window", &period, &rules)) }
                }
            }
        }
    }
}

fn release_row(release: &ReleaseEvent, calendar: &Key, axis: &Axis, now: Timestamp) -> Markup {
    let name = release.key().reference_from(&calendar.namespace);
    html! {
        div.lane id=[release.uid()] {
            a href=(release_url(release)) { span class={"dot " (release_class(release))} {} (name) }
            svg role="img" aria-label=(overview::summary(release)) {
                @if !release.is_settled() || release.execution().pipeline_runs.is_empty() {
                    (axis.band("wait", &lifetime(release, now), overview::summary(release)))
                }
                @for record in &release.execution().pipeline_runs {
                    @if let Some(start) = &record.start_time {
                        @let class = match record.status {
                            RunStatus::Completed if !record.is_rollback() => "good",
                            RunStatus::Running => "busy",
                            _ => "bad",
                        };
                        @let (what, outcome) = (overview::attempt_title(record), overview::attempt_status(record));
                        @let on = if record.cluster.is_empty() { "" } else { " on " };
                        @let title = format!("{what}{on}{}: {outcome}", record.cluster);
                        @let end = record.completion_time.as_ref().map_or(now, |time| time.0);
                        (axis.band(class, &(start.0..end), &title))
                    }
                }
            }
        }
    }
}

/// From the release's creation to its end or, if it has not ended, to the end of its current wait.
fn lifetime(release: &ReleaseEvent, now: Timestamp) -> Range<Timestamp> {
    let until = release.waiting().and_then(|waiting| waiting.until.as_ref()).map_or(now, |until| until.0.max(now));
    let last_run =
        release.execution().pipeline_runs.iter().filter_map(|record| Some(record.completion_time.as_ref()?.0)).max();
    release.created().unwrap_or(now)
        ..overview::finished_at(release).map_or(until, |end| last_run.map_or(end, |run| run.max(end)))
}

/// The holidays of the calendar or of an environment's window. The hub lists them, so the board need not read the
/// files.
fn holidays(calendar: &ReleaseCalendar, environment: Option<&String>) -> impl Iterator<Item = Range<Timestamp>> {
    let listed = calendar.status.iter().flat_map(|status| &status.holidays);
    listed
        .filter(move |holiday| holiday.environment.as_ref() == environment)
        .map(|holiday| holiday.from.0..holiday.to.0)
}

fn open_periods(timetable: &Timetable, Axis(range): &Axis) -> Vec<Range<Timestamp>> {
    let edges = std::iter::successors(Some(range.start), |time| timetable.next_change(*time));
    let starts = edges
        .take_while(|time| *time < range.end)
        .take(MAX_WINDOW_EDGES)
        .filter(|time| timetable.closed_reason(*time).is_none());
    starts.map(|start| start..timetable.next_change(start).unwrap_or(range.end)).collect()
}

/// A `ReleaseFreeze` selects releases by their namespace, which for a shared calendar is not the calendar's.
fn freeze_periods(
    board: &Board,
    calendar: &ReleaseCalendar,
    releases: &[&ReleaseEvent],
) -> Vec<(Range<Timestamp>, String)> {
    let namespaces: BTreeSet<_> = releases.iter().filter_map(|it| it.namespace()).chain(calendar.namespace()).collect();
    let applies = |freeze: &ReleaseFreeze| {
        let mut labels = namespaces.iter().map(|name| Some(board.namespaces.get(&Key::cluster_scoped(name))?.labels()));
        labels.any(|labels| freeze_selects(freeze.spec.namespace_selector.as_ref(), labels))
    };
    let own = calendar.spec.freezes.iter().map(|freeze| {
        let reason = freeze.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        (freeze.from.0..freeze.to.0, format!("The calendar is frozen until {}{reason}", freeze.to.0))
    });
    let fleet_wide = board.freezes.objects().filter(|freeze| applies(freeze)).map(|freeze| {
        let from =
            freeze.spec.from.map(|from| from.0).or(freeze.creation_timestamp().map(|time| time.0)).unwrap_or_default();
        (from..freeze.spec.to.map_or(ClampedTime::NEVER, |to| to.0), freeze.summary())
    });
    own.chain(fleet_wide).collect()
}
