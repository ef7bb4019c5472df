//! The objects that the servers store, or that a hub knows of, by kind and name.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::{CALENDAR, HUB_NAMESPACE, NAMESPACE, WORKERS, Worker};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Kind {
    Namespace,
    Cluster,
    Freeze,
    Policy,
    Calendar,
    Templates,
    Release,
    Group,
    Action,
    Revision,
    /// The Secret that has a revision's templates.
    RevisionSecret,
    Deployments,
    Run(Worker),
    Task(Worker),
    /// The executor lists these, and never finds one.
    CustomRun,
    /// No Kubernetes kind: the simulator's record that a worker refused the run of this name as invalid.
    Refusal,
    /// No Kubernetes kind: a sample that the metric provider has given.
    Sample,
    /// Only in [`SendContext::known`](super::history::SendContext::known): the worker of this name is ready.
    Connection,
    /// Likewise only there: the hub's watch of the kind of this name is failing.
    FailingWatch,
}

impl Kind {
    /// Empty for a cluster-scoped kind. A shared calendar, its templates and its policies are in another namespace.
    pub fn namespace(self) -> &'static str {
        match self {
            Self::Namespace | Self::Cluster | Self::Freeze => "",
            Self::Revision | Self::RevisionSecret => HUB_NAMESPACE,
            _ => NAMESPACE,
        }
    }
}

/// Each request keeps a clone of what its hub knew. Clones share each kind until it changes, so they are cheap.
#[derive(Clone, Default)]
pub struct Objects(BTreeMap<Kind, Arc<ByName>>);

type ByName = BTreeMap<Arc<str>, Arc<Value>>;

impl Objects {
    pub fn get(&self, kind: Kind, name: &str) -> Option<&Value> {
        self.shared(kind, name).map(Arc::as_ref)
    }

    pub fn shared(&self, kind: Kind, name: &str) -> Option<&Arc<Value>> {
        self.0.get(&kind)?.get(name)
    }

    pub fn all(&self, kind: Kind) -> impl Iterator<Item = &Value> {
        self.all_shared(kind).map(Arc::as_ref)
    }

    pub fn all_shared(&self, kind: Kind) -> impl Iterator<Item = &Arc<Value>> {
        self.0.get(&kind).into_iter().flat_map(|objects| objects.values())
    }

    pub fn calendar(&self) -> Option<&Value> {
        self.get(Kind::Calendar, CALENDAR)
    }

    pub fn runs(&self) -> impl Iterator<Item = (Worker, &Value)> {
        WORKERS.into_iter().flat_map(|worker| self.all(Kind::Run(worker)).map(move |run| (worker, run)))
    }

    /// The releases and the groups, which are the two kinds that own runs.
    pub fn owners(&self) -> impl Iterator<Item = &Value> {
        self.all(Kind::Release).chain(self.all(Kind::Group))
    }

    /// The release or group whose `status.key` this is.
    pub fn owner(&self, key: &str) -> Option<&Value> {
        self.owners().find(|owner| owner.uid() == key)
    }

    /// Returns what was there before.
    pub fn put(&mut self, kind: Kind, name: &str, object: Option<Arc<Value>>) -> Option<Arc<Value>> {
        let objects = Arc::make_mut(self.0.entry(kind).or_default());
        match object {
            Some(object) => objects.insert(name.into(), object),
            None => objects.remove(name),
        }
    }

    pub fn retain(&mut self, kind: Kind, keep: impl Fn(&Value) -> bool) {
        Arc::make_mut(self.0.entry(kind).or_default()).retain(|_, object| keep(object));
    }
}
