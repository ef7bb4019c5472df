//! The Kubernetes Events for a change of status. `release watch` prints the same messages.

use super::records::{changed_records, new_outcome};
use crate::api::end_reasons::{CONDITION_FALSE, NOT_IN_ENVIRONMENT};
use crate::api::{
    ActionRecord, EnvironmentStatus, ExecutionStatus, Owner, Phase, Placement, Reason, ReleaseEvent, RunRecord,
    RunStatus, Waiting,
};
use crate::runtime::conditions::{self, READY};
use crate::runtime::events::{EventContent, EventType};

pub fn events_between(old: &Owner, new: &Owner) -> Vec<EventContent> {
    let actions = new.execution().actions.iter().filter(|action| old.execution().action(&action.uid).is_none());
    let mut events: Vec<_> = actions.filter_map(action_event).collect();
    events
        .extend(new.execution().placements.iter().filter_map(|placement| placement_event(old.execution(), placement)));
    let mut entered = entered_environments(old, new);
    for (before, record) in changed_records(old.execution(), new.execution()) {
        // An entry is told after the end of the stage before it, and before the first run there.
        events.extend(entered.extract_if(.., |name| record.is_in(name) && record.uid.is_some()).map(entered_event));
        events.extend(run_started_event(before, record));
        events.extend(run_ended_event(before, record));
    }
    events.extend(entered.into_iter().map(entered_event));
    if let (Owner::Release(old), Owner::Release(new)) = (old, new) {
        events.extend(new_group_event(old, new));
        events.extend(waiting_events(old, new));
        events.extend(finished_event(old, new));
        let lost = new.notifications_lost_since(old).map(|(loss, _)| loss.summary());
        events.extend(lost.map(|message| EventContent::new(EventType::Warning, "NotificationLost", &message)));
    }
    events
}

/// The Event for an object whose status has just turned out to be from a later version of Yardmaster.
pub fn later_version_event(old: Option<&Owner>, new: &Owner) -> Option<EventContent> {
    let is_later = |owner: &Owner| owner.execution().is_from_a_later_version();
    let message = "a later version of Yardmaster wrote its status, so this hub leaves it alone: upgrade the hub";
    (is_later(new) && !old.is_some_and(is_later))
        .then(|| EventContent::new(EventType::Warning, "LaterVersion", message))
}

/// The environments that a release has just entered, for the first time or after a Retry.
fn entered_environments<'a>(old: &Owner, new: &'a Owner) -> Vec<&'a str> {
    let Owner::Release(release) = new else { return Vec::new() };
    let (before, after) = (old.execution(), release.execution());
    let is_new = |EnvironmentStatus { name, .. }: &&EnvironmentStatus| {
        let is_back = after.is_inside(name) && !before.is_inside(name) && !release.phase().is_finished();
        after.has_entered(name) && (is_back || !before.has_entered(name))
    };
    after.environments.iter().filter(is_new).map(|environment| &*environment.name).collect()
}

fn entered_event(environment: &str) -> EventContent {
    EventContent::new(EventType::Normal, "EnvironmentEntered", &format!("it entered environment {environment}"))
}

fn placement_event(old: &ExecutionStatus, placement: &Placement) -> Option<EventContent> {
    let before = old.placement(&placement.stage);
    let is_new =
        before.is_none_or(|before| before.decisions != placement.decisions && before.clusters != placement.clusters);
    let message = format!("stage {}: {}", placement.stage, placement.explanation);
    (is_new && !placement.clusters.is_empty()).then(|| EventContent::new(EventType::Normal, "Placed", &message))
}

fn action_event(action: &ActionRecord) -> Option<EventContent> {
    match (&action.refused, &action.group) {
        (Some(why), _) => {
            Some(EventContent::new(EventType::Warning, "ActionRefused", &format!("{}: {why}", action.summary())))
        }
        (None, None) => Some(EventContent::new(EventType::Normal, "ActionApplied", &action.summary())),
        (None, Some(_)) => None,
    }
}

/// How Events refer to the record: the start of their reason, and a phrase for their message.
fn reason_prefix_and_description(record: &RunRecord) -> (&'static str, String) {
    match &record.rollback_of {
        Some(stage) => ("Rollback", format!("the rollback of stage {stage}")),
        None if record.finally => ("Stage", format!("finally stage {}", record.pipeline)),
        None => ("Stage", format!("stage {}", record.pipeline)),
    }
}

fn run_started_event(before: Option<&RunRecord>, record: &RunRecord) -> Option<EventContent> {
    let has_started = |record: &RunRecord| {
        !record.shared && !record.is_check() && (record.status == RunStatus::Running || record.start_time.is_some())
    };
    let (prefix, work) = reason_prefix_and_description(record);
    let message = format!("{work} started on {} as PipelineRun {}", record.cluster, record.name);
    (has_started(record) && !before.is_some_and(has_started))
        .then(|| EventContent::new(EventType::Normal, &format!("{prefix}Started"), &message))
}

fn run_ended_event(before: Option<&RunRecord>, record: &RunRecord) -> Option<EventContent> {
    let (outcome, (prefix, work)) = (new_outcome(before, record)?, reason_prefix_and_description(record));
    let message = match outcome {
        RunStatus::Skipped if record.has_reason(CONDITION_FALSE) || record.has_reason(NOT_IN_ENVIRONMENT) => {
            format!("{work} was skipped: {}", record.message.as_deref().or(record.reason.as_deref())?)
        }
        RunStatus::Skipped if record.cluster.is_empty() => format!("{work} was skipped"),
        RunStatus::Skipped => format!("{work} was skipped on {}", record.cluster),
        RunStatus::Completed if record.is_check() => {
            format!("{work} passed its checks: {}", record.message.as_deref().unwrap_or_default())
        }
        _ if record.is_check() => record.describe_failure(),
        _ if record.cluster.is_empty() => {
            format!("{work} did not start: {}", record.message.as_deref().unwrap_or_default())
        }
        _ => format!("{work} ended on {}: {}", record.cluster, record.reason.as_deref().unwrap_or("no reason given")),
    };
    let event_type = if outcome == RunStatus::Failed { EventType::Warning } else { EventType::Normal };
    Some(EventContent::new(event_type, &format!("{prefix}{outcome}"), &message))
}

fn new_group_event(old: &ReleaseEvent, new: &ReleaseEvent) -> Option<EventContent> {
    let group = new
        .status
        .as_ref()?
        .group
        .as_ref()
        .filter(|group| group.number > 1 && old.group_name() != Some(&group.name))?;
    let message =
        format!("it is in a new group, {}: the earlier one has started, or has a release of this name", group.name);
    Some(EventContent::new(EventType::Normal, "NewGroup", &message))
}

/// One Event for each wait that has begun, however many stages share it.
fn waiting_events(old: &ReleaseEvent, new: &ReleaseEvent) -> Vec<EventContent> {
    let (before, after) = (Vec::from_iter(old.stage_waits()), Vec::from_iter(new.stage_waits()));
    let is_shared = |wait: &Waiting, other: &Waiting| {
        wait.reason == other.reason
            && (wait.message == other.message || wait.digest.is_some() && wait.digest == other.digest)
    };
    // A wait that has passed from one stage to another goes on, like one that stays at its stage.
    let goes_on = |stage: &str, wait: &Waiting| {
        let has_it = |other: &str| after.iter().any(|(name, it)| *name == other && it.reason == wait.reason);
        let mut alike = before.iter().filter(|(_, earlier)| earlier.reason == wait.reason);
        alike.any(|(other, earlier)| *other == stage || !has_it(other) || is_shared(wait, earlier))
    };
    let mut begun = Vec::<&Waiting>::new();
    for (stage, wait) in &after {
        // Every release has these waits just before a run starts, and the start has an Event of its own.
        let is_brief = Reason::AwaitingTekton.is(wait) || Reason::Sealing.is(wait);
        if !is_brief && !goes_on(stage, wait) && !begun.iter().any(|other| is_shared(wait, other)) {
            begun.push(wait);
        }
    }
    let event_type = |wait: &Waiting| if wait.is_routine() { EventType::Normal } else { EventType::Warning };
    begun.into_iter().map(|wait| EventContent::new(event_type(wait), &wait.reason, &wait.message)).collect()
}

fn finished_event(old: &ReleaseEvent, new: &ReleaseEvent) -> Option<EventContent> {
    let status = new.status.as_ref().filter(|status| status.phase.is_finished() && status.phase != old.phase())?;
    let ready = conditions::find(&status.conditions, READY)?;
    let event_type = if status.phase == Phase::Failed { EventType::Warning } else { EventType::Normal };
    Some(EventContent::new(event_type, &ready.reason, &ready.message))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::release::overview::examples::release;

    fn events(old: ReleaseEvent, new: ReleaseEvent) -> String {
        let events = events_between(&Owner::Release(old.into()), &Owner::Release(new.into()));
        Vec::from_iter(events.iter().map(|it| format!("{}: {}", it.reason, it.message))).join("; ")
    }

    #[test]
    fn a_wait_of_any_stage_has_one_event_when_it_begins() {
        let cases = [
            ("a=Running b", "a=Running b=Waiting/Soaking", "Soaking: b"),
            ("a=Waiting/Soaking b", "a=Waiting/Soaking b=Waiting/Soaking", "Soaking: b"),
            ("a b", "a=Waiting/Approval/1 b=Waiting/Approval/1", "Approval: a"),
            ("a b", "a=Waiting/Approval/1 b=Waiting/Approval/2", "Approval: a; Approval: b"),
            ("a=Waiting/Frozen b=Waiting/Turn", "b=Waiting/Turn a=Waiting/Frozen", ""),
            ("a=Waiting/Paused b", "a b=Waiting/Paused", ""),
            ("a", "a=Waiting/AwaitingTekton", ""),
        ];
        for (old, new, expected) in cases {
            assert_eq!(events(release(old), release(new)), expected, "{old} to {new}");
        }
    }

    #[test]
    fn a_skip_says_why_and_an_entry_names_the_environment() {
        let mut new = release("a=Skipped b@prod=Waiting");
        let execution = &mut new.status.as_mut().unwrap().execution;
        execution.pipeline_runs[0].reason = Some(CONDITION_FALSE.into());
        execution.pipeline_runs[0].message = Some("params.a is false".into());
        execution.edit_environment("prod", |it| it.entered = Some(conditions::whole_seconds(Default::default())));
        assert_eq!(
            events(release("a b@prod"), new.clone()),
            "StageSkipped: stage a was skipped: params.a is false; EnvironmentEntered: it entered environment prod"
        );
        assert_eq!(events(new.clone(), new), "");
    }
}
