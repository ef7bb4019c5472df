//! Decides which of a calendar's finished releases to delete from the hub. The limits of a shared calendar apply to
//! each namespace by itself.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use super::previous::read_as_previous;
use super::stores::Stores;
use crate::api::labels::RELEASE_FINALIZER;
use crate::api::{EnvironmentStatus, Phase, PredecessorBinding, ReleaseCalendar, ReleaseEvent, RunAfter};
use crate::calendar::Offset;
use crate::release::{CalendarRef, sequence};
use crate::retired::{FinishOrder, Outline};
use crate::runtime::object::{Key, Object, Version};

/// The default history limits of a `ReleaseSchedule`, which are those of a CronJob.
const SUCCESSFUL_LIMIT: i32 = 3;
const FAILED_LIMIT: i32 = 1;

type Release<'a> = &'a Arc<ReleaseEvent>;

/// A finished release, whether or not it is retired.
struct Finished<'a> {
    key: Key,
    version: Version,
    order: FinishOrder,
    schedule: Option<&'a String>,
    phase: Phase,
    /// It counts towards the limits, but is not deleted.
    stays: bool,
}

/// Returns the releases to delete now, and when the next one expires if nothing changes.
pub fn expired_releases(
    stores: &Stores,
    used: &CalendarRef,
    calendar: &ReleaseCalendar,
    now: Timestamp,
) -> (BTreeMap<Key, Version>, Option<Timestamp>) {
    let history = calendar.spec.history.clone().unwrap_or_default();
    if history.keep.is_none() && history.ttl.is_none() && !stores.scheduled_releases_of_calendar.contains(used) {
        return Default::default();
    }
    let ttl = history.ttl.and_then(|ttl| Offset::duration(&ttl).ok());
    let (mut counts, mut expired, mut expiries) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
    for (position, release) in (0..).zip(finished_releases(stores, used, calendar)) {
        let expiry = ttl.and_then(|ttl| release.order.time().checked_add(ttl).ok());
        let is_past_its_schedules_limit = schedule_limit(stores, &release).is_some_and(|limit| {
            let count = counts.entry((release.schedule, release.phase == Phase::Completed)).or_insert(0);
            *count += 1;
            *count > limit
        });
        if is_past_its_schedules_limit
            || history.keep.is_some_and(|keep| position >= keep)
            || expiry.is_some_and(|expiry| expiry <= now)
        {
            expired.extend((!release.stays).then_some((release.key, release.version)));
        } else {
            expiries.extend(expiry);
        }
    }
    (expired, expiries.into_iter().min())
}

/// The last to finish comes first. There are none if a later version wrote one, since that may need any of the others.
fn finished_releases<'a>(stores: &'a Stores, used: &CalendarRef, calendar: &ReleaseCalendar) -> Vec<Finished<'a>> {
    let (mut all, retired) = (Vec::from_iter(stores.releases_of(used)), Vec::from_iter(stores.retired_of(used)));
    if all.iter().any(|it| it.execution().is_from_a_later_version())
        || retired.iter().any(|it| it.shared.is_from_a_later_version)
    {
        return Vec::new();
    }
    // A release that is being deleted must not count as the newest, or the ones before it would go too.
    all.retain(|release| !release.is_deleting() || !release.is_settled());
    let needed = still_needed(stores, calendar, &all);
    let of_release = |release: Release<'a>| {
        Some(Finished {
            key: release.key(),
            version: release.version(),
            order: FinishOrder::of(release)?,
            schedule: release.schedule(),
            phase: release.phase(),
            stays: needed.contains(release.run_key()) || may_be_unrecorded(release) || release.is_tracked_by_gitops(),
        })
    };
    let of_retired = |release: &'a Arc<Outline>| {
        Some(Finished {
            key: release.key(),
            version: release.version(),
            order: release.finish_order.filter(|_| release.shared.is_final && !release.shared.is_deleting)?,
            schedule: release.shared.schedule.as_ref(),
            phase: release.shared.phase,
            stays: release.shared.is_tracked_by_gitops,
        })
    };
    let mut finished = Vec::from_iter(all.iter().copied().filter_map(of_release));
    finished.extend(retired.into_iter().filter_map(of_retired));
    finished.sort_by_key(|release| Reverse(release.order));
    finished
}

/// Whether the `DeploymentRecord`, which is all that a rollback needs of a release, may not have it yet. A release from
/// an earlier version has no finalizer, and gets the sealed annotation once it is recorded.
fn may_be_unrecorded(release: &ReleaseEvent) -> bool {
    let has_run = release.execution().pipeline_runs.iter().any(|record| record.uid.is_some());
    release.has_finalizer(RELEASE_FINALIZER) || has_run && !release.has_sealed_annotation()
}

fn schedule_limit(stores: &Stores, release: &Finished) -> Option<i32> {
    let spec = &stores.release_schedules.get(&release.key.sibling(release.schedule?))?.spec;
    Some(match release.phase {
        Phase::Completed => spec.successful_history_limit.unwrap_or(SUCCESSFUL_LIMIT),
        _ => spec.failed_history_limit.unwrap_or(FAILED_LIMIT),
    })
}

/// The keys of the releases that something may still read.
fn still_needed<'a>(stores: &Stores, calendar: &ReleaseCalendar, all: &[Release<'a>]) -> BTreeSet<&'a str> {
    let unsettled = || all.iter().filter(|release| !release.is_settled());
    let awaited_names: BTreeSet<_> = unsettled().flat_map(|release| names_yet_to_bind(release)).collect();
    let busy_groups: BTreeSet<_> = unsettled().filter_map(|release| release.group_name()).collect();
    let is_in_an_open_group = |release: &ReleaseEvent| {
        release.group_name().is_some_and(|name| {
            let group = stores.groups.get(&release.key().sibling(name));
            busy_groups.contains(name)
                || group.is_some_and(|group| {
                    !group.phase().is_finished()
                        || group.execution().has_work_left()
                        || group.execution().is_from_a_later_version()
                })
        })
    };

    let (mut needed, mut series_by_name) = (BTreeSet::new(), BTreeMap::<_, Vec<Release>>::new());
    for &release in all {
        let name = release.status.as_ref().map_or("", |status| status.release_name.as_str());
        series_by_name.entry(name).or_default().push(release);
        let is_needed = stores.successors_of_release.contains(&release.key())
            || awaited_names.contains(name)
            || is_in_an_open_group(release)
            || is_newest_in_an_environment(release)
            || !release.notifications().is_empty();
        if is_needed {
            needed.insert(release.run_key());
        }
    }
    for mut series in series_by_name.into_values() {
        series.sort_by_key(|release| sequence(release));
        let kept = newest_and_latest(&series).chain(read_as_previous(&series, calendar));
        needed.extend(kept.map(|release| release.run_key()));
    }
    needed
}

/// The names in the release's `runAfter` of which any release in its own calendar may still become the predecessor. In
/// another calendar the hub picks the latest of a name, which always stays.
fn names_yet_to_bind(release: &ReleaseEvent) -> impl Iterator<Item = &str> {
    let (own, has_started) = (CalendarRef::of(release), !release.execution().pipeline_runs.is_empty());
    let is_in_own_calendar = move |entry: &&RunAfter| {
        entry.namespace.as_ref().is_none_or(|namespace| *namespace == own.namespace)
            && entry.calendar.as_ref().is_none_or(|calendar| CalendarRef::new(&own.namespace, calendar) == own)
    };
    let is_fixed = |entry: &RunAfter| {
        let is_for_it = |binding: &PredecessorBinding| {
            (&binding.name, &binding.namespace, &binding.calendar) == (&entry.name, &entry.namespace, &entry.calendar)
        };
        release.status.iter().flat_map(|status| &status.run_after).any(|binding| binding.fixed && is_for_it(binding))
    };
    let entries = release.spec.run_after.iter().filter(is_in_own_calendar);
    entries.filter(move |entry| !has_started && !is_fixed(entry)).map(|entry| entry.name.as_str())
}

/// Such a release can be retried and rolled back there, even if it is superseded.
fn is_newest_in_an_environment(release: &ReleaseEvent) -> bool {
    release.overtaken_by().is_none() && release.execution().environments.iter().any(EnvironmentStatus::is_newest)
}

/// `series` is oldest first. Returns the newest release, and the one that a `runAfter` would choose.
fn newest_and_latest<'a>(series: &[Release<'a>]) -> impl Iterator<Item = Release<'a>> {
    let candidates = series.iter().copied().filter(|it| it.phase() != Phase::Superseded && it.is_ordinary());
    series.last().copied().into_iter().chain(candidates.max_by_key(|it| (it.time(), sequence(it))))
}
