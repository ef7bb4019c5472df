//! Watching the runs of one of a worker's `spec.namespaces`, which the hub may lose while it keeps the others.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use k8s_openapi::api::core::v1::Namespace;
use kube::core::PartialObjectMeta;
use tokio::time::sleep;

use crate::api::names::abridge;
use crate::runtime::client::{ApiError, Client, retry_while_throttled};
use crate::runtime::standby::{Leadership, Seen, StandbyWatch};
use crate::runtime::watch::{Change, Watch};
use crate::tekton::{self, Run};

/// Why the hub cannot see its runs in a namespace of a worker.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Denial {
    /// The worker answers 403. Deleting a namespace deletes its RoleBinding, so most accounts see a deletion as this
    /// too.
    Forbidden,
    /// The worker itself says that it has no such namespace, and so nothing runs there.
    Gone,
}

pub enum NamespaceEvent {
    Changed(Change<Run>),
    /// Repeated at each try, until a list succeeds.
    Denied(Denial, ApiError),
}

/// Watches one namespace of a worker, or all of them if `namespace` is empty.
pub struct NamespaceWatch<W> {
    pub client: Client,
    pub namespace: String,
    pub new_watch: W,
    /// The pause between tries while the namespace is denied.
    pub pause: Duration,
    /// Until this begins, the watch yields no changes and no denials.
    pub leadership: Leadership,
}

type Changes = BoxStream<'static, Result<Change<Run>, ApiError>>;

impl<W: Fn() -> Watch + Send + Sync> NamespaceWatch<W> {
    /// Each item comes with the namespace. An error concerns the whole worker.
    pub fn into_stream(self) -> impl Stream<Item = (String, Result<NamespaceEvent, ApiError>)> {
        let changes = Some(self.start_watch());
        futures::stream::unfold((self, changes), |(watch, mut changes)| async move {
            let event = loop {
                match watch.next(&mut changes).await? {
                    Err(error) if error.code() == Some(403) && !watch.namespace.is_empty() => {
                        if watch.leadership.has_begun() {
                            changes = None;
                            break Ok(NamespaceEvent::Denied(watch.denial().await, error));
                        }
                        // A standby would not see a denial end, and so would take over with a stale one.
                        watch.leadership.until_begun().await;
                        changes = Some(watch.start_watch());
                    }
                    other => break other.map(NamespaceEvent::Changed),
                }
            };
            Some(((watch.namespace.clone(), event), (watch, changes)))
        })
    }

    async fn next(&self, changes: &mut Option<Changes>) -> Option<Result<Change<Run>, ApiError>> {
        if changes.is_none() {
            sleep(self.pause).await;
            // Ask with a plain list first, so that another refusal is not counted as a watch restart.
            let runs = self.client.collection_at(tekton::runs_path(&self.namespace));
            if let Err(error) = retry_while_throttled(|| runs.has_any()).await {
                return Some(Err(error));
            }
        }
        changes.get_or_insert_with(|| self.start_watch()).next().await
    }

    fn start_watch(&self) -> Changes {
        let all = StandbyWatch::new((self.new_watch)(), &self.leadership).into_stream();
        all.filter_map(async |seen| seen.map(Seen::current).transpose()).boxed()
    }

    async fn denial(&self) -> Denial {
        match self.client.objects::<Namespace>("").get::<PartialObjectMeta>(&self.namespace).await {
            Ok(None) => Denial::Gone,
            _ => Denial::Forbidden,
        }
    }
}

/// The command for a namespace that stays Terminating, because the hub can no longer remove the finalizers from its
/// runs there.
pub fn remove_finalizers_command(hub_id: &str, namespace: &str) -> String {
    format!("`deploy/remove-finalizers {hub_id} --namespace {namespace} --context WORKER`")
}

/// The message for the worker's status. `None` if no namespace is denied.
pub fn describe_denials(hub_id: &str, denied: &BTreeMap<String, Denial>) -> Option<String> {
    let names = abridge(&denied.keys().map(String::as_str).collect::<Vec<_>>().join(", "), 256);
    Some(format!(
        "the hub may not watch its runs in: {names}. Restore each namespace with its RoleBinding, or take it out of \
         spec.namespaces and end its releases with `yardmaster release cancel --force`. If one stays Terminating, free \
         its runs as in {}",
        remove_finalizers_command(hub_id, denied.keys().next()?)
    ))
}
