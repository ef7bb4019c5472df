//! Carrying out the collector's jobs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::controller::Job;
use super::pass::Outcome;
use super::sources::{WatchKey, WatchSpec};
use super::write::Write;
use super::{CollectorController, Input, send};
use crate::api::{PipelineRunReport, ReportSource, ReportSourceStatus};
use crate::fleet::ClusterClients;
use crate::retired;
use crate::runtime::burst::BurstSignal;
use crate::runtime::client::{ApiError, Client, Selector, log_failure};
use crate::runtime::controller::Executor;
use crate::runtime::feed;
use crate::runtime::metrics::{ClusterMetrics, Metrics, RunOrigin};
use crate::runtime::object::{Key, Object};
use crate::runtime::supervisor::Supervisor;
use crate::runtime::watch::Watch;
use crate::tekton;

pub struct CollectorExecutor {
    supervisor: Supervisor,
    hub: Client,
    clients: ClusterClients,
    metrics: Arc<Metrics>,
    watch_period: Duration,
    burst: BurstSignal,
    inbox: mpsc::Sender<Input>,
    watches: BTreeMap<WatchKey, AbortOnDropHandle<()>>,
}

impl Executor<CollectorController> for CollectorExecutor {
    fn execute(&mut self, job: Job) -> Option<BoxFuture<'static, Input>> {
        match job {
            Job::Write(key, write) => return Some(self.write(key, write)),
            Job::WriteStatus(source, status) => return Some(self.write_status(source, status)),
            Job::StartWatch(key, spec) => self.start_watch(key, spec),
            Job::StopWatch(key) => drop(self.watches.remove(&key)),
            Job::CountRuns(cluster, counts) => {
                let count = |phase| counts.get(&phase).copied().unwrap_or(0);
                self.metrics.cluster(&cluster)?.set_run_counts(RunOrigin::Collected, count);
            }
            Job::PassEnded { cluster, began, outcome } => count_pass(&*self.metrics.cluster(&cluster)?, began, outcome),
        }
        None
    }
}

impl CollectorExecutor {
    pub fn new(
        hub: Client,
        clients: ClusterClients,
        metrics: Arc<Metrics>,
        watch_period: Duration,
        burst: BurstSignal,
        inbox: mpsc::Sender<Input>,
    ) -> Self {
        Self {
            supervisor: Supervisor::default(),
            hub,
            clients,
            metrics,
            watch_period,
            burst,
            inbox,
            watches: BTreeMap::new(),
        }
    }

    pub fn supervised_by(self, supervisor: Supervisor) -> Self {
        Self { supervisor, ..self }
    }

    fn write(&self, key: Key, write: Write) -> BoxFuture<'static, Input> {
        let (hub, clients, burst) = (self.hub.clone(), self.clients.clone(), self.burst.clone());
        let metrics = self.metrics.cluster(&write.report().spec.cluster);
        async move {
            // Only the reports of dispatched runs wait for a burst to end. A collected run has no finalizer, so a
            // pruner could delete it meanwhile.
            if write.report().spec.source.is_none() {
                burst.wait_for_end().await;
            }
            let reports = hub.objects::<PipelineRunReport>(&key.namespace);
            let confirmed = |absence| send::confirm_absence(&hub, &clients, write.report(), absence);
            let result = match &write {
                Write::Create(desired) => send::store(&hub, &clients, desired, None).await.map(Some),
                Write::Replace { stored, desired } => {
                    send::store(&hub, &clients, desired, Some(stored)).await.map(Some)
                }
                Write::Retain { desired, absence } => {
                    async {
                        confirmed(absence).await?;
                        reports.replace(&**desired).await.map(Some)
                    }
                    .await
                }
                Write::Delete { stored, absence } => {
                    async {
                        confirmed(absence).await?;
                        reports.delete(&**stored).await.map(|()| None)
                    }
                    .await
                }
                Write::Retire(_, release) => {
                    reports.merge_patch(&key.name, retired::Patch::retire(release).into()).await.map(Some)
                }
                Write::Acknowledge(stored) => {
                    let result = send::acknowledge(&clients, stored).await;
                    log_failure(&result, "acknowledge the run of PipelineRunReport", &key);
                    return Input::Acknowledged(key, result);
                }
            };
            log_failure(&result, "write PipelineRunReport", &key);
            if let (Ok(_), Some(metrics)) = (&result, metrics) {
                count_write(&metrics, &write);
            }
            Input::Written(key, result)
        }
        .boxed()
    }

    fn write_status(&self, source: Arc<ReportSource>, status: ReportSourceStatus) -> BoxFuture<'static, Input> {
        let sources = self.hub.collection_of(&*source);
        async move {
            let result = sources.replace_status(&*source, &status).await;
            log_failure(&result, "write the status of ReportSource", &source.key());
            Input::StatusWritten(source.key(), result)
        }
        .boxed()
    }

    fn start_watch(&mut self, key: WatchKey, WatchSpec { id, selector, max_list_bytes, delays_first_list }: WatchSpec) {
        let (clients, metrics, period, inbox) =
            (self.clients.clone(), self.metrics.clone(), self.watch_period, self.inbox.clone());
        let WatchKey { cluster, namespace, .. } = key.clone();
        let watch = move || {
            let runs = clients.get(&cluster)?.collector.collection_at(tekton::runs_path(&namespace));
            let metrics = metrics.cluster(&cluster).ok_or_else(|| ApiError::Unanswered("it was removed".to_owned()))?;
            Ok(Watch::new(runs, Selector::labels(&selector), period, metrics.watch_restarts.clone())
                .with_max_list_bytes(max_list_bytes))
        };
        let from = key.clone();
        let deliver = move |result| {
            let (inbox, input) = (inbox.clone(), Input::SourceRuns(from.clone(), id, result));
            async move { feed::deliver(&inbox, input).await }
        };
        let name = format!("ReportSource {} on {}", key.source, key.cluster);
        self.watches.insert(key, self.supervisor.spawn(name, send::watch_runs(watch, deliver, delays_first_list)));
    }
}

fn count_write(metrics: &ClusterMetrics, write: &Write) {
    let ended_at = |report: &PipelineRunReport| Some(report.status.as_ref()?.completion_time.as_ref()?.0);
    let (operation, newly_ended_at) = match write {
        // A new source finds runs that ended long ago, and their reports are not late.
        Write::Create(desired) => ("create", ended_at(desired).filter(|_| desired.spec.source.is_none())),
        Write::Replace { stored, desired } => ("update", ended_at(desired).filter(|_| ended_at(stored).is_none())),
        Write::Retain { .. } => ("update", None),
        Write::Delete { .. } => ("delete", None),
        Write::Retire(..) | Write::Acknowledge(_) => return,
    };
    metrics.reports.with_label_values(&[operation]).inc();
    if let Some(time) = newly_ended_at {
        metrics.report_lag.observe(seconds_since(time));
    }
}

fn count_pass(metrics: &ClusterMetrics, began: Timestamp, outcome: Outcome) {
    metrics.sync_duration.observe(seconds_since(began));
    metrics.syncs.with_label_values(&[outcome.to_string()]).inc();
    if outcome == Outcome::Success {
        metrics.last_sync.set(seconds_since(Timestamp::UNIX_EPOCH));
    }
}

fn seconds_since(time: Timestamp) -> f64 {
    Timestamp::now().duration_since(time).as_secs_f64().max(0.0)
}
