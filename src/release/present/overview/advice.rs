//! The commands to suggest to a person who is looking at a release.

use super::approvals::approve_stage_flag;
use super::definition::calendar_change;
use super::possible::{can_be_retried, can_be_rolled_back};
use super::state::{Urgency, waits_for_an_edit};
use crate::api::{Reason, ReleaseEvent, Waiting};

/// The command that a person would most likely want next.
pub fn next_command(release: &ReleaseEvent) -> Option<String> {
    if let Some((_, wait)) = waits_for_an_edit(release).next() {
        return amend_command(release, wait);
    }
    match (Urgency::of(release), release.waiting()) {
        (Urgency::Approval, _) => approve_command(release, Waiting::is_or_hides_an_approval),
        (_, Some(wait)) if Reason::Paused.is(wait) || Reason::Held.is(wait) => release_command(release, "resume"),
        (Urgency::Failed, _) => release_command(release, "logs"),
        _ => approve_command(release, |wait| Reason::WindowClosed.is(wait) || Reason::Pinned.is(wait)),
    }
}

/// [`next_command`] and, after a failure, the retry and the rollback, unless the release shows that the hub would
/// refuse them.
pub fn next_commands(release: &ReleaseEvent) -> Vec<String> {
    let has_failed = Urgency::of(release) == Urgency::Failed;
    let actions = [("retry", can_be_retried(release)), ("rollback", can_be_rolled_back(release))];
    let actions = actions.into_iter().filter(|(_, is_possible)| has_failed && *is_possible);
    next_command(release).into_iter().chain(actions.filter_map(|(verb, _)| release_command(release, verb))).collect()
}

/// The command to approve a stage with such a wait. A wait has a digest only while an approval is missing.
fn approve_command(release: &ReleaseEvent, is_such: impl Fn(&Waiting) -> bool) -> Option<String> {
    let (stage, _) = release.stage_waits().find(|(_, wait)| is_such(wait) && wait.digest.is_some())?;
    Some(release_command(release, "approve")? + &approve_stage_flag(release, stage))
}

/// The amendment that may end the wait. `None` if its cause lies in neither the params nor the sealed calendar.
fn amend_command(release: &ReleaseEvent, wait: &Waiting) -> Option<String> {
    let release = Some(release).filter(|it| it.is_ordinary())?;
    let is_among = |reasons: &[Reason]| reasons.iter().any(|reason| reason.is(wait));
    let may_be_a_param = is_among(&[
        Reason::InvalidParams,
        Reason::TemplateError,
        Reason::ConditionError,
        Reason::ResultTooLarge,
        Reason::NoCluster,
    ]);
    let may_be_the_calendar = may_be_a_param || is_among(&[Reason::InvalidCalendar, Reason::InvalidRunAfter]);
    let latest = describe_calendar_change(release).and_then(|(_, amend)| amend).filter(|_| may_be_the_calendar);
    latest.or(release_command(release, "amend").filter(|_| may_be_a_param).map(|amend| amend + " -p NAME=VALUE"))
}

/// If the calendar has changed since the release was sealed: a sentence that says so, and the command that updates the
/// release, if one can.
pub fn describe_calendar_change(release: &ReleaseEvent) -> Option<(String, Option<String>)> {
    // A release that goes back is meant to have an earlier calendar.
    let (change, calendar) = (calendar_change(release).filter(|_| release.is_ordinary())?, &release.spec.calendar);
    let what = match &change.revision {
        Some(_) if change.changes.is_empty() => "has changed since".to_owned(),
        Some(_) => {
            let fields = crate::release::model::wait::name_list(change.changes.iter().map(|it| it.field.as_str()));
            format!("has changed since ({fields})")
        }
        None => "is gone or cannot be used".to_owned(),
    };
    let amend =
        change.revision.as_ref().filter(|_| release.can_be_amended()).and_then(|_| release_command(release, "amend"));
    Some((
        format!("the release keeps what it was sealed with, and calendar {calendar} {what}"),
        amend.map(|amend| amend + " --latest-calendar"),
    ))
}

fn release_command(release: &ReleaseEvent, verb: &str) -> Option<String> {
    Some(format!(
        "yardmaster release {verb} -n {} {}",
        release.metadata.namespace.as_ref()?,
        release.metadata.name.as_ref()?
    ))
}

/// Removes the advice to amend from a message about a release that has not been created.
pub fn without_amend_advice(message: &str) -> &str {
    message.rsplit_once(crate::release::reconcile::release::AMEND_ADVICE).map_or(message, |(cause, _)| cause)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn an_amendment_is_suggested_only_where_it_can_help() {
        let changed = json!({"revision": "new", "pipelines": []});
        let cases = [
            ("TemplateError", 2, Value::Null, Some("amend -n team cart -p NAME=VALUE")),
            ("TemplateError", 2, changed.clone(), Some("amend -n team cart --latest-calendar")),
            ("TemplateError", 1, Value::Null, None),
            ("RunConflict", 2, changed, None),
        ];
        for (reason, seen, changed, expected) in cases {
            let waiting = json!({"reason": reason, "message": ""});
            let status = json!({"observedGeneration": seen, "waiting": waiting, "calendarChanged": changed});
            let metadata = json!({"name": "cart", "namespace": "team", "generation": 2});
            let release = json!({"metadata": metadata, "spec": {"calendar": "shop"}, "status": status});
            let found = next_command(&serde_json::from_value(release).unwrap());
            assert_eq!(found, expected.map(|rest| format!("yardmaster release {rest}")), "{status}");
        }
    }

    #[test]
    fn the_next_command_names_a_stage_only_where_it_could_mean_several() {
        let cases = [
            ("a=Running b=Waiting/Approval/1 c=Waiting/Approval/1", "approve -n team cart"),
            ("a=Waiting/WindowClosed/1 b=Waiting/Approval/2", "approve -n team cart --stage b"),
            ("a=Running b=Waiting/ConditionError", "amend -n team cart -p NAME=VALUE"),
            ("a=Waiting/WindowClosed/1", "approve -n team cart"),
            ("a=Waiting/Pinned/1", "approve -n team cart"),
            ("a=Failed b=Running", "logs -n team cart"),
        ];
        for (text, expected) in cases {
            let found = next_command(&super::super::examples::release(text));
            assert_eq!(found, Some(format!("yardmaster release {expected}")), "{text}");
        }
    }
}
