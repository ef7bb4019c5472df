//! Comparing two releases, with whichever of their revisions the user may read.

use std::sync::Arc;

use kube::ResourceExt;

use super::client::NamespacedClient;
use super::lookup;
use super::observed::ObservedRelease;
use crate::api::ReleaseRevision;
use crate::release::CalendarRef;
use crate::release::overview::latest_revision;
use crate::release::versions::{Comparison, Contents, KnownName, compare, version_label};

/// A fleet with more releases than this in one place is summed up, and not compared one by one.
const MAX_COMPARED: usize = 3;

/// `revisions` are those that the caller has read already, from the archive.
pub async fn compare_with_revisions(
    hub: Option<&NamespacedClient>,
    (from, to): (&Contents, &Contents),
    mut revisions: Vec<Arc<ReleaseRevision>>,
) -> Comparison {
    for name in from.differing_revisions(to) {
        if let Some(hub) = hub.filter(|_| revisions.iter().all(|known| known.name_any() != *name)) {
            let found = lookup::try_get::<ReleaseRevision>(&hub.client, &hub.hub_namespace, name).await;
            revisions.extend(found.ok().flatten());
        }
    }
    compare(from, to, &revisions)
}

/// Such as `From checkout-hbx6b (1.4.1) to checkout-x7k2p (1.4.2)`.
pub fn comparison_title(from: &Contents, to: &Contents) -> String {
    format!("From {} to {}", title(from), title(to))
}

fn title(contents: &Contents) -> String {
    let version = contents.version.as_ref().map(|version| format!(" ({version})")).unwrap_or_default();
    format!("{}{version}", contents.release)
}

pub struct ChangeFromDeployed {
    /// Such as `Now in environment production: 1.4.1 (3d)`.
    pub now: String,
    /// One for each release that is there, with its title.
    pub comparisons: Vec<(String, Comparison)>,
}

/// How the release differs from what is now in the environment of `stage` or, in a calendar without any, at that stage.
/// `names` has the release's name. `None` for a stage that deploys nothing.
pub async fn change_from_deployed(
    hub: &NamespacedClient,
    names: &[KnownName],
    ObservedRelease { release, calendar }: &ObservedRelease,
    stage: &str,
) -> Option<ChangeFromDeployed> {
    let known = names.iter().find(|known| known.history.calendar == CalendarRef::of(release))?;
    let place =
        known.status.place_of(stage, release.status.as_ref().and_then(|status| status.environment_of(stage)))?;
    let mut candidate = Contents::of_release(release);
    candidate.revision = candidate.revision.take().or_else(|| latest_revision(calendar.as_ref()?).cloned());
    let mut there = Vec::from_iter(place.counted().filter(|it| it.certain && it.key != release.run_key()));
    there.sort_by_key(|deployed| &deployed.key);
    there.dedup_by_key(|deployed| &deployed.key);
    there.sort_by_key(|deployed| std::cmp::Reverse(deployed.since));
    let mut comparisons = Vec::new();
    for deployed in there.into_iter().take(MAX_COMPARED) {
        let Some(old) = Contents::of_deployed(&known.history, deployed).map(|it| it.limited_to_results_of(&candidate))
        else {
            continue;
        };
        let title = format!("From {} to {}", title(&old), version_label(&candidate.version, &candidate.release));
        comparisons.push((title, compare_with_revisions(Some(hub), (&old, &candidate), Vec::new()).await));
    }
    let has =
        if place.workers.is_empty() { "nothing on record".into() } else { place.versions_text(jiff::Timestamp::now()) };
    Some(ChangeFromDeployed { now: format!("Now in {} {}: {has}", place.kind, place.name), comparisons })
}
