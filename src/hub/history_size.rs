//! Keeping the metric of the history's size.

use std::convert::Infallible;
use std::time::Duration;

use prometheus::IntGaugeVec;
use tracing::warn;

use crate::backup::history_size::estimate;
use crate::runtime::client::Client;

/// History takes months to grow large.
const INTERVAL: Duration = Duration::from_hours(1);

/// So that the pages read here do not compete with the first lists.
const FIRST_DELAY: Duration = Duration::from_secs(5);

pub async fn measure(hub: Client, gauge: IntGaugeVec) -> Infallible {
    tokio::time::sleep(FIRST_DELAY).await;
    loop {
        match estimate(&hub).await {
            Ok(bytes) => gauge.with_label_values::<&str>(&[]).set(bytes.try_into().unwrap_or(i64::MAX)),
            Err(error) => warn!(%error, "cannot measure the history"),
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
