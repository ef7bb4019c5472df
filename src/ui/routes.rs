//! The server: its routes, and what every request passes on its way to them.

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tower::Layer;

use super::access::{AccessControl, Base, Login, grant_access};
use super::board::{SharedBoard, spawn_watches};
use super::dialogs::{self, go_back, halt, log, new_release, unpin};
use super::layout::problem_page;
use super::pages::{fleet, home, release, service, services, timeline};
use super::problem::Problem;
use super::security::{check_request, set_headers};
use crate::runtime::object_watch::Watcher;

/// No release is larger.
const MAX_FORM_BYTES: usize = 1 << 20;

pub struct Site {
    pub login: Login,
    pub watcher: Watcher,
    /// Empty for all namespaces.
    pub namespace: String,
    pub hub_namespace: String,
}

/// Every route that shows or changes anything. A test reads them from this file, and tries each without rights.
fn pages() -> Router {
    Router::new()
        .route("/", get(home::show))
        .route("/services", get(services::show))
        .route("/services/{namespace}/history", get(service::show))
        .route("/services/{namespace}/go-back", get(go_back::show).post(go_back::submit))
        .route("/services/{namespace}/unpin", get(unpin::show).post(unpin::submit))
        .route("/timeline", get(timeline::show))
        .route("/fleet", get(fleet::show))
        .route("/halt", get(halt::show).post(halt::submit))
        .route("/new", get(new_release::show).post(new_release::submit))
        .route("/releases/{namespace}/{name}", get(release::show))
        .route("/releases/{namespace}/{name}/log", get(log::show).post(log::submit))
        .route("/releases/{namespace}/{name}/{action}", get(dialogs::show).post(dialogs::submit))
        .layer(DefaultBodyLimit::max(MAX_FORM_BYTES))
}

/// Once `stop` is cancelled, this returns when the requests under way are answered.
pub async fn serve(listener: TcpListener, site: Site, stop: CancellationToken) -> std::io::Result<()> {
    let Site { login, watcher, namespace, hub_namespace } = site;
    let shared = Arc::<SharedBoard>::default();
    let _watches = spawn_watches(&shared, &watcher, &namespace, &hub_namespace);
    let (public, origin) = match &login {
        Login::Provider(sign_in) => {
            (assets().merge(probes(shared.clone())).merge(sign_in.clone().routes()), Some(sign_in.origin()))
        }
        Login::Token { .. } => (assets(), None),
    };
    let control = Arc::new(AccessControl::new(login, shared, watcher.client, hub_namespace));
    let all = public.fallback_service(from_fn_with_state(control, grant_access).layer(pages()));
    let all = all.layer(from_fn_with_state(origin, check_and_finish));
    axum::serve(listener, all).with_graceful_shutdown(stop.cancelled_owned()).await
}

fn assets() -> Router {
    let asset = |kind: &'static str, body: &'static str| get(async move || ([(header::CONTENT_TYPE, kind)], body));
    Router::new()
        .route("/board.css", asset("text/css; charset=utf-8", include_str!("assets/board.css")))
        .route("/board.js", asset("text/javascript; charset=utf-8", include_str!("assets/board.js")))
        .route("/icon.svg", asset("image/svg+xml", include_str!("assets/icon.svg")))
}

/// The provider has no say in readiness: people who are signed in can do without it.
fn probes(shared: Arc<SharedBoard>) -> Router {
    let readiness = async move || match shared.board.read().releases.is_synced() {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "starting: reading the management cluster\n"),
    };
    Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(readiness))
}

async fn check_and_finish(State(origin): State<Option<String>>, request: Request, next: Next) -> Response {
    let mut response = match check_request(request.method(), request.headers(), origin.as_deref()) {
        Err(problem) => problem.into_response(),
        Ok(()) if request.method().is_safe() => next.run(request).await,
        // A write of several steps must not stop halfway if a phone loses its connection.
        Ok(()) => tokio::spawn(next.run(request)).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR).into_response(),
    };
    if let Some(problem) = problem_of(&response) {
        let base = response.extensions().get::<Base>().map_or("/", |base| &base.0);
        let page = Html(problem_page(&problem, base).into_string());
        let mut head = response.into_parts().0;
        [header::CONTENT_TYPE, header::CONTENT_LENGTH].iter().for_each(|name| _ = head.headers.remove(name));
        response = (head, page).into_response();
    }
    set_headers(response.headers_mut());
    response
}

/// Also for a request that the router has refused in its own words.
fn problem_of(response: &Response) -> Option<Problem> {
    let is_a_page =
        response.headers().get(header::CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"text/html"));
    let of_the_router =
        (response.status().is_client_error() && !is_a_page).then(|| Problem::of_status(response.status()));
    response.extensions().get().cloned().or(of_the_router)
}
