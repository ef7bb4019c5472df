//! The REST API of a server, as far as the release executor uses it.

use std::sync::Arc;

use http::Method;
use serde_json::{Value, json};

use super::objects::Kind;
use super::store::StoreSession;
use crate::release::tests::simulation::json::Json;
use crate::release::tests::simulation::names::{PLATFORM_NAMESPACE, Worker};
use crate::runtime::client::ApiError;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Server {
    Hub,
    Worker(Worker),
    /// The metric provider or the archive.
    Other,
}

#[derive(Clone)]
pub struct HttpRequest {
    pub method: Method,
    pub kind: Kind,
    resource: String,
    /// Empty for the whole collection.
    pub name: String,
    is_for_status: bool,
    label_selector: Option<(String, String)>,
    pub body: Value,
}

pub type HttpResponse = Result<Arc<Value>, ApiError>;

impl HttpRequest {
    pub fn parse(server: Server, request: &http::Request<Vec<u8>>) -> Self {
        let path = request.uri().path();
        let (_, rest) = path.split_once("/namespaces/").unwrap_or_else(|| panic!("nothing is served at {path}"));
        let mut segments = rest.split('/');
        let (namespace, resource) = (segments.next().unwrap_or_default(), segments.next().unwrap_or_default());
        let kind = match (server, resource) {
            (Server::Hub, "releaseevents") => Kind::Release,
            (Server::Hub, "releasecalendars") => Kind::Calendar,
            (Server::Hub, "releasegroups") => Kind::Group,
            (Server::Hub, "releaseactions") => Kind::Action,
            (Server::Hub, "releaserevisions") => Kind::Revision,
            (Server::Hub, "secrets") => Kind::RevisionSecret,
            (Server::Hub, "deploymentrecords") => Kind::Deployments,
            (Server::Worker(worker), "pipelineruns") => Kind::Run(worker),
            (Server::Worker(worker), "taskruns") => Kind::Task(worker),
            (Server::Worker(_), "customruns") => Kind::CustomRun,
            (Server::Other, "samples") => Kind::Sample,
            (Server::Other, "archive") => Kind::Release,
            _ => panic!("{server:?} serves nothing at {path}"),
        };
        let is_shared_calendar = (kind, namespace) == (Kind::Calendar, PLATFORM_NAMESPACE);
        assert!(namespace == kind.namespace() || is_shared_calendar, "{path} is in the wrong namespace");
        Self {
            method: request.method().clone(),
            kind,
            resource: resource.to_owned(),
            name: segments.next().unwrap_or_default().to_owned(),
            is_for_status: segments.next() == Some("status"),
            label_selector: request.uri().query().and_then(parse_label_selector),
            body: serde_json::from_slice(request.body()).unwrap_or_default(),
        }
    }

    pub fn serve(&self, session: &mut StoreSession) -> HttpResponse {
        if self.name.is_empty() {
            return if self.method == Method::POST { self.create(session) } else { Ok(self.list(session)) };
        }
        let current = session.store.objects.shared(self.kind, &self.name).ok_or_else(|| self.not_found())?.clone();
        let written = match self.method {
            Method::GET => Some(current),
            Method::DELETE => {
                self.check_preconditions(&self.body["preconditions"], &current)?;
                session.delete(self.kind, &self.name)
            }
            _ => session.replace(self.kind, &self.name, self.changed(&current)?),
        };
        written.ok_or_else(|| self.not_found())
    }

    fn create(&self, session: &mut StoreSession) -> HttpResponse {
        session.create(self.kind, self.body.clone()).ok_or_else(|| self.failure(409, "AlreadyExists"))
    }

    fn list(&self, session: &StoreSession) -> Arc<Value> {
        let is_selected = |object: &&Value| {
            self.label_selector.iter().all(|(key, value)| object.at("metadata.labels")[key] == **value)
        };
        let items: Vec<_> = session.store.objects.all(self.kind).filter(is_selected).collect();
        Arc::new(json!({"metadata": {"resourceVersion": session.store.history.len().to_string()}, "items": items}))
    }

    /// The object as a PUT or a PATCH leaves it.
    fn changed(&self, current: &Value) -> Result<Value, ApiError> {
        if self.is_for_status {
            self.check_preconditions(&self.body["metadata"], current)?;
            let fields = current.as_object().into_iter().flatten().filter(|(key, _)| *key != "status");
            let fields = fields.map(|(key, value)| (key.as_str(), value)).chain([("status", &self.body["status"])]);
            return Ok(fields.map(|(key, value)| (key, value.clone())).collect());
        }
        if self.method == Method::PUT {
            assert!(self.body.has("metadata.resourceVersion"), "a custom resource is replaced only by its version");
            return self.check_preconditions(&self.body["metadata"], current).map(|()| self.body.clone());
        }
        let patched = self.patched(current)?;
        self.check_preconditions(&patched["metadata"], current)?;
        assert_eq!(patched["status"], current["status"], "only the subresource changes a status");
        Ok(patched)
    }

    fn patched(&self, current: &Value) -> Result<Value, ApiError> {
        let mut patched = current.clone();
        if self.body.is_array() {
            let operations: json_patch::Patch = serde_json::from_value(self.body.clone())?;
            json_patch::patch(&mut patched, &operations).map_err(|_| self.failure(422, "Invalid"))?;
        } else {
            json_patch::merge(&mut patched, &self.body);
        }
        Ok(patched)
    }

    fn check_preconditions(&self, expected: &Value, current: &Value) -> Result<(), ApiError> {
        let holds = |key: &str| expected[key].is_null() || expected[key] == current["metadata"][key];
        if holds("uid") && holds("resourceVersion") { Ok(()) } else { Err(self.failure(409, "Conflict")) }
    }

    fn not_found(&self) -> ApiError {
        self.failure(404, "NotFound")
    }

    pub fn object_name(&self) -> &str {
        if self.name.is_empty() { self.body.name() } else { &self.name }
    }

    /// A `Status` that names the object, as the API server's own do.
    pub fn failure(&self, code: u16, reason: &str) -> ApiError {
        let (name, resource) = (self.object_name(), &self.resource);
        let status = json!({
            "status": "Failure",
            "code": code,
            "reason": reason,
            "message": format!("{resource} {name:?}: {reason}"),
            "details": {"name": name, "kind": resource},
        });
        serde_json::from_value::<kube::core::Status>(status).unwrap().into()
    }
}

/// The executor selects by one label at most.
fn parse_label_selector(query: &str) -> Option<(String, String)> {
    let selector = query.split('&').find_map(|pair| pair.strip_prefix("labelSelector="))?.replace("%2F", "/");
    let (key, value) = selector.split_once("%3D")?;
    Some((key.to_owned(), value.to_owned()))
}
