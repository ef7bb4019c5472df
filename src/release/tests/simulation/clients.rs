//! The hub's clients. Each puts its requests in a list, from which the simulated network takes them.

use std::sync::{Arc, Weak};

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::api_server::rest_api::{HttpRequest, Server};
use super::json::Json;
use super::names::NAMESPACE;
use crate::api::ReleaseEvent;
use crate::checks::Reading;
use crate::release::{ArchiveLookup, ArchivedRelease, OtherServers};
use crate::runtime::client::{ApiError, Client};

/// Gives the reply to the executor's job that made the request.
pub type ReplySender = oneshot::Sender<Result<String, ApiError>>;

pub type ClientRequests = Arc<Mutex<Vec<(Server, HttpRequest, ReplySender)>>>;

pub fn in_memory_client(client_requests: &ClientRequests, server: Server, token: Weak<()>) -> Client {
    let client_requests = client_requests.clone();
    Client::in_memory(Arc::new(move |request| {
        let (reply_sender, reply) = oneshot::channel();
        client_requests.lock().push((server, HttpRequest::parse(server, &request), reply_sender));
        let token = token.upgrade();
        reply.map(|reply| reply.expect("every request is answered or times out")).inspect(|_| drop(token)).boxed()
    }))
}

/// Asks the metric provider and the archive.
pub struct OtherServersClient(pub ClientRequests);

impl OtherServersClient {
    async fn ask(&self, resource: &str, question: Value) -> Result<Value, String> {
        let request = http::Request::post(format!("/namespaces/{NAMESPACE}/{resource}"));
        let request = HttpRequest::parse(Server::Other, &request.body(question.to_string().into_bytes()).unwrap());
        let (reply_sender, reply) = oneshot::channel();
        self.0.lock().push((Server::Other, request, reply_sender));
        let text = reply.await.expect("every request is answered or times out").map_err(|error| error.to_string())?;
        Ok(serde_json::from_str(&text).unwrap())
    }
}

impl OtherServers for OtherServersClient {
    fn query<'a>(&'a self, _: &'a str, _: &'a str, query: &'a str) -> BoxFuture<'a, Result<Reading, String>> {
        let read = |sample: Value| sample.at("spec.value").as_f64().map(Reading::of).ok_or("no series".to_owned());
        self.ask("samples", json!(query)).map(move |sample| read(sample?)).boxed()
    }

    /// The record needs no revisions, since the simulated hub deletes none.
    fn read_archive<'a>(&'a self, lookup: &'a ArchiveLookup) -> BoxFuture<'a, Result<Option<ArchivedRelease>, String>> {
        let read = |found: Value| {
            let release = Option::<ReleaseEvent>::deserialize(found).unwrap();
            release.map(|release| ArchivedRelease { release: Arc::new(release), revisions: Vec::new() })
        };
        self.ask("archive", json!(lookup.run_key)).map(move |found| found.map(read)).boxed()
    }
}
