//! Each release's notifications go to each sink one at a time, in order, until they are accepted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::message::Message;
use crate::api::{Notification, ReleaseCalendar, ReleaseEvent, ReleaseEventStatus};
use crate::release::calendar_of;
use crate::runtime::agenda::Agenda;
use crate::runtime::backoff;
use crate::runtime::cache::{Cache, Delta};
use crate::runtime::client::ApiError;
use crate::runtime::config::{Notifications, Sink};
use crate::runtime::controller::Controller;
use crate::runtime::object::Key;
use crate::runtime::watch::Change;

/// Deliveries under way to one sink. It bounds what one that hangs costs.
const LANES: usize = 4;

/// Sinks are other people's servers, and may limit their callers.
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

pub enum Input {
    Releases(Change<ReleaseEvent>),
    Calendars(Change<ReleaseCalendar>),
    /// With the notification's id.
    Sent(Route, String, Result<(), String>),
    Stored(Route, Result<Arc<ReleaseEvent>, ApiError>),
}

pub enum Job {
    Send(Route, Box<Sink>, Message),
    Store(Route, Arc<ReleaseEvent>, Box<ReleaseEventStatus>),
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Route {
    pub sink: String,
    pub release: Key,
}

/// The last try at a notification.
struct Attempt {
    id: String,
    result: Result<(), String>,
    failures: u32,
    retry_at: Timestamp,
}

#[derive(Default)]
struct Lanes {
    busy: usize,
    queue: BTreeSet<Key>,
}

#[derive(Default)]
pub struct Notifier {
    sinks: Notifications,
    hub_id: String,
    releases: Cache<ReleaseEvent>,
    calendars: Cache<ReleaseCalendar>,
    agenda: Agenda<Route>,
    attempts: BTreeMap<Route, Attempt>,
    lanes: BTreeMap<String, Lanes>,
}

impl Controller for Notifier {
    type Input = Input;
    type Job = Job;

    fn observe(&mut self, input: Input, now: Timestamp) -> Vec<Job> {
        match input {
            Input::Releases(change) => self.releases.apply(change).iter().for_each(|delta| self.changed(delta)),
            // A route that fails is looked at again soon anyway.
            Input::Calendars(change) => drop(self.calendars.apply(change)),
            Input::Sent(route, id, result) => {
                self.lanes.entry(route.sink.clone()).and_modify(|lanes| lanes.busy = lanes.busy.saturating_sub(1));
                self.note(&route, id, result, now);
                self.agenda.end(route.clone(), &Ok::<_, ()>(()), now);
                self.call_the_next(&route.sink);
                self.agenda.touch(route);
            }
            Input::Stored(route, result) => {
                self.agenda.end(route, &result, now);
                let delta = result.ok().and_then(|release| self.releases.learn(release));
                delta.iter().for_each(|delta| self.changed(delta));
            }
        }
        Vec::new()
    }

    fn decide(&mut self, now: Timestamp) -> Option<Vec<Job>> {
        let route = self.is_synced().then(|| self.agenda.pop(now))??;
        self.lanes.entry(route.sink.clone()).and_modify(|lanes| drop(lanes.queue.take(&route.release)));
        let job = self.plan(&route, now);
        match job {
            Some(_) => self.agenda.begin(route.clone()),
            None => self.agenda.settle(&route),
        }
        self.call_the_next(&route.sink);
        Some(Vec::from_iter(job))
    }

    fn next_due(&self) -> Option<Timestamp> {
        self.agenda.next_due().filter(|_| self.is_synced())
    }

    fn depth(&self) -> usize {
        self.agenda.depth() + self.lanes.values().map(|lanes| lanes.queue.len()).sum::<usize>()
    }
}

impl Notifier {
    pub fn new(sinks: Notifications, hub_id: String) -> Self {
        Self { sinks, hub_id, ..Self::default() }
    }

    fn is_synced(&self) -> bool {
        self.releases.is_synced() && self.calendars.is_synced()
    }

    fn changed(&mut self, delta: &Delta<ReleaseEvent>) {
        for delivery in delta.sides().flat_map(ReleaseEvent::notifications).flat_map(|it| &it.pending) {
            self.agenda.touch(Route { sink: delivery.sink.clone(), release: delta.key.clone() });
        }
    }

    fn plan(&mut self, route: &Route, now: Timestamp) -> Option<Job> {
        let release = self.releases.get(&route.release).filter(|it| !it.ledger().is_from_a_later_version()).cloned();
        let Some((release, (next, stored_error))) =
            release.as_ref().and_then(|it| Some((it, next_for(it, &route.sink)?)))
        else {
            self.attempts.remove(route);
            return None;
        };
        let store =
            |result| Some(Job::Store(route.clone(), release.clone(), settled(release, next, &route.sink, result)));
        let calendar = self.calendars.get(&calendar_of(release));
        if calendar.is_some_and(|calendar| calendar.spec.notify.iter().all(|notify| notify.sink != route.sink)) {
            return store(Ok(()));
        }
        match self.attempts.get(route).filter(|attempt| attempt.id == next.id) {
            Some(Attempt { result, .. }) if result.is_ok() || result.as_ref().err() != stored_error => {
                return store(result.clone());
            }
            Some(Attempt { retry_at, .. }) if *retry_at > now => {
                self.agenda.touch_at(route.clone(), *retry_at);
                return None;
            }
            _ => {}
        }
        let sink = match self.sinks.sink(&route.sink, &route.release.namespace) {
            Ok(sink) => sink,
            Err(why) => {
                self.note(route, next.id.clone(), Err(why), now);
                return self.plan(route, now);
            }
        };
        let lanes = self.lanes.entry(route.sink.clone()).or_default();
        if lanes.busy >= LANES {
            lanes.queue.insert(route.release.clone());
            return None;
        }
        lanes.busy += 1;
        Some(Job::Send(route.clone(), Box::new(sink.clone()), Message::new(sink.format, &self.hub_id, release, next)))
    }

    fn note(&mut self, route: &Route, id: String, result: Result<(), String>, now: Timestamp) {
        let before = self.attempts.get(route).filter(|attempt| attempt.id == id);
        let failures = before.map_or(1, |attempt| attempt.failures.saturating_add(1));
        let retry_at = backoff::after(now, Duration::from_secs(2_u64.saturating_pow(failures - 1)).min(LONGEST_PAUSE));
        self.attempts.insert(route.clone(), Attempt { id, result, failures, retry_at });
    }

    fn call_the_next(&mut self, sink: &str) {
        let next = self.lanes.get(sink).filter(|lanes| lanes.busy < LANES).and_then(|lanes| lanes.queue.first());
        next.into_iter()
            .for_each(|release| self.agenda.touch(Route { sink: sink.to_owned(), release: release.clone() }));
    }
}

/// The oldest that the sink has yet to accept, and the error that is stored with it.
fn next_for<'a>(release: &'a ReleaseEvent, sink: &str) -> Option<(&'a Notification, Option<&'a String>)> {
    release.notifications().iter().find_map(|notification| {
        Some((notification, notification.pending.iter().find(|delivery| delivery.sink == sink)?.error.as_ref()))
    })
}

fn settled(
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
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::FORMAT;
    use crate::runtime::object::Version;

    #[test]
    fn a_sink_that_hangs_holds_four_deliveries_and_no_other_sink() {
        let sink = json!({"type": "slack", "url": "https://chat.test"});
        let sinks = serde_json::from_value(json!({"sinks": {"hangs": sink, "works": sink}})).unwrap();
        let (mut notifier, now) = (Notifier::new(sinks, "hub".into()), Timestamp::UNIX_EPOCH);
        let release = |number: u8| {
            let pending = json!([{"sink": "hangs"}, {"sink": "works"}]);
            let status = json!({"notifications": [{"id": "1", "event": "Failed", "time": now, "message": "", "pending": pending}]});
            let metadata = json!({"name": number.to_string(), "resourceVersion": "1"});
            serde_json::from_value(json!({"metadata": metadata, "spec": {"calendar": "shop"}, "status": status}))
                .unwrap()
        };
        notifier.observe(Input::Calendars(Change::Listed(Vec::new(), Version(1))), now);
        notifier.observe(Input::Releases(Change::Listed((0..20).map(release).collect(), Version(1))), now);

        let (mut hanging, mut delivered) = (0, 0);
        while let Some(mut jobs) = notifier.decide(now) {
            match jobs.pop() {
                Some(Job::Send(route, ..)) if route.sink == "hangs" => hanging += 1,
                Some(Job::Send(route, _, message)) => {
                    drop(notifier.observe(Input::Sent(route, message.id, Ok(())), now))
                }
                Some(Job::Store(_, _, status)) => delivered += 2 - status.notifications[0].pending.len(),
                None => {}
            }
        }
        assert_eq!((hanging, delivered), (4, 20));
    }

    #[test]
    fn a_deleted_release_without_a_calendar_is_served_unless_a_later_version_wrote_its_status() {
        for (format, expected) in [(FORMAT, 1), (FORMAT + 1, 0)] {
            let sinks = json!({"sinks": {"chat": {"type": "slack", "url": "https://chat.test"}}});
            let (mut notifier, now) =
                (Notifier::new(serde_json::from_value(sinks).unwrap(), "hub".into()), Timestamp::UNIX_EPOCH);
            let unsent =
                json!({"id": "1", "event": "Failed", "time": now, "message": "", "pending": [{"sink": "chat"}]});
            let release = json!({
                "metadata": {"name": "a", "resourceVersion": "1", "deletionTimestamp": now},
                "spec": {"calendar": "shop"},
                "status": {"format": format, "notifications": [unsent]},
            });
            let release = serde_json::from_value(release).unwrap();
            notifier.observe(Input::Calendars(Change::Listed(Vec::new(), Version(1))), now);
            notifier.observe(Input::Releases(Change::Listed(vec![release], Version(1))), now);

            let jobs = notifier.decide(now).unwrap();

            assert_eq!((jobs.len(), jobs.iter().all(|job| matches!(job, Job::Send(..)))), (expected, true));
        }
    }
}
