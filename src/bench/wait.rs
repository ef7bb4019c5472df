//! Waiting for something to happen, with a timeout.

use std::time::Duration;

use super::error::Result;

/// Calls `poll` at intervals until it returns a value. `what` completes the error "gave up waiting for …".
pub async fn poll_until<T>(what: &str, interval: Duration, poll: impl AsyncFn() -> Result<Option<T>>) -> Result<T> {
    with_timeout(what, async {
        loop {
            match poll().await? {
                Some(found) => return Ok(found),
                None => tokio::time::sleep(interval).await,
            }
        }
    })
    .await?
}

/// Fails a wait that would never end. The longest wait of a good run is for 60,000 reports.
pub async fn with_timeout<T>(what: &str, event: impl Future<Output = T>) -> Result<T> {
    const TIMEOUT: Duration = Duration::from_secs(900);
    Ok(tokio::time::timeout(TIMEOUT, event).await.map_err(|_| format!("gave up waiting for {what}"))?)
}
