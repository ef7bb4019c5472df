//! Performs the backup controller's operations, and updates its metrics.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::json;
use strum::IntoEnumIterator;
use tracing::{debug, info, warn};

use super::delete_revisions::delete_revisions;
use super::messages::{BucketTarget, Input, Job, Operation, ReconcileKey, Reply};
use super::retired_record::{self, RetiredRelease};
use super::scheduled_job::{ScheduledJob, ScheduledJobKind};
use super::state::BackupController;
use crate::api::labels::ARCHIVE_FINALIZER;
use crate::api::{BackupBucket, BackupSchedule, ReleaseEvent, StorageFault};
use crate::backup::archive::Record;
use crate::backup::snapshot::{self, Backup};
use crate::backup::{Error, Storage, StorageAccess, StorageError};
use crate::retired::Outline;
use crate::runtime::cache::Delta;
use crate::runtime::client::Client;
use crate::runtime::conditions::{self, READY};
use crate::runtime::controller::Executor;
use crate::runtime::metrics::{Metrics, set_or_remove};
use crate::schedule::cron_slots;

#[derive(Clone)]
pub struct BackupExecutor(Arc<Inner>);

struct Inner {
    client: Client,
    metrics: Arc<Metrics>,
    hub_id: String,
    hub_namespace: String,
    /// A client for each bucket, kept so that its connections are reused.
    open_storage: Mutex<BTreeMap<String, (Arc<StorageAccess>, Storage)>>,
}

impl Executor<BackupController> for BackupExecutor {
    fn execute(&mut self, job: Job) -> Option<BoxFuture<'static, Input>> {
        match job {
            Job::Perform(key, operation) => return Some(self.0.clone().perform_and_log(key, operation).boxed()),
            Job::UpdateBucketMetrics(delta) => self.0.update_bucket_metrics(&delta),
            Job::CountRetired(deltas) => deltas.iter().for_each(|delta| self.0.count_retired(delta)),
            Job::UpdateScheduleMetrics(delta) => self.0.update_schedule_metrics(&delta),
        }
        None
    }
}

impl BackupExecutor {
    pub fn new(client: Client, metrics: Arc<Metrics>, hub_id: String, hub_namespace: String) -> Self {
        Self(Arc::new(Inner { client, metrics, hub_id, hub_namespace, open_storage: Mutex::default() }))
    }
}

impl Inner {
    async fn perform_and_log(self: Arc<Self>, key: ReconcileKey, operation: Operation) -> Input {
        let result = self.perform(&key, operation).await;
        match &result {
            Ok(Reply::JobEnded(Ok(message) | Err(message))) => {
                info!(object = %key, detail = ?message, "a job has ended")
            }
            Ok(_) => {}
            Err(Error::Cluster(step, error)) if error.is_conflict() => {
                debug!(object = %key, "cannot {step}: it has changed")
            }
            Err(error) => warn!(object = %key, error = error.to_string(), "trying again"),
        }
        Input::Finished(key, result)
    }

    async fn perform(&self, key: &ReconcileKey, operation: Operation) -> Result<Reply, Error> {
        let (client, status_error) = (&self.client, Error::cluster("store a status"));
        match operation {
            Operation::ReplaceBucket(bucket) => client
                .collection_of(&*bucket)
                .replace(&*bucket)
                .await
                .map(Reply::Bucket)
                .map_err(Error::cluster("set a finalizer")),
            Operation::SetSecretFinalizers(secret, finalizers) => {
                let patch =
                    json!({"metadata": {"resourceVersion": secret.resource_version(), "finalizers": finalizers}});
                let patched = client.collection_of(&*secret).merge_patch(&secret.name_any(), patch).await;
                patched.map(Reply::Secret).map_err(Error::cluster("set a finalizer"))
            }
            Operation::WriteBucketStatus(seen, status) => client
                .collection_of(&*seen)
                .replace_status(&*seen, &status)
                .await
                .map(Reply::Bucket)
                .map_err(status_error),
            Operation::WriteScheduleStatus(seen, status) => client
                .collection_of(&*seen)
                .replace_status(&*seen, &status)
                .await
                .map(Reply::Schedule)
                .map_err(status_error),
            Operation::CreateBucket(target) => Ok(Reply::Created(self.open(&target).await?.create().await?)),
            Operation::ProbeBucket(target) => {
                Ok(self.open(&target).await?.probe(&self.hub_id).await.map(|()| Reply::Nothing)?)
            }
            Operation::PurgeBucket { target, was_created } => self.purge(&self.open(&target).await?, was_created).await,
            Operation::RunScheduledJob { target, job, .. } => {
                let schedule = if let ReconcileKey::Schedule(name) = key { name.as_str() } else { "" };
                self.run_scheduled_job(&self.open(&target).await?, schedule, job).await.map(Reply::JobEnded)
            }
            Operation::Archive(target, record) => self.archive(&target, &record).await.map(|()| Reply::Nothing),
            Operation::RemoveArchiveFinalizer(target, record) => {
                self.remove_archive_finalizer(&target, &record).await.map(|()| Reply::Nothing)
            }
            Operation::DeleteRevisions(unused) => delete_revisions(client, unused).await.map(|()| Reply::Nothing),
            Operation::DeleteRelease(target, record) => {
                self.delete_release(target.as_ref(), &record).await.map(|()| Reply::Nothing)
            }
            Operation::ArchiveRetired(target, release) => {
                self.archive_retired(target.as_ref(), &release).await.map(|()| Reply::Nothing)
            }
            Operation::DeleteRetired(target, release) => {
                self.delete_retired(target.as_ref(), &release).await.map(|()| Reply::Nothing)
            }
            Operation::RemoveRetiredLabel(release) => {
                let removed = retired_record::remove_label(client, &release).await;
                removed.map(|()| Reply::Nothing).map_err(Error::cluster("remove the retired label"))
            }
        }
    }

    async fn open(&self, BucketTarget { name, access }: &BucketTarget) -> Result<Storage, Error> {
        let known = self.open_storage.lock().get(name).filter(|(opened_with, _)| opened_with == access).cloned();
        if let Some((_, storage)) = known {
            return Ok(storage);
        }
        // Opening blocks, because it reads the system's certificates from disk.
        let opening = tokio::task::spawn_blocking({
            let access = access.clone();
            move || Storage::open(&access)
        });
        let storage = opening.await.map_err(|_| StorageError::invalid("it cannot be opened".to_owned()))??;
        self.open_storage.lock().insert(name.clone(), (access.clone(), storage.clone()));
        Ok(storage)
    }

    async fn purge(&self, storage: &Storage, was_created: bool) -> Result<Reply, Error> {
        match storage.delete_own_objects(&self.hub_id, &self.hub_id).await {
            Ok(()) if was_created => storage.remove_if_empty().await?,
            Err(error) if error.fault != StorageFault::BucketNotFound => return Err(error.into()),
            _ => {}
        }
        Ok(Reply::Nothing)
    }

    async fn run_scheduled_job(
        &self,
        storage: &Storage,
        schedule: &str,
        job: ScheduledJob,
    ) -> Result<Result<String, String>, Error> {
        let (client, hub_id, hub_namespace, now) = (&self.client, &self.hub_id, &self.hub_namespace, Timestamp::now());
        Ok(match job {
            ScheduledJob::Backup(recipients) => {
                let backup = Backup {
                    client,
                    storage,
                    hub_id,
                    hub_namespace,
                    schedule: Some(schedule.to_owned()),
                    recipients: &recipients,
                };
                Ok(backup.take(now, || {}).await?.summary())
            }
            ScheduledJob::Check => match snapshot::verify_all(storage, hub_id).await? {
                (intact, errors) if errors.is_empty() => Ok(format!("snapshots that are whole: {intact}")),
                (_, errors) => Err(errors.iter().map(Error::to_string).collect::<Vec<_>>().join("; ")),
            },
            ScheduledJob::Prune(retention, zone) => Ok(format!(
                "snapshots deleted: {}",
                snapshot::prune(storage, hub_id, schedule, (retention, &zone), now).await?
            )),
        })
    }

    async fn archive(&self, target: &BucketTarget, record: &Record) -> Result<(), Error> {
        let was_written = record.upload(&self.open(target).await?, &self.hub_id, &self.client).await?;
        self.metrics.background.history.with_label_values(&["archive"]).inc_by(was_written.into());
        Ok(())
    }

    async fn remove_archive_finalizer(&self, target: &BucketTarget, record: &Record) -> Result<(), Error> {
        self.archive(target, record).await?;
        let release = &*record.release;
        let others: Vec<_> = release.finalizers().iter().filter(|name| *name != ARCHIVE_FINALIZER).collect();
        let patch = json!({"metadata": {"resourceVersion": release.resource_version(), "finalizers": others}});
        match self.client.collection_of(release).merge_patch::<ReleaseEvent>(&release.name_any(), patch).await {
            Err(error) if error.missing().is_none() => Err(Error::Cluster("remove a finalizer".to_owned(), error)),
            _ => Ok(()),
        }
    }

    /// Deletes the release before its actions. Otherwise an action that a GitOps tool recreated would be applied again.
    /// The collector deletes the reports.
    async fn delete_release(&self, target: Option<&BucketTarget>, record: &Record) -> Result<(), Error> {
        if let Some(target) = target {
            self.archive(target, record).await?;
        }
        let release = &*record.release;
        self.client
            .collection_of(release)
            .delete(release)
            .await
            .map_err(Error::cluster("delete a finished release"))?;
        self.metrics.background.history.with_label_values(&["delete"]).inc();
        info!(namespace = release.namespace(), name = release.name_any(), "deleted a finished release");
        for action in &record.actions {
            self.client.collection_of(&**action).delete(&**action).await.map_err(Error::cluster("delete an action"))?;
        }
        Ok(())
    }

    async fn archive_retired(&self, target: Option<&BucketTarget>, release: &RetiredRelease) -> Result<(), Error> {
        if let Some(target) = target {
            self.archive(target, &self.read_retired(release).await?).await?;
            let noted = release.note_archived(&self.client).await;
            noted.map_err(Error::cluster("note that a release is archived"))?;
        }
        release.retire_actions(&self.client).await.map_err(Error::cluster("retire an action"))
    }

    /// The collector does not see a retired release's reports, so they are deleted here.
    async fn delete_retired(&self, target: Option<&BucketTarget>, release: &RetiredRelease) -> Result<(), Error> {
        let record = self.read_retired(release).await?;
        self.delete_release(target, &record).await?;
        for report in record.reports.iter().map(|report| &**report) {
            self.client.collection_of(report).delete(report).await.map_err(Error::cluster("delete a report"))?;
        }
        Ok(())
    }

    async fn read_retired(&self, release: &RetiredRelease) -> Result<Record, Error> {
        release.read_record(&self.client).await.map_err(Error::cluster("read a retired release"))
    }

    fn count_retired(&self, Delta { key, old, new }: &Delta<Outline>) {
        for (release, step) in [(new, 1), (old, -1)] {
            let Some(shared) = release.as_ref().map(|release| &release.shared) else { continue };
            self.metrics.releases.add([&key.namespace, &shared.calendar, shared.phase.into()], step);
        }
    }

    fn update_bucket_metrics(&self, Delta { key, new, .. }: &Delta<BackupBucket>) {
        let ready = new.as_ref().and_then(|bucket| conditions::find(&bucket.status.as_ref()?.conditions, READY));
        set_or_remove(
            &self.metrics.background.bucket_ready,
            &[&key.name],
            ready.map(|ready| (ready.status == "True").into()),
        );
        if new.is_none() {
            self.open_storage.lock().remove(&key.name);
        }
    }

    fn update_schedule_metrics(&self, Delta { key, new, .. }: &Delta<BackupSchedule>) {
        let (metrics, mut status) =
            (&self.metrics.background, new.as_ref().and_then(|it| it.status.clone()).unwrap_or_default());
        for kind in ScheduledJobKind::iter() {
            let (job, labels) = (kind.status(&mut status).as_ref(), [key.name.as_str(), kind.into()]);
            set_or_remove(
                &metrics.backup_next,
                &labels,
                job.map(|job| cron_slots::next(&job.slots).map_or(0, Timestamp::as_second)),
            );
            let success = job.and_then(|job| job.last_success_time.as_ref());
            set_or_remove(&metrics.backup_last_success, &labels, success.map(|time| time.0.as_second()));
            let has_failed = job.map(|job| job.last_result.as_ref().is_some_and(|result| !result.succeeded).into());
            set_or_remove(&metrics.backup_failed, &labels, has_failed);
        }
    }
}
