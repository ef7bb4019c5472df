//! Resources, queues and results, for stages that a policy places.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::support::controller::{add_rollback_template, decide_all, only_request, synced_controller};
use super::support::hub::TestHub;
use super::support::objects::{at_second, from_json, release, run_record};
use crate::api::{Phase, RunPhase};
use crate::fleet::Health;
use crate::release::controller::input::Input;
use crate::release::effects::request::Request;
use crate::runtime::controller::Controller;
use crate::runtime::watch::Change;

/// A calendar with one stage, and the policy `p`.
fn hub_with_policy(policy: Value) -> TestHub {
    let mut hub = TestHub::new();
    hub.apply_calendar(json!({"pipelines": [{"name": "build", "pipelineRef": {"name": "build"}, "idempotent": true}]}));
    hub.apply_policy(policy);
    hub
}

fn add_release(hub: &mut TestHub, name: &str, arrival: i64, choice: (&str, &str)) {
    let mut release = release(name, &[choice], json!([]));
    release.status.as_mut().unwrap().arrival = Some(arrival);
    hub.apply_release(release);
}

const BY_POLICY: (&str, &str) = ("_placement", "p");

fn hub_whose_runs_need_two_cpus(mut policy: Value) -> TestHub {
    (policy["placement"], policy["resourceRequest"]) = (json!([{"cluster": "eu"}]), json!({"cpu": 2}));
    hub_with_policy(policy)
}

#[test]
fn runs_that_are_placed_together_reserve_resources_that_the_workers_status_does_not_show_yet() {
    let mut hub = hub_whose_runs_need_two_cpus(json!({}));
    hub.report_free_cpus("eu", 5, 0);
    for (arrival, name) in (0..).zip(["a", "b", "c"]) {
        add_release(&mut hub, name, arrival, BY_POLICY);
    }
    hub.settle();
    assert_eq!(hub.unfinished_runs(), ["a build eu", "b build eu"]);
    assert!(hub.status("c")["waiting"]["message"].as_str().unwrap().contains("1 lacked free CPU or memory"));

    hub.end_run("a", "eu", RunPhase::Succeeded);
    assert_eq!(hub.unfinished_runs(), ["b build eu", "c build eu"]);
}

#[test]
fn a_run_that_cannot_be_created_reserves_nothing() {
    let mut hub = hub_whose_runs_need_two_cpus(json!({}));
    hub.report_free_cpus("eu", 2, 0);
    hub.unrenderable_release = "a";
    add_release(&mut hub, "a", 1, BY_POLICY);
    add_release(&mut hub, "b", 2, BY_POLICY);
    hub.settle();
    assert_eq!(hub.unfinished_runs(), ["b build eu"]);
}

#[test]
fn a_divided_stage_stops_reserving_resources_for_a_run_once_the_workers_status_counts_it() {
    let mut hub = hub_whose_runs_need_two_cpus(json!({"schedulingMode": "Divide", "replicas": 3}));
    hub.report_free_cpus("eu", 2, 0);
    add_release(&mut hub, "a", 1, BY_POLICY);
    hub.settle();
    hub.edit_run("a", "eu", |run| run.start_time = from_json(json!(at_second(0))));
    for (second, runs) in [(60, 1), (600, 2)] {
        hub.report_free_cpus("eu", 2, second);
        hub.settle();
        assert_eq!(hub.unfinished_runs().len(), runs, "{second}");
    }
}

#[test]
fn releases_that_are_woken_together_take_a_pools_slots_oldest_first() {
    let mut hub = hub_with_policy(json!({}));
    ["eu", "us"].into_iter().for_each(|name| hub.apply_worker(name, json!({"maxConcurrentRuns": 1})));
    for arrival in (0..20).rev() {
        add_release(&mut hub, &format!("r{arrival}"), arrival, BY_POLICY);
    }
    hub.settle();
    assert_eq!(
        hub.unfinished_runs().iter().map(|line| line.split(' ').next().unwrap()).collect::<BTreeSet<_>>(),
        ["r0", "r1"].into()
    );
}

#[test]
fn a_hub_cluster_that_is_slow_to_store_placements_costs_no_release_its_slot() {
    let mut hub = hub_with_policy(json!({}));
    ["eu", "us"].into_iter().for_each(|name| hub.apply_worker(name, json!({"maxConcurrentRuns": 1})));
    add_release(&mut hub, "first", 0, ("_cluster", "eu"));
    add_release(&mut hub, "second", 1, ("_cluster", "us"));
    (2..6).for_each(|arrival| add_release(&mut hub, &format!("old{arrival}"), arrival, BY_POLICY));
    hub.settle();
    hub.delayed_writes = Some(Vec::new());
    (6..60).for_each(|arrival| add_release(&mut hub, &format!("young{arrival}"), arrival, BY_POLICY));
    hub.settle();

    hub.end_run("first", "eu", RunPhase::Succeeded);
    for _ in 0..20 {
        hub.finish_delayed_writes();
        hub.settle();
    }

    assert_eq!(hub.unfinished_runs(), ["old2 build eu", "second build us"]);
    assert!(
        !hub.sent_requests.iter().any(|request| matches!(request, Request::Withdraw(_))),
        "{:?}",
        hub.sent_requests
    );
}

/// Both workers are full, and the releases that wait for them have yet to store why. The oldest, `r129`, is last in
/// the queue of writes.
fn hub_with_a_backlog_of_writes() -> TestHub {
    let mut hub = hub_with_policy(json!({}));
    [("eu", 1), ("us", 3)]
        .into_iter()
        .for_each(|(name, limit)| hub.apply_worker(name, json!({"maxConcurrentRuns": limit})));
    (0..4).for_each(|it| {
        add_release(&mut hub, &format!("r{it:03}"), it, ("_cluster", if it == 0 { "eu" } else { "us" }))
    });
    hub.settle();
    hub.delayed_writes = Some(Vec::new());
    (4..130).for_each(|it| add_release(&mut hub, &format!("r{it:03}"), 200 - it, BY_POLICY));
    hub.settle();
    hub
}

#[test]
fn a_placement_is_stored_ahead_of_a_backlog_of_waiting_reasons() {
    let mut hub = hub_with_a_backlog_of_writes();
    hub.end_run("r000", "eu", RunPhase::Succeeded);
    hub.finish_delayed_writes();
    hub.settle();
    assert_eq!(hub.unfinished_runs()[0], "r129 build eu pending");
}

#[test]
fn no_release_passes_an_older_one_whose_placement_waits_to_be_stored() {
    for eu_ends_after in 0..4 {
        let mut hub = hub_with_a_backlog_of_writes();
        let mut ends = vec![("r001", "us"), ("r002", "us"), ("r003", "us")];
        ends.insert(eu_ends_after, ("r000", "eu"));
        ends.into_iter().for_each(|(release, worker)| hub.end_run(release, worker, RunPhase::Succeeded));
        for _ in 0..20 {
            hub.finish_delayed_writes();
            hub.settle();
        }
        let live: BTreeSet<_> =
            hub.unfinished_runs().iter().map(|run| run.split(' ').next().unwrap().to_owned()).collect();
        assert_eq!(Vec::from_iter(live), ["r126", "r127", "r128", "r129"], "{eu_ends_after}");
    }
}

#[test]
fn a_queued_stage_keeps_its_place_while_it_asks_a_webhook() {
    let mut hub = hub_with_policy(json!({"placement": [{"cluster": "eu"}], "schedulingProfile": "outside"}));
    hub.apply_scoring_webhook();
    hub.apply_worker("eu", json!({"maxConcurrentRuns": 1}));
    for (arrival, name, choice) in [(1, "a", ("_cluster", "eu")), (2, "b", BY_POLICY), (3, "c", ("_cluster", "eu"))] {
        add_release(&mut hub, name, arrival, choice);
    }
    hub.settle();
    hub.end_run("a", "eu", RunPhase::Succeeded);
    assert_eq!(hub.unfinished_runs(), ["b build eu"]);
}

#[test]
fn runs_that_wait_for_their_wave_take_no_slot() {
    let placement = json!([{"cluster": "eu", "preferences": {"priority": 1}}, {"cluster": "us"}]);
    let mut hub =
        hub_with_policy(json!({"schedulingMode": "Divide", "replicas": 4, "placement": placement, "rollout": {}}));
    ["eu", "us"].into_iter().for_each(|name| hub.apply_worker(name, json!({"maxConcurrentRuns": 1})));
    add_release(&mut hub, "a", 1, BY_POLICY);
    hub.settle();
    add_release(&mut hub, "b", 2, ("_cluster", "us"));
    hub.settle();
    assert_eq!(hub.unfinished_runs(), ["a build eu", "b build us"]);
}

#[test]
fn a_run_is_not_moved_to_where_max_replicas_would_keep_it_out() {
    let placement = ["eu", "us"].map(|cluster| json!({"cluster": cluster, "preferences": {"maxReplicas": 1}}));
    let mut hub = hub_with_policy(json!({"schedulingMode": "Divide", "replicas": 2, "placement": placement}));
    add_release(&mut hub, "a", 1, BY_POLICY);
    hub.settle();
    hub.apply_worker("eu", json!({"taints": [{"key": "drain", "effect": "NoExecute"}]}));
    hub.settle();
    assert!(hub.status("a")["waiting"]["message"].as_str().unwrap().contains("1 at maxReplicas"));
}

#[test]
fn a_wave_label_that_is_set_in_mid_rollout_does_not_merge_the_waves() {
    let placement = json!([{"cluster": "eu", "preferences": {"priority": 1}}, {"cluster": "us"}]);
    let policy = |rollout: Value| json!({"schedulingMode": "Duplicate", "placement": placement, "rollout": rollout});
    let mut hub = hub_with_policy(policy(json!({})));
    [("eu", "1"), ("us", "2")].into_iter().for_each(|(name, wave)| hub.set_worker_labels(name, json!({"wave": wave})));
    add_release(&mut hub, "a", 1, BY_POLICY);
    hub.settle();
    hub.apply_policy(policy(json!({"waveLabel": "wave"})));
    hub.settle();
    assert_eq!(hub.unfinished_runs(), ["a build eu"]);
}

#[test]
fn a_rollback_sees_the_results_of_a_retried_stages_last_attempt() {
    let attempts = [("Failed", json!({})), ("Completed", json!({"image": "new"}))]
        .map(|(status, results)| run_record("build", status, results));
    let mut failed = release("a", &[], json!([attempts[0], attempts[1], run_record("deploy", "Rollback", json!({}))]));
    let status = failed.status.as_mut().unwrap();
    status.phase = Phase::Failed;
    status.execution.rollbacks_owed = vec![from_json(json!({"stage": "deploy", "template": "undo", "cluster": "eu"}))];
    let mut controller = synced_controller(vec![failed]);
    add_rollback_template(
        &mut controller,
        "undo",
        "{apiVersion: tekton.dev/v1, kind: PipelineRun, spec: {image: '{{ ._results.build.image }}'}}",
    );

    let Request::Create(spec) = only_request(&mut controller, 0) else { panic!("expected a create") };
    assert_eq!(spec.manifest().unwrap().body["spec"]["image"], "new");
}

#[test]
fn a_queue_forms_while_the_hub_is_still_connecting() {
    for choice in [("_cluster", "eu"), BY_POLICY] {
        let mut hub = hub_with_policy(json!({"placement": [{"cluster": "eu"}]}));
        hub.apply_worker("eu", json!({"maxConcurrentRuns": 1}));
        hub.set_worker_health("eu", Health::Connecting);
        add_release(&mut hub, "old", 1, choice);
        // The write of its status is decided, and never ends.
        (0..2).for_each(|second| drop(decide_all(&mut hub.controller, second)));
        add_release(&mut hub, "young", 2, choice);
        hub.set_worker_health("eu", Health::Ready);
        hub.settle();
        assert_eq!(
            (hub.unfinished_runs().len(), &hub.status("young")["waiting"]["reason"]),
            (0, &json!("Queued")),
            "{choice:?}"
        );
    }
}

#[test]
fn a_slot_that_opens_while_older_releases_are_ranked_for_another_is_still_theirs() {
    for (is_connecting, plans) in [false, true].into_iter().flat_map(|case| (0..8).map(move |plans| (case, plans))) {
        let mut hub = hub_with_policy(json!({}));
        ["eu", "us"].into_iter().for_each(|name| hub.apply_worker(name, json!({"maxConcurrentRuns": 1})));
        if is_connecting {
            hub.set_worker_health("eu", Health::Connecting);
        } else {
            add_release(&mut hub, "on-eu", 1, ("_cluster", "eu"));
        }
        add_release(&mut hub, "on-us", 2, ("_cluster", "us"));
        add_release(&mut hub, "young", 5, BY_POLICY);
        hub.settle();

        add_release(&mut hub, "middle", 4, BY_POLICY);
        add_release(&mut hub, "old", 3, BY_POLICY);
        hub.edit_run("on-us", "us", |run| run.phase = RunPhase::Succeeded);
        hub.decide_at_most(plans);
        if is_connecting {
            hub.set_worker_health("eu", Health::Ready);
        } else {
            hub.edit_run("on-eu", "eu", |run| run.phase = RunPhase::Succeeded);
        }
        hub.settle();
        let live = hub.unfinished_runs();
        let owners: Vec<_> = live.iter().filter_map(|line| line.split(' ').next()).collect();
        assert!(matches!(owners[..], ["middle", "old"] | ["old", "middle"]), "{is_connecting}, {plans}: {live:?}");
    }
}

#[test]
fn an_unschedulable_stage_reports_a_freeze_when_it_begins() {
    let mut hub = hub_whose_runs_need_two_cpus(json!({}));
    let spec = json!({"from": at_second(45), "clusterSelector": {}});
    let freeze = from_json(json!({"metadata": {"name": "sale", "resourceVersion": "2"}, "spec": spec}));
    hub.controller.observe(Input::Freezes(Change::Applied(freeze)), at_second(0));
    hub.report_free_cpus("eu", 1, 0);
    add_release(&mut hub, "a", 0, BY_POLICY);
    for is_frozen in [false, true] {
        hub.settle();
        let waiting = hub.status("a")["waiting"].to_string();
        assert_eq!(waiting.to_lowercase().contains("frozen"), is_frozen, "{waiting}");
    }
}

#[test]
fn a_run_does_not_fail_over_because_an_amend_has_since_declared_its_stage_idempotent() {
    let calendar = |idempotent: bool| {
        json!({
            "params": [{"name": "_placement", "value": "p"}],
            "pipelines": [{"name": "deploy", "idempotent": idempotent}],
        })
    };
    let mut hub = TestHub::with_calendar(calendar(false));
    hub.apply_policy(json!({"schedulingMode": "Single"}));
    hub.merge("v1", &[]);
    hub.edit_calendar(calendar(true));
    hub.act("v1", "Amend", json!({"latestCalendar": true})).unwrap();

    let worker = hub.release("v1").execution().pipeline_runs[0].cluster.clone();
    hub.apply_worker(&worker, json!({"taints": [{"key": "drain", "effect": "NoExecute"}]}));
    hub.settle();
    assert_eq!(hub.release("v1").execution().pipeline_runs[0].moving, None);
    assert_eq!(hub.unfinished_runs(), [format!("v1 deploy {worker}")]);
}

#[test]
fn a_retry_after_an_edit_to_the_policys_mode_does_not_take_the_failed_run_for_its_own() {
    let mut hub = hub_with_policy(json!({"placement": [{"cluster": "eu"}]}));
    hub.apply_calendar(json!({"pipelines": [{"name": "build", "pipelineRef": {"name": "build"}, "retries": 1}]}));
    add_release(&mut hub, "a", 1, BY_POLICY);
    hub.settle();
    hub.apply_policy(json!({"placement": [{"cluster": "eu"}], "schedulingMode": "Duplicate"}));

    hub.end_run("a", "eu", RunPhase::Failed);
    hub.run_for_minutes(5);

    assert_eq!((hub.unfinished_runs(), hub.starts), (vec!["a build eu".to_owned()], 2));
}
