//! The notifications that a release has yet to deliver, and those that it has lost.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{LostNotifications, Notification, NotificationEvent, ReleaseEvent, ReleaseEventStatus};

/// How many sinks `lostNotifications` lists: twice as many as a calendar may name, since it may name others later.
const MAX_SINKS_WITH_LOSSES: usize = 16;

impl ReleaseEvent {
    pub fn notifications(&self) -> &[Notification] {
        self.status.as_ref().map_or(&[], |status| &status.notifications)
    }

    pub fn lost_notifications(&self) -> &[LostNotifications] {
        self.status.as_ref().map_or(&[], |status| &status.lost_notifications)
    }

    /// Each sink that has lost notifications since the release was `before`, with how many it has lost since.
    pub fn notifications_lost_since<'a>(
        &'a self,
        before: &'a Self,
    ) -> impl Iterator<Item = (&'a LostNotifications, u32)> {
        self.lost_notifications().iter().filter_map(|loss| {
            let known = before.lost_notifications().iter().find(|it| it.sink == loss.sink).map_or(0, |it| it.count);
            Some((loss, u32::try_from(loss.count.saturating_sub(known)).ok().filter(|more| *more > 0)?))
        })
    }
}

impl ReleaseEventStatus {
    /// Counts one more notification that `sink` will never get.
    pub fn count_lost_notification(&mut self, sink: &str, event: NotificationEvent, message: String, time: Time) {
        let losses = &mut self.lost_notifications;
        let earlier = losses.extract_if(.., |loss| loss.sink == sink).next().map_or(0, |loss| loss.count);
        losses.push(LostNotifications {
            sink: sink.to_owned(),
            count: earlier.saturating_add(1),
            event,
            time,
            message,
        });
        losses.drain(..losses.len().saturating_sub(MAX_SINKS_WITH_LOSSES));
    }
}
