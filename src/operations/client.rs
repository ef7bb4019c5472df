//! Finding releases and their calendars in one namespace of the management cluster.

use std::sync::Arc;

use super::error::Error;
use super::lookup;
use crate::api::{DeploymentRecord, ReleaseCalendar, ReleaseEvent, Via};
use crate::release::overview::DeploymentHistory;
use crate::release::versions::release_name;
use crate::release::{CalendarRef, sequence};
use crate::runtime::client::Client;

/// A client for the management cluster, and the namespace that a person works in.
pub struct NamespacedClient {
    pub client: Client,
    pub namespace: String,
    pub hub_namespace: String,
    /// The person that the console acts for. `None` if `client` has the person's own credentials.
    pub on_behalf_of: Option<String>,
}

impl NamespacedClient {
    pub async fn user_name(&self) -> Result<String, Error> {
        match &self.on_behalf_of {
            Some(name) => Ok(name.clone()),
            None => self.client.user_name().await.map_err(lookup::failed_to("find out your user name")),
        }
    }

    /// The `spec.via` of what this client creates.
    pub fn via(&self) -> Option<Via> {
        self.on_behalf_of.is_some().then_some(Via::Console)
    }

    pub async fn release(&self, name: &str) -> Result<Arc<ReleaseEvent>, Error> {
        lookup::require(&self.client, &self.namespace, name).await
    }

    /// Like [`named_or_newest`], but a missing release is an error.
    pub async fn release_or_newest(&self, name: &str) -> Result<Arc<ReleaseEvent>, Error> {
        match named_or_newest(&self.client, &self.namespace, name).await? {
            Some(release) => Ok(release),
            None => self.release(name).await,
        }
    }

    /// `None` if the calendar is gone or no longer shared, or the user may not read it. Commands work without it.
    pub async fn calendar_of(&self, release: &ReleaseEvent) -> Option<Arc<ReleaseCalendar>> {
        let used = CalendarRef::of(release);
        let found = lookup::get::<ReleaseCalendar>(&self.client, &used.key.namespace, &used.key.name).await.ok()?;
        found.filter(|calendar| used.may_use(calendar))
    }

    /// What a rollback of the release's environments could go back to. A namespace may have thousands of releases, so
    /// they are listed only if the record leaves that open. Commands work without what the user may not read.
    pub async fn deployment_history(&self, release: &ReleaseEvent) -> DeploymentHistory {
        let mut history = DeploymentHistory::default();
        if history.covers_every_run_of(release) {
            return history;
        }
        let key = DeploymentHistory::record_key(release);
        let record = lookup::get::<DeploymentRecord>(&self.client, &key.namespace, &key.name).await;
        let has_read_the_record = record.is_ok();
        history.record = record.ok().flatten();
        if history.covers_every_run_of(release) {
            return history;
        }
        let all = lookup::releases_with_past_of(&self.client, (&self.namespace, &release_name(release)), "").await;
        history.is_complete = has_read_the_record && all.is_ok();
        history.with_releases(release, all.iter().flatten())
    }
}

/// The release of this object name, or else the newest one with this `releaseName`.
///
/// Only commands that read may use this. An action needs the object name, so that it cannot hit a release that was just
/// created.
pub async fn named_or_newest(client: &Client, namespace: &str, name: &str) -> Result<Option<Arc<ReleaseEvent>>, Error> {
    if let Some(release) = lookup::get(client, namespace, name).await? {
        return Ok(Some(release));
    }
    let all = lookup::current_releases_if_permitted(client, namespace).await?.unwrap_or_default();
    let of_the_name = all.into_iter().filter(|release| release_name(release) == name);
    Ok(of_the_name.max_by_key(|release| (release.created(), sequence(release).unwrap_or(i64::MAX))))
}
