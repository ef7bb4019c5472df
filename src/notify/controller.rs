//! Deciding which notification to send next. Each release's notifications go to each sink one at a time, in order,
//! until they are accepted or expire.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::expiry::Expiry;
use super::message::Message;
use crate::api::names::release_url;
use crate::api::{Notification, ReleaseCalendar, ReleaseEvent, ReleaseEventStatus};
use crate::release::{CalendarRef, StuckPlan, calendar_of, is_unplanned};
use crate::runtime::backoff;
use crate::runtime::cache::{Cache, Delta};
use crate::runtime::client::ApiError;
use crate::runtime::config::{ConsoleUrl, Notifications, Sink};
use crate::runtime::controller::Controller;
use crate::runtime::index::Index;
use crate::runtime::keyed_queue::KeyedQueue;
use crate::runtime::object::Key;
use crate::runtime::watch::Change;
use crate::runtime::work_queue::WorkQueue;

/// Deliveries under way to one sink. This bounds the cost of a sink that hangs.
const DELIVERIES_PER_SINK: usize = 4;

/// Sinks are other people's servers, and may limit their callers.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(120);

pub enum Input {
    Releases(Change<ReleaseEvent>),
    Calendars(Change<ReleaseCalendar>),
    /// The result of sending the notification with this id.
    Sent(Route, String, Result<(), String>),
    Stored(ReconcileKey, Result<Arc<ReleaseEvent>, ApiError>),
}

pub enum Job {
    Send(Route, Box<Sink>, Message),
    Store(ReconcileKey, Arc<ReleaseEvent>, Box<ReleaseEventStatus>),
    /// That many notifications of the release will never reach the sink.
    CountLost(Route, u32),
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum ReconcileKey {
    Route(Route),
    /// A release's wait, of which the sinks are told if it lasts too long.
    Wait(Key),
}

/// The notifications of one release to one sink.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Route {
    pub sink: String,
    pub release: Key,
}

/// The last try at a notification.
struct LastTry {
    id: String,
    result: Result<(), String>,
    failures: u32,
    retry_at: Timestamp,
}

pub struct NotifyController {
    config: Notifications,
    hub_id: String,
    console_url: Option<ConsoleUrl>,
    releases: Cache<ReleaseEvent>,
    calendars: Cache<ReleaseCalendar>,
    /// By calendar: its releases, in any namespace, whose waits the sinks may have to be told of.
    stuck_releases: Index<Key, Key>,
    work_queue: WorkQueue<ReconcileKey>,
    last_tries: BTreeMap<Route, LastTry>,
    /// By sink, and ranked by when each became due, so that no release waits for others' later tries.
    deliveries: KeyedQueue<String, Route, Timestamp>,
}

impl Controller for NotifyController {
    type Input = Input;
    type Job = Job;

    fn observe(&mut self, input: Input, now: Timestamp) -> Vec<Job> {
        let deltas = match input {
            Input::Releases(change) => self.releases.apply(change),
            Input::Calendars(change) => {
                self.calendars.apply(change).iter().for_each(|delta| self.calendar_changed(delta));
                Vec::new()
            }
            Input::Sent(route, id, result) => {
                self.deliveries.finish(&route);
                self.record_try(&route, id, result, now);
                self.work_queue.finish_job(ReconcileKey::Route(route.clone()), &Ok::<_, ()>(()), now);
                self.wake_next_waiter(&route.sink);
                self.work_queue.enqueue(ReconcileKey::Route(route));
                Vec::new()
            }
            Input::Stored(reconcile_key, result) => {
                self.work_queue.finish_job(reconcile_key, &result, now);
                Vec::from_iter(result.ok().and_then(|release| self.releases.apply_reply(release)))
            }
        };
        deltas.iter().for_each(|delta| self.release_changed(delta));
        deltas.iter().flat_map(|delta| self.count_losses(delta)).collect()
    }

    fn decide(&mut self, now: Timestamp) -> Option<Vec<Job>> {
        let reconcile_key = self.is_synced().then(|| self.work_queue.pop(now))??;
        let job = match &reconcile_key {
            ReconcileKey::Route(route) => {
                self.deliveries.dequeue(route);
                let job = self.plan_delivery(route, now);
                self.wake_next_waiter(&route.sink);
                job
            }
            ReconcileKey::Wait(release) => self.plan_wait(release, now),
        };
        match job {
            Some(_) => self.work_queue.start_job(reconcile_key),
            None => self.work_queue.reset_failures(&reconcile_key),
        }
        Some(Vec::from_iter(job))
    }

    fn next_due(&self) -> Option<Timestamp> {
        self.work_queue.next_due().filter(|_| self.is_synced())
    }

    fn depth(&self) -> usize {
        self.work_queue.depth() + self.deliveries.waiting_count()
    }
}

impl NotifyController {
    pub fn new(config: Notifications, hub_id: String) -> Self {
        Self {
            config,
            hub_id,
            console_url: None,
            releases: Cache::default(),
            calendars: Cache::default(),
            stuck_releases: Index::default(),
            work_queue: WorkQueue::default(),
            last_tries: BTreeMap::new(),
            deliveries: KeyedQueue::new(DELIVERIES_PER_SINK),
        }
    }

    /// Has each notification link to its release's page.
    pub fn linking_to(self, console_url: Option<ConsoleUrl>) -> Self {
        Self { console_url, ..self }
    }

    fn is_synced(&self) -> bool {
        self.releases.is_synced() && self.calendars.is_synced()
    }

    fn release_changed(&mut self, delta: &Delta<ReleaseEvent>) {
        for delivery in delta.old_and_new().flat_map(ReleaseEvent::notifications).flat_map(|it| &it.pending) {
            self.work_queue
                .enqueue(ReconcileKey::Route(Route { sink: delivery.sink.clone(), release: delta.key.clone() }));
        }
        let is_stuck = |release: &ReleaseEvent| release.waiting().is_some_and(is_unplanned);
        self.stuck_releases.apply_delta(delta, |it| is_stuck(it).then(|| (calendar_of(it), delta.key.clone())));
        if delta.old_and_new().any(is_stuck) {
            self.work_queue.enqueue(ReconcileKey::Wait(delta.key.clone()));
        }
    }

    /// Requeues the calendar's waiting releases. Its failing routes need no requeue, since each is tried again soon.
    fn calendar_changed(&mut self, delta: &Delta<ReleaseCalendar>) {
        if delta.differs_in(|calendar| (calendar.spec.notify.clone(), calendar.is_shared())) {
            let stuck = self.stuck_releases.get(&delta.key);
            stuck.for_each(|release| self.work_queue.enqueue(ReconcileKey::Wait(release.clone())));
        }
    }

    /// A calendar that is not shared does not exist for other namespaces.
    fn calendar(&self, release: &ReleaseEvent) -> Option<&Arc<ReleaseCalendar>> {
        let used = CalendarRef::of(release);
        self.calendars.get(&used.key).filter(|calendar| used.may_use(calendar))
    }

    /// Counts losses from the stored status, so that a write which is tried again counts once. A deleted release loses
    /// all its unsent notifications.
    fn count_losses(&self, delta: &Delta<ReleaseEvent>) -> Vec<Job> {
        let route = |sink: &String| Route { sink: sink.clone(), release: delta.key.clone() };
        let is_sent =
            |route: &Route, id: &String| self.last_tries.get(route).is_some_and(|it| it.id == *id && it.result.is_ok());
        match (&delta.old, &delta.new) {
            (Some(old), Some(new)) => new
                .notifications_lost_since(old)
                .map(|(loss, count)| Job::CountLost(route(&loss.sink), count))
                .collect(),
            (Some(old), None) => {
                let all = old.notifications().iter().flat_map(|it| it.pending.iter().map(move |to| (&to.sink, &it.id)));
                all.filter(|(sink, id)| !is_sent(&route(sink), id))
                    .map(|(sink, _)| Job::CountLost(route(sink), 1))
                    .collect()
            }
            (None, _) => Vec::new(),
        }
    }

    fn release(&self, key: &Key) -> Option<Arc<ReleaseEvent>> {
        self.releases.get(key).filter(|release| !release.execution().is_from_a_later_version()).cloned()
    }

    fn plan_wait(&mut self, key: &Key, now: Timestamp) -> Option<Job> {
        let (release, reconcile_key) = (self.release(key)?, ReconcileKey::Wait(key.clone()));
        let live = self.calendar(&release).map(|calendar| &calendar.spec.notify);
        let notify = live.or_else(|| Some(&release.status.as_ref()?.report_to.as_ref()?.notify))?;
        match StuckPlan::plan(&release, notify, self.config.stuck_after.0, now) {
            StuckPlan::WriteStatus(status) => return Some(Job::Store(reconcile_key, release, status)),
            StuckPlan::RecheckAt(time) => self.work_queue.enqueue_at(reconcile_key, time),
            StuckPlan::Nothing => {}
        }
        None
    }

    fn plan_delivery(&mut self, route: &Route, now: Timestamp) -> Option<Job> {
        let release = self.release(&route.release);
        let Some((release, (next, stored_error))) =
            release.as_ref().and_then(|it| Some((it, next_notification(it, &route.sink)?)))
        else {
            self.last_tries.remove(route);
            return None;
        };
        let (reconcile_key, expiry) = (ReconcileKey::Route(route.clone()), Expiry(self.config.expiry.0));
        let store = |status| Some(Job::Store(reconcile_key.clone(), release.clone(), status));
        let expires = expiry.earliest(release, &route.sink).unwrap_or(Timestamp::MAX);
        let calendar = self.calendar(release);
        if calendar.is_some_and(|calendar| calendar.spec.notify.iter().all(|notify| notify.sink != route.sink)) {
            return store(status_after_try(release, next, &route.sink, Ok(())));
        }
        match self.last_tries.get(route).filter(|last_try| last_try.id == next.id) {
            // Give up only after this leader has tried, since it may be the hub that was down and not the sink.
            Some(LastTry { result: Err(error), .. }) if expires <= now => {
                return store(expiry.give_up(release, &route.sink, error, now));
            }
            Some(LastTry { result, .. }) if result.is_ok() || result.as_ref().err() != stored_error => {
                return store(status_after_try(release, next, &route.sink, result.clone()));
            }
            Some(LastTry { retry_at, .. }) if *retry_at > now => {
                self.work_queue.enqueue_at(reconcile_key, expires.min(*retry_at));
                return None;
            }
            _ => {}
        }
        // The calendar chose the sink, so it is the calendar's namespace that the sink must be open to.
        let sink = match self.config.sink(&route.sink, &calendar_of(release).namespace) {
            Ok(sink) => sink,
            Err(why) => {
                self.record_try(route, next.id.clone(), Err(why), now);
                return self.plan_delivery(route, now);
            }
        };
        let last_try = self.last_tries.get(route).filter(|last_try| last_try.id == next.id);
        let due = last_try.map_or(next.time.0, |last_try| last_try.retry_at);
        let is_first = self.deliveries.first(&route.sink).is_none_or(|(earliest, _)| due <= *earliest);
        if !(is_first && self.deliveries.try_start(route.sink.clone(), route.clone())) {
            self.deliveries.enqueue(route.sink.clone(), route.clone(), due);
            return None;
        }
        let link =
            self.console_url.as_ref().map(|url| release_url(&url.0, &route.release.namespace, &route.release.name));
        let message = Message::new(sink.format, &self.hub_id, release, next, link.as_deref());
        Some(Job::Send(route.clone(), Box::new(sink.clone()), message))
    }

    fn record_try(&mut self, route: &Route, id: String, result: Result<(), String>, now: Timestamp) {
        let before = self.last_tries.get(route).filter(|last_try| last_try.id == id);
        let failures = before.map_or(1, |last_try| last_try.failures.saturating_add(1));
        let retry_at =
            backoff::after(now, Duration::from_secs(2_u64.saturating_pow(failures - 1)).min(MAX_RETRY_DELAY));
        self.last_tries.insert(route.clone(), LastTry { id, result, failures, retry_at });
    }

    fn wake_next_waiter(&mut self, sink: &String) {
        if let Some((_, route)) = self.deliveries.first(sink).filter(|_| self.deliveries.has_free_permit(sink)) {
            self.work_queue.enqueue(ReconcileKey::Route(route.clone()));
        }
    }
}

/// The oldest notification that the sink has yet to accept, and the error that is stored with it.
fn next_notification<'a>(release: &'a ReleaseEvent, sink: &str) -> Option<(&'a Notification, Option<&'a String>)> {
    release.notifications().iter().find_map(|notification| {
        Some((notification, notification.pending.iter().find(|delivery| delivery.sink == sink)?.error.as_ref()))
    })
}

fn status_after_try(
    release: &ReleaseEvent,
    sent: &Notification,
    sink: &str,
    result: Result<(), String>,
) -> Box<ReleaseEventStatus> {
    let mut status = release.status.clone().unwrap_or_default();
    for notification in status.notifications.iter_mut().filter(|notification| notification.id == sent.id) {
        notification.pending.retain(|delivery| delivery.sink != sink || result.is_err());
        let own = notification.pending.iter_mut().filter(|delivery| delivery.sink == sink);
        own.for_each(|delivery| delivery.error = result.clone().err());
    }
    status.notifications.retain(|notification| !notification.pending.is_empty());
    Box::new(status)
}

#[cfg(test)]
mod tests;
