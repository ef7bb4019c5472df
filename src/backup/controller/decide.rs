//! Takes the next key from the work queue, and plans its next operation.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use super::in_flight::{InFlight, Purpose, record_version};
use super::messages::{BucketTarget, Input, Job, Operation, ReconcileKey};
use super::schedule::{self, BucketAvailability};
use super::state::BackupController;
use super::stores::history_bucket;
use super::{bucket, history};
use crate::api::BackupBucket;
use crate::api::labels::ARCHIVE_FINALIZER;
use crate::backup::storage::provider;
use crate::release::CalendarRef;
use crate::runtime::backoff;
use crate::runtime::controller::Controller;
use crate::runtime::object::{Key, Object};

/// How long the archive finalizer waits for a report or a revision that the record lacks. A report takes a second or
/// two, but never comes in a namespace that is terminating or out of quota.
const INCOMPLETE_RECORD_WAIT: Duration = Duration::from_secs(30);

impl Controller for BackupController {
    type Input = Input;
    type Job = Job;

    fn observe(&mut self, input: Input, now: Timestamp) -> Vec<Job> {
        self.apply_input(input, now)
    }

    fn decide(&mut self, now: Timestamp) -> Option<Vec<Job>> {
        let key = self.stores.is_synced().then(|| self.queue.pop(now))??;
        let (operation, wake_at) = match &key {
            ReconcileKey::Bucket(name) => self.plan_bucket(name, now),
            ReconcileKey::Secret(name) => (self.plan_secret(name), None),
            ReconcileKey::Schedule(name) => self.plan_schedule(name, now),
            ReconcileKey::Calendar(used) => (None, self.plan_calendar(used, now)),
            ReconcileKey::Release(key) => {
                (self.plan_release(key, now), self.incomplete.get(key).copied().filter(|deadline| *deadline > now))
            }
            ReconcileKey::Revisions => {
                let (unused, wake_at) = self.revision_use.plan(&self.stores, now);
                ((!unused.is_empty()).then_some(Operation::DeleteRevisions(unused)), wake_at)
            }
        };
        wake_at.into_iter().for_each(|time| self.queue.enqueue_at(key.clone(), time));
        match &operation {
            Some(operation) => {
                self.in_flight.insert(key.clone(), InFlight::of(operation, now));
                self.queue.start_job(key.clone());
            }
            None => self.queue.reset_failures(&key),
        }
        self.enqueue_next_waiting();
        Some(Vec::from_iter(operation.map(|operation| Job::Perform(key, operation))))
    }

    fn next_due(&self) -> Option<Timestamp> {
        self.queue.next_due().filter(|_| self.stores.is_synced())
    }

    fn depth(&self) -> usize {
        self.queue.depth() + self.waiting_for_bucket.values().map(BTreeSet::len).sum::<usize>()
    }
}

impl BackupController {
    fn plan_bucket(&mut self, name: &String, now: Timestamp) -> (Option<Operation>, Option<Timestamp>) {
        let is_in_use = self.in_flight_at(name).next().is_some();
        let Some(bucket) = self.stores.buckets.get(&Key::cluster_scoped(name)) else { return (None, None) };
        if !self.stores.is_responsible_for(Some(name)) {
            return (
                bucket::plan_missing_shard(bucket, now).filter(|_| self.stores.reports_missing_shard_of(Some(name))),
                None,
            );
        }
        bucket::plan(&self.stores, bucket, self.bucket_health.entry(name.clone()).or_default(), is_in_use, now)
    }

    fn plan_secret(&self, name: &str) -> Option<Operation> {
        let secret = self.stores.secrets.get(&Key::new(&self.stores.hub_namespace, name));
        bucket::plan_secret(&self.stores, secret.filter(|_| self.stores.is_responsible_for(None))?)
    }

    fn plan_schedule(&self, name: &str, now: Timestamp) -> (Option<Operation>, Option<Timestamp>) {
        let Some(schedule) = self.stores.backup_schedules.get(&Key::cluster_scoped(name)) else { return (None, None) };
        let (bucket, no_tries) = (self.stores.bucket_of(schedule), BTreeMap::new());
        if !self.stores.is_responsible_for(bucket) && !self.stores.reports_missing_shard_of(bucket) {
            return (None, None);
        }
        schedule::plan(
            schedule,
            (bucket, self.availability(bucket)),
            self.last_tries.get(name).unwrap_or(&no_tries),
            now,
        )
    }

    fn availability(&self, name: Option<&String>) -> BucketAvailability {
        let Some(name) = name else {
            return BucketAvailability::Unusable(
                "it names no bucket: set spec.bucket, or the hub's backup.defaultBucket".to_owned(),
            );
        };
        let Some(bucket) = self.stores.buckets.get(&Key::cluster_scoped(name)) else {
            return BucketAvailability::Unusable(BackupBucket::not_found_message(name));
        };
        let runs_job_there = |in_flight: &InFlight| {
            let address = in_flight.target.as_ref().map(|target| provider::address(&target.access.provider));
            matches!(in_flight.purpose, Purpose::ScheduledJob { .. })
                && address == Some(provider::address(&bucket.spec.provider))
        };
        match self.target(name) {
            Some(_) if self.in_flight.values().any(runs_job_there) => BucketAvailability::Busy,
            Some(target) => BucketAvailability::Free(target),
            None => bucket.why_unusable().map_or(BucketAvailability::Busy, BucketAvailability::Unusable),
        }
    }

    /// Recomputes one namespace's expired releases of a calendar, and enqueues the new ones. Returns when the next one
    /// expires.
    fn plan_calendar(&mut self, used: &CalendarRef, now: Timestamp) -> Option<Timestamp> {
        let before = self.expired.remove(used).unwrap_or_default();
        let calendar =
            self.stores.calendar(used).filter(|calendar| self.stores.is_responsible_for(history_bucket(calendar)))?;
        let (expired, wake_at) = history::expired_releases(&self.stores, used, calendar, now);
        let newly_expired = expired.iter().filter(|(release, version)| before.get(release) != Some(version));
        newly_expired.for_each(|(release, _)| self.queue.enqueue(ReconcileKey::Release(release.clone())));
        self.expired.extend((!expired.is_empty()).then(|| (used.clone(), expired)));
        wake_at
    }

    /// The next step of a finished release: archive it, remove its archive finalizer, or delete it once it has expired.
    fn plan_release(&mut self, key: &Key, now: Timestamp) -> Option<Operation> {
        self.waiting_for_bucket.retain(|_, queue| !(queue.remove(key) && queue.is_empty()));
        let (stores, deadline) = (&self.stores, self.incomplete.remove(key));
        let Some(release) = stores.releases.get(key) else {
            return self.plan_retired(&stores.retired.get(key)?.clone());
        };
        let release = Some(release).filter(|it| it.is_settled() && !it.execution().is_from_a_later_version())?;
        let bucket = Some(stores.archive_bucket_for(release)).filter(|bucket| stores.is_responsible_for(*bucket))?;
        // As when the bucket is missing, the release is neither archived nor deleted.
        if stores.is_closed_to(bucket, &CalendarRef::of(release).key) {
            return None;
        }
        let are_actions_decided = stores.actions_on(key).all(|action| action.status.is_some());
        let version = self.expired.get(&CalendarRef::of(release)).and_then(|expired| expired.get(key));
        let is_expired = are_actions_decided && version == Some(&release.version());
        let record = (is_expired || bucket.is_some()).then(|| stores.record(release))?;
        let (target, has_archive_finalizer) =
            (bucket.and_then(|bucket| self.target(bucket)), release.has_finalizer(ARCHIVE_FINALIZER));

        let has_reports = bucket.is_none() || stores.has_final_reports(release);
        let is_complete = bucket.is_none() || has_reports && stores.revisions_of(release).all(|found| found.is_some());
        let deadline = (!is_complete && (has_archive_finalizer || is_expired))
            .then(|| deadline.unwrap_or(backoff::after(now, INCOMPLETE_RECORD_WAIT)));
        self.incomplete.extend(deadline.map(|deadline| (key.clone(), deadline)));
        let is_final = are_actions_decided && deadline.is_none_or(|deadline| deadline <= now);
        let (may_remove_finalizer, may_delete) =
            (is_final && has_archive_finalizer, is_final && is_expired && has_reports && !has_archive_finalizer);

        let is_archived = |target: &BucketTarget| self.archived.get(key) == Some(&record_version(target, &record));
        if !may_remove_finalizer && !may_delete && target.as_ref().is_some_and(is_archived) {
            return None;
        }
        if !self.take_turn_at(bucket.cloned(), key) {
            return None;
        }
        Some(match (may_delete, may_remove_finalizer) {
            (true, _) => Operation::DeleteRelease(target, record),
            (_, true) => Operation::RemoveArchiveFinalizer(target?, record),
            _ => Operation::Archive(target?, record),
        })
    }
}
