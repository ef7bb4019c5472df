//! What `cluster add` and `cluster invite` both do on the hub.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::api::{WorkerCluster, WorkerClusterSpec, labels};
use crate::cli::error::Error;
use crate::operations::lookup;
use crate::runtime::client::Client;
use crate::runtime::config::Name;

/// What the hub has under a worker's name already.
pub struct Existing {
    pub worker: Option<Arc<WorkerCluster>>,
    pub secret: Option<Arc<Secret>>,
}

/// Fails if that is not these commands' to overwrite, or if it is confined and `namespaces` is empty.
pub async fn find_existing(
    client: &Client,
    name: &String,
    hub_namespace: &str,
    namespaces: &[Name],
) -> Result<Existing, Error> {
    let worker = lookup::get::<WorkerCluster>(client, "", name).await?;
    if let Some(WorkerClusterSpec { secret_ref, namespaces: confined, .. }) = worker.as_ref().map(|it| &it.spec) {
        if secret_ref.name != *name || secret_ref.namespace.as_ref().is_some_and(|it| it != hub_namespace) {
            let other = &secret_ref.name;
            return Err(
                format!("worker {name} exists, with the Secret {other}: choose another name, or remove it").into()
            );
        } else if !confined.is_empty() && namespaces.is_empty() {
            let list = confined.join(",");
            return Err(format!(
                "worker {name} is confined to some namespaces: pass --namespaces {list}, or remove it"
            )
            .into());
        }
    }
    match lookup::get::<Secret>(client, hub_namespace, name).await? {
        Some(secret) if secret.labels().get(labels::CLUSTER) != Some(name) => {
            Err(format!("Secret {hub_namespace}/{name} exists, and is not this worker's: choose another name").into())
        }
        secret => Ok(Existing { worker, secret }),
    }
}

/// The hub creates a `WorkerCluster` from its Secret, so one is needed only if the worker must be confined from the
/// start.
pub fn confined_worker(name: &str, namespaces: &[Name]) -> Option<Value> {
    let manifest = json!({
        "apiVersion": "yardmaster.dev/v1alpha1",
        "kind": "WorkerCluster",
        "metadata": {"name": name, "annotations": {labels::REGISTERED_BY: name}},
        "spec": {"secretRef": {"name": name}, "namespaces": Vec::from_iter(namespaces.iter().map(|it| &it.0))},
    });
    (!namespaces.is_empty()).then_some(manifest)
}
