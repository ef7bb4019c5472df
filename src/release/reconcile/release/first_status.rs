//! The status fields that are fixed when the hub first sees a release, and the label for a re-created one.

use std::sync::Arc;

use jiff::Timestamp;

use crate::api::{ReleaseEvent, ReleaseEventStatus};
use crate::release::model::series::{Rank, SeriesKey, sequence};
use crate::release::model::upgrade::UNKNOWN_STAGE;
use crate::release::model::writes::{ReleaseMetadata, Write};
use crate::release::store::view::View;
use crate::runtime::conditions::whole_seconds;
use crate::runtime::object::Object;

/// The write that adds the held label to a re-created release. Without it, each release from a backup tool that drops
/// statuses would run again. The label is added only before the first status, so once a user removes it, it stays off.
pub fn hold_if_recreated(release: &Arc<ReleaseEvent>) -> Option<Write> {
    let metadata = ReleaseMetadata::of(release);
    let needs_label = release.status.is_none() && release.is_recreated() && !metadata.is_held;
    needs_label.then(|| Write::Metadata(release.clone(), ReleaseMetadata { is_held: true, ..metadata }))
}

/// The stored status, with the fields that are set on first sight filled in. `None` while an older release of the same
/// name has no `status.sequence` yet.
pub(super) fn initial_status(view: &View, release: &ReleaseEvent, now: Timestamp) -> Option<ReleaseEventStatus> {
    let (mut status, series) = (release.status.clone().unwrap_or_default(), SeriesKey::of(release));
    if status.sequence.is_none() {
        status.sequence = Some(next_number(view, &series, &Rank::of(release))?);
        status.arrival = status.arrival.or_else(|| arrival(view, &series, release));
    }
    if status.execution.format.is_none() && !status.phase.is_finished() {
        status.conditions.retain(|condition| condition.type_ != UNKNOWN_STAGE);
    }
    // This is the last moment to tell whether it is still the same pause, since `observedGeneration` is about to move.
    status.pause_action = release.pause_record().map(|record| record.uid.clone());
    status.recreated = release.is_recreated();
    status.key = release.run_key().to_owned();
    status.release_name = series.name;
    let first_seen = status.first_seen.get_or_insert_with(|| whole_seconds(now)).clone();
    status.time.get_or_insert(release.spec.time.map_or(first_seen, |time| whole_seconds(time.0)));
    Some(status)
}

/// Releases of one name are numbered one at a time, in the order of their creation. A watch delivers them in that order
/// too, so every hub replica gives the same numbers. A release that goes back reaches the cache with the reply to its
/// creation, so it may share its number with one created at that moment. [`Rank`] then orders the two by name, and the
/// order of deployments comes from `status.goBack.order`.
fn next_number(view: &View, series: &SeriesKey, rank: &Rank) -> Option<i64> {
    let ahead = view.older(series, rank).next().map_or(Some(0), |ahead| sequence(ahead))?;
    Some(ahead.max(view.highest_retired_sequence(series)).saturating_add(1))
}

/// The release's `resourceVersion`, unless the release before it has that much. An edit of that one, before the hub saw
/// either, must not put its deployments after this one's.
fn arrival(view: &View, series: &SeriesKey, release: &ReleaseEvent) -> Option<i64> {
    let ahead = view.older(series, &Rank::of(release)).next().and_then(|ahead| ahead.status.as_ref()?.arrival);
    i64::try_from(release.version().0).ok().max(ahead.map(|ahead| ahead.saturating_add(1)))
}
