//! One release name: what each environment has, its delivery figures, and its releases.

use axum::extract::Path;
use axum::response::Response;
use jiff::Zoned;
use kube::ResourceExt;
use maud::{Markup, html};

use super::buttons::environments_to_go_back_in;
use super::charts::delivery_charts;
use super::services::{figures_note, name_title, place_cell, trend};
use crate::api::{Deployment, ReleaseEvent};
use crate::release::versions::{KnownName, version_label};
use crate::ui::components::{capitalized, paginate, release_summary, release_title, state_pill, table_heading};
use crate::ui::layout::Page;
use crate::ui::links::{go_back_url, release_url, service_url};
use crate::ui::problem::Problem;
use crate::ui::times::relative_time;
use crate::ui::visit::{View, Visit};

const RELEASES_PER_PAGE: usize = 25;

/// The name that the address means, which is all that the view has.
pub async fn view_of_name(visit: &Visit, namespace: &str) -> Result<(View, KnownName), Problem> {
    let (name, calendar) = (visit.query.as_typed("name").unwrap_or_default(), visit.query.get("calendar"));
    let view = visit.view_of(|visible| visible.keep_name(namespace, name)).await?;
    let history = view.visible.histories().into_iter().find(|history| history.calendar.name() == calendar);
    let known = view.visible.with_statuses(history).pop();
    Ok((view, known.ok_or_else(|| Problem::not_found("Nothing of that name has been released that you may see."))?))
}

pub async fn show(visit: Visit, Path(namespace): Path<String>) -> Result<Response, Problem> {
    let (view, known) = view_of_name(&visit, &namespace).await?;
    let (KnownName { history, status, .. }, now) = (&known, &view.now);
    let address = service_url("history", &history.calendar, &history.name);
    let (shown, pager) = paginate(&history.releases, RELEASES_PER_PAGE, visit.query.number("page"), &address);
    let environments = Vec::from_iter(status.environments().map(|place| Some(&place.name)));
    let is_on_the_hub = |it: &Deployment| history.releases.iter().any(|release| release.run_key() == it.key);
    let mut deleted = Vec::from_iter(history.recorded().filter(|it| !is_on_the_hub(it)));
    deleted.dedup_by_key(|deployment| &deployment.key);
    let body = html! {
        h1 { (name_title(status)) }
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
                @for release in shown { (release_row(&known, release, now)) }
                @if shown.last().map(|it| it.uid()) == history.releases.last().map(|it| it.uid()) {
                    @for deployment in deleted { (deleted_row(&known, deployment, now)) }
                }
            }
        } }
        (pager)
        @for environment in if environments.is_empty() { vec![None] } else { environments } {
            h2 { "Delivery" @if let Some(name) = environment { " to " (name) } }
            (delivery_charts(&trend(std::slice::from_ref(&known), |it| it.environment.as_ref() == environment, now)))
        }
        (figures_note())
    };
    Ok(Page::new(name_title(status), "services", body).respond(&view))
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
