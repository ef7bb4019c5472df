//! A stand-in for the API server of a worker that has Tekton, and no runs, nodes or pods. A thousand of these fit where
//! three real ones do.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, Uri};
use http_body::Frame;
use http_body_util::StreamBody;
use kube::client::Body;
use serde_json::{Value, json};

pub fn client(name: &str) -> kube::Client {
    let name = name.to_owned();
    let serve = move |request: Request<Body>| {
        let (delay, text) = match watch_length(request.uri()) {
            Some(length) => (length, String::new()),
            None => (Duration::ZERO, object_at(request.uri().path(), &name).to_string()),
        };
        let body = futures::stream::once(async move {
            tokio::time::sleep(delay).await;
            Ok::<_, Infallible>(Frame::data(Bytes::from(text)))
        });
        let mut reply = Response::new(StreamBody::new(body));
        if request.method() != Method::GET {
            *reply.status_mut() = StatusCode::METHOD_NOT_ALLOWED;
        }
        std::future::ready(Ok::<_, Infallible>(reply))
    };
    kube::Client::new(tower::service_fn(serve), "default")
}

fn watch_length(address: &Uri) -> Option<Duration> {
    let (_, seconds) = form_urlencoded::parse(address.query()?.as_bytes()).find(|(key, _)| key == "timeoutSeconds")?;
    seconds.parse().ok().map(Duration::from_secs)
}

fn object_at(path: &str, cluster: &str) -> Value {
    let tekton = json!({"name": "tekton.dev", "versions": [{"version": "v1"}]});
    match path {
        "/version" => json!({"gitVersion": "stand-in"}),
        "/apis" => json!({"groups": [tekton]}),
        "/apis/tekton.dev" => tekton,
        "/api/v1/namespaces/kube-system" => json!({"metadata": {"uid": cluster}}),
        _ => json!({"metadata": {"resourceVersion": "1"}, "items": []}),
    }
}
