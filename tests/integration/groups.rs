//! Groups: releases that share `LeaderOnly` stages.

use serde_json::{Value, json};

use crate::support::*;

/// An environment whose calendar has the shared stage `open`, then `deploy`, then the shared stage `close`. The
/// arguments are further fields of the calendar and of those two stages. No hub runs yet.
async fn env_with_shared_stages(mut spec: Value, mut open: Value, mut close: Value) -> TestEnv {
    let env = TestEnv::new().await;
    for (stage, name) in [(&mut open, "open"), (&mut close, "close")] {
        (stage["name"], stage["runPolicy"]) = (json!(name), json!("LeaderOnly"));
    }
    (spec["batchWindow"], spec["pipelines"]) = (json!("1s"), json!([open, {"name": "deploy"}, close]));
    env.apply_calendar_with(spec).await;
    env
}

async fn apply_member(env: &TestEnv, name: &str, values: &[(&str, &str)]) {
    env.apply_release_with(name, values, json!({"group": "monday"})).await;
}

fn shared_runs(env: &TestEnv) -> Vec<String> {
    env.start_order().into_iter().filter(|line| line.starts_with("group")).collect()
}

async fn until_group(env: &TestEnv, what: &str, test: impl Fn(&Value) -> bool) -> Value {
    env.groups.until_list(what, |groups| groups.len() == 1 && test(&groups[0]["status"])).await.remove(0)["status"]
        .take()
}

#[tokio::test]
async fn only_the_leader_waits_for_the_last_shared_stage_and_that_blocks_no_other_release() {
    let env = env_with_shared_stages(json!({}), json!({}), json!({})).await;
    let everyone = "params: [{name: all, value: '{{ .who }} {{ .minTime }}{{ range .followers }} {{ .id }}={{ .who }},{{ .out }}{{ end }}'}]";
    env.set_template("close", &stage_template("close", everyone)).await;
    for (name, group, time) in [("a", "Monday", "2020-01-02T00:00:00Z"), ("b", "MONDAY", "2020-01-01T00:00:00Z")] {
        let values = [
            ("who", name),
            ("duration_close", FOREVER),
            ("results_deploy", &json!({"out": name.to_uppercase()}).to_string()),
        ];
        env.apply_release_with(name, &values, json!({"group": group, "time": time})).await;
    }
    let _hub = env.start_hub().await;

    assert_eq!(env.until_phase("a", "Completed").await["status"]["leader"], "b");
    let group = until_group(&env, "close", |group| group["pipelineRuns"][1]["startTime"].is_string()).await;
    assert_contains(&env.until_waiting("b", "SharedStage").await, "close");
    assert_eq!(run_params(env.eu.started_runs().last().unwrap())["all"], "b 2020-01-01T00:00:00Z a=a,A b=b,B");

    env.apply_release_with(
        "b-again",
        &[("who", "b"), ("results", r#"{"out": "x"}"#)],
        json!({"releaseName": "b", "runAfter": [{"name": "b"}]}),
    )
    .await;
    env.until_phase("b-again", "Completed").await;
    env.eu.finish_run(text(&group["pipelineRuns"][1]["name"])).await;
    assert_eq!(
        attempts(&env.until_phase("b", "Completed").await),
        ["open@eu Completed", "deploy@eu Completed", "close@eu Completed"]
    );
}

#[tokio::test]
async fn a_release_that_is_late_repeats_a_name_or_is_due_on_another_day_forms_another_group() {
    let env =
        env_with_shared_stages(json!({"groupPolicy": "Daily", "timeZone": "Asia/Tokyo"}), json!({}), json!({})).await;
    let on = async |id: &str, name: &str, time: &str| {
        env.apply_release_with(
            id,
            &[],
            json!({"group": "g", "releaseName": name, "time": format!("2020-01-{time}:00:00Z")}),
        )
        .await;
    };
    on("a1", "a", "01T16").await;
    on("b1", "b", "02T14").await;
    on("a2", "a", "02T10").await;
    on("c1", "c", "02T15").await;
    let _hub = env.start_hub().await;
    let group_of = async |id: &str| env.until_phase(id, "Completed").await["status"]["group"].clone();
    let (a1, b1, a2, c1) = (group_of("a1").await, group_of("b1").await, group_of("a2").await, group_of("c1").await);

    on("d1", "d", "02T10").await;

    assert_eq!(a1, b1);
    assert_eq!([&a1, &a2, &c1, &group_of("d1").await].map(|group| group["number"].as_i64().unwrap()), [1, 2, 1, 3]);
    assert_ne!(a1["name"], c1["name"]);
    env.until_event(&env.namespace, "d1", "NewGroup").await;
}

#[tokio::test]
async fn a_failed_shared_stage_fails_every_member_and_a_retry_through_one_resumes_all() {
    let env = env_with_shared_stages(json!({}), json!({}), json!({})).await;
    let good = stage_template("open", "");
    env.set_template("open", &good.replace("\"Succeeded\"", "\"Failed\"")).await;
    apply_member(&env, "a", &[]).await;
    apply_member(&env, "b", &[]).await;
    let _hub = env.start_hub().await;
    for name in ["a", "b"] {
        assert_eq!(attempts(&env.until_phase(name, "Failed").await), ["open@eu Failed"]);
    }

    env.set_template("open", &good).await;
    for name in ["a", "b"] {
        env.amend(name, &[]).await;
    }
    env.take_action("Retry", "b", json!({})).await.unwrap();

    env.until_phase("a", "Completed").await;
    env.until_phase("b", "Completed").await;
    assert_eq!(shared_runs(&env), ["group open", "group open", "group close"]);
}

#[tokio::test]
async fn a_shared_run_that_cannot_be_stopped_shows_on_the_cancelled_leader_where_force_abandons_it() {
    let env = env_with_shared_stages(json!({}), json!({}), json!({})).await;
    apply_member(&env, "a", &[("duration_open", FOREVER)]).await;
    let _hub = env.start_hub().await;
    until_group(&env, "open", |group| group["pipelineRuns"][0]["startTime"].is_string()).await;
    env.eu.relay.cut();
    env.take_action("Cancel", "a", json!({})).await.unwrap();
    env.until_phase("a", "Cancelled").await;

    assert_contains(&env.until_waiting("a", "ClusterNotReady").await, "shared stage open");
    env.take_action("Cancel", "a", json!({"force": true})).await.unwrap();

    until_group(&env, "has given up", |group| group["pipelineRuns"][0]["reason"] == "Abandoned").await;
    env.releases.until("a", "waits no more", |it| it["status"]["waiting"].is_null()).await;
}

#[tokio::test]
async fn the_leaders_deletion_loses_no_shared_stage_and_the_group_goes_with_its_last_member() {
    let env = env_with_shared_stages(json!({}), json!({}), json!({})).await;
    apply_member(&env, "a", &[("duration_open", FOREVER), ("results_open", r#"{"ticket": "CHG-1"}"#)]).await;
    apply_member(&env, "b", &[]).await;
    let _hub = env.start_hub().await;
    let group = until_group(&env, "open", |group| group["pipelineRuns"][0]["startTime"].is_string()).await;
    assert_eq!(group["leader"], "a");

    env.releases.delete("a").await;
    env.eu.finish_run(text(&group["pipelineRuns"][0]["name"])).await;

    let release = env.until_phase("b", "Completed").await;
    assert_eq!(records(&release)[0]["results"]["ticket"], "CHG-1");
    assert_eq!(env.start_order(), ["group open", "b deploy", "group close"]);
    env.eu.until_cleaned_up().await;
    env.releases.delete("b").await;
    env.groups.until_list("are gone", <[_]>::is_empty).await;
    env.reports.until_list("are gone", <[_]>::is_empty).await;
}

#[tokio::test]
async fn a_failed_member_blocks_its_successor_and_a_stage_that_requires_all_to_succeed() {
    let env = env_with_shared_stages(json!({}), json!({}), json!({"requireAllSucceeded": true})).await;
    apply_member(&env, "a", &[]).await;
    apply_member(&env, "b", &[("outcome_deploy", "Failed")]).await;
    // `close` needs `c` too, so `c` waits only for the stage of `b` that comes before it.
    env.apply_release_with("c", &[], json!({"group": "monday", "runAfter": [{"name": "b", "pipeline": "close"}]}))
        .await;
    let _hub = env.start_hub().await;

    assert_contains(&env.until_waiting("c", "PredecessorFailed").await, "stage deploy");
    assert_contains(&env.until_waiting("a", "MemberFailed").await, "b did not");
    assert_eq!(shared_runs(&env), ["group open"]);

    env.take_action("Skip", "b", json!({})).await.unwrap();
    for name in ["a", "b", "c"] {
        env.until_phase(name, "Completed").await;
    }
    assert_eq!(env.start_order()[3..], ["c deploy", "group close"]);
}

#[tokio::test]
async fn the_approval_of_a_shared_stage_covers_every_members_params() {
    let env = env_with_shared_stages(json!({}), json!({"approval": "Required"}), json!({})).await;
    apply_member(&env, "a", &[]).await;
    apply_member(&env, "b", &[("version", "1")]).await;
    let _hub = env.start_hub().await;
    let first = env.until_approval_needed("a").await;

    apply_member(&env, "b", &[("version", "2")]).await;
    env.releases.until("a", "shows another digest", |release| release["status"]["waiting"]["digest"] != first).await;

    assert_contains(
        &env.take_action("Approve", "a", json!({"digest": first})).await.unwrap_err(),
        "that digest is not of what",
    );
    assert!(env.start_order().is_empty());
    env.take_action("Approve", "b", json!({"digest": env.until_approval_needed("a").await})).await.unwrap();
    env.until_phase("a", "Completed").await;
}

#[tokio::test]
async fn two_groups_that_wait_for_each_others_members_are_reported_as_a_cycle() {
    let env = TestEnv::new().await;
    let stages = json!([{"name": "build"}, {"name": "meet", "runPolicy": "LeaderOnly"}, {"name": "deploy"}]);
    env.apply_calendar_with(json!({"batchWindow": "1s", "pipelines": stages})).await;
    for (id, name, group) in [("a1", "a", "x"), ("b1", "b", "y"), ("a2", "a", "y"), ("b2", "b", "x")] {
        env.apply_release_with(id, &[], json!({"releaseName": name, "group": group})).await;
    }
    let _hub = env.start_hub().await;

    assert_contains(&env.until_waiting("a1", "Cycle").await, "a1 → b2 → b1 → a2 → a1");

    env.take_action("Cancel", "b2", json!({})).await.unwrap();
    for id in ["a1", "b1", "a2"] {
        env.until_phase(id, "Completed").await;
    }
}

#[tokio::test]
async fn a_group_waits_out_the_batch_window_and_a_release_without_one_does_not() {
    let env = env_with_shared_stages(json!({}), json!({}), json!({})).await;
    env.calendars.merge("shop", json!({"spec": {"batchWindow": "1h"}})).await;
    let followers =
        "params: [{name: all, value: '{{ range .followers }}{{ .id }} {{ hasKey . \"status\" }}{{ end }}'}]";
    for name in ["open", "close"] {
        env.set_template(name, &stage_template(name, followers)).await;
    }
    let _hub = env.start_hub().await;

    apply_member(&env, "a", &[]).await;
    env.apply_release("alone", &[]).await;

    env.until_phase("alone", "Completed").await;
    env.releases.until("a", "waits for the batch", |release| release["status"]["waiting"]["until"].is_string()).await;
    assert_eq!(env.start_order(), ["alone open", "alone deploy", "alone close"]);
    let runs = env.eu.started_runs_of("alone");
    assert_eq!([&runs[0], &runs[2]].map(|run| run_params(run)["all"].take()), ["alone false", "alone true"]);
}

#[tokio::test]
async fn a_shared_stage_is_retried_and_rolled_back_once_and_can_then_be_skipped_for_all() {
    let env = env_with_shared_stages(
        json!({"rollbackScope": "Release"}),
        json!({"retries": 1, "rollback": "undo"}),
        json!({}),
    )
    .await;
    apply_member(&env, "a", &[("outcome_open", "Failed")]).await;
    apply_member(&env, "b", &[]).await;
    let _hub = env.start_hub().await;
    until_group(&env, "roll back", |group| group["pipelineRuns"][2]["status"] == "Completed").await;
    env.until_phase("b", "Failed").await;

    env.take_action("Skip", "b", json!({})).await.unwrap();

    env.until_phase("a", "Completed").await;
    env.until_phase("b", "Completed").await;
    assert_eq!(shared_runs(&env), ["group open", "group open", "group undo", "group close"]);
}

#[tokio::test]
async fn run_after_prefers_a_member_of_the_group_to_a_later_release_of_that_name() {
    let env = env_with_shared_stages(json!({}), json!({}), json!({})).await;
    env.apply_release_with("db-now", &[], json!({"releaseName": "db", "group": "monday"})).await;
    env.apply_release_with("db-later", &[], json!({"releaseName": "db", "time": "2999-01-01T00:00:00Z"})).await;
    env.apply_release_with("app", &[], json!({"group": "monday", "runAfter": [{"name": "db"}]})).await;
    let _hub = env.start_hub().await;

    assert_eq!(env.until_phase("app", "Completed").await["status"]["runAfter"][0]["release"], "db-now");
}

#[tokio::test]
async fn cancelling_every_member_stops_the_shared_run_and_retrying_one_resumes_it() {
    let env = env_with_shared_stages(json!({}), json!({}), json!({})).await;
    apply_member(&env, "a", &[("duration_open", FOREVER)]).await;
    apply_member(&env, "b", &[]).await;
    let hub = env.start_hub().await;
    until_group(&env, "open", |group| group["pipelineRuns"][0]["startTime"].is_string()).await;

    env.take_action("Cancel", "a", json!({})).await.unwrap();
    hub.wait_for_collector_passes("eu", 2).await;
    assert_eq!(env.groups.list().await[0]["status"]["pipelineRuns"][0]["status"], "Running");
    env.take_action("Cancel", "b", json!({})).await.unwrap();
    until_group(&env, "stop", |group| {
        group["phase"] == "Cancelled" && group["pipelineRuns"][0]["status"] == "Cancelled"
    })
    .await;

    env.take_action("Retry", "b", json!({})).await.unwrap();
    env.until_phase("b", "Completed").await;
    assert_eq!(env.start_order(), ["group open", "group open", "b deploy", "group close"]);
}

#[tokio::test]
async fn a_group_whose_members_are_all_cancelled_runs_its_last_shared_stage_only_if_an_earlier_one_ran() {
    let env = env_with_shared_stages(json!({}), json!({}), json!({})).await;
    let stages = json!([{"name": "deploy"}, {"name": "close", "runPolicy": "LeaderOnly"}]);
    env.calendars
        .apply("plain", json!({"spec": {"templateRef": {"name": "stages"}, "batchWindow": "0", "pipelines": stages}}))
        .await;
    let values = [("duration_deploy", FOREVER)];
    env.releases.apply("a", json!({"spec": {"calendar": "plain", "group": "monday", "params": params(&values)}})).await;
    apply_member(&env, "b", &values).await;
    let _hub = env.start_hub().await;

    for name in ["a", "b"] {
        env.until_running(name, "deploy").await;
        env.take_action("Cancel", name, json!({})).await.unwrap();
    }

    let phases =
        |groups: &[Value]| groups.iter().map(|group| text(&group["status"]["phase"]).to_owned()).collect::<Vec<_>>();
    env.groups.until_list("end", |groups| phases(groups) == ["Cancelled", "Completed"]).await;
    assert_eq!(shared_runs(&env), ["group open", "group close"]);
}

#[tokio::test]
async fn when_the_leader_fails_another_member_leads_and_shows_a_failed_last_shared_stage() {
    let env = env_with_shared_stages(json!({}), json!({}), json!({})).await;
    apply_member(&env, "a", &[("outcome_deploy", "Failed")]).await;
    apply_member(&env, "b", &[("duration_deploy", FOREVER), ("outcome_close", "Failed")]).await;
    let _hub = env.start_hub().await;
    env.releases.until("b", "leads", |release| release["status"]["leader"] == "b").await;

    env.eu.finish_run(&env.until_running("b", "deploy").await).await;

    assert_eq!(attempts(&env.until_phase("b", "Failed").await)[1..], ["deploy@eu Completed", "close@eu Failed"]);
    let has_seen_it = |release: &Value| release["status"]["stages"][2]["stateInGroup"] == "Failed";
    env.releases.until("a", "shows how the group went on", has_seen_it).await;
    env.cli("release describe a").await.assert_exit(0, &["close Failed the group went on without this release"]);
}

#[tokio::test]
async fn a_successor_that_names_a_shared_stage_waits_for_it_even_if_the_member_does_not() {
    let env = env_with_shared_stages(json!({}), json!({}), json!({"approval": "Required"})).await;
    apply_member(&env, "a", &[]).await;
    apply_member(&env, "b", &[]).await;
    let _hub = env.start_hub().await;
    env.until_phase("b", "Completed").await;

    env.apply_release_with("next", &[], json!({"runAfter": [{"name": "b", "pipeline": "close"}]})).await;

    env.releases
        .until("next", "waits for the group", |release| {
            text(&release["status"]["waiting"]["message"]).contains("shared stage close")
        })
        .await;
    assert!(env.started_stages("next").is_empty());
    env.approve("a").await;
    env.until_approval_needed("next").await;
}

#[tokio::test]
async fn a_shared_stage_keeps_the_leaders_time_and_pause_and_needs_all_to_be_expedited() {
    let env = env_with_shared_stages(json!({}), json!({"timeOffset": "-1h"}), json!({"soakBefore": "1h"})).await;
    let leader = async |time: &str, paused: bool| {
        env.apply_release_with("a", &[], json!({"group": "monday", "time": time, "paused": paused})).await
    };
    leader("2998-01-01T10:00:00Z", true).await;
    env.apply_release_with("b", &[], json!({"group": "monday", "time": "2999-01-01T00:00:00Z"})).await;
    env.freezes.apply("stop", json!({"spec": {}})).await;
    let _hub = env.start_hub().await;
    assert_contains(&env.until_waiting("b", "Paused").await, "release a");

    leader("2998-01-01T10:00:00Z", false).await;
    assert_contains(&env.until_waiting("b", "NotDue").await, "2998-01-01 09:00");

    leader("2020-01-01T00:00:00Z", false).await;
    env.apply_release_with("b", &[], json!({"group": "monday"})).await;
    env.take_action("Expedite", "a", json!({})).await.unwrap();
    env.until_waiting("a", "Frozen").await;
    assert!(env.start_order().is_empty());

    env.take_action("Expedite", "b", json!({})).await.unwrap();
    env.until_waiting("a", "Soaking").await;
    assert_eq!(shared_runs(&env), ["group open"]);
}

#[tokio::test]
async fn a_member_cannot_override_a_locked_param_in_a_shared_stage() {
    let env = env_with_shared_stages(
        json!({"params": [{"name": "registry", "value": "eu", "locked": true}]}),
        json!({}),
        json!({}),
    )
    .await;
    let spec = "params: [{name: all, value: '{{ range .followers }}{{ .registry | default $.registry }} {{ end }}'}]";
    env.set_template("open", &stage_template("open", spec)).await;
    apply_member(&env, "a", &[]).await;
    apply_member(&env, "b", &[("registry", "mine")]).await;
    let _hub = env.start_hub().await;

    env.until_waiting("a", "GroupMembers").await;
    env.until_waiting("b", "InvalidParams").await;

    assert_eq!(run_params(&env.eu.started_runs()[0])["all"], "eu eu ");
}

#[tokio::test]
async fn a_group_that_is_deleted_in_use_never_runs_its_stages_again() {
    let env = env_with_shared_stages(json!({}), json!({}), json!({})).await;
    apply_member(&env, "a", &[("duration_deploy", FOREVER)]).await;
    let _hub = env.start_hub().await;
    let deploy = env.until_running("a", "deploy").await;

    env.groups.delete(text(&env.groups.list().await[0]["metadata"]["name"])).await;
    env.releases.until("a", "has lost its leader", |release| release["status"]["leader"].is_null()).await;
    env.eu.finish_run(&deploy).await;

    env.until_waiting("a", "GroupNotFound").await;
    assert_eq!(shared_runs(&env), ["group open"]);
}
