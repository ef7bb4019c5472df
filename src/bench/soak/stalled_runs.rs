//! What the workers hold of the runs that have stalled, which tells a fault of the hub from one of the sandbox.

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::json;

use super::hub_records::list_all;
use super::script::TEAM_NAMESPACES;
use crate::bench::error::{Error, Result};
use crate::bench::testbed::Testbed;
use crate::sandbox::is_finished;
use crate::tekton::{self, ChildKind};

/// No run of the soak takes this long, and no fault lasts this long.
const STALLED_AFTER: SignedDuration = SignedDuration::from_mins(5);

/// Adds a line to `error` for each PipelineRun and TaskRun that should have ended long ago.
pub async fn add_to(error: Error, testbed: &Testbed) -> Error {
    match describe(testbed).await {
        Ok(lines) => {
            format!("{error}\nRuns and tasks that have stalled on the workers: {}{}", lines.len(), lines.concat())
        }
        Err(unread) => format!("{error}\nThe workers' runs cannot be read: {unread}"),
    }
    .into()
}

async fn describe(testbed: &Testbed) -> Result<Vec<String>> {
    let (mut lines, now) = (Vec::new(), Timestamp::now());
    for (worker, namespace) in testbed.workers.iter().flat_map(|worker| TEAM_NAMESPACES.map(|it| (worker, it))) {
        for path in [tekton::runs_path(namespace), ChildKind::TaskRun.path(namespace)] {
            let objects = list_all::<DynamicObject>(worker.client.collection_at(path)).await?;
            let stalled = objects.iter().filter(|object| has_stalled(object, now));
            lines.extend(stalled.map(|object| format!("\n{}: {}", worker.cluster.name(), json!(object))));
        }
    }
    Ok(lines)
}

fn has_stalled(object: &DynamicObject, now: Timestamp) -> bool {
    let is_old = object.creation_timestamp().is_some_and(|created| now.duration_since(created.0) > STALLED_AFTER);
    is_old && !is_finished(object)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_old_object_that_has_not_ended_has_stalled() {
        let with = |status: &str| json!({"conditions": [{"type": "Succeeded", "status": status}]});
        for (status, minutes, expected) in [
            (json!(null), 6, true),
            (with("Unknown"), 6, true),
            (with("Unknown"), 4, false),
            (with("True"), 6, false),
            (with("False"), 6, false),
        ] {
            let object = json!({"metadata": {"creationTimestamp": Timestamp::UNIX_EPOCH}, "status": status});
            let now = Timestamp::from_second(minutes * 60).unwrap();
            assert_eq!(has_stalled(&serde_json::from_value(object).unwrap(), now), expected, "{status} {minutes}");
        }
    }
}
