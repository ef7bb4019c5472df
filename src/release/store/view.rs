//! The only way for a plan to read the [`Stores`].
//!
//! The view notes each read as a [`Dependency`], so an object is planned again exactly when something that its last
//! plan read has changed. The methods named `…_untracked` do not note what they return.

mod calendars;
mod deployments;
mod releases;
mod workers;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;

use super::stores::Stores;
use crate::api::{BackupBucket, ReleaseFreeze, labels};
use crate::release::model::admission_policies::AdmissionPolicies;
use crate::release::model::dependency::Dependency;
use crate::release::model::watches::Watched;
use crate::runtime::cache::Cache;
use crate::runtime::object::Key;
use crate::runtime::watch_health::WatchHealth;

type Labels = BTreeMap<String, String>;

/// Read access to the stores for one plan.
pub struct View<'a> {
    stores: &'a Stores,
    dependencies: RefCell<BTreeSet<Dependency>>,
}

impl<'a> View<'a> {
    pub fn new(stores: &'a Stores) -> Self {
        Self { stores, dependencies: RefCell::default() }
    }

    /// Everything that the plan has read.
    pub fn into_dependencies(self) -> BTreeSet<Dependency> {
        self.dependencies.into_inner()
    }

    pub fn hub_id(&self) -> &'a str {
        &self.stores.hub_id
    }

    pub fn console_url(&self) -> Option<&'a str> {
        self.stores.console_url.as_deref()
    }

    pub fn default_cluster(&self) -> Option<&'a str> {
        self.stores.default_cluster.as_deref()
    }

    pub fn retire_after(&self) -> Option<Duration> {
        self.stores.retire_after
    }

    pub fn hub_namespace(&self) -> &'a str {
        &self.stores.revisions.namespace
    }

    /// Fails unless the hub's config has this metric provider, and lets the namespace use it.
    pub fn check_provider(&self, name: &str, namespace: &str) -> Result<(), String> {
        self.stores.providers.iter().try_for_each(|providers| providers.get(name, namespace).map(drop))
    }

    /// The first call starts the watches on these policies.
    pub fn admission_policies(&self) -> &'a AdmissionPolicies {
        &self.depend_on(Dependency::AdmissionPolicies).admission_policies
    }

    /// Whether the hub's config counts this user name as a person.
    pub fn is_a_person(&self, name: &str) -> bool {
        self.stores.people.includes(name)
    }

    /// Fails unless the hub's config has this notification sink, and lets the namespace use it.
    pub fn check_sink(&self, name: &str, namespace: &str) -> Result<(), String> {
        self.stores.sinks.sink(name, namespace).map(drop)
    }

    pub fn is_terminating(&self, namespace: &str) -> bool {
        let namespace =
            self.depend_on(Dependency::Namespace(namespace.to_owned())).namespaces.get(&Key::cluster_scoped(namespace));
        namespace.is_some_and(|namespace| namespace.metadata.deletion_timestamp.is_some())
    }

    /// Whether the releases of `namespace` may wait for those of `other`.
    pub fn allows_run_after(&self, other: &str, namespace: &str) -> bool {
        let allowed = || {
            let stores = self.depend_on(Dependency::Namespace(other.to_owned()));
            let found = stores.namespaces.get(&Key::cluster_scoped(other));
            found.is_some_and(|found| labels::allows_run_after(&found.metadata, namespace))
        };
        other == namespace || allowed()
    }

    pub fn freezes(&self) -> impl Iterator<Item = &'a Arc<ReleaseFreeze>> + use<'a> {
        self.depend_on(Dependency::Freezes).freezes.objects()
    }

    pub fn buckets(&self) -> &'a Cache<BackupBucket> {
        &self.depend_on(Dependency::Buckets).buckets
    }

    pub fn namespace_labels(&self, name: &str) -> Option<&'a Labels> {
        self.depend_on(Dependency::Namespace(name.to_owned()))
            .namespaces
            .get(&Key::cluster_scoped(name))
            .map(|namespace| namespace.labels())
    }

    pub fn watch_health(&self, watched: &Watched) -> &'a WatchHealth {
        self.depend_on(Dependency::of_watch(watched)).watches.get(watched)
    }

    /// Whether the watch has completed its first list. This notes no dependency: a list that comes late is followed by
    /// a change in the watch's health, and that wakes the caller.
    pub fn has_listed(&self, watched: &Watched) -> bool {
        self.stores.has_listed(watched)
    }

    /// Whether this plan has read the dependency so far.
    pub fn has_read(&self, dependency: &Dependency) -> bool {
        self.dependencies.borrow().contains(dependency)
    }

    fn depend_on(&self, dependency: Dependency) -> &'a Stores {
        self.dependencies.borrow_mut().insert(dependency);
        self.stores
    }
}
