//! Changing what placement depends on: the policies, the workers, and evictions.

use serde_json::{Value, json};

use crate::release::tests::simulation::api_server::objects::Kind;
use crate::release::tests::simulation::api_server::store::whole_seconds;
use crate::release::tests::simulation::generate::{self, policy_spec, worker_labels, worker_limit};
use crate::release::tests::simulation::generate_checks::vary_policy;
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::{POLICIES, WORKERS, Worker};
use crate::release::tests::simulation::selection::{pick_busy_worker, pick_release};
use crate::release::tests::simulation::state::Simulation;

pub fn register_worker(simulation: &mut Simulation, worker: Worker) {
    let metadata = json!({"name": worker, "labels": generate::worker_labels(&mut simulation.random, worker)});
    let limit = (simulation.features.placement > 0).then(|| generate::worker_limit(&mut simulation.random));
    let spec = json!({"secretRef": {"name": worker}, "maxConcurrentRuns": limit});
    simulation.create(Kind::Cluster, json!({"metadata": metadata, "spec": spec}));
}

/// Creates the policies that are missing, and removes every worker's pause and taints.
pub fn create_policies_and_open_workers(simulation: &mut Simulation) {
    for name in POLICIES {
        let spec = new_policy(simulation);
        simulation.create(Kind::Policy, json!({"metadata": {"name": name}, "spec": spec}));
    }
    for worker in WORKERS {
        simulation.edit(Kind::Cluster, worker, |cluster| {
            json_patch::merge(cluster, &json!({"spec": {"paused": null, "taints": null}}));
        });
    }
}

pub fn edit_limit(simulation: &mut Simulation) {
    let (worker, limit) = (pick_busy_worker(simulation), worker_limit(&mut simulation.random));
    simulation.edit(Kind::Cluster, worker, |cluster| cluster["spec"]["maxConcurrentRuns"] = limit);
}

pub fn toggle_taint(simulation: &mut Simulation) {
    let (worker, effect) =
        (pick_busy_worker(simulation), simulation.random.pick(&["NoSchedule", "NoExecute", "NoExecute"]));
    simulation.edit(Kind::Cluster, worker, |cluster| {
        let taint = cluster.list("spec.taints").is_empty().then(|| json!({"key": "drain", "effect": effect}));
        cluster["spec"]["taints"] = taint.into_iter().collect();
    });
}

pub fn relabel(simulation: &mut Simulation) {
    let worker = pick_busy_worker(simulation);
    let labels = worker_labels(&mut simulation.random, worker);
    simulation.edit(Kind::Cluster, worker, |cluster| cluster["metadata"]["labels"] = labels);
}

pub fn edit_policy(simulation: &mut Simulation) {
    let (name, spec) = (simulation.random.pick(&POLICIES), new_policy(simulation));
    if simulation.random.chance(15) {
        simulation.delete(Kind::Policy, name);
    } else {
        simulation.edit(Kind::Policy, name, |policy| policy["spec"] = spec);
    }
}

pub fn evict(simulation: &mut Simulation) {
    let Some(release) = pick_release(simulation) else { return };
    let until = whole_seconds(simulation.now + simulation.random.seconds(2..=400));
    let eviction = json!({"cluster": pick_busy_worker(simulation), "validUntil": until}).to_string();
    simulation.edit(Kind::Release, release.name(), |release| {
        release["metadata"]["annotations"]["yardmaster.dev/evict"] = json!(eviction);
    });
}

fn new_policy(simulation: &mut Simulation) -> Value {
    let spec = policy_spec(&mut simulation.random);
    vary_policy(&mut simulation.random, &simulation.features, spec)
}
