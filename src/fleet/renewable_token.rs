//! A bearer token that can be replaced while a client is in use, so that a renewal reopens no connection and no watch.

use http::header::AUTHORIZATION;
use http::{HeaderValue, Request};
use kube::client::Body;
use tokio::sync::watch;
use tower::ServiceBuilder;
use tower::util::BoxService;

use crate::runtime::client::HttpStack;

#[derive(Clone, Default)]
pub struct RenewableToken(watch::Sender<Option<HeaderValue>>);

impl RenewableToken {
    pub fn set(&self, token: Option<String>) {
        let mut header = token.and_then(|token| HeaderValue::try_from(format!("Bearer {token}")).ok());
        header.iter_mut().for_each(|header| header.set_sensitive(true));
        self.0.send_replace(header);
    }

    /// Makes each request of `stack` carry the token of that moment.
    pub fn add_to(&self, stack: HttpStack) -> HttpStack {
        let current = self.0.subscribe();
        let authorize = move |mut request: Request<Body>| {
            request.headers_mut().extend(current.borrow().clone().map(|header| (AUTHORIZATION, header)));
            request
        };
        stack.with_layer(&ServiceBuilder::new().layer(BoxService::layer()).map_request(authorize))
    }
}
