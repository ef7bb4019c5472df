//! Reading workers, their runs, and the policies that choose among them.

use std::sync::Arc;

use kube::ResourceExt;

use super::{Labels, View};
use crate::api::{ClusterPlacementPolicy, PlacementPolicy, SchedulerWebhook, SchedulingProfile, WorkerCluster};
use crate::fleet::{Denial, Health, RunKey};
use crate::follower::WorkerNamespace;
use crate::placement::{Worker, WorkerIndex};
use crate::release::model::dependency::Dependency;
use crate::release::model::key::ReconcileKey;
use crate::release::model::slots::Slots;
use crate::runtime::object::Key;
use crate::tekton::Run;

impl<'a> View<'a> {
    pub fn cluster(&self, name: &str) -> Option<&'a Arc<WorkerCluster>> {
        self.depend_on(Dependency::Worker(name.to_owned())).clusters.get(&Key::cluster_scoped(name))
    }

    pub fn worker_labels(&self, name: &str) -> Option<&'a Labels> {
        self.cluster(name).map(|cluster| cluster.labels())
    }

    /// All workers, under one dependency. One for each worker would be too many.
    pub fn fleet(&self) -> &'a WorkerIndex {
        &self.depend_on(Dependency::Fleet).worker_index
    }

    /// Whether the hub's first try to reach the worker has yet to end. The caller must have read [`Self::fleet`], so
    /// that it is woken when that changes.
    pub fn is_connecting(&self, worker: &Worker) -> bool {
        self.stores.workers.health(&worker.name).is_none_or(|health| *health == Health::Connecting)
    }

    /// Whether the worker is ready, and lets the hub use the namespace. The caller must have read [`Self::fleet`].
    pub fn is_ready_for(&self, worker: &Worker, namespace: &str) -> bool {
        worker.is_ready && self.stores.workers.denial(&worker.name, namespace).is_none()
    }

    /// The runs on all workers that are in the namespace of `prefix`, and whose names start with its name. The caller
    /// depends on the fleet, but not on the runs.
    pub fn runs_with_prefix_untracked(&self, prefix: Key) -> impl Iterator<Item = &'a Arc<Run>> + use<'a> {
        self.depend_on(Dependency::Fleet).workers.runs_with_name_prefix(prefix)
    }

    /// Wakes the caller when any worker's free resources may have changed.
    pub fn depend_on_resources(&self) {
        self.depend_on(Dependency::Resources);
    }

    pub fn policy(&self, key: &Key) -> Option<&'a Arc<PlacementPolicy>> {
        self.depend_on(Dependency::Policy(key.clone())).policies.get(key)
    }

    pub fn cluster_policy(&self, name: &str) -> Option<&'a Arc<ClusterPlacementPolicy>> {
        let key = Key::cluster_scoped(name);
        self.depend_on(Dependency::Policy(key.clone())).cluster_policies.get(&key)
    }

    pub fn profile(&self, name: &str) -> Option<&'a Arc<SchedulingProfile>> {
        self.depend_on(Dependency::Profile(name.to_owned())).profiles.get(&Key::cluster_scoped(name))
    }

    pub fn webhook(&self, name: &str) -> Option<&'a Arc<SchedulerWebhook>> {
        self.depend_on(Dependency::Webhook(name.to_owned())).webhooks.get(&Key::cluster_scoped(name))
    }

    /// The slots of all workers. An owner in a queue needs no dependency: the controller wakes it when a slot is free.
    pub fn slots_untracked(&self) -> &'a Slots {
        &self.stores.slots
    }

    /// The slots of all workers. The caller depends only on those of `cluster`.
    pub fn slots(&self, cluster: &str) -> &'a Slots {
        &self.depend_on(Dependency::Slots(cluster.to_owned())).slots
    }

    /// The pending runs of one owner. `owner` is its namespace and its `status.key`.
    pub fn pending_runs(&self, owner: &Key) -> impl Iterator<Item = &'a Arc<Run>> + use<'a> {
        let stores = self.depend_on(Dependency::PendingRunsOf(owner.clone()));
        stores.pending_runs.get(owner).filter_map(|key| stores.workers.run(key))
    }

    /// `None` if no such worker is registered.
    pub fn worker_health(&self, name: &str) -> Option<&'a Health> {
        self.worker_labels(name).map(|_| self.stores.workers.health(name).unwrap_or(&Health::Connecting))
    }

    /// Why the hub cannot use a namespace on the worker, although the worker's `spec.namespaces` lists it.
    pub fn denial(&self, cluster: &str, namespace: &str) -> Option<Denial> {
        self.depend_on(Dependency::Worker(cluster.to_owned())).workers.denial(cluster, namespace)
    }

    /// Whether an owner other than `owner` has found that the run's worker lacks its namespace, and keeps trying.
    pub fn is_namespace_missing(&self, run: &RunKey, owner: &ReconcileKey) -> bool {
        let place = WorkerNamespace::new(&run.cluster, &run.run.namespace);
        let is_missing = self.stores.missing_namespaces.is_tried_by_another(&place, owner);
        if is_missing {
            self.depend_on(Dependency::MissingNamespace(place));
        }
        is_missing
    }

    /// Why cleanup cannot stop a run that no open attempt records, if it cannot.
    pub fn why_unstoppable(&self, run: &RunKey) -> Option<&'a String> {
        self.depend_on(Dependency::Run(run.clone())).unstoppable_runs.get(run)
    }

    pub fn run(&self, key: &RunKey) -> Option<&'a Arc<Run>> {
        self.depend_on(Dependency::Run(key.clone())).workers.run(key)
    }
}
