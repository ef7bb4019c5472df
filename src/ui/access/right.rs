//! One thing that RBAC may allow, and which of those a request to the API server needs.

use std::fmt;

use http::Method;
use k8s_openapi::api::authorization::v1::ResourceAttributes;

use crate::api::names::is_safe_in_a_path;
use crate::api::{ReleaseAction, ReleaseEvent, Verb};
use crate::operations::lookup::StaticKind;

/// An empty namespace or name stands for all.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Right {
    pub verb: String,
    group: String,
    resource: String,
    pub namespace: String,
    pub name: String,
}

impl Right {
    pub fn to<K: StaticKind>(verb: &str, namespace: &str) -> Self {
        let (group, resource) = (K::group(&()).into_owned(), K::plural(&()).into_owned());
        Self { verb: verb.to_owned(), group, resource, namespace: namespace.to_owned(), name: String::new() }
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    /// What the admission policy asks of whoever takes the action with their own credentials.
    pub fn to_take(action: Verb, namespace: &str, release: &str) -> Self {
        let verb = match action {
            Verb::Reject => "approve".to_owned(),
            Verb::Pause | Verb::Resume => "patch".to_owned(),
            other => other.to_string().to_lowercase(),
        };
        Self::to::<ReleaseEvent>(&verb, namespace).named(release)
    }

    /// What the API server and the admission policy would ask of a person who sent the request themselves. `None` for
    /// a request that no page makes, such as one for a subresource.
    pub fn all_for(request: &http::Request<Vec<u8>>) -> Option<Vec<Self>> {
        let right = Self::of_address(request.method(), request.uri())?;
        if right != Self::to::<ReleaseAction>("create", &right.namespace) {
            return Some(vec![right]);
        }
        let spec = serde_json::from_slice::<ReleaseAction>(request.body()).ok()?.spec;
        Some(vec![Self::to_take(spec.action, &right.namespace, &spec.release), right])
    }

    fn of_address(method: &Method, address: &http::Uri) -> Option<Self> {
        let segments = Vec::from_iter(address.path().split('/').skip(1));
        if !segments.iter().all(|segment| is_safe_in_a_path(segment)) {
            return None;
        }
        let (group, rest) = match segments.as_slice() {
            ["api", _, rest @ ..] => ("", rest),
            ["apis", group, _, rest @ ..] => (*group, rest),
            _ => return None,
        };
        let (namespace, resource, name) = match rest {
            ["namespaces", namespace, resource] => (*namespace, *resource, None),
            ["namespaces", namespace, resource, name] => (*namespace, *resource, Some(*name)),
            [resource] => ("", *resource, None),
            [resource, name] => ("", *resource, Some(*name)),
            _ => return None,
        };
        let mut query = form_urlencoded::parse(address.query().unwrap_or_default().as_bytes());
        let verb = match (method.as_str(), name) {
            ("GET", Some(_)) => "get",
            ("GET", None) if query.any(|(name, _)| name == "watch") => "watch",
            ("GET", None) => "list",
            ("POST", None) => "create",
            ("PATCH", Some(_)) => "patch",
            ("DELETE", Some(_)) => "delete",
            _ => return None,
        };
        let [verb, group, resource, namespace, name] =
            [verb, group, resource, namespace, name.unwrap_or_default()].map(str::to_owned);
        Some(Self { verb, group, resource, namespace, name })
    }

    pub fn attributes(&self) -> ResourceAttributes {
        let [verb, group, resource, namespace, name] =
            [&self.verb, &self.group, &self.resource, &self.namespace, &self.name].map(|it| Some(it.clone()));
        ResourceAttributes { verb, group, resource, namespace, name, ..Default::default() }
    }

    /// The chart's role for people that gives it.
    pub fn role(&self) -> Option<&'static str> {
        Some(match (self.resource.as_str(), self.verb.as_str()) {
            ("releaseevents", "approve") => "yardmaster-approve",
            ("releaseevents", "create" | "patch") => "yardmaster-release",
            ("releaseevents", "get" | "list" | "watch") => "yardmaster-view",
            ("releaseevents", _) => "yardmaster-operate",
            ("runlogs", _) => "yardmaster-logs",
            ("releasefreezes", _) => "yardmaster-freeze",
            _ => return None,
        })
    }

    /// Ends a sentence that begins with "you need".
    pub fn how_to_get(&self) -> String {
        self.role().map_or_else(|| self.to_string(), |role| format!("{self}, which the role {role} gives"))
    }
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the verb {} on {}", self.verb, self.resource)?;
        if self.namespace.is_empty() { Ok(()) } else { write!(f, " in namespace {}", self.namespace) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::ReleaseActionSpec;

    fn needs(request: &str, body: Vec<u8>) -> Option<String> {
        let (method, path) = request.split_once(' ').unwrap();
        let path = path.replace('~', "/apis/yardmaster.dev/v1alpha1");
        let rights = Right::all_for(&http::Request::builder().method(method).uri(path).body(body).unwrap())?;
        let text = |it: &Right| format!("{} {}.{} {}/{}", it.verb, it.resource, it.group, it.namespace, it.name);
        Some(Vec::from_iter(rights.iter().map(text)).join(", ").replace(".yardmaster.dev", ""))
    }

    #[test]
    fn a_request_needs_what_the_api_server_would_ask_for_or_is_not_sent() {
        let cases = [
            ("GET ~/namespaces/a/releaseevents/b?", Some("get releaseevents a/b")),
            ("GET ~/releaseevents?&limit=1", Some("list releaseevents /")),
            ("GET ~/namespaces/a/runlogs?&watch=true", Some("watch runlogs a/")),
            ("PATCH ~/releasefreezes/halt", Some("patch releasefreezes /halt")),
            ("GET /api/v1/namespaces/a/secrets/b", Some("get secrets. a/b")),
            ("GET /api/v1/namespaces/a", Some("get namespaces. /a")),
            ("DELETE ~/namespaces/a/runlogs", None),
            ("PATCH ~/namespaces/a/releaseevents/b/status", None),
            ("GET ~/namespaces/a/releaseevents/..", None),
            ("GET ~/namespaces/a/releaseevents/b%2Fstatus", None),
            ("GET ~/namespaces//releaseevents", None),
            ("POST ~/namespaces/a/releaseactions", None),
            ("GET /version", None),
        ];
        for (request, expected) in cases {
            assert_eq!(needs(request, Vec::new()).as_deref(), expected, "{request}");
        }
    }

    #[test]
    fn an_action_needs_its_own_verb_on_its_release_too() {
        for (action, verb) in [(Verb::Reject, "approve"), (Verb::GoBack, "goback"), (Verb::Pause, "patch")] {
            let body = serde_json::to_vec(&ReleaseAction::new("x", ReleaseActionSpec::on_name("b", action, "ann")));
            let expected = format!("{verb} releaseevents a/b, create releaseactions a/");
            assert_eq!(needs("POST ~/namespaces/a/releaseactions", body.unwrap()), Some(expected));
        }
    }
}
