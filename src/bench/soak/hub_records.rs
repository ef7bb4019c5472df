//! Checking the hub's run records and reports against the runs that the workers saw.

use std::collections::BTreeMap;

use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;

use super::observations::StartedRun;
use super::retry::retry_request;
use super::script::TEAM_NAMESPACES;
use crate::api::{PipelineRunReport, ReleaseEvent, ReleaseGroup, RunPhase, RunStatus, end_reasons};
use crate::bench::error::Result;
use crate::bench::testbed::Testbed;
use crate::runtime::client::{Collection, Selector};
use crate::tekton::{self, Run};

/// Finds records and reports that disagree with their runs, and runs that the hub has not cleaned up.
pub async fn discrepancies(testbed: &Testbed, runs: &[StartedRun]) -> Result<Vec<String>> {
    let (releases, groups) = (list_on_hub::<ReleaseEvent>(testbed).await?, list_on_hub::<ReleaseGroup>(testbed).await?);
    let executions = releases.iter().map(|release| (release.name_any(), release.execution()));
    let executions: BTreeMap<_, _> =
        executions.chain(groups.iter().map(|group| (group.name_any(), group.execution()))).collect();
    let reports = list_on_hub::<PipelineRunReport>(testbed).await?;
    let reported: BTreeMap<_, _> =
        reports.iter().map(|report| (&report.spec.uid, report.status.as_ref().map(|it| it.phase))).collect();

    let mut found = Vec::new();
    for (run, execution) in runs.iter().filter_map(|run| Some((run, executions.get(&run.owner)?))) {
        let record = execution.pipeline_runs.iter().find(|record| record.uid.as_ref() == Some(&run.uid));
        let (stored, report) = (record.map(|record| record.status), reported.get(&run.uid).copied().flatten());
        let agrees = match (run.end.map(|(reason, _)| reason), stored, report) {
            (Some("Succeeded"), Some(RunStatus::Completed | RunStatus::Rollback), Some(RunPhase::Succeeded))
            | (
                Some("Failed" | "PipelineRunTimeout" | "CouldntGetTask"),
                Some(RunStatus::Failed | RunStatus::Rollback),
                Some(RunPhase::Failed),
            )
            | (Some("Cancelled"), Some(RunStatus::Cancelled), Some(RunPhase::Cancelled)) => true,
            // A run that was failed over while its worker was unreachable may have ended in any way since.
            (Some(_), Some(_), Some(_)) => record.is_some_and(|record| record.has_reason(end_reasons::FAILED_OVER)),
            _ => false,
        };
        if !agrees {
            found.push(format!(
                "{} ended as {:?}; it is recorded as {stored:?}, reported as {report:?}",
                run.name, run.end
            ));
        }
    }
    for (worker, namespace) in testbed.workers.iter().flat_map(|worker| TEAM_NAMESPACES.map(|it| (worker, it))) {
        let left = list_all::<Run>(worker.client.collection_at(tekton::runs_path(namespace))).await?.into_iter();
        let not_cleaned_up = left.filter(|run| run.finalizer_index.is_some() || run.is_spec_pending);
        found.extend(not_cleaned_up.map(|run| format!("{} is still pending, or has the hub's finalizer", run.key)));
    }
    Ok(found)
}

pub async fn list_on_hub<K: Resource<DynamicType = ()> + DeserializeOwned>(testbed: &Testbed) -> Result<Vec<K>> {
    list_all(testbed.hub.client.objects::<K>("")).await
}

pub async fn list_all<T: DeserializeOwned>(objects: Collection) -> Result<Vec<T>> {
    Ok(retry_request(async || objects.clone().pages(Selector::default()).all().await).await?.unwrap_or_default())
}
