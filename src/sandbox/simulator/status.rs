//! Statuses in Tekton's own words.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::objects::Run;
use super::script::{Lack, ResultValue};

/// The name of the one task that every simulated Pipeline has.
pub const TASK: &str = "main";

/// The `Succeeded` condition of a PipelineRun or TaskRun.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    /// Unknown until the end.
    pub succeeded: Option<bool>,
    pub reason: &'static str,
    pub message: String,
}

impl Condition {
    pub fn unknown(reason: &'static str, message: impl Into<String>) -> Self {
        Self { succeeded: None, reason, message: message.into() }
    }

    pub fn success(message: impl Into<String>) -> Self {
        Self { succeeded: Some(true), ..Self::unknown("Succeeded", message) }
    }

    pub fn failure(reason: &'static str, message: impl Into<String>) -> Self {
        Self { succeeded: Some(false), ..Self::unknown(reason, message) }
    }

    pub fn underway(reason: &'static str) -> Self {
        Self::unknown(reason, "Tasks Completed: 0 (Failed: 0, Cancelled 0), Incomplete: 1, Skipped: 0")
    }

    pub fn task_begun(lack: Option<Lack>) -> Self {
        match lack {
            None => Self::unknown("Running", "Not all Steps in the Task have finished executing"),
            Some(Lack::Room) => Self::unknown("ExceededNodeResources", "TaskRun Pod exceeded available resources"),
            Some(Lack::MatchingNode) => {
                Self::unknown("Pending", r#"pod status "PodScheduled":"False"; message: "0/1 nodes are available""#)
            }
        }
    }

    pub fn pending(run: Run) -> Self {
        Self::unknown("PipelineRunPending", format!("PipelineRun {:?} is pending", run.name()))
    }

    pub fn cancelled(run: Run) -> Self {
        Self::failure("Cancelled", format!("PipelineRun {:?} was cancelled", run.name()))
    }

    pub fn timed_out(run: Run) -> Self {
        let (name, limit) = (run.name(), run.timeout_text());
        Self::failure("PipelineRunTimeout", format!("PipelineRun {name:?} failed to finish within {limit:?}"))
    }

    pub fn no_pipeline(run: Run, pipeline: &str) -> Self {
        let (namespace, name) = (run.namespace(), run.name());
        let message = format!(
            "Error retrieving pipeline for pipelinerun {namespace}/{name}: \
             pipelines.tekton.dev {pipeline:?} not found"
        );
        Self::failure("CouldntGetPipeline", message)
    }

    pub fn params_missing(run: Run, missing: &[&str]) -> Self {
        let (namespace, name, missing) = (run.namespace(), run.name(), missing.join(" "));
        let pipeline = run.pipeline_name().unwrap_or(name);
        let message = format!(
            "[User error] PipelineRun {namespace}/{name} is missing some parameters required by \
             Pipeline {namespace}/{pipeline}: pipelineRun missing parameters: [{missing}]"
        );
        Self::failure("ParameterMissing", message)
    }

    /// The status of an object that has not started.
    pub fn unstarted_status(&self, now: Timestamp) -> Value {
        json!({ "conditions": [self.to_json(now)] })
    }

    /// The status of an object that started at `since`.
    pub fn status(&self, since: Timestamp, now: Timestamp) -> Value {
        json!({
            "conditions": [self.to_json(now)],
            "startTime": seconds(since),
            "completionTime": self.succeeded.map(|_| seconds(now)),
        })
    }

    fn to_json(&self, now: Timestamp) -> Value {
        json!({
            "type": "Succeeded",
            "status": self.succeeded.map_or("Unknown", |passed| if passed { "True" } else { "False" }),
            "reason": self.reason,
            "message": self.message,
            "lastTransitionTime": seconds(now),
        })
    }
}

pub fn tasks_completed(failed: u8, cancelled: u8) -> String {
    format!("Tasks Completed: 1 (Failed: {failed}, Cancelled {cancelled}), Skipped: 0")
}

pub fn with_child(status: Value, run: Run) -> Value {
    let child = json!({
        "apiVersion": "tekton.dev/v1",
        "kind": "TaskRun",
        "name": run.task_name(),
        "pipelineTaskName": TASK,
    });
    with_list(status, "childReferences", vec![child])
}

pub fn with_results(status: Value, results: &BTreeMap<String, ResultValue>) -> Value {
    let result = |(name, value)| json!({ "name": name, "value": value });
    with_list(status, "results", results.iter().map(result).collect())
}

fn with_list(mut status: Value, field: &str, items: Vec<Value>) -> Value {
    if let Some(fields) = status.as_object_mut().filter(|_| !items.is_empty()) {
        fields.insert(field.to_owned(), items.into());
    }
    status
}

fn seconds(time: Timestamp) -> String {
    format!("{time:.0}")
}
