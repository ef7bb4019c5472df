//! Running the controller's jobs. No step's output is ever written to the hub's own log.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::Timestamp;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::controller::{Input, Job, RunLogController};
use super::fill::{FillSpec, LogError, LogErrorReason, StepLogs};
use super::read::LogReader;
use crate::api::{ReleaseEvent, RunLogOutline, RunLogPhase, RunLogStatus, RunRecord};
use crate::fleet::ClusterClients;
use crate::runtime::client::{ApiError, Client, log_failure};
use crate::runtime::config::Config;
use crate::runtime::controller::Executor;
use crate::runtime::keyed_semaphore::KeyedSemaphore;
use crate::runtime::metrics::Metrics;
use crate::runtime::object::Object;

/// A namespace takes at most two of these: one for its automatic logs, and one for its requested logs.
const MAX_REQUESTS_PER_WORKER: usize = 8;
const MAX_WRITES_PER_NAMESPACE: usize = 2;

pub struct RunLogExecutor {
    context: Arc<JobContext>,
    /// One permit for each worker, namespace and kind of log (automatic or requested).
    fill_permits: KeyedSemaphore,
    worker_permits: KeyedSemaphore,
    write_permits: KeyedSemaphore,
}

struct JobContext {
    management: Client,
    workers: ClusterClients,
    metrics: Arc<Metrics>,
    request_timeout: Duration,
    stop: CancellationToken,
}

impl RunLogExecutor {
    pub fn new(
        management: Client,
        workers: ClusterClients,
        config: &Config,
        metrics: Arc<Metrics>,
        stop: CancellationToken,
    ) -> Self {
        for result in ["Collected", "Forbidden", "Unreachable"] {
            metrics.background.run_logs.with_label_values(&[result]).reset();
        }
        let context = Arc::new(JobContext {
            management,
            workers,
            metrics,
            request_timeout: config.workers.request_timeout.0,
            stop,
        });
        Self {
            context,
            fill_permits: KeyedSemaphore::new(1),
            worker_permits: KeyedSemaphore::new(MAX_REQUESTS_PER_WORKER),
            write_permits: KeyedSemaphore::new(MAX_WRITES_PER_NAMESPACE),
        }
    }
}

impl Executor<RunLogController> for RunLogExecutor {
    fn execute(&mut self, job: Job) -> Option<BoxFuture<'static, Input>> {
        let (context, key) = (self.context.clone(), job.key());
        let (stop, write_permits) = (context.stop.clone(), self.write_permits.for_key(&key.namespace));
        let stopped = Input::Done(key.clone(), Err(ApiError::Unanswered("the hub is stopping".to_owned())));
        let work: BoxFuture<'static, Input> = match job {
            Job::Create(log) => Box::pin(async move {
                let _permit = write_permits.acquire().await;
                let created = context.management.collection_of(&*log).create::<RunLogOutline>(&*log).await;
                log_failure(&created, "create a RunLog", &key);
                Input::Created(key, created)
            }),
            Job::Delete(log) => Box::pin(async move {
                let _permit = write_permits.acquire().await;
                let deleted = context.management.collection_of(&*log).delete(&*log).await;
                log_failure(&deleted, "delete a RunLog", &key);
                Input::Done(key, deleted.map(|()| None))
            }),
            Job::ReadRelease(_, release) => Box::pin(async move {
                let _permit = write_permits.acquire().await;
                let read = context.management.objects::<ReleaseEvent>(&release.namespace).get(&release.name).await;
                log_failure(&read, "read the release of a RunLog", &key);
                Input::ReleaseRead(key, read)
            }),
            Job::Store(log, status) => {
                Box::pin(async move { Input::Done(key, context.store(&write_permits, &log, &status).await) })
            }
            Job::Fill(fill_spec, record) => {
                let permit_key = format!("{}/{}/{}", record.cluster, key.namespace, fill_spec.failed_at.is_some());
                let (fill_permits, worker_permits) =
                    (self.fill_permits.for_key(&permit_key), self.worker_permits.for_key(&record.cluster));
                // The permit is kept until the text is stored, which bounds how much text is in memory.
                let fill = async move {
                    let _permit = fill_permits.acquire().await;
                    let outcome = context.read(&fill_spec, &record, &worker_permits).await;
                    let result = match fill_spec.status(outcome, Timestamp::now()) {
                        Some(status) => context.store(&write_permits, &fill_spec.log, &status).await,
                        None => Err(ApiError::Unanswered("the worker does not answer".to_owned())),
                    };
                    Input::Done(key, result)
                };
                fill.boxed()
            }
        };
        Some(stop.run_until_cancelled_owned(work).map(|input| input.unwrap_or(stopped)).boxed())
    }
}

impl JobContext {
    async fn read(
        &self,
        fill_spec: &FillSpec,
        record: &RunRecord,
        worker_permits: &Semaphore,
    ) -> Result<StepLogs, LogError> {
        let (cluster, key) = (&record.cluster, fill_spec.log.key());
        let not_ready = |_| {
            LogError(
                LogErrorReason::Unreachable,
                format!("worker {cluster} is not ready: see `kubectl get workercluster {cluster}`"),
            )
        };
        let worker = self.workers.get(cluster).map_err(not_ready)?;
        // With a limit of its own, this client neither waits for the collector's requests nor delays them.
        let (client, namespace, spec) = (&worker.collector.with_own_limit(1), &key.namespace, &fill_spec.log.spec);
        let reader = LogReader {
            client,
            worker_permits,
            namespace,
            record,
            spec,
            started_at: Instant::now(),
            request_timeout: self.request_timeout,
        };
        worker.while_ready(reader.read().map(Ok)).await.map_err(not_ready)?
    }

    async fn store(
        &self,
        write_permits: &Semaphore,
        seen: &RunLogOutline,
        status: &RunLogStatus,
    ) -> Result<Option<Arc<RunLogOutline>>, ApiError> {
        let _permit = write_permits.acquire().await;
        let stored = self.management.collection_of(seen).replace_status(seen, status).await;
        log_failure(&stored, "store a RunLog", &seen.key());
        if stored.is_ok() && matches!(status.state.phase, RunLogPhase::Collected | RunLogPhase::Failed) {
            self.metrics.background.run_logs.with_label_values(&[&status.state.reason]).inc();
        }
        stored.map(Some)
    }
}
