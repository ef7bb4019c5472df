//! List, then watch, and say so when that stops working.
//!
//! kube's own watcher reports nothing when a connection goes silent, and nothing when it recovers.
//! A worker's health depends on both, and so do the gates of releases.

use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use jiff::Timestamp;
use kube::api::WatchEvent;
use kube::core::PartialObjectMeta;
use prometheus::IntCounter;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::client::{ApiError, Client, Collection, Selector, Throttling, WatchEvents};
use super::feed::Feed;
use super::object::{Key, Object, Version};
use super::watch_health::WatchHealth;
use super::{backoff, later_version};

/// The least time between two watch requests, for a server that ends each one at once.
const REOPEN_PAUSE: Duration = Duration::from_secs(1);

/// This many watches in a row that end early, or trials that are broken off, count as a failure.
const MAX_EARLY_ENDS: u8 = 3;

/// After a failure, or when its connection is suspect, a watch is on trial: it counts as working again only once a
/// request of this length has run to its end. Opening proves nothing, since the missed changes have yet to arrive, and
/// a proxy may pass on only the headers.
const TRIAL_LENGTH: Duration = Duration::from_secs(1);
const TRIAL_DEADLINE: Duration = Duration::from_secs(5);

/// A trial that delivers more events than this may have ended before its backlog did.
const MAX_TRIAL_EVENTS: usize = 100;

#[derive(Debug)]
pub enum Change<T> {
    /// Everything that exists, from a list that succeeded to its last page.
    Listed(Vec<Arc<T>>, Version),
    Applied(Arc<T>),
    Deleted(Key, Version),
}

impl<T> Clone for Change<T> {
    fn clone(&self) -> Self {
        match self {
            Self::Listed(objects, version) => Self::Listed(objects.clone(), *version),
            Self::Applied(object) => Self::Applied(object.clone()),
            Self::Deleted(key, version) => Self::Deleted(key.clone(), *version),
        }
    }
}

pub struct Watch {
    collection: Collection,
    /// The same objects, through the client for lists.
    listed: Collection,
    selector: Selector,
    /// The server is asked to end each watch after this long. One that outlives it has gone silent.
    period: Duration,
    max_list_bytes: usize,
    restarts: IntCounter,
    /// Where to resume. `None` asks for a list.
    version: Option<String>,
    open: Option<WatchEvents>,
    opened_at: Option<Instant>,
    /// Watches that have ended early since the last event.
    early_ends: u8,
    /// Cancelled once the open watch's connection is suspected of having gone silent.
    pool_token: CancellationToken,
    throttling: Throttling,
    /// Events since the watch was last opened.
    event_count: usize,
    is_on_trial: bool,
    /// Trials in a row whose connection broke before their end.
    broken_trials: u8,
    /// `None` until the first list has ended.
    health: Option<WatchHealth>,
    health_listeners: Feed<WatchHealth>,
    /// Once this is cancelled, [`Self::try_next`] does not wait for an event or a page.
    interruption: CancellationToken,
}

impl Watch {
    pub fn new(collection: Collection, selector: Selector, period: Duration, restarts: IntCounter) -> Self {
        Self {
            listed: collection.clone(),
            collection,
            selector,
            period,
            max_list_bytes: usize::MAX,
            restarts,
            version: None,
            open: None,
            opened_at: None,
            early_ends: 0,
            pool_token: CancellationToken::new(),
            throttling: Throttling::default(),
            event_count: 0,
            is_on_trial: false,
            broken_trials: 0,
            health: None,
            health_listeners: Feed::new(),
            interruption: CancellationToken::new(),
        }
    }

    /// The period of a watch that is to count as silent after this long.
    pub fn period_for_silence_after(time: Duration) -> Duration {
        time * 4 / 5
    }

    /// Lists through a client with other limits.
    pub fn listing_with(self, client: &Client) -> Self {
        Self { listed: client.collection_at(self.collection.path().to_owned()), ..self }
    }

    /// Fails a list whose objects take more memory than this, in case a server never ends one.
    pub fn with_max_list_bytes(self, max_list_bytes: usize) -> Self {
        Self { max_list_bytes, ..self }
    }

    /// Tells `listeners` of each change in the watch's health. `Working` comes only after the missed changes are
    /// delivered.
    pub fn reporting_health_to(self, listeners: Feed<WatchHealth>) -> Self {
        Self { health_listeners: listeners, ..self }
    }

    /// The first change is a list, which comes only once the watch is open too. After an error, the stream resumes where
    /// it left off. Polling it can be abandoned without losing anything.
    pub fn into_stream<T: Object>(self) -> impl Stream<Item = Result<Change<T>, ApiError>> {
        futures::stream::unfold(self, async |mut watch| {
            loop {
                if let Some(result) = watch.try_next().await.transpose() {
                    return Some((result, watch));
                }
            }
        })
    }

    /// Hands every change and every failure to `deliver`, for ever, trying again after each failure.
    pub async fn run<T: Object, F: Future<Output = ()>>(self, deliver: impl FnMut(Result<Change<T>, ApiError>) -> F) {
        self.retries().run(self.into_stream(), deliver).await;
    }

    pub(super) fn retries(&self) -> Retries {
        Retries { path: self.collection.path().to_owned(), period: self.period }
    }

    pub(super) fn interrupt_on(&mut self, interruption: CancellationToken) {
        self.interruption = interruption;
    }

    /// Closes the watch. The next change is a list.
    pub(super) fn list_again(&mut self) {
        (self.open, self.opened_at, self.version) = (None, None, None);
    }

    /// Takes one step, which may bring no change.
    pub(super) async fn try_next<T: Object>(&mut self) -> Result<Option<Change<T>>, ApiError> {
        let error = match self.step().await {
            Err(error) => error,
            change => return change,
        };
        self.restarts.inc();
        self.open = None;
        self.record_failure(&error).await;
        // 410: the server has forgotten that version. 504: it has not got that far, as after a restore of etcd. Either
        // way only a list can say what there is.
        let must_list_again = matches!(error.code(), Some(410 | 504)) && self.version.take().is_some();
        if must_list_again { Ok(None) } else { Err(error) }
    }

    async fn step<T: Object>(&mut self) -> Result<Option<Change<T>>, ApiError> {
        let Some(version) = self.version.clone() else {
            let Some((objects, version)) = self.list().await? else { return Ok(None) };
            self.open(&version).await?;
            let listed = Change::Listed(objects, Version::parse(Some(&version)));
            self.version = Some(version);
            return Ok(Some(listed));
        };
        if self.health.is_none() {
            self.set_health(WatchHealth::Working).await;
        }
        let silent_after = if self.is_on_trial { TRIAL_DEADLINE } else { self.period + self.period / 4 };
        let (Some(events), Some(opened_at)) = (&mut self.open, self.opened_at) else {
            self.open(&version).await?;
            return Ok(None);
        };
        let next = timeout_at(opened_at + silent_after, events.next());
        let next = self.pool_token.run_until_cancelled(next);
        let Some(next) = self.interruption.run_until_cancelled(next).await else { return Ok(None) };
        let Some(next) = next else {
            // Reopen it on trial. Otherwise a watch that is always silent would get a whole new period each time.
            (self.open, self.is_on_trial) = (None, true);
            return Ok(None);
        };
        match next {
            Err(_) => {
                // A trial runs on a new connection, so its silence says nothing about the rest of the pool.
                if !self.is_on_trial {
                    self.pool_token.cancel();
                }
                Err(ApiError::Unanswered("the watch went silent on an open connection".to_owned()))
            }
            Ok(Some(Ok(event))) => {
                (self.early_ends, self.event_count) = (0, self.event_count.saturating_add(1));
                match self.handle_event(event) {
                    Ok(change) => {
                        self.throttling = Throttling::default();
                        Ok(change)
                    }
                    Err(error) => {
                        self.open = None;
                        self.wait_out(error).await.map(|()| None)
                    }
                }
            }
            Ok(end) => self.handle_end(opened_at.elapsed(), end.is_some()).await.map(|()| None),
        }
    }

    /// Load balancers break long connections, so one early end is no fault. Several in a row, with
    /// nothing delivered, mean that something on the way lets no watch through.
    async fn handle_end(&mut self, lasted: Duration, was_broken: bool) -> Result<(), ApiError> {
        let was_early = lasted < if self.is_on_trial { TRIAL_LENGTH / 4 } else { self.period / 4 };
        if !was_early && !was_broken && self.event_count <= MAX_TRIAL_EVENTS {
            self.is_on_trial = false;
            self.set_health(WatchHealth::Working).await;
        }
        self.open = None;
        self.broken_trials = if self.is_on_trial && was_broken { self.broken_trials.saturating_add(1) } else { 0 };
        if self.broken_trials >= MAX_EARLY_ENDS && !was_early {
            return Err(ApiError::Unanswered(
                "each watch is broken off before its end; check any proxy on the way".to_owned(),
            ));
        }
        self.early_ends = if was_early { self.early_ends + 1 } else { 0 };
        if !was_early {
            self.throttling = Throttling::default();
        }
        if self.early_ends < MAX_EARLY_ENDS {
            self.restarts.inc_by((was_broken || was_early).into());
            return Ok(());
        }
        (self.early_ends, self.version) = (0, None);
        Err(ApiError::Unanswered("each watch ends as soon as it is opened; check any proxy on the way".to_owned()))
    }

    async fn record_failure(&mut self, error: &ApiError) {
        let health = self.health.as_ref().unwrap_or(&WatchHealth::Working).after_error(error);
        self.is_on_trial = true;
        self.set_health(health).await;
    }

    async fn set_health(&mut self, health: WatchHealth) {
        if self.health.replace(health.clone()).as_ref() != Some(&health) {
            self.health_listeners.publish(health).await;
        }
    }

    /// Sleeps if `error` is a 429 that may be waited out. Otherwise returns it.
    async fn wait_out(&mut self, error: ApiError) -> Result<(), ApiError> {
        if error.retry_after().is_some() {
            self.record_failure(&error).await;
        }
        self.throttling.wait_out(error).await
    }

    /// `None` if it was interrupted.
    async fn list<T: Object>(&mut self) -> Result<Option<(Vec<Arc<T>>, String)>, ApiError> {
        let (mut objects, mut after, mut bytes) = (Vec::new(), None, 0);
        loop {
            let page =
                match self.interruption.run_until_cancelled(self.listed.page(&self.selector, after.clone())).await {
                    None => return Ok(None),
                    Some(Ok(page)) => page,
                    Some(Err(error)) => {
                        self.wait_out(error).await?;
                        continue;
                    }
                };
            self.throttling = Throttling::default();
            let decoded = page.items.iter().filter_map(|item| self.decode::<T>(item));
            objects.extend(decoded.inspect(|object| bytes += object.estimated_bytes()));
            if bytes > self.max_list_bytes {
                return Err(ApiError::ListTooLarge);
            }
            after = page.continue_token();
            if after.is_none() {
                return Ok(Some((objects, page.metadata.resource_version.unwrap_or_default())));
            }
        }
    }

    async fn open(&mut self, version: &str) -> Result<(), ApiError> {
        if let Some(last) = self.opened_at {
            sleep_until(last + REOPEN_PAUSE).await;
        }
        let length = self.opened_at.map_or_else(|| backoff::staggered(self.period, Timestamp::now()), |_| self.period);
        loop {
            let length = if self.is_on_trial { TRIAL_LENGTH } else { length };
            let seconds = length.as_secs().max(1).try_into().unwrap_or(u32::MAX);
            (self.pool_token, self.event_count) = (self.collection.pool_token(), 0);
            let opened = self.collection.watch(&self.selector, version, seconds).await;
            self.opened_at = Some(Instant::now());
            match opened {
                Ok(events) => {
                    self.open = Some(events);
                    return Ok(());
                }
                Err(error) => self.wait_out(error).await?,
            }
        }
    }

    /// Advances the version to resume from. An object that cannot be decoded counts as deleted.
    fn handle_event<T: Object>(&mut self, event: WatchEvent<Box<RawValue>>) -> Result<Option<Change<T>>, ApiError> {
        let (json, exists) = match event {
            WatchEvent::Added(json) | WatchEvent::Modified(json) => (json, true),
            WatchEvent::Deleted(json) => (json, false),
            WatchEvent::Error(status) => return Err((*status).into()),
            WatchEvent::Bookmark(bookmark) => {
                self.version = Some(bookmark.metadata.resource_version);
                return Ok(None);
            }
        };
        if let Some(object) = exists.then(|| self.decode::<T>(&json)).flatten() {
            self.version = Some(object.version().0.to_string());
            return Ok(Some(Change::Applied(object)));
        }
        let header: PartialObjectMeta = serde_json::from_str(json.get())?;
        self.version = Some(header.version().0.to_string());
        Ok(Some(Change::Deleted(header.key(), header.version())))
    }

    /// An object that cannot be read is left out, so that it harms only itself. Nothing
    /// destructive follows from that: a live read must confirm an absence, and it fails likewise.
    fn decode<T: Object>(&self, json: &RawValue) -> Option<Arc<T>> {
        match later_version::decode::<T>(json.get()) {
            Ok(mut object) => {
                object.drop_unused_fields();
                Some(Arc::new(object))
            }
            Err(error) => {
                let header = serde_json::from_str::<PartialObjectMeta>(json.get());
                let object = header.map(|header| header.key()).unwrap_or_default();
                warn!(path = self.collection.path(), %object, %error, "ignoring an object that cannot be read");
                None
            }
        }
    }
}

/// Keeps a watch going through its failures.
pub(super) struct Retries {
    path: String,
    /// A watch that has not failed for this long starts its backoff afresh.
    period: Duration,
}

impl Retries {
    pub(super) async fn run<C, F: Future<Output = ()>>(
        self,
        changes: impl Stream<Item = Result<C, ApiError>>,
        mut deliver: impl FnMut(Result<C, ApiError>) -> F,
    ) {
        let (mut changes, mut failures, mut failed_at) = (std::pin::pin!(changes), 0, Instant::now());
        while let Some(result) = changes.next().await {
            let failure = result.as_ref().err().cloned();
            deliver(result).await;
            if let Some(error) = failure {
                warn!(path = self.path, %error, "cannot watch; trying again");
                failures = if failed_at.elapsed() > self.period { 1 } else { failures + 1 };
                failed_at = Instant::now();
                sleep(backoff::delay(failures, Timestamp::now())).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::runtime::client::Client;

    #[tokio::test]
    async fn trials_that_are_always_broken_off_are_a_failure() {
        let collection = Client::in_memory(Arc::new(|_| std::future::pending().boxed())).collection_at(String::new());
        let restarts = IntCounter::new("unused", "unused").unwrap();
        let mut watch = Watch::new(collection, Selector::default(), TRIAL_LENGTH * 20, restarts);
        for is_on_trial in [false, true] {
            watch.is_on_trial = is_on_trial;
            let mut failures = Vec::new();
            for _ in 0..3 {
                failures.push(watch.handle_end(TRIAL_LENGTH * 20, true).await.is_err());
            }
            assert_eq!(failures, [false, false, is_on_trial]);
        }
    }
}
