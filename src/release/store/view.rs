//! The only way for a plan to read the [`Stores`].
//!
//! The view notes each read as a [`Dependency`], so an object is planned again exactly when something that its last
//! plan read has changed. The methods named `…_untracked` do not note what they return.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;

use super::calendar::Calendar;
use super::stores::Stores;
use crate::api::{
    BackupBucket, ClusterPlacementPolicy, DeploymentRecord, EnvironmentEntry, Owner, OwnerKind, Pin, PlacementPolicy,
    Reason, ReleaseAction, ReleaseCalendar, ReleaseEvent, ReleaseFreeze, ReleaseGroup, SchedulerWebhook,
    SchedulingProfile, Stage, WorkerCluster, labels,
};
use crate::fleet::{Denial, Health, RunKey};
use crate::follower::{Definitions, WorkerNamespace};
use crate::placement::{Worker, WorkerIndex};
use crate::release::model::admission_policies::AdmissionPolicies;
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::definition::{Definition, revision_not_found};
use crate::release::model::dependency::Dependency;
use crate::release::model::key::ReconcileKey;
use crate::release::model::revisions::Revisions;
use crate::release::model::series::{GroupKey, Rank, SeriesKey};
use crate::release::model::slots::Slots;
use crate::release::model::templates::{TemplateSource, Templates};
use crate::release::model::wait::{Because, Blocked};
use crate::release::model::watches::Watched;
use crate::runtime::cache::Cache;
use crate::runtime::index::Index;
use crate::runtime::object::{Key, Object};
use crate::runtime::object_watch::Lookup;
use crate::runtime::watch_health::WatchHealth;
use crate::tekton::Run;

type Labels = BTreeMap<String, String>;

/// Read access to the stores for one plan.
pub struct View<'a> {
    stores: &'a Stores,
    dependencies: RefCell<BTreeSet<Dependency>>,
}

impl<'a> View<'a> {
    pub fn new(stores: &'a Stores) -> Self {
        Self { stores, dependencies: RefCell::default() }
    }

    /// Everything that the plan has read.
    pub fn into_dependencies(self) -> BTreeSet<Dependency> {
        self.dependencies.into_inner()
    }

    pub fn hub_id(&self) -> &'a str {
        &self.stores.hub_id
    }

    pub fn console_url(&self) -> Option<&'a str> {
        self.stores.console_url.as_deref()
    }

    pub fn default_cluster(&self) -> Option<&'a str> {
        self.stores.default_cluster.as_deref()
    }

    pub fn highest_retired_sequence(&self, series: &SeriesKey) -> i64 {
        self.stores.retired_sequences.highest(series)
    }

    pub fn retire_after(&self) -> Option<Duration> {
        self.stores.retire_after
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

    /// The calendar as it is now.
    pub fn calendar(&self, reference: &CalendarRef) -> Result<Calendar<'a>, Blocked> {
        let key = &reference.key;
        let stores = self.depend_on(Dependency::Calendar(key.clone()));
        let live = stores.calendars.get(key).filter(|object| reference.may_use(object)).zip(stores.timetables.get(key));
        let definition = live.and(stores.definitions.get(key)).ok_or_else(|| {
            // "Missing" and "not shared" get the same message, so that a tenant cannot probe for another's calendars.
            Reason::CalendarNotFound.because(match reference.is_in_another_namespace() {
                true => {
                    format!("ReleaseCalendar {key} does not exist, or is not labelled {}: \"true\"", labels::SHARED)
                }
                false => format!("ReleaseCalendar {key} does not exist: create it"),
            })
        })?;
        Ok(Calendar { definition, spec: &definition.spec, live })
    }

    /// The calendar as it was sealed in `revision` or, for `None`, as it is now.
    pub fn calendar_at(&self, reference: &CalendarRef, revision: Option<&String>) -> Result<Calendar<'a>, Blocked> {
        let now = self.calendar(reference);
        let is_unchanged = |name: &&String| {
            now.as_ref().is_ok_and(|now| now.definition.name == **name && now.definition.check_complete().is_ok())
        };
        let Some(name) = revision.filter(|name| !is_unchanged(name)) else { return now };
        let definition =
            self.revisions(name).definition(name).ok_or_else(|| revision_not_found("ReleaseRevision", name))?;
        Ok(Calendar { definition, spec: &definition.spec, live: now.ok().and_then(|now| now.live) })
    }

    /// The calendar with the definition that the release is sealed with, if it is sealed.
    pub fn calendar_of(&self, release: &ReleaseEvent) -> Result<Calendar<'a>, Blocked> {
        self.calendar_at(&CalendarRef::of(release), release.execution().revision.as_ref())
    }

    /// The definition that the release is sealed with. This notes no dependency, since a revision never changes.
    pub fn sealed_definition_untracked(&self, release: &ReleaseEvent) -> Option<&'a Definition> {
        self.stores.revisions.definition(release.execution().revision.as_ref()?)
    }

    /// The release's stages. Empty if its calendar or revision is missing.
    pub fn stages_of(&self, release: &ReleaseEvent) -> &'a [Stage] {
        self.calendar_of(release).map_or(&[], |calendar| &calendar.spec.pipelines)
    }

    /// All revisions. The caller depends only on the one called `name`, and must read no other.
    pub fn revisions(&self, name: &str) -> &'a Revisions {
        &self.depend_on(Dependency::Revision(name.to_owned())).revisions
    }

    pub fn hub_namespace(&self) -> &'a str {
        &self.stores.revisions.namespace
    }

    pub fn deployment_record(&self, series: &SeriesKey) -> Option<&'a Arc<DeploymentRecord>> {
        self.depend_on(Dependency::DeploymentRecord(series.deployment_record_key()))
            .deployment_records
            .get(&series.deployment_record_key())
    }

    /// The last entry into the environment. What the releases have deployed does not wake the caller.
    pub fn environment_entry(&self, series: &SeriesKey, environment: &str) -> Option<&'a EnvironmentEntry> {
        let key = series.deployment_record_key();
        self.depend_on(Dependency::EnvironmentEntries(key.clone())).deployment_records.get(&key)?.entry(environment)
    }

    /// The pins of the series. What the releases have deployed does not wake the caller.
    pub fn pins(&self, series: &SeriesKey) -> &'a [Pin] {
        let key = series.deployment_record_key();
        let record = self.depend_on(Dependency::EnvironmentEntries(key.clone())).deployment_records.get(&key);
        record.map_or(&[], |record| &record.spec.pins)
    }

    /// See [`DeploymentRecord::releases_in_place`].
    pub fn releases_in_place(&self, series: &SeriesKey) -> impl Iterator<Item = &'a String> + use<'a> {
        let key = series.deployment_record_key();
        let record = self.depend_on(Dependency::EnvironmentEntries(key.clone())).deployment_records.get(&key);
        record.into_iter().flat_map(|record| record.releases_in_place())
    }

    /// Finds a record by scanning the namespace's. This is for an Unpin, whose release may be gone.
    pub fn find_deployment_record(
        &self,
        namespace: &str,
        test: impl Fn(&DeploymentRecord) -> bool,
    ) -> Option<&'a Arc<DeploymentRecord>> {
        let record = self.stores.deployment_records.with_name_prefix(Key::new(namespace, "")).find(|it| test(it))?;
        self.depend_on(Dependency::DeploymentRecord(record.key()));
        Some(record)
    }

    /// Fails unless the hub's config has this metric provider, and lets the namespace use it.
    pub fn check_provider(&self, name: &str, namespace: &str) -> Result<(), String> {
        self.stores.providers.iter().try_for_each(|providers| providers.get(name, namespace).map(drop))
    }

    /// The followed definitions. The caller depends only on those of `namespace`. The first call starts their watches.
    pub fn followed(&self, namespace: &str) -> &'a Definitions {
        self.depend_on(Dependency::FollowedIn(namespace.to_owned()));
        &self.depend_on(Dependency::Followed).followed
    }

    /// The first call starts the watches on these policies.
    pub fn admission_policies(&self) -> &'a AdmissionPolicies {
        &self.depend_on(Dependency::AdmissionPolicies).admission_policies
    }

    /// Whether the hub's config counts this user name as a person.
    pub fn is_a_person(&self, name: &str) -> bool {
        self.stores.people.includes(name)
    }

    /// Fails unless the hub's config has this notification sink, and lets the namespace use it.
    pub fn check_sink(&self, name: &str, namespace: &str) -> Result<(), String> {
        self.stores.sinks.sink(name, namespace).map(drop)
    }

    /// The calendar's templates, or `None` if they are not watched. This notes no dependency: it is for the calendar's
    /// own status, which is planned again whenever they change.
    pub fn templates_of(&self, calendar: &ReleaseCalendar) -> Option<&'a Lookup<Arc<Templates>>> {
        self.stores.templates.get(&TemplateSource::of(calendar)?)
    }

    pub fn is_terminating(&self, namespace: &str) -> bool {
        let namespace =
            self.depend_on(Dependency::Namespace(namespace.to_owned())).namespaces.get(&Key::cluster_scoped(namespace));
        namespace.is_some_and(|namespace| namespace.metadata.deletion_timestamp.is_some())
    }

    /// Whether the releases of `namespace` may wait for those of `other`.
    pub fn allows_run_after(&self, other: &str, namespace: &str) -> bool {
        let allowed = || {
            let stores = self.depend_on(Dependency::Namespace(other.to_owned()));
            let found = stores.namespaces.get(&Key::cluster_scoped(other));
            found.is_some_and(|found| labels::allows_run_after(&found.metadata, namespace))
        };
        other == namespace || allowed()
    }

    pub fn freezes(&self) -> impl Iterator<Item = &'a Arc<ReleaseFreeze>> + use<'a> {
        self.depend_on(Dependency::Freezes).freezes.objects()
    }

    pub fn buckets(&self) -> &'a Cache<BackupBucket> {
        &self.depend_on(Dependency::Buckets).buckets
    }

    pub fn namespace_labels(&self, name: &str) -> Option<&'a Labels> {
        self.depend_on(Dependency::Namespace(name.to_owned()))
            .namespaces
            .get(&Key::cluster_scoped(name))
            .map(|namespace| namespace.labels())
    }

    pub fn cluster(&self, name: &str) -> Option<&'a Arc<WorkerCluster>> {
        self.depend_on(Dependency::Worker(name.to_owned())).clusters.get(&Key::cluster_scoped(name))
    }

    pub fn worker_labels(&self, name: &str) -> Option<&'a Labels> {
        self.cluster(name).map(|cluster| cluster.labels())
    }

    /// All workers, under one dependency. One for each worker would be too many.
    pub fn fleet(&self) -> &'a WorkerIndex {
        &self.depend_on(Dependency::Fleet).worker_index
    }

    /// Whether the hub's first try to reach the worker has yet to end. The caller must have read [`Self::fleet`], so
    /// that it is woken when that changes.
    pub fn is_connecting(&self, worker: &Worker) -> bool {
        self.stores.workers.health(&worker.name).is_none_or(|health| *health == Health::Connecting)
    }

    /// Whether the worker is ready, and lets the hub use the namespace. The caller must have read [`Self::fleet`].
    pub fn is_ready_for(&self, worker: &Worker, namespace: &str) -> bool {
        worker.is_ready && self.stores.workers.denial(&worker.name, namespace).is_none()
    }

    /// The runs on all workers that are in the namespace of `prefix`, and whose names start with its name. The caller
    /// depends on the fleet, but not on the runs.
    pub fn runs_with_prefix_untracked(&self, prefix: Key) -> impl Iterator<Item = &'a Arc<Run>> + use<'a> {
        self.depend_on(Dependency::Fleet).workers.runs_with_name_prefix(prefix)
    }

    /// Wakes the caller when any worker's free resources may have changed.
    pub fn depend_on_resources(&self) {
        self.depend_on(Dependency::Resources);
    }

    pub fn policy(&self, key: &Key) -> Option<&'a Arc<PlacementPolicy>> {
        self.depend_on(Dependency::Policy(key.clone())).policies.get(key)
    }

    pub fn cluster_policy(&self, name: &str) -> Option<&'a Arc<ClusterPlacementPolicy>> {
        let key = Key::cluster_scoped(name);
        self.depend_on(Dependency::Policy(key.clone())).cluster_policies.get(&key)
    }

    pub fn profile(&self, name: &str) -> Option<&'a Arc<SchedulingProfile>> {
        self.depend_on(Dependency::Profile(name.to_owned())).profiles.get(&Key::cluster_scoped(name))
    }

    pub fn webhook(&self, name: &str) -> Option<&'a Arc<SchedulerWebhook>> {
        self.depend_on(Dependency::Webhook(name.to_owned())).webhooks.get(&Key::cluster_scoped(name))
    }

    /// The slots of all workers. An owner in a queue needs no dependency: the controller wakes it when a slot is free.
    pub fn slots_untracked(&self) -> &'a Slots {
        &self.stores.slots
    }

    /// The slots of all workers. The caller depends only on those of `cluster`.
    pub fn slots(&self, cluster: &str) -> &'a Slots {
        &self.depend_on(Dependency::Slots(cluster.to_owned())).slots
    }

    /// The pending runs of one owner. `owner` is its namespace and its `status.key`.
    pub fn pending_runs(&self, owner: &Key) -> impl Iterator<Item = &'a Arc<Run>> + use<'a> {
        let stores = self.depend_on(Dependency::PendingRunsOf(owner.clone()));
        stores.pending_runs.get(owner).filter_map(|key| stores.workers.run(key))
    }

    /// `None` if no such worker is registered.
    pub fn worker_health(&self, name: &str) -> Option<&'a Health> {
        self.worker_labels(name).map(|_| self.stores.workers.health(name).unwrap_or(&Health::Connecting))
    }

    /// Why the hub cannot use a namespace on the worker, although the worker's `spec.namespaces` lists it.
    pub fn denial(&self, cluster: &str, namespace: &str) -> Option<Denial> {
        self.depend_on(Dependency::Worker(cluster.to_owned())).workers.denial(cluster, namespace)
    }

    /// Whether an owner other than `owner` has found that the run's worker lacks its namespace, and keeps trying.
    pub fn is_namespace_missing(&self, run: &RunKey, owner: &ReconcileKey) -> bool {
        let place = WorkerNamespace::new(&run.cluster, &run.run.namespace);
        let is_missing = self.stores.missing_namespaces.is_tried_by_another(&place, owner);
        if is_missing {
            self.depend_on(Dependency::MissingNamespace(place));
        }
        is_missing
    }

    /// Why cleanup cannot stop a run that no open attempt records, if it cannot.
    pub fn why_unstoppable(&self, run: &RunKey) -> Option<&'a String> {
        self.depend_on(Dependency::Run(run.clone())).unstoppable_runs.get(run)
    }

    pub fn run(&self, key: &RunKey) -> Option<&'a Arc<Run>> {
        self.depend_on(Dependency::Run(key.clone())).workers.run(key)
    }

    pub fn watch_health(&self, watched: &Watched) -> &'a WatchHealth {
        self.depend_on(Dependency::of_watch(watched)).watches.get(watched)
    }

    /// Whether the watch has completed its first list. This notes no dependency: a list that comes late is followed by
    /// a change in the watch's health, and that wakes the caller.
    pub fn has_listed(&self, watched: &Watched) -> bool {
        self.stores.has_listed(watched)
    }

    /// Whether this plan has read the dependency so far.
    pub fn has_read(&self, dependency: &Dependency) -> bool {
        self.dependencies.borrow().contains(dependency)
    }

    fn depend_on(&self, dependency: Dependency) -> &'a Stores {
        self.dependencies.borrow_mut().insert(dependency);
        self.stores
    }
}

/// The series in `index` with this namespace and release name.
fn series_named<V: Clone + Ord>(index: &Index<SeriesKey, V>, name: Key) -> impl Iterator<Item = &SeriesKey> {
    let calendar = CalendarRef { namespace: name.namespace.clone(), key: Key::default() };
    let from_the_first = index.keys_from(SeriesKey { name: name.name.clone(), calendar });
    from_the_first.take_while(move |series| series.name == name.name && series.calendar.namespace == name.namespace)
}
