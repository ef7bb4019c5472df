//! The Secrets that register workers, from every watch that finds them.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;

use super::discovery::{self, SecretKind, SecretSource};
use crate::runtime::cache::{Cache, Delta};
use crate::runtime::client::ApiError;
use crate::runtime::config::Config;
use crate::runtime::index::Index;
use crate::runtime::object::{Key, Object};
use crate::runtime::object_watch::Lookup;
use crate::runtime::standby::Seen;

pub struct SecretStore {
    /// The source of the labelled Secrets in the hub's namespace.
    pub hub_source: SecretSource,
    caches: BTreeMap<SecretSource, SourceCache>,
    by_worker: Index<String, (Key, SecretKind)>,
}

#[derive(Default)]
struct SourceCache {
    cache: Cache<Secret>,
    /// Why the first list failed. Once one has succeeded, failures change nothing.
    failure: Option<ApiError>,
    /// Whether the cache is from a standby's watch that has yet to catch up.
    is_early: bool,
}

impl SecretStore {
    pub fn new(config: &Config) -> Self {
        let hub_source = SecretSource { namespace: config.namespace.0.clone(), kind: SecretKind::Labelled };
        let sources = discovery::sources(config).into_iter().chain([hub_source.clone()]);
        Self {
            hub_source,
            caches: sources.map(|source| (source, SourceCache::default())).collect(),
            by_worker: Index::default(),
        }
    }

    pub fn apply(&mut self, source: &SecretSource, result: Result<Seen<Secret>, ApiError>) -> Vec<Delta<Secret>> {
        let Some(source_cache) = self.caches.get_mut(source) else { return Vec::new() };
        let deltas = match result {
            Ok(seen) => {
                source_cache.is_early = !seen.is_current();
                source_cache.cache.apply(seen.into_change())
            }
            Err(error) => {
                source_cache.failure.get_or_insert(error);
                Vec::new()
            }
        };
        for delta in &deltas {
            let entry = |secret: &Secret| Some((discovery::worker_name(secret)?, (secret.key(), source.kind)));
            self.by_worker.apply_delta(delta, entry);
        }
        deltas
    }

    pub fn has_listed(&self, source: &SecretSource) -> bool {
        self.caches.get(source).is_some_and(|source_cache| source_cache.cache.is_synced())
    }

    /// Whether the namespace's Secrets are known only as a standby saw them. That will do to connect, but not to write.
    pub fn is_early(&self, namespace: &str) -> bool {
        self.caches(namespace).any(|source_cache| source_cache.is_early)
    }

    /// Each name that a Secret asks for.
    pub fn worker_names(&self) -> impl Iterator<Item = &String> {
        self.by_worker.keys_from(String::new())
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<Secret>> {
        self.caches(&key.namespace)
            .filter_map(|source_cache| source_cache.cache.get(key))
            .max_by_key(|secret| secret.version())
    }

    /// The Secrets that ask for the worker's name.
    pub fn for_worker(&self, name: &String) -> Vec<&Arc<Secret>> {
        let mut secrets: Vec<_> = self.by_worker.get(name).filter_map(|(key, _)| self.get(key)).collect();
        secrets.dedup_by_key(|secret| secret.key());
        secrets
    }

    /// Whether the namespace's Secrets are listed. After `Found`, a Secret that is not in the store does not exist.
    /// `Missing` means that the namespace is not watched.
    pub fn list_state(&self, namespace: &str) -> Lookup<()> {
        match self.caches(namespace).find(|source_cache| !source_cache.cache.is_synced()) {
            Some(source_cache) => source_cache.failure.clone().map_or(Lookup::Loading, Lookup::Unreadable),
            None => self.caches(namespace).next().map_or(Lookup::Missing, |_| Lookup::Found(())),
        }
    }

    fn caches(&self, namespace: &str) -> impl Iterator<Item = &SourceCache> + use<'_> {
        let source = |kind| SecretSource { namespace: namespace.to_owned(), kind };
        self.caches
            .range(source(SecretKind::Labelled)..=source(SecretKind::ClusterApi))
            .map(|(_, source_cache)| source_cache)
    }
}
