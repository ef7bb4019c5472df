//! Turning each subject's plan into jobs: what to write, and whether to write it now.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::controller::{Job, Subject};
use super::pacing::{Circumstances, Difference};
use super::requests::Request;
use super::slots::Stake;
use super::track::{Attempt, Memory, Outbox};
use super::view::View;
use super::writes::Write;
use super::{action_status, calendar_status, cleanup, group, notifications, plan};
use crate::api::Ledger;
use crate::fleet::RunKey;
use crate::placement::Question;
use crate::runtime::backoff;
use crate::runtime::object::Key;
use crate::runtime::rush::Rush;

#[derive(Default)]
pub struct Decision {
    /// A write or a chore. The subject is not decided again until it has ended.
    pub job: Option<Job>,
    pub requests: Vec<Request>,
    pub wake_at: Option<Timestamp>,
    pub stake: Stake,
    pub questions: Vec<Question>,
    pub attempt: Option<Attempt>,
}

#[derive(Default)]
pub struct Decider {
    memories: BTreeMap<Subject, Memory>,
    /// The statuses whose writing has been put off, each with the time that it first differed.
    unwritten: BTreeMap<Subject, Timestamp>,
    pub rush: Rush<Subject>,
}

impl Decider {
    pub fn memory(&mut self, subject: Subject) -> &mut Memory {
        self.memories.entry(subject).or_default()
    }

    pub fn decide(&mut self, view: &View, subject: &Subject, now: Timestamp) -> Decision {
        let mut memory = self.memories.remove(subject).unwrap_or_default();
        let (differs_since, rush_ends) = (self.unwritten.remove(subject).unwrap_or(now), self.rush.end(now));
        let mut round =
            Round { view, subject, now, differs_since, rush_ends, is_write_put_off: false, memory: &mut memory };
        let decision = match subject {
            Subject::Release(key) => round.release(key),
            Subject::Group(key) => round.group(key),
            Subject::Action(key) => round.action(key),
            Subject::Calendar(key) => round.calendar(key),
            Subject::Run(key) => round.run(key),
        };
        if round.is_write_put_off {
            self.unwritten.insert(subject.clone(), differs_since);
        }
        let mut decision = decision.unwrap_or_else(|| {
            memory.forget_all_but_requests_under_way(now);
            Decision::default()
        });
        decision.stake.under_way = memory.exchanges.unsettled().collect();
        if !memory.is_empty() {
            self.memories.insert(subject.clone(), memory);
        }
        decision
    }
}

/// One decision. Each method returns `None` if the subject does not exist, or needs nothing.
struct Round<'a> {
    view: &'a View<'a>,
    subject: &'a Subject,
    now: Timestamp,
    differs_since: Timestamp,
    rush_ends: Option<Timestamp>,
    is_write_put_off: bool,
    memory: &'a mut Memory,
}

impl Round<'_> {
    fn release(&mut self, key: &Key) -> Option<Decision> {
        let release = self.view.release(key).filter(|release| !release.ledger().is_from_a_later_version())?;
        if let Some(write) = plan::hold_if_recreated(release) {
            return Some(self.conclude(Some(write), Outbox::default(), release.ledger()));
        }
        let plan::Plan { mut status, mut outbox } = plan::plan(self.view, release, self.memory, self.now)?;
        let is_due = self.is_due(Difference::of_release(release.status.as_ref(), &status), &mut outbox);
        if is_due {
            let notify = plan::report_to(self.view, release, status.report_to.as_ref()).notify;
            notifications::enqueue(release, &mut status, &notify, self.now);
        }
        Some(self.conclude(is_due.then(|| Write::release(release.clone(), status)), outbox, release.ledger()))
    }

    fn group(&mut self, key: &Key) -> Option<Decision> {
        let group = self.view.group(key).filter(|group| !group.ledger().is_from_a_later_version())?;
        let group::Plan { status, mut outbox } = group::plan(self.view, group, self.memory, self.now);
        let write = match status {
            Some(status) => {
                let is_due = self.is_due(Difference::of_group(group.status.as_ref(), &status), &mut outbox);
                is_due.then(|| Write::Group(group.clone(), Box::new(status)))
            }
            None => Some(Write::DeleteGroup(group.clone())),
        };
        Some(self.conclude(write, outbox, group.ledger()))
    }

    fn action(&self, key: &Key) -> Option<Decision> {
        let action = self.view.action(key).filter(|action| action.status.is_none())?;
        let answer = action_status::answer(self.view, action, self.now)?;
        let job = Job::Write(
            self.subject.clone(),
            Write::Action(action.clone(), answer.status),
            answer.precondition.into_iter().collect(),
        );
        Some(Decision { job: Some(job), ..Decision::default() })
    }

    fn calendar(&self, key: &Key) -> Option<Decision> {
        let calendar = self.view.calendar(key).ok()?;
        let object = calendar.object().ok()?;
        let (status, wake_at) = calendar_status::plan(self.view, (object, calendar), self.now);
        let write =
            (object.status.clone().unwrap_or_default() != status).then(|| Write::Calendar(object.clone(), status));
        let job = write.map(|write| Job::Write(self.subject.clone(), write, Vec::new()));
        Some(Decision { job, wake_at, ..Decision::default() })
    }

    fn run(&self, key: &RunKey) -> Option<Decision> {
        let chore = cleanup::plan(self.view, key)?;
        Some(match self.rush_ends.filter(|_| chore.may_trail()) {
            Some(time) => Decision { wake_at: Some(time), ..Decision::default() },
            None => Decision { job: Some(Job::CleanUp(key.clone(), chore)), ..Decision::default() },
        })
    }

    fn is_due(&mut self, difference: Option<Difference>, outbox: &mut Outbox) -> bool {
        let Some(difference) = difference else { return false };
        let circumstances = Circumstances {
            awaits_an_answer: !outbox.requests.is_empty() || self.memory.exchanges.is_any_under_way(),
            is_in_a_rush: self.rush_ends.is_some(),
        };
        let deadline = backoff::after(self.differs_since, difference.patience(circumstances));
        self.is_write_put_off = (self.differs_since..deadline).contains(&self.now);
        if self.is_write_put_off {
            outbox.wake_by(self.rush_ends.map_or(deadline, |end| end.min(deadline)));
        }
        !self.is_write_put_off
    }

    /// Notes what is being sent, and forgets what no longer matters. The owner's `own` write goes before its errand.
    fn conclude(&mut self, own: Option<Write>, outbox: Outbox, stored: &Ledger) -> Decision {
        let write = own.map(|write| (write, outbox.preconditions)).or(outbox.errand.map(|write| (write, Vec::new())));
        let job = write.map(|(write, preconditions)| Job::Write(self.subject.clone(), write, preconditions));
        outbox.requests.iter().for_each(|request| self.memory.exchanges.sent(request.id()));
        self.memory.exchanges.retain(&outbox.awaited);
        self.memory.in_a_ring_since = outbox.in_a_ring_since;
        self.memory.removed_runs.retain(|run| stored.open().any(|open| open.uid.as_ref() == Some(&run.uid)));
        outbox.questions.iter().for_each(|question| self.memory.consultations.asked(question.id, self.now));
        self.memory.consultations.retain(&outbox.consulted, self.now);
        let is_waiting = |(run, _): &(RunKey, _)| !outbox.requests.iter().any(|request| request.id().run == *run);
        let tickets =
            outbox.tickets.into_iter().filter(is_waiting).map(|(run, ticket)| (run.cluster, ticket)).collect();
        Decision {
            job,
            requests: outbox.requests,
            wake_at: outbox.wake_at,
            stake: Stake { tickets, reserves: outbox.reserves, ..Stake::default() },
            questions: outbox.questions,
            attempt: outbox.attempt,
        }
    }
}
