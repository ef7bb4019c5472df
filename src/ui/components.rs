//! Small pieces of markup, links and CSS classes that several pages use.

use jiff::{Timestamp, Zoned};
use kube::ResourceExt;
use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::board::Board;
use crate::api::{ReleaseEvent, StageState};
use crate::release::Tone;
use crate::release::overview::{self, Block, StageView, Steps, format_elapsed, is_stuck};

/// What to show in place of an empty list, if `resource` has not been listed yet.
pub fn why_not_loaded(board: &Board, resource: &str, is_synced: bool) -> Option<&'static str> {
    match board.watch_errors.get(resource).and_then(|error| error.code()) {
        _ if is_synced => None,
        Some(403) => Some("Your account may not list these."),
        _ => Some("Loading…"),
    }
}

pub fn table_heading(titles: &[&str]) -> Markup {
    html! { thead { tr { @for title in titles { th scope="col" { (title) } } } } }
}

pub fn url_encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

pub fn release_url(release: &ReleaseEvent) -> String {
    format!("/releases/{}/{}", release.namespace().unwrap_or_default(), release.name_any())
}

pub fn tone_class(tone: Tone) -> &'static str {
    match tone {
        Tone::Plain => "idle",
        Tone::Good => "good",
        Tone::Busy => "busy",
        Tone::Attention => "attention",
        Tone::Bad => "bad",
    }
}

pub fn release_class(release: &ReleaseEvent) -> &'static str {
    tone_class(Tone::of_release(release))
}

pub fn state_pill(release: &ReleaseEvent) -> Markup {
    html! { span class={"pill " (release_class(release))} { (sentence_case(&overview::state_name(release))) } }
}

/// A stage's CSS class, and a symbol that says the same without colour.
pub fn stage_class_and_symbol(stage: &StageView, release: &ReleaseEvent) -> (&'static str, &'static str) {
    match stage.state {
        StageState::Completed => ("good", "✓"),
        StageState::Running => ("busy", "▶"),
        StageState::Waiting if stage.waiting.is_some_and(is_stuck) => ("bad", "!"),
        StageState::Waiting => (tone_class(Tone::of_waiting_stage(stage, release)), "…"),
        StageState::Failed => ("bad", "✕"),
        StageState::RolledBack => ("bad", "↺"),
        StageState::Cancelled => ("idle", "✕"),
        StageState::Skipped => ("idle", "»"),
        StageState::NotStarted => ("ahead", "○"),
    }
}

/// Draws steps that follow one another. `stage` draws a stage as an `li`, and `heading` an environment's heading.
pub fn stage_graph(steps: &Steps, stage: &dyn Fn(&StageView) -> Markup, heading: &dyn Fn(&str) -> Markup) -> Markup {
    html! {
        ol.graph { @for step in steps { li { ul { @for block in step {
            @match block {
                Block::Stage(view) => { (stage(view)) }
                Block::Environment(name, inner) => {
                    li.environment { (heading(name)) (stage_graph(inner, stage, heading)) }
                }
            }
        } } } } }
    }
}

/// `RolledBack` becomes `Rolled back`.
pub fn sentence_case(name: &str) -> String {
    let spaced = |(index, letter): (usize, char)| match letter.is_ascii_uppercase() && index > 0 {
        true => format!(" {}", letter.to_ascii_lowercase()),
        false => letter.to_string(),
    };
    name.char_indices().map(spaced).collect()
}

/// Such as `5m ago` or `in 2h`, with the local time as a tooltip.
pub fn relative_time(time: Timestamp, now: &Zoned) -> Markup {
    let (local, now) = (time.to_zoned(now.time_zone().clone()), now.timestamp());
    html! {
        time datetime=(time) title=(local.strftime("%a %Y-%m-%d %H:%M:%S %Z")) {
            @if time <= now { (format_elapsed(time, now)) " ago" } @else { "in " (format_elapsed(now, time)) }
        }
    }
}

/// The items on `page`, which counts from 0, and links to the pages before and after. `link` must end in `page=`.
pub fn paginate<'a, T>(items: &'a [T], size: usize, page: usize, link: &str) -> (&'a [T], Markup) {
    let last = items.len().saturating_sub(1) / size;
    let (page, shown) = (page.min(last), items.chunks(size).nth(page.min(last)).unwrap_or_default());
    let pager = html! {
        @if last > 0 {
            nav.pager aria-label="More" {
                @if page > 0 { a.button href={(link) (page - 1)} rel="prev" { "Previous" } }
                span.faint { (page * size + 1) "–" (page * size + shown.len()) " of " (items.len()) }
                @if page < last { a.button href={(link) (page + 1)} rel="next" { "Next" } }
            }
        }
    };
    (shown, pager)
}
