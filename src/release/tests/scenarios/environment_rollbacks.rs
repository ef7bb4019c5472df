//! Failures, rollbacks and retries in environments.

use serde_json::{Value, json};

use super::support::environments::{calendar, gated, stage, two_regions};
use super::support::hub::TestHub;
use super::support::users::assert_has;
use crate::api::{Difference, Phase, RunPhase};
use crate::release::present::versions::{Contents, compare};
use crate::tekton::Run;

#[test]
fn a_failure_undoes_its_environment_and_keeps_the_next_release_out_until_then() {
    let mut hub = TestHub::with_calendar(calendar(json!({})));
    hub.merge("v1", &[("migrate", "yes")]);
    hub.complete("v1", "build preview migrate deploy");
    hub.merge("v2", &[("migrate", "yes")]);
    hub.complete("v2", "build preview migrate");
    stage(&mut hub, "v3");
    hub.fail("v2", "deploy");
    assert_eq!(hub.last_run_of("v2", "deploy-rollback")["params"]["version"], "v1");
    hub.complete("v2", "deploy-rollback");
    assert_eq!(hub.running(), "v2 migrate-rollback");
    hub.complete("v2", "migrate-rollback");
    assert_eq!(
        (&*hub.running(), &*hub.stages("v2")),
        ("v3 deploy", "build:Completed preview:Completed migrate:RolledBack deploy:RolledBack")
    );
    assert_has(hub.act("v2", "Retry", json!({})).unwrap_err(), "never go");
}

#[test]
fn after_a_failure_another_environment_that_was_entered_is_finished() {
    let mut hub = TestHub::with_calendar(two_regions());
    hub.merge("v1", &[]);
    hub.complete("v1", "build");
    hub.approve("v1", "ann");
    hub.fail("v1", "us1");
    hub.complete("v1", "eu1 eu2");
    assert_eq!(hub.stages("v1"), "build:Completed eu1:Completed eu2:Completed us1:Failed announce:NotStarted");
    assert_eq!(hub.phase("v1"), Phase::Failed);
}

#[test]
fn a_reject_undoes_an_environment_only_at_a_gate_inside_it() {
    let mut spec = gated();
    spec["pipelines"][3]["approval"] = json!("Required");
    let mut hub = TestHub::with_calendar(spec);
    for name in ["v1", "v2", "v3"] {
        hub.merge(name, &[("migrate", "yes")]);
        hub.complete(name, "build preview");
    }
    hub.act("v3", "Reject", json!({})).unwrap();
    assert_eq!((hub.phase("v3"), &*hub.running()), (Phase::Cancelled, ""));
    for name in ["v1", "v2"] {
        hub.approve(name, "ann");
        hub.complete(name, "migrate");
        if name == "v1" {
            hub.approve(name, "ann");
            hub.complete(name, "deploy");
        }
    }
    hub.act("v2", "Reject", json!({})).unwrap();
    assert_eq!((hub.phase("v2"), &*hub.running()), (Phase::Cancelled, "v2 migrate-rollback"));
}

#[test]
fn production_is_rolled_back_whatever_newer_releases_do_in_staging() {
    let mut hub = TestHub::with_calendar(gated());
    for name in ["v1", "v2"] {
        stage(&mut hub, name);
        hub.approve(name, "ann");
        hub.complete(name, "deploy");
    }
    stage(&mut hub, "v3");
    assert_has(
        hub.act("v2", "Rollback", json!({"stage": "preview"})).unwrap_err(),
        "release v3 has entered environment staging",
    );
    hub.act("v2", "Rollback", json!({})).unwrap();
    hub.approve("v3", "ann");
    assert_eq!(hub.running(), "v2 deploy-rollback");
    hub.complete("v2", "deploy-rollback");
    assert_eq!(hub.running(), "v3 deploy");
}

#[test]
fn a_rollback_leaves_out_an_environment_that_a_newer_release_enters_meanwhile() {
    let mut spec = calendar(json!({}));
    spec["rollbackScope"] = json!("Release");
    let mut hub = TestHub::with_calendar(spec);
    stage(&mut hub, "v1");
    hub.complete("v1", "deploy");
    stage(&mut hub, "v2");
    hub.fail("v2", "deploy");
    hub.merge("v3", &[]);
    hub.complete("v3", "build");
    hub.complete("v2", "deploy-rollback");
    assert_eq!((&*hub.running(), hub.release("v2").is_settled()), ("v3 preview", true));
}

#[test]
fn a_failed_rollback_leaves_that_of_an_unrelated_environment_to_run() {
    let stage = |name| json!({"name": name, "needs": [], "environment": name, "rollbackRef": {"name": "undo"}});
    let environments = ["eu", "us"].map(|name| json!({"name": name, "cluster": name}));
    let mut hub =
        TestHub::with_calendar(json!({"environments": environments, "pipelines": [stage("eu"), stage("us")]}));
    hub.merge("v1", &[]);
    hub.complete("v1", "eu us");
    hub.merge("v2", &[]);
    ["eu", "us", "us-rollback"].into_iter().for_each(|stage| hub.fail("v2", stage));
    hub.complete("v2", "eu-rollback");
    assert_has(hub.condition("v2", "RolledBack"), "False");
}

#[test]
fn a_superseded_release_finishes_the_environment_that_it_is_in_and_can_go_back_there() {
    let mut hub = TestHub::with_calendar(two_regions());
    hub.merge("v1", &[]);
    hub.complete("v1", "build eu1 eu2 announce");
    for name in ["v2", "v3"] {
        hub.merge(name, &[]);
        hub.complete(name, "build");
    }
    hub.approve("v3", "ann");
    hub.edit_release("v3", |release| release.spec.paused = true);
    hub.complete("v2", "eu1 eu2");
    assert_eq!((hub.phase("v2"), &*hub.running()), (Phase::Superseded, "v3 us1"));

    hub.act("v2", "Rollback", json!({})).unwrap();
    hub.complete("v2", "eu1-rollback");
    hub.act("v2", "Retry", json!({})).unwrap();
    hub.complete("v2", "eu1");
    assert_eq!(hub.phase("v2"), Phase::Superseded);
    assert_has(hub.act("v2", "Retry", json!({})).unwrap_err(), "release v3 has entered environment us");
}

fn hub_with_a_retry_past_staging() -> TestHub {
    hub_with_a_retry_past_staging_that_gave(|name| json!({"url": name}), &[])
}

/// `v2` was rolled back whole, and is being retried in production now that `v3` has staging.
fn hub_with_a_retry_past_staging_that_gave(results: impl Fn(&str) -> Value, params: &[(&str, &str)]) -> TestHub {
    let mut hub = TestHub::with_calendar(gated());
    for name in ["v1", "v2"] {
        hub.merge(name, params);
        hub.complete(name, "build");
        hub.end_stage_with(name, "preview", RunPhase::Succeeded, results(name));
        hub.approve(name, "ann");
        hub.complete(name, "deploy");
    }
    hub.act("v2", "Rollback", json!({})).unwrap();
    hub.complete("v2", "deploy-rollback preview-rollback");
    stage(&mut hub, "v3");
    hub.act("v2", "Retry", json!({})).unwrap();
    hub.approve("v2", "ann");
    hub
}

#[test]
fn a_retry_in_production_passes_a_rolled_back_staging_that_a_newer_release_has() {
    let mut hub = hub_with_a_retry_past_staging();
    assert_eq!((&*hub.running(), &hub.last_run_of("v2", "deploy")["params"]["url"]), ("v2 deploy", &json!("v2")));
    hub.complete("v2", "deploy");
    assert_eq!((hub.phase("v2"), hub.phase("v3")), (Phase::Completed, Phase::Running));
}

#[test]
fn going_back_keeps_the_results_of_a_stage_that_a_retry_passed_for_later_rollbacks() {
    let mut hub = hub_with_a_retry_past_staging();
    hub.complete("v2", "deploy");
    hub.approve("v3", "ann");
    hub.complete("v3", "deploy");
    let back = hub.go_back("v2", json!({})).unwrap();
    hub.complete(&back, "deploy");
    hub.unpin(&back).unwrap();

    stage(&mut hub, "v4");
    hub.approve("v4", "ann");
    hub.fail("v4", "deploy");

    assert_eq!(hub.last_run_of("v4", "deploy-rollback")["params"]["url"], "v2");
}

#[test]
fn a_comparison_has_the_results_of_a_stage_that_a_retry_passed() {
    let mut hub = hub_with_a_retry_past_staging();
    hub.complete("v2", "deploy");

    let [v1, v2] = ["v1", "v2"].map(|name| Contents::of_release(&hub.release(name)));

    let expected = Difference::between("result preview.url".to_owned(), Some("v1"), Some("v2")).unwrap();
    assert!(compare(&v1, &v2, &[]).differences.contains(&expected));
}

#[test]
fn a_stage_that_a_retry_passed_keeps_the_names_of_the_results_that_were_too_large() {
    let too_large = json!({"sbom": "x".repeat(Run::MAX_RESULT_BYTES)});
    let mut hub = hub_with_a_retry_past_staging_that_gave(|_| too_large.clone(), &[("sbom", "none")]);
    hub.complete("v2", "deploy");
    hub.approve("v3", "ann");
    hub.complete("v3", "deploy");

    let back = hub.go_back("v2", json!({})).unwrap();

    let back = hub.release(&back);
    let preview = back.execution().pipeline_runs.iter().find(|record| record.pipeline == "preview").unwrap();
    assert!(preview.completed_elsewhere() && preview.omitted_results == ["sbom"], "{preview:?}");
}

#[test]
fn a_release_that_is_superseded_before_its_retry_runs_still_tells_of_its_failed_rollback() {
    let mut hub = TestHub::with_calendar(gated());
    stage(&mut hub, "v1");
    hub.approve("v1", "ann");
    hub.complete("v1", "deploy");
    hub.merge("v2", &[]);
    hub.complete("v2", "build");
    hub.fail("v2", "preview");
    hub.fail("v2", "preview-rollback");
    hub.edit_release("v2", |release| release.spec.paused = true);
    hub.act("v2", "Retry", json!({})).unwrap();

    stage(&mut hub, "v3");

    assert_has(hub.condition("v2", "Ready"), "superseded by v3; its rollback of stage preview had failed on eu");
}

#[test]
fn a_rollback_that_could_do_nothing_is_refused() {
    let mut spec = gated();
    spec["pipelines"][1].as_object_mut().unwrap().remove("rollbackRef");
    let mut hub = TestHub::with_calendar(spec);
    stage(&mut hub, "v1");
    assert_has(hub.act("v1", "Rollback", json!({})).unwrap_err(), "nothing is left that ran and has a rollback");
    let refusal = hub.act("v1", "Rollback", json!({"stage": "production"})).unwrap_err();
    assert_has(refusal, "production is an environment: name one of its stages instead (deploy, migrate)");
    hub.approve("v1", "ann");
    hub.complete("v1", "deploy");
    assert_has(hub.act("v1", "Rollback", json!({})).unwrap_err(), "nothing to go back to");
    assert!(hub.release("v1").is_deployed());
}

#[test]
fn a_chain_is_undone_from_its_last_stage_even_if_its_first_has_run_again() {
    let undo = json!({"name": "undo"});
    let stages = json!([
        {"name": "open", "rollbackRef": undo},
        {"name": "deploy", "rollbackRef": undo, "rollbackPolicy": "None"},
        {"name": "test"},
    ]);
    let mut hub = TestHub::with_calendar(json!({"rollbackScope": "Release", "pipelines": stages}));
    for name in ["v1", "v2"] {
        hub.merge(name, &[]);
    }
    hub.complete("v1", "open deploy test");
    hub.complete("v2", "open deploy");
    hub.fail("v2", "test");
    hub.complete("v2", "open-rollback");
    hub.act("v2", "Skip", json!({})).unwrap();
    hub.complete("v2", "open");

    hub.act("v2", "Rollback", json!({})).unwrap();

    assert_eq!(hub.running(), "v2 deploy-rollback");
}

#[test]
fn the_record_keeps_a_deleted_release_until_it_has_the_rollback_of_the_next() {
    let mut hub = TestHub::with_calendar(json!({
        "environments": [{"name": "production", "cluster": "us"}],
        "pipelines": [{"name": "deploy", "environment": "production", "rollbackRef": {"name": "undo"}}],
        "finally": [{"name": "report"}],
    }));
    for name in ["v1", "v2"] {
        hub.merge(name, &[]);
        hub.complete(name, "deploy report");
    }
    hub.remove_release("v1");
    hub.act("v2", "Rollback", json!({})).unwrap();
    hub.complete("v2", "deploy-rollback");
    hub.merge("v3", &[]);
    hub.complete("v3", "deploy report");
    hub.complete("v2", "report");

    hub.act("v3", "Rollback", json!({})).unwrap();

    assert_eq!(hub.last_run_of("v3", "deploy-rollback")["params"]["version"], "v1");
}
