//! Pause and Resume, which record who has changed `spec.paused`.

use serde_json::json;

use super::support::hub::TestHub;
use super::support::objects::{at_second, from_json};
use super::support::users::assert_has;
use crate::api::{ReleaseEvent, Verb};

fn hub_with_a_release_to_approve() -> TestHub {
    let mut hub = TestHub::with_calendar(json!({"pipelines": [{"name": "deploy", "approval": "Required"}]}));
    hub.merge("v1", &[]);
    hub
}

/// Makes this many edits, of which the hub sees only the last.
fn edit(hub: &mut TestHub, edits: i64, is_paused: bool) {
    hub.edit_release("v1", |release: &mut ReleaseEvent| {
        release.metadata.generation = Some(release.metadata.generation.unwrap_or(0) + edits);
        release.spec.paused = is_paused;
    });
}

#[test]
fn a_pause_or_a_resume_is_recorded_only_if_it_is_true() {
    let mut hub = hub_with_a_release_to_approve();
    assert_has(hub.act("v1", "Pause", json!({})).unwrap_err(), "`yardmaster release pause`");
    assert_has(hub.wait("v1"), "Approval");

    edit(&mut hub, 1, true);
    assert_has(hub.act("v1", "Resume", json!({})).unwrap_err(), "`yardmaster release resume`");
    hub.act("v1", "Pause", json!({"reason": "INC-7", "via": "Console"})).unwrap();
    assert_has(hub.wait("v1"), "Paused: release v1 is paused by ann: INC-7;");
    assert_eq!(hub.release("v1").pause_record().unwrap().summary(), "Pause by ann, through the console");

    edit(&mut hub, 1, false);
    hub.act("v1", "Resume", json!({})).unwrap();
    assert_has(hub.wait("v1"), "Approval");
}

#[test]
fn nobody_is_named_for_a_later_pause_that_is_not_on_record() {
    let cases: [(&[(i64, bool)], bool); _] =
        [(&[(1, true), (1, true), (1, true)], true), (&[(1, false), (1, true)], false), (&[(2, true)], false)];
    for (edits, is_named) in cases {
        let mut hub = hub_with_a_release_to_approve();
        edit(&mut hub, 1, true);
        hub.act("v1", "Pause", json!({})).unwrap();
        edits.iter().for_each(|(count, is_paused)| edit(&mut hub, *count, *is_paused));
        assert_eq!(hub.wait("v1").contains("paused by ann"), is_named, "{edits:?}: {}", hub.wait("v1"));
    }
}

#[test]
fn pauses_use_up_no_room_and_only_the_latest_are_kept() {
    let mut hub = hub_with_a_release_to_approve();
    hub.edit_release("v1", |release| {
        let record = |uid: i32| {
            from_json(
                json!({"name": "p", "uid": uid.to_string(), "action": "Resume", "by": "bo", "time": at_second(0)}),
            )
        };
        release.status.as_mut().unwrap().execution.actions = (0..200).map(record).collect();
    });
    let digest = hub.release("v1").waiting().unwrap().digest.clone();
    hub.submit_action_spec(json!({"release": "v1", "action": "Approve", "digest": digest, "by": "ann"}));
    hub.settle();
    assert_eq!(hub.running(), "v1 deploy");
    assert_eq!(hub.release("v1").execution().applied_actions(Verb::Resume).count(), 16);
}
