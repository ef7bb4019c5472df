//! The hub's ServiceAccount on a worker: its manifests, its token, and a check that they work.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::api::rbac::v1::RoleBinding;
use kube::api::DynamicObject;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::cli::error::Error;
use crate::operations::lookup::{self, failed_to};
use crate::runtime::client::Client;
use crate::runtime::object::text_at;
use crate::tekton;

pub const NAMESPACE: &str = "yardmaster-worker";

const MANIFESTS: &str = include_str!("../../../deploy/worker-rbac.yaml");

/// How long a token controller may take to fill a Secret, or an API server to see a new role. Both normally take
/// milliseconds.
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

const DEFAULT_TOKEN_LIFETIME: SignedDuration = SignedDuration::from_hours(365 * 24);

pub struct Account {
    pub name: String,
    /// The namespaces that the account is confined to. Empty for all.
    namespaces: Vec<String>,
    pub manifests: Vec<Value>,
}

pub struct Token {
    pub text: String,
    pub expiry: Option<Timestamp>,
}

impl Account {
    pub fn new(worker: &str, namespaces: Vec<String>) -> Result<Self, Error> {
        let (name, shipped) = (account_name(worker, &namespaces), serde_saphyr::from_multiple::<Value>(MANIFESTS)?);
        if namespaces.is_empty() {
            return Ok(Self { name, namespaces, manifests: shipped });
        }
        let is_wanted = |object: &Value| ["Namespace", "ClusterRole"].contains(&text_at(object, "/kind"));
        let account =
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name, "namespace": NAMESPACE}});
        let binding = |namespace| {
            json!({
                "apiVersion": "rbac.authorization.k8s.io/v1",
                "kind": "RoleBinding",
                "metadata": {"name": name, "namespace": namespace},
                "roleRef": {
                    "apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "yardmaster-worker",
                },
                "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": NAMESPACE}],
            })
        };
        let manifests =
            shipped.into_iter().filter(is_wanted).chain([account]).chain(namespaces.iter().map(binding)).collect();
        Ok(Self { name, namespaces, manifests })
    }

    pub fn token_secret(&self) -> Value {
        let annotations = json!({"kubernetes.io/service-account.name": self.name});
        let metadata =
            json!({"name": format!("{}-token", self.name), "namespace": NAMESPACE, "annotations": annotations});
        json!({
            "apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/service-account-token",
            "metadata": metadata,
        })
    }

    pub async fn create(&self, worker: &Client) -> Result<(), Error> {
        let served = worker.read::<Value>(&format!("/apis/{}/{}", tekton::GROUP, tekton::VERSION)).await;
        served.map_err(|error| match error.code() {
            Some(404) => "it does not serve tekton.dev/v1: install Tekton Pipelines first".into(),
            _ => Error::from(format!("cannot reach it: {error}")),
        })?;
        for object in &self.manifests {
            apply(worker, object).await?;
        }
        Ok(())
    }

    /// Deletes the account's RoleBinding in each `former` namespace that it is no longer confined to.
    pub async fn revoke_dropped_namespaces(&self, worker: &Client, former: &[String]) -> Result<(), Error> {
        for namespace in former.iter().filter(|namespace| !self.namespaces.contains(namespace)) {
            if let Some(binding) = lookup::get::<RoleBinding>(worker, namespace, &self.name).await? {
                worker
                    .collection_of(&*binding)
                    .delete(&*binding)
                    .await
                    .map_err(failed_to(format!("delete the account's RoleBinding in namespace {namespace}")))?;
            }
        }
        Ok(())
    }

    /// Without a `lifetime`, the token does not expire, if the worker issues such tokens.
    pub async fn issue_token(&self, worker: &Client, lifetime: Option<SignedDuration>) -> Result<Token, Error> {
        if lifetime.is_none()
            && let Some(text) = self.issue_long_lived_token(worker).await?
        {
            return Ok(Token { text, expiry: None });
        }
        let requests =
            worker.collection_at(format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{}/token", self.name));
        let request = json!({"spec": {"expirationSeconds": lifetime.unwrap_or(DEFAULT_TOKEN_LIFETIME).as_secs()}});
        let granted = requests.create::<TokenRequest>(&request).await.map_err(failed_to("request a token"))?;
        let status = granted.status.clone().ok_or("the worker granted no token")?;
        Ok(Token { text: status.token, expiry: Some(status.expiration_timestamp.0) })
    }

    /// `None` if no token controller fills the Secret in time. The empty Secret is then deleted.
    async fn issue_long_lived_token(&self, worker: &Client) -> Result<Option<String>, Error> {
        let (secret, deadline) = (self.token_secret(), Instant::now() + PROPAGATION_TIMEOUT);
        apply(worker, &secret).await?;
        let secrets = worker.objects::<Secret>(NAMESPACE);
        while let Some(stored) =
            secrets.get::<Secret>(text_at(&secret, "/metadata/name")).await.map_err(failed_to("read the token"))?
        {
            if let Some(token) = stored.data.as_ref().and_then(|data| data.get("token")) {
                return Ok(Some(String::from_utf8(token.0.clone())?));
            } else if Instant::now() > deadline {
                secrets.delete(&*stored).await.map_err(failed_to("delete an unfilled token Secret"))?;
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(None)
    }

    /// Checks that the account can run PipelineRuns. `client` must use the account's own token.
    pub async fn verify(&self, client: &Client) -> Result<(), Error> {
        let deadline = Instant::now() + PROPAGATION_TIMEOUT;
        loop {
            match self.check_permissions(client).await {
                Err(_) if Instant::now() < deadline => sleep(POLL_INTERVAL).await,
                outcome => return outcome.map_err(|why| format!("the new account does not work: {why}").into()),
            }
        }
    }

    async fn check_permissions(&self, client: &Client) -> Result<(), Error> {
        for namespace in self.namespaces.iter().map(String::as_str).chain(self.namespaces.is_empty().then_some("")) {
            client.collection_at(tekton::runs_path(namespace)).has_any().await?;
            for verb in ["watch", "create", "patch"] {
                let asked =
                    json!({"group": tekton::GROUP, "resource": "pipelineruns", "verb": verb, "namespace": namespace});
                let reviews = client.objects::<SelfSubjectAccessReview>("");
                let review =
                    reviews.create::<SelfSubjectAccessReview>(&json!({"spec": {"resourceAttributes": asked}})).await?;
                if !review.status.as_ref().is_some_and(|status| status.allowed) {
                    return Err(format!("it may not {verb} PipelineRuns").into());
                }
            }
        }
        Ok(())
    }
}

/// A confined account has a name of its own, so that it does not inherit the roles of another registration.
fn account_name(worker: &str, namespaces: &[String]) -> String {
    if namespaces.is_empty() { "yardmaster".to_owned() } else { format!("yardmaster-{worker}") }
}

pub fn how_to_revoke(worker: &str, namespaces: &[String]) -> String {
    let name = account_name(worker, namespaces);
    format!(
        "If nothing else uses the account, run this on the worker: kubectl -n {NAMESPACE} delete serviceaccount {name}"
    )
}

/// Applies a manifest. The plural of its kind must end in a plain `s`.
pub async fn apply(client: &Client, object: &Value) -> Result<(), Error> {
    let [version, kind, namespace, name] =
        ["/apiVersion", "/kind", "/metadata/namespace", "/metadata/name"].map(|it| text_at(object, it));
    let root = if version == "v1" { "api" } else { "apis" };
    let scope = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
    let objects = client.collection_at(format!("/{root}/{version}{scope}/{}s", kind.to_lowercase()));
    objects.apply::<DynamicObject>(name, object).await.map(drop).map_err(failed_to(format!("create {kind} {name}")))
}
