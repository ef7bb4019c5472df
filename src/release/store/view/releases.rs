//! Reading releases, groups and actions, and the series that releases form.

use std::sync::Arc;

use kube::ResourceExt;

use super::View;
use crate::api::{Owner, OwnerKind, ReleaseAction, ReleaseEvent, ReleaseGroup};
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::dependency::Dependency;
use crate::release::model::series::{GroupKey, Rank, SeriesKey};
use crate::runtime::index::Index;
use crate::runtime::object::{Key, Object};
use crate::tekton::Run;

impl<'a> View<'a> {
    pub fn highest_retired_sequence(&self, series: &SeriesKey) -> i64 {
        self.stores.retired_sequences.highest(series)
    }

    /// `None` for a retired release too.
    pub fn release(&self, key: &Key) -> Option<&'a Arc<ReleaseEvent>> {
        self.depend_on(Dependency::Release(key.clone())).releases.get(key)
    }

    /// Reads a release without depending on it. The caller must say why it need not be woken by a change.
    pub fn release_untracked(&self, key: &Key) -> Option<&'a Arc<ReleaseEvent>> {
        self.stores.releases.get(key)
    }

    pub fn group(&self, key: &Key) -> Option<&'a Arc<ReleaseGroup>> {
        self.depend_on(Dependency::Group(key.clone())).groups.get(key)
    }

    pub fn action(&self, key: &Key) -> Option<&'a Arc<ReleaseAction>> {
        self.depend_on(Dependency::Action(key.clone())).actions.get(key)
    }

    /// The release or group that created the run. `None` if that has been deleted.
    pub fn owner_of(&self, run: &Run) -> Option<Owner> {
        // The run has its owner's key in a label, and its name in an annotation. Tekton's users edit annotations more
        // freely than labels, so the key decides.
        let by_key = self.stores.owners.get(&run.key.sibling(&run.identity.key)).next().cloned();
        let (kind, key) = by_key.unwrap_or_else(|| (run.identity.owner_kind, run.key.sibling(&run.identity.owner)));
        let owner = match kind {
            OwnerKind::Release => Owner::Release(self.release(&key)?.clone()),
            OwnerKind::Group => Owner::Group(self.group(&key)?.clone()),
        };
        (owner.run_key() == run.identity.key).then_some(owner)
    }

    /// The whole series, oldest first. Only the changes that [`Dependency::Series`] covers wake the caller.
    pub fn series(&self, series: &SeriesKey) -> impl DoubleEndedIterator<Item = &'a Arc<ReleaseEvent>> + use<'a> {
        let stores = self.depend_on(Dependency::Series(series.clone()));
        stores.series.get(series).filter_map(|rank| stores.releases.get(&rank.key))
    }

    /// The releases before `rank`, nearest first. The caller depends only on those that it takes from the iterator, so
    /// a release in a long queue is woken only by the one ahead of it.
    pub fn older(&self, series: &SeriesKey, rank: &Rank) -> impl Iterator<Item = &'a Arc<ReleaseEvent>> {
        self.stores.series.before(series, rank).rev().filter_map(|rank| self.release(&rank.key))
    }

    /// The releases after `rank`, nearest first. The caller depends on those that it takes from the iterator and, if it
    /// comes to the end, on the series, which may grow.
    pub fn newer(&self, series: &SeriesKey, rank: &Rank) -> impl Iterator<Item = &'a Arc<ReleaseEvent>> {
        let mut last = rank.clone();
        std::iter::from_fn(move || {
            let Some(next) = self.next_newer(series, &last) else {
                self.depend_on(Dependency::Series(series.clone()));
                return None;
            };
            last = Rank::of(next);
            Some(next)
        })
    }

    /// The first release after `rank`.
    pub fn next_newer(&self, series: &SeriesKey, rank: &Rank) -> Option<&'a Arc<ReleaseEvent>> {
        self.release(&self.stores.series.next_after(series, rank)?.key)
    }

    /// Like [`Self::older`], without the releases that have been overtaken. The caller must read with
    /// [`Self::release`] each one that it waits for.
    pub fn older_not_overtaken_untracked(
        &self,
        series: &SeriesKey,
        rank: &Rank,
    ) -> impl Iterator<Item = &'a Arc<ReleaseEvent>> + use<'a> {
        let stores = self.stores;
        stores.not_overtaken.before(series, rank).rev().filter_map(|rank| stores.releases.get(&rank.key))
    }

    /// The releases of the series that have not been overtaken, oldest first. The caller must read with
    /// [`Self::release`] each one that it waits for.
    pub fn not_overtaken_untracked(&self, series: &SeriesKey) -> impl Iterator<Item = &'a Arc<ReleaseEvent>> + use<'a> {
        let stores = self.stores;
        stores.not_overtaken.get(series).filter_map(|rank| stores.releases.get(&rank.key))
    }

    /// The releases with the series' namespace and release name that use another calendar, and have not been
    /// overtaken. The caller must read with [`Self::release`] each one that it waits for.
    pub fn in_other_calendars_untracked(&self, series: &SeriesKey) -> impl Iterator<Item = &'a Arc<ReleaseEvent>> {
        let stores = self.stores;
        let others = series_named(&stores.not_overtaken, series.name_key()).filter(move |other| *other != series);
        others.flat_map(|other| stores.not_overtaken.get(other)).filter_map(|rank| stores.releases.get(&rank.key))
    }

    /// The releases with this namespace and release name, whatever their calendar. Only the changes that
    /// [`Dependency::Series`] covers wake the caller.
    pub fn releases_named(&self, name: &Key) -> impl Iterator<Item = &'a Arc<ReleaseEvent>> + use<'a> {
        let stores = self.depend_on(Dependency::ReleaseName(name.clone()));
        let all = series_named(&stores.series, name.clone()).flat_map(|series| stores.series.get(series));
        all.filter_map(|rank| stores.releases.get(&rank.key))
    }

    /// The releases that are bound to this predecessor, and can still run. The caller depends on those that it takes.
    pub fn successors_of(&self, predecessor: &Key) -> impl Iterator<Item = &'a Arc<ReleaseEvent>> {
        self.stores.successors.get(predecessor).filter_map(|key| self.release(key))
    }

    /// Whether the run with this namespace and UID has yet to get a report that shows its end.
    pub fn awaits_report(&self, run: &Key) -> bool {
        let stores = self.depend_on(Dependency::FinalReport(run.clone()));
        stores.reports.is_some() && !stores.final_reports.contains(run)
    }

    /// The runs of the series that may still be active, including those of deleted releases.
    pub fn unfinished_runs(&self, series: &SeriesKey) -> impl Iterator<Item = &'a Arc<Run>> {
        self.depend_on(Dependency::RunsOfSeries(series.clone()))
            .unfinished_runs
            .get(series)
            .filter_map(|key| self.run(key))
    }

    /// The series of the same release name in other calendars that have [`Self::unfinished_runs`].
    pub fn other_calendars_with_unfinished_runs(&self, series: &SeriesKey) -> impl Iterator<Item = &'a SeriesKey> {
        series_named(&self.stores.unfinished_runs, series.name_key()).filter(move |other| *other != series)
    }

    /// The unfinished releases with this calendar and `spec.group`.
    pub fn unfinished_releases_with(
        &self,
        group_key: &GroupKey,
    ) -> impl Iterator<Item = &'a Arc<ReleaseEvent>> + use<'a> {
        let stores = self.depend_on(Dependency::GroupCandidates(group_key.clone()));
        stores.unfinished_by_group_key.get(group_key).filter_map(|key| stores.releases.get(key))
    }

    /// The `ReleaseGroup`s with this calendar and `spec.group`.
    pub fn groups_with(&self, group_key: &GroupKey) -> impl Iterator<Item = &'a Arc<ReleaseGroup>> + use<'a> {
        let stores = self.depend_on(Dependency::Groups(group_key.clone()));
        stores.groups_by_key.get(group_key).filter_map(|key| stores.groups.get(key))
    }

    /// The actions on the release that have no status yet, oldest first. This notes no dependency, since each new
    /// action wakes its release anyway, even a finished one.
    pub fn undecided_actions(&self, release: &Key) -> Vec<&'a Arc<ReleaseAction>> {
        let mut actions: Vec<_> =
            self.stores.undecided_actions.get(release).filter_map(|key| self.stores.actions.get(key)).collect();
        actions.sort_by_key(|action| (action.creation_timestamp(), action.version()));
        actions
    }

    /// The releases that have forwarded an action to the group.
    pub fn releases_forwarding_to(&self, group: &Key) -> impl Iterator<Item = &'a Arc<ReleaseEvent>> + use<'a> {
        let stores = self.depend_on(Dependency::ActionsForwardedTo(group.clone()));
        stores.forwarded_actions.get(group).filter_map(|key| stores.releases.get(key))
    }

    /// All groups of a calendar. The rollback of a shared stage reads them, and need not be woken: it uses what is
    /// known when its run is created.
    pub fn groups_untracked(&self, calendar: &CalendarRef) -> impl Iterator<Item = &'a Arc<ReleaseGroup>> {
        self.stores.groups.with_name_prefix(calendar.sibling("")).filter(|group| group.spec.calendar == calendar.name())
    }

    /// Finds a group in the namespace by scanning all groups. This is for actions whose release is gone, which are too
    /// rare to need an index.
    pub fn find_group(&self, namespace: &str, test: impl Fn(&ReleaseGroup) -> bool) -> Option<&'a Arc<ReleaseGroup>> {
        let mut groups = self.stores.groups.objects();
        self.group(&groups.find(|group| group.metadata.namespace.as_deref() == Some(namespace) && test(group))?.key())
    }
}

/// The series in `index` with this namespace and release name.
fn series_named<V: Clone + Ord>(index: &Index<SeriesKey, V>, name: Key) -> impl Iterator<Item = &SeriesKey> {
    let calendar = CalendarRef { namespace: name.namespace.clone(), key: Key::default() };
    let from_the_first = index.keys_from(SeriesKey { name: name.name.clone(), calendar });
    from_the_first.take_while(move |series| series.name == name.name && series.calendar.namespace == name.namespace)
}
