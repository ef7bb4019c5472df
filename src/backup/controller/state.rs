//! The backup controller's state, and the limit on how much work one bucket gets at once.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::bucket::BucketHealth;
use super::in_flight::{InFlight, RecordVersion};
use super::messages::{BucketTarget, ReconcileKey};
use super::revisions::RevisionUse;
use super::schedule::LastTry;
use super::scheduled_job::ScheduledJobKind;
use super::stores::Stores;
use crate::release::CalendarRef;
use crate::runtime::config::Config;
use crate::runtime::object::{Key, Version};
use crate::runtime::work_queue::WorkQueue;

/// How many releases are archived to one bucket at once. The same limit applies to deleting releases without a bucket.
const CONCURRENT_RELEASES_PER_BUCKET: usize = 4;

#[derive(Default)]
pub struct BackupController {
    pub(super) stores: Stores,
    pub(super) queue: WorkQueue<ReconcileKey>,
    pub(super) bucket_health: BTreeMap<String, BucketHealth>,
    /// By `BackupSchedule`.
    pub(super) last_tries: BTreeMap<String, BTreeMap<ScheduledJobKind, LastTry>>,
    /// By calendar and namespace: the releases to delete. An entry counts only while the release has that version.
    pub(super) expired: BTreeMap<CalendarRef, BTreeMap<Key, Version>>,
    /// By release: the version of its record that was last read back from its bucket.
    pub(super) archived: BTreeMap<Key, RecordVersion>,
    /// By bucket: the releases that wait until it works and has capacity. The empty name stands for no bucket.
    pub(super) waiting_for_bucket: BTreeMap<String, BTreeSet<Key>>,
    /// The releases whose records lack a report or a revision, and until when they wait for it.
    pub(super) incomplete: BTreeMap<Key, Timestamp>,
    pub(super) revision_use: RevisionUse,
    pub(super) in_flight: BTreeMap<ReconcileKey, InFlight>,
}

impl BackupController {
    pub fn new(config: &Config) -> Self {
        let (hub_namespace, default_bucket) =
            (config.namespace.0.clone(), config.backup.default_bucket.clone().map(|name| name.0));
        let shard = config.shard.clone().map(|key| key.0);
        let aws_identity_buckets = config.backup.aws_identity_buckets.clone();
        let revision_use = RevisionUse::new(config.backup.revision_grace_period.0);
        Self {
            stores: Stores { hub_namespace, default_bucket, aws_identity_buckets, shard, ..Stores::default() },
            revision_use,
            ..Self::default()
        }
    }

    pub(super) fn target(&self, bucket: &str) -> Option<BucketTarget> {
        self.bucket_health.get(bucket)?.target(self.stores.buckets.get(&Key::cluster_scoped(bucket))?)
    }

    pub(super) fn in_flight_at(&self, bucket: &str) -> impl Iterator<Item = &ReconcileKey> {
        let is_in_bucket =
            move |in_flight: &InFlight| in_flight.target.as_ref().map_or("", |target| &target.name) == bucket;
        self.in_flight.iter().filter(move |(_, in_flight)| is_in_bucket(in_flight)).map(|(key, _)| key)
    }

    fn can_take_release(&self, bucket: &str) -> bool {
        let busy = self.in_flight_at(bucket).filter(|key| matches!(key, ReconcileKey::Release(_))).count();
        busy < CONCURRENT_RELEASES_PER_BUCKET && (bucket.is_empty() || self.target(bucket).is_some())
    }

    /// Whether the bucket can take the release now. If not, the release waits for it.
    pub(super) fn take_turn_at(&mut self, bucket: Option<String>, release: &Key) -> bool {
        let bucket = bucket.unwrap_or_default();
        let can_take_it = self.can_take_release(&bucket);
        if !can_take_it {
            self.waiting_for_bucket.entry(bucket).or_default().insert(release.clone());
        }
        can_take_it
    }

    /// Enqueues one release for each bucket with capacity, so that a backlog costs nothing while its bucket is down.
    pub(super) fn enqueue_next_waiting(&mut self) {
        let with_capacity: Vec<_> =
            self.waiting_for_bucket.keys().filter(|bucket| self.can_take_release(bucket)).cloned().collect();
        for first in with_capacity.iter().filter_map(|bucket| self.waiting_for_bucket.get(bucket)?.first()) {
            self.queue.enqueue(ReconcileKey::Release(first.clone()));
        }
    }
}
