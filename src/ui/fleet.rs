//! The fleet page: each worker's health and load.

use std::sync::Arc;

use jiff::Zoned;
use kube::ResourceExt;
use maud::{Markup, html};

use super::board::Board;
use super::components::{relative_time, sentence_case, table_heading, tone_class, url_encode, why_not_loaded};
use super::layout::Page;
use crate::api::WorkerCluster;
use crate::release::Tone;

const MAX_WORKER_CHIPS: usize = 6;

pub fn page(board: &Board, now: &Zoned) -> Page {
    let workers = worst_first(board);
    let body = html! {
        h1 { "Fleet" }
        @if workers.is_empty() {
            p.card.empty {
                (why_not_loaded(board, "workerclusters", board.workers.is_synced())
                    .unwrap_or("There are no workers yet. Register one with yardmaster cluster add."))
            }
        } @else {
            div.card { table {
                (table_heading(&["Worker", "State", "Runs", "Labels", "Status", "Contact"]))
                tbody { @for worker in workers { (row(worker, now)) } }
            } }
        }
    };
    Page { title: "Fleet".to_owned(), tab: "/fleet", body }
}

/// The first few workers, least healthy first, for the top of the release list.
pub fn worker_chips(board: &Board) -> Markup {
    let workers = worst_first(board);
    html! {
        div.strip {
            @for worker in workers.iter().take(MAX_WORKER_CHIPS) {
                a class={"chip " (worker_class(worker))} href={"/fleet#worker-" (worker.name_any())}
                    title=(worker.health_summary().1) {
                    (worker.name_any())
                    @if worker_class(worker) != "good" { ": " (sentence_case(worker.health_summary().0)) }
                }
            }
            @if workers.len() > MAX_WORKER_CHIPS {
                a.chip.ahead href="/fleet" { "+" (workers.len() - MAX_WORKER_CHIPS) " more" }
            }
        }
    }
}

fn worst_first(board: &Board) -> Vec<&Arc<WorkerCluster>> {
    let mut workers: Vec<_> = board.workers.objects().collect();
    workers.sort_by_key(|worker| (worker.is_ready(), !worker.spec.paused));
    workers
}

fn worker_class(worker: &WorkerCluster) -> &'static str {
    tone_class(Tone::of_worker(worker))
}

fn row(worker: &WorkerCluster, now: &Zoned) -> Markup {
    let (name, (state, message), status) = (worker.name_any(), worker.health_summary(), worker.status.as_ref());
    html! {
        tr id={"worker-" (name)} {
            th scope="row" {
                a href={"/?q=" (url_encode(&name))} title="Its releases" { (name) }
                div.faint { (status.and_then(|status| status.server_version.as_deref()).unwrap_or_default()) }
            }
            td { span class={"pill " (worker_class(worker))} { (sentence_case(state)) } }
            td { (worker.load_summary()) }
            td { div.stages {
                @for (key, value) in worker.labels() { span.chip.ahead { (key) "=" (value) } }
                @for taint in &worker.spec.taints { span.chip.attention { (taint.key) ":" (taint.effect) } }
            } }
            td.status { (message) }
            td.faint.tight {
                @if let Some(time) = status.and_then(|status| status.last_contact.as_ref()) {
                    (relative_time(time.0, now))
                }
            }
        }
    }
}
