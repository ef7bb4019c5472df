//! What caches need to know about an object.

use std::cmp::Ordering;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::de::DeserializeOwned;

/// An object's namespace and name. Caches, indexes and work queues each hold a copy, so copies share one allocation.
#[derive(Clone, Default, Eq, PartialEq)]
pub struct Key(Arc<SharedKey>);

#[derive(Default, Eq, Ord, PartialEq, PartialOrd)]
struct SharedKey {
    /// The first 32 bytes of `<namespace>\0<name>`, as numbers that sort as the text does. They decide most comparisons
    /// without a read of the strings, which would miss the CPU's cache at each step through an ordered map.
    first_bytes: [u64; 4],
    full: NamespacedName,
}

impl Ord for Key {
    fn cmp(&self, other: &Self) -> Ordering {
        if Arc::ptr_eq(&self.0, &other.0) { Ordering::Equal } else { self.0.cmp(&other.0) }
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.full.fmt(f)
    }
}

#[derive(Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct NamespacedName {
    /// Empty for cluster-scoped kinds.
    pub namespace: String,
    pub name: String,
}

impl Deref for Key {
    type Target = NamespacedName;

    fn deref(&self) -> &NamespacedName {
        &self.0.full
    }
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        let mut bytes = namespace.bytes().chain([0]).chain(name.bytes());
        let first_bytes =
            std::array::from_fn(|_| u64::from_be_bytes(std::array::from_fn(|_| bytes.next().unwrap_or(0))));
        let full = NamespacedName { namespace: namespace.to_owned(), name: name.to_owned() };
        Self(Arc::new(SharedKey { first_bytes, full }))
    }

    pub fn cluster_scoped(name: &str) -> Self {
        Self::new("", name)
    }

    /// The object called `name` in the same namespace.
    pub fn sibling(&self, name: &str) -> Self {
        Self::new(&self.namespace, name)
    }

    /// The object that `reference` names, as seen from `namespace`: `<name>` there, or `<namespace>/<name>`.
    pub fn resolve(namespace: &str, reference: &str) -> Self {
        let (namespace, name) = reference.split_once('/').unwrap_or((namespace, reference));
        Self::new(namespace, name)
    }

    /// The shortest reference that [`Self::resolve`] turns into this key.
    pub fn reference_from(&self, namespace: &str) -> String {
        if self.namespace == namespace { self.name.clone() } else { format!("{}/{}", self.namespace, self.name) }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => f.write_str(&self.name),
            namespace => write!(f, "{namespace}/{}", self.name),
        }
    }
}

/// A `resourceVersion`, which grows with every write to objects of one kind.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Version(pub u128);

impl Version {
    /// Kubernetes gives versions as decimal numbers. An object without one counts as the oldest.
    pub fn parse(text: Option<&str>) -> Self {
        Self(text.and_then(|text| text.parse().ok()).unwrap_or_default())
    }
}

pub trait Object: DeserializeOwned + Send + Sync + 'static {
    fn key(&self) -> Key;
    fn version(&self) -> Version;
    /// Drops whatever nobody reads, before the object is kept.
    fn drop_unused_fields(&mut self) {}
    /// Roughly the memory that the object takes. Only kinds that a worker could flood the hub with implement this.
    fn estimated_bytes(&self) -> usize {
        0
    }
}

impl<K: kube::Resource + DeserializeOwned + Send + Sync + 'static> Object for K {
    fn key(&self) -> Key {
        let meta = self.meta();
        Key::new(meta.namespace.as_deref().unwrap_or_default(), meta.name.as_deref().unwrap_or_default())
    }

    fn version(&self) -> Version {
        Version::parse(self.meta().resource_version.as_deref())
    }

    fn drop_unused_fields(&mut self) {
        let meta = self.meta_mut();
        meta.managed_fields = None;
        meta.owner_references.iter_mut().for_each(Vec::shrink_to_fit);
        if let Some(annotations) = &mut meta.annotations {
            annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
            // Even an emptied map keeps room for eleven entries, and there is a report for each run in history.
            if annotations.remove(crate::api::labels::CREATED_RUN).is_some() && annotations.is_empty() {
                meta.annotations = None;
            }
        }
    }
}

/// The text at a JSON pointer. Empty if there is none.
pub fn text_at<'a>(object: &'a serde_json::Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(serde_json::Value::as_str).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_sort_by_namespace_and_then_by_name_however_long_those_are() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = || "a".repeat(random.usize(..36)) + ["", "-", "b", "é"][random.usize(..4)];
        for _ in 0..20_000 {
            let (first, second) = ((text(), text()), (text(), text()));
            for second in [(first.0.clone(), second.1.clone()), second] {
                let keys = [&first, &second].map(|(namespace, name)| Key::new(namespace, name));
                assert_eq!((keys[0].cmp(&keys[1]), keys[0] == keys[1]), (first.cmp(&second), first == second));
            }
        }
        assert_eq!(Key::default(), Key::new("", ""));
    }
}
