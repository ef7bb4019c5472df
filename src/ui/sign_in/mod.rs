//! Signing in with OpenID Connect's code flow. Start at [`SignIn::routes`].
//!
//! The console keeps nothing: an attempt and a session are each in encrypted [`cookies`], so any replica can serve any
//! request.

mod config;
mod cookies;
mod id_token;
mod identity;
mod provider;
mod signatures;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{RawQuery, Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum_extra::extract::CookieJar;
use jiff::Timestamp;
use reqwest::Url;

pub use self::config::ConsoleConfig;
use self::cookies::EncryptedCookies;
use self::identity::person_of;
use self::provider::{Attempt, Provider};
use super::fields::Fields;
use super::links::{REFRESH_HEADER, with_query};
use super::person::Person;
use super::problem::Problem;
use crate::api::names::{Digest, abridge};
use crate::runtime::secrets::{is_same_secret, random_token};
use crate::runtime::{backoff, text};

const SESSION: &str = "session";
/// While a browser has this cookie, only a click signs it in. The provider may still know the person, and another tab
/// would otherwise sign them in again without a word.
const SIGNED_OUT: &str = "signed-out";
const SIGNED_OUT_LIFETIME: Duration = Duration::from_secs(24 * 3600);
/// Each attempt has a cookie of its own, since several tabs may begin to sign in at the same moment.
const ATTEMPT_PREFIX: &str = "attempt-";
const ATTEMPT_LIFETIME: Duration = Duration::from_secs(600);
/// Abandoned attempts would otherwise pile up until a proxy refuses the browser's requests.
const MAX_ATTEMPTS: usize = 8;
const MAX_RETURN_ADDRESS: usize = 512;

pub struct SignIn {
    url: Url,
    provider: Provider,
    cookies: EncryptedCookies,
    secrets_folder: PathBuf,
    session_lifetime: Duration,
}

impl SignIn {
    pub fn new(config: &ConsoleConfig) -> Result<Self, String> {
        let ((url, oidc), folder) = (config.checked()?, &config.secrets_folder);
        let key = read_secret(folder, "cookie-key")?.ok_or_else(|| {
            format!(
                "{} has no cookie-key: add one to the console's Secret, from `openssl rand -hex 32`",
                folder.display()
            )
        })?;
        Ok(Self {
            provider: Provider::new(oidc, format!("{url}callback"), read_secret(folder, "ca.crt")?)?,
            cookies: EncryptedCookies::new(&key, url.scheme() == "https")?,
            secrets_folder: folder.clone(),
            session_lifetime: config.session_lifetime.0,
            url,
        })
    }

    pub fn origin(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    /// Why nobody could sign in now.
    pub async fn check_provider(&self) -> Result<(), String> {
        self.provider.check().await
    }

    pub fn routes(self: Arc<Self>) -> Router {
        Router::new()
            .route("/sign-in", get(begin))
            .route("/callback", get(finish))
            .route("/sign-out", post(sign_out))
            .with_state(self)
    }

    pub fn person_of(&self, headers: &HeaderMap) -> Option<Person> {
        self.cookies.get(&CookieJar::from_headers(headers), SESSION, Timestamp::now())
    }

    /// `None` if the person has more groups than fit.
    pub fn with_session(&self, jar: CookieJar, person: &Person) -> Option<CookieJar> {
        let jar = self.cookies.remove(jar, SIGNED_OUT);
        self.cookies.put(jar, SESSION, person, Timestamp::now().checked_add(self.session_lifetime).ok()?)
    }

    /// The answer to a request without a session. Only a person who opens a page is sent on at once.
    pub fn ask_to_sign_in(&self, request: &Request) -> Response {
        let address = with_query(&format!("{}sign-in", self.url), [("return", &*request.uri().to_string())]);
        if self.cookies.get::<()>(&CookieJar::from_headers(request.headers()), SIGNED_OUT, Timestamp::now()).is_some() {
            return Problem::forbidden("You have signed out.").with_link("Sign in", address).into_response();
        }
        let message = match request.method().is_safe() {
            true if !request.headers().contains_key(REFRESH_HEADER) => return Redirect::to(&address).into_response(),
            true => "Your session has ended.",
            false => "Your session has ended, so nothing was done.",
        };
        Problem::new(StatusCode::UNAUTHORIZED, message).with_link("Sign in", address).into_response()
    }

    async fn person_for(&self, query: &Fields, attempt: &Attempt) -> Result<Person, Problem> {
        let issuer = &self.provider.oidc.issuer_url;
        if query.is_set("error") {
            let answer = abridge(&format!("{} {}", query.get("error"), query.get("error_description")), 256);
            return Err(failure(StatusCode::FORBIDDEN, &format!("the provider answers {}", answer.trim())));
        } else if query.optional("iss").is_some_and(|named| named != *issuer) {
            return Err(failure(StatusCode::FORBIDDEN, "the answer comes from another provider"));
        }
        let unavailable = |why: String| failure(StatusCode::SERVICE_UNAVAILABLE, &why);
        // It is read for each sign-in, so that a rotation needs no restart.
        let secret = read_secret(&self.secrets_folder, "client-secret").map_err(unavailable)?;
        let claims =
            self.provider.claims_for(query.get("code"), attempt, secret.as_deref()).await.map_err(unavailable)?;
        person_of(&claims, &self.provider.oidc).map_err(|why| failure(StatusCode::FORBIDDEN, &why))
    }
}

async fn begin(State(it): State<Arc<SignIn>>, jar: CookieJar, RawQuery(query): RawQuery) -> Result<Response, Problem> {
    let return_to = local_address(&it.url, Fields::parse(query.unwrap_or_default().as_bytes()).get("return"));
    let attempt = Attempt { state: random_token()?, nonce: random_token()?, verifier: random_token()?, return_to };
    let unavailable =
        |why: &str| failure(StatusCode::SERVICE_UNAVAILABLE, why).with_link("Try again", attempt.return_to.clone());
    let address = it.provider.authorization_url(&attempt).await.map_err(|why| unavailable(&why))?;
    let surplus = it.cookies.names(&jar, ATTEMPT_PREFIX).into_iter().skip(MAX_ATTEMPTS - 1);
    let jar = surplus.fold(jar, |jar, name| it.cookies.remove(jar, &name));
    let expires = Timestamp::now().checked_add(ATTEMPT_LIFETIME).ok();
    let jar = expires.and_then(|expires| it.cookies.put(jar, &attempt_cookie(&attempt.state), &attempt, expires));
    Ok((jar.ok_or_else(|| unavailable("the console cannot make a cookie"))?, Redirect::to(address.as_str()))
        .into_response())
}

async fn finish(State(it): State<Arc<SignIn>>, jar: CookieJar, RawQuery(query): RawQuery) -> Result<Response, Problem> {
    let query = Fields::parse(query.unwrap_or_default().as_bytes());
    let name = attempt_cookie(query.get("state"));
    let attempt = it.cookies.get::<Attempt>(&jar, &name, Timestamp::now());
    let attempt = attempt.filter(|it| is_same_secret(query.get("state"), &it.state)).ok_or_else(|| {
        failure(StatusCode::FORBIDDEN, "this attempt is used up or over ten minutes old, or began in another browser")
    })?;
    let jar = it.cookies.remove(jar, &name);
    let signed_in = it.person_for(&query, &attempt).await.and_then(|person| {
        let too_many =
            format!("your {} groups do not fit in a cookie: have the provider send fewer", person.groups.len());
        let jar = it.with_session(jar.clone(), &person).ok_or_else(|| failure(StatusCode::FORBIDDEN, &too_many))?;
        tracing::info!(user = person.name, "signed in");
        Ok(jar)
    });
    Ok(match signed_in {
        Ok(jar) => (jar, Redirect::to(&attempt.return_to)).into_response(),
        Err(problem) => {
            tracing::warn!("{}", problem.message);
            (jar, problem.with_link("Try again", attempt.return_to)).into_response()
        }
    })
}

async fn sign_out(State(it): State<Arc<SignIn>>, jar: CookieJar) -> impl IntoResponse {
    let message = "You have signed out of the console. You may still be signed in at your provider.";
    let (jar, expires) = (it.cookies.remove(jar, SESSION), backoff::after(Timestamp::now(), SIGNED_OUT_LIFETIME));
    let jar = it.cookies.put(jar.clone(), SIGNED_OUT, &(), expires).unwrap_or(jar);
    (jar, Problem::new(StatusCode::OK, message).with_link("Sign in", format!("{}sign-in", it.url)))
}

fn attempt_cookie(state: &str) -> String {
    ATTEMPT_PREFIX.chars().chain(Digest::of(&[state]).chars().take(8)).collect()
}

fn failure(status: StatusCode, why: &str) -> Problem {
    Problem::new(status, format!("You are not signed in: {why}.")).with_link("Try again", "/".to_owned())
}

/// `wanted` as a whole address, if it is one of the console's pages, or else Home.
fn local_address(console: &Url, wanted: &str) -> String {
    let is_local = |url: &Url| url.as_str().starts_with(console.as_str()) && url.as_str().len() <= MAX_RETURN_ADDRESS;
    console.join(wanted).ok().filter(is_local).unwrap_or_else(|| console.clone()).into()
}

/// `None` if there is no such file. Space around the text, such as the line end that `echo` adds, is dropped.
fn read_secret(folder: &Path, name: &str) -> Result<Option<String>, String> {
    match std::fs::read(folder.join(name)) {
        Ok(bytes) => Ok(Some(
            text::decode(&bytes).ok_or(format!("{name} in the console's Secret is not text"))?.trim().to_owned(),
        )),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(format!("cannot read {}: {error}", folder.join(name).display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_person_returns_only_to_a_page_of_the_console() {
        let console = Url::parse("https://ym.test").unwrap();
        assert_eq!(local_address(&console, "/releases/a/b?x=1"), "https://ym.test/releases/a/b?x=1");
        let elsewhere = [
            "//other.test",
            "/\\other.test",
            "/\t/other.test",
            "https://other.test",
            "https://ym.test.other.test/",
            "https://ym.test@other.test/",
            "https://ym.test:444/",
            "http://ym.test/",
            "javascript:alert(1)",
            "blob:https://ym.test/1",
            &"/a".repeat(300),
        ];
        for wanted in elsewhere {
            assert_eq!(local_address(&console, wanted), "https://ym.test/", "{wanted}");
        }
    }
}
