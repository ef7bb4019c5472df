//! A pod's mounted ServiceAccount token.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::Api;
use serde_json::{Value, json};
use yardmaster::sandbox::Cluster;

use super::volume::{File, Volume};
use crate::support::deploy::documents;
use crate::support::*;

pub const MOUNT_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Kubernetes' clients read the token's file again within a minute. The kubelet leaves them at least twice that.
const OVERLAP: Duration = Duration::from_secs(60);

pub struct MountedAccount {
    pub cluster: Cluster,
    pub namespace: String,
    pub name: String,
    pub volume: Volume,
    pub run_as_user: Option<u32>,
}

/// A token cannot expire in under ten minutes, so each is bound to a Secret, and ends when that is deleted.
pub struct Token {
    text: String,
    secret: String,
}

impl MountedAccount {
    pub async fn mount_new_token(&self) -> Token {
        let token = self.request_token().await;
        let authority = BASE64_STANDARD.decode(text(&api_server(&self.cluster)["certificate-authority-data"])).unwrap();
        let file = |name: &str, contents: &[u8]| File {
            name: name.into(),
            contents: contents.into(),
            mode: 0o644,
            owner: None,
        };
        // The kubelet keeps the token from other users if it knows who needs it.
        let mode = if self.run_as_user.or(self.volume.group).is_some() { 0o600 } else { 0o644 };
        self.volume.write(&[
            File { mode, owner: self.run_as_user, ..file("token", token.text.as_bytes()) },
            file("ca.crt", &authority),
            file("namespace", self.namespace.as_bytes()),
        ]);
        token
    }

    /// Mounts a new token, and returns once the API server refuses `old`.
    pub async fn rotate(&self, old: &Token) {
        self.mount_new_token().await;
        tokio::time::sleep(OVERLAP).await;
        self.secrets().delete(&old.secret).await;
        let client = client_with_token(&self.cluster, &old.text).await;
        let is_refused = |reply: &kube::Result<_>| matches!(reply, Err(kube::Error::Api(status)) if status.code == 401);
        until("the old token is refused", async || client.list_core_api_versions().await, is_refused)
            .await
            .unwrap_err();
    }

    async fn request_token(&self) -> Token {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let secret = format!("token-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        self.secrets().apply(&secret, json!({})).await;
        let spec = json!({"audiences": [], "boundObjectRef": {"apiVersion": "v1", "kind": "Secret", "name": secret}});
        let accounts = Api::<ServiceAccount>::namespaced(self.cluster.client().unwrap(), &self.namespace);
        let request = serde_json::from_value(json!({"spec": spec})).unwrap();
        let granted = accounts.create_token_request(&self.name, &Default::default(), &request).await.unwrap();
        Token { text: text(&json!(granted)["status"]["token"]).to_owned(), secret }
    }

    fn secrets(&self) -> Objects {
        Objects::new(&self.cluster, "v1", &self.namespace, "Secret")
    }
}

/// The cluster's entry in its kubeconfig.
pub fn api_server(cluster: &Cluster) -> Value {
    documents(&cluster.kubeconfig())[0]["clusters"][0]["cluster"].take()
}
