//! A watch's objects, together with the hub's own writes that the watch has yet to deliver.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::object::{Key, Object, Version};
use super::watch::Change;

/// One object before and after a change. `None` means that it is not there.
#[derive(Debug)]
pub struct Delta<T> {
    pub key: Key,
    pub old: Option<Arc<T>>,
    pub new: Option<Arc<T>>,
}

impl<T> Delta<T> {
    /// The old object and then the new one, of those that exist.
    pub fn old_and_new(&self) -> impl Iterator<Item = &T> {
        self.old.as_deref().into_iter().chain(self.new.as_deref())
    }

    /// Whether the object was created or deleted, or its `aspect` changed.
    pub fn differs_in<A: PartialEq>(&self, aspect: impl Fn(&T) -> A) -> bool {
        self.old.as_deref().map(&aspect) != self.new.as_deref().map(&aspect)
    }
}

#[derive(Debug)]
pub struct Cache<T> {
    objects: BTreeMap<Key, Arc<T>>,
    /// The watch has delivered every change up to this version. An object with a later version came from the reply to a
    /// request. `None` until the first complete list.
    watched_version: Option<Version>,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), watched_version: None }
    }
}

impl<T: Object> Cache<T> {
    /// Whether the first list has arrived. Until then, an object that is not in the cache may well exist.
    pub fn is_synced(&self) -> bool {
        self.watched_version.is_some()
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<T>> {
        self.objects.get(key)
    }

    pub fn objects(&self) -> impl ExactSizeIterator<Item = &Arc<T>> {
        self.objects.values()
    }

    /// The list that would fill another cache like this one.
    pub fn into_list(self) -> Change<T> {
        Change::Listed(self.objects.into_values().collect(), self.watched_version.unwrap_or_default())
    }

    /// The objects in `prefix.namespace` whose names begin with `prefix.name`.
    pub fn with_name_prefix(&self, prefix: Key) -> impl Iterator<Item = &Arc<T>> {
        let from = self.objects.range(prefix.clone()..);
        from.take_while(move |(key, _)| key.namespace == prefix.namespace && key.name.starts_with(&prefix.name))
            .map(|(_, object)| object)
    }

    pub fn apply(&mut self, change: Change<T>) -> Vec<Delta<T>> {
        let (key, version, object) = match change {
            Change::Listed(objects, version) => return self.replace(objects, version),
            Change::Applied(object) => (object.key(), object.version(), Some(object)),
            Change::Deleted(key, version) => (key, version, None),
        };
        self.watched_version = Some(version);
        let is_stale = self.get(&key).is_some_and(|known| known.version() > version);
        if is_stale { Vec::new() } else { self.put(key, object).into_iter().collect() }
    }

    /// Stores an object from the reply to a request, unless the watch has passed its version: the watch may since have
    /// reported its deletion.
    pub fn apply_reply(&mut self, object: Arc<T>) -> Option<Delta<T>> {
        let key = object.key();
        let known = self.get(&key).map(|known| known.version());
        let is_newer = Some(object.version()) > self.watched_version.max(known);
        is_newer.then(|| self.put(key, Some(object)))?
    }

    /// A deletion for each object.
    pub fn into_deltas(self) -> Vec<Delta<T>> {
        self.objects.into_iter().map(|(key, object)| Delta { key, old: Some(object), new: None }).collect()
    }

    fn replace(&mut self, objects: Vec<Arc<T>>, version: Version) -> Vec<Delta<T>> {
        // A list that is older than the watched version means that etcd was restored or the cluster replaced. Then the
        // list wins over everything in the cache.
        let history_continues = self.watched_version <= Some(version);
        self.watched_version = Some(version);
        if self.objects.is_empty() {
            // Built at once, the map is packed; filled in order, it would be half empty.
            self.objects = objects.into_iter().map(|object| (object.key(), object)).collect();
            let added =
                |(key, object): (&Key, &Arc<T>)| Delta { key: key.clone(), old: None, new: Some(object.clone()) };
            return self.objects.iter().map(added).collect();
        }
        let mut listed: BTreeMap<_, _> = self.objects.keys().map(|key| (key.clone(), None)).collect();
        listed.extend(objects.into_iter().map(|object| (object.key(), Some(object))));
        if history_continues {
            // An unchanged object keeps its allocation, which other caches share.
            let is_newer = |known: &T, new: &Option<Arc<T>>| {
                known.version() <= version && new.as_ref().is_none_or(|new| new.version() != known.version())
            };
            listed.retain(|key, new| self.get(key).is_none_or(|known| is_newer(known, new)));
        }
        listed.into_iter().filter_map(|(key, object)| self.put(key, object)).collect()
    }

    fn put(&mut self, key: Key, new: Option<Arc<T>>) -> Option<Delta<T>> {
        let old = match &new {
            Some(object) => self.objects.insert(key.clone(), object.clone()),
            None => self.objects.remove(&key),
        };
        let version = |object: &Option<Arc<T>>| object.as_ref().map(|object| object.version());
        (version(&old) != version(&new)).then_some(Delta { key, old, new })
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;

    fn object(name: &str, version: u128) -> Arc<ConfigMap> {
        let metadata = serde_json::json!({"name": name, "resourceVersion": version.to_string()});
        Arc::new(serde_json::from_value(serde_json::json!({"metadata": metadata})).unwrap())
    }

    fn listed(objects: &[(&str, u128)], version: u128) -> Change<ConfigMap> {
        Change::Listed(objects.iter().map(|(name, version)| object(name, *version)).collect(), Version(version))
    }

    fn version_of(cache: &Cache<ConfigMap>, name: &str) -> Option<u128> {
        cache.get(&Key::cluster_scoped(name)).map(|object| object.version().0)
    }

    #[test]
    fn a_lagging_watch_does_not_undo_our_write() {
        let mut cache = Cache::default();
        cache.apply(listed(&[("a", 1)], 1));
        assert!(cache.apply_reply(object("a", 5)).is_some());
        assert!(cache.apply(Change::Applied(object("a", 3))).is_empty());
        assert!(cache.apply(Change::Applied(object("a", 5))).is_empty());
        assert_eq!(version_of(&cache, "a"), Some(5));
        assert_eq!(cache.apply(Change::Applied(object("a", 6))).len(), 1);
    }

    #[test]
    fn a_late_reply_does_not_bring_back_a_deleted_object() {
        let mut cache = Cache::default();
        cache.apply(listed(&[("a", 1)], 1));
        cache.apply(Change::Deleted(Key::cluster_scoped("a"), Version(7)));
        assert!(cache.apply_reply(object("a", 5)).is_none());
        assert_eq!(version_of(&cache, "a"), None);
    }

    #[test]
    fn a_new_list_drops_what_is_gone_and_keeps_later_writes() {
        let mut cache = Cache::default();
        cache.apply(listed(&[("gone", 1), ("same", 2)], 2));
        cache.apply_reply(object("written", 9));
        let same = cache.get(&Key::cluster_scoped("same")).unwrap().clone();
        let deltas = cache.apply(listed(&[("same", 2), ("new", 4)], 5));
        assert!(Arc::ptr_eq(cache.get(&Key::cluster_scoped("same")).unwrap(), &same));
        let changed: Vec<_> = deltas.iter().map(|delta| (delta.key.name.as_str(), delta.new.is_some())).collect();
        assert_eq!(changed, [("gone", false), ("new", true)]);
        assert_eq!(version_of(&cache, "written"), Some(9));
    }

    #[test]
    fn a_list_from_a_restored_etcd_replaces_everything() {
        let mut cache = Cache::default();
        cache.apply(listed(&[("a", 90), ("b", 91)], 100));
        cache.apply(listed(&[("a", 10)], 20));
        assert_eq!((version_of(&cache, "a"), version_of(&cache, "b")), (Some(10), None));
    }
}
