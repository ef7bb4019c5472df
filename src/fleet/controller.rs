//! Keeping `WorkerCluster`s, their connections and their statuses in step with the Secrets.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ObjectReference, Secret};
use kube::{Resource, ResourceExt};

use super::access::Access;
use super::connection::ConnectionSettings;
use super::connection_state::ConnectionState;
use super::discovery::{self, SecretSource};
use super::duplicates::Duplicates;
use super::health::{Outage, OutageReason};
use super::identity::ActiveClaim;
use super::input::Input;
use super::registration::{self, Registration, Write};
use super::secrets::SecretStore;
use super::status;
use crate::api::{
    ClusterIdentity, ExecutionStatus, OwnerKind, ReleaseEvent, ReleaseGroup, WorkerCluster, WorkerClusterSpec,
    WorkerClusterStatus,
};
use crate::runtime::backoff;
use crate::runtime::cache::{Cache, Delta};
use crate::runtime::client::ApiError;
use crate::runtime::config::Config;
use crate::runtime::controller::Controller;
use crate::runtime::events::{EventContent, EventType};
use crate::runtime::index::Index;
use crate::runtime::object::{Key, Object};
use crate::runtime::object_watch::Lookup;
use crate::runtime::standby::Seen;
use crate::runtime::work_queue::WorkQueue;

pub enum Job {
    Register(String, Box<Write>),
    WriteStatus(Arc<WorkerCluster>, WorkerClusterStatus),
    /// Starts or updates a worker's connection.
    Connect(String, ConnectionSettings),
    /// Lets the worker's connection, which may have yet to start, make it ready. This has the identity from its status.
    TakeOver(String, Option<ClusterIdentity>),
    /// Replaces the claims of one release or group.
    ReplaceClaims {
        before: Vec<ActiveClaim>,
        after: Vec<ActiveClaim>,
    },
    Disconnect(String),
    WatchSecret(Key),
    UnwatchSecret(Key),
    Record(ObjectReference, EventContent),
}

/// This controller's work queue holds the names of workers. On a standby it only connects to them.
pub struct FleetController {
    namespace: String,
    /// With a key, this instance only connects to that shard's workers, and writes nothing.
    shard: Option<String>,
    config: Config,
    clusters: Cache<WorkerCluster>,
    /// Whether `clusters` is from a standby's watch that has yet to catch up.
    are_clusters_early: bool,
    duplicates: Duplicates,
    secrets: SecretStore,
    other_secrets: BTreeMap<Key, Lookup<Arc<Secret>>>,
    workers_by_secret: Index<Key, String>,
    /// Runs under way are counted from the releases and groups, which can be read while the worker is down.
    releases: Cache<ReleaseEvent>,
    groups: Cache<ReleaseGroup>,
    owners_by_worker: Index<String, (OwnerKind, Key)>,
    /// The last warning about each ignored Secret, so that each Event is recorded once.
    warnings: BTreeMap<Key, String>,
    workers: BTreeMap<String, WorkerState>,
    work_queue: WorkQueue<String>,
}

/// What is remembered of a worker while its `WorkerCluster` exists.
#[derive(Default)]
struct WorkerState {
    /// What `settings` was read from, so that a large kubeconfig is parsed once.
    settings_source: Option<(Lookup<Arc<Secret>>, WorkerClusterSpec)>,
    settings: Option<ConnectionSettings>,
    is_taken_over: bool,
    connection: ConnectionState,
    status_written_at: Option<Timestamp>,
}

impl Controller for FleetController {
    type Input = Input;
    type Job = Job;

    fn observe(&mut self, input: Input, now: Timestamp) -> Vec<Job> {
        let was_leading = self.is_leading();
        let jobs = match input {
            Input::Clusters(seen) => {
                let is_early = !seen.is_current();
                let deltas = self.clusters.apply(seen.into_change());
                let jobs = self.clusters_changed(deltas);
                self.are_clusters_early = is_early;
                jobs
            }
            Input::Secrets(seen) => self.secrets_changed(&self.secrets.hub_source.clone(), Ok(seen)),
            Input::Discovered(source, result) => self.secrets_changed(&source, result),
            Input::OtherSecret(key, lookup) => {
                self.other_secrets.entry(key.clone()).and_modify(|known| *known = lookup);
                self.workers_by_secret.get(&key).for_each(|name| self.work_queue.enqueue(name.clone()));
                Vec::new()
            }
            Input::Releases(change) => {
                let deltas = self.releases.apply(change).into_iter();
                deltas
                    .filter_map(|delta| self.owner_changed(delta, OwnerKind::Release, ReleaseEvent::execution))
                    .collect()
            }
            Input::Groups(change) => {
                let deltas = self.groups.apply(change).into_iter();
                deltas
                    .filter_map(|delta| self.owner_changed(delta, OwnerKind::Group, ReleaseGroup::execution))
                    .collect()
            }
            Input::ConnectionState(name, connection) => {
                self.workers.entry(name.clone()).and_modify(|worker| worker.connection = *connection);
                self.work_queue.enqueue(name);
                Vec::new()
            }
            Input::Written(name, result) => {
                self.work_queue.finish_job(name, &result, now);
                let delta = result.ok().flatten().and_then(|cluster| self.clusters.apply_reply(cluster));
                self.clusters_changed(delta.into_iter().collect())
            }
        };
        if self.is_leading() && !was_leading {
            self.enqueue_all();
        }
        jobs
    }

    fn decide(&mut self, now: Timestamp) -> Option<Vec<Job>> {
        let name = self.may_decide().then(|| self.work_queue.pop(now))??;
        let cluster = self.clusters.get(&Key::cluster_scoped(&name)).cloned();
        let cluster = cluster.filter(|cluster| self.shard.as_deref().is_none_or(|key| cluster.shard() == Some(key)));
        let mut jobs = Vec::from_iter(cluster.as_deref().and_then(|cluster| self.take_over(cluster)));
        jobs.extend(self.connect(&name, cluster.as_deref()));
        if self.shard.is_some() || !self.is_leading() {
            return Some(jobs);
        }
        let (registration, events) = self.register(&name, cluster.as_deref());
        jobs.extend(events);
        match registration.or_else(|| self.write_status(cluster?, now)) {
            Some(write) => {
                self.work_queue.start_job(name);
                jobs.push(write);
            }
            None => self.work_queue.reset_failures(&name),
        }
        Some(jobs)
    }

    fn next_due(&self) -> Option<Timestamp> {
        self.work_queue.next_due().filter(|_| self.may_decide())
    }

    fn depth(&self) -> usize {
        self.work_queue.depth()
    }
}

impl FleetController {
    pub fn new(config: &Config) -> Self {
        Self {
            namespace: config.namespace.0.clone(),
            shard: config.shard.clone().map(|key| key.0),
            config: config.clone(),
            clusters: Cache::default(),
            are_clusters_early: false,
            duplicates: Duplicates::default(),
            secrets: SecretStore::new(config),
            other_secrets: BTreeMap::new(),
            workers_by_secret: Index::default(),
            releases: Cache::default(),
            groups: Cache::default(),
            owners_by_worker: Index::default(),
            warnings: BTreeMap::new(),
            workers: BTreeMap::new(),
            work_queue: WorkQueue::default(),
        }
    }

    fn has_listed_workers(&self) -> bool {
        self.clusters.is_synced() && self.secrets.has_listed(&self.secrets.hub_source)
    }

    /// Whether the watches have caught up, which they do only once the replica has the Lease.
    fn is_leading(&self) -> bool {
        let has_listed_owners = self.shard.is_some() || self.releases.is_synced() && self.groups.is_synced();
        let is_early = self.are_clusters_early || self.secrets.is_early(&self.namespace);
        self.has_listed_workers() && has_listed_owners && !is_early
    }

    fn may_decide(&self) -> bool {
        self.is_leading() || self.has_listed_workers() && self.are_clusters_early
    }

    fn enqueue_all(&mut self) {
        let names = self.clusters.objects().map(|cluster| cluster.name_any());
        names.chain(self.secrets.worker_names().cloned()).for_each(|name| self.work_queue.enqueue(name));
    }

    fn clusters_changed(&mut self, deltas: Vec<Delta<WorkerCluster>>) -> Vec<Job> {
        self.duplicates.apply_deltas(&deltas).into_iter().for_each(|name| self.work_queue.enqueue(name));
        deltas.into_iter().flat_map(|delta| self.cluster_changed(delta)).collect()
    }

    fn cluster_changed(&mut self, Delta { key, old, new }: Delta<WorkerCluster>) -> Vec<Job> {
        let [before, after] = [&old, &new].map(|cluster| cluster.as_ref().map(|cluster| self.secret_key(cluster)));
        self.workers_by_secret.update(&key.name, before.clone(), after);
        self.work_queue.enqueue(key.name.clone());
        let unused = before.filter(|secret| !self.workers_by_secret.contains(secret));
        let unwatch = unused.and_then(|secret| self.unwatch(secret));
        let events = old.zip(new).filter(|_| self.shard.is_none() && !self.are_clusters_early).into_iter().flat_map(
            |(old, new)| {
                status::events_for_change(&old, &new)
                    .into_iter()
                    .map(move |event| Job::Record(new.object_ref(&()), event))
            },
        );
        unwatch.into_iter().chain(events).collect()
    }

    fn secrets_changed(&mut self, source: &SecretSource, result: Result<Seen<Secret>, ApiError>) -> Vec<Job> {
        let state =
            |secrets: &SecretStore| (secrets.list_state(&source.namespace), secrets.is_early(&source.namespace));
        let before = state(&self.secrets);
        let deltas = self.secrets.apply(source, result);
        if state(&self.secrets) != before {
            self.enqueue_all();
        }
        deltas.into_iter().flat_map(|delta| self.secret_changed(delta)).collect()
    }

    fn secret_changed(&mut self, Delta { key, old, new }: Delta<Secret>) -> Option<Job> {
        let names = old.iter().chain(&new).filter_map(|secret| discovery::worker_name(secret));
        names.chain(self.workers_by_secret.get(&key).cloned()).for_each(|name| self.work_queue.enqueue(name));
        if new.is_none() {
            self.warnings.remove(&key);
        }
        self.unwatch(key)
    }

    fn owner_changed<T>(
        &mut self,
        delta: Delta<T>,
        kind: OwnerKind,
        execution: fn(&T) -> &ExecutionStatus,
    ) -> Option<Job> {
        let claims = |owner: &Arc<T>| ActiveClaim::all_of(&delta.key, execution(owner));
        let [before, after] = [&delta.old, &delta.new].map(|owner| owner.as_ref().map(claims).unwrap_or_default());
        let workers = |claims: &[ActiveClaim]| Vec::from_iter(claims.iter().map(|claim| claim.cluster.clone()));
        let job = (before != after).then(|| Job::ReplaceClaims { before: before.clone(), after: after.clone() });
        let (before, after) = (workers(&before), workers(&after));
        self.owners_by_worker.update(&(kind, delta.key), before.clone(), after);
        for idle in before.into_iter().filter(|name| !self.owners_by_worker.contains(name)) {
            self.work_queue.enqueue(idle);
        }
        job
    }

    /// The write that the worker's Secrets call for, and Events for those that are ignored.
    fn register(&mut self, name: &String, cluster: Option<&WorkerCluster>) -> (Option<Job>, Vec<Job>) {
        let owner = cluster.and_then(|cluster| registration::registering_secret(cluster, &self.namespace));
        // Until its namespace has been listed, a Secret that is not in the cache may well exist.
        let unseen = owner.as_ref().filter(|owner| self.secrets.get(owner).is_none());
        let secrets = self.secrets.for_worker(name);
        let mut involved = secrets.iter().map(|secret| secret.key()).chain(owner.clone());
        let may_write = unseen.is_none_or(|owner| self.secrets.list_state(&owner.namespace) == Lookup::Found(()))
            && !involved.any(|secret| self.secrets.is_early(&secret.namespace));
        let registration = Registration {
            hub_namespace: &self.namespace,
            name,
            cluster,
            secrets,
            has_runs_under_way: self.owners_by_worker.contains(name),
        };
        let mut events = Vec::new();
        for (secret, message) in registration.ignored_secrets() {
            if self.warnings.insert(secret.key(), message.clone()).as_ref() != Some(&message) {
                events.push(Job::Record(
                    secret.object_ref(&()),
                    EventContent::new(EventType::Warning, "Ignored", &message),
                ));
            }
        }
        (
            registration.needed_write().filter(|_| may_write).map(|write| Job::Register(name.clone(), Box::new(write))),
            events,
        )
    }

    fn take_over(&mut self, cluster: &WorkerCluster) -> Option<Job> {
        let worker = self.is_leading().then(|| self.workers.entry(cluster.name_any()).or_default())?;
        let identity = || cluster.status.as_ref().and_then(|status| status.identity.clone());
        (!std::mem::replace(&mut worker.is_taken_over, true)).then(|| Job::TakeOver(cluster.name_any(), identity()))
    }

    /// Gives the worker's connection its credentials, whenever they change.
    fn connect(&mut self, name: &str, cluster: Option<&WorkerCluster>) -> Option<Job> {
        let Some(cluster) = cluster else {
            return self.workers.remove(name).map(|_| Job::Disconnect(name.to_owned()));
        };
        let key = self.secret_key(cluster);
        let known = self.lookup(&key, cluster);
        let worker = self.workers.entry(name.to_owned()).or_default();
        let Some(secret) = known else {
            self.other_secrets.insert(key.clone(), Lookup::Loading);
            return Some(Job::WatchSecret(key));
        };
        let source = Some((secret, cluster.spec.clone()));
        if std::mem::replace(&mut worker.settings_source, source) == worker.settings_source {
            return None;
        }
        let (secret, spec) = worker.settings_source.as_ref()?;
        let namespaces = match (&self.shard, spec.namespaces.as_slice()) {
            (Some(_), _) => Vec::new(),
            (None, []) => vec![String::new()],
            (None, namespaces) => namespaces.to_vec(),
        };
        let settings = ConnectionSettings { access: read_access(&key, secret, spec, &self.config)?, namespaces };
        let is_new = worker.settings.replace(settings.clone()).as_ref() != Some(&settings);
        is_new.then(|| Job::Connect(name.to_owned(), settings))
    }

    /// `None` if the Secret needs a watch of its own.
    fn lookup(&self, key: &Key, cluster: &WorkerCluster) -> Option<Lookup<Arc<Secret>>> {
        if let Some(secret) = self.secrets.get(key) {
            return Some(Lookup::Found(secret.clone()));
        }
        // A discovered Secret comes with its namespace's list, which saves a watch for each at start-up.
        let is_discovered = registration::registering_secret(cluster, &self.namespace).as_ref() == Some(key);
        match self.secrets.list_state(&key.namespace) {
            Lookup::Loading if is_discovered => Some(Lookup::Loading),
            Lookup::Unreadable(error) if is_discovered => Some(Lookup::Unreadable(error)),
            _ => self.other_secrets.get(key).cloned(),
        }
    }

    fn write_status(&mut self, cluster: Arc<WorkerCluster>, now: Timestamp) -> Option<Job> {
        let worker = self.workers.get_mut(&cluster.name_any())?;
        let stored = cluster.status.clone().unwrap_or_default();
        let related = status::RelatedState {
            duplicate: self.duplicates.duplicate_of(&cluster),
            has_runs_under_way: self.owners_by_worker.contains(&cluster.name_any()),
        };
        let desired = status::desired(&cluster, &worker.connection, related, now);
        let delay = status::write_delay(&stored, &desired)?;
        // The last contact stands in for a write that an earlier process made.
        let written_at = worker.status_written_at.or(stored.last_contact.map(|time| time.0));
        let due = written_at.map_or(now, |time| backoff::after(time.min(now), delay));
        if due > now {
            self.work_queue.enqueue_at(cluster.name_any(), due);
            return None;
        }
        worker.status_written_at = Some(now);
        Some(Job::WriteStatus(cluster, desired))
    }

    fn secret_key(&self, cluster: &WorkerCluster) -> Key {
        registration::secret_key(&cluster.spec.secret_ref, &self.namespace)
    }

    fn unwatch(&mut self, secret: Key) -> Option<Job> {
        self.other_secrets.remove(&secret).map(|_| Job::UnwatchSecret(secret))
    }
}

/// `None` while the Secret is being read, so that a working connection is left as it is.
fn read_access(
    key: &Key,
    secret: &Lookup<Arc<Secret>>,
    spec: &WorkerClusterSpec,
    config: &Config,
) -> Option<Result<Arc<Access>, Outage>> {
    let (reason, message) = match secret {
        Lookup::Loading => return None,
        Lookup::Missing => (
            OutageReason::SecretNotFound,
            format!("Secret {key} does not exist: create it, or delete this WorkerCluster"),
        ),
        Lookup::Unreadable(error) => {
            (OutageReason::BadCredentials, format!("the hub cannot read Secret {key}: {error}"))
        }
        Lookup::Found(secret) => return Some(Access::read(secret, spec, config).map(Arc::new)),
    };
    Some(Err(Outage::new(reason, message)))
}
