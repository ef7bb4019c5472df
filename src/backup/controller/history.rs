//! Decides which of a calendar's finished releases to delete from the hub. The limits of a shared calendar apply to
//! each namespace by itself.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use super::stores::Stores;
use crate::api::labels::RELEASE_FINALIZER;
use crate::api::{EnvironmentStatus, Phase, PredecessorBinding, ReleaseCalendar, ReleaseEvent, RunAfter};
use crate::calendar::Offset;
use crate::release::overview::finished_at;
use crate::release::{CalendarRef, sequence};
use crate::runtime::object::Object;
use crate::schedule::schedule_of;

/// The default history limits of a `ReleaseSchedule`, which are those of a CronJob.
const SUCCESSFUL_LIMIT: i32 = 3;
const FAILED_LIMIT: i32 = 1;

/// The labels and annotations by which Argo CD and Flux track the objects that they would recreate.
const GITOPS_KEYS: [&str; 5] = [
    "argocd.argoproj.io/tracking-id",
    "argocd.argoproj.io/instance",
    "app.kubernetes.io/instance",
    "kustomize.toolkit.fluxcd.io/name",
    "helm.toolkit.fluxcd.io/name",
];

type Release<'a> = &'a Arc<ReleaseEvent>;

/// Returns the releases to delete now, and when the next one expires if nothing changes.
pub fn expired_releases<'a>(
    stores: &'a Stores,
    used: &CalendarRef,
    calendar: &ReleaseCalendar,
    now: Timestamp,
) -> (Vec<Release<'a>>, Option<Timestamp>) {
    let history = calendar.spec.history.clone().unwrap_or_default();
    if history.keep.is_none() && history.ttl.is_none() && !stores.scheduled_releases_of_calendar.contains(used) {
        return (Vec::new(), None);
    }
    let mut all: Vec<_> = stores.releases_of(used).collect();
    // A release that a later version wrote may need any of the others.
    if all.iter().any(|release| release.execution().is_from_a_later_version()) {
        return (Vec::new(), None);
    }
    // A release that is being deleted must not count as the newest, or the ones before it would go too.
    all.retain(|release| release.metadata.deletion_timestamp.is_none() || !release.is_settled());
    let settled = all.iter().copied().filter(|release| release.is_settled());
    let mut finished: Vec<_> = settled.filter_map(|release| Some((finished_at(release)?, release))).collect();
    finished.sort_by_key(|(time, release)| Reverse((*time, release.created(), sequence(release))));

    let ttl = history.ttl.and_then(|ttl| Offset::duration(&ttl).ok());
    let (needed, mut counts) = (still_needed(stores, calendar, &all), BTreeMap::new());
    let (mut expired, mut expiries) = (Vec::new(), Vec::new());
    for (position, (time, release)) in (0..).zip(finished) {
        let expiry = ttl.and_then(|ttl| time.checked_add(ttl).ok());
        let is_past_its_schedules_limit = schedule_limit(stores, release).is_some_and(|limit| {
            let count = counts.entry((schedule_of(release), release.phase() == Phase::Completed)).or_insert(0);
            *count += 1;
            *count > limit
        });
        if is_past_its_schedules_limit
            || history.keep.is_some_and(|keep| position >= keep)
            || expiry.is_some_and(|expiry| expiry <= now)
        {
            let stays = needed.contains(release.run_key()) || release.has_finalizer(RELEASE_FINALIZER);
            expired.extend((!stays && !is_tracked_by_gitops(release)).then_some(release));
        } else {
            expiries.extend(expiry);
        }
    }
    (expired, expiries.into_iter().min())
}

fn schedule_limit(stores: &Stores, release: &ReleaseEvent) -> Option<i32> {
    let spec = &stores.release_schedules.get(&schedule_of(release)?)?.spec;
    Some(match release.phase() {
        Phase::Completed => spec.successful_history_limit.unwrap_or(SUCCESSFUL_LIMIT),
        _ => spec.failed_history_limit.unwrap_or(FAILED_LIMIT),
    })
}

/// A scheduled release never counts: its template often has the chart's labels, but no tool tracks the release.
fn is_tracked_by_gitops(release: &ReleaseEvent) -> bool {
    let has = |key: &&str| release.labels().contains_key(*key) || release.annotations().contains_key(*key);
    schedule_of(release).is_none() && GITOPS_KEYS.iter().any(has)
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
    let can_roll_back = calendar.spec.pipelines.iter().any(|stage| stage.rollback_name().is_some());
    for mut series in series_by_name.into_values() {
        series.sort_by_key(|release| Reverse(sequence(release)));
        needed.extend(still_needed_in_series(&series, can_roll_back).map(|release| release.run_key()));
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

/// `series` is newest first. Returns the newest release, the one that a `runAfter` would choose, and each that is
/// `_previous` to the next release or to one that can still run something.
fn still_needed_in_series<'a>(series: &[Release<'a>], can_roll_back: bool) -> impl Iterator<Item = Release<'a>> {
    let latest = series
        .iter()
        .copied()
        .filter(|it| it.phase() != Phase::Superseded && it.is_ordinary())
        .max_by_key(|it| (it.time(), sequence(it)));
    let mut is_wanted = true;
    let previous = series.iter().copied().filter(move |release| {
        let is_previous = is_wanted && release.is_deployed();
        let can_run = !release.is_settled()
            || release.overtaken_by().is_none() && (can_roll_back || release.phase() != Phase::Completed);
        is_wanted = is_wanted && !is_previous || can_run;
        is_previous
    });
    series.first().copied().into_iter().chain(latest).chain(previous)
}
