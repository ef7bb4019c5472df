//! A plan's output, apart from the status.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::request::{Request, RequestId};
use super::state::Timer;
use crate::fleet::RunKey;
use crate::placement::{ComputeResources, WebhookRequest, WebhookRequestId};
use crate::release::model::slots::QueueEntry;
use crate::release::model::writes::{Precondition, Write};

/// What a plan asks for besides a status.
#[derive(Debug, Default)]
pub struct Effects {
    /// A write to another object, or to the owner's metadata. If the status must be written too, that goes first, and a
    /// later plan asks for this write again.
    pub prerequisite_write: Option<Write>,
    /// What live reads must confirm before either write.
    pub preconditions: Vec<Precondition>,
    /// The requests to send to workers now.
    pub requests: Vec<Request>,
    /// The requests whose answers the plan has asked for. The controller forgets all other answers.
    pub awaited: BTreeSet<RequestId>,
    /// The runs that wait for a slot, or are about to take one.
    pub queue_entries: Vec<(RunKey, QueueEntry)>,
    /// The CPU and memory that each of the owner's runs needs, and when the run started.
    pub reserved_resources: BTreeMap<RunKey, (ComputeResources, Option<Timestamp>)>,
    /// The requests to send to scheduler webhooks now.
    pub webhook_requests: Vec<WebhookRequest>,
    /// Like `awaited`, for scheduler webhooks.
    pub awaited_webhooks: BTreeSet<WebhookRequestId>,
    pub scheduling_result: Option<SchedulingResult>,
    /// When to plan again even if nothing changes.
    pub wake_at: Option<Timestamp>,
    /// The next plan's [`ReconcileState::timers`](super::state::ReconcileState::timers). A timer that is not here is
    /// reset.
    pub timers: BTreeMap<(String, Timer), Timestamp>,
    /// Since when the release has been in a cycle of waits. The next plan gets this too.
    pub in_cycle_since: Option<Timestamp>,
}

impl Effects {
    /// Has the object planned again no later than `time`.
    pub fn wake_by(&mut self, time: Timestamp) {
        self.wake_at = Some(self.wake_at.map_or(time, |earlier| earlier.min(time)));
    }
}

/// The `result` label of `yardmaster_scheduling_attempts_total`.
#[derive(Clone, Copy, Debug, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum SchedulingResult {
    Placed,
    Unschedulable,
    Error,
}
