//! Putting a dispatched run on record in its report.
//!
//! The report outlives the run and the hub's process, and is written anyway. The run's JSON goes into an annotation
//! that the hub's caches drop, so a long history of runs takes no memory. Only the first write sets it.

use kube::ResourceExt;

use crate::api::{CreatedRun, Omission, PipelineRunReport, labels};
use crate::tekton::Provenance;

/// Adds the run to a report that does not have it yet. Without its JSON, a run can be omitted only as pruned.
pub fn add_created_run(report: &mut PipelineRunReport, provenance: Option<&Provenance>) {
    let json = provenance.and_then(|it| it.json.as_deref());
    let omitted = provenance.and_then(|it| it.created.omitted).or(json.is_none().then_some(Omission::Pruned));
    if let Some(created) = report.status.as_mut().and_then(|status| status.created.as_deref_mut()) {
        *created = CreatedRun { omitted, digest: std::mem::take(&mut created.digest) };
    }
    if let Some(json) = json {
        report.annotations_mut().insert(labels::CREATED_RUN.to_owned(), json.to_owned());
    }
}

/// Whether `stored` has the run that `desired` is to have, so that a write must leave that annotation alone.
pub fn keeps_created_run(desired: &PipelineRunReport, stored: Option<&PipelineRunReport>) -> bool {
    stored.is_some_and(|stored| stored.has_created_run() && stored.spec.uid == desired.spec.uid)
}

/// Whether the run must be read from its worker before `desired` is written. That is so only if the report was deleted,
/// or a hub stopped between removing the run's finalizer and writing its first report.
pub fn lacks_created_run(desired: &PipelineRunReport, stored: Option<&PipelineRunReport>) -> bool {
    desired.has_created_run()
        && !keeps_created_run(desired, stored)
        && !desired.annotations().contains_key(labels::CREATED_RUN)
}
