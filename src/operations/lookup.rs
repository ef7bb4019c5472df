//! Reading and watching objects for a person, with errors that say what to do.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use kube::{Resource, ResourceExt};
use prometheus::IntCounter;

use super::error::Error;
use crate::api::ReleaseEvent;
pub use crate::api::names::suggestion;
use crate::api::names::{is_safe_in_a_path, nearest};
use crate::retired;
use crate::runtime::client::{ApiError, Client, Selector};
use crate::runtime::object::{Key, Object};
use crate::runtime::object_watch::Watcher;
use crate::runtime::text::escape_controls;
use crate::runtime::watch::Change;

/// The server ends each watch after this long, so a connection that has gone silent is noticed.
const WATCH_PERIOD: Duration = Duration::from_secs(20);

const RETRY_DELAY: Duration = Duration::from_secs(1);

/// A kind whose group, version and plural are known at compile time.
pub trait StaticKind: Object + Resource<DynamicType = ()> {}
impl<K: Object + Resource<DynamicType = ()>> StaticKind for K {}

/// For `map_err`: turns an API error into "cannot `step`: …", with a likely fix.
pub fn failed_to(step: impl std::fmt::Display) -> impl FnOnce(ApiError) -> Error {
    move |error| {
        let fix = match error.code() {
            Some(404) if error.missing().is_none() => ". Is Yardmaster installed there? See `yardmaster check`",
            Some(401) => ". Log in again",
            None => ". Check that the cluster is up, and that --context names the right one",
            _ => "",
        };
        format!("cannot {step}: {error}{fix}").into()
    }
}

pub async fn list<K: StaticKind>(client: &Client, namespace: &str, selector: Selector) -> Result<Vec<Arc<K>>, Error> {
    client.objects::<K>(namespace).pages(selector).all().await.map_err(failed_to(format!("list {}", K::plural(&()))))
}

/// The releases that are not retired, which include the newest of each name.
pub async fn current_releases(client: &Client, namespace: &str) -> Result<Vec<Arc<ReleaseEvent>>, Error> {
    list(client, namespace, retired::current()).await
}

/// Like [`current_releases`], but `None` if the user may not list them.
pub async fn current_releases_if_permitted(
    client: &Client,
    namespace: &str,
) -> Result<Option<Vec<Arc<ReleaseEvent>>>, Error> {
    let listed = client.objects::<ReleaseEvent>(namespace).pages(retired::current()).all().await;
    unless_forbidden(listed).map_err(failed_to("list releaseevents"))
}

/// A command may do without what the user may not read. Any other failure must not pass for an empty answer.
fn unless_forbidden<T>(read: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match read {
        Err(error) if error.code() == Some(403) => Ok(None),
        read => read.map(Some),
    }
}

/// Those of the releases that match `selector` which are not retired, or have this release name.
pub async fn releases_with_past_of(
    client: &Client,
    (namespace, name): (&str, &str),
    selector: &str,
) -> Result<Vec<Arc<ReleaseEvent>>, Error> {
    // In this order, a release that is retired meanwhile is not missed.
    let current = list::<ReleaseEvent>(client, namespace, retired::current().and_labels(selector)).await?;
    let past = list(client, namespace, retired::belonging_to(name).and_labels(selector)).await?;
    Ok(BTreeMap::from_iter(current.into_iter().chain(past).map(|it| (it.key(), it))).into_values().collect())
}

pub async fn get<K: StaticKind>(client: &Client, namespace: &str, name: &str) -> Result<Option<Arc<K>>, Error> {
    try_get(client, namespace, name).await.map_err(failed_to(format!("read {} {name}", K::kind(&()))))
}

/// Like [`get`], for a caller that has its own words for an error. No object has a name that is unsafe in a path.
pub async fn try_get<K: StaticKind>(client: &Client, namespace: &str, name: &str) -> Result<Option<Arc<K>>, ApiError> {
    if !is_safe_in_a_path(name) || !(namespace.is_empty() || is_safe_in_a_path(namespace)) {
        return Ok(None);
    }
    client.objects::<K>(namespace).get(name).await
}

/// Like [`get`], but a missing object is an error.
pub async fn require<K: StaticKind>(client: &Client, namespace: &str, name: &str) -> Result<Arc<K>, Error> {
    match get(client, namespace, name).await? {
        Some(object) => Ok(object),
        None => Err(not_found_message::<K>(client, namespace, name).await.into()),
    }
}

/// Suggests a similar name, or another namespace that has the object.
pub async fn not_found_message<K: StaticKind>(client: &Client, namespace: &str, name: &str) -> String {
    let mut known = list::<K>(client, namespace, retired::current()).await.unwrap_or_default();
    known.sort_by_key(|object| std::cmp::Reverse(object.creation_timestamp()));
    let mut hint = suggestion(name, known.iter().map(|object| object.name_any()));
    if hint.is_empty() && !namespace.is_empty() {
        let elsewhere = list::<K>(client, "", Selector::name(name)).await.unwrap_or_default().pop();
        hint = elsewhere
            .and_then(|it| it.namespace())
            .map(|other| format!("; did you mean -n {other}?"))
            .unwrap_or_default();
    }
    let location = if namespace.is_empty() { String::new() } else { format!(" in namespace {namespace}") };
    format!("there is no {} {name}{location}{hint}", K::kind(&()))
}

pub fn watcher(client: &Client) -> Result<Watcher, Error> {
    Ok(Watcher {
        client: client.clone(),
        period: WATCH_PERIOD,
        restarts: IntCounter::new("restarts", "Nobody reads it.")?,
        supervisor: Default::default(),
    })
}

/// Yields each state of one object, and `None` while it does not exist. The stream retries through outages, and yields
/// an error if the server refuses the watch.
pub fn watch_object<K: StaticKind>(
    client: &Client,
    namespace: &str,
    name: &str,
) -> Result<impl Stream<Item = Result<Option<Arc<K>>, Error>> + Unpin + use<K>, Error> {
    let state = async |change| match change {
        Ok(Change::Listed(mut objects, _)) => Some(Ok(objects.pop())),
        Ok(Change::Applied(object)) => Some(Ok(Some(object))),
        Ok(Change::Deleted(..)) => Some(Ok(None)),
        Err(error @ ApiError::Refused { code: 400..=404, .. }) => {
            Some(Err(failed_to(format!("watch {}", K::plural(&())))(error)))
        }
        Err(error) => {
            warn(&format!("{error}; trying again"));
            tokio::time::sleep(RETRY_DELAY).await;
            None
        }
    };
    Ok(Box::pin(watcher(client)?.watch::<K>(namespace, Selector::name(name)).into_stream::<K>().filter_map(state)))
}

/// The known calendar whose name is nearest to the `wanted` one's. Of several with that name, the one in the nearest
/// namespace.
pub fn likely_meant(wanted: &Key, known: &[Key]) -> Option<Key> {
    let others = || known.iter().filter(|other| *other != wanted);
    let name = nearest(&wanted.name, others().map(|other| &other.name))?;
    let distance = |other: &&Key| strsim::damerau_levenshtein(&wanted.namespace, &other.namespace);
    others().filter(|other| other.name == *name).min_by_key(distance).cloned()
}

/// Writes to the log in a service, and to standard error in a command.
fn warn(text: &str) {
    if tracing::dispatcher::has_been_set() {
        tracing::warn!("{text}");
    } else {
        let _ = writeln!(std::io::stderr(), "warning: {}", escape_controls(text));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lack_of_permission_lets_a_command_go_on_without_a_list() {
        let refused = |code| Err::<(), _>(ApiError::Refused { code, message: String::new(), missing: None });
        assert!(matches!(unless_forbidden(Ok(())), Ok(Some(()))));
        assert!(matches!(unless_forbidden(refused(403)), Ok(None)));
        for code in [401, 429, 500] {
            assert!(unless_forbidden(refused(code)).is_err(), "{code}");
        }
    }

    #[test]
    fn the_nearest_name_is_suggested_from_the_nearest_namespace() {
        let known = ["team/shop", "infra/golden", "platform/golden", "platform/shop"].map(|it| Key::resolve("", it));
        let cases = [
            ("team/shpo", "team/shop"),
            ("platform/shpo", "platform/shop"),
            ("platform/goldn", "platform/golden"),
            ("platfrom/golden", "platform/golden"),
            ("infro/golden", "infra/golden"),
            ("team/nightly", ""),
        ];
        for (wanted, expected) in cases {
            let meant = likely_meant(&Key::resolve("", wanted), &known);
            assert_eq!(meant.map(|key| key.to_string()).unwrap_or_default(), expected, "{wanted}");
        }
    }
}
