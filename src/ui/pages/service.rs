//! One release name: what each environment has, its delivery figures, and its releases.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use axum::extract::Path;
use axum::response::Response;
use futures::future::try_join_all;
use jiff::Zoned;
use kube::ResourceExt;
use maud::{Markup, html};

use super::buttons::environments_to_go_back_in;
use super::charts::delivery_charts;
use super::services::{figures_note, place_cell, trend};
use crate::api::{Deployment, ReleaseEvent};
use crate::release::sequence;
use crate::release::versions::{KnownName, NameHistory, version_label};
use crate::runtime::object::Key;
use crate::ui::access::Visible;
use crate::ui::components::{capitalized, paginate, release_summary, release_title, state_pill, table_heading};
use crate::ui::layout::Page;
use crate::ui::links::{go_back_url, release_url, service_url};
use crate::ui::problem::Problem;
use crate::ui::retired::RetiredEntry;
use crate::ui::times::relative_time;
use crate::ui::visit::{View, Visit};

const RELEASES_PER_PAGE: usize = 25;

/// A release in the table. One that the board does not keep whole is read only if it is on the page.
#[derive(Clone, Copy)]
enum Listed<'a> {
    Whole(&'a Arc<ReleaseEvent>),
    Older(&'a RetiredEntry),
}

/// The name that the address means, which is all that the view has. It includes the release that `to` names.
pub async fn view_of_name(visit: &Visit, namespace: &str) -> Result<(View, KnownName), Problem> {
    let (name, calendar) = (visit.query.as_typed("name").unwrap_or_default(), visit.query.get("calendar"));
    let view = visit.view_with(&Key::new(namespace, visit.query.get("to")), |it| it.keep_name(namespace, name)).await?;
    let history = view.visible.histories().into_iter().find(|history| history.calendar.name() == calendar);
    let known = view.visible.with_statuses(history).pop();
    Ok((view, known.ok_or_else(|| Problem::not_found("Nothing of that name has been released that you may see."))?))
}

pub async fn show(visit: Visit, Path(namespace): Path<String>) -> Result<Response, Problem> {
    let (view, known) = view_of_name(&visit, &namespace).await?;
    let (KnownName { history, status, .. }, now) = (&known, &view.now);
    let address = service_url("history", &history.calendar, &history.name);
    let listed = newest_first(history, &view.visible);
    let (on_the_page, pager) = paginate(&listed, RELEASES_PER_PAGE, visit.query.number("page"), &address);
    let is_last_page = on_the_page.last().map(|it| it.run_key()) == listed.last().map(|it| it.run_key());
    let shown = try_join_all(on_the_page.iter().map(|it| it.read(&visit))).await?;
    let environments = Vec::from_iter(status.environments().map(|place| Some(&place.name)));
    let is_on_the_hub = |it: &Deployment| listed.iter().any(|release| release.run_key() == it.key);
    let mut deleted = Vec::from_iter(history.recorded().filter(|it| !is_on_the_hub(it)));
    deleted.dedup_by_key(|deployment| &deployment.key);
    let body = html! {
        h1 { (status.title()) }
        p.faint.facts { span { (namespace) } span { "calendar " (status.calendar) } }
        div #places.places { @for place in &status.places { section.card.padded {
            h3 { (place.name) }
            (place_cell(&known, place, now))
            @for note in place.notes(now.timestamp()) { p.faint { (capitalized(&note)) } }
        } } }
        h2 { "Releases" }
        div.card { table #history.stacked {
            (table_heading(&["Release", "State", "Status", "Go back in"]))
            tbody {
                @for release in shown.iter().flatten() { (release_row(&known, release, now)) }
                @if is_last_page {
                    @for deployment in deleted { (deleted_row(&known, deployment, now)) }
                }
            }
        } }
        (pager)
        @for environment in if environments.is_empty() { vec![None] } else { environments } {
            h2 { "Delivery" @if let Some(name) = environment { " to " (name) } }
            (delivery_charts(&trend(&view, std::slice::from_ref(&known), |it| it.environment.as_ref() == environment)))
        }
        (figures_note())
    };
    Ok(Page::new(status.title(), "services", body).respond(&view))
}

fn newest_first<'a>(history: &'a NameHistory, visible: &'a Visible) -> Vec<Listed<'a>> {
    let whole = BTreeSet::from_iter(history.releases.iter().map(|release| release.run_key()));
    let older = visible.older_releases_of(history).filter(|it| !whole.contains(&*it.run_key));
    let mut listed =
        Vec::from_iter(history.releases.iter().map(Listed::Whole).chain(older.map(|it| Listed::Older(it))));
    listed.sort_by_key(|release| Reverse(release.sequence().unwrap_or(i64::MAX)));
    listed
}

impl<'a> Listed<'a> {
    fn sequence(self) -> Option<i64> {
        match self {
            Self::Whole(release) => sequence(release),
            Self::Older(release) => release.sequence,
        }
    }

    fn run_key(self) -> &'a str {
        match self {
            Self::Whole(release) => release.run_key(),
            Self::Older(release) => &release.run_key,
        }
    }

    async fn read(self, visit: &Visit) -> Result<Option<Arc<ReleaseEvent>>, Problem> {
        match self {
            Self::Whole(release) => Ok(Some(release.clone())),
            Self::Older(release) => visit.read_retired(&release.key).await,
        }
    }
}

fn release_row(known: &KnownName, release: &ReleaseEvent, now: &Zoned) -> Markup {
    html! {
        tr id=[release.uid()] {
            th scope="row" {
                a.row-link href=(release_url(release)) { (release_title(release)) }
                div.faint { (release.name_any()) @if let Some(time) = release.created() { " · " (relative_time(time, now)) } }
            }
            td.beside { (state_pill(release)) }
            td.wide { div.clamped { (release_summary(release, now)) } }
            (go_back_cell(known, &release.name_any(), environments_to_go_back_in(release)))
        }
    }
}

/// The record remembers the last few deployments, and the hub can go back to one that is in the archive.
fn deleted_row(known: &KnownName, deployment: &Deployment, now: &Zoned) -> Markup {
    let has_archive =
        known.calendar.as_ref().is_none_or(|it| it.spec.history.as_ref().is_some_and(|it| it.bucket.is_some()));
    let has_deployed =
        |stage: &str| deployment.targets.iter().any(|it| it.stage == stage && it.state.can_be_restored());
    let stages = deployment.stages.iter().filter(|stage| has_archive && has_deployed(&stage.name));
    let mut environments = Vec::from_iter(stages.filter_map(|stage| stage.environment.as_deref()));
    environments.dedup();
    html! {
        tr {
            th scope="row" {
                (version_label(&deployment.version, &deployment.release))
                div.faint { (deployment.release) " · " (relative_time(deployment.order.time.0, now)) }
            }
            td.beside { span.pill.idle { "Deleted" } }
            td.wide { "it is no longer on the hub" }
            (go_back_cell(known, &deployment.release, environments))
        }
    }
}

fn go_back_cell(KnownName { history, .. }: &KnownName, release: &str, environments: Vec<&str>) -> Markup {
    html! {
        td data-label=[(!environments.is_empty()).then_some("Go back in")] { div.buttons { @for environment in environments {
            a.button href=(go_back_url(&history.calendar, &history.name, environment, release)) { (environment) }
        } } }
    }
}
