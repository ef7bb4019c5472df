//! Passing the hub's requests to the agent's own API server, as the agent's own account.

use bytes::Bytes;
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderName, Request, Response};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;

use crate::runtime::client::cause;
use crate::tunnel::multiplex::{Body, boxed};

/// All other headers are dropped, and with them any way to act as someone else or to open another protocol.
const PASSED_HEADERS: [HeaderName; 3] = [ACCEPT, ACCEPT_ENCODING, CONTENT_TYPE];

/// A little more than an API server accepts.
const MAX_REQUEST_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct ApiServer(kube::Client);

impl ApiServer {
    pub fn new(mut config: kube::Config) -> kube::Result<Self> {
        // A compressed reply stays so until it reaches the hub.
        (config.default_retry, config.disable_compression) = (false, true);
        kube::Client::try_from(config).map(Self)
    }

    pub async fn forward(self, request: Request<Incoming>) -> Result<Response<Body>, String> {
        let (head, body) = request.into_parts();
        let body = Limited::new(body, MAX_REQUEST_BYTES).collect().await;
        let body = body.map_err(|error| format!("its agent cannot read the request: {error}"))?.to_bytes();
        let request = for_api_server(&head, body).ok_or("its agent takes only requests for a path")?;
        let reply = self.0.send(request.map(Into::into)).await;
        Ok(reply
            .map_err(|error| format!("its agent gets no answer from the API server: {}", cause(&error)))?
            .map(boxed))
    }
}

/// The request has no host, so that the client gives it the API server's.
fn for_api_server(head: &Parts, body: Bytes) -> Option<Request<Bytes>> {
    let path = head.uri.path_and_query().filter(|path| path.as_str().starts_with('/'))?;
    let passed = head.headers.iter().filter(|(name, _)| PASSED_HEADERS.contains(name));
    let request = Request::builder().method(&head.method).uri(path.clone());
    passed.fold(request, |request, (name, value)| request.header(name, value)).body(body).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forwarded(uri: &str) -> Option<Request<Bytes>> {
        let names = ["Authorization", "Impersonate-User", "Impersonate-Extra-a", "X-Remote-User", "Host", "Upgrade"];
        let request = names.into_iter().chain(["Accept"]).fold(Request::get(uri), |it, name| it.header(name, "a"));
        for_api_server(&request.body(()).unwrap().into_parts().0, Bytes::new())
    }

    #[test]
    fn a_request_keeps_neither_its_host_nor_anyones_identity() {
        let request = forwarded("https://elsewhere.example.com/api/v1/pods?limit=1").unwrap();
        assert_eq!(request.uri(), "/api/v1/pods?limit=1");
        assert_eq!(Vec::from_iter(request.headers().keys()), [ACCEPT]);
        assert_eq!(forwarded("https://a//elsewhere.example.com/").unwrap().uri().host(), None);
        assert!(forwarded("elsewhere.example.com:443").is_none() && forwarded("*").is_none());
    }
}
