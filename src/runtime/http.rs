//! `/metrics`, `/healthz` and `/readyz`.

use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::watch;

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
    let scrape = move || {
        std::future::ready(match metrics.encode() {
            Ok(text) => Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)),
            Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
        })
    };
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readyz))
        .route("/metrics", get(scrape));
    axum::serve(listener, routes).await
}
