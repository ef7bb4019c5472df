//! The windows and approvals of environments.

use std::sync::Arc;

use serde_json::{Value, json};

use super::support::environments::{amend_version, calendar, gated, go_to_hour, stage};
use super::support::hub::TestHub;
use super::support::objects::{at_second, from_json};
use super::support::users::assert_has;
use crate::api::TemplateKind;
use crate::release::controller::input::Input;
use crate::release::model::templates::{TemplateSource, Templates};
use crate::runtime::object::Key;
use crate::runtime::object_watch::Lookup;

#[test]
fn a_release_that_is_in_finishes_after_the_window_closes_but_a_retry_enters_again() {
    let mut hub = TestHub::with_calendar(calendar(json!({"window": {"hours": [{"from": 0, "to": 16}]}})));
    hub.merge("v1", &[("migrate", "yes")]);
    hub.complete("v1", "build preview");
    go_to_hour(&mut hub, 17);
    hub.complete("v1", "migrate");
    hub.fail("v1", "deploy");
    hub.act("v1", "Retry", json!({})).unwrap();
    assert_has(hub.wait("v1"), "WindowClosed");
}

#[test]
fn holidays_that_cannot_be_read_close_the_window_and_not_the_calendar() {
    let mut hub = TestHub::with_calendar(calendar(
        json!({"window": {"holidays": [{"configMap": "company", "key": "days.ics"}]}}),
    ));
    let set_holidays = |hub: &mut TestHub, data: Option<Value>| {
        let files = data.map(|data| Templates::from_config_map(&from_json(json!({"metadata": {}, "data": data}))));
        let source = TemplateSource { kind: TemplateKind::ConfigMap, key: Key::new("team", "company") };
        hub.observe(Input::Templates(source, files.map_or(Lookup::Missing, |files| Lookup::Found(Arc::new(files)))));
        hub.settle();
    };
    set_holidays(&mut hub, None);
    stage(&mut hub, "v1");
    assert_has(
        hub.wait("v1"),
        "HolidaysUnreadable: the window of environment production is closed, as days.ics in ConfigMap team/company",
    );

    let new_year = "BEGIN:VCALENDAR\nBEGIN:VEVENT\nUID:1\nSUMMARY:New Year\nDTSTART;VALUE=DATE:19700101\nEND:VEVENT\nEND:VCALENDAR\n";
    set_holidays(&mut hub, Some(json!({"day.ics": new_year})));
    assert_has(hub.wait("v1"), "did you mean day.ics?");
    set_holidays(&mut hub, Some(json!({"days.ics": new_year})));
    assert_has(hub.wait("v1"), "closed until Fri 1970-01-02 00:00:00 UTC (holiday: New Year)");
    let listed =
        json!({"name": "New Year", "from": at_second(0), "to": at_second(86_400), "environment": "production"});
    assert_eq!(json!(hub.calendar_status.holidays), json!([listed]));
    go_to_hour(&mut hub, 24);
    assert_eq!(hub.running(), "v1 deploy");
}

#[test]
fn no_condition_skips_the_gate_and_an_amend_before_the_entry_counts() {
    let mut hub = TestHub::with_calendar(gated());
    stage(&mut hub, "v1");
    assert_eq!(hub.stages("v1"), "build:Completed preview:Completed migrate:Skipped deploy:Approval");
    assert_has(hub.act("v1", "Skip", json!({})).unwrap_err(), "needs approval");
    hub.act("v1", "Amend", json!({"params": [{"name": "migrate", "value": "yes"}]})).unwrap();
    assert_eq!(hub.stages("v1"), "build:Completed preview:Completed migrate:Approval deploy:NotStarted");
    hub.approve("v1", "bob");
    hub.complete("v1", "migrate deploy");
}

#[test]
fn one_of_two_approvals_is_not_enough_after_a_stage_that_started_before_an_amend() {
    let policy = json!({"count": 2});
    let in_an_environment = json!({
        "environments": [{"name": "production", "approval": "Required", "approvalPolicy": policy}],
        "pipelines": [{"name": "migrate", "environment": "production"}, {"name": "deploy", "environment": "production"}],
    });
    let in_a_chain = json!({"pipelines": [{"name": "migrate", "approval": "Required", "approvalPolicy": policy}, {"name": "deploy"}]});
    for spec in [in_an_environment, in_a_chain] {
        let mut hub = TestHub::with_calendar(spec);
        hub.merge("v1", &[]);
        ["bob", "cy"].into_iter().for_each(|name| hub.approve("v1", name));
        amend_version(&mut hub, "v1");
        let refusal = hub.act("v1", "Approve", json!({"digest": "old", "by": "bob"})).unwrap_err();
        hub.act("v1", "Approve", json!({"digest": refusal.rsplit(' ').next(), "by": "bob"})).unwrap();
        hub.complete("v1", "migrate");
        assert_has(hub.wait("v1"), "needs 2 approvals, has 1 (from bob)");
        hub.approve("v1", "cy");
        assert_eq!(hub.running(), "v1 deploy");
    }
}

#[test]
fn the_digest_that_a_stage_shows_can_be_approved_while_a_stage_beside_it_runs() {
    let stages = json!([
        {"name": "assets", "environment": "production"},
        {"name": "migrate", "needs": [], "environment": "production"},
        {"name": "deploy", "environment": "production"},
    ]);
    let environments = json!([{"name": "production", "approval": "Required"}]);
    let mut hub = TestHub::with_calendar(json!({"environments": environments, "pipelines": stages}));
    hub.merge("v1", &[]);
    hub.approve("v1", "bob");
    amend_version(&mut hub, "v1");
    hub.complete("v1", "migrate");
    hub.approve("v1", "bob");
    assert_eq!(hub.running(), "v1 assets, v1 deploy");
}

#[test]
fn an_approval_of_an_environment_does_not_count_for_the_gate_of_its_first_stage() {
    let mut calendar = gated();
    calendar["pipelines"][3]["approval"] = json!("Required");
    let mut hub = TestHub::with_calendar(calendar);
    stage(&mut hub, "v1");
    let digest = hub.status("v1")["waiting"]["digest"].take();
    hub.act("v1", "Approve", json!({"digest": digest, "by": "ann"})).unwrap();
    assert_has(hub.act("v1", "Approve", json!({"digest": digest, "by": "bob"})).unwrap_err(), "that digest is not");
    assert_has(hub.wait("v1"), "Approval: stage deploy on us needs 1 approval");
}
