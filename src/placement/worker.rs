//! A compact copy of what placement reads from a `WorkerCluster`.
//!
//! A decision reads every worker. In a large fleet, most of its time goes to fetching memory, so what the plugins need
//! is copied out of the object and kept close together.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::json;

use super::resources::ComputeResources;
use crate::api::names::fingerprint;
use crate::api::{Taint, WorkerCluster};

/// How long after a run's start the worker's reported resources are sure to include its pods. That allows for the pods
/// to be created, and for the next report.
const RESOURCE_REPORT_LAG: SignedDuration = SignedDuration::from_secs(150);

#[derive(Debug)]
pub struct Worker {
    pub object: Arc<WorkerCluster>,
    pub name: String,
    pub labels: PackedLabels,
    pub taints: Box<[Taint]>,
    pub run_limit: Option<usize>,
    pub resources: Option<ReportedResources>,
    pub is_ready: bool,
    pub is_paused: bool,
    pub is_being_removed: bool,
    pub is_younger_duplicate: bool,
    allows_all_namespaces: bool,
    pub name_hash: u64,
    /// A hash of the worker's name, labels, taints and namespaces.
    pub attributes_hash: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct ReportedResources {
    pub allocatable: ComputeResources,
    pub free: ComputeResources,
}

impl Worker {
    pub fn new(object: Arc<WorkerCluster>, is_ready: bool) -> Self {
        let (name, resources) =
            (object.name_any(), object.status.as_ref().and_then(|status| status.resources.as_ref()));
        let attributes = json!([object.labels(), object.spec.taints, object.spec.namespaces]).to_string();
        Self {
            labels: PackedLabels::new(object.labels()),
            taints: object.spec.taints.as_slice().into(),
            run_limit: object.run_limit(),
            resources: resources.map(|resources| ReportedResources {
                allocatable: ComputeResources::of(&resources.allocatable),
                free: ComputeResources::of(&resources.free),
            }),
            is_ready,
            is_paused: object.spec.paused,
            is_being_removed: object.metadata.deletion_timestamp.is_some(),
            is_younger_duplicate: object.is_younger_duplicate(),
            allows_all_namespaces: object.spec.namespaces.is_empty(),
            name_hash: fingerprint(&[&name]),
            attributes_hash: fingerprint(&[&name, &attributes]),
            name,
            object,
        }
    }

    pub fn allows(&self, namespace: &str) -> bool {
        self.allows_all_namespaces || self.object.allows(namespace)
    }

    /// Whether the reported resources are sure to include a run that started at `start`.
    pub fn resources_include_run(&self, start: Option<Timestamp>) -> bool {
        let contact = || self.object.status.as_ref()?.last_contact.as_ref();
        start
            .is_some_and(|start| contact().is_some_and(|contact| contact.0.duration_since(start) > RESOURCE_REPORT_LAG))
    }
}

/// Keys and values in one allocation, each after its length. The API server limits a key to 317 bytes, so a length fits
/// in two bytes.
#[derive(Debug)]
pub struct PackedLabels(Box<[u8]>);

impl PackedLabels {
    fn new(labels: &BTreeMap<String, String>) -> Self {
        let length = |text: &String| u16::try_from(text.len()).ok().map(u16::to_le_bytes);
        let entry =
            |(key, value)| Some([&length(key)?[..], key.as_bytes(), &length(value)?, value.as_bytes()].concat());
        Self(labels.iter().filter_map(entry).flatten().collect())
    }

    pub fn get(&self, key: &str) -> Option<&[u8]> {
        let mut rest = &*self.0;
        let mut next = || {
            let (length, tail) = rest.split_first_chunk()?;
            let (text, tail) = tail.split_at_checked(u16::from_le_bytes(*length).into())?;
            rest = tail;
            Some(text)
        };
        std::iter::from_fn(|| next().zip(next())).find(|(name, _)| *name == key.as_bytes()).map(|(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_is_found_by_its_whole_key_and_never_by_a_value() {
        let long = "k".repeat(317);
        let pairs = [("a", "zone"), ("empty", ""), (&long, "x"), ("zone", "eu"), ("zones", "3")];
        let labels =
            PackedLabels::new(&pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect());
        for (key, value) in pairs {
            assert_eq!(labels.get(key), Some(value.as_bytes()));
        }
        assert_eq!(["", "eu", "zon", "3"].map(|key| labels.get(key)), [None; 4]);
    }
}
