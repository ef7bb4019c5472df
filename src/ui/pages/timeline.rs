//! The timeline page: each calendar's open hours, windows, freezes and releases, along one time axis.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use axum::response::Response;
use jiff::{SignedDuration, Timestamp, ToSpan, Zoned};
use kube::ResourceExt;
use maud::{Markup, html};

use super::calendar_state::{calendar_state, freezes_of, holidays};
use crate::api::{Environment, ReleaseCalendar, ReleaseEvent};
use crate::calendar::Timetable;
use crate::release::Tone;
use crate::release::overview::{self, Urgency};
use crate::runtime::object::{Key, Object};
use crate::ui::access::Visible;
use crate::ui::components::{
    empty_list, older_releases_note, paginate, release_class, release_summary, release_title, tone_class,
};
use crate::ui::fields::Fields;
use crate::ui::layout::Page;
use crate::ui::links::{HOME, release_url, with_query};
use crate::ui::problem::Problem;
use crate::ui::retired::WHOLE_FOR;
use crate::ui::visit::{View, Visit};

const CALENDARS_PER_PAGE: usize = 10;
const MAX_RELEASE_ROWS: usize = 10;
/// Enough for a month of a calendar with the most windows that it can have.
const MAX_WINDOW_EDGES: usize = 1500;

/// The zoom levels: the hours shown, the name of the button, and the hours between two ticks.
const SCALES: [(i64, &str, i64); 4] = [(4, "Hours", 1), (24, "Day", 3), (168, "Week", 24), (672, "Month", 96)];

const LEGEND: [(&str, &str); 8] = [
    ("open", "Open"),
    ("frozen", "Frozen"),
    ("good", "Ran"),
    ("bad", "Failed"),
    ("idle", "Cancelled"),
    ("attention", "Rollback"),
    ("busy", "Running"),
    ("wait", "Waiting"),
];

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

pub async fn show(visit: Visit) -> Result<Response, Problem> {
    let view = visit.view().await?;
    Ok(page(&view, &visit.query).respond(&view))
}

fn page(View { visible, now, .. }: &View, query: &Fields) -> Page {
    // How far the axis is moved from the present, in halves of its length.
    let shift: i8 = query.number("shift");
    let (hours, _, step) =
        SCALES.into_iter().find(|scale| scale.0 == query.number::<i64>("hours")).unwrap_or(SCALES[2]);
    // Unshifted, the axis shows a third of its length before the present, and two thirds after.
    let at = |sixths: i64| {
        now.timestamp().checked_add(SignedDuration::from_mins(hours * 10 * sixths)).unwrap_or(now.timestamp())
    };
    let axis = Axis(at(3 * i64::from(shift) - 2)..at(3 * i64::from(shift) + 4));
    let link = |hours: i64, shift: i8| format!("timeline?hours={hours}&shift={shift}");
    let calendars: Vec<_> = visible.calendars.values().collect();
    let (shown, pager) = paginate(&calendars, CALENDARS_PER_PAGE, query.number("page"), &link(hours, shift));
    let mut releases = BTreeMap::<Key, Vec<&ReleaseEvent>>::new();
    for release in visible.releases.iter().filter(|release| axis.overlaps(&lifetime(release, now.timestamp()))) {
        if let Some(calendar) = visible.calendar_of(release) {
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
                a.button href=(link(hours, shift.saturating_sub(1))) { "Earlier" }
                @for (scale, name, _) in SCALES {
                    a.button href=(link(scale, 0)) aria-current=[(scale == hours).then_some("true")] { (name) }
                }
                a.button href=(link(hours, shift.saturating_add(1))) { "Later" }
            }
        }
        @if shown.is_empty() { (empty_list(visible, "There are no calendars yet that you may see.")) }
        @for calendar in shown {
            (chart(visible, calendar, releases.remove(&calendar.key()).unwrap_or_default(), (&axis, &ticks), now))
        }
        @if !visible.older.is_empty() && now.timestamp().duration_since(axis.0.start) > WHOLE_FOR { (older_releases_note()) }
        (pager)
    };
    Page::new("Timeline", "timeline", body)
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
    visible: &Visible,
    calendar: &ReleaseCalendar,
    mut releases: Vec<&ReleaseEvent>,
    (axis, ticks): (&Axis, &[(Timestamp, String)]),
    now: &Zoned,
) -> Markup {
    releases.sort_by_key(|release| (Urgency::of(release), Reverse(release.created())));
    let (key, rows, freezes) =
        (calendar.key(), releases.len().min(MAX_RELEASE_ROWS), freezes_of(visible, calendar, &releases, now));
    let open = Timetable::new(&calendar.spec)
        .map(|timetable| open_periods(&timetable.closed_during(holidays(calendar, None)), axis))
        .unwrap_or_default();
    html! {
        section.card.chart aria-label=(key) {
            div.title {
                h2 { (key) }
                span.faint.state { (calendar_state(calendar, &freezes, now)) }
            }
            svg.axis aria-hidden="true" {
                @for (index, (time, label)) in ticks.iter().enumerate().filter(|(_, it)| axis.percent(it.0) < 88.0) {
                    text.minor[index % 2 == 1 || axis.percent(*time) > 78.0] x=(axis.x(*time)) dx="4" y="16" { (label) }
                }
            }
            div.lanes {
                svg.backdrop aria-hidden="true" {
                    @for period in &open { (axis.band("open", period, "Open")) }
                    @for freeze in &freezes { (axis.band("frozen", &freeze.period, &freeze.text)) }
                    @for (time, _) in ticks { line.mark x1=(axis.x(*time)) x2=(axis.x(*time)) y2="100%" {} }
                    @if axis.0.contains(&now.timestamp()) {
                        line.now x1=(axis.x(now.timestamp())) x2=(axis.x(now.timestamp())) y2="100%" {}
                    }
                }
                @for environment in &calendar.spec.environments { (window_row(calendar, environment, axis)) }
                @for release in releases.iter().take(MAX_RELEASE_ROWS) {
                    (release_row(release, axis, now))
                }
                @if rows == 0 { div.lane { span.faint { "No releases in this period" } } }
                @if releases.len() > rows {
                    div.lane { a href=(with_query(HOME, [("q", &*key.to_string())])) { (releases.len() - rows) " more" } }
                }
            }
            @for freeze in freezes.iter().filter(|freeze| axis.overlaps(&freeze.period)) {
                p.faint.footnote { (freeze.text) }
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

fn release_row(release: &ReleaseEvent, axis: &Axis, now: &Zoned) -> Markup {
    let (summary, now) = (release_summary(release, now), now.timestamp());
    html! {
        div.lane id=[release.uid()] {
            a.row-link href=(release_url(release)) title=(release.key()) {
                span class={"dot " (release_class(release))} {} (release_title(release))
            }
            svg role="img" aria-label=(summary) {
                @if !release.is_settled() || release.execution().pipeline_runs.is_empty() {
                    (axis.band("wait", &lifetime(release, now), &summary))
                }
                @for record in &release.execution().pipeline_runs {
                    @if let Some(start) = &record.start_time {
                        @let class = match Tone::of_run(record) {
                            Tone::Good if record.is_rollback() => "attention",
                            tone => tone_class(tone),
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

/// From the release's creation to its end or, if it has not ended, to when it goes on.
fn lifetime(release: &ReleaseEvent, now: Timestamp) -> Range<Timestamp> {
    let until = overview::goes_on_at(release).map_or(now, |time| time.max(now));
    let last_run =
        release.execution().pipeline_runs.iter().filter_map(|record| Some(record.completion_time.as_ref()?.0)).max();
    release.created().unwrap_or(now)
        ..release.finished_at().map_or(until, |end| last_run.map_or(end, |run| run.max(end)))
}

fn open_periods(timetable: &Timetable, Axis(range): &Axis) -> Vec<Range<Timestamp>> {
    let edges = std::iter::successors(Some(range.start), |time| timetable.next_change(*time));
    let starts = edges
        .take_while(|time| *time < range.end)
        .take(MAX_WINDOW_EDGES)
        .filter(|time| timetable.closed_reason(*time).is_none());
    starts.map(|start| start..timetable.next_change(start).unwrap_or(range.end)).collect()
}
