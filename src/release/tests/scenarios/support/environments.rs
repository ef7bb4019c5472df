//! A calendar with staging and production, and the steps that the tests of environments share.

use serde_json::{Value, json};

use super::hub::TestHub;

/// `build`, then `preview` in staging on `eu`, then `migrate` and `deploy` in production on `us`, which has these
/// further fields.
pub fn calendar(production: Value) -> Value {
    let mut environment = json!({"name": "production", "cluster": "us"});
    json_patch::merge(&mut environment, &production);
    let undo = json!({"name": "undo"});
    json!({
        "environments": [{"name": "staging", "cluster": "eu"}, environment],
        "pipelines": [
            {"name": "build"},
            {"name": "preview", "environment": "staging", "rollbackRef": undo},
            {"name": "migrate", "environment": "production", "when": "has(params.migrate)", "rollbackRef": undo},
            {"name": "deploy", "environment": "production", "rollbackRef": undo},
        ],
    })
}

pub fn gated() -> Value {
    calendar(json!({"approval": "Required"}))
}

/// Takes each of the releases through staging.
pub fn stage(hub: &mut TestHub, releases: &str) {
    for name in releases.split(' ') {
        hub.merge(name, &[]);
        hub.complete(name, "build preview");
    }
}

pub fn amend_version(hub: &mut TestHub, release: &str) {
    hub.act(release, "Amend", json!({"params": [{"name": "version", "value": "amended"}]})).unwrap();
}

/// The clock starts on a Thursday at midnight.
pub fn go_to_hour(hub: &mut TestHub, hour: i64) {
    hub.second = hour * 3600;
    hub.settle();
}

/// The regions `eu` and `us` follow `build` side by side. Only `us` needs approval.
pub fn two_regions() -> Value {
    let undo = json!({"name": "undo"});
    json!({
        "environments": [{"name": "eu", "cluster": "eu"}, {"name": "us", "cluster": "us", "approval": "Required"}],
        "pipelines": [
            {"name": "build"},
            {"name": "eu1", "environment": "eu", "rollbackRef": undo},
            {"name": "eu2", "environment": "eu"},
            {"name": "us1", "environment": "us", "needs": ["build"], "rollbackRef": undo},
            {"name": "announce", "needs": ["eu2"]},
        ],
    })
}
