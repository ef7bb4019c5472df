//! A notification for Slack, laid out for a phone: what happened, why, who, and the command to run next.

use kube::ResourceExt;
use serde_json::{Value, json};

use super::facts::{Facts, Part};
use crate::api::names::abridge;
use crate::api::{Notification, NotificationEvent, ReleaseEvent};
use crate::release::overview::approve_stage_flag;
use crate::runtime::text::escape_controls;

/// Slack refuses a whole message if a header or another text has more characters than this.
const MAX_HEADER: usize = 150;
const MAX_TEXT: usize = 3000;

/// A longer name or version is cut in the title, so that the environment still shows.
const MAX_WORD_IN_TITLE: usize = 40;

/// `text` is for push notifications, and for the imitators of Slack that ignore `blocks`.
pub fn body(release: &ReleaseEvent, notification: &Notification, link: Option<&str>) -> Value {
    let facts = Facts::of(release, notification);
    let (title, details) = (title(release, notification.event, &facts), details(release, &facts));
    let (message, command) = (message(notification), command(release, notification));

    // In `plain_text`, nothing that a user or a run has written is read as markup.
    let plain = |text: &str, max| json!({"type": "plain_text", "text": escape_within(text, max), "emoji": false});
    let markup = |text: String| json!({"type": "section", "text": {"type": "mrkdwn", "text": text, "verbatim": true}});
    let mut blocks = vec![json!({"type": "header", "text": plain(&title, MAX_HEADER)})];
    blocks.extend(message.map(|message| json!({"type": "section", "text": plain(message, MAX_TEXT)})));
    blocks.push(json!({"type": "context", "elements": [plain(&details, MAX_TEXT)]}));
    blocks.extend(link.map(|url| markup(format!("<{}|Open in the console>", escape_within(url, MAX_TEXT / 2)))));
    blocks.push(markup(format!("`{}`", escape_within(&command, MAX_TEXT - 2))));

    let lines = Vec::from_iter([Some(&*title), message, Some(&details), link, Some(&command)].into_iter().flatten());
    let text = escape_within(&lines.join("\n"), usize::MAX);
    json!({"text": text, "blocks": blocks, "mrkdwn": false, "unfurl_links": false})
}

/// Such as `Failed: cart 1.4.2 in production`.
fn title(release: &ReleaseEvent, event: NotificationEvent, facts: &Facts) -> String {
    use NotificationEvent::*;
    let what = match (event, release.goes_back()) {
        (Completed, _) if release.is_imported() => "Imported",
        (Failed, _) if release.is_imported() => "Import failed",
        (NeedsApproval, false) => "Needs approval",
        (NeedsApproval, true) => "Going back needs approval",
        (Completed, false) => "Completed",
        (Completed, true) => "Went back",
        (Failed, false) => "Failed",
        (Failed, true) => "Going back failed",
        (RolledBack, false) => "Rolled back",
        (RolledBack, true) => "Going back was undone",
        (Stalled, false) => "Stalled",
        (Stalled, true) => "Going back has stalled",
        (Rejected, false) => "Rejected",
        (Rejected, true) => "Going back was rejected",
    };
    let word = |text: &str| abridge(&escape_controls(text), MAX_WORD_IN_TITLE);
    let name = release.status.as_ref().map(|status| status.release_name.clone()).filter(|name| !name.is_empty());
    let version = match (facts.version, facts.goes_back_to) {
        (version, Some(old)) => format!(" to {}", word(version.unwrap_or(old))),
        (version, None) => version.map(|version| format!(" {}", word(version))).unwrap_or_default(),
    };
    let environments = Some(facts.environments.join(", ")).filter(|names| !names.is_empty());
    let place = environments.as_deref().or(facts.environment).map(|it| format!(" in {it}")).unwrap_or_default();
    format!("{what}: {}{version}{place}", word(&name.unwrap_or_else(|| release.name_any())))
}

/// `None` if the title says it all.
fn message(notification: &Notification) -> Option<&str> {
    let is_in_the_title =
        ["", "the release completed", "the release was imported"].contains(&notification.message.trim());
    (!is_in_the_title).then_some(&notification.message)
}

/// One short line for each person, and one for the release.
fn details(release: &ReleaseEvent, facts: &Facts) -> String {
    let person = |(part, user): &(Part, &str)| match part {
        Part::Created if release.is_imported() => format!("Imported by {user}"),
        Part::Created => format!("Created by {user}"),
        Part::WentBack => format!("Going back asked for by {user}"),
        Part::Rejected => format!("Rejected by {user}"),
        Part::RolledBack => format!("Rollback asked for by {user}"),
    };
    let long_version = facts.version.filter(|it| it.len() > MAX_WORD_IN_TITLE).map(|it| format!("Version {it}"));
    let name = format!("Release {}/{}", release.namespace().unwrap_or_default(), release.name_any());
    let lines = facts.people.iter().map(person).chain(long_version).chain([name]);
    Vec::from_iter(lines.map(|line| escape_controls(&line))).join("\n")
}

fn command(release: &ReleaseEvent, Notification { stage, digest, .. }: &Notification) -> String {
    let (verb, flag) = match digest {
        Some(_) => ("approve", approve_stage_flag(release, stage.as_deref().unwrap_or_default())),
        None => ("describe", String::new()),
    };
    format!("yardmaster release {verb} -n {} {}{flag}", release.namespace().unwrap_or_default(), release.name_any())
}

/// Slack reads links and mentions between angle brackets. Its imitators also read `@channel`, unless a word joiner
/// breaks it. The result has at most `max` bytes, and is never cut inside an escape.
fn escape_within(text: &str, max: usize) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        let before = escaped.len();
        match character {
            '&' => escaped.push_str("&amp;"),
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            '@' => escaped.push_str("@\u{2060}"),
            _ => escaped.push(character),
        }
        if escaped.len() > max - '…'.len_utf8() {
            escaped.truncate(before);
            return escaped + "…";
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::release::overview::examples;

    fn release() -> ReleaseEvent {
        let mut release = examples::release("a@eu=Waiting/Approval/1 b@us=Waiting/Approval/2");
        release.spec.requested_by = Some("ann".into());
        release
    }

    fn sent(release: &ReleaseEvent, fields: Value) -> Value {
        let mut notification = json!({"id": "1", "time": "2027-01-01T00:00:00Z", "pending": [], "stage": "b", "version": "1.4", "message": ""});
        notification.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        body(release, &serde_json::from_value(notification).unwrap(), None)
    }

    #[test]
    fn what_happened_comes_first_and_then_why_and_who() {
        let (mut going_back, mut imported) = (release(), release());
        going_back.spec.go_back =
            serde_json::from_value(json!({"action": "a", "release": "old", "environment": "eu"})).unwrap();
        imported.spec.imported = Some(Default::default());
        let completed = json!({"event": "Completed", "message": "the release completed"});
        let cases = [
            (release(), completed.clone(), "Completed: cart 1.4 in us\nCreated by ann"),
            (
                release(),
                json!({"event": "Failed", "message": "why", "version": null}),
                "Failed: cart in us\nwhy\nCreated by ann",
            ),
            (
                release(),
                json!({"event": "Rejected", "by": "bo"}),
                "Rejected: cart 1.4 in us\nRejected by bo\nCreated by ann",
            ),
            (
                release(),
                json!({"event": "RolledBack", "by": "bo", "stage": null}),
                "Rolled back: cart 1.4\nRollback asked for by bo\nCreated by ann",
            ),
            (going_back.clone(), completed.clone(), "Went back: cart to 1.4 in eu\nGoing back asked for by ann"),
            (
                going_back,
                json!({"event": "Failed", "version": null}),
                "Going back failed: cart to old in eu\nGoing back asked for by ann",
            ),
            (imported, completed, "Imported: cart 1.4 in us\nImported by ann"),
        ];
        for (release, fields, expected) in cases {
            let body = sent(&release, fields);
            assert_eq!(
                body["text"],
                format!("{expected}\nRelease team/cart\nyardmaster release describe -n team cart")
            );
            assert_eq!(body["blocks"][0]["text"]["text"].as_str(), expected.lines().next());
        }
        let asking = sent(&release(), json!({"event": "NeedsApproval", "digest": "2"}));
        assert_eq!(asking["blocks"][2]["text"]["text"], "`yardmaster release approve -n team cart --stage b`");
    }

    #[test]
    fn any_text_stays_text_and_within_slacks_limits() {
        for nasty in ["<!here>", "&", "é*_`", "a\nb", "@all"] {
            let mut release = release();
            release.status.as_mut().unwrap().release_name = nasty.repeat(253);
            let (short, long) = (nasty.repeat(128), nasty.repeat(1024));
            let body = sent(&release, json!({"event": "Rejected", "version": short, "by": short, "message": long}));
            let blocks = &body["blocks"];
            for (object, max) in
                [(&blocks[0]["text"], 150), (&blocks[1]["text"], 3000), (&blocks[2]["elements"][0], 3000)]
            {
                let length = object["text"].as_str().unwrap().len();
                assert!(object["type"] == "plain_text" && (1..=max).contains(&length), "{object}");
            }
            assert!(!blocks[0]["text"]["text"].as_str().unwrap().contains('\n'));
            assert!(!body.to_string().contains('<') && !body.to_string().contains("@all"), "{body}");
        }
        assert_eq!(escape_within("<https://a.test|b> & c", 100), "&lt;https://a.test|b&gt; &amp; c");
        assert_eq!(escape_within("a<<<", 10), "a&lt;…");
    }
}
