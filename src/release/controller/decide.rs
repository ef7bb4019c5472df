//! Calling the planner for one object, and turning its plan into jobs: what to write and send, and whether to do it
//! now.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::job::Job;
use super::pacing::{Circumstances, StatusChange};
use super::throttle::{Priority, Server, Throttle};
use crate::api::{ExecutionStatus, Reason};
use crate::fleet::RunKey;
use crate::placement::WebhookRequest;
use crate::release::effects::output::{Effects, SchedulingResult};
use crate::release::effects::request::{Request, RequestId};
use crate::release::effects::requester::Requester;
use crate::release::effects::state::ReconcileState;
use crate::release::model::calendar_ref::CalendarRef;
use crate::release::model::key::ReconcileKey;
use crate::release::model::slots::{QueueEntry, Reservations};
use crate::release::model::writes::Write;
use crate::release::present::notifications;
use crate::release::reconcile::{action, calendar, cleanup, group, release};
use crate::release::store::view::View;
use crate::runtime::backoff;
use crate::runtime::burst::BurstDetector;
use crate::runtime::object::{Key, Object};

/// What the controller is to do for one object.
#[derive(Default)]
pub struct Decision {
    /// A write or a cleanup. The object is not planned again until that has ended.
    pub job: Option<Job>,
    pub requests: Vec<Request>,
    pub wake_at: Option<Timestamp>,
    pub reservations: Reservations,
    pub webhook_requests: Vec<WebhookRequest>,
    pub scheduling_result: Option<SchedulingResult>,
    /// Whether a write was left out, because the throttle has no room or another object is creating the same revision.
    pub is_write_deferred: bool,
    /// Other objects to plan again, since the throttle has room for them now.
    pub admitted: Vec<ReconcileKey>,
    /// Why cleanup cannot stop a run that no open attempt records.
    pub why_unstoppable: Option<String>,
    queue_entries: Vec<(RunKey, QueueEntry)>,
    /// The priority of the write. If that is urgent, so are the requests.
    priority: Option<Priority>,
}

/// Makes a [`Decision`] for one object at a time, and keeps what it must remember between them.
#[derive(Default)]
pub struct Decider {
    states: BTreeMap<ReconcileKey, ReconcileState>,
    /// The objects whose status write is delayed or deferred, each with the time when its status first differed.
    unwritten: BTreeMap<ReconcileKey, Timestamp>,
    /// The revisions that are being created, by the object whose write creates each.
    creating_revisions: BTreeMap<ReconcileKey, String>,
    pub throttle: Throttle,
    pub bursts: BurstDetector<ReconcileKey>,
}

impl Decider {
    pub fn state(&mut self, reconcile_key: ReconcileKey) -> &mut ReconcileState {
        self.states.entry(reconcile_key).or_default()
    }

    /// Plans the object. The result has only the write and the requests that may be sent now.
    pub fn decide(&mut self, view: &View, reconcile_key: &ReconcileKey, now: Timestamp) -> Decision {
        let mut state = self.states.remove(reconcile_key).unwrap_or_default();
        let (differs_since, burst_ends) =
            (self.unwritten.remove(reconcile_key).unwrap_or(now), self.bursts.current_end(now));
        let mut reconciliation = Reconciliation {
            view,
            key: reconcile_key,
            now,
            differs_since,
            burst_ends,
            is_write_delayed: false,
            state: &mut state,
        };
        let decision = match reconcile_key {
            ReconcileKey::Release(key) => reconciliation.release(key),
            ReconcileKey::Group(key) => reconciliation.group(key),
            ReconcileKey::Action(key) => reconciliation.action(key),
            ReconcileKey::Calendar(key) => reconciliation.calendar(key),
            ReconcileKey::Run(key) => reconciliation.run(key),
        };
        let is_write_delayed = reconciliation.is_write_delayed;
        let mut decision = decision.unwrap_or_else(|| {
            state.keep_only_requests_in_flight(now);
            Decision::default()
        });
        state.are_creates_deferred = self.apply_throttle(reconcile_key, &mut decision);
        if is_write_delayed || decision.is_write_deferred {
            self.unwritten.insert(reconcile_key.clone(), differs_since);
        }
        decision.requests.iter().for_each(|request| state.requests.sent(request.id()));
        let sent: BTreeSet<_> = decision.requests.iter().map(|request| request.id().run).collect();
        let queue_entries =
            std::mem::take(&mut decision.queue_entries).into_iter().filter(|(run, _)| !sent.contains(run));
        decision.reservations.queue_entries = queue_entries.map(|(run, entry)| (run.cluster, entry)).collect();
        if state.are_creates_deferred {
            // The next plan may pick another worker, so the owner keeps its place in every queue that it was in.
            let has_a_limit = |cluster: &str| view.cluster(cluster).is_some_and(|it| it.run_limit().is_some());
            let earlier = view.slots_untracked().entries_of(reconcile_key).filter(|(cluster, _)| has_a_limit(cluster));
            decision.reservations.queue_entries.extend(earlier.cloned());
        }
        decision.reservations.in_flight = state.requests.unconfirmed_steps().collect();
        if !state.is_empty() {
            self.states.insert(reconcile_key.clone(), state);
        }
        decision
    }

    /// Notes that a request has ended or, for `None`, a write. Returns the objects to plan again, since the throttle
    /// has room for them now.
    pub fn answered(&mut self, reconcile_key: &ReconcileKey, request: Option<RequestId>) -> Vec<ReconcileKey> {
        self.throttle.answered(&(reconcile_key.clone(), request))
    }

    pub fn are_creates_deferred(&self, owner: &ReconcileKey) -> bool {
        self.states.get(owner).is_some_and(|state| state.are_creates_deferred)
    }

    pub fn awaits_a_create_on(&self, owner: &ReconcileKey, cluster: &str) -> bool {
        self.states.get(owner).is_some_and(|state| state.requests.creates().any(|run| run.cluster == cluster))
    }

    /// The name of the revision that the object's write was creating, if any. Call this when the write has ended.
    pub fn take_created_revision(&mut self, reconcile_key: &ReconcileKey) -> Option<String> {
        self.creating_revisions.remove(reconcile_key)
    }

    /// Removes from the decision whatever must wait. Returns whether it had creates, which wait for its write.
    fn apply_throttle(&mut self, reconcile_key: &ReconcileKey, decision: &mut Decision) -> bool {
        let is_create = |request: &Request| matches!(request, Request::Create(_));
        let has_creates = decision.requests.iter().any(is_create);
        let (mut previous, write_priority) =
            (self.throttle.begin_plan(reconcile_key), decision.priority.unwrap_or(Priority::New));
        if let Some(Job::Write(_, write, _)) = &decision.job {
            let revision =
                if let Write::CreateRevision(objects) = write { Some(objects.0.key().name.clone()) } else { None };
            // Only one release of a burst creates their revision. The others depend on it, so they are woken when that
            // write ends.
            let is_repeated =
                revision.as_ref().is_some_and(|name| self.creating_revisions.values().any(|other| other == name));
            let priority = if has_creates { write_priority.min(Priority::Placed) } else { write_priority };
            if !is_repeated && self.throttle.admit(&mut previous, (reconcile_key.clone(), None), Server::Hub, priority)
            {
                self.creating_revisions.extend(revision.map(|name| (reconcile_key.clone(), name)));
            } else {
                (decision.job, decision.is_write_deferred) = (None, true);
                // The write may store the placement. Without that, the next plan would not recognise the new run as its
                // own.
                decision.requests.retain(|request| !is_create(request));
            }
        }
        let priority =
            |request: &Request| if write_priority == Priority::Urgent { write_priority } else { priority_of(request) };
        decision.requests.sort_by_key(priority);
        decision.requests.retain(|request| {
            let id = request.id();
            let server = Server::Worker(id.run.cluster.clone());
            matches!(request, Request::TrialRender(_))
                || self.throttle.admit(&mut previous, (reconcile_key.clone(), Some(id)), server, priority(request))
        });
        decision.admitted = self.throttle.end_plan(previous);
        has_creates && decision.is_write_deferred
    }
}

fn priority_of(request: &Request) -> Priority {
    match request {
        Request::Withdraw(_) | Request::Cancel(..) | Request::Delete(_) | Request::StopTasks(..) => Priority::Urgent,
        Request::Start(_) | Request::Read(_) | Request::Relabel(..) | Request::Query(_) => Priority::Started,
        Request::ReadArchive(_) | Request::ReadRelease(_) => Priority::Started,
        Request::Create(_) | Request::TrialRender(_) | Request::ReadPipeline(_) => Priority::New,
        Request::ReadTasks(_) => Priority::Background,
    }
}

/// The priority of the write that changes an owner's status from `stored` to `planned`.
fn priority_between(stored: &ExecutionStatus, planned: &ExecutionStatus) -> Priority {
    let is_urgent = |execution: &ExecutionStatus| {
        execution.cancelling
            || !execution.rollbacks_owed.is_empty()
            || execution.is_expedited()
            || execution.go_back.is_some()
    };
    if is_urgent(stored) || is_urgent(planned) || stored.decided_action_count() != planned.decided_action_count() {
        Priority::Urgent
    } else if planned.has_started() {
        Priority::Started
    } else {
        Priority::New
    }
}

/// The making of one decision. The method for each kind returns `None` if the object does not exist, or needs nothing.
struct Reconciliation<'a> {
    view: &'a View<'a>,
    key: &'a ReconcileKey,
    now: Timestamp,
    differs_since: Timestamp,
    burst_ends: Option<Timestamp>,
    is_write_delayed: bool,
    state: &'a mut ReconcileState,
}

impl Reconciliation<'_> {
    fn release(&mut self, key: &Key) -> Option<Decision> {
        // The reply to the write that retires a release keeps it in the cache until the watch drops it.
        let release =
            self.view.release(key).filter(|it| !it.execution().is_from_a_later_version() && !it.is_retired())?;
        if let Some(write) = release::hold_if_recreated(release) {
            return Some(self.decision(Some(write), Effects::default(), release.execution(), Priority::New));
        }
        let release::ReleasePlan { mut status, mut effects } = release::plan(self.view, release, self.state, self.now)?;
        let is_due = self.is_write_due(StatusChange::of_release(release.status.as_ref(), &status), &mut effects);
        if is_due && !release.is_imported() {
            let notify = release::report_to(self.view, release, status.report_to.as_ref()).notify;
            notifications::enqueue(release, &mut status, &notify, self.now);
        }
        let priority = priority_between(release.execution(), &status.execution);
        Some(self.decision(
            is_due.then(|| Write::release(release.clone(), status)),
            effects,
            release.execution(),
            priority,
        ))
    }

    fn group(&mut self, key: &Key) -> Option<Decision> {
        let group = self.view.group(key).filter(|group| !group.execution().is_from_a_later_version())?;
        let group::GroupPlan { status, mut effects } = group::plan(self.view, group, self.state, self.now);
        let priority =
            priority_between(group.execution(), status.as_ref().map_or(group.execution(), |it| &it.execution));
        let write = match status {
            Some(status) => {
                let is_due = self.is_write_due(StatusChange::of_group(group.status.as_ref(), &status), &mut effects);
                is_due.then(|| Write::Group(group.clone(), Box::new(status)))
            }
            None => Some(Write::DeleteGroup(group.clone())),
        };
        Some(self.decision(write, effects, group.execution(), priority))
    }

    fn action(&mut self, key: &Key) -> Option<Decision> {
        let action = self.view.action(key).filter(|action| action.status.is_none())?;
        let mut effects = Effects::default();
        let requester = Requester { state: self.state, effects: &mut effects, now: self.now };
        let write = action::plan(self.view, action, requester);
        Some(self.decision(write, effects, &ExecutionStatus::default(), Priority::Urgent))
    }

    fn calendar(&self, key: &Key) -> Option<Decision> {
        let calendar = self.view.calendar(&CalendarRef::local(key)).ok()?;
        let object = calendar.object().ok()?;
        let (status, wake_at) = calendar::plan(self.view, (object, calendar), self.now);
        let write =
            (object.status.clone().unwrap_or_default() != status).then(|| Write::Calendar(object.clone(), status));
        let job = write.map(|write| Job::Write(self.key.clone(), write, Vec::new()));
        Some(Decision { job, wake_at, ..Decision::default() })
    }

    fn run(&mut self, key: &RunKey) -> Option<Decision> {
        let mut effects = Effects::default();
        let requester = Requester { state: self.state, effects: &mut effects, now: self.now };
        let (cleanup, blocked) =
            cleanup::plan(self.view, key, requester).map_or_else(|it| (None, Some(it)), |it| (it, None));
        let failure_to_stop = blocked.filter(|it| it.is_any_of(&[Reason::CannotStop, Reason::WorkerError]));
        let why_unstoppable = failure_to_stop.and_then(|blocked| Some(blocked.waiting()?.message.clone()));
        let delayed_until = self.burst_ends.filter(|_| cleanup.as_ref().is_some_and(|cleanup| cleanup.may_be_delayed));
        delayed_until.into_iter().for_each(|time| effects.wake_by(time));
        let job = cleanup.filter(|_| delayed_until.is_none()).map(|cleanup| Job::CleanUp(key.clone(), cleanup));
        Some(Decision {
            job,
            why_unstoppable,
            ..self.decision(None, effects, &ExecutionStatus::default(), Priority::New)
        })
    }

    /// Whether to write the status now. If the write is delayed instead, this sets when to plan again.
    fn is_write_due(&mut self, change: Option<StatusChange>, effects: &mut Effects) -> bool {
        let Some(change) = change else { return false };
        let circumstances = Circumstances {
            awaits_an_answer: !effects.requests.is_empty() || self.state.requests.is_any_in_flight(),
            is_in_a_burst: self.burst_ends.is_some(),
        };
        let deadline = backoff::after(self.differs_since, change.max_delay(circumstances));
        self.is_write_delayed = (self.differs_since..deadline).contains(&self.now);
        if self.is_write_delayed {
            effects.wake_by(self.burst_ends.map_or(deadline, |end| end.min(deadline)));
        }
        !self.is_write_delayed
    }

    /// Turns a plan's effects into a decision, and drops the state that the plan no longer needs. A decision has one
    /// write: `own_write` if there is one, or else the prerequisite write.
    fn decision(
        &mut self,
        own_write: Option<Write>,
        effects: Effects,
        stored: &ExecutionStatus,
        priority: Priority,
    ) -> Decision {
        let write = own_write.or(effects.prerequisite_write);
        let job = write.map(|write| Job::Write(self.key.clone(), write, effects.preconditions));
        self.state.requests.retain(&effects.awaited);
        (self.state.timers, self.state.in_cycle_since) = (effects.timers, effects.in_cycle_since);
        self.state.removed_runs.retain(|run| stored.open_attempts().any(|open| open.uid.as_ref() == Some(&run.uid)));
        effects
            .webhook_requests
            .iter()
            .for_each(|webhook_request| self.state.webhook_cache.record_sent(webhook_request.id, self.now));
        self.state.webhook_cache.retain(&effects.awaited_webhooks, self.now);
        Decision {
            job,
            requests: effects.requests,
            wake_at: effects.wake_at,
            reservations: Reservations { resources: effects.reserved_resources, ..Reservations::default() },
            webhook_requests: effects.webhook_requests,
            scheduling_result: effects.scheduling_result,
            queue_entries: effects.queue_entries,
            priority: Some(priority),
            ..Decision::default()
        }
    }
}
