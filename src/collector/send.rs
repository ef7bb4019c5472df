//! The HTTP requests behind the collector's jobs.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use kube::ResourceExt;
use kube::core::PartialObjectMeta;
use serde_json::json;
use tokio::time::Instant;

use super::dispatched::created_run::{add_created_run, keeps_created_run, lacks_created_run};
use super::sources::CollectedRun;
use super::write::Absence;
use crate::api::{PipelineRunReport, ReportSource, WorkerCluster};
use crate::fleet::ClusterClients;
use crate::retired;
use crate::runtime::client::{ApiError, Client, Selector};
use crate::runtime::object::{Key, Object};
use crate::runtime::watch::{Change, Watch};
use crate::runtime::{backoff, live_check};
use crate::tekton::WholeRun;
use crate::tekton::{self, patch};

/// The pause before too many runs are listed again. Each such list costs all the memory that one may.
const RELIST_PAUSE: Duration = Duration::from_secs(60);

/// A watch that has worked for this long starts its backoff afresh.
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(30);

/// Creates the report, or writes it over the one `stored`.
pub async fn store(
    hub: &Client,
    clients: &ClusterClients,
    desired: &PipelineRunReport,
    stored: Option<&PipelineRunReport>,
) -> Result<Arc<PipelineRunReport>, ApiError> {
    let reports = hub.collection_of(desired);
    if keeps_created_run(desired, stored) {
        let set = |path: &str, value| json!({"op": "add", "path": path, "value": value});
        let operations = json!([
            set("/metadata/resourceVersion", json!(desired.resource_version())),
            set("/metadata/labels", json!(desired.labels())),
            set("/metadata/ownerReferences", json!(desired.owner_references())),
            set("/spec", json!(desired.spec)),
            set("/status", json!(desired.status)),
        ]);
        return reports.json_patch(&desired.name_any(), operations).await;
    }
    let completed = match lacks_created_run(desired, stored) {
        true => Some(with_run_from_worker(clients, desired.clone()).await?),
        false => None,
    };
    let desired = completed.as_ref().unwrap_or(desired);
    if stored.is_some() {
        return reports.replace(desired).await;
    }
    let created = reports.create(desired).await;
    // If someone has taken the retired label off a release, its reports exist, but no watch sees them.
    if created.as_ref().is_err_and(ApiError::is_conflict) && desired.spec.source.is_none() {
        reports.merge_patch::<PartialObjectMeta>(&desired.name_any(), retired::Patch::remove_label().into()).await?;
    }
    created
}

async fn with_run_from_worker(
    clients: &ClusterClients,
    mut report: PipelineRunReport,
) -> Result<PipelineRunReport, ApiError> {
    let worker = clients.get(&report.spec.cluster)?;
    let runs = worker.collector.collection_at(tekton::runs_path(&report.spec.namespace));
    let run = worker.while_ready(runs.get::<WholeRun>(&report.spec.name)).await?;
    let run = run.filter(|run| run.0.uid == report.spec.uid);
    add_created_run(&mut report, run.as_ref().and_then(|run| run.0.provenance.as_deref()));
    Ok(report)
}

/// Fails with a conflict unless live reads confirm the `absence`.
pub async fn confirm_absence(
    hub: &Client,
    clients: &ClusterClients,
    report: &PipelineRunReport,
    absence: &Absence,
) -> Result<(), ApiError> {
    let cluster = Key::cluster_scoped(&report.spec.cluster);
    match absence {
        Absence::Owner(kind, key, uid) => {
            live_check::confirm_owner_absent(hub, *kind, key, |owner| owner.meta().uid.as_ref() == Some(uid)).await
        }
        Absence::Source(key, uid) => live_check::confirm_uid_absent::<ReportSource>(hub, key, uid).await,
        Absence::Worker => live_check::confirm_absent::<WorkerCluster>(hub, &cluster, |_| true).await,
        Absence::Scope(source, worker) => {
            // An edited source or worker may cover the run again.
            live_check::confirm_absent::<ReportSource>(hub, &source.key(), |live| live.spec != source.spec).await?;
            let is_edited = |live: Arc<WorkerCluster>| live.spec != worker.spec || live.labels() != worker.labels();
            live_check::confirm_absent(hub, &cluster, is_edited).await
        }
        Absence::Run(selector) => {
            let (worker, run) = (clients.get(&cluster.name)?, &report.spec);
            let runs = worker.collector.collection_at(tekton::runs_path(&run.namespace));
            let selector = Selector::labels(selector).named(&run.name);
            for item in worker.while_ready(runs.page(&selector, None)).await?.items {
                if serde_json::from_str::<PartialObjectMeta>(item.get())?.uid().as_ref() == Some(&run.uid) {
                    return Err(ApiError::conflict("the run still exists"));
                }
            }
            Ok(())
        }
    }
}

pub async fn acknowledge(clients: &ClusterClients, report: &PipelineRunReport) -> Result<Arc<CollectedRun>, ApiError> {
    let (worker, run) = (clients.get(&report.spec.cluster)?, &report.spec);
    let runs = worker.collector.collection_at(tekton::runs_path(&run.namespace));
    worker.while_ready(runs.merge_patch(&run.name, patch::acknowledge(&run.uid, Timestamp::now()))).await
}

/// Delivers every change and failure. Each failure is followed by a new list, which tells the controller that the watch
/// has recovered.
pub async fn watch_runs<F: Future<Output = ()>>(
    watch: impl Fn() -> Result<Watch, ApiError>,
    deliver: impl Fn(Result<Change<CollectedRun>, ApiError>) -> F,
    delays_first_list: bool,
) -> Infallible {
    if delays_first_list {
        tokio::time::sleep(RELIST_PAUSE).await;
    }
    let mut failures = 0_u32;
    loop {
        let began = Instant::now();
        let error = match watch() {
            Ok(watch) => {
                let mut changes = watch.into_stream().boxed();
                loop {
                    match changes.next().await {
                        Some(Ok(change)) => deliver(Ok(change)).await,
                        Some(Err(error)) => break error,
                        None => break ApiError::Unanswered("the watch ended".to_owned()),
                    }
                }
            }
            Err(error) => error,
        };
        failures = if began.elapsed() > BACKOFF_RESET_AFTER { 1 } else { failures.saturating_add(1) };
        let pause =
            if error == ApiError::ListTooLarge { RELIST_PAUSE } else { backoff::delay(failures, Timestamp::now()) };
        deliver(Err(error)).await;
        tokio::time::sleep(pause).await;
    }
}
