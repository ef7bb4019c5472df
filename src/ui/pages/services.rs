//! The table of which version of each name is in each environment, and the delivery figures of those names.

use axum::response::Response;
use jiff::Zoned;
use maud::{Markup, html};

use super::charts::{WEEKS, delivery_charts};
use crate::api::names::release_path;
use crate::delivery::{History, Target, Trend};
use crate::release::versions::{KnownName, NameStatus, Place};
use crate::ui::components::{empty_list, paginate, tone_class};
use crate::ui::layout::Page;
use crate::ui::links::{service_url, with_query};
use crate::ui::problem::Problem;
use crate::ui::visit::{View, Visit};

const NAMES_PER_PAGE: usize = 50;

pub async fn show(visit: Visit) -> Result<Response, Problem> {
    let view = visit.view().await?;
    let histories = view.visible.histories();
    let (shown, pager) = paginate(&histories, NAMES_PER_PAGE, visit.query.number("page"), "services");
    let names = view.visible.with_statuses(shown.iter().cloned());
    let is_last_place = |target: &Target| names.iter().any(|it| is_last_place_of(target, &it.status));
    let body = html! {
        h1 { "Services" }
        @if names.is_empty() { (empty_list(&view.visible, "Nothing has been released yet that you may see.")) } @else {
            @for table in by_columns(&names) { (status_table(&table, &view.now)) }
            (pager)
            h2 { "Delivery of these names to their last environment" }
            (delivery_charts(&trend(&view, &names, is_last_place)))
            (figures_note())
        }
    };
    Ok(Page::new("Services", "services", body).respond(&view))
}

fn is_last_place_of(target: &Target, status: &NameStatus) -> bool {
    (&target.namespace, &target.name, &target.calendar) == (&status.namespace, &status.name, &status.calendar)
        && target.environment.as_ref() == status.environments().last().map(|place| &place.name)
}

pub fn trend(view: &View, names: &[KnownName], counted: impl Fn(&Target) -> bool) -> Trend {
    let mut history = History::default();
    names.iter().flat_map(|known| &known.history.releases).for_each(|release| history.add(release));
    let older = names.iter().flat_map(|known| view.visible.older_releases_of(&known.history));
    older.filter_map(|release| release.figures.clone()).for_each(|release| history.add_reduced(release));
    history.trend(counted, view.now.timestamp(), WEEKS)
}

pub fn figures_note() -> Markup {
    html! {
        p.faint.note {
            "The last " (WEEKS) " weeks, one to a bar, from the releases that are still on the hub. Times are medians. "
            code { "yardmaster report" } " counts the archive too."
        }
    }
}

/// Names whose calendars have the same columns share a table.
fn by_columns(names: &[KnownName]) -> Vec<Vec<&KnownName>> {
    let columns = |known: &KnownName| Vec::from_iter(known.status.places.iter().map(|place| place.name.clone()));
    let mut tables = Vec::<Vec<&KnownName>>::new();
    for known in names {
        match tables.iter_mut().find(|table| table.first().is_some_and(|first| columns(first) == columns(known))) {
            Some(table) => table.push(known),
            None => tables.push(vec![known]),
        }
    }
    tables
}

fn status_table(names: &[&KnownName], now: &Zoned) -> Markup {
    html! {
        div.card.spaced { table.stacked.services {
            thead { tr {
                th scope="col" { "Name" }
                @for place in names.iter().take(1).flat_map(|it| &it.status.places) { th scope="col" { (place.name) } }
            } }
            tbody { @for known in names { tr {
                th scope="row" {
                    a.row-link href=(service_url("history", &known.history.calendar, &known.status.name)) { (known.status.title()) }
                    div.faint { (known.status.namespace) " · " (known.status.calendar) }
                }
                @for place in &known.status.places { td data-label=(place.name) { div { (place_cell(known, place, now)) } } }
            } } }
        } }
    }
}

pub fn place_cell(KnownName { history, .. }: &KnownName, place: &Place, now: &Zoned) -> Markup {
    const MAX_INCOMING: usize = 2;
    html! {
        span class={"version " (tone_class(place.tone()))} { (place.versions_text(now.timestamp())) }
        @if place.pin.is_some() {
            " " a.pill.attention href=(with_query(&service_url("unpin", &history.calendar, &history.name), [("environment", &*place.name)])) { "Pinned" }
        }
        @for incoming in place.incoming.iter().take(MAX_INCOMING) {
            div.incoming { a href=(release_path(&history.calendar.namespace, &incoming.release)) { (incoming.text()) } }
        }
        @if place.incoming.len() > MAX_INCOMING { div.incoming.faint { "+" (place.incoming.len() - MAX_INCOMING) " more" } }
    }
}
