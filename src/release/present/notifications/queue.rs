//! Adding to `status.notifications`, the bounded queue of what has yet to be sent.

use jiff::Timestamp;
use kube::ResourceExt;

use crate::api::names::{Digest, abridge};
use crate::api::{Notification, NotificationEvent, Notify, PendingDelivery, ReleaseEvent, ReleaseEventStatus, Verb};
use crate::runtime::conditions::{MAX_MESSAGE, whole_seconds};

/// Beyond this many, notifications are dropped, so that a dead sink cannot fill a status.
const MAX_PENDING: usize = 16;

const ID_LENGTH: usize = 32;

/// What a notification says.
pub struct Notice {
    pub event: NotificationEvent,
    /// The stage that it is about.
    pub stage: Option<String>,
    pub digest: Option<String>,
    pub message: String,
}

impl Notice {
    pub fn new(event: NotificationEvent, stage: Option<&str>, message: &str) -> Self {
        let stage = stage.filter(|name| !name.is_empty()).map(str::to_owned);
        Self { event, stage, digest: None, message: abridge(message, MAX_MESSAGE) }
    }
}

pub fn sinks_for(notify: &[Notify], event: NotificationEvent) -> impl Iterator<Item = &String> {
    notify.iter().filter(move |it| it.events.is_empty() || it.events.contains(&event)).map(|it| &it.sink)
}

/// Queues the notice for the sinks that want it. A full queue drops its oldest notification, and `Failed` ones last.
pub fn push_notification(
    stored: &ReleaseEvent,
    status: &mut ReleaseEventStatus,
    notify: &[Notify],
    Notice { event, stage, digest, message }: Notice,
    now: Timestamp,
) {
    let pending: Vec<_> =
        sinks_for(notify, event).map(|sink| PendingDelivery { sink: sink.clone(), error: None }).collect();
    if pending.is_empty() {
        return;
    }
    // One write can hold the same event for several stages.
    let version = stored.resource_version().unwrap_or_default();
    let mut id = Digest::of(&[&status.key, &version, <&str>::from(event), stage.as_deref().unwrap_or_default()]);
    id.truncate(ID_LENGTH);
    let (time, version, by) = (whole_seconds(now), status.version.clone(), who_asked_for(event, status));
    status.notifications.push(Notification { id, event, time, stage, digest, version, by, message, pending });
    while status.notifications.len() > MAX_PENDING {
        let oldest = status.notifications.iter().position(|it| it.event != NotificationEvent::Failed).unwrap_or(0);
        let dropped = status.notifications.remove(oldest);
        for delivery in &dropped.pending {
            let why = format!("a release holds only {MAX_PENDING} that are unsent");
            status.count_lost_notification(&delivery.sink, dropped.event, why, whole_seconds(now));
        }
    }
}

/// The user whose Reject or Rollback has led to the event. A Retry or a Skip since then has moved past it.
fn who_asked_for(event: NotificationEvent, status: &ReleaseEventStatus) -> Option<String> {
    let verb = match event {
        NotificationEvent::Rejected => Verb::Reject,
        NotificationEvent::RolledBack | NotificationEvent::Failed => Verb::Rollback,
        _ => return None,
    };
    let mut accepted = status.execution.actions.iter().filter(|action| action.refused.is_none());
    let last = accepted.rfind(|it| it.action == verb || matches!(it.action, Verb::Retry | Verb::Skip))?;
    (last.action == verb).then(|| last.by.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(status: &mut ReleaseEventStatus, event: NotificationEvent, message: &str) {
        let notify = ["chat", "mail"].map(|sink| Notify { sink: sink.into(), events: Vec::new() });
        push_notification(
            &ReleaseEvent::new("a", Default::default()),
            status,
            &notify,
            Notice::new(event, None, message),
            Timestamp::UNIX_EPOCH,
        );
    }

    #[test]
    fn a_full_queue_drops_failures_last_and_counts_each_loss_for_each_sink() {
        let mut status = ReleaseEventStatus::default();
        let kept =
            |status: &ReleaseEventStatus| Vec::from_iter(status.notifications.iter().map(|it| it.message.clone()));
        push(&mut status, NotificationEvent::Failed, "first");
        (1..16).for_each(|number| push(&mut status, NotificationEvent::Stalled, &number.to_string()));
        assert_eq!(status.lost_notifications, []);

        push(&mut status, NotificationEvent::Completed, "16");
        assert_eq!(kept(&status)[..2], ["first", "2"]);
        let lost = "never got the notification Stalled: a release holds only 16 that are unsent";
        let summaries = Vec::from_iter(status.lost_notifications.iter().map(|loss| loss.summary()));
        assert_eq!(summaries, [format!("sink chat {lost}"), format!("sink mail {lost}")]);

        (0..15).for_each(|_| push(&mut status, NotificationEvent::Failed, "later"));
        push(&mut status, NotificationEvent::RolledBack, "newest");
        assert_eq!((&*kept(&status)[0], &*kept(&status)[15]), ("first", "later"));
        push(&mut status, NotificationEvent::Failed, "last");
        assert_eq!((&*kept(&status)[0], &*kept(&status)[15]), ("later", "last"));
        let counts = Vec::from_iter(status.lost_notifications.iter().map(|loss| (loss.count, loss.event)));
        assert_eq!(counts, [(18, NotificationEvent::Failed); 2]);
    }

    #[test]
    fn a_notification_names_only_the_person_who_asked_for_what_it_tells() {
        use NotificationEvent::*;
        let cases: [(_, &[&str], _); _] = [
            (Rejected, &["Approve", "Reject"], Some("Reject")),
            (Rejected, &["Reject", "Retry"], None),
            (RolledBack, &["Cancel", "Rollback"], Some("Rollback")),
            (RolledBack, &["Rollback", "Retry"], None),
            (Failed, &["Rollback"], Some("Rollback")),
            (Completed, &["Rollback"], None),
        ];
        for (event, verbs, expected) in cases {
            let action =
                |it| serde_json::json!({"name": it, "uid": it, "action": it, "by": it, "time": Timestamp::UNIX_EPOCH});
            let status = serde_json::json!({"version": "1.2", "actions": Vec::from_iter(verbs.iter().map(action))});
            let mut status = serde_json::from_value(status).unwrap();
            push(&mut status, event, "");
            let Notification { by, version, .. } = &status.notifications[0];
            assert_eq!((by.as_deref(), version.as_deref()), (expected, Some("1.2")), "{event} {verbs:?}");
        }
    }

    #[test]
    fn a_long_message_is_queued_whole() {
        let (mut status, message) = (ReleaseEventStatus::default(), "x".repeat(MAX_MESSAGE));
        push(&mut status, NotificationEvent::Failed, &message);
        assert_eq!(status.notifications[0].message, message);
    }
}
