//! One request for a page: who asks, from which time zone, and what they see.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Redirect, Response};
use axum_extra::extract::CookieJar;
use futures::TryFutureExt;
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep_until, timeout};

use super::access::{Access, Right, Visible};
use super::fields::Fields;
use super::links::REFRESH_HEADER;
use super::problem::Problem;
use crate::api::names::is_safe_in_a_path;
use crate::api::{ReleaseEvent, ReleaseFreeze};
use crate::operations::lookup;
use crate::runtime::object::Key;

/// A page is refreshed this often even if no object changes, so that its ages and the person's rights stay current.
const TICK_SECONDS: i64 = 10;

/// A page that waits looks at the caches at most this often, however fast they change.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// How long a watch may take to bring an object that was just created.
const CACHE_DELAY: Duration = Duration::from_secs(2);

/// The script sets it.
const ZONE_COOKIE: &str = "yardmaster-zone";

pub struct Visit {
    pub access: Access,
    pub query: Fields,
    /// The page's own address, relative to the base.
    address: String,
    zone: TimeZone,
    /// For a refresh: the version that the browser has.
    shown: Option<String>,
}

/// All that a page is a function of, beside its query.
pub struct View {
    pub visible: Visible,
    pub now: Zoned,
    pub user: String,
    pub has_signed_in: bool,
    pub may_halt: bool,
    pub base: String,
    pub address: String,
    /// Changes whenever the page may have.
    pub version: String,
}

impl<S: Sync> FromRequestParts<S> for Visit {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let access = parts.extensions.get().cloned().ok_or(Problem::of_status(StatusCode::FORBIDDEN))?;
        let zone =
            CookieJar::from_headers(&parts.headers).get(ZONE_COOKIE).and_then(|it| TimeZone::get(it.value()).ok());
        Ok(Self {
            access,
            query: Fields::parse(parts.uri.query().unwrap_or_default().as_bytes()),
            address: format!(".{}", parts.uri.path_and_query().map_or("/", |it| it.as_str())),
            zone: zone.unwrap_or_else(TimeZone::system),
            shown: parts.headers.get(REFRESH_HEADER).and_then(|it| it.to_str().ok()).map(str::to_owned),
        })
    }
}

impl Visit {
    pub fn is_refresh(&self) -> bool {
        self.shown.is_some()
    }

    pub async fn view(&self) -> Result<View, Problem> {
        self.view_of(|_| {}).await
    }

    /// A view of what `narrow` leaves. For a refresh, this waits until that differs from what the browser has.
    pub async fn view_of(&self, narrow: impl Fn(&mut Visible)) -> Result<View, Problem> {
        let read = || {
            self.access.visible().map_ok(|mut visible| {
                narrow(&mut visible);
                visible
            })
        };
        self.view_from(read).await
    }

    /// A view of the release's name. It has the release itself if the person may see it, however old it is.
    pub async fn view_of_release(&self, release: &Key) -> Result<View, Problem> {
        self.view_with(release, |visible| visible.keep_name_of(release)).await
    }

    /// Like [`Self::view_of`], but reads `release` from the cluster if the board does not keep it whole.
    pub async fn view_with(&self, release: &Key, narrow: impl Fn(&mut Visible)) -> Result<View, Problem> {
        let (fetched, narrow) = (&OnceCell::new(), &narrow);
        let read = || async move {
            let mut visible = self.access.visible().await?;
            if visible.release(release).is_none() {
                visible.releases.extend(fetched.get_or_try_init(|| self.read_retired(release)).await?.clone());
            }
            narrow(&mut visible);
            Ok(visible)
        };
        self.view_from(read).await
    }

    /// `None` also if the person may not see it.
    pub async fn read_retired(&self, release: &Key) -> Result<Option<Arc<ReleaseEvent>>, Problem> {
        let (namespace, name) = (&release.namespace, &release.name);
        if !is_safe_in_a_path(namespace) || !self.access.may(&Right::to::<ReleaseEvent>("list", namespace)).await? {
            return Ok(None);
        }
        let found = lookup::try_get::<ReleaseEvent>(&self.access.client_in(namespace)?.client, namespace, name).await;
        match found {
            Err(error) if error.code() == Some(403) => Ok(None),
            Err(error) => Err(Problem::new(StatusCode::BAD_GATEWAY, format!("Cannot read the release: {error}"))),
            Ok(found) => Ok(found.filter(|release| release.is_retired())),
        }
    }

    pub async fn view_of_freezes(&self) -> Result<View, Problem> {
        self.view_from(|| self.access.visible_freezes()).await
    }

    async fn view_from<F>(&self, read: impl Fn() -> F) -> Result<View, Problem>
    where
        F: Future<Output = Result<Visible, Problem>>,
    {
        let mut changes = self.access.changes();
        loop {
            let next_check = Instant::now() + CHECK_INTERVAL;
            changes.mark_unchanged();
            let visible = read().await?;
            let now = Timestamp::now().to_zoned(self.zone.clone());
            let version = self.version(&visible, &now);
            if self.shown.as_ref() != Some(&version) {
                return self.with_person(visible, now, version).await;
            }
            drop(visible);
            let to_tick = TICK_SECONDS - now.timestamp().as_second() % TICK_SECONDS;
            let _ = timeout(Duration::from_secs(to_tick.unsigned_abs()), changes.changed()).await;
            sleep_until(next_check).await;
        }
    }

    fn version(&self, visible: &Visible, now: &Zoned) -> String {
        let mut hasher = DefaultHasher::new();
        visible.hash_versions(&mut hasher);
        (now.timestamp().as_second() / TICK_SECONDS, self.zone.iana_name()).hash(&mut hasher);
        format!("{:x}", hasher.finish())
    }

    async fn with_person(&self, visible: Visible, now: Zoned, version: String) -> Result<View, Problem> {
        let access = &self.access;
        Ok(View {
            may_halt: access.may(&Right::to::<ReleaseFreeze>("create", "")).await?,
            user: access.user().to_owned(),
            has_signed_in: access.has_signed_in(),
            base: access.base(),
            address: self.address.clone(),
            visible,
            now,
            version,
        })
    }

    /// Sends the browser on to `address`, which is relative to the base.
    pub fn redirect(&self, address: &str) -> Response {
        Redirect::to(&format!("{}{address}", self.access.base())).into_response()
    }

    /// Waits briefly for the caches to have a new release, so that its page does not begin by denying it.
    pub async fn until_cached(&self, release: &Key) {
        let mut changes = self.access.changes();
        let is_missing = |visible: Visible| visible.release(release).is_none();
        let cached =
            async { while self.access.visible().await.is_ok_and(is_missing) && changes.changed().await.is_ok() {} };
        let _ = timeout(CACHE_DELAY, cached).await;
    }
}
