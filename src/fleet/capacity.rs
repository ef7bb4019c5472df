//! Adding up nodes and pods as the scheduler does.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::api::{Amounts, Resources};
use crate::runtime::client::ApiError;

/// Several times what the largest clusters have. With the longest names, this many take about 40 MiB.
const MAX_NODES: usize = 100_000;
const MAX_NAME: usize = 253;

#[derive(Default)]
pub struct CapacityCounter {
    allocatable: Quantities,
    /// By node, since one that is overcommitted takes nothing from the others.
    free: BTreeMap<String, Quantities>,
}

impl CapacityCounter {
    pub fn add_node(&mut self, Node { metadata, spec, status }: Node) -> Result<(), ApiError> {
        if self.free.len() >= MAX_NODES || metadata.name.len() > MAX_NAME {
            return Err(ApiError::ListTooLarge);
        }
        let is_ready =
            status.conditions.iter().any(|condition| condition.r#type == "Ready" && condition.status == "True");
        if is_ready && !spec.unschedulable {
            let quantities = Quantities::from(&status.allocatable);
            self.allocatable = self.allocatable.plus(quantities);
            self.free.insert(metadata.name, quantities);
        }
        Ok(())
    }

    /// Call this after every node is added. A pod that has no node yet takes nothing.
    pub fn add_pod(&mut self, pod: &Pod) {
        if let Some(free) = self.free.get_mut(&pod.spec.node_name) {
            *free = free.zip(pod.requests(), u64::saturating_sub);
        }
    }

    pub fn total(&self) -> Resources {
        let free = self.free.values().copied().fold(Quantities::default(), Quantities::plus);
        let [allocatable, free] =
            [self.allocatable, free].map(|quantities| Amounts::new(quantities.millicores, quantities.bytes));
        Resources { allocatable, free }
    }
}

#[derive(Clone, Copy, Default)]
struct Quantities {
    millicores: u64,
    bytes: u64,
}

impl From<&Amounts> for Quantities {
    fn from(amounts: &Amounts) -> Self {
        Self { millicores: amounts.millicores(), bytes: amounts.bytes() }
    }
}

impl Quantities {
    fn zip(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self { millicores: combine(self.millicores, other.millicores), bytes: combine(self.bytes, other.bytes) }
    }

    fn plus(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

impl Pod {
    fn requests(&self) -> Quantities {
        // While a container is being resized, it holds the larger of the old and the new.
        let statuses = self.status.container_statuses.iter().chain(&self.status.init_container_statuses);
        let in_status: BTreeMap<_, _> =
            statuses.map(|status| (&status.name, Quantities::from(&status.resources.requests))).collect();
        let of = |container: &Container| {
            Quantities::from(&container.resources.requests)
                .zip(in_status.get(&container.name).copied().unwrap_or_default(), u64::max)
        };
        // Init containers run one at a time, each beside the sidecars that started before it.
        let (mut sidecars, mut peak) = (Quantities::default(), Quantities::default());
        for container in &self.spec.init_containers {
            let now = sidecars.plus(of(container));
            peak = peak.zip(now, u64::max);
            if container.restart_policy == "Always" {
                sidecars = now;
            }
        }
        let containers = self.spec.containers.iter().map(of).fold(sidecars, Quantities::plus).zip(peak, u64::max);
        let whole_pod = Quantities::from(&self.spec.resources.requests);
        whole_pod
            .zip(containers, |pod, containers| if pod > 0 { pod } else { containers })
            .plus((&self.spec.overhead).into())
    }
}

/// Declares the few fields that are read, so that the rest of an object is never built.
macro_rules! partial_structs {
    ($($visibility:vis $name:ident { $($field:ident: $kind:ty),* })*) => {$(
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $visibility struct $name { $($field: $kind),* }
    )*};
}

partial_structs! {
    pub Node { metadata: Named, spec: NodeSpec, status: NodeStatus }
    Named { name: String }
    NodeSpec { unschedulable: bool }
    NodeStatus { allocatable: Amounts, conditions: Vec<Condition> }
    Condition { r#type: String, status: String }
    pub Pod { spec: PodSpec, status: PodStatus }
    PodSpec {
        node_name: String, containers: Vec<Container>, init_containers: Vec<Container>,
        resources: Needs, overhead: Amounts
    }
    PodStatus { container_statuses: Vec<Container>, init_container_statuses: Vec<Container> }
    Container { name: String, restart_policy: String, resources: Needs }
    Needs { requests: Amounts }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_pod_takes_what_the_scheduler_reserves() {
        let cpu = |cpu: &str| json!({"name": cpu, "resources": {"requests": {"cpu": cpu}}});
        let sidecar = json!({"restartPolicy": "Always", "resources": {"requests": {"cpu": "1"}}});
        let resized = json!({"containerStatuses": [{"name": "1", "resources": {"requests": {"cpu": "3"}}}]});
        let cases: [(Value, u64); _] = [
            (json!({"spec": {"containers": [cpu("1"), cpu("250m"), {}]}}), 1250),
            (json!({"spec": {"containers": [cpu("1")], "initContainers": [cpu("3"), cpu("2")]}}), 3000),
            (json!({"spec": {"containers": [cpu("1")], "initContainers": [sidecar, cpu("3")]}}), 4000),
            (json!({"spec": {"containers": [cpu("1")], "initContainers": [cpu("3"), sidecar]}}), 3000),
            (json!({"spec": {"containers": [cpu("4")], "initContainers": [sidecar], "overhead": {"cpu": "5m"}}}), 5005),
            (json!({"spec": {"containers": [cpu("1")], "resources": {"requests": {"cpu": "2"}}}}), 2000),
            (json!({"spec": {"containers": [cpu("1")]}, "status": resized}), 3000),
        ];
        for (pod, expected) in cases {
            assert_eq!(Pod::deserialize(&pod).unwrap().requests().millicores, expected, "{pod}");
        }
    }
}
