//! What a wait for a time says about the gates behind it: when the stage goes on, or what a person must do first.

use serde_json::{Value, json};

use super::support::hub::TestHub;
use super::support::objects::at_second;
use super::support::users::assert_has;
use crate::api::RunPhase;
use crate::fleet::Health;
use crate::release::controller::input::Input;
use crate::release::overview::{self, Urgency};
use crate::runtime::object::Key;
use crate::runtime::object::Version;
use crate::runtime::watch::Change;

const HOUR: i64 = 3600;

// The clock's first day is a Thursday.
const MONDAY: i64 = 4 * 24 * HOUR;
const TUESDAY: i64 = MONDAY + 24 * HOUR;
const WEDNESDAY: i64 = TUESDAY + 24 * HOUR;
const THURSDAY: i64 = WEDNESDAY + 24 * HOUR;

fn freeze(hub: &mut TestHub, name: &str, spec: Value) {
    let freeze = hub.store(json!({"metadata": {"name": name}, "spec": spec}));
    hub.observe(Input::Freezes(Change::Applied(freeze)));
    hub.settle();
}

fn lift(hub: &mut TestHub, name: &str) {
    hub.observe(Input::Freezes(Change::Deleted(Key::cluster_scoped(name), Version(1_000_000))));
    hub.settle();
}

fn goes_on(hub: &TestHub) -> Option<i64> {
    overview::goes_on_at(&hub.release("v1")).map(|time| time.as_second())
}

/// The reason, the reason behind it, and the urgency.
fn state(hub: &TestHub) -> String {
    let (wait, urgency) = (&hub.status("v1")["waiting"], Urgency::of(&hub.release("v1")));
    let [shown, hidden] = [&wait["reason"], &wait["also"]["reason"]].map(|it| it.as_str().unwrap_or("-"));
    format!("{shown} {hidden} {urgency}")
}

/// Late on Monday, `v1` is created in a calendar that is open from 9 to 17. `more` is merged into the calendar.
fn on_monday_night(more: Value) -> TestHub {
    let mut spec = json!({"hours": [{"from": 9, "to": 17}], "pipelines": [{"name": "deploy"}]});
    json_patch::merge(&mut spec, &more);
    let mut hub = TestHub::with_calendar(spec);
    hub.second = MONDAY + 23 * HOUR;
    hub.merge("v1", &[]);
    hub
}

fn work_at(hub: &mut TestHub, second: i64) {
    hub.second = second;
    hub.settle();
}

#[test]
fn a_release_under_a_freeze_goes_on_at_the_first_opening_after_it_and_no_sooner() {
    let mut hub = on_monday_night(json!({}));
    assert_eq!(goes_on(&hub), Some(TUESDAY + 9 * HOUR));

    freeze(&mut hub, "sale", json!({"to": at_second(WEDNESDAY + 22 * HOUR)}));
    assert_eq!(hub.status("v1")["waiting"]["until"], json!(at_second(TUESDAY + 9 * HOUR)));
    assert_has(hub.wait("v1"), "it goes on at Thu 1970-01-08 09:00:00 UTC");

    let writes = hub.writes;
    hub.run_for_minutes(10);
    assert_eq!(hub.writes, writes);
    for second in [TUESDAY + 9 * HOUR, WEDNESDAY + 12 * HOUR, WEDNESDAY + 22 * HOUR, THURSDAY + 9 * HOUR - 31] {
        work_at(&mut hub, second);
        assert_eq!((goes_on(&hub), hub.starts), (Some(THURSDAY + 9 * HOUR), 0), "{second}");
    }
    hub.settle_until(|hub| hub.starts > 0);
    assert_eq!((hub.second, hub.starts), (THURSDAY + 9 * HOUR, 1));
}

#[test]
fn the_time_follows_each_edit_of_a_freeze_that_applies() {
    let mut hub = on_monday_night(json!({}));
    hub.set_worker_labels("eu", json!({"region": "eu"}));
    let (from, to) = (at_second(TUESDAY + 8 * HOUR), at_second(TUESDAY + 11 * HOUR));
    let region = |name| json!({"matchLabels": {"region": name}});
    let cases = [
        (json!({"from": from, "to": to}), Some(11)),
        (json!({"from": at_second(TUESDAY + 10 * HOUR)}), Some(9)),
        (json!({"from": from}), None),
        (json!({"to": to, "clusterSelector": region("us")}), Some(9)),
        (json!({"to": to, "clusterSelector": region("eu")}), Some(11)),
        (json!({}), None),
    ];
    for (spec, hour) in cases {
        freeze(&mut hub, "sale", spec.clone());
        assert_eq!(goes_on(&hub), hour.map(|hour| TUESDAY + hour * HOUR), "{spec}");
    }
    assert_has(hub.wait("v1"), "with no known end");
    lift(&mut hub, "sale");
    assert_eq!(goes_on(&hub), Some(TUESDAY + 9 * HOUR));
}

#[test]
fn the_due_time_the_calendar_and_the_window_must_all_allow_the_time() {
    let with_window = |window: Value| {
        let environments = json!([{"name": "production", "window": window}]);
        json!({"environments": environments, "pipelines": [{"name": "deploy", "environment": "production"}]})
    };
    let cases = [
        (json!({"pipelines": [{"name": "deploy", "timeOffset": "19h"}]}), Some(WEDNESDAY + 9 * HOUR)),
        (json!({"skipDays": ["1970-01-06"]}), Some(WEDNESDAY + 9 * HOUR)),
        (with_window(json!({"hours": [{"from": 14, "to": 20}]})), Some(TUESDAY + 14 * HOUR)),
        (with_window(json!({"weekdays": [{"from": "thu", "to": "thu"}]})), Some(THURSDAY + 9 * HOUR)),
        (with_window(json!({"hours": [{"from": 18, "to": 20}]})), None),
    ];
    for (calendar, expected) in cases {
        assert_eq!(goes_on(&on_monday_night(calendar.clone())), expected, "{calendar}");
    }
}

#[test]
fn a_hotfix_waits_only_for_hard_freezes() {
    let mut hub = on_monday_night(json!({}));
    freeze(&mut hub, "soft", json!({}));
    freeze(&mut hub, "hard", json!({"hard": true, "to": at_second(TUESDAY + HOUR)}));
    assert_eq!(goes_on(&hub), None);
    hub.act("v1", "Expedite", json!({})).unwrap();
    assert_eq!(goes_on(&hub), Some(TUESDAY + HOUR));
}

#[test]
fn a_soak_that_ends_after_hours_goes_on_the_next_morning() {
    let mut hub = on_monday_night(json!({"pipelines": [{"name": "build"}, {"name": "deploy", "soakBefore": "10h"}]}));
    work_at(&mut hub, TUESDAY + 9 * HOUR);
    hub.complete("v1", "build");
    assert_eq!((&*state(&hub), goes_on(&hub)), ("Soaking - Waiting", Some(WEDNESDAY + 9 * HOUR)));
}

#[test]
fn the_next_wave_goes_on_once_it_has_soaked_and_its_own_worker_is_not_frozen() {
    let mut hub = TestHub::with_calendar(json!({"pipelines": [{"name": "deploy"}]}));
    hub.set_worker_labels("eu", json!({"wave": "1"}));
    hub.set_worker_labels("us", json!({"wave": "2"}));
    hub.apply_policy(json!({"schedulingMode": "Duplicate", "rollout": {"waveLabel": "wave", "soak": "2h"}}));
    hub.merge("v1", &[("_placement", "p")]);
    hub.end_run("v1", "eu", RunPhase::Succeeded);
    let soaked = hub.release("v1").waiting().unwrap().until.as_ref().unwrap().0.as_second();
    assert_eq!((&*state(&hub), goes_on(&hub)), ("Soaking - Waiting", Some(soaked)));

    for (wave, end, expected) in [("1", 5 * HOUR, soaked), ("2", HOUR, soaked), ("2", 5 * HOUR, 5 * HOUR)] {
        freeze(&mut hub, "sale", json!({"to": at_second(end), "clusterSelector": {"matchLabels": {"wave": wave}}}));
        assert_eq!(goes_on(&hub), Some(expected), "wave {wave} until {end}");
    }
    freeze(&mut hub, "halt", json!({}));
    hub.apply_worker("us", json!({"namespaces": ["other"]}));
    hub.settle();
    assert_eq!(state(&hub), "Frozen NamespaceNotAllowed Stuck");
}

#[test]
fn a_missing_approval_counts_behind_every_routine_wait_and_no_time_is_promised() {
    let gated = json!([{"name": "deploy", "approval": "Required"}]);
    let cases = [
        (json!({"pipelines": gated}), "CalendarClosed", true),
        (json!({"pipelines": gated, "hours": null}), "Frozen", true),
        (json!({"pipelines": [{"name": "deploy", "approval": "Required", "timeOffset": "1h"}]}), "NotDue", true),
        (json!({"pipelines": gated, "paused": true}), "CalendarPaused", false),
    ];
    for (calendar, reason, has_a_time) in cases {
        let mut hub = on_monday_night(calendar);
        freeze(&mut hub, "sale", json!({"to": at_second(TUESDAY + 10 * HOUR)}));
        assert_eq!((state(&hub), goes_on(&hub)), (format!("{reason} Approval Approval"), None));
        assert_has(overview::summary(&hub.release("v1")), "It also needs 1 approval, has 0");
        assert_eq!(overview::next_command(&hub.release("v1")).unwrap(), "yardmaster release approve -n team v1");

        hub.approve("v1", "ann");
        assert_eq!(state(&hub), format!("{reason} - Waiting"));
        assert_eq!(goes_on(&hub), has_a_time.then_some(TUESDAY + 10 * HOUR), "{reason}");
    }
}

#[test]
fn a_release_that_a_person_has_paused_needs_nobody_and_has_no_time() {
    let mut hub = on_monday_night(json!({"pipelines": [{"name": "deploy", "approval": "Required"}]}));
    hub.edit_release("v1", |release| release.spec.paused = true);
    assert_eq!((&*state(&hub), goes_on(&hub)), ("Paused - Waiting", None));

    let mut hub = on_monday_night(json!({}));
    hub.apply_worker("eu", json!({"paused": true}));
    hub.settle();
    assert_eq!((&*state(&hub), goes_on(&hub)), ("CalendarClosed ClusterPaused Waiting", None));
}

#[test]
fn a_halt_leaves_a_stuck_release_stuck_until_its_cause_is_gone() {
    for (param, reason) in [(("_cluster", "asia"), "ClusterNotFound"), (("_placement", "p"), "Unschedulable")] {
        let mut hub = TestHub::with_calendar(json!({"pipelines": [{"name": "deploy"}]}));
        hub.apply_policy(json!({"clusterSelector": {"region": "asia"}}));
        hub.merge("v1", &[param]);
        assert_eq!(state(&hub), format!("{reason} - Stuck"));

        freeze(&mut hub, "halt", json!({}));
        assert_eq!(state(&hub), format!("Frozen {reason} Stuck"));
        assert_has(overview::summary(&hub.release("v1")), "ReleaseFreeze halt applies. Also, ");

        // A worker that the hub has yet to reach is no news.
        hub.set_worker_labels("asia", json!({"region": "asia"}));
        hub.settle();
        assert_eq!(state(&hub), format!("Frozen {reason} Stuck"));
        hub.set_worker_health("asia", Health::Ready);
        hub.settle();
        assert_eq!((&*state(&hub), hub.starts), ("Frozen - Waiting", 0));
    }
}

#[test]
fn a_fault_that_only_a_try_can_find_outlasts_the_start_of_a_halt() {
    let mut hub = TestHub::with_calendar(json!({"pipelines": [{"name": "deploy"}]}));
    hub.refusal_code = Some(403);
    hub.merge("v1", &[]);
    assert_eq!(state(&hub), "WorkerError - Stuck");

    freeze(&mut hub, "halt", json!({}));
    hub.run_for_minutes(2);
    assert_eq!(state(&hub), "Frozen WorkerError Stuck");
    assert_has(hub.wait("v1"), "Also, at the last try, ");

    hub.refusal_code = None;
    lift(&mut hub, "halt");
    assert_eq!(hub.running(), "v1 deploy");
}
