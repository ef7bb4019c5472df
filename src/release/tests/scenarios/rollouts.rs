//! Stages that a policy places, in states that the fault simulator has found.

use serde_json::{Value, json};

use super::support::controller::{add_rollback_template, written_status};
use super::support::hub::TestHub;
use super::support::objects::{at_second, from_json, release};
use super::support::users::assert_has;
use crate::api::{Phase, Placement, ReleaseEvent, RunPhase, SchedulingMode};
use crate::release::controller::input::Input;
use crate::release::execution::replicas::ReplicaStates;
use crate::runtime::controller::Controller;
use crate::runtime::object::{Key, Version};
use crate::runtime::watch::Change;

/// The release `a`, whose only stage has this policy.
fn hub_with_a_placed_release(policy: Value, retries: i32) -> TestHub {
    let mut hub = TestHub::new();
    add_rollback_template(&mut hub.controller, "undo", "kind: PipelineRun");
    let stage = json!({"name": "build", "pipelineRef": {"name": "build"}, "rollback": "undo", "retries": retries});
    hub.apply_calendar(json!({"templateRef": {"name": "t"}, "pipelines": [stage]}));
    hub.apply_policy(policy);
    hub.apply_release(release("a", &[("_placement", "p")], json!([])));
    hub
}

fn eu_before_us() -> Value {
    json!([{"cluster": "eu", "preferences": {"priority": 1}}, {"cluster": "us"}])
}

fn taint_no_schedule(hub: &mut TestHub, worker: &str) {
    hub.apply_worker(worker, json!({"taints": [{"key": "drain", "effect": "NoSchedule"}]}));
}

#[test]
fn a_rollback_keeps_its_results_when_the_one_on_another_worker_ends() {
    let mut hub = hub_with_a_placed_release(json!({"schedulingMode": "Duplicate"}), 0);
    hub.settle();
    hub.end_run("a", "eu", RunPhase::Succeeded);
    hub.end_run("a", "us", RunPhase::Failed);
    assert_eq!(hub.unfinished_runs(), ["a undo eu", "a undo us"]);

    ["eu", "us"].into_iter().for_each(|worker| hub.end_run("a", worker, RunPhase::Succeeded));

    let status = hub.status("a");
    for rollback in [&status["pipelineRuns"][2], &status["pipelineRuns"][3]] {
        assert_eq!(rollback["results"]["from"].as_str().unwrap(), rollback["cluster"]);
    }
}

#[test]
fn a_run_that_is_created_but_not_claimed_leaves_a_worker_that_has_been_tainted() {
    let hub = || hub_with_a_placed_release(json!({"placement": eu_before_us()}), 0);
    let (decided, mut hub) = (written_status(&mut hub().controller, 0), hub());
    hub.apply_release(ReleaseEvent { status: from_json(decided), ..release("a", &[("_placement", "p")], json!([])) });
    hub.unwritable_release = "a";
    hub.settle();
    assert_eq!(hub.unfinished_runs(), ["a build eu pending"]);

    taint_no_schedule(&mut hub, "eu");
    hub.unwritable_release = "";
    hub.settle();

    assert_eq!(hub.unfinished_runs(), ["a build eu pending", "a build us"]);
}

#[test]
fn a_retry_leaves_a_worker_that_was_tainted_while_the_run_went_on() {
    let rollout = json!({"maxParallel": 1});
    let mut hub = hub_with_a_placed_release(
        json!({"schedulingMode": "Divide", "replicas": 2, "placement": eu_before_us(), "rollout": rollout}),
        1,
    );
    hub.settle();
    assert_eq!(hub.unfinished_runs(), ["a build eu"]);
    taint_no_schedule(&mut hub, "eu");
    hub.settle();

    hub.end_run("a", "eu", RunPhase::Failed);

    assert_eq!(hub.unfinished_runs(), ["a build us"]);
}

#[test]
fn a_retry_that_names_one_worker_does_not_run_the_stage_again_on_another_that_failed() {
    let mut hub = hub_with_a_placed_release(json!({"schedulingMode": "Duplicate", "rollout": {"maxFailures": 1}}), 0);
    hub.settle();
    for phase in [RunPhase::Failed, RunPhase::Succeeded] {
        ["eu", "us"].into_iter().for_each(|worker| hub.end_run("a", worker, phase));
    }
    hub.submit_action("a", "Retry", &["eu"]);
    hub.settle();
    assert_eq!(hub.unfinished_runs(), ["a build eu"]);

    hub.end_run("a", "eu", RunPhase::Succeeded);

    assert_eq!((hub.phase("a"), hub.unfinished_runs()), (Phase::Completed, Vec::new()));
}

#[test]
fn a_stage_whose_own_runs_fill_a_worker_shows_the_soak_that_they_wait_for() {
    let mut workers = eu_before_us();
    workers[0]["preferences"]["maxReplicas"] = json!(1);
    let rollout = json!({"soak": "30m"});
    let mut hub = hub_with_a_placed_release(
        json!({"schedulingMode": "Divide", "replicas": 3, "placement": workers, "rollout": rollout}),
        0,
    );
    hub.apply_worker("us", json!({"maxConcurrentRuns": 1}));
    hub.settle();

    hub.end_run("a", "eu", RunPhase::Succeeded);

    assert_eq!(hub.status("a")["waiting"]["reason"], "Soaking");
}

#[test]
fn a_rollout_goes_on_after_a_skip_only_once_the_stages_that_were_rolled_back_have_run_again() {
    let mut hub = TestHub::new();
    add_rollback_template(&mut hub.controller, "undo", "kind: PipelineRun");
    let stages = json!([
        {"name": "open", "pipelineRef": {"name": "open"}, "rollback": "undo"},
        {"name": "build", "pipelineRef": {"name": "build"}},
    ]);
    hub.apply_calendar(json!({"templateRef": {"name": "t"}, "rollbackScope": "Release", "pipelines": stages}));
    hub.apply_policy(json!({"schedulingMode": "Duplicate", "placement": eu_before_us(), "rollout": {}}));
    hub.apply_release(release("a", &[("_placement_build", "p")], json!([])));
    hub.settle();
    for outcome in [RunPhase::Succeeded, RunPhase::Failed, RunPhase::Succeeded] {
        hub.end_run("a", "eu", outcome);
    }

    hub.submit_action("a", "Skip", &["eu"]);
    hub.settle();

    assert_eq!(hub.unfinished_runs(), ["a open eu"]);
    hub.end_run("a", "eu", RunPhase::Succeeded);
    assert_eq!(hub.unfinished_runs(), ["a build us"]);
}

#[test]
fn replicas_that_a_failed_divide_will_not_start_take_no_capacity_from_the_one_that_is_retried() {
    let records = [(0, "Failed", true), (1, "Failed", false)].map(|(replica, status, resumed)| {
        json!({
            "pipeline": "build", "attempt": 1, "replica": replica, "replicas": 3, "status": status,
            "resumed": resumed,
        })
    });
    let placement = Placement { retrying: vec![0], ..divide_placement(3) };
    let states = ReplicaStates::new(&from_json(json!({"pipelineRuns": records})), &placement, 0);
    assert_eq!(states.startable(&placement), [0].into());
}

#[test]
fn a_failure_that_was_tolerated_still_counts_when_other_runs_of_its_stage_are_done_again() {
    let records = [(0, true), (1, false)].map(|(replica, tolerated)| {
        json!({
            "pipeline": "build", "attempt": 1, "replica": replica, "replicas": 2, "status": "Failed",
            "tolerated": tolerated,
        })
    });
    let placement = Placement { rollout: from_json(json!({"maxFailures": 1})), ..divide_placement(2) };
    let states = ReplicaStates::new(&from_json(json!({"pipelineRuns": records})), &placement, 0);
    assert_eq!(states.final_phase(&placement), Some(Phase::Failed));
}

fn divide_placement(replicas: i32) -> Placement {
    Placement { stage: "build".into(), mode: SchedulingMode::Divide, replicas, ..Placement::default() }
}

#[test]
fn a_run_under_way_is_not_moved_by_a_policy_that_the_release_names_later() {
    let mut hub = TestHub::new();
    hub.apply_calendar(json!({"pipelines": [{"name": "build", "pipelineRef": {"name": "build"}, "idempotent": true}]}));
    hub.apply_policy(json!({"placement": eu_before_us(), "tolerations": [{"operator": "Exists"}]}));
    hub.apply_named_policy("strict", json!({}));
    hub.apply_worker("eu", json!({"taints": [{"key": "drain", "effect": "NoExecute"}]}));
    hub.apply_release(release("a", &[("_placement", "p")], json!([])));
    hub.settle();

    hub.apply_release(ReleaseEvent {
        status: hub.release("a").status,
        ..release("a", &[("_placement", "strict")], json!([]))
    });
    hub.settle();

    assert_eq!((hub.unfinished_runs(), &hub.status("a")["waiting"]), (vec!["a build eu".to_owned()], &Value::Null));
}

#[test]
fn a_claimed_run_of_a_later_wave_starts_if_it_is_the_only_one_that_max_parallel_allows() {
    let rollout = json!({"maxParallel": 1, "maxFailures": 1});
    let mut hub = hub_with_a_placed_release(
        json!({"schedulingMode": "Duplicate", "placement": eu_before_us(), "rollout": rollout}),
        0,
    );
    hub.settle();
    hub.edit_run("a", "eu", |run| run.phase = RunPhase::Failed);
    hub.settle_until(|hub| hub.release("a").execution().pipeline_runs.len() == 2);
    assert_eq!(hub.unfinished_runs(), ["a build us pending"]);

    hub.submit_action("a", "Retry", &["eu"]);
    hub.settle();

    assert_eq!(hub.unfinished_runs(), ["a build us"]);
    hub.end_run("a", "us", RunPhase::Succeeded);
    assert_eq!(hub.unfinished_runs(), ["a build eu"]);
}

#[test]
fn a_skip_does_not_keep_a_stage_from_the_workers_that_its_policy_has_gained() {
    let mut hub =
        hub_with_a_placed_release(json!({"schedulingMode": "Duplicate", "placement": [{"cluster": "eu"}]}), 0);
    hub.apply_worker("eu", json!({"paused": true}));
    hub.settle();

    hub.apply_policy(json!({"schedulingMode": "Duplicate"}));
    hub.submit_action("a", "Skip", &["eu"]);
    hub.settle();

    assert_eq!(hub.unfinished_runs(), ["a build us"]);
}

#[test]
fn a_run_that_fails_while_it_is_moved_waits_for_its_worker_if_that_is_removed() {
    let mut hub = hub_with_a_placed_release(json!({"placement": eu_before_us()}), 0);
    hub.settle();
    let mut release = hub.release("a");
    release.status.as_mut().unwrap().execution.pipeline_runs[0].moving = Some("Unschedulable".into());
    hub.apply_release(release);

    hub.edit_run("a", "eu", |run| run.phase = RunPhase::Failed);
    hub.controller.observe(Input::Clusters(Change::Deleted(Key::cluster_scoped("eu"), Version(99))), at_second(30));
    hub.settle();

    assert_eq!(hub.status("a")["waiting"]["reason"], "ClusterNotFound");
}

#[test]
fn a_rollback_ref_undoes_all_of_a_workers_runs_as_replica_0_of_1() {
    let mut hub = TestHub::with_calendar(json!({
        "params": [{"name": "_placement", "value": "p"}],
        "pipelines": [{"name": "deploy", "rollbackRef": {"name": "deploy"}}],
    }));
    hub.apply_policy(json!({"schedulingMode": "Divide", "replicas": 3, "placement": [{"cluster": "eu"}]}));
    for release in ["v1", "v2"] {
        hub.merge(release, &[]);
        hub.complete(release, "deploy");
    }
    let numbers = |run: Value| ["version", "_replica", "_replicas"].map(|name| run["params"][name].clone());
    assert_eq!(numbers(hub.last_run_of("v2", "deploy")), ["v2", "2", "3"]);

    let runs_before = hub.created_runs.len();
    hub.act("v2", "Rollback", json!({})).unwrap();
    let [rollback] = &hub.created_runs[runs_before..] else { panic!("{}", hub.status("v2")) };
    assert_eq!(numbers(hub.last_run_of("v2", rollback.identity.pipeline())), ["v1", "0", "1"]);
}

#[test]
fn a_skip_voids_an_incomplete_approval_only_if_it_is_applied() {
    let mut hub = TestHub::with_calendar(json!({
        "params": [{"name": "_placement_deploy", "value": "p"}],
        "pipelines": [{"name": "migrate", "approval": "Required", "approvalPolicy": {"count": 2}}, {"name": "deploy"}],
    }));
    hub.apply_policy(json!({"schedulingMode": "Duplicate"}));
    hub.merge("v1", &[]);
    ["bob", "cy"].into_iter().for_each(|name| hub.approve("v1", name));
    hub.act("v1", "Amend", json!({"params": [{"name": "version", "value": "amended"}]})).unwrap();
    hub.complete("v1", "migrate");
    hub.approve("v1", "bob");

    assert_has(hub.act("v1", "Skip", json!({"clusters": ["mars"]})).unwrap_err(), "stage deploy is not on mars");
    assert_has(hub.wait("v1"), "needs 2 approvals, has 1 (from bob)");

    hub.act("v1", "Skip", json!({"clusters": ["eu"]})).unwrap();
    assert_has(hub.wait("v1"), "has 0; the last is void, as stage deploy was skipped before it was approved");
}

#[test]
fn a_release_goes_on_if_an_edit_removes_the_stage_that_it_retries_on_some_workers() {
    let mut hub = TestHub::with_calendar(json!({"pipelines": [{"name": "next"}]}));
    let refused = json!({
        "pipeline": "removed", "attempt": 1, "cluster": "eu", "replica": 0, "replicas": 2, "status": "Failed",
        "reason": "RunRefused",
    });
    let placement = json!({
        "stage": "removed", "policy": "p", "mode": "Duplicate", "replicas": 2, "retrying": [1], "decisions": 1,
        "explanation": "", "inputs": crate::api::PlacementInputs::default(),
        "time": at_second(0), "clusters": [{"cluster": "eu", "replicas": [0]}, {"cluster": "us", "replicas": [1]}],
    });
    let status = json!({"format": 2, "round": 1, "pipelineRuns": [refused], "placements": [placement]});

    hub.apply_release(ReleaseEvent { status: serde_json::from_value(status).unwrap(), ..release("a", &[], json!([])) });
    hub.settle();

    assert_eq!(hub.running(), "a next");
}

#[test]
fn an_edit_of_a_release_before_the_hub_sees_it_does_not_put_its_deployments_after_a_newer_ones() {
    let mut hub = TestHub::with_calendar(json!({"pipelines": [{"name": "deploy"}]}));
    for (name, created) in [("newer", 1), ("older", 0)] {
        let metadata = json!({"namespace": "team", "name": name, "uid": name, "creationTimestamp": at_second(created)});
        let release = json!({"metadata": metadata, "spec": {"calendar": "shop", "releaseName": "app"}});
        hub.apply_release(serde_json::from_value(release).unwrap());
    }

    hub.settle();

    assert!(hub.release("older").deployment_order() < hub.release("newer").deployment_order());
}

#[test]
fn a_stage_that_an_amend_puts_before_a_rollout_that_failed_everywhere_goes_first() {
    let in_order = |names: [&str; 2]| json!({"pipelines": names.map(|name| json!({"name": name}))});
    let mut hub = TestHub::with_calendar(in_order(["deploy", "migrate"]));
    hub.apply_policy(json!({"schedulingMode": "Duplicate"}));
    hub.merge("v1", &[("_placement_deploy", "p")]);
    ["eu", "us"].into_iter().for_each(|worker| hub.end_run("v1", worker, RunPhase::Failed));
    hub.settle();
    hub.edit_calendar(in_order(["migrate", "deploy"]));

    hub.act("v1", "Amend", json!({"latestCalendar": true})).unwrap();
    hub.act("v1", "Retry", json!({"clusters": ["eu"]})).unwrap();

    assert_eq!(hub.running(), "v1 migrate");
}
