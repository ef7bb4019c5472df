//! The release controller: it keeps the stores up to date, and plans the objects that each change concerns.
//!
//! It makes one decision at a time. Each sees the replies to the hub's earlier writes, even when the watches lag.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::decide::{Decider, Decision};
use super::input::Input;
use super::job::Job;
use super::throttle::Throttle;
use crate::api::{Owner, ReleaseAction, ReleaseCalendar, ReleaseEvent, ReleaseFreeze, ReleaseGroup};
use crate::fleet::{ClusterChange, ClusterEvent, RunKey};
use crate::follower::WorkerNamespace;
use crate::release::effects::request::{Answer, RequestId};
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::dependency::Dependency;
use crate::release::model::key::ReconcileKey;
use crate::release::model::slots::DispatchStep;
use crate::release::model::template_watches::{TemplateWatches, WatchChanges};
use crate::release::model::templates::TemplateSource;
use crate::release::model::watches::Watched;
use crate::release::model::writes::Written;
use crate::release::reconcile::awaited_logs::AwaitedLogs;
use crate::release::store::stores::{Stores, changes_in_deployment_record};
use crate::release::store::view::View;
use crate::runtime::backoff;
use crate::runtime::cache::Delta;
use crate::runtime::client::ApiError;
use crate::runtime::config::Config;
use crate::runtime::controller::Controller;
use crate::runtime::events::{EventContent, EventType};
use crate::runtime::index::Index;
use crate::runtime::object::{Key, Object};
use crate::runtime::object_watch::Lookup;
use crate::runtime::watch_health::WatchHealth;
use crate::runtime::work_queue::WorkQueue;
use crate::tekton::{Run, is_immutable_spec_error};

/// How many writes in a row must fail before an Event says so. With fewer, every brief failure would be reported.
const WARN_AFTER_FAILURES: u32 = 4;

/// When to try again to remove a finalizer from a run whose worker refuses every change. Only an edit of Tekton's
/// defaults can help, and that may never come.
const STUCK_FINALIZER_RETRY_DELAY: Duration = Duration::from_mins(10);

/// Decides what to do about releases, groups, actions, calendars and runs. It does no I/O: it takes [`Input`]s, and
/// returns [`Job`]s.
#[derive(Default)]
pub struct ReleaseController {
    stores: Stores,
    decider: Decider,
    queue: WorkQueue<ReconcileKey>,
    /// What each object's last plan read.
    dependencies: BTreeMap<ReconcileKey, BTreeSet<Dependency>>,
    /// The reverse of `dependencies`: the objects to wake when a dependency changes.
    dependents: Index<Dependency, ReconcileKey>,
    template_watches: TemplateWatches,
    /// `None` where nothing writes `RunLog`s, as in a preview.
    awaited_logs: Option<AwaitedLogs>,
    /// The dependencies whose watches start at their first read, and have been started.
    started_watches: BTreeSet<Dependency>,
    /// Whether the stores have been synced once. From then on, planning continues while new templates load.
    has_synced: bool,
    /// The jobs that have come up while handling the current input or decision.
    jobs: Vec<Job>,
}

impl Controller for ReleaseController {
    type Input = Input;
    type Job = Job;

    fn observe(&mut self, input: Input, now: Timestamp) -> Vec<Job> {
        let stores = &mut self.stores;
        match input {
            Input::Releases(change) => {
                stores.releases.apply(change).into_iter().for_each(|delta| self.release_changed(delta))
            }
            Input::Groups(change) => {
                stores.groups.apply(change).into_iter().for_each(|delta| self.group_changed(delta))
            }
            Input::Actions(change) => {
                stores.actions.apply(change).into_iter().for_each(|delta| self.action_changed(delta))
            }
            Input::Calendars(change) => {
                stores.calendars.apply(change).into_iter().for_each(|delta| self.calendar_changed(delta))
            }
            Input::Freezes(change) => {
                stores.freezes.apply(change).into_iter().for_each(|delta| self.freeze_changed(delta))
            }
            Input::Namespaces(change) => stores
                .namespaces
                .apply(change)
                .into_iter()
                .for_each(|delta| self.wake([Dependency::Namespace(delta.key.name.clone())])),
            Input::Clusters(change) => {
                let dependencies: Vec<_> =
                    stores.clusters.apply(change).iter().flat_map(|delta| stores.cluster_changed(delta)).collect();
                self.wake(BTreeSet::from_iter(dependencies));
            }
            Input::Policies(change) => {
                let deltas = stores.policies.apply(change);
                self.wake(deltas.into_iter().map(|delta| Dependency::Policy(delta.key)));
            }
            Input::ClusterPolicies(change) => {
                let deltas = stores.cluster_policies.apply(change);
                self.wake(deltas.into_iter().map(|delta| Dependency::Policy(delta.key)));
            }
            Input::Profiles(change) => {
                let deltas = stores.profiles.apply(change);
                self.wake(deltas.into_iter().map(|delta| Dependency::Profile(delta.key.name.clone())));
            }
            Input::Webhooks(change) => {
                let deltas = stores.webhooks.apply(change);
                self.wake(deltas.into_iter().map(|delta| Dependency::Webhook(delta.key.name.clone())));
            }
            Input::Buckets(change) => {
                stores.buckets.apply(change);
                self.wake([Dependency::Buckets]);
            }
            Input::Templates(source, lookup) => {
                stores.templates.entry(source.clone()).and_modify(|known| *known = lookup);
                self.templates_changed(&source);
            }
            Input::Revisions(change) => {
                stores.revisions.objects.apply(change).iter().for_each(|delta| self.revision_changed(&delta.key.name))
            }
            Input::RevisionSecrets(change) => {
                stores.revisions.secrets.apply(change).iter().for_each(|delta| self.revision_changed(&delta.key.name))
            }
            Input::DeploymentRecords(change) => {
                let deltas = stores.deployment_records.apply(change);
                self.wake(deltas.iter().flat_map(changes_in_deployment_record));
            }
            Input::Reports(change) => {
                let deltas = stores.reports.as_mut().map(|reports| reports.apply(change)).unwrap_or_default();
                let dependencies = Vec::from_iter(deltas.iter().flat_map(|delta| stores.report_changed(delta)));
                self.wake(dependencies);
            }
            Input::Retired(change) => stores.retired_sequences.apply(change),
            Input::RunLogs(change) => {
                let runs = self.awaited_logs.as_mut().map(|logs| logs.apply(change));
                self.wake(runs.into_iter().flatten().map(Dependency::Run));
            }
            Input::Followed(kind, change) => match stores.followed.apply(kind, change) {
                Some(namespaces) => self.wake(namespaces.into_iter().map(Dependency::FollowedIn)),
                None => self.wake([Dependency::Followed]),
            },
            Input::AdmissionPolicy(name, kind, lookup) => {
                stores.admission_policies.0.insert((name, kind), lookup);
                self.wake([Dependency::AdmissionPolicies]);
            }
            Input::Watch(watched, health) => {
                let dependency = Dependency::of_watch(&watched);
                let has_changed = stores.watches.set(watched, health);
                self.wake(has_changed.then_some(dependency));
            }
            Input::Fleet(event) => self.apply_cluster_event(event),
            Input::Done(reconcile_key, mut result) => {
                let revision = self.decider.take_created_revision(&reconcile_key);
                self.wake(revision.map(Dependency::Revision));
                self.decider.answered(&reconcile_key, None).into_iter().for_each(|next| self.queue.enqueue(next));
                if let ReconcileKey::Run(key) = &reconcile_key
                    && result.as_ref().is_err_and(is_immutable_spec_error)
                {
                    let dependencies = self.stores.forget_run_with_stuck_finalizer(key);
                    self.wake(dependencies);
                    self.queue.enqueue_at(reconcile_key.clone(), backoff::after(now, STUCK_FINALIZER_RETRY_DELAY));
                    result = Ok(Written::Nothing);
                }
                let failures = self.queue.finish_job(reconcile_key.clone(), &result, now);
                if let Some(error) =
                    result.as_ref().err().filter(|error| failures == WARN_AFTER_FAILURES && !error.is_conflict())
                {
                    self.warn_of_failed_write(&reconcile_key, error);
                }
                self.apply_written(result.unwrap_or(Written::Nothing));
            }
            Input::Answered(reconcile_key, request, answer) => self.answered(reconcile_key, request, answer, now),
            Input::WebhookReplied(reconcile_key, webhook_request, reply) => {
                self.decider.state(reconcile_key.clone()).webhook_cache.record_reply(webhook_request, reply, now);
                self.queue.enqueue(reconcile_key);
            }
        }
        if !self.has_synced && self.stores.is_synced() {
            self.has_synced = true;
            self.wake([Dependency::Watches]);
        }
        std::mem::take(&mut self.jobs)
    }

    fn decide(&mut self, now: Timestamp) -> Option<Vec<Job>> {
        let reconcile_key = self.may_decide().then(|| self.queue.pop(now))??;
        let view = View::new(&self.stores);
        let is_unwritable = self.queue.failures(&reconcile_key) >= WARN_AFTER_FAILURES;
        self.decider.state(reconcile_key.clone()).is_unwritable = is_unwritable;
        let mut decision = if self.has_synced || matches!(reconcile_key, ReconcileKey::Release(_)) {
            self.decider.decide(&view, &reconcile_key, now)
        } else {
            // Only releases are planned before the stores are synced. This read wakes the object once they are.
            view.watch_health(&Watched::Releases);
            Decision::default()
        };
        // An owner whose status cannot be stored could never claim a run, and would block the head of a queue.
        if is_unwritable && (decision.job.is_some() || decision.is_write_deferred) {
            decision.reservations.queue_entries.clear();
        }
        if let Some(Job::CleanUp(_, cleanup)) = &decision.job
            && let Some(end) = self.awaited_logs.as_ref().and_then(|logs| logs.delay_until(&view, cleanup, now))
        {
            (decision.job, decision.wake_at) = (None, Some(end));
        }
        self.subscribe(&reconcile_key, view.into_dependencies());
        if let Some(time) = decision.wake_at {
            self.queue.enqueue_at(reconcile_key.clone(), time);
        }
        let requests = decision.requests.into_iter().map(|request| Job::Send(reconcile_key.clone(), request));
        let webhook_requests = decision
            .webhook_requests
            .into_iter()
            .map(|webhook_request| Job::CallWebhook(reconcile_key.clone(), webhook_request));
        let mut jobs: Vec<_> = requests
            .chain(webhook_requests)
            .chain(decision.scheduling_result.map(Job::CountSchedulingAttempt))
            .collect();
        decision.admitted.into_iter().for_each(|next| self.queue.enqueue(next));
        if decision.is_write_deferred || matches!(decision.job, Some(Job::Write(..))) {
            jobs.extend(self.decider.bursts.record_write(reconcile_key.clone(), now).map(Job::SignalBurst));
        }
        match decision.job {
            Some(job) => {
                self.queue.start_job(reconcile_key.clone());
                jobs.push(job);
            }
            None if decision.is_write_deferred => {}
            None => self.queue.reset_failures(&reconcile_key),
        }
        if let ReconcileKey::Run(key) = &reconcile_key {
            let changed = self.stores.set_why_unstoppable(key, decision.why_unstoppable);
            self.wake(changed);
        }
        self.check_still_tries_namespaces(&reconcile_key, now);
        let changed = self.stores.slots.set_reservations(&reconcile_key, decision.reservations);
        self.wake(changed);
        jobs.append(&mut self.jobs);
        Some(jobs)
    }

    fn next_due(&self) -> Option<Timestamp> {
        self.queue.next_due().filter(|_| self.may_decide())
    }

    fn depth(&self) -> usize {
        self.queue.depth()
    }
}

impl ReleaseController {
    pub fn new(hub_id: String, default_cluster: Option<String>) -> Self {
        Self { stores: Stores { hub_id, default_cluster, ..Stores::default() }, ..Self::default() }
    }

    /// Has a failed attempt's run keep its finalizer until its `RunLog` is written.
    pub fn waiting_for_logs(self) -> Self {
        Self { awaited_logs: Some(AwaitedLogs::default()), ..self }
    }

    /// Has a release be retired only once its reports are written.
    pub fn waiting_for_reports(mut self) -> Self {
        self.stores.reports = Some(Default::default());
        self
    }

    pub fn with_config(mut self, config: &Config) -> Self {
        (self.stores.sinks, self.stores.people) = (config.notifications.clone(), config.people.clone());
        self.stores.console_url = config.console_url.clone().map(|url| url.0);
        self.stores.retire_after = Some(config.retire_after.0);
        self.stores.providers = Some(config.metric_providers.clone());
        self.decider.throttle = Throttle::new(config.workers.max_concurrent_requests.get().into());
        self.stores.revisions.namespace.clone_from(&config.namespace.0);
        self
    }

    fn may_decide(&self) -> bool {
        self.has_synced || self.stores.cannot_sync()
    }

    /// Queues every object that depends on one of `dependencies`.
    fn wake(&mut self, dependencies: impl IntoIterator<Item = Dependency>) {
        for dependency in dependencies {
            self.dependents
                .get(&dependency)
                .cloned()
                .chain(ReconcileKey::always_woken_by(&dependency))
                .for_each(|reconcile_key| self.queue.enqueue(reconcile_key));
            if let Dependency::Slots(cluster) | Dependency::Worker(cluster) = dependency {
                self.wake_queued(cluster);
            }
        }
    }

    /// Wakes one owner in the worker's queue for each free slot, however long the queue is.
    fn wake_queued(&mut self, cluster: String) {
        let Stores { clusters, slots, .. } = &self.stores;
        let limit = clusters.get(&Key::cluster_scoped(&cluster)).and_then(|cluster| cluster.run_limit());
        slots.entries_that_fit(&cluster, limit.unwrap_or(0)).for_each(|entry| self.queue.enqueue(entry.owner.clone()));
        self.jobs.push(Job::SetQueuedRunsMetric(cluster.clone(), limit.map_or(0, |_| slots.queued(&cluster))));
    }

    /// Replaces the object's dependencies. Those that always wake it are left out, so a finished object needs no entry.
    fn subscribe(&mut self, reconcile_key: &ReconcileKey, mut dependencies: BTreeSet<Dependency>) {
        dependencies.retain(|dependency| ReconcileKey::always_woken_by(dependency).as_ref() != Some(reconcile_key));
        for (dependency, job) in
            [(Dependency::Followed, Job::WatchFollowed), (Dependency::AdmissionPolicies, Job::WatchAdmissionPolicies)]
        {
            self.jobs
                .extend((dependencies.contains(&dependency) && self.started_watches.insert(dependency)).then_some(job));
        }
        let before = self.dependencies.remove(reconcile_key).unwrap_or_default();
        self.dependents.update(
            reconcile_key,
            before.difference(&dependencies).cloned(),
            dependencies.difference(&before).cloned(),
        );
        if !dependencies.is_empty() {
            self.dependencies.insert(reconcile_key.clone(), dependencies);
        }
    }

    /// Caches the reply to a write, so that the next plan sees it before the watch does.
    fn apply_written(&mut self, written: Written) {
        let stores = &mut self.stores;
        match written {
            Written::Release(release) => stores.releases.apply_reply(release).map(|delta| self.release_changed(delta)),
            Written::Group(group) => stores.groups.apply_reply(group).map(|delta| self.group_changed(delta)),
            Written::Action(action) => stores.actions.apply_reply(action).map(|delta| self.action_changed(delta)),
            Written::Calendar(calendar) => {
                stores.calendars.apply_reply(calendar).map(|delta| self.calendar_changed(delta))
            }
            Written::Revision(revision, secret) => {
                let name = revision.key().name.clone();
                secret.and_then(|secret| stores.revisions.secrets.apply_reply(secret));
                stores.revisions.objects.apply_reply(revision);
                self.revision_changed(&name);
                None
            }
            Written::DeploymentRecord(record) => stores
                .deployment_records
                .apply_reply(record)
                .map(|delta| self.wake(changes_in_deployment_record(&delta))),
            Written::Run(cluster, run) => self.apply_returned_run(&cluster, run),
            Written::Nothing => None,
        };
    }

    /// Caches a run that a worker returned, unless the watch does not cover it and so would never update it.
    fn apply_returned_run(&mut self, cluster: &str, run: Arc<Run>) -> Option<()> {
        let is_watched = run.identity.hub == self.stores.hub_id && run.identity.cluster == cluster;
        let delta = is_watched.then(|| self.stores.workers.apply_reply(cluster, run))??;
        self.run_changed(cluster, delta);
        Some(())
    }

    fn freeze_changed(&mut self, delta: Delta<ReleaseFreeze>) {
        self.wake(delta.differs_in(|freeze| freeze.spec.clone()).then_some(Dependency::Freezes));
        self.jobs.push(Job::Acknowledge(delta.key, delta.new.filter(|freeze| !freeze.is_acknowledged())));
    }

    fn release_changed(&mut self, delta: Delta<ReleaseEvent>) {
        let dependencies = self.stores.release_changed(&delta);
        self.wake(dependencies);
        self.publish_change(delta.old.map(Owner::Release), delta.new.map(Owner::Release));
    }

    fn group_changed(&mut self, delta: Delta<ReleaseGroup>) {
        let dependencies = self.stores.group_changed(&delta);
        self.wake(dependencies);
        self.publish_change(delta.old.map(Owner::Group), delta.new.map(Owner::Group));
    }

    /// A run may end after its calendar was deleted or unshared. Counting it would bring the calendar's metrics back.
    fn publish_change(&mut self, old: Option<Owner>, new: Option<Owner>) {
        let forget = old.as_ref().zip(new.as_ref()).and_then(|(old, new)| {
            let used = CalendarRef::new(new.meta().namespace.as_deref()?, new.calendar());
            let job = match self.stores.calendars.get(&used.key) {
                Some(calendar) if used.may_use(calendar) => return None,
                Some(_) => Job::ForgetCalendarUsers(used.key),
                None => Job::ForgetCalendar(used.key),
            };
            (old.execution().pipeline_runs != new.execution().pipeline_runs).then_some(job)
        });
        self.jobs.push(Job::PublishChange(old, new));
        self.jobs.extend(forget);
    }

    fn action_changed(&mut self, delta: Delta<ReleaseAction>) {
        let dependencies = self.stores.action_changed(&delta);
        self.wake(dependencies);
    }

    fn calendar_changed(&mut self, delta: Delta<ReleaseCalendar>) {
        let dependency = self.stores.calendar_changed(&delta);
        self.wake(dependency);
        self.queue.enqueue(ReconcileKey::Calendar(delta.key.clone()));
        let WatchChanges { watch, unwatch } = self.template_watches.calendar_changed(&delta);
        for source in unwatch {
            self.stores.templates.remove(&source);
            self.stores.watches.set(Watched::Templates(source.clone()), WatchHealth::Working);
            self.templates_changed(&source);
            self.jobs.push(Job::UnwatchTemplates(source));
        }
        for source in watch {
            self.stores.templates.insert(source.clone(), Lookup::Loading);
            self.templates_changed(&source);
            self.jobs.push(Job::WatchTemplates(source));
        }
        let [was_shared, is_shared] = [&delta.old, &delta.new].map(|it| it.as_ref().is_some_and(|it| it.is_shared()));
        if delta.new.is_none() {
            self.jobs.push(Job::ForgetCalendar(delta.key));
        } else if was_shared && !is_shared {
            self.jobs.push(Job::ForgetCalendarUsers(delta.key));
        }
    }

    fn templates_changed(&mut self, source: &TemplateSource) {
        for calendar in self.stores.calendars_of_source.get(source).cloned().collect::<Vec<_>>() {
            let dependency =
                self.stores.source_changed(&calendar, source).then(|| Dependency::Calendar(calendar.clone()));
            self.wake(dependency);
            self.queue.enqueue(ReconcileKey::Calendar(calendar));
        }
    }

    fn revision_changed(&mut self, name: &str) {
        self.stores.revisions.refresh(name);
        self.wake([Dependency::Revision(name.to_owned())]);
    }

    /// Records an Event, since a status that cannot be written cannot report that itself.
    fn warn_of_failed_write(&mut self, reconcile_key: &ReconcileKey, error: &ApiError) {
        let owner = match reconcile_key {
            ReconcileKey::Release(key) => self.stores.releases.get(key).cloned().map(Owner::Release),
            ReconcileKey::Group(key) => self.stores.groups.get(key).cloned().map(Owner::Group),
            _ => None,
        };
        let event = EventContent::new(
            EventType::Warning,
            "WriteFailed",
            &format!("the hub cannot store its next step, and keeps trying: {error}"),
        );
        self.jobs.extend(owner.map(|owner| Job::RecordEvent(owner, event)));
    }

    fn apply_cluster_event(&mut self, event: ClusterEvent) {
        let cluster = event.cluster.clone();
        if !matches!(event.change, ClusterChange::Runs(..)) {
            self.wake([Dependency::Worker(cluster.clone()), Dependency::Fleet]);
        }
        self.stores.apply_cluster_event(event).into_iter().for_each(|delta| self.run_changed(&cluster, delta));
    }

    fn run_changed(&mut self, cluster: &str, delta: Delta<Run>) {
        let dependencies = self.stores.run_changed(cluster, &delta);
        self.wake(dependencies);
        // A run may end and be removed before its owner has stored the outcome. Keep it for the owner's next plan.
        if let Some(run) =
            delta.old.filter(|old| old.phase.has_ended() && delta.new.is_none_or(|new| new.uid != old.uid))
        {
            let is_open =
                |owner: &Owner| owner.execution().open_attempts().any(|open| open.uid.as_ref() == Some(&run.uid));
            let reconcile_key = match View::new(&self.stores).owner_of(&run).filter(is_open) {
                Some(Owner::Release(release)) => ReconcileKey::Release(release.key()),
                Some(Owner::Group(group)) => ReconcileKey::Group(group.key()),
                None => return,
            };
            self.decider.state(reconcile_key).removed_runs.push(run);
        }
    }

    fn answered(&mut self, reconcile_key: ReconcileKey, request: RequestId, answer: Answer, now: Timestamp) {
        if let Answer::Run(run) = &answer {
            self.apply_returned_run(&request.run.cluster, run.clone());
        }
        if request.step == Some(DispatchStep::Create) {
            self.create_answered(&reconcile_key, &request.run, &answer, now);
        }
        self.decider
            .answered(&reconcile_key, Some(request.clone()))
            .into_iter()
            .for_each(|next| self.queue.enqueue(next));
        self.decider.state(reconcile_key.clone()).requests.answered(request, answer, now);
        self.queue.enqueue(reconcile_key);
    }

    fn create_answered(&mut self, owner: &ReconcileKey, run: &RunKey, answer: &Answer, now: Timestamp) {
        let (place, missing) =
            (WorkerNamespace::new(&run.cluster, &run.run.namespace), &mut self.stores.missing_namespaces);
        if answer.failure().is_some_and(|error| error.missing() == Some("namespaces")) {
            missing.found_missing(place, owner, now);
        } else if !missing.is_tried_by_another(&place, owner) && missing.forget(&place) {
            self.wake([Dependency::MissingNamespace(place)]);
        }
    }

    /// If the owner no longer tries a missing namespace, those that wait for its answer try for themselves.
    fn check_still_tries_namespaces(&mut self, owner: &ReconcileKey, now: Timestamp) {
        for (place, until) in self.stores.missing_namespaces.tried_by(owner) {
            if now < until && self.decider.awaits_a_create_on(owner, &place.cluster) {
                self.queue.enqueue_at(owner.clone(), until);
            } else {
                self.stores.missing_namespaces.forget(&place);
                self.wake([Dependency::MissingNamespace(place)]);
            }
        }
    }
}
