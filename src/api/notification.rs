//! A calendar's `notify`, and the notifications that a release has yet to deliver.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A sink, and the events that it is notified of.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Notify {
    /// The name of a sink in the hub's config.
    #[schemars(length(max = 63), pattern(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub sink: String,
    /// The events that the sink is notified of. Default: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 6))]
    pub events: Vec<NotificationEvent>,
}

/// What happened to the release.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize, strum::Display, strum::IntoStaticStr)]
pub enum NotificationEvent {
    NeedsApproval,
    Completed,
    Failed,
    RolledBack,
    Stalled,
    Rejected,
}

/// A notification that at least one sink has yet to accept.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct Notification {
    /// The notification's id, which is the same for every sink and every try.
    pub id: String,
    pub event: NotificationEvent,
    pub time: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
    /// For `NeedsApproval`: the digest that an Approve must name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// The release's `status.version` at the time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The user who rejected the release or asked for its rollback, if that is what the notification is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    pub message: String,
    /// The sinks that have yet to accept the notification.
    pub pending: Vec<PendingDelivery>,
}

/// A sink that has yet to accept a notification.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct PendingDelivery {
    pub sink: String,
    /// Why the last try to deliver to this sink failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// The notifications that one sink will never get.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct LostNotifications {
    pub sink: String,
    /// How many notifications the hub gave up delivering to the sink.
    pub count: i32,
    /// The event of the last lost notification.
    pub event: NotificationEvent,
    /// When the hub gave up on the last one.
    pub time: Time,
    /// Why the hub gave up on the last one.
    pub message: String,
}

/// A wait that is not a routine part of a release. It counts as one wait across changes of reason and short breaks.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct UnplannedWait {
    /// When the wait began. The time until a `Stalled` notification counts from this.
    pub since: Time,
    /// When the wait ended. If the release soon waits again, that counts as the same wait.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended: Option<Time>,
    /// The waiting reasons that the sinks have been notified of.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notified: Vec<String>,
}

impl LostNotifications {
    pub fn summary(&self) -> String {
        let Self { sink, count, event, message, .. } = self;
        match count {
            1 => format!("sink {sink} never got the notification {event}: {message}"),
            _ => format!("sink {sink} never got {count} notifications, the last of them {event}: {message}"),
        }
    }
}
