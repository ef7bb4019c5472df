//! What every format says of a notification, beside its message.

use crate::api::{Notification, NotificationEvent, ReleaseEvent};

/// Of the params, this has only the version, since a sink's readers may have no access to the namespace.
pub struct Facts<'a> {
    pub version: Option<&'a str>,
    /// The environment of the notification's stage, or the one that the release goes back in.
    pub environment: Option<&'a str>,
    /// For `Completed`: the environments that the release has entered.
    pub environments: Vec<&'a str>,
    pub goes_back_to: Option<&'a str>,
    /// Each person who had a part in it. The one who caused the event comes first.
    pub people: Vec<(Part, &'a str)>,
}

#[derive(Clone, Copy)]
pub enum Part {
    Created,
    WentBack,
    Rejected,
    RolledBack,
}

impl<'a> Facts<'a> {
    pub fn of(release: &'a ReleaseEvent, notification: &'a Notification) -> Self {
        let (go_back, event) = (release.spec.go_back.as_ref(), notification.event);
        let of_stage = release.status.as_ref().and_then(|status| status.environment_of(notification.stage.as_ref()?));
        let entered = release.execution().environments.iter().filter(|it| it.entered.is_some());
        let cause = if event == NotificationEvent::Rejected { Part::Rejected } else { Part::RolledBack };
        let origin = if release.goes_back() { Part::WentBack } else { Part::Created };
        let people = [(cause, notification.by.as_ref()), (origin, release.creator())];
        Self {
            version: notification.version.as_deref(),
            environment: go_back.map(|it| it.environment.as_str()).or(of_stage),
            environments: entered
                .filter(|_| event == NotificationEvent::Completed)
                .map(|it| it.name.as_str())
                .collect(),
            goes_back_to: go_back.map(|it| it.release.as_str()),
            people: people.into_iter().filter_map(|(part, user)| Some((part, user?.as_str()))).collect(),
        }
    }
}
