//! The front page: the releases that need this person, and then the rest.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use axum::response::Response;
use kube::ResourceExt;
use maud::{Markup, html};
use strum::IntoEnumIterator;

use super::buttons::action_url;
use super::filter::Filter;
use super::fleet;
use crate::api::{ReleaseEvent, StageState, Verb};
use crate::release::overview::{
    StageView, Urgency, approval_offers, is_plain_chain, stages, steps, why_may_not_approve,
};
use crate::ui::components::{
    empty_list, goes_on, older_releases_note, paginate, release_summary, release_title, sentence_case,
    stage_class_and_symbol, stage_graph, state_pill,
};
use crate::ui::fields::Fields;
use crate::ui::layout::Page;
use crate::ui::links::{HOME, release_url, with_query};
use crate::ui::problem::Problem;
use crate::ui::times::relative_time;
use crate::ui::visit::{View, Visit};

const RELEASES_PER_PAGE: usize = 50;
/// With more stages than this, those that are done or not started show only their symbol.
const MAX_NAMED_STAGES: usize = 5;

/// The namespaces in which the person may do each thing, of those with a release that needs it.
struct Abilities {
    approve: BTreeSet<String>,
    retry: BTreeSet<String>,
}

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Section {
    Yours,
    Others,
    UnderWay,
    Finished,
}

struct Row<'a> {
    section: Section,
    urgency: Urgency,
    release: &'a ReleaseEvent,
    /// The stage at which the person can approve now.
    to_approve: Option<&'a str>,
}

pub async fn show(visit: Visit) -> Result<Response, Problem> {
    let view = visit.view().await?;
    let urgent = view.visible.releases.iter().filter(|release| Urgency::of(release).needs_attention());
    let namespaces = BTreeSet::from_iter(urgent.filter_map(|release| release.namespace()));
    let abilities = Abilities {
        approve: visit.access.namespaces_allowing::<ReleaseEvent>("approve", namespaces.clone()).await?,
        retry: visit.access.namespaces_allowing::<ReleaseEvent>("retry", namespaces).await?,
    };
    Ok(page(&view, &visit.query, &abilities).respond(&view))
}

impl<'a> Row<'a> {
    fn of(release: &'a ReleaseEvent, view: &View, abilities: &Abilities) -> Self {
        let (urgency, namespace) = (Urgency::of(release), release.metadata.namespace.as_deref().unwrap_or_default());
        let may_approve = urgency.needs_attention() && abilities.approve.contains(namespace);
        let mut offers = may_approve.then(|| approval_offers(release)).into_iter().flatten();
        let offer =
            offers.find(|it| why_may_not_approve(release, view.visible.calendar_of(release), it, &view.user).is_none());
        let may_mend = || abilities.retry.contains(namespace) || release.authors().any(|author| *author == view.user);
        let section = match urgency {
            _ if offer.is_some() => Section::Yours,
            Urgency::Stuck | Urgency::Failed if may_mend() => Section::Yours,
            Urgency::Stuck | Urgency::Failed | Urgency::Approval => Section::Others,
            Urgency::Running | Urgency::Waiting => Section::UnderWay,
            Urgency::Finished => Section::Finished,
        };
        Self { section, urgency, release, to_approve: offer.map(|offer| offer.stage) }
    }
}

fn page(view: &View, query: &Fields, abilities: &Abilities) -> Page {
    let (text, state, visible) = (query.get("q"), query.get("state"), &view.visible);
    let filter = Filter::new(text);
    let found = visible.releases.iter().filter(|it| filter.is_empty() || filter.matches(it, visible.calendar_of(it)));
    let mut rows = Vec::from_iter(found.map(|release| Row::of(release, view, abilities)));
    let yours = rows.iter().filter(|row| row.section == Section::Yours).count();
    let chosen = Urgency::iter().find(|urgency| urgency.to_string() == state);
    let link = |state: &str| with_query(HOME, [("q", text), ("state", state)]);
    let tiles = tiles(&rows, chosen, &link);
    rows.retain(|row| chosen.is_none_or(|chosen| chosen == row.urgency));
    rows.sort_by_cached_key(|row| (row.section, row.urgency, Reverse(row.release.created())));
    let (shown, pager) = paginate(&rows, RELEASES_PER_PAGE, query.number("page"), &link(state));
    let why_empty = match visible.releases.is_empty() {
        false => "No release matches.",
        true => {
            "There are no releases yet that you may see. Start one with New release, or ask for the role yardmaster-view."
        }
    };
    let body = html! {
        h1.unseen { "Home" }
        (tiles)
        div.bar {
            form role="search" action=(HOME) {
                input #search type="search" name="q" value=(text) autocomplete="off" aria-keyshortcuts="/"
                    aria-label="Filter releases" placeholder="Filter by name, version, state or worker";
                input type="hidden" name="state" value=(state);
            }
            (fleet::worker_chips(visible))
        }
        @if shown.is_empty() {
            (empty_list(visible, why_empty))
        } @else if yours == 0 && filter.is_empty() && chosen.is_none() {
            p #calm.banner.good { "Nothing needs you." }
        }
        @for rows in shown.chunk_by(|one, next| one.section == next.section) { (section(rows, view)) }
        @if !visible.older.is_empty() { (older_releases_note()) }
        (pager)
    };
    Page::new(if yours > 0 { format!("({yours}) Home") } else { "Home".to_owned() }, HOME, body)
}

fn tiles(rows: &[Row], chosen: Option<Urgency>, link: &dyn Fn(&str) -> String) -> Markup {
    html! {
        nav.tiles aria-label="Filter by state" {
            @for urgency in Urgency::iter() {
                @let (name, is_chosen) = (urgency.to_string(), chosen == Some(urgency));
                @let count = rows.iter().filter(|row| row.urgency == urgency).count();
                a id=(name) class={"tile " (tile_class(urgency, count))} href=(link(if is_chosen { "" } else { &name }))
                    aria-current=[is_chosen.then_some("true")] {
                    strong { (count) } " " span { (tile_caption(urgency)) }
                }
            }
        }
    }
}

fn section(rows: &[Row], view: &View) -> Markup {
    let (id, title) = match rows.first().map(|row| row.section) {
        Some(Section::Yours) => ("yours", "Needs you"),
        Some(Section::Others) => ("others", "Needs someone else"),
        Some(Section::UnderWay) => ("under-way", "Under way"),
        Some(Section::Finished) | None => ("finished", "Finished"),
    };
    html! { section id=(id) { h2 { (title) } ul.card.releases { @for it in rows { (row(it, view)) } } } }
}

fn row(Row { release, to_approve, .. }: &Row, view: &View) -> Markup {
    html! {
        li.release id=[release.uid()] {
            div.who {
                a.row-link href=(release_url(release)) { (release_title(release)) }
                div.faint {
                    (release.namespace().unwrap_or_default()) " / " (release.name_any())
                    @if let Some(time) = release.created() { " · " (relative_time(time, &view.now)) }
                }
            }
            div.state { (state_pill(release)) }
            div.progress { (stage_chips(&stages(release, view.visible.calendar_of(release)), release)) }
            div.status {
                div { div.clamped { (release_summary(release, &view.now)) } (goes_on(release, &view.now)) }
                @if to_approve.is_some() { a.button.primary href=(action_url(release, Verb::Approve, *to_approve)) { "Review" } }
            }
        }
    }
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
