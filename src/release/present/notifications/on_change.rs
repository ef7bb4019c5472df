//! The notifications that a change of status calls for at once.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::queue::{Notice, push_notification};
use super::unplanned_wait::{mark_as_notified, update_unplanned_wait};
use crate::api::{NotificationEvent, Notify, Phase, Reason, ReleaseEvent, ReleaseEventStatus, RunRecord, Waiting};
use crate::release::present::overview::{failed_finally_stages, failed_stages};
use crate::release::reconcile::release::ROLLED_BACK;
use crate::runtime::conditions::{self, READY};

/// What a status has to tell the sinks. They are told when a status has an occasion that the one before did not.
#[derive(PartialEq)]
enum Occasion {
    Completed {
        round: i32,
    },
    Rejected {
        round: i32,
    },
    /// This begins when the stage has failed for good, and lasts when the phase follows.
    Failed {
        round: i32,
        stage: Option<String>,
    },
    RolledBack {
        records: usize,
    },
    RollbackFailed {
        records: usize,
    },
    FinallyFailed {
        stage: String,
        attempt: i32,
    },
    NeedsApproval {
        digest: String,
    },
    Stalled {
        reason: String,
    },
}

/// Adds to `status`, which is about to be written, a notification for each way in which it differs from the `stored`
/// one.
pub fn enqueue(stored: &ReleaseEvent, status: &mut ReleaseEventStatus, notify: &[Notify], now: Timestamp) {
    update_unplanned_wait(stored.status.as_ref(), status, notify, now);
    if notify.is_empty() {
        return;
    }
    let before = stored.status.as_ref().map(occasions).unwrap_or_default();
    let mut new = occasions(status);
    new.retain(|(occasion, _)| before.iter().all(|(earlier, _)| earlier != occasion));
    // If one write stores both a failure and its rollback's failure, notify once.
    if new.iter().any(|(occasion, _)| matches!(occasion, Occasion::Failed { .. })) {
        new.retain(|(occasion, _)| !matches!(occasion, Occasion::RollbackFailed { .. }));
    }
    for (_, notice) in new {
        if notice.event != NotificationEvent::Stalled || mark_as_notified(status) {
            push_notification(stored, status, notify, notice, now);
        }
    }
}

fn occasions(status: &ReleaseEventStatus) -> Vec<(Occasion, Notice)> {
    let mut all = failures(status);
    all.extend(other_outcome(status));
    all.extend(rollback_outcome(status));
    all.extend(failed_finally_stages(&status.execution).map(|record| {
        let notice = Notice::new(NotificationEvent::Failed, Some(record.stage()), &record.describe_failure());
        (Occasion::FinallyFailed { stage: record.pipeline.clone(), attempt: record.attempt }, notice)
    }));
    all.extend(approvals(status));
    all.extend(stall(status));
    all
}

fn ready_message(status: &ReleaseEventStatus) -> &str {
    conditions::find(&status.conditions, READY).map_or("", |ready| &ready.message)
}

/// The stage that a release has ended at, which is never a `finally` stage.
fn last_stage(status: &ReleaseEventStatus) -> Option<&str> {
    let is_finally = |name: &&str| status.stages.iter().any(|stage| stage.finally && stage.name == *name);
    status.stage.as_deref().filter(|it| !is_finally(it)).or(status.execution.last_attempt().map(RunRecord::stage))
}

fn failures(status: &ReleaseEventStatus) -> Vec<(Occasion, Notice)> {
    let (round, has_failed) = (status.execution.round, status.phase == Phase::Failed);
    let of_stage = |record: &RunRecord| {
        // The condition tells of the rollback too, but only of the first failure.
        let is_in_the_condition = has_failed && status.execution.unresolved_failure() == Some(record);
        let message = if is_in_the_condition { ready_message(status).to_owned() } else { record.describe_failure() };
        let notice = Notice::new(NotificationEvent::Failed, Some(record.stage()), &message);
        (Occasion::Failed { round, stage: Some(record.pipeline.clone()) }, notice)
    };
    let mut all = Vec::from_iter(failed_stages(status).map(of_stage));
    if has_failed && all.is_empty() {
        let notice = Notice::new(NotificationEvent::Failed, last_stage(status), ready_message(status));
        all.push((Occasion::Failed { round, stage: None }, notice));
    }
    all
}

fn other_outcome(status: &ReleaseEventStatus) -> Option<(Occasion, Notice)> {
    let (round, message) = (status.execution.round, ready_message(status));
    match status.phase {
        Phase::Completed => Some((
            Occasion::Completed { round },
            Notice::new(NotificationEvent::Completed, last_stage(status), message),
        )),
        Phase::Cancelled => {
            let stage = status.execution.unresolved_failures().find(|record| record.is_rejection())?.stage();
            Some((Occasion::Rejected { round }, Notice::new(NotificationEvent::Rejected, Some(stage), message)))
        }
        _ => None,
    }
}

fn rollback_outcome(status: &ReleaseEventStatus) -> Option<(Occasion, Notice)> {
    // The `finally` stages that follow a rollback do not make it a new one.
    let records = status.execution.pipeline_runs.iter().filter(|record| !record.finally).count();
    let (occasion, event) = match &*conditions::find(&status.conditions, ROLLED_BACK)?.reason {
        "RolledBack" => (Occasion::RolledBack { records }, NotificationEvent::RolledBack),
        "RollbackFailed" => (Occasion::RollbackFailed { records }, NotificationEvent::Failed),
        _ => return None,
    };
    let stage = status.execution.last_rollback().map(RunRecord::stage).or(last_stage(status));
    Some((occasion, Notice::new(event, stage, ready_message(status))))
}

/// One for each digest, however many stages lack that approval.
fn approvals(status: &ReleaseEventStatus) -> Vec<(Occasion, Notice)> {
    let mut seen = BTreeSet::new();
    let of_stage = |(stage, wait): (&str, &Waiting)| {
        // Otherwise each candidate would ask again whenever its environment's window opens, or its pin goes.
        let asks_now = [Reason::Approval, Reason::WindowClosed, Reason::Pinned].iter().any(|reason| reason.is(wait));
        let digest = wait.digest.clone().filter(|it| asks_now && seen.insert(it.clone()))?;
        let message = match status.environment_of(stage) {
            // A finished release can still wait, for its group's stage.
            _ if status.phase.is_finished() => wait.message.clone(),
            Some(environment) => format!("stage {stage} in environment {environment} needs approval"),
            None => format!("stage {stage} needs approval"),
        };
        let notice = Notice::new(NotificationEvent::NeedsApproval, Some(stage), &message);
        Some((Occasion::NeedsApproval { digest: digest.clone() }, Notice { digest: Some(digest), ..notice }))
    };
    status.stage_waits().filter_map(of_stage).collect()
}

fn stall(status: &ReleaseEventStatus) -> Option<(Occasion, Notice)> {
    let wait = status.waiting.as_ref().filter(|wait| wait.needs_an_edit())?;
    // A finished release can still wait, for its group's stage or for its rollback.
    let message = if status.phase.is_finished() { &wait.message } else { ready_message(status) };
    let notice = Notice::new(NotificationEvent::Stalled, status.stage_waits().next().map(|(stage, _)| stage), message);
    Some((Occasion::Stalled { reason: wait.reason.clone() }, notice))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::release::overview::examples::release;

    fn notified(before: Value, after: Value, events: Value) -> Vec<NotificationEvent> {
        let stored = json!({"metadata": {}, "spec": {"calendar": "shop"}, "status": before});
        let mut status: ReleaseEventStatus = serde_json::from_value(after).unwrap();
        let notify: Notify = serde_json::from_value(json!({"sink": "chat", "events": events})).unwrap();
        enqueue(&serde_json::from_value(stored).unwrap(), &mut status, &[notify], Timestamp::UNIX_EPOCH);
        status.notifications.iter().map(|notification| notification.event).collect()
    }

    #[test]
    fn each_event_is_notified_when_it_happens_and_only_then() {
        use NotificationEvent::*;
        let with = |kind, reason| {
            json!([{
                "type": kind, "reason": reason, "status": "True", "message": "",
                "lastTransitionTime": Timestamp::UNIX_EPOCH,
            }])
        };
        let gated = |digest| json!({"waiting": {"reason": "Approval", "message": "", "digest": digest}});
        let early = json!({"waiting": {"reason": "NotDue", "message": "", "digest": "a"}});
        let failed = |rollback| json!({"phase": "Failed", "conditions": with("RolledBack", rollback)});
        let stalled = json!({"waiting": {"reason": "Cycle", "message": ""}, "conditions": with("Stalled", "Cycle")});
        let cancelled = |reason| {
            json!({
                "phase": "Cancelled",
                "pipelineRuns": [{"pipeline": "a", "attempt": 1, "status": "Cancelled", "reason": reason}],
            })
        };
        let cases: [(Value, Value, &[NotificationEvent]); _] = [
            (Value::Null, gated("a"), &[NeedsApproval]),
            (Value::Null, early.clone(), &[]),
            (early, gated("a"), &[NeedsApproval]),
            (gated("a"), gated("a"), &[]),
            (gated("a"), gated("b"), &[NeedsApproval]),
            (json!({}), json!({"phase": "Completed"}), &[Completed]),
            (json!({}), cancelled("Cancelled"), &[]),
            (gated("a"), cancelled("Rejected"), &[Rejected]),
            (gated("a"), cancelled("ApprovalTimedOut"), &[Rejected]),
            (cancelled("Rejected"), cancelled("Rejected"), &[]),
            (json!({}), failed("RollingBack"), &[Failed]),
            (failed("RollingBack"), failed("RolledBack"), &[RolledBack]),
            (failed("RollingBack"), failed("RollbackFailed"), &[Failed]),
            (failed("RollbackFailed"), failed("RollingBack"), &[]),
            (json!({}), failed("RollbackFailed"), &[Failed]),
            (json!({}), stalled.clone(), &[Stalled]),
            (stalled.clone(), stalled, &[]),
        ];
        for (before, after, expected) in cases {
            assert_eq!(notified(before.clone(), after.clone(), json!([])), expected, "{before} to {after}");
        }
        assert_eq!(notified(json!({}), failed("RolledBack"), json!(["RolledBack"])), [RolledBack]);
    }

    fn notifications(before: &ReleaseEvent, after: &ReleaseEvent) -> Vec<crate::api::Notification> {
        let (mut status, notify) = (after.status.clone().unwrap(), Notify { sink: "chat".into(), events: Vec::new() });
        enqueue(before, &mut status, &[notify], Timestamp::UNIX_EPOCH);
        status.notifications
    }

    #[test]
    fn each_stage_of_a_graph_is_notified_of_once_and_by_name() {
        let cases = [
            ("a=Running b", "a=Running b=Waiting/Approval/1 c=Waiting/Approval/1", "NeedsApproval b"),
            ("a", "a=Waiting/Approval/1 b=Waiting/Approval/2", "NeedsApproval a, NeedsApproval b"),
            ("a=Waiting/Approval/1 b=Waiting/Approval/2", "a=Running b=Waiting/Approval/2", ""),
            ("a", "a=Waiting/WindowClosed/1", "NeedsApproval a"),
            ("a=Waiting/WindowClosed/1", "a=Waiting/Approval/1", ""),
            ("a=Running b=Running", "a=Failed b=Running", "Failed a"),
            ("a=Failed b=Running", "Failed: a=Failed b=Completed !z=Running", ""),
            ("a=Failed b=Running", "Failed: a=Failed b=Failed", "Failed b"),
            ("a=Running", "Completed: a=Completed !z=Running", "Completed a"),
            ("Completed: a=Completed !z=Running", "Completed: a=Completed !z=Failed", "Failed z"),
            ("Completed: a=Completed !z=Running", "Completed: a=Completed !z=Cancelled", ""),
            ("Failed: a=Failed !y=Failed !z=Running", "Failed: a=Failed !y=Failed !z=Failed", "Failed z"),
        ];
        for (before, after, expected) in cases {
            let sent = notifications(&release(before), &release(after));
            let found = Vec::from_iter(sent.iter().map(|it| format!("{} {}", it.event, it.stage.as_ref().unwrap())));
            assert_eq!(found.join(", "), expected, "{before} to {after}");
            assert_eq!(BTreeSet::from_iter(sent.iter().map(|it| &it.id)).len(), sent.len());
        }
        let sent = notifications(&release("a@prod"), &release("a@prod=Waiting/Approval/1"));
        assert_eq!(sent[0].message, "stage a in environment prod needs approval");
    }

    #[test]
    fn a_failed_check_is_notified_with_its_value_and_its_bound() {
        let mut failed = release("check@prod=Failed other=Running");
        let record = &mut failed.status.as_mut().unwrap().execution.pipeline_runs[0];
        (record.uid, record.cluster, record.reason) = (None, String::new(), Some("CheckFailed".into()));
        record.message = Some("check errors reached 0.05 (max 0.01)".into());
        let sent = notifications(&release("check@prod other=Running"), &failed);
        assert_eq!(sent[0].message, "stage check failed: CheckFailed: check errors reached 0.05 (max 0.01)");
    }

    #[test]
    fn the_finally_stages_after_a_rollback_do_not_notify_of_it_again() {
        let rolled_back = |text| {
            let condition = json!({
                "type": "RolledBack", "reason": "RolledBack", "status": "True", "message": "",
                "lastTransitionTime": Timestamp::UNIX_EPOCH,
            });
            let mut release = release(text);
            release.status.as_mut().unwrap().conditions.push(serde_json::from_value(condition).unwrap());
            release
        };
        assert_eq!(notifications(&rolled_back("Failed: a=Failed !z"), &rolled_back("Failed: a=Failed !z=Running")), []);
    }
}
