//! Comparing two releases, with whichever of their revisions the user may read.

use std::sync::Arc;

use kube::ResourceExt;

use super::client::NamespacedClient;
use super::difference::format_differences;
use crate::api::{ReleaseCalendar, ReleaseEvent, ReleaseRevision};
use crate::cli::error::Error;
use crate::cli::output::escape_controls;
use crate::cli::{lookup, names};
use crate::release::CalendarRef;
use crate::release::overview::latest_revision;
use crate::release::versions::{Comparison, Contents, Place, compare, release_name, version_label};

/// A fleet with more releases than this in one place is summed up, and not compared one by one.
const MAX_COMPARED: usize = 3;

/// `revisions` are those that the caller has read already, from the archive.
pub async fn compare_with_revisions(
    hub: Option<&NamespacedClient<'_>>,
    (from, to): (&Contents, &Contents),
    mut revisions: Vec<Arc<ReleaseRevision>>,
) -> Comparison {
    for name in from.differing_revisions(to) {
        if let Some(hub) = hub.filter(|_| revisions.iter().all(|known| known.name_any() != *name)) {
            let found = lookup::try_get::<ReleaseRevision>(&hub.client, &hub.cluster.hub_namespace.0, name).await;
            revisions.extend(found.ok().flatten());
        }
    }
    compare(from, to, &revisions)
}

pub fn comparison_text(Comparison { differences, notes }: &Comparison) -> String {
    let same = if differences.is_empty() { "  Nothing differs.\n" } else { "" };
    let notes = String::from_iter(notes.iter().map(|note| format!("  note: {}\n", escape_controls(note))));
    format!("{same}{}{notes}", format_differences(differences))
}

/// Such as `checkout-x7k2p (1.4.2)`.
pub fn title(contents: &Contents) -> String {
    let version = contents.version.as_ref().map(|version| format!(" ({version})")).unwrap_or_default();
    escape_controls(&format!("{}{version}", contents.release))
}

/// How the release differs from what is now in the environment of `stage` or, in a calendar without any, at that stage.
pub async fn difference_from_deployed(
    hub: &NamespacedClient<'_>,
    (release, calendar): (&ReleaseEvent, Option<&ReleaseCalendar>),
    stage: &str,
) -> Result<String, Error> {
    let found = names::read_named(&hub.client, &hub.namespace, &release_name(release)).await?;
    let known = found.iter().find(|known| known.history.calendar == CalendarRef::of(release));
    let environment = release.status.as_ref().and_then(|status| status.environment_of(stage));
    let Some((known, place)) = known.and_then(|it| Some((it, it.status.place_of(stage, environment)?))) else {
        return Ok(String::new());
    };
    let mut candidate = Contents::of_release(release);
    candidate.revision = candidate.revision.take().or_else(|| latest_revision(calendar?).cloned());
    let mut text = current_versions(place);
    let mut there = Vec::from_iter(place.counted().filter(|it| it.certain && it.key != release.run_key()));
    there.sort_by_key(|deployed| &deployed.key);
    there.dedup_by_key(|deployed| &deployed.key);
    there.sort_by_key(|deployed| std::cmp::Reverse(deployed.since));
    for deployed in there.into_iter().take(MAX_COMPARED) {
        let Some(old) = Contents::of_deployed(&known.history, deployed).map(|it| it.limited_to_results_of(&candidate))
        else {
            continue;
        };
        let comparison = compare_with_revisions(Some(hub), (&old, &candidate), Vec::new()).await;
        let new = escape_controls(version_label(&candidate.version, &candidate.release));
        text += &format!("From {} to {new}:\n{}", title(&old), comparison_text(&comparison));
    }
    Ok(text)
}

fn current_versions(place: &Place) -> String {
    let has =
        if place.workers.is_empty() { "nothing on record".into() } else { place.versions_text(jiff::Timestamp::now()) };
    format!("\n{}\n", escape_controls(&format!("Now in {} {}: {has}", place.kind, place.name)))
}
