//! One object's recent requests to workers, with their last answers.
//!
//! Safety does not depend on this log. A new leader starts without it, and sends the requests again.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::request::{Answer, RequestId};
use crate::fleet::RunKey;
use crate::release::model::slots::DispatchStep;
use crate::runtime::backoff;

/// The requests that are in flight, and those whose answers the last plan asked for.
#[derive(Debug, Default)]
pub struct RequestLog(BTreeMap<RequestId, RequestState>);

#[derive(Debug, Default)]
struct RequestState {
    is_in_flight: bool,
    answers: u32,
    /// The last answer, and the earliest time at which the request may be repeated.
    last: Option<(Answer, Timestamp)>,
    answered_at: Option<Timestamp>,
}

/// When a request may be sent.
#[derive(Debug, PartialEq)]
pub enum SendTime {
    Now,
    /// Not while the last try is unanswered.
    InFlight,
    /// The request has been answered, and may be repeated at this time. The delay grows with each answer.
    At(Timestamp),
}

impl RequestLog {
    pub fn answer(&self, id: &RequestId) -> Option<&Answer> {
        self.0.get(id)?.last.as_ref().map(|(answer, _)| answer)
    }

    pub fn answered_at(&self, id: &RequestId) -> Option<Timestamp> {
        self.0.get(id)?.answered_at
    }

    pub fn send_time(&self, id: &RequestId, now: Timestamp) -> SendTime {
        match self.0.get(id) {
            Some(RequestState { is_in_flight: true, .. }) => SendTime::InFlight,
            Some(RequestState { last: Some((_, retry_at)), .. }) if *retry_at > now => SendTime::At(*retry_at),
            _ => SendTime::Now,
        }
    }

    pub fn sent(&mut self, id: RequestId) {
        self.0.entry(id).or_default().is_in_flight = true;
    }

    pub fn answered(&mut self, id: RequestId, answer: Answer, now: Timestamp) {
        let request = self.0.entry(id).or_default();
        (request.is_in_flight, request.answered_at) = (false, Some(now));
        request.answers = request.answers.saturating_add(1);
        request.last = Some((answer, backoff::retry_at(request.answers, now)));
    }

    pub fn creates(&self) -> impl Iterator<Item = &RunKey> {
        self.0.keys().filter(|id| id.step == Some(DispatchStep::Create)).map(|id| &id.run)
    }

    pub fn is_any_in_flight(&self) -> bool {
        self.0.values().any(|request| request.is_in_flight)
    }

    /// The creates and starts that may have taken effect although no answer has said so. Each keeps its slot.
    pub fn unconfirmed_steps(&self) -> impl Iterator<Item = (RunKey, DispatchStep)> {
        // A start's patch fails its test, with 422, if an earlier start whose reply was lost has landed.
        let unconfirmed = self.0.iter().filter(|(id, request)| match request.last.as_ref().map(|(answer, _)| answer) {
            Some(Answer::Failed(error)) if id.step == Some(DispatchStep::Start) && error.code() == Some(422) => true,
            answer => request.is_in_flight || answer.is_some_and(Answer::is_in_doubt),
        });
        unconfirmed.filter_map(|(id, _)| Some((id.run.clone(), id.step?)))
    }

    /// Forgets every request that is neither in flight nor `wanted`.
    pub fn retain(&mut self, wanted: &BTreeSet<RequestId>) {
        self.0.retain(|id, request| request.is_in_flight || wanted.contains(id));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::release::effects::request::{Request, RunRef};
    use crate::runtime::client::ApiError;
    use crate::tekton::Run;

    #[test]
    fn a_start_whose_test_failed_counts_as_started_until_the_watch_says_otherwise() {
        let start = Request::Start(RunRef::of(&Run::default())).id();
        for (code, unconfirmed) in [(422, 1), (403, 0)] {
            let (mut log, error) =
                (RequestLog::default(), ApiError::Refused { code, message: "".into(), missing: None });
            log.answered(start.clone(), Answer::Failed(error), Timestamp::UNIX_EPOCH);
            assert_eq!(log.unconfirmed_steps().count(), unconfirmed);
        }
    }
}
