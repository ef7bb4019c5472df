//! What an agent needs on its worker, besides the hub's account.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use reqwest::Url;
use serde_json::{Value, json};

use super::account::NAMESPACE;
use crate::tunnel::agent_name;

const RBAC: &str = "rbac.authorization.k8s.io";

/// A proxy's URL may have a password, so it goes into the Secret.
const PROXY_KEY: &str = "https-proxy";

pub fn manifests(worker: &str, account: &str, mut secret: Secret, image: &str, proxy: Option<&Url>) -> Vec<Value> {
    let name = agent_name(worker);
    secret
        .data
        .get_or_insert_default()
        .extend(proxy.map(|url| (PROXY_KEY.to_owned(), ByteString(url.as_str().into()))));
    let labels = json!({"app.kubernetes.io/name": "yardmaster-agent", "app.kubernetes.io/instance": worker});
    let cluster_wide = json!({"name": name, "labels": labels});
    let namespaced = json!({"name": name, "namespace": NAMESPACE, "labels": labels});
    let role = |kind: &str, metadata: &Value, resource: &str, object: &str, verbs: &[&str]| {
        let rule = json!({"apiGroups": [""], "resources": [resource], "resourceNames": [object], "verbs": verbs});
        let binding = json!({
            "apiVersion": format!("{RBAC}/v1"),
            "kind": format!("{kind}Binding"),
            "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": NAMESPACE}],
        });
        [json!({"apiVersion": format!("{RBAC}/v1"), "kind": kind, "metadata": metadata, "rules": [rule]}), binding]
    };
    let deployment = json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": namespaced,
        "spec": {
            // The hub refuses a second agent while the first answers.
            "replicas": 1,
            "strategy": {"type": "Recreate"},
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod(worker, account, image, proxy.is_some())},
        },
    });
    // A confined account has no other right to the UID that tells its cluster from a copy.
    let cluster_uid = role("ClusterRole", &cluster_wide, "namespaces", "kube-system", &["get"]);
    let own_secret = role("Role", &namespaced, "secrets", &name, &["get", "update"]);
    cluster_uid.into_iter().chain(own_secret).chain([json!(secret), deployment]).collect()
}

/// It names no user, so that OpenShift can assign one. Elsewhere the image's applies.
fn pod(worker: &str, account: &str, image: &str, has_proxy: bool) -> Value {
    let from_secret = json!({"secretKeyRef": {"name": agent_name(worker), "key": PROXY_KEY}});
    let proxy = has_proxy.then(|| json!({"name": "HTTPS_PROXY", "valueFrom": from_secret}));
    // Otherwise it would have a thread for each of the node's cores.
    let threads = json!({"name": "TOKIO_WORKER_THREADS", "value": "2"});
    json!({
        "serviceAccountName": account,
        "enableServiceLinks": false,
        "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{
            "name": "agent",
            "image": image,
            "args": ["agent", worker, "--log-format=json"],
            "env": Vec::from_iter(proxy.into_iter().chain([threads])),
            "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"memory": "256Mi"}},
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"]},
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }],
    })
}

pub fn how_to_remove(worker: &str) -> String {
    let kinds = "deployment,secret,role,rolebinding,clusterrole,clusterrolebinding";
    format!("To remove its agent, run this on the worker: kubectl -n {NAMESPACE} delete {kinds} {}", agent_name(worker))
}
