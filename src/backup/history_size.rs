//! How much of etcd the history takes. Nothing limits it by default, and a full etcd refuses every write in the cluster.

use kube::Resource;

use crate::api::{PipelineRunReport, ReleaseAction, ReleaseEvent};
use crate::runtime::client::{ApiError, Client, Selector};

/// A quarter of etcd's default quota. The chart's alert has the same figure.
pub const WARN_AT_BYTES: u64 = 512 << 20;

/// The size of all releases, reports and actions as JSON. It reads one page of each, and takes the rest to be alike.
pub async fn estimate(hub: &Client) -> Result<u64, ApiError> {
    Ok(size_of_all::<ReleaseEvent>(hub).await?
        + size_of_all::<PipelineRunReport>(hub).await?
        + size_of_all::<ReleaseAction>(hub).await?)
}

async fn size_of_all<K: Resource<DynamicType = ()>>(hub: &Client) -> Result<u64, ApiError> {
    let page = hub.objects::<K>("").page(&Selector::default(), None).await?;
    let (read, bytes) = (page.items.len() as u64, page.items.iter().map(|item| item.get().len() as u64).sum::<u64>());
    let unread = page.metadata.remaining_item_count.unwrap_or(0).unsigned_abs();
    Ok(bytes.saturating_add(bytes.checked_div(read).unwrap_or(0).saturating_mul(unread)))
}

#[cfg(test)]
#[test]
fn the_alert_and_the_check_warn_at_the_same_size() {
    let rule = format!("max(yardmaster_history_bytes) > {} * 1024 * 1024", WARN_AT_BYTES >> 20);
    assert!(include_str!("../../deploy/chart/monitoring/alerts.yaml").contains(&rule));
}
