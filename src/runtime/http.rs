//! `/metrics`, `/healthz` and `/readyz`.

use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};

use super::failing_watches::FailingWatches;
use super::metrics::Metrics;

/// Whether this replica is doing its job. No worker has a say in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Readiness {
    Starting,
    /// The replica could lead, and waits for the Lease.
    Standby,
    Leading,
    Stopping,
}

pub async fn serve(
    listener: TcpListener,
    metrics: Arc<Metrics>,
    readiness: watch::Receiver<Readiness>,
    failing: FailingWatches,
) -> std::io::Result<()> {
    let readyz = move || {
        let (code, text) = match (*readiness.borrow(), failing.summary()) {
            (Readiness::Stopping, _) => (StatusCode::SERVICE_UNAVAILABLE, "stopping".to_owned()),
            (Readiness::Standby, _) => (StatusCode::OK, "ok: standby".to_owned()),
            (_, Some(why)) => (StatusCode::SERVICE_UNAVAILABLE, why),
            (Readiness::Starting, _) => {
                (StatusCode::SERVICE_UNAVAILABLE, "starting: reading the management cluster".to_owned())
            }
            (Readiness::Leading, _) => (StatusCode::OK, "ok".to_owned()),
        };
        std::future::ready((code, text + "\n"))
    };
    let scrapes = Arc::new(Semaphore::new(1));
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readyz))
        .route("/metrics", get(move || scrape(metrics, scrapes)));
    axum::serve(listener, routes).await
}

/// With thousands of workers, encoding would delay decisions and the Lease's renewal, so it gets a thread of its own.
/// Scrapes take turns at it, which bounds their CPU time and memory.
async fn scrape(metrics: Arc<Metrics>, turns: Arc<Semaphore>) -> Response {
    let turn = turns.acquire_owned().await;
    let encode = move || {
        let _held_even_if_the_client_hangs_up = turn;
        metrics.encode().map_err(|error| error.to_string())
    };
    match tokio::task::spawn_blocking(encode).await.unwrap_or_else(|error| Err(error.to_string())) {
        Ok(text) => ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response(),
        Err(why) => (StatusCode::INTERNAL_SERVER_ERROR, why).into_response(),
    }
}
