//! Reading a release and its calendar once the hub has seen the last edit of both, so that a person decides on current
//! facts.

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use tokio::time::Instant;

use super::client::NamespacedClient;
use super::error::{Error, refused};
use super::lookup;
use super::templates::TemplateTexts;
use crate::api::{ReleaseCalendar, ReleaseEvent};
use crate::release::CalendarRef;
use crate::release::overview::{calendar_change, calendar_status_is_current, latest_revision, status_is_current};

/// A healthy hub sees an edit within a second.
const MAX_WAIT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct ObservedRelease {
    pub release: Arc<ReleaseEvent>,
    /// `None` if the calendar does not exist, or is not shared with the release's namespace.
    pub calendar: Option<Arc<ReleaseCalendar>>,
}

impl ObservedRelease {
    /// Polls until the hub has seen the last edit of both objects, and they pass `is_consistent`.
    pub async fn read(
        hub: &NamespacedClient,
        name: &str,
        timeout: Duration,
        is_consistent: impl Fn(&Self) -> bool,
    ) -> Result<Self, Error> {
        Self::poll(hub, name, timeout, |observed| std::future::ready(is_consistent(&observed))).await
    }

    async fn poll<F: Future<Output = bool>>(
        hub: &NamespacedClient,
        name: &str,
        timeout: Duration,
        is_consistent: impl Fn(Self) -> F,
    ) -> Result<Self, Error> {
        let deadline = Instant::now() + timeout.min(MAX_WAIT);
        loop {
            // Read the release first. Its digest may then be older than the calendar that the user is shown, which the
            // hub refuses, but never newer.
            let release = hub.release(name).await?;
            let calendar = read_calendar(hub, &release).await?;
            let observed = Self { release, calendar };
            let unseen = if !status_is_current(&observed.release) {
                observed.release.name_any()
            } else if !observed.calendar.as_deref().is_none_or(calendar_status_is_current)
                || !is_consistent(observed.clone()).await
            {
                format!("calendar {}", observed.release.spec.calendar)
            } else {
                return Ok(observed);
            };
            if Instant::now() >= deadline {
                return Err(refused(format!(
                    "the hub has yet to see the last edit of {unseen}: try again, or see `yardmaster check`"
                )));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Like [`Self::read`], and waits until `status.calendarChanged` is up to date as well.
    pub async fn read_with_latest_calendar(
        hub: &NamespacedClient,
        name: &str,
        timeout: Duration,
    ) -> Result<Self, Error> {
        Self::poll(hub, name, timeout, |observed| async move { reflects_latest_calendar(hub, &observed).await }).await
    }
}

async fn read_calendar(hub: &NamespacedClient, release: &ReleaseEvent) -> Result<Option<Arc<ReleaseCalendar>>, Error> {
    let used = CalendarRef::of(release);
    match lookup::get::<ReleaseCalendar>(&hub.client, &used.key.namespace, &used.key.name).await {
        Err(error) if used.is_in_another_namespace() => {
            let role = format!("the role yardmaster-shared-calendars in namespace {}", used.key.namespace);
            Err(format!("{error}\nTo see what the release would run, you need {role}").into())
        }
        found => Ok(found?.filter(|calendar| used.may_use(calendar))),
    }
}

/// Whether the release's `status.calendarChanged` was computed from the current calendar and templates.
async fn reflects_latest_calendar(
    hub: &NamespacedClient,
    ObservedRelease { release, calendar }: &ObservedRelease,
) -> bool {
    let is_comparable = release.can_be_amended() && !release.has_lost_a_revision();
    let Some(sealed) = release.execution().revision.as_ref().filter(|_| is_comparable) else { return true };
    let known = calendar_change(release).map_or(Some(sealed), |change| change.revision.as_ref());
    let Some(calendar) = calendar else { return known.is_none() };
    let used = calendar.status.as_ref().and_then(|status| status.template_version.clone());
    let stored = TemplateTexts::read(hub, calendar).await.and_then(|templates| templates.version);
    known == latest_revision(calendar) && used.zip(stored).is_none_or(|(used, stored)| used == stored)
}
