//! Reading objects as the servers store them. The simulator shares no types with the hub, so that a mistake in those
//! types cannot hide itself.

use jiff::Timestamp;
use serde_json::Value;

use super::names::{WORKERS, Worker};

/// Paths are keys joined by dots. Whatever is absent reads as empty.
pub trait Json {
    fn at(&self, path: &str) -> &Value;

    fn has(&self, path: &str) -> bool {
        !self.at(path).is_null()
    }

    fn text(&self, path: &str) -> &str {
        self.at(path).as_str().unwrap_or_default()
    }

    fn flag(&self, path: &str) -> bool {
        self.at(path).as_bool().unwrap_or_default()
    }

    fn number(&self, path: &str) -> i64 {
        self.at(path).as_i64().unwrap_or_default()
    }

    fn list(&self, path: &str) -> &[Value] {
        self.at(path).as_array().map_or(&[], Vec::as_slice)
    }

    fn time(&self, path: &str) -> Option<Timestamp> {
        self.at(path).as_str().map(|text| text.parse().unwrap())
    }

    /// The item of a list whose `name` is `name`.
    fn named(&self, path: &str, name: &str) -> Option<&Value> {
        self.list(path).iter().find(|item| item["name"] == name)
    }

    /// The value in `spec.params` of a run or a release.
    fn param(&self, name: &str) -> Option<&str> {
        self.named("spec.params", name).map(|param| param.text("value"))
    }

    fn name(&self) -> &str {
        self.text("metadata.name")
    }

    fn uid(&self) -> &str {
        self.text("metadata.uid")
    }

    fn version(&self) -> usize {
        self.text("metadata.resourceVersion").parse().unwrap()
    }

    fn is_deleting(&self) -> bool {
        self.has("metadata.deletionTimestamp")
    }

    /// The annotation `yardmaster.dev/<key>` or, without one, the label.
    fn hub_metadata(&self, key: &str) -> &str {
        let entries = ["annotations", "labels"].into_iter().filter_map(|map| self.at("metadata")[map].as_object());
        let found = entries.flatten().find(|(name, _)| name.strip_prefix("yardmaster.dev/") == Some(key));
        found.and_then(|(_, value)| value.as_str()).unwrap_or_default()
    }

    fn is_spec_pending(&self) -> bool {
        self.text("spec.status") == "PipelineRunPending"
    }

    /// Whether a PipelineRun or TaskRun succeeded, once it has ended.
    fn outcome(&self) -> Option<bool> {
        let status = self.list("status.conditions").first()?.text("status");
        (status != "Unknown").then_some(status == "True")
    }

    /// Whether a release or a group has reached a final phase.
    fn is_finished(&self) -> bool {
        !matches!(self.text("status.phase"), "" | "Pending" | "Running")
    }

    /// The worker of a run record. The record must have a run.
    fn worker(&self) -> Worker {
        WORKERS.into_iter().find(|worker| self.text("cluster") == *worker).unwrap()
    }

    fn records(&self) -> &[Value] {
        self.list("status.pipelineRuns")
    }
}

impl Json for Value {
    fn at(&self, path: &str) -> &Value {
        path.split('.').fold(self, |value, key| &value[key])
    }
}
