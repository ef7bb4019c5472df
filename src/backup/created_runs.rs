//! Reading runs, as they were created, from their reports. No cache has them, so this asks the API server.

use std::collections::BTreeSet;

use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::api::{PipelineRunReport, labels};
use crate::runtime::client::{Client, Selector};
use crate::runtime::pages::Pages;

/// An entry of an archive record's `runs`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ArchivedRun {
    /// As in the release's `status.pipelineRuns`.
    pub uid: String,
    /// Kept as text, so that no nesting can make a record too large or too deep to read.
    pub pipeline_run: Box<RawValue>,
}

impl PartialEq for ArchivedRun {
    fn eq(&self, other: &Self) -> bool {
        (&self.uid, self.pipeline_run.get()) == (&other.uid, other.pipeline_run.get())
    }
}

impl ArchivedRun {
    /// `report` must come from [`list_reports`].
    pub fn from_report(report: &PipelineRunReport) -> Option<Self> {
        let pipeline_run = RawValue::from_string(report.annotations().get(labels::CREATED_RUN)?.clone()).ok()?;
        Some(Self { uid: report.spec.uid.clone(), pipeline_run })
    }
}

/// The whole reports that have one of these values of the label [`labels::RELEASE`].
pub fn list_reports(hub: &Client, namespace: &str, releases: BTreeSet<String>) -> Pages<PipelineRunReport> {
    let selector = format!("{} in ({})", labels::RELEASE, Vec::from_iter(releases).join(","));
    hub.objects::<PipelineRunReport>(namespace).pages(Selector::labels(selector))
}
