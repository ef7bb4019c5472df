//! The front page: the releases that need attention, and then the rest.

use std::cmp::Reverse;

use jiff::Zoned;
use kube::ResourceExt;
use maud::{Markup, html};
use serde::Deserialize;
use strum::IntoEnumIterator;

use super::board::Board;
use super::components::{
    paginate, relative_time, release_url, sentence_case, stage_class_and_symbol, stage_graph, state_pill,
    table_heading, url_encode, why_not_loaded,
};
use super::fleet;
use super::layout::Page;
use crate::api::names::abridge;
use crate::api::{ReleaseEvent, StageState};
use crate::release::calendar_of;
use crate::release::overview::{StageView, Urgency, is_plain_chain, stages, steps, summary};

const RELEASES_PER_PAGE: usize = 50;
/// With more stages than this, those that are done or not started show only their symbol.
const MAX_NAMED_STAGES: usize = 5;
const MAX_VERSION_BYTES: usize = 24;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ReleaseListQuery {
    q: String,
    state: String,
    page: usize,
}

pub fn page(board: &Board, query: &ReleaseListQuery, now: &Zoned) -> Page {
    let terms: Vec<_> = query.q.split_whitespace().map(str::to_lowercase).collect();
    let found = board.releases.objects().filter(|release| terms.is_empty() || matches(release, &terms));
    let mut releases: Vec<_> = found.map(|release| (Urgency::of(release), release)).collect();
    let count_of = |urgency| releases.iter().filter(|(its, _)| *its == urgency).count();
    let counts: Vec<_> = Urgency::iter().map(|urgency| (urgency, count_of(urgency))).collect();
    let chosen = Urgency::iter().find(|urgency| urgency.to_string() == query.state);
    releases.retain(|(urgency, _)| chosen.is_none_or(|chosen| chosen == *urgency));
    releases.sort_by_key(|(urgency, release)| (*urgency, Reverse(release.created())));
    let link = |state: &str| format!("/?q={}&state={}", url_encode(&query.q), url_encode(state));
    let (shown, pager) = paginate(&releases, RELEASES_PER_PAGE, query.page, &format!("{}&page=", link(&query.state)));
    let urgent: usize = counts.iter().filter(|(urgency, _)| urgency.needs_attention()).map(|(_, count)| count).sum();
    let why_empty = match board.releases.objects().next() {
        Some(_) => "No release matches.",
        None => "There are no releases yet. Start one with yardmaster release create.",
    };
    let body = html! {
        h1.unseen { "Releases" }
        nav.tiles aria-label="Filter by state" {
            @for (urgency, count) in counts {
                @let (name, is_chosen) = (urgency.to_string(), chosen == Some(urgency));
                a id=(name) class={"tile " (tile_class(urgency, count))} href=(link(if is_chosen { "" } else { &name }))
                    aria-current=[is_chosen.then_some("true")] {
                    strong { (count) } " " span { (tile_caption(urgency)) }
                }
            }
        }
        div.bar {
            form role="search" action="/" {
                input #search type="search" name="q" value=(query.q) autocomplete="off" aria-keyshortcuts="/"
                    aria-label="Filter releases" placeholder="Filter by name, calendar or worker  ( / )";
                input type="hidden" name="state" value=(query.state);
            }
            (fleet::worker_chips(board))
        }
        @if shown.is_empty() {
            p.card.empty {
                (why_not_loaded(board, "releaseevents", board.releases.is_synced()).unwrap_or(why_empty))
            }
        } @else {
            div.card { table #releases {
                (table_heading(&["Release", "State", "Stages", "Status", "Created"]))
                tbody { @for (_, release) in shown { (row(board, release, now)) } }
            } }
        }
        (pager)
    };
    Page { title: if urgent > 0 { format!("({urgent}) Releases") } else { "Releases".to_owned() }, tab: "/", body }
}

fn matches(release: &ReleaseEvent, terms: &[String]) -> bool {
    let (namespace, clusters) =
        (release.namespace().unwrap_or_default(), release.execution().pipeline_runs.iter().map(|it| &*it.cluster));
    let own = format!("{namespace}/{} {} {}", release.name_any(), calendar_of(release), summary(release));
    let text = clusters.chain(version_of(release)).fold(own, |text, cluster| text + " " + cluster).to_lowercase();
    terms.iter().all(|term| text.contains(term))
}

fn version_of(release: &ReleaseEvent) -> Option<&str> {
    release.status.as_ref()?.version.as_deref()
}

fn tile_caption(urgency: Urgency) -> String {
    match urgency {
        Urgency::Approval => "To approve".to_owned(),
        other => other.to_string(),
    }
}

fn tile_class(urgency: Urgency, count: usize) -> &'static str {
    match urgency {
        _ if count == 0 => "none",
        Urgency::Stuck | Urgency::Failed => "bad",
        Urgency::Approval => "attention",
        Urgency::Running => "busy",
        Urgency::Waiting | Urgency::Finished => "none some",
    }
}

fn row(board: &Board, release: &ReleaseEvent, now: &Zoned) -> Markup {
    let stages = stages(release, board.calendar_of(release));
    let until = release.waiting().and_then(|waiting| waiting.until.as_ref());
    html! {
        tr id=[release.uid()] {
            th scope="row" {
                a href=(release_url(release)) { (release.name_any()) }
                div.faint {
                    (release.namespace().unwrap_or_default()) " / " (release.spec.calendar)
                    @if let Some(version) = version_of(release) { " · " (abridge(version, MAX_VERSION_BYTES)) }
                }
            }
            td { (state_pill(release)) }
            td { (stage_chips(&stages, release)) }
            td.status {
                div.clamped { (summary(release)) }
                @if let Some(until) = until { div.faint { "This wait ends " (relative_time(until.0, now)) } }
            }
            td.faint.tight { @if let Some(time) = release.created() { (relative_time(time, now)) } }
        }
    }
}

fn stage_chips(stages: &[StageView], release: &ReleaseEvent) -> Markup {
    let chip = |stage: &StageView| {
        let (class, symbol) = stage_class_and_symbol(stage, release);
        let is_quiet = stage.is_done() || stage.state == StageState::NotStarted;
        let state = sentence_case(&stage.state.to_string());
        html! {
            li class={"chip " (class)} title={(stage.name) ": " (state)} {
                span aria-hidden="true" { (symbol) }
                span.unseen[is_quiet && stages.len() > MAX_NAMED_STAGES] { (stage.name) }
                span.unseen { ": " (state) }
            }
        }
    };
    let finally = Vec::from_iter(stages.iter().filter(|stage| stage.is_finally));
    html! {
        @if is_plain_chain(stages) {
            ol.stages { @for stage in stages { (chip(stage)) } }
        } @else {
            div.small {
                (stage_graph(&steps(stages), &chip, &|name| html! { span.faint { (name) } }))
                @if !finally.is_empty() { ul.finally aria-label="Finally" { @for stage in finally { (chip(stage)) } } }
            }
        }
    }
}
