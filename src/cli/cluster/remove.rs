//! `yardmaster cluster remove`.

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;

use super::{account, agent_manifests};
use crate::api::{WorkerCluster, labels};
use crate::cli::error::Error;
use crate::cli::terminal::print;
use crate::operations::lookup::{self, failed_to};
use crate::runtime::client::Client;
use crate::tunnel::AgentRecord;

pub async fn run(client: &Client, name: &str, force: bool, hub_namespace: &str) -> Result<(), Error> {
    let worker = lookup::require::<WorkerCluster>(client, "", name).await?;
    if !force {
        require_no_active_runs(client, &worker).await?;
    }
    remove(client, &worker, hub_namespace).await
}

/// Looks at the releases, since the worker's `status.activeRuns` is stale while it is unreachable. For a user who may
/// not list all releases, that count has to do.
async fn require_no_active_runs(client: &Client, worker: &WorkerCluster) -> Result<(), Error> {
    let name = worker.name_any();
    let is_busy = match lookup::current_releases_if_permitted(client, "").await? {
        Some(releases) => {
            releases.iter().any(|release| release.execution().open_attempts().any(|record| record.cluster == name))
        }
        None => worker.status.as_ref().and_then(|status| status.active_runs).is_some_and(|runs| runs > 0),
    };
    match is_busy {
        true => Err(format!("{name} has runs under way: pause it and let them end, or pass --force").into()),
        false => Ok(()),
    }
}

/// Deletes the Secret first, or the hub would register the worker again.
async fn remove(client: &Client, worker: &WorkerCluster, hub_namespace: &str) -> Result<(), Error> {
    let (name, reference) = (worker.name_any(), &worker.spec.secret_ref);
    let namespace = reference.namespace.as_deref().unwrap_or(hub_namespace);
    let secret = lookup::get::<Secret>(client, namespace, &reference.name).await?;
    let has_agent = secret.as_deref().and_then(AgentRecord::read).is_some();
    if let Some(secret) = secret {
        if namespace == hub_namespace && secret.labels().get(labels::CLUSTER) == Some(&name) {
            client.collection_of(&*secret).delete(&*secret).await.map_err(failed_to("delete the worker's Secret"))?;
        } else if worker.annotations().contains_key(labels::REGISTERED_BY) {
            let secret = &reference.name;
            return Err(format!(
                "{name} was discovered from a Secret, so the hub would register it again: \
                 remove Secret {namespace}/{secret}, or pause it"
            )
            .into());
        }
    }
    // Retry on a conflict: the hub may write the worker's status between the read and the delete.
    while let Some(latest) = lookup::get::<WorkerCluster>(client, "", &name).await? {
        let deleted = client.collection_of(&*latest).delete(&*latest).await;
        if !deleted.as_ref().is_err_and(|error| error.is_conflict()) {
            deleted.map_err(failed_to(format!("delete worker {name}")))?;
            break;
        }
    }
    let mut revoke = account::how_to_revoke(&name, &worker.spec.namespaces);
    if has_agent {
        revoke = format!("{}\n{revoke}", agent_manifests::how_to_remove(&name));
    }
    Ok(print(&format!("worker {name} removed, but the hub's account is still on it.\n{revoke}\n"))?)
}
