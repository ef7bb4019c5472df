//! What a change of status is to tell the calendar's sinks.
//!
//! A notification is stored by the very write that it tells of, so no crash can lose it. Sending it is
//! another controller's job.

use jiff::Timestamp;
use kube::ResourceExt;

use super::plan::ROLLED_BACK;
use super::wait::{Reason, is_stall};
use crate::api::names::{Digest, abridge};
use crate::api::{Delivery, Notification, Notify, Occasion, Phase, ReleaseEvent, ReleaseEventStatus};
use crate::runtime::conditions::{self, READY, whole_seconds};

/// The oldest give way beyond this, so that a dead sink cannot fill a status.
const MAX_PENDING: usize = 16;
const MAX_MESSAGE: usize = 512;
const ID_LENGTH: usize = 32;

pub fn enqueue(seen: &ReleaseEvent, status: &mut ReleaseEventStatus, notify: &[Notify], now: Timestamp) {
    let before = seen.status.as_ref().map(facts).unwrap_or_default();
    let mut events: Vec<_> =
        facts(status).into_iter().filter(|fact| !before.contains(fact)).map(|fact| fact.0).collect();
    // A failure and its rollback's, stored by one write, are one piece of news.
    events.dedup();
    for event in events {
        let sinks = notify.iter().filter(|notify| notify.events.is_empty() || notify.events.contains(&event));
        let pending: Vec<_> = sinks.map(|notify| Delivery { sink: notify.sink.clone(), error: None }).collect();
        if pending.is_empty() {
            continue;
        }
        let mut id = Digest::of(&[&status.key, &seen.resource_version().unwrap_or_default(), &format!("{event:?}")]);
        id.truncate(ID_LENGTH);
        let digest = status.waiting.as_ref().and_then(|waiting| waiting.digest.clone());
        let message = match event {
            // It asks for its group.
            Occasion::NeedsApproval if status.phase.is_finished() => {
                status.waiting.as_ref().map(|waiting| waiting.message.clone()).unwrap_or_default()
            }
            Occasion::NeedsApproval => format!("stage {} needs approval", status.stage.as_deref().unwrap_or_default()),
            _ => conditions::find(&status.conditions, READY).map(|ready| ready.message.clone()).unwrap_or_default(),
        };
        status.notifications.push(Notification {
            id,
            event,
            time: whole_seconds(now),
            stage: status.stage.clone(),
            digest: digest.filter(|_| event == Occasion::NeedsApproval),
            message: abridge(&message, MAX_MESSAGE),
            pending,
        });
    }
    status.notifications.drain(..status.notifications.len().saturating_sub(MAX_PENDING));
}

/// What holds of a release, each with what would make it news again.
fn facts(status: &ReleaseEventStatus) -> Vec<(Occasion, String)> {
    let reason = |kind| conditions::find(&status.conditions, kind).map(|condition| condition.reason.as_str());
    let (round, runs) = (status.ledger.round, status.ledger.pipeline_runs.len());
    let outcome = match status.phase {
        Phase::Completed => Some((Occasion::Completed, round.to_string())),
        Phase::Failed => Some((Occasion::Failed, round.to_string())),
        _ => None,
    };
    let rollback = match reason(ROLLED_BACK) {
        Some("RolledBack") => Some((Occasion::RolledBack, runs.to_string())),
        Some("RollbackFailed") => Some((Occasion::Failed, format!("rollback {runs}"))),
        _ => None,
    };
    let waiting = status.waiting.as_ref();
    let approval = waiting
        .filter(|waiting| Reason::Approval.is(waiting))
        .and_then(|waiting| Some((Occasion::NeedsApproval, waiting.digest.clone()?)));
    let stall = waiting.filter(|waiting| is_stall(waiting)).map(|waiting| (Occasion::Stalled, waiting.reason.clone()));
    [outcome, rollback, approval, stall].into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn told(before: Value, after: Value, events: Value) -> Vec<Occasion> {
        let seen = json!({"metadata": {}, "spec": {"calendar": "shop"}, "status": before});
        let mut status: ReleaseEventStatus = serde_json::from_value(after).unwrap();
        let notify: Notify = serde_json::from_value(json!({"sink": "chat", "events": events})).unwrap();
        enqueue(&serde_json::from_value(seen).unwrap(), &mut status, &[notify], Timestamp::UNIX_EPOCH);
        status.notifications.iter().map(|notification| notification.event).collect()
    }

    #[test]
    fn each_thing_is_told_when_it_comes_about_and_only_then() {
        use Occasion::*;
        let with = |kind, reason| json!([{"type": kind, "reason": reason, "status": "True", "message": "", "lastTransitionTime": Timestamp::UNIX_EPOCH}]);
        let gated = |digest| json!({"waiting": {"reason": "Approval", "message": "", "digest": digest}});
        let early = json!({"waiting": {"reason": "NotDue", "message": "", "digest": "a"}});
        let failed = |rollback| json!({"phase": "Failed", "conditions": with("RolledBack", rollback)});
        let stalled = json!({"waiting": {"reason": "Cycle", "message": ""}, "conditions": with("Stalled", "Cycle")});
        let cases: [(Value, Value, &[Occasion]); _] = [
            (Value::Null, gated("a"), &[NeedsApproval]),
            (Value::Null, early.clone(), &[]),
            (early, gated("a"), &[NeedsApproval]),
            (gated("a"), gated("a"), &[]),
            (gated("a"), gated("b"), &[NeedsApproval]),
            (json!({}), json!({"phase": "Completed"}), &[Completed]),
            (json!({}), json!({"phase": "Cancelled"}), &[]),
            (json!({}), failed("RollingBack"), &[Failed]),
            (failed("RollingBack"), failed("RolledBack"), &[RolledBack]),
            (failed("RollingBack"), failed("RollbackFailed"), &[Failed]),
            (failed("RollbackFailed"), failed("RollingBack"), &[]),
            (json!({}), failed("RollbackFailed"), &[Failed]),
            (json!({}), stalled.clone(), &[Stalled]),
            (stalled.clone(), stalled, &[]),
        ];
        for (before, after, expected) in cases {
            assert_eq!(told(before.clone(), after.clone(), json!([])), expected, "{before} to {after}");
        }
        assert_eq!(told(json!({}), failed("RolledBack"), json!(["RolledBack"])), [RolledBack]);
    }
}
