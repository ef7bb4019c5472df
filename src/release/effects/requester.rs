//! How a plan sends requests to workers: never one that is already in flight, and each repeat after a longer delay.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::output::Effects;
use super::request::{Answer, Request, RequestId};
use super::request_log::SendTime;
use super::state::{ReconcileState, Timer};
use crate::api::{Reason, ReleaseEvent};
use crate::fleet::RunKey;
use crate::release::model::time::time_after;
use crate::release::model::wait::{Because, Blocked, Gate};
use crate::runtime::client::ApiError;
use crate::runtime::object::Key;

/// Reads earlier answers and timers from `state`, and adds requests and wake-up times to `effects`.
pub struct Requester<'a, 'o> {
    pub state: &'a ReconcileState,
    pub effects: &'o mut Effects,
    pub now: Timestamp,
}

impl<'a> Requester<'a, '_> {
    /// The last answer to `request`, if there is one. The controller keeps an answer only while each plan asks for it.
    pub fn answer(&mut self, request: &Request) -> Option<&'a Answer> {
        let id = request.id();
        let answer = self.state.requests.answer(&id);
        self.effects.awaited.insert(id);
        answer
    }

    /// Sends `request`, unless it is in flight or backing off. The gate is closed if the last try failed, and stays
    /// closed until one succeeds.
    pub fn send(&mut self, request: Request) -> Gate {
        let (id, answer) = (request.id(), self.answer(&request));
        match self.state.requests.send_time(&id, self.now) {
            SendTime::Now if self.effects.requests.iter().all(|other| other.id() != id) => {
                self.effects.requests.push(request)
            }
            SendTime::At(time) => self.effects.wake_by(time),
            SendTime::Now | SendTime::InFlight => {}
        }
        match answer {
            Some(Answer::Failed(error)) => Err(wait_for_failed_request(&id, error)),
            _ => Ok(()),
        }
    }

    /// Sends `request` again whenever its answer is `period` old, and returns the last answer.
    pub fn poll(&mut self, request: Request, period: SignedDuration) -> Option<&'a Answer> {
        let answer = self.answer(&request);
        if self.state.requests.answered_at(&request.id()).is_none_or(|time| self.is_past(time_after(time, period))) {
            // The caller sees a failure in the answer.
            let _ = self.send(request);
        }
        answer
    }

    /// The release that the cache lacks if it is retired, and `None` if there is no such release.
    pub fn retired_release(&mut self, key: &Key) -> Result<Option<&'a Arc<ReleaseEvent>>, Blocked> {
        let request = Request::ReadRelease(key.clone());
        match self.answer(&request) {
            Some(Answer::Release(found)) if found.as_ref().is_none_or(|release| release.is_retired()) => {
                Ok(found.as_ref())
            }
            // If the release exists and is not retired, the cache is behind.
            _ => self.send(request).and(Err(Blocked::Undetermined)),
        }
    }

    /// Whether the run with this UID has been in the state `timer` for `duration`. The timer starts at the first call,
    /// and is reset by any plan that does not call this.
    pub fn has_lasted(&mut self, uid: &str, timer: Timer, duration: SignedDuration) -> bool {
        let key = (uid.to_owned(), timer);
        let since = self.state.timers.get(&key).map_or(self.now, |since| self.now.min(*since));
        self.effects.timers.insert(key, since);
        self.is_past(time_after(since, duration))
    }

    /// Whether `time` has come. If not, the object is planned again then.
    pub fn is_past(&mut self, time: Timestamp) -> bool {
        if time > self.now {
            self.effects.wake_by(time);
        }
        time <= self.now
    }
}

pub fn namespace_not_found(RunKey { cluster, run }: &RunKey) -> Blocked {
    Reason::NamespaceNotFound.because(format!("worker {cluster} has no namespace {}: create it there", run.namespace))
}

fn wait_for_failed_request(request: &RequestId, error: &ApiError) -> Blocked {
    let fix = match error.code() {
        Some(403) if error.to_string().contains("cannot") => {
            "; give the hub's account there the role in deploy/worker-rbac.yaml"
        }
        _ => "",
    };
    match error.missing() {
        Some("namespaces") => namespace_not_found(&request.run),
        _ => Reason::WorkerError.because(format!("cannot {request}; trying again: {error}{fix}")),
    }
}
