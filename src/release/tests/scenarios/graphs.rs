//! Stages that run side by side.

use serde_json::{Value, json};

use super::support::hub::TestHub;
use super::support::users::assert_has;
use crate::api::{Phase, RunPhase};

/// `unit` and `scan` follow `build`, and `deploy` follows both. `extra` has further fields, by stage.
fn diamond(extra: Value) -> Value {
    let mut stages = json!([
        {"name": "build"},
        {"name": "unit", "needs": ["build"]},
        {"name": "scan", "needs": ["build"]},
        {"name": "deploy", "needs": ["unit", "scan"]},
    ]);
    for stage in stages.as_array_mut().unwrap() {
        extra.get(stage["name"].as_str().unwrap()).into_iter().for_each(|fields| json_patch::merge(stage, fields));
    }
    json!({"pipelines": stages})
}

fn after_build(calendar: Value) -> TestHub {
    let mut hub = TestHub::with_calendar(calendar);
    hub.merge("v1", &[]);
    hub.end_stage_with("v1", "build", RunPhase::Succeeded, json!({"digest": "d1"}));
    hub
}

#[test]
fn stages_whose_needs_are_done_run_side_by_side() {
    let mut hub = after_build(diamond(json!({})));
    assert_eq!(hub.stages("v1"), "build:Completed unit:Running scan:Running deploy:NotStarted");
    hub.complete("v1", "unit");
    assert_eq!((&*hub.running(), &hub.status("v1")["stage"]), ("v1 scan", &json!("scan")));
    hub.complete("v1", "scan deploy");
    assert_eq!((hub.phase("v1"), hub.starts), (Phase::Completed, 4));
}

#[test]
fn a_sibling_gives_no_results_and_neither_voids_an_approval_nor_restarts_a_soak() {
    let mut hub = after_build(diamond(json!({"scan": {"approval": "Required", "soakBefore": "3m"}})));
    hub.approve("v1", "ann");
    hub.end_stage_with("v1", "unit", RunPhase::Succeeded, json!({"report": "unit"}));
    hub.run_for_minutes(2);
    let params = hub.last_run_of("v1", "scan")["params"].take();
    assert_eq!((&*hub.running(), &params["digest"], params.get("report")), ("v1 scan", &json!("d1"), None));

    // Of two ancestors, the one that the calendar lists first wins, whichever ends first.
    let mut hub = after_build(diamond(json!({})));
    hub.end_stage_with("v1", "scan", RunPhase::Succeeded, json!({"report": "scan"}));
    hub.end_stage_with("v1", "unit", RunPhase::Succeeded, json!({"report": "unit"}));
    assert_eq!(hub.last_run_of("v1", "deploy")["params"]["report"], "unit");
}

#[test]
fn after_a_failure_the_runs_under_way_finish_and_rollbacks_go_against_the_graph() {
    let undo = json!({"rollbackRef": {"name": "undo"}});
    let mut calendar = diamond(json!({"build": undo, "unit": undo, "scan": undo, "deploy": {"needs": ["scan"]}}));
    calendar["rollbackScope"] = json!("Release");
    let mut hub = after_build(calendar);
    hub.complete("v1", "unit scan deploy");
    hub.merge("v2", &[]);
    hub.complete("v2", "build");
    hub.fail("v2", "unit");
    assert_eq!(
        (hub.phase("v2"), &*hub.stages("v2")),
        (Phase::Running, "build:Completed unit:Failed scan:Running deploy:NotStarted")
    );
    assert_has(hub.condition("v2", "Ready"), "stage unit failed on eu; meanwhile stage scan is running");

    hub.complete("v2", "scan");
    for stage in ["scan", "unit", "build"] {
        assert_eq!(hub.running(), format!("v2 {stage}-rollback"));
        hub.complete("v2", &format!("{stage}-rollback"));
    }
    assert_eq!((hub.phase("v2"), &hub.status("v2")["stage"], &*hub.running()), (Phase::Failed, &json!("unit"), ""));
}

#[test]
fn a_stage_is_retried_beside_one_that_runs_and_not_once_that_has_failed() {
    let mut hub = after_build(diamond(json!({"unit": {"retries": 2}})));
    hub.fail("v1", "unit");
    assert_eq!(hub.running(), "v1 scan, v1 unit");
    hub.fail("v1", "scan");
    hub.fail("v1", "unit");
    assert_eq!((hub.phase("v1"), &*hub.running()), (Phase::Failed, ""));
}

#[test]
fn a_failed_stage_can_be_retried_while_another_runs() {
    let mut hub = after_build(diamond(json!({})));
    assert_has(hub.act("v1", "Retry", json!({})).unwrap_err(), "under way");
    hub.fail("v1", "unit");
    hub.act("v1", "Retry", json!({})).unwrap();
    assert_eq!(hub.running(), "v1 scan, v1 unit");
}

#[test]
fn a_skip_needs_a_stage_only_if_several_have_failed_and_leaves_the_others_failed() {
    let mut hub = after_build(diamond(json!({})));
    hub.fail("v1", "unit");
    hub.fail("v1", "scan");
    assert_has(hub.act("v1", "Skip", json!({})).unwrap_err(), "any of the stages scan, unit");
    assert_has(hub.act("v1", "Skip", json!({"stage": "deploy"})).unwrap_err(), "not deploy");
    hub.act("v1", "Skip", json!({"stage": "scan"})).unwrap();
    assert_eq!((hub.phase("v1"), &*hub.running()), (Phase::Failed, ""));
    hub.act("v1", "Skip", json!({})).unwrap();
    assert_eq!(hub.running(), "v1 deploy");
}

#[test]
fn each_gate_has_its_own_digest_and_a_reject_must_say_which_it_means() {
    let gate = json!({"approval": "Required"});
    let mut hub = after_build(diamond(json!({"unit": gate, "scan": gate})));
    assert_eq!(hub.stages("v1"), "build:Completed unit:Approval scan:Approval deploy:NotStarted");
    assert_has(hub.act("v1", "Reject", json!({})).unwrap_err(), "any of the stages");
    let digest = hub.status("v1")["stages"][2]["waiting"]["digest"].take();
    hub.act("v1", "Approve", json!({"digest": digest})).unwrap();
    assert_eq!((&*hub.running(), &hub.status("v1")["stage"]), ("v1 scan", &json!("unit")));

    hub.act("v1", "Reject", json!({})).unwrap();
    assert_eq!((hub.phase("v1"), &*hub.running()), (Phase::Running, "v1 scan"));
    hub.complete("v1", "scan");
    assert_eq!(hub.phase("v1"), Phase::Cancelled);
}

#[test]
fn an_approve_that_names_one_stage_and_the_digest_of_another_is_refused() {
    let two = json!({"approval": "Required", "approvalPolicy": {"count": 2}});
    let mut hub = after_build(diamond(json!({"unit": two, "scan": {"approval": "Required", "soakBefore": "1h"}})));
    let [unit, scan] = [1, 2].map(|index| hub.status("v1")["stages"][index]["waiting"]["digest"].take());
    for digest in [&unit, &scan] {
        hub.act("v1", "Approve", json!({"digest": digest})).unwrap();
    }
    let mut approve_scan = |digest| hub.act("v1", "Approve", json!({"digest": digest, "stage": "scan", "by": "bob"}));
    assert_eq!(approve_scan(unit), Err("stage scan needs no approval".to_owned()));
    assert_eq!(approve_scan(scan), Ok(()));
    assert_has(hub.wait("v1"), "needs 2 approvals, has 1 (from ann)");
}

#[test]
fn stages_behind_one_gate_ask_once_and_neither_starts_on_half_the_approvers() {
    let mut hub =
        TestHub::with_calendar(diamond(json!({"build": {"approval": "Required", "approvalPolicy": {"count": 2}}})));
    hub.merge("v1", &[]);
    ["ann", "bob"].into_iter().for_each(|name| hub.approve("v1", name));
    hub.act("v1", "Amend", json!({"params": [{"name": "version", "value": "2"}], "by": "dev"})).unwrap();
    hub.complete("v1", "build");
    let stages = hub.status("v1")["stages"].take();
    assert_eq!(stages[1]["waiting"]["digest"], stages[2]["waiting"]["digest"]);
    hub.approve("v1", "ann");
    assert_eq!(hub.stages("v1"), "build:Completed unit:Approval scan:Approval deploy:NotStarted");
    hub.approve("v1", "bob");
    assert_eq!(hub.running(), "v1 scan, v1 unit");
}

#[test]
fn stages_of_one_release_share_a_workers_slots() {
    let mut hub = TestHub::with_calendar(diamond(json!({})));
    hub.apply_worker("eu", json!({"maxConcurrentRuns": 1}));
    hub.merge("v1", &[]);
    hub.complete("v1", "build");
    assert_eq!(
        (&*hub.stages("v1"), hub.unfinished_runs().len()),
        ("build:Completed unit:Running scan:Queued deploy:NotStarted", 1)
    );
    hub.complete("v1", "unit scan deploy");
}

#[test]
fn stages_that_are_placed_side_by_side_do_not_count_on_the_same_cpus() {
    let mut calendar = diamond(json!({}));
    calendar["params"] = json!([{"name": "_placement", "value": "p"}]);
    let mut hub = TestHub::with_calendar(calendar);
    hub.apply_policy(json!({"resourceRequest": {"cpu": "3"}}));
    hub.report_free_cpus("eu", 4, 0);
    hub.report_free_cpus("us", 0, 0);
    hub.merge("v1", &[]);
    hub.complete("v1", "build");
    assert_eq!(hub.stages("v1"), "build:Completed unit:Running scan:Unschedulable deploy:NotStarted");
    let writes = hub.writes;
    hub.run_for_minutes(1);
    assert_eq!(hub.writes, writes);
}

#[test]
fn releases_that_wait_for_each_other_are_no_cycle_while_either_can_get_on() {
    let calendar = json!({"pipelines": [{"name": "build", "afterPolicy": "Ignore"}, {"name": "deploy", "needs": []}]});
    let mut hub = TestHub::with_calendar(calendar);
    hub.create("team", "a", json!({"releaseName": "a", "runAfter": [{"name": "b", "pipeline": "build"}]}));
    hub.create("team", "b", json!({"releaseName": "b", "runAfter": [{"name": "a", "pipeline": "build"}]}));
    assert_eq!(hub.stages("a"), "build:Running deploy:Predecessor");
    hub.complete("a", "build");
    hub.complete("b", "build");
    assert_eq!(hub.running(), "a deploy, b deploy");
}

#[test]
fn a_calendar_whose_parts_do_not_fit_starts_nothing_and_says_why() {
    let prod = json!([{"name": "prod"}]);
    let cases = [
        (json!({"pipelines": [{"name": "a", "needs": ["b"]}, {"name": "b"}]}), "a needs b needs a"),
        (json!({"pipelines": [{"name": "a", "environment": "prd"}], "environments": prod}), "did you mean prod?"),
        (json!({"pipelines": [{"name": "a"}], "environments": prod}), "environment prod has no stage"),
        (
            json!({
                "pipelines": [{"name": "a", "rollbackRef": {"name": "u"}}, {"name": "b", "environment": "prod"}],
                "environments": prod,
            }),
            "stage a: it has a rollback and is in no environment",
        ),
        (
            json!({"pipelines": [{"name": "a", "runPolicy": "LeaderOnly"}, {"name": "b", "needs": []}]}),
            "LeaderOnly cannot",
        ),
        (json!({"pipelines": [{"name": "a", "needs": []}], "concurrentPolicy": "Delete"}), "Delete cannot"),
        (json!({"pipelines": [{"name": "a"}], "finally": [{"name": "a"}]}), "has this name"),
        (json!({"pipelines": [{"name": "a", "when": "results.a.x == \"1\""}]}), "the when of stage a"),
        (json!({"pipelines": [{"name": "a", "run": {"params": []}}]}), "stage a: run:"),
        (
            json!({
                "pipelines": [
                    {"name": "a", "pipelineRef": {"resolver": "git", "params": [{"name": "revision", "value": 1.1}]}},
                ],
            }),
            "param revision is not text",
        ),
    ];
    for (calendar, expected) in cases {
        let mut hub = TestHub::with_calendar(calendar);
        hub.merge("v1", &[]);
        assert_has(hub.wait("v1"), "InvalidCalendar");
        assert_has(hub.wait("v1"), expected);
        assert_eq!(hub.starts, 0);
    }
}

#[test]
fn a_rollback_restores_the_results_that_its_own_stage_saw() {
    let stages = json!([
        {"name": "arm"},
        {"name": "x86", "needs": []},
        {"name": "deploy", "rollbackRef": {"name": "deploy"}},
    ]);
    let mut hub = TestHub::with_calendar(json!({"pipelines": stages}));
    hub.merge("v1", &[]);
    hub.end_stage_with("v1", "arm", RunPhase::Succeeded, json!({"digest": "arm", "board": "pi"}));
    hub.end_stage_with("v1", "x86", RunPhase::Succeeded, json!({"digest": "x86"}));
    hub.complete("v1", "deploy");
    hub.merge("v2", &[("canary", "on")]);
    hub.complete("v2", "arm");
    hub.end_stage_with("v2", "x86", RunPhase::Succeeded, json!({"digest": "new", "sbom": "new"}));
    hub.fail("v2", "deploy");

    let params = hub.last_run_of("v2", "deploy-rollback")["params"].take();
    let found = ["version", "digest", "id", "board", "canary", "sbom"].map(|name| params[name].as_str());
    assert_eq!(found, [Some("v1"), Some("x86"), Some("v2"), None, None, None]);
}

#[test]
fn a_rollback_ref_of_a_first_release_has_nothing_to_restore() {
    let mut hub = TestHub::with_calendar(json!({"pipelines": [{"name": "deploy", "rollbackRef": {"name": "deploy"}}]}));
    hub.merge("v1", &[]);
    hub.fail("v1", "deploy");
    assert_has(hub.condition("v1", "RolledBack"), "NothingToRestore");
    assert_eq!(hub.starts, 1);
}

#[test]
fn a_run_gets_the_whole_pipeline_ref_and_its_stages_settings_over_the_defaults() {
    let git = json!({"resolver": "git", "params": [{"name": "pathInRepo", "value": "build.yaml"}]});
    let mut hub = TestHub::with_calendar(json!({
        "runDefaults": {"timeouts": {"pipeline": "30m"}, "taskRunTemplate": {"serviceAccountName": "deployer"}},
        "pipelines": [{"name": "build", "pipelineRef": git, "run": {"timeouts": {"pipeline": "1h"}}}],
    }));
    hub.merge("v1", &[]);
    let run = hub.last_run_of("v1", "build");
    assert_eq!((&run["pipelineRef"], &run["timeouts"]["pipeline"]), (&git, &json!("1h")));
    assert_eq!(run["taskRunTemplate"]["serviceAccountName"], "deployer");

    hub.create(
        "team",
        "other",
        json!({"releaseName": "other", "params": [{"name": "note", "value": "$(params.token)"}]}),
    );
    assert_has(hub.wait("other"), "InvalidParams: the hub cannot read what a resolver fetches");
}

#[test]
fn a_failed_release_that_is_amended_to_the_latest_calendar_lists_its_new_stages() {
    let mut hub = TestHub::with_calendar(json!({"pipelines": [{"name": "build"}]}));
    hub.merge("v1", &[]);
    hub.fail("v1", "build");
    hub.edit_calendar(json!({"pipelines": [{"name": "build"}, {"name": "scan"}]}));
    hub.act("v1", "Amend", json!({"latestCalendar": true})).unwrap();
    assert_eq!(hub.stages("v1"), "build:Failed scan:NotStarted");
}

#[test]
fn a_rollback_restores_the_result_of_the_replica_that_its_stage_saw_though_another_ran_first() {
    let mut hub = TestHub::with_calendar(json!({
        "params": [{"name": "_placement_build", "value": "p"}],
        "pipelines": [{"name": "build"}, {"name": "deploy", "rollbackRef": {"name": "deploy"}}],
    }));
    let us_first = json!([{"cluster": "eu"}, {"cluster": "us", "preferences": {"priority": 1}}]);
    hub.apply_policy(json!({"schedulingMode": "Duplicate", "placement": us_first, "rollout": {}}));
    for release in ["v1", "v2"] {
        hub.merge(release, &[]);
        ["us", "eu"].into_iter().for_each(|worker| hub.end_run(release, worker, RunPhase::Succeeded));
        hub.complete(release, "deploy");
    }
    hub.act("v2", "Rollback", json!({})).unwrap();

    let runs = [("v1", "deploy"), ("v2", "deploy-rollback")];
    assert_eq!(runs.map(|(release, stage)| hub.last_run_of(release, stage)["params"]["from"].take()), ["eu", "eu"]);
}

#[test]
fn a_retry_on_one_worker_starts_no_other_stage_while_the_stage_has_failed_on_another() {
    let mut hub = TestHub::with_calendar(json!({
        "params": [{"name": "_placement_deploy", "value": "p"}],
        "pipelines": [{"name": "deploy"}, {"name": "lint", "needs": []}, {"name": "docs"}],
    }));
    hub.apply_policy(json!({"schedulingMode": "Duplicate"}));
    hub.merge("v1", &[]);
    hub.fail("v1", "deploy");
    hub.complete("v1", "lint");

    hub.act("v1", "Retry", json!({"clusters": ["us"]})).unwrap();
    assert_eq!(hub.unfinished_runs(), ["v1 deploy us"]);
    hub.act("v1", "Retry", json!({"clusters": ["eu"], "stage": "deploy"})).unwrap();
    assert_eq!(hub.running(), "v1 deploy, v1 deploy, v1 docs");
}

#[test]
fn a_worker_that_is_skipped_before_the_seal_does_not_take_its_stage_past_one_that_an_edit_puts_first() {
    let calendar = |paused: bool, stages: [&str; 2]| {
        let (params, stages) =
            (json!([{"name": "_placement_deploy", "value": "p"}]), stages.map(|it| json!({"name": it})));
        json!({"paused": paused, "params": params, "pipelines": stages})
    };
    let mut hub = TestHub::with_calendar(calendar(true, ["deploy", "build"]));
    hub.apply_policy(json!({"schedulingMode": "Duplicate"}));
    hub.merge("v1", &[]);
    hub.act("v1", "Skip", json!({"clusters": ["us"]})).unwrap();
    hub.edit_calendar(calendar(false, ["build", "deploy"]));
    assert_eq!(hub.running(), "v1 build");
}
