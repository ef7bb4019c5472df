//! Stages and waves that are checked by their metrics.

use serde_json::{Value, json};

use super::support::hub::TestHub;
use super::support::users::assert_has;
use crate::api::Phase;
use crate::runtime::config::Config;

/// Three samples, a minute apart.
fn verify() -> Value {
    let query = r#"errors{service="{{ .name }}",version="{{ .version }}",cluster=~"{{ ._clusters }}"}"#;
    json!({"duration": "3m", "inconclusiveAfter": "2m", "checks": [{"name": "errors", "provider": "prod", "max": 0.01, "query": query}]})
}

fn calendar(more: Value) -> Value {
    let mut calendar = json!({
        "environments": [{"name": "production", "cluster": "us"}],
        "pipelines": [
            {"name": "deploy", "environment": "production", "rollbackRef": {"name": "undo"}},
            {"name": "check", "environment": "production", "verify": verify()},
        ],
    });
    json_patch::merge(&mut calendar, &more);
    calendar
}

/// `v1` has completed, and the checks of `v2` have just begun.
fn hub_at_the_check(more: Value) -> TestHub {
    let mut hub = TestHub::with_calendar(calendar(more));
    for name in ["v1", "v2"] {
        hub.run_for_minutes(4);
        hub.merge(name, &[]);
        hub.complete(name, "deploy");
    }
    hub.queries.clear();
    hub
}

/// `deploy` goes to `eu` and then to `us`, with checks after each.
fn hub_with_waves() -> TestHub {
    let mut calendar = calendar(json!({"environments": [{"name": "production", "placement": "p"}]}));
    calendar["pipelines"] =
        json!([{"name": "deploy", "environment": "production", "retries": 1, "rollbackRef": {"name": "undo"}}]);
    let mut hub = TestHub::with_calendar(calendar);
    let placement = json!([{"cluster": "eu", "preferences": {"priority": 1}}, {"cluster": "us"}]);
    hub.apply_policy(json!({"schedulingMode": "Duplicate", "placement": placement, "rollout": {"maxFailures": 1, "verify": verify()}}));
    hub.merge("v1", &[]);
    hub.complete("v1", "deploy");
    hub
}

#[test]
fn a_check_passes_after_its_samples_and_holds_its_environment_until_then() {
    let mut hub = hub_at_the_check(json!({}));
    hub.metric = Some(Ok(0.002));
    hub.merge("v3", &[]);
    hub.run_for_minutes(1);
    assert_eq!(
        hub.wait("v2"),
        "Verifying: stage check is being checked, and has 1 of 3 samples: errors is 0.002 (max 0.01)"
    );
    assert_eq!(hub.status("v2")["stages"][1]["state"], "Running");
    assert_has(hub.wait("v3"), "release v2 is in environment production");

    hub.run_for_minutes(2);
    assert_eq!((hub.phase("v2"), hub.running()), (Phase::Completed, "v3 deploy".to_owned()));
    assert_eq!(hub.queries, [r#"errors{service="app",version="v2",cluster=~"(us)"}"#; 3]);
    assert_eq!(hub.status("v2")["verifications"][0]["state"], "Passed");
}

#[test]
fn a_bad_sample_rolls_the_environment_back_whatever_the_scope() {
    for more in [json!({}), json!({"rollbackScope": "Stage"})] {
        let mut hub = hub_at_the_check(more);
        hub.metric = Some(Ok(0.05));
        hub.run_for_minutes(1);
        assert_has(
            hub.condition("v2", "Ready"),
            "False stage check failed: CheckFailed: check errors reached 0.05 (max 0.01)",
        );
        assert_eq!(hub.running(), "v2 deploy-rollback");
        assert_eq!(hub.last_run_of("v2", "deploy-rollback")["params"]["version"], "v1");
    }
}

#[test]
fn a_rejection_at_a_check_rolls_back_the_stages_beside_it_too() {
    let mut hub = TestHub::with_calendar(calendar(json!({"pipelines": [
        {"name": "deploy", "environment": "production", "rollbackRef": {"name": "undo"}},
        {"name": "check", "environment": "production", "needs": [], "approval": "Required", "verify": verify()},
    ]})));
    hub.merge("v1", &[]);
    hub.complete("v1", "deploy");
    hub.approve("v1", "bob");
    hub.run_for_minutes(4);
    hub.merge("v2", &[]);
    hub.complete("v2", "deploy");
    hub.act("v2", "Reject", json!({})).unwrap();
    assert_eq!(hub.running(), "v2 deploy-rollback");
}

#[test]
fn outside_an_environment_a_failed_check_undoes_only_the_stage_that_it_checks() {
    let stage = |name: &str| json!({"name": name, "rollbackRef": {"name": "undo"}});
    let pipelines = json!([stage("preview"), stage("deploy"), {"name": "check", "verify": verify()}]);
    let mut hub = TestHub::with_calendar(json!({"pipelines": pipelines}));
    for (name, value) in [("v1", 0.0), ("v2", 1.0)] {
        hub.metric = Some(Ok(value));
        hub.merge(name, &[]);
        hub.complete(name, "preview deploy");
        hub.run_for_minutes(3);
    }
    hub.complete("v2", "deploy-rollback");
    assert_eq!(hub.stages("v2"), "preview:Completed deploy:RolledBack check:Failed");
}

#[test]
fn samples_without_an_answer_do_not_count_and_fail_the_stage_in_the_end() {
    let mut hub = hub_at_the_check(json!({}));
    hub.metric = Some(Err("no data".into()));
    hub.run_for_minutes(1);
    assert_has(hub.wait("v2"), "Inconclusive: stage check has 0 of 3 samples, and fails at ");
    assert_has(hub.wait("v2"), "if this lasts: check errors: no data");

    hub.metric = None;
    hub.run_for_minutes(2);
    assert_has(hub.wait("v2"), "has 2 of 3 samples");
    hub.metric = Some(Err("no data".into()));
    hub.run_for_minutes(1);
    assert_has(hub.condition("v2", "Ready"), "Inconclusive: no usable answer for 2m: check errors: no data");
    assert_eq!(hub.running(), "v2 deploy-rollback");
}

#[test]
fn the_time_without_a_hub_counts_for_nothing() {
    let mut hub = hub_at_the_check(json!({}));
    hub.second += 3600;
    hub.settle();
    assert_has(hub.wait("v2"), "has 1 of 3 samples");
}

#[test]
fn a_halt_keeps_a_check_from_beginning_and_does_not_interrupt_one() {
    let mut hub = hub_at_the_check(json!({}));
    hub.apply_hard_freeze();
    hub.run_for_minutes(3);
    assert_eq!(hub.phase("v2"), Phase::Completed);

    let mut hub = TestHub::with_calendar(calendar(json!({})));
    hub.merge("v1", &[]);
    hub.apply_hard_freeze();
    hub.complete("v1", "deploy");
    assert_eq!(hub.stages("v1"), "deploy:Completed check:Frozen");
}

#[test]
fn a_skip_or_a_cancel_stops_the_checks_and_a_retry_begins_them_again() {
    let mut hub = hub_at_the_check(json!({}));
    hub.run_for_minutes(1);
    hub.act("v2", "Cancel", json!({})).unwrap();
    hub.run_for_minutes(2);
    assert_eq!((hub.queries.len(), hub.running()), (1, String::new()));
    assert_eq!(hub.status("v2")["verifications"][0]["state"], "Stopped");

    hub.act("v2", "Retry", json!({})).unwrap();
    assert_has(hub.wait("v2"), "has 0 of 3 samples");
    hub.act("v2", "Skip", json!({})).unwrap();
    assert_eq!((hub.phase("v2"), hub.stages("v2")), (Phase::Completed, "deploy:Completed check:Skipped".to_owned()));
}

#[test]
fn a_check_that_leads_into_a_gated_environment_needs_the_approval_and_enters() {
    let mut calendar =
        calendar(json!({"environments": [{"name": "production", "cluster": "us", "approval": "Required"}]}));
    calendar["pipelines"].as_array_mut().unwrap().reverse();
    calendar["pipelines"][0]["verify"]["checks"][0]["query"] = json!("errors");
    let mut hub = TestHub::with_calendar(calendar);
    hub.merge("v1", &[]);
    assert_has(hub.wait("v1"), "environment production, with stage check on the hub, needs 1 approval");
    hub.approve("v1", "bob");
    assert_eq!(hub.status("v1")["environments"][0]["state"], "Inside");
    hub.run_for_minutes(3);
    assert_eq!(hub.running(), "v1 deploy");
}

#[test]
fn a_provider_that_hangs_delays_no_other_release() {
    let mut hub = hub_at_the_check(json!({}));
    hub.delayed_requests = Some(Vec::new());
    hub.run_for_minutes(2);
    assert_eq!(hub.delayed_requests.take().unwrap().len(), 1);
    hub.create("team", "other", json!({"releaseName": "other"}));
    assert_eq!(hub.running(), "other deploy");
}

#[test]
fn nothing_is_deployed_while_a_provider_is_unknown() {
    let mut hub = TestHub::new();
    let controller = std::mem::take(&mut hub.controller);
    let config = Config { namespace: crate::runtime::config::Name(String::new()), ..Config::default() };
    hub.controller = controller.with_config(&config);
    hub.edit_calendar(calendar(json!({})));
    hub.merge("v1", &[]);
    assert_has(
        hub.wait("v1"),
        "ProviderNotFound: check errors: the hub's config has no provider prod for namespace team",
    );
    assert_eq!(hub.calendar_status.conditions[0].reason, "ProviderNotFound");
}

#[test]
fn nothing_is_deployed_while_a_query_of_the_policy_cannot_be_parsed() {
    let (mut hub, mut verify) = (hub_with_waves(), verify());
    verify["checks"][0]["query"] = json!("errors{service=\"{{ .name }\"}");
    hub.apply_policy(json!({"schedulingMode": "Duplicate", "rollout": {"verify": verify}}));
    hub.act("v1", "Cancel", json!({})).unwrap();
    hub.merge("v2", &[]);
    assert_has(hub.wait("v2"), r#"InvalidPlacement: PlacementPolicy p: check errors: template "query", line 1"#);
    assert_eq!(hub.running(), "");
}

#[test]
fn each_wave_is_checked_with_its_own_workers_and_the_last_too() {
    let mut hub = hub_with_waves();
    assert_has(hub.wait("v1"), "Verifying: stage deploy on eu is being checked");
    hub.run_for_minutes(3);
    assert_eq!(hub.unfinished_runs(), ["v1 deploy us"]);
    hub.complete("v1", "deploy");
    assert_eq!(hub.phase("v1"), Phase::Running);
    hub.run_for_minutes(3);
    assert_eq!(hub.phase("v1"), Phase::Completed);
    let workers = Vec::from_iter(hub.queries.iter().map(|query| query.rsplit('~').next().unwrap()));
    assert_eq!(workers, [[r#""(eu)"}"#; 3], [r#""(us)"}"#; 3]].concat());
}

#[test]
fn a_wave_that_fails_its_checks_is_neither_tolerated_nor_retried_until_a_person_does() {
    let mut hub = hub_with_waves();
    hub.metric = Some(Ok(1.0));
    hub.run_for_minutes(1);
    assert_has(
        hub.condition("v1", "Ready"),
        "False stage deploy failed on eu: CheckFailed: check errors reached 1 (max 0.01)",
    );
    assert_eq!(hub.running(), "");

    hub.metric = None;
    hub.act("v1", "Retry", json!({})).unwrap();
    assert_eq!(hub.unfinished_runs(), ["v1 deploy eu"]);
    hub.complete("v1", "deploy");
    assert_has(hub.wait("v1"), "has 0 of 3 samples");
}

#[test]
fn a_failed_check_is_not_tolerated_after_its_rollback_and_a_retry_of_another_worker() {
    let mut calendar = calendar(json!({"environments": [{"name": "production", "placement": "p"}]}));
    calendar["pipelines"].as_array_mut().unwrap().pop();
    let mut hub = TestHub::with_calendar(calendar);
    hub.apply_policy(json!({"schedulingMode": "Duplicate", "rollout": {"maxFailures": 1, "verify": verify()}}));
    for (name, value) in [("v1", 0.0), ("v2", 1.0)] {
        hub.metric = Some(Ok(value));
        hub.merge(name, &[]);
        hub.complete(name, "deploy");
        hub.run_for_minutes(3);
    }
    hub.complete("v2", "deploy-rollback");

    hub.metric = None;
    hub.act("v2", "Retry", json!({"clusters": ["eu"]})).unwrap();
    assert_eq!(hub.unfinished_runs(), ["v2 deploy eu"]);
    hub.complete("v2", "deploy");
    hub.run_for_minutes(3);

    assert_eq!(hub.phase("v2"), Phase::Failed);
    assert_has(hub.condition("v2", "Ready"), "stage deploy failed on us: CheckFailed");
}

/// `v2` has completed `migrate`, and `deploy` has failed its checks on both workers.
fn hub_with_failed_checks_and_the_scope_of_a_stage() -> TestHub {
    let stage = |name: &str| json!({"name": name, "environment": "production", "rollbackRef": {"name": "undo"}});
    let (params, stages) =
        (json!([{"name": "_placement_deploy", "value": "p"}]), json!([stage("migrate"), stage("deploy")]));
    let mut hub =
        TestHub::with_calendar(calendar(json!({"rollbackScope": "Stage", "params": params, "pipelines": stages})));
    hub.apply_policy(json!({"schedulingMode": "Duplicate", "rollout": {"verify": verify()}}));
    for (name, value) in [("v1", 0.0), ("v2", 1.0)] {
        hub.metric = Some(Ok(value));
        hub.merge(name, &[]);
        hub.complete(name, "migrate deploy");
        hub.run_for_minutes(3);
    }
    hub
}

#[test]
fn a_wave_that_fails_its_checks_rolls_its_environment_back_whatever_the_scope() {
    let mut hub = hub_with_failed_checks_and_the_scope_of_a_stage();
    hub.complete("v2", "deploy-rollback");
    assert_eq!(hub.running(), "v2 migrate-rollback");
}

#[test]
fn a_failed_check_still_rolls_its_environment_back_if_a_retry_of_another_worker_fails_in_its_run() {
    let mut hub = hub_with_failed_checks_and_the_scope_of_a_stage();
    hub.complete("v2", "deploy-rollback migrate-rollback");
    hub.act("v2", "Retry", json!({"clusters": ["eu"]})).unwrap();
    hub.complete("v2", "migrate");

    hub.fail("v2", "deploy");

    hub.complete("v2", "deploy-rollback");
    assert_eq!(hub.running(), "v2 migrate-rollback");
}

#[test]
fn nobody_goes_back_to_a_release_whose_earlier_stage_never_passed_its_checks() {
    let mut hub = TestHub::with_calendar(json!({
        "environments": [{"name": "staging", "placement": "p"}, {"name": "production", "cluster": "us"}],
        "pipelines": [{"name": "preview", "environment": "staging"}, {"name": "deploy", "environment": "production"}],
    }));
    hub.apply_policy(json!({"rollout": {"verify": verify()}, "schedulingMode": "Duplicate"}));
    hub.merge("v1", &[]);
    hub.complete("v1", "preview");
    hub.act("v1", "Cancel", json!({})).unwrap();
    assert_has(hub.go_back("v1", json!({})).unwrap_err(), "it never completed stage preview");
}

#[test]
fn a_rollout_goes_on_once_its_policy_has_no_checks_and_ends_when_it_is_skipped() {
    let mut hub = hub_with_waves();
    hub.apply_policy(json!({"schedulingMode": "Duplicate", "rollout": {}}));
    hub.settle();
    assert_eq!(hub.unfinished_runs(), ["v1 deploy us"]);

    let mut hub = hub_with_waves();
    hub.act("v1", "Skip", json!({})).unwrap();
    assert_has(hub.condition("v1", "Ready"), "True the release completed; skipped on us");
}

/// `v1` has skipped `deploy` in staging, and is at the check. Returns the calendar without that `when` too.
fn hub_that_skipped_the_deployment() -> (TestHub, Value) {
    let environments = json!([{"name": "staging", "cluster": "eu"}, {"name": "production", "cluster": "us"}]);
    let mut deploying = calendar(json!({"environments": environments}));
    deploying["pipelines"][0]["environment"] = json!("staging");
    let announce = json!({"name": "announce", "approval": "Required"});
    deploying["pipelines"].as_array_mut().unwrap().push(announce);
    let mut skipping = deploying.clone();
    skipping["pipelines"][0]["when"] = json!("false");
    let mut hub = TestHub::with_calendar(skipping);
    hub.metric = Some(Ok(0.0));
    hub.merge("v1", &[]);
    (hub, deploying)
}

#[test]
fn an_amend_lets_no_skipped_stage_run_once_the_check_after_it_has_passed() {
    let (mut hub, deploying) = hub_that_skipped_the_deployment();
    hub.run_for_minutes(4);

    hub.edit_calendar(deploying);
    hub.act("v1", "Amend", json!({"latestCalendar": true})).unwrap();

    assert_eq!(hub.stages("v1"), "deploy:Skipped check:Completed announce:Approval");
}

#[test]
fn samples_from_before_an_amend_do_not_count_for_a_stage_that_it_lets_run() {
    let (mut hub, deploying) = hub_that_skipped_the_deployment();
    hub.run_for_minutes(1);
    assert_ne!(hub.status("v1")["verifications"][0]["samples"], 0);

    hub.edit_calendar(deploying);
    hub.act("v1", "Amend", json!({"latestCalendar": true})).unwrap();
    hub.complete("v1", "deploy");

    assert_eq!(hub.status("v1")["verifications"][0]["samples"], 0);
}
