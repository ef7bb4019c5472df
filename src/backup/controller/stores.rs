//! The backup controller's caches and indexes, and the lookups that its decisions make in them.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::archived_actions::actions_to_archive;
use super::revision_references::RefersToRevisions;
use crate::api::labels::ARCHIVE_FINALIZER;
use crate::api::{
    BackupBucket, BackupSchedule, DeploymentRecord, PipelineRunReport, ReleaseAction, ReleaseCalendar, ReleaseEvent,
    ReleaseGroup, ReleaseRevision, ReleaseSchedule,
};
use crate::backup::archive::Record;
use crate::backup::{S3Credentials, StorageAccess, StorageError};
use crate::release::CalendarRef;
use crate::retired::Outline;
use crate::runtime::cache::Cache;
use crate::runtime::config::BucketUrl;
use crate::runtime::index::Index;
use crate::runtime::object::{Key, Object};

#[derive(Default)]
pub struct Stores {
    pub hub_namespace: String,
    pub default_bucket: Option<String>,
    pub aws_identity_buckets: Vec<BucketUrl>,
    /// This instance's shard key, if it has one.
    pub shard: Option<String>,
    pub buckets: Cache<BackupBucket>,
    pub secrets: Cache<Secret>,
    pub backup_schedules: Cache<BackupSchedule>,
    pub release_schedules: Cache<ReleaseSchedule>,
    pub calendars: Cache<ReleaseCalendar>,
    pub releases: Cache<ReleaseEvent>,
    /// For a moment, a release may be both here and in `releases`, or in neither.
    pub retired: Cache<Outline>,
    pub groups: Cache<ReleaseGroup>,
    pub actions: Cache<ReleaseAction>,
    pub reports: Cache<PipelineRunReport>,
    pub revisions: Cache<ReleaseRevision>,
    pub deployments: Cache<DeploymentRecord>,
    /// By the calendar, and then the releases' namespace.
    pub retired_of_calendar: Index<(Key, String), Key>,
    pub releases_of_calendar: Index<(Key, String), Key>,
    /// The releases that a schedule created.
    pub scheduled_releases_of_calendar: Index<CalendarRef, Key>,
    /// By predecessor: the unsettled releases that the hub has bound to it, in any namespace.
    pub successors_of_release: Index<Key, Key>,
    pub calendars_of_bucket: Index<String, Key>,
    /// The releases that have the archive finalizer, by the bucket that their calendar last named.
    pub unarchived_releases_of_bucket: Index<String, Key>,
    pub actions_of_release: Index<Key, Key>,
    /// This index and the next are keyed by a run's namespace and UID. A shared stage's run belongs to every member.
    pub reports_of_run: Index<Key, Key>,
    pub releases_of_run: Index<Key, Key>,
}

impl Stores {
    pub fn is_synced(&self) -> bool {
        let caches = [
            self.buckets.is_synced(),
            self.secrets.is_synced(),
            self.backup_schedules.is_synced(),
            self.release_schedules.is_synced(),
            self.calendars.is_synced(),
            self.releases.is_synced(),
            self.retired.is_synced(),
            self.groups.is_synced(),
            self.actions.is_synced(),
            self.reports.is_synced(),
            self.revisions.is_synced(),
            self.deployments.is_synced(),
        ];
        !caches.contains(&false)
    }

    /// A calendar that is not shared does not exist for other namespaces.
    pub fn calendar(&self, used: &CalendarRef) -> Option<&Arc<ReleaseCalendar>> {
        self.calendars.get(&used.key).filter(|calendar| used.may_use(calendar))
    }

    pub fn releases_of(&self, used: &CalendarRef) -> impl Iterator<Item = &Arc<ReleaseEvent>> {
        let keys = self.releases_of_calendar.get(&(used.key.clone(), used.namespace.clone()));
        keys.filter_map(|key| self.releases.get(key))
    }

    /// Those that [`Self::releases_of`] lacks.
    pub fn retired_of(&self, used: &CalendarRef) -> impl Iterator<Item = &Arc<Outline>> {
        let keys = self.retired_of_calendar.get(&(used.key.clone(), used.namespace.clone()));
        keys.filter(|key| self.releases.get(key).is_none()).filter_map(|key| self.retired.get(key))
    }

    /// The calendar, once for each namespace that has releases of it.
    pub fn uses_of(&self, calendar: &Key) -> BTreeSet<CalendarRef> {
        let indexes = [&self.releases_of_calendar, &self.retired_of_calendar].into_iter();
        indexes
            .flat_map(|index| index.keys_from((calendar.clone(), String::new())).take_while(|(key, _)| key == calendar))
            .map(|(key, namespace)| CalendarRef { namespace: namespace.clone(), key: key.clone() })
            .collect()
    }

    /// The calendars that the namespace's schedules have created releases of.
    pub fn scheduled_calendars_in(&self, namespace: &str) -> Vec<CalendarRef> {
        let first = CalendarRef { namespace: namespace.to_owned(), key: Key::default() };
        let from_the_first = self.scheduled_releases_of_calendar.keys_from(first);
        from_the_first.take_while(|used| used.namespace == namespace).cloned().collect()
    }

    pub fn access(&self, bucket: &BackupBucket) -> Result<StorageAccess, StorageError> {
        let from_secret = |name: &String| match self.secrets.get(&Key::new(&self.hub_namespace, name)) {
            Some(secret) => S3Credentials::from_secret(secret),
            None => {
                Err(StorageError::invalid(format!("namespace {} has no Secret {name}: create it", self.hub_namespace)))
            }
        };
        let credentials = match secret_of(bucket) {
            Some(name) => Some(from_secret(name)?),
            None => S3Credentials::without_secret(&bucket.spec.provider, &self.aws_identity_buckets)?,
        };
        Ok(StorageAccess { provider: bucket.spec.provider.clone(), credentials })
    }

    /// Whether the bucket exists, and is only for the calendars of other namespaces.
    pub fn is_closed_to(&self, bucket: Option<&String>, calendar: &Key) -> bool {
        self.bucket(bucket).is_some_and(|bucket| !bucket.is_open_to(&calendar.namespace))
    }

    /// Whether the bucket belongs to this instance's shard. Work without a bucket is for the instance without a key.
    pub fn is_responsible_for(&self, bucket: Option<&String>) -> bool {
        self.bucket(bucket).and_then(|bucket| bucket.shard()) == self.shard.as_deref()
    }

    /// Until a shard's instance takes over a bucket, the instance without a key reports that in statuses.
    pub fn reports_missing_shard_of(&self, bucket: Option<&String>) -> bool {
        self.shard.is_none() && self.bucket(bucket).is_some_and(|bucket| bucket.awaited_shard().is_some())
    }

    fn bucket(&self, name: Option<&String>) -> Option<&Arc<BackupBucket>> {
        self.buckets.get(&Key::cluster_scoped(name?))
    }

    pub fn bucket_of<'a>(&'a self, schedule: &'a BackupSchedule) -> Option<&'a String> {
        schedule.spec.bucket.as_ref().or(self.default_bucket.as_ref())
    }

    /// The objects that use the bucket, as `status.usedBy` names them.
    pub fn users_of(&self, bucket: &String) -> Vec<String> {
        let schedules = self.backup_schedules.objects().filter(|schedule| self.bucket_of(schedule) == Some(bucket));
        let may_use = |calendar: &Key| !self.is_closed_to(Some(bucket), calendar);
        let calendars = self.calendars_of_bucket.get(bucket).filter(|calendar| may_use(calendar));
        let calendars = calendars.map(|calendar| format!("ReleaseCalendar {calendar}"));
        let unarchived = self.unarchived_releases_of_bucket.get(bucket).filter_map(|key| self.releases.get(key));
        let unarchived = unarchived.filter(|release| may_use(&CalendarRef::of(release).key));
        let without_calendar = unarchived.filter(|release| self.calendar(&CalendarRef::of(release)).is_none());
        let schedules = schedules.map(|schedule| format!("BackupSchedule {}", schedule.name_any()));
        schedules
            .chain(calendars)
            .chain(without_calendar.map(|release| format!("ReleaseEvent {}", release.key())))
            .collect()
    }

    /// The bucket of the release's calendar. If the calendar is gone, the bucket that still awaits the release's
    /// record.
    pub fn archive_bucket_for<'a>(&'a self, release: &'a ReleaseEvent) -> Option<&'a String> {
        self.calendar(&CalendarRef::of(release))
            .map_or_else(|| pending_archive_bucket(release), |calendar| history_bucket(calendar))
    }

    pub fn actions_on(&self, release: &Key) -> impl Iterator<Item = &Arc<ReleaseAction>> {
        self.actions_of_release.get(release).filter_map(|key| self.actions.get(key))
    }

    pub fn report_of(&self, run: &Key) -> Option<&Arc<PipelineRunReport>> {
        self.reports_of_run.get(run).find_map(|key| self.reports.get(key))
    }

    pub fn record(&self, release: &Arc<ReleaseEvent>) -> Record {
        let reports = runs_of(release).filter_map(|run| self.report_of(&run));
        let revisions = self.revisions_of(release).flatten().cloned().collect();
        Record {
            revisions,
            ..Record::new(
                release.clone(),
                reports.cloned().collect(),
                actions_to_archive(release, self.actions_on(&release.key())),
            )
        }
    }

    /// Whether each run's report shows that the run has ended. Reports are written some time after the release.
    pub fn has_final_reports(&self, release: &ReleaseEvent) -> bool {
        let mut claimed = release.execution().pipeline_runs.iter().filter_map(|record| record.claimed_uid());
        claimed.all(|uid| {
            let report = self.report_of(&release.key().sibling(uid));
            report.and_then(|report| report.status.as_ref()).is_some_and(|status| status.phase.has_ended())
        })
    }

    /// Each revision that the release refers to, or `None` for one that is not in the cache.
    pub fn revisions_of(&self, release: &ReleaseEvent) -> impl Iterator<Item = Option<&Arc<ReleaseRevision>>> {
        release
            .referenced_revisions()
            .into_iter()
            .flatten()
            .map(|name| self.revisions.get(&Key::new(&self.hub_namespace, name)))
    }
}

/// The bucket that the release's status names, while the release has the archive finalizer.
pub fn pending_archive_bucket(release: &ReleaseEvent) -> Option<&String> {
    release.status.as_ref()?.report_to.as_ref()?.bucket.as_ref().filter(|_| release.has_finalizer(ARCHIVE_FINALIZER))
}

pub fn secret_of(bucket: &BackupBucket) -> Option<&String> {
    Some(&bucket.spec.secret_ref.as_ref()?.name)
}

pub fn history_bucket(calendar: &ReleaseCalendar) -> Option<&String> {
    calendar.spec.history.as_ref()?.bucket.as_ref()
}

pub fn runs_of(release: &ReleaseEvent) -> impl Iterator<Item = Key> {
    release.execution().pipeline_runs.iter().filter_map(|record| Some(release.key().sibling(record.uid.as_ref()?)))
}

pub fn calendar_of_retired(release: &Outline) -> CalendarRef {
    CalendarRef::new(&release.key().namespace, &release.shared.calendar)
}
