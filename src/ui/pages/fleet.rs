//! The fleet page: each worker's health and load.

use axum::response::Response;
use kube::ResourceExt;
use maud::{Markup, html};

use super::filter::WORKER_PREFIX;
use crate::api::WorkerCluster;
use crate::release::Tone;
use crate::ui::access::Visible;
use crate::ui::components::{capitalized, paginate, sentence_case, table_heading, tone_class};
use crate::ui::layout::Page;
use crate::ui::links::{HOME, with_query};
use crate::ui::problem::Problem;
use crate::ui::times::{in_viewers_zone, relative_time};
use crate::ui::visit::{View, Visit};

const MAX_WORKER_CHIPS: usize = 6;
const WORKERS_PER_PAGE: usize = 100;

pub async fn show(visit: Visit) -> Result<Response, Problem> {
    let view = visit.view_of(Visible::drop_releases).await?;
    let workers = worst_first(&view.visible);
    let (shown, pager) = paginate(&workers, WORKERS_PER_PAGE, visit.query.number("page"), "fleet");
    let body = html! {
        h1 { "Fleet" }
        @if view.visible.workers.is_none() {
            p.card.empty { "To see the workers, you need the role yardmaster-fleet-view." }
        } @else if workers.is_empty() {
            p.card.empty { "There are no workers yet. Register one with yardmaster cluster add." }
        } @else {
            div.card { table #workers.stacked {
                (table_heading(&["Worker", "State", "Status", "Runs", "Labels", "Contact"]))
                tbody { @for worker in shown { (row(worker, &view)) } }
            } }
        }
        (pager)
    };
    Ok(Page::new("Fleet", "fleet", body).respond(&view))
}

/// The first few workers, least healthy first, for the top of the release list.
pub fn worker_chips(visible: &Visible) -> Markup {
    let workers = worst_first(visible);
    html! {
        div.strip {
            @for worker in workers.iter().take(MAX_WORKER_CHIPS) {
                @let (name, states) = (worker.name_any(), states(worker, visible));
                @let (tone, _) = states.first().cloned().unwrap_or((Tone::Plain, String::new()));
                a id={"chip-" (name)} class={"chip " (tone_class(tone))} href={"fleet#worker-" (name)} {
                    (name)
                    @if tone != Tone::Good { ": " (Vec::from_iter(states.into_iter().map(|it| it.1)).join(", ")) }
                }
            }
            @if workers.len() > MAX_WORKER_CHIPS {
                a #more-workers.chip.ahead href="fleet" { "+" (workers.len() - MAX_WORKER_CHIPS) " more" }
            }
        }
    }
}

fn worst_first(visible: &Visible) -> Vec<&WorkerCluster> {
    let mut workers = Vec::from_iter(visible.workers.iter().flatten().map(|worker| &**worker));
    workers.sort_by_key(|worker| (worker.is_ready(), !worker.spec.paused));
    workers
}

/// The worker's health and its pause, the worse first. A hub that is silent vouches for no worker.
fn states(worker: &WorkerCluster, visible: &Visible) -> Vec<(Tone, String)> {
    let health = match (worker.is_ready(), visible.hub_silent_since) {
        (false, _) => Some((Tone::Bad, sentence_case(worker.health_summary().0))),
        (true, Some(_)) => Some((Tone::Plain, "Unknown".to_owned())),
        (true, None) => (!worker.spec.paused).then(|| (Tone::Good, "Ready".to_owned())),
    };
    health.into_iter().chain(worker.spec.paused.then(|| (Tone::Attention, "Paused".to_owned()))).collect()
}

fn row(worker: &WorkerCluster, View { visible, now, .. }: &View) -> Markup {
    let (name, status) = (worker.name_any(), worker.status.as_ref());
    let message = match visible.hub_silent_since {
        Some(_) if worker.is_ready() => "it was ready when the hub last looked",
        _ => worker.health_summary().1,
    };
    html! {
        tr id={"worker-" (name)} {
            th scope="row" {
                a.row-link href=(with_query(HOME, [("q", &*format!("{WORKER_PREFIX}{name}"))])) title="Its releases" { (name) }
                div.faint { (status.and_then(|status| status.server_version.as_deref()).unwrap_or_default()) }
            }
            td.beside { div.stages {
                @for (tone, state) in states(worker, visible) { span class={"pill " (tone_class(tone))} { (state) } }
            } }
            td.wide {
                div { (in_viewers_zone(message, None, now)) }
                @if let Some(pause) = worker.pause_summary() { div { (capitalized(&pause)) } }
            }
            td data-label="Runs" { (worker.load_summary()) }
            td { div.stages {
                @for (key, value) in worker.labels() { span.chip.ahead { (key) "=" (value) } }
                @for taint in &worker.spec.taints { span.chip.attention { (taint.key) ":" (taint.effect) } }
            } }
            td.faint.tight data-label="Contact" {
                @if let Some(time) = status.and_then(|status| status.last_contact.as_ref()) { (relative_time(time.0, now)) }
            }
        }
    }
}
