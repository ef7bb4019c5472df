//! Small pieces of markup and text, and CSS classes, that several pages use.

use jiff::Zoned;
use maud::{Markup, html};

use super::access::Visible;
use super::links::with_query;
use super::times::{full_time, in_viewers_zone};
use crate::api::names::abridge;
use crate::api::{Difference, ReleaseEvent, StageState, Waiting};
use crate::release::Tone;
use crate::release::overview::{self, Block, StageView, Steps};
use crate::release::versions::release_name;
use crate::runtime::text::escape_controls;

const MAX_VERSION_BYTES: usize = 40;

/// What stands in place of a list that is empty.
pub fn empty_list(visible: &Visible, why: &str) -> Markup {
    html! { p.card.empty { @if visible.is_loaded { (why) } @else { "Loading…" } } }
}

/// Such as `checkout 1.4.2`.
pub fn release_title(release: &ReleaseEvent) -> String {
    match release.status.as_ref().and_then(|status| status.version.as_ref()) {
        Some(version) => format!("{} {}", release_name(release), escape_controls(&abridge(version, MAX_VERSION_BYTES))),
        None => release_name(release),
    }
}

pub fn release_summary(release: &ReleaseEvent, now: &Zoned) -> String {
    in_viewers_zone(overview::summary(release), release.waiting(), now)
}

/// Nothing while no time can be promised.
pub fn goes_on(release: &ReleaseEvent, now: &Zoned) -> Markup {
    let time = overview::goes_on_at(release).filter(|time| *time > now.timestamp());
    html! { @if let Some(time) = time { div.goes-on { "Goes on " (full_time(time, now)) } } }
}

/// Makes a sentence of a message.
pub fn capitalized(message: &str) -> String {
    let mut letters = message.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

/// Control characters are escaped, so that a value cannot turn the text around it.
pub fn differences(changes: &[Difference]) -> Markup {
    html! {
        dl.differences { @for change in changes {
            dt { (escape_controls(&change.field)) }
            dd { @for (sign, line) in overview::changed_lines(change) {
                div class={"line " (if sign == '-' { "bad" } else { "good" })} { (sign) " " (escape_controls(line)) }
            } }
        } }
    }
}

/// The items on `page`, which counts from 0, and links to the pages before and after the one at `address`.
pub fn paginate<'a, T>(items: &'a [T], size: usize, page: usize, address: &str) -> (&'a [T], Markup) {
    let last = items.len().saturating_sub(1) / size;
    let (page, shown) = (page.min(last), items.chunks(size).nth(page.min(last)).unwrap_or_default());
    let link = |page: usize| with_query(address, [("page", &*page.to_string())]);
    let pager = html! {
        @if last > 0 {
            nav.pager aria-label="More" {
                @if page > 0 { a.button href=(link(page - 1)) rel="prev" { "Previous" } }
                span.faint { (page * size + 1) "–" (page * size + shown.len()) " of " (items.len()) }
                @if page < last { a.button href=(link(page + 1)) rel="next" { "Next" } }
            }
        }
    };
    (shown, pager)
}

pub fn older_releases_note() -> Markup {
    html! {
        p.faint.note { "Releases that ended over a week ago are under " a href="services" { "Services" } ", by name." }
    }
}

pub fn table_heading(titles: &[&str]) -> Markup {
    html! { thead { tr { @for title in titles { th scope="col" { (title) } } } } }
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
        StageState::Waiting if stage.waiting.is_some_and(Waiting::is_or_hides_a_fault) => ("bad", "!"),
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
