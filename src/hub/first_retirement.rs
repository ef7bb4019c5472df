//! The first start with a history from before retirement: labelling it page by page, before any watch would list it whole.
//!
//! Nothing depends on this but memory and speed. Whatever it leaves, the controllers retire. So an object that keeps
//! refusing its label does not keep the hub from starting. A failed list does, as it would keep the watches from listing.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::PartialObjectMeta;
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::json;
use serde_json::value::RawValue;
use tracing::{info, warn};

use crate::api::{DeploymentRecord, PipelineRunReport, ReleaseAction, ReleaseEvent};
use crate::backup::audit::release_of;
use crate::release::{Chosen, FirstRetirement};
use crate::retired::{self, Patch};
use crate::runtime::backoff;
use crate::runtime::client::{ApiError, Client, Selector, log_failure};
use crate::runtime::config::Config;
use crate::runtime::object::{Key, Object};
use crate::runtime::standby::Leadership;

/// In the hub's namespace. It exists once this has been done.
pub const MARKER: &str = "yardmaster-retirement";

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const CONCURRENT_WRITES: usize = 16;

/// How many complete passes may leave objects unlabelled, before those are left to the controllers.
const MAX_PASSES: u32 = 5;

/// The releases are labelled, and their reports are not. Those can wait, since no stage needs the watch of reports.
pub struct UnlabelledReports {
    hub: Client,
    hub_namespace: String,
    retired: BTreeSet<Key>,
}

/// Returns once releases and actions may be watched. A standby waits until a leader has labelled them, or it leads itself.
pub async fn label_releases(hub: Client, config: &Config, leadership: &Leadership) -> Option<UnlabelledReports> {
    let markers = hub.objects::<ConfigMap>(&config.namespace.0);
    loop {
        let is_leading = leadership.has_begun();
        match markers.get::<ConfigMap>(MARKER).await {
            Ok(Some(_)) => return None,
            _ if is_leading => break,
            _ => _ = tokio::time::timeout(POLL_INTERVAL, leadership.until_begun()).await,
        }
    }
    let retired = repeat_until_labelled(|| label_releases_and_actions(&hub, config.retire_after.0)).await;
    Some(UnlabelledReports { hub, hub_namespace: config.namespace.0.clone(), retired })
}

/// What one pass through the objects has done.
#[derive(Default)]
struct Pass {
    labelled: BTreeSet<Key>,
    has_failed_patches: bool,
}

/// Repeats `pass` until no patch fails, or for [`MAX_PASSES`]. Returns the last pass's `labelled`.
async fn repeat_until_labelled<F: Future<Output = Result<Pass, ApiError>>>(pass: impl Fn() -> F) -> BTreeSet<Key> {
    let (mut complete_passes, mut failures) = (0, 0_u32);
    loop {
        match pass().await {
            Ok(Pass { labelled, has_failed_patches }) => {
                complete_passes += 1;
                if !has_failed_patches || complete_passes == MAX_PASSES {
                    return labelled;
                }
            }
            Err(error) => warn!(%error, "cannot list what is to be retired; trying again"),
        }
        failures = failures.saturating_add(1);
        tokio::time::sleep(backoff::delay(failures, Timestamp::now())).await;
    }
}

/// The result's `labelled` has every retired release, and no action.
async fn label_releases_and_actions(hub: &Client, retire_after: Duration) -> Result<Pass, ApiError> {
    let mut first = FirstRetirement::default();
    for_each::<ReleaseEvent>(hub, |release| first.add_release(release)).await?;
    for_each::<DeploymentRecord>(hub, |record| first.add_record(record)).await?;
    for_each::<ReleaseAction>(hub, |action| first.add_action(action)).await?;
    let mut releases = Pass { labelled: first.already_retired().iter().cloned().collect(), ..Pass::default() };
    let chosen = Vec::from_iter(first.choose(retire_after));
    if !chosen.is_empty() {
        info!(releases = chosen.len(), "retiring old releases, once; no stage starts until they are labelled");
    }
    for batch in chosen.chunks(1000) {
        let batch = apply::<ReleaseEvent>(hub, batch.iter().map(patch_for).collect()).await;
        releases.labelled.extend(batch.labelled);
        releases.has_failed_patches |= batch.has_failed_patches;
    }
    let release_of = |action: &ReleaseAction| action.status.as_ref().map(|_| release_of(action).to_owned());
    let actions = label_with_their_releases(hub, &releases.labelled, release_of).await?;
    releases.has_failed_patches |= actions.has_failed_patches;
    Ok(releases)
}

fn patch_for(release: &Chosen) -> (Key, Patch) {
    let patch = Patch::retire(release.release_name).only_at(release.version);
    (release.key.clone(), if release.is_sealed { patch.and_seal(&release.key.name) } else { patch })
}

impl UnlabelledReports {
    pub async fn label(self) {
        let release_of = |report: &PipelineRunReport| {
            report.owner_references().first().filter(|owner| owner.kind == "ReleaseEvent").map(|it| it.name.clone())
        };
        repeat_until_labelled(|| label_with_their_releases(&self.hub, &self.retired, release_of)).await;
        let marker = json!({"metadata": {"name": MARKER}});
        let created = self.hub.objects::<ConfigMap>(&self.hub_namespace).create::<ConfigMap>(&marker).await;
        log_failure(&created, "create ConfigMap", &MARKER);
    }
}

/// Labels the objects of kind `K` whose release is among `releases`. To save memory, the result's `labelled` is empty.
async fn label_with_their_releases<K: Object + Resource<DynamicType = ()>>(
    hub: &Client,
    releases: &BTreeSet<Key>,
    release_of: impl Fn(&K) -> Option<String>,
) -> Result<Pass, ApiError> {
    let patch_for = |object: K| {
        let release = release_of(&object).filter(|name| releases.contains(&object.key().sibling(name)))?;
        Some((object.key(), Patch::retire(&release).only_at(object.version())))
    };
    let list = || hub.objects::<K>("").pages::<Box<RawValue>>(retired::current());
    let (mut pages, mut has_progressed, mut pass) = (list(), false, Pass::default());
    while !releases.is_empty() {
        match pages.next().await {
            Ok(Some(page)) => {
                let page = apply::<K>(hub, readable(page).filter_map(patch_for).collect()).await;
                has_progressed |= !page.labelled.is_empty();
                pass.has_failed_patches |= page.has_failed_patches;
            }
            Ok(None) => break,
            // A list can be continued only for about five minutes.
            Err(error) if error.code() == Some(410) && has_progressed => (pages, has_progressed) = (list(), false),
            Err(error) => return Err(error),
        }
    }
    Ok(pass)
}

async fn apply<K: Resource<DynamicType = ()>>(hub: &Client, patches: Vec<(Key, Patch)>) -> Pass {
    let count = patches.len();
    let writes = futures::stream::iter(patches).map(|(key, patch)| async move {
        let result = hub.objects::<K>(&key.namespace).merge_patch::<PartialObjectMeta>(&key.name, patch.into()).await;
        log_failure(&result, "retire", &key);
        result.ok().map(|_| key)
    });
    let labelled: BTreeSet<_> =
        writes.buffer_unordered(CONCURRENT_WRITES).filter_map(std::future::ready).collect().await;
    Pass { has_failed_patches: labelled.len() < count, labelled }
}

async fn for_each<K: DeserializeOwned + Resource<DynamicType = ()>>(
    hub: &Client,
    mut add: impl FnMut(&K),
) -> Result<(), ApiError> {
    let mut pages = hub.objects::<K>("").pages(Selector::default());
    while let Some(page) = pages.next().await? {
        readable(page).for_each(|object| add(&object));
    }
    Ok(())
}

/// The watches leave out an object that cannot be read, so this does too.
fn readable<K: DeserializeOwned>(page: Vec<Box<RawValue>>) -> impl Iterator<Item = K> {
    page.into_iter().filter_map(|json| crate::runtime::later_version::decode(json.get()).ok())
}
