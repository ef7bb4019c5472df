//! What the hub remembers between two plans of one object. None of it is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use super::request_log::RequestLog;
use crate::placement::WebhookCache;
use crate::tekton::Run;

/// The controller's memory of one release, group or run.
#[derive(Debug, Default)]
pub struct ReconcileState {
    pub requests: RequestLog,
    pub webhook_cache: WebhookCache,
    /// The owner's runs that ended and were removed in spite of the finalizer, before their outcome was stored.
    pub removed_runs: Vec<Arc<Run>>,
    /// By run UID and state: since when the run has been in that state.
    pub timers: BTreeMap<(String, Timer), Timestamp>,
    /// Since when every plan has found the release in a cycle of releases that wait for each other.
    pub in_cycle_since: Option<Timestamp>,
    /// Whether the object's last few writes have all failed. The controller sets this before each plan.
    pub is_unwritable: bool,
    /// Whether the last plan was ready to create a run, but the write that must go with that had to wait. The object is
    /// planned again once the write may be sent.
    pub are_creates_deferred: bool,
}

impl ReconcileState {
    /// Forgets the rest, for an object that is gone or needs no plan. A create or a start that is in flight still takes
    /// a slot.
    pub fn keep_only_requests_in_flight(&mut self, now: Timestamp) {
        self.webhook_cache.retain(&BTreeSet::new(), now);
        self.requests.retain(&BTreeSet::new());
        (self.removed_runs, self.timers, self.in_cycle_since) = Default::default();
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
            && self.webhook_cache.is_empty()
            && self.removed_runs.is_empty()
            && self.timers.is_empty()
            && self.in_cycle_since.is_none()
            && !self.are_creates_deferred
    }
}

/// A state of a run that the hub times by its own clock. A new leader restarts the timers, which only makes it wait
/// longer.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Timer {
    /// The run is running, and has a timeout.
    Running,
    /// Tekton reports that it has failed to stop the run.
    FailedToStop,
    /// The hub wants the run stopped.
    Cancelling,
    /// The hub's requests to cancel the run fail.
    CancelFailing,
    /// The run's `spec.status` is `Cancelled`, but it has not ended.
    CancelledAtOnce,
    /// Tekton has failed to cancel the run, and the tasks before `finally` have ended.
    OnlyFinallyLeft,
    /// The run starts no more tasks, but some may not have ended.
    StoppingTasks,
    /// A person has cancelled the release with `--force`.
    Forced,
}
