//! Objects as plain JSON, so that the tests pin the wire format and not the hub's own types.

use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use yardmaster::sandbox::Cluster;

use super::{text, until};

/// The objects of one kind in one namespace of a cluster, or in all of it.
pub struct Objects {
    api: Api<DynamicObject>,
    resource: ApiResource,
}

impl Objects {
    pub fn new(cluster: &Cluster, api_version: &str, namespace: &str, kind: &str) -> Self {
        Self::with_client(cluster.client().unwrap(), api_version, namespace, kind)
    }

    pub fn with_client(client: Client, api_version: &str, namespace: &str, kind: &str) -> Self {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        let api = match namespace {
            "" => Api::all_with(client, &resource),
            _ => Api::namespaced_with(client, namespace, &resource),
        };
        Self { api, resource }
    }

    /// The objects of one of Yardmaster's own kinds.
    pub fn yardmaster(cluster: &Cluster, namespace: &str, kind: &str) -> Self {
        Self::new(cluster, "yardmaster.dev/v1alpha1", namespace, kind)
    }

    /// Makes the object `name` have exactly these fields. On refusal, returns the server's message.
    pub async fn try_apply(&self, name: &str, mut object: Value) -> Result<Value, String> {
        object["apiVersion"] = json!(self.resource.api_version);
        object["kind"] = json!(self.resource.kind);
        object["metadata"]["name"] = json!(name);
        let applied = self.api.patch(name, &PatchParams::apply("test").force(), &Patch::Apply(object)).await;
        applied.map(|object| json!(object)).map_err(|error| error.to_string())
    }

    pub async fn apply(&self, name: &str, object: Value) -> Value {
        self.try_apply(name, object).await.unwrap()
    }

    /// Use this for `generateName`, and for kinds that answer a question and store nothing.
    pub async fn create(&self, object: Value) -> Value {
        self.try_create(object).await.unwrap()
    }

    pub async fn try_create(&self, mut object: Value) -> Result<Value, String> {
        (object["apiVersion"], object["kind"]) = (json!(self.resource.api_version), json!(self.resource.kind));
        let created = self.api.create(&Default::default(), &serde_json::from_value(object).unwrap()).await;
        created.map(|object| json!(object)).map_err(|error| error.to_string())
    }

    pub async fn merge(&self, name: &str, patch: Value) {
        self.try_merge(name, patch).await.unwrap();
    }

    pub async fn try_merge(&self, name: &str, patch: Value) -> Result<(), String> {
        let merged = self.api.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await;
        merged.map(drop).map_err(|error| error.to_string())
    }

    pub async fn merge_status(&self, name: &str, status: Value) {
        self.api.patch_status(name, &PatchParams::default(), &Patch::Merge(json!({"status": status}))).await.unwrap();
    }

    /// Returns `null` if there is no such object.
    pub async fn get(&self, name: &str) -> Value {
        json!(self.api.get_opt(name).await.unwrap())
    }

    pub async fn list(&self) -> Vec<Value> {
        self.api.list(&Default::default()).await.unwrap().into_iter().map(|object| json!(object)).collect()
    }

    pub async fn delete(&self, name: &str) {
        self.api.delete(name, &Default::default()).await.unwrap();
    }

    /// Deletes the object in spite of its finalizers.
    pub async fn force_delete(&self, name: &str) {
        self.merge(name, json!({"metadata": {"finalizers": null}})).await;
        // An object that was already being deleted went with its finalizers.
        let deleted = self.api.delete(name, &Default::default()).await;
        assert!(deleted.is_ok() || self.get(name).await.is_null(), "{deleted:?}");
    }

    pub async fn until(&self, name: &str, what: &str, test: impl Fn(&Value) -> bool) -> Value {
        until(&format!("{} {name} {what}", self.resource.kind), async || self.get(name).await, test).await
    }

    pub async fn until_gone(&self, name: &str) {
        self.until(name, "is gone", Value::is_null).await;
    }

    pub async fn until_list(&self, what: &str, test: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        until(&format!("{} {what}", self.resource.plural), async || self.list().await, |list| test(list)).await
    }
}

/// A new token of a ServiceAccount.
pub async fn token_for(cluster: &Cluster, namespace: &str, account: &str) -> String {
    let accounts = Api::<ServiceAccount>::namespaced(cluster.client().unwrap(), namespace);
    let request = serde_json::from_value(json!({"spec": {"audiences": []}})).unwrap();
    let granted = accounts.create_token_request(account, &Default::default(), &request).await.unwrap();
    text(&json!(granted)["status"]["token"]).to_owned()
}

/// What `kubectl auth whoami` says for the administrator.
pub async fn user_name(cluster: &Cluster) -> String {
    let review =
        Api::<SelfSubjectReview>::all(cluster.client().unwrap()).create(&Default::default(), &Default::default()).await;
    text(&json!(review.unwrap())["status"]["userInfo"]["username"]).to_owned()
}

pub async fn client_with_token(cluster: &Cluster, token: &str) -> Client {
    let kubeconfig = serde_saphyr::from_str(&cluster.kubeconfig().replace(cluster.admin_token(), token)).unwrap();
    let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
    config.proxy_url = None;
    config.try_into().unwrap()
}
