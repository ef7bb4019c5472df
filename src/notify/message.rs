//! A notification in a sink's format.

use kube::ResourceExt;
use serde_json::{Value, json};

use crate::api::{Notification, NotificationEvent, ReleaseEvent};
use crate::release::overview::approve_stage_flag;
use crate::runtime::config::SinkFormat;

pub struct Message {
    pub id: String,
    pub content_type: &'static str,
    pub body: Value,
}

impl Message {
    /// A message includes no param, since a sink's readers may have no access to the namespace.
    pub fn new(format: SinkFormat, hub: &str, release: &ReleaseEvent, notification: &Notification) -> Self {
        let Notification { id, event, time, stage, digest, message, .. } = notification;
        let (namespace, name) = (release.namespace().unwrap_or_default(), release.name_any());
        let environment = release.status.as_ref().and_then(|status| status.environment_of(stage.as_ref()?));
        let (content_type, body) = match format {
            SinkFormat::CloudEvents => {
                let mut data = json!({
                    "namespace": namespace,
                    "release": name,
                    "releaseName": release.status.as_ref().map(|status| &status.release_name),
                    "calendar": release.spec.calendar,
                    "stage": stage,
                    "digest": digest,
                    "message": message,
                });
                if let Some((data, environment)) = data.as_object_mut().zip(environment) {
                    data.insert("environment".to_owned(), environment.into());
                }
                let event = json!({
                    "specversion": "1.0",
                    "id": id,
                    "source": format!("/yardmaster/{hub}"),
                    "type": cloud_event_type(*event),
                    "subject": format!("{namespace}/{name}"),
                    "time": time,
                    "datacontenttype": "application/json",
                    "data": data,
                });
                ("application/cloudevents+json; charset=utf-8", event)
            }
            SinkFormat::Slack => {
                let (verb, flag) = match digest {
                    Some(_) => ("approve", approve_stage_flag(release, stage.as_deref().unwrap_or_default())),
                    None => ("describe", String::new()),
                };
                let unnamed = environment.filter(|it| !message.contains(&format!("environment {it}")));
                let place = unnamed.map(|environment| format!(" in {environment}")).unwrap_or_default();
                let summary = slack_summary(&format!("Release {namespace}/{name}{place}"), *event, message);
                let text = format!("{summary}\nyardmaster release {verb} -n {namespace} {name}{flag}");
                ("application/json", json!({"text": escape_for_slack(&text), "mrkdwn": false, "unfurl_links": false}))
            }
        };
        Self { id: id.clone(), content_type, body }
    }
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

/// Names the release, and says once what happened to it. A notification's `message` says that itself, except for a
/// stall that is reported at once, whose message gives only the cause.
fn slack_summary(release: &str, event: NotificationEvent, message: &str) -> String {
    if event == NotificationEvent::Stalled && !message.starts_with("stuck for ") {
        return format!("{release} has stalled: {message}");
    }
    match message.strip_prefix("the release ") {
        Some(what_happened) => format!("{release} {what_happened}"),
        None => format!("{release}: {message}"),
    }
}

/// Slack reads links and mentions between angle brackets. Its imitators also read `@channel`, unless a
/// word joiner breaks it.
fn escape_for_slack(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('@', "@\u{2060}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slack_is_told_each_thing_once() {
        use NotificationEvent::*;
        let cases = [
            (Completed, "the release completed", " completed"),
            (Completed, "the release completed; skipped on us", " completed; skipped on us"),
            (NeedsApproval, "stage deploy needs approval", ": stage deploy needs approval"),
            (Failed, "stage deploy failed on eu", ": stage deploy failed on eu"),
            (RolledBack, "rolled back as far as stage canary", ": rolled back as far as stage canary"),
            (Rejected, "stage deploy did not start: Rejected", ": stage deploy did not start: Rejected"),
            (Stalled, "stuck for 5m, as ClusterNotReady: why", ": stuck for 5m, as ClusterNotReady: why"),
            (Stalled, "template deploy does not parse", " has stalled: template deploy does not parse"),
        ];
        let release = json!({"metadata": {"namespace": "shop", "name": "cart"}, "spec": {"calendar": "shop"}});
        let release = serde_json::from_value(release).unwrap();
        for (event, message, expected) in cases {
            let notification =
                json!({"id": "1", "event": event, "time": "2027-01-01T00:00:00Z", "message": message, "pending": []});
            let sent = Message::new(SinkFormat::Slack, "hub", &release, &serde_json::from_value(notification).unwrap());
            assert_eq!(
                sent.body["text"],
                format!("Release shop/cart{expected}\nyardmaster release describe -n shop cart")
            );
        }
    }

    #[test]
    fn both_formats_name_the_stages_environment() {
        let release = crate::release::overview::examples::release("a@eu=Waiting/Approval/1 b@us=Waiting/Approval/2 c");
        let body = |format, event: &str, stage: &str, digest: Option<&str>, message: &str| {
            let notification = json!({
                "id": "1", "event": event, "time": "2027-01-01T00:00:00Z", "pending": [],
                "stage": stage, "digest": digest, "message": message,
            });
            Message::new(format, "hub", &release, &serde_json::from_value(notification).unwrap()).body
        };
        assert_eq!(body(SinkFormat::CloudEvents, "Failed", "b", None, "")["data"]["environment"], "us");
        assert_eq!(body(SinkFormat::CloudEvents, "Failed", "c", None, "")["data"].get("environment"), None);
        assert_eq!(
            body(SinkFormat::Slack, "Failed", "a", None, "stage a failed")["text"],
            "Release team/cart in eu: stage a failed\nyardmaster release describe -n team cart"
        );
        let in_an_environment = "stage b in environment us needs approval";
        assert_eq!(
            body(SinkFormat::Slack, "NeedsApproval", "b", Some("2"), in_an_environment)["text"],
            "Release team/cart: stage b in environment us needs approval\n\
             yardmaster release approve -n team cart --stage b"
        );
    }

    #[test]
    fn a_runs_message_can_mention_nobody_and_disguise_no_link() {
        assert_eq!(
            escape_for_slack("<!here> & <https://a.test|b> @all"),
            "&lt;!here&gt; &amp; &lt;https://a.test|b&gt; @\u{2060}all"
        );
    }
}
