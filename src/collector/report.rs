//! Building a report, for dispatched and collected runs alike.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use crate::api::{
    PackedResults, PipelineRunReport, PipelineRunReportSpec, PipelineRunReportStatus, Results, labels, results_within,
};
use crate::runtime::object::Key;
use crate::tekton::Run;

/// With every other field at its longest, and every character escaped, this leaves a report under
/// 32 KiB.
const MAX_RESULT_BYTES: usize = 20 * 1024;

/// The report with these contents, if that differs from the one `stored`. What others have added to
/// its metadata stays.
pub fn changed_report(
    key: &Key,
    owner: Option<OwnerReference>,
    label: Option<(&str, String)>,
    spec: PipelineRunReportSpec,
    status: PipelineRunReportStatus,
    stored: Option<&PipelineRunReport>,
) -> Option<PipelineRunReport> {
    let mut metadata = stored.map(|stored| stored.metadata.clone()).unwrap_or_default();
    (metadata.namespace, metadata.name) = (Some(key.namespace.clone()), Some(key.name.clone()));
    metadata.owner_references = owner.map(|owner| vec![owner]);
    let own = label.into_iter().chain([(labels::CLUSTER, spec.cluster.clone())]);
    metadata.labels.get_or_insert_default().extend(own.map(|(key, value)| (key.to_owned(), value)));
    Some(PipelineRunReport { metadata, spec, status: Some(status) }).filter(|desired| Some(desired) != stored)
}

pub fn status_from_run(run: &Run) -> PipelineRunReportStatus {
    let (results, truncated) = bounded_results(&run.results, &run.omitted_results);
    PipelineRunReportStatus {
        phase: run.phase,
        reason: run.reason.clone(),
        message: run.message.clone(),
        pipeline: run.pipeline.clone(),
        start_time: run.start_time.clone(),
        completion_time: run.completion_time.clone(),
        results,
        tasks: run.tasks,
        truncated: truncated || run.is_message_truncated,
        gone_since: None,
        created: None,
        ref_source: None,
    }
}

/// The results that fit, and whether any are missing.
pub fn bounded_results(results: &Results, already_omitted: &[String]) -> (PackedResults, bool) {
    let (kept, omitted) = results_within(results, MAX_RESULT_BYTES);
    (kept.into(), !omitted.is_empty() || !already_omitted.is_empty())
}
