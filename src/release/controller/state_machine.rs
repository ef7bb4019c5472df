//! The release controller: it keeps the stores up to date, and plans the objects that each change concerns.
//!
//! It makes one decision at a time. Each sees the replies to the hub's earlier writes, even when the watches lag.

mod changes;
mod results;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::decide::{Decider, Decision};
use super::input::Input;
use super::job::Job;
use super::throttle::Throttle;
use crate::release::model::dependency::Dependency;
use crate::release::model::key::ReconcileKey;
use crate::release::model::template_watches::TemplateWatches;
use crate::release::model::watches::Watched;
use crate::release::reconcile::awaited_logs::AwaitedLogs;
use crate::release::store::stores::Stores;
use crate::release::store::view::View;
use crate::runtime::config::Config;
use crate::runtime::controller::Controller;
use crate::runtime::index::Index;
use crate::runtime::object::Key;
use crate::runtime::work_queue::WorkQueue;

/// How many writes in a row must fail before an Event says so. With fewer, every brief failure would be reported.
const WARN_AFTER_FAILURES: u32 = 4;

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
        self.apply_input(input, now);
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
    ///
    /// A change in slots or resources does not wake an owner whose creates are deferred. It could not use them yet, and
    /// by choosing another worker it would wake the other such owners, which would wake it in turn.
    fn wake(&mut self, dependencies: impl IntoIterator<Item = Dependency>) {
        for dependency in dependencies {
            let is_about_capacity = matches!(dependency, Dependency::Slots(_) | Dependency::Resources);
            self.dependents
                .get(&dependency)
                .filter(|owner| !(is_about_capacity && self.decider.are_creates_deferred(owner)))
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
        let owners = slots.entries_that_fit(&cluster, limit.unwrap_or(0)).map(|entry| &entry.owner);
        owners.filter(|owner| !self.decider.are_creates_deferred(owner)).for_each(|it| self.queue.enqueue(it.clone()));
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
