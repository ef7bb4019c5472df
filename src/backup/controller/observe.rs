//! Applies each change from a watch and each operation's result, and enqueues the keys that they affect.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::in_flight::{InFlight, Purpose};
use super::messages::{BucketTarget, Input, Job, ReconcileKey, Reply};
use super::revision_references::RefersToRevisions;
use super::revisions::is_revision_secret;
use super::schedule::LastTry;
use super::state::BackupController;
use super::stores::{calendar_of_retired, history_bucket, pending_archive_bucket, runs_of, secret_of};
use crate::api::{BackupBucket, BackupSchedule, PipelineRunReport, ReleaseCalendar, ReleaseEvent};
use crate::backup::Error;
use crate::backup::audit::release_of;
use crate::backup::storage::provider;
use crate::release::{CalendarRef, bound_predecessors, calendar_of};
use crate::retired::Outline;
use crate::runtime::backoff;
use crate::runtime::cache::Delta;
use crate::runtime::object::{Key, Object};

/// Finding the expired releases reads all of a calendar's releases, so a burst of changes shares one pass.
const HISTORY_DEBOUNCE: Duration = Duration::from_secs(1);

impl BackupController {
    /// Returns the jobs that update metrics.
    pub(super) fn apply_input(&mut self, input: Input, now: Timestamp) -> Vec<Job> {
        let (stores, mut jobs) = (&mut self.stores, Vec::new());
        match input {
            Input::Buckets(change) => {
                jobs.extend(stores.buckets.apply(change).into_iter().map(|delta| self.bucket_changed(delta)))
            }
            Input::Secrets(change) => stores.secrets.apply(change).iter().for_each(|delta| self.secret_changed(delta)),
            Input::BackupSchedules(change) => {
                jobs.extend(
                    stores.backup_schedules.apply(change).into_iter().map(|delta| self.schedule_changed(delta)),
                );
            }
            Input::ReleaseSchedules(change) => {
                let deltas = stores.release_schedules.apply(change);
                for delta in deltas.iter().filter(|delta| delta.differs_in(|schedule| schedule.spec.clone())) {
                    let calendars = self.stores.scheduled_calendars_in(&delta.key.namespace);
                    calendars.into_iter().for_each(|used| self.recompute_history(used));
                }
            }
            Input::Calendars(change) => {
                stores.calendars.apply(change).iter().for_each(|delta| self.calendar_changed(delta))
            }
            Input::Releases(change) => {
                stores.releases.apply(change).iter().for_each(|delta| self.release_changed(delta, now))
            }
            Input::Retired(change) => {
                let deltas = stores.retired.apply(change);
                deltas.iter().for_each(|delta| self.retired_changed(delta, now));
                jobs.push(Job::CountRetired(deltas));
            }
            Input::Groups(change) => {
                for delta in stores.groups.apply(change) {
                    self.count_revision_references(&delta);
                    for group in delta.old_and_new() {
                        self.enqueue_history_soon(CalendarRef::new(&delta.key.namespace, &group.spec.calendar), now);
                    }
                }
            }
            Input::Actions(change) => {
                for delta in stores.actions.apply(change) {
                    stores
                        .actions_of_release
                        .apply_delta(&delta, |action| [(delta.key.sibling(release_of(action)), action.key())]);
                    delta.old_and_new().for_each(|action| {
                        self.queue.enqueue(ReconcileKey::Release(delta.key.sibling(release_of(action))))
                    });
                }
            }
            Input::Reports(change) => {
                for delta in stores.reports.apply(change) {
                    let run = |report: &PipelineRunReport| {
                        report.spec.source.is_none().then(|| delta.key.sibling(&report.spec.uid))
                    };
                    stores.reports_of_run.apply_delta(&delta, |report| run(report).zip(Some(delta.key.clone())));
                    let releases = delta.old_and_new().filter_map(run).flat_map(|run| stores.releases_of_run.get(&run));
                    releases.for_each(|release| self.queue.enqueue(ReconcileKey::Release(release.clone())));
                }
            }
            Input::Revisions(change) => {
                stores.revisions.apply(change).iter().for_each(|delta| self.revision_changed(&delta.key.name))
            }
            Input::DeploymentRecords(change) => {
                stores.deployments.apply(change).iter().for_each(|delta| self.count_revision_references(delta))
            }
            Input::Finished(key, result) => jobs.extend(self.operation_ended(key, result, now)),
        }
        self.enqueue_next_waiting();
        // The gauges come from statuses, so the instance without a shard key exports them all, even while a shard is
        // down. A shard needs to hear only of a deleted bucket, to drop its client.
        jobs.retain(|job| {
            self.stores.shard.is_none() || matches!(job, Job::UpdateBucketMetrics(delta) if delta.new.is_none())
        });
        jobs
    }

    fn bucket_changed(&mut self, delta: Delta<BackupBucket>) -> Job {
        let is_new_here = delta.differs_in(|bucket| (bucket.uid(), bucket.shard().map(str::to_owned)));
        if is_new_here {
            self.bucket_health.remove(&delta.key.name);
        }
        if is_new_here || delta.differs_in(|it| (it.spec.namespaces.clone(), provider::address(&it.spec.provider))) {
            for calendar in self.stores.calendars_of_bucket.get(&delta.key.name).cloned().collect::<Vec<_>>() {
                self.enqueue_releases_of(&calendar);
                self.recompute_histories_of(&calendar);
            }
            let unarchived = self.stores.unarchived_releases_of_bucket.get(&delta.key.name);
            unarchived.for_each(|release| self.queue.enqueue(ReconcileKey::Release(release.clone())));
        }
        delta
            .old_and_new()
            .filter_map(secret_of)
            .for_each(|secret| self.queue.enqueue(ReconcileKey::Secret(secret.clone())));
        self.enqueue_buckets_and_schedules();
        Job::UpdateBucketMetrics(delta)
    }

    fn secret_changed(&mut self, delta: &Delta<Secret>) {
        let name = &delta.key.name;
        if delta.old_and_new().any(is_revision_secret) {
            self.revision_changed(name);
        }
        self.queue.enqueue(ReconcileKey::Secret(name.clone()));
        let users = self.stores.buckets.objects().filter(|bucket| secret_of(bucket) == Some(name));
        users.for_each(|bucket| self.queue.enqueue(ReconcileKey::Bucket(bucket.name_any())));
    }

    fn revision_changed(&mut self, name: &str) {
        self.revision_use.mark_changed(name);
        self.queue.enqueue(ReconcileKey::Revisions);
        self.incomplete.keys().for_each(|release| self.queue.enqueue(ReconcileKey::Release(release.clone())));
    }

    fn count_revision_references(&mut self, delta: &Delta<impl RefersToRevisions>) {
        if self.revision_use.count_references(delta) {
            self.queue.enqueue(ReconcileKey::Revisions);
        }
    }

    fn schedule_changed(&mut self, delta: Delta<BackupSchedule>) -> Job {
        if delta.differs_in(|schedule| schedule.uid()) {
            self.last_tries.remove(&delta.key.name);
        }
        self.enqueue_buckets_and_schedules();
        Job::UpdateScheduleMetrics(delta)
    }

    /// Enqueues all of them. Only the platform team creates these kinds, so they are few.
    fn enqueue_buckets_and_schedules(&mut self) {
        let buckets = self.stores.buckets.objects().map(|bucket| ReconcileKey::Bucket(bucket.name_any()));
        let schedules =
            self.stores.backup_schedules.objects().map(|schedule| ReconcileKey::Schedule(schedule.name_any()));
        buckets.chain(schedules).for_each(|key| self.queue.enqueue(key));
    }

    fn calendar_changed(&mut self, delta: &Delta<ReleaseCalendar>) {
        self.count_revision_references(delta);
        self.stores
            .calendars_of_bucket
            .apply_delta(delta, |calendar| history_bucket(calendar).cloned().zip(Some(calendar.key())));
        if delta.differs_in(|calendar| (history_bucket(calendar).cloned(), calendar.is_shared())) {
            delta
                .old_and_new()
                .filter_map(history_bucket)
                .for_each(|bucket| self.queue.enqueue(ReconcileKey::Bucket(bucket.clone())));
            self.enqueue_releases_of(&delta.key);
        }
        if delta.differs_in(|calendar| (calendar.spec.clone(), calendar.is_shared())) {
            self.recompute_histories_of(&delta.key);
        }
    }

    fn enqueue_releases_of(&mut self, calendar: &Key) {
        for used in self.stores.uses_of(calendar) {
            let retired = self.stores.retired_of(&used).map(|release| release.key());
            let all = self.stores.releases_of(&used).map(|release| release.key()).chain(retired);
            all.for_each(|key| self.queue.enqueue(ReconcileKey::Release(key)));
        }
    }

    fn retired_changed(&mut self, delta: &Delta<Outline>, now: Timestamp) {
        self.count_revision_references(delta);
        self.stores.retired_of_calendar.apply_delta(delta, |release| {
            [((calendar_of_retired(release).key, delta.key.namespace.clone()), delta.key.clone())]
        });
        self.queue.enqueue(ReconcileKey::Release(delta.key.clone()));
        delta.old_and_new().for_each(|release| self.enqueue_history_soon(calendar_of_retired(release), now));
    }

    fn release_changed(&mut self, delta: &Delta<ReleaseEvent>, now: Timestamp) {
        self.count_revision_references(delta);
        let stores = &mut self.stores;
        stores
            .unarchived_releases_of_bucket
            .apply_delta(delta, |release| pending_archive_bucket(release).cloned().zip(Some(delta.key.clone())));
        if delta.differs_in(|release| pending_archive_bucket(release).cloned()) {
            let without_calendar =
                delta.old_and_new().filter(|release| stores.calendar(&CalendarRef::of(release)).is_none());
            without_calendar
                .filter_map(pending_archive_bucket)
                .for_each(|bucket| self.queue.enqueue(ReconcileKey::Bucket(bucket.clone())));
        }
        stores
            .releases_of_calendar
            .apply_delta(delta, |release| [((calendar_of(release), delta.key.namespace.clone()), delta.key.clone())]);
        stores
            .scheduled_releases_of_calendar
            .apply_delta(delta, |release| release.schedule().map(|_| (CalendarRef::of(release), release.key())));
        stores.releases_of_run.apply_delta(delta, |release| {
            runs_of(release).filter(|_| release.is_settled()).map(|run| (run, delta.key.clone())).collect::<Vec<_>>()
        });
        self.archived.remove(&delta.key);
        if delta.new.is_none() || delta.old_and_new().any(ReleaseEvent::is_settled) {
            self.queue.enqueue(ReconcileKey::Release(delta.key.clone()));
        }
        for release in delta.old_and_new() {
            // A new release's `runAfter` may need a release that had just expired.
            if delta.old.is_none() && !release.spec.run_after.is_empty() {
                self.expired.remove(&CalendarRef::of(release));
            }
            self.enqueue_history_soon(CalendarRef::of(release), now);
        }
        if delta.differs_in(awaited_predecessors) {
            self.predecessors_changed(delta, now);
        }
    }

    /// A predecessor may be in another calendar or namespace, whose history nothing else would recompute.
    fn predecessors_changed(&mut self, delta: &Delta<ReleaseEvent>, now: Timestamp) {
        self.stores.successors_of_release.apply_delta(delta, |release| {
            awaited_predecessors(release).into_iter().map(|predecessor| (predecessor, delta.key.clone()))
        });
        for key in delta.old_and_new().flat_map(awaited_predecessors) {
            let Some(used) = self.stores.releases.get(&key).map(|it| CalendarRef::of(it)) else { continue };
            self.expired.get_mut(&used).and_then(|expired| expired.remove(&key));
            self.enqueue_history_soon(used, now);
        }
    }

    fn enqueue_history_soon(&mut self, calendar: CalendarRef, now: Timestamp) {
        self.queue.enqueue_at(ReconcileKey::Calendar(calendar), backoff::after(now, HISTORY_DEBOUNCE));
    }

    fn recompute_histories_of(&mut self, calendar: &Key) {
        self.stores.uses_of(calendar).into_iter().for_each(|used| self.recompute_history(used));
    }

    /// Forgets the calendar's expired releases at once, so that none is deleted under limits that have changed.
    fn recompute_history(&mut self, calendar: CalendarRef) {
        self.expired.remove(&calendar);
        self.queue.enqueue(ReconcileKey::Calendar(calendar));
    }

    fn operation_ended(&mut self, key: ReconcileKey, result: Result<Reply, Error>, now: Timestamp) -> Option<Job> {
        let InFlight { target, purpose } = self.in_flight.remove(&key)?;
        // Buckets and scheduled jobs have their own retry delays, so their failures skip the queue's backoff.
        let has_own_backoff =
            matches!(result, Err(Error::Storage(_))) || matches!(purpose, Purpose::ScheduledJob { .. });
        self.queue.finish_job(key.clone(), &if has_own_backoff { Ok(()) } else { result.as_ref().map(drop) }, now);
        if let Some(target) = &target {
            self.update_bucket_health(target, &purpose, &result, now);
        }
        if has_own_backoff {
            self.queue.enqueue(key.clone());
        }
        let stores = &mut self.stores;
        match (key, purpose, result) {
            (ReconcileKey::Schedule(name), Purpose::ScheduledJob { kind, slot, began }, result) => {
                let verdict =
                    result.map(|reply| if let Reply::JobEnded(verdict) = reply { verdict } else { Ok(String::new()) });
                let last_try = LastTry::new(slot, began, verdict.map_err(|error| error.to_string()), now);
                if stores.backup_schedules.get(&Key::cluster_scoped(&name)).is_some() {
                    self.last_tries.entry(name).or_default().insert(kind, last_try);
                }
            }
            (ReconcileKey::Release(key), Purpose::Archive(version), Ok(_)) if stores.releases.get(&key).is_some() => {
                self.archived.insert(key, version);
            }
            (_, _, Ok(Reply::Bucket(bucket))) => {
                return stores.buckets.apply_reply(bucket).map(|delta| self.bucket_changed(delta));
            }
            (_, _, Ok(Reply::Schedule(schedule))) => {
                return stores.backup_schedules.apply_reply(schedule).map(|delta| self.schedule_changed(delta));
            }
            (_, _, Ok(Reply::Secret(secret))) => drop(stores.secrets.apply_reply(secret)),
            _ => {}
        }
        None
    }

    fn update_bucket_health(
        &mut self,
        target: &BucketTarget,
        purpose: &Purpose,
        result: &Result<Reply, Error>,
        now: Timestamp,
    ) {
        self.enqueue_buckets_and_schedules();
        let Some(health) = self.bucket_health.get_mut(&target.name) else { return };
        if matches!(result, Ok(Reply::Created(true))) {
            health.created = Some(provider::container(&target.access.provider));
        }
        match (result, purpose) {
            _ if !health.applies_to(target) => {}
            (Err(Error::Storage(error)), _) => health.record_failure(error.clone(), now),
            (Ok(_), Purpose::AdvanceBucket(stage)) => health.advance_to(*stage),
            (Ok(_), _) => health.record_success(),
            (Err(_), _) => {}
        }
    }
}

fn awaited_predecessors(release: &ReleaseEvent) -> Vec<Key> {
    if release.is_settled() { Vec::new() } else { bound_predecessors(release) }
}
