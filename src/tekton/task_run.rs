//! The little that the hub needs to know of a TaskRun: whether it has a pod, has started and has ended.

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::run::{Condition, succeeded};
use crate::api::names::abridge;

#[derive(Debug, Deserialize)]
#[serde(from = "Wire")]
pub struct TaskRun {
    name: String,
    has_started: bool,
    has_ended: bool,
    unschedulable_since: Option<Timestamp>,
}

#[derive(Debug, Deserialize)]
struct Wire {
    metadata: Metadata,
    #[serde(default)]
    status: Status,
}

#[derive(Debug, Deserialize)]
struct Metadata {
    name: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    conditions: Vec<Condition>,
    start_time: Option<String>,
    steps: Vec<Step>,
}

/// Tekton names a step's container once its pod has been given a node.
#[derive(Debug, Deserialize)]
struct Step {
    container: Option<IgnoredAny>,
}

/// What a run's TaskRuns add up to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tasks {
    pub unfinished: usize,
    /// One of them may have done something.
    pub has_any_started: bool,
    /// When the first of those whose pods find no node began, by the worker's clock.
    pub unschedulable_since: Option<Timestamp>,
}

impl Tasks {
    pub fn of(tasks: &[TaskRun]) -> Self {
        Self {
            unfinished: tasks.iter().filter(|task| !task.has_ended).count(),
            has_any_started: tasks.iter().any(|task| task.has_started),
            unschedulable_since: tasks.iter().filter_map(|task| task.unschedulable_since).min(),
        }
    }
}

impl TaskRun {
    /// Selects a run's TaskRuns, also those that its `childReferences` miss.
    pub fn selector(run_uid: &str) -> String {
        format!("tekton.dev/pipelineRunUID={run_uid}")
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }
}

impl From<Wire> for TaskRun {
    fn from(Wire { metadata, status }: Wire) -> Self {
        let unknown = Condition::default();
        let condition = succeeded(&status.conditions).unwrap_or(&unknown);
        let [reason, message] = [&condition.reason, &condition.message].map(|text| text.as_deref().unwrap_or_default());
        let has_ended = matches!(&*condition.status, "True" | "False");
        // For a lack of room Tekton has a reason. For anything else it quotes the pod's condition.
        let has_no_node = reason == "ExceededNodeResources" || message.contains(r#""PodScheduled":"False""#);
        Self {
            name: abridge(&metadata.name, 253),
            has_started: status.steps.iter().any(|step| step.container.is_some())
                || matches!(reason, "Running" | "Succeeded" | "Failed" | "StepFailed" | "StepOOM"),
            has_ended,
            unschedulable_since: status
                .start_time
                .filter(|_| has_no_node && !has_ended)
                .and_then(|time| time.parse().ok()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_task_without_a_node_is_unschedulable_and_any_with_one_may_have_started() {
        let cases = [
            ("Unknown", "Pending", "Pending", false, (false, false)),
            ("Unknown", "ExceededNodeResources", "", false, (true, false)),
            ("Unknown", "Pending", r#"pod status "PodScheduled":"False"; message: "no node""#, false, (true, false)),
            ("Unknown", "Pending", r#"pod status "Ready":"False"; message: """#, true, (false, true)),
            ("Unknown", "Running", "", true, (false, true)),
            ("False", "TaskRunCancelled", "", false, (false, false)),
            ("False", "TaskRunCancelled", "", true, (false, true)),
            ("True", "Succeeded", "", false, (false, true)),
            ("False", "StepFailed", "", false, (false, true)),
            ("False", "StepOOM", "", false, (false, true)),
        ];
        for (status, reason, message, has_a_node, expected) in cases {
            let conditions = json!([{"type": "Succeeded", "status": status, "reason": reason, "message": message}]);
            let steps = json!([{"name": "a", "container": has_a_node.then_some("step-a")}]);
            let status = json!({"conditions": conditions, "steps": steps, "startTime": "2027-01-01T00:00:00Z"});
            let tasks =
                Tasks::of(&[serde_json::from_value(json!({"metadata": {"name": "t"}, "status": status})).unwrap()]);
            assert_eq!((tasks.unschedulable_since.is_some(), tasks.has_any_started), expected, "{reason} {message}");
        }
    }
}
