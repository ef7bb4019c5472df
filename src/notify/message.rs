//! A notification in a sink's format.

use kube::ResourceExt;
use serde_json::{Value, json};

use super::facts::{Facts, Part};
use super::slack;
use crate::api::{Notification, NotificationEvent, ReleaseEvent};
use crate::runtime::config::SinkFormat;

pub struct Message {
    pub id: String,
    pub content_type: &'static str,
    pub body: Value,
}

impl Message {
    /// `link` is the address of the release's page.
    pub fn new(
        format: SinkFormat,
        hub: &str,
        release: &ReleaseEvent,
        notification: &Notification,
        link: Option<&str>,
    ) -> Self {
        let (content_type, body) = match format {
            SinkFormat::CloudEvents => {
                ("application/cloudevents+json; charset=utf-8", cloud_event(hub, release, notification, link))
            }
            SinkFormat::Slack => ("application/json", slack::body(release, notification, link)),
        };
        Self { id: notification.id.clone(), content_type, body }
    }
}

fn cloud_event(hub: &str, release: &ReleaseEvent, notification: &Notification, link: Option<&str>) -> Value {
    let Notification { id, event, time, stage, digest, message, .. } = notification;
    let (namespace, name) = (release.namespace().unwrap_or_default(), release.name_any());
    let mut data = json!({
        "namespace": namespace,
        "release": name,
        "releaseName": release.status.as_ref().map(|status| &status.release_name),
        "calendar": release.spec.calendar,
        "stage": stage,
        "digest": digest,
        "message": message,
    });
    if let Some(data) = data.as_object_mut() {
        let fields = optional_fields(release, Facts::of(release, notification), link);
        data.extend(fields.into_iter().filter(|(_, it)| !it.is_null()).map(|(name, it)| (name.to_owned(), it)));
    }
    json!({
        "specversion": "1.0",
        "id": id,
        "source": format!("/yardmaster/{hub}"),
        "type": cloud_event_type(*event),
        "subject": format!("{namespace}/{name}"),
        "time": time,
        "datacontenttype": "application/json",
        "data": data,
    })
}

fn optional_fields(release: &ReleaseEvent, facts: Facts, link: Option<&str>) -> Vec<(&'static str, Value)> {
    let mut fields = vec![
        ("version", json!(facts.version)),
        ("environment", json!(facts.environment)),
        ("environments", json!(Some(facts.environments).filter(|names| !names.is_empty()))),
        ("goesBackTo", json!(facts.goes_back_to)),
        ("url", json!(link)),
        ("imported", json!(release.is_imported().then_some(true))),
    ];
    let field_of = |part| match part {
        Part::Created | Part::WentBack => "createdBy",
        Part::Rejected => "rejectedBy",
        Part::RolledBack => "rolledBackBy",
    };
    fields.extend(facts.people.into_iter().map(|(part, user)| (field_of(part), json!(user))));
    fields
}

fn cloud_event_type(event: NotificationEvent) -> &'static str {
    match event {
        NotificationEvent::NeedsApproval => "dev.yardmaster.release.needs-approval",
        NotificationEvent::Completed => "dev.yardmaster.release.completed",
        NotificationEvent::Failed => "dev.yardmaster.release.failed",
        NotificationEvent::RolledBack => "dev.yardmaster.release.rolled-back",
        NotificationEvent::Stalled => "dev.yardmaster.release.stalled",
        NotificationEvent::Rejected => "dev.yardmaster.release.rejected",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cloud_event_names_the_version_the_environment_and_the_people_if_there_are_any() {
        let mut release = crate::release::overview::examples::release("a@eu b");
        let data = |release: &ReleaseEvent, stage: &str, version: Option<&str>, by: Option<&str>| {
            let notification = json!({
                "id": "1", "event": "Rejected", "time": "2027-01-01T00:00:00Z", "pending": [],
                "stage": stage, "version": version, "by": by, "message": "why",
            });
            cloud_event("hub", release, &serde_json::from_value(notification).unwrap(), None)["data"].take()
        };
        let plain = json!({
            "namespace": "team", "release": "cart", "releaseName": "", "calendar": "shop", "stage": "b",
            "digest": null, "message": "why",
        });
        assert_eq!(data(&release, "b", None, None), plain);

        release.spec.requested_by = Some("ann".into());
        let full = data(&release, "a", Some("1.10"), Some("bo"));
        assert_eq!(
            ["version", "environment", "createdBy", "rejectedBy"].map(|it| &full[it]),
            ["1.10", "eu", "ann", "bo"]
        );

        release.spec.go_back =
            serde_json::from_value(json!({"action": "a", "release": "old", "environment": "eu"})).unwrap();
        let going_back = data(&release, "b", None, None);
        assert_eq!(["goesBackTo", "environment", "createdBy"].map(|it| &going_back[it]), ["old", "eu", "ann"]);
    }

    #[test]
    fn every_format_links_to_the_releases_page_if_there_is_one() {
        let release = crate::release::overview::examples::release("a");
        let notification =
            json!({"id": "1", "event": "Failed", "time": "2027-01-01T00:00:00Z", "pending": [], "message": ""});
        let notification = serde_json::from_value(notification).unwrap();
        let body = |format, link| Message::new(format, "hub", &release, &notification, link).body;
        let url = crate::api::names::release_url("https://console.test", "team", "cart");

        assert_eq!(body(SinkFormat::CloudEvents, Some(&url))["data"]["url"], "https://console.test/releases/team/cart");
        let slack = body(SinkFormat::Slack, Some(&url));
        assert_eq!(slack["blocks"][2]["text"]["text"], format!("<{url}|Open in the console>"));
        assert!(slack["text"].as_str().unwrap().lines().any(|line| line == url), "{slack}");
    }
}
