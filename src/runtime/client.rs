//! Requests to one API server, each with a deadline, none retried behind the caller's back.

mod error;
mod layers;
mod limits;
mod logs;
mod network;
mod selector;
#[cfg(test)]
mod tests;
mod throttling;

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::ResourceExt;
use kube::api::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, Preconditions};
use kube::api::{WatchEvent, WatchParams};
use prometheus::{HistogramOpts, HistogramVec};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

pub use self::error::{ApiError, cause, log_failure};
pub use self::limits::Limits;
pub use self::network::{HttpStack, PoolGroup};
use self::network::{Network, Pool};
pub use self::selector::Selector;
pub use self::throttling::{Throttling, retry_while_throttled};
use super::object::Object;

const FIELD_MANAGER: &str = "yardmaster";

#[derive(Clone)]
pub struct Client {
    transport: Transport,
    page_size: u32,
    check: Option<Arc<dyn RequestCheck>>,
}

/// Decides whether a client may send a request.
#[async_trait::async_trait]
pub trait RequestCheck: Send + Sync {
    async fn check(&self, request: &http::Request<Vec<u8>>) -> Result<(), ApiError>;
}

#[derive(Clone)]
enum Transport {
    Network(Network),
    #[cfg(test)]
    Memory(Arc<Responder>),
}

/// Stands in for the server: returns the body of the reply to a request.
#[cfg(test)]
type Responder =
    dyn Fn(http::Request<Vec<u8>>) -> futures::future::BoxFuture<'static, Result<String, ApiError>> + Send + Sync;

impl Client {
    pub fn new(mut config: kube::Config, limits: Limits, durations: HistogramVec) -> Result<Self, ApiError> {
        // kube would repeat even a POST, and a deadline would then cover several requests.
        config.default_retry = false;
        Self::with_stack(move || HttpStack::try_from(config.clone()), limits, durations)
    }

    /// A client whose requests no metric counts.
    pub fn unmeasured(config: kube::Config, limits: Limits) -> Result<Self, ApiError> {
        let durations = HistogramVec::new(HistogramOpts::new("unmeasured", "never registered"), &["verb", "code"]);
        Self::new(config, limits, durations.map_err(|error| ApiError::unanswered(&error))?)
    }

    /// `stack` makes each new pool of connections. The stack must not retry.
    pub fn with_stack(
        stack: impl Fn() -> kube::Result<HttpStack> + Send + Sync + 'static,
        limits: Limits,
        durations: HistogramVec,
    ) -> Result<Self, ApiError> {
        let transport = Transport::Network(Network::new(stack, limits, durations)?);
        Ok(Self { transport, page_size: limits.page_size, check: None })
    }

    /// Makes this client drop its pooled connections whenever another client of `group` does.
    pub fn in_pool_group(self, group: &PoolGroup) -> Self {
        self.map_network(|network| network.in_pool_group(group))
    }

    /// A client that shares this one's connections but has its own limit, so that neither's requests wait for the
    /// other's.
    pub fn with_own_limit(&self, concurrency: usize) -> Self {
        self.clone().map_network(|network| network.with_own_limit(concurrency))
    }

    /// Whether the last reply came over HTTP/2.
    pub fn speaks_http2(&self) -> bool {
        match &self.transport {
            Transport::Network(network) => network.speaks_http2(),
            #[cfg(test)]
            Transport::Memory(_) => false,
        }
    }

    /// A client that shares this one's connections, and sends only what `check` allows.
    pub fn checked_by(&self, check: Arc<dyn RequestCheck>) -> Self {
        Self { check: Some(check), ..self.clone() }
    }

    /// Every request gets its transport from here.
    async fn transport_for(&self, request: &http::Request<Vec<u8>>) -> Result<&Transport, ApiError> {
        if let Some(check) = &self.check {
            check.check(request).await?;
        }
        Ok(&self.transport)
    }

    fn map_network(self, change: impl FnOnce(Network) -> Network) -> Self {
        match self.transport {
            Transport::Network(network) => Self { transport: Transport::Network(change(network)), ..self },
            #[cfg(test)]
            Transport::Memory(_) => self,
        }
    }

    /// A client that needs no network and no runtime, and cannot watch.
    #[cfg(test)]
    pub fn in_memory(exchange: Arc<Responder>) -> Self {
        Self { transport: Transport::Memory(exchange), page_size: u32::MAX, check: None }
    }

    /// The objects of kind `K` in `namespace`; in all namespaces if it is empty.
    pub fn objects<K: kube::Resource<DynamicType = ()>>(&self, namespace: &str) -> Collection {
        self.collection_at(K::url_path(&(), Some(namespace).filter(|namespace| !namespace.is_empty())))
    }

    /// The collection that `object` is in.
    pub fn collection_of<K: Object + kube::Resource<DynamicType = ()>>(&self, object: &K) -> Collection {
        self.objects::<K>(&object.key().namespace)
    }

    /// The user name with which the server authenticates this client.
    pub async fn user_name(&self) -> Result<String, ApiError> {
        let review: Arc<SelfSubjectReview> =
            self.objects::<SelfSubjectReview>("").create(&SelfSubjectReview::default()).await?;
        Ok(review.status.as_ref().and_then(|status| status.user_info.as_ref()?.username.clone()).unwrap_or_default())
    }

    pub fn collection_at(&self, path: String) -> Collection {
        Collection { client: self.clone(), requests: kube::core::Request::new(path) }
    }

    /// Reads something that is not an object, such as `/version`.
    pub async fn read<T: DeserializeOwned>(&self, path: &str) -> Result<T, ApiError> {
        let request = http::Request::get(path).body(Vec::new());
        self.send(request.map_err(|error| ApiError::unanswered(&error))?).await
    }

    /// Posts JSON to a server that is not an API server. Any status but 200 is an error.
    pub async fn post(&self, path: &str, body: &Value) -> Result<bytes::Bytes, ApiError> {
        let request = http::Request::post(path).header(http::header::CONTENT_TYPE, "application/json");
        let request = request.body(serde_json::to_vec(body)?).map_err(|error| ApiError::unanswered(&error))?;
        let response = match self.transport_for(&request).await? {
            Transport::Network(network) => {
                network.call(|kube| async move { kube.send(request.map(Into::into)).await }).await?
            }
            #[cfg(test)]
            Transport::Memory(_) => return Err(ApiError::Unanswered("a client in memory has one server".to_owned())),
        };
        match response.status().as_u16() {
            200 => Ok(response.into_body().collect_bytes().await?),
            code => Err(ApiError::Refused { code, message: "it refused".to_owned(), missing: None }),
        }
    }

    /// Decodes the reply itself, because kube logs any body that it cannot decode, and that may be a Secret.
    async fn send<T: DeserializeOwned>(&self, request: http::Request<Vec<u8>>) -> Result<T, ApiError> {
        let body = match self.transport_for(&request).await? {
            Transport::Network(network) => network.call(|kube| async move { kube.request_text(request).await }).await?,
            #[cfg(test)]
            Transport::Memory(exchange) => exchange(request).await?,
        };
        Ok(serde_json::from_str(&body)?)
    }

    async fn watch_events(&self, request: http::Request<Vec<u8>>) -> Result<WatchEvents, ApiError> {
        match self.transport_for(&request).await? {
            Transport::Network(network) => {
                let open = |pool: Pool| async move { Ok((pool.request_events(request).await?, pool)) };
                let (events, pool) = network.call(open).await?;
                let holding_its_pool = events.map(move |event| {
                    let _counted_as_a_stream = &pool;
                    Ok(event?)
                });
                Ok(holding_its_pool.boxed())
            }
            #[cfg(test)]
            Transport::Memory(_) => Err(ApiError::Unanswered("a client in memory cannot watch".to_owned())),
        }
    }
}

/// One page of a list. Its items are still JSON, so that one bad item does not spoil the rest.
#[derive(serde::Deserialize)]
pub struct Page {
    pub metadata: kube::core::ListMeta,
    #[serde(default)]
    pub items: Vec<Box<RawValue>>,
}

impl Page {
    /// The token for the next page, if there is one.
    pub fn continue_token(&self) -> Option<String> {
        self.metadata.continue_.clone().filter(|token| !token.is_empty())
    }
}

pub type WatchEvents = BoxStream<'static, Result<WatchEvent<Box<RawValue>>, ApiError>>;

/// The objects under one path.
#[derive(Clone)]
pub struct Collection {
    client: Client,
    requests: kube::core::Request,
}

impl Collection {
    pub fn path(&self) -> &str {
        &self.requests.url_path
    }

    /// A token for the pool of connections that is in use. Whoever suspects that a connection has gone silent cancels
    /// it, which replaces the pool and tells every watch to reconnect.
    pub fn pool_token(&self) -> CancellationToken {
        match &self.client.transport {
            Transport::Network(network) => network.pool_token(),
            #[cfg(test)]
            Transport::Memory(_) => CancellationToken::new(),
        }
    }

    /// A live read. `None` means that the server itself says there is no such object.
    pub async fn get<T: Object>(&self, name: &str) -> Result<Option<Arc<T>>, ApiError> {
        match self.send_for_object(self.requests.get(name, &GetParams::default())?).await {
            Err(error) if error.missing().is_some() => Ok(None),
            other => other.map(Some),
        }
    }

    pub async fn create<T: Object>(&self, object: &impl Serialize) -> Result<Arc<T>, ApiError> {
        self.send_strictly(self.requests.create(&post_params(), serde_json::to_vec(object)?)?).await
    }

    /// The object as the server and its webhooks would store it. Nothing is stored.
    pub async fn create_dry_run<T: Object>(&self, object: &impl Serialize) -> Result<Arc<T>, ApiError> {
        self.send_strictly(
            self.requests.create(&PostParams { dry_run: true, ..post_params() }, serde_json::to_vec(object)?)?,
        )
        .await
    }

    /// Fails with a conflict unless the object's `resourceVersion` is the current one.
    pub async fn replace<K: Object + Serialize>(&self, object: &K) -> Result<Arc<K>, ApiError> {
        self.send_strictly(self.requests.replace(&object.key().name, &post_params(), serde_json::to_vec(object)?)?)
            .await
    }

    /// Fails with a conflict unless `seen` is the object as it is now.
    pub async fn replace_status<K>(&self, seen: &K, status: &impl Serialize) -> Result<Arc<K>, ApiError>
    where
        K: Object + kube::Resource<DynamicType = ()>,
    {
        let (meta, name) = (seen.meta(), seen.name_any());
        let body = serde_json::to_vec(&StatusUpdate {
            api_version: &K::api_version(&()),
            kind: &K::kind(&()),
            metadata: json!({"name": name, "uid": meta.uid, "resourceVersion": meta.resource_version}),
            status,
        })?;
        self.send_strictly(self.requests.replace_subresource("status", &name, &post_params(), body)?).await
    }

    /// As [`Self::replace_status`], for an object of any kind that holds its new status.
    pub async fn replace_status_with<K: Object + Serialize>(&self, object: &K) -> Result<Arc<K>, ApiError> {
        let body = serde_json::to_vec(object)?;
        self.send_strictly(self.requests.replace_subresource("status", &object.key().name, &post_params(), body)?).await
    }

    /// Server-side apply, which takes the object's fields over from whoever set them.
    pub async fn apply<T: Object>(&self, name: &str, object: &Value) -> Result<Arc<T>, ApiError> {
        self.send_strictly(self.requests.patch(
            name,
            &PatchParams::apply(FIELD_MANAGER).force(),
            &Patch::Apply(object),
        )?)
        .await
    }

    pub async fn merge_patch<T: Object>(&self, name: &str, patch: Value) -> Result<Arc<T>, ApiError> {
        self.patch(name, Patch::Merge(patch)).await
    }

    pub async fn json_patch<T: Object>(&self, name: &str, operations: Value) -> Result<Arc<T>, ApiError> {
        self.patch(name, Patch::Json(serde_json::from_value(operations)?)).await
    }

    /// Deletes the object if it has not changed since it was `seen`. An object that is already gone is no error.
    pub async fn delete(&self, seen: &impl Object) -> Result<(), ApiError> {
        let preconditions = Preconditions { resource_version: Some(seen.version().0.to_string()), uid: None };
        let params = DeleteParams::background().preconditions(preconditions);
        match self.client.send::<IgnoredAny>(self.requests.delete(&seen.key().name, &params)?).await {
            Err(error) if error.missing().is_none() => Err(error),
            _ => Ok(()),
        }
    }

    /// Deletes the object with that name, without preconditions.
    pub async fn delete_by_name(&self, name: &str) -> Result<(), ApiError> {
        self.client.send::<IgnoredAny>(self.requests.delete(name, &DeleteParams::background())?).await.map(drop)
    }

    /// The first page of a list, or the one that follows `after`.
    pub async fn page(&self, selector: &Selector, after: Option<String>) -> Result<Page, ApiError> {
        let params = ListParams {
            label_selector: selector.labels.clone(),
            field_selector: selector.fields.clone(),
            limit: Some(self.client.page_size),
            continue_token: after,
            ..ListParams::default()
        };
        self.client.send(self.requests.list(&params)?).await
    }

    /// Whether the collection has any object. Success also proves that the kind is served and may be listed. A selector
    /// that matches nothing would prove that too, but the server may read every object to answer it, and miss the
    /// deadline.
    pub async fn has_any(&self) -> Result<bool, ApiError> {
        Ok(!self.first(1).await?.items.is_empty())
    }

    /// The first objects, with the number of those that remain.
    pub async fn first(&self, count: u32) -> Result<Page, ApiError> {
        self.client.send(self.requests.list(&ListParams::default().limit(count))?).await
    }

    /// Opens a watch that the server will end after `seconds`.
    pub async fn watch(&self, selector: &Selector, version: &str, seconds: u32) -> Result<WatchEvents, ApiError> {
        let params = WatchParams {
            label_selector: selector.labels.clone(),
            field_selector: selector.fields.clone(),
            timeout: Some(seconds),
            ..WatchParams::default()
        };
        self.client.watch_events(self.requests.watch(&params, version)?).await
    }

    async fn patch<T: Object>(&self, name: &str, patch: Patch<Value>) -> Result<Arc<T>, ApiError> {
        let params = PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PatchParams::default() };
        self.send_for_object(self.requests.patch(name, &params, &patch)?).await
    }

    /// Asks for strict field validation. Without it, the server drops a field that it does not know and carries on.
    async fn send_strictly<T: Object>(&self, mut request: http::Request<Vec<u8>>) -> Result<Arc<T>, ApiError> {
        let uri = format!("{}&fieldValidation=Strict", request.uri()).parse();
        *request.uri_mut() = uri.map_err(|error| ApiError::unanswered(&error))?;
        self.send_for_object(request).await
    }

    async fn send_for_object<T: Object>(&self, request: http::Request<Vec<u8>>) -> Result<Arc<T>, ApiError> {
        let mut object: T = self.client.send(request).await?;
        object.drop_unused_fields();
        Ok(Arc::new(object))
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct StatusUpdate<'a, S> {
    api_version: &'a str,
    kind: &'a str,
    metadata: Value,
    status: S,
}

fn post_params() -> PostParams {
    PostParams { dry_run: false, field_manager: Some(FIELD_MANAGER.to_owned()) }
}
