//! A stage's `when`, and the inputs that it reads.

use serde_json::{Value, json};

use super::support::hub::TestHub;
use super::support::users::assert_has;
use crate::api::{Phase, RunPhase};

fn hub_with(when: &str, migrate: Value) -> TestHub {
    let mut stage = json!({"name": "migrate", "when": when});
    json_patch::merge(&mut stage, &migrate);
    TestHub::with_calendar(json!({
        "inputs": [
            {"name": "version", "required": true, "pattern": "^v"},
            {"name": "migrate", "type": "boolean", "default": "false"},
        ],
        "pipelines": [{"name": "build"}, stage, {"name": "deploy"}],
    }))
}

#[test]
fn a_false_condition_skips_its_stage_with_its_gate_and_a_true_one_runs_it() {
    for (values, expected) in
        [(&[][..], "migrate:Skipped deploy:Running"), (&[("migrate", "true")], "migrate:Approval deploy:NotStarted")]
    {
        let mut hub = hub_with("params.migrate", json!({"approval": "Required"}));
        hub.merge("v1", values);
        hub.complete("v1", "build");
        assert_eq!(hub.stages("v1"), format!("build:Completed {expected}"));
    }
}

#[test]
fn a_result_cannot_stand_in_for_a_param_and_a_default_reaches_the_run() {
    let mut hub = hub_with("params.migrate", json!({}));
    hub.merge("v1", &[]);
    hub.end_stage_with("v1", "build", RunPhase::Succeeded, json!({"migrate": "true"}));
    assert_eq!(hub.last_run_of("v1", "deploy")["params"]["migrate"], "false");
}

#[test]
fn an_error_is_a_wait_that_names_it_until_someone_skips_the_stage() {
    let mut hub = hub_with(r#"results.build.schema != "same""#, json!({}));
    hub.merge("v1", &[]);
    hub.complete("v1", "build");
    assert_has(hub.wait("v1"), "ConditionError: the when of stage migrate cannot be evaluated");
    assert_has(hub.wait("v1"), "schema");
    hub.act("v1", "Skip", json!({})).unwrap();
    assert_eq!(hub.running(), "v1 deploy");
}

#[test]
fn a_condition_is_evaluated_once() {
    let amend = |value| json!({"params": [{"name": "migrate", "value": value}]});
    let mut hub = hub_with("params.migrate", json!({}));
    hub.merge("v1", &[]);
    hub.complete("v1", "build");
    hub.act("v1", "Amend", amend("true")).unwrap();
    hub.complete("v1", "deploy");
    assert_eq!((hub.phase("v1"), hub.starts), (Phase::Completed, 2));

    hub.merge("v2", &[("migrate", "true")]);
    hub.complete("v2", "build");
    hub.fail("v2", "migrate");
    hub.act("v2", "Amend", amend("false")).unwrap();
    hub.act("v2", "Retry", json!({})).unwrap();
    assert_eq!(hub.running(), "v2 migrate");
}

#[test]
fn a_first_stage_is_skipped_only_once_the_release_is_due_and_that_seals_it() {
    let stages =
        json!([{"name": "migrate", "when": "has(params.migrate)"}, {"name": "deploy", "approval": "Required"}]);
    let mut hub = TestHub::with_calendar(json!({"pipelines": stages}));
    hub.create("team", "v1", json!({"time": "1970-01-01T00:05:00Z"}));
    assert_eq!((&*hub.stages("v1"), &hub.status("v1")["revision"]), ("migrate:NotDue deploy:NotStarted", &Value::Null));
    hub.run_for_minutes(5);
    assert_eq!(hub.stages("v1"), "migrate:Skipped deploy:Approval");
    assert!(hub.release("v1").has_sealed_annotation());
}

#[test]
fn params_that_do_not_fit_the_inputs_are_refused_before_the_first_stage_and_in_an_amend() {
    let mut hub = hub_with("params.migrate", json!({}));
    for (name, values, expected) in
        [("1", &[][..], "version"), ("v2", &[("migrate", "yes")], "migrate"), ("v3", &[("name", "other")], "name")]
    {
        hub.merge(name, values);
        assert_has(hub.wait(name), "InvalidParams");
        assert_has(hub.wait(name), expected);
    }
    hub.merge("v4", &[]);
    assert_eq!(hub.running(), "v4 build");
    assert_has(hub.act("v4", "Amend", json!({"params": [{"name": "digest", "value": "x"}]})).unwrap_err(), "digest");
    assert_has(hub.act("v4", "Amend", json!({"unset": ["version"]})).unwrap_err(), "version");
}
