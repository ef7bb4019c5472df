//! How much of etcd the history takes. Nothing limits it by default, and a full etcd refuses every write in the cluster.

use futures::TryFutureExt;
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Namespace;
use kube::core::PartialObjectMeta;
use kube::{Resource, ResourceExt};

use crate::api::{PipelineRunReport, ReleaseAction, ReleaseEvent};
use crate::runtime::client::{ApiError, Client, Page, Selector};

/// A quarter of etcd's default quota. The chart's alert has the same figure.
pub const WARN_AT_BYTES: u64 = 512 << 20;

/// How many objects stand for all of their kind in one namespace.
const SAMPLE_SIZE: u32 = 50;

/// The size of all releases, reports and actions as JSON. Teams' pipelines differ widely in size, so it takes a sample
/// from each namespace.
pub async fn estimate(hub: &Client) -> Result<u64, ApiError> {
    Ok(size_of_all::<ReleaseEvent>(hub).await?
        + size_of_all::<PipelineRunReport>(hub).await?
        + size_of_all::<ReleaseAction>(hub).await?)
}

async fn size_of_all<K: Resource<DynamicType = ()>>(hub: &Client) -> Result<u64, ApiError> {
    let sample = |namespace: String| async move { hub.objects::<K>(&namespace).first(SAMPLE_SIZE).await };
    let of_all_namespaces = sample(String::new()).await?;
    if of_all_namespaces.continue_token().is_none() {
        return Ok(extrapolate(of_all_namespaces));
    }
    let namespaces = hub.objects::<Namespace>("").pages::<PartialObjectMeta>(Selector::default()).all().await?;
    let sizes = namespaces.iter().map(|namespace| sample(namespace.name_any()).map_ok(extrapolate));
    Ok(try_join_all(sizes).await?.into_iter().fold(0, u64::saturating_add))
}

fn extrapolate(page: Page) -> u64 {
    let (read, bytes) = (page.items.len() as u64, page.items.iter().map(|item| item.get().len() as u64).sum::<u64>());
    let unread = page.metadata.remaining_item_count.unwrap_or(0).unsigned_abs();
    bytes.saturating_add(bytes.checked_div(read).unwrap_or(0).saturating_mul(unread))
}

#[cfg(test)]
#[test]
fn the_alert_and_the_check_warn_at_the_same_size() {
    let rule = format!("max(yardmaster_history_bytes) > {} * 1024 * 1024", WARN_AT_BYTES >> 20);
    assert!(include_str!("../../deploy/chart/monitoring/alerts.yaml").contains(&rule));
}
