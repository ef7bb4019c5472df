//! The gates of a run's worker: it must be registered, ready, not paused, and open to the namespace.

use crate::api::Reason;
use crate::fleet::{Denial, Health, RunKey, remove_finalizers_command};
use crate::release::model::wait::{Because, Gate, wait_if};
use crate::release::run_spec::spec::{RunSpec, RunTarget};
use crate::release::store::view::View;

/// Closed while the worker is paused or not ready. No pause holds a `finally` stage back, and a rollback needs only
/// [`check_worker_ready`].
pub fn check_worker_takes_stages(view: &View, spec: &RunSpec) -> Gate {
    let cluster = &spec.key.cluster;
    wait_if(view.cluster(cluster).is_some_and(|cluster| cluster.spec.paused) && !spec.passes_pauses(), || {
        Reason::ClusterPaused.because(format!("worker {cluster} is paused: set its spec.paused to false to go on"))
    })?;
    check_worker_ready(view, spec)
}

/// Closed while the hub cannot use the run's namespace on its worker, whatever the worker's health.
pub fn check_namespace_allowed(view: &View, RunKey { cluster, run }: &RunKey) -> Gate {
    let namespace = &run.namespace;
    wait_if(view.cluster(cluster).is_some_and(|cluster| !cluster.allows(namespace)), || {
        Reason::NamespaceNotAllowed.because(format!(
            "worker {cluster} is closed to namespace {namespace}: add it to the worker's spec.namespaces"
        ))
    })?;
    match view.denial(cluster, namespace) {
        None => Ok(()),
        Some(Denial::Forbidden) => Err(Reason::NamespaceForbidden.because(format!(
            "the hub may not use namespace {namespace} on worker {cluster}, so it was deleted there or has lost its \
             RoleBinding: restore that, or end the release with `yardmaster release cancel --force`. If the namespace \
             stays Terminating, {} removes the hub's finalizer from the runs there",
            remove_finalizers_command(view.hub_id(), namespace)
        ))),
        Some(Denial::Gone) => Err(Reason::NamespaceNotFound.because(format!(
            "worker {cluster} has no namespace {namespace}: create it there with the hub's RoleBinding, or end the \
             release with `yardmaster release cancel --force`"
        ))),
    }
}

/// Closed unless the worker is registered, is ready, and lets the hub use the run's namespace.
pub fn check_worker_ready(view: &View, spec: &RunSpec) -> Gate {
    check_namespace_allowed(view, &spec.key)?;
    let cluster = &spec.key.cluster;
    let by = match &spec.target {
        RunTarget::Named { by, .. } => by,
        RunTarget::Placed(placement_request) => &placement_request.policy.title,
    };
    match view.worker_health(cluster) {
        Some(Health::Ready) => Ok(()),
        Some(Health::Connecting) => {
            Err(Reason::ClusterNotReady.because(format!("the hub is connecting to worker {cluster}")))
        }
        Some(Health::Down(outage)) => Err(Reason::ClusterNotReady.because(outage.summary(cluster))),
        None => Err(Reason::ClusterNotFound.because(format!(
            "no worker is called {cluster:?}, as {by} says: register it or correct the name; \
             `kubectl get workers` lists them"
        ))),
    }
}
