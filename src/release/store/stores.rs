//! The caches that plans read, with the indexes that keep each lookup small.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;

use crate::api::Verb;
use crate::api::{
    BackupBucket, ClusterPlacementPolicy, DeploymentRecord, EnvironmentState, OwnerKind, PipelineRunReport,
    PlacementPolicy, ReleaseAction, ReleaseCalendar, ReleaseEvent, ReleaseFreeze, ReleaseGroup, SchedulerWebhook,
    SchedulingProfile, WorkerCluster,
};
use crate::fleet::{ClusterChange, ClusterEvent, Health, RunKey, WorkerStore};
use crate::follower::Definitions;
use crate::placement::WorkerIndex;
use crate::release::model::admission_policies::AdmissionPolicies;
use crate::release::model::definition::Definition;
use crate::release::model::dependency::Dependency;
use crate::release::model::missing_namespaces::MissingNamespaces;
use crate::release::model::retirement::{RetiredSequences, bound_predecessors};
use crate::release::model::revisions::Revisions;
use crate::release::model::series::{GroupKey, Rank, SeriesKey};
use crate::release::model::slots::Slots;
use crate::release::model::templates::{TemplateSource, Templates};
use crate::release::model::timetables::Timetables;
use crate::release::model::wait::Blocked;
use crate::release::model::watches::{Watched, Watches};
use crate::runtime::cache::{Cache, Delta};
use crate::runtime::config::MetricProviders;
use crate::runtime::config::{Notifications, People};
use crate::runtime::index::Index;
use crate::runtime::object::{Key, Object};
use crate::runtime::object_watch::Lookup;
use crate::tekton::Run;

/// Everything that the release controller knows of the management cluster and the workers.
#[derive(Default)]
pub struct Stores {
    pub hub_id: String,
    pub default_cluster: Option<String>,
    pub sinks: Notifications,
    /// `None` where there is no config, as in a preview. Any provider is then taken to exist.
    pub providers: Option<MetricProviders>,
    pub people: People,
    pub console_url: Option<String>,
    /// `None` where no release is retired, as in a preview.
    pub retire_after: Option<Duration>,
    /// All but the retired ones, as with `actions` and `reports`.
    pub releases: Cache<ReleaseEvent>,
    pub retired_sequences: RetiredSequences,
    pub groups: Cache<ReleaseGroup>,
    pub actions: Cache<ReleaseAction>,
    /// `None` where nothing writes reports. Only retirement waits for them.
    pub reports: Option<Cache<PipelineRunReport>>,
    /// By a dispatched run's namespace and UID: its report, once that shows its end.
    pub final_reports: Index<Key, Key>,
    pub calendars: Cache<ReleaseCalendar>,
    pub freezes: Cache<ReleaseFreeze>,
    pub namespaces: Cache<Namespace>,
    pub clusters: Cache<WorkerCluster>,
    /// The registered workers, in the form that placement reads.
    pub worker_index: WorkerIndex,
    pub policies: Cache<PlacementPolicy>,
    pub cluster_policies: Cache<ClusterPlacementPolicy>,
    pub profiles: Cache<SchedulingProfile>,
    pub webhooks: Cache<SchedulerWebhook>,
    /// Only calendars' statuses read these, so releases do not wait for them to be listed.
    pub buckets: Cache<BackupBucket>,
    /// Each worker's health and runs.
    pub workers: WorkerStore,
    pub slots: Slots,
    pub missing_namespaces: MissingNamespaces,
    pub templates: BTreeMap<TemplateSource, Lookup<Arc<Templates>>>,
    /// By calendar: its parsed rules of time, or why they are invalid.
    pub timetables: BTreeMap<Key, Result<Timetables, Blocked>>,
    /// By calendar: its current definition. Sealed definitions are in `revisions`.
    pub definitions: BTreeMap<Key, Definition>,
    pub calendars_of_source: Index<TemplateSource, Key>,
    pub revisions: Revisions,
    pub deployment_records: Cache<DeploymentRecord>,
    pub followed: Definitions,
    pub admission_policies: AdmissionPolicies,
    pub watches: Watches,
    /// The releases and groups, by namespace and `status.key`.
    pub owners: Index<Key, (OwnerKind, Key)>,
    pub series: Index<SeriesKey, Rank>,
    /// The releases that no newer one has overtaken, or that still have `finally` stages to run. They are few even in
    /// a long series.
    pub not_overtaken: Index<SeriesKey, Rank>,
    /// By predecessor: the releases that are bound to it, and can still run.
    pub successors: Index<Key, Key>,
    pub unfinished_runs: Index<SeriesKey, RunKey>,
    /// For the runs that no open attempt records: why the run's last cleanup plan could not stop it.
    pub unstoppable_runs: BTreeMap<RunKey, String>,
    /// The runs that are still `PipelineRunPending`, by namespace and their owner's `status.key`.
    pub pending_runs: Index<Key, RunKey>,
    pub unfinished_by_group_key: Index<GroupKey, Key>,
    pub groups_by_key: Index<GroupKey, Key>,
    /// By release: the actions on it that have no status yet.
    pub undecided_actions: Index<Key, Key>,
    /// By group: the releases that have forwarded an action to it.
    pub forwarded_actions: Index<Key, Key>,
}

/// Call a `…_changed` method after a cache has applied a change. It updates the indexes, and returns the dependencies
/// that changed.
impl Stores {
    /// Whether planning can begin. Templates must have loaded too, or releases would join a worker's queue in the order
    /// in which their templates load.
    pub fn is_synced(&self) -> bool {
        Watched::FOR_PLANS.iter().all(|watched| self.has_listed(watched))
            && Watched::FOR_STARTS.iter().all(|watched| self.has_listed(watched) || self.watches.is_failing(watched))
            && !self.templates.values().any(|lookup| matches!(lookup, Lookup::Loading))
    }

    /// Whether a watch that plans need is failing and has never been listed, although the releases have been. The
    /// controller then plans the releases anyway, so that their statuses say what is wrong.
    pub fn cannot_sync(&self) -> bool {
        self.releases.is_synced()
            && Watched::FOR_PLANS.iter().any(|watched| !self.has_listed(watched) && self.watches.is_failing(watched))
    }

    /// Whether the watch has completed its first list.
    pub fn has_listed(&self, watched: &Watched) -> bool {
        match watched {
            Watched::Releases => self.releases.is_synced(),
            Watched::Groups => self.groups.is_synced(),
            Watched::Actions => self.actions.is_synced(),
            Watched::Calendars => self.calendars.is_synced(),
            Watched::Clusters => self.clusters.is_synced(),
            Watched::Revisions => self.revisions.objects.is_synced(),
            Watched::RevisionSecrets => self.revisions.secrets.is_synced(),
            Watched::DeploymentRecords => self.deployment_records.is_synced(),
            Watched::Freezes => self.freezes.is_synced(),
            Watched::Namespaces => self.namespaces.is_synced(),
            Watched::Policies => self.policies.is_synced(),
            Watched::ClusterPolicies => self.cluster_policies.is_synced(),
            Watched::Profiles => self.profiles.is_synced(),
            Watched::Webhooks => self.webhooks.is_synced(),
            Watched::Followed(kind) => self.followed.has_listed(*kind),
            // Each of these has a `Lookup`, which is `Loading` until then.
            Watched::Templates(_) | Watched::AdmissionPolicy(..) => true,
        }
    }

    pub fn release_changed(&mut self, delta: &Delta<ReleaseEvent>) -> Vec<Dependency> {
        let series_entry = |release: &ReleaseEvent| (SeriesKey::of(release), Rank::of(release));
        self.owners.apply_delta(delta, |release| {
            [(delta.key.sibling(release.run_key()), (OwnerKind::Release, delta.key.clone()))]
        });
        self.series.apply_delta(delta, |release| [series_entry(release)]);
        self.not_overtaken.apply_delta(delta, |release| {
            (release.overtaken_by().is_none() || release.execution().ending.is_some() && !release.is_settled())
                .then(|| series_entry(release))
        });
        self.successors.apply_delta(delta, |release| {
            let predecessors = if release.is_final() { Vec::new() } else { bound_predecessors(release) };
            predecessors.into_iter().map(|predecessor| (predecessor, delta.key.clone()))
        });
        self.unfinished_by_group_key.apply_delta(delta, |release| {
            GroupKey::of(release).filter(|_| !release.phase().is_finished()).zip(Some(release.key()))
        });
        self.forwarded_actions.apply_delta(delta, |release| {
            groups_with_forwarded_actions(release).into_iter().map(|group| (group, release.key())).collect::<Vec<_>>()
        });

        let mut dependencies = vec![Dependency::Release(delta.key.clone())];
        dependencies.extend(delta.old_and_new().filter_map(GroupKey::of).map(Dependency::GroupCandidates));
        if delta.differs_in(|release| {
            (
                series_entry(release),
                release.phase(),
                release.time(),
                release.group_name().cloned(),
                release.is_expedited_and_waiting(),
                Vec::from_iter(
                    release
                        .execution()
                        .environments
                        .iter()
                        .filter(|it| it.state == EnvironmentState::Ready)
                        .map(|it| it.name.clone()),
                ),
            )
        }) {
            let changed = delta.old_and_new().map(SeriesKey::of);
            dependencies
                .extend(changed.flat_map(|it| [Dependency::ReleaseName(it.name_key()), Dependency::Series(it)]));
        }
        if delta.differs_in(groups_with_forwarded_actions) {
            dependencies.extend(
                delta.old_and_new().flat_map(groups_with_forwarded_actions).map(Dependency::ActionsForwardedTo),
            );
        }
        dependencies
    }

    pub fn group_changed(&mut self, delta: &Delta<ReleaseGroup>) -> Vec<Dependency> {
        self.owners.apply_delta(delta, |group| [(delta.key.sibling(group.run_key()), (OwnerKind::Group, group.key()))]);
        self.groups_by_key.apply_delta(delta, |group| [(GroupKey::of_group(group), group.key())]);
        delta
            .old_and_new()
            .map(GroupKey::of_group)
            .map(Dependency::Groups)
            .chain([Dependency::Group(delta.key.clone())])
            .collect()
    }

    pub fn report_changed(&mut self, delta: &Delta<PipelineRunReport>) -> Vec<Dependency> {
        let ended_run = |report: &PipelineRunReport| {
            let has_ended = report.status.as_ref().is_some_and(|status| status.phase.has_ended());
            (has_ended && report.spec.source.is_none()).then(|| delta.key.sibling(&report.spec.uid))
        };
        self.final_reports.apply_delta(delta, |report| ended_run(report).zip(Some(delta.key.clone())));
        Vec::from_iter(delta.new.as_deref().and_then(ended_run).map(Dependency::FinalReport))
    }

    pub fn action_changed(&mut self, delta: &Delta<ReleaseAction>) -> Vec<Dependency> {
        let target = |action: &ReleaseAction| action.key().sibling(&action.spec.release);
        // A GoBack is decided by the release that the hub creates for it, and not by the one that it names.
        let is_for_target = |action: &ReleaseAction| action.status.is_none() && action.spec.action != Verb::GoBack;
        self.undecided_actions
            .apply_delta(delta, |action| is_for_target(action).then(|| (target(action), action.key())));
        let new_targets = delta
            .new
            .iter()
            .filter(|action| action.status.is_none())
            .map(|action| Dependency::ActionsOn(target(action)));
        new_targets.chain([Dependency::Action(delta.key.clone())]).collect()
    }

    /// Only a change to the spec, or to whether the calendar is shared, concerns releases. Any other returns `None`.
    pub fn calendar_changed(&mut self, delta: &Delta<ReleaseCalendar>) -> Option<Dependency> {
        self.calendars_of_source.apply_delta(delta, |calendar| {
            TemplateSource::all_of(calendar).into_iter().map(|source| (source, delta.key.clone()))
        });
        delta.differs_in(|calendar| (calendar.spec.clone(), calendar.is_shared())).then(|| {
            self.refresh_definition(&delta.key);
            self.refresh_timetables(&delta.key);
            Dependency::Calendar(delta.key.clone())
        })
    }

    /// Rebuilds what the calendar takes from `source`. Returns whether that may concern its releases.
    pub fn source_changed(&mut self, key: &Key, source: &TemplateSource) -> bool {
        let has_holidays_there = self.calendars.get(key).is_some_and(|calendar| {
            calendar.spec.holiday_files().any(|file| TemplateSource::of_holidays(calendar, file) == *source)
        });
        if has_holidays_there {
            self.refresh_timetables(key);
        }
        self.refresh_definition(key) || has_holidays_there
    }

    fn refresh_timetables(&mut self, key: &Key) {
        match self.calendars.get(key) {
            Some(calendar) => self.timetables.insert(key.clone(), Timetables::new(calendar, &self.templates)),
            None => self.timetables.remove(key),
        };
    }

    /// Rebuilds a calendar's definition from its spec and templates. Returns whether the content or its validity
    /// changed.
    fn refresh_definition(&mut self, key: &Key) -> bool {
        let templates = |calendar| self.templates.get(&TemplateSource::of(calendar)?);
        let new = self.calendars.get(key).map(|calendar| Definition::live(calendar, templates(calendar)));
        let name_and_validity = |definition: &Definition| (definition.name.clone(), definition.check_valid());
        let has_changed =
            self.definitions.remove(key).as_ref().map(name_and_validity) != new.as_ref().map(name_and_validity);
        self.definitions.extend(new.map(|new| (key.clone(), new)));
        has_changed
    }

    /// A mere heartbeat wakes only the plans that read free resources. A worker's health does not come from this
    /// object, but from the hub's connection to it.
    pub fn cluster_changed(&mut self, delta: &Delta<WorkerCluster>) -> Vec<Dependency> {
        self.worker_index.set(&delta.key.name, delta.new.clone(), self.is_ready(&delta.key.name));
        let has_changed = delta.differs_in(|cluster| {
            let versions = cluster.status.as_ref().map(|status| status.tekton_versions.clone());
            let state = (
                cluster.is_younger_duplicate(),
                cluster.not_ready_since(),
                cluster.metadata.deletion_timestamp.is_some(),
            );
            (cluster.labels().clone(), cluster.spec.clone(), versions, state)
        });
        let changed =
            [Dependency::Worker(delta.key.name.clone()), Dependency::Fleet].into_iter().filter(|_| has_changed);
        changed.chain([Dependency::Resources]).collect()
    }

    /// Updates a worker's health or runs. Returns the runs that changed.
    pub fn apply_cluster_event(&mut self, event: ClusterEvent) -> Vec<Delta<Run>> {
        let changed_worker = (!matches!(event.change, ClusterChange::Runs(..))).then(|| event.cluster.clone());
        let deltas = self.workers.apply(event);
        if let Some(cluster) = changed_worker {
            self.worker_index.set_ready(&cluster, self.is_ready(&cluster));
        }
        deltas
    }

    fn is_ready(&self, cluster: &str) -> bool {
        self.workers.health(cluster) == Some(&Health::Ready)
    }

    /// Notes why a run cannot be stopped, for the releases that wait for it. Returns the dependency if that changed.
    pub fn set_why_unstoppable(&mut self, key: &RunKey, why: Option<String>) -> Option<Dependency> {
        let before = match why.clone() {
            Some(why) => self.unstoppable_runs.insert(key.clone(), why),
            None => self.unstoppable_runs.remove(key),
        };
        (before != why).then(|| Dependency::Run(key.clone()))
    }

    /// Frees the slot and the turn of a deleted run whose worker refuses every change, so that its finalizer cannot be
    /// removed. That is safe, since cleanup tries to remove a finalizer only after the run's tasks have ended.
    pub fn forget_run_with_stuck_finalizer(&mut self, key: &RunKey) -> Vec<Dependency> {
        let Some(run) = self.workers.run(key).filter(|run| run.is_deleting) else { return Vec::new() };
        self.slots.run_changed(key, Some(run), None);
        self.unfinished_runs.update(key, [SeriesKey::of_run(run)], []);
        vec![Dependency::Slots(key.cluster.clone()), Dependency::RunsOfSeries(SeriesKey::of_run(run))]
    }

    pub fn run_changed(&mut self, cluster: &str, delta: &Delta<Run>) -> Vec<Dependency> {
        let key = RunKey::new(cluster, delta.key.clone());
        let series = |run: &Run| run.may_be_active().then(|| SeriesKey::of_run(run));
        self.unfinished_runs.apply_delta(delta, |run| series(run).zip(Some(key.clone())));
        let changed_series = delta.old_and_new().filter_map(series).filter(|_| delta.differs_in(series));
        let mut dependencies: Vec<_> =
            changed_series.map(Dependency::RunsOfSeries).chain([Dependency::Run(key.clone())]).collect();

        let pending_owner =
            |run: &Run| (run.is_spec_pending && !run.is_deleting).then(|| run.key.sibling(&run.identity.key));
        self.pending_runs.apply_delta(delta, |run| pending_owner(run).zip(Some(key.clone())));
        dependencies.extend(
            delta
                .old_and_new()
                .filter_map(pending_owner)
                .filter(|_| delta.differs_in(pending_owner))
                .map(Dependency::PendingRunsOf),
        );
        if self.slots.run_changed(&key, delta.old.as_deref(), delta.new.as_deref()) {
            dependencies.push(Dependency::Slots(cluster.to_owned()));
        }
        dependencies
    }
}

/// For each action that the release has forwarded, the group that it went to.
fn groups_with_forwarded_actions(release: &ReleaseEvent) -> Vec<Key> {
    release
        .execution()
        .actions
        .iter()
        .filter_map(|action| Some(release.key().sibling(action.group.as_ref()?)))
        .collect()
}

/// The dependencies that a change to a `DeploymentRecord` concerns.
pub fn changes_in_deployment_record(delta: &Delta<DeploymentRecord>) -> Vec<Dependency> {
    let has_new_entries = delta.differs_in(|record| (record.spec.environments.clone(), record.spec.pins.clone()));
    let entries = has_new_entries.then(|| Dependency::EnvironmentEntries(delta.key.clone()));
    entries.into_iter().chain([Dependency::DeploymentRecord(delta.key.clone())]).collect()
}
