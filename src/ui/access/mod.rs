//! Who may see and do what. Start at [`Access`].
//!
//! The routes have no state. The caches and the client are private to this file, so a route reaches them only through
//! the `Access` that [`grant_access`] gives it, and every method of that asks Kubernetes' RBAC first.

mod reviews;
mod right;
mod visible;

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use tokio::sync::watch;

use self::reviews::{Reviews, Subject};
pub use self::right::Right;
use self::visible::Readable;
pub use self::visible::Visible;
use super::board::SharedBoard;
use super::problem::Problem;
use super::sign_in::SignIn;
use crate::api::names::is_safe_in_a_path;
use crate::api::{DeploymentRecord, ReleaseAction, ReleaseCalendar, ReleaseEvent, ReleaseFreeze, Verb, WorkerCluster};
use crate::operations::client::NamespacedClient;
use crate::operations::lookup::StaticKind;
use crate::runtime::client::{ApiError, Client, RequestCheck};
use crate::runtime::object::Key;
use crate::runtime::secrets::is_same_secret;

/// For one page. A person with hundreds of namespaces to check would otherwise fill the queue for everyone else.
const REVIEWS_AT_ONCE: usize = 8;

/// How a request shows who sends it.
pub enum Login {
    /// The client has this user's own credentials, and every address begins with the token. A cookie would also go to
    /// other users' servers on the same machine.
    Token { token: String, user: String },
    /// The client has the console's account, and people sign in.
    Provider(Arc<SignIn>),
}

pub struct AccessControl {
    login: Login,
    shared: Arc<SharedBoard>,
    client: Client,
    hub_namespace: String,
    reviews: Reviews,
}

impl AccessControl {
    pub fn new(login: Login, shared: Arc<SharedBoard>, client: Client, hub_namespace: String) -> Self {
        Self { login, shared, reviews: Reviews::new(&client), client, hub_namespace }
    }

    /// Takes the token out of the request's address, if it has one.
    fn identify(&self, request: &mut Request) -> Result<(Subject, String), Box<Response>> {
        match &self.login {
            Login::Provider(sign_in) => {
                let person = sign_in.person_of(request.headers()).ok_or_else(|| sign_in.ask_to_sign_in(request))?;
                Ok((Subject::other(person.clone()), person.name))
            }
            Login::Token { token, user } => {
                let address = request.uri().path_and_query().map_or("", |it| it.as_str()).trim_start_matches('/');
                let (given, rest) = address.split_once('/').unwrap_or((address, ""));
                let rest = format!("/{rest}").parse().ok().filter(|_| is_same_secret(given, token));
                let advice = "Open the address that yardmaster printed. It has a token, which is new at every start.";
                *request.uri_mut() = rest.ok_or_else(|| Problem::forbidden(advice).into_response())?;
                Ok((Subject::Client, user.clone()))
            }
        }
    }
}

/// The address that a response's links are relative to. Only a person who has access is told.
#[derive(Clone)]
pub struct Base(pub String);

/// Passes a request on only if it is known who sends it.
pub async fn grant_access(State(control): State<Arc<AccessControl>>, mut request: Request, next: Next) -> Response {
    let (subject, user) = match control.identify(&mut request) {
        Ok(identified) => identified,
        Err(refusal) => return *refusal,
    };
    let access = Access { control, subject: Arc::new(subject), user };
    let base = Base(access.base());
    request.extensions_mut().insert(access);
    (axum::Extension(base), next.run(request).await).into_response()
}

/// What one person may see and do.
#[derive(Clone)]
pub struct Access {
    control: Arc<AccessControl>,
    subject: Arc<Subject>,
    user: String,
}

impl Access {
    pub fn user(&self) -> &str {
        &self.user
    }

    pub fn has_signed_in(&self) -> bool {
        matches!(self.control.login, Login::Provider(_))
    }

    pub fn base(&self) -> String {
        match &self.control.login {
            Login::Token { token, .. } => format!("/{token}/"),
            Login::Provider(_) => "/".to_owned(),
        }
    }

    /// For deciding what to show and to offer. [`Self::client_in`] asks again before it writes.
    pub async fn may(&self, right: &Right) -> Result<bool, Problem> {
        let ask = async |right: &Right| self.control.reviews.recent(&self.subject, right).await.map_err(unknown_rights);
        // An answer for all names serves every other object too.
        Ok(ask(&right.clone().named("")).await? || !right.name.is_empty() && ask(right).await?)
    }

    pub async fn require(&self, right: &Right) -> Result<(), Problem> {
        self.may(right).await?.then_some(()).ok_or_else(|| lacking(right))
    }

    /// A right that the person would need to take the action, and does not have.
    pub async fn lacks_for(&self, action: Verb, namespace: &str, release: &str) -> Result<Option<Right>, Problem> {
        let to_create = (!action.is_only_a_record()).then(|| Right::to::<ReleaseAction>("create", namespace));
        for right in [Right::to_take(action, namespace, release)].into_iter().chain(to_create) {
            if !self.may(&right).await? {
                return Ok(Some(right));
            }
        }
        Ok(None)
    }

    pub async fn require_for(&self, action: Verb, namespace: &str, release: &str) -> Result<(), Problem> {
        self.lacks_for(action, namespace, release).await?.map_or(Ok(()), |right| Err(lacking(&right)))
    }

    /// Those of `namespaces` in which the person may `verb` the kind.
    pub async fn namespaces_allowing<K: StaticKind>(
        &self,
        verb: &str,
        namespaces: BTreeSet<String>,
    ) -> Result<BTreeSet<String>, Problem> {
        if namespaces.is_empty() || self.may(&Right::to::<K>(verb, "")).await? {
            return Ok(namespaces);
        }
        let rights = Vec::from_iter(namespaces.iter().map(|namespace| Right::to::<K>(verb, namespace)));
        Ok(self.allowed(rights).await?.map(|right| right.namespace).collect())
    }

    async fn allowed(&self, rights: Vec<Right>) -> Result<impl Iterator<Item = Right> + use<>, Problem> {
        let questions = futures::stream::iter(Vec::from_iter(rights.iter().map(|right| self.may(right))));
        let answers: Vec<_> = questions.buffered(REVIEWS_AT_ONCE).try_collect().await?;
        Ok(rights.into_iter().zip(answers).filter_map(|(right, is_allowed)| is_allowed.then_some(right)))
    }

    pub async fn visible(&self) -> Result<Visible, Problem> {
        let all = Readable::everything_on(&self.control.shared.board.read());
        let releases = self.namespaces_allowing::<ReleaseEvent>("list", all.releases).await?;
        let records = self.namespaces_allowing::<DeploymentRecord>("list", all.records).await?;
        let calendars = self.namespaces_allowing::<ReleaseCalendar>("list", all.calendars).await?;
        let others = all.shared_calendars.iter().filter(|key| !calendars.contains(&key.namespace));
        let others =
            Vec::from_iter(others.map(|key| Right::to::<ReleaseCalendar>("get", &key.namespace).named(&key.name)));
        let shared = self.allowed(others).await?.map(|it| Key::new(&it.namespace, &it.name));
        let readable = Readable {
            releases,
            records,
            calendars,
            shared_calendars: shared.collect(),
            workers: self.may(&Right::to::<WorkerCluster>("list", "")).await?,
            freezes: self.may(&Right::to::<ReleaseFreeze>("list", "")).await?,
        };
        Ok(Visible::of(&self.control.shared.board.read(), &readable, Timestamp::now()))
    }

    /// Only the freezes. This takes one review, however many namespaces there are.
    pub async fn visible_freezes(&self) -> Result<Visible, Problem> {
        let freezes = self.may(&Right::to::<ReleaseFreeze>("list", "")).await?;
        Ok(Visible::of(
            &self.control.shared.board.read(),
            &Readable { freezes, ..Readable::default() },
            Timestamp::now(),
        ))
    }

    /// Says when [`Self::visible`] may have changed.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.control.shared.changes.subscribe()
    }

    /// A client that can do just what the person could do with kubectl. An empty `namespace` is for the whole fleet.
    pub fn client_in(&self, namespace: &str) -> Result<NamespacedClient, Problem> {
        if !namespace.is_empty() && !is_safe_in_a_path(namespace) {
            return Err(Problem::not_found("No namespace has such a name."));
        }
        let (client, on_behalf_of) = match *self.subject {
            Subject::Client => (self.control.client.clone(), None),
            Subject::Other(..) => (self.control.client.checked_by(Arc::new(self.clone())), Some(self.user.clone())),
        };
        let (namespace, hub_namespace) = (namespace.to_owned(), self.control.hub_namespace.clone());
        Ok(NamespacedClient { client, namespace, hub_namespace, on_behalf_of })
    }
}

#[async_trait::async_trait]
impl RequestCheck for Access {
    async fn check(&self, request: &http::Request<Vec<u8>>) -> Result<(), ApiError> {
        let refusal = |message| ApiError::Refused { code: 403, message, missing: None };
        let rights = Right::all_for(request).ok_or_else(|| refusal("the console makes no such request".to_owned()))?;
        let (reviews, is_a_write) = (&self.control.reviews, !request.method().is_safe());
        for right in &rights {
            let is_allowed = match is_a_write {
                true => reviews.current(&self.subject, right).await?,
                false => reviews.recent(&self.subject, right).await?,
            };
            if !is_allowed {
                return Err(refusal(format!("you need {}", right.how_to_get())));
            }
        }
        if let Some(right) = rights.first().filter(|_| is_a_write) {
            tracing::info!(user = self.user, object = right.name, "using {right} for a person");
        }
        Ok(())
    }
}

fn lacking(right: &Right) -> Problem {
    Problem::forbidden(format!("You need {}.", right.how_to_get()))
}

fn unknown_rights(error: ApiError) -> Problem {
    let message = format!("The management cluster does not say what you may see, so nothing is shown: {error}");
    Problem::new(StatusCode::SERVICE_UNAVAILABLE, message)
}
