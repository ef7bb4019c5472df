//! Reading what the hub knows of release names: their releases, their DeploymentRecords and their calendars.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::join_all;
use kube::ResourceExt;

use super::error::Error;
use super::terminal::print_stderr;
use crate::api::{DeploymentRecord, ReleaseCalendar, ReleaseEvent, WorkerCluster};
use crate::operations::lookup;
use crate::release::versions::{KnownName, NameHistory, histories, release_name};
use crate::retired;
use crate::runtime::client::{ApiError, Client, Selector};
use crate::runtime::object::Key;

/// Every name of the namespace or, if that is empty, of all namespaces. Their histories lack the retired releases.
pub async fn read_all(client: &Client, namespace: &str) -> Result<Vec<KnownName>, Error> {
    let releases = lookup::current_releases(client, namespace).await?;
    Ok(with_statuses(client, with_records(client, namespace, releases).await?).await)
}

/// The release name, once for each calendar that it has gone through. `name` may also be one of its object names. It is
/// an error if there is none.
pub async fn read_named(client: &Client, namespace: &str, name: &str) -> Result<Vec<KnownName>, Error> {
    Ok(with_statuses(client, histories_of(client, namespace, name).await?).await)
}

/// Like [`read_named`], with the name's retired releases too.
pub async fn read_with_past(client: &Client, namespace: &str, name: &str) -> Result<Vec<KnownName>, Error> {
    let mut found = histories_of(client, namespace, name).await?;
    // These are read after the current releases, so that one which is retired meanwhile is not missed.
    let of_the_name = retired::belonging_to(found.first().map_or(name, |history| &history.name));
    let past = lookup::list::<ReleaseEvent>(client, namespace, of_the_name).await?;
    found.iter_mut().for_each(|history| history.add_retired(&past));
    Ok(with_statuses(client, found).await)
}

async fn histories_of(client: &Client, namespace: &str, name: &str) -> Result<Vec<NameHistory>, Error> {
    let mut releases = lookup::current_releases(client, namespace).await?;
    // `name` may be the object name of a retired release.
    if !namespace.is_empty() && !releases.iter().any(|it| it.name_any() == name || release_name(it) == name) {
        releases.extend(lookup::get::<ReleaseEvent>(client, namespace, name).await?);
    }
    let all = with_records(client, namespace, releases).await?;
    match matching(&all, name) {
        found if found.is_empty() => Err(not_found_message(client, namespace, name, &all).await.into()),
        found => Ok(found.into_iter().cloned().collect()),
    }
}

/// A release goes only once the record has it, so with the records read last none is missed.
async fn with_records(
    client: &Client,
    namespace: &str,
    releases: Vec<Arc<ReleaseEvent>>,
) -> Result<Vec<NameHistory>, Error> {
    let records = lookup::list::<DeploymentRecord>(client, namespace, Selector::default()).await?;
    Ok(histories(records, releases).into_iter().filter(|history| !history.is_empty()).collect())
}

fn matching<'a>(all: &'a [NameHistory], name: &str) -> Vec<&'a NameHistory> {
    let named = all.iter().filter(|history| !history.name.is_empty());
    match Vec::from_iter(named.clone().filter(|history| history.name == name)) {
        found if found.is_empty() => named.filter(|history| history.has_release(name)).collect(),
        found => found,
    }
}

/// Suggests a similar name, or another namespace that has this one.
async fn not_found_message(client: &Client, namespace: &str, name: &str, all: &[NameHistory]) -> String {
    let names = BTreeSet::from_iter(all.iter().map(|it| it.name.as_str()).filter(|name| !name.is_empty()));
    let similar = lookup::suggestion(name, &names);
    if namespace.is_empty() {
        return format!("no namespace has a release of {name}{similar}");
    }
    let records = lookup::list::<DeploymentRecord>(client, "", Selector::default()).await.unwrap_or_default();
    let everywhere = histories(records, Vec::new());
    let hint = match matching(&everywhere, name).first() {
        Some(other) => format!("; did you mean -n {}?", other.calendar.namespace),
        None if similar.is_empty() => format!(": check -n, or see `yardmaster status -n {namespace}`"),
        None => similar,
    };
    format!("namespace {namespace} has no release of {name}{hint}")
}

async fn with_statuses(client: &Client, histories: Vec<NameHistory>) -> Vec<KnownName> {
    let keys = BTreeSet::from_iter(histories.iter().map(|history| history.calendar.key.clone()));
    let (calendars, registered) = tokio::join!(read_calendars(client, keys), read_worker_names(client));
    let complete = |history: NameHistory| {
        let calendar = calendars.get(&history.calendar.key);
        KnownName::new(history, calendar, registered.clone())
    };
    histories.into_iter().map(complete).collect()
}

/// A role may name single calendars, so each is read by itself.
async fn read_calendars(client: &Client, keys: BTreeSet<Key>) -> BTreeMap<Key, Arc<ReleaseCalendar>> {
    let read = async |key: Key| {
        let found = lookup::try_get::<ReleaseCalendar>(client, &key.namespace, &key.name).await;
        let calendar = if_readable(found, &format!("calendar {key}"))??;
        Some((key, calendar))
    };
    join_all(keys.into_iter().map(read)).await.into_iter().flatten().collect()
}

async fn read_worker_names(client: &Client) -> Option<Arc<BTreeSet<String>>> {
    let workers = client.objects::<WorkerCluster>("").pages::<WorkerCluster>(Selector::default()).all().await;
    Some(Arc::new(if_readable(workers, "the workers")?.iter().map(|worker| worker.name_any()).collect()))
}

/// A tenant's role often does not reach these, so only another error is worth a warning.
fn if_readable<T>(read: Result<T, ApiError>, what: &str) -> Option<T> {
    if let Some(error) = read.as_ref().err().filter(|error| error.code() != Some(403)) {
        print_stderr(&format!("warning: going on without {what}: {error}"));
    }
    read.ok()
}
