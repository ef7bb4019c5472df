//! Everything that the release controller can ask its executor to do.

use std::sync::Arc;
use std::time::Duration;

use crate::api::{Owner, ReleaseFreeze};
use crate::fleet::RunKey;
use crate::placement::WebhookRequest;
use crate::release::effects::output::SchedulingResult;
use crate::release::effects::request::Request;
use crate::release::model::key::ReconcileKey;
use crate::release::model::templates::TemplateSource;
use crate::release::model::writes::{Precondition, Write};
use crate::release::reconcile::cleanup::Cleanup;
use crate::runtime::events::EventContent;
use crate::runtime::object::Key;

/// One piece of work for the executor.
#[derive(Debug)]
pub enum Job {
    /// Write to the management cluster, once live reads have confirmed the preconditions.
    Write(ReconcileKey, Write, Vec<Precondition>),
    /// Send a request to a worker.
    Send(ReconcileKey, Request),
    /// Call a scheduler webhook.
    CallWebhook(ReconcileKey, WebhookRequest),
    /// Count, in the metrics, that a policy was asked to place a stage.
    CountSchedulingAttempt(SchedulingResult),
    /// Delete a pending run that will never start, or remove a run's finalizer.
    CleanUp(RunKey, Cleanup),
    WatchTemplates(TemplateSource),
    UnwatchTemplates(TemplateSource),
    /// Write in the freeze's status that every decision from now on obeys it. `None` if the status says so already, or
    /// the freeze is gone.
    Acknowledge(Key, Option<Arc<ReleaseFreeze>>),
    WatchFollowed,
    WatchAdmissionPolicies,
    /// Update metrics and record Events for a release or a group, given its state before and after a change.
    PublishChange(Option<Owner>, Option<Owner>),
    RecordEvent(Owner, EventContent),
    /// Set the metric of how many runs wait for a slot on a worker.
    SetQueuedRunsMetric(String, usize),
    /// Delay reports and Events for this long, since a burst of writes is on.
    SignalBurst(Duration),
    /// Remove the metrics of a deleted calendar.
    ForgetCalendar(Key),
    /// Remove the metrics that other namespaces have of a calendar that is no longer shared.
    ForgetCalendarUsers(Key),
}
