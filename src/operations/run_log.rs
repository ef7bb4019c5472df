//! Getting an attempt's log from the hub, through a `RunLog`.

use std::time::Duration;

use futures::TryStreamExt;
use kube::ResourceExt;

use super::client::NamespacedClient;
use super::error::{Error, timed_out};
use super::lookup;
use crate::api::{RunLog, RunLogPhase, RunLogSpec, RunLogStatus, RunRecord};
use crate::runtime::client::ApiError;

#[derive(Debug, thiserror::Error)]
#[error("cannot ask the hub for the logs: {cause}. Ask for the role yardmaster-logs in namespace {namespace}")]
pub struct MayNotReadLogs {
    cause: ApiError,
    namespace: String,
}

/// What the hub kept of the steps that failed, if the person may read it.
pub async fn kept_log(hub: &NamespacedClient, record: &RunRecord) -> Option<RunLogStatus> {
    let found = lookup::get::<RunLog>(&hub.client, &hub.namespace, &RunLog::automatic_name(record)).await.ok()??;
    found.status.clone().filter(|status| status.state.automatic && !status.steps.is_empty())
}

/// Creates a `RunLog`, waits for its outcome, and deletes it. It does not wait for a worker that is down if the hub has
/// kept a log of the attempt `unless_kept`.
pub async fn request_log(
    hub: &NamespacedClient,
    spec: RunLogSpec,
    unless_kept: Option<&RunRecord>,
    timeout: Duration,
) -> Result<RunLogStatus, Error> {
    let (logs, mut request) = (hub.client.objects::<RunLog>(&hub.namespace), RunLog::new("", spec));
    (request.metadata.name, request.metadata.generate_name) = (None, Some("asked-".to_owned()));
    let mut latest = logs.create::<RunLog>(&request).await.map_err(|cause| match cause.code() {
        Some(403) => MayNotReadLogs { cause, namespace: hub.namespace.clone() }.into(),
        _ => lookup::failed_to("create a RunLog")(cause),
    })?;

    let name = latest.name_any();
    let mut states = lookup::watch_object::<RunLog>(&hub.client, &hub.namespace, &name)?;
    let answer = async {
        loop {
            latest = states.try_next().await?.flatten().ok_or(format!("RunLog {name} was deleted"))?;
            let Some(status) = &latest.status else { continue };
            match unless_kept {
                _ if status.state.phase != RunLogPhase::Pending => return Ok::<_, Error>(status.clone()),
                Some(record) if kept_log(hub, record).await.is_some() => return Ok(status.clone()),
                _ => {}
            }
        }
    };
    let answer = tokio::time::timeout(timeout, answer).await;
    // If the delete fails, the `RunLog` expires by itself.
    let _ = logs.delete_by_name(&name).await;
    answer.unwrap_or_else(|_| {
        let why = latest.status.as_ref().map_or("see `yardmaster check`", |status| status.state.message.as_str());
        Err(timed_out(format!("the hub has not fetched the logs: {why}")))
    })
}

pub fn step_title(task: &str, step: &str) -> String {
    if step.is_empty() { format!("task {task}") } else { format!("step {step} of {task}") }
}
