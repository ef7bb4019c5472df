//! Tokens, kubeconfigs and exec plugins for workers, and checking that none of them leaks.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use super::rbac::grant_all_verbs;
use super::{Hub, Objects, TestEnv, items, text, token_for};

/// The token of a new ServiceAccount on `eu`, with no permissions.
pub async fn new_token(env: &TestEnv, account: &str) -> String {
    env.eu.objects("v1", "ServiceAccount").apply(account, json!({})).await;
    token_for(&env.eu.cluster, &env.namespace, account).await
}

/// The token of a new ServiceAccount on `eu` that may use only Tekton, in one namespace or in all.
pub async fn tekton_only_token(env: &TestEnv, account: &str, namespace: &str) -> String {
    let subject = json!({"kind": "ServiceAccount", "namespace": env.namespace, "name": account});
    grant_all_verbs(&env.eu.cluster, namespace, subject, "tekton.dev", &["pipelineruns", "taskruns"]).await;
    new_token(env, account).await
}

/// The kubeconfig with the fields of `cluster` merged into its cluster, and with `user` in place of its own unless that
/// is null.
pub fn edited_kubeconfig(kubeconfig: &str, cluster: Value, user: Value) -> String {
    let mut config: Value = serde_saphyr::from_str(kubeconfig).unwrap();
    json_patch::merge(&mut config["clusters"][0]["cluster"], &cluster);
    if !user.is_null() {
        config["users"][0]["user"] = user;
    }
    config.to_string()
}

pub fn cluster_field(kubeconfig: &str, field: &str) -> String {
    text(&serde_saphyr::from_str::<Value>(kubeconfig).unwrap()["clusters"][0]["cluster"][field]).to_owned()
}

pub fn server_of(kubeconfig: &str) -> String {
    cluster_field(kubeconfig, "server")
}

/// An entry for a list of `servers` in the hub's config.
pub fn server_entry(kubeconfig: &str) -> Value {
    json!({"url": server_of(kubeconfig), "ca": "any"})
}

/// Adds a script to the hub's `execPlugins` for `eu` and `us`, and returns a kubeconfig's `user` that calls it.
pub fn add_exec_plugin(env: &mut TestEnv, name: &str, script: &str) -> Value {
    let path = env.folder.path().join(name);
    std::fs::write(&path, format!("#!/bin/sh\ncd \"$(dirname \"$0\")\"\n{script}\n")).unwrap();
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
    let entry = json!({
        "command": path,
        "args": ["aws"],
        "flags": {"--cluster-name": null},
        "env": {"PROFILE": null},
        "servers": [server_entry(&env.eu.kubeconfig()), server_entry(&env.us.kubeconfig())],
    });
    let plugins = &mut env.config["workers"]["execPlugins"];
    *plugins = items(plugins).iter().cloned().chain([entry]).collect();
    json!({"exec": {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": name,
        "args": ["--cluster-name=eu", "aws"],
        "env": [{"name": "PROFILE", "value": "prod"}],
    }})
}

/// Writes the ExecCredential that a plugin's script prints with `cat reply`.
pub fn set_plugin_reply(env: &TestEnv, status: Value) {
    let (draft, path) = (env.folder.path().join("draft"), env.folder.path().join("reply"));
    std::fs::write(&draft, json!({"kind": "ExecCredential", "status": status}).to_string()).unwrap();
    std::fs::rename(draft, path).unwrap();
}

/// Asserts that none of `secrets` appears in the trace log, the metrics, the statuses or the Events.
pub async fn assert_not_leaked(env: &TestEnv, hub: &Hub, secrets: &[&str]) {
    let events = Objects::new(env.hub_cluster(), "v1", "", "Event").list().await;
    let objects = json!([env.clusters.list().await, env.releases.list().await, events]);
    let everything = [hub.log(), hub.metrics().await, objects.to_string()].concat();
    for secret in secrets {
        assert!(!everything.contains(secret), "{secret} was shown");
    }
}
