//! What the chart renders for tunnels, for network policies and for OpenShift. `install` tests installing it.

mod network_policies;
mod openshift;
mod tunnels;

use serde_json::{Value, json};

use crate::support::console::chart_values;
use crate::support::deploy::find;

/// Values for a hub with tunnels, the shard `eu` and the console, changed by `more`.
fn values_with(more: Value) -> Value {
    let mut values = chart_values();
    (values["shards"], values["tunnels"]) = (json!(["eu"]), json!({"enabled": true, "url": "https://agents.test"}));
    json_patch::merge(&mut values, &more);
    values
}

const DEPLOYMENTS: [&str; 3] = ["yardmaster", "yardmaster-eu", "yardmaster-console"];

fn pod_template<'a>(objects: &'a [Value], deployment: &str) -> &'a Value {
    &find(objects, "Deployment", deployment)["spec"]["template"]
}

/// Whether the metadata of `object` has all of `labels`.
fn has_labels(object: &Value, labels: &Value) -> bool {
    labels.as_object().unwrap().iter().all(|(key, value)| object["metadata"]["labels"][key] == *value)
}

/// The number of the port that the pod's container calls `name`.
fn port_number<'a>(template: &'a Value, name: &str) -> &'a Value {
    let ports = template["spec"]["containers"][0]["ports"].as_array().unwrap();
    &ports.iter().find(|port| port["name"] == name).unwrap_or_else(|| panic!("no port is called {name}"))["containerPort"]
}
