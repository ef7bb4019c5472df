//! The agents' records: a cache, so that a stranger costs the management cluster nothing, and live reads and writes.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::call_limit::CallLimit;
use crate::api::labels;
use crate::runtime::client::{ApiError, Client, Collection, Selector};
use crate::runtime::object_watch::Watcher;
use crate::runtime::watch::Change;
use crate::tunnel::record::AgentRecord;

/// How long the cache may lack a tunnel that has just been recorded, before a live read settles it.
const CACHE_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Records {
    secrets: Collection,
    namespace: String,
    by_worker: Arc<Mutex<BTreeMap<String, KnownAgent>>>,
    listed: CancellationToken,
}

struct KnownAgent {
    record: watch::Sender<AgentRecord>,
    calls: CallLimit,
}

impl Records {
    pub fn new(client: &Client, namespace: &str) -> Self {
        let (by_worker, listed) = Default::default();
        Self { secrets: client.objects::<Secret>(namespace), namespace: namespace.to_owned(), by_worker, listed }
    }

    pub async fn keep_current(&self, watcher: &Watcher) -> Infallible {
        let watch = watcher.watch::<Secret>(&self.namespace, Selector::labels(labels::CLUSTER));
        watch.run(|result| async { result.into_iter().for_each(|change| self.apply(change)) }).await;
        std::future::pending().await
    }

    pub async fn until_listed(&self) {
        self.listed.cancelled().await;
    }

    pub fn cached(&self, worker: &str) -> Option<AgentRecord> {
        Some(self.by_worker.lock().get(worker)?.record.borrow().clone())
    }

    pub fn allows_another_call(&self, worker: &str) -> bool {
        self.by_worker.lock().get_mut(worker).is_some_and(|known| known.calls.allows_another(Instant::now()))
    }

    pub async fn read(&self, worker: &str) -> Result<Option<(AgentRecord, Arc<Secret>)>, ApiError> {
        Ok(self.secrets.get(worker).await?.and_then(|secret| Some((AgentRecord::in_force(&secret)?, secret))))
    }

    /// Fails if the Secret has changed since it was `seen`, which is what lets an invitation work only once.
    pub async fn write(&self, seen: &Secret, record: &AgentRecord) -> Result<(), ApiError> {
        self.secrets.replace(&record.stored_in(seen.clone())?).await.map(drop)
    }

    /// Returns once the worker is removed, is invited again, or has a newer tunnel.
    pub async fn until_revoked(&self, worker: &str, tunnel_id: &str) {
        let has_it = |record: &AgentRecord| record.tunnel().is_some_and(|tunnel| tunnel.id == tunnel_id);
        loop {
            let Some(mut changes) = self.by_worker.lock().get(worker).map(|known| known.record.subscribe()) else {
                return;
            };
            if tokio::time::timeout(CACHE_DELAY, changes.wait_for(has_it).map(drop)).await.is_ok() {
                return changes.wait_for(|record| !has_it(record)).map(drop).await;
            }
            if self.read(worker).await.is_ok_and(|stored| stored.is_none_or(|(record, _)| !has_it(&record))) {
                return;
            }
        }
    }

    fn apply(&self, change: Change<Secret>) {
        match change {
            Change::Listed(secrets, _) => {
                let names = BTreeSet::from_iter(secrets.iter().map(|secret| secret.name_any()));
                self.by_worker.lock().retain(|name, _| names.contains(name));
                secrets.iter().for_each(|secret| self.put(secret));
                self.listed.cancel();
            }
            Change::Applied(secret) => self.put(&secret),
            Change::Deleted(key, _) => drop(self.by_worker.lock().remove(&key.name)),
        }
    }

    fn put(&self, secret: &Secret) {
        let (mut by_worker, name) = (self.by_worker.lock(), secret.name_any());
        match (AgentRecord::in_force(secret), by_worker.get(&name)) {
            (Some(record), Some(known)) => drop(known.record.send_replace(record)),
            (Some(record), None) => {
                by_worker.insert(name, KnownAgent { record: watch::Sender::new(record), calls: CallLimit::default() });
            }
            (None, _) => drop(by_worker.remove(&name)),
        }
    }
}
