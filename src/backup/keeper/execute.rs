//! Doing the keeper's chores.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::json;
use tracing::{debug, info, warn};

use super::jobs::{Task, Work};
use super::sweep::sweep;
use super::{Chore, Done, Input, Job, Keeper, Subject, Target};
use crate::api::labels::ARCHIVE_FINALIZER;
use crate::api::{BackupBucket, BackupSchedule, ReleaseEvent, StorageFault};
use crate::backup::archive::Record;
use crate::backup::snapshot::{self, Backup};
use crate::backup::{Access, Error, Store, StoreError};
use crate::runtime::cache::Delta;
use crate::runtime::client::Client;
use crate::runtime::conditions::{self, READY};
use crate::runtime::controller::Executor;
use crate::runtime::metrics::{Metrics, set_or_remove};

#[derive(Clone)]
pub struct KeeperExecutor(Arc<Shared>);

struct Shared {
    client: Client,
    metrics: Arc<Metrics>,
    hub: String,
    home: String,
    /// By bucket, so that its connections are used again.
    stores: Mutex<BTreeMap<String, (Arc<Access>, Store)>>,
}

impl Executor<Keeper> for KeeperExecutor {
    fn execute(&mut self, job: Job) -> Option<BoxFuture<'static, Input>> {
        match job {
            Job::Do(subject, chore) => return Some(self.0.clone().finish(subject, chore).boxed()),
            Job::MeasureBucket(delta) => self.0.measure_bucket(&delta),
            Job::MeasureSchedule(delta) => self.0.measure_schedule(&delta),
        }
        None
    }
}

impl KeeperExecutor {
    /// `home` is the hub's namespace.
    pub fn new(client: Client, metrics: Arc<Metrics>, hub: String, home: String) -> Self {
        Self(Arc::new(Shared { client, metrics, hub, home, stores: Mutex::default() }))
    }
}

impl Shared {
    async fn finish(self: Arc<Self>, subject: Subject, chore: Chore) -> Input {
        let result = self.carry_out(&subject, chore).await;
        match &result {
            Ok(Done::Verdict(Ok(message) | Err(message))) => info!(?subject, detail = ?message, "a job has ended"),
            Ok(_) => {}
            Err(Error::Cluster(step, error)) if error.is_conflict() => {
                debug!(?subject, "cannot {step}: it has changed")
            }
            Err(error) => warn!(?subject, error = error.to_string(), "trying again"),
        }
        Input::Done(subject, result)
    }

    async fn carry_out(&self, subject: &Subject, chore: Chore) -> Result<Done, Error> {
        let (client, storing) = (&self.client, Error::cluster("store a status"));
        match chore {
            Chore::ReplaceBucket(bucket) => client
                .beside(&*bucket)
                .replace(&*bucket)
                .await
                .map(Done::Bucket)
                .map_err(Error::cluster("set a finalizer")),
            Chore::SetSecretFinalizers(secret, finalizers) => {
                let patch =
                    json!({"metadata": {"resourceVersion": secret.resource_version(), "finalizers": finalizers}});
                let patched = client.beside(&*secret).merge_patch(&secret.name_any(), patch).await;
                patched.map(Done::Secret).map_err(Error::cluster("set a finalizer"))
            }
            Chore::BucketStatus(seen, status) => {
                client.beside(&*seen).replace_status(&*seen, &status).await.map(Done::Bucket).map_err(storing)
            }
            Chore::ScheduleStatus(seen, status) => {
                client.beside(&*seen).replace_status(&*seen, &status).await.map(Done::Schedule).map_err(storing)
            }
            Chore::Create(target) => Ok(Done::Created(self.open(&target).await?.create().await?)),
            Chore::Probe(target) => Ok(self.open(&target).await?.probe(&self.hub).await.map(|()| Done::Nothing)?),
            Chore::Purge { target, was_created } => self.purge(&self.open(&target).await?, was_created).await,
            Chore::Run { target, work, .. } => {
                let schedule = if let Subject::Schedule(name) = subject { name.as_str() } else { "" };
                self.run(&self.open(&target).await?, schedule, work).await.map(Done::Verdict)
            }
            Chore::Archive(target, record) => self.archive(&target, &record).await.map(|()| Done::Nothing),
            Chore::LetGo(target, record) => self.let_go(&target, &record).await.map(|()| Done::Nothing),
            Chore::Sweep(unused) => sweep(client, unused).await.map(|()| Done::Nothing),
            Chore::Retire(target, record) => self.retire(target.as_ref(), &record).await.map(|()| Done::Nothing),
        }
    }

    async fn open(&self, Target { name, access }: &Target) -> Result<Store, Error> {
        let known = self.stores.lock().get(name).filter(|(opened_with, _)| opened_with == access).cloned();
        if let Some((_, store)) = known {
            return Ok(store);
        }
        // It reads the system's certificates from disk.
        let opening = tokio::task::spawn_blocking({
            let access = access.clone();
            move || Store::open(&access)
        });
        let store = opening.await.map_err(|_| StoreError::invalid("it cannot be opened".to_owned()))??;
        self.stores.lock().insert(name.clone(), (access.clone(), store.clone()));
        Ok(store)
    }

    async fn purge(&self, store: &Store, was_created: bool) -> Result<Done, Error> {
        match store.clear(&self.hub, &self.hub).await {
            Ok(()) if was_created => store.remove_if_empty().await?,
            Err(error) if error.fault != StorageFault::BucketNotFound => return Err(error.into()),
            _ => {}
        }
        Ok(Done::Nothing)
    }

    async fn run(&self, store: &Store, schedule: &str, work: Work) -> Result<Result<String, String>, Error> {
        let (client, hub, home, now) = (&self.client, &self.hub, &self.home, Timestamp::now());
        Ok(match work {
            Work::Backup(recipients) => {
                let backup =
                    Backup { client, store, hub, home, schedule: Some(schedule.to_owned()), recipients: &recipients };
                Ok(backup.take(now, || {}).await?.summary())
            }
            Work::Check => match snapshot::check(store, hub).await? {
                (whole, faults) if faults.is_empty() => Ok(format!("snapshots that are whole: {whole}")),
                (_, faults) => Err(faults.iter().map(Error::to_string).collect::<Vec<_>>().join("; ")),
            },
            Work::Prune(retention, zone) => Ok(format!(
                "snapshots deleted: {}",
                snapshot::prune(store, hub, schedule, (retention, &zone), now).await?
            )),
        })
    }

    async fn archive(&self, target: &Target, record: &Record) -> Result<(), Error> {
        let was_written = record.store(&self.open(target).await?, &self.hub).await?;
        self.metrics.upkeep.history.with_label_values(&["archive"]).inc_by(was_written.into());
        Ok(())
    }

    async fn let_go(&self, target: &Target, record: &Record) -> Result<(), Error> {
        self.archive(target, record).await?;
        let release = &*record.release;
        let others: Vec<_> = release.finalizers().iter().filter(|name| *name != ARCHIVE_FINALIZER).collect();
        let patch = json!({"metadata": {"resourceVersion": release.resource_version(), "finalizers": others}});
        match self.client.beside(release).merge_patch::<ReleaseEvent>(&release.name_any(), patch).await {
            Err(error) if error.missing().is_none() => Err(Error::Cluster("remove a finalizer".to_owned(), error)),
            _ => Ok(()),
        }
    }

    /// The release goes before its actions: one that a GitOps tool put back would otherwise be applied
    /// again. The collector deletes the reports.
    async fn retire(&self, target: Option<&Target>, record: &Record) -> Result<(), Error> {
        if let Some(target) = target {
            self.archive(target, record).await?;
        }
        let release = &*record.release;
        self.client.beside(release).delete(release).await.map_err(Error::cluster("delete a finished release"))?;
        self.metrics.upkeep.history.with_label_values(&["delete"]).inc();
        info!(namespace = release.namespace(), name = release.name_any(), "deleted a finished release");
        for action in &record.actions {
            self.client.beside(&**action).delete(&**action).await.map_err(Error::cluster("delete an action"))?;
        }
        Ok(())
    }

    fn measure_bucket(&self, Delta { key, new, .. }: &Delta<BackupBucket>) {
        let ready = new.as_ref().and_then(|bucket| conditions::find(&bucket.status.as_ref()?.conditions, READY));
        set_or_remove(
            &self.metrics.upkeep.bucket_ready,
            &[&key.name],
            ready.map(|ready| (ready.status == "True").into()),
        );
        if new.is_none() {
            self.stores.lock().remove(&key.name);
        }
    }

    fn measure_schedule(&self, Delta { key, new, .. }: &Delta<BackupSchedule>) {
        let (metrics, mut status) =
            (&self.metrics.upkeep, new.as_ref().and_then(|it| it.status.clone()).unwrap_or_default());
        for task in Task::ALL {
            let (job, labels) = (task.status(&mut status).as_ref(), [key.name.as_str(), task.name()]);
            set_or_remove(
                &metrics.backup_next,
                &labels,
                job.map(|job| job.slots.next().map_or(0, Timestamp::as_second)),
            );
            let success = job.and_then(|job| job.last_success_time.as_ref());
            set_or_remove(&metrics.backup_last_success, &labels, success.map(|time| time.0.as_second()));
            let has_failed = job.map(|job| job.last_result.as_ref().is_some_and(|result| !result.succeeded).into());
            set_or_remove(&metrics.backup_failed, &labels, has_failed);
        }
    }
}
