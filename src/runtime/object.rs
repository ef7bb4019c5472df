//! What caches need to know about an object.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::de::DeserializeOwned;

/// An object's namespace and name. Caches, indexes and work queues each hold a copy, so copies share one allocation.
#[derive(Clone, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Key(Arc<NamespacedName>);

#[derive(Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct NamespacedName {
    /// Empty for cluster-scoped kinds.
    pub namespace: String,
    pub name: String,
}

impl Deref for Key {
    type Target = NamespacedName;

    fn deref(&self) -> &NamespacedName {
        &self.0
    }
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(Arc::new(NamespacedName { namespace: namespace.to_owned(), name: name.to_owned() }))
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
